"""Record every path through a call, with no use of its data, and join the paths into one graph."""
