"""Pointwise loops, reductions, and rows that pass through several of them."""

from collections.abc import Sequence

from drypoint.codegen.builder import Index, Reg
from drypoint.codegen.kernel import KernelFunction, Point
from drypoint.codegen.scalar import emit_cast
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS
from drypoint.ir.kernels import Expr, Loop, Rows, Store, leaves, reshaped
from drypoint.ir.plan import ALIGNMENT, Launch
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Shape, Size, ceil_div, hint, product

_CHUNK = 2048  # a longer innermost axis is cut into items of this many elements
_LONG_SUM = 2048  # a float32 accumulator that would take more terms than this is a float64
_ACCUMULATORS = 4  # independent ones hide the latency of a reduction
_CHEAP = frozenset(("load", "literal", "index", "cast", "add", "sub", "mul", "where", "maximum", "minimum", "relu"))


def _cost(expr: Expr) -> int:
    return (1 if expr.op in _CHEAP else 8) + sum(map(_cost, expr.args))


def _cycles(k: KernelFunction, loop: Loop, elements: Size) -> float:
    return 4 + hint(elements) * sum(2 + _cost(store.value) for store in loop.stores) / _width(k, loop.stores) / 2


def _width(k: KernelFunction, stores: Sequence[Store]) -> int:
    return max(k.target.lanes(store.target.dtype) for store in stores)


def _collapsed(loop: Loop, *cuts: int) -> tuple[tuple[Store, ...], list[Shape]]:
    """The stores over as few axes as possible, and the shape of each group of axes between `cuts`."""
    layouts = {leaf.strides for leaf in leaves(loop.stores)}
    groups = [slice(*bounds) for bounds in zip((0, *cuts), (*cuts, len(loop.shape)))]
    shapes = [layout.collapse(loop.shape[group], *(strides[group] for strides in layouts)) for group in groups]
    return reshaped(loop.stores, loop.shape, sum(shapes, ())), shapes


def emit_loop(k: KernelFunction, loop: Loop) -> Launch:
    if loop.serial:
        stores, (ordered, free) = _collapsed(loop, loop.serial)
        for point in k.nest(ordered):
            _map(k, stores, point, free)
        return k.finish(sizes.minimum(product(loop.shape), 1), 1)
    stores, (kept, reduced) = _collapsed(loop, len(loop.shape) - loop.reduced)
    if loop.reduced and not loop.across:
        for point in k.items(kept):
            _reduce_along(k, stores[0], point, reduced)
        return k.finish(product(kept), _cycles(k, loop, product(reduced)))
    if not kept:
        Point(k, []).run(stores)
        return k.finish(1, 1)
    *outer, length = kept
    chunk = sizes.round_up(max(1, _CHUNK // max(1, hint(product(reduced)))), 4 * _width(k, stores))
    whole = sizes.at_most(length, chunk)
    items = (*outer, 1 if whole else ceil_div(length, chunk))
    for *point, part in k.items(items):
        start = 0 if whole else part * hint(chunk)
        stop = k.size(length) if whole else k.min(start + hint(chunk), k.size(length))
        if loop.reduced:
            _reduce_across(k, stores[0], point, (start, stop, length), reduced)
        else:
            map_row(k, stores, point, start, stop, length)
    return k.finish(product(items), _cycles(k, loop, min(hint(length), hint(chunk)) * product(reduced)))


def emit_rows(k: KernelFunction, rows: Rows) -> Launch:
    for stage, outer in zip(rows.stages, rows.outer):
        for leaf in leaves(stage):
            if leaf.buffer and leaf.buffer.role == "local":
                end = (leaf.offset + layout.span(stage.shape[outer:], leaf.strides[outer:])) * leaf.dtype.itemsize
                k.scratch_bytes = sizes.maximum(k.scratch_bytes, end + ALIGNMENT)
    for (row,) in k.items([rows.length]):
        for stage, outer in zip(rows.stages, rows.outer):
            stores, (shape, inner) = _collapsed(stage, outer)
            if stage.reduced:
                _reduce_along(k, stores[0], k.coordinates(row, shape), inner)
            else:
                _map(k, stores, k.coordinates(row, shape), inner)
    cycles = sum(_cycles(k, stage, product(stage.shape[outer:])) for stage, outer in zip(rows.stages, rows.outer))
    return k.finish(rows.length, cycles)


def _map(k: KernelFunction, stores: Sequence[Store], outer: list[Index], shape: Shape) -> None:
    if not shape:
        Point(k, outer).run(stores)
        return
    for point in k.nest(shape[:-1]):
        map_row(k, stores, outer + point, 0, k.size(shape[-1]), shape[-1])


def map_row(
    k: KernelFunction, stores: Sequence[Store], outer: list[Index], start: Index, stop: Index, total: Size
) -> None:
    width = _width(k, stores)
    known = Point(k, outer).hoist(stores, -1)
    for index, mask in k.vectors(start, stop, width, total):
        Point(k, [*outer, index], known, -1, width, mask).run(stores)


def _identity(k: KernelFunction, store: Store, terms: Size, width: int) -> Reg:
    """An accumulator for `terms` terms."""
    dtype = store.target.dtype
    if dtype is DType.f32 and store.combine == "add" and not sizes.at_most(terms, _LONG_SUM):
        dtype = DType.f64
    low, high = dtype.limits
    return k.literal({"add": 0, "mul": 1, "maximum": low, "minimum": high}[str(store.combine)], dtype).widen(width)


def _reduce_along(k: KernelFunction, store: Store, outer: list[Index], shape: Shape) -> None:
    """One result, from vectors along the innermost reduced axis."""
    width, combine, length = _width(k, [store]), OPS[str(store.combine)], shape[-1]
    count = _ACCUMULATORS if hint(length) >= 2 * _ACCUMULATORS * width and _cost(store.value) < 16 else 1
    identity = _identity(k, store, ceil_div(product(shape), width * count), width)
    totals = [identity] * count

    def add(which: int, index: Index, mask: Reg | None) -> None:
        value = emit_cast(Point(k, [*row, index], known, -1, width, mask).value(store.value), identity.dtype)
        totals[which] = combine(totals[which], value if mask is None else where(mask, value, identity))

    for point in k.nest(shape[:-1], totals):
        row = outer + point
        known = Point(k, row).hoist([store], -1)
        unrolled = k.size(length) // (count * width) * (count * width) if count > 1 else 0
        for index in k.loop(0, unrolled, count * width, totals):
            for which in range(count):
                add(which, index + which * width, None)
        for index, mask in k.vectors(unrolled, k.size(length), width, length, totals):
            add(0, index, mask)
    while len(totals) > 1:
        totals = [combine(a, b) for a, b in zip(totals[::2], totals[1::2])]
    (total,) = totals
    while (half := total.width // 2) > 0:
        total = combine(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
    Point(k, outer).write(store.target, emit_cast(total, store.target.dtype))


def _reduce_across(
    k: KernelFunction, store: Store, outer: list[Index], bounds: tuple[Index, Index, Size], shape: Shape
) -> None:
    """A vector of results at a time, each lane summing its own."""
    start, stop, length = bounds
    width, combine, axis = _width(k, [store]), OPS[str(store.combine)], len(outer)
    identity = _identity(k, store, product(shape), width)
    for index, mask in k.vectors(start, stop, width, length):
        total = [identity]
        for point in k.nest(shape, total):
            value = Point(k, [*outer, index, *point], None, axis, width, mask).value(store.value)
            total[0] = combine(total[0], emit_cast(value, identity.dtype))
        Point(k, [*outer, index], None, axis, width, mask).write(store.target, emit_cast(total[0], store.target.dtype))
