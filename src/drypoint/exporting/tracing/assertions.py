"""Tell from the bytecode that a branch is an assertion, so that its failing side is recorded only once."""

import dis
import functools
from collections.abc import Hashable
from types import CodeType
from typing import NamedTuple

from drypoint.pytrace.instrument import is_instrumented
from drypoint.pytrace.tracer import Tracer, callers

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class Assertion(NamedTuple):
    """A branch that raises one fixed error unless its condition is `passing`. `stack` is where the call has got to."""

    passing: bool
    stack: Hashable


def assertion_at(tracer: Tracer) -> Assertion | None:
    """The assertion for which the program is asking whether a tensor is true, if it is one."""
    stack = tuple((frame.f_code, frame.f_lasti) for frame in callers() if is_instrumented(frame.f_code))
    if not stack or (passing := _passing_answer(*stack[0])) is None or tracer.is_in_try():
        return None
    return Assertion(passing, stack)


@functools.lru_cache(1024)
def _passing_answer(code: CodeType, offset: int) -> bool | None:
    """The answer that goes on, if the instruction after `offset` is a branch of which the other side only raises."""
    instructions = list(dis.get_instructions(code))
    jump, *rest = (each for each in instructions if each.offset > offset and each.opname != "EXTENDED_ARG")
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("_TRUE", "_FALSE")):
        return None
    jumps_if = jump.opname.endswith("_TRUE")
    if _only_raises(rest):
        return jumps_if
    return not jumps_if if _only_raises([each for each in instructions if each.offset >= jump.argval]) else None


def _only_raises(instructions: list[dis.Instruction]) -> bool:
    """Whether they go straight to a `raise`, and use no variable that could change its message."""
    for each in instructions:
        if each.opname == "RAISE_VARARGS":
            return True
        if each.opcode in _JUMPS or each.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_", "RETURN", "YIELD")):
            return False
    return False
