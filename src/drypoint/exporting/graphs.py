"""Small tools for the graphs of programs: copy one, compare its nodes, name its values."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from drypoint.ir import control, sizes
from drypoint.ir.edit import subgraphs
from drypoint.ir.graph import Graph, Node, Op, Output, TensorType, Value
from drypoint.ir.parser import parse_graph
from drypoint.ir.printer import Names, print_graph, short_name

G = TypeVar("G", bound=Graph)
CONTROL_FLOW = (control.cond, control.while_loop)


class AsText:
    """Is pickled as the text of a graph, which takes no recursion, and comes back as the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __reduce__(self) -> tuple[Callable[[str], Graph], tuple[str]]:
        return parse_graph, (print_graph(self.graph),)


def copied(graph: Graph, cls: type[G]) -> G:
    """A copy that can be edited. The bodies of calls are shared."""
    result = cls(graph.name, symbols=list(graph.symbols))
    new = {port.value: Value(port.value.type, None, port.value.name) for port in graph.inputs}
    result.inputs = [port._replace(value=new[port.value]) for port in graph.inputs]
    result.nodes = copied_nodes(graph.nodes, new)
    result.outputs = [port._replace(value=new[port.value]) for port in graph.outputs]
    result.mutations = {new[target]: new[value] for target, value in graph.mutations.items()}
    return result


def copied_nodes(nodes: Iterable[Node], new: dict[Value, Value]) -> list[Node]:
    copies = []
    for node in nodes:
        attrs = dict(node.attrs)
        if node.op in CONTROL_FLOW:
            attrs = {name: copied(attr, Graph) if isinstance(attr, Graph) else attr for name, attr in attrs.items()}
        copies.append(Node(node.op, [new.get(value, value) for value in node.inputs], attrs, node.location))
        for old, value in zip(node.outputs, copies[-1].outputs):
            new[old], value.name = value, old.name
    return copies


def rename_symbols(graph: Graph, new: Mapping[sizes.Symbol, sizes.Size]) -> None:
    """In place, but for its subgraphs, which are copied. Its nodes keep their values."""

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


class Meanings:
    """Numbers that are equal for nodes which compute the same from the same inputs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[Op, int], tuple[Any, int]] = {}  # nodes of one recipe share their attributes

    def __call__(self, node: Node) -> int:
        if (key := (node.op, id(node.attrs))) not in self._known:
            # `repr` tells 1 from 1.0, and 0.0 from -0.0.
            plain = repr([item for item in sorted(node.attrs.items()) if not isinstance(item[1], Graph)])
            meaning = node.op, plain, *map(self._structure, subgraphs(node))
            self._known[key] = node.attrs, self._numbers.setdefault(meaning, len(self._numbers))
        return self._known[key][1]

    def _structure(self, graph: Graph) -> Hashable:
        values = [*(port.value for port in graph.inputs), *(value for node in graph.nodes for value in node.outputs)]
        number = {value: position for position, value in enumerate(values)}
        nodes = tuple((self(node), *map(number.get, node.inputs)) for node in graph.nodes)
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
