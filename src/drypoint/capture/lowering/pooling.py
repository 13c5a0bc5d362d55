"""Pooling."""

from collections.abc import Sequence
from typing import Any

from drypoint.capture.lowering.indexing import take
from drypoint.capture.lowering.layers import each
from drypoint.capture.lowering.reductions import mean, reduced
from drypoint.capture.lowering.shapes import pad
from drypoint.capture.lowering.table import full, lowers, only_if, positions, reshape, to
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, hint, product
from drypoint.ir.strides import replaced

Ints = Sequence[int]


class _Pool:
    """The windows of a pooling over the last `rank` axes of `x`."""

    def __init__(
        self, x: Value, rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
    ) -> None:
        self.size, self.stride, self.padding, self.dilation = (
            each(v, rank) for v in (size, stride or size, padding, dilation)
        )
        self.area, self.axes = x.shape[-rank:], range(-rank, 0)
        self.beyond: list[Size] = []  # what the last window needs past the padding
        for n, k, s, p, d in zip(map(hint, self.area), self.size, self.stride, self.padding, self.dilation):
            reach = d * (k - 1) + 1
            last = (n + 2 * p - reach + (s - 1) * ceil) // s
            last -= ceil and last * s >= n + p
            self.beyond.append(last * s + reach - n - 2 * p)

    def windows(self, x: Value, outside: Number, padded: bool = False) -> Value:
        low = (0,) * len(self.area) if padded else self.padding
        x = pad(x, low, [p + extra for p, extra in zip(low, self.beyond)], outside)
        return ops.windows(x, size=self.size, stride=self.stride, dilation=self.dilation)


def _poolings(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def largest(
        x: Value, size: Ints, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> Any:
        pool = _Pool(x, rank, size, stride, padding, dilation, ceil)
        values, none = pool.windows(x, x.dtype.limits[0]), DType.i64.limits[1]
        index = pool.windows(reshape(ops.iota(size=product(pool.area)), pool.area), none)
        best = reduced(values, "maximum", pool.axes, keepdim=True)
        # The first of the largest, but the last NaN.
        first = reduced(
            pw.where(pw.isnan(values), ~index, pw.where(pw.eq(values, best), index, none)), "minimum", pool.axes
        )
        return reshape(best, first.shape), pw.where(first < 0, ~first, first)

    @lowers(f"avg_pool{rank}d")
    def average(
        x: Value,
        size: Ints,
        stride: Ints = (),
        padding: Any = 0,
        ceil: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Value:
        pool = _Pool(x, rank, size, stride, padding, (1,), ceil)
        ones = full([n + 2 * p * count_padding for n, p in zip(pool.area, pool.padding)], 1, x.dtype)
        counts = divisor or reduced(pool.windows(ones, 0, padded=count_padding), "add", pool.axes)
        return reduced(pool.windows(x, 0), "add", pool.axes) / counts


_poolings(2)
_poolings(3)


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Value, sizes: Ints) -> Value:
    only_if(0 not in sizes)
    for axis, bins in enumerate(sizes, x.rank - len(sizes)):
        n = hint(x.shape[axis])
        if n % bins == 0:
            x = mean(reshape(x, replaced(x.shape, axis, bins, n // bins)), axis + 1)
            continue
        number, shape = positions((bins, 1), 0), (bins, n // bins + 2, *[1] * (x.rank - axis - 1))
        start, end = pw.quotient(number * n, bins), pw.quotient((number + 1) * n + (bins - 1), bins)
        index = start + ops.iota(size=shape[1])
        total = reduced(pw.where(reshape(index < end, shape), take(x, axis, index), 0), "add", axis + 1)
        x = total / to(reshape(end - start, replaced(shape, 1)), x.dtype)
    return x
