"""Passes over the steps: drop copies, fuse loops, share kernels, and place buffers in memory."""
