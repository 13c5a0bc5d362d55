"""Stand-ins for the Python numbers and strings that a recording must not depend on, and arithmetic on them.

Each is one of: a size; a float or a large integer, worked out in Python before the graph runs; a scalar of the graph;
or a deferred call, made when the effects are replayed. A comparison is decided at once, by a guard or a check.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from drypoint.capture.symbolic.symbols import LIMIT, Symbols, is_intricate
from drypoint.capture.symbolic.symnodes import COMPARISONS, NumberNode
from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS, Value, scalar
from drypoint.ir.rewrite import retyped
from drypoint.ir.sizes import Size, Sym
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source, items
from drypoint.pytrace.tracer import Tracer


@dataclass(eq=False)
class Deferred:
    """`function(*args)`, which is a `kind`. Its arguments are a snapshot, with stand-ins and tensors in it."""

    kind: type
    function: Any
    args: tuple[Any, ...]


_ON_SIZES: dict[Any, Callable[..., Size]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)},
    **dict.fromkeys((int, round, operator.pos, operator.index, math.floor, math.ceil, math.trunc), lambda x: x),
    min: sizes.minimum,
    max: sizes.maximum,
    operator.abs: lambda x: sizes.maximum(x, -x),
}
_ON_VALUES: dict[Any, Callable[..., Value]] = {
    **{
        operator.add: pw.add,
        operator.sub: pw.sub,
        operator.mul: pw.mul,
        operator.neg: pw.neg,
        operator.abs: pw.absolute,
    },
    **{operator.floordiv: pw.floor_divide, operator.pos: lambda x: x},
    operator.mod: lambda a, b: pw.copysign(pw.remainder(a, b), b) if a.dtype.kind == "f" else pw.remainder(a, b),
    min: lambda a, b: pw.where(b < a, b, a),
    max: lambda a, b: pw.where(a < b, b, a),
}
# These give floats. Where the result is not finite, Python raises, or gives a complex number.
_ON_FLOATS: dict[Any, Callable[..., Value]] = {
    **{operator.truediv: pw.div, operator.pow: pw.power, math.pow: pw.power, math.fabs: pw.absolute},
    **{getattr(math, name): OPS[name] for name in "sqrt exp log log2 log10 log1p sin cos tan tanh erf".split()},
}
_ROUNDINGS = {int: pw.trunc, math.trunc: pw.trunc, math.floor: pw.floor, math.ceil: pw.ceil, round: pw.round_even}
_TESTS: dict[Any, Callable[..., Value]] = {
    **{getattr(operator, name): OPS[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{math.isnan: pw.isnan, math.isinf: pw.isinf, math.isfinite: lambda x: pw.absolute(x) < math.inf},
}
_WIDEST = 2**62  # on an integer of the graph, with room for the rounding of a test in floats
_ELEMENTS = 2**40  # in one tensor
kinds.UNKNOWNS.update((torch.SymInt, torch.SymFloat, Deferred))


def _is_size_or_part(atom: sizes.Atom) -> bool:
    """Whether it is a symbol, or one that is divided as a convolution's stride divides a size."""
    if isinstance(atom, sizes.Symbol):
        return True
    inner, scale, _ = sizes.linear(atom.left) or (None, 0, 0)
    return atom.name == "//" and scale == 1 and inner is not None and _is_size_or_part(inner)


def _has_huge_divisor(size: Size) -> bool:
    """Whether divisions in a row have been merged into one by more than 64 bits can hold."""
    atoms = [atom for term, _ in size.terms for atom in term] if isinstance(size, Sym) else []
    return any(isinstance(x, sizes.Function) and isinstance(x.right, int) and x.right >= _WIDEST for x in atoms)


def node_of(value: Any) -> NumberNode | None:
    return value.node if type(value) is torch.SymInt or type(value) is torch.SymFloat else None


class ValuePolicy(Protocol):
    """What answers when Python looks at a value of the graph. `Policy` describes the methods."""

    def is_constant(self, value: Value) -> bool: ...

    def evaluate(self, value: Value) -> torch.Tensor: ...

    def decide(self, condition: Value) -> bool: ...

    def fix_value(self, value: Value) -> torch.Tensor: ...

    def fixed_snapshot(self, value: Any) -> Any: ...

    def size_of(self, value: Value) -> Size: ...


