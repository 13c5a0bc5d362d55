"""Private. Load object code and run a plan on raw memory. It needs neither torch nor LLVM."""
