"""A fraction of a size that is rounded, as in `math.ceil(length / 4)`, is a size again."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from drypoint.capture.symbolic.numbers import Numbers, node_of
from drypoint.ir import sizes
from drypoint.ir.sizes import EXACT_DENOMINATOR, Size


class _Ratio(NamedTuple):
    """A float that is this fraction, or lies so near it that both are rounded to the same integers."""

    top: Size
    bottom: int

    @property
    def exact(self) -> bool:
        return self.bottom.bit_count() == 1


def _truncated(x: _Ratio) -> Size:
    if x.bottom == 1:
        return x.top
    return sizes.maximum(x.top, 0) // x.bottom - sizes.maximum(-x.top, 0) // x.bottom


def _to_even(x: _Ratio) -> Size:
    raised, unit = 2 * x.top + x.bottom, 2 * x.bottom
    return raised // unit - raised // unit % 2 * (1 - sizes.minimum(raised % unit, 1))


_ROUNDINGS: dict[Any, Callable[[_Ratio], Size]] = {
    math.floor: lambda x: x.top // x.bottom,
    math.ceil: lambda x: sizes.ceil_div(*x),
    math.trunc: _truncated,
    int: _truncated,
    round: _to_even,
}


def _combined(function: Any, a: _Ratio, b: _Ratio) -> _Ratio | None:
    """None where a second rounding could carry the float across an integer."""
    if function in (operator.add, operator.sub) and ((a.exact and b.exact) or 1 in (a.bottom, b.bottom)):
        return _Ratio(function(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)
    if not (a.exact and b.exact):
        return None
    if function is operator.mul:
        return _Ratio(a.top * b.top, a.bottom * b.bottom)
    if function is operator.truediv and (whole := sizes.divide(a.top * b.bottom, a.bottom * b.top)) is not None:
        return _Ratio(whole, 1)
    if function is operator.truediv and isinstance(b.top, int) and b.top > 0:
        return _Ratio(a.top * b.bottom, a.bottom * b.top)
    return None


class RatioNumbers(Numbers):
    """Numbers that remember which floats are fractions of sizes."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._ratios: dict[Any, _Ratio] = {}  # by the source of an early float, or the value of a late one

    def follows(self, top: Size) -> bool:
        """Whether a fraction with that numerator is to be remembered."""
        return True

    def compute(self, function: Any, *args: Any) -> Any:
        ratios = [ratio for x in args if (ratio := self._ratio(x))]
        if len(ratios) != len(args):
            return super().compute(function, *args)
        if function in _ROUNDINGS and len(args) == 1:
            return self.of_size(_ROUNDINGS[function](ratios[0]))
        result = super().compute(function, *args)
        if (node := node_of(result)) and node.kind is float:
            ratio = _combined(function, *ratios) if len(args) == 2 else ratios[0] if function is float else None
            if ratio and ratio.bottom <= EXACT_DENOMINATOR**2 and self.follows(ratio.top):
                self._ratios[node.source or node.value] = ratio
        return result

    def _ratio(self, number: Any) -> _Ratio | None:
        if node := node_of(number):
            return self._ratios.get(node.source or node.value) if node.size is None else _Ratio(node.size, 1)
        if type(number) not in (int, float) or not abs(number) <= EXACT_DENOMINATOR**2:
            return None
        ratio = _Ratio(*number.as_integer_ratio())
        return ratio if ratio.bottom <= EXACT_DENOMINATOR else None
