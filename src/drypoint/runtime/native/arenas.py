"""Blocks of memory, and the large ones that calls borrow for their temporaries.

A call holds an arena only while it runs. So all the callables that a thread calls share one, and a call made inside
another, or on another thread meanwhile, gets its own. An arena goes back to the system once calls have needed less
than half of it for a while. Nothing here waits for a lock: whoever removes an arena from `_free` has it.
"""

import operator
import threading
import time
import weakref

import numpy as np

from drypoint.ir.plan import ALIGNMENT
from drypoint.system import forks
from drypoint.system.memory import zeros

LARGE = 1 << 18  # from here on, small pages would fill the sets of a core's cache unevenly
_HUGE_PAGE = 2 << 20
_SPARE = 16 << 20  # bytes that are kept even if no call needs them
_CALLS, _SECONDS = 256, 1.0  # a review comes after either


class OutOfMemory(RuntimeError, MemoryError):
    """An allocation has failed. torch raises a `RuntimeError` for that, and NumPy a `MemoryError`."""


def _huge_pages(size: int) -> np.ndarray:
    try:
        return np.frombuffer(zeros(size, huge_pages=True), np.uint8)
    except (OSError, OverflowError):
        raise OutOfMemory(f"can't allocate memory: the program needs {size} bytes at once") from None


class Block:
    """Aligned memory. Zeroed, because tiles compute on their padding, and subnormal junk there would be slow."""

    def __init__(self, size: int = 0) -> None:
        alignment = ALIGNMENT if size < LARGE else _HUGE_PAGE
        padded = -(-size // alignment) * alignment + alignment
        memory = np.zeros(padded, np.uint8) if size < LARGE else _huge_pages(padded)
        self.bytes = memory[-memory.ctypes.data % alignment :][:size]
        self.size, self.address = size, memory.ctypes.data + -memory.ctypes.data % alignment


class Arena(Block):
    """A block that is lent to one call at a time. `needed` is the most that was asked of it since the last review."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.needed = 0
        _sizes[id(self)] = size
        weakref.finalize(self, _sizes.pop, id(self))
        _start_watching()


_free: list[Arena] = []
_sizes: dict[int, int] = {}  # of every arena, free or lent
_size_of = operator.attrgetter("size")
_watching = threading.Lock()  # held while the thread that reviews by the clock lives
_reviewed = 0.0  # when the last review was
COUNTDOWN = bytearray(_CALLS.to_bytes(8, "little"))  # the calls until the next review; the native entry counts too
_countdown = memoryview(COUNTDOWN).cast("q")


def borrow(size: int) -> Arena:
    """The smallest free arena that has `size` bytes, or else a new one in place of the largest."""
    size = -(-size // _HUGE_PAGE) * _HUGE_PAGE
    arena = _claim_fitting(size) or Arena(max(size, _drop_largest() * 3 // 2))
    if size > arena.needed:
        arena.needed = size
    return arena


give_back = _free.append


def _claim(arena: Arena) -> bool:
    try:
        _free.remove(arena)
    except ValueError:  # another thread was first
        return False
    return True


def _claim_fitting(size: int) -> Arena | None:
    for arena in sorted(_free, key=_size_of):
        if arena.size >= size and _claim(arena):
            return arena
    return None


def _drop_largest() -> int:
    """Unmap the largest free arena, and give its size."""
    largest = max(_free.copy(), key=_size_of, default=None)
    return largest.size if largest and _claim(largest) else 0


def drop_all() -> None:
    """Unmap the arenas that no call is using."""
    _free.clear()


def count_call() -> None:
    _countdown[0] -= 1
    if _countdown[0] <= 0:
        review()


def review() -> None:
    """Unmap the free arenas of which no call has needed half since the last review, but for a few small ones."""
    global _reviewed
    _countdown[0], _reviewed, spare = _CALLS, time.monotonic(), _SPARE
    for arena in sorted(_free, key=_size_of):
        if 2 * arena.needed < arena.size:
            spare -= arena.size
            if spare < 0:
                _claim(arena)
        arena.needed = 0


def _start_watching() -> None:
    """A process that makes no more calls gives its arenas back too. The thread for that ends when it has."""
    if sum(_sizes.values()) > _SPARE and _watching.acquire(blocking=False):
        try:
            threading.Thread(target=_watch, name="drypoint-arenas", daemon=True).start()
        except RuntimeError:  # the system has no more threads, or the interpreter is ending
            _watching.release()


def _watch() -> None:
    while sum(_sizes.values()) > _SPARE:
        time.sleep(_SECONDS)
        if time.monotonic() - _reviewed >= _SECONDS:
            review()
    _watching.release()
    _start_watching()  # in case an arena was made just now


@forks.in_child
def _after_fork() -> None:
    global _watching
    _watching = threading.Lock()
    _free.clear()
    _sizes.update(dict.fromkeys(_sizes, 0))  # those that the parent's other threads hold never come back
