"""Make a static library of ELF objects, with no linker or `ar`: rename their symbols, add bytes, and index them."""

import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from drypoint._errors import ArchiveError
from drypoint.runtime.native.elf import SYMBOL, SYMBOL_TABLE, sections_of, write_section

_GLOBAL, _HIDDEN = 1, 2
_MAX_MEMBER = 10**10  # `ar` writes a size in ten digits


class Member(NamedTuple):
    """An object file, as a run of flat buffers, and the global symbols that it defines."""

    parts: Sequence[Any]
    symbols: Sequence[str]


def with_prefix(code: bytes, prefix: str) -> Member:
    """The object, with each global symbol that it defines renamed, and hidden from a shared library's users."""
    image, sections, renamed = bytearray(code), sections_of(code), []
    table = next(section for section in sections if section.type == SYMBOL_TABLE)
    strings = sections[table.link]
    names = bytearray(code[strings.offset : strings.offset + strings.size])
    for place in range(table.offset, table.offset + table.size, SYMBOL.size):
        start, info, _, home, value, size = SYMBOL.unpack_from(code, place)
        if home and info >> 4 == _GLOBAL:
            renamed.append(prefix + names[start : names.index(0, start)].decode())
            SYMBOL.pack_into(image, place, len(names), info, _HIDDEN, home, value, size)
            names += renamed[-1].encode() + b"\0"
    write_section(image, table.link, strings._replace(offset=len(image), size=len(names)))
    return Member([image, names], renamed)


def with_contents(code: bytes, symbol: str, parts: Sequence[Any]) -> Member:
    """An object of one byte of data, with `parts` in place of that byte."""
    image = bytearray(code + bytes(-len(code) % 64))
    number, section = next((n, each) for n, each in enumerate(sections_of(code)) if each.flags and each.size == 1)
    write_section(image, number, section._replace(offset=len(image), size=sum(map(len, parts))))
    return Member([image, *parts], [symbol])


def write_static_library(file: BinaryIO, members: Sequence[Member]) -> None:
    """Write a GNU `ar` archive with an index of symbols. Only the last member may end past 4 GB."""
    sizes = [sum(map(len, member.parts)) for member in members]
    if max(sizes) >= _MAX_MEMBER:
        raise ArchiveError("a static library cannot hold 10 GB of weights; export the model with a precision")
    symbols = [(symbol, number) for number, member in enumerate(members) for symbol in member.symbols]
    names = b"".join(symbol.encode() + b"\0" for symbol, _ in symbols)
    index_size = 4 + 4 * len(symbols) + len(names)
    starts = [len(b"!<arch>\n")]
    for size in (index_size, *sizes):
        starts.append(starts[-1] + len(_heading("", 0)) + size + size % 2)
    index = struct.pack(f">{1 + len(symbols)}I", len(symbols), *(starts[1 + number] for _, number in symbols)) + names
    file.write(b"!<arch>\n")
    for name, parts in [("/", [index]), *((f"{number}.o/", member.parts) for number, member in enumerate(members))]:
        file.write(_heading(name, size := sum(map(len, parts))))
        file.writelines([*parts, b"\n" * (size % 2)])


def _heading(name: str, size: int) -> bytes:
    """A member's name, date, owner, group, mode and size."""
    return f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()
