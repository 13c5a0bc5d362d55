"""Matmul and convolution. A task computes a block of the result in scratch space, then runs the fused stores."""

from typing import NamedTuple

from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.kernels.loops import collapsed, map_results
from drypoint.codegen.kernels.pack import Axes, pack_block, pack_strips
from drypoint.codegen.llvm.builder import Index, Pointer
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.llvm.shuffles import transpose_block
from drypoint.codegen.matmul.dots import dot_products, dot_products_of_runs
from drypoint.codegen.matmul.integer_tiles import Activations, Columns, Destination, multiply_integers
from drypoint.codegen.matmul.tiles import SHORT_RUN, Broadcasts, Coming, Vectors, multiply_block, row_table, table_end
from drypoint.codegen.matmul.winograd import emit_winograd
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import FEW_ROWS, Contraction, Expr, Tiling, leaves, restride, summed_in, widened
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import fma
from drypoint.ir.sizes import Size, at_most, ceil_div, hint, maximum, product, round_up
from drypoint.ir.strides import dense

_RESIDENT = 1 << 19  # bytes of an operand that stay in a core's cache while the other one passes
_SMALL = 1 << 17  # bytes of an operand that is not worth prefetching
_FAR = 1 << 22  # bytes of an operand that may come from main memory
_DOT_ROWS, _DOT_SUMS = 4, 8
_ROWS_AHEAD, _DESTINATIONS = 3, 2

_Block = tuple[Pointer, int]  # of results: where it begins, and the distance between its rows


class _Side(NamedTuple):
    """One operand's share of a task: `extent` of its free indices from `first`, and at most `block`."""

    base: Pointer
    free: Axes
    depth: Axes
    first: Index
    extent: Index
    block: int

    @property
    def bytes(self) -> int:
        return hint(self.free.size * self.depth.size) * self.base.dtype.itemsize

    @property
    def resident(self) -> bool:
        return self.bytes <= _RESIDENT

    @property
    def small(self) -> bool:
        return self.bytes <= _SMALL


def emit_contraction(k: KernelFunction, kernel: Contraction) -> Launch:
    shape, tiling, rank = kernel.shape, kernel.tiling, len(kernel.shape)
    if tiling.form == "winograd":
        return emit_winograd(k, kernel)
    rows, columns = slice(kernel.batch, rank - 1), slice(rank - 1, rank)

    def side(operand: Expr, axes: slice, number: Index, block: int) -> _Side:
        free = Axes(shape[axes], operand.strides[axes])
        first, total = (0 if at_most(free.size, block) else number * block), k.size(free.size)
        count = total if at_most(free.size, block) else block if free.size % block == 0 else k.min(total - first, block)
        base, _ = Point(k, batch).locate(operand)
        return _Side(base, free, Axes(kernel.depth, operand.strides[rank:]), first, count, block)

    # A thread keeps to its own rows if `b` fits its cache. Else its consecutive tasks share a block of the larger one.
    blocks = [ceil_div(product(shape[rows]), tiling.rows), ceil_div(shape[-1], tiling.columns)]
    small = hint(shape[-1] * product(kernel.depth)) * kernel.b.dtype.itemsize <= _RESIDENT
    flip = 1 if (small and tiling.packing != "inside") or hint(product(shape[rows])) > 8 * hint(shape[-1]) else -1
    # The groups of a convolution share cache lines, so all of them are done for some rows before the next rows.
    late = kernel.batch == 1 and rank > 2 and 0 < hint(kernel.a.strides[0]) < hint(kernel.a.strides[rank - 2]) and small
    items = (blocks[0], shape[0], blocks[1]) if late else (*shape[: kernel.batch], *blocks[::flip])
    stores, (batch_shape, row_shape, _) = collapsed(kernel.stores, shape, kernel.batch, rank - 1)
    stores = stores if shape[-1] != 1 else restride(stores, lambda strides: (*strides, 0))
    # What the stores read and write comes in pieces too short for the CPU's own prefetcher.
    large = row_shape and hint(product(shape)) * kernel.a.dtype.itemsize > _SMALL
    distant = [x for x in dict.fromkeys(leaves(stores)) if large and x.plain and x.buffer.role == "memory"]
    distant = [x for x in distant if x.strides[-1] == 1 and x.strides[-2] != 0]
    written = {store.target for store in stores}
    for *batch, outer, inner in k.items(items):
        row_block, column_block = (outer, inner)[::flip]
        if late:
            row_block, batch, column_block = batch[0], [outer], inner
        a, b = side(kernel.a, rows, row_block, tiling.rows), side(kernel.b, columns, column_block, tiling.columns)
        result, step = block = _block(k, a, b)
        start = k.coordinates(k.offset(batch, dense(shape[: kernel.batch])), batch_shape)
        if tiling.form == "integer":  # its tiles are so quick that the stores would take much of the time
            corner = [*start, *k.coordinates(a.first, row_shape), b.first]
            near = [x for x in distant if x.dtype is DType.f32][:_DESTINATIONS]
            destinations = [Destination(k.address(x, corner), k.size(x.strides[-2]), x in written) for x in near]
            _integers(k, a, b, tiling, block, destinations)
        elif kernel.in_place:
            with k.when(few := k.test(a.extent, "sle", FEW_ROWS)):
                plain_a, plain_b = kernel.in_place
                _few_rows(
                    k, side(plain_a, rows, row_block, a.block), side(plain_b, columns, column_block, b.block), block
                )
            with k.when(~few):
                _multiply(k, a, b, tiling, block)
        else:
            _multiply(k, a, b, tiling, block)
        for row in k.loop(0, a.extent):
            point = start + k.coordinates(a.first + row, row_shape)
            for leaf in distant:
                coming = k.address(leaf, [*point, b.first]) + k.size(leaf.strides[-2]) * _ROWS_AHEAD
                coming.prefetch(b.extent, 1, to_write=leaf in written)
            map_results(k, stores, point, result + row * step, b.first, b.extent, shape[-1], tiling.columns)
    work = min(tiling.rows, hint(product(shape[rows]))) * min(tiling.columns, hint(shape[-1]))
    cycles = work * (hint(product(kernel.depth)) + 8) / k.target.lanes(kernel.a.dtype)
    if tiling.form == "integer":  # with few rows, the time is that of reading the weights
        return k.finish(product(items), max(cycles, tiling.columns * hint(product(kernel.depth))))
    return k.finish(product(items), cycles * (2 if tiling.form in ("dot", "scaled", "narrow") else 0.5))


