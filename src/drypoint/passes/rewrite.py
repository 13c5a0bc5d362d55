"""The rewrite engine: rebuild a graph node by node, applying rules, merging equal nodes and dropping dead ones."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from drypoint.ir.graph import Graph, Input, Node, Op, Output, Value, add_node, building, cursor

# A rule takes a node whose inputs are rewritten already. It returns the value that replaces its result, or None.
Rule = Callable[[Node], Any]


def source(value: Value, op: Op) -> Node | None:
    """The node that computes `value`, if it is an `op`."""
    return value.node if value.node is not None and value.node.op is op else None


def rewrite(graph: Graph, rules: Mapping[Op, Sequence[Rule]]) -> Graph:
    result = Graph(graph.name)
    new: dict[Value, Value] = {}
    seen: dict[Hashable, Sequence[Value]] = {}

    def visit(nodes: Sequence[Node]) -> None:
        for node in nodes:
            cursor.location = node.location
            inputs = tuple([new.get(value, value) for value in node.inputs])
            # repr tells 0.0 from -0.0, and lets NaN equal itself.
            key = (node.op, inputs, *[repr(v) if type(v) is float else v for _, v in sorted(node.attrs.items())])
            if key not in seen or (node.ordered and node.outputs):
                seen[key] = replace(add_node(node.op, inputs, node.attrs))
            for old, value in zip(node.outputs, seen[key]):
                new[old], value.name = value, value.name or old.name

    def replace(node: Node) -> Sequence[Value]:
        mark = len(result.nodes)
        for rule in rules.get(node.op, ()):
            found = rule(node)
            made, result.nodes[mark:] = result.nodes[mark:], []
            if found is not None:
                result.nodes.pop()
                visit(made)
                values: list[Value] = found if isinstance(found, list) else [found]
                return [new.get(value, value) for value in values]
        return node.outputs

    with building(result):
        for value, strides, frozen in graph.inputs:
            new[value] = Value(value.type, None, value.name)
            result.inputs.append(Input(new[value], strides, frozen))
        visit(graph.nodes)
    result.outputs = [Output(new[value], strides) for value, strides in graph.outputs]
    result.mutations = {new[old]: new[value] for old, value in graph.mutations.items() if new[old] is not new[value]}
    result.nodes = _live_nodes(result)
    return result


def _live_nodes(graph: Graph) -> list[Node]:
    needed, live = set(graph.results()), []
    for node in reversed(graph.nodes):
        if node.ordered or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]
