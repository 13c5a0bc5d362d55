"""Value numbering: tell which nodes compute the same."""

from collections.abc import Hashable
from typing import Any

from drypoint.ir.graph import Graph, Node, Op


class Meanings:
    """Gives each node a number, which is equal for nodes that would compute the same from the same inputs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[Op, int], tuple[Any, int]] = {}  # nodes of one recipe share their attributes

    def __call__(self, node: Node) -> int:
        if (key := (node.op, id(node.attrs))) not in self._known:
            meaning = node.op, *[(name, self._attribute(attr)) for name, attr in sorted(node.attrs.items())]
            self._known[key] = node.attrs, self._numbers.setdefault(meaning, len(self._numbers))
        return self._known[key][1]

    def _attribute(self, attr: Any) -> Hashable:
        """`repr` tells 1 from 1.0 and 0.0 from -0.0, and lets NaN equal itself."""
        if isinstance(attr, Graph):
            return self._structure(attr)
        return attr if isinstance(attr, bytes) else repr(attr)

    def _structure(self, graph: Graph) -> Hashable:
        values = [*(port.value for port in graph.inputs), *(value for node in graph.nodes for value in node.outputs)]
        number = {value: position for position, value in enumerate(values)}
        nodes = tuple((self(node), *map(number.get, node.inputs)) for node in graph.nodes)
        return len(graph.inputs), nodes, tuple(map(number.get, graph.results()))
