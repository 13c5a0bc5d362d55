"""Run a compiled callable that transforms of `torch.func` are around.

Its Python is recorded as a pure graph. Each transform, the innermost first, is taken off the tensors and put into the
function, until a function of plain tensors is left. That one is compiled.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from drypoint.capture.outputs import Bound, Recording
from drypoint.capture.pure_graphs import record_pure
from drypoint.capture.rules.transforms import record_in_torch
from drypoint.capture.tracer import TorchTracer
from drypoint.host import derived, internals
from drypoint.host.derived import Mask, Results
from drypoint.host.internals import Modes
from drypoint.ir.graph import Graph, Node
from drypoint.jit.cache import Invocation, thread
from drypoint.jit.guards.machine import Matcher, matcher
from drypoint.jit.log import Log
from drypoint.jit.resume import in_python
from drypoint.pytrace.sources import items
from drypoint.pytrace.streams import is_alone
from drypoint.pytrace.tracer import rule

_MAX_RECORDINGS = 8
_OUTERMOST = "compile the outermost transform, or a function that calls it."
_DETACH = "detach the one whose gradient is not needed, or compile the outermost transform."
Runner = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # a dispatcher


class _Program:
    """A pure function of tensors, and those that have been derived from it. Each is compiled when it is first run."""

    def __init__(self, function: derived.Function, new_runner: Callable[[], Runner]) -> None:
        self.function, self._new_runner = function, new_runner
        self._derived: dict[Hashable, _Program] = {}

    def __call__(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return (*self.function(tensors),)

    @functools.cached_property
    def runner(self) -> Runner:
        return self._new_runner()

    def derive(self, transform: Callable[..., Results], *options: Hashable) -> "_Program":
        if (key := (transform, *options)) not in self._derived:
            self._derived[key] = _Program(functools.partial(transform, self.function, *options), self._new_runner)
        return self._derived[key]

    def apply(self, given: Sequence[torch.Tensor]) -> Results:
        """Its results under the transforms that are active now."""
        tensors, layer = [*map(internals.alive, given)], internals.innermost_transform()
        if layer is None and internals.only_transforms_intercept() and all(map(internals.has_storage, tensors)):
            return Results(*self.runner(self, (*tensors,), {}))
        if layer is None or (rule := _RULES.get(layer.key().name)) is None:
            return self.function(tensors)
        return rule(self, layer, tensors)


@rule(_Program.__call__)
def _record_program(t: TorchTracer, _: Any, program: _Program, /, *tensors: Any) -> Any:
    """A program has a dispatcher to itself, and never changes, so nothing in it needs a guard."""
    return record_in_torch(t, program, tensors, {})


def _under_vmap(program: _Program, layer: Any, tensors: Sequence[Any]) -> Results:
    level = layer.level()
    inner, axes = internals.without_batches(tensors, level)
    with layer.lower():
        if all(axis is None for axis in axes):
            return program.apply(inner)
        results, (*notes, axes) = program.derive(derived.batched, axes).apply(inner)
    return Results(tuple([internals.with_batch(x, axis, level) for x, axis in zip(results, axes)]), (*notes,))


def _under_jvp(program: _Program, layer: Any, tensors: Sequence[Any]) -> Results:
    level = layer.level()
    duals = [(at, forward_ad.unpack_dual(x).tangent) for at, x in enumerate(tensors) if internals.level_of(x) == level]
    tangents = {at: x for at, x in duals if x is not None}
    inner = internals.unwrapped_at((*tensors, *tangents.values()), level)
    with layer.lower():
        results, notes = program.derive(derived.pushed_forward, (*tangents,)).apply(inner)
    count = len(results) // 2
    return Results(tuple([internals.with_tangent(*pair, level) for pair in zip(results, results[count:])]), notes)


def _under_grad(program: _Program, layer: Any, tensors: Sequence[Any]) -> Results:
    level = layer.level()
    ours = [internals.level_of(x) == level for x in tensors]
    wanted = tuple([is_ours and x.requires_grad and torch.is_grad_enabled() for x, is_ours in zip(tensors, ours)])
    inner = internals.unwrapped_at(tensors, level)
    with layer.lower():
        found, (*notes, needs) = program.derive(derived.tracked, wanted).apply(inner)
    results = tuple([internals.with_gradient(x, level, False) for x in found])
    if any(needs):
        # Eager may not save a tensor, so the caller is free to change it in place.
        kept = [x.clone() if own and not (x.requires_grad and x.is_leaf) else x for x, own in zip(tensors, ours)]
        call = _Call(program, wanted, [at for at, need in enumerate(needs) if need])
        with internals.single_level_functions():
            _History.apply((call, kept, results), *[x for x, is_wanted in zip(kept, wanted) if is_wanted])
    return Results(results, (*notes,))


_RULES = {"Vmap": _under_vmap, "Jvp": _under_jvp, "Grad": _under_grad}


class _Call(NamedTuple):
    """A run of `program` in which the `wanted` arguments need gradients, and so the results at `tracked` do."""

    program: _Program
    wanted: Mask
    tracked: list[int]


class _History(internals.SingleLevelFunction):
    """Gives results their history in one `grad` transform. The backward pass computes the forward one again."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[_Call, Sequence[Any], Sequence[Any]], *edges: torch.Tensor) -> Any:
        ctx.call, arguments, results = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments)
        return tuple([results[at] for at in ctx.call.tracked])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        program, wanted, tracked = ctx.call
        given = {at: grad for at, grad in zip(tracked, grads) if grad is not None}
        if not given:
            return (None,) * (1 + sum(wanted))
        pull_back = program.derive(derived.pulled_back, wanted, (*given,))
        return None, *pull_back.apply([*ctx.saved_tensors, *given.values()]).tensors


