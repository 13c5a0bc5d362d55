"""Mend a forked child's state, and keep `fork` away from work that a child could neither finish nor start again."""

import os
import sys
import threading
from collections.abc import Callable

from drypoint.system.cpus import system_file

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that the kernel keeps for a process
_register = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows has no fork


def in_child(function: Callable[[], None]) -> Callable[[], None]:
    """Have `function` called in the child after each fork."""
    _register(after_in_child=function)
    return function


def excluding_lock() -> "threading.RLock":
    """A lock that `fork` waits for. It is for work under a library's lock, which no thread of a child would free."""
    lock = threading.RLock()
    _register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


excluded = excluding_lock()  # held while LLVM runs, or the compiler is imported
_importer = os.getpid()


def may_be_forked() -> bool:
    """Whether this process is a child of `fork` that has run no other program since, or the system does not say."""
    if sys.platform == "win32":
        return False
    flags = system_file("/proc/self/stat").rpartition(")")[2].split()[6:7]
    return os.getpid() != _importer or not flags or bool(int(flags[0]) & _FORKED_WITHOUT_EXEC)
