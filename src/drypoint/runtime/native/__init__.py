"""Load object code into this process, and run it on its threads."""
