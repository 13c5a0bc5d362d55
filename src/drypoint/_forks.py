"""Keep `fork` away from work that a child could neither finish nor start again."""

import os
import threading


def excluding_lock() -> "threading.RLock":
    """A lock that `fork` waits for. It is for work under a library's lock, which no thread of a child would free."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


excluded = excluding_lock()  # held while LLVM runs, or the compiler is imported
