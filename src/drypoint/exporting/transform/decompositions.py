"""Turn calls of torch's operators into the IR's own ops, or into what users' functions compute."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from drypoint.execution.runner import DETACHING
from drypoint.exporting.transform.boundaries import edge
from drypoint.exporting.transform.editing import EditableGraph
from drypoint.exporting.transform.retracing import retrace
from drypoint.host import internals
from drypoint.host.calls import is_operator
from drypoint.ir import control
from drypoint.ir.calls import Call
from drypoint.ir.edit import copy_nodes, offer, sweep
from drypoint.ir.graph import Graph, Node, Value, building

LEAF_MODULE = "module."  # starts the target of a call of a module that stays one node


@dataclass(frozen=True)
class Lowering:
    """In a table, stands for Drypoint's own way to compute `operator`. Where it has none, the call stays as it is."""

    operator: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.operator(*args, **kwargs)


@functools.cache
def _overloads(count: int) -> list[Any]:
    """`count` is how many are registered, so that those defined later are found as well."""
    found = []
    for name in internals.operator_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        found.append(getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None))
    return [overload for overload in found if isinstance(overload, internals.OpOverload)]


def default_decompositions() -> dict[Any, Callable[..., Any]]:
    """A new table for `run_decompositions`, which leads to Drypoint's core ops. Its keys are torch's overloads.

    Remove a key to keep that operator whole. Set it to a function, written in PyTorch, to decompose it that way.
    """
    return {overload: Lowering(overload) for overload in _overloads(len(internals.operator_names()))}


def decompose(graph: EditableGraph, table: Mapping[Any, Callable[..., Any]] | None) -> None:
    rules: dict[str, Callable[..., Any]] = {}
    for key, function in (table or {}).items():
        if not isinstance(key, internals.OpOverload | internals.OpOverloadPacket) or not callable(function):
            raise TypeError(f"the table must map torch's operators to functions, not {key!r} to {function!r}")
        rules[str(key)] = function

    def expand(node: Node, within: frozenset[str]) -> Sequence[Value] | None:
        call = Call.of(node)
        if call is None or edge(node) or (target := call.target).startswith(LEAF_MODULE):
            return None
        rule = rules.get(target.rpartition(".")[0]) or rules.get(target)
        if rule is None and table is not None and is_operator(target):
            return None
        if rule is None or isinstance(rule, Lowering):
            made = _body(node, call.body, call.is_aten) if call.body else None
        elif target in within:  # a decomposition may use the operator that it decomposes
            return None
        else:
            with building(Graph(target)) as scratch:
                results = retrace(rule, node, graph.constant)
            made, within = None if results is None else (scratch.nodes, results), within | {target}
        if made is None:
            return None
        new = offer(made[0], functools.partial(expand, within=within))
        values = [new.get(value, value) for value in made[1]]
        return [*map(_detached, values)] if call.no_grad or target.startswith(DETACHING) else values

    sweep(graph, functools.partial(expand, within=frozenset()))


def _body(node: Node, body: Graph, is_aten: bool) -> tuple[list[Node], Sequence[Value]]:
    """Copies of the nodes of a call's body, and its results. Calls in a user's own function keep their lines."""
    new = dict(zip((port.value for port in body.inputs), node.inputs))
    with building(Graph(body.name)) as scratch:
        copy_nodes(body.nodes, new)
    for copy in scratch.nodes:
        if copy.op is not control.call or is_aten or not copy.location:
            copy.location = node.location
    return scratch.nodes, [new[port.value] for port in body.outputs]


def _detached(value: Value) -> Value:
    """No gradient flows through a `custom_backward` whose backward gives none."""
    if value.dtype.kind not in "fh":
        return value
    backward = Graph("no_gradient")
    for name in ("value", "gradient"):
        backward.add_input(name, value.type)
    return control.custom_backward(value, count=1, backward=backward)
