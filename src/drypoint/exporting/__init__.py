"""Private. Record a call as a self-contained program, and inspect, transform, run and save that program."""
