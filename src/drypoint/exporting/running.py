"""Run a program's graph on tensors: natively, also where its results need gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from drypoint._errors import InputError
from drypoint.capture.inference import for_inference
from drypoint.execution import runner
from drypoint.host import internals
from drypoint.host.generators import Loan
from drypoint.host.interpreter import run_graph
from drypoint.host.tensors import apart, extent_of, generator_state, set_generator_state
from drypoint.ir import control
from drypoint.ir.edit import host_calls
from drypoint.ir.graph import Graph, Node, Value
from drypoint.ir.integers import is_quantised
from drypoint.pytrace.streams import is_alone

DETACHING = ("aten.detach.", "aten.detach_.", "aten.detach_copy.")


def random_state() -> torch.Tensor:
    return generator_state(torch.default_generator)


def take_random_state() -> torch.Tensor:
    """The state of torch's generator. Until it is set again, other threads draw from an unrelated stream."""
    state = random_state()
    if not is_alone():
        Loan(torch.default_generator).take(state)
    return state


def set_random_state(state: torch.Tensor) -> None:
    set_generator_state(torch.default_generator, state)


@contextlib.contextmanager
def borrowed_random_state() -> Iterator[torch.Tensor]:
    """The state of torch's generator, for the block to change in place. No other thread draws the same numbers."""
    state = random_state()
    if is_alone():
        yield state
        set_random_state(state)
        return
    loan = Loan(torch.default_generator)
    loan.take(state)
    try:
        yield state
    except BaseException:
        loan.give_back()
        raise
    loan.keep()


class Runner(runner.Runner):
    """A backward pass runs the graph again on torch's kernels, for autograd to differentiate."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        targets = {node.attrs["target"] for node in host_calls(graph)}
        self._repeatable = all(target.startswith("aten.") for target in targets)
        self._shapes_only = [target for target in targets if target.startswith(("module.", "function."))]
        self._written = frozenset(at for at, port in enumerate(graph.inputs) if port.value in graph.mutations)
        kept = {port.value: at for at, port in enumerate(graph.inputs) if at not in self._written}
        self._handed_on = [(at, kept[port.value]) for at, port in enumerate(graph.outputs) if port.value in kept]
        self._is_quantised = is_quantised(graph)
        self._tracked: dict[tuple[int, ...], set[Value]] = {}

    def __call__(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        """An input that is handed on unchanged is itself among the outputs, as in eager."""
        outputs = self._outputs_of(inputs, sizes)
        for number, at in self._handed_on:
            outputs[number] = inputs[at]
        return outputs

    def _outputs_of(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        if self._shapes_only:
            raise RuntimeError(f"the program cannot run: it has only the shape of {min(self._shapes_only)}")
        if self._is_quantised and torch.is_grad_enabled():
            return for_inference(super().__call__, inputs, sizes)
        if not torch.is_grad_enabled() or not self._repeatable or internals.is_intercepted():
            return super().__call__(inputs, sizes)
        needing = tuple([at for at, x in enumerate(inputs) if getattr(x, "requires_grad", False)])
        if not needing:
            return super().__call__(inputs, sizes)
        tracked = self._reached(needing)
        if any(at in self._written and not inputs[at].is_leaf for at in needing) or any(
            self.graph.mutations[self.graph.inputs[at].value] in tracked for at in self._written.difference(needing)
        ):
            return self.interpret(inputs, sizes)  # an input's own history changes
        if tracked.isdisjoint(port.value for port in self.graph.outputs):
            with torch.no_grad():
                return super().__call__(inputs, sizes)
        return list(_Recomputed.apply(self, tracked, sizes, *inputs))

    def _reached(self, needing: tuple[int, ...]) -> set[Value]:
        """The values that get a gradient history from those inputs."""
        if needing not in self._tracked:
            tracked = self._tracked[needing] = {self.graph.inputs[at].value for at in needing}
            for node in self.graph.nodes:
                cut = node.attrs.get("no_grad") or node.attrs.get("target", "").startswith(DETACHING)
                if node.op is control.custom_backward and not node.attrs["backward"].outputs:
                    continue
                if not cut and not tracked.isdisjoint(_read_by(node)):
                    tracked.update(value for value in node.outputs if value.dtype.kind in "fhx")
        return self._tracked[needing]


def _read_by(node: Node) -> Sequence[Value]:
    """Its operands, without those that only give it a shape."""
    if node.op is not control.call or not (body := node.attrs.get("body")):
        return node.inputs
    used = {*body.results(), *(value for inner in body.nodes for value in inner.inputs)}
    return [value for value, port in zip(node.inputs, body.inputs) if port.value in used]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Runner, tracked: set[Value], sizes: dict[str, int], *inputs: Any) -> Any:
        saved = [x.clone() if at in run._written else x for at, x in enumerate(inputs)]
        outputs = runner.Runner.__call__(run, inputs, sizes)
        ctx.graph, ctx.sizes = run.graph, sizes
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in saved])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x, port in zip(outputs, run.graph.outputs) if port.value not in tracked])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        again, needs = torch.is_grad_enabled(), ctx.needs_input_grad[3:]
        with torch.enable_grad():
            inputs = [
                (x.view_as(x) if x.requires_grad else x.detach().requires_grad_()) if need else x
                for x, need in zip(ctx.saved_tensors, needs)
            ]
            outputs = run_graph(ctx.graph, inputs, dict(ctx.sizes))
        pairs = [(x, tangent) for x, tangent in zip(outputs, tangents) if tangent is not None and x.requires_grad]
        if not pairs:
            return (None,) * (3 + len(needs))
        wanted, (results, given) = [x for x, need in zip(inputs, needs) if need], zip(*pairs)
        found = iter(torch.autograd.grad(results, wanted, given, create_graph=again, allow_unused=True))
        return None, None, None, *(next(found) if need else None for need in needs)


def require_apart(tensors: Sequence[Any], written: frozenset[int], names: Sequence[str]) -> None:
    """The graph takes its inputs to be distinct."""
    spans = [extent_of(x) if torch.is_tensor(x) else 0 for x in tensors]
    if not apart([x.data_ptr() if size else 0 for x, size in zip(tensors, spans)], spans, written):
        changed = " and ".join(names[at] for at in sorted(written))
        raise InputError(f"{changed}: the program changes it in place, so it may not share memory with another input")
