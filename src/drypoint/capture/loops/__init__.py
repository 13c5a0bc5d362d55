"""Private. Record a Python loop as one loop of the graph, whatever the number of its turns."""
