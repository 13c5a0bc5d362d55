"""Build the nodes that hold subgraphs: `cond`, and loops."""

from collections.abc import Callable, Sequence

from drypoint.ir import control, ops
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import close_over
from drypoint.ir.graph import Graph, Input, Node, Output, RuntimeNumber, Value, add_node, building, scalar
from drypoint.ir.rewrite import retyped
from drypoint.ir.sizes import Shape, Size, Sym

Step = Callable[..., Sequence[Value]]


def give_alike(arms: Sequence[Graph], values: Sequence[Value], shape: Shape) -> None:
    """Make each of `values` the next output of its arm of a `cond`, with its sizes written as `shape`."""
    for arm, value in zip(arms, values):
        with building(arm):
            arm.outputs.append(Output(retyped(value, shape)))


def add_cond(predicate: Value, then: Graph, otherwise: Graph, *, binds: tuple[Sym, ...] = ()) -> Sequence[Value]:
    """Add a `cond`. The values that its arms take from around them become its operands."""
    attrs = {"then": then, "otherwise": otherwise, **({"binds": binds} if binds else {})}
    return add_node(control.cond, [predicate, *close_over([then, otherwise])], attrs).outputs


def add_loop(
    start: Sequence[Value], test: Graph, body: Graph, captured: Sequence[Value] = (), counted: bool = False
) -> Sequence[Value]:
    """Add a `while_loop` whose subgraphs have an input for each of `start`, and may use values from around them.

    Of those, `captured` become the next operands, so that the body can carry them too.
    """
    operands = [*start, *close_over([test, body], captured)]
    attrs = {"test": test, "body": body, "counted": True} if counted else {"test": test, "body": body}
    return add_node(control.while_loop, operands, attrs).outputs


def add_stack(loop: Node, blank: Value, rows: Sequence[tuple[Value, Value]]) -> Value:
    """Make a loop carry `blank` too, and in each turn write `rows` into it: each a position and a value of its body."""
    at, test, body = len(loop.outputs), loop.attrs["test"], loop.attrs["body"]
    for graph in (test, body):
        graph.inputs.insert(at, Input(stack := Value(blank.type, None, "stack")))
    with building(body):
        for position, row in rows:
            stack = ops.scatter(stack, row, position, combine=None)
    body.outputs.append(Output(stack))
    loop.inputs = (*loop.inputs[:at], blank, *loop.inputs[at:])
    loop.outputs += (Value(blank.type, loop),)
    return loop.outputs[-1]


def _subgraph(name: str, function: Step, operands: Sequence[Value]) -> Graph:
    with building(Graph(name)) as graph:
        inputs = [graph.add_input(f"{name}{number}", x.type) for number, x in enumerate(operands)]
        graph.outputs = [Output(value) for value in function(*inputs)]
    return graph


def repeat_while(
    holds: Callable[..., Value], step: Step, carried: Sequence[Value], given: Sequence[Value] = ()
) -> list[Value]:
    """`carried = step(*carried, *given)` while `holds` of the same. The caller sees to it that this ends."""
    operands = [*carried, *given]
    test = _subgraph("test", lambda *values: [holds(*values)], operands)
    return list(add_loop(operands, test, _subgraph("body", step, operands), counted=True))


def repeat(times: Size | Value, step: Step, carried: Sequence[Value], given: Sequence[Value] = ()) -> list[Value]:
    """`carried = step(i, *carried, *given)` for each `i` below `times`."""
    if times == 0:
        return list(carried)
    start = [scalar(0, DType.i64), *carried]
    given = [*given, scalar(RuntimeNumber(times) if isinstance(times, Value) else times, DType.i64)]
    return repeat_while(lambda i, *rest: i < rest[-1], lambda i, *rest: [i + 1, *step(i, *rest[:-1])], start, given)[1:]
