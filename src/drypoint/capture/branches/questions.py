"""Stand-ins for the bools that only a run can tell. The program gets one only where it asks nothing but its truth."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from drypoint.capture.branches.choices import indicator_of
from drypoint.capture.symbolic.numbers import Deferred, Numbers, node_of
from drypoint.capture.symbolic.symnodes import as_size, size_comparison
from drypoint.capture.tracer import TorchTracer
from drypoint.host.internals import TensorBase
from drypoint.ir.conditions import Condition
from drypoint.ir.graph import Value
from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import Operator
from drypoint.pytrace.tracer import rule

# Given tensors and numbers, each of these asks one question at most, and returns the answer.
_ASKING = (bool, TensorBase.item, TensorBase.equal, TensorBase.allclose, TensorBase.is_nonzero)
_ASKING += (torch.equal, torch.allclose, torch.is_nonzero, math.isnan, math.isinf, math.isfinite)  # type: ignore[assignment]
_DIFFERS = Operator(operator.ne, "__ne__", "__ne__")

# Whether a branch on a condition on sizes is to be joined or, given None, one on a tensor's value.
Wanted = Callable[[Condition | None], bool]


class Question(kinds.Transient):
    """Whether a scalar of the graph is true, or whether a condition on sizes comes out as `wanted`.

    `settle` answers it for this call or this path alone, as if it had never been left open.
    """

    def __init__(self, subject: Value | Condition, wanted: bool, settle: Callable[[], bool]) -> None:
        self.subject, self.wanted, self.settle = subject, wanted, settle

    @staticmethod
    def of(t: TorchTracer, predicate: Value) -> Question:
        return Question(predicate, True, lambda: t.unwatched(t.numbers.of_value, predicate))

    @staticmethod
    def on_sizes(t: TorchTracer, condition: Condition) -> Question:
        asked, wanted = (condition.opposite, False) if condition.relation == "!=" else (condition, True)
        margin = t.numbers.of_size(condition.margin)
        return Question(asked, wanted, lambda: t.compute(operator.ge, margin, 0))

    @property
    def condition(self) -> Condition | None:
        """Where it is true, if it is about sizes."""
        return self.subject.taken(self.wanted) if isinstance(self.subject, Condition) else None

    def predicate(self) -> Value:
        return self.subject.taken(self.wanted).predicate() if isinstance(self.subject, Condition) else self.subject

    def __bool__(self) -> bool:
        return self.settle()


rule(Question.__bool__)(lambda t, _, question: question.settle())


@dataclass(frozen=True)
class _Flag:
    """The function of a deferred bool that is true where `condition` holds. It takes the condition's indicator."""

    condition: Condition

    def __call__(self, indicator: int) -> bool:
        return indicator > 0


def deferred_flag(t: TorchTracer, condition: Condition) -> Deferred:
    """A stand-in that the program may keep and pass on. A branch on it can be joined, and any other use fixes it."""
    return Deferred(bool, _Flag(condition), (t.numbers.of_size(indicator_of(condition)),))


def _is_flag(value: Any) -> bool:
    return type(value) is Deferred and type(value.function) is _Flag


def as_condition(value: Any) -> Condition | None:
    """Where `value` is true, if it is a bool, a size or a question about sizes."""
    if type(value) is Question:
        return value.condition
    if _is_flag(value):
        return value.function.condition
    size = int(value) if type(value) is bool else as_size(value)
    return None if size is None else Condition("!=", size)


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


def _is_open(t: TorchTracer, condition: Condition) -> bool:
    return t.symbols.known(condition) is None and t.symbols.implied(condition) is None


def compared(t: TorchTracer, a: Any, b: Any, op: Operator, wanted: Wanted) -> Any:
    """A comparison of two numbers. One that is not `wanted` open is answered at once."""

    def settle() -> Any:
        return t.binary(a, b, op)

    if asked := t.unwatched(size_comparison, op.function, a, b):
        condition, answer = asked
        is_open = t.unwatched(lambda: wanted(condition) and _is_open(t, condition))
        return Question(condition, answer, settle) if is_open else settle()
    if not wanted(None):
        return settle()
    t.locate()
    found = left_open(t, lambda: t.unwatched(Numbers.compute, t.numbers, op.function, a, b))
    return Question(found.subject, True, settle) if type(found) is Question else found


def truth_of(t: TorchTracer, value: Any, wanted: Wanted) -> Question | bool:
    if _is_flag(value):
        value = t.unwatched(Question.on_sizes, t, value.function.condition)
    if type(value) is Question:
        is_known = isinstance(value.subject, Condition) and not t.unwatched(_is_open, t, value.subject)
        return value.settle() if is_known else value
    if node_of(value):
        return compared(t, value, 0, _DIFFERS, wanted)
    return left_open(t, lambda: t.truth(value)) if wanted(None) and is_plain_operand(t, value) else t.truth(value)
