"""The operators of object detectors. torchvision registers them, but they are found by their schemas' names alone."""

from collections.abc import Callable
from typing import NamedTuple

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat, repeat_while
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value, scalar
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Size, Sym, product
from drypoint.ir.strides import dense
from drypoint.lowering.assumptions import fixed
from drypoint.lowering.helpers import Scalar, Sizes, assume_filled, conform, expect, full, known, reshape, to
from drypoint.lowering.indexing import take
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.sorting import places_of
from drypoint.lowering.views import permute, select, unsqueeze

_LARGEST_COORDINATE = 2.0**24  # of a region, beyond which the number of its samples may overflow


def _row_major(x: Value) -> Value:
    """`x`, which the scheduler must lay out with its last axis innermost."""
    return ops.strided(x, shape=x.shape, strides=dense(x.shape), offset=0)


def _exceeds(x: Value, limit: float) -> Value:
    """`x > limit` as if compared in double precision."""
    rounded = x.dtype.convert(limit)
    return x >= rounded if rounded > limit else x > rounded


def survivors(boxes: Value, scores: Value, limit: float, categories: Value | None = None) -> tuple[Value, Value]:
    """The order of the boxes, from the best, and which in that order no better survivor overlaps by more than `limit`.

    With `categories`, a box competes only with those of its own.
    """
    count = boxes.shape[0]
    order = ops.argsort(conform(scores, [count]), descending=True)
    if count == 0:
        return order, full([0], False, DType.bool)
    corners = [take(select(conform(boxes, [count, 4]), 1, column), 0, order) for column in range(4)]
    columns = [*corners, (corners[2] - corners[0]) * (corners[3] - corners[1])]
    if categories is not None:
        columns.append(take(conform(categories, [count]), 0, order))

    def suppress(current: Value, alive: Value, *columns: Value) -> list[Value]:
        (left, top, right, bottom, area, *category), own = columns, [take(x, 0, current) for x in columns]
        width = where(right < own[2], right, own[2]) - where(own[0] < left, left, own[0])
        height = where(bottom < own[3], bottom, own[3]) - where(own[1] < top, top, own[1])
        shared = where(width > 0, width, 0) * where(height > 0, height, 0)
        beaten = _exceeds(shared / (own[4] + area - shared), limit)
        beaten = beaten & pw.eq(category[0], own[5]) if category else beaten
        position = to(ops.iota(size=count), DType.i32)
        later = position > to(current, DType.i32)
        alive = alive & ~(beaten & later)
        return [to(reduced(where(alive & later, position, count), "minimum"), DType.i64), alive]

    start = [scalar(0, DType.i64), full([count], True, DType.bool)]
    return order, repeat_while(lambda current, *_: current < count, suppress, start, columns)[1]


@lowers("torchvision::nms", sized_by_data=(0, 0))
def _nms(boxes: Value, scores: Value, limit: Scalar, *, found: Sym) -> Value:
    only_if(boxes.dtype is scores.dtype and boxes.dtype in FLOATS)
    order, alive = survivors(boxes, scores, known(limit))
    places = places_of(alive, found)
    return places if boxes.shape[0] == 0 else take(order, 0, places)


class _Side(NamedTuple):
    """Regions along one axis of the image: where each starts, the length of its bins, and the samples in a bin."""

    start: Value
    length: Value
    samples: Value

    def taps(self, bins: int, sample: Value, size: Size) -> tuple[Value, Value, Value]:
        """The two pixels beside each `sample` of each bin, their weights, and whether the sample is in the image.

        Each is `[regions, bins, taps]`.
        """
        start, length, samples = (reshape(x, (*x.shape, 1, 1)) for x in self)
        first = start + unsqueeze(to(ops.iota(size=bins), start.dtype), 1) * length
        point = first + (to(sample, start.dtype) + 0.5) * length / samples
        inside = (point >= -1) & (point <= size)
        point = pw.minimum(pw.relu(point), size - 1)
        below = pw.floor(point)
        pairs = (below, pw.minimum(below + 1, size - 1)), (1 - (point - below), point - below), (inside, inside)
        pixel, weight, inside = (ops.concat(*pair, axis=2) for pair in pairs)
        return to(pixel, DType.i64), weight, inside


