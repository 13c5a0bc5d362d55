"""Sizes and Python numbers that stay symbolic in a recording, so that it serves other values of them."""
