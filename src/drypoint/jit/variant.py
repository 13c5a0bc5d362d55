"""One recording of a compiled callable, with its native code."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from drypoint.capture.recording import Bound, Recording
from drypoint.execution.autograd import Link
from drypoint.execution.cuda import OnDevice
from drypoint.execution.direct import Direct, is_direct
from drypoint.execution.drafts import Writes, writes_of
from drypoint.execution.native import Native, RunFailed
from drypoint.host import journal
from drypoint.host.calls import has_custom_calls
from drypoint.host.internals import Modes
from drypoint.ir import control
from drypoint.ir.graph import Node
from drypoint.ir.kernels import Target
from drypoint.ir.plan import Jump
from drypoint.jit.budget import Charge
from drypoint.jit.guards.assembler import Table
from drypoint.jit.guards.fast_path import Condition, backward_shortcut, guarded_call, whole_call
from drypoint.jit.guards.machine import Matcher, guarded, machine
from drypoint.jit.turns import run_in_turn
from drypoint.pytrace.sources import Source, compile_guards
from drypoint.pytrace.streams import is_alone
from drypoint.system import interrupts

_Outputs = Callable[[tuple[Any, ...]], list[Any]]  # runs a graph, given what its guards gave


class Variant:
    """Its code is generated when its guards first match, so a recording that never applies again costs little.

    `match` is as `compile_guards` makes it. `shortcut` is the whole call as one native function, where that can be.
    It may raise `RunFailed`.
    """

    def __init__(self, recording: Recording, modes: Modes, target: Target) -> None:
        self.recording, self.modes = recording, modes
        self.graph, self.guards, self.finish = recording.graph, recording.guards, recording.finish
        self.sharing, self.has_custom_calls = recording.sharing, has_custom_calls(recording.graph.nodes)
        self.shortcut: Matcher | None = None
        self._table = None
        if loaded := machine():
            self._table = guarded(recording.guards)
            table = self._table.after(Table())
            self.match = loaded.function(table, table.operand(recording.wanted))
        else:
            self.match = compile_guards(recording.guards, recording.wanted)
        arguments = recording.graph, target, recording.other_mode
        self.native = OnDevice(*arguments, recording.device) if recording.device else Native(*arguments)
        self.hits = 0
        self.charge = Charge()  # what its runs pay off
        self.decisions = control.decisions(self.graph)
        self.link = None
        if recording.differentiable:
            self.link = recording.differentiable.link = Link(recording.differentiable, self.native, backward_shortcut)

    @property
    def natives(self) -> list[Native]:
        """The forward graph, and the backward ones that have run."""
        return [self.native, *(self.link.natives.values() if self.link else ())]

    @property
    def torch_nodes(self) -> list[Node]:
        return [node for native in self.natives for node in native.torch_nodes]

    def add_shortcut(self, conditions: Sequence[Condition]) -> None:
        """It has been built, and the thread is in its modes. Only the first call does anything."""
        table, self._table = self._table, None
        if not (table and self.native.executable):
            return
        if self.native.runs_alone:
            entry = whole_call(table, self.recording, self.native, conditions)
        else:
            outputs_for: _Outputs = functools.partial(_run, self.native, self.recording)
            if is_direct(self.native):
                outputs_for = Direct(self.native, self.recording.symbols, outputs_for).run
            run = functools.partial(
                _run_journalled if self.has_custom_calls else _run_plainly, outputs_for, self.finish
            )
            entry = guarded_call(table, self.recording, run, conditions)
        self.shortcut = _when_alone(entry, bool(self.graph.mutations)) if entry and self.sharing else entry

    def run(self, values: tuple[Any, ...]) -> list[Any]:
        """The outputs, given what `match` gave. If it raises `RunFailed`, nothing has changed."""
        return _run(self.native, self.recording, values)

    @functools.cached_property
    def writes(self) -> Writes:
        """How its writes to tensors are protected among threads. It has been built."""
        executable = None if self.has_custom_calls else self.native.executable
        return writes_of(
            self.graph, executable.plan if executable else None, bool(self.sharing and self.sharing.goes_stale)
        )

    def run_quickly(self, values: tuple[Any, ...]) -> list[Any]:
        """As `run`, for calls that cannot take the shortcut, and that come again."""
        outcome = self._run_entry(None, values, {}) if self._run_entry else 0
        if type(outcome) is tuple:
            return outcome[0]
        if outcome < 0:
            raise self.native.failure(-outcome)
        return self.run(values)

    @functools.cached_property
    def _run_entry(self) -> Matcher | None:
        """The part of the shortcut between the guards and the effects. It takes None, and what `match` gave."""
        if not (machine() and self.native.runs_alone):
            return None
        assert self.native.executable
        if any(type(step) is Jump and step.breaks for step in self.native.executable.plan.steps):
            return None  # only `run` lets through a signal that is being held
        given = Bound.of([Source(f"args[{number}]") for number in range(len(Bound._fields))])
        addresses = [Source("{0}[{1}]", given.addresses, number) for number in range(len(self.graph.inputs))]
        values = [Source("{0}[{1}]", given.symbol_values, number) for number in range(len(self.recording.symbols))]
        bound = Bound(addresses, (), values)
        recording = dataclasses.replace(self.recording, bound=bound, for_finish=(), finish=lambda _, outputs: outputs)
        return whole_call(Table(), recording, self.native, ())

    def complete(self, values: tuple[Any, ...], match: Callable[[], Any], overtaken: Callable[[], None]) -> Any:
        """Run the graph and replay the effects. The arguments and the exceptions are those of `run_in_turn`."""
        if self.sharing and not is_alone():
            if interrupts.is_main_thread():
                return interrupts.holding(run_in_turn, self, values, match, overtaken)
            return run_in_turn(self, values, match, overtaken)
        if self.sharing and self.graph.mutations:
            return interrupts.holding(self._run_and_finish, values)
        return self._run_and_finish(values)

    def _run_and_finish(self, values: tuple[Any, ...]) -> Any:
        return self.finish(values, self.run(values))


def _run(native: Native, recording: Recording, values: tuple[Any, ...]) -> list[Any]:
    bound = Bound.of(values)
    return native.run(bound.addresses, dict(zip(recording.symbols, bound.symbol_values)), bound.owners)


def _run_plainly(outputs_for: _Outputs, finish: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    return finish(values, outputs_for(values))


def _run_journalled(outputs_for: _Outputs, finish: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    """The first attempt at a call. If it fails, it hands its journal on to the next."""
    log = journal.Journal()
    try:
        outputs = journal.under(log, outputs_for, values)
    except RunFailed as failure:
        log.restart()
        failure.journal = log
        raise
    return journal.under(log, finish, values, outputs)


def _when_alone(entry: Matcher, writes: bool) -> Matcher:
    """The shortcut of a call that changes something. Ctrl-C must not come between its `writes` and its effects."""

    def shortcut(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_alone():
            return 0
        return interrupts.holding(entry, function, args, kwargs) if writes else entry(function, args, kwargs)

    return shortcut
