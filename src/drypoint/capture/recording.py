"""Record one call without making it: nothing that existed before is changed, whatever the outcome."""

import contextvars
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from drypoint._errors import Category
from drypoint.capture.autograd import checkpoints, rules  # noqa: F401
from drypoint.capture.branches.wanted import joiner_for_compile
from drypoint.capture.loops.lessons import obstacles
from drypoint.capture.outputs import Bound, Finisher, Recording
from drypoint.capture.rules import (  # noqa: F401
    attributes,
    cached_calls,
    changing_numbers,
    collectives,
    control_flow,
    detection,
    generators,
    layouts,
    legacy,
    loops,
    numpy,
    operators,
    settings,
    strict,
    subclasses,
    torch_graphs,
    torchscript,
    transforms,
)
from drypoint.capture.symbolic.symbols import Knowledge
from drypoint.capture.tensors import devices, operator_warnings
from drypoint.capture.tensors.policy import Policy
from drypoint.capture.tensors.seen_sizes import SeenSizes
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.ir import control
from drypoint.ir.graph import Graph
from drypoint.pytrace.hooks import Abandoned
from drypoint.pytrace.refusals import Refusal, category_of
from drypoint.pytrace.replay import CannotRebuild
from drypoint.pytrace.rules import io_and_random, stdlib  # noqa: F401
from drypoint.pytrace.sources import Guard
from drypoint.pytrace.tracer import place_of
from drypoint.pytrace.undo import Effect
from drypoint.system import collector, interrupts

__all__ = ["Bound", "Options", "Recording", "Refusal", "Refused", "SeenSizes", "attempt", "record"]

T = TypeVar("T")
RESTARTS = 64
_FEW_DECISIONS = 8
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
        with interrupts.deferred(lambda: setattr(tracer, "budget", -1)), tracer.recording():
            try:
                return contextvars.copy_context().run(work)
            except (CannotRebuild, *tracer.faults) as fault:
                tracer.refusal = tracer.refusal or Refusal(
                    str(fault), place_of(fault, tracer.library), category_of(fault)
                )
            except Exception as error:
                if tracer.refusal is None:
                    cause = f"code that raises {type(error).__name__} ({error})"
                    tracer.refusal, tracer.error = (
                        Refusal(cause, place_of(error, tracer.library), Category.RAISES),
                        error,
                    )
    except Abandoned:
        if tracer.refusal is None:
            raise
    if tracer.interruption:
        raise tracer.interruption
    assert tracer.refusal
    return Refused(tracer.refusal, tracer.guards, tracer.checked, tracer.error, tracer.budget < 0)


def _is_erratic(tracer: TorchTracer) -> bool:
    """Whether tensors' values have steered the call so often that the next one will hardly take the same path.

    A model may ask something in each layer. A solver's loop asks more often than it has parameters.
    """
    weights = sum(issubclass(type(port.real), torch.nn.Parameter) for port in tracer.inputs.ports.values())
    return control.decisions(tracer.graph) > max(_FEW_DECISIONS, weights)


def parameter_names(function: Any) -> list[str]:
    """What messages call the function, and its positional parameters."""
    is_module = isinstance(function, torch.nn.Module)
    try:
        parameters = inspect.signature(function.forward if is_module else function).parameters.values()
    except (TypeError, ValueError):
        parameters = ()  # type: ignore[assignment]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return ["self" if is_module else getattr(function, "__name__", "function"), *names]


def run_program(
    tracer: TorchTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]
) -> Any:
    """Record the call itself, which must leave torch's modes as it found them, but for the grad mode."""
    grad, inference = torch.is_grad_enabled(), tracer.inference
    result = tracer.run(function, args, kwargs, names)
    if torch.is_grad_enabled() != grad:
        tracer.effects.append(Effect(internals.set_grad_enabled, (not grad,), {}))
    left = any(getter(*key) != old for (getter, *key), (_, old) in tracer.settings.items())
    if left or tracer.inference != inference or any(tracer.pending.values()):
        tracer.refuse("leaving a mode of torch's, or a context variable, changed", Category.MODE)
    return result


@collector.paused()
def record(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str,
    options: Options,
    history: SeenSizes,
    is_late: Callable[[], bool] = lambda: False,
) -> Recording | Refused:
    """Stand-ins for sizes and numbers are tried first. What cannot be recorded with them is tried without.

    Once it `is_late`, an erratic recording is refused as too long.
    """
    knowledge, names, inference = Knowledge(), parameter_names(function), torch.is_inference_mode_enabled()
    general: Refused | None = None

    def work() -> Recording:
        result = run_program(tracer, function, args, kwargs, names)
        recording = Finisher(tracer, inference).finish(result, options.freeze)
        if options.precision:
            ports = enumerate(recording.graph.inputs)
            recording.weights = {at: tracer.inputs.ports[port.value].real for at, port in ports if port.frozen}
        if tracer.device:
            stages = recording.differentiable.stages if recording.differentiable else ()
            devices.close(tracer, [node for stage in stages for node in stage.nodes])
            recording.device = tracer.device
        return recording

    try:
        for count in range(RESTARTS + 2):
            tracer = TorchTracer(Graph(name), Policy(knowledge), history, options.dynamic)
            tracer.budget = math.inf if options.fullgraph else BUDGET
            tracer.is_hopeless = lambda tracer: is_late() and _is_erratic(tracer)
            tracer.policy.keeps_lowerings = bool(options.precision)  # only a lowering can read quantised weights
            tracer.policy.freezes = options.freeze
            tracer.joiner = joiner_for_compile(tracer)
            tracer.accelerators = devices.ACCELERATORS
            try:
                with devices.undoing_draws(always=True):
                    outcome = attempt(tracer, work)
                learned, speculated = tracer.symbols.learned, tracer.speculated or bool(tracer.symbols.values)
                learned = learned or (isinstance(outcome, Refused) and tracer.loops.learn_from(outcome.refusal))
                if not learned and tracer.joiner and isinstance(outcome, Refused) and not outcome.costly:
                    learned = tracer.joiner.learn_from(outcome.refusal.cause)
            finally:
                history.is_erratic, history.unrolled = _is_erratic(tracer), obstacles(knowledge)
                tracer.close()
            if isinstance(outcome, Recording):
                break
            if learned and count < RESTARTS:
                continue
            if knowledge.static or not speculated or outcome.costly:
                break
            general, knowledge = outcome, Knowledge(shared=knowledge.shared, warnings=knowledge.warnings, static=True)
    finally:
        history.commit()
    operator_warnings.give_single_ones(knowledge)
    if isinstance(outcome, Recording):
        return outcome
    return general if general and general.refusal.site == outcome.refusal.site else outcome
