"""An archive's bytes in memory: this process's own copy of the file, or a mapping of it."""

import contextlib
import io
import mmap
import os
import stat
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

from drypoint._errors import ArchiveError
from drypoint.runtime.format.zip import MAGIC
from drypoint.system.cpus import default_threads
from drypoint.system.memory import zeros

File = str | os.PathLike[str] | IO[bytes]
BLOCK = 4 << 20  # bytes that a thread copies or checks at a time. The format's checksums depend on it.
_MAX_THREADS = 8  # more would only wait for memory
_Result = TypeVar("_Result")


class Contents(NamedTuple):
    """The bytes of a zip, and whether they are shared with the file. Each is there after `fetch(start, size)`."""

    memory: mmap.mmap | bytearray
    is_shared: bool = False
    fetch: Callable[[int, int], None] = lambda start, size: None


@contextlib.contextmanager
def contents_of(file: File, mapped: bool) -> Iterator[Contents]:
    """Bytes can be fetched until the block ends. Only the path of a plain file can be `mapped`."""
    if not isinstance(file, str | os.PathLike):
        if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
            raise TypeError(f"expected a path, or a file opened in binary mode, not a {type(file).__name__}")
        yield Contents(_read_stream(file))
        return
    with open(file, "rb") as stream:
        info = os.fstat(stream.fileno())
        if not stat.S_ISREG(info.st_mode) or not info.st_size:
            yield Contents(_read_stream(stream))
            return
        _require_zip(stream.read(64))
        if mapped:
            yield Contents(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), is_shared=True)
        else:
            yield _copy_of(stream, info.st_size)


def private_memory(size: int) -> mmap.mmap:
    try:
        return zeros(max(size, 1), huge_pages=True)
    except (OSError, OverflowError):
        raise ArchiveError(f"there is no room for a copy of {size} bytes; `mmap=True` needs none") from None


def for_each_block(size: int, work: Callable[[slice], _Result]) -> list[_Result]:
    """The results of `work` on each `BLOCK` of `size` bytes, in order. Threads share the blocks."""
    starts = range(0, size, BLOCK)
    waiting, results, errors = iter(starts), dict[int, _Result](), list[Exception]()

    def serve() -> None:
        try:
            for start in waiting:
                results[start] = work(slice(start, start + BLOCK))
        except Exception as error:
            errors.append(error)

    helpers, threads = [], min(len(starts), _MAX_THREADS, default_threads()) if size > BLOCK else 1
    with contextlib.suppress(RuntimeError):  # if the system has no more threads, those that there are do the work
        for _ in range(threads - 1):
            helper = threading.Thread(target=serve, daemon=True)
            helper.start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[start] for start in starts]


def _copy_of(file: io.BufferedReader, size: int) -> Contents:
    memory, lock = private_memory(size), threading.Lock()

    def read_at(buffer: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(file.fileno(), [buffer], position)
        with lock:
            file.seek(position)
            return file.readinto(buffer)

    def read(rest: memoryview, position: int) -> None:
        while rest:
            if not (count := read_at(rest, position)):
                raise ArchiveError("the file was truncated while it was being read")
            rest, position = rest[count:], position + count

    def fetch(start: int, size: int) -> None:
        wanted = memoryview(memory)[start : start + size]
        for_each_block(size, lambda block: read(wanted[block], start + block.start))

    return Contents(memory, fetch=fetch)


def _read_stream(file: Any) -> bytearray:
    with contextlib.suppress(OSError, AttributeError):
        file.seek(0)
    contents = bytearray()
    while len(contents) < 64 and (chunk := file.read(64)):
        contents += chunk
    _require_zip(contents)
    while chunk := file.read(1 << 24):
        contents += chunk
    return contents


def _require_zip(start: bytes | bytearray) -> None:
    if not start.startswith(MAGIC):
        pointer = start.startswith(b"version https://git-lfs")
        cause = (
            "it is a Git LFS pointer; run `git lfs pull`" if pointer else "it is not a zip" if start else "it is empty"
        )
        raise ArchiveError(f"this is not a Drypoint archive: {cause}")
