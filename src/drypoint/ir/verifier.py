"""Check that a graph keeps the rules of the IR."""

from drypoint.ir import sizes
from drypoint.ir.graph import Graph, IRError, Value, require


def verify(graph: Graph) -> None:
    """Raise `IRError` at the first broken rule."""
    try:
        _verify(graph, frozenset(sizes.symbols(tuple(port.value.shape for port in graph.inputs))))
    except IRError as error:
        raise IRError(f"in graph {graph.name}: {error}") from None


def _verify(graph: Graph, bound: frozenset[sizes.Symbol]) -> None:
    defined: set[Value] = set()

    def define(value: Value) -> None:
        require(value not in defined, f"{value} is defined twice")
        defined.add(value)

    def use(values: tuple[Value, ...] | list[Value]) -> None:
        for value in values:
            if value not in defined:
                raise IRError(f"{value} is used before it is defined")

    for port in graph.inputs:
        require(port.value.node is None, "an input is the result of a node")
        define(port.value)
    for node in graph.nodes:
        use(node.inputs)
        types = list(node.op.infer(node.inputs, node.attrs))
        require(types == [value.type for value in node.outputs], f"{node.op.name} has results of the wrong type")
        free = set(sizes.symbols(tuple(node.attrs.values()))) - bound
        require(not free, f"{node.op.name} uses sizes that no input defines: {sorted(map(repr, free))}")
        for attr in node.attrs.values():
            if isinstance(attr, Graph):
                _verify(attr, bound)
        for value in node.outputs:
            define(value)
    use(graph.results())
    for value, strides in [port[:2] for port in graph.inputs] + [port[:2] for port in graph.outputs]:
        require(strides is None or len(strides) == value.rank, "strides do not match a rank")
    writable = {port.value for port in graph.inputs if not port.frozen}
    for target, value in graph.mutations.items():
        require(target in writable, "only an input that is not frozen can be mutated")
        require(target.type == value.type, "a mutation changes a type")
