"""Load a relocatable ELF object for x86-64 or AArch64: map it, relocate it, make it executable.

Code for Windows is ELF too, with that system's calling convention.
"""

import mmap
import struct
from collections.abc import Callable
from typing import NamedTuple

from drypoint.system import cpus
from drypoint.system.libraries import LoadError, function_address, require_support
from drypoint.system.memory import MappedCode

_HEADER, SECTION, SYMBOL, RELOCATION = map(struct.Struct, ("<18xH20xQ12xH", "<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
SYMBOL_TABLE, RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITABLE, _ALLOCATED = 1, 2


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def sections_of(code: bytes) -> list[Section]:
    _, table, count = _HEADER.unpack_from(code)
    return [Section(*SECTION.unpack_from(code, table + i * SECTION.size)) for i in range(count)]


def write_section(code: bytearray, number: int, section: Section) -> None:
    """Replace an entry of an object's table of sections."""
    _, table, _ = _HEADER.unpack_from(code)
    SECTION.pack_into(code, table + number * SECTION.size, *section)


def _field(word: int, value: int, shift: int, bits: int) -> int:
    mask = (1 << bits) - 1
    return word & ~(mask << shift) | (value & mask) << shift


def _page_distance(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return _field(_field(word, pages, 29, 2), pages >> 2, 5, 19)


def _page_offset(scale: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: _field(word, (target & 0xFFF) >> scale, 10, 12)


class _Machine(NamedTuple):
    number: int
    stub: bytes  # jumps to the address in the 8 bytes after it
    patches: dict[int, Callable[[int, int, int], int]]  # relocation type: (32-bit word, target, place) to the new word


_MACHINES = {
    "x86_64": _Machine(
        62,
        b"\xff\x25\x02\x00\x00\x00\xcc\xcc",
        dict.fromkeys((2, 4), lambda word, target, place: target - place),  # PC32, PLT32
    ),
    "aarch64": _Machine(
        183,
        struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
        {
            261: lambda word, target, place: target - place,  # PREL32
            275: _page_distance,  # ADR_PREL_PG_HI21
            **{type: _page_offset(scale) for type, scale in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()},
            **dict.fromkeys((282, 283), lambda word, target, place: _field(word, (target - place) >> 2, 0, 26)),
        },
    ),
}


class Library:
    """Loaded code, which is unmapped when this object goes. `symbols` gives each function's address."""

    def __init__(self, code: bytes, external: Callable[[str], int] = function_address) -> None:
        require_support()
        machine = _MACHINES[cpus.machine()]
        number, _, _ = _HEADER.unpack_from(code)
        if not code.startswith(b"\x7fELF\x02\x01") or number != machine.number:
            raise LoadError(f"the code is not for {cpus.machine()}")
        sections = sections_of(code)

        def contents(section: Section) -> bytes:
            return code[section.offset : section.offset + section.size]

        image = bytearray()
        starts: dict[int, int] = {}

        def lay_out(flags: int, padding: int) -> None:
            for index, section in enumerate(sections):
                if section.flags & (_ALLOCATED | _WRITABLE) == flags:
                    image.extend(bytes(-len(image) % max(section.alignment, 1)))
                    starts[index] = len(image)
                    image.extend(bytes(section.size) if section.type == _NO_BITS else contents(section))
            image.extend(bytes(-len(image) % padding))

        symbol_table = next(section for section in sections if section.type == SYMBOL_TABLE)
        names = contents(sections[symbol_table.link])
        symbols = [
            (names[start : names.index(0, start)].decode(), home, value)
            for start, _, _, home, value, _ in SYMBOL.iter_unpack(contents(symbol_table))
        ]
        stubs = {}
        for name in [name for name, home, _ in symbols if name and home == 0]:
            stubs[name] = len(image)
            image += machine.stub + struct.pack("<Q", external(name))
        lay_out(_ALLOCATED, mmap.PAGESIZE)
        code_size = len(image)
        lay_out(_ALLOCATED | _WRITABLE, 1)
        places = [starts.get(home, 0) + value if home else stubs.get(name, 0) for name, home, value in symbols]
        defined = {name: place for (name, home, _), place in zip(symbols, places) if home}
        # Every patch is relative, or within a page, so the image does not depend on where it is mapped.
        for section in sections:
            if section.type == RELOCATIONS and section.info in starts:
                for offset, type, symbol, addend in RELOCATION.iter_unpack(contents(section)):
                    if type not in machine.patches:
                        raise LoadError(f"the code has a relocation of type {type}, which is not supported")
                    place = starts[section.info] + offset
                    (word,) = struct.unpack_from("<I", image, place)
                    word = machine.patches[type](word, places[symbol] + addend, place)
                    struct.pack_into("<I", image, place, word & 0xFFFFFFFF)
        self._memory = MappedCode(image, code_size)
        self.symbols = {name: self._memory.address + place for name, place in defined.items()}
