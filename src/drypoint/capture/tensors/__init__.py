"""The tensors of a recording: their memory, where they come from, and how an operator on them becomes a node."""
