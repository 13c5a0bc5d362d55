"""Windows' own libraries. The other modules of this package come here for what POSIX does in another way."""

import ctypes
import functools
import struct
import weakref
from ctypes import c_size_t, c_uint32, c_void_p
from typing import Any

OPENMP = "libiomp5md.dll"  # Intel's, which torch brings
# The C library, stack probes (`__chkstk`), threads, and waiting on a word.
_LIBRARIES = ("ucrtbase", "ntdll", "kernel32", "api-ms-win-core-synch-l1-2-0")
_NAMES = {"sched_yield": "SwitchToThread"}  # generated code uses POSIX's name

_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x8000, 0x04, 0x20
_PROCESSORS = struct.Struct("<QI20x")  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION: a mask, and what those processors share
_SAME_CORE = 0
_THIS_PROCESS = c_void_p(-1)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "GetModuleHandleW": (c_void_p, ctypes.c_wchar_p),
    "VirtualAlloc": (c_void_p, c_void_p, c_size_t, c_uint32, c_uint32),
    "VirtualProtect": (ctypes.c_int, c_void_p, c_size_t, c_uint32, c_void_p),
    "VirtualFree": (ctypes.c_int, c_void_p, c_size_t, c_uint32),
    "FlushInstructionCache": (ctypes.c_int, c_void_p, c_void_p, c_size_t),
    "CreateThread": (c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_uint32, c_void_p),
    "CloseHandle": (ctypes.c_int, c_void_p),
}


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


@functools.cache
def _kernel() -> ctypes.CDLL:
    library = ctypes.CDLL("kernel32")
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def loaded(*names: str) -> list[ctypes.CDLL]:
    """Those of the named libraries that this process has loaded already."""
    return [ctypes.CDLL(name, handle=handle) for name in names if (handle := _kernel().GetModuleHandleW(name))]


def find_function(name: str) -> Any:
    """A function of the system's, the interpreter's or OpenMP's, or None. No one library finds them all."""
    name = _NAMES.get(name, name)
    libraries = (*map(_library, _LIBRARIES), ctypes.pythonapi, *loaded(OPENMP))
    return next((getattr(library, name) for library in libraries if hasattr(library, name)), None)


def start_thread(function: int) -> None:
    if thread := _kernel().CreateThread(None, 0, function, None, 0, None):
        _kernel().CloseHandle(thread)


def map_code(owner: object, image: bytes, code_size: int) -> int:
    """The address of a copy of `image` that lives as long as `owner`. It is 0 if code may not be made executable."""
    kernel = _kernel()
    if not (address := kernel.VirtualAlloc(None, len(image), _COMMIT_AND_RESERVE, _READ_WRITE)):
        raise MemoryError(f"there is no room for {len(image)} bytes of code")
    weakref.finalize(owner, kernel.VirtualFree, address, 0, _RELEASE).atexit = False  # threads may still be in it
    ctypes.memmove(address, image, len(image))
    if not kernel.VirtualProtect(address, code_size, _READ_EXECUTE, ctypes.byref(c_uint32())):
        return 0
    kernel.FlushInstructionCache(_THIS_PROCESS, address, code_size)
    return address


def physical_cores() -> int:
    """The number of those that this process may use, in its group of up to 64 processors."""
    allowed, everything = c_size_t(), c_size_t()
    _kernel().GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(allowed), ctypes.byref(everything))
    table = ctypes.create_string_buffer(1024 * _PROCESSORS.size)
    length = c_uint32(len(table))
    _kernel().GetLogicalProcessorInformation(table, ctypes.byref(length))
    cores = [mask for mask, shared in _PROCESSORS.iter_unpack(table.raw[: length.value]) if shared == _SAME_CORE]
    usable = allowed.value or -1  # the mask is empty for a process that has threads in several groups
    return max(1, sum(1 for mask in cores if mask & usable))
