"""Private. Record Python itself: what a call reads (guards) and what it changes (effects). It needs no torch."""
