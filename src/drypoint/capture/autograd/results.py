"""Work out the gradient history of the results that a call lets out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from drypoint._errors import Category
from drypoint.capture.autograd import accumulators, subclasses
from drypoint.capture.autograd.spent import give_failing_history
from drypoint.capture.autograd.stages import Access, Backward, BackwardStage
from drypoint.capture.tensors.inputs import InputTensor
from drypoint.capture.tensors.memory import Storage, TracedTensor, is_wrapper
from drypoint.capture.tensors.tape import Callback, leaves_under, nodes_under
from drypoint.capture.tracer import TorchTracer
from drypoint.ir import edit, sizes
from drypoint.ir.graph import Graph, Value
from drypoint.ir.sizes import Shape, Size
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.replay import Replay
from drypoint.pytrace.sources import MISSING, Source, items

# What autograd says of a history that cannot be followed. Eager would say so only when a gradient is asked for.
_LATER_ERRORS = ("a second time", "modified by an inplace operation", "is not implemented", "no autograd formula")


@dataclass
class BackwardPlan:
    """What it takes to give a call's results their gradient history.

    `link(self, tensors, sizes, found)` does so. `tensors` are the leaves, then the results, then one for each of
    `values`. `found` is None, or what the `callbacks` have read and the objects that each of them takes.
    """

    stages: list[BackwardStage]
    leaves: list[Value]
    results: list[Value]
    values: list[Value]
    strides: dict[Value, Shape | int | None]  # of `values`; an int is the number of an output of the forward graph
    inputs: dict[Value, Value]  # the forward graph's inputs that the results come from, and which of `values` each is
    loose: set[Value]  # those of `values` that may be changed in place before the backward pass
    callbacks: list[Callback]
    own_symbols: set[str]  # those that the backward pass binds
    inexact: str  # why differentiating the forward graph would not give eager's second derivatives
    link: Any = None


def _link(differentiable: BackwardPlan, tensors: Any, names: tuple[str, ...], values: Any, found: Any) -> None:
    differentiable.link(differentiable, tensors, dict(zip(names, values)), found)


class Outputs(Protocol):
    """The outputs of a recording that is being closed. `Finisher` has the details."""

    t: TorchTracer
    replay: Replay
    sources: dict[int, Source]
    first: list[Source]
    tracked: list[tuple[TracedTensor, Source]]
    output_numbers: dict[Value, int]
    views: dict[Value, Value]
    lets_out: Callable[[Any], bool]

    def output(self, value: Value, strides: Shape | None) -> Source: ...

    def size(self, size: Size) -> Any: ...


class Differentiator:
    """The hooks that the call has made leave its own tensors, and go on the real ones that stand for them."""

    def __init__(self, finisher: Outputs) -> None:
        self.finisher, self.t = finisher, finisher.t
        self._error = ""  # of the latest backward pass to fail
        self._spent: list[tuple[TracedTensor, Source, str]] = []  # results whose history raises, with its message
        self._changed: dict[Value, tuple[Any, Shape]] = {}  # tensors from outside and their strides, by new contents
        for hook in self.t.tape.hooks:
            hook.handle.remove()
        self._hooks = [hook for hook in self.t.tape.hooks if not hook.spent]

    def outliving(self) -> list[Any]:
        """What a backward pass after the call may need: hooks, and the leaves that have one."""
        return [(hook.function, hook.tensor if hook.edge[0] is None else None) for hook in self._hooks]

    def run(self, tensors: list[TracedTensor], twins: list[InputTensor], written: set[Storage]) -> BackwardPlan | None:
        finisher = self.finisher
        for hook in self._hooks:
            if hook.edge[0] is None:
                self._register(finisher.sources[id(hook.tensor)], hook.function)
        reals = {id(twin.leaf): twin.real for twin in twins}
        plan = self._plan(twins, reals, written)
        self._link_spent(reals)
        return plan

    def _leaves(self, results: list[TracedTensor], reals: dict[int, Any]) -> list[TracedTensor]:
        """Those under `results` that the caller has. `reals` has the ones from outside, by the ids of their twins."""
        let_out = self.finisher.sources
        return [x for x in leaves_under(results) if x.requires_grad and (id(x) in reals or id(x) in let_out)]

    def _source_of(self, leaf: TracedTensor, reals: dict[int, Any]) -> Any:
        return self.finisher.sources.get(id(leaf)) or self.finisher.replay.build(reals[id(leaf)])

    def _plan(self, twins: list[InputTensor], reals: dict[int, Any], written: set[Storage]) -> BackwardPlan | None:
        finisher = self.finisher
        if finisher.tracked:
            self._note_changed(twins)
        while finisher.tracked:
            results = [x for x, _ in finisher.tracked]
            leaves = self._leaves(results, reals)
            if backward := self._try_backward(results, leaves):
                for leaf in (x for x in leaves if id(x) in reals):
                    accumulators.guard_gradient_dtype(self.t, reals[id(leaf)])
                starts = [self._source_of(x, reals) for x in leaves]
                for number, parts in backward.wrapped:
                    starts += subclasses.carriers(finisher.replay, finisher.size, starts[number], parts)
                    leaves += parts.tensors
                moved = written | {twin.storage for twin in twins if twin.tensor.state.storage is not twin.storage}
                return self._describe(backward, leaves, starts, moved)
            self._drop_spent()
        return None

    def _note_changed(self, twins: list[InputTensor]) -> None:
        """Eager saves the very tensor that the call has written to or given other `.data`, and sees later changes."""
        t = self.t
        for old, new in t.graph.mutations.items():
            if new.node and (storage := t.inputs.ports[old].storage):
                self._changed[new] = t.inputs.ports[old].real, storage.base.strides
                storage.epoch += 1  # so that its views are read anew, from those contents
        for twin in twins:
            if (state := twin.tensor.state).storage is not twin.storage and not is_wrapper(twin.tensor):
                own = t.value(twin.tensor.detach().clone())  # a value that the source of the `.data` does not have
                state.value, state.epoch = own, state.storage.epoch
                self._changed[own] = twin.real, state.view.strides

    def _register(self, tensor: Source, hook: Any) -> None:
        function = self.finisher.replay.build(hook)
        self.finisher.first.append(Source("{0}({1}, {2})", torch.Tensor.register_hook, tensor, function))

    def _describe(
        self, backward: Backward, leaves: list[TracedTensor], starts: list[Any], moved: set[Storage]
    ) -> BackwardPlan:
        """`starts` are the sources of the leaves. The storages that have `moved` no longer hold what the graph read."""
        t, finisher = self.t, self.finisher
        if any(map(finisher.lets_out, t.tape.private)):
            raise Unsupported(
                "a gradient history with a custom backward that reads an object which the call lets out",
                Category.AUTOGRAD,
            )
        ports = [port for port in t.inputs.ports.values() if port.storage]
        shared = {port.value for port in ports if port.storage not in moved} | {*finisher.output_numbers}
        outside = {port.storage.value: port for port in ports if port.storage}
        shared.update(self._changed)
        backward.complete(shared, outside)
        for stage in backward.stages:  # autograd must notice a change to any result that has the memory of a saved one
            alike = [finisher.views.get(value, value) for value in (*stage.saved, *stage.forbidden)]
            stage.saved = [*dict.fromkeys([*stage.saved, *filter(shared.__contains__, alike)])]
        if any(hook.spent and hook.edge in backward.results for hook in t.tape.hooks):
            raise Unsupported("a hook that runs in backward passes both inside and outside the call", Category.HOOK)
        if any(map(is_wrapper, leaves)):
            t.differs_from_autograd = subclasses.INEXACT
        elif any(x.state.storage in moved or x.state.storage.epoch for x in leaves):
            t.differs_from_autograd = "a tensor that needs a gradient is changed in place"
        results = [result.value for result in backward.results.values()]
        sources = [source for _, source in finisher.tracked]
        sources += [finisher.output(*hidden[:2]) for hidden in [*backward.results.values()][len(sources) :]]
        needed = edit.needed_for(t.graph.nodes, results, lambda node: False)
        inputs = [value for value in (*results, *(x for node in needed for x in node.inputs)) if value.node is None]
        itself = {value: backward.stand_in(value, Access.ITSELF) if value in shared else value for value in inputs}
        # Autograd itself saves a stage's own result as a view.
        viewed = {x for s in backward.stages for x in shared.intersection(s.saved) - {results[at] for at in s.seeds}}
        meanings = {stand_in: key for key, stand_in in backward.stand_ins.items()}
        kept: dict[Value, tuple[Source, Shape | int]] = {}
        for key in (*(x for stage in backward.stages for x in stage.saved), *itself.values()):
            value, access = meanings.get(key, (key, Access.VIEW if key in viewed else Access.ITSELF))
            if access is Access.LOOSE and (port := outside.get(value)) and port.storage:
                kept[key] = finisher.replay.build(port.real), port.storage.base.strides
            else:
                source, strides = self._keep(value, moved)
                kept[key] = source if access is Access.ITSELF else Source("{0}.detach()", source), strides
        described = BackwardPlan(
            backward.stages,
            [*map(_start_of, leaves)],
            results,
            [*kept],
            {value: strides for value, (_, strides) in kept.items()},
            itself,
            {stand_in for stand_in, (_, access) in meanings.items() if access is Access.LOOSE},
            [noted.callback for noted in backward.noted],
            backward.own_symbols,
            t.differs_from_autograd or ("" if t.differentiable else "it is made with gradients off"),
        )
        symbols = _symbols(described, needed)
        operands = items([*starts, *sources, *(source for source, _ in kept.values())])
        names, numbers = tuple(x.name for x in symbols), items([finisher.size(sizes.of(x)) for x in symbols])
        found = self._found_by_callbacks(backward) if backward.noted else None
        finisher.first.append(Source("{0}({1}, {2}, {3}, {4}, {5})", _link, described, operands, names, numbers, found))
        by_edge = dict(zip(backward.results, sources))
        for hook in self._hooks:
            if hook.edge in by_edge:
                self._register(by_edge[hook.edge], hook.function)
        return described

    def _found_by_callbacks(self, backward: Backward) -> Source:
        replay, reads = self.finisher.replay, []
        for value, reader, operands in {x.place: x for noted in backward.noted for x in noted.reads}.values():
            reads.append(items([value if value is MISSING else replay.build(value), reader, replay.build(operands)]))
        return items([items(reads), items([items([*map(replay.want, noted.sources)]) for noted in backward.noted])])

    def _keep(self, value: Value, moved: set[Storage]) -> tuple[Source, Shape | int]:
        """A tensor that holds `value` after the call, and its strides as `BackwardPlan` has them."""
        finisher, port = self.finisher, self.t.inputs.ports.get(value)
        if port and port.storage and port.storage not in moved:
            return finisher.replay.build(port.real), port.storage.base.strides
        if value in self._changed:
            real, strides = self._changed[value]
            return finisher.replay.build(real), strides
        if value not in finisher.output_numbers:
            finisher.output(value, None)
        return Source("outputs[{0}]", finisher.output_numbers[value]), finisher.output_numbers[value]

    def _try_backward(self, results: list[TracedTensor], leaves: list[TracedTensor]) -> Backward | None:
        try:
            return Backward(self.t, results, leaves, [hook.edge for hook in self.t.tape.hooks])
        except RuntimeError as error:
            if not any(text in str(error) for text in _LATER_ERRORS):
                self.t.symbols.fix_all(tuple(edit.used_symbols(self.t.graph)))
                raise Unsupported(f"a backward pass that raises ({error})", Category.RAISES) from None
            self._error = str(error)
            return None

    def _drop_spent(self) -> None:
        """Set aside the results whose history cannot be followed."""
        finisher, count = self.finisher, len(self.finisher.tracked)
        for x, source in list(finisher.tracked):
            if count == 1 or self._try_backward([x], []) is None:
                finisher.tracked = [pair for pair in finisher.tracked if pair[0] is not x]
                self._spent.append((x, source, self._error))
        if len(finisher.tracked) == count:
            raise Unsupported(f"a backward pass that raises ({self._error})", Category.RAISES)

    def _link_spent(self, reals: dict[int, Any]) -> None:
        """Each gets a history that raises as eager's would, and that leads to the same leaves and other results."""
        finisher, earlier = self.finisher, list(self.finisher.tracked)
        histories = {id(x): {*nodes_under([x.grad_fn])} for x, _, _ in self._spent}
        for x, source, message in sorted(self._spent, key=lambda spent: len(histories[id(spent[0])])):
            ends = [self._source_of(leaf, reals) for leaf in self._leaves([x], reals)]
            ends += [found for other, found in earlier if other.grad_fn in histories[id(x)]]
            finisher.first.append(Source("{0}({1}, {2}, {3})", give_failing_history, source, message, items(ends)))
            earlier.append((x, source))


def _start_of(leaf: TracedTensor) -> Value:
    if is_wrapper(leaf):
        return Value(leaf.state.view.type)
    return leaf.state.read() if leaf.state.outside is None else leaf.state.storage.value


def _symbols(described: BackwardPlan, forward: list[Any]) -> list[sizes.Symbol]:
    """Those that the stages need from the call, and that the nodes `forward` do."""
    stages = described.stages
    used = edit.used_symbols(Graph("", nodes=[*forward, *(node for stage in stages for node in stage.nodes)]))
    layouts = [end.strides for stage in stages for end in (*stage.seeds.values(), *stage.grads.values())]
    layouts += [strides for strides in described.strides.values() if type(strides) is tuple]
    used.update(sizes.symbols((*layouts, *(value.shape for value in described.results + described.values))))
    return sorted((symbol for symbol in used if symbol.name not in described.own_symbols), key=repr)
