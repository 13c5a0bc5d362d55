"""Matmul and convolution. A task computes a block of the result in scratch space, then runs the fused stores."""

from typing import NamedTuple

from drypoint.codegen.builder import Index, Pointer
from drypoint.codegen.kernel import KernelFunction, Point
from drypoint.codegen.pack import Axes, pack_block
from drypoint.codegen.tiles import multiply_block, sum_each, transpose_block
from drypoint.ir.kernels import Contraction, Expr
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import fma
from drypoint.ir.sizes import at_most, ceil_div, hint, maximum, product, round_up
from drypoint.ir.strides import dense


class _Side(NamedTuple):
    """One operand's share of a task: `extent` of its free indices from `first`, and at most `block`."""

    base: Pointer
    free: Axes
    depth: Axes
    first: Index
    extent: Index
    block: int


def emit_contraction(k: KernelFunction, kernel: Contraction) -> Launch:
    shape, tiling, rank = kernel.shape, kernel.tiling, len(kernel.shape)
    rows, columns = slice(kernel.batch, rank - 1), slice(rank - 1, rank)

    def side(operand: Expr, axes: slice, number: Index, block: int) -> _Side:
        free = Axes(shape[axes], operand.strides[axes])
        first, total = (0 if at_most(free.size, block) else number * block), k.size(free.size)
        count = block if free.size % block == 0 else k.min(total - first, block)
        return _Side(k.address(operand, batch), free, Axes(kernel.depth, operand.strides[rank:]), first, count, block)

    # Consecutive tasks share the packed block, which then stays in cache.
    blocks = [ceil_div(product(shape[rows]), tiling.rows), ceil_div(shape[-1], tiling.columns)]
    flip = 1 if tiling.form == "swapped" else -1
    items = (*shape[: kernel.batch], *blocks[::flip])
    for *batch, outer, inner in k.items(items):
        row_block, column_block = (outer, inner)[::flip]
        a, b = side(kernel.a, rows, row_block, tiling.rows), side(kernel.b, columns, column_block, tiling.columns)
        if tiling.form == "dot":
            result, step = _dots(k, a, b)
        elif tiling.form == "direct":
            result, step = _tiles(k, a, b, tiling.depth, tiling.packed)
        else:
            turned, turned_step = _tiles(k, b, a, tiling.depth, tiling.packed)
            result, step = _block(k, a, b)
            transpose_block(turned, turned_step, result, step, b.extent, a.extent)
        width = k.target.lanes(result.dtype)
        for row in k.loop(0, a.extent):
            point = batch + k.coordinates(a.first + row, shape[rows])
            known, sums = Point(k, point).hoist(kernel.stores, -1), result + row * step
            for column, mask in k.vectors(0, b.extent, width, shape[-1]):
                known[kernel.stores[0].value] = (sums + column).load(width)
                Point(k, [*point, b.first + column], known, -1, width, mask).run(kernel.stores)
    work = min(tiling.rows, hint(product(shape[rows]))) * tiling.columns * (hint(product(kernel.depth)) + 8)
    return k.finish(product(items), work / k.target.lanes(kernel.a.dtype))


def _block(k: KernelFunction, rows: _Side, columns: _Side) -> tuple[Pointer, int]:
    """Scratch space for a block, with room for whole tiles and vectors, and the distance between its rows."""
    dtype = rows.base.dtype
    lanes = k.target.lanes(dtype)
    step = hint(round_up(columns.block, k.target.panel(dtype))) + lanes  # not a power of two, for the cache's sets
    return k.allocate(dtype, round_up(round_up(rows.block, k.target.rows), lanes) * step), step


def _tiles(k: KernelFunction, broadcast: _Side, vectors: _Side, limit: int, packed: bool) -> tuple[Pointer, int]:
    dtype, width = vectors.base.dtype, k.target.panel(vectors.base.dtype)
    result, step = _block(k, broadcast, vectors)
    shape, strides = broadcast.depth.collapsed()
    run = shape[-1]  # the innermost axis of the depth is cut into even chunks; the others are looped over
    chunk = hint(round_up(ceil_div(run, ceil_div(run, limit)), 16)) if isinstance(run, int) else limit
    total, length = k.size(broadcast.depth.size), k.size(run)
    row_step = k.size(broadcast.free.collapsed().strides[-1])

    def row(number: Index) -> Pointer:
        return base + broadcast.free.offset(k, broadcast.first + number)

    def ahead(first: Index) -> Index:
        """To the next tile: below this one, else the top one of the next chunk, else that of the next block."""
        down = row_step * k.target.rows
        wrap = k.choose(k.test(start + chunk, "slt", length), chunk - first * row_step, down - start)
        return k.choose(k.test(first + k.target.rows, "slt", broadcast.extent), down, wrap)

    for *point, part in k.nest([*shape[:-1], maximum(ceil_div(run, chunk), 1)]):  # an empty sum still writes its zeros
        start = part * chunk
        count = chunk if isinstance(run, int) and run % chunk == 0 else k.min(length - start, chunk)
        done, base = k.offset([*point, start], dense(shape)), broadcast.base + k.offset([*point, start], strides)
        if packed:
            panels, panel_step = vectors.base + (vectors.first * total + done * width), total * width
            coming: tuple[Pointer, Index, Index] = (panels + count * width, width, panel_step)
        else:
            panels, panel_step = k.allocate(dtype, round_up(vectors.block, width) * chunk), chunk * width
            lanes = (vectors.free, vectors.first, vectors.extent)
            pack_block(vectors.base, *lanes, vectors.depth, start, start + count, panels + start * -width, panel_step)
            down, across = (k.size(axes.collapsed().strides[-1]) for axes in (vectors.depth, vectors.free))
            coming = (vectors.base + (vectors.first * across + (start + count) * down), down, across * width)
        rows, columns = (broadcast.extent, broadcast.free.size), (vectors.extent, vectors.free.size)
        later = k.test(done, "ne", 0)
        multiply_block(
            k, row, rows, strides[-1], panels, panel_step, columns, result, step, count, later, ahead, coming
        )
    return result, step


def _dots(k: KernelFunction, a: _Side, b: _Side) -> tuple[Pointer, int]:
    """For few rows: both operands are read in place, along the depth."""
    result, step = _block(k, a, b)
    lanes, depth = k.target.lanes(result.dtype), a.depth.size
    for column in k.loop(0, b.extent, lanes):
        numbers = [column + i if b.free.size % lanes == 0 else k.min(column + i, b.extent - 1) for i in range(lanes)]
        columns = [b.base + b.free.offset(k, b.first + number) for number in numbers]
        for row in k.loop(0, a.extent):
            source = a.base + a.free.offset(k, a.first + row)
            sums = [k.literal(0, result.dtype).widen(lanes)] * lanes
            for index, mask in k.vectors(0, k.size(depth), lanes, depth, sums):
                x = (source + index).load(lanes, mask)
                sums[:] = [fma(x, (other + index).load(lanes, mask), total) for other, total in zip(columns, sums)]
            (result + (row * step + column)).store(sum_each(sums))
    return result, step
