"""Time per kernel, beside what the machine can do. The driver stamps each step as it runs, so nothing runs again."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drypoint.ir import plan as words
from drypoint.ir.graph import Location
from drypoint.ir.plan import Step
from drypoint.ir.sizes import evaluator
from drypoint.runtime.native.executable import Executable
from drypoint.runtime.native.frames import Frame

_SHOWN = 25
_PROBE_BYTES = 1 << 28  # more than a cache holds
_PROBE_FLOPS = 1 << 30  # for each thread
_ATTEMPTS = 4


class Limits(NamedTuple):
    """Measured with `threads` threads: float32 arithmetic in GFLOP/s, and reads from main memory in GB/s."""

    gflops: float
    gbytes: float
    threads: int
    seconds_per_tick: float


class StepTime(NamedTuple):
    """`traffic` is the bytes that its operands hold, whether they came from a cache or from memory."""

    summary: str
    locations: tuple[Location, ...]
    seconds: float
    flops: int
    traffic: int
    calls: int = 1

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0

    @property
    def gbytes(self) -> float:
        return self.traffic / self.seconds / 1e9 if self.seconds else 0


@dataclass(frozen=True)
class Profile:
    """`steps` are in the order of the plan; `kernels` sums those that share code, slowest first.

    A step inside a loop shows its latest turn. Operators that run on the host do not show.
    """

    steps: list[StepTime]
    kernels: list[StepTime]
    limits: Limits

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __str__(self) -> str:
        limits, total = self.limits, self.seconds or 1
        lines = [
            f"{len(self.steps)} steps in {self.seconds * 1e3:.3g} ms. With {limits.threads} thread(s), this machine "
            f"does {limits.gflops:.0f} GFLOP/s in float32 and reads {limits.gbytes:.0f} GB/s from memory.",
            f"{'ms':>9} {'share':>6} {'calls':>5} {'GFLOP/s':>13} {'GB/s':>13}  kernel",
        ]
        for kernel in self.kernels[:_SHOWN]:
            place = f"    # {kernel.locations[0]}" if kernel.locations else ""
            lines.append(
                f"{kernel.seconds * 1e3:9.4f} {kernel.seconds / total:6.1%} {kernel.calls:5} "
                f"{kernel.gflops:6.1f} {f'({kernel.gflops / limits.gflops:.0%})':>6} "
                f"{kernel.gbytes:6.1f} {f'({kernel.gbytes / limits.gbytes:.0%})':>6}  {kernel.summary}{place}"
            )
        if rest := self.kernels[_SHOWN:]:
            seconds = sum(kernel.seconds for kernel in rest)
            lines.append(f"{seconds * 1e3:9.4f} {seconds / total:6.1%}  in {len(rest)} more kernels")
        return "\n".join(lines)


def profile(executable: Executable) -> Profile | None:
    """Of its latest run, if there was one."""
    frame = executable.last_frame()
    if frame is None:
        return None
    limits, table, starts = _limits(executable, frame), frame.table.tolist(), executable.layout.starts
    counts = [evaluator((launch.flops, launch.traffic)) for launch in executable.launches]
    steps, by_kernel = [], dict[int, list[StepTime]]()
    for number, step in enumerate(executable.plan.steps):
        if isinstance(step, Step) and (ticks := table[starts[number] + words.TICKS]):
            launch, end = executable.launches[step.kernel], starts[number + 1]
            values = table[end - 2 * len(launch.symbols) + 1 : end : 2]
            flops, traffic = counts[step.kernel]({symbol.name: value for symbol, value in zip(launch.symbols, values)})
            steps.append(StepTime(launch.summary, step.locations, ticks * limits.seconds_per_tick, flops, traffic))
            by_kernel.setdefault(step.kernel, []).append(steps[-1])
    kernels = sorted(map(_total, by_kernel.values()), key=lambda kernel: -kernel.seconds)
    return Profile(steps, kernels, limits) if steps or not executable.plan.steps else None


def _total(steps: Sequence[StepTime]) -> StepTime:
    summaries, places, seconds, flops, traffic, calls = zip(*steps)
    locations = tuple({location: None for group in places for location in group})
    return StepTime(summaries[0], locations, sum(seconds), sum(flops), sum(traffic), sum(calls))


_measured: dict[tuple[bytes, int], Limits] = {}


def _limits(executable: Executable, frame: Frame) -> Limits:
    threads = max(1, frame.words[words.THREADS])
    key = ctypes.string_at(executable.library.symbols[words.MULTIPLIER], 64), threads  # its code tells the CPU apart
    if key not in _measured:
        memory = np.empty(_PROBE_BYTES, np.uint8)
        memory.fill(0)  # untouched pages would all be one page
        items = _PROBE_FLOPS * threads // words.PROBE, _PROBE_BYTES // words.PROBE
        (multiplying, ticks), (reading, _) = (
            min(_probe(executable, frame, name, count, memory.ctypes.data) for _ in range(_ATTEMPTS))
            for name, count in zip((words.MULTIPLIER, words.READER), items)
        )
        gflops, gbytes = _PROBE_FLOPS * threads / multiplying / 1e9, _PROBE_BYTES / reading / 1e9
        _measured[key] = Limits(gflops, gbytes, threads, multiplying / max(ticks, 1))
    return _measured[key]


def _probe(executable: Executable, frame: Frame, name: str, items: int, memory: int) -> tuple[float, int]:
    """The seconds and the ticks that one step takes."""
    header = np.zeros(words.HEADER, np.int64)
    header[[words.PARALLEL, words.THREADS]] = frame.words[words.PARALLEL], frame.words[words.THREADS]
    row = np.zeros(words.ARGUMENTS + 2, np.int64)
    row[[words.FUNCTION, words.ITEMS, words.GRAIN, words.LENGTH]] = executable.library.symbols[name], items, 1, len(row)
    row[words.ARGUMENTS :] = words.ZERO, memory
    start = time.perf_counter()
    executable.driver(header.ctypes.data, row.ctypes.data, row.ctypes.data + row.nbytes)
    return time.perf_counter() - start, int(row[words.TICKS])
