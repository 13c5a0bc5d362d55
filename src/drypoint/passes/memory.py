"""Give each buffer its place, and let steps that differ only in their buffers share a kernel."""

from collections.abc import Iterable, Sequence
from itertools import count

from drypoint.ir.graph import TensorType
from drypoint.ir.kernels import Buffer, Expr, HostCall, Kernel, map_leaves, touched
from drypoint.ir.plan import HEADER, STATUS_ADDRESS, Address, Argument, HostStep, Plan, Region, Step
from drypoint.ir.sizes import Size, hint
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

    def share(self, uses: Sequence[dict[Buffer, None]]) -> dict[int, Region]:
        """Regions for the temporaries that have no place yet. A region is reused once its buffer is dead."""
        last = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
        contents: dict[int, dict[Size, None]] = {}
        capacity: dict[int, int] = {}
        free: list[int] = []  # most recently used, and so most likely in cache, first
        for position, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.role == "temp" and buffer not in self.words:
                    need = hint(_bytes(buffer))
                    word = min(free, key=lambda word: abs(capacity[word] - need), default=None)
                    if word is None or capacity[word] > 8 * max(need, 4096):  # keep large regions for large buffers
                        word = next(self.next_word)
                    else:
                        free.remove(word)
                    self.words[buffer], capacity[word] = word, max(need, capacity.get(word, 0))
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
        return Step(self.kernels.setdefault((type(shared), shared), len(self.kernels)), tuple(addresses))

    def host_step(self, call: HostCall) -> HostStep:
        operands = [(TensorType(x.dtype, shape), self.address(x)) for x, shape in zip(call.operands, call.shapes)]
        return HostStep(call.attrs, tuple(operands), tuple(self.reserve(store.target.buffer) for store in call.stores))


def plan_memory(program: Program) -> Plan:
    frame = _Frame([*program.inputs, *(buffer for buffer, _, _ in program.outputs)])
    setup_uses, uses = ([touched(step) for step in steps] for steps in (program.setup, program.steps))
    kept = {buffer: None for buffers in uses for buffer in buffers if buffer.constant and buffer.role != "input"}
    kept |= {buffer: None for buffers in setup_uses for buffer in buffers if buffer.role == "data"}
    constants = {frame.reserve(buffer): Region((_bytes(buffer),), buffer.data) for buffer in kept}
    setup_arena, arena = frame.share(setup_uses), frame.share(uses)
    setup = [frame.step(step) for step in program.setup if not isinstance(step, HostCall)]
    steps = [frame.host_step(step) if isinstance(step, HostCall) else frame.step(step) for step in program.steps]
    outputs = [(TensorType(buffer.dtype, shape), strides) for buffer, shape, strides in program.outputs]
    kernels = [kernel for _, kernel in frame.kernels]
    return Plan(kernels, setup, steps, next(frame.next_word), constants, setup_arena, arena, outputs, program.checks)
