"""One recording of a compiled callable, with its native code."""

from typing import Any

from drypoint.capture.python.sources import compile_guards
from drypoint.capture.recording import Recording
from drypoint.execution.autograd import Link
from drypoint.execution.native import Native
from drypoint.ir.graph import Node
from drypoint.ir.kernels import Target


class Variant:
    """Its code is generated when its guards first match, so a recording that never applies again costs little."""

    def __init__(self, recording: Recording, modes: tuple[Any, ...], target: Target) -> None:
        self.recording, self.modes = recording, modes
        self.graph, self.guards, self.finish = recording.graph, recording.guards, recording.finish
        self.match = compile_guards(recording.guards, recording.wanted)
        self.native = Native(recording.graph, target, recording.other_mode)
        self.link = None
        if recording.differentiable:
            self.link = recording.differentiable.link = Link(recording.differentiable, self.native)
        self.hits = 0

    @property
    def natives(self) -> list[Native]:
        """The forward graph, and the backward ones that have run."""
        return [self.native, *(part[0] for part in (self.link.parts.values() if self.link else ()))]

    @property
    def torch_nodes(self) -> list[Node]:
        return [node for native in self.natives for node in native.torch_nodes]

    def run(self, values: tuple[Any, ...]) -> list[Any]:
        """The outputs, given what `match` gave. If it raises `Failure`, nothing has changed."""
        return self.native.run(values[0], dict(zip(self.recording.symbols, values[2])))
