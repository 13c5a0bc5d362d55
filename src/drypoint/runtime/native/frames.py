"""The memory of one call in flight: its words, its table of steps, its arenas and its threads' scratch space."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from drypoint.ir import plan as words
from drypoint.ir.plan import ALIGNMENT, Address, Jump, Launch, Region, Step, stage_of
from drypoint.ir.sizes import Size, evaluator, hint, of, round_up, substitute
from drypoint.runtime.native import arenas
from drypoint.runtime.native.arenas import LARGE, Arena, Block
from drypoint.system import cpus

_PAGE = 4096
_LARGE_SCRATCH = LARGE // 2  # for one thread
_SCRATCH = -2  # beside the numbers of stages, as a key for a frame's memory
_TICKS_BETWEEN_BREAKS = 1 << 28 if cpus.machine() == "x86_64" else 1 << 23  # about a tenth of a second


def place_constants(regions: Mapping[int, Region]) -> tuple[Block, dict[int, int]]:
    """One block for them all, so that they share huge pages, and the address for each one's word."""
    starts = [0, *itertools.accumulate(hint(round_up(region.sizes[0], ALIGNMENT)) for region in regions.values())]
    block = Block(starts[-1])
    for start, region in zip(starts, regions.values()):
        block.bytes[start : start + len(region.data)] = np.frombuffer(region.data, np.uint8)
    return block, {word: block.address + start for word, start in zip(regions, starts)}


class Needs(NamedTuple):
    """The memory of a stage: where each word's region starts, the bytes of all, and those of one thread's scratch."""

    starts: dict[int, int]
    size: int
    scratch: int

    @property
    def borrows(self) -> bool:
        return self.size >= LARGE or self.scratch >= _LARGE_SCRATCH


class SizeGroup:
    """The sizes that become known at one moment of a run, and where they go. No step after `last` uses its regions."""

    def __init__(self) -> None:
        self.sizes: dict[Size, int] = {}
        self.cells: list[int] = []  # of the table
        self.cell_sizes: list[int] = []
        self.regions: dict[int, list[int]] = {}
        self.scratch: list[int] = []
        self.outputs: list[int] = []
        self.evaluate: Any = None
        self.last = -1

    def number(self, size: Size) -> int:
        return self.sizes.setdefault(size, len(self.sizes))

    def needs(self, values: Sequence[int]) -> Needs:
        """`values` are what `evaluate` gives."""
        starts, used = {}, 0
        for word, numbers in self.regions.items():
            starts[word] = used
            used += -(-max(0, *[values[i] for i in numbers]) // ALIGNMENT) * ALIGNMENT
        scratch = -(-max([values[i] for i in self.scratch], default=0) // _PAGE) * _PAGE
        return Needs(starts, used, scratch)


class Layout:
    """What all the frames of a sequence of steps share. A step that is not native pauses the driver."""

    def __init__(
        self,
        steps: Sequence[Any],
        regions: Mapping[int, Region],
        launches: Sequence[tuple[int, Launch]],
        late: dict[str, int],
    ) -> None:
        self.late, self.stages = late, {stage: SizeGroup() for stage in (-1, *late.values())}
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
        if late:
            self._find_last_uses(steps)

    def _find_last_uses(self, steps: Sequence[Any]) -> None:
        owners = {word: stage for stage in self.stages.values() for word in stage.regions}
        for number, step in enumerate(steps):
            for address in words.addresses_of(step):
                if address.word in owners:
                    owners[address.word].last = number
            if type(step) is Jump:  # what a loop uses is used again in its next turn
                for stage in self.stages.values():
                    if stage.last >= step.to:
                        stage.last = number

    def stage(self, sizes: object) -> SizeGroup:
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
            head, addresses = [words.JUMP, 0, _TICKS_BETWEEN_BREAKS if step.breaks else 0], [step.condition]
        else:
            head = [words.PAUSE, number + 1, 1]
        head += [words.ARGUMENTS + 2 * len(addresses), *[0] * (words.ARGUMENTS - words.LENGTH - 1)]
        head[words.DETACHED] = int(type(step) is Step and step.detached)
        return [*head, *(part for address in addresses for part in address)]


class Frame:
    """The words and the table of one call, on up to `threads` threads.

    Small temporaries lie in blocks of its own. Large ones lie in arenas, which it has only until `give_back`.
    Once it `borrows`, it must `occupy` the first stage again before another run.
    """

    def __init__(self, layout: Layout, size: int, fixed: Mapping[int, int], threads: int) -> None:
        self.layout, self.threads = layout, threads
        self.words = (ctypes.c_int64 * size)()
        self.address = ctypes.addressof(self.words)
        for word, value in {**fixed, words.STATUS_ADDRESS: self.address + 8 * words.STATUS}.items():
            self.words[word] = value
        self.table = layout.table.copy()
        self.first = self.table.ctypes.data
        self.last = self.first + self.table.nbytes
        self.borrows = False
        self._own: dict[int, Block] = {}
        self._borrowed: dict[int, Arena] = {}
        self._measured: dict[int, tuple[tuple[int, ...], Needs]] = {}
        self._placed: dict[int, int] = {}  # for each stage, the address that its regions' words count from

    def prepare(self, number: int, sizes: Mapping[str, int]) -> None:
        """Fill in the sizes that are known after step `number`, or at the start for -1, and find their memory."""
        stage = self.layout.stages[number]
        values = stage.evaluate(sizes)
        if number not in self._measured or values != self._measured[number][0]:
            self._measured[number], self._placed[number] = (values, stage.needs(values)), 0
            self.occupy(number)  # first, since sizes that no memory can hold may not fit the table either
            if stage.cells:
                self.table[stage.cells] = np.array(values, np.int64)[stage.cell_sizes]
        else:
            self.occupy(number)

    def occupy(self, number: int) -> None:
        """Find memory for a stage that has been prepared."""
        needs = self._measured[number][1]
        if number < 0:
            self.borrows, self.words[words.SCRATCH_STRIDE] = False, 0
        elif self._borrowed:
            for key in [key for key in self._borrowed if key != _SCRATCH and self.layout.stages[key].last < number]:
                arenas.give_back(self._borrowed.pop(key))
        address = self._memory(number, needs.size, needs.size >= LARGE)
        if address != self._placed[number]:
            for word, start in needs.starts.items():
                self.words[word] = address + start
            self._placed[number] = address
        if needs.scratch > self.words[words.SCRATCH_STRIDE]:
            large = needs.scratch >= _LARGE_SCRATCH
            self.words[words.SCRATCH] = self._memory(_SCRATCH, needs.scratch * self.threads, large)
            self.words[words.SCRATCH_STRIDE] = needs.scratch

    def _memory(self, key: int, size: int, large: bool) -> int:
        """The address of `size` bytes, in place of those that `key` had."""
        if key in self._borrowed:
            arenas.give_back(self._borrowed.pop(key))
        if large:
            self.borrows = True
            arena = self._borrowed[key] = arenas.borrow(size)
            return arena.address
        if key not in self._own or size > self._own[key].size:
            self._own[key] = Block(size)
        return self._own[key].address

    def give_back(self) -> None:
        while self._borrowed:
            arenas.give_back(self._borrowed.popitem()[1])
