"""Stand-ins for the bools that only a run can tell. The program gets one only where it asks nothing but its truth."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from drypoint.capture.symbolic.numbers import Numbers, node_of
from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.symbolic.symnodes import COMPARISONS
from drypoint.capture.tracer import TorchTracer
from drypoint.host.internals import TensorBase
from drypoint.ir.conditions import Condition
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Sym
from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import Operator
from drypoint.pytrace.tracer import rule

# Given tensors and numbers, each of these asks one question at most, and returns the answer.
_ASKING = (bool, TensorBase.item, TensorBase.equal, TensorBase.allclose, TensorBase.is_nonzero)
_ASKING += (torch.equal, torch.allclose, torch.is_nonzero, math.isnan, math.isinf, math.isfinite)  # type: ignore[assignment]
_DIFFERS = Operator(operator.ne, "__ne__", "__ne__")


class Question(kinds.Transient):
    """Whether a scalar of the graph is true, or whether a condition on sizes comes out as `wanted`.

    `settle` answers it for this call or this path alone, as if it had never been left open.
    """

    def __init__(self, subject: Value | Condition, wanted: bool, settle: Callable[[], bool]) -> None:
        self.subject, self.wanted, self.settle = subject, wanted, settle

    @staticmethod
    def of(t: TorchTracer, predicate: Value) -> Question:
        return Question(predicate, True, lambda: t.unwatched(t.numbers.of_value, predicate))

    def predicate(self) -> Value:
        return self.subject.taken(self.wanted).predicate() if isinstance(self.subject, Condition) else self.subject

    def __bool__(self) -> bool:
        return self.settle()


rule(Question.__bool__)(lambda t, _, question: question.settle())


def is_plain_operand(t: TorchTracer, value: Any) -> bool:
    is_tensor = t.class_of(value) in t.plain_tensors and not t.subclasses.in_use
    return is_tensor or bool(node_of(value)) or type(value) in (int, float, bool)


def is_asking(function: Any) -> bool:
    return any(function is known for known in _ASKING)


def left_open(t: TorchTracer, ask: Callable[[], Any]) -> Any:
    """What `ask` gives, or a `Question` if it would have to look at a value of the graph for that."""
    asked: list[Value] = []

    def suppose(predicate: Value) -> bool:
        if t.policy.is_constant(predicate):
            return t.policy.decide(predicate)
        asked.append(predicate)
        return True

    count, t.numbers.supposing = t.numbers.asked, suppose
    try:
        result = ask()
    finally:
        t.numbers.asked, t.numbers.supposing = count, None
    if asked and (asked[1:] or result is not True):
        t.refuse("a test that asks several things of tensors' values")
    return Question.of(t, asked[0]) if asked else result


def compared(t: TorchTracer, a: Any, b: Any, op: Operator, on_sizes: bool) -> Any:
    """A comparison of two numbers. Unless `on_sizes`, one that the inputs' sizes decide is answered at once."""

    def settle() -> Any:
        return t.binary(a, b, op)

    operands: list[Any] = [node.size if (node := node_of(x)) else x for x in (a, b)]
    if all(type(x) is Sym or (type(x) is int and abs(x) <= LIMIT) for x in operands):
        condition, wanted = t.unwatched(COMPARISONS[op.function], *operands)
        is_open = (on_sizes or t.symbols.is_late(condition.gap)) and t.unwatched(t.symbols.known, condition) is None
        return Question(condition, wanted, settle) if is_open else settle()
    t.locate()
    found = left_open(t, lambda: t.unwatched(Numbers.compute, t.numbers, op.function, a, b))
    return Question(found.subject, True, settle) if type(found) is Question else found


def truth_of(t: TorchTracer, value: Any, on_sizes: bool) -> Question | bool:
    if type(value) is Question:
        is_known = isinstance(value.subject, Condition) and t.unwatched(t.symbols.known, value.subject) is not None
        return value.settle() if is_known else value
    if node_of(value):
        return compared(t, value, 0, _DIFFERS, on_sizes)
    return left_open(t, lambda: t.truth(value)) if is_plain_operand(t, value) else t.truth(value)
