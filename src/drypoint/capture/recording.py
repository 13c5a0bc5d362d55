"""Record one call without making it: nothing that existed before is changed, whatever the outcome."""

import contextvars
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from drypoint import _collector, _interrupts
from drypoint.capture import (  # noqa: F401
    autograd_rules,
    cached_calls,
    checkpoints,
    collectives,
    control_flow,
    devices,
    idiom_rules,
    number_rules,
    numpy_rules,
    operator_warnings,
    random_rules,
    torch_internals,
    torch_rules,
)
from drypoint.capture.finisher import Finisher, Recording
from drypoint.capture.inputs import History
from drypoint.capture.python import library_rules, world_rules  # noqa: F401
from drypoint.capture.python.hooks import Abandoned
from drypoint.capture.python.instrument import is_instrumented
from drypoint.capture.python.replay import CannotRebuild
from drypoint.capture.python.sources import Guard
from drypoint.capture.python.tracer import Refusal
from drypoint.capture.symbols import Knowledge
from drypoint.capture.torch_tracer import TorchTracer
from drypoint.ir.graph import Graph

__all__ = ["BUDGET", "History", "Options", "Recording", "Refusal", "Refused", "attempt", "record"]

T = TypeVar("T")
_RESTARTS = 64
BUDGET = 5_000_000  # some 20,000 operators with their Python. A longer call is a loop, better compiled in parts.


class Options(NamedTuple):
    fullgraph: bool = False
    dynamic: bool | None = None
    freeze: bool = False
    precision: tuple[tuple[str, str | None], ...] = ()  # by the paths of modules


@dataclass
class Refused:
    """A call that passes `guards` will be refused again, unless the values of tensors had a say (`checked`).

    `error` is what the program or one of its operators raised, as it then does in eager too.
    """

    refusal: Refusal
    guards: list[Guard]
    checked: bool
    error: Exception | None
    costly: bool  # whether it took too long to be tried again


def attempt(tracer: TorchTracer, work: Callable[[], T]) -> T | Refused:
    """Do `work` with the tracer recording. If `tracer.symbols.learned`, a refusal asks for another attempt."""
    try:
        with _interrupts.deferred(lambda: setattr(tracer, "budget", -1)), tracer.recording():
            try:
                return contextvars.copy_context().run(work)
            except (CannotRebuild, *tracer.faults) as fault:
                tracer.refusal = tracer.refusal or Refusal(str(fault), *_place(fault, tracer.library))
            except Exception as error:
                if tracer.refusal is None:
                    cause = f"code that raises {type(error).__name__} ({error})"
                    tracer.refusal, tracer.error = Refusal(cause, *_place(error, tracer.library)), error
    except Abandoned:
        if tracer.refusal is None:
            raise
    if tracer.interruption:
        raise tracer.interruption
    assert tracer.refusal
    return Refused(tracer.refusal, tracer.guards, tracer.checked, tracer.error, tracer.budget < 0)


def _place(error: BaseException, library: str) -> tuple[str, int]:
    place, trace = ("", 0), error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        if is_instrumented(code) and not (place[0] and code.co_filename.startswith(library)):
            place = code.co_filename, trace.tb_lineno
        trace = trace.tb_next
    return place


def parameter_names(function: Any) -> list[str]:
    """What messages call the function, and its positional parameters."""
    is_module = isinstance(function, torch.nn.Module)
    try:
        parameters = inspect.signature(function.forward if is_module else function).parameters.values()
    except (TypeError, ValueError):
        parameters = ()  # type: ignore[assignment]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return ["self" if is_module else getattr(function, "__name__", "function"), *names]


@_collector.paused()
def record(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, options: Options, history: History
) -> Recording | Refused:
    """Stand-ins for sizes and numbers are tried first. What cannot be recorded with them is tried without."""
    knowledge, names, inference = Knowledge(), parameter_names(function), torch.is_inference_mode_enabled()
    general: Refused | None = None

    def work() -> Recording:
        grad = torch.is_grad_enabled()
        result = tracer.run(function, args, kwargs, names)
        if torch.is_grad_enabled() != grad:
            tracer.effects.append((torch_internals.set_grad_enabled, (not grad,), {}))
        left = any(getter(*key) != old for (getter, *key), (_, old) in tracer.settings.items())
        if left or tracer.inference != inference or any(tracer.pending.values()):
            tracer.refuse("leaving a mode of torch's, or a context variable, changed")
        recording = Finisher(tracer, inference).finish(result, options.freeze)
        if options.precision:
            ports = enumerate(recording.graph.inputs)
            recording.weights = {at: tracer.inputs.ports[port.value].real for at, port in ports if port.frozen}
        if tracer.device:
            devices.close(tracer, recording.differentiable)
            recording.device = tracer.device
        return recording

    try:
        for count in range(_RESTARTS + 2):
            tracer = TorchTracer(Graph(name), knowledge, history, options.dynamic)
            tracer.budget = math.inf if options.fullgraph else BUDGET
            tracer.accelerators = devices.ACCELERATORS
            try:
                with devices.undoing_draws(always=True):
                    outcome = attempt(tracer, work)
                learned, speculated = tracer.symbols.learned, tracer.speculated or bool(tracer.symbols.values)
            finally:
                history.work += 0 if options.fullgraph else BUDGET - tracer.budget
                tracer.close()
            if isinstance(outcome, Recording):
                break
            if learned and count < _RESTARTS:
                continue
            if knowledge.static or not speculated or outcome.costly:
                break
            general, knowledge = outcome, Knowledge(shared=knowledge.shared, warnings=knowledge.warnings, static=True)
    finally:
        history.commit()
    operator_warnings.give_single_ones(knowledge)
    if isinstance(outcome, Recording):
        return outcome
    return general if general and general.refusal[:3] == outcome.refusal[:3] else outcome
