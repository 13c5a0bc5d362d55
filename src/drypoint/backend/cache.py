"""A folder of entries, private to the user and bounded in size. Whatever goes wrong with it is only a miss.

An entry is written under another name and then renamed, so processes need no lock, and a killed one leaves no entry.
It starts with a digest of its key and contents, so a damaged or misplaced one is never used.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time

from drypoint._files import replacing

LIMIT = 256 << 20  # bytes
_SMALLEST = 64 << 10  # what a smaller entry counts for, which bounds their number too
_ABANDONED = 600  # seconds after which an unfinished entry has no writer
_OURS = re.compile(r"[0-9a-f]{64}\.code|\.[0-9a-f]{64}\.code\.\w+\.part")
_DIGEST = hashlib.sha256().digest_size

_room: dict[str, int] = {}  # for each folder, what this process may add before it counts again


def folder() -> str:
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
    base = base if os.path.isabs(base) else os.path.join("~", ".cache")
    return os.path.expanduser(os.environ.get("DRYPOINT_CACHE_DIR") or os.path.join(base, "drypoint"))


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _is_open_to_others(info: os.stat_result) -> bool:
    """Windows' files have no modes. There, the access list of the user's own folder keeps others out."""
    return sys.platform != "win32" and (info.st_uid != os.geteuid() or bool(info.st_mode & 0o022))


def read(key: str) -> bytes | None:
    """An entry is machine code, so one that another user could have written is ignored."""
    path = os.path.join(folder(), f"{key}.code")
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
            info = os.fstat(file.fileno())
            if not stat.S_ISREG(info.st_mode) or _is_open_to_others(info):
                return None
            digest, contents = file.read(_DIGEST), file.read(min(info.st_size, LIMIT))
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return contents if digest == _digest(key, contents) else None


def write(key: str, contents: bytes) -> None:
    home = folder()
    with contextlib.suppress(OSError):
        os.makedirs(home, 0o700, exist_ok=True)
        with replacing(os.path.join(home, f"{key}.code"), private=True, durable=False) as file:
            file.write(_digest(key, contents) + contents)
        _room[home] = _room.get(home, 0) - max(_DIGEST + len(contents), _SMALLEST)
        if _room[home] < 0:
            _room[home] = LIMIT // 16
            _trim(home, LIMIT - _room[home])


def _trim(home: str, limit: int) -> None:
    entries = []
    for entry in os.scandir(home):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process may be trimming too
                entries.append((entry.stat().st_mtime, max(entry.stat().st_size, _SMALLEST), entry.path))
    for used, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0 or (path.endswith(".part") and used < time.time() - _ABANDONED):
            with contextlib.suppress(OSError):
                os.unlink(path)
