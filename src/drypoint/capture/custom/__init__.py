"""Record what users add to torch: custom operators, and functions that are allowed in the graph."""
