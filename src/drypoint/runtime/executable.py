"""Run a plan, given the addresses of its inputs and outputs."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from drypoint.ir import plan as layout
from drypoint.ir.plan import ALIGNMENT, Address, HostStep, Image, Plan, Region, Step
from drypoint.ir.sizes import Size, evaluate
from drypoint.runtime.elf import Library

_Driver = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
HOST_FAILED = -1

# Runs a host step on its operands' addresses. It gives an (owner, address) pair for each result, or None on failure.
Host = Callable[[HostStep, list[int]], Sequence[tuple[object, int]] | None]


def _aligned(size: int) -> np.ndarray:
    """Zeroed, because tiles compute on their padding, and subnormal junk there would be slow."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def _place(regions: Mapping[int, Region], size: Callable[[Size], int]) -> tuple[np.ndarray, dict[int, int]]:
    """One block of memory for all of `regions`, and the address of each."""
    starts, used = {}, 0
    for word, region in regions.items():
        starts[word] = used
        used += -(-max(map(size, region.sizes)) // ALIGNMENT) * ALIGNMENT
    memory = _aligned(used)
    for word, region in regions.items():
        memory[starts[word] : starts[word] + len(region.data)] = np.frombuffer(region.data, np.uint8)
    return memory, {word: memory.ctypes.data + start for word, start in starts.items()}


class _Frame:
    """All that one call in flight writes, for one set of sizes and up to `threads` threads."""

    def __init__(
        self,
        owner: "Executable",
        steps: Sequence[Step | HostStep],
        regions: Mapping[int, Region],
        threads: int,
        sizes: Mapping[str, int] | None,
    ) -> None:
        self.threads, self.sizes = threads, sizes
        self.words = (ctypes.c_int64 * owner.plan.words)()
        self.address = ctypes.addressof(self.words)
        launches = [owner.launches[step.kernel] for step in steps if isinstance(step, Step)]
        stride = -(-max((self.size(launch.scratch) for launch in launches), default=0) // 4096) * 4096
        self.scratch = _aligned(stride * threads)
        self.arena, addresses = _place(regions, self.size)
        header = {
            layout.STATUS_ADDRESS: self.address + 8 * layout.STATUS,
            layout.PARALLEL: owner.parallel,
            layout.SCRATCH: self.scratch.ctypes.data,
            layout.SCRATCH_STRIDE: stride,
        }
        for word, value in (header | owner.constants | addresses).items():
            self.words[word] = value
        self.tables: list[np.ndarray] = []
        self.stretches: list[Any] = []  # host steps, and the (start, end) addresses of tables of native steps
        for native, group in groupby(steps, lambda step: isinstance(step, Step)):
            run = list(group)
            self.stretches += [self._table(owner, run)] if native else run

    def size(self, size: Size) -> int:
        return evaluate(size, lambda symbol: (self.sizes or {})[symbol.name])

    def locate(self, address: Address) -> int:
        return self.words[address.word] + self.size(address.offset)

    def _table(self, owner: "Executable", steps: Any) -> tuple[int, int]:
        table: list[int] = []
        for step in steps:
            launch = owner.launches[step.kernel]
            arguments = [number for word, offset in step.addresses for number in (word, self.size(offset))]
            arguments += [
                number for symbol in launch.symbols for number in (layout.ZERO, (self.sizes or {})[symbol.name])
            ]
            function = owner.library.symbols[layout.kernel_name(step.kernel)]
            table += [function, self.size(launch.items), launch.grain, layout.ARGUMENTS + len(arguments), *arguments]
        self.tables.append(np.array(table, np.int64))
        return self.tables[-1].ctypes.data, self.tables[-1].ctypes.data + 8 * len(table)


class Executable:
    """Safe to call from several threads at once: each call in flight takes a frame of its own.

    `inputs` are addresses for the constants to be computed from; only those of frozen inputs are read. `parallel` is
    the address of a function like OpenMP's `GOMP_parallel`; with 0, callers must ask for one thread.
    """

    def __init__(self, plan: Plan, image: Image, inputs: Sequence[int], parallel: int = 0, threads: int = 1) -> None:
        self.plan, self.launches, self.parallel = plan, image.launches, parallel
        self.library = Library(image.code)
        self._driver = _Driver(self.library.symbols[layout.DRIVER])
        self._bind = struct.Struct(f"{1 + len(inputs) + len(plan.outputs)}q").pack_into
        self._idle: list[_Frame] = []
        self._constant_memory, self.constants = _place(plan.constants, int)  # type: ignore[arg-type]
        if plan.setup:
            frame = _Frame(self, plan.setup, plan.setup_arena, threads, None)
            self._bind(frame.words, 8 * layout.THREADS, threads, *inputs, *[0] * len(plan.outputs))
            self._driver(frame.address, *frame.stretches[0])

    def run(
        self, addresses: Sequence[int], threads: int, host: Host | None = None, sizes: Mapping[str, int] | None = None
    ) -> int:
        """0, the number (from 1) of the check that failed, or `HOST_FAILED`. `addresses`: inputs, then outputs."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = None
        if frame is None or frame.threads < threads or frame.sizes != sizes:
            frame = _Frame(self, self.plan.steps, self.plan.arena, threads, sizes)
        self._bind(frame.words, 8 * layout.THREADS, threads, *addresses)
        status = 0
        owners = []
        for stretch in frame.stretches:
            if type(stretch) is tuple:
                status = self._driver(frame.address, *stretch)
            elif host and (results := host(stretch, [frame.locate(at) for _, at in stretch.operands])) is not None:
                for word, (owner, address) in zip(stretch.results, results):
                    frame.words[word] = address
                    owners.append(owner)
            else:
                status = HOST_FAILED
            if status:
                break
        self._idle.append(frame)
        return status
