"""Give each buffer its place, and let steps that differ only in their buffers share a kernel."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from drypoint.ir.graph import TensorType
from drypoint.ir.kernels import (
    Bind,
    Branch,
    Buffer,
    Expr,
    HostCall,
    Kernel,
    Loop,
    Task,
    While,
    leaves,
    map_leaves,
    reshaped,
    touched,
    written,
)
from drypoint.ir.plan import (
    HEADER,
    STATUS_ADDRESS,
    Address,
    Argument,
    BindStep,
    HostStep,
    Jump,
    Plan,
    Region,
    Step,
    stage_of,
)
from drypoint.ir.sizes import Size, Symbol, hint, product, symbols
from drypoint.passes.plan.elide_copies import can_fail
from drypoint.passes.plan.share_kernels import share_kernels
from drypoint.passes.schedule.lazy import Program

# The classes of size in which a free region is looked for, nearest first. A large one is kept for a large buffer.
_GAPS = (0, 1, -1, 2, -2, 3, 4, -3, -4, 5, 6, -5, -6)


def _size_class(size: Size) -> int:
    """Two to each doubling."""
    return (max(hint(size), 256) ** 2 - 1).bit_length()


class _Frame:
    def __init__(self, given: Iterable[Buffer]) -> None:
        self.words = {buffer: word for word, buffer in enumerate(given, HEADER)}
        self.next_word = count(HEADER + len(self.words))
        self.kernels: dict[tuple[type, Kernel], int] = {}

    def reserve(self, buffer: Buffer) -> int:
        self.words[buffer] = next(self.next_word)
        return self.words[buffer]

    def share(self, uses: Sequence[dict[Buffer, None]], late: dict[str, int]) -> dict[int, Region]:
        """Regions for the temporaries that have no place yet. A region is reused once its buffer is dead.

        It is placed when its size is known, so all its buffers' sizes become known at one moment.
        """
        last = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
        contents: dict[int, dict[Size, None]] = {}
        shelves: dict[int, tuple[int, int]] = {}  # of each region: its stage, and its class of size
        free: dict[tuple[int, int], list[int]] = defaultdict(list)  # the last is the most likely to be in cache
        for position, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.role == "temp" and buffer not in self.words:
                    stage, need = stage_of(buffer.size, late), _size_class(buffer.nbytes)
                    found = next((shelf for gap in _GAPS if (shelf := free.get((stage, need + gap)))), None)
                    word = self.words[buffer] = found.pop() if found else next(self.next_word)
                    shelves[word] = max((stage, need), shelves.get(word, (stage, need)))
                    contents.setdefault(word, {})[buffer.nbytes] = None
            for buffer in buffers:
                if last[buffer] == position and (word := self.words.get(buffer, 0)) in contents:
                    free[shelves[word]].append(word)
        return {word: Region(tuple(sizes)) for word, sizes in contents.items()}

    def address(self, leaf: Expr) -> Address:
        word = STATUS_ADDRESS if leaf.buffer.role == "status" else self.words[leaf.buffer]
        return Address(word, leaf.offset * leaf.dtype.itemsize)

    def step(self, kernel: Kernel) -> Step:
        addresses: dict[Address, int] = {}
        registers: dict[Buffer, int] = {}

        def abstract(leaf: Expr) -> Expr:
            if leaf.buffer is None:
                return leaf
            if leaf.buffer.role == "local":
                return Expr(*leaf[:3], Argument("local", 0), leaf.strides, leaf.offset)
            if leaf.buffer.role == "register":
                number = registers.setdefault(leaf.buffer, len(registers))
                return Expr(*leaf[:3], Argument("register", number), leaf.strides)
            number = addresses.setdefault(self.address(leaf), len(addresses))
            return Expr(*leaf[:3], Argument("memory", number), leaf.strides)

        shared = _flat(map_leaves(kernel, abstract))
        locations = tuple({location: None for buffer in written(kernel) for location in buffer.locations})
        return Step(self.kernels.setdefault((type(shared), shared), len(self.kernels)), tuple(addresses), locations)

    def any_step(self, task: Any) -> Step | HostStep | BindStep | Jump:
        if isinstance(task, _Jump):
            condition = Address(STATUS_ADDRESS, 0) if task.condition is None else self.address(task.condition)
            return Jump(condition, task.to, task.breaks)
        if isinstance(task, Bind):
            return BindStep(task.symbol, self.address(task.value))
        if not isinstance(task, HostCall):
            return self.step(task)
        operands = [(TensorType(x.dtype, shape), self.address(x)) for x, shape in zip(task.operands, task.shapes)]
        return HostStep(task.attrs, tuple(operands), tuple(self.reserve(store.target.buffer) for store in task.stores))


def _flat(kernel: Kernel) -> Kernel:
    """A pointwise loop with one axis, where one will do."""
    if isinstance(kernel, Loop) and not kernel.reduced and not kernel.serial and len(kernel.shape) > 1:
        shape = (product(kernel.shape),)
        if stores := reshaped(kernel.stores, kernel.shape, shape):
            return Loop(shape, stores)
    return kernel


def _detach(steps: list[Any], tasks: Sequence[Any], words: dict[Buffer, int]) -> None:
    """Drop the wait between two steps where the second shares no memory with what may still run, but for reading."""
    reading: set[int] = set()
    writing: set[int] = set()
    for number, (step, task) in enumerate(zip(steps, tasks)):
        native = type(step) is Step and not can_fail(task)
        reads = {address.word for address in step.addresses} if native else set()
        writes = {words[buffer] for buffer in written(task) if buffer in words} if native else set()
        if native and reading and reading.isdisjoint(writes) and writing.isdisjoint(reads):
            steps[number - 1] = steps[number - 1]._replace(detached=True)
            reading |= reads
            writing |= writes
        else:
            reading, writing = reads, writes


class _Jump(NamedTuple):
    """With no `condition` it reads the status, which is 0 while the run goes on. `kept` stay alive up to here."""

    condition: Expr | None
    to: int
    kept: tuple[Expr, ...] = ()
    breaks: bool = False


def _flatten(tasks: Iterable[Task], flat: list[Any]) -> list[Any]:
    for task in tasks:
        if not isinstance(task, Branch | While):
            flat.append(task)
            continue
        start = len(flat)
        fork = len(_flatten(task.test, flat)) if isinstance(task, While) else start
        flat.append(None)
        last = len(_flatten(task.body if isinstance(task, While) else task.then, flat))
        flat.append(None)
        flat[fork] = _Jump(task.condition, last + 1)
        if isinstance(task, While):
            kept = tuple(leaf for leaf in leaves(task) if leaf.buffer and leaf.buffer.pinned)
            flat[last] = _Jump(None, start, kept, breaks=can_fail(task))
        else:
            flat[last] = _Jump(None, len(_flatten(task.otherwise, flat)))
    return flat


def _late_symbols(steps: Sequence[Any], given: Iterable[Symbol]) -> dict[str, int]:
    known = {symbol.name: -1 for symbol in given}
    for number, step in enumerate(steps):
        if isinstance(step, Bind | HostCall):
            for symbol in symbols(step.symbol if isinstance(step, Bind) else step.attrs["results"]):
                known[symbol.name] = number if isinstance(step, Bind) else known.get(symbol.name, number)
    return {name: number for name, number in known.items() if number >= 0}


def plan_memory(program: Program, given: Iterable[Symbol]) -> Plan:
    flat = _flatten(program.steps, [])
    late = _late_symbols(flat, given)
    frame = _Frame([*program.inputs, *(buffer for buffer, _, _ in program.outputs)])
    setup_uses, uses = ([touched(step) for step in steps] for steps in (program.setup, flat))
    kept = {buffer: None for buffers in uses for buffer in buffers if buffer.constant and buffer.role != "input"}
    kept |= {buffer: None for buffers in setup_uses for buffer in buffers if buffer.role == "data"}
    constants = {frame.reserve(buffer): Region((buffer.nbytes,), buffer.data) for buffer in kept}
    setup_arena, arena = frame.share(setup_uses, {}), frame.share(uses, late)
    setup, steps = [frame.step(step) for step in program.setup], [frame.any_step(step) for step in flat]
    outputs = [(TensorType(buffer.dtype, shape), strides) for buffer, shape, strides in program.outputs]
    kernels = share_kernels([kernel for _, kernel in frame.kernels], setup, steps)
    _detach(steps, flat, frame.words)
    words = next(frame.next_word)
    return Plan(kernels, setup, steps, words, constants, setup_arena, arena, outputs, program.checks, late)
