"""Give a compiled call's results a gradient history whose backward pass is native code too."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from drypoint.capture.autograd.results import BackwardPlan
from drypoint.capture.autograd.stages import BackwardStage
from drypoint.capture.tensors.tape import Callback
from drypoint.execution.autocast import is_changed_by, run_autocasting
from drypoint.execution.callbacks import EXCLUDE, Rerun, has_changed
from drypoint.execution.lacks import is_lack, warn_once
from drypoint.execution.native import Native, RunFailed
from drypoint.host import internals, overrides
from drypoint.host.calls import Diverged
from drypoint.host.dtypes import IN_MEMORY
from drypoint.host.interpreter import ancestors, gradients, run_graph, run_node, run_nodes
from drypoint.ir import edit, sizes
from drypoint.ir import strides as layout
from drypoint.ir.graph import Node, Value
from drypoint.ir.printer import print_graph

_Tensors = Sequence[Any]
_Shortcuts = Callable[[Native], Any]  # gives a function that runs a built graph with no Python in between, or None
_LAYOUT = "compile the code that uses the result as well: a sum or a transpose lays its gradient out differently."
_SETTLE = "leave what those read unchanged between the two passes, and let them leave their `ctx` as it is."
_AUTOCAST = "call `backward()` after leaving `torch.autocast`."
_AGAIN = "a backward pass goes through a compiled call a second time, without retain_graph"


class Link:
    """The backward pass of one recording. A stage's code is generated for each set of results that gets gradients."""

    def __init__(self, recorded: BackwardPlan, forward: Native, make_shortcut: _Shortcuts) -> None:
        self.forward, self._make_shortcut = forward, make_shortcut
        self.natives: dict[str, Native] = {}  # by their text, so that the stages of like layers share one
        self._parts: dict[tuple[int, ...], _Part] = {}
        first = len(recorded.leaves)
        places = {value: at for at, value in enumerate(recorded.values, first + len(recorded.results))}
        self._pick_inputs = _picker([places[value] for value in recorded.inputs.values()])
        for stage in recorded.stages:
            stage.saved.sort(key=recorded.loose.__contains__)
        self._stages = [
            (
                stage,
                _picker([key if key >= 0 else first + ~key for key in stage.grads]),
                _picker([places[value] for value in stage.saved if value not in recorded.loose]),
                _picker([places[value] for value in stage.saved if value in recorded.loose]),
                _picker([first + number for number in stage.seeds]),
            )
            for stage in recorded.stages
        ]

    def __call__(self, recorded: BackwardPlan, tensors: _Tensors, symbols: dict[str, int], found: Any) -> None:
        inputs, was_on = _VersionedInputs(self._pick_inputs(tensors)), torch.is_grad_enabled()
        try:
            internals.set_grad_enabled(True)
            for stage, pick_edges, pick_saved, pick_loose, pick_results in self._stages:
                edges = pick_edges(tensors)
                for_callbacks: Any = (*found, pick_loose(tensors)) if stage.callbacks else None
                share = _Pass(self, recorded, stage, symbols, for_callbacks, (inputs, _Versioned(edges)))
                _apply(
                    (share, pick_saved(tensors), pick_results(tensors)), *edges or [torch.empty(0, requires_grad=True)]
                )
        finally:
            internals.set_grad_enabled(was_on)

    def part(self, recorded: BackwardPlan, stage: BackwardStage, results: tuple[int, ...]) -> "_Part":
        if results not in self._parts:
            graph, keys = stage.part(results)
            saved = edit.captured(graph)
            edit.close(graph, saved)
            for at, value in enumerate(saved, len(results)):
                strides = recorded.strides[value]
                strides = self.forward.output_strides(strides) if isinstance(strides, int) else strides
                graph.inputs[at] = graph.inputs[at]._replace(strides=strides)
                graph.inputs[at].value.name = "saved"
            used = edit.used_symbols(graph)
            graph.symbols = sorted((symbol for symbol in used if symbol.name not in recorded.own_symbols), key=repr)
            native = self.natives.setdefault(print_graph(graph), self.forward.like(graph))
            self._parts[results] = _Part(native, stage, keys, saved, self._make_shortcut)
        return self._parts[results]


