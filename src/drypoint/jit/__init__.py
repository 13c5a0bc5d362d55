"""Private. `compile`: choose among recordings, build their native code, and report on them."""
