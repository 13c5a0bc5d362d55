"""Add a part to a sum where it belongs, instead of adding a whole tensor of zeros with that part in it.

Such sums are the gradient of a tensor that is read row by row. Adding 0.0 turns -0.0 into 0.0, so the zeros are left
out only once the sum is known to hold no -0.0.
"""

import math

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.edit import CONTROL_FLOW, prune
from drypoint.ir.graph import Graph, Node, Value
from drypoint.ir.rewrite import rewrite, source
from drypoint.ir.sizes import at_most
from drypoint.ir.strides import span


def scattered_sums(graph: Graph) -> Graph:
    if not any(node.op is ops.update or node.op in CONTROL_FLOW for node in graph.nodes):
        return graph
    sums = _Sums()
    return prune(rewrite(graph, {pw.add: [sums.add], ops.update: [sums.update], ops.strided: [sums.read]}))


class _Sums:
    """Rules that see the nodes in order, and note where each value may hold a -0.0."""

    def __init__(self) -> None:
        self._nowhere: set[Value] = set()
        self._only_in: dict[Value, Node] = {}  # in the elements that this update writes

    def read(self, node: Node) -> None:
        if node.inputs[0] in self._nowhere:
            self._nowhere.add(node.outputs[0])

    def update(self, node: Node) -> None:
        if self._nowhere.issuperset(node.inputs):
            self._nowhere.add(node.outputs[0])
        elif _is_zeros(node.inputs[0]):
            self._only_in[node.outputs[0]] = node

    def add(self, node: Node) -> Value | None:
        result = node.outputs[0]
        for total, term in (node.inputs, node.inputs[::-1]):
            update = source(term, ops.update)
            if not (update and _is_zeros(update.inputs[0]) and total.type == term.type):
                continue
            if total in self._nowhere:
                part = update.inputs[1]
                return ops.update(total, ops.strided(total, shape=part.shape, **update.attrs) + part, **update.attrs)
            if total in self._only_in and _are_apart(self._only_in[total], update):
                self._nowhere.add(result)
            self._only_in.setdefault(result, update)
        if not self._nowhere.isdisjoint(node.inputs):
            self._nowhere.add(result)
        return None


def _is_zeros(value: Value) -> bool:
    fill = source(value, ops.full)
    return fill is not None and fill.attrs["value"] == 0 and math.copysign(1, fill.attrs["value"]) > 0


def _are_apart(one: Node, other: Node) -> bool:
    """Whether two updates surely write different elements: as rows of one view that does not overlap itself."""
    shape, strides = one.inputs[1].shape, one.attrs["strides"]
    if (shape, strides) != (other.inputs[1].shape, other.attrs["strides"]):
        return False
    distance = one.attrs["offset"] - other.attrs["offset"]
    distance = distance if at_most(0, distance) else -distance
    spans = [span(shape[axis:], strides[axis:]) for axis in range(len(shape) + 1)]
    for axis, inner in enumerate(spans):
        if at_most(inner, distance):
            return True
        if axis == len(shape) or not at_most(distance + spans[axis + 1], strides[axis]):
            break
    return False
