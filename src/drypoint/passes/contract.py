"""Schedule sums over axes: reductions, and the matmuls and convolutions that become tiled contractions."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from drypoint.ir import strides as layout
from drypoint.ir.kernels import Contraction, Expr, Loop, Pack, Store, Target, Tiling, permuted
from drypoint.ir.sizes import Shape, ceil_div, hint, product, round_up
from drypoint.passes.lazy import Lazy, Program

_SHORT_ROW = 8  # a reduction over fewer contiguous elements is vectorised across its results instead
_DOT_ROWS = 8  # the most rows for which dot products are considered

# A task's block: a strip of `_DEPTH` broadcast elements stays in L1, `_DEPTH` by `_VECTORS` packed ones in L2.
_DEPTH, _VECTORS, _BROADCASTS = 384, 128, 96
_TASKS = 16  # blocks shrink until there are this many, unless a task would have fewer than `_TASK_WORK` products
_TASK_WORK = 1 << 18
_CACHED = 1 << 17  # an operand with more elements is packed block by block, where it can be, to stay in cache

# Cycles to move one element into a panel, in units of 1 / lanes.
_COPY, _TRANSPOSE, _GATHER, _MISS = 1.5, 3.0, 12.0, 2.0


def reduce(program: Program, x: Lazy, combine: str, axes: Sequence[int]) -> Lazy:
    order = [axis for axis in x.order() if x.shape[axis] != 1]
    kept, reduced = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    result = program.allocate(x.expr.dtype, shape, layout.dense(shape, kept), [x])
    if not reduced:
        program.assign(result, x)
    elif 0 not in shape:
        across = bool(kept) and (order[-1] in kept or hint(x.shape[order[-1]]) < min(_SHORT_ROW, hint(shape[kept[-1]])))
        stores = permuted((Store(result.expr, x.expr, combine),), kept + reduced)
        program.emit(Loop(layout.pick(x.shape, kept + reduced), stores, len(reduced), across))
    return result


def matmul(program: Program, a: Lazy, b: Lazy, uses: int) -> Lazy:
    """`uses` is how many matmuls share `b`, and so the cost of packing it."""
    space = (*a.shape[:-1], b.shape[-1], a.shape[-1])
    a = program.realise(a).view(space, lambda old: (*old[:-1], 0, old[-1]))
    b = program.realise(b).view(space, lambda old: (*old[:-2], 0, old[-1], old[-2]))
    if a.expr.dtype.kind != "f":
        return program.reshape(_sum_of_products(program, a, b, 1), space[:-1])
    return _contract(program, a, b, len(space) - 1, uses)


def conv(program: Program, x: Lazy, weight: Lazy, stride: Shape, dilation: Shape, groups: int) -> Lazy:
    """Channels go innermost, in the input and in the result, and stay there for the ops that follow."""
    (count, _, *spatial), (filters, channels, *window) = x.shape, weight.shape
    rank = len(spatial)
    depthwise = channels == 1 and filters == groups
    x = program.unit_stride(x, 1).windows(tuple(window), stride, dilation)
    weight = program.unit_stride(weight, 0) if depthwise else program.realise(weight)
    positions = x.shape[2 : 2 + rank]
    space = (count, *positions, groups, filters // groups, *window, channels)
    a = x.view(space, lambda old: (old[0], *old[2 : 2 + rank], old[1] * channels, 0, *old[2 + rank :], old[1]))
    b = weight.view(space, lambda old: (0, *[0] * rank, old[0] * (filters // groups), old[0], *old[2:], old[1]))
    result = _sum_of_products(program, a, b, rank + 1) if depthwise else _contract(program, a, b, rank + 3, 1)
    return program.reshape(result, (count, *positions, filters)).permute((0, rank + 1, *range(1, rank + 1)))


def _sum_of_products(program: Program, a: Lazy, b: Lazy, depth: int) -> Lazy:
    products = Lazy(a.shape, Expr("mul", a.expr.dtype, (a.expr, b.expr)))
    return reduce(program, products, "add", range(len(a.shape) - depth, len(a.shape)))


class _Axes(NamedTuple):
    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]


def _contract(program: Program, a: Lazy, b: Lazy, rank: int, uses: int) -> Lazy:
    """The sum of `a * b` over all but the first `rank` axes, the last of which is the column axis. Row-major."""
    space = a.shape
    result = program.allocate(a.expr.dtype, space[:rank], layout.dense(space[:rank]), [a, b])
    outer = [axis for axis in range(rank - 1) if space[axis] != 1]
    batch = [axis for axis in outer if b.expr.strides[axis] != 0]
    depth = [axis for axis in range(rank, len(space)) if space[axis] != 1] or [rank]
    axes = _Axes(batch, [axis for axis in outer if axis not in batch], [rank - 1], depth)
    form = _cheapest_form(program.target, a, b, axes, uses)
    broadcast, vectors, lanes = (b, a, axes.rows) if form == "swapped" else (a, b, axes.columns)
    depth.sort(key=lambda axis: -hint(broadcast.expr.strides[axis]))
    tiling = _tiling(program.target, form, a, b, axes, uses)
    if tiling.packed:
        vectors = _pack(program, vectors, batch, lanes, depth)
    a, b = (vectors, broadcast) if form == "swapped" else (broadcast, vectors)
    order = batch + axes.rows + axes.columns
    stores = permuted((Store(result.expr, Expr("result", a.expr.dtype)),), order)
    operands = permuted((a.expr, b.expr), order + depth)
    shape, summed = layout.pick(space, order), layout.pick(space, depth)
    program.emit(Contraction(shape, len(batch), summed, operands[0], operands[1], tiling, stores))
    return result


def _count(x: Lazy, axes: Sequence[int]) -> int:
    return max(1, hint(product(layout.pick(x.shape, axes))))


def _is_run(x: Lazy, axes: Sequence[int], step: int | None = 1) -> bool:
    """Whether `axes`, in this order, step through `x` evenly, and by `step` unless that is None."""
    shape = layout.pick(x.shape, axes)
    flat = layout.reshape(shape, layout.pick(x.expr.strides, axes), (product(shape),))
    return flat is not None and (step is None or flat[0] == step)


def _cheapest_form(target: Target, a: Lazy, b: Lazy, axes: _Axes, uses: int) -> Literal["direct", "swapped", "dot"]:
    """Estimates are in cycles times lanes; two vectors of products take a cycle."""
    lanes = target.lanes(a.expr.dtype)
    m, n, k = _count(a, axes.rows), _count(a, axes.columns), _count(a, axes.depth)

    def contiguous(x: Lazy) -> bool:
        return any(x.expr.strides[axis] == 1 for axis in axes.depth)

    def tiles(broadcasts: int, vectors: int) -> float:
        return max(broadcasts, 4) * hint(round_up(vectors, lanes)) * k / 2  # under 4 rows, latency is the limit

    def packing(x: Lazy, along: list[int]) -> float:
        cost = _COPY if _is_run(x, along) else _TRANSPOSE if contiguous(x) else _GATHER
        elements = _count(x, along) * k
        return 0 if x.constant else elements * (cost + _MISS * (elements > _CACHED))

    costs: dict[Literal["direct", "swapped", "dot"], float] = {"direct": tiles(m, n) + packing(b, axes.columns) / uses}
    if contiguous(b):
        costs["swapped"] = tiles(n, m) + packing(a, axes.rows) + m * n * _TRANSPOSE
    if m <= _DOT_ROWS and _is_run(a, axes.depth) and _is_run(b, axes.depth):
        costs["dot"] = m * n * (hint(round_up(k, lanes)) * 0.6 + lanes)
    return min(costs, key=costs.__getitem__)


def _even(total: int, limit: int, multiple: int) -> int:
    """The size, a multiple of `multiple`, that cuts `total` into the fewest even blocks of about `limit`."""
    return hint(round_up(ceil_div(total, ceil_div(total, round_up(limit, multiple))), multiple))


def _tiling(
    target: Target, form: Literal["direct", "swapped", "dot"], a: Lazy, b: Lazy, axes: _Axes, uses: int
) -> Tiling:
    dtype = a.expr.dtype
    lanes, panel = target.lanes(dtype), target.panel(dtype)
    batch, m, n, k = (_count(a, group) for group in axes)
    if form == "dot":
        return Tiling(form, m, _even(n, min(256, max(lanes, _TASK_WORK // 4 // (m * k))), lanes), 0, False)
    broadcasts, vectors = (n, m) if form == "swapped" else (m, n)
    # A large `b` is streamed once, by tasks that take all the rows. Such a task can also pack its own share.
    streamed = form == "direct" and m <= 3 * _BROADCASTS and batch * n * k > _CACHED and batch * n >= 2 * _VECTORS
    inside = streamed and uses == 1 and not b.constant and _is_run(a, axes.depth, None) and _is_run(b, axes.depth, None)
    rows = _even(broadcasts, broadcasts if streamed else _BROADCASTS, target.rows)
    columns = _even(vectors, _VECTORS * 4 // dtype.itemsize, panel)
    # A swapped block is transposed in whole vectors, so its rows are a multiple of those as well as of the tile's.
    multiple = math.lcm(lanes, target.rows) if form == "swapped" else target.rows
    narrowest = max(panel, _VECTORS // (2 if inside else 4)) if streamed else panel

    def tasks() -> int:
        return batch * hint(ceil_div(broadcasts, rows) * ceil_div(vectors, columns))

    while tasks() < _TASKS and rows * columns * k > 2 * _TASK_WORK:
        if not streamed and rows > max(multiple, 2 * target.rows) and (form == "swapped" or 2 * rows >= columns):
            rows = _even(broadcasts, rows // 2, target.rows)
        elif columns > narrowest:
            columns = _even(vectors, max(narrowest, columns // 2), panel)
        else:
            break
    if form == "swapped":
        return Tiling(form, columns, hint(round_up(rows, multiple)), _DEPTH, True)
    return Tiling(form, rows, columns, _DEPTH, not inside)


def _pack(program: Program, x: Lazy, batch: list[int], lanes: list[int], depth: list[int]) -> Lazy:
    """`x` in panels. The strides of the result locate each batch's first panel."""
    groups = [layout.pick(x.shape, group) for group in (batch, lanes, depth)]
    source = permuted(x.expr, batch + lanes + depth)
    key = (source, *groups)
    if key not in program.made:
        shape = (*groups[0], round_up(product(groups[1]), program.target.panel(source.dtype)) * product(groups[2]))
        panels = program.allocate(source.dtype, shape, layout.dense(shape), [Lazy(sum(groups, ()), source)])
        program.made[key] = panels
        program.emit(Pack(groups[0], groups[1], groups[2], (Store(panels.expr, source),)))
    return program.made[key].view(
        x.shape, lambda old: tuple(old[batch.index(axis)] if axis in batch else 0 for axis in range(len(x.shape)))
    )