def _is_chained(graph: Graph) -> bool:
    results = {port.value for port in graph.outputs if port.value.dtype.kind not in "biu"}
    return any(value in results for node in graph.nodes if not _detaches(node) for value in node.inputs)


def _detaches(node: Node) -> bool:
    return node.attrs.get("target") == "aten.detach.default" or node.attrs.get("no_grad", False)


class _Entry(NamedTuple):
    """Calls that have these `modes` and that `match`. Without a `recording`, they run eagerly."""

    modes: Modes
    match: Matcher
    recording: Recording | None = None
    program: _Program | None = None
    is_chained: bool = False  # whether one result follows from another, which one node of autograd's cannot show


class Transformed:
    """The calls of one compiled callable that are made under transforms. `new_runner` makes a dispatcher."""

    def __init__(self, log: Log, new_runner: Callable[[], Runner]) -> None:
        self._log, self._new_runner = log, new_runner
        self._entries: tuple[_Entry, ...] = ()
        self._recordings = 0

    def run(self, call: Invocation, modes: Modes) -> Any:
        for entry in self._entries:
            if entry.modes == modes and type(values := entry.match(*call)) is not int:
                if not (entry.recording and entry.program) or (entry.recording.sharing and not is_alone()):
                    return in_python(*call)
                if entry.is_chained and "Grad" in internals.active_transforms():
                    self._log.note("ran eagerly under grad, because one result is computed from another", _DETACH)
                    return in_python(*call)
                return entry.recording.finish(values, [*entry.program.apply(Bound.of(values).owners).tensors])
        if self._recordings == _MAX_RECORDINGS:
            self._log.note(
                "ran eagerly under a torch.func transform, because its calls there keep changing", _OUTERMOST
            )
            return in_python(*call)
        return self._record_and_run(call, modes)

    def _record_and_run(self, call: Invocation, modes: Modes) -> Any:
        """The recording is kept only if eager accepts the call under these transforms."""
        self._recordings += 1
        outcome = record_pure(*call, self._log.name)
        if isinstance(outcome, Recording):
            program = _Program(functools.partial(derived.of_graph, outcome.graph), self._new_runner)
            entry = _Entry(modes, matcher(outcome.guards, outcome.wanted), outcome, program, _is_chained(outcome.graph))
        else:
            cause, place = outcome.refusal.cause, outcome.refusal.place
            comment = f"    # {place.file}:{place.line}" * bool(place.file)
            self._log.note(f"ran eagerly under a torch.func transform, because of {cause}{comment}", _OUTERMOST)
            entry = _Entry(modes, matcher(outcome.guards, items([])))
            self._recordings = _MAX_RECORDINGS if outcome.costly else self._recordings
        covered, thread.covered = thread.covered, True
        try:
            result = in_python(*call)
        finally:
            thread.covered = covered
        self._entries = (entry, *self._entries)
        return result
