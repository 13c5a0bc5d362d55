"""The kernels that multiply tiles: matmul, convolution and attention."""
