"""Make one node of the nodes that a call of an allowed function has added."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture.structures import taken_apart
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import TensorState, is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.transform.boundaries import edge
from drypoint.host import opaque
from drypoint.ir import edit, ops
from drypoint.ir.arguments import Arguments
from drypoint.ir.calls import add_call
from drypoint.ir.graph import Graph, Location, Node, Output, Value, building, cursor
from drypoint.ir.trees import Tree
from drypoint.pytrace import kinds


class AllowedCall(NamedTuple):
    target: str
    arguments: Arguments
    operands: list[Value]
    results: list[Value]
    nodes: list[Node]
    location: Location | None


def _described(tree: Tree, leaves: Any) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    parts, names = [_described(child, leaves) for child in tree.children], (*tree.keys, *tree.attributes)
    if not names or len(names) < len(parts):
        return ("list", *parts)
    return ("dict", *[("list", name if type(name) in (str, int) else repr(name), x) for name, x in zip(names, parts)])


def _arguments(t: TorchTracer, args: Any, kwargs: dict[str, Any]) -> tuple[Arguments, list[Value]]:
    operands: dict[Value, int] = {}

    def leaf(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return "tensor", operands.setdefault(t.value(part), len(operands))
        if id(part) in t.operators.references:
            return "object", operands.setdefault(t.operators.reference(part), len(operands))
        if opaque.is_opaque_value_type(type(part)):
            return "value", t.really(opaque.text_of, t.operators.settled(part))
        if node := node_of(part):
            return node.size or ("number", operands.setdefault(t.numbers.value(part), len(operands)))
        if part is None or type(part) in (bool, int, float, str):
            return part
        return "value", repr(part) if kinds.is_constant(part) else f"<{type(part).__name__}>"

    leaves, tree = taken_apart(t, (args, kwargs), unwrap=True)
    described, (positional, named) = map(leaf, leaves), tree.children
    given = tuple([_described(child, described) for child in positional.children])
    keywords = tuple([(name, _described(child, described)) for name, child in zip(named.keys, named.children)])
    return Arguments(given, keywords), list(operands)


def _pass_through(t: TorchTracer, wrapper: Any) -> None:
    """A constructor may compute nothing. Its inner tensors are results all the same."""
    for name, part in vars(wrapper).items():
        if isinstance(part, torch.Tensor) and not is_wrapper(twin := t.lifted(part)):
            state = twin.state
            value = ops.reshape(state.read(), shape=state.view.shape)
            vars(wrapper)[name] = t.recorder.wrap(TensorState(state.storage, state.view, value, state.storage.epoch))


class AllowedCalls:
    """The calls of allowed functions on one path. Those inside another are part of it."""

    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer, self._is_inside = tracer, False
        self.made: list[AllowedCall] = []

    def record(self, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        t = self.tracer
        if cursor.graph is not t.graph or self._is_inside:
            return run(*args, **kwargs)
        arguments, operands = t.unwatched(_arguments, t, args, kwargs)
        location, start, self._is_inside = t.unwatched(t.place), len(t.graph.nodes), True
        try:
            result = run(*args, **kwargs)
        finally:
            self._is_inside = False
        if is_wrapper(result) and len(t.graph.nodes) == start:
            t.unwatched(_pass_through, t, result)
        leaves = taken_apart(t, result, unwrap=True)[0]
        results = t.unwatched(lambda: [t.value(x) for x in leaves if isinstance(x, torch.Tensor)])
        target = "allowed." + t.unwatched(re.sub, r"\W", "_", name, flags=re.ASCII)
        self.made.append(AllowedCall(target, arguments, operands, results, t.graph.nodes[start:], location))
        return result


def fold(graph: Graph, calls: Sequence[AllowedCall], markers: Collection[Node], ends: Collection[Value]) -> None:
    """`ends` are the values that the path gives. A call in which the path forks stays as its nodes."""
    owners = {
        node: call for call in calls if not any(n in markers or edge(n) for n in call.nodes) for node in call.nodes
    }
    shared = {*ends}
    for node in graph.nodes:
        shared.update(x for x in node.inputs if owners.get(x.node) is not owners.get(node))  # type: ignore[arg-type]
    nodes = []
    for node in graph.nodes:
        if (call := owners.get(node)) is None:
            nodes.append(node)
        elif node is call.nodes[-1]:
            nodes.append(_node(call, shared))
    graph.nodes[:] = nodes


def _node(call: AllowedCall, shared: Collection[Value]) -> Node:
    """It takes over the values that others use, so that those need no change."""
    made = dict.fromkeys(value for node in call.nodes for value in node.outputs)
    results = list(dict.fromkeys([*(x for x in call.results if x in made), *(x for x in made if x in shared)]))
    new: dict[Value, Value] = {}
    with building(Graph(call.target.partition(".")[2].strip("_") or "body")) as body:
        edit.copy_nodes(call.nodes, new)
    body.outputs = [Output(new[value]) for value in results]
    operands = edit.close_over([edit.prune(body)], call.operands)
    with building(Graph("")):
        cursor.location = call.location
        node = add_call(call.target, call.arguments, operands, [value.type for value in results], body)
    node.outputs = tuple(results)
    for value in results:
        value.node = node
    return node
