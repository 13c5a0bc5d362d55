"""Read and write the parts of a `.dry` archive."""
