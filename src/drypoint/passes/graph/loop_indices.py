"""Index by the value of a loop's counter, and not by its symbol: binding a symbol would pause every turn.

A `slice`, a `strided`, an `update` or a `pad` at a place that has such a symbol becomes a `gather` or a `scatter`.
"""

from collections.abc import Sequence

from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import CONTROL_FLOW, every_node, sweep
from drypoint.ir.graph import Graph, Node, Value, scalar
from drypoint.ir.sizes import Shape, Size, Symbol
from drypoint.passes.graph.simplify import simplify

# The attributes in which such a symbol can be replaced.
_PLACES = {
    **dict.fromkeys((ops.strided, ops.update), ("offset",)),
    ops.slice_: ("start",),
    ops.pad: ("low", "high"),
    ops.full: ("value",),
    control.bind: ("size",),
}
_FUNCTIONS = {"//": pw.floor_divide, "%": pw.remainder, "min": pw.minimum, "max": pw.maximum}


def loop_indices(graph: Graph) -> Graph:
    if not any(node.op in CONTROL_FLOW for node in graph.nodes):
        return graph
    bindings = [node for node in every_node(graph) if node.op is control.bind and node.attrs.get("in_range")]
    if not bindings:
        return graph
    others = [x for node in every_node(graph) for name, x in node.attrs.items() if name not in _PLACES.get(node.op, ())]
    others += [node.outputs[0].shape for node in every_node(graph) if node.op is ops.pad]
    sweep(graph, _Indices({*sizes.symbols((*others,))}).expand)
    return simplify(graph)


class _Indices:
    """The symbols in `needed` are used in other ways too, and stay."""

    def __init__(self, needed: set[Symbol]) -> None:
        self._needed, self._values = needed, dict[Symbol, Value]()

    def expand(self, node: Node) -> Sequence[Value] | None:
        place = node.attrs[_PLACES[node.op][0]] if node.op in _PLACES else None
        if node.op is control.bind:
            (symbol,) = sizes.symbols(place)
            if node.attrs.get("in_range") and symbol not in self._needed:
                self._values[symbol] = node.inputs[0]
                return []
            return None
        if place is None or self._values.keys().isdisjoint(sizes.symbols(place)):
            return None
        dtype, shape = node.outputs[0].type
        if node.op is ops.full:
            return [ops.expand(ops.cast(self._value(place), dtype=dtype), shape=shape)]
        if node.op is ops.slice_:
            return [
                self._read(node.inputs[0], node.attrs["axis"], place, node.attrs["size"], node.attrs["step"], shape)
            ]
        if node.op is ops.pad:
            blank, strides = (
                ops.full(value=dtype.convert(node.attrs["value"]), shape=shape, dtype=dtype),
                layout.dense(shape),
            )
            return [self._update(blank, node.inputs[0], strides, layout.dot(place, strides))]
        x, strides = node.inputs[0], node.attrs["strides"]
        if node.op is ops.update:
            return [self._update(x, node.inputs[1], strides, place)]
        if found := _as_rows(x.shape, shape, strides, place):
            return [self._read(x, *found, 1, shape)]
        room = sizes.maximum(sizes.product(x.shape) - layout.span(shape, strides) + 1, 1)
        return [ops.gather(ops.strided(x, shape=(room, *shape), strides=(1, *strides), offset=0), self._value(place))]

    def _value(self, size: Size) -> Value:
        if isinstance(size, int):
            return scalar(size, DType.i64)
        return sizes.evaluate(size, lambda x: self._values.get(x) or scalar(sizes.of(x), DType.i64), _FUNCTIONS)

    def _positions(self, start: Size, count: Size, step: int) -> Value:
        return self._value(start) if count == 1 else ops.iota(size=count) * step + self._value(start)

    def _read(self, x: Value, axis: int, start: Size, count: Size, step: int, shape: Shape) -> Value:
        order = _leading(axis, x.rank)
        rows = ops.gather(ops.permute(x, axes=order), self._positions(start, count, step))
        return ops.reshape(rows if count == 1 else ops.permute(rows, axes=layout.inverse(order)), shape=shape)

    def _update(self, x: Value, part: Value, strides: Shape, offset: Size) -> Value:
        if found := _as_rows(x.shape, part.shape, strides, offset):
            axis, start, count = found
            order = _leading(axis, x.rank)
            if count == 1:
                rows = ops.reshape(part, shape=layout.replaced(x.shape, axis))
            else:
                rows = ops.permute(ops.reshape(part, shape=layout.replaced(x.shape, axis, count)), axes=order)
            written = ops.scatter(ops.permute(x, axes=order), rows, self._positions(start, count, 1), combine=None)
            return ops.permute(written, axes=layout.inverse(order))
        places = self._value(offset)
        for axis, (size, step) in enumerate(zip(part.shape, strides)):
            steps = ops.iota(size=size) * scalar(step, DType.i64)
            places = places + ops.reshape(steps, shape=layout.replaced((1,) * part.rank, axis, size))
        flat = ops.reshape(x, shape=(sizes.product(x.shape),))
        return ops.reshape(ops.scatter(flat, part, places, combine=None), shape=x.shape)


def _leading(axis: int, rank: int) -> tuple[int, ...]:
    return (axis, *(other for other in range(rank) if other != axis))


def _as_rows(whole: Shape, shape: Shape, strides: Shape, offset: Size) -> tuple[int, Size, Size] | None:
    """The axis, the start and the length of the slice that a view of a row-major tensor is, if it is one."""
    seen, steps = [pair for pair in zip(shape, strides) if pair[0] != 1], layout.dense(whole)
    for axis, step in enumerate(steps):
        start = sizes.divide(offset, step)
        for count in (1, *(size for size, stride in seen if stride == step)) if start is not None else ():
            if seen == [pair for pair in zip(layout.replaced(whole, axis, count), steps) if pair[0] != 1]:
                return axis, start, count  # type: ignore[return-value]
    return None
