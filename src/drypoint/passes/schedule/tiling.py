"""Choose how a contraction runs: its form, what is packed and when, and the block that one task covers."""

import math
from typing import NamedTuple

from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import FEW_ROWS, NARROW, PAIR, Form, Packing, Target, Tiling, summed_in
from drypoint.ir.sizes import Size, hint, product
from drypoint.passes.schedule.lazy import Lazy

_DOT_ROWS = 8  # the most rows for which dot products are considered
_LEAST_ROWS = 32  # a number of rows that is not known yet is planned for as at least this many

# A task's block: a strip of broadcast elements stays in L1, and `_BLOCK_BYTES` of vectors stay in L2.
_BLOCK_BYTES = 3 << 16
_VECTORS, _BROADCASTS, _STREAMED_ROWS = 128, 96, 288
# So few rows use a block too briefly to hide the wait for the first one. Theirs is small, and stays in L1.
_BRIEF_ROWS, _BRIEF_BYTES = 64, 1 << 15
_TASK_WORK = 1 << 17  # products; a block is not cut up below this
_CACHED = 1 << 17  # an operand with more elements is packed block by block, where it can be, to stay in cache
_HUGE = 1 << 22  # an operand with more elements is never copied whole at each call
_LONG_RUN = 2048  # columns of a row that one task reads, in the `scaled` form
_FAR = 256  # bytes along the depth between elements that are broadcast, from which they are copied first
_NEAR = 1024  # bytes between the rows of an operand that a tile can read as fast as a packed one

# Cycles to move one element into a panel, in units of 1 / lanes.
_COPY, _TRANSPOSE, _GATHER, _MISS = 1.5, 3.0, 10.0, 2.0

_SQUARES, _FILTERS, _CHANNELS = 48, 64, 64  # a Winograd task's block
_LEAST_CHANNELS = 16


class Problem(NamedTuple):
    """The sum of `a * b` over `depth`. Both have one shape, whose axes are sorted here by what varies along them.

    `uses` is how many contractions share `b`, and so the cost of packing it.
    """

    a: Lazy
    b: Lazy
    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]
    uses: int

    def size(self, axes: list[int]) -> Size:
        return product(layout.pick(self.a.shape, axes))

    def count(self, axes: list[int]) -> int:
        size = self.size(axes)
        return max(hint(size), _LEAST_ROWS if axes is self.rows and not isinstance(size, int) else 1)

    @property
    def is_dotted(self) -> bool:
        """Whether both operands are contiguous along the depth."""
        return _step(self.a, self.depth) == 1 and _step(self.b, self.depth) == 1

    @property
    def is_scaled(self) -> bool:
        """Whether `b` is whole rows, which may be scaled by the elements of `a` and added."""
        return len(self.depth) == 1 and _step(self.b, self.columns) == 1 and self.b.expr.dtype is not PAIR


