"""The register tile at the heart of matmul, convolution and attention. Kernels share one function for each shape."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.matmul.products import multiply_add
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import summed_in
from drypoint.ir.plan import ALIGNMENT
from drypoint.ir.sizes import Size, round_up

_LINE = 16  # steps of depth in a cache line of a row
SHORT_RUN = 48  # steps of depth, beside which working out what to prefetch takes noticeable time
_UNROLLED = 48  # multiplications in a turn of the innermost loop


class Broadcasts(NamedTuple):
    """The operand whose elements are broadcast: `size` rows in this block, of `total` in all blocks.

    Row `i` begins at `base + rows[i]`, a table made by `row_table`. Its depth is `run_count` runs, of which number
    `r` begins `runs[r]` further on and has its elements `step` apart. With no `runs` there is one, at the beginning.
    A `streamed` one comes from main memory, so each strip prefetches the next.
    """

    base: Pointer
    rows: Pointer
    size: Index
    total: Size
    step: Index
    runs: Pointer | None = None
    run_count: Index = 1
    streamed: bool = False


class Vectors(NamedTuple):
    """The operand that supplies vectors: `size` lanes in this block, of `total`, readable up to a whole vector.

    `step` is the distance to the next depth, and `panel_step` that to the next panel.
    """

    base: Pointer
    size: Index
    total: Size
    step: Index
    panel_step: Index


class Coming(NamedTuple):
    """Where the next `Vectors` lie, or what they will be packed from. It is prefetched in pieces a panel wide.

    Piece `j` of a panel is at `j % width * near + j // width * far`, and there are as many as the depth.
    """

    base: Pointer
    near: Index
    far: Index
    panel_step: Index

    def evenly(self, width: int) -> bool:
        return isinstance(self.near, int) and self.far == self.near * width


_Steps = tuple[int, int] | None
_POINTERS = ("a", "rows", "runs", "b", "c", "coming")
_NUMBERS = ("a_step", "run_count", "depth", "group", "b_step", "panel_step", "c_step", "accumulate")
_PREFETCH = ("near", "far", "coming_panel_step", "pieces", "share", "quota", "fetching_panel")
_SETTINGS = (*_POINTERS, *_NUMBERS, *_PREFETCH, "zero")


def _tile(
    module: Module, name: str, a_type: DType, b_type: DType, height: int, vectors: int, steps: _Steps, length: int
) -> None:
    """`c (+)= a @ b` for the strips of `height` rows and the panels in the given ranges, `vectors` vectors of each.

    If the `steps` of `a` and `b` along the depth are given, one turn of the innermost loop takes several. Unless
    `length` is 0, it is the depth of every run, and nothing is prefetched.
    """
    bounds = ("first_row", "last_row", "first_panel", "last_panel")
    k = Function(module, name, ", ".join(["ptr %settings", *(f"i64 %{n}" for n in bounds)]), "internal void")
    first_row, last_row, first_panel, last_panel = (Int(k, f"%{n}") for n in bounds)
    dtype, settings = summed_in(a_type), Pointer(k, "%settings", DType.i64)
    lanes, width = k.target.lanes(dtype), k.target.panel(dtype)

    def number(name: str) -> Int:  # loaded where it is needed, to leave the registers to the innermost loop
        return (settings + _SETTINGS.index(name)).load_index()

    def pointer(name: str, dtype: DType) -> Pointer:
        return (settings + _SETTINGS.index(name)).load_pointer(dtype)

    def prefetch_coming(piece: Index) -> Index:
        stop = k.min(piece + number("quota"), number("pieces"))
        with k.when(k.test(piece, "slt", stop)):
            near, first = number("near"), pointer("coming", DType.u8) + panel * number("coming_panel_step")
            first += piece % width * near + piece // width * number("far")
            for j in k.loop(0, stop - piece, entered=True):
                for line in range(0, width * b_type.itemsize, ALIGNMENT):
                    (first + (j * near + line)).prefetch()
        return stop

    def prefetch_next_strip(along: Index) -> None:
        with k.when(k.test(turn := panel - number("fetching_panel"), "sge", 0)):
            ahead = (table + k.target.rows).load_index() - table.load_index() + along + turn * _LINE
            for start_of_row in a:
                (start_of_row + ahead).prefetch()

    def multiply(along: Index, down: Index, count: Index, sums: list[Reg]) -> list[Reg]:
        (a_step, b_step), b = steps or (number("a_step"), number("b_step")), pointer("b", b_type)
        inner, most = [k.scalar(along), k.scalar(down), *sums], _UNROLLED // (k.target.rows * k.target.vectors)
        for turns, loops in [(most, count // most), (1, count % most)] if steps else [(1, count)]:
            for _ in k.loop(0, loops, 1, inner, entered=not steps):
                along, down, totals = inner[0].index, inner[1].index, inner[2:]
                starts, top = [start_of_row + along for start_of_row in a], b + down
                for turn in range(turns):
                    columns = [load_wide(top + (b_step * turn + v * lanes), lanes) for v in range(vectors)]
                    old, totals = iter(totals), []
                    for x in ((start + a_step * turn).load().widen(lanes) for start in starts):
                        totals += [multiply_add(x, column, next(old)) for column in columns]
                following = k.opaque(along + a_step * turns)  # or LLVM would step a pointer for each row
                inner[:] = k.scalar(following), k.scalar(down + b_step * turns), *totals
        return inner[1:]

    for row in k.loop(first_row, last_row, height):
        table = pointer("rows", DType.i64) + row
        a = [pointer("a", a_type) + (table + i).load_index() for i in range(height)]
        first_piece = (row + (k.target.rows - 1)) // k.target.rows * number("share")
        for panel in k.loop(first_panel, last_panel):
            state = [k.scalar(first_piece), k.scalar(panel * number("panel_step"))]  # and then the sums
            state += [k.literal(0, dtype).widen(lanes)] * (height * vectors)
            for run in k.loop(0, number("run_count"), 1, state):
                first = (pointer("runs", DType.i64) + run).load_index()
                if length:
                    state[1:] = multiply(first, state[1].index, length, state[2:])
                    continue
                for start in k.loop(0, number("depth"), number("group"), state, entered=True):
                    along = first + start * number("a_step")
                    prefetch_next_strip(along)
                    piece = k.scalar(prefetch_coming(state[0].index))
                    count = k.min(number("depth") - start, number("group"))
                    state[:] = piece, *multiply(along, state[1].index, count, state[2:])
            c, c_step = pointer("c", dtype) + panel * width, number("c_step")
            starts = itertools.accumulate([c_step] * (height - 1), Pointer.__add__, initial=c + row * c_step)
            places, totals = [start + v * lanes for start in starts for v in range(vectors)], state[2:]
            with k.when(k.test(number("accumulate"), "ne", 0), totals):
                totals[:] = [total + place.load(lanes) for total, place in zip(totals, places)]
            for total, place in zip(totals, places):
                place.store(total)
    k.do("ret void")


def row_table(k: KernelFunction, count: Index, capacity: Size, offset: Callable[[Index], Index]) -> Pointer:
    """The offset of each row, the last repeated to fill its tile. The entry after those is only prefetched from."""
    table = k.allocate(DType.i64, round_up(capacity, k.target.rows) + 1)
    for row in k.loop(0, table_end(k, count) + 1):
        (table + row).store(k.scalar(offset(k.min(row, count - 1))))
    return table


def table_end(k: Function, count: Index) -> Index:
    return (count + (k.target.rows - 1)) // k.target.rows * k.target.rows


def multiply_block(
    k: KernelFunction,
    a: Broadcasts,
    b: Vectors,
    c: Pointer,
    c_step: Index,
    depth: Index,
    accumulate: Index = 0,
    coming: Coming | None = None,
) -> None:
    """`c = a @ b`, or `+=` unless `accumulate` is 0. `depth` is that of one run. `c` has room for whole tiles.

    Every block but the last is whole tiles.
    """
    height, vectors = k.target.rows, k.target.vectors
    lanes, settings = k.target.lanes(c.dtype), k.allocate(DType.i64, len(_SETTINGS))
    strips, needed = k.max((a.size + (height - 1)) // height, 1), (b.size + (lanes - 1)) // lanes
    # Before each group of steps, a strip fetches a few pieces of what is coming. If it is streamed, each of its last
    # panels fetches one line of the next strip's rows.
    panel_count = (needed + (vectors - 1)) // vectors
    lines = k.max(k.min(panel_count if a.streamed else (strips + 5) // 6, 4), 1)
    group = lines * _LINE if a.streamed or coming else k.max(depth, 1)
    quota = (group + strips - 1) // strips if coming else 0
    if coming and not coming.evenly(k.target.panel(c.dtype)):  # then no run of pieces may cross a multiple of the width
        quota = k.choose(k.test(quota, "sle", 4), 4, k.choose(k.test(quota, "sle", 8), 8, 16))
    share = (depth + group - 1) // group * a.run_count * quota
    fetch = [step * coming.base.dtype.itemsize for step in coming[1:]] if coming else [0, 0, 0]
    fetch += [depth * a.run_count, share, quota, panel_count - lines if a.streamed else panel_count]
    pointers = (a.base, a.rows, a.runs or settings + _SETTINGS.index("zero"), b.base, c, coming.base if coming else c)
    run_count = k.min(depth, 1) * a.run_count  # so that no run is empty
    numbers = (a.step, run_count, depth, group, b.step, b.panel_step, c_step, accumulate)
    for word, value in enumerate((*pointers, *numbers, *fetch, 0)):
        k.do(f"store {value if isinstance(value, Pointer) else k.scalar(value)}, {settings + word}")

    # Rows that do not fill a tile take a lower one. Of an unknown number, an odd one out repeats the last.
    heights = [a.total % height] if isinstance(a.total, int) else [*range(2, height + 1, 2)]
    rows = _cut(a.size, a.total, height, heights, 1)
    if isinstance(a.total, int) and a.total > height and 0 < 2 * heights[0] < height:
        # So low a tile would wait on its own sums. It takes rows from the one before.
        split = k.max(a.size // height - k.min(a.size % height, 1), 0) * height
        rows = [(0, split, [height], height), (split, a.size, [(height + heights[0] + 1) // 2], height)]
    spare = -(-(b.total % (vectors * lanes)) // lanes) if isinstance(b.total, int) else None
    widths = [*range(1, vectors)] if spare is None else [spare % vectors]
    panels = _cut(needed, -(-b.total // lanes) if isinstance(b.total, int) else b.total, vectors, widths, vectors)
    steps = (a.step, b.step) if isinstance(a.step, int) and isinstance(b.step, int) else None
    length = depth if isinstance(depth, int) and depth <= SHORT_RUN and not (a.streamed or coming) else 0

    def tile(*shape: int) -> str:
        # Unknown totals call for many small tiles, which are seldom used and not worth unrolling.
        unrolled = shape == (height, vectors) or (isinstance(a.total, int) and isinstance(b.total, int))
        known = (steps, length) if unrolled and steps else (None, 0)
        return f"@{k.module.helper(_tile, a.base.dtype, b.base.dtype, *shape, *known)}"

    for first_row, last_row, tall, rest_of_rows in rows:
        for first_panel, last_panel, wide, rest_of_vectors in panels:
            names = [[tile(m, n) for n in wide] for m in tall]
            callee = _smallest(k, rest_of_rows, tall, [_smallest(k, rest_of_vectors, wide, some) for some in names])
            ranges = ", ".join(f"i64 {x}" for x in (first_row, last_row, first_panel, last_panel))
            k.do(f"call void {callee}({settings}, {ranges})")


def _cut(
    count: Index, total: Size, whole: int, smaller: list[int], unit: int
) -> list[tuple[Index, Index, list[int], Index]]:
    """`count` as whole tiles and a rest. For each: its range in `unit`s, the tile sizes it may need, and its size."""
    if smaller == [0]:
        return [(0, count // unit, [whole], whole)]
    split = count // whole * whole
    rest = (split // unit, (count + (unit - 1)) // unit, smaller, count - split)
    return [rest] if isinstance(total, int) and total < whole else [(0, split // unit, [whole], whole), rest]


def _smallest(k: Function, needed: Index, sizes: Sequence[int], functions: Sequence[str]) -> str:
    """The function for the first of `sizes` that is enough."""
    chosen = functions[-1]
    for size, function in reversed([*zip(sizes, functions)][:-1]):
        chosen = k.emit(f"select {k.test(needed, 'sle', size)}, ptr {function}, ptr {chosen}")
    return chosen
