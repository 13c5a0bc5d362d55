"""Run a plan, given the addresses of its inputs and outputs."""

import ctypes
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

from drypoint.ir import plan as words
from drypoint.ir.plan import BindStep, HostStep, Image, Plan
from drypoint.ir.sizes import value_at
from drypoint.runtime.native import arenas
from drypoint.runtime.native.elf import Library
from drypoint.runtime.native.frames import Frame, Layout, place_constants
from drypoint.system import interrupts

_Driver = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
HOST_FAILED = -1


class Host(Protocol):
    """What a run needs done in Python. `sizes` holds the value of each symbol so far."""

    def call(self, step: HostStep, addresses: list[int], sizes: dict[str, int]) -> Sequence[int] | None:
        """Run an operator and bind its new symbols. The addresses of its results, which the host keeps, or None."""

    def allocate(self, output: int, sizes: dict[str, int]) -> int:
        """The address for an output whose size has only now become known."""


class CallFrame(Frame):
    """`sizes` are those that it is prepared for. `native` is all that native code needs to run it, packed as words."""

    sizes: dict[str, int] | None = None
    native = b""


class Executable:
    """Safe to call from several threads at once: each call in flight takes a frame of its own.

    `inputs` are addresses for the constants to be computed from; only those of frozen inputs are read. `parallel` is
    the address of a function like OpenMP's `GOMP_parallel`; with 0, callers must ask for one thread. `borrowed` has
    the address for the word of each constant that another executable holds, and that the plan therefore lacks.
    """

    def __init__(
        self,
        plan: Plan,
        image: Image,
        inputs: Sequence[int],
        parallel: int = 0,
        threads: int = 1,
        borrowed: Mapping[int, int] = {},
    ) -> None:
        self.plan, self.launches, self.library = plan, image.launches, Library(image.code)
        self.driver = _Driver(self.library.symbols[words.DRIVER])
        self._first_output = words.HEADER + len(inputs)
        self._bind = struct.Struct(f"{1 + len(inputs) + len(plan.outputs)}q").pack_into
        self.idle: list[CallFrame] = []
        self._constants, self.constant_addresses = place_constants(plan.constants)
        self._fixed = {words.PARALLEL: parallel, **borrowed, **self.constant_addresses}
        launches = [(self.library.symbols[words.kernel_name(i)], launch) for i, launch in enumerate(image.launches)]
        self.layout = Layout(plan.steps, plan.arena, launches, plan.late)
        self._paused_on = {
            number: words.addresses_of(step) for number, step in enumerate(plan.steps) if type(step) is not words.Step
        }
        for number, output in enumerate(plan.outputs):
            self.layout.stage(output).outputs.append(number)
        if plan.setup:
            frame = Frame(Layout(plan.setup, plan.setup_arena, launches, {}), plan.words, self._fixed, threads)
            frame.prepare(-1, {})
            self._bind(frame.words, 8 * words.THREADS, threads, *inputs, *[0] * len(plan.outputs))
            self.driver(frame.address, frame.first, frame.last)
        weakref.finalize(self, arenas.drop_all)  # they may have grown for its sake

    @property
    def is_small(self) -> bool:
        """Whether a frame never borrows, and so is ready to run as it lies in `idle`. The plan has no symbols."""
        stage = self.layout.stages[-1]
        return not stage.needs(stage.evaluate({})).borrows

    def take(self, threads: int, sizes: dict[str, int]) -> CallFrame:
        """A frame that is ready for `sizes`. After the run, it goes to `put_back`."""
        try:
            frame = self.idle.pop()
        except IndexError:
            frame = None
        if frame is None or frame.threads < threads:
            frame = CallFrame(self.layout, self.plan.words, self._fixed, threads)
            driver = self.library.symbols[words.DRIVER]
            frame.native = struct.pack("5q", driver, frame.address, frame.first, frame.last, threads)
        if frame.sizes != sizes:
            frame.prepare(-1, sizes)
            frame.sizes = dict(sizes)
        elif frame.borrows:
            frame.occupy(-1)
        return frame

    def put_back(self, frame: CallFrame) -> None:
        if frame.borrows:
            frame.give_back()
        self.idle.append(frame)

    def use_pool(self, parallel: int) -> None:
        """No call may be in flight."""
        self._fixed[words.PARALLEL] = parallel
        self.idle.clear()

    def last_frame(self) -> Frame | None:
        """That of the latest call to finish."""
        return self.idle[-1] if self.idle else None

    def run(self, addresses: Sequence[int], threads: int, sizes: dict[str, int], host: Host | None = None) -> int:
        """0, the number (from 1) of the check that failed, or `HOST_FAILED`. `addresses`: inputs, then outputs.

        The symbols that the run binds are added to `sizes`. A plan with such symbols, or with calls, needs a `host`.
        """
        arenas.count_call()
        frame = self.take(threads, sizes)
        self._bind(frame.words, 8 * words.THREADS, threads, *addresses)
        status = self.driver(frame.address, frame.first, frame.last)
        while status < 0:
            if status <= words.BREAK:  # a long loop stops now and then for Python's signals
                interrupts.let_through()
                start = words.BREAK - status
            elif host and interrupts.allowing(self._pause, frame, -status - 1, sizes, host):
                start = frame.first + 8 * self.layout.starts[-status]
            else:
                break
            status = self.driver(frame.address, start, frame.last)
        self.put_back(frame)
        return max(status, HOST_FAILED)

    def _pause(self, frame: Frame, number: int, sizes: dict[str, int], host: Host) -> bool:
        step, bases = self.plan.steps[number], frame.words
        addresses = []
        for word, offset in self._paused_on[number]:
            addresses.append(bases[word] + (offset if type(offset) is int else value_at(offset, sizes)))
        if type(step) is BindStep:
            value = sizes[step.symbol.name] = ctypes.c_int64.from_address(addresses[0]).value
            if value < step.symbol.low or (step.symbol.high is not None and value > step.symbol.high):
                return False
        elif type(step) is HostStep:
            if (results := host.call(step, addresses, sizes)) is None:
                return False
            for word, address in zip(step.results, results):
                bases[word] = address
        if number in self.layout.stages:
            frame.prepare(number, sizes)
            for output in self.layout.stages[number].outputs:
                frame.words[self._first_output + output] = host.allocate(output, sizes)
        return True
