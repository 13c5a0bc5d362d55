"""What torch's `SymInt`, `SymFloat` and `SymBool` hold, in the form that its C++ and its own Python call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.conditions import Condition
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size
from drypoint.pytrace.sources import Source

if TYPE_CHECKING:
    from drypoint.capture.symbolic.numbers import Numbers

# A comparison of two sizes holds if this condition comes out as wanted.
COMPARISONS: dict[Any, Callable[[Size, Size], tuple[Condition, bool]]] = {
    operator.eq: lambda a, b: (Condition("==", a - b), True),
    operator.ne: lambda a, b: (Condition("==", a - b), False),
    operator.ge: lambda a, b: (Condition(">=", a - b), True),
    operator.lt: lambda a, b: (Condition(">=", a - b), False),
    operator.le: lambda a, b: (Condition(">=", b - a), True),
    operator.gt: lambda a, b: (Condition(">=", b - a), False),
}
_TRUE = Condition("==", 0)


def as_size(number: Any) -> Size | None:
    """The size that one of the program's numbers is, if it is a stand-in for one or a small int."""
    if type(number) is torch.SymInt:
        return number.node.size
    return number if type(number) is int and abs(number) <= LIMIT else None


def size_comparison(function: Any, *numbers: Any) -> tuple[Condition, bool] | None:
    """What `COMPARISONS` gives, if `function` is one of them and both `numbers` are sizes."""
    operands: list[Any] = [*map(as_size, numbers)]
    return COMPARISONS[function](*operands) if None not in operands and function in COMPARISONS else None


class _Node:
    numbers: Numbers
    kind: type
    shape_env = None

    def is_int(self) -> bool:
        return self.kind is int

    def is_float(self) -> bool:
        return self.kind is float

    def is_bool(self) -> bool:
        return self.kind is bool

    def is_nested_int(self) -> bool:
        return False

    is_constant = is_nested_int

    def has_hint(self) -> bool:
        """With hints, torch finds out how a tensor lies by asking of each size whether it is 1."""
        return not self.numbers.symbols.general_layouts

    def wrap_int(self, number: int) -> NumberNode:
        return NumberNode(self.numbers, int, size=number)

    def wrap_float(self, number: float) -> NumberNode:
        return NumberNode(self.numbers, float, number=number)

    def wrap_bool(self, answer: bool) -> TruthNode:
        return TruthNode(self.numbers, _TRUE, answer)

    def clone(self) -> _Node:
        return self


class NumberNode(_Node):
    def __init__(
        self,
        numbers: Numbers,
        kind: type,
        size: Size | None = None,
        source: Source | None = None,
        value: Value | None = None,
        number: float | None = None,
    ) -> None:
        self.numbers, self.kind, self.size = numbers, kind, size
        self.source, self.value, self.number = source, value, number

    def wrapped(self) -> Any:
        """As the program holds it."""
        if self.kind is int:
            return self.size if type(self.size) is int else torch.SymInt(self)
        return self.number if self.source is None and self.value is None else torch.SymFloat(self)

    def maybe_as_int(self) -> int | None:
        return self.size if type(self.size) is int else None

    def guard_int(self, *place: Any) -> Any:
        return self.numbers.fixed(self.wrapped())

    int_ = guard_float = guard_int

    def bool_(self) -> bool:
        return self.numbers.compute(bool, self.wrapped())

    def str(self) -> Any:
        return f"{self.size if self.size is not None else self.source or 'a number'}"

    _graph_repr = str


def _arithmetic(function: Any) -> Callable[..., NumberNode]:
    direct = function if function in (operator.add, operator.sub, operator.mul) else None
    direct = {min: sizes.minimum, max: sizes.maximum}.get(function, direct)

    def method(*nodes: Any) -> NumberNode:
        numbers = nodes[0].numbers
        if direct and nodes[0].size is not None and nodes[1].size is not None:  # most calls, so kept short
            return NumberNode(numbers, int, size=direct(nodes[0].size, nodes[1].size))
        result = numbers.compute(function, *[node.wrapped() for node in nodes])
        return getattr(result, "node", None) or getattr(nodes[0], f"wrap_{type(result).__name__}")(result)

    return method


def _comparison(function: Any) -> Callable[..., TruthNode]:
    def method(a: NumberNode, b: NumberNode) -> TruthNode:
        if a.kind is int and b.kind is int:
            return TruthNode(a.numbers, *COMPARISONS[function](a.numbers.size(a), a.numbers.size(b)))
        return a.wrap_bool(a.numbers.compute(function, a.wrapped(), b.wrapped()))

    return method


for _names, _function in {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "pos", "lshift", "rshift")},
    "floordiv int_floordiv": operator.floordiv,
    "truediv int_truediv float_truediv": operator.truediv,
    "pow float_pow pow_by_natural": operator.pow,
    **{
        "sym_min": min,
        "sym_max": max,
        "abs": operator.abs,
        "sym_float": float,
        "sym_int trunc": int,
        "sym_sqrt": math.sqrt,
    },
    **{"floor": math.floor, "ceil": math.ceil},
}.items():
    for _name in _names.split():
        setattr(NumberNode, _name, _arithmetic(_function))
