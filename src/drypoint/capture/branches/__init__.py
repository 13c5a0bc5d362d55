"""Private. Record both sides of a Python `if` as one `cond`, so that independent branches cost a sum."""
