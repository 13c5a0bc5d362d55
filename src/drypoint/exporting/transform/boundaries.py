"""The edges of a preserved module's call in a graph: a `call` node at each end, which hands its operands on.

The first operands are the module's tensor arguments, or results. The rest are the contents of the `state` that the
program has changed by then, so that no other value has to cross the edge.
"""

from collections.abc import Sequence
from typing import NamedTuple

from drypoint.ir.arguments import Arguments
from drypoint.ir.calls import Call, add_call
from drypoint.ir.graph import Graph, Node, Output, Value

ENTER, LEAVE = "drypoint.enter", "drypoint.leave"


class Edge(NamedTuple):
    """`state` has the names of inputs of the graph. `passed` operands come before those."""

    entering: bool
    fqn: str
    passed: int
    state: tuple[str, ...]


def add_edge(entering: bool, fqn: str, values: Sequence[Value], state: dict[str, Value]) -> Node:
    operands = [*values, *state.values()]
    types = tuple(value.type for value in operands)
    positional = (fqn, *(("tensor", number) for number in range(len(values))))
    named = tuple((name, ("tensor", number)) for number, name in enumerate(state, len(values)))
    body = Graph("edge")
    body.outputs = [Output(body.add_input("", type)) for type in types]
    return add_call(ENTER if entering else LEAVE, Arguments(positional, named), operands, types, body)


def edge(node: Node) -> Edge | None:
    if node.attrs.get("target") not in (ENTER, LEAVE):
        return None
    call = Call.stored(node.attrs)
    fqn, *values = call.arguments.positional
    return Edge(call.target == ENTER, fqn, len(values), tuple(name for name, _ in call.arguments.named))