for _function in COMPARISONS:
    setattr(NumberNode, _function.__name__, _comparison(_function))


def _lies(test: Callable[[sizes.Shape, sizes.Shape], bool]) -> Callable[..., TruthNode]:
    def method(node: NumberNode, *parts: list[NumberNode]) -> TruthNode:
        return node.wrap_bool(test(*(tuple(map(node.numbers.size, part)) for part in parts)))

    return method


def _in_order(rank: int | None, shape: sizes.Shape, strides: sizes.Shape) -> bool:
    """Row-major, or with a `rank`, channels last."""
    order = None if rank is None else (0, *range(2, rank), 1)
    return rank in (None, len(shape)) and layout.same(shape, strides, layout.dense(shape, order))


for _name, _test in {
    "is_contiguous": functools.partial(_in_order, None),
    "is_non_overlapping_and_dense": layout.is_dense,
    **{f"is_channels_last_contiguous_{rank - 2}d": functools.partial(_in_order, rank) for rank in (4, 5)},
    **{
        f"is_channels_last_strides_{rank - 2}d": lambda *x, rank=rank: _in_order(rank, *x) and not _in_order(None, *x)
        for rank in (4, 5)
    },
}.items():
    setattr(NumberNode, _name, _lies(_test))  # type: ignore[arg-type]


def _evident(condition: Condition) -> bool | None:
    """What follows from the symbols' declared ranges alone."""
    relation, gap = condition
    if sizes.at_most(gap, -1) or (relation == "==" and sizes.at_most(1, gap)):
        return False
    return (gap == 0 if relation == "==" else sizes.at_most(0, gap)) or None


def _holds_at_hints(condition: Condition) -> bool:
    return condition.holds_at(sizes.hint(condition.gap))


class _Compound(NamedTuple):
    """`all` or `any` of several questions."""

    join: Callable[[Iterable[bool]], bool]
    parts: tuple[TruthNode, ...]


class TruthNode(_Node):
    """Whether a comparison of sizes, or else `all` or `any` of other such nodes, comes out as `wanted`."""

    kind = bool

    def __init__(self, numbers: Numbers, question: Condition | _Compound, wanted: bool) -> None:
        self.numbers, self.question, self.wanted = numbers, question, wanted

    def sym_not(self) -> TruthNode:
        return TruthNode(self.numbers, self.question, not self.wanted)

    def sym_and(self, other: TruthNode) -> TruthNode:
        return TruthNode(self.numbers, _Compound(all, (self, other)), True)

    def sym_or(self, other: TruthNode) -> TruthNode:
        return TruthNode(self.numbers, _Compound(any, (self, other)), True)

    and_, or_ = sym_and, sym_or

    def _answer(self, ask: Callable[[Condition], bool | None]) -> bool | None:
        if isinstance(self.question, Condition):
            found = ask(self.question)
        else:
            join, parts = self.question
            found = join is all
            for part in parts:
                if (answer := part._answer(ask)) is None:
                    found = None
                elif answer == (join is any):
                    found = answer
                    break
        return None if found is None else found == self.wanted

    def _now(self) -> bool | None:
        return self._answer(self.numbers.symbols.holds)

    def _decide(self, expected: bool) -> bool:
        symbols = self.numbers.symbols
        if (known := self._answer(symbols.known)) is not None:
            return known
        if isinstance(self.question, Condition):
            if expected and not self.wanted and self.question.relation == ">=":
                return symbols.decide(self.question.opposite, True)
            return symbols.decide(self.question, expected and self.wanted) == self.wanted
        # The part that settles the whole in this call is asked first, so that the others need no guard.
        join = self.question.join
        parts = sorted(self.question.parts, key=lambda part: part._now() != (join is any))
        return join(part._decide(expected and self.wanted and bool(self._now())) for part in parts) == self.wanted

    def guard_bool(self, *place: Any) -> bool:
        """A compound question is whether a tensor lies in a certain way, and no is right for all sizes."""
        symbols = self.numbers.symbols
        if symbols.general_layouts and type(self.question) is _Compound and self._answer(symbols.usual) != self.wanted:
            return not self.wanted
        return self._decide(False)

    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, *place: Any) -> bool:
        return self._decide(bool(self._now()))

    def statically_known_true(self, *place: Any) -> bool:
        symbols = self.numbers.symbols
        return bool(self._answer(_evident if symbols.general_layouts else symbols.known))

    def _guard_or(self, default: bool) -> bool:
        """torch asks this where `default` leads to a path that is right for all sizes, if not the shortest.

        The paths of an export must all ask the same questions, so they go by the example's sizes and not by their own.
        """
        symbols = self.numbers.symbols
        present = self._answer(_holds_at_hints if symbols.tracer.exports else symbols.holds)
        return default if default in (self._answer(symbols.usual), present) else self._decide(False)

    def guard_or_false(self, *place: Any) -> bool:
        return self._guard_or(False)

    def guard_or_true(self, *place: Any) -> bool:
        return self._guard_or(True)

    def str(self) -> Any:
        return f"({self.question}) is {self.wanted}"

    _graph_repr = str
