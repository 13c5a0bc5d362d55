"""The edges of a preserved module's call in a graph: a `call` node at each end, which hands its operands on.

The first operands are the module's tensor arguments, or results. The rest are the contents of the `state` that the
program has changed by then, so that no other value has to cross the edge.
"""

from collections.abc import Sequence
from typing import NamedTuple

from drypoint.exporting.graphs import identity
from drypoint.ir import control
from drypoint.ir.graph import Node, Value, add_node
from drypoint.ir.strides import dense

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
    attrs = {
        "target": ENTER if entering else LEAVE,
        "arguments": tuple(control.Arguments(positional, named)),
        "strides": tuple(dense(type.shape) for type in types) * 2,
        "results": types,
        "body": identity(types, "edge"),
    }
    return add_node(control.call, operands, attrs)


def edge(node: Node) -> Edge | None:
    if node.op is not control.call or node.attrs["target"] not in (ENTER, LEAVE):
        return None
    (fqn, *values), named, *_ = node.attrs["arguments"]
    return Edge(node.attrs["target"] == ENTER, fqn, len(values), tuple(name for name, _ in named))
