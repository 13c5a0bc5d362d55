"""Run a stage of a backward pass on torch's kernels, with the program's Python in the place of its recordings."""

from collections.abc import Sequence
from typing import Any

import torch

from drypoint.capture.autograd.stages import BackwardStage
from drypoint.capture.tensors.tape import Callback
from drypoint.execution.autocast import run_autocasting
from drypoint.execution.host_steps import evaluated
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.interpreter import ancestors
from drypoint.ir.graph import Node, Value
from drypoint.pytrace.kinds import is_unchanged

EXCLUDE = "Exclude the call from compilation with drypoint.disable."


def has_changed(reads: Sequence[tuple[Any, Any, tuple[Any, ...]]]) -> bool:
    """Each of `reads` is a value, and the function and the arguments that gave it at the forward pass."""
    try:
        return not all(is_unchanged(read(*operands), then) for then, read, operands in reads)
    except Exception:  # what it was read from has gone
        return True


class Rerun:
    """One such run. In `values`, None is a gradient that is absent.

    `contexts` has the `ctx` that each custom backward was left with by an earlier run for the same forward pass.
    """

    def __init__(
        self, stage: BackwardStage, values: dict[Value, Any], symbols: dict[str, int], contexts: dict[Callback, Any]
    ) -> None:
        self.stage, self.values, self.symbols, self.contexts = stage, values, symbols, contexts
        self._gradients = {seed.value for seed in stage.seeds.values()}  # and all that they lead to

    def gradients(self, objects: dict[Callback, Sequence[Any]]) -> list[Any]:
        for step in self.stage.steps:
            if isinstance(step, Callback):
                self._call(step, objects[step])
            else:
                self._evaluate(step.inputs)
                self._run(step)
        return self._evaluate([grad.value for grad in self.stage.grads.values()])

    def _evaluate(self, wanted: Sequence[Value]) -> list[Any]:
        for node in ancestors(wanted, self.values):
            self._run(node)
        return [self.values[value] for value in wanted]

    def _is_absent(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Whether there are gradients among `inputs`, and all are absent. Then so are the `outputs`."""
        gradients = [self.values[value] for value in inputs if value in self._gradients]
        if gradients:
            self._gradients.update(outputs)
        if not gradients or any(x is not None for x in gradients):
            return False
        self.values.update(dict.fromkeys(outputs))
        return True

    def _filled(self, value: Value) -> torch.Tensor:
        tensor = self.values[value]
        return (
            torch.zeros(evaluated(value.shape, self.symbols), dtype=TO_TORCH[value.dtype]) if tensor is None else tensor
        )

    def _run(self, node: Node) -> None:
        if not self._is_absent(node.inputs, node.outputs):
            self.values.update(
                zip(node.outputs, run_autocasting(node, [*map(self._filled, node.inputs)], self.symbols))
            )

    def _call(self, callback: Callback, objects: Sequence[Any]) -> None:
        problem = f"{callback.name} reads something that has changed since the compiled forward pass"
        if callback.arguments is None:
            raise RuntimeError(f"{problem}, and it cannot be run again in Python. {EXCLUDE}")
        tensors = self._evaluate(callback.operands)
        if self._is_absent(callback.operands, [value for value in callback.results if value is not None]):
            return
        first, *rest = callback.arguments(
            objects, tensors if callback.takes_none else [*map(self._filled, callback.operands)]
        )
        if callback.changes_context:
            first = self.contexts.setdefault(callback, first)
        results = callback.function(first, *rest)
        if len(results) < len(callback.results):
            raise RuntimeError(f"{problem}, and now gives fewer tensors. {EXCLUDE}")
        for value, result in zip(callback.results, results):
            if value is not None:
                self.values[value] = None if result is None else self._fitted(result, value, problem)
            elif result is not None:
                raise RuntimeError(f"{problem}, and now gives a gradient where it gave None. {EXCLUDE}")

    def _fitted(self, result: torch.Tensor, value: Value, problem: str) -> torch.Tensor:
        if result.shape != evaluated(value.shape, self.symbols):
            raise RuntimeError(f"{problem}, and now gives a tensor of another shape. {EXCLUDE}")
        return result.detach().to(TO_TORCH[value.dtype])
