"""Reads and writes at indices held in tensors. Each checks its indices: a bad one reruns in eager and raises."""

from collections.abc import Sequence
from typing import Any

from drypoint.capture.lowering.shapes import permute
from drypoint.capture.lowering.table import (
    Operand,
    along,
    axis_of,
    count,
    expand,
    insist,
    lowers,
    narrow,
    only_if,
    positions,
    reshape,
    to,
)
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.sizes import Size
from drypoint.ir.strides import inverse, replaced


def _checked(index: Value, size: Size, wrap: bool = False) -> Value:
    only_if(index.dtype in (DType.i64, DType.i32))  # a mask gives a size that depends on data
    index, limit = to(index, DType.i64), count(size, DType.i64)
    index = pw.where(index < 0, index + limit, index) if wrap else index
    insist((index >= 0) & (index < limit), "an index is out of range")
    return index


def take(x: Value, axis: int, index: Value) -> Value:
    """`x` indexed along one axis by indices known to be in range."""
    lead = (*x.shape[:axis], *index.shape)
    return ops.gather(x, *(positions(lead, other) for other in range(axis)), index)


lowers("embedding")(lambda weight, index, *options: take(weight, 0, _checked(index, weight.shape[0])))


@lowers("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    only_if(x.rank)
    return take(x, axis_of(x, dim), _checked(_vector(index), x.shape[dim]))


def _vector(index: Value) -> Value:
    return reshape(index, index.shape or (1,))


def _elementwise(x: Value, dim: int, index: Value) -> list[Value]:
    """The indices that `gather` and `scatter` use: `index` along `dim`, and each element's own position elsewhere."""
    only_if(x.rank and x.rank == index.rank)
    checked = _checked(index, x.shape[dim])
    return [checked if axis == axis_of(x, dim) else positions(index.shape, axis) for axis in range(x.rank)]


lowers("gather")(lambda x, dim, index, sparse_grad=False: ops.gather(x, *_elementwise(x, dim, index)))


@lowers("scatter")
def _scatter(x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    indices, values = _elementwise(x, dim, index), to(source, x.dtype)
    for axis in range(values.rank):
        values = narrow(values, axis, 0, index.shape[axis])
    return ops.scatter(x, expand(values, index.shape), *indices, combine=reduce and reduce[:3])


lowers("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, "add"))


def _subscripts(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value]]:
    """An order of the axes of `x`, and indices for the leading ones in it, that give what `x[indices]` does."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    checked = [_checked(index, x.shape[axis], wrap=True) for axis, index in enumerate(indices) if index is not None]
    if used[-1] - used[0] >= len(used):  # indices that are not neighbours put their axes first
        return used + [axis for axis in range(x.rank) if axis not in used], checked
    lead = (*x.shape[: used[0]], *broadcast(*(index.shape for index in checked)))
    return list(range(x.rank)), [positions(lead, axis) for axis in range(used[0])] + checked


@lowers("index _unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    order, subscripts = _subscripts(x, indices)
    return ops.gather(permute(x, order), *subscripts)


@lowers("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    values, last = to(values, x.dtype), indices[-1]
    if last and last.dtype is DType.bool and not any(indices[:-1]) and set(values.shape) <= {1}:
        mask, value = along(last, len(indices) + last.rank - 2, x.rank), reshape(values, ())
        return pw.where(mask, x + value if accumulate else value, x)
    order, subscripts = _subscripts(x, indices)
    x = permute(x, order)
    shape = broadcast(*(index.shape for index in subscripts)) + x.shape[len(subscripts) :]
    values = expand(reshape(values, values.shape[max(0, values.rank - len(shape)) :]), shape)
    return permute(ops.scatter(x, values, *subscripts, combine="add" if accumulate else None), inverse(order))


def _put_along(x: Value, dim: int, index: Value, values: Value, combine: str | None, wrap: bool = False) -> Value:
    only_if(x.rank)
    axis, index = axis_of(x, dim), _checked(_vector(index), x.shape[dim], wrap)
    shape = replaced(x.shape, axis, index.shape[0])
    leading = [positions(shape[: axis + 1], other) for other in range(axis)]
    return ops.scatter(x, expand(values, shape), *leading, index, combine=combine)


@lowers("index_add")
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: Number = 1) -> Value:
    return _put_along(x, dim, index, source * alpha, "add")


lowers("index_copy")(lambda x, dim, index, source: _put_along(x, dim, index, source, None))
lowers("index_fill")(lambda x, dim, index, value: _put_along(x, dim, index, to(value, x.dtype), None, wrap=True))


def _edge_pad(x: Value, amounts: Sequence[int], reflect: bool) -> Value:
    for axis, low, high in zip(range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2]):
        index, last = ops.iota(size=x.shape[axis] + low + high) - low, count(x.shape[axis] - 1, DType.i64)
        x = take(x, axis, last - pw.absolute(last - pw.absolute(index)) if reflect else index)  # `gather` clamps
    return x


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, amounts: _edge_pad(x, amounts, True))
lowers("replication_pad1d replication_pad2d replication_pad3d")(lambda x, amounts: _edge_pad(x, amounts, False))
