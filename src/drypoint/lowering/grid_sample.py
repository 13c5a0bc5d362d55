"""Sampling an image at the points of a grid."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Size
from drypoint.lowering.creation import evenly_spaced
from drypoint.lowering.helpers import (
    Sizes,
    along,
    assume_filled,
    conform,
    count,
    expand,
    expect,
    full,
    move_axis,
    positions,
    reshape,
    to,
    wanted,
)
from drypoint.lowering.interpolate import SHARPNESS, cubic_taps, total
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers
from drypoint.lowering.views import cat, select, unsqueeze

_BILINEAR, _NEAREST, _BICUBIC = range(3)  # torch's numbers for `mode`
_ZEROS, _BORDER, _REFLECTION = range(3)  # and for `padding_mode`


class _Tap(NamedTuple):
    """Along one axis: a pixel that each point reads, its weight, and how fast that changes with the coordinate."""

    at: Value
    weight: Value
    slope: Value


def _folded(at: Value, size: Size, padding: int, corners: bool) -> tuple[Value, Value]:
    """A coordinate brought inside an axis of `size`, as `padding` says, and its derivative."""
    slope = at.literal(1)
    if padding == _REFLECTION:
        low, span = (0, at.literal(size - 1)) if corners else (-0.5, at.literal(size))
        rest = pw.fmod(pw.absolute(at - low), 2 * span)
        slope = where(pw.eq(at < low, rest > span), slope, -1)
        at = where(span > 0, pw.minimum(rest, 2 * span - rest) + low, 0)
    if padding == _ZEROS:
        return at, slope
    return pw.minimum(pw.relu(at), size - 1), where((at > 0) & (at < size - 1), slope, 0)


def _cubic_slope(offset: Value) -> Value:
    distance = pw.absolute(offset)
    near = (3 * (SHARPNESS + 2) * distance - 2 * (SHARPNESS + 3)) * distance
    return pw.sign(offset) * where(distance < 1, near, ((3 * distance - 10) * distance + 8) * SHARPNESS)


def _taps(unit: Value, size: Size, mode: int, padding: int, corners: bool) -> list[_Tap]:
    scale = unit.literal(size - 1 if corners else size) / 2
    at = (unit + 1) * scale if corners else (unit + 1) * scale - 0.5
    if mode == _BICUBIC:
        return [
            _Tap(_folded(index, size, padding, corners)[0], weight, _cubic_slope(at - index) * scale)
            for index, weight in cubic_taps(at)
        ]
    at, slope = _folded(at, size, padding, corners)
    if mode == _NEAREST:
        return [_Tap(pw.round_even(at), at.literal(1), at.literal(0))]
    below = pw.floor(at)
    return [_Tap(below, 1 - (at - below), -slope * scale), _Tap(below + 1, at - below, slope * scale)]


def _corners(x: Value, grid: Value, *options: Any) -> Iterator[tuple[Sequence[_Tap], list[Value], Value]]:
    """For each pixel around a point: its taps, its indices in the image with channels last, and whether it exists."""
    area = x.shape[2:]
    assume_filled(area)
    grid = conform(grid, (x.shape[0], *grid.shape[1:-1], len(area)))
    expect(pw.absolute(grid) < math.inf, "a sampling grid that is not finite")  # eager's kernels differ over those
    for taps in itertools.product(*(_taps(select(grid, -1, -1 - axis), n, *options) for axis, n in enumerate(area))):
        inside = functools.reduce(operator.and_, [(tap.at >= 0) & (tap.at < size) for tap, size in zip(taps, area)])
        yield taps, [positions(grid.shape[:-1], 0), *(to(tap.at, DType.i64) for tap in taps)], unsqueeze(inside, -1)


def _weight(taps: Sequence[_Tap], varied: int | None = None) -> Value:
    """Of a pixel, or the derivative of that along the axis `varied`."""
    factors = [tap.slope if axis == varied else tap.weight for axis, tap in enumerate(taps)]
    return unsqueeze(functools.reduce(operator.mul, factors), -1)


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Value, grid: Value, *options: Any) -> Value:
    pixels, corners = move_axis(x, 1, -1), _corners(x, grid, *options)
    terms = [where(inside, ops.gather(pixels, *index), 0) * _weight(taps) for taps, index, inside in corners]
    return move_axis(total(terms), -1, 1)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(grad: Value, x: Value, grid: Value, *options: Any) -> list[Value]:
    pixels, grad = move_axis(x, 1, -1), move_axis(grad, 1, -1)
    of_pixels, of_points = full(pixels.shape, 0, x.dtype), []
    for taps, index, inside in _corners(x, grid, *options[:-1]):
        of_pixels = ops.scatter(of_pixels, where(inside, grad * _weight(taps), 0), *index, combine="add")
        overlap = reduced(where(inside, ops.gather(pixels, *index), 0) * grad, "add", -1, keepdim=True)
        of_points.append([overlap * _weight(taps, axis) for axis in reversed(range(len(taps)))])
    of_grid = cat([total(terms) for terms in zip(*of_points)], -1)
    return wanted([options[-1][0], True], move_axis(of_pixels, -1, 1), of_grid)


@lowers("affine_grid_generator")
def _affine_grid(theta: Value, shape: Sizes, corners: bool) -> Value:
    area = shape[2:]
    assume_filled(area)
    theta = reshape(
        conform(theta, (shape[0], len(area), len(area) + 1)), (shape[0], *[1] * len(area), len(area), len(area) + 1)
    )
    terms = [select(theta, -1, -1)]
    for axis, size in enumerate(area):
        units = where(count(size, DType.i64) > 1, evenly_spaced(-1, 1, size), 0)
        units = units if corners else units * (size - 1) / size
        terms.append(select(theta, -1, -2 - axis) * along(to(units, theta.dtype), axis + 1, len(shape)))
    return expand(total(terms), (shape[0], *area, len(area)))
