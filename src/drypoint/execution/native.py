"""A graph's native code, run on the memory of torch's tensors."""

import functools
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from drypoint.backend import compiled, compiled_text
from drypoint.codegen import host_target
from drypoint.codegen.pool import host_pool_text
from drypoint.execution.host_steps import Steps, TorchHost, evaluated, handing_over
from drypoint.host import internals
from drypoint.host.calls import FLUSH, laid_out
from drypoint.host.dtypes import IN_MEMORY
from drypoint.host.journal import Journal
from drypoint.ir import edit, sizes
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph
from drypoint.ir.kernels import Target
from drypoint.ir.plan import Check, stage_of
from drypoint.ir.sizes import Shape
from drypoint.ir.verifier import verify
from drypoint.runtime.native import arenas
from drypoint.runtime.native import threads as pools
from drypoint.runtime.native.executable import Executable
from drypoint.system import collector, forks, interrupts, libraries, memory

_CPU = torch.device("cpu")


class _Process:
    """OpenMP's threads do not survive a fork, and a child that asks for them hangs.

    A child that was `forked` after this module was imported may have its parent's code, and runs on one thread. One
    that was forked before `has_own_pool`.
    """

    forked = False
    has_own_pool = forks.may_be_forked()
    building = threading.RLock()


@forks.in_child
def _after_fork() -> None:
    _Process.forked, _Process.building = True, threading.RLock()


@functools.cache
def _openmp() -> int:
    """The address of a function like `GOMP_parallel` that runs on torch's threads, or 0."""
    if sys.platform == "win32" and (entry := libraries.openmp_entry()):
        return pools.Pool(lambda: compiled_text(host_pool_text), entry).parallel
    return internals.openmp_parallel()


def threads() -> int:
    if _Process.forked or not _openmp():
        return 1
    count = torch.get_num_threads()
    if _Process.has_own_pool:
        _own_pool().reserve(count)
    return count


def _own_pool() -> pools.Pool:
    return pools.pool(lambda: compiled_text(host_pool_text))


def _parallel() -> int:
    """The address of the function that starts a parallel region, or 0."""
    openmp = _openmp()
    return _own_pool().parallel if openmp and _Process.has_own_pool else openmp


def thread_counter() -> Callable[[], int]:
    """The quickest function that gives `threads()`, in this process but not in a fork of it."""
    uses_openmp = _openmp() and not (_Process.forked or _Process.has_own_pool)
    return torch.get_num_threads if uses_openmp else threads


class RunFailed(Exception):
    """A run was abandoned, and has changed nothing: a `check` failed, or else the host met an `error` or a new size."""

    def __init__(self, check: Check | None, error: Exception | None) -> None:
        super().__init__(f"{check.message}    # {check.location}" if check else str(error or "a size is out of range"))
        self.check, self.error = check, error
        self.journal: Journal | None = None  # what the call has done so far, if the run had a journal of its own


