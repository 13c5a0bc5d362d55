"""The object code of a plan's kernels. They are compiled in parts, which are then linked into one ELF object."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from drypoint.codegen import build_objects, write_module
from drypoint.ir.kernels import Kernel, Target
from drypoint.ir.plan import Image
from drypoint.runtime.native.elf import RELOCATION, RELOCATIONS, SECTION, SYMBOL, SYMBOL_TABLE, Section, sections_of

_HEADER_SIZE = 64
_STRING_TABLE = 3
_SPECIAL_HOMES = 0xFF00  # from here on, a symbol's home is no section's number


class _Symbol(NamedTuple):
    name: int
    info: int
    visibility: int
    home: int
    value: int
    size: int


def build_image(kernels: Sequence[Kernel], target: Target, triple: str = "") -> Image:
    """`triple` is LLVM's name for a platform other than this one."""
    module, launches = write_module(kernels, target, triple)
    objects = build_objects(module.parts(), target.features, triple)
    return Image(objects[0] if len(objects) == 1 else link(objects), launches)


def link(objects: Sequence[bytes]) -> bytes:
    """One relocatable object with the sections of all, side by side, and one table of symbols.

    It counts on LLVM's habit of keeping the names of sections and of symbols in one table.
    """
    names = bytearray()
    sections: list[tuple[Section, bytes, int]] = []  # with the contents, and the number of the object
    private: dict[tuple[int, int], _Symbol] = {}  # by the object's number, and the symbol's there
    public: dict[bytes, _Symbol] = {}
    keys: list[list[tuple[int, int] | bytes]] = []  # of each object's symbols, in one of those two
    for number, code in enumerate(objects):
        own = [(section, code[section.offset : section.offset + section.size]) for section in sections_of(code)]
        table, entries = next(pair for pair in own if pair[0].type == SYMBOL_TABLE)
        strings = own[table.link][1]
        kept = [old for old in range(1, len(own)) if own[old][0].type not in (SYMBOL_TABLE, _STRING_TABLE)]
        homes = {old: new for new, old in enumerate(kept, 1 + len(sections))}
        for section, contents in map(own.__getitem__, kept):
            patched = homes[section.info] if section.type == RELOCATIONS else 0
            sections.append((section._replace(name=len(names) + section.name, info=patched), contents, number))
        keys.append([(0, 0)])
        for index, symbol in list(enumerate(map(_Symbol._make, SYMBOL.iter_unpack(entries))))[1:]:
            name = strings[symbol.name : strings.index(0, symbol.name)]
            home = homes[symbol.home] if 0 < symbol.home < _SPECIAL_HOMES else symbol.home
            moved = symbol._replace(name=symbol.name and len(names) + symbol.name, home=home)
            if index < table.info:
                private[number, index] = moved
            elif home or name not in public:
                public[name] = moved
            keys[-1].append((number, index) if index < table.info else name)
        names += strings

    positions = {key: position for position, key in enumerate([(0, 0), *private, *public])}
    table_number = 1 + len(sections)
    written = []
    for section, contents, number in sections:
        if section.type == RELOCATIONS:
            section, patches = section._replace(link=table_number), RELOCATION.iter_unpack(contents)
            contents = b"".join(
                RELOCATION.pack(offset, kind, positions[keys[number][symbol]], addend)
                for offset, kind, symbol, addend in patches
            )
        written.append((section, contents))
    entries = bytes(SYMBOL.size) + b"".join(SYMBOL.pack(*x) for x in (*private.values(), *public.values()))
    table = Section(len(names), SYMBOL_TABLE, 0, 0, 0, 0, table_number + 1, 1 + len(private), 8, SYMBOL.size)
    strings_section = Section(len(names) + len(b".symtab\0"), _STRING_TABLE, 0, 0, 0, 0, 0, 0, 1, 0)
    written += [(table, entries), (strings_section, bytes(names) + b".symtab\0.strtab\0")]
    return _object_of(objects[0][:_HEADER_SIZE], written)


def _object_of(header: bytes, sections: Sequence[tuple[Section, bytes]]) -> bytes:
    """The file for sections and their contents. The last section holds the names."""
    file, table = bytearray(header), bytearray(SECTION.size)
    for section, contents in sections:
        file += bytes(-len(file) % max(section.alignment, 1))
        table += SECTION.pack(*section._replace(offset=len(file), size=len(contents)))
        file += contents
    file += bytes(-len(file) % 8)
    struct.pack_into("<Q", file, 40, len(file))  # where the table of sections lies
    struct.pack_into("<HH", file, 60, len(sections) + 1, len(sections))  # its length, and the section of names
    return bytes(file + table)
