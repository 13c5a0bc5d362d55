"""Compute only the rows that are used, where a slice takes a few: a class token, or the last token's scores."""

from typing import NamedTuple

from drypoint.ir import integers, ops
from drypoint.ir.edit import prune, sweep
from drypoint.ir.graph import Graph, Node, Value, add_node
from drypoint.ir.pointwise import Pointwise
from drypoint.ir.sizes import Shape, Size, divide, product, symbols
from drypoint.ir.strides import replaced
from drypoint.passes.graph.simplify import simplify


class _Part(NamedTuple):
    """With `axis` taken as `[outer, extent, inner]`: the `size` places from `start` along the middle."""

    axis: int
    outer: Size
    extent: Size
    inner: Size
    start: Size
    size: int

    def shape_of(self, whole: Shape) -> Shape:
        return replaced(whole, self.axis, self.outer * self.size * self.inner)

    def cut(self, x: Value) -> Value:
        split = ops.reshape(x, shape=replaced(x.shape, self.axis, self.outer, self.extent, self.inner))
        part = ops.slice_(split, axis=self.axis + 1, start=self.start, size=self.size, step=1)
        return ops.reshape(part, shape=self.shape_of(x.shape))


_Parts = list[_Part | None]  # of a node's operands; None is the whole


def used_rows(graph: Graph) -> Graph:
    """Narrow the nodes of a graph to the rows that are used, in place, if that spares a matmul anything."""
    wanted: dict[Value, _Part | None] = dict.fromkeys(graph.results())
    narrowed: dict[Node, _Parts] = {}
    for node in reversed(graph.nodes):
        part = wanted.get(node.outputs[0]) if node.outputs and wanted.keys().isdisjoint(node.outputs[1:]) else None
        if parts := _selected(node) or (part and _needs(node, part)):
            narrowed[node] = parts
        for number, x in enumerate(node.inputs):
            need = parts[number] if parts else None
            wanted[x] = need if wanted.get(x, need) == need else None
    if not any(node.op in (ops.matmul, integers.integer_product) for node in narrowed):
        return graph
    cut: dict[Value, Value] = {}  # the wanted part of each value that is no longer needed whole

    def narrow(node: Node) -> list[Value] | None:
        if node not in narrowed:
            return None
        operands = [cut[x] if x in cut else part.cut(x) if part else x for x, part in zip(node.inputs, narrowed[node])]
        if node.op is ops.slice_:
            return operands
        if part := wanted[old := node.outputs[0]]:
            attrs = node.attrs | ({"shape": part.shape_of(old.shape)} if "shape" in node.attrs else {})
            cut[old] = add_node(node.op, operands, attrs).outputs[0]
        return None

    sweep(graph, narrow)
    return simplify(prune(graph))


def _selected(node: Node) -> _Parts | None:
    """What a slice takes, if that is a fixed number and at most half.

    Its start must be known as early as the length that it cuts.
    """
    if node.op is not ops.slice_:
        return None
    axis, start, size, step = (node.attrs[name] for name in ("axis", "start", "size", "step"))
    extent = node.inputs[0].shape[axis]
    few = isinstance(size, int) and size > 0 and (not isinstance(extent, int) or 2 * size <= extent)
    if few and (step == 1 or size == 1) and {*symbols(start)} <= {*symbols(extent)}:
        return [_Part(axis, 1, extent, 1, start, size)]
    return None


def _needs(node: Node, part: _Part) -> _Parts | None:
    """What it takes to compute `part` of the node's result, unless that cannot be done alone."""
    op, shape = node.op, node.outputs[0].shape
    from_end = len(shape) - part.axis
    if isinstance(op, Pointwise) or op in (ops.cast, ops.expand, ops.reduce):
        varying = [x.rank >= from_end and x.shape[-from_end] != 1 for x in node.inputs]
        return [part._replace(axis=x.rank - from_end) if varies else None for x, varies in zip(node.inputs, varying)]
    if op is ops.permute:
        return [part._replace(axis=node.attrs["axes"][part.axis])]
    if op is ops.reshape:
        return _in_shape(part, part.inner * product(shape[part.axis + 1 :]), node.inputs[0].shape)
    if op in (ops.matmul, ops.attention) and from_end > 2:
        return [part] * len(node.inputs)
    if op is ops.matmul and from_end == 2:
        return [part, None]
    if op is integers.quantise_rows and from_end > 2:
        return [part]
    if op is integers.integer_product and from_end > 1:
        return [part, part if part.axis < node.inputs[1].rank - 3 else None]
    if op is ops.attention and from_end == 2 and not node.attrs["causal"]:
        return [part, None, None, part][: len(node.inputs)]
    return None


def _in_shape(part: _Part, step: Size, shape: Shape) -> _Parts | None:
    """The same part of a tensor of another `shape`. In row-major order, its places are `step` elements apart."""
    for axis in range(len(shape)):
        inner = divide(step, product(shape[axis + 1 :]))
        if inner is not None and (outer := divide(shape[axis], part.extent * inner)) is not None:
            return [part._replace(axis=axis, outer=outer, inner=inner)]
    return None
