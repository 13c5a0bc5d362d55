"""Pointwise loops, reductions, and rows that pass through several of them."""

import functools
from collections.abc import Sequence

from drypoint.codegen.kernels.costs import UNROLLED_COST, cost, overlapped
from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.kernels.pack import Axes, pack_block
from drypoint.codegen.kernels.quantisers import quantise_row
from drypoint.codegen.kernels.sums import accumulate, accumulator, neutral, sums_and_rest, vector_width
from drypoint.codegen.kernels.windows import emit_windows, window_patch
from drypoint.codegen.llvm.builder import CLOSE_STEP, Index, Pointer, Reg
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.codegen.llvm.shuffles import fold
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS
from drypoint.ir.kernels import Expr, Loop, Recode, Rows, Scan, Store, leaves, reshaped
from drypoint.ir.plan import ALIGNMENT, Launch
from drypoint.ir.sizes import Shape, Size, ceil_div, hint, product

_CHUNK = 2048  # a longer innermost axis is cut into items of this many elements
_SHORT_ITEM = 32
_SQUARE = 64  # whole panels on every target
_ACCUMULATORS = 4  # independent ones hide the latency of a reduction

# Of the outermost reduced axis: the part to do, or None for all of it.
_Part = tuple[Index, Index] | None


def _cycles(k: KernelFunction, loop: Loop | Recode, elements: Size) -> float:
    stores = sums_and_rest(loop.stores)[0] or loop.stores
    return 4 + hint(elements) * sum(2 + cost(store.value) for store in stores) / vector_width(k, stores) / 2


def collapsed(stores: tuple[Store, ...], shape: Shape, *cuts: int) -> tuple[tuple[Store, ...], list[Shape]]:
    """The stores over as few axes as possible, and the shape of each group of axes between `cuts`."""
    layouts = {leaf.strides for leaf in leaves(stores)}
    groups = [slice(*bounds) for bounds in zip((0, *cuts), (*cuts, len(shape)))]
    shapes = [layout.collapse(shape[group], *(strides[group] for strides in layouts)) for group in groups]
    return reshaped(stores, shape, sum(shapes, ())), shapes


