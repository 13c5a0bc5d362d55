"""`explain` and `check`: show what was compiled, and compare it with eager."""
