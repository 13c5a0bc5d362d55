"""The Python half of capture. Nothing here imports torch."""
