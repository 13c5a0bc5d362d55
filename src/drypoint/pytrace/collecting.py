"""Turn a generator's code into that of a plain function, which gives a list of all that the generator yields."""

import dis
import inspect
import weakref
from types import CodeType

from drypoint.pytrace.bytecode import Instruction, decode, encode
from drypoint.pytrace.hooks import ARITHMETIC

_LIST = "<what is yielded>"  # the name of the variable
_EXTEND = next(number for number, op in enumerate(ARITHMETIC) if op.in_place == "__iadd__")
_ON_SLOTS = frozenset(dis.opname[number] for number in (*dis.haslocal, *dis.hasfree))
_made: dict[int, tuple[weakref.ref[CodeType], CodeType | None]] = {}  # by identity, as instrumented code is


def collecting(code: CodeType) -> CodeType | None:
    """None if the generator has no loop of its own, or yields from another one."""
    key, forget = id(code), _made.pop
    if key not in _made:
        _made[key] = weakref.ref(code, lambda _: forget(key, None)), _rewritten(code)
    return _made[key][1]


def has_handlers(code: CodeType) -> bool:
    """Whether `code` has a `with` or a `try`, inside which a generator might be suspended."""
    return any(x.opname == "PUSH_EXC_INFO" for x in dis.get_instructions(code))


def _rewritten(code: CodeType) -> CodeType | None:
    instructions, handlers = decode(code)
    names, slot = {x.name for x in instructions}, code.co_nlocals
    pairs = [divmod(x.arg, 16) for x in instructions if x.name.count("_FAST") == 2]
    if "SEND" in names or not any("BACKWARD" in name for name in names) or any(max(pair) >= slot for pair in pairs):
        return None
    result, previous = [], ""
    for old in instructions:
        if old.name in _ON_SLOTS and old.name.count("_FAST") < 2 and old.arg >= slot:  # cells come after the new slot
            old.arg += 1
        (name, arg), *rest = _replacement(old, previous, slot, len(code.co_consts))
        previous, old.name, old.arg = old.name, name, arg
        result.append(old)
        for pair in rest:
            result.append(Instruction(*pair))
            result[-1].line = old.line
    return encode(
        code,
        result,
        handlers,
        co_flags=code.co_flags & ~inspect.CO_GENERATOR,
        co_nlocals=slot + 1,
        co_varnames=(*code.co_varnames, _LIST),
        co_consts=(*code.co_consts, None),
        co_stacksize=code.co_stacksize + 2,
    )


def _replacement(old: Instruction, previous: str, slot: int, none: int) -> list[tuple[str, int]]:
    """`slot` holds the list, and the constant at `none` is None."""
    give = [("LOAD_FAST", slot), ("RETURN_VALUE", 0)]
    match old.name:
        case "RETURN_GENERATOR":  # the value that starts a generator is dropped next
            return [("BUILD_LIST", 0), ("STORE_FAST", slot), ("LOAD_CONST", none)]
        case "YIELD_VALUE":
            add = [("BUILD_LIST", 1), ("LOAD_FAST", slot), ("SWAP", 2), ("BINARY_OP", _EXTEND)]
            return [*add, ("POP_TOP", 0), ("LOAD_CONST", none)]
        case "RESUME" if previous == "YIELD_VALUE":
            return [("NOP", 0)]
        case "RETURN_VALUE":
            return [("POP_TOP", 0), *give]
        case "RETURN_CONST":
            return give
    return [(old.name, old.arg)]
