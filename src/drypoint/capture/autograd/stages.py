"""The backward pass of a call whose results need gradients, cut into the stages that become autograd nodes.

A stage has those of eager's nodes that the same results lead to. So a backward pass from any result runs just what it
would in eager, no work is done twice, and each result sees all of its gradient. A tensor that lies between two stages
becomes a result too, though the program never gets it.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from drypoint.capture.autograd.subclasses import Parts, parts_of
from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.capture.tensors.tape import Callback, Edge, Noted, edge_of, is_free, leaves_under, nodes_under
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.interpreter import ancestors
from drypoint.ir import control, edit
from drypoint.ir import strides as layout
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Input, Node, Output, Value, building
from drypoint.ir.sizes import Shape
from drypoint.lowering.helpers import full
from drypoint.pytrace.refusals import Unsupported


class Access(enum.Enum):
    """How a backward pass gets at a tensor that the caller has too, and may change before then."""

    VIEW = "autograd saves a view of it, which keeps its memory if `.data` is replaced"
    ITSELF = "autograd saves the tensor itself"
    LOOSE = "a callback reads it, and nothing forbids it to be changed in place"


@dataclass(eq=False)
class BackwardStage:
    """`nodes` lead from the `seeds`, which are the gradients of results, to `grads`. They read the `saved` values.

    `seeds` has the numbers of results for keys. A key of `grads` is the number of a leaf, or else `~` that of a result.
    `steps` are the same work with the `callbacks` in the place of their recordings.
    """

    seeds: dict[int, Output] = field(default_factory=dict)
    grads: dict[int, Output] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    saved: list[Value] = field(default_factory=list)
    forbidden: list[Value] = field(default_factory=list)  # those that it does not read, but that may not be changed
    callbacks: list[Callback] = field(default_factory=list)
    steps: list[Node | Callback] = field(default_factory=list)

    @functools.cached_property
    def behind_reentrant(self) -> list[int]:
        """The positions in `grads` of those that come through a reentrant checkpoint."""
        reached = {value for callback in self.callbacks if callback.reentrant for value in callback.results}
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return [at for at, grad in enumerate(self.grads.values()) if grad.value in reached]

    def part(self, results: Sequence[int]) -> tuple[Graph, list[int]]:
        """The open graph that takes the gradients of `results` only, and the keys in `grads` of its outputs."""
        graph, new = Graph("backward"), dict[Value, Value]()
        for seed, strides, _ in map(self.seeds.__getitem__, results):
            new[seed] = graph.add_input("gradient", seed.type, strides)
        absent = {seed.value for seed in self.seeds.values()} - set(new)
        with building(graph):
            for callback in self.callbacks:  # a custom backward that gets some gradients gets zeros for the others
                if not new.keys().isdisjoint(callback.operands):
                    new.update({x: full(x.shape, 0, x.dtype) for x in callback.operands if x in absent})
                    absent -= new.keys()
            _copy_without(self.nodes, absent, new)
        kept = {key: grad for key, grad in self.grads.items() if grad.value not in absent}
        graph.outputs = [grad._replace(value=new.get(grad.value, grad.value)) for grad in kept.values()]
        return edit.prune(graph), [*kept]


def _copy_without(nodes: Sequence[Node], absent: set[Value], new: dict[Value, Value]) -> None:
    """Copy `nodes`, noting the copies in `new`. What only `absent` gradients lead to is absent too."""
    present = set(new)
    for node in nodes:
        missing, live = [x for x in node.inputs if x in absent], [x for x in node.inputs if x in present]
        if missing and not live:
            absent.update(node.outputs)
            continue
        if live:
            present.update(node.outputs)
        if missing and (call := Call.of(node)) and call.target == "aten.add.Tensor" and not call.arguments.named:
            if live[0].type == node.outputs[0].type:
                new[node.outputs[0]] = new[live[0]]
                continue
        new.update({value: full(value.shape, 0, value.dtype) for value in missing})
        edit.copy_nodes([node], new, relocate=True)


class Backward:
    """Runs torch's engine once. A gradient that would pass to another stage is taken out, and a seed goes in.

    `results` begin with those of `tensors`. Each of `stages` comes after those that its gradients go to.
    """

    def __init__(
        self, t: TorchTracer, tensors: list[TracedTensor], leaves: list[TracedTensor], hooked: list[Edge]
    ) -> None:
        self.t = t
        self.results: dict[Edge, Output] = {edge_of(x): Output(x.state.read(), x.state.view.strides) for x in tensors}
        self._numbers = {edge: number for number, edge in enumerate(self.results)}
        self._leaves = {id(leaf): number for number, leaf in enumerate(leaves)}
        # The node that stands for a history from before the call is as good as the leaf behind it.
        self._ends = {twin.history: twin.leaf for twin in t.inputs.twins.values() if twin.history}
        self._stage_of = self._divide([node for node, _ in self.results], [node for node, _ in hooked])
        self.stages = [*dict.fromkeys(self._stage_of.values())][::-1]
        self._sums: dict[BackwardStage, dict[int, TracedTensor]] = {stage: {} for stage in self.stages}
        # The gradients that are wrapper subclasses, with their leaves. Each inner tensor counts as a further leaf.
        self.wrapped: list[tuple[int, Parts]] = []
        self._graph, self._seen = Graph("backward"), 0
        effects, late = len(t.effects), set(t.symbols.late)
        self.noted: list[Noted] = []
        self._noted_seen, t.tape.later = 0, self.noted
        # Each of these values takes the place of a value of the forward graph, for one way of getting at it.
        self.stand_ins: dict[tuple[Value, Access], Value] = {}
        t.tape.may_be_partial, t.tape.forbidden = len(tensors) > 1, []
        _leave_autocast(t)
        with t.inside(self._graph):
            self._run(tensors)
        if len(t.effects) > effects:
            raise Unsupported("changing Python objects in a backward pass outside the call")
        self.own_symbols = t.symbols.late - late | t.symbols.local  # those that it binds
        self.stages = [stage for stage in self.stages if stage.seeds]
        self._ask_ahead()

    def _ask_ahead(self) -> None:
        """Have the forward graph check what this pass assumes of its sizes, while the call can still go another way."""
        for node in self._graph.nodes:
            if node.op is control.check and node.attrs["message"] == control.STEERED and not node.attrs["error"]:
                question = Graph("", nodes=[*ancestors(node.inputs, ()), node])
                names = {symbol.name for symbol in edit.used_symbols(question)}
                if not edit.captured(question) and names.isdisjoint(self.own_symbols):
                    with building(self.t.graph):
                        edit.copy_nodes(question.nodes, {})

    def _divide(self, roots: list[Any], hooked: list[Any]) -> dict[Any, BackwardStage]:
        """The stage of each node, in an order that a backward pass could take."""
        nodes = [node for node in nodes_under(roots) if node not in self._ends and not hasattr(node, "variable")]
        users = Counter(following for node in nodes for following, _ in node.next_functions)
        marks = {node: 1 << number for number, node in enumerate([*roots, *hooked])}
        reach = {node: marks.get(node, 0) for node in nodes}  # a bit for each result that leads to it
        ready, stages, found = [node for node in nodes if not users[node]], dict[int, BackwardStage](), {}
        while ready:
            node = ready.pop()
            found[node] = stages.setdefault(reach[node], BackwardStage())
            for following in (following for following, _ in node.next_functions if following in reach):
                reach[following] |= reach[node]
                users[following] -= 1
                ready += [following] * (not users[following])
        return dict(sorted(found.items(), key=lambda pair: reach[pair[0]].bit_count()))

    def _run(self, tensors: list[TracedTensor]) -> None:
        seeds = [self._seed(edge_of(x), x.state.view) for x in tensors]
        handles = [node.register_hook(functools.partial(self._after, node)) for node in self._stage_of]
        try:
            if leaves := leaves_under(tensors):
                internals.run_backward(tensors, seeds, leaves)
        finally:
            for handle in handles:
                handle.remove()
        strides = {~number: seed.strides for stage in self.stages for number, seed in stage.seeds.items()}
        for stage, sums in self._sums.items():
            for key in [key for key, grad in sums.items() if key >= 0 and is_wrapper(grad)]:
                first = len(self._leaves) + sum(len(parts.tensors) for _, parts in self.wrapped)
                self.wrapped.append((key, parts_of(self.t, sums.pop(key))))
                sums.update(enumerate(self.wrapped[-1][1].tensors, first))
            for key, grad in sums.items():
                stage.grads[key] = Output(grad.state.read(), strides.get(key) or _dense(grad.state.view).strides)

    def _seed(self, edge: Edge, like: View) -> TracedTensor:
        like = _dense(like)
        seed = Value(like.type)
        self._stage_of[edge[0]].seeds[self._numbers[edge]] = Output(seed, like.strides)
        return self.t.recorder.tensor(seed, like)

    def _after(self, node: Any, grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
        stage = self._stage_of[node]
        passed = [x if x is None else self._pass_on(stage, edge, x) for edge, x in zip(node.next_functions, grads)]
        stage.nodes += [new for new in self._graph.nodes[self._seen :] if new.ordered]
        stage.callbacks += [noted.callback for noted in self.noted[self._noted_seen :]]
        stage.forbidden, self.t.tape.forbidden = stage.forbidden + self.t.tape.forbidden, []
        self._seen, self._noted_seen = len(self._graph.nodes), len(self.noted)
        return tuple(passed)

    def _pass_on(self, stage: BackwardStage, edge: Edge, grad: TracedTensor) -> TracedTensor | None:
        """What the engine gets in the place of `grad`."""
        node, seed = edge[0], None
        if self._stage_of.get(node) is stage:
            return grad
        if node not in self._stage_of:
            key = self._leaves.get(id(self._ends[node] if node in self._ends else getattr(node, "variable", None)))
        else:
            if edge not in self.results:
                self._add_result(edge, grad.state.view)
                seed = self._seed(edge, grad.state.view)
            key = ~self._numbers[edge]
        if key is not None:
            sums = self._sums[stage]
            sums[key] = sums[key] + grad if key in sums else grad  # type: ignore[assignment]
        return seed

    def _add_result(self, edge: Edge, like: View) -> None:
        t = self.t
        value, seen = t.tape.values.get(edge, (None, like))
        if value is None or value.type != like.type:
            t.differs_from_autograd = "its results share a view that is changed in place"
            with building(t.graph):
                value, seen = full(like.shape, 0, like.type.dtype), like
        self._numbers[edge], self.results[edge] = len(self.results), Output(value, _dense(seen).strides)

    def stand_in(self, value: Value, access: Access) -> Value:
        return self.stand_ins.setdefault((value, access), Value(value.type, None, value.name))

    def _tell_accesses_apart(self, shared: Collection[Value], outside: Collection[Value]) -> None:
        """Afterwards only views from the forward graph use the `shared` values themselves."""

        def used(value: Value, callback: Callback | None) -> Value:
            if callback and value not in callback.saved and (value in shared or value in outside):
                return self.stand_in(value, Access.LOOSE)
            return self.stand_in(value, Access.ITSELF) if value in shared else value

        callbacks = [noted.callback for noted in self.noted]
        owners = {node: callback for callback in callbacks for node in callback.nodes}
        for node in self._graph.nodes:
            node.inputs = tuple([used(value, owners.get(node)) for value in node.inputs])
        for callback in callbacks:
            callback.operands = [used(value, callback) for value in callback.operands]
            callback.saved = [used(value, callback) for value in callback.saved if value in shared]

    def complete(self, shared: Collection[Value], outside: Collection[Value]) -> None:
        """Give each stage its nodes. A view or a constant that it needs is made again there, and not saved.

        The caller has tensors that hold the `shared` values, and those from `outside` hold theirs as the call ends.
        """
        self._tell_accesses_apart(shared, outside)
        forward = self.t.graph.nodes
        places = {node: number for number, node in enumerate([*forward, *self._graph.nodes])}
        saved = _Saved(set(self._graph.nodes), {result.value for result in self.results.values()})
        for stage in self.stages:
            ends = [*(grad.value for grad in stage.grads.values()), *(x for node in stage.nodes for x in node.inputs)]
            nodes = {*stage.nodes, *ancestors(ends, saved)}
            stage.callbacks = [
                callback
                for callback in (noted.callback for noted in self.noted)
                if callback in stage.callbacks or not nodes.isdisjoint(callback.nodes)  # a region may serve several
            ]
            given = [value for callback in stage.callbacks for value in (*callback.operands, *callback.saved)]
            stage.nodes = sorted({*nodes, *ancestors(given, saved)}, key=places.__getitem__)
            order: dict[Node | Callback, float] = {x: len(forward) + x.start - 0.5 for x in stage.callbacks}
            recorded = {node for callback in stage.callbacks for node in callback.nodes}
            order.update({node: places[node] for node in stage.nodes if node not in recorded})
            stage.steps = sorted(order, key=order.__getitem__)
            whole = Graph("", [Input(seed.value) for seed in stage.seeds.values()], stage.nodes)
            whole.outputs = [*stage.grads.values(), *map(Output, given)]
            stage.saved = edit.captured(whole)


def _leave_autocast(t: TorchTracer) -> None:
    """The backward pass comes after the caller's autocast region. The recording puts these settings back."""
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        t.settings.setdefault((torch.is_autocast_enabled, device), (torch.set_autocast_enabled, True))
        dtype = torch.get_autocast_dtype(device)
        t.settings.setdefault((torch.get_autocast_dtype, device), (torch.set_autocast_dtype, dtype))
        torch.set_autocast_enabled(device, False)


class _Saved:
    """The values that a backward pass does not work out for itself."""

    def __init__(self, backward: Collection[Node], results: Collection[Value]) -> None:
        self.backward, self.results = backward, results

    def __contains__(self, value: Any) -> bool:
        return value.node not in self.backward and (value in self.results or not is_free(value.node))


def _dense(seen: View) -> View:
    strides: Shape = seen.strides if seen.dense else layout.dense(seen.shape)
    return seen._replace(offset=0, strides=strides)
