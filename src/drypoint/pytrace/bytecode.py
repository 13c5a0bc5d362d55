"""Take a code object apart into instructions, and put it together again with its jumps, handlers and lines."""

import dis
import functools
import itertools
import opcode
import operator
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple


class Dialect(NamedTuple):
    """What differs between Python versions, beyond which instructions exist."""

    null_first: bool  # a call's empty `self` slot lies below the callable, not above it
    compare_shift: int  # of the operator in COMPARE_OP's argument
    subscript: tuple[str, int]


DIALECTS = {
    (3, 11): Dialect(True, 0, ("BINARY_SUBSCR", 0)),
    (3, 12): Dialect(True, 4, ("BINARY_SUBSCR", 0)),
    (3, 13): Dialect(False, 5, ("BINARY_SUBSCR", 0)),
    (3, 14): Dialect(False, 5, ("BINARY_OP", 26)),
}
SUPPORTED = sys.implementation.name == "cpython" and sys.version_info[:2] in DIALECTS

_ENTRIES: Any = getattr(opcode, "_inline_cache_entries", {})
_CACHES: dict[str, int] = _ENTRIES if isinstance(_ENTRIES, dict) else dict(zip(dis.opname, _ENTRIES))
_JUMPS = frozenset(dis.opname[number] for number in dis.hasjrel)


class Instruction:
    __slots__ = ("arg", "line", "name", "position", "target")

    def __init__(self, name: str, arg: int = 0, target: "Instruction | None" = None) -> None:
        self.name, self.arg, self.target = name, arg, target
        self.line: int | None = None
        self.position = 0


class Handler(NamedTuple):
    start: Instruction
    end: Instruction
    target: Instruction
    depth_and_lasti: int


def _backward(name: str) -> bool:
    return "BACKWARD" in name or name == "END_ASYNC_FOR"


def _numbers(table: bytes) -> Iterator[int]:
    number = 0
    for byte in table:
        number = number << 6 | byte & 63
        if not byte & 64:
            yield number
            number = 0


def decode(code: CodeType) -> tuple[list[Instruction], list[Handler]]:
    """The last instruction is a marker for the end, and is not encoded."""
    raw = code.co_code
    lines = [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]
    at: dict[int, Instruction] = {}
    jumps = []
    position = start = arg = 0
    while 2 * position < len(raw):
        name, arg = dis.opname[raw[2 * position]], arg << 8 | raw[2 * position + 1]
        position += 1 + _CACHES.get(name, 0)
        if name != "EXTENDED_ARG":
            at[start] = instruction = Instruction(name, arg)
            instruction.line = lines[position - 1]
            if name in _JUMPS:
                jumps.append((instruction, position - arg if _backward(name) else position + arg))
            start, arg = position, 0
    at[position] = Instruction("NOP")
    for instruction, target in jumps:
        instruction.target = at.get(target, instruction)
    numbers = _numbers(code.co_exceptiontable)
    handlers = [Handler(at[first], at[first + size], at[to], rest) for first, size, to, rest in zip(*[numbers] * 4)]
    return list(at.values()), handlers


def is_in_try(code: CodeType, line: int) -> bool:
    """Whether a `try` statement of `code` would handle an exception that `line` raises. A `with` block is none."""
    instructions, handlers = decode(code)
    place = {instruction: number for number, instruction in enumerate(instructions)}
    pending = {place[instruction] for instruction in instructions if instruction.line == line}
    for start, end, target, _ in handlers * len(handlers):  # a handler may raise into any other
        if any(place[start] <= number < place[end] for number in pending):
            if target.name == "PUSH_EXC_INFO" and instructions[place[target] + 1].name != "WITH_EXCEPT_START":
                return True
            pending.add(place[target])
    return False


@functools.lru_cache(4096)
def _encoded(name: str, arg: int) -> bytes:
    """With its prefixes before it, and its caches after."""
    *high, low = arg.to_bytes(max(1, (arg.bit_length() + 7) // 8))
    prefixes = [byte for part in high for byte in (dis.EXTENDED_ARG, part)]
    return bytes((*prefixes, dis.opmap[name], low)) + bytes(2 * _CACHES.get(name, 0))


def encode(
    code: CodeType, instructions: Sequence[Instruction], handlers: Sequence[Handler], **changes: Any
) -> CodeType:
    jumps = [(instruction, instruction.target) for instruction in instructions if instruction.target]
    for instruction, _ in jumps:
        instruction.arg = 0
    pieces = {instruction: _encoded(instruction.name, instruction.arg) for instruction in instructions}
    settled = False
    while not settled:  # a longer jump may need a prefix, which lengthens others
        position, settled = 0, True
        for instruction, piece in pieces.items():
            instruction.position = position
            position += len(piece) >> 1
        for instruction, target in jumps:
            units = len(pieces[instruction]) >> 1
            instruction.arg = abs(target.position - instruction.position - units)
            pieces[instruction] = _encoded(instruction.name, instruction.arg)
            settled &= 2 * units == len(pieces[instruction])
    del pieces[instructions[-1]]
    raw, lines, line = b"".join(pieces.values()), bytearray(), code.co_firstlineno
    for own_line, run in itertools.groupby(pieces, operator.attrgetter("line")):
        # An entry covers up to 8 units. Kind 13 is a line without columns, and 15 is none.
        for left in range(sum(map(len, map(pieces.__getitem__, run))) >> 1, 0, -8):
            lines.append(128 | (15 if own_line is None else 13) << 3 | min(left, 8) - 1)
            if own_line is not None:
                step, line = own_line - line, own_line
                lines += _varint(2 * abs(step) + (step < 0), big_endian=False)
    table = bytearray()
    for start, end, target, rest in handlers:
        first = len(table)
        for number in (start.position, end.position - start.position, target.position, rest):
            table += _varint(number, big_endian=True)
        table[first] |= 128
    return code.replace(co_code=raw, co_linetable=bytes(lines), co_exceptiontable=bytes(table), **changes)


def _varint(number: int, big_endian: bool) -> bytes:
    if number < 64:
        return bytes((number,))
    *rest, last = [number >> shift & 63 for shift in range(0, number.bit_length(), 6)][:: -1 if big_endian else 1]
    return bytes([digit | 64 for digit in rest] + [last])
