"""The one thread pool of a process: the OpenMP that it has already (torch's), or else a generated one."""

import ctypes
import sys
import threading
from collections.abc import Callable

from drypoint.runtime.native.elf import Library
from drypoint.system import forks, libraries


def _external(name: str) -> int:
    """OpenMP's functions may be missing, for then they are not called."""
    return libraries.find_function(name) if name.startswith("__kmpc_") else libraries.function_address(name)


class Pool:
    """`parallel` is the address to give to an `Executable`. Workers start when they are first needed, and never end."""

    def __init__(self, code: Callable[[], bytes], openmp: int) -> None:
        self._lock, self._worker, self.threads = threading.Lock(), 0, 1
        self.parallel = openmp
        if not openmp or sys.platform == "win32":  # there, OpenMP is called in another way, by the pool's code
            library = Library(code(), _external)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers are in this code as the interpreter ends
            self.parallel = library.symbols["parallel_in_openmp" if openmp else "parallel"]
            self._worker = 0 if openmp else library.symbols["worker"]

    @property
    def is_current(self) -> bool:
        """False in a forked child, for its parent's pool."""
        return self is _Process.pool

    def reserve(self, threads: int) -> None:
        """If the system has no more threads to give, those that there are do the work."""
        if self._worker and self.threads < threads:
            with self._lock:
                for _ in range(self.threads, threads):
                    libraries.start_thread(self._worker)
                    self.threads += 1


class _Process:
    pool: Pool | None = None
    lock = threading.RLock()


@forks.in_child
def _forget_pool() -> None:
    _Process.pool, _Process.lock = None, threading.RLock()


def lock() -> "threading.RLock":
    """One that no thread of a parent process can be holding."""
    return _Process.lock


def pool(code: Callable[[], bytes]) -> Pool:
    """`code` gives the object code of `codegen.pool`, if it is needed. A forked child has a pool of its own."""
    if _Process.pool is None:
        with _Process.lock:
            _Process.pool = _Process.pool or Pool(code, libraries.openmp_entry())
    return _Process.pool
