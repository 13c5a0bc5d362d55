"""Run a graph that has no Python to fall back on."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from drypoint.execution.lacks import is_lack
from drypoint.execution.native import Native, RunFailed
from drypoint.host import internals, journal, opaque
from drypoint.host.calls import has_custom_calls
from drypoint.host.interpreter import run_graph
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph


class Runner:
    """Natively where it can. torch's kernels run the graph where gradients are needed, or to raise eager's error."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.native = graph, Native(graph)
        self.native_runs = 0
        self._is_unavailable = False  # whether native code could not be built or loaded
        self._is_custom = has_custom_calls(graph.nodes) or any(port.value.dtype is DType.obj for port in graph.inputs)

    def __call__(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        """The outputs. Inputs that the graph changes are overwritten, unless it raises."""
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
                cause = f"the program runs on torch's kernels, because its native code cannot be used here: {error}"
                warnings.warn(f"drypoint: {cause}", RuntimeWarning, stacklevel=2)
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
