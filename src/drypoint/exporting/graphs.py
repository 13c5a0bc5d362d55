"""Small tools for the graphs of programs: copy one, rename its symbols, name its values."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from drypoint.ir import control, sizes
from drypoint.ir.edit import subgraphs
from drypoint.ir.graph import Graph, Input, Node, Output, TensorType, Value
from drypoint.ir.printer import Names, short_name

G = TypeVar("G", bound=Graph)
CONTROL_FLOW = (control.cond, control.while_loop)


def copied(graph: Graph, cls: type[G], change: Callable[[Any], Any] | None = None) -> G:
    """A copy that can be edited. `change` is applied to each type, layout and attribute; else bodies are shared."""
    apply = change or (lambda item: item)
    result = cls(graph.name, symbols=list(graph.symbols))
    new = {port.value: Value(apply(port.value.type), None, port.value.name) for port in graph.inputs}
    result.inputs = [Input(new[port.value], apply(port.strides), port.frozen) for port in graph.inputs]
    result.nodes = copied_nodes(graph.nodes, new, change)
    result.outputs = [port._replace(value=new[port.value], strides=apply(port.strides)) for port in graph.outputs]
    result.mutations = {new[target]: new[value] for target, value in graph.mutations.items()}
    return result


def copied_nodes(nodes: Iterable[Node], new: dict[Value, Value], change: Callable[[Any], Any] | None) -> list[Node]:
    copies = []
    for node in nodes:
        attrs = {name: change(attr) for name, attr in node.attrs.items()} if change else dict(node.attrs)
        if not change and node.op in CONTROL_FLOW:
            attrs = {name: copied(inner, Graph) for name, inner in attrs.items()}
        copies.append(Node(node.op, [new.get(value, value) for value in node.inputs], attrs, node.location))
        for old, value in zip(node.outputs, copies[-1].outputs):
            new[old], value.name = value, old.name
    return copies


def renaming(new: Mapping[sizes.Symbol, sizes.Size]) -> Callable[[Any], Any]:
    """A `change` for `copied`, which puts other sizes in the place of symbols."""
    done: dict[Graph | sizes.Sym, Any] = {}

    def change(item: Any) -> Any:
        if isinstance(item, Graph | sizes.Sym):
            if item not in done and isinstance(item, Graph):
                done[item] = copied(item, Graph, change)
            elif item not in done and isinstance(item, sizes.Sym):
                done[item] = sizes.substitute(item, lambda symbol: new.get(symbol, sizes.of(symbol)))
            return done[item]
        return tuple.__new__(type(item), map(change, item)) if isinstance(item, tuple) else item

    return change


def bound_symbols(nodes: Iterable[Node]) -> list[sizes.Symbol]:
    """Those that the nodes give, or might give, a value to: a call's results may also have sizes known before."""
    found: list[sizes.Symbol] = []
    for node in nodes:
        if node.op is control.bind:
            found += sizes.symbols(node.attrs["size"])
        elif node.op is control.call and node.ordered:
            before = {
                *sizes.symbols(tuple(value.shape for value in node.inputs)),
                *sizes.symbols(node.attrs["arguments"]),
            }
            found += [symbol for symbol in sizes.symbols(node.attrs["results"]) if symbol not in before]
    return found


def meaning(node: Node) -> Hashable:
    """Equal for two nodes that compute the same from the same inputs. `repr` tells 1 from 1.0, and 0.0 from -0.0."""
    operator = node.op is control.call and node.attrs["target"].startswith("aten.")
    inner = () if operator else tuple(map(_structure, subgraphs(node)))
    return node.op, inner, repr([item for item in sorted(node.attrs.items()) if not isinstance(item[1], Graph)])


def _structure(graph: Graph) -> Hashable:
    values = [*(port.value for port in graph.inputs), *(value for node in graph.nodes for value in node.outputs)]
    number = {value: position for position, value in enumerate(values)}
    nodes = tuple((meaning(node), *map(number.get, node.inputs)) for node in graph.nodes)
    return len(graph.inputs), nodes, tuple(map(number.get, graph.results()))


def name_values(graph: Graph, taken: Sequence[str] = ()) -> None:
    """Give each value a name of its own. The inputs of a branch or a loop are named after their operands."""
    names = Names()
    for name in taken:
        names.give(name, name)
    for port in graph.inputs:
        port.value.name = names.give(port.value, port.value.name)
    for node in graph.nodes:
        for value in node.outputs:
            value.name = names.give(value, value.name or short_name(node))
        if node.op in CONTROL_FLOW:
            for inner in subgraphs(node):
                for port, operand in zip(inner.inputs, node.inputs[node.op is control.cond :]):
                    port.value.name = operand.name
                name_values(inner)


def identity(types: Sequence[TensorType], name: str) -> Graph:
    graph = Graph(name)
    graph.outputs = [Output(graph.add_input("", type)) for type in types]
    return graph
