"""Dot products along contiguous memory, for when there are too few rows or columns to fill a tile."""

from collections.abc import Sequence

from drypoint.codegen.kernels.pack import Axes
from drypoint.codegen.llvm.builder import Index, Pointer, Reg
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.llvm.shuffles import sum_each
from drypoint.codegen.matmul.products import multiply_add
from drypoint.ir.kernels import summed_in
from drypoint.ir.plan import ALIGNMENT
from drypoint.ir.sizes import Size
from drypoint.ir.strides import dense

_LINES_AHEAD = 3


def dot_products(rows: Sequence[Pointer], columns: Sequence[Pointer], depth: Size, streamed: bool = False) -> list[Reg]:
    """For each row, the vector of its products with the columns. Those are prefetched if they are `streamed`."""
    k, dtype, count = rows[0].k, summed_in(rows[0].dtype), len(columns)
    lanes = k.target.lanes(dtype)
    sums = [k.literal(0, dtype).widen(lanes)] * (len(rows) * count)

    def add(index: Index, mask: Reg | None = None) -> None:
        _add_products(sums, [row + index for row in rows], [column + index for column in columns], mask)

    line = ALIGNMENT // columns[0].dtype.itemsize
    done: Index = 0
    if streamed:
        done = k.size(depth) // line * line
        for index in k.loop(0, done, line, sums):
            for column in columns:
                (column + (index + _LINES_AHEAD * line)).prefetch(level=1)
            for start in range(0, line, lanes):
                add(index + start)
    if not streamed or depth % line != 0:
        for index, mask in k.vectors(done, k.size(depth), lanes, depth, sums):
            add(index, mask)
    return [sum_each(sums[first : first + count]) for first in range(0, len(sums), count)]


def dot_products_of_runs(rows: Sequence[Pointer], columns: Sequence[Pointer], depth: Axes) -> list[Reg]:
    """As `dot_products`. The rows are contiguous, and the columns lie as `depth` says, in contiguous runs."""
    k, dtype, count = rows[0].k, summed_in(rows[0].dtype), len(columns)
    lanes, ((*outer, run), strides) = k.target.lanes(dtype), depth.collapsed()
    sums = [k.literal(0, dtype).widen(lanes)] * (len(rows) * count)
    for point in k.nest(outer, sums):
        done, start = k.offset(point, dense((*outer, run))), k.offset(point, strides)
        for index, mask in k.vectors(0, k.size(run), lanes, run, sums):
            _add_products(sums, [row + (done + index) for row in rows], [x + (start + index) for x in columns], mask)
    return [sum_each(sums[first : first + count]) for first in range(0, len(sums), count)]


def _add_products(sums: list[Reg], rows: Sequence[Pointer], columns: Sequence[Pointer], mask: Reg | None) -> None:
    xs, count = [load_wide(row, sums[0].width, mask) for row in rows], len(columns)
    for number, column in enumerate(columns):  # one at a time, which leaves the registers to the sums
        y = load_wide(column, sums[0].width, mask)
        sums[number::count] = [multiply_add(x, y, total) for x, total in zip(xs, sums[number::count])]
