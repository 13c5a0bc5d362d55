"""What a function's bytecode shows without being run: the names that it uses, and the objects that it may keep."""

import dis
import functools
import inspect
import itertools
import re
from types import CodeType
from typing import NamedTuple

ITEM_STORE, IN_PLACE = "[] =", "+="  # stand among the names for those instructions
_INSERTIONS = ("append", "appendleft", "extend", "insert", "put", "update", "setdefault")
_ALIASES = ("detach", "data", "numpy", "view", "reshape", "flatten", "contiguous", "to", "cpu", "float", "T")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class CodeNames(NamedTuple):
    """The names in some code."""

    used: frozenset[str]  # with the strings that could be names
    assigned: frozenset[str]  # attributes
    rebound: frozenset[str]  # globals and free variables
    imported: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    used, assigned, rebound, imported = set(code.co_names), set[str](), set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if re.fullmatch("(STORE|DELETE)_ATTR", instruction.opname):
            assigned.add(instruction.argval)
        elif re.fullmatch("(STORE|DELETE)_(GLOBAL|DEREF)", instruction.opname):
            rebound.add(instruction.argval)
        elif re.fullmatch("(STORE|DELETE)_(SUBSCR|SLICE)", instruction.opname):
            used.add(ITEM_STORE)
        elif instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="):
            used.add(IN_PLACE)
        elif instruction.opname == "IMPORT_NAME":
            imported.add(instruction.argval)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            for names, inner in zip((used, assigned, rebound, imported), names_in(constant)):
                names.update(inner)
        parts = constant if type(constant) is tuple else (constant,)
        used.update(part for part in parts if type(part) is str and part.isidentifier())
    return CodeNames(*map(frozenset, (used, assigned, rebound - {*code.co_cellvars}, imported)))


class Keeping(NamedTuple):
    """What becomes of the objects that pass through some code."""

    stores_argument: bool
    stores_result: bool
    returns_state: bool  # a global, a free variable, an attribute or an item, as it is


@functools.lru_cache(maxsize=4096)
def keeping_in(code: CodeType) -> Keeping:
    instructions = [x for x in dis.get_instructions(code) if x.positions and x.positions.lineno]
    returned, returns_state = set[str](), False
    for instruction, after in itertools.pairwise(instructions):
        if after.opname == "RETURN_VALUE":
            returned.update(_variables(instruction))
            is_item = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
            returns_state |= is_item or instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    stored, arguments = _stored_variables(instructions), inspect.getargs(code)
    return Keeping(bool(stored & {*arguments.args, arguments.varargs}), bool(stored & returned), returns_state)


class _Span(NamedTuple):
    """A stretch of source text, from one line and column to another."""

    start: tuple[int, int]
    end: tuple[int, int]


def _span(instruction: dis.Instruction) -> _Span:
    line, end_line, column, end_column = [number or 0 for number in instruction.positions or ()]
    return _Span((line, column), (end_line, end_column))


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """The local variables that an instruction loads."""
    if not instruction.opname.startswith("LOAD_FAST"):
        return ()
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _stored_variables(instructions: list[dis.Instruction]) -> set[str]:
    """Those that appear on a line which stores something, other than in its target or inside a computation."""
    methods = [x for x in instructions if x.opname in _ATTRIBUTE_LOADS]
    stores = [x for x in instructions if re.fullmatch("STORE_(ATTR|GLOBAL|DEREF|SUBSCR)", x.opname)]
    stores += [x for x in methods if x.argval in _INSERTIONS]
    passing_on = {_span(x).start for x in methods if x.argval in (*_INSERTIONS, *_ALIASES)}
    computations = [x for x in methods if x.argval not in _ALIASES]
    computations += [x for x in instructions if x.opname.startswith(("BINARY_", "COMPARE_", "UNARY_", "FORMAT_"))]
    computations += [x for x in instructions if x.opname.startswith("CALL") and _span(x).start not in passing_on]
    lines, excluded = {_span(x).start[0] for x in stores}, [*map(_span, (*stores, *computations))]
    stored = set[str]()
    for instruction in instructions:
        start, end = _span(instruction)
        if start[0] in lines and not any(other.start <= start and end <= other.end for other in excluded):
            stored.update(_variables(instruction))
    return stored
