"""Find the values of a graph that come from its weights alone, and copy what computes them to a second graph."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from drypoint.ir import control, ops
from drypoint.ir.dtypes import HALVES
from drypoint.ir.edit import CONTROL_FLOW, passed, subgraphs
from drypoint.ir.graph import Graph, Input, Node, Value, add_node, building
from drypoint.ir.sizes import Size, hint, product, symbols


class Role(NamedTuple):
    """What a weight is called in one kind of use, and the bits that are asked for it there. None is float."""

    name: str
    bits: int | None


class Weight(NamedTuple):
    """An input that stays as it is. Two with one `identity` have the same contents, in whichever graph they are."""

    identity: Hashable
    factor: Role  # in matmuls and convolutions
    table: Role  # where its rows are looked up
    is_parameter: bool  # a buffer that is looked up, such as one of rotary angles, is no embedding table


class Matrix(NamedTuple):
    """A weight as `[..., columns, depth]`, which is `source`, or its transpose.

    With an index in `picked`, `source` is a stack of matrices, and those that it picks are used.
    """

    source: Value
    transposed: bool
    picked: Value | Size | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, first, second = map(hint, self.source.shape)
        return (*batch, second, first) if self.transposed else (*batch, first, second)


class Constants:
    """The values, in branches and loops too, that are the same at every call. `graph` receives copies of some."""

    def __init__(self, graph: Graph, weights: Mapping[Value, Weight]) -> None:
        self.graph, self._weights = Graph("weights"), weights
        self._ports = {port.value: port for port in graph.inputs}
        self._outer: dict[Value, Value] = {}  # what each constant input of a subgraph is given
        self._origins: dict[Value, frozenset[Weight]] = {value: frozenset({x}) for value, x in weights.items()}
        self._copies: dict[Hashable, Value] = {}
        self.inputs: list[Value] = []  # the weights that the inputs of `graph` stand for
        self._visit(graph)

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op in (*CONTROL_FLOW, control.call):
                self._visit_inside(node)
            if node.op not in CONTROL_FLOW and not node.ordered and all(x in self._origins for x in node.inputs):
                origins = frozenset[Weight]().union(*(self._origins[value] for value in node.inputs))
                self._origins.update(dict.fromkeys(node.outputs, origins))

    def _visit_inside(self, node: Node) -> None:
        operands = passed(node)
        carried = len(node.outputs) if node.op is control.while_loop else 0
        for inner in subgraphs(node):
            given = {port.value: x for port, x in [*zip(inner.inputs, operands)][carried:] if x in self._origins}
            self._outer.update(given)
            self._origins.update({value: self._origins[x] for value, x in given.items()})
            if given:
                self._visit(inner)

    def origins(self, value: Value) -> frozenset[Weight]:
        """The weights that `value` is computed from, or none if it depends on anything else that varies."""
        return self._origins.get(value, frozenset())

    def outermost(self, value: Value) -> Value:
        while value in self._outer:
            value = self._outer[value]
        return value

    def unwidened(self, value: Value) -> Value:
        node = (value := self.outermost(value)).node
        is_widening = node and node.op is ops.cast and node.inputs[0].dtype in HALVES
        return self.unwidened(node.inputs[0]) if node and is_widening else value

    def matrix(self, value: Value, transposed: bool) -> Matrix:
        """What `value` is a view of. A matrix that a batch only repeats loses its batch."""
        node, flipped = (value := self.unwidened(value)).node, (*range(value.rank - 2), value.rank - 1, value.rank - 2)
        if node and node.op is ops.permute and node.attrs["axes"] == flipped:
            return self.matrix(node.inputs[0], not transposed)
        if node and node.op in (ops.expand, ops.reshape) and node.inputs[0].shape[-2:] == value.shape[-2:]:
            inner = self.matrix(node.inputs[0], transposed)
            if product(inner.source.shape[:-2]) == 1 or (inner.picked is not None and node.op is ops.reshape):
                return inner
        if node and node.inputs and node.inputs[0].rank == 3 and self.origins(node.inputs[0]):
            if node.op is ops.gather and len(node.inputs) == 2:
                return self._stack(node.inputs[0], transposed, node.inputs[1])
            if node.op is ops.slice_ and (node.attrs["axis"], node.attrs["size"]) == (0, 1):
                return self._stack(node.inputs[0], transposed, node.attrs["start"])
        return Matrix(value, transposed)

    def _stack(self, stack: Value, transposed: bool, picked: Value | Size) -> Matrix:
        whole = self.matrix(stack, transposed)
        return (whole if whole.source.shape[:-2] == stack.shape[:1] else Matrix(stack, transposed))._replace(
            picked=picked
        )

    def is_fixed(self, value: Value) -> bool:
        """Whether no symbolic size has a part in it."""
        node = self.outermost(value).node
        return node is None or (not any(symbols(tuple(node.attrs.values()))) and all(map(self.is_fixed, node.inputs)))

    def key(self, value: Value) -> Hashable:
        """Equal for values that are computed in the same way from the same weights, in any graph."""
        if (node := (value := self.outermost(value)).node) is None:
            return self._weights[value].identity
        return node.op.name, repr(node.attrs), node.outputs.index(value), *map(self.key, node.inputs)

    def copy(self, value: Value) -> Value:
        """The same value in `self.graph`."""
        if (key := self.key(value := self.outermost(value))) not in self._copies:
            self._copies[key] = self._computed(value.node, value) if value.node else self._input(value)
        return self._copies[key]

    def _computed(self, node: Node, value: Value) -> Value:
        operands = [*map(self.copy, node.inputs)]
        with building(self.graph):
            return add_node(node.op, operands, node.attrs).outputs[node.outputs.index(value)]

    def _input(self, value: Value) -> Value:
        self.inputs.append(value)
        self.graph.inputs.append(Input(Value(value.type), self._ports[value].strides))
        return self.graph.inputs[-1].value
