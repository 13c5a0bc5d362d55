"""Pooling, and other operators on sliding windows, with their backwards."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import COMPUTED, FLOATS, DType, Number
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Shape, Size, divide, maximum, minimum, product
from drypoint.ir.strides import dense, dot, replaced
from drypoint.lowering.assumptions import assume_at_most, fixed, is_at_most
from drypoint.lowering.helpers import (
    Sizes,
    along,
    assume_filled,
    axis_of,
    conform,
    count,
    expand,
    full,
    merge_axes,
    move_axis,
    positions,
    reshape,
    split_axis,
    to,
)
from drypoint.lowering.indexing import checked, take, untake
from drypoint.lowering.reductions import mean, reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import pad, pad_axis, permute, select, unsqueeze

_MAX_UNROLLED = 9  # the largest window whose elements are compared one by one, in place of a second reduction
_NOWHERE = DType.i64.limits[1]


def _each(values: Any, rank: int) -> tuple[int, ...]:
    values = values if isinstance(values, list | tuple) else [values]
    return tuple(map(fixed, values)) * (rank // len(values))


def _overlap_add(x: Value, axis: int, step: int, dilation: int, size: Size) -> Value:
    """Windows, numbered along `axis` and laid out along the next, summed into one axis of `size`."""
    number, length = x.shape[axis : axis + 2]
    if dilation == 1 and isinstance(length, int) and length <= step:  # they do not overlap
        return pad_axis(merge_axes(pad_axis(x, axis + 1, 0, step - length), axis), axis, 0, size - number * step)
    return untake(x, axis, positions((number, length), 0) * step + ops.iota(size=length) * dilation, size)


class _Pool:
    """The windows over the last axes of a tensor, whose sizes are `area`."""

    def __init__(self, area: Sizes, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool = False) -> None:
        self.area, self.rank, self.axes = tuple(area), len(area), range(-len(area), 0)
        options = (size, stride or size, padding, dilation)
        self.size, self.stride, self.padding, self.dilation = (_each(values, self.rank) for values in options)
        self.counts: list[Size] = []
        self.beyond: list[Size] = []  # what the last window needs past the padding
        for axis, (n, k, s, p, d) in enumerate(zip(area, self.size, self.stride, self.padding, self.dilation)):
            reach = d * (k - 1) + 1
            spare = n + 2 * p - reach + (s - 1) * ceil
            assume_filled([n, spare + 1])
            if isinstance(n, int) and d == 1 and k > n + 2 * p:  # the one window is cut down to what it covers
                reach, spare = n + 2 * p, 0
                self.size, self.stride = ((*x[:axis], reach, *x[axis + 1 :]) for x in (self.size, self.stride))
            last = (minimum(spare, n + p - 1) if ceil else spare) // s  # no window starts in the padding after
            self.counts.append(last + 1)
            self.beyond.append(last * s + reach - n - 2 * p if ceil else 0)

    def windows(self, x: Value, outside: Number, padded: bool = False) -> Value:
        """`[..., *counts, *size]`."""
        low = (0,) * self.rank if padded else self.padding
        x = pad(x, low, [p + extra for p, extra in zip(low, self.beyond)], outside)
        windows = ops.windows(x, size=self.size, stride=self.stride, dilation=self.dilation)
        return conform(windows, (*x.shape[: -self.rank], *self.counts, *self.size))

    def unwindow(self, windows: Value) -> Value:
        """The gradient of `windows`."""
        lead = windows.rank - 2 * self.rank
        x = permute(
            windows, [*range(lead), *(lead + axis + side for axis in range(self.rank) for side in (0, self.rank))]
        )
        sizes = [n + 2 * p + extra for n, p, extra in zip(self.area, self.padding, self.beyond)]
        if self.size == self.stride and set(self.dilation) == {1}:  # one reshape, which costs nothing
            x = reshape(x, (*x.shape[:lead], *(n * k for n, k in zip(self.counts, self.size))))
        else:
            for axis, (step, dilation, size) in enumerate(zip(self.stride, self.dilation, sizes), lead):
                x = _overlap_add(x, axis, step, dilation, size)
        return pad(
            x, [-p for p in self.padding], [n + p - m for n, p, m in zip(self.area, self.padding, x.shape[lead:])]
        )

    def spread(self, x: Value, lead: Shape) -> Value:
        """A pooled tensor, placed to broadcast over the windows."""
        return reshape(conform(x, (*lead, *self.counts)), (*lead, *self.counts, *[1] * self.rank))

    def numbers(self) -> Value:
        """The position in the flattened area of each element of each window."""
        return self.windows(reshape(ops.iota(size=product(self.area)), self.area), _NOWHERE)

    def divisors(self, dtype: DType, count_padding: bool = True, divisor: Size | None = None) -> Any:
        if divisor is not None or (not any(self.beyond) and (count_padding or not any(self.padding))):
            return count(math.prod(self.size) if divisor is None else divisor, dtype)
        ones = full([n + 2 * p * count_padding for n, p in zip(self.area, self.padding)], 1, dtype)
        return reduced(self.windows(ones, 0, padded=count_padding), "add", self.axes)


def _largest(values: Value, index: Value, axes: Sequence[int]) -> list[Value]:
    """The maximum and its index: the first of the largest, but the last NaN."""
    best = reduced(values, "maximum", axes, keepdim=True)
    first = reduced(pw.where(pw.isnan(values), ~index, pw.where(pw.eq(values, best), index, _NOWHERE)), "minimum", axes)
    return [reshape(best, first.shape), pw.where(first < 0, ~first, first)]


def _largest_of_few(pool: _Pool, values: Value) -> list[Value]:
    """As `_largest`, for small windows that lie inside the tensor."""
    best, strides = reduced(values, "maximum", pool.axes), dense(pool.area)
    elements = []
    for place in itertools.product(*map(range, pool.size)):
        element = values
        for at in reversed(place):
            element = select(element, -1, at)
        elements.append((element, dot([at * d for at, d in zip(place, pool.dilation)], strides)))
    offset = count(elements[-1][1], DType.i32)
    for element, distance in reversed(elements[:-1]):
        offset = pw.where(pw.eq(element, best), distance, offset)
    for element, distance in elements:
        offset = pw.where(pw.isnan(element), distance, offset)
    corners = sum(positions(pool.counts, axis) * (pool.stride[axis] * strides[axis]) for axis in range(pool.rank))
    return [best, to(offset, DType.i64) + corners]


def _put_in_planes(values: Value, index: Value, area: Sizes, combine: str | None) -> Value:
    """Zeros over `area`, but for `values` at their flattened positions."""
    lead = values.shape[: -len(area)]
    values, index = (reshape(x, (product(lead), product(x.shape[len(lead) :]))) for x in (values, index))
    zeros = full((product(lead), product(area)), 0, values.dtype)
    return reshape(ops.scatter(zeros, values, positions(index.shape, 0), index, combine=combine), (*lead, *area))


def _poolings(rank: int) -> None:
    def pool_of(x: Value, *options: Any) -> _Pool:
        only_if(x.dtype in COMPUTED)
        assume_filled(x.shape[-rank - 1 :])
        return _Pool(x.shape[-rank:], *options)

    @lowers(f"max_pool{rank}d_with_indices")
    def largest(x: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False) -> Any:
        pool = pool_of(x, size, stride, padding, dilation, ceil)
        values = pool.windows(x, x.dtype.limits[0])
        if math.prod(pool.size) <= _MAX_UNROLLED and not any((*pool.padding, *pool.beyond)):
            return _largest_of_few(pool, values)
        only_if(
            set(pool.dilation) == {1}
            or not any(pool.padding)
            or all(is_at_most(d, n) for d, n in zip(pool.dilation, pool.area))
        )
        return _largest(values, pool.numbers(), pool.axes)

    lowers(f"max_pool{rank}d")(lambda *args: largest(*args)[0])

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def largest_backward(grad: Value, x: Value, *options: Any) -> Value:
        pool, index, lead = pool_of(x, *options[:-1]), options[-1], x.shape[:-rank]
        if set(pool.dilation) != {1} or any(k > s for k, s in zip(pool.size, pool.stride)):
            return _put_in_planes(grad, conform(index, grad.shape), pool.area, "add")
        chosen = pw.eq(pool.spread(index, lead), pool.numbers())
        return pool.unwindow(pw.where(chosen, pool.spread(grad, lead), 0))

    @lowers(f"avg_pool{rank}d")
    def average(x: Value, size: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, *counting: Any) -> Value:
        pool = pool_of(x, size, stride, padding, 1, ceil)
        for k, n in zip(pool.size, pool.area) if rank == 3 else ():
            assume_at_most(k, n)
        divisors = pool.divisors(x.dtype, *counting)
        totals = reduced(pool.windows(x, 0), "add", pool.axes)
        return totals / divisors if x.dtype in FLOATS else pw.quotient(totals, divisors)

    @lowers(f"avg_pool{rank}d_backward")
    def average_backward(
        grad: Value, x: Value, size: Any, stride: Any, padding: Any, ceil: bool, *counting: Any
    ) -> Any:
        pool, lead = pool_of(x, size, stride, padding, 1, ceil), x.shape[:-rank]
        shares = conform(grad, (*lead, *pool.counts)) / pool.divisors(x.dtype, *counting)
        return pool.unwindow(expand(pool.spread(shares, lead), (*lead, *pool.counts, *pool.size)))

    @lowers(f"adaptive_max_pool{rank}d_backward fractional_max_pool{rank}d_backward")
    def indexed_backward(grad: Value, x: Value, *options: Any) -> Value:
        return _put_in_planes(grad, conform(options[-1], grad.shape), x.shape[-rank:], "add")

    @lowers(f"max_unpool{rank}d")
    def unpool(x: Value, index: Value, area: Sizes, *options: Any) -> Value:
        assume_filled(x.shape[1:])
        return _put_in_planes(x, checked(conform(index, x.shape), product(area)), area, None)


_poolings(2)
_poolings(3)


def _bins(size: Size, bins: Size) -> tuple[Value, Value, Value]:
    """For an adaptive pooling: `[bins, width]` positions, which of them lie in their bin, and each bin's length."""
    number = positions((bins, 1), 0)
    start, end = pw.quotient(number * size, bins), pw.quotient((number + 1) * size + (bins - 1), bins)
    index = start + ops.iota(size=size // maximum(bins, 1) + 2)
    return pw.minimum(index, end - 1), index < end, reshape(end - start, (bins,))


def _adaptive_axes(x: Value, sizes: Sizes) -> list[tuple[int, Size]]:
    assume_filled(x.shape[-len(sizes) :])
    only_if(all(is_at_most(1, size) for size in sizes))
    return list(enumerate(sizes, x.rank - len(sizes)))


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Value, sizes: Sizes) -> Value:
    for axis, bins in _adaptive_axes(x, sizes):
        if (width := divide(x.shape[axis], bins)) is not None:
            x = mean(split_axis(x, axis, bins, width), axis + 1)
            continue
        index, inside, lengths = _bins(x.shape[axis], bins)
        total = reduced(pw.where(along(inside, axis + 1, x.rank + 1), take(x, axis, index), 0), "add", axis + 1)
        x = total / along(to(lengths, x.dtype), axis, x.rank)
    return x


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_average_backward(grad: Value, x: Value) -> Value:
    # Axes that were not pooled have one element in each bin, so the number of pooled ones need not be known.
    for axis, (bins, size) in enumerate(zip(grad.shape, x.shape)):
        if (width := 1 if size == bins else divide(size, bins)) is not None:
            shares = unsqueeze(grad / width, axis + 1)
            grad = merge_axes(expand(shares, replaced(shares.shape, axis + 1, width)), axis)
            continue
        index, inside, lengths = _bins(size, bins)
        shares = unsqueeze(grad / along(to(lengths, x.dtype), axis, x.rank), axis + 1)
        grad = untake(pw.where(along(inside, axis + 1, x.rank + 1), shares, 0), axis, index, size)
    return grad


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_largest(x: Value, sizes: Sizes) -> list[Value]:
    area = x.shape[-len(sizes) :]
    index = reshape(ops.iota(size=product(area)), area)
    for axis, bins in reversed(_adaptive_axes(x, sizes)):
        size, own = x.shape[axis], axis - x.rank + index.rank
        if (width := divide(size, bins)) is not None:
            x, index = split_axis(x, axis, bins, width), split_axis(index, own, bins, width)
        else:
            x, index = take(x, axis, _bins(size, bins)[0]), take(index, own, _bins(size, bins)[0])
    return _largest(x, index, range(1 - 2 * len(sizes), 0, 2))


