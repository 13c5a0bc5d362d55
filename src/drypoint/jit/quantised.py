"""The dispatcher of a callable that has a `precision`. Its calls run quantised from the first on."""

import dataclasses
from collections.abc import Callable
from typing import Any

from drypoint.capture.inference import InferenceOnly, for_inference
from drypoint.capture.recording import Options, Recording, Refused
from drypoint.execution.precision import Quantiser
from drypoint.jit.cache import Invocation
from drypoint.jit.dispatcher import Dispatcher
from drypoint.jit.graph_breaks import Family


class QuantisedDispatcher(Dispatcher):
    runs_at_once = True

    def __init__(self, name: str, options: Options, quantiser: Quantiser, family: Family | None = None) -> None:
        self.quantiser = quantiser
        super().__init__(name, options, family)

    def reset(self) -> None:
        super().reset()
        if self._root is None:
            self.quantiser.forget()

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return for_inference(super().__call__, function, args, kwargs)

    def _new_family(self) -> Family:
        options, quantiser = self.options, self.quantiser
        return Family(lambda name, family: QuantisedDispatcher(name, options, quantiser, family), patient=False)

    def _record(self, call: Invocation, is_late: Callable[[], bool] = lambda: False) -> Recording | Refused | None:
        outcome = super()._record(call, is_late)
        if isinstance(outcome, Refused) and isinstance(outcome.error, InferenceOnly):
            raise outcome.error
        try:
            return self._quantised(outcome) if isinstance(outcome, Recording) else outcome
        except Exception as error:
            self._give_up(error)
            return None

    def _quantised(self, recording: Recording) -> Recording:
        """The quantised weights are further inputs, which the recording owns."""
        weights, recording.weights = recording.weights, {}
        if recording.differentiable:
            raise InferenceOnly("drypoint: precision= is for inference, and this call turns gradients on for a result.")
        if recording.device:
            self.log.note(f"stays in float, because integer precision is for the CPU, and it uses {recording.device}")
            return recording
        result, tensors = self.quantiser(recording.graph, weights)
        addresses = [*recording.bound.addresses, *(x.data_ptr() for x in tensors)]
        bound = recording.bound._replace(addresses=addresses, owners=[*recording.bound.owners, *tensors])
        return dataclasses.replace(recording, graph=result.graph, bound=bound, layers=result.layers)
