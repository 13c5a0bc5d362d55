"""Private. Run a graph on torch's tensors: natively, with calls back to torch, and linked to autograd."""
