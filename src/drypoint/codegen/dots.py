"""Dot products along contiguous memory, for when there are too few rows to fill a tile."""

from collections.abc import Sequence

from drypoint.codegen.builder import Index, Pointer, Reg
from drypoint.codegen.halves import load_wide, multiply_add
from drypoint.codegen.shuffles import sum_each
from drypoint.ir.kernels import summed_in
from drypoint.ir.sizes import Size


def dot_products(
    rows: Sequence[Pointer], columns: Sequence[Pointer], depth: Size, ahead: Index | None = None
) -> list[Reg]:
    """For each row, the vector of its products with the columns. Each column is prefetched `ahead` elements on."""
    k, dtype, count = rows[0].k, summed_in(rows[0].dtype), len(columns)
    lanes = k.target.lanes(dtype)
    sums = [k.literal(0, dtype).widen(lanes)] * (len(rows) * count)
    for index, mask in k.vectors(0, k.size(depth), lanes, depth, sums):
        places = [column + index for column in columns]
        for place in () if ahead is None else places:
            (place + (ahead or 0)).prefetch()
        xs, ys = [load_wide(row + index, lanes, mask) for row in rows], [load_wide(y, lanes, mask) for y in places]
        sums[:] = [multiply_add(x, y, sums[i * count + j]) for i, x in enumerate(xs) for j, y in enumerate(ys)]
    return [sum_each(sums[first : first + count]) for first in range(0, len(sums), count)]