class Native:
    """The code is generated at the first run. The outputs at `other_mode` are made with inference mode switched."""

    def __init__(self, graph: Graph, target: Target | None = None, other_mode: Collection[int] = ()) -> None:
        self.graph, self.target, self.other_mode = graph, target or host_target(), other_mode
        self.torch_nodes = [node for node in edit.host_calls(graph) if node.attrs["target"] != FLUSH]
        self.executable: Executable | None = None
        self._layouts: list[tuple[Any, int, torch.dtype]] = []
        self._early: list[bool] = []
        self._handed: dict[int, Shape] = {}  # the strides of the outputs that the host gives
        self._steps: Steps = {}
        self.notes: dict[str, str] = {}  # for `explain`, each with its fix

    def build(self, addresses: Sequence[int]) -> Executable:
        """Frozen inputs are read now."""
        with _Process.building, collector.paused(), interrupts.deferred():
            if self.executable is None:
                libraries.require_support()
                verify(self.graph)
                memory.trim_heap()
                graph, self._handed = handing_over(self.graph, self.other_mode)
                plan, image = compiled(graph, self.target)
                memory.trim_heap()
                self._layouts = [
                    (sizes.evaluator((*shape, *strides)), len(shape), IN_MEMORY[dtype])
                    for (dtype, shape), strides in plan.outputs
                ]
                self._early = [
                    stage_of(x, plan.late) < 0 and at not in self._handed for at, x in enumerate(plan.outputs)
                ]
                self.executable = Executable(plan, image, addresses, _parallel(), threads())
            return self.executable

    @property
    def is_built(self) -> bool:
        return self.executable is not None

    @property
    def runs_alone(self) -> bool:
        """Whether it is built, and a run needs nothing of Python's: only its outputs, made in the caller's mode."""
        return bool(self.executable and not (self.executable.plan.late or self.torch_nodes or self.other_mode))

    def like(self, graph: Graph) -> "Native":
        """Another graph, to be run in the same way."""
        return Native(graph, self.target)

    def output_strides(self, number: int) -> Shape:
        assert self.executable
        return self._handed[number] if number in self._handed else self.executable.plan.outputs[number][1]

    @staticmethod
    def can_read(tensor: torch.Tensor) -> bool:
        """Whether its memory holds its values."""
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and internals.has_storage(tensor)
        return plain and tensor.is_cpu and not (tensor.is_neg() or tensor.is_conj()) and _is_there(tensor)

    def allocate(self, number: int, values: dict[str, int]) -> torch.Tensor:
        evaluate, rank, dtype = self._layouts[number]
        found = evaluate(values)
        try:
            if number not in self.other_mode:
                return torch.empty_strided(found[:rank], found[rank:], dtype=dtype, device=_CPU)
            with torch.inference_mode(not torch.is_inference_mode_enabled()):
                return torch.empty_strided(found[:rank], found[rank:], dtype=dtype, device=_CPU)
        except RuntimeError as error:
            raise arenas.OutOfMemory(str(error)) from None

    def run(self, addresses: Sequence[int], values: dict[str, int], owners: Sequence[Any] = ()) -> list[Any]:
        """The outputs. The symbols that the run binds are added to `values`. It may raise `RunFailed`.

        `owners` hold the memory at `addresses`.
        """
        try:
            executable = self.executable or self.build(addresses)
            outputs = [self.allocate(number, values) if early else None for number, early in enumerate(self._early)]
            everything = (*addresses, *[0 if x is None else x.data_ptr() for x in outputs])
            pauses = self.torch_nodes or executable.plan.late
            host = TorchHost(self._steps, self.allocate, outputs, addresses, owners) if pauses else None
            status = executable.run(everything, threads(), values, host)
        except arenas.OutOfMemory as error:  # torch's kernels get their turn, and all the room that there is
            arenas.drop_all()
            raise RunFailed(None, error.with_traceback(None)) from None
        if status:
            raise self.failure(status, host.error if host else None)
        return outputs

    def failure(self, status: int, error: Exception | None = None) -> RunFailed:
        assert self.executable
        return RunFailed(self.executable.plan.checks[status - 1] if status > 0 else None, error)

    def run_on(self, tensors: Sequence[torch.Tensor], values: dict[str, int]) -> list[Any]:
        """Inputs with other strides than the graph's are copied, and copied back if the graph changes them."""
        given = []
        for tensor, (value, strides, _) in zip(tensors, self.graph.inputs, strict=True):
            wanted = evaluated(layout.dense(value.shape) if strides is None else strides, values)
            plain = not (tensor.is_conj() or tensor.is_neg()) and _is_there(tensor)
            fits = plain and layout.same(tensor.shape, tensor.stride(), wanted)
            given.append(tensor if fits else laid_out(tensor.detach(), wanted, copy=True))
        outputs = self.run([x.data_ptr() for x in given], values, given)
        for tensor, used, port in zip(tensors, given, self.graph.inputs) if self.graph.mutations else ():
            if port.value in self.graph.mutations:
                if used is not tensor:
                    tensor.detach().copy_(used)
                elif not tensor.is_inference():
                    internals.bump_versions([tensor])
        return outputs


def _is_there(tensor: torch.Tensor) -> bool:
    return bool(tensor.data_ptr()) or not tensor.numel()
