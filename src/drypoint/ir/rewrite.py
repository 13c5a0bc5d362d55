"""The rewrite engine: rebuild a graph node by node, applying rules, merging equal nodes and dropping dead ones."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from drypoint.ir import control, ops, sizes
from drypoint.ir.edit import CONTROL_FLOW, needed_for
from drypoint.ir.graph import Graph, Input, Location, Node, Op, Value, add_node, building, cursor
from drypoint.ir.numbering import Meanings

# A rule takes a node whose inputs are rewritten already. It returns the value that replaces its result, or None.
Rule = Callable[[Node], Any]


def source(value: Value, op: Op) -> Node | None:
    """The node that computes `value`, if it is an `op`."""
    return value.node if value.node is not None and value.node.op is op else None


def rewrite(graph: Graph, rules: Mapping[Op, Sequence[Rule]], keep: Callable[[Node], bool] = lambda _: False) -> Graph:
    """A new graph, with `rules` applied. A call is replaced by its body, unless `keep(call)`."""
    result = Graph(graph.name, symbols=graph.symbols)
    new: dict[Value, Value] = {}
    seen: dict[Hashable, Sequence[Value]] = {}
    meaning = Meanings()

    def visit(nodes: Sequence[Node], location: Location | None = None) -> None:
        for node in nodes:
            cursor.location = location or node.location
            inputs = tuple([new.get(value, value) for value in node.inputs])
            key = node if node.op is control.call else (meaning(node), inputs)  # calls are never merged
            if node.op is control.fence:
                seen.clear()
            if node.op is control.call and "body" in node.attrs and not keep(node):
                body = node.attrs["body"]
                new.update(zip([port.value for port in body.inputs], inputs))
                visit(body.nodes, node.location)
                seen[key] = [new[port.value] for port in body.outputs]
            elif key not in seen or node.op is control.call or (node.ordered and node.outputs):
                seen[key] = replace(add_node(node.op, inputs, {k: inner(node, v) for k, v in node.attrs.items()}))
            for old, value in zip(node.outputs, seen[key]):
                new[old], value.name = value, value.name or old.name

    def inner(node: Node, attr: Any) -> Any:
        return rewrite(attr, rules, keep) if isinstance(attr, Graph) and node.op in CONTROL_FLOW else attr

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
    result.outputs = [port._replace(value=new[port.value]) for port in graph.outputs]
    result.mutations = {new[old]: new[value] for old, value in graph.mutations.items() if new[old] is not new[value]}
    result.nodes = needed_for(result.nodes, result.results(), lambda node: node.ordered)
    return result


def retyped(value: Value, shape: sizes.Shape) -> Value:
    """`value`, with its sizes written in another way that is equal where it is used."""
    for axis, size in enumerate(shape):
        if value.shape[axis] != size:
            value = ops.slice_(value, axis=axis, start=0, size=size, step=1)
    return value
