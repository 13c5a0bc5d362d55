"""The graph editor: walk, copy, sweep, close and prune graphs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from drypoint.ir import control, sizes
from drypoint.ir.graph import Graph, Input, Node, Output, Value, building, cursor, require

G = TypeVar("G", bound=Graph)
CONTROL_FLOW = (control.cond, control.while_loop)
# Takes a node, and may add nodes. It gives the values that replace the node's results, or None to keep the node.
Expansion = Callable[[Node], Sequence[Value] | None]


def subgraphs(node: Node) -> list[Graph]:
    return [attr for attr in node.attrs.values() if isinstance(attr, Graph)]


def blocks(node: Node) -> list[Graph]:
    """The subgraphs of a branch or a loop. They are the node's own, whereas many calls may share one body."""
    return subgraphs(node) if node.op in CONTROL_FLOW else []


def passed(node: Node) -> tuple[Value, ...]:
    """The operands that a node passes to its subgraphs."""
    return node.inputs[1:] if node.op is control.cond else node.inputs


def every_node(graph: Graph, seen: set[Graph] | None = None) -> Iterator[Node]:
    """The nodes of a graph and of its subgraphs, each once."""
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


def copied(graph: Graph, cls: type[G]) -> G:
    """A copy of a graph that can be edited. The bodies of calls are shared."""
    new = {port.value: Value(port.value.type, None, port.value.name) for port in graph.inputs}
    with building(result := cls(graph.name, symbols=list(graph.symbols))):
        copy_nodes(graph.nodes, new)
    result.inputs = [port._replace(value=new[port.value]) for port in graph.inputs]
    result.outputs = [port._replace(value=new[port.value]) for port in graph.outputs]
    result.mutations = {new[target]: new[value] for target, value in graph.mutations.items()}
    return result


def copied_open(graph: Graph) -> Graph:
    """A copy of a subgraph that is not closed yet. It takes the same values from around it."""
    new = {port.value: Value(port.value.type, None, port.value.name) for port in graph.inputs}
    with building(Graph(graph.name, [*map(Input, new.values())])) as result:
        copy_nodes(graph.nodes, new)
    result.outputs = [Output(new.get(port.value, port.value)) for port in graph.outputs]
    return result


def copy_nodes(nodes: Iterable[Node], new: dict[Value, Value], relocate: bool = False) -> None:
    """Add copies to the graph being built, and note their results in `new`. `relocate` gives them the cursor's line."""
    for node in nodes:
        attrs = dict(node.attrs)
        if node.op in CONTROL_FLOW:
            attrs = {name: copied(attr, Graph) if isinstance(attr, Graph) else attr for name, attr in attrs.items()}
        location = cursor.location if relocate else node.location
        copy = Node(node.op, [new.get(value, value) for value in node.inputs], attrs, location)
        cursor.graph.nodes.append(copy)
        for old, value in zip(node.outputs, copy.outputs):
            new[old], value.name = value, old.name


def inline(graph: Graph, operands: Sequence[Value]) -> list[Value]:
    new = dict(zip((port.value for port in graph.inputs), operands))
    copy_nodes(graph.nodes, new, relocate=True)
    return [new[port.value] for port in graph.outputs]


def sweep(graph: Graph, expand: Expansion) -> None:
    """Rebuild a graph in place by offering each node to `expand`, those of branches and loops too.

    What is added in a branch or a loop may use values from around it. They become its operands.
    """
    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        _replace_results(graph, offer(nodes, expand))


def offer(nodes: Iterable[Node], expand: Expansion) -> dict[Value, Value]:
    """Add each node, or its expansion, to the graph being built. Gives what stands for each result that is gone."""
    new: dict[Value, Value] = {}
    for node in nodes:
        node.inputs, cursor.location = tuple([new.get(value, value) for value in node.inputs]), node.location
        if (results := expand(node)) is not None:
            old, now = ([value.type for value in values] for values in (node.outputs, results))
            require(old == now, f"what replaces {node.attrs.get('target', node.op.name)} gives {now}, not {old}")
            new.update(zip(node.outputs, results))
            continue
        if inner := blocks(node):
            for block in inner:
                sweep(block, expand)
            node.inputs += tuple(close_over(inner))
        cursor.graph.nodes.append(node)
    return new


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


def close_over(graphs: Sequence[Graph], first: Sequence[Value] = ()) -> list[Value]:
    """Close the subgraphs of one node over `first` and all that any of them captures. Gives those values."""
    outer = list(dict.fromkeys([*first, *(value for graph in graphs for value in captured(graph))]))
    for graph in graphs:
        close(graph, outer)
    return outer


def replace_uses(graph: Graph, new: dict[Value, Value]) -> None:
    for node in graph.nodes:
        node.inputs = tuple([new.get(value, value) for value in node.inputs])
    _replace_results(graph, new)


def _replace_results(graph: Graph, new: dict[Value, Value]) -> None:
    graph.outputs = [Output(new.get(port.value, port.value), *port[1:]) for port in graph.outputs]
    graph.mutations = {target: new.get(value, value) for target, value in graph.mutations.items()}


