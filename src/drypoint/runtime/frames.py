"""The memory of one call in flight: its words, its table of steps, its arenas and its threads' scratch space."""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from drypoint.ir import plan as words
from drypoint.ir.plan import ALIGNMENT, Address, Jump, Launch, Region, Step, stage_of
from drypoint.ir.sizes import Size, evaluator, hint, of, round_up, substitute

_PAGE, _HUGE_PAGE = 4096, 2 << 20
_LARGE = 1 << 18  # from here on, small pages would fill the sets of a core's cache unevenly


def _huge_pages(size: int) -> np.ndarray:
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class Block:
    """Aligned memory. Zeroed, because tiles compute on their padding, and subnormal junk there would be slow."""

    def __init__(self, size: int = 0) -> None:
        alignment = ALIGNMENT if size < _LARGE else _HUGE_PAGE
        padded = -(-size // alignment) * alignment + alignment
        memory = np.zeros(padded, np.uint8) if size < _LARGE else _huge_pages(padded)
        self.bytes = memory[-memory.ctypes.data % alignment :][:size]
        self.size, self.address = size, memory.ctypes.data + -memory.ctypes.data % alignment

    def at_least(self, size: int) -> "Block":
        return self if size <= self.size else Block(max(size, self.size + self.size // 2))


def place_constants(regions: Mapping[int, Region]) -> tuple[Block, dict[int, int]]:
    """One block for them all, so that they share huge pages, and the address for each one's word."""
    starts = [0, *itertools.accumulate(hint(round_up(region.sizes[0], ALIGNMENT)) for region in regions.values())]
    block = Block(starts[-1])
    for start, region in zip(starts, regions.values()):
        block.bytes[start : start + len(region.data)] = np.frombuffer(region.data, np.uint8)
    return block, {word: block.address + start for word, start in zip(regions, starts)}


class Stage:
    """The sizes that become known at one moment of a run, and where they go."""

    def __init__(self) -> None:
        self.sizes: dict[Size, int] = {}
        self.cells: list[int] = []  # of the table
        self.cell_sizes: list[int] = []
        self.regions: dict[int, list[int]] = {}
        self.scratch: list[int] = []
        self.outputs: list[int] = []
        self.evaluate: Any = None

    def number(self, size: Size) -> int:
        return self.sizes.setdefault(size, len(self.sizes))


class Layout:
    """What all the frames of a sequence of steps share. A step that is not native pauses the driver."""

    def __init__(
        self,
        steps: Sequence[Any],
        regions: Mapping[int, Region],
        launches: Sequence[tuple[int, Launch]],
        late: dict[str, int],
    ) -> None:
        self.late, self.stages = late, {stage: Stage() for stage in (-1, *late.values())}
        rows = [self._row(number, step, launches) for number, step in enumerate(steps)]
        self.starts = np.cumsum([0, *map(len, rows)]).tolist()
        for number, step in enumerate(steps):
            if type(step) is Jump:
                rows[number][words.ITEMS] = self.starts[step.to] - self.starts[number]
        table = [size for row in rows for size in row]
        for cell, size in enumerate(table):
            if not isinstance(size, int):
                stage = self.stage(size)
                stage.cells.append(cell)
                stage.cell_sizes.append(stage.number(size))
        self.table = np.array([size if isinstance(size, int) else 0 for size in table], np.int64)
        for word, region in regions.items():
            self.stage(region.sizes).regions[word] = [*map(self.stage(region.sizes).number, region.sizes)]
        for size in {launches[step.kernel][1].scratch for step in steps if type(step) is Step}:
            self.stage(size).scratch.append(self.stage(size).number(size))
        for stage in self.stages.values():
            stage.evaluate = evaluator(tuple(stage.sizes))

    def stage(self, sizes: object) -> Stage:
        return self.stages[stage_of(sizes, self.late)]

    @staticmethod
    def _row(number: int, step: Any, launches: Sequence[tuple[int, Launch]]) -> list[Size]:
        addresses: Sequence[Address] = ()
        if type(step) is Step:
            function, launch = launches[step.kernel]
            given = {words.step_number(position): value for position, value in enumerate(step.numbers)}
            sizes = [given.get(symbol, of(symbol)) for symbol in launch.symbols]
            items = substitute(launch.items, lambda symbol: given.get(symbol, of(symbol))) if given else launch.items
            head = [function, items, launch.grain]
            addresses = (*step.addresses, *(Address(words.ZERO, size) for size in sizes))
        elif type(step) is Jump:
            head, addresses = [words.JUMP, 0, 1], [step.condition]
        else:
            head = [words.PAUSE, number + 1, 1]
        head += [words.ARGUMENTS + 2 * len(addresses), *[0] * (words.ARGUMENTS - words.LENGTH - 1)]
        head[words.DETACHED] = int(type(step) is Step and step.detached)
        return [*head, *(part for address in addresses for part in address)]


class Frame:
    """For up to `threads` threads. It grows with the sizes that it meets."""

    def __init__(self, layout: Layout, size: int, fixed: Mapping[int, int], threads: int) -> None:
        self.layout, self.threads = layout, threads
        self.words = (ctypes.c_int64 * size)()
        self.address = ctypes.addressof(self.words)
        for word, value in {**fixed, words.STATUS_ADDRESS: self.address + 8 * words.STATUS}.items():
            self.words[word] = value
        self.table = layout.table.copy()
        self.first = self.table.ctypes.data
        self.last = self.first + self.table.nbytes
        self._scratch = Block()
        self._arenas = {stage: Block() for stage in layout.stages}
        self._prepared: dict[int, tuple[int, ...]] = {}

    def prepare(self, number: int, sizes: Mapping[str, int]) -> None:
        stage = self.layout.stages[number]
        values = stage.evaluate(sizes)
        if values == self._prepared.get(number):
            return
        self._prepared.pop(number, None)  # in case memory runs out half way
        if stage.cells:
            self.table[stage.cells] = np.array(values, np.int64)[stage.cell_sizes]
        starts, used = {}, 0
        for word, numbers in stage.regions.items():
            starts[word] = used
            used += -(-max(0, *[values[i] for i in numbers]) // ALIGNMENT) * ALIGNMENT
        arena = self._arenas[number] = self._arenas[number].at_least(used)
        for word, start in starts.items():
            self.words[word] = arena.address + start
        stride = -(-max([values[i] for i in stage.scratch], default=0) // _PAGE) * _PAGE
        if stride > self.words[words.SCRATCH_STRIDE]:
            self._scratch = self._scratch.at_least(stride * self.threads)
            self.words[words.SCRATCH], self.words[words.SCRATCH_STRIDE] = self._scratch.address, stride
        self._prepared[number] = values