@lowers("fractional_max_pool2d fractional_max_pool3d")
def _fractional_largest(x: Value, size: Any, sizes: Sizes, samples: Value) -> list[Value]:
    """Each plane's own random numbers, `samples`, shift the places at which its windows start."""
    rank = len(sizes)
    lead, area = x.shape[:-rank], x.shape[-rank:]
    assume_filled(x.shape[-rank - 1 :])
    samples = reshape(conform(samples, (*(1, *lead)[-2:], rank)), (*lead, *[1] * 2 * rank, rank))
    index = full((), 0, DType.i64)
    for axis, (length, window, number) in enumerate(zip(area, _each(size, rank), sizes)):
        assume_filled([number, length - number - window + (2 if rank == 2 else 1)])
        shift = select(samples, -1, 1 - axis if rank == 2 else axis)
        spacing, place = count(length - window, x.dtype) / (number - 1), along(ops.iota(size=number), axis, 2 * rank)
        start = to((to(place, x.dtype) + shift) * spacing, DType.i64) - to(shift * spacing, DType.i64)
        start = pw.where(place < number - 1, start, length - window)
        index = index * length + checked(start + along(ops.iota(size=window), axis, rank), length)
    planes = [positions(index.shape, axis) for axis in range(len(lead))]
    return _largest(ops.gather(merge_axes(x, len(lead), rank), *planes, index), index, range(-rank, 0))


@lowers("im2col")
def _im2col(x: Value, size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    assume_filled(x.shape[-3:])
    windows = _Pool(x.shape[-2:], size, stride, padding, dilation).windows(x, 0)
    windows = permute(windows, [*range(x.rank - 2), -2, -1, -4, -3])
    return merge_axes(merge_axes(windows, x.rank), x.rank - 3, 3)


@lowers("col2im")
def _col2im(x: Value, area: Sizes, size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    assume_filled(x.shape[-2:])
    pool, lead = _Pool(area, size, stride, padding, dilation), x.rank - 2
    x = split_axis(split_axis(x, lead + 1, *pool.counts), lead, x.shape[lead] // math.prod(pool.size), *pool.size)
    return pool.unwindow(permute(x, [*range(lead + 1), -2, -1, -4, -3]))


@lowers("unfold_backward")
def _unfold_backward(grad: Value, shape: Sizes, dim: int, size: Size, step: Size) -> Value:
    only_if(shape and is_at_most(1, size))
    axis = axis_of(select(grad, -1, 0), dim)
    return _overlap_add(move_axis(grad, -1, axis + 1), axis, fixed(step), 1, shape[axis])
