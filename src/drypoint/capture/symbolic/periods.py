"""Decide questions about sizes that are made of quotients and remainders, by trying finitely many values.

From some start on, such a size is one polynomial for each remainder of its symbol by a period. A polynomial that is
zero at more points than its degree is zero everywhere, so a grid of a few periods stands for all sizes. This shows what
the algebra of `sizes` cannot, as that `(n + 7) // 8 * 8` is `n` wherever `n % 8` is 0.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from drypoint.ir import sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.sizes import Size, Symbol

_MOST_POINTS = 1 << 15
_ON_ARRAYS = {**sizes.FUNCTIONS, "min": np.minimum, "max": np.maximum}
_remembered = functools.lru_cache(1 << 12)


class _Course(NamedTuple):
    """From `start` on, among values that are a multiple of `period` apart, a size is a polynomial of `degree`."""

    start: int
    period: int
    degree: int


_Courses = Mapping[Symbol, _Course]
_Grid = dict[Symbol, Any]  # an array of values for each symbol, each along an axis of its own


class _OutOfReach(Exception):
    """A size has no period, or its grid would be too large."""


@_remembered
def only_value(size: Size, facts: frozenset[Condition]) -> int | None:
    """The value that `size` has wherever the `facts` hold, if it is shown to have only one."""
    try:
        values = _on(_grid(_courses(size), facts), size)
    except _OutOfReach:
        return None
    return values.flat[0] if values.size and (values == values.flat[0]).all() else None


@_remembered
def examples(condition: Condition, facts: frozenset[Condition]) -> dict[bool, dict[str, int]] | None:
    """Values of the symbols for each answer that `condition` can have where the `facts` hold. None means not known."""
    try:
        grid = _grid(_sign_courses(condition.gap), facts)
    except _OutOfReach:
        return None
    answers, found = _holds_on(grid, condition), {}
    for holds in (True, False):
        if (answers == holds).any():
            place = np.unravel_index(np.flatnonzero(answers == holds)[-1], answers.shape)
            found[holds] = {symbol.name: values.flat[at] for (symbol, values), at in zip(grid.items(), place)}
    return found


def answer(condition: Condition, facts: frozenset[Condition]) -> bool | None:
    """Whether `condition` holds wherever the `facts` do, or nowhere. None if neither is shown."""
    if (found := examples(condition, facts)) is not None:
        return None if len(found) == 2 else True in found
    return None if (gap := only_value(condition.gap, facts)) is None else condition.holds_at(gap)


@_remembered
def answer_at_round_sizes(condition: Condition) -> bool | None:
    """That for large multiples of its periods. None unless both answers keep coming as the sizes grow."""
    try:
        courses = _sign_courses(condition.gap)
        starts = {symbol: start + -start % period for symbol, (start, period, _) in courses.items()}
        grid = _crossed({symbol: range(starts[symbol], starts[symbol] + courses[symbol].period) for symbol in courses})
    except _OutOfReach:
        return None
    answers = _holds_on(grid, condition)
    return bool(answers.flat[0]) if answers.any() and not answers.all() else None


@_remembered
def only_symbol(size: Size) -> Symbol | None:
    """Only the facts that have one symbol are drawn on."""
    found = {*sizes.symbols(size)}
    return found.pop() if len(found) == 1 else None


# How a size goes on


def _combined(parts: Iterable[_Courses], is_product: bool = False) -> _Courses:
    found: dict[Symbol, _Course] = {}
    for part in parts:
        for symbol, new in part.items():
            old = found.get(symbol, _Course(new.start, 1, 0))
            degree = old.degree + new.degree if is_product else max(old.degree, new.degree)
            found[symbol] = _Course(max(old.start, new.start), math.lcm(old.period, new.period), degree)
    return found


@_remembered
def _courses(size: Size) -> _Courses:
    terms = () if isinstance(size, int) else size.terms
    return _combined(_combined(map(_atom_courses, atoms), is_product=True) for atoms, _ in terms)


def _atom_courses(atom: sizes.Atom) -> _Courses:
    if isinstance(atom, Symbol):
        return {atom: _Course(atom.low, 1, 1)}
    if atom.name in ("min", "max"):
        return _combined([_courses(atom.left), _courses(atom.right), _sign_courses(atom.left - atom.right)])
    if not isinstance(atom.right, int) or not 0 < atom.right <= _MOST_POINTS:
        raise _OutOfReach
    return {
        symbol: _Course(start, period * atom.right, degree if atom.name == "//" else 0)
        for symbol, (start, period, degree) in _courses(atom.left).items()
    }


@_remembered
def _sign_courses(size: Size) -> _Courses:
    """Those of the sign of `size`, whose degrees are 0."""
    courses = _courses(size)
    if len(courses) == 1 and (course := next(iter(courses.values()))).degree == 1:
        (symbol,), (start, period, _) = courses, course
        first, second = _on(_crossed({symbol: range(start, start + 2 * period)}), size).reshape(2, period)
        turns = max((max(-a // (b - a) + 1, 0) for a, b in zip(first, second) if a != b), default=0)
        return {symbol: _Course(start + turns * period, period, 0)}  # each line has crossed zero by then
    found = {}
    for symbol, course in courses.items():
        if not course.degree or _repeats(size, symbol, courses):
            found[symbol] = course._replace(degree=0)
        elif symbol.high is not None:
            found[symbol] = _Course(symbol.high, 1, 0)  # all its values are tried
        else:
            raise _OutOfReach
    return found


def _repeats(size: Size, symbol: Symbol, courses: _Courses) -> bool:
    """Whether the terms of `size` that grow with `symbol` cancel."""
    axes = {each: _span(each, course) for each, course in courses.items()}
    start, period, degree = courses[symbol]
    grid = _crossed(axes | {symbol: range(start, start + period * degree)})
    return bool((_on(grid, size) == _on(grid | {symbol: grid[symbol] + period}, size)).all())


# Grids


def _span(symbol: Symbol, course: _Course) -> range:
    end = course.start + course.period * (course.degree + 1)
    return range(symbol.low, end if symbol.high is None else min(end, symbol.high + 1))


def _grid(courses: _Courses, facts: frozenset[Condition]) -> _Grid:
    """Values that stand for all at which the `facts` hold."""
    axes = {}
    for symbol, course in courses.items():
        own = [fact for fact in facts if only_symbol(fact.gap) == symbol and _is_within_reach(fact)]
        course = _combined([{symbol: course}, *(_sign_courses(fact.gap) for fact in own)])[symbol]
        values = _crossed({symbol: _span(symbol, course)})[symbol]
        for fact in own:
            values = values[_holds_on({symbol: values}, fact)]
        axes[symbol] = values
    return _crossed(axes)


@_remembered
def _is_within_reach(fact: Condition) -> bool:
    try:
        _crossed({symbol: _span(symbol, course) for symbol, course in _sign_courses(fact.gap).items()})
    except _OutOfReach:
        return False
    return True


def _crossed(axes: Mapping[Symbol, Any]) -> _Grid:
    """The arrays hold Python's integers, which cannot overflow."""
    if math.prod(max(len(values[: _MOST_POINTS + 1]), 1) for values in axes.values()) > _MOST_POINTS:
        raise _OutOfReach
    arrays = [np.array(values, dtype=object) for values in axes.values()]
    return dict(zip(axes, np.meshgrid(*arrays, indexing="ij", sparse=True)))


def _on(grid: _Grid, size: Size) -> Any:
    shape = np.broadcast_shapes(*(values.shape for values in grid.values()))
    return np.broadcast_to(np.array(sizes.evaluate(size, grid.__getitem__, _ON_ARRAYS), dtype=object), shape)


def _holds_on(grid: _Grid, condition: Condition) -> Any:
    return np.asarray(condition.holds_at(_on(grid, condition.gap)), dtype=bool)
