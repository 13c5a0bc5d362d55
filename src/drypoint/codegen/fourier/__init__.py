"""Fourier transforms of any length, in n log n steps."""
