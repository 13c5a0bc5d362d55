"""Private. Run an operator or a graph on torch's own kernels. torch's private names are all in `internals`."""
