"""Work out values of the graph while it is being recorded, by running only the nodes that they need."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from drypoint.capture.tensors.memory import Storage
from drypoint.host.calls import is_operator
from drypoint.host.interpreter import ancestors, run_graph, run_node, run_nodes
from drypoint.ir import sizes
from drypoint.ir.calls import Call
from drypoint.ir.edit import subgraphs
from drypoint.ir.graph import Node, Value
from drypoint.pytrace.streams import is_alone

_SMALL = 1 << 16  # bytes in a value that is worth keeping, though no tensor of the program holds it


def _run_privately(node: Node, operands: list[Any], symbols: dict[str, int]) -> Sequence[Any]:
    """As `run_node`. torch's kernel would need the state in torch's generator, where another thread could draw it."""
    call = Call.of(node)
    if call and call.body and call.arguments.seeded and not is_alone() and is_operator(call.target):
        return run_graph(call.body, operands, symbols)
    return run_node(node, operands, symbols)


class Evaluator:
    """The values that a graph under construction has in this call, worked out only when the program looks at one."""

    def __init__(self, symbols: dict[str, int], given: Callable[[Value], Any]) -> None:
        self.symbols, self.given = symbols, given
        self.storages: list[weakref.ref[Storage]] = []  # with no callbacks, which would run amid the program's code
        self.values: dict[Value, Any] = {}
        self.pinned: set[Value] = set()  # those that cannot be worked out again
        self._constant: dict[Value, bool] = {}

    def evaluate(self, wanted: Sequence[Value]) -> list[Any]:
        nodes = ancestors(wanted, self.values)
        for value in (*wanted, *(value for node in nodes for value in node.inputs)):
            if value.node is None and value not in self.values:
                self.values[value] = self.given(value)
        if nodes:
            storages = [storage for reference in self.storages if (storage := reference())]
            self.storages, live = (
                [*map(weakref.ref, storages)],
                {*wanted, *self.pinned, *(storage.value for storage in storages)},
            )
            run_nodes(nodes, self.values, self.symbols, _Kept(live), _run_privately)
            self.values = {value: x for value, x in self.values.items() if value in _Kept(live)}
        return [self.values[value] for value in wanted]

    def take_as_varying(self, value: Value) -> None:
        self._constant[value] = False

    def is_constant(self, value: Value) -> bool:
        """Whether it is the same in every run."""
        pending, seen = [value], set()
        while pending:
            current = pending.pop()
            if current in seen or self._constant.get(current):
                continue
            node = current.node
            if node is None or current in self._constant or _varies(node):
                self._constant[value] = False
                return False
            seen.add(current)
            pending += node.inputs
        self._constant.update(dict.fromkeys(seen, True))
        return True


def _varies(node: Node) -> bool:
    call = Call.of(node)
    is_opaque = not call.is_aten if call else bool(subgraphs(node))
    return is_opaque or any(sizes.symbols(tuple(node.attrs.values())))


class _Kept:
    def __init__(self, live: set[Value]) -> None:
        self.live = live

    def __contains__(self, value: Any) -> bool:
        return value in self.live or sizes.hint(sizes.product(value.shape)) * value.dtype.itemsize < _SMALL
