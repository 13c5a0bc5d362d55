"""The backward pass of a call whose results need gradients, and the parts of it that one autograd node has to run.

Each such result is a cut in the backward graph: the gradient that flows to it is an output, and the one that goes on
from it is an input. So results that depend on each other can be separate autograd nodes, as they are in eager, and a
hook on one of them sees all of its gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from drypoint.capture import torch_internals
from drypoint.capture.calls import study
from drypoint.capture.lowering.table import full
from drypoint.capture.tensors import Recorded, Unsupported, Window
from drypoint.capture.torch_calls import is_operator, operator
from drypoint.ir import control, edit, ops
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph, Node, Output, Value, building
from drypoint.ir.sizes import Shape

if TYPE_CHECKING:
    from drypoint.capture.torch_tracer import TorchTracer

_REARRANGEMENTS = (ops.permute, ops.strided, ops.reshape)
_SPARE_WORK = 1.25  # separate nodes may repeat so much of each other's work


@dataclass
class Stage:
    """One autograd node: the results that it gives, and its edges. An edge is a leaf, or else `~` a result."""

    results: list[int]
    edges: list[int]
    saved: list[Value]


@dataclass
class Backward:
    """`nodes` is an open graph, over the forward graph's values and, for each result, a `direct` tangent and a `seed`.

    A result's `flow` is its direct tangent plus what reaches it from other results. `grads` are those of the leaves.
    """

    nodes: list[Node] = field(default_factory=list)
    direct: list[Value] = field(default_factory=list)
    seeds: list[Value] = field(default_factory=list)
    flows: list[Value | None] = field(default_factory=list)
    grads: list[Value | None] = field(default_factory=list)
    strides: dict[Value, Shape | None] = field(default_factory=dict)  # of tangents and gradients
    order: list[int] = field(default_factory=list)  # of the results, each after those that it depends on
    own_symbols: set[str] = field(default_factory=set)  # those that it binds
    joined: bool = False  # whether all the results share one node

    def part(self, results: Sequence[int]) -> tuple[Graph, list[int]]:
        """The open graph that takes the tangents of `results` only, and the edges that its outputs belong to."""
        entries = self.direct if self.joined else self.seeds
        graph = Graph("backward")
        new: dict[Value, Value] = {}
        for number in results:
            entry = entries[number]
            new[entry] = graph.add_input(f"gradient{number}", entry.type, self.strides[entry])
        absent = {*self.direct, *self.seeds} - set(new)
        links = dict(zip(self.seeds, self.flows)) if self.joined else {}
        with building(graph):
            ends = _without(self.nodes, absent, new, links, [*self.grads, *([] if self.joined else self.flows)])
        edges = [*range(len(self.grads)), *(~number for number in range(len(self.flows)))]
        kept = [(edge, *end) for edge, end in zip(edges, ends) if end]
        graph.outputs = [Output(value, self.strides[old]) for _, old, value in kept]
        return edit.prune(graph), [edge for edge, *_ in kept]

    def stages(self) -> list[Stage]:
        self.joined = True
        joint, edges = self.part(self.order)
        whole = [Stage(self.order, edges, edit.captured(joint))]
        if len(self.order) == 1:
            return whole
        self.joined, budget, stages = False, len(joint.nodes) * _SPARE_WORK + 16, []
        for number in self.order:
            graph, edges = self.part([number])
            stages.append(Stage([number], edges, edit.captured(graph)))
            if (budget := budget - len(graph.nodes)) < 0:
                self.joined = True
                return whole
        return stages

    def inner_results(self) -> list[int]:
        """Those that other results depend on."""
        return [number for number, flow in enumerate(self.flows) if flow and flow is not self.direct[number]]


def _without(
    nodes: Sequence[Node], absent: set[Value], new: dict[Value, Value], links: dict[Value, Any], ends: Sequence[Any]
) -> list[tuple[Value, Value] | None]:
    """Copy `nodes`, leaving out what only `absent` tangents lead to. Gives each of `ends` with its copy, if any."""
    present = set(new)

    def linked(value: Value) -> Value:
        return links.get(value) or value

    for node in nodes:
        inputs = [linked(value) for value in node.inputs]
        missing, live = [x for x in inputs if x in absent], [x for x in inputs if x in present]
        if missing and not live:
            absent.update(node.outputs)
            continue
        if live:
            present.update(node.outputs)
        if missing and node.attrs.get("target") == "aten.add.Tensor" and not node.attrs["arguments"][1]:
            if live[0].type == node.outputs[0].type:
                new[node.outputs[0]] = new[live[0]]
                continue
        for old, value in zip(node.inputs, inputs):
            new[old] = full(value.shape, 0, value.dtype) if value in absent else new.get(value, value)
        edit.copy_nodes([node], new)
    found = [end and linked(end) for end in ends]
    return [(end, new.get(x, x)) if x and x not in absent else None for end, x in zip(ends, found)]


def _tangent(t: TorchTracer, backward: Backward, seen: Window) -> tuple[Value, Recorded]:
    seen = seen._replace(offset=0, strides=seen.strides if seen.dense else layout.dense(seen.shape))
    value = Value(seen.type)
    backward.strides[value] = seen.strides
    return value, t.recorder.tensor(value, seen)


def record_backward(t: TorchTracer, results: Sequence[Recorded], leaves: Sequence[Recorded]) -> Backward:
    backward, effects, late = Backward(flows=[None] * len(results)), len(t.effects), set(t.symbols.late)

    def gradient(tensor: Any) -> Value | None:
        if tensor is None:
            return None
        seen, value = tensor.held.window, tensor.held.read()
        backward.strides.setdefault(value, seen.strides if seen.dense else None)
        return value

    def cut(number: int, seed: Recorded) -> Any:
        def hook(flow: Any) -> Recorded:
            backward.flows[number] = gradient(flow)
            backward.order.insert(0, number)
            return seed

        return results[number].register_hook(hook)

    with t.inside(Graph("backward")) as graph:
        direct, seeds = ([_tangent(t, backward, x.held.window) for x in results] for _ in range(2))
        backward.direct, backward.seeds = ([value for value, _ in pairs] for pairs in (direct, seeds))
        handles = [cut(number, seed) for number, (_, seed) in enumerate(seeds)]
        try:
            found = torch_internals.run_backward(results, [x for _, x in direct], leaves) if leaves else ()
        finally:
            for handle in handles:
                handle.remove()
        backward.grads = [*map(gradient, found)]
    if len(t.effects) > effects:
        raise Unsupported("a hook that changes Python objects in a backward pass outside the call")
    backward.order[:0] = [number for number in range(len(results)) if number not in backward.order]
    backward.nodes, backward.own_symbols = graph.nodes, t.symbols.late - late
    return backward


def take_in_views(backward: Backward, forward: Graph, kept: Collection[Value]) -> None:
    """A view or a constant that the backward pass needs is made again there, not saved. `kept` values are at hand."""
    needed = {value for node in backward.nodes for value in node.inputs} | {*backward.grads, *backward.flows}
    again = []
    for node in reversed(forward.nodes):
        if any(value in needed and value not in kept for value in node.outputs) and _is_free(node):
            needed.update(node.inputs)
            again.append(node)
    backward.nodes[:0] = reversed(again)


def _is_free(node: Node) -> bool:
    if node.op is not control.call:
        return node.op in _REARRANGEMENTS or (not node.inputs and not node.ordered)
    target = node.attrs["target"]
    return "body" in node.attrs and is_operator(target) and (study(operator(target)).is_view or not node.inputs)
