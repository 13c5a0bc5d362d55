"""Reads and writes at indices held in tensors. Each checks its indices: a bad one reruns in eager and raises."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.control import BAD_INDEX
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.sizes import Size, at_most, hint, minimum, product
from drypoint.ir.strides import inverse, replaced
from drypoint.lowering.assumptions import assume_at_most, is_at_most
from drypoint.lowering.elementwise import broadcast_into
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    Sizes,
    along,
    assume_filled,
    axis_of,
    conform,
    count,
    expand,
    filling,
    flattened,
    full,
    insist,
    narrow,
    positions,
    refit,
    reshape,
    scaled,
    to,
    widened,
)
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import permute

_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def checked(index: Value, size: Size, wrap: bool = False) -> Value:
    only_if(index.dtype in (DType.i64, DType.i32))  # a mask gives a size that depends on data
    index, limit = to(index, DType.i64), count(size, DType.i64)
    index = pw.where(index < 0, index + limit, index) if wrap else index
    insist((index >= 0) & (index < limit), BAD_INDEX)
    return index


def _gathered(x: Value, *indices: Value) -> Value:
    """`x[indices]`. Where an indexed axis is empty, the checks let only empty indices pass."""
    if 0 in x.shape[: len(indices)]:
        return full(broadcast(*(index.shape for index in indices)) + x.shape[len(indices) :], 0, x.dtype)
    return ops.gather(x, *indices)


def take(x: Value, axis: int, index: Value) -> Value:
    """`x` indexed along one axis by indices known to be in range."""
    lead = (*x.shape[:axis], *index.shape)
    return _gathered(x, *(positions(lead, other) for other in range(axis)), index)


def untake(values: Value, axis: int, index: Value, size: Size) -> Value:
    """The gradient of `take` from an axis of `size`: each of `values` is added where it was read."""
    taken = range(axis, axis + index.rank)
    values = permute(values, [*taken, *(other for other in range(values.rank) if other not in taken)])
    zeros = full((size, *values.shape[index.rank :]), 0, values.dtype)
    sums = ops.scatter(zeros, values, index, combine="add")
    return permute(sums, [*range(1, axis + 1), 0, *range(axis + 1, sums.rank)])


def take_along(x: Value, axis: int, index: Value) -> Value:
    """torch's `gather`, for indices known to be in range."""
    return ops.gather(x, *_beside(axis, index))


def _beside(axis: int, index: Value) -> list[Value]:
    """`index` along `axis`, and each element's own position along the others."""
    return [index if other == axis else positions(index.shape, other) for other in range(index.rank)]


def at_least_vector(x: Value) -> Value:
    return reshape(x, x.shape or (1,))


lowers("embedding")(lambda weight, index, *options: take(weight, 0, checked(index, weight.shape[0])))


@lowers("embedding_dense_backward")
def _embedding_backward(grad: Value, index: Value, rows: Size, padding: Size, by_frequency: bool) -> Value:
    index = to(flattened(index), DType.i64)
    grad = refit(grad, (*index.shape, grad.shape[-1]))
    if by_frequency:
        grad = grad / along(take(untake(full(index.shape, 1, grad.dtype), 0, index, rows), 0, index), 0, 2)
    counted = pw.ne(index, padding) & (index >= 0) & (index < rows)
    return untake(pw.where(along(counted, 0, 2), grad, 0), 0, index, rows)


