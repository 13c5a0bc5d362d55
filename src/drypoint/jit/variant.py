"""One recording of a compiled callable, with its native code."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.python.sources import compile_guards
from drypoint.capture.recording import Recording
from drypoint.capture.torch_calls import Host
from drypoint.codegen import build_image
from drypoint.ir import control
from drypoint.ir.kernels import Target
from drypoint.ir.verifier import verify
from drypoint.passes import make_plan
from drypoint.runtime.executable import Executable


class _Process:
    """OpenMP's threads do not survive a fork, and a child that asks for them hangs."""

    forked = False
    building = threading.Lock()

    @classmethod
    def after_fork(cls) -> None:
        cls.forked, cls.building = True, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Process.after_fork)


def _threads() -> int:
    return 1 if _Process.forked or not torch_internals.openmp_parallel() else torch.get_num_threads()


class Variant:
    """Its code is generated when its guards first match, so a recording that never applies again costs little."""

    def __init__(self, recording: Recording, modes: tuple[Any, ...], target: Target) -> None:
        self.modes, self.target = modes, target
        self.graph, self.guards = recording.graph, recording.guards
        self.allocate, self.finish = recording.allocate, recording.finish
        self.match = compile_guards(recording.guards, recording.wanted)
        self.torch_nodes = [node for node in self.graph.nodes if node.op is control.call]
        self.executable: Executable | None = None
        self.hits = self.misses = 0  # runs that finished, and runs that a check abandoned

    def build(self, addresses: Sequence[int]) -> Executable:
        with _Process.building:
            if self.executable is None:
                verify(self.graph)
                plan = make_plan(self.graph, self.target)
                image = build_image(plan.kernels, self.target)
                self.executable = Executable(plan, image, addresses, torch_internals.openmp_parallel(), _threads())
            return self.executable

    def run(self, executable: Executable, addresses: tuple[int, ...], outputs: list[torch.Tensor]) -> int:
        """As `Executable.run`. Unless it gives 0, nothing has changed."""
        addresses = (*addresses, *map(torch.Tensor.data_ptr, outputs))
        if not self.torch_nodes:
            return executable.run(addresses, _threads(), {})
        host = Host()
        if status := executable.run(addresses, _threads(), {}, host):
            host.undo()
        return status