def emit_loop(k: KernelFunction, loop: Loop) -> Launch:
    if loop.serial:
        stores, (ordered, free) = collapsed(loop.stores, loop.shape, loop.serial)
        for point in k.nest(ordered):
            _map(k, stores, point, free)
        return k.finish(sizes.minimum(product(loop.shape), 1), 1)
    stores, (parts, kept, reduced) = collapsed(loop.stores, loop.shape, int(loop.split), len(loop.shape) - loop.reduced)
    terms = ceil_div(product(reduced), product(parts))

    def part(point: Sequence[Index]) -> _Part:
        if not parts:
            return None
        unit = _ACCUMULATORS * vector_width(k, stores) if len(reduced) == 1 and not loop.across else 1
        units, count = k.size(ceil_div(reduced[0], unit)), k.size(parts[0])
        start, stop = ((point[0] + i) * units // count * unit for i in range(2))
        return start, k.min(stop, k.size(reduced[0]))

    if loop.reduced and not loop.across:
        for point in k.items(parts + kept):
            _reduce_along(k, stores, point, reduced, terms, part(point))
        return k.finish(product(parts + kept), _cycles(k, loop, terms))
    if not kept:
        Point(k, []).run(stores)
        return k.finish(1, 1)
    if not loop.reduced and _is_interleaved(k, stores, kept):
        return _emit_interleaved(k, Loop(kept, stores))
    if not loop.reduced and (turned := _turned(k, stores, kept)):
        return _emit_turned(k, Loop(kept, stores), turned)
    if not parts and (patch := window_patch(stores, kept, reduced)):
        return emit_windows(k, loop._replace(shape=kept + reduced, stores=stores, reduced=len(reduced)), patch)
    if not loop.reduced and (inner := _short_axes(kept)) > 1:
        for point in k.items(kept[:-inner]):
            _map(k, stores, point, kept[-inner:])
        rows = hint(product(kept[-inner:-1]))
        return k.finish(product(kept[:-inner]), rows * _cycles(k, loop, kept[-1]))
    *outer, length = parts + kept
    chunk = sizes.round_up(max(1, _CHUNK // max(1, hint(terms))), _ACCUMULATORS * vector_width(k, stores))
    whole = sizes.at_most(length, chunk)
    items = (*outer, 1 if whole else ceil_div(length, chunk))
    for *point, number in k.items(items):
        start = 0 if whole else number * hint(chunk)
        stop = k.size(length) if whole else k.min(start + hint(chunk), k.size(length))
        if loop.reduced:
            _reduce_across(k, stores, point, (start, stop, length), reduced, terms, part(point))
        else:
            _map_row(k, stores, point, start, stop, length)
    return k.finish(product(items), _cycles(k, loop, min(hint(length), hint(chunk)) * terms))


def _short_axes(shape: Shape) -> int:
    """How many of the last axes one item takes, so that working out its place is a small part of its cost."""
    count = 1
    while count < len(shape) and sizes.at_most(product(shape[-count:]), _SHORT_ITEM):
        if hint(product(shape[-count - 1 :])) > _CHUNK:
            break
        count += 1
    return count


def _is_interleaved(k: KernelFunction, stores: Sequence[Store], shape: Shape) -> bool:
    """Whether the last axis is too short for a vector, and the one before it is long and has short steps."""
    if len(shape) < 2 or not isinstance(count := shape[-1], int) or not 1 < count <= CLOSE_STEP:
        return False
    return (
        hint(shape[-2]) >= vector_width(k, stores)
        and count * sum(cost(store.value) for store in stores) <= UNROLLED_COST
        and all(store.target.strides[-2:] == (count, 1) for store in stores)
        and all(leaf.plain and leaf.strides[-2] in range(CLOSE_STEP + 1) for leaf in leaves(stores) if leaf.buffer)
    )


def _emit_interleaved(k: KernelFunction, loop: Loop) -> Launch:
    """Vectors along the axis before the last: one for each place on the last, and those are stored together."""
    (*outer, length, count), width = loop.shape, vector_width(k, loop.stores)
    items = (*outer, ceil_div(length, _CHUNK))
    for *point, number in k.items(items):
        start = number * _CHUNK
        stop = k.min(start + _CHUNK, k.size(length))
        whole = stop // width * width
        for index in k.loop(start, whole, width):
            places = [Point(k, [*point, index, place], None, -2, width) for place in range(hint(count))]
            for target, value, _ in loop.stores:
                for place in places:
                    place.remember(target, place.value(value))
                if target.buffer.role != "register":
                    vectors = [place.value(target).widen(width) for place in places]
                    k.address(target, [*point, index]).store_interleaved(vectors)
        for index in k.loop(whole, stop) if length % width != 0 else ():
            for column in k.loop(0, hint(count)):
                Point(k, [*point, index, column]).run(loop.stores)
    return k.finish(product(items), _cycles(k, loop, min(hint(length), _CHUNK) * count))


def _turned(k: KernelFunction, stores: Sequence[Store], shape: Shape) -> list[Expr]:
    """The loads that are contiguous along one and the same outer axis, where both that and the last are long."""
    stored, width = {store.target.buffer for store in stores}, vector_width(k, stores)
    found = [
        leaf
        for leaf in dict.fromkeys(leaves(stores))
        if leaf.plain and leaf.buffer not in stored and leaf.dtype.itemsize in (4, 8)
        if leaf.strides[-1] not in (0, 1) and 1 in leaf.strides
        if min(hint(shape[-1]), hint(shape[leaf.strides.index(1)])) >= width
    ]
    return [leaf for leaf in found if leaf.strides.index(1) == found[0].strides.index(1)]


def _emit_turned(k: KernelFunction, loop: Loop, turned: Sequence[Expr]) -> Launch:
    """A square block at a time, for which those loads are first transposed into scratch space."""
    shape, axis, width = loop.shape, turned[0].strides.index(1), vector_width(k, loop.stores)
    items = (*layout.replaced(shape[:-1], axis, ceil_div(shape[axis], _SQUARE)), ceil_div(shape[-1], _SQUARE))
    blocks = {leaf: k.allocate(leaf.dtype, _SQUARE * _SQUARE) for leaf in turned}
    for *point, number in k.items(items):
        top, left = point[axis] * _SQUARE, number * _SQUARE
        bottom, count = k.min(top + _SQUARE, k.size(shape[axis])), k.min(k.size(shape[-1]) - left, _SQUARE)
        point[axis] = 0
        for leaf, block in blocks.items():
            lanes, depth, panel = (
                Axes(shape[-1:], leaf.strides[-1:]),
                Axes((shape[axis],), (1,)),
                k.target.panel(leaf.dtype),
            )
            pack_block(
                k, k.address(leaf, point), lanes, left, count, depth, top, bottom, block + top * -panel, _SQUARE * panel
            )
        for row in k.loop(top, bottom):
            point[axis] = row
            known = Point(k, point).hoist(loop.stores, -1)
            for column, mask in k.vectors(0, count, width, shape[-1]):
                for leaf, block in blocks.items():
                    panel = k.target.panel(leaf.dtype)
                    known[leaf] = (block + ((column // panel * _SQUARE + row - top) * panel + column % panel)).load(
                        width
                    )
                Point(k, [*point, left + column], known, -1, width, mask).run(loop.stores)
    return k.finish(
        product(items), 2 * _cycles(k, loop, min(hint(shape[axis]), _SQUARE) * min(hint(shape[-1]), _SQUARE))
    )


def emit_rows(k: KernelFunction, rows: Rows) -> Launch:
    for stage, outer in zip(rows.stages, rows.outer):
        for leaf in leaves(stage):
            if leaf.buffer and leaf.buffer.role == "local":
                end = (leaf.offset + layout.span(stage.shape[outer:], leaf.strides[outer:])) * leaf.dtype.itemsize
                k.scratch_bytes = sizes.maximum(k.scratch_bytes, end + ALIGNMENT)
    for (row,) in k.items([rows.length]):
        for stage, outer in zip(rows.stages, rows.outer):
            if isinstance(stage, Recode):
                quantise_row(k, stage, k.coordinates(row, stage.shape[:-1]))
                continue
            stores, (shape, inner) = collapsed(stage.stores, stage.shape, outer)
            if stage.reduced:
                _reduce_along(k, stores, k.coordinates(row, shape), inner, product(inner))
            else:
                _map(k, stores, k.coordinates(row, shape), inner)
    cycles = sum(_cycles(k, stage, product(stage.shape[outer:])) for stage, outer in zip(rows.stages, rows.outer))
    return k.finish(rows.length, cycles)


def emit_scan(k: KernelFunction, scan: Scan) -> Launch:
    """Floats are accumulated in float64, as torch does."""
    ((target, term, combine),), (*outer, length) = scan.stores, scan.shape
    dtype = DType.f64 if target.dtype.kind == "f" else target.dtype
    width, breadth = (2 * k.target.lanes(target.dtype), outer.pop()) if scan.across else (1, 1)
    items = (*outer, ceil_div(breadth, width))
    for *point, number in k.items(items):
        mask = None if breadth % width == 0 else k.first_lanes(k.size(breadth) - number * width, width)
        point += [number * width] * scan.across
        total = [neutral(k, str(combine), dtype).widen(width)]
        for index in k.loop(0, k.size(length), 1, total):
            at = Point(k, [*point, index], None, -2, width, mask)
            total[0] = OPS[str(combine)](total[0], emit_cast(at.value(term), dtype))
            at.write(target, emit_cast(total[0], target.dtype))
    return k.finish(product(items), hint(length) * (3 + cost(term)))


def _map(k: KernelFunction, stores: Sequence[Store], outer: list[Index], shape: Shape) -> None:
    if not shape:
        Point(k, outer).run(stores)
        return
    for point in k.nest(shape[:-1]):
        _map_row(k, stores, outer + point, 0, k.size(shape[-1]), shape[-1])


def _map_row(
    k: KernelFunction, stores: Sequence[Store], outer: list[Index], start: Index, stop: Index, total: Size
) -> None:
    width = overlapped(stores, vector_width(k, stores), total)
    known = Point(k, outer).hoist(stores, -1)
    for index, mask in k.vectors(start, stop, width, total):
        Point(k, [*outer, index], known, -1, width, mask).run(stores)


def map_results(
    k: KernelFunction,
    stores: Sequence[Store],
    outer: list[Index],
    results: Pointer,
    first: Index,
    count: Index,
    total: Size,
    block: int,
) -> None:
    """Run a contraction's stores along one row, on the `count` sums in `results` for the columns from `first`.

    The `total` columns go in blocks of `block`.
    """
    width, known = overlapped(stores, k.target.lanes(results.dtype), total, block), Point(k, outer).hoist(stores, -1)
    for column, mask in k.vectors(0, count, width, total):
        known[Expr("result", results.dtype)] = (results + column).load(width)
        Point(k, [*outer, first + column], known, -1, width, mask).run(stores)


def _ways(stores: Sequence[Store]) -> int:
    """How many vectors are worth summing side by side."""
    return max(1, _ACCUMULATORS // len(stores)) if sum(cost(store.value) for store in stores) < 16 else 1


def _reduce_along(
    k: KernelFunction, stores: Sequence[Store], outer: list[Index], shape: Shape, terms: Size, part: _Part = None
) -> None:
    """One result for each store, from vectors along the innermost reduced axis."""
    stores, after = sums_and_rest(stores)
    width, length, each = vector_width(k, stores), shape[-1], len(stores)
    ways = _ways(stores) if hint(length) >= 2 * _ACCUMULATORS * width else 1
    identities = [accumulator(k, store, ceil_div(terms, width * ways), width) for store in stores]
    totals = identities * ways
    start, stop = part if part and len(shape) == 1 else (0, k.size(length))
    for point in k.nest(shape[:-1], totals, part):
        row = outer + point
        known = Point(k, row).hoist(stores, -1)
        unrolled = k.max(start, stop // (ways * width) * (ways * width)) if ways > 1 else start
        for index in k.loop(start, unrolled, ways * width, totals) if ways > 1 else ():
            for way in range(ways):
                accumulate(stores, Point(k, [*row, index + way * width], known, -1, width), totals, way * each)
        if ways == 1 or length % (ways * width) != 0:
            for index, mask in k.vectors(unrolled, stop, width, length, totals):
                accumulate(stores, Point(k, [*row, index], known, -1, width, mask), totals, 0)
    result = Point(k, outer)
    for number, store in enumerate(stores):
        combine = OPS[str(store.combine)]
        total = fold(functools.reduce(combine, totals[number::each]), combine)
        result.write(store.target, emit_cast(total, store.target.dtype))
    result.run(after)


def _reduce_across(
    k: KernelFunction,
    stores: Sequence[Store],
    outer: list[Index],
    bounds: tuple[Index, Index, Size],
    shape: Shape,
    terms: Size,
    part: _Part,
) -> None:
    """Vectors of results, each lane summing its own. Several go together, so that a pass reads more of each row."""
    stores, after = sums_and_rest(stores)
    (start, stop, length), width, axis = bounds, vector_width(k, stores), len(outer)
    identities = [accumulator(k, store, terms, width) for store in stores]

    def side_by_side(indices: list[Index], mask: Reg | None) -> None:
        totals = identities * len(indices)
        known = [
            Point(k, [*outer, index], None, axis, width, mask).hoist(stores, *range(axis + 1, axis + 1 + len(shape)))
            for index in indices
        ]
        for point in k.nest(shape, totals, part):
            for way, index in enumerate(indices):
                at = Point(k, [*outer, index, *point], known[way], axis, width, mask)
                accumulate(stores, at, totals, way * len(stores))
        for way, index in enumerate(indices):
            result = Point(k, [*outer, index], None, axis, width, mask)
            for store, total in zip(stores, totals[way * len(stores) :]):
                result.write(store.target, emit_cast(total, store.target.dtype))
            result.run(after)

    most = 2 * _ways(stores) if hint(terms) > 16 else 1
    ways = next(n for n in (4, 2, 1) if n == 1 or (n <= most and length % (n * width) == 0))
    for index, mask in k.vectors(start, stop, ways * width, length):
        side_by_side([index + way * width for way in range(ways)], mask)