class GraphInputs(Protocol):
    """The inputs of the graph, to which a changing float is added."""

    @property
    def ports(self) -> Mapping[Value, object]: ...

    def add_float(self, number: float, source: Source) -> Value: ...


class Numbers:
    """The stand-ins for numbers of one recording."""

    def __init__(self, tracer: Tracer, symbols: Symbols, inputs: GraphInputs, policy: ValuePolicy) -> None:
        self.tracer, self.symbols, self.inputs, self.policy = tracer, symbols, inputs, policy
        self.supposing: Callable[[Value], bool] | None = None  # answers in the place of the policy, if set
        self.guessing: Callable[[Value], Any] = lambda value: None  # gives what a value is checked to be, if it can
        self.asked = 0  # how often Python has put a question that only a run can answer
        self.limited: set[tuple[Source, Any]] = set()  # early numbers, with the limits that guards hold them to
        self.sized: list[NumberNode] = []  # the integers of the graph that have been given a symbol
        self._results: dict[Any, Any] = {}
        self._wrapped: dict[Sym, torch.SymInt] = {}

    def of_size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._wrapped:
            self._wrapped[size] = torch.SymInt(NumberNode(self, int, size=size))
        return self._wrapped[size]

    def of_value(self, value: Value) -> Any:
        """The Python number in a tensor of one element."""
        value = ops.reshape(retyped(value, (1,) * value.rank), shape=()) if value.shape else value
        if value.dtype is DType.bool:
            return self._decide(value)
        if (guess := self.guessing(value)) is not None:
            return guess
        if self.policy.is_constant(value):
            return self._item(self.policy.evaluate(value))
        value = ops.cast(value, dtype=DType.f32) if value.dtype.kind == "h" else value
        kind, dtype = (float, DType.f64) if value.dtype.kind == "f" else (int, DType.i64)
        return NumberNode(self, kind, value=value if value.dtype is dtype else ops.cast(value, dtype=dtype)).wrapped()

    def _decide(self, condition: Value) -> bool:
        if (guess := self.guessing(condition)) is not None:
            return guess
        self.asked += not self.policy.is_constant(condition)
        return (self.supposing or self.policy.decide)(condition)

    def of_source(self, number: int | float, source: Source) -> Any:
        if isinstance(number, float) or abs(number) >= LIMIT:
            return NumberNode(self, int if type(number) is int else float, source=source, number=number).wrapped()
        name = self.symbols.name(("number", len(self._results), source.key), "n")
        self._results[name] = self.of_size(self.symbols.early(name, int(number), source, -LIMIT, LIMIT))
        return self._results[name]

    def size(self, node: NumberNode) -> Size:
        """An integer of the graph, or one that may grow large, becomes a symbol only when something needs a size."""
        if node.size is None and node.source is not None and node.number is not None and abs(node.number) < LIMIT:
            node.size = self.as_size(self.of_source(node.number, node.source))
        if node.size is None and node.value and (turn := self.symbols.tracer.turn):
            return turn.size_of(node.value)
        if node.size is None:
            self.sized += [node] * bool(node.value)
            node.size = self.policy.size_of(node.value) if node.value else self.fixed(node.wrapped())
        if isinstance(node.size, int) and not -(2**63) <= node.size < 2**63:
            raise Unsupported("giving an operator a changing integer of more than 64 bits")
        return node.size

    def as_size(self, number: Any) -> Size:
        return number if (node := node_of(number)) is None else self.size(node)

    def _item(self, real: torch.Tensor) -> Any:
        return self.tracer.really(real.item)

    def value(self, number: Any, dtype: DType | None = None) -> Value:
        """`number` as a scalar of the graph."""
        if (node := node_of(number)) is None:
            return scalar(number, dtype or (DType.f64 if isinstance(number, float) else DType.i64))
        if node.value is None and node.source is not None and node.kind is float:
            assert node.number is not None
            node.value = self.inputs.add_float(node.number, node.source)
        value = node.value or scalar(self.size(node), DType.i64)
        return value if dtype in (None, value.dtype) else ops.cast(value, dtype=dtype)

    def number(self, number: Any) -> Any:
        """What it is in this call."""
        if (node := node_of(number)) is None:
            return number
        if node.size is not None:
            return self.symbols.value(node.size)
        return self._item(self.policy.evaluate(self.value(number))) if node.number is None else node.number

    def source(self, number: Any) -> Any:
        """An operand of guards, or None if it is known only once the graph runs."""
        if (node := node_of(number)) is None or node.source is not None:
            return number if node is None else node.source
        return None if node.size is None or self.symbols.is_late(node.size) else self.symbols.expression(node.size)

    def fixed(self, number: Any) -> Any:
        if type(number) is Deferred:
            return self.tracer.really(number.function, *self.policy.fixed_snapshot(number.args))
        if (node := node_of(number)) is None:
            return number
        if node.size is not None:
            return self.symbols.fix(node.size)
        if node.source is None:
            return self._item(self.policy.fix_value(self.value(number)))
        self.tracer.guard("{2}({0}, {1})", node.source, node.number, kinds.same, label="{0} is {1}")
        return node.number

    def compute(self, function: Any, *args: Any) -> Any:
        if function is bool:
            function, args = (operator.ne, (*args, 0)) if node_of(args[0]) else (bool, args)
        if any(type(x) is Deferred for x in args):
            if function is len or (function is operator.add and all(self.tracer.class_of(x) is str for x in args)):
                return Deferred(int if function is len else str, function, args)
            args = tuple([self.fixed(x) if type(x) is Deferred else x for x in args])
        if not any(map(node_of, args)):
            return function(*args)
        if all(node_of(x) or type(x) in (int, float, bool) for x in args):
            if (result := self._on_sizes(function, args)) is not None:
                return result
        sources = [self.source(x) if node_of(x) else x for x in args]
        if not self.tracer.exports and all(source is not None or x is None for source, x in zip(sources, args)):
            return self._before(function, args, sources)
        if all(
            node_of(x) or type(x) in (float, np.float64) or (type(x) in (int, bool) and abs(x) < 2**53) for x in args
        ):
            if (result := self._in_graph(function, args)) is not None:
                return result
        if function is round and len(args) == 2:
            return Deferred(self.tracer.class_of(args[0]), function, args)
        return function(*map(self.fixed, args))

    def _on_sizes(self, function: Any, args: tuple[Any, ...]) -> Any:
        operands: list[Any] = [node.size if (node := node_of(x)) else x for x in args]
        if not all(isinstance(x, Sym) or (isinstance(x, int) and abs(x) <= LIMIT) for x in operands):
            return None
        if function in COMPARISONS:
            condition, wanted = COMPARISONS[function](*operands)
            self.asked += self.symbols.known(condition) is None
            return self.symbols.decide(condition) == wanted
        if function is operator.pow and operands[1] in (2, 3):
            return self._without_wrapping(sizes.product([operands[0]] * operands[1]), function, args)
        if function not in _ON_SIZES or (function is round and len(args) > 1):
            return None
        if function in (operator.floordiv, operator.mod) and not self.symbols.decide(Condition(">=", operands[1] - 1)):
            return None
        result = _ON_SIZES[function](*[x if isinstance(x, Sym) else int(x) for x in operands])
        if is_intricate(result):  # it is worked out as a number, which gets a symbol of its own
            return None
        if function in (operator.add, operator.sub, operator.mul):
            return self._without_wrapping(result, function, args)
        if function is operator.floordiv and _has_huge_divisor(result):
            return None
        return self.of_size(result)

    def _without_wrapping(self, size: Size, function: Any, args: tuple[Any, ...]) -> Any:
        """The stand-in for `size`, which is `function(*args)` and may not fit in the graph's 64 bits, or None."""
        if isinstance(size, int) or self._largest(size) < 2**63:
            return self.of_size(size)
        if any(abs(coefficient) >= _WIDEST for _, coefficient in size.terms):
            return None
        if self.tracer.exports or self.symbols.is_late(size):
            floats = [self.value(x, DType.f64) for x in args]
            estimate = pw.power(*floats) if function is operator.pow else _ON_VALUES[function](*floats)
            self._insist(pw.absolute(estimate) < _WIDEST)
            return self.of_size(size)
        source, number = self.symbols.expression(size), self.symbols.value(size)
        if abs(number) < _WIDEST and all(symbol.name in self.symbols.shaping for symbol in sizes.symbols(size)):
            self.tracer.guard("abs({0}) < {1}", source, _WIDEST)  # so that it stays related to the tensors' sizes
            return self.of_size(size)
        return NumberNode(self, int, source=source, number=number).wrapped()

    def _largest(self, size: Sym) -> float:
        """A bound on the magnitude of `size`. Sizes of one tensor multiply to no more than memory can hold."""

        def of_atom(atom: sizes.Atom) -> float:
            if isinstance(atom, sizes.Symbol):
                return max(-atom.low, LIMIT if atom.high is None else atom.high)
            left, right = (self._largest(x) if isinstance(x, Sym) else abs(x) for x in (atom.left, atom.right))
            return {"//": left, "%": right}.get(atom.name, max(left, right))

        def of_product(atoms: sizes.Monomial) -> float:
            factors, inputs = Counter(sizes.symbols(atoms)), self.inputs.ports
            bound = math.prod(map(of_atom, atoms))
            if bound > _ELEMENTS and all(map(_is_size_or_part, atoms)):
                if any(factors <= Counter(sizes.symbols(value.shape)) for value in inputs):
                    return _ELEMENTS
            return bound

        return sum(abs(coefficient) * of_product(atoms) for atoms, coefficient in size.terms)

    def derived(self, function: Any, args: tuple[Any, ...]) -> Any:
        known = self.tracer.known
        sources = [self.source(x) if node_of(x) else known.get(id(x)) or Source("{0}", x) for x in args]
        return self._before(function, args, sources)

    def _before(self, function: Any, args: tuple[Any, ...], sources: list[Any]) -> Any:
        key = (function, *[id(x) if type(x) is Source else repr(x) for x in sources])
        if key not in self._results:
            try:
                result = function(*map(self.number, args))
            except Exception:  # the program may catch it, so what caused it needs a guard
                return function(*map(self.fixed, args))
            label = f"{function.__name__}({', '.join(f'{{{i}}}' for i in range(len(args)))})"
            template = f"{{{len(args)}}}{items(sources).template}"
            source = Source(template, *sources, function, label=label)
            if type(result) in kinds.VARYING:
                self.tracer.guard("type({0}) is {1}", source, type(result))
                self._results[key] = self.of_source(result, source)
            else:
                self._results[key] = self.tracer.learn(result, source)
        return self._results[key]

    def _in_graph(self, function: Any, args: tuple[Any, ...]) -> Any:
        whole = not any(issubclass(self.tracer.class_of(x), float) for x in args)
        if function is float or (function in _ROUNDINGS and whole and len(args) == 1):
            return self.of_value(self.value(args[0], DType.f64 if function is float else DType.i64))
        if function is operator.pow and whole:
            return None
        floats = [self.value(x, DType.f64) for x in args]
        values = [self.value(x, DType.i64) for x in args] if whole else floats
        if function in _TESTS:
            for number, value in zip(args, floats) if len(args) == 2 and not whole else ():
                if (node := node_of(number)) and node.kind is int and node.size is None:
                    self._insist(pw.absolute(value) < 2**53)  # Python compares an int with a float exactly
            return self._decide(_TESTS[function](*(values if len(args) == 2 else floats)))
        if function in _ROUNDINGS and len(args) == 1:
            self._insist(pw.absolute(floats[0]) < _WIDEST)
            return self.of_value(ops.cast(_ROUNDINGS[function](floats[0]), dtype=DType.i64))
        if function in _ON_FLOATS and len(args) == getattr(_ON_FLOATS[function], "arity", 0):
            result = _ON_FLOATS[function](*floats)
            if not (function is operator.truediv and node_of(args[1]) is None and args[1]):
                self._insist(pw.ne(floats[1], 0) if function is operator.truediv else pw.absolute(result) < math.inf)
            return self.of_value(result)
        if function not in _ON_VALUES:
            return None
        if function in (operator.floordiv, operator.mod):
            self._insist(pw.ne(values[1], 0))
        elif whole and function not in (min, max):
            self._insist(pw.absolute(_ON_VALUES[function](*floats)) < _WIDEST)
        return self.of_value(_ON_VALUES[function](*values))

    @staticmethod
    def _insist(condition: Value) -> None:
        control.check(condition, error=True, message="arithmetic on a Python number is out of range")
