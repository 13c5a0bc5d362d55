"""Tests mirror the source tree, and take eager PyTorch as the oracle."""
