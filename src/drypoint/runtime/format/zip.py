"""The zip around an archive's members.

`zipfile` would do neither half: reading must give views of a mapping, within limits and with nothing slow to import;
writing must align a member, and give the same bytes whether or not the stream can seek.
"""

import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from drypoint._errors import ArchiveError

MAGIC = b"PK\x03\x04"
MAX_MEMBERS = 1024
_CENTRAL_MAGIC, _END_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\x01\x02", b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
_LOCAL, _CENTRAL = struct.Struct("<4s5H3I2H"), struct.Struct("<4s6H3I5H2I")
_END, _END64, _LOCATOR = struct.Struct("<4s4H2IH"), struct.Struct("<4sQ2H2I4Q"), struct.Struct("<4sIQI")
_STORED, _DEFLATED = 0, 8
_ZIP64, _PADDING = 0x0001, 0xD935  # kinds of extra field
_TOO_LARGE = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 one
_FIRST_DAY = 0x21  # 1980-01-01, the date of every member
_UNIX, _FILE_MODE = 3 << 8, 0o100644 << 16
_PAGE = 4096
_DEFLATED_PIECE = 16 << 10  # bytes, which inflate to 17 MB at most


def write_zip(file: BinaryIO, members: Mapping[str, Sequence[Any]], aligned: str) -> None:
    """Each member is a sequence of flat buffers of bytes. The one named `aligned` starts on a page."""
    position, directory = 0, bytearray()
    for name, parts in members.items():
        size, crc, label = sum(map(len, parts)), 0, name.encode()
        for part in parts:
            crc = zlib.crc32(part, crc)
        wide = max(size, position) >= _TOO_LARGE
        version, short = (45, _TOO_LARGE) if wide else (20, size)
        common = (version, 0, _STORED, 0, _FIRST_DAY, crc, short, short, len(label))
        extra = struct.pack("<2H3Q", _ZIP64, 24, size, size, position) * wide
        place = _TOO_LARGE if wide else position
        directory += _CENTRAL.pack(_CENTRAL_MAGIC, _UNIX | version, *common, len(extra), 0, 0, 0, _FILE_MODE, place)
        directory += label + extra
        extra = struct.pack("<2H2Q", _ZIP64, 16, size, size) * wide
        if name == aligned:
            padding = -(position + _LOCAL.size + len(label) + len(extra) + 6) % _PAGE
            extra += struct.pack("<3H", _PADDING, 2 + padding, _PAGE) + bytes(padding)
        for part in (_LOCAL.pack(MAGIC, *common, len(extra)) + label + extra, *parts):
            _write_all(file, part)
            position += len(part)
    totals = (len(members), len(members), len(directory))
    if position >= _TOO_LARGE:
        directory += _END64.pack(_END64_MAGIC, _END64.size - 12, 45, 45, 0, 0, *totals, position)
        directory += _LOCATOR.pack(_LOCATOR_MAGIC, 0, position + totals[-1], 1)
    _write_all(file, directory + _END.pack(_END_MAGIC, 0, 0, *totals, min(position, _TOO_LARGE), 0))


def _write_all(file: BinaryIO, data: Any) -> None:
    rest = memoryview(data)
    while rest:
        written = file.write(rest[: 1 << 26])  # an unbuffered stream may take less
        rest = rest[1 << 26 if written is None else written :]


class Member(NamedTuple):
    """`stored` is its bytes as the zip has them, from `start` on."""

    name: str
    stored: memoryview
    size: int
    compressed: bool
    start: int = 0

    def read(self, limit: int) -> bytes:
        if self.size > limit:
            raise ArchiveError(f"{self.name} has {self.size} bytes, which is past the limit of {limit >> 20} MiB")
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[bytes | memoryview]:
        """The member's contents, in order. Together they never pass `size`."""
        if not self.compressed:
            yield self.stored
            return
        inflater, left = zlib.decompressobj(-15), self.size
        for start in range(0, len(self.stored), _DEFLATED_PIECE):
            try:
                piece = inflater.decompress(self.stored[start : start + _DEFLATED_PIECE])
            except zlib.error as error:
                raise ArchiveError(f"{self.name} is corrupted: {error}") from None
            if (left := left - len(piece)) < 0:
                break
            yield piece
            if inflater.eof:
                break
        if left:
            raise ArchiveError(f"{self.name} is corrupted: it has not the size that the zip's directory gives")


def read_zip(data: memoryview, fetch: Callable[[int, int], None] = lambda start, size: None) -> dict[str, Member]:
    """`fetch` is called before a part of `data` is looked at. The members' own bytes are not."""

    def place(start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(data):
            raise ArchiveError("the zip is truncated or corrupted: its directory points outside the file")
        return data[start : start + size]

    def part(start: int, size: int) -> memoryview:
        view = place(start, size)
        fetch(start, size)
        return view

    def record(layout: struct.Struct, start: int, magic: bytes) -> tuple[Any, ...]:
        fields = layout.unpack(part(start, layout.size))
        if fields[0] != magic:
            raise ArchiveError(f"the zip is corrupted: there is no header at byte {start}")
        return fields[1:]

    tail = max(0, len(data) - _END.size - 0xFFFF)
    end = tail + bytes(part(tail, len(data) - tail)).rfind(_END_MAGIC)
    if end < tail:
        raise ArchiveError("the file is truncated: the zip's directory, which comes last, is missing")
    *_, count, _, position, _ = record(_END, end, _END_MAGIC)
    if end >= _LOCATOR.size and part(end - _LOCATOR.size, 4) == _LOCATOR_MAGIC:
        *_, count, _, position = record(_END64, record(_LOCATOR, end - _LOCATOR.size, _LOCATOR_MAGIC)[1], _END64_MAGIC)
    if count > MAX_MEMBERS:
        raise ArchiveError(f"the zip has {count} members, which is past the limit of {MAX_MEMBERS}")
    members: dict[str, Member] = {}
    for _ in range(count):
        fields = record(_CENTRAL, position, _CENTRAL_MAGIC)
        flags, method, _, _, _, stored_size, size, name_size, extra_size, comment_size, _, _, _, start = fields[2:]
        position += _CENTRAL.size + name_size
        name = bytes(part(position - name_size, name_size)).decode("ascii", "replace")
        size, stored_size, start = _widened(part(position, extra_size), [size, stored_size, start])
        position += extra_size + comment_size
        if name in members or flags & 1 or method not in (_STORED, _DEFLATED):
            raise ArchiveError(f"the member {name[:80]!a} is repeated, encrypted, or compressed in an unknown way")
        if method == _STORED and size != stored_size:
            raise ArchiveError(f"the zip is corrupted: the member {name[:80]!a} has two sizes")
        start += _LOCAL.size + sum(record(_LOCAL, start, MAGIC)[-2:])
        members[name] = Member(name, place(start, stored_size), size, method == _DEFLATED, start)
    return members


def _widened(extra: memoryview, values: list[int]) -> list[int]:
    while _TOO_LARGE in values and len(extra) >= 4:
        kind, size = struct.unpack_from("<2H", extra)
        count = values.count(_TOO_LARGE)
        if kind == _ZIP64 and 8 * count <= min(size, len(extra) - 4):
            wide = iter(struct.unpack_from(f"<{count}Q", extra, 4))
            return [next(wide) if value == _TOO_LARGE else value for value in values]
        extra = extra[4 + size :]
    return values
