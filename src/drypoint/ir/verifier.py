"""Check that a graph keeps the rules of the IR."""

from drypoint.ir import control, sizes
from drypoint.ir.edit import bound_symbols, given_symbols, subgraphs
from drypoint.ir.graph import Graph, IRError, Value, require


def verify(graph: Graph) -> None:
    """Raise `IRError` at the first broken rule."""
    try:
        _verify(graph, {*given_symbols(graph)}, set())
    except IRError as error:
        raise IRError(f"in graph {graph.name}: {error}") from None


def _verify(graph: Graph, bound: set[sizes.Symbol], verified: set[Graph]) -> None:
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
        for inner in subgraphs(node):
            if inner not in verified:
                verified.add(inner)
                _verify(inner, bound if node.op is control.call else set(bound), verified)
        if node.op is control.bind or node.op is control.cond:
            for symbol in bound_symbols([node]):
                require(symbol not in bound, f"{symbol} is bound twice")
                bound.add(symbol)
        elif node.op is control.call and "body" not in node.attrs:
            bound.update(s for value in node.outputs for n in value.shape for s in sizes.symbols(n) if sizes.of(s) == n)
        free = set(sizes.symbols(tuple(node.attrs.values()))) - bound
        require(not free, f"{node.op.name} uses sizes that nothing defines: {sorted(map(repr, free))}")
        for value in node.outputs:
            define(value)
    use(graph.results())
    require(bound >= {*sizes.symbols(tuple(port.strides for port in graph.outputs))}, "an output's strides are unknown")
    for value, strides in [port[:2] for port in graph.inputs] + [port[:2] for port in graph.outputs]:
        require(strides is None or len(strides) == value.rank, "strides do not match a rank")
    writable = {port.value for port in graph.inputs if not port.frozen}
    for target, value in graph.mutations.items():
        require(target in writable, "only an input that is not frozen can be mutated")
        require(target.type == value.type, "a mutation changes a type")