@lowers("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    source, axis = at_least_vector(x), axis_of(x, dim)
    result = take(source, axis, checked(at_least_vector(index), source.shape[axis]))
    return result if x.rank else refit(result, ())


def _elementwise(x: Value, axis: int, index: Value) -> list[Value]:
    """The indices that `gather` and `scatter` use."""
    only_if(x.rank == index.rank and 0 not in index.shape)
    for size, limit in zip(replaced(index.shape, axis), replaced(x.shape, axis)):
        assume_at_most(size, limit)
    return _beside(axis, checked(index, x.shape[axis]))


@lowers("gather")
def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return full(index.shape, 0, x.dtype)
    x = at_least_vector(x)
    return reshape(ops.gather(x, *_elementwise(x, axis_of(x, dim), at_least_vector(index))), index.shape)


def _scattered(x: Value, dim: int, index: Value, source: Operand) -> tuple[Value, list[Value]]:
    """What `scatter` writes, and where."""
    index, values = at_least_vector(index), source if isinstance(source, Value) else filling(source, x.dtype)
    for axis, size in enumerate(values.shape):
        assume_at_most(index.shape[axis], size)
        values = narrow(values, axis, 0, index.shape[axis])
    return expand(values, index.shape), _elementwise(at_least_vector(x), axis_of(x, dim), index)


@lowers("scatter")
def _scatter(x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    if 0 in index.shape:
        return x
    values, indices = _scattered(x, dim, index, source)
    return reshape(ops.scatter(at_least_vector(x), values, *indices, combine=reduce and reduce[:3]), x.shape)


lowers("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, "add"))


def _reduce_into(x: Value, values: Value, indices: Sequence[Value], reduce: str, include_self: bool) -> Value:
    combine, result = _COMBINATIONS[reduce], at_least_vector(x)
    if not include_self:
        low, high = x.dtype.limits if x.dtype.kind != "h" else (0, 0)
        identity = full(values.shape, {"add": 0, "mul": 1, "maximum": low, "minimum": high}[combine], x.dtype)
        result = ops.scatter(result, identity, *indices, combine=None)
    result = ops.scatter(result, values, *indices, combine=combine)
    if reduce == "mean":
        counts = full(result.shape, int(include_self), x.dtype)
        counts = pw.maximum(ops.scatter(counts, full(values.shape, 1, x.dtype), *indices, combine="add"), 1)
        result = result / counts if x.dtype in FLOATS else pw.floor_divide(result, counts)
    return reshape(result, x.shape)


@lowers("scatter_reduce")
def _scatter_reduce(x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    only_if(reduce in _COMBINATIONS)
    return x if 0 in index.shape else _reduce_into(x, *_scattered(x, dim, index, source), reduce, include_self)


def _subscripts(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value]]:
    """An order of the axes of `x`, and indices for the leading ones in it, that give what `x[indices]` does."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    only_if(used)
    given = [checked(index, x.shape[axis], wrap=True) for axis, index in enumerate(indices) if index is not None]
    if used[-1] - used[0] >= len(used):  # indices that are not neighbours put their axes first
        return used + [axis for axis in range(x.rank) if axis not in used], given
    lead = (*x.shape[: used[0]], *broadcast(*(index.shape for index in given)))
    return list(range(x.rank)), [positions(lead, axis) for axis in range(used[0])] + given


@lowers("index _unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    order, subscripts = _subscripts(x, indices)
    return _gathered(permute(x, order), *subscripts)


@lowers("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    values, last = to(values, x.dtype), indices[-1]
    if last and last.dtype is DType.bool and not any(indices[:-1]) and set(values.shape) <= {1}:
        first, old, value = len(indices) - 1, widened(x), widened(reshape(values, ()))
        mask = along(conform(last, x.shape[first : first + last.rank]), first + last.rank - 1, x.rank)
        return to(pw.where(mask, old + value if accumulate else value, old), x.dtype)
    order, subscripts = _subscripts(x, indices)
    if 0 in x.shape:
        return x
    x = permute(x, order)
    values = broadcast_into(values, broadcast(*(index.shape for index in subscripts)) + x.shape[len(subscripts) :])
    return permute(ops.scatter(x, values, *subscripts, combine="add" if accumulate else None), inverse(order))


def _slices(x: Value, dim: int, index: Value, source: Value, wrap: bool = False) -> tuple[Value, list[Value]]:
    """What `index_add` and its kind write, and where."""
    x, axis = at_least_vector(x), axis_of(x, dim)
    index = checked(at_least_vector(index), x.shape[axis], wrap)
    shape = replaced(x.shape, axis, index.shape[0])
    values = expand(source, shape) if wrap and not source.rank else conform(at_least_vector(source), shape)
    return values, [*(positions(shape[: axis + 1], other) for other in range(axis)), index]


def _put_slices(x: Value, dim: int, index: Value, source: Value, combine: str | None, wrap: bool = False) -> Value:
    values, indices = _slices(x, dim, index, source, wrap)
    return reshape(ops.scatter(at_least_vector(x), values, *indices, combine=combine), x.shape)


@lowers("index_add")
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: Scalar = 1) -> Value:
    return _put_slices(x, dim, index, scaled(source, alpha), "add")


@lowers("index_reduce")
def _index_reduce(x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    return _reduce_into(x, *_slices(x, dim, index, source), reduce, include_self)


lowers("index_copy")(lambda x, dim, index, source: _put_slices(x, dim, index, source, None))
lowers("index_fill")(lambda x, dim, index, value: _put_slices(x, dim, index, filling(value, x.dtype), None, wrap=True))
lowers("take")(lambda x, index: take(flattened(x), 0, checked(index, product(x.shape), wrap=True)))


@lowers("put")
def _put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    combine = "add" if accumulate else None
    return reshape(_put_slices(flattened(x), 0, flattened(index), flattened(source), combine, wrap=True), x.shape)


@lowers("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast(x.shape, mask.shape)
    x, mask = expand(x, shape), expand(mask, shape)
    needed = ops.reduce(to(mask, DType.i64), combine="add", axes=tuple(range(mask.rank)))
    insist(needed <= product(source.shape), "masked_scatter has too few values")
    if 0 in shape or not is_at_most(1, product(source.shape)):
        return x
    wide, values = widened(x), widened(flattened(source))
    if 4 * hint(values.shape[0]) >= hint(product(shape)):  # a running count is quicker, but takes as much room as `x`
        counts = ops.scan(to(flattened(mask), DType.i64), combine="add", axis=0)
        return to(pw.where(mask, reshape(ops.gather(values, counts - 1), shape), wide), x.dtype)
    # Values are added to -0.0, which changes no number, so that a spare one can be -0.0 and go anywhere.
    size, nothing = minimum(values.shape[0], product(shape)), wide.literal(-0.0 if wide.dtype in FLOATS else 0)
    places = ops.places(mask, size=size)
    values = pw.where(places < 0, nothing, narrow(values, 0, 0, size))
    blanked = flattened(pw.where(mask, nothing, wide))
    return to(reshape(ops.scatter(blanked, values, places, combine="add"), shape), x.dtype)


class _Edge(NamedTuple):
    """A padded axis, and where each element of the result comes from along it."""

    axis: int
    low: Size
    high: Size
    sources: Value

    @property
    def grows(self) -> bool:
        """Whether the whole source lies in the result."""
        return at_most(0, self.low) and at_most(0, self.high)

    def borders(self, x: Value, axis: int) -> list[Value]:
        """The two ends of `x`, which is as long along `axis` as the result is."""
        return [narrow(x, axis, 0, self.low), narrow(x, axis, x.shape[axis] - self.high, self.high)]


def _edges(x: Value, amounts: Sizes, reflect: bool) -> list[_Edge]:
    """The padded axes, from the last."""
    edges = []
    assume_filled(x.shape[1:] if x.rank > len(amounts) // 2 + 1 else x.shape)
    for axis, low, high in zip(range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2]):
        assume_filled([x.shape[axis] + low + high])
        for amount in (low, high) if reflect else ():
            assume_at_most(amount + 1, x.shape[axis])
        index, last = ops.iota(size=x.shape[axis] + low + high) - low, count(x.shape[axis] - 1, DType.i64)
        sources = last - pw.absolute(last - pw.absolute(index)) if reflect else index  # `gather` clamps
        edges.append(_Edge(axis, low, high, sources))
    return edges


def _edge_pads(kind: str) -> None:
    @lowers(f"{kind}_pad1d {kind}_pad2d {kind}_pad3d")
    def forward(x: Value, amounts: Sizes) -> Value:
        """Rows are copied whole, and only their ends are gathered."""
        last, *outer = _edges(x, amounts, kind == "reflection")
        rows = [ops.iota(size=size) for size in x.shape[:-1]]
        for edge in outer:
            rows[edge.axis] = edge.sources

        def gathered(*vectors: Value) -> Value:
            return ops.gather(x, *(along(index, axis, len(vectors)) for axis, index in enumerate(vectors)))

        if not last.grows:
            return gathered(*rows, last.sources)
        before, after = (gathered(*rows, index) for index in last.borders(last.sources, 0))
        return ops.concat(before, gathered(*rows), after, axis=last.axis)

    @lowers(f"{kind}_pad1d_backward {kind}_pad2d_backward {kind}_pad3d_backward")
    def backward(grad: Value, x: Value, amounts: Sizes) -> Value:
        for edge in reversed(_edges(x, amounts, kind == "reflection")):
            axis, size = edge.axis, x.shape[edge.axis]
            grad = conform(grad, replaced(grad.shape, axis, *edge.sources.shape))
            if not edge.grows:
                grad = untake(grad, axis, edge.sources, size)
                continue
            borders = zip(edge.borders(grad, axis), edge.borders(edge.sources, 0))
            grad = narrow(grad, axis, edge.low, size)
            for values, index in borders:
                lead = [positions(values.shape[: axis + 1], other) for other in range(axis)]
                grad = ops.scatter(grad, values, *lead, index, combine="add")
        return grad


_edge_pads("reflection")
_edge_pads("replication")
