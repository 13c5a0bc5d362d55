"""What the callables of torch and NumPy do, where the dispatcher does not show it. Importing registers them."""
