"""Private. Run a call once, and record its tensor ops, what it read (guards) and what it changed (effects)."""
