"""Counted loops, for lowerings whose work is serial."""

from collections.abc import Callable, Sequence

from drypoint.ir import control
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Output, Value, add_node, building
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import count, to

Step = Callable[..., Sequence[Value]]


def _subgraph(name: str, function: Step, operands: Sequence[Value]) -> Graph:
    with building(Graph(name)) as graph:
        inputs = [graph.add_input(f"{name}{number}", x.type) for number, x in enumerate(operands)]
        graph.outputs = [Output(value) for value in function(*inputs)]
    return graph


def repeat(times: Size | Value, step: Step, carried: Sequence[Value], given: Sequence[Value] = ()) -> list[Value]:
    """`carried = step(i, *carried, *given)` for each `i` below `times`. `step` may use no other values."""
    if times == 0:
        return list(carried)
    operands = [count(0, DType.i64), *carried, *given, to(times, DType.i64)]
    test = _subgraph("test", lambda i, *rest: [i < rest[-1]], operands)
    body = _subgraph("body", lambda i, *rest: [i + 1, *step(i, *rest[:-1])], operands)
    return list(add_node(control.while_loop, operands, {"test": test, "body": body, "counted": True}).outputs[1:])