def _step(x: Lazy, axes: list[int]) -> Size | None:
    """The step by which `axes`, in this order, go through `x`, if it is even."""
    shape = layout.pick(x.shape, axes)
    flat = layout.reshape(shape, layout.pick(x.expr.strides, axes), (product(shape),))
    return flat[0] if flat else None


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _even(total: int, limit: int, multiple: int) -> int:
    """The size, a multiple of `multiple`, that cuts `total` into the fewest even blocks of about `limit`."""
    return _round_up(-(-total // -(-total // _round_up(limit, multiple))), multiple)


def _balanced(target: Target, total: Size, block: int, multiple: int, tasks: int) -> int:
    """A slightly smaller block, if a few tasks then come out even among the cores."""
    if not isinstance(total, int) or not target.cores < tasks < 8 * target.cores:
        return block
    others = tasks // -(-total // block)
    sizes = range(block, block * 2 // 3, -multiple)
    size = next((size for size in sizes if others * -(-total // size) % target.cores == 0), block)
    return _even(total, size, multiple)


def _packing(target: Target, p: Problem) -> Packing:
    """Of `b`, in the direct form."""
    dtype, down, rows = p.b.expr.dtype, _step(p.b, p.depth), p.count(p.rows)
    elements = p.count(p.batch) * p.count(p.columns) * p.count(p.depth)
    if down is None or (p.b.repeats_constant and dtype not in NARROW):
        return "ahead"
    if _step(p.b, p.columns) == 1 and p.size(p.columns) % target.lanes(dtype) == 0:
        if rows <= 2 * target.rows or (abs(hint(down)) * dtype.itemsize <= _NEAR and dtype not in NARROW):
            return "never"
    once = rows <= _STREAMED_ROWS and p.uses == 1 and (elements > _CACHED or rows <= _BROADCASTS)
    return (
        "inside" if (once or elements > _HUGE or p.b.repeats_constant) and _step(p.a, p.depth) is not None else "ahead"
    )


def _cheapest_form(target: Target, p: Problem) -> Form:
    """Estimates are in cycles times lanes; two vectors of products take a cycle."""
    lanes = target.lanes(p.a.expr.dtype)
    m, n, k = p.count(p.rows), p.count(p.columns), p.count(p.depth)

    def contiguous(x: Lazy) -> bool:
        return any(x.expr.strides[axis] == 1 for axis in p.depth)

    def tiles(broadcasts: int, vectors: int) -> float:
        narrow = 4 / 3 if vectors <= lanes else 1  # with few sums side by side, latency is the limit
        return max(broadcasts, 4) * _round_up(vectors, lanes) * k / 2 * narrow

    def packing(x: Lazy, along: list[int]) -> float:
        cost = _COPY if _step(x, along) == 1 else _TRANSPOSE if contiguous(x) else _GATHER
        elements = p.count(along) * k
        return (
            0 if x.repeats_constant and x.expr.dtype not in NARROW else elements * (cost + _MISS * (elements > _CACHED))
        )

    if m <= FEW_ROWS and p.is_scaled and n * k > _CACHED:
        return "scaled"
    in_place = _packing(target, p) == "never"
    costs: dict[Form, float] = {"direct": tiles(m, n) + (0 if in_place else packing(p.b, p.columns) / p.uses)}
    if p.b.expr.dtype not in NARROW and p.rows:
        costs["swapped"] = tiles(n, m) * (1 if contiguous(p.b) else 1.2) + packing(p.a, p.rows) + m * n * _TRANSPOSE
    if p.is_dotted and (m <= _DOT_ROWS or n < lanes // 2):
        costs["dot"] = m * n * (_round_up(k, lanes) * 0.6 + 2 * lanes)
    return min(costs, key=costs.__getitem__)


def _needs_strips(target: Target, x: Lazy, rows: list[int], p: Problem) -> bool:
    """Whether a tile that read `x` in place would meet a new cache line at each step, and its strips are contiguous."""
    shape, strides = layout.pick(x.shape, rows), layout.pick(x.expr.strides, rows)
    runs = layout.collapse(shape, strides)
    if not rows or strides[-1] != 1 or (len(runs) > 1 and runs[-1] % target.rows != 0) or p.count(p.depth) < 96:
        return False
    return min(abs(hint(x.expr.strides[axis])) for axis in p.depth) * x.expr.dtype.itemsize >= _FAR


def narrow_tiling(target: Target, p: Problem) -> Tiling | None:
    """For so few columns that a tile's vectors would be mostly empty, if `a` is contiguous in long enough runs."""
    lanes, columns = target.lanes(summed_in(p.a.expr.dtype)), p.size(p.columns)
    if not isinstance(columns, int) or not 0 < columns < max(lanes // 2, 2) or p.count(p.rows) <= _DOT_ROWS:
        return None
    shape, strides = layout.pick(p.a.shape, p.depth), layout.pick(p.a.expr.strides, p.depth)
    if strides[-1] != 1 or hint(product(layout.collapse(shape, strides)[-1:])) < 2 * lanes:
        return None
    if p.count(p.depth) < 2 * lanes * columns:  # adding up the lanes would take longer than the products
        return None
    rows = min(_BROADCASTS, max(_TASK_WORK // 4 // p.count(p.depth), p.count(p.rows) // (4 * target.cores), lanes))
    return Tiling("narrow", _round_up(rows, lanes), columns, 0, "never")


def choose_tiling(target: Target, p: Problem) -> Tiling:
    form, dtype = _cheapest_form(target, p), summed_in(p.a.expr.dtype)
    lanes, panel, m, n, k = target.lanes(dtype), target.panel(dtype), *map(p.count, (p.rows, p.columns, p.depth))
    if form == "scaled":
        return Tiling(form, m, _even(n, min(_LONG_RUN, -(-n // target.cores)), panel), 0, "never")
    if form == "dot":
        rows = min(m, _BROADCASTS)
        columns = min(256, max(_TASK_WORK // 4 // (rows * k), n // (2 * target.cores), lanes))
        return Tiling(form, rows, _even(n, columns, lanes), 0, "never")
    packing = "ahead" if form == "swapped" else _packing(target, p)
    tall, wide = (p.columns, p.rows) if form == "swapped" else (p.rows, p.columns)
    broadcasts, vectors = p.count(tall), p.count(wide)
    # A large `b` is streamed from memory as seldom as can be, by tasks that take many rows.
    streamed = form == "direct" and (packing == "inside" or (m <= _STREAMED_ROWS and n * k > _CACHED))
    # A swapped block is transposed in whole vectors, so its rows are a multiple of those as well as of the tile's.
    multiple = math.lcm(lanes, target.rows) if form == "swapped" else target.rows

    def first_block(axes: list[int], limit: int, multiple: int) -> int:
        return _even(p.count(axes), limit, multiple) if isinstance(p.size(axes), int) else _round_up(limit, multiple)

    rows = first_block(tall, _STREAMED_ROWS if streamed else _BROADCASTS, multiple)
    room = _BLOCK_BYTES // dtype.itemsize
    strips = _needs_strips(target, p.b if form == "swapped" else p.a, tall, p) and vectors >= 4 * lanes
    widest = _VECTORS if form == "swapped" or strips else min(_VECTORS, room // min(k, target.depth))
    if strips and form == "direct" and broadcasts * vectors >= 8 * target.cores * _BROADCASTS * _VECTORS:
        widest *= 3  # each block of columns copies the strips again
    if streamed and packing != "inside" and not strips and m <= _BRIEF_ROWS:
        widest, room = _VECTORS // 2, _BRIEF_BYTES // dtype.itemsize
    columns = first_block(wide, widest * 7 // 4 if form == "swapped" and vectors < 2 * widest else widest, panel)

    def tasks() -> int:
        return p.count(p.batch) * -(-broadcasts // rows) * -(-vectors // columns)

    while tasks() < 4 * target.cores and min(rows, broadcasts) * min(columns, vectors) * k > 2 * _TASK_WORK:
        can_shorten = rows > max(multiple, 2 * target.rows) and broadcasts > multiple
        spares_packing = streamed and (not strips or (packing == "inside" and rows <= columns))
        if columns > max(panel, _VECTORS // (2 if strips else 4)) and (spares_packing or not can_shorten):
            columns = _even(vectors, max(panel, min(columns, vectors) // 2), panel)
        elif can_shorten and not ((streamed or strips) and tasks() >= 2 * target.cores):
            rows = _even(broadcasts, min(rows, broadcasts) // 2 // multiple * multiple or multiple, multiple)
        else:
            break
    if streamed:
        columns = _balanced(target, p.size(wide), columns, panel, tasks())
    else:
        rows = _balanced(target, p.size(tall), rows, multiple, tasks())
    depth = min(target.depth, _round_up(room // (columns + rows * strips), 128))
    return Tiling(form, *((columns, rows) if form == "swapped" else (rows, columns)), depth, packing, strips)


def winograd_tiling(target: Target, groups: int, squares: Size, filters: Size, channels: Size) -> Tiling | None:
    """None where the transforms would cost more than they save. `filters` and `channels` are those of one group."""
    panel = target.panel(DType.f32)
    if not isinstance(filters, int) or not isinstance(channels, int):
        return None
    if min(filters, channels) < _LEAST_CHANNELS or hint(squares) < 9:
        return None
    chunk = next(
        (size for size in range(_CHANNELS, _LEAST_CHANNELS - 1, -target.lanes(DType.f32)) if channels % size == 0), None
    )
    rows = _even(squares, _SQUARES * 9 // 8, target.rows) if isinstance(squares, int) else _SQUARES
    columns = _even(filters, _FILTERS, panel)
    if isinstance(squares, int) and groups * -(-squares // rows) * -(-filters // columns) < target.cores:
        rows, columns = _even(squares, _SQUARES // 2, target.rows), _even(filters, _FILTERS // 2, panel)
    return Tiling("winograd", rows, columns, chunk, "ahead") if chunk else None


def integer_tiling(target: Target, bits: int, run: int, batch: Size, rows: Size, columns: int, depth: Size) -> Tiling:
    """A task's rows of activations stay in L2 while its weights pass, a tile's width at a time."""
    height, width = target.integer_tile(bits)
    m, k = hint(rows) if isinstance(rows, int) else max(hint(rows), _LEAST_ROWS), hint(depth)
    limit = min(max(_BLOCK_BYTES * 8 // (k * max(bits, 8)), _BROADCASTS // 2), _STREAMED_ROWS // 2)
    tall = _even(m, limit, height) if isinstance(rows, int) else _round_up(limit, height)
    wide = _even(columns, _VECTORS if k < _FAR else _VECTORS // 2, _VECTORS // 2)

    def tasks() -> int:
        return hint(batch) * -(-m // tall) * -(-columns // wide)

    while tasks() < 4 * target.cores and min(tall, m) * wide * k > 2 * _TASK_WORK:
        if min(tall, m) > _BROADCASTS // 2 or (wide == width and min(tall, m) > 4 * height):
            tall = _even(m, min(tall, m) // 2, height)
        elif wide > width and tasks() < 2 * target.cores:
            wide //= 2
        else:
            break
    return Tiling("integer", tall, wide, run, "ahead", bits=bits)
