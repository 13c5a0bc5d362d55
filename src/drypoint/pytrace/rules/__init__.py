"""What Python's own C callables read and change. Importing a module registers its rules."""