def _multiply(k: KernelFunction, a: _Side, b: _Side, tiling: Tiling, block: _Block) -> None:
    tiles = _tiles_of_strips if tiling.strips else _tiles
    if tiling.form in ("dot", "scaled"):
        _few_rows(k, a, b, block)
    elif tiling.form == "narrow":
        _few_columns(k, a, b, block)
    elif tiling.form == "direct":
        tiles(k, a, b, tiling, block)
    else:
        tiles(k, b, a, tiling, turned := _block(k, b, a))
        transpose_block(*turned, *block, b.extent, a.extent)


def _integers(
    k: KernelFunction, a: _Side, b: _Side, tiling: Tiling, block: _Block, destinations: list[Destination]
) -> None:
    runs = Axes(a.depth.shape[:-1], a.depth.strides[:-1])
    rows = Activations(a.base, lambda i: a.free.offset(k, a.first + i), a.extent, a.free.size, runs)
    columns = Columns(b.base + b.first * k.size(b.depth.size), b.extent, hint(b.free.size), hint(b.depth.size))
    multiply_integers(k, rows, columns, tiling, *block, destinations)


def _block(k: KernelFunction, rows: _Side, columns: _Side) -> _Block:
    """Scratch space, with room for whole tiles and vectors."""
    dtype = summed_in(rows.base.dtype)
    lanes = k.target.lanes(dtype)
    step = hint(round_up(columns.block, k.target.panel(dtype))) + lanes  # not a power of two, for the cache's sets
    return k.allocate(dtype, round_up(round_up(rows.block, k.target.rows), lanes) * step), step


