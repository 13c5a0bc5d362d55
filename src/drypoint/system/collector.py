"""Keep Python's cycle collector out of the compiler's work."""

import contextlib
import gc
import threading
from collections.abc import Iterator

from drypoint.system import forks

_pausing: list[int] = []  # the thread that has switched the collector off, if one has


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Compiling allocates enough to set off full collections, and each walks all of torch's objects."""
    if not gc.isenabled():
        yield
        return
    _pausing.append(thread := threading.get_ident())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.remove(thread)


@forks.in_child
def _after_fork() -> None:
    """The other threads are gone, so none of them will switch it on again."""
    for thread in [thread for thread in _pausing if thread != threading.get_ident()]:
        gc.enable()
        _pausing.remove(thread)
