"""Copy, close and prune graphs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from drypoint.ir import control, sizes
from drypoint.ir.graph import Graph, Input, Node, Output, Value, cursor


def subgraphs(node: Node) -> list[Graph]:
    return [attr for attr in node.attrs.values() if isinstance(attr, Graph)]


def every_node(graph: Graph, seen: set[Graph] | None = None) -> Iterator[Node]:
    """Those of its subgraphs too, each once."""
    seen = set() if seen is None else seen
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node):
            if inner not in seen:
                seen.add(inner)
                yield from every_node(inner, seen)


def host_calls(graph: Graph) -> list[Node]:
    """The calls that have no body."""
    backwards = {node.attrs["backward"] for node in every_node(graph) if node.op is control.custom_backward}
    return [node for node in every_node(graph, backwards) if node.op is control.call and "body" not in node.attrs]


def copy_nodes(nodes: Iterable[Node], new: dict[Value, Value], relocate: bool = False) -> None:
    """Add copies to the graph being built, and note their results in `new`. `relocate` gives them today's location."""
    for node in nodes:
        location = cursor.location if relocate else node.location
        copy = Node(node.op, [new.get(value, value) for value in node.inputs], node.attrs, location)
        cursor.graph.nodes.append(copy)
        for old, value in zip(node.outputs, copy.outputs):
            new[old], value.name = value, old.name


def inline(graph: Graph, operands: Sequence[Value]) -> list[Value]:
    new = dict(zip((port.value for port in graph.inputs), operands))
    copy_nodes(graph.nodes, new, relocate=True)
    return [new[port.value] for port in graph.outputs]


def captured(graph: Graph) -> list[Value]:
    """The values that a subgraph takes from around it, before it is closed."""
    defined = {port.value for port in graph.inputs} | {value for node in graph.nodes for value in node.outputs}
    used = [*(value for node in graph.nodes for value in node.inputs), *graph.results()]
    return [value for value in dict.fromkeys(used) if value not in defined]


def close(graph: Graph, outer: Sequence[Value]) -> Graph:
    """Give `graph` one more input for each of `outer`, and use those in their place."""
    inner = [Value(value.type, None, value.name) for value in outer]
    graph.inputs += map(Input, inner)
    replace_uses(graph, dict(zip(outer, inner)))
    return graph


def replace_uses(graph: Graph, new: dict[Value, Value]) -> None:
    for node in graph.nodes:
        node.inputs = tuple([new.get(value, value) for value in node.inputs])
    graph.outputs = [Output(new.get(port.value, port.value), *port[1:]) for port in graph.outputs]
    graph.mutations = {target: new.get(value, value) for target, value in graph.mutations.items()}


def needed_for(nodes: Sequence[Node], values: Iterable[Value], kept: Callable[[Node], bool]) -> list[Node]:
    """The nodes that are `kept`, and those that they or `values` depend on, in order."""
    needed, live = set(values), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or kept(node):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def prune(graph: Graph) -> Graph:
    """Drop the nodes that nothing needs, bindings of unused symbols among them."""
    graph.nodes = needed_for(graph.nodes, graph.results(), lambda node: node.ordered)
    if any(node.op is control.bind for node in graph.nodes):
        used = used_symbols(graph)
        graph.nodes = [n for n in graph.nodes if n.op is not control.bind or {*sizes.symbols(n.attrs["size"])} <= used]
    return graph


def used_symbols(graph: Graph) -> set[sizes.Symbol]:
    ports = (*((port.value.shape, port.strides) for port in graph.inputs), *(port.strides for port in graph.outputs))
    attrs = tuple(tuple(node.attrs.values()) for node in every_node(graph) if node.op is not control.bind)
    return set(sizes.symbols((ports, attrs)))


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


def use_only_if_needed(graph: Graph, first: int = 0) -> list[int]:
    """Drop the inputs from `first` on that nothing uses. Gives the old positions of those that stay."""
    used = {value for node in graph.nodes for value in node.inputs} | {*graph.results(), *graph.mutations}
    kept = [number for number, port in enumerate(graph.inputs) if number < first or port.value in used]
    graph.inputs = [graph.inputs[number] for number in kept]
    return kept


def given_symbols(graph: Graph) -> list[sizes.Symbol]:
    """Those whose values the caller gives."""
    found = sizes.symbols(tuple((port.value.shape, port.strides) for port in graph.inputs))
    return list(dict.fromkeys([*found, *graph.symbols]))
