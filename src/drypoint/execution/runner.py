"""Run an exported program's graph, which has no Python to fall back on."""

from collections.abc import Sequence
from typing import Any

import torch

from drypoint.capture.inference import for_inference
from drypoint.execution.lacks import is_lack, warn
from drypoint.execution.native import Native, RunFailed
from drypoint.host import internals, journal, opaque
from drypoint.host.calls import has_custom_calls, operator
from drypoint.host.interpreter import gradients, run_graph
from drypoint.host.schemas import study
from drypoint.ir import control
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import host_calls
from drypoint.ir.graph import Graph, Node, Value
from drypoint.ir.integers import is_quantised

DETACHING = ("aten.detach.", "aten.detach_.", "aten.detach_copy.")


class Runner:
    """Runs a graph natively where it can, and on torch's kernels otherwise, or to raise eager's error.

    A backward pass runs the graph again on torch's kernels, for autograd to differentiate.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.native = graph, Native(graph)
        self.native_runs = 0
        self._is_unavailable = False  # whether native code could not be built or loaded
        self._is_custom = has_custom_calls(graph.nodes) or any(port.value.dtype is DType.obj for port in graph.inputs)
        targets = {node.attrs["target"] for node in host_calls(graph)}
        self._repeatable = all(target.startswith("aten.") for target in targets)
        self._shapes_only = [target for target in targets if target.startswith(("module.", "function."))]
        self._written = frozenset(at for at, port in enumerate(graph.inputs) if port.value in graph.mutations)
        kept = {port.value: at for at, port in enumerate(graph.inputs) if at not in self._written}
        self._handed_on = [(at, kept[port.value]) for at, port in enumerate(graph.outputs) if port.value in kept]
        self._is_quantised = is_quantised(graph)
        self._tracked: dict[tuple[int, ...], set[Value]] = {}

    def __call__(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        """The outputs. Inputs that the graph changes are overwritten, unless it raises.

        An input that is handed on unchanged is itself among the outputs, as in eager.
        """
        outputs = self._outputs_of(inputs, sizes)
        for number, at in self._handed_on:
            outputs[number] = inputs[at]
        return outputs

    def _outputs_of(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        if self._shapes_only:
            raise RuntimeError(f"the program cannot run: it has only the shape of {min(self._shapes_only)}")
        if self._is_quantised and torch.is_grad_enabled():
            return for_inference(self._run_journalled, inputs, sizes)
        if not torch.is_grad_enabled() or not self._repeatable or internals.is_intercepted():
            return self._run_journalled(inputs, sizes)
        needing = tuple([at for at, x in enumerate(inputs) if getattr(x, "requires_grad", False)])
        if not needing:
            return self._run_journalled(inputs, sizes)
        tracked = self._reached(needing)
        if any(at in self._written and not inputs[at].is_leaf for at in needing) or any(
            self.graph.mutations[self.graph.inputs[at].value] in tracked for at in self._written.difference(needing)
        ):
            return self.interpret(inputs, sizes)  # an input's own history changes
        if tracked.isdisjoint(port.value for port in self.graph.outputs):
            with torch.no_grad():
                return self._run_journalled(inputs, sizes)
        return list(_Recomputed.apply(self, tracked, sizes, *inputs))

    def _reached(self, needing: tuple[int, ...]) -> set[Value]:
        """The values that get a gradient history from those inputs."""
        if needing not in self._tracked:
            tracked = self._tracked[needing] = {self.graph.inputs[at].value for at in needing}
            for node in self.graph.nodes:
                if not tracked.isdisjoint(_read_by(node)):
                    tracked.update(value for value in _differentiable(node) if value.dtype.kind in "fhx")
        return self._tracked[needing]

    def _run_journalled(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        if not self._is_custom:
            return self._run(inputs, sizes)
        graph, log = self.graph, journal.Journal()
        given = [opaque.handle(x) if port.value.dtype is DType.obj else x for x, port in zip(inputs, graph.inputs)]
        outputs = journal.under(log, self._run, given, sizes)
        return [opaque.content(x) if port.value.dtype is DType.obj else x for x, port in zip(outputs, graph.outputs)]

    def _run(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not (tracked or self._is_unavailable or internals.is_intercepted()) and all(x.is_cpu for x in inputs):
            try:
                outputs = self.native.run_on(inputs, dict(sizes))
                self.native_runs += 1
                return outputs
            except RunFailed as failure:
                if failure.check and not failure.check.error:  # a lowering gives way to torch's own operator
                    return self.interpret(inputs, sizes)
                if isinstance(failure.error, MemoryError):  # torch needs less, or raises its own error
                    journal.restart()
                    return self.interpret(inputs, sizes)
                if failure.check:
                    journal.restart()
                    with torch.no_grad():
                        run_graph(self.graph, inputs, dict(sizes))
                raise (failure.error or RuntimeError(str(failure))) from None
            except Exception as error:
                if self.native.is_built or not is_lack(error):
                    raise
                self._is_unavailable = True
                warn(f"the program runs on torch's kernels, because its native code cannot be used here: {error}")
        return self.interpret(inputs, sizes)

    def interpret(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        graph = self.graph
        given = [x.clone() if port.value in graph.mutations else x for x, port in zip(inputs, graph.inputs)]
        results = run_graph(graph, given, dict(sizes))
        targets = {port.value: x for x, port in zip(inputs, graph.inputs)}
        for value, new in zip(graph.mutations, results[len(graph.outputs) :]):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not targets[value].is_leaf):
                targets[value].copy_(new)
        return results[: len(graph.outputs)]


def _differentiable(node: Node) -> Sequence[Value]:
    """The results to which it hands on a gradient history."""
    if node.op is control.custom_backward and not node.attrs["backward"].outputs:
        return ()
    if (call := Call.of(node)) is None:
        return node.outputs
    if call.no_grad or call.target.startswith(DETACHING):
        return ()
    if call.arguments.written and call.is_aten and 0 not in study(operator(call.target)).written:
        return node.outputs[len(call.arguments.written) :]  # what it updates on the side, such as running statistics
    return node.outputs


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
        outputs = run._run_journalled(inputs, sizes)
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
        found = iter(gradients(outputs, tangents, [x for x, need in zip(inputs, needs) if need], create_graph=again))
        return None, None, None, *(next(found) if need else None for need in needs)
