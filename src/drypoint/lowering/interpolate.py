"""Resizing of images, one axis at a time.

Along an axis, each element of the result is a weighted sum of a few *taps*: elements of the source.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import EXACT_DENOMINATOR, Size, ceil_div, divide, hint, maximum
from drypoint.lowering.assumptions import assume_at_most, fixed, is_equal
from drypoint.lowering.helpers import Sizes, along, assume_filled, conform, count, expand, known, reshape, to
from drypoint.lowering.indexing import take, untake
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import stack, unsqueeze

Tap = tuple[Value, Any]  # positions in the source, which `gather` clamps, and their weights (None: 1)
SHARPNESS, _SMOOTHING_SHARPNESS = -0.75, -0.5  # of the cubic kernel
_MOST_PLACES = 22  # binary ones, in the weights for bytes


def total(terms: Any) -> Value:
    return functools.reduce(operator.add, terms)


def _ratio(source: Size, target: Size, scale: float | None, corners: bool, dtype: DType) -> Value:
    """The distance in the source between neighbours in the result."""
    if corners:
        return where(count(target, DType.i64) > 1, count(source - 1, dtype) / (target - 1), 0)
    return to(1 / scale, dtype) if scale else count(source, dtype) / target


def _centres(target: Size, ratio: Value, corners: bool) -> Value:
    index = to(ops.iota(size=target), ratio.dtype)
    return index * ratio if corners else pw.fma(index + 0.5, ratio, -0.5)


def _nearest(shift: float, source: Size, target: Size, scale: Any, corners: bool, dtype: DType) -> list[Tap]:
    # Eager has several kernels, which round apart in float64 and differ over a scale that the sizes do not bear out.
    only_if(dtype is not DType.f64)
    for k in (1, 2) if scale else ():
        if scale < k and hint(target) < k * hint(source):  # as it is for any size that was worked out from the scale
            assume_at_most(target + 1, k * source)
        only_if(scale == k or not is_equal(target, k * source))
    ratio = _ratio(source, target, scale, False, DType.f32)
    return [(to((to(ops.iota(size=target), DType.f32) + shift) * ratio, DType.i64), None)]


def _linear(source: Size, target: Size, scale: Any, corners: bool, dtype: DType) -> list[Tap]:
    unchanged = pw.eq(count(source, DType.i64), target)
    centre = pw.relu(_centres(target, where(unchanged, 1, _ratio(source, target, scale, corners, dtype)), corners))
    below = pw.minimum(pw.floor(centre), source - 1)
    weight, index = pw.minimum(centre - below, 1), to(below, DType.i64)
    return [(index, 1 - weight), (index + to(~unchanged, DType.i64), weight)]


def _cubic_kernel(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance < 1, near, where(distance < 2, far, 0))


def cubic_taps(centre: Value) -> list[Tap]:
    below = pw.floor(centre)
    return [(below + k, _cubic_kernel(pw.absolute(centre - below - k), SHARPNESS)) for k in range(-1, 3)]


def _cubic(source: Size, target: Size, scale: Any, corners: bool, dtype: DType) -> list[Tap]:
    centre = _centres(target, _ratio(source, target, scale, corners, dtype), corners)
    return [(to(index, DType.i64), weight) for index, weight in cubic_taps(centre)]


def _smoothed(radius: int, source: Size, target: Size, scale: Any, corners: bool, dtype: DType) -> list[Tap]:
    """With antialiasing: a kernel of `radius` widens to cover what a smaller result would skip."""
    only_if(not corners and not (scale and is_equal(source, target)))
    ratio = _ratio(source, target, scale, False, dtype)
    stretch = pw.maximum(ratio, 1)
    reach = math.ceil(radius / scale) if scale else ceil_div(radius * source, target)
    centre = along((to(ops.iota(size=target), dtype) + 0.5) * ratio, 0, 2)
    index = pw.relu(to(centre - radius * stretch + 0.5, DType.i64)) + ops.iota(size=2 * maximum(reach, radius) + 1)
    distance = pw.absolute((to(index, dtype) - centre + 0.5) / stretch)
    weights = pw.relu(1 - distance) if radius == 1 else _cubic_kernel(distance, _SMOOTHING_SHARPNESS)
    weights = where(index < source, weights, 0)
    sums = reduced(weights, "add", 1, keepdim=True)
    weights = weights / where(pw.eq(sums, 0), 1, sums)  # a scale may put a result beyond the source's end
    # A tap of no weight reads the centre, so that an infinity further off does not reach the result.
    return [(where(pw.eq(weights, 0), to(centre, DType.i64), index), weights)]


def _folded(taps: list[Tap], source: Size) -> tuple[Value, Value, Value]:
    """Taps as two tables with a row for each result, and the largest weight met on the way.

    Those that reach past an edge all read the edge, and the last of them gets the sum of their weights.
    """
    if taps[0][0].rank == 2:
        return *taps[0], reduced(taps[0][1], "maximum")
    indices = [pw.minimum(pw.relu(index), source - 1) for index, _ in taps]
    sums = [taps[0][1]]
    for (previous, index), (_, weight) in zip(itertools.pairwise(indices), taps[1:]):
        sums.append(where(pw.eq(previous, index), sums[-1], 0) + weight)
    kept = [where(pw.eq(*pair), 0, weight) for pair, weight in zip(itertools.pairwise(indices), sums)]
    return stack(indices, 1), stack([*kept, sums[-1]], 1), reduced(stack(sums, 1), "maximum")


def _resized_bytes(x: Value, axis: int, taps: list[Tap]) -> Value:
    """Eager sums bytes in fixed point, with as many binary places as let the largest weight fit in 16 bits."""
    index, weights, largest = _folded(taps, x.shape[axis])
    doubled = largest * to(pw.shift_left(2, ops.iota(size=_MOST_PLACES)), DType.f64)
    places = reduced(to(doubled + 0.5 < 1 << 15, DType.i32), "add")
    one = pw.shift_left(1, places)
    weights = weights * to(one, DType.f64)
    whole = along(to(weights + pw.copysign(0.5, weights), DType.i32), axis, x.rank)
    sums = reduced(to(take(x, axis, index), DType.i32) * whole, "add", axis + 1)
    return to(pw.minimum(pw.relu((sums + (one >> 1)) >> places), 255), DType.u8)


def as_fraction(scale: float) -> Fraction | None:
    """A small fraction by which every size is scaled to the same integer as by `scale`, if there is one.

    A float that is further below its fraction can fall short of a whole number, as in `int(90 * 0.7) == 62`.
    """
    near = Fraction(scale).limit_denominator(EXACT_DENOMINATOR)
    return near if float(near) == scale and Fraction(scale) > near * (1 - Fraction(1, 2**54)) else None


def _scaled_size(size: Size, scale: float) -> Size:
    if fraction := as_fraction(scale):
        return size * fraction.numerator // fraction.denominator
    return int(fixed(size) * scale)


def _repeats(sources: Sizes, targets: Sizes, scales: Sequence[Any]) -> list[int] | None:
    """How often nearest-neighbour resizing repeats each element along each axis, if that is all that it does."""
    factors: list[Any] = [divide(target, source) for source, target in zip(sources, targets)]
    for factor, scale in zip(factors, scales):
        # Positions are multiplied by the reciprocal. One that was rounded down would fall short of whole numbers.
        if not isinstance(factor, int) or scale not in (None, factor) or DType.f32.convert(1 / factor) < 1 / factor:
            return None
    return factors


def _resizing(names: str, taps: Callable[..., list[Tap]], nearest: bool = False) -> None:
    def options_of(rank: int, options: Sequence[Any]) -> tuple[bool, list[Any]]:
        corners, scales = (False, options) if nearest else (options[0], options[1:])
        scales = scales[0] if scales and isinstance(scales[0], list | tuple) else scales
        scales = [None if scale is None or known(scale) <= 0 else known(scale) for scale in scales]
        return corners, scales + [None] * (rank - len(scales))

    @lowers(names)
    def forward(x: Value, sizes: Sizes | None, *options: Any) -> Value:
        corners, scales = options_of(x.rank - 2, options)
        sizes = sizes or [_scaled_size(size, scale) for size, scale in zip(x.shape[2:], scales)]
        assume_filled([*x.shape[1:], *sizes])
        if x.dtype is DType.u8 and not nearest:
            for axis, size, scale in reversed([*zip(range(2, x.rank), sizes, scales)]):
                if not (size == x.shape[axis] or (scale and is_equal(size, x.shape[axis]))):
                    x = _resized_bytes(x, axis, taps(x.shape[axis], size, scale, corners, DType.f64))
            return conform(x, (*x.shape[:2], *sizes))
        only_if(nearest or x.dtype in FLOATS)
        if nearest and (factors := _repeats(x.shape[2:], sizes, scales)):
            spaced = reshape(x, (*x.shape[:2], *(n for size in x.shape[2:] for n in (size, 1))))
            tiled = expand(spaced, (*x.shape[:2], *(n for pair in zip(x.shape[2:], factors) for n in pair)))
            return reshape(tiled, (*x.shape[:2], *sizes))
        for axis in reversed(range(2, x.rank)):
            terms = []
            for index, weight in taps(x.shape[axis], sizes[axis - 2], scales[axis - 2], corners, x.dtype):
                term = take(x, axis, index) if weight is None else take(x, axis, index) * along(weight, axis, x.rank)
                terms.append(term if index.rank == 1 else reduced(term, "add", axis + 1))
            x = total(terms)
        return x

    @lowers(" ".join(f"{name}_backward" for name in names.split()))
    def backward(grad: Value, sizes: Sizes, shape: Sizes, *options: Any) -> Value:
        corners, scales = options_of(len(sizes), options)
        grad = conform(grad, (*shape[:2], *sizes))
        if nearest and (factors := _repeats(shape[2:], sizes, scales)):
            tiled = reshape(grad, (*shape[:2], *(n for pair in zip(shape[2:], factors) for n in pair)))
            return reduced(tiled, "add", range(3, tiled.rank, 2))
        for axis in range(2, grad.rank):
            terms = []
            for index, weight in taps(shape[axis], sizes[axis - 2], scales[axis - 2], corners, grad.dtype):
                term = grad if index.rank == 1 else unsqueeze(grad, axis + 1)
                term = term if weight is None else term * along(weight, axis, grad.rank)
                terms.append(untake(term, axis, index, shape[axis]))
            grad = total(terms)
        return grad


_resizing("upsample_nearest1d upsample_nearest2d upsample_nearest3d", functools.partial(_nearest, 0), nearest=True)
_resizing(" ".join(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)), functools.partial(_nearest, 0.5), nearest=True)
_resizing("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", _linear)
_resizing("upsample_bicubic2d", _cubic)
_resizing("_upsample_bilinear2d_aa", functools.partial(_smoothed, 1))
_resizing("_upsample_bicubic2d_aa", functools.partial(_smoothed, 2))