def _tiles(k: KernelFunction, broadcast: _Side, vectors: _Side, tiling: Tiling, block: _Block) -> None:
    """The depth goes in even chunks: each is several whole runs along its innermost axis, or a part of one."""
    (*outer, run), strides = broadcast.depth.collapsed()
    runs, length, unit = Axes(tuple(outer), strides[:-1]), k.size(run), k.size(strides[-1])
    chunk = _chunk(run, tiling.depth)
    together = max(1, 9 * tiling.depth // 8 // run) if isinstance(run, int) and outer else 1
    if isinstance(runs.size, int):
        together = hint(ceil_div(runs.size, ceil_div(runs.size, together)))
    table = row_table(k, broadcast.extent, broadcast.block, lambda i: broadcast.free.offset(k, broadcast.first + i))
    is_far = hint(broadcast.free.size * run) * broadcast.base.dtype.itemsize > _FAR and hint(run) > SHORT_RUN
    streamed = tiling.form == "swapped" or is_far  # short rows come in order, which the CPU's own prefetcher follows
    following = k.size(broadcast.free.collapsed().strides[-1]) * broadcast.extent
    for first_run in k.loop(0, k.size(maximum(runs.size, 1)), together):  # an empty sum still writes its zeros
        run_count, run_table = k.min(k.size(runs.size) - first_run, together), None
        if outer:
            run_table = k.allocate(DType.i64, together)
            for number in k.loop(0, run_count):
                (run_table + number).store(k.scalar(runs.offset(k, first_run + number)))
        for start in k.loop(0, k.size(maximum(run, 1)), chunk):
            count = chunk if isinstance(run, int) and run % chunk == 0 else k.min(length - start, chunk)
            # What the last tile prefetches: the top one of the next chunk, else that of the next block.
            wrap = k.choose(k.test(start + chunk, "slt", length), unit * chunk, following - start * unit)
            (table + table_end(k, broadcast.extent)).store(k.scalar(table.load_index() + wrap))
            base, done = broadcast.base + start * unit, first_run * length + start
            a = Broadcasts(base, table, broadcast.extent, broadcast.free.size, unit, run_table, run_count, streamed)
            b, coming = _vectors(k, vectors, tiling, done, count * run_count, chunk * together)
            multiply_block(k, a, b, *block, count, done, coming)


def _tiles_of_strips(k: KernelFunction, broadcast: _Side, vectors: _Side, tiling: Tiling, block: _Block) -> None:
    depth, height, count = broadcast.depth.size, k.target.rows, broadcast.extent
    chunk = _chunk(depth, tiling.depth)
    step = chunk * height + k.target.lanes(broadcast.base.dtype)
    strips = k.allocate(broadcast.base.dtype, ceil_div(broadcast.block, height) * step)
    sources = row_table(k, count, broadcast.block, lambda i: broadcast.free.offset(k, broadcast.first + i))
    table = row_table(k, count, broadcast.block, lambda i: i // height * step + i % height)
    for start in k.loop(0, k.size(maximum(depth, 1)), chunk):
        size = k.min(k.size(depth) - start, chunk)
        pack_strips(broadcast.base, sources, count, broadcast.depth, start, size, strips, step)
        b, coming = _vectors(k, vectors, tiling, start, size, chunk)
        multiply_block(k, Broadcasts(strips, table, count, broadcast.free.size, height), b, *block, size, start, coming)


def _chunk(depth: Size, limit: int) -> int:
    return hint(round_up(ceil_div(depth, ceil_div(depth, limit)), 16)) if isinstance(depth, int) else limit


def _vectors(
    k: KernelFunction, side: _Side, tiling: Tiling, start: Index, count: Index, capacity: int
) -> tuple[Vectors, Coming | None]:
    """`count` of the depth from `start`, and what will be wanted after that."""
    dtype, width, total = side.base.dtype, k.target.panel(side.base.dtype), k.size(side.depth.size)
    more = k.test(start + count, "slt", total)
    if tiling.packing == "ahead":
        base = side.base + (side.first * total + start * width)
        panels = Vectors(base, side.extent, side.free.size, width, total * width)
        distance = k.choose(more, count * width, total * side.block - start * width)
        coming = Coming(base + distance, width, width * width, total * width)
        return panels, None if side.small or (side.resident and tiling.form == "swapped") else coming
    down, across = (k.size(axes.collapsed().strides[-1]) for axes in (side.depth, side.free))
    base = side.base + (side.first * across + start * down)
    following = base + k.choose(more, count * down, across * side.block - start * down)
    coming = Coming(following, across if down == 1 else down, down * width, across * width)
    if tiling.packing == "never":
        return Vectors(base, side.extent, side.free.size, down, width), None if side.resident else coming
    space = k.allocate(widened(dtype), round_up(side.block, width) * capacity)
    lanes = (side.free, side.first, side.extent)
    pack_block(k, side.base, *lanes, side.depth, start, start + count, space + start * -width, capacity * width)
    return Vectors(space, side.extent, side.free.size, width, capacity * width), None if side.small else coming


def _few_rows(k: KernelFunction, a: _Side, b: _Side, block: _Block) -> None:
    """Both operands are read in place, in whichever way suits the layout of `b`."""
    dotted = all(side.depth.collapsed().strides == (1,) for side in (a, b))
    (_dots if dotted else _scaled_rows)(k, a, b, block)


def _few_columns(k: KernelFunction, a: _Side, b: _Side, block: _Block) -> None:
    """Vectors run along the depth. Several rows at a time meet all the columns."""
    (result, step), count = block, hint(b.free.size)
    group = min(k.target.lanes(result.dtype), _DOT_SUMS if count == 1 else _DOT_SUMS // 2)
    columns = [b.base + b.free.offset(k, column) for column in range(count)]
    table = k.allocate(DType.i64, round_up(a.block, group))
    for row in k.loop(0, (a.extent + (group - 1)) // group * group):
        (table + row).store(k.scalar(a.free.offset(k, a.first + k.min(row, a.extent - 1))))
    for first in k.loop(0, a.extent, group):
        rows = [a.base + (table + (first + i)).load_index() for i in range(group)]
        for column, sums in enumerate(dot_products_of_runs(columns, rows, a.depth)):
            (result + (first * step + column)).store_spaced(sums, step)


def _scaled_rows(k: KernelFunction, a: _Side, b: _Side, block: _Block) -> None:
    """Rows of `b` that lie far apart go together, so that each is a long stream for the prefetcher."""
    (result, step), depth, down = block, k.size(b.depth.size), k.size(b.depth.strides[-1])
    lanes, each = k.target.lanes(result.dtype), depth // _DOT_SUMS
    for index in k.loop(0, a.extent * step, lanes):
        (result + index).store(k.literal(0, result.dtype).widen(lanes))

    def add(depths: list[Index]) -> None:
        lines = [b.base + (b.first + d * down) for d in depths]
        for row in k.loop(0, a.extent):
            start = a.base + a.free.offset(k, a.first + row)
            scales = [(start + a.depth.offset(k, d)).load().widen(lanes) for d in depths]
            for column, mask in k.vectors(0, b.extent, lanes, b.free.size):
                total = (place := result + (row * step + column)).load(lanes)
                for scale, line in zip(scales, lines):
                    (line + (column + down)).prefetch()
                    total = fma(scale, load_wide(line + column, lanes, mask), total)
                place.store(total)

    for d in k.loop(0, each):
        add([d + each * i for i in range(_DOT_SUMS)])
    for d in k.loop(each * _DOT_SUMS, depth):
        add([d])


def _dots(k: KernelFunction, a: _Side, b: _Side, block: _Block) -> None:
    result, step = block
    lanes = k.target.lanes(result.dtype)
    height = min(hint(a.free.size), _DOT_ROWS * k.target.vectors // 4) if isinstance(a.free.size, int) else 1
    group = min(lanes, _DOT_SUMS if height == 1 else _DOT_SUMS // 2)
    # The columns of a large `b` that go together lie far apart, so that each is a long stream for the prefetcher.
    # One that two cores can hold, as a recurrent cell's, is read more slowly if it is also prefetched.
    streamed, fetched = not b.small, b.bytes > 2 * _RESIDENT
    groups = (b.extent + (group - 1)) // group

    def starts(side: _Side, first: Index, count: int, apart: Index = 1) -> list[Pointer]:
        even = side.free.size % count == 0 and side.block % count == 0
        numbers = [first + apart * i if even else k.min(first + apart * i, side.extent - 1) for i in range(count)]
        return [side.base + side.free.offset(k, side.first + number) for number in numbers]

    for number in k.loop(0, groups):
        column = number if streamed else number * group
        columns = starts(b, column, group, groups if streamed else 1)
        for row in k.loop(0, a.extent, height):
            for i, sums in enumerate(dot_products(starts(a, row, height), columns, a.depth.size, fetched)):
                place = result + ((row + i) * step + column)
                if streamed:
                    place.store_spaced(sums, groups)
                else:
                    place.store(sums)
