"""One recording of a compiled callable, with its native code."""

from collections.abc import Sequence
from typing import Any

from drypoint.capture.python.sources import compile_guards
from drypoint.capture.recording import Recording
from drypoint.execution.autograd import Link
from drypoint.execution.devices import OnDevice
from drypoint.execution.native import Native
from drypoint.ir.graph import Node
from drypoint.ir.kernels import Target
from drypoint.jit.backward import backward_shortcut
from drypoint.jit.entry import Entry, guarded, machine
from drypoint.jit.shortcut import Condition, whole_call
from drypoint.jit.tables import Table


class Variant:
    """Its code is generated when its guards first match, so a recording that never applies again costs little.

    `match` is as `compile_guards` makes it. `shortcut` is the whole call as one native function, where that can be.
    """

    def __init__(self, recording: Recording, modes: tuple[Any, ...], target: Target) -> None:
        self.recording, self.modes = recording, modes
        self.graph, self.guards, self.finish = recording.graph, recording.guards, recording.finish
        self.shortcut: Entry | None = None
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
        if table and self.native.runs_alone:
            self.shortcut = whole_call(table, self.recording, self.native, conditions)

    def run(self, values: tuple[Any, ...]) -> list[Any]:
        """The outputs, given what `match` gave. If it raises `Failure`, nothing has changed."""
        return self.native.run(values[0], dict(zip(self.recording.symbols, values[2])), values[1])
