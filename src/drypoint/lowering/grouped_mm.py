"""The grouped matrix product of a mixture of experts, as a loop over tiles that each lie within one group."""

from collections.abc import Callable
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, hint
from drypoint.ir.strides import replaced
from drypoint.lowering.assumptions import is_at_most
from drypoint.lowering.helpers import conform, expect, full, narrow, to, widened
from drypoint.lowering.indexing import take
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import pad, transpose, unsqueeze

_TILES = (16, 128)  # the fewest and the most rows that are multiplied at a time
_FEW_ROWS = 3  # a group of so few is multiplied row by row, which reads its matrix in place


def _by_tiles(step: Callable[..., Value], result: Value, a: Value, b: Value, groups: list[Value], tile: int) -> Value:
    """`result = step(result, a, b, group, places, present)` for each tile. `groups` holds their starts and lengths."""

    def body(i: Value, result: Value, a: Value, b: Value, passed: Value, origins: Value, ends: Value) -> list[Value]:
        group = reduced(to(passed <= i, DType.i64), "add")
        places = take(origins, 0, group) + i * tile + ops.iota(size=tile)
        return [step(result, a, b, group, places, places < take(ends, 0, group))]

    starts, lengths = groups
    tiles = pw.quotient(lengths + (tile - 1), tile)
    passed = ops.scan(tiles, combine="add", axis=0)
    given = [a, b, passed, starts - (passed - tiles) * tile, starts + lengths]
    return repeat(reduced(tiles, "add"), body, [result], given)[0]


def _rows(result: Value, a: Value, b: Value, group: Value, places: Value, present: Value) -> Value:
    rows = ops.matmul(widened(take(a, 0, places)), widened(take(b, 0, group)))
    return ops.scatter(result, rows, pw.where(present, places, a.shape[0]), combine=None)  # the last row is spare


def _terms(result: Value, a: Value, b: Value, group: Value, places: Value, present: Value) -> Value:
    a, b = (pw.where(unsqueeze(present, 1), widened(take(x, 0, places)), 0) for x in (a, b))
    return ops.scatter(result, ops.matmul(transpose(a), b), group, combine="add")


def _groups(offsets: Value, length: Size) -> tuple[Value, Value, int]:
    """Their starts and lengths, and a tile that most of them fit in."""
    ends = to(offsets, DType.i64)
    starts = pad(ends, [1], [-1])
    expect((starts <= ends) & (ends <= length), "offsets that do not fit their groups")
    tile = min(max(3 * hint(length) // (2 * hint(offsets.shape[0])), _TILES[0]), _TILES[1])
    return starts, pw.relu(pw.minimum(ends, length) - pw.relu(starts)), tile


@lowers("_grouped_mm")
def _grouped(a: Value, b: Value, offsets: Any = None, bias: Value | None = None, dtype: DType | None = None) -> Value:
    """An operand that has no axis of groups is cut into them at `offsets`."""
    only_if(bias is None and dtype in (None, a.dtype) and all(is_at_most(1, size) for size in a.shape + b.shape))
    b, computed = conform(b, replaced(b.shape, b.rank - 2, a.shape[-1])), widened(a).dtype
    if a.rank == 3 and b.rank == 3:
        return to(ops.matmul(widened(a), widened(b)), a.dtype)
    if a.rank == 3:
        return transpose(_grouped(transpose(b), transpose(a, 1, 2), offsets))
    if b.rank == 2:
        *groups, tile = _groups(offsets, b.shape[0])
        sums = full((offsets.shape[0], a.shape[0], b.shape[1]), 0, computed)
        return to(_by_tiles(_terms, sums, transpose(a), b, groups, tile), a.dtype)
    starts, lengths, tile = _groups(conform(offsets, b.shape[:1]), a.shape[0])
    rows = full((a.shape[0] + 1, b.shape[2]), 0, computed)
    for chosen, size in ((lengths > _FEW_ROWS, tile), (lengths <= _FEW_ROWS, 1)):
        rows = _by_tiles(_rows, rows, a, b, [starts, pw.where(chosen, lengths, 0)], size)
    return to(narrow(rows, 0, 0, a.shape[0]), a.dtype)


@lowers("transformers::grouped_mm_fallback")
def _grouped_rows(a: Value, b: Value, offsets: Value) -> Value:
    """What mixtures of experts call in an export, in the belief that `_grouped_mm` needs bfloat16 there."""
    only_if((a.rank, b.rank) == (2, 3) and a.dtype is b.dtype and a.dtype.kind in "fh")
    return _grouped(a, b, offsets)
