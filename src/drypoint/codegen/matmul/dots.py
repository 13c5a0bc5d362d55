"""Dot products along contiguous memory, for when there are too few rows to fill a tile."""

from collections.abc import Sequence

from drypoint.codegen.llvm.builder import Index, Pointer, Reg
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.llvm.shuffles import sum_each
from drypoint.codegen.matmul.products import multiply_add
from drypoint.ir.kernels import summed_in
from drypoint.ir.plan import ALIGNMENT
from drypoint.ir.sizes import Size

_LINES_AHEAD = 3


def dot_products(rows: Sequence[Pointer], columns: Sequence[Pointer], depth: Size, streamed: bool = False) -> list[Reg]:
    """For each row, the vector of its products with the columns. Those are prefetched if they are `streamed`."""
    k, dtype, count = rows[0].k, summed_in(rows[0].dtype), len(columns)
    lanes = k.target.lanes(dtype)
    sums = [k.literal(0, dtype).widen(lanes)] * (len(rows) * count)

    def add(index: Index, mask: Reg | None = None) -> None:
        xs, ys = ([load_wide(start + index, lanes, mask) for start in starts] for starts in (rows, columns))
        sums[:] = [multiply_add(x, y, sums[i * count + j]) for i, x in enumerate(xs) for j, y in enumerate(ys)]

    line = ALIGNMENT // columns[0].dtype.itemsize
    done: Index = 0
    if streamed:
        done = k.size(depth) // line * line
        for index in k.loop(0, done, line, sums):
            for column in columns:
                (column + (index + _LINES_AHEAD * line)).prefetch()
            for start in range(0, line, lanes):
                add(index + start)
    if not streamed or depth % line != 0:
        for index, mask in k.vectors(done, k.size(depth), lanes, depth, sums):
            add(index, mask)
    return [sum_each(sums[first : first + count]) for first in range(0, len(sums), count)]