class _Regions(NamedTuple):
    """What `roi_align` makes of its rows of five numbers. Each value has one element for each region."""

    image: Value
    down: _Side
    across: _Side

    @staticmethod
    def of(rows: Value, images: Size, scale: Scalar, bins: Sizes, samples: int, aligned: bool) -> "_Regions":
        rows = conform(rows, (rows.shape[0], 5))
        image, *corners = (select(rows, 1, column) for column in range(5))
        expect((image > -1) & (image < images), "a region is in none of the images")
        expect(pw.absolute(rows * scale) < _LARGEST_COORDINATE, "a region has no finite size")
        left, top, right, bottom = (x * scale - 0.5 * aligned for x in corners)

        def side(start: Value, end: Value, count: Size) -> _Side:
            length = (end - start if aligned else pw.maximum(end - start, 1)) / count
            return _Side(start, length, full(start.shape, samples, start.dtype) if samples > 0 else pw.ceil(length))

        return _Regions(to(image, DType.i64), side(top, bottom, bins[0]), side(left, right, bins[1]))

    @staticmethod
    def joined(values: tuple[Value, ...]) -> "_Regions":
        return _Regions(values[0], _Side(*values[1:4]), _Side(*values[4:]))

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.image, *self.down, *self.across)

    @property
    def divisor(self) -> Value:
        return reshape(pw.maximum(self.down.samples * self.across.samples, 1), (*self.image.shape, 1, 1, 1))

    def taps(self, shape: Sizes, bins: tuple[int, int], row: Value, column: Value) -> tuple[Value, Value]:
        """The pixels, counted through all the images, that those samples of each bin read, and their weights.

        Both are `[regions, *bins, taps]`. As in eager, a sample outside its image takes nothing of the first pixel.
        """
        height, width = shape[2:]
        down = [unsqueeze(unsqueeze(x, 2), 4) for x in self.down.taps(bins[0], row, height)]
        across = [unsqueeze(unsqueeze(x, 1), 3) for x in self.across.taps(bins[1], column, width)]
        inside, first = down[2] & across[2], reshape(self.image * (height * width), (*self.image.shape, 1, 1, 1, 1))
        found = first + where(inside, down[0] * width + across[0], 0), where(inside, down[1] * across[1], 0)
        pixel, weight = (_row_major(reshape(x, (*x.shape[:3], product(x.shape[3:])))) for x in found)
        return pixel, weight


def _for_each_sample(regions: _Regions, step: Callable[..., Value], total: Value, source: Value) -> Value:
    """`total = step(total, source, number, region, row, column)` for each sample that the bins of each region have."""

    def visit_region(number: Value, total: Value, source: Value, *values: Value) -> list[Value]:
        number = reshape(number, [1])
        region = _Regions.joined(tuple(take(x, 0, number) for x in values))
        rows, columns = (reshape(to(pw.relu(side.samples), DType.i64), ()) for side in region[1:])
        return repeat(rows * columns, visit_sample, [total], [source, number, columns, *region.values])

    def visit_sample(at: Value, total: Value, source: Value, number: Value, columns: Value, *own: Value) -> list[Value]:
        return [step(total, source, number, _Regions.joined(own), pw.quotient(at, columns), pw.fmod(at, columns))]

    return repeat(regions.image.shape[0], visit_region, [total], [source, *regions.values])[0]


@lowers("torchvision::roi_align")
def _roi_align(x: Value, rows: Value, scale: Scalar, height: Size, width: Size, samples: Size, aligned: bool) -> Value:
    only_if(x.dtype is rows.dtype and x.dtype in FLOATS)
    assume_filled(x.shape)
    bins, samples = (fixed(height), fixed(width)), fixed(samples)
    regions = _Regions.of(rows, x.shape[0], scale, bins, samples, aligned)
    pixels = reshape(_row_major(permute(x, (0, 2, 3, 1))), (product(x.shape) // x.shape[1], x.shape[1]))

    def sums(pixels: Value, regions: _Regions, row: Value, column: Value) -> Value:
        pixel, weight = regions.taps(x.shape, bins, row, column)
        return reduced(take(pixels, 0, pixel) * unsqueeze(weight, -1), "add", 3)

    def add_sample(total: Value, pixels: Value, number: Value, region: _Regions, row: Value, column: Value) -> Value:
        return ops.scatter(total, sums(pixels, region, row, column), number, combine="add")

    if samples > 0:
        total = sums(pixels, regions, ops.iota(size=samples), ops.iota(size=samples))
    else:
        total = _for_each_sample(regions, add_sample, full((rows.shape[0], *bins, x.shape[1]), 0, x.dtype), pixels)
    return permute(total / regions.divisor, (0, 3, 1, 2))


@lowers("torchvision::_roi_align_backward")
def _roi_align_backward(grad: Value, rows: Value, scale: Scalar, height: Size, width: Size, *rest: Size) -> Value:
    images, channels, *plane, samples, aligned = rest
    shape, bins = (images, channels, *plane), (fixed(height), fixed(width))
    only_if(grad.dtype is rows.dtype and grad.dtype in FLOATS)
    assume_filled(shape)
    regions = _Regions.of(rows, images, scale, bins, fixed(samples), bool(aligned))
    shares = _row_major(permute(conform(grad, (rows.shape[0], channels, *bins)), (0, 2, 3, 1)) / regions.divisor)

    def spread(total: Value, shares: Value, number: Value, region: _Regions, row: Value, column: Value) -> Value:
        pixel, weight = region.taps(shape, bins, row, column)
        parts = unsqueeze(take(shares, 0, number), 3) * unsqueeze(weight, -1)
        return ops.scatter(total, where(pw.eq(unsqueeze(weight, -1), 0), 0, parts), pixel, combine="add")

    total = _for_each_sample(regions, spread, full((images * product(plane), channels), 0, grad.dtype), shares)
    return permute(reshape(total, (images, *plane, channels)), (0, 3, 1, 2))
