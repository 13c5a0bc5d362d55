"""Give each buffer its place, and let steps that differ only in their buffers share a kernel."""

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
    Task,
    While,
    leaves,
    map_leaves,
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
from drypoint.ir.sizes import Size, Symbol, hint, symbols
from drypoint.passes.lazy import Program


def _bytes(buffer: Buffer) -> Size:
    return buffer.size * buffer.dtype.itemsize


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
        capacity: dict[int, int] = {}
        stages: dict[int, int] = {}
        free: list[int] = []  # most recently used, and so most likely in cache, first
        for position, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.role == "temp" and buffer not in self.words:
                    need, stage = hint(_bytes(buffer)), stage_of(buffer.size, late)
                    fitting = (word for word in free if stages[word] == stage)
                    word = min(fitting, key=lambda word: abs(capacity[word] - need), default=None)
                    if word is None or capacity[word] > 8 * max(need, 4096):  # keep large regions for large buffers
                        word = next(self.next_word)
                    else:
                        free.remove(word)
                    self.words[buffer], capacity[word], stages[word] = word, max(need, capacity.get(word, 0)), stage
                    contents.setdefault(word, {})[_bytes(buffer)] = None
            free[:0] = [self.words[b] for b in buffers if last[b] == position and self.words.get(b) in contents]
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
                return leaf._replace(buffer=Argument("local", 0))
            if leaf.buffer.role == "register":
                return leaf._replace(buffer=Argument("register", registers.setdefault(leaf.buffer, len(registers))))
            number = addresses.setdefault(self.address(leaf), len(addresses))
            return leaf._replace(buffer=Argument("memory", number), offset=0)

        shared = map_leaves(kernel, abstract)
        locations = tuple({location: None for buffer in written(kernel) for location in buffer.locations})
        return Step(self.kernels.setdefault((type(shared), shared), len(self.kernels)), tuple(addresses), locations)

    def any_step(self, task: Any) -> Step | HostStep | BindStep | Jump:
        if isinstance(task, _Jump):
            return Jump(Address(STATUS_ADDRESS, 0) if task.condition is None else self.address(task.condition), task.to)
        if isinstance(task, Bind):
            return BindStep(task.symbol, self.address(task.value))
        if not isinstance(task, HostCall):
            return self.step(task)
        operands = [(TensorType(x.dtype, shape), self.address(x)) for x, shape in zip(task.operands, task.shapes)]
        return HostStep(task.attrs, tuple(operands), tuple(self.reserve(store.target.buffer) for store in task.stores))


class _Jump(NamedTuple):
    """With no `condition` it reads the status, which is 0 while the run goes on. `kept` stay alive up to here."""

    condition: Expr | None
    to: int
    kept: tuple[Expr, ...] = ()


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
            flat[last] = _Jump(None, start, tuple(leaf for leaf in leaves(task) if leaf.buffer and leaf.buffer.pinned))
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
    constants = {frame.reserve(buffer): Region((_bytes(buffer),), buffer.data) for buffer in kept}
    setup_arena, arena = frame.share(setup_uses, {}), frame.share(uses, late)
    setup, steps = [frame.step(step) for step in program.setup], [frame.any_step(step) for step in flat]
    outputs = [(TensorType(buffer.dtype, shape), strides) for buffer, shape, strides in program.outputs]
    kernels = [kernel for _, kernel in frame.kernels]
    words = next(frame.next_word)
    return Plan(kernels, setup, steps, words, constants, setup_arena, arena, outputs, program.checks, late)