def rename_symbols(graph: Graph, new: Mapping[sizes.Symbol, sizes.Size]) -> None:
    """Put other sizes for symbols, in place. Nodes keep their values, and get copies of their subgraphs."""

    def changed(item: Any) -> Any:
        if isinstance(item, sizes.Sym):
            return sizes.substitute(item, lambda symbol: new.get(symbol, sizes.of(symbol)))
        if isinstance(item, Graph):
            rename_symbols(item := copied(item, Graph), new)
        return tuple.__new__(type(item), map(changed, item)) if isinstance(item, tuple) else item

    for node in graph.nodes:
        node.attrs = {name: changed(attr) for name, attr in node.attrs.items()}
    for value in (*(port.value for port in graph.inputs), *(value for node in graph.nodes for value in node.outputs)):
        value.type = changed(value.type)
        value.shape = value.type.shape


def needed_for(nodes: Sequence[Node], values: Iterable[Value], kept: Callable[[Node], bool]) -> list[Node]:
    """The nodes that are `kept`, and those that they or `values` depend on, in order."""
    needed, live = set(values), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or kept(node):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def prune(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Drop the nodes that nothing needs, bindings of unused symbols among them, unless `keep(node)`."""
    graph.nodes = needed_for(graph.nodes, graph.results(), lambda node: node.ordered or keep(node))
    if bindings := [node for node in graph.nodes if node.op is control.bind and not keep(node)]:
        used = used_symbols(graph)
        unused = {node for node in bindings if not used.issuperset(sizes.symbols(node.attrs["size"]))}
        graph.nodes = [node for node in graph.nodes if node not in unused]
    return graph


def used_symbols(graph: Graph) -> set[sizes.Symbol]:
    ports = (*((port.value.shape, port.strides) for port in graph.inputs), *(port.strides for port in graph.outputs))
    attrs = tuple(tuple(node.attrs.values()) for node in every_node(graph) if node.op is not control.bind)
    return set(sizes.symbols((ports, attrs)))


def bound_symbols(nodes: Iterable[Node]) -> list[sizes.Symbol]:
    """The symbols that the nodes give, or might give, a value to: a call's results may have sizes known before."""
    found: list[sizes.Symbol] = []
    for node in nodes:
        if node.op is control.bind:
            found += sizes.symbols(node.attrs["size"])
        elif node.op is control.cond:
            found += sizes.symbols(node.attrs.get("binds", ()))
        elif node.op is control.call and node.ordered:
            before = {
                *sizes.symbols(tuple(value.shape for value in node.inputs)),
                *sizes.symbols(node.attrs["arguments"]),
            }
            found += [symbol for symbol in sizes.symbols(node.attrs["results"]) if symbol not in before]
    return found


def used_values(graph: Graph) -> set[Value]:
    return {value for node in graph.nodes for value in node.inputs} | {*graph.results(), *graph.mutations}


def use_only_if_needed(graph: Graph) -> None:
    """Drop the inputs that nothing uses."""
    used = used_values(graph)
    graph.inputs = [port for port in graph.inputs if port.value in used]


def drop_unused_operands(node: Node) -> None:
    """Stop passing a branch or a loop what none of its subgraphs uses. What a loop carries stays."""
    inner, operands = blocks(node), passed(node)
    used = {value for block in inner for value in used_values(block)}
    carried = len(node.outputs) if node.op is control.while_loop else 0
    kept = [at for at in range(len(operands)) if at < carried or any(block.inputs[at].value in used for block in inner)]
    for block in inner:
        block.inputs = [block.inputs[at] for at in kept]
    node.inputs = (*node.inputs[: len(node.inputs) - len(operands)], *(operands[at] for at in kept))


def keep_carried(loop: Node, wanted: Iterable[int]) -> None:
    """Make a loop carry only its results at the positions `wanted`, and what those, its test and its checks need."""
    test, body = loop.attrs["test"], loop.attrs["body"]
    ends, tested = body.outputs, used_values(test)
    kept = {*wanted, *(at for at in range(len(ends)) if test.inputs[at].value in tested)}
    while True:
        part = prune(Graph("", nodes=body.nodes, outputs=[ends[at] for at in sorted(kept)]))
        used = used_values(part)
        if kept >= (needed := {at for at in range(len(ends)) if body.inputs[at].value in used}):
            break
        kept |= needed
    places = [*sorted(kept), *range(len(ends), len(loop.inputs))]
    body.nodes, body.outputs = part.nodes, part.outputs
    for graph in (test, body):
        graph.inputs = [graph.inputs[at] for at in places]
    loop.inputs, loop.outputs = tuple(loop.inputs[at] for at in places), tuple(loop.outputs[at] for at in sorted(kept))
    drop_unused_operands(loop)


def given_symbols(graph: Graph) -> list[sizes.Symbol]:
    """The symbols whose values the caller gives."""
    found = sizes.symbols(tuple((port.value.shape, port.strides) for port in graph.inputs))
    return list(dict.fromkeys([*found, *graph.symbols]))
