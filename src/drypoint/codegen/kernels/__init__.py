"""What every kernel's function has, and the kernels that are plain loops: maps, reductions, sorts and packing."""
