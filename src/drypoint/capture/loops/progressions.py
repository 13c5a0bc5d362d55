"""Lists such as `list(range(length))`, whose items follow from sizes. They are sliced and indexed by formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from drypoint.capture.loops.stretches import Stretch, Stretched
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir import sizes
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import is_at_most


def progression(t: TensorTracer, start: Size, step: Size, length: Size) -> list[Any]:
    """The items of a list of `length` integers, which is not negative."""
    of_size = t.numbers.of_size
    if isinstance(length, int) and length < t.long_loop:
        return [of_size(start + step * at) for at in range(length)]
    table = t.operate(lambda: torch.arange(of_size(length), device="cpu") * of_size(step) + of_size(start))
    return [Stretch(length, int, [table], formula=(start, step))]


def _larger(a: Size, b: Size) -> Size:
    """Unlike `sizes.maximum` it asks, so that the result is written as the sizes of tensors are."""
    return a if is_at_most(b, a) else b


class Progressions(Stretched):
    """Answers for such a list, and for those that are made of it and of other items."""

    def _sliced(self, key: slice) -> Any:
        step = 1 if key.step is None else key.step
        are_numbers = all(x is None or self.t.class_of(x) is int for x in (key.start, key.stop))
        if not (type(step) is int and step > 0 and are_numbers and self._has_formulas()):
            return super()._sliced(key)
        start, stop = self._bound(key.start, 0), self._bound(key.stop, self.size())
        found: list[Any] = []
        for item in self.items:
            length = item.length if type(item) is Stretch else 1
            first = start if is_at_most(0, start) else start % step
            count = _larger(sizes.ceil_div(-_larger(-stop, -length) - first, step), 0)
            found += self._part(item, first, step, count)
            start, stop = start - length, stop - length
        return self.like(found) if Stretch in map(type, found) else type(self.items)(found)

    def _has_formulas(self) -> bool:
        return all(item.formula for item in self.items if type(item) is Stretch)

    def _bound(self, given: Any, default: Size) -> Size:
        bound = default if given is None else self.t.numbers.as_size(given)
        return bound if is_at_most(0, bound) else _larger(bound + self.size(), 0)

    def _part(self, item: Any, first: Size, step: int, count: Size) -> Sequence[Any]:
        if type(item) is not Stretch:
            return [item] if is_at_most(1, count) else []
        assert item.formula
        origin, pace = item.formula
        return progression(self.t, origin + pace * first, pace * step, count)

    def item(self, index: Size) -> Any:
        if not self._has_formulas():
            return super().item(index)
        index = index if is_at_most(0, index) else index + self.size()
        for item in self.items if is_at_most(0, index) else ():
            length = item.length if type(item) is Stretch else 1
            if is_at_most(index + 1, length):
                return self.row(item, index) if type(item) is Stretch else item
            index -= length
        raise IndexError(f"{type(self.items).__name__} index out of range")
