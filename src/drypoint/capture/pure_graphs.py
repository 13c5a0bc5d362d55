"""Record a call that transforms of `torch.func` are around, as a graph that can be run under any of them.

The transforms are set aside, and their wrappers are taken for plain tensors. The graph must be a pure function of its
inputs, made of torch's operators. It has fixed sizes, and is never given to the back end itself.
"""

from __future__ import annotations

from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.outputs import Finisher, Recording
from drypoint.capture.recording import BUDGET, RESTARTS, Refused, attempt, parameter_names, run_program
from drypoint.capture.symbolic.numbers import Numbers
from drypoint.capture.symbolic.symbols import Knowledge, Symbols
from drypoint.capture.tensors.inputs import Inputs
from drypoint.capture.tensors.memory import Storage, TracedTensor, View
from drypoint.capture.tensors.policy import Policy
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.calls import is_operator
from drypoint.host.equivalents import EQUIVALENTS
from drypoint.host.nested import tensors_in
from drypoint.host.schemas import changed_arguments, study
from drypoint.ir import strides as layout
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Node, Value
from drypoint.ir.sizes import hint
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source
from drypoint.system import collector

_UNTRACKED = "a change in place that autograd does not follow"


class _Inputs(Inputs):
    """A wrapper has no memory to look at, or to write to."""

    def given(self, value: Value) -> torch.Tensor:
        raise Unsupported("Python's use of a tensor's value", Category.DATA_DEPENDENT)

    def generator(self, generator: torch.Generator | None) -> TracedTensor:
        raise Unsupported("drawing random numbers", Category.RANDOM)

    def _storage(self, real: torch.Tensor, seen: View, name: str | Source) -> Storage:
        storage = super()._storage(real, seen, name)
        self.ports[storage.value].address = Source("True")
        return storage

    def separate(self, written: set[Storage]) -> None:
        if written:
            raise Unsupported("changing a tensor from outside the call")


class _Policy(Policy):
    is_under_transforms = True

    def make_parts(self) -> None:
        self.symbols, self.inputs = Symbols(self.tracer, self.knowledge), _Inputs(self.tracer)
        self.numbers = Numbers(self.tracer, self.symbols, self.inputs, self)

    def watch_history(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The graph has one history for a piece of memory, so all that write to it or see a write must share that."""
        t = self.tracer
        if study(op).name.startswith("as_strided"):  # what it reads depends on where a batch lies
            raise Unsupported("as_strided", Category.RAW_MEMORY)
        if torch.is_grad_enabled() and not t.differentiable:
            raise Unsupported("turning gradients on", Category.MODE)
        if t.hides_gradients() and [*tensors_in(changed_arguments(op, args, kwargs))]:
            raise Unsupported(_UNTRACKED, Category.AUTOGRAD)
        if op is torch.ops.aten.detach.default or (t.hides_gradients() and study(op).is_view):
            if type(args[0]) is TracedTensor:
                args[0].state.storage.before_write.append(_refuse_write)
        return NotImplemented


def _refuse_write() -> None:
    raise Unsupported(_UNTRACKED, Category.AUTOGRAD)


class _Finisher(Finisher):
    """Each result is an output. The transforms give those their history."""

    def _place(self, storage: Storage, tensors: list[TracedTensor]) -> None:
        if storage.outside is not None or (tensors[1:] and _overlap(storage, tensors)):
            raise Unsupported("letting out a view of an input or of another result", Category.ALIASING)
        for x in tensors:
            self.sources[id(x)] = self._dressed(x, self.output(x.state.read(), x.state.view.strides))


def _overlap(storage: Storage, tensors: list[TracedTensor]) -> bool:
    """Whether two of these views of `storage` may have an element in common."""
    views: list[Any] = [x.state.view for x in tensors]
    if any(seen.dtype is not storage.base.dtype for seen in views):
        return True

    def count() -> bool:
        taken = torch.zeros(hint(layout.span(storage.base.shape, storage.base.strides)), dtype=torch.bool)
        for seen in views:
            if (part := taken.as_strided(seen.shape, seen.strides, seen.offset)).any():
                return True
            part.fill_(True)
        return False

    return internals.without_mode(count)


def _is_repeatable(node: Node) -> bool:
    if (call := Call.of(node)) is None:
        return node.op in EQUIVALENTS
    return call.is_aten and is_operator(call.target) and not call.arguments.scalars


@collector.paused()
def record_pure(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Recording | Refused:
    """The tensors that the graph takes are the `owners` of what the guards give."""
    knowledge, names, inference = Knowledge(static=True), parameter_names(function), torch.is_inference_mode_enabled()

    def work() -> Recording:
        recording = _Finisher(tracer, inference).finish(run_program(tracer, function, args, kwargs, names), False)
        if tracer.symbols.late or not all(map(_is_repeatable, recording.graph.nodes)):
            raise Unsupported("an operator whose sizes or checks depend on data")
        return recording

    for _ in range(RESTARTS):
        tracer = TorchTracer(Graph(name), policy := _Policy(knowledge))
        tracer.budget, tracer.recorder.intercept = BUDGET, policy.watch_history
        try:
            outcome, learned = internals.without_transforms(attempt, tracer, work), tracer.symbols.learned
        finally:
            tracer.close()
        if isinstance(outcome, Recording) or not learned:
            break
    return outcome
