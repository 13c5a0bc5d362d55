"""Write a file whole or not at all, and leave nothing else behind."""

import contextlib
import os
import signal
import stat
import threading
from collections.abc import Iterator
from typing import BinaryIO

Path = str | os.PathLike[str]

_DESCRIPTORS = "/proc/self/fd"
_ACL = "system.posix_acl_access"


def writing(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """The file for a path that a user gave. A link is followed, and a pipe or a device is written to in place."""
    if os.path.exists(path) and not os.path.isfile(path):
        return open(path, "wb")
    return replacing(os.path.realpath(path))


@contextlib.contextmanager
def replacing(path: Path, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds. Who has the old one open or mapped keeps it.

    Windows does not let such a file be replaced. There that is a `PermissionError`, and the old file stays.

    It gets the old file's permissions, unless it is `private` to this user. Where the file system allows, it has no
    name until it is whole, so that nothing is left however the process ends.
    """
    folder, name = os.path.split(path)
    stem = os.fsencode(name)[:100].decode("ascii", "ignore")  # with the rest, within the limit on a name's bytes
    unfinished = os.path.join(folder, f".{stem}.{os.urandom(6).hex()}.part")
    mode = 0o600 if private or os.path.exists(path) else 0o666
    with unwinding_at_sigterm():
        try:
            unnamed = _open_unnamed(folder, mode)
            with unnamed or open(unfinished, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                if not private and os.path.exists(path):
                    _copy_permissions(path, file.fileno())
                if durable:
                    os.fsync(file.fileno())
                if unnamed:  # only when given a folder's descriptor, here unused, does Python follow the link
                    os.link(f"{_DESCRIPTORS}/{file.fileno()}", unfinished, src_dir_fd=file.fileno())
            os.replace(unfinished, path)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
            if isinstance(error, OSError) and error.filename == unfinished:
                in_use = os.name == "nt" and isinstance(error, PermissionError) and error.filename2
                advice = ". If a program has the file open, or has loaded it with mmap=True, close that first"
                cause = f"{error.strerror}{advice}" if in_use else error.strerror
                raise type(error)(error.errno, cause, os.fspath(path)) from None
            raise


def _open_unnamed(folder: str, mode: int) -> BinaryIO | None:
    """A file in `folder` that can be given its name later. None where there are no such files, as on NFS."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return open(os.open(folder or ".", os.O_TMPFILE | os.O_RDWR, mode), "r+b")
    return None


def _copy_permissions(path: Path, descriptor: int) -> None:
    """Give an open file the owner, group, access list and mode of `path`, as far as this user may."""
    if os.name != "posix":
        return
    old = os.stat(path)
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError, AttributeError):
        os.removexattr(descriptor, _ACL)  # the folder's default
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
    mode = old.st_mode & 0o777
    if os.fstat(descriptor).st_gid != old.st_gid:  # the old group's rights do not pass to another
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(PermissionError):  # some file systems have no modes
        os.fchmod(descriptor, mode)


@contextlib.contextmanager
def unwinding_at_sigterm() -> Iterator[None]:
    """A SIGTERM that would end the process at once lets the block clean up first, and then ends it."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = False

    def unwind(number: int, _: object) -> None:
        nonlocal received
        received = True
        raise SystemExit(128 + number)

    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
