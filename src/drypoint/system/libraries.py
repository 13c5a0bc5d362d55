"""The C libraries of this process: their functions for generated code, their threads and their OpenMP."""

import ctypes
import functools
import sys
from typing import Any

from drypoint.system import cpus, forks, windows

_PLATFORMS = (("linux", "x86_64"), ("linux", "aarch64"), ("win32", "x86_64"))


class LoadError(Exception):
    """Native code cannot be loaded in this process."""


def runs_native_code() -> bool:
    return (sys.platform, cpus.machine()) in _PLATFORMS and sys.maxsize > 2**32


def require_support() -> None:
    if not runs_native_code():
        known = "Linux for x86-64 or Arm, and on Windows for x86-64"
        raise LoadError(f"native code loads on 64-bit {known}, not on {sys.platform} {cpus.machine()}")


@functools.cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)  # the interpreter is linked with libc and libm


def find_function(name: str, library: ctypes.CDLL | None = None) -> int:
    """The address of a function, or 0. By default it is one of the C library's or the interpreter's."""
    function: Any
    if library is None and sys.platform == "win32":
        function = windows.find_function(name)
    else:
        function = getattr(library or c_library(), name, None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def function_address(name: str, library: ctypes.CDLL | None = None) -> int:
    """As `find_function`, for a function that code cannot do without."""
    if not (address := find_function(name, library)):
        raise LoadError(f"the code calls {name}, which this process does not have")
    return address


def openmp_entry() -> int:
    """The address of the function with which this process's OpenMP starts a parallel region, or 0.

    OpenMP's threads do not survive a fork, and a child that asks for them hangs.
    """
    if sys.platform == "win32":
        return find_function("__kmpc_fork_call")
    return 0 if forks.may_be_forked() else find_function("GOMP_parallel")


def start_thread(function: int) -> None:
    """Run native code on a new thread, if one can be had. It may use every core, though the caller is bound to one."""
    if sys.platform == "win32":
        windows.start_thread(function)
        return
    mask, thread = sum(1 << cpu for cpu in cpus.allowed_processors()), ctypes.c_ulong()
    affinity = mask.to_bytes(8 * (mask.bit_length() // 64 + 1), "little")
    if c_library().pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(function), None) == 0:
        c_library().pthread_setaffinity_np(thread, ctypes.c_size_t(len(affinity)), affinity)
