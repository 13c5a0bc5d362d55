"""Map memory for data and for code, and give it back."""

import contextlib
import ctypes
import mmap
import sys

from drypoint.system import windows
from drypoint.system.libraries import LoadError, c_library, require_support


def zeros(size: int, huge_pages: bool = False) -> mmap.mmap:
    """Private memory that takes up room only once it is written. Huge pages make that several times as fast."""
    if sys.platform == "win32":  # a mapping with no name is private as it is
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if huge_pages and sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def drop_pages(memory: mmap.mmap | bytearray, start: int, stop: int) -> None:
    """Give back the whole pages between two offsets."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and start < stop:
        memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def trim_heap() -> None:
    """Give back what has been freed. glibc keeps it otherwise, and a mapping cannot reuse it."""
    if sys.platform == "linux" and hasattr(c_library(), "malloc_trim"):
        c_library().malloc_trim(0)


class MappedCode:
    """A mapping of `image`, which goes with this object. Its first `code_size` bytes (all, by default) are code."""

    def __init__(self, image: bytes | bytearray, code_size: int | None = None) -> None:
        require_support()
        if sys.platform == "win32":
            self.address = windows.map_code(self, bytes(image), code_size or len(image))
            if not self.address:
                raise LoadError("this process may not make memory executable")
            return
        self._mapping = zeros(len(image))
        self._mapping.write(image)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        size = ctypes.c_size_t(code_size or len(image))
        if c_library().mprotect(ctypes.c_void_p(self.address), size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise LoadError(f"this process may not make memory executable (errno {ctypes.get_errno()})")
