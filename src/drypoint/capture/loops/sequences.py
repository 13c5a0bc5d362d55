"""Ranges and iterators whose length need not be known, so that a loop over them can be rolled."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from drypoint.capture.loops.lessons import Lesson, Lessons
from drypoint.capture.loops.stretches import Growing, Stretch, Stretched
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir import sizes
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import is_at_most
from drypoint.pytrace import kinds, protocols
from drypoint.pytrace.refusals import Unsupported

_FEW = 6  # up to so many turns that each branch, an export can follow every path


class SizeRange(kinds.Transient):
    """A `range` with a stand-in among its bounds. A step that is one is positive.

    Any use but a loop or a list gets the range of this call.
    """

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.bounds = start, stop, step

    def __eq__(self, other: object) -> NoReturn:
        raise Unsupported("comparing a range of a changing number")

    __hash__ = __repr__ = __eq__  # type: ignore[assignment]


protocols.READERS[SizeRange] = lambda t, value: range(*map(t.inspected, value.bounds))


class Items(kinds.Transient):
    """An iterator that can give its item at any position, a symbolic one too.

    Taken one by one, its items come from `plain()`, which may fix the length. It has `taken` so many.
    """

    def __init__(
        self, t: TensorTracer, length: Size, item: Callable[[Size], Any], plain: Callable[[], Iterator[Any]]
    ) -> None:
        self.t, self.length, self.item, self.plain = t, length, item, plain
        self.taken = 0
        self.has_next = False  # whether the next item is known to be there
        self.rest: Iterator[Any] | None = None
        self.visit: Any = None  # what the loop over it has noted
        self.made_in = t.turn
        self.reverses: Stretched | None = None  # the list that it goes through from the end

    def __iter__(self) -> Items:
        return self

    def __next__(self) -> Any:
        if self.made_in is not self.t.turn:
            self.t.refuse("advancing an iterator from outside the loop")
        self.taken += 1
        if self.has_next:
            self.has_next = False
            return self.t.unwatched(self.item, self.taken - 1)
        if self.rest is None:
            self.rest = itertools.islice(self.plain(), self.taken - 1, None)
        return next(self.rest)

    def give_away(self, lessons: Lessons, lesson: Lesson, end: bool) -> None:
        """Something else has taken its items. If `end`, it may yet be asked once, and has no more."""

        def rest() -> Iterator[Any]:
            if not end:
                lessons.give_up(lesson, "another use of its iterator")
            self.give_away(lessons, lesson, False)
            yield from ()

        self.rest, self.has_next = rest(), False


class Chain(kinds.Transient):
    """An iterator over a list whose tensors differ in type. Only the turns over its stretches are rolled."""

    def __init__(self, t: TensorTracer, filled: Stretched) -> None:
        self.t, self._filled, self._held, self._made_in = t, filled, [*filled.items], t.turn
        self._left = [_rows_of(t, filled, x) if type(x) is Stretch else x for x in self._held]

    @property
    def rows(self) -> Items | None:
        """Those of the stretch that it has come to."""
        return self._left[0] if self._left and type(self._left[0]) is Items else None

    def __iter__(self) -> Chain:
        return self

    def __next__(self) -> Any:
        if self._made_in is not self.t.turn or [*map(id, self._filled.items)] != [*map(id, self._held)]:
            self._filled.opened()
        while rows := self.rows:
            if (row := next(rows, None)) is not None:
                return row
            del self._left[0]
            if rows := self.rows:  # the loop is past its head, so this turn cannot be rolled
                rows.has_next = self.t.unwatched(is_at_most, 1, rows.length)
        if not self._left:
            raise StopIteration
        return self._left.pop(0)


def chain_of(t: TensorTracer, value: Any) -> Chain | None:
    """An iterator over `value`, if that is a list whose items cannot be one stretch. Call it unwatched."""
    filled = t.partial.get(id(value))
    return Chain(t, filled) if type(filled) is Stretched and value[1:] and len(filled.tensor_types()) > 1 else None


def _rows_of(t: TensorTracer, filled: Stretched, stretch: Stretch) -> Items:
    """Those of one stretch of a list, which must not change meanwhile."""
    held = [*filled.items]
    filled.note_key(slice(None))  # the loop may pass over some

    def item(at: Size) -> Any:
        if [*map(id, filled.items)] != [*map(id, held)]:
            filled.opened()
        return filled.row(stretch, at)

    return Items(t, stretch.length, item, filled.opened)


def steps_between(start: Size, stop: Size, step: Size) -> Size:
    """The length of a range, or less than 0 if it is empty."""
    if isinstance(step, int) and step < 0:
        return steps_between(stop, start, -step)
    exact = sizes.divide(stop - start, step)
    return sizes.ceil_div(stop - start, step) if exact is None else exact


def is_worth_rolling(t: TensorTracer, length: Size) -> bool:
    return not t.symbols.knowledge.static and (
        not isinstance(length, int) or length > (_FEW if t.exports else t.long_loop - 1)
    )


def items_of(t: TensorTracer, value: Any) -> Items | None:
    """An iterator over `value`, if its items can be had by position. Call it unwatched."""
    kind, of_size = type(value), t.numbers.of_size
    if kind is Items:
        return value if value.rest is None and not value.taken and value.made_in is t.turn else None
    if kind is range or kind is SizeRange:
        bounds = (value.start, value.stop, value.step) if kind is range else value.bounds
        if any(type(x) is int and abs(x) > 1 << 30 for x in bounds):
            return None
        start, stop, step = map(t.numbers.as_size, bounds)
        length = steps_between(start, stop, step)
        item_at = lambda at: of_size(start + at * step)  # noqa: E731
        if kind is SizeRange and (isinstance(length, int) or step not in (1, -1)):
            return Items(t, length, item_at, lambda: t.unwatched(lambda: iter([*map(item_at, _turns(t, length))])))
        return Items(t, length, item_at, lambda: iter(t.inspected(value)))
    if isinstance(filled := t.partial.get(id(value)), Stretched) and not isinstance(filled, Growing):
        return _rows_of(t, filled, filled.whole())
    if t.class_of(value) in t.plain_tensors and not t.subclasses.in_use and (tensor := t.lifted(value)).dim():
        rows = lambda at: t.operate(lambda x: x.select(0, of_size(at)), value)  # noqa: E731
        return Items(t, t.numbers.as_size(tensor.shape[0]), rows, lambda: iter(t.operate(lambda x: x.unbind(0), value)))
    return None


def _turns(t: TensorTracer, length: Size) -> range:
    """Those of an unrolled loop. Only their number is fixed, and an export follows each of a few."""
    t.locate()
    t.symbols.require_steady(length)
    if t.exports and (most := sizes.bounds(length, t.symbols.range)[1]) <= _FEW:
        return range(next((count for count in range(int(most)) if is_at_most(length, count)), int(most)))
    return range(t.symbols.fix(length))


def backward(items: Items) -> Items:
    last = items.length - 1
    return Items(items.t, items.length, lambda at: items.item(last - at), lambda: reversed([*items.plain()]))


def counted(items: Items, start: int) -> Items:
    def item(at: Size) -> Any:
        return items.t.numbers.of_size(start + at), items.item(at)

    return Items(items.t, items.length, item, lambda: enumerate(items.plain(), start))


def zipped(parts: Sequence[Items]) -> Items:
    length = parts[0].length
    for part in parts:
        length = sizes.minimum(length, part.length)
    return Items(
        parts[0].t, length, lambda at: tuple([x.item(at) for x in parts]), lambda: zip(*[x.plain() for x in parts])
    )