class _Part:
    """The code of a stage, given the gradients of some of its results."""

    def __init__(
        self, native: Native, stage: BackwardStage, keys: list[int], saved: list[Value], make: _Shortcuts
    ) -> None:
        self.native, self._make_shortcut, graph = native, make, native.graph
        self._shortcut: Any = None
        self._is_unavailable = False  # whether its code cannot be had on this system
        self._is_changed_by: dict[torch.dtype, bool] = {}  # by the dtype of an autocast
        outputs, places = {key: at for at, key in enumerate(keys)}, {value: at for at, value in enumerate(stage.saved)}
        self.outputs, self._pick = [*map(outputs.get, stage.grads)], _picker([places[value] for value in saved])
        shapes = [
            (value.shape, layout.dense(value.shape) if given is None else given) for value, given, _ in graph.inputs
        ]
        self._dtypes = [IN_MEMORY[port.value.dtype] for port in graph.inputs]
        self._shapes = sizes.evaluator(tuple(size for shape, _ in shapes for size in shape))
        self._strides = sizes.evaluator(tuple(step for _, strides in shapes for step in strides))

    def is_changed_by_autocast(self) -> bool:
        """Whether this thread's autocast, which is on, would have eager compute in other dtypes than the code does."""
        if (dtype := torch.get_autocast_dtype("cpu")) not in self._is_changed_by:
            self._is_changed_by[dtype] = is_changed_by(self.native.graph, dtype)
        return self._is_changed_by[dtype]

    def run(self, tangents: _Tensors, saved: _Tensors, symbols: dict[str, int], autocasts: bool) -> list[Any]:
        inputs = (*[self._spread(x) if x.is_sparse or 0 in x.stride() else x for x in tangents], *self._pick(saved))
        if overrides.overridden_operator() and not autocasts:
            return run_graph(self.native.graph, inputs, dict(symbols))
        if self._shortcut and not autocasts and type(outcome := self._shortcut(None, inputs, symbols)) is tuple:
            return outcome[0]
        shapes, dtypes = tuple([size for x in inputs for size in x.shape]), [x.dtype for x in inputs]
        if (shapes, dtypes) != (self._shapes(symbols), self._dtypes):
            raise RuntimeError("a tensor that a compiled call has saved now has another shape or dtype")
        if autocasts:
            self.native.notes["ran a backward pass on torch's kernels, because autocast was on"] = _AUTOCAST
            return run_graph(self.native.graph, inputs, dict(symbols), run_autocasting)
        if self._is_unavailable or internals.is_intercepted() or not all(map(self.native.can_read, inputs)):
            return run_graph(self.native.graph, inputs, dict(symbols))
        wanted = iter(self._strides(symbols))
        for x in inputs:
            if not layout.same(x.shape, x.stride(), tuple(itertools.islice(wanted, x.dim()))):
                self._note_copy(x)
        try:
            outputs = self.native.run_on(inputs, dict(symbols))
        except RunFailed:
            return run_graph(self.native.graph, inputs, dict(symbols))
        except Exception as error:
            if not is_lack(error):
                raise
            self._is_unavailable = True
            warn_once(error)
            return run_graph(self.native.graph, inputs, dict(symbols))
        self._shortcut = self._shortcut or self._make_shortcut(self.native)
        return outputs

    def _spread(self, tangent: torch.Tensor) -> torch.Tensor:
        """The gradient that a sum gives is one number, expanded."""
        if (spread := (tangent.to_dense() if tangent.is_sparse else tangent.contiguous())) is not tangent:
            self._note_copy(tangent)
        return spread

    def _note_copy(self, tensor: torch.Tensor) -> None:
        axes = f"{tensor.dim()}-dimensional"
        self.native.notes[f"copies a {axes} gradient in its backward pass, because of its strides"] = _LAYOUT


def _picker(places: Sequence[int]) -> Callable[[_Tensors], _Tensors]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda tensors: [tensors[at] for at in places]


class _Versioned:
    """Tensors that are kept for second derivatives. Eager may not save them, so a change is no error until then."""

    def __init__(self, tensors: _Tensors) -> None:
        self._tensors, self._versions = tensors, internals.versions(tensors)

    def unchanged(self) -> _Tensors:
        if internals.versions(self._tensors) != self._versions:
            problem = "a tensor that a compiled call read has been modified by an inplace operation"
            raise RuntimeError(f"{problem}. {EXCLUDE}")
        return self._tensors


class _VersionedInputs(_Versioned):
    """Those of a call. Giving one other `.data` is a change too, which its version does not show."""

    def __init__(self, tensors: _Tensors) -> None:
        super().__init__(tensors)
        self._addresses = [*map(torch.Tensor.data_ptr, tensors)]

    def unchanged(self) -> _Tensors:
        if [*map(torch.Tensor.data_ptr, self._tensors)] != self._addresses:
            problem = (
                "a compiled call has no second derivatives once a tensor that it read has been given other `.data`"
            )
            raise RuntimeError(f"{problem}. {EXCLUDE}")
        return super().unchanged()


