"""Sizes: an int, or a canonical polynomial over symbols and over floordiv, mod, min and max of sizes.

Canonical means that `==` compares two sizes for every value of their symbols. False means "not shown to be equal".
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}
_FOR_ANY_DIVISOR = {**FUNCTIONS, "//": lambda a, b: a // (b or 1), "%": lambda a, b: a % (b or 1)}
EXACT_DENOMINATOR = 1 << 10  # a size times a float whose denominator is no larger is exact
_PROOF_STEPS = 64  # after which a comparison counts as not shown

_remembered = functools.lru_cache(maxsize=1 << 14)  # a model repeats a few sizes very many times


@dataclass(frozen=True)
class Symbol:
    """An integer known only at run time. `hint` is a likely value: it steers tiling, never results."""

    name: str
    low: int = 0
    high: int | None = None
    hint: int = 64

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Function:
    name: str
    left: Size
    right: Size

    def __reduce__(self) -> Any:
        return Function, (self.name, self.left, self.right)

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        if self.name.isalpha():
            return f"{self.name}({self.left}, {self.right})"
        left, right = (text if text.isalnum() else f"({text})" for text in map(repr, (self.left, self.right)))
        return f"({left} {self.name} {right})"


Atom = Symbol | Function
Monomial = tuple[Atom, ...]


class Sym:
    """A sum of `coefficient * product of atoms`, never a plain constant. The leading term comes first."""

    __slots__ = ("_hash", "_text", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash, self._text = terms, hash(terms), ""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Sym and self._hash == other._hash and self.terms == other.terms)

    def __reduce__(self) -> Any:
        return Sym, (self.terms,)

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Sym) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Sym) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _function("//", other, self) if other else 0

    def __mod__(self, other: Size) -> Size:
        if isinstance(other, int) and other > 0:
            rest = _split(_congruent(self, other), other)[1]
            if isinstance(rest, Sym) and rest.terms[0][1] < 0:  # so that `-x % m` goes with `(x + m - 1) // m`
                return other - 1 - (other - 1 - rest) % other
            if isinstance(rest, Sym) and (quotient := _only_quotient(rest, other)) is not None:
                return rest - quotient * other
            return rest if isinstance(rest, int) else _function("%", rest, other)
        return _function("%", self, other) if divide(self, other) is None else 0

    def __rmod__(self, other: int) -> Size:
        return _function("%", other, self) if other else 0

    def __repr__(self) -> str:
        def term(atoms: Monomial, coefficient: int) -> str:
            return " * ".join(map(repr, atoms if atoms and coefficient == 1 else (coefficient, *atoms)))

        if not self._text:  # it is kept, because terms are sorted by their text
            self._text = " + ".join(term(*pair) for pair in self.terms).replace("+ -", "- ").replace("- 1 * ", "- ")
        return self._text


Size = int | Sym
Shape = tuple[Size, ...]
Range = tuple[float, float]  # ints, or infinities


def symbol(name: str, low: int = 0, high: int | None = None, hint: int = 64) -> Sym:
    return of(Symbol(name, low, high, max(low, hint if high is None else min(hint, high))))


def of(atom: Atom) -> Sym:
    return Sym((((atom,), 1),))


def linear(size: Size) -> tuple[Any, int, int] | None:
    """`(atom, scale, shift)`, if `size` is `scale * atom + shift`."""
    (atoms, scale), *rest = _terms(size)
    if len(atoms) != 1 or (rest and rest[0][0]):
        return None
    return atoms[0], scale, rest[0][1] if rest else 0


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Sym) else (((), int(size)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        key = tuple(sorted(atoms, key=repr))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted((pair for pair in sums.items() if pair[1]), key=lambda pair: (-len(pair[0]), [*map(repr, pair[0])]))
    return Sym(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


@_remembered
def _add(a: Sym, b: Size) -> Size:
    """Since `x == m * (x // m) + x % m`, either of these two terms can be written with the other. The shorter sum wins.

    So a size that was padded or cut to a multiple is seen to be one, and the padding is seen to be small.
    """
    total = _polynomial(a.terms + _terms(b))
    for atom, scale in (*_functions(total, "%"), *_functions(total, "//")):
        for spelling in _spellings(atom, scale):
            other = _plain_sum(total, -scale * of(atom), *spelling)
            if sum(bool(atoms) for atoms, _ in _terms(other)) < sum(bool(atoms) for atoms, _ in _terms(total)):
                return other + 0  # which may be shorter still
    return total


def _spellings(atom: Function, scale: int) -> Iterator[tuple[Size, Size]]:
    """Pairs whose sum is `scale * atom`, which is a quotient or a remainder."""
    x, m = atom.left, atom.right
    assert isinstance(m, int)
    if atom.name == "%":
        yield scale * x, -scale * m * (x // m)
        if m == 2:  # `x % 2` is also what pads `x` to an even size
            yield -scale * x, scale * 2 * ((x + 1) // 2)
    elif scale % m == 0:
        yield scale // m * x, -(scale // m) * (x % m)


def _plain_sum(*parts: Size) -> Size:
    return _polynomial(term for part in parts for term in _terms(part))


def _functions(size: Size, name: str) -> Iterator[tuple[Function, int]]:
    """Each quotient or remainder by a positive int that has a term to itself, with its coefficient."""
    for atoms, scale in _terms(size):
        if len(atoms) == 1 and isinstance(atom := atoms[0], Function) and atom.name == name:
            if isinstance(atom.right, int) and atom.right > 0:
                yield atom, scale


def _congruent(size: Size, modulus: int) -> Size:
    """A size with the same remainder, and no remainder by that modulus in it."""
    inner = [(atom, scale) for atom, scale in _functions(size, "%") if atom.right == modulus]
    return _plain_sum(size, *(part for atom, scale in inner for part in (scale * atom.left, -scale * of(atom))))


@_remembered
def _multiply(a: Sym, b: Size) -> Size:
    return _polynomial((x + y, c * d) for x, c in a.terms for y, d in _terms(b))


def _function(name: str, left: Size, right: Size) -> Sym:
    return of(Function(name, left, right))


def _split(a: Size, b: int) -> tuple[Size, Size]:
    """`(q, r)` with `a == q * b + r`."""
    whole = [(atoms, c // b) for atoms, c in _terms(a) if c % b == 0 or not atoms]
    return _polynomial(whole), _polynomial((atoms, c if atoms else c % b) for atoms, c in _terms(a) if c % b)


@_remembered
def _floor_divide(a: Sym, b: Size) -> Size:
    if not isinstance(b, int) or b <= 0:
        if (exact := divide(a, b)) is not None:
            return exact
        if isinstance(b, Sym) and len(b.terms) == 1:  # cancel the factors that they share
            for factor in map(of, b.terms[0][0]):
                if (smaller := divide(a, factor)) is not None:
                    return smaller // (b // factor)
        return _function("//", a, b)
    whole, rest = _split(a, b)
    if isinstance(rest, int):
        return whole
    if (quotient := _only_quotient(rest, b)) is not None:
        return whole + quotient
    atom, scale, shift = linear(rest) or (None, 0, 0)
    if isinstance(atom, Function) and atom.name == "//" and scale == 1 and isinstance(atom.right, int):
        if atom.right > 0:
            return whole + (atom.left + shift * atom.right) // (atom.right * b)
    common = math.gcd(b, *(c for atoms, c in rest.terms if atoms))
    return whole + _function("//", rest if common == 1 else _split(rest, common)[0], b // common)


@_remembered
def _only_quotient(a: Sym, b: int) -> int | None:
    """`a // b`, if the symbols' ranges leave it one value."""
    low, high = bounds(a)
    return int(low // b) if high - low < b and low // b == high // b else None


def without_quotients(size: Size) -> Size:
    """A size that is at least 0 just where `size` is: `x - 6` for `x // 3 - 2`."""
    atom, scale, shift = linear(size) or (None, 0, 0)
    if not (isinstance(atom, Function) and atom.name == "//" and isinstance(atom.right, int) and atom.right > 0):
        return size
    if scale < 0:
        return -without_quotients(-size - 1) - 1
    return without_quotients(atom.left + shift // scale * atom.right)


def divide(a: Size, b: Size) -> Size | None:
    """`a / b` where that can be shown to be exact."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    return _long_division(a, b) if b != 0 else None


@_remembered
def _long_division(a: Size, b: Size) -> Size | None:
    divisor, scale = _terms(b)[0]
    quotient: Size = 0
    while a != 0:
        atoms, coefficient = _terms(a)[0]
        if coefficient % scale or any(atoms.count(atom) < divisor.count(atom) for atom in divisor):
            return None
        left = list(atoms)
        for atom in divisor:
            left.remove(atom)
        term = _polynomial([(tuple(left), coefficient // scale)])
        quotient, a = quotient + term, a - term * b
    return quotient


def _declared(symbol: Symbol) -> Range:
    return symbol.low, math.inf if symbol.high is None else symbol.high


def bounds(size: Size, ranges: Callable[[Symbol], Range] = _declared) -> Range:
    """An interval that holds every value of `size`."""

    def of_atom(atom: Atom) -> Range:
        if isinstance(atom, Symbol):
            return ranges(atom)
        (a, b), (c, d) = bounds(atom.left, ranges), bounds(atom.right, ranges)
        if atom.name in ("min", "max"):
            return (min(a, c), min(b, d)) if atom.name == "min" else (max(a, c), max(b, d))
        if c < 0:
            return -math.inf, math.inf
        if atom.name == "%":
            return 0, max(d - 1, 0)
        return (a // c if c == d > 0 and a > -math.inf else min(a, 0)), (b // c if c and 0 <= b < math.inf else abs(b))

    low: float = 0
    high: float = 0
    for atoms, coefficient in _terms(size):
        ends: list[float] = [coefficient]
        for factor in map(of_atom, atoms):
            ends = [x and y and x * y for x in (min(ends), max(ends)) for y in factor]
        low, high = low + min(ends), high + max(ends)
    return low, high


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be shown from the symbols' declared ranges."""
    gap = b - a
    return gap >= 0 if isinstance(gap, int) else _never_negative(gap)


@_remembered
def _never_negative(size: Sym) -> bool:
    return _prove(size, iter(range(_PROOF_STEPS)))


def _prove(size: Size, steps: Iterator[int]) -> bool:
    """Whether `size >= 0` can be shown before `steps` runs out."""
    if isinstance(size, int):
        return size >= 0
    if bounds(size)[0] >= 0:
        return True
    if next(steps, None) is None or _is_seen_negative(size):
        return False
    for atoms, scale in size.terms:
        if len(atoms) == 1 and isinstance(atom := atoms[0], Function) and atom.name in ("min", "max"):
            cases = (_prove(size + (side - of(atom)) * scale, steps) for side in (atom.left, atom.right))
            return all(cases) if (scale > 0) == (atom.name == "min") else any(cases)
    # Counted from its lowest value, each symbol starts at 0, and terms that grow together cancel.
    if bounds(evaluate(size, lambda s: of(Symbol(s.name)) + s.low, _UNRESOLVED))[0] >= 0:
        return True
    for atom, scale in _functions(size, "//"):
        # `m * (x // m)` lies between `x - slack` and `x`. A multiple of `m` that is at least `-slack` is at least 0.
        m, slack = atom.right, atom.right - 1
        least = scale * (atom.left - slack if scale > 0 else atom.left)
        return _prove(_plain_sum(m * size, -m * scale * of(atom), least, slack), steps)
    return False


def _is_seen_negative(size: Sym) -> bool:
    """Whether it is negative with all symbols at their least or at their greatest. That spares most vain proofs."""
    try:
        ends = (lambda s: s.low, lambda s: s.low + (1 << 20) if s.high is None else s.high)
        return any(evaluate(size, end) < 0 for end in ends)
    except ZeroDivisionError:
        return False


def _extreme(name: str, a: Size, b: Size) -> Size:
    """The min or max of two sizes, with no attempt to show which it is."""
    if isinstance(a, int) and isinstance(b, int):
        return FUNCTIONS[name](a, b)
    return _function(name, *sorted((a, b), key=repr))


_UNRESOLVED = {**FUNCTIONS, **{name: functools.partial(_extreme, name) for name in ("min", "max")}}


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme("max", a, b)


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

    def atom(a: Atom) -> Any:
        if isinstance(a, Symbol):
            return value(a)
        return functions[a.name](evaluate(a.left, value, functions), evaluate(a.right, value, functions))

    return sum(math.prod(map(atom, atoms), start=coefficient) for atoms, coefficient in size.terms)


def value_at(size: Size, values: Mapping[str, Any]) -> Any:
    """`size`, given the values of its symbols by name."""
    return size if isinstance(size, int) else evaluate(size, lambda symbol: values[symbol.name])


def substitute(size: Size, value: Callable[[Symbol], Size]) -> Size:
    return evaluate(size, value, {**FUNCTIONS, "min": minimum, "max": maximum})


def as_python(size: Size, name: Callable[[Symbol], str]) -> str:
    """An expression for `size`. The caller gives the text for each symbol, so no name of a user's becomes code."""

    def atom(a: Atom) -> str:
        if isinstance(a, Symbol):
            return name(a)
        left, right = as_python(a.left, name), as_python(a.right, name)
        if a.name.isalpha():
            return f"{a.name}({left}, {right})"
        # Sizes are worked out ahead of the check or the branch that keeps a divisor of zero away.
        return f"({left} {a.name} {right})" if bounds(a.right)[0] > 0 else f"({left} {a.name} ({right} or 1))"

    terms = (" * ".join([str(c)] * (c != 1 or not atoms) + [*map(atom, atoms)]) for atoms, c in _terms(size))
    return f"({' + '.join(terms)})"


def evaluator(shape: Shape) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """A fast function from the symbols' values, by name, to the values of `shape`."""
    names = {s.name: f"name{i}" for i, s in enumerate(dict.fromkeys(symbols(shape)))}
    text = "".join(f"{as_python(size, lambda s: f'values[{names[s.name]}]')}, " for size in shape)
    return eval(f"lambda values: ({text})", {alias: name for name, alias in names.items()})


def hint(size: Size) -> int:
    return size if isinstance(size, int) else _hint(size)


@_remembered
def _hint(size: Sym) -> int:
    return evaluate(size, operator.attrgetter("hint"), _FOR_ANY_DIVISOR)


def typical(size: Size) -> int:
    """Like `hint`, but with no symbol at 0 or 1, where strides would tie."""
    return size if isinstance(size, int) else _typical(size)


@_remembered
def _typical(size: Sym) -> int:
    return evaluate(size, lambda symbol: max(symbol.hint, 2), _FOR_ANY_DIVISOR)


def functions(size: Size) -> Iterator[Function]:
    """The quotients, remainders, minima and maxima anywhere in `size`."""
    for atoms, _ in _terms(size):
        for atom in atoms:
            if isinstance(atom, Function):
                yield from (atom, *functions(atom.left), *functions(atom.right))


_PLAIN = frozenset((int, bool, float, str, type(None)))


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
            if type(part) not in _PLAIN:
                yield from symbols(part)
