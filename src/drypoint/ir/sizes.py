"""Sizes: an int, or a canonical polynomial over symbols and over floordiv, mod, min and max of sizes.

Canonical means that `==` compares two sizes for every value of their symbols. False means "not shown to be equal".
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}


@dataclass(frozen=True)
class Symbol:
    """A size known only at run time. `hint` is a likely value: it steers tiling, never results."""

    name: str
    low: int = field(default=0, compare=False)
    high: int | None = field(default=None, compare=False)
    hint: int = field(default=64, compare=False)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Function:
    name: str
    left: Size
    right: Size

    def __repr__(self) -> str:
        if self.name.isalpha():
            return f"{self.name}({self.left}, {self.right})"
        return f"(({self.left}) {self.name} ({self.right}))"


Monomial = tuple[Symbol | Function, ...]


@dataclass(frozen=True)
class Sym:
    """A sum of `coefficient * product of atoms`, never a plain constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _polynomial(self.terms + _terms(other))

    def __mul__(self, other: Size) -> Size:
        return _polynomial((a + b, c * d) for a, c in self.terms for b, d in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = divide(self, other)
        return _function("//", self, other) if exact is None else exact

    def __rfloordiv__(self, other: int) -> Size:
        return _function("//", other, self) if other else 0

    def __mod__(self, other: Size) -> Size:
        return _function("%", self, other) if divide(self, other) is None else 0

    def __rmod__(self, other: int) -> Size:
        return _function("%", other, self) if other else 0

    def __repr__(self) -> str:
        def term(atoms: Monomial, coefficient: int) -> str:
            return " * ".join(map(repr, atoms if atoms and coefficient == 1 else (coefficient, *atoms)))

        return " + ".join(term(*pair) for pair in self.terms).replace("+ -", "- ")


Size = int | Sym
Shape = tuple[Size, ...]


def symbol(name: str, low: int = 0, high: int | None = None, hint: int = 64) -> Sym:
    return Sym((((Symbol(name, low, high, max(low, hint if high is None else min(hint, high))),), 1),))


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Sym) else (((), size),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        key = tuple(sorted(atoms, key=repr))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted((pair for pair in sums.items() if pair[1]), key=lambda pair: (-len(pair[0]), repr(pair[0])))
    return Sym(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


def _function(name: str, left: Size, right: Size) -> Sym:
    return Sym((((Function(name, left, right),), 1),))


def divide(a: Size, b: Size) -> Size | None:
    """`a / b` where that can be shown to be exact."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if a == b:
        return 1
    (divisor, scale), *rest = _terms(b)
    if rest or not scale:
        return None
    quotient = []
    for atoms, coefficient in _terms(a):
        if coefficient % scale or any(atoms.count(atom) < divisor.count(atom) for atom in divisor):
            return None
        left = list(atoms)
        for atom in divisor:
            left.remove(atom)
        quotient.append((tuple(left), coefficient // scale))
    return _polynomial(quotient)


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be shown from the symbols' lower bounds."""
    total = 0
    for atoms, coefficient in _terms(b - a):
        if atoms and (coefficient < 0 or not all(isinstance(atom, Symbol) for atom in atoms)):
            return False
        total += coefficient * math.prod(atom.low for atom in atoms if isinstance(atom, Symbol))
    return total >= 0


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _function("min", *sorted((a, b), key=repr))


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _function("max", *sorted((a, b), key=repr))


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def evaluate(size: Size, value: Callable[[Symbol], Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    """`size` in any arithmetic: `value` gives each symbol, `functions` the meaning of each `Function`."""
    if isinstance(size, int):
        return size

    def atom(a: Symbol | Function) -> Any:
        if isinstance(a, Symbol):
            return value(a)
        return functions[a.name](evaluate(a.left, value, functions), evaluate(a.right, value, functions))

    return sum(math.prod(map(atom, atoms), start=coefficient) for atoms, coefficient in size.terms)


def hint(size: Size) -> int:
    return size if isinstance(size, int) else evaluate(size, operator.attrgetter("hint"))


def symbols(item: object) -> Iterator[Symbol]:
    """The symbols in a size, or anywhere in nested tuples, with repeats."""
    if isinstance(item, Symbol):
        yield item
    elif isinstance(item, Sym):
        yield from symbols(item.terms)
    elif isinstance(item, Function):
        yield from symbols((item.left, item.right))
    elif isinstance(item, tuple):
        for part in item:
            if not isinstance(part, int):
                yield from symbols(part)
