"""Turn a graph into steps: choose each kernel, its tiles and the layout of its operands."""