@dataclass(slots=True)
class _Pass:
    """One stage of one call. Until autograd frees it, it has `kept` the call's inputs, and its own edges.

    `for_callbacks` has what they read in the recording, the objects that each takes, and the loose tensors.
    """

    link: Link
    recorded: BackwardPlan
    stage: BackwardStage
    symbols: dict[str, int]
    for_callbacks: tuple[Any, Any, _Tensors] | None
    kept: tuple[_Versioned, _Versioned] | None
    contexts: dict[Callback, Any] | None = None  # as `Rerun` has them

    def backward(self, saved: _Tensors, tangents: _Tensors) -> list[Any]:
        present = {number: x for number, x in zip(self.stage.seeds, tangents) if x is not None}
        if not present or not self.stage.grads:
            return [None] * len(self.stage.grads)
        if self.stage.callbacks and self.for_callbacks is None:
            raise RuntimeError(_AGAIN)
        reads, objects, loose = self.for_callbacks or ((), (), ())
        changed = bool(reads) and has_changed(reads)
        if torch.is_grad_enabled():
            return self._differentiably(present, saved, changed)
        needs_python, contexts = changed or (bool(self.stage.callbacks) and self._needs_python(present)), self.contexts
        if not internals.keeps_graph():
            self.kept = self.for_callbacks = self.contexts = None
        saved = (*saved, *loose) if loose else saved
        if not needs_python:
            part = self.link.part(self.recorded, self.stage, tuple(present))
            autocasts = torch.is_autocast_enabled("cpu") and part.is_changed_by_autocast()
            needs_python = autocasts and any(x.nodes for x in self.stage.callbacks)  # they may switch autocast
        if not needs_python:
            try:
                grads = part.run([*present.values()], saved, self.symbols, autocasts)
                return [None if at is None else grads[at] for at in part.outputs]
            except Diverged:  # a tensor that has changed may steer a callback another way
                if not self.stage.callbacks:
                    raise
        self.link.forward.notes[
            "ran a backward pass on torch's kernels, with a custom backward or a checkpoint in Python"
        ] = _SETTLE
        values = dict(
            zip((*(seed.value for seed in self.stage.seeds.values()), *self.stage.saved), (*tangents, *saved))
        )
        rerun = Rerun(self.stage, values, dict(self.symbols), {} if contexts is None else contexts)
        return rerun.gradients(dict(zip(self.recorded.callbacks, objects)))

    def _needs_python(self, present: dict[int, Any]) -> bool:
        """Whether a custom backward gets None where its recording got a tensor, or a `ctx` that it has changed."""
        callbacks = self.stage.callbacks
        if self.contexts is None and internals.keeps_graph() and any(x.changes_context for x in callbacks):
            self.contexts = {}
        is_partial = len(present) < len(self.stage.seeds)
        return self.contexts is not None or (is_partial and any(x.takes_none for x in callbacks))

    def _differentiably(self, present: dict[int, Any], saved: _Tensors, changed: bool) -> list[Any]:
        """With `create_graph`, the forward graph runs again on torch's kernels, for autograd to differentiate."""
        recorded = self.recorded
        if cause := recorded.inexact or (changed and "its backward pass reads something that has changed since"):
            raise RuntimeError(f"a compiled call has no second derivatives if {cause}. {EXCLUDE}")
        if self.kept is None:
            raise RuntimeError(_AGAIN)
        inputs, edges = (tensors.unchanged() for tensors in self.kept)
        values = {value: x.detach() for value, x in zip(recorded.inputs, inputs)}
        aliases = [x.view_as(x) for x in edges]  # so that no gradient goes on beyond an edge
        values.update(
            zip([recorded.leaves[key] if key >= 0 else recorded.results[~key] for key in self.stage.grads], aliases)
        )
        wanted, earlier = [recorded.results[number] for number in present], dict(zip(self.stage.saved, saved))

        def run(node: Node, operands: list[Any], symbols: dict[str, int]) -> Sequence[Any]:
            """What was saved keeps the values that it had, though a weight may have been changed through `.data`."""
            results = run_node(node, operands, symbols)
            for value, result in zip(node.outputs, results):
                if value in earlier and not internals.is_view(result):
                    result.data.copy_(earlier[value].detach())
            return results

        run_nodes(ancestors(wanted, values), values, dict(self.symbols), set(wanted), run)
        return gradients([values[value] for value in wanted], [*present.values()], aliases, create_graph=True)


class CompiledFunction(torch.autograd.Function):
    """It holds neither what is saved nor the results, for autograd alone must decide how long those live."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[_Pass, _Tensors, _Tensors], *edges: torch.Tensor) -> Any:
        ctx.stage, saved, results = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        for at in ctx.stage.stage.behind_reentrant:
            if internals.is_chosen(ctx.next_functions[at][0]):
                problem = "autograd.grad and backward(inputs=...) cannot go through a reentrant checkpoint"
                raise RuntimeError(f"{problem}. Pass use_reentrant=False to the checkpoint.")
        return None, *(ctx.stage.backward(ctx.saved_tensors, tangents) or [None])


_apply = internals.bare_apply(CompiledFunction)
