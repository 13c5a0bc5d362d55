"""`embedding_bag`: rows of a table, reduced over stretches of a vector of indices. Also a table's `max_norm`."""

from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import Scalar, along, assume_filled, conform, expect, flattened, full, narrow, to
from drypoint.lowering.indexing import checked, take, untake
from drypoint.lowering.reductions import norm, reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import select

_SUM, _MEAN, _MAX = range(3)  # torch's numbers for `mode`


def _bag_numbers(offsets: Value, length: Size) -> Value:
    """The bag that each of `length` indices is in."""
    starts = untake(full(offsets.shape, 1, DType.i64), 0, to(offsets, DType.i64), length + 1)
    return narrow(ops.scan(starts, combine="add", axis=0), 0, 0, length) - 1


def _bags(
    for_backward: bool,
    table: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Value | None = None,
    closed: bool = False,
    padding: Size = -1,
) -> list[Value]:
    """The results, then what the backward needs: each index's bag, each bag's size, and where each maximum was."""
    only_if(table.dtype in FLOATS and indices.rank == 1 and indices.dtype is offsets.dtype)
    length, number = indices.shape[0], offsets.shape[0] - closed
    assume_filled([offsets.shape[0]])
    later, earlier = (narrow(offsets, 0, start, offsets.shape[0] - 1) for start in (1, 0))
    last = select(offsets, 0, -1)
    expect(
        pw.eq(select(offsets, 0, 0), 0) & (pw.eq(last, length) if closed else last <= length),
        "offsets that do not fit their bags",
    )
    expect(earlier <= later, "offsets that do not fit their bags")
    index, bag = checked(indices, table.shape[0]), _bag_numbers(offsets, length)
    counts, rows = pw.ne(index, padding), take(table, 0, index)
    sizes = untake(to(counts, DType.i64), 0, bag, number)
    if mode == _MAX:
        expect(~pw.isnan(rows), "NaN in a bag, which counts only if it comes first")
        rows = pw.where(along(counts, 0, 2), rows, table.dtype.limits[0])
        best = ops.scatter(
            full((number, table.shape[1]), table.dtype.limits[0], table.dtype), rows, bag, combine="maximum"
        )
        places = pw.where(
            along(counts, 0, 2) & pw.eq(rows, take(best, 0, bag)), along(ops.iota(size=length), 0, 2), length
        )
        first, filled = (
            ops.scatter(full(best.shape, length, DType.i64), places, bag, combine="minimum"),
            along(sizes > 0, 0, 2),
        )
        return [
            pw.where(filled, best, 0),
            to(bag, offsets.dtype),
            to(sizes, offsets.dtype),
            pw.where(filled, take(indices, 0, first), 0),
        ]
    rows = rows if weights is None else rows * along(conform(weights, indices.shape), 0, 2)
    totals = untake(pw.where(along(counts, 0, 2), rows, 0), 0, bag, number)
    if mode == _MEAN:
        totals = totals / along(to(pw.maximum(sizes, 1), table.dtype), 0, 2)
    else:  # eager leaves out what a sum does not need
        sizes = full((number,) if for_backward else offsets.shape, 0, DType.i64)
        bag = full((0,), 0, DType.i64) if table.dtype is DType.f32 and padding == -1 else bag
    return [totals, *(to(x, offsets.dtype) for x in (bag, sizes, sizes))]


lowers("_embedding_bag")(lambda *args: _bags(True, *args))
lowers("_embedding_bag_forward_only")(lambda *args: _bags(False, *args))


@lowers("_embedding_bag_backward")
def _bags_backward(grad: Value, indices: Value, offsets: Value, _: Value, sizes: Value, *rest: Any) -> Value:
    (chosen, rows, by_frequency, mode, sparse, weights), padding = rest[:6], rest[6] if rest[6:] else -1
    only_if(not sparse and not by_frequency and indices.rank == 1)
    if mode == _MAX:
        grad = pw.where(along(conform(sizes, grad.shape[:1]) > 0, 0, 2), grad, 0)
        places = to(conform(chosen, grad.shape), DType.i64), ops.iota(size=grad.shape[1])
        return ops.scatter(full((rows, grad.shape[1]), 0, grad.dtype), grad, *places, combine="add")
    if mode == _MEAN:
        grad = grad / along(to(pw.maximum(conform(sizes, grad.shape[:1]), 1), grad.dtype), 0, 2)
    shares, index = take(grad, 0, _bag_numbers(offsets, indices.shape[0])), to(indices, DType.i64)
    shares = shares if weights is None else shares * along(conform(weights, indices.shape), 0, 2)
    return untake(pw.where(along(pw.ne(index, padding), 0, 2), shares, 0), 0, index, rows)


@lowers("_embedding_bag_per_sample_weights_backward")
def _weights_backward(
    grad: Value, table: Value, indices: Value, offsets: Value, _: Value, mode: int, padding: Size = -1
) -> Value:
    index, shares = to(indices, DType.i64), take(grad, 0, _bag_numbers(offsets, indices.shape[0]))
    return pw.where(pw.ne(index, padding), reduced(shares * take(table, 0, index), "add", 1), 0)


@lowers("embedding_renorm")
def _renormalised(table: Value, indices: Value, limit: Scalar, order: Scalar) -> Value:
    index = flattened(indices)
    expect(index >= 0, "a negative index, which may name a row for the second time")
    rows = take(table, 0, index := checked(index, table.shape[0]))
    sizes = norm(rows, order, 1, keepdim=True)
    return ops.scatter(
        table, rows * pw.where(sizes > limit, rows.literal(limit) / (sizes + 1e-7), 1), index, combine=None
    )
