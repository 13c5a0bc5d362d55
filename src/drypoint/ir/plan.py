"""A plan: the steps that run a graph, and the frame through which they find their memory.

A frame is an array of 64-bit words, one for each call in flight: a header, then one address for each input, each
output, each result of a host call, and each region of memory.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from drypoint.ir.control import BAD_INDEX, STEERED
from drypoint.ir.graph import Location, TensorType
from drypoint.ir.kernels import Kernel
from drypoint.ir.sizes import Shape, Size, Symbol, symbols

# The header: the status word and its own address, the parallel-region function, each thread's scratch space,
# a word that is always 0, and the number of threads, which is set at each call along with the addresses after it.
STATUS, STATUS_ADDRESS, PARALLEL, SCRATCH, SCRATCH_STRIDE, ZERO, THREADS, HEADER = range(8)

# The driver's table holds, for each step, these words, then a (word of the frame, byte offset) pair per argument.
# The driver leaves in TICKS how long the step last took, by the processor's clock.
FUNCTION, ITEMS, GRAIN, LENGTH, TICKS, DETACHED, ARGUMENTS = range(7)
# In place of a function. A pause returns `-ITEMS` to the caller. A jump moves `ITEMS` words if its argument is 0.
PAUSE, JUMP = range(2)
# A jump with a `GRAIN` above 1 takes a break once the driver has run for that many ticks, so that signals are handled.
# The driver then returns `BREAK` minus the address of the step to go on from.
BREAK = -(1 << 32)
DRIVER = "run"
# Kernels that measure the machine. An item is `PROBE` operations of the first, or bytes of the second.
MULTIPLIER, READER, PROBE = "multiplier", "reader", 1 << 20
ALIGNMENT = 64


class Address(NamedTuple):
    word: int
    offset: Size


class Argument(NamedTuple):
    """What stands for a buffer in a plan's kernels, so that steps which differ only in their memory share code."""

    role: str  # "memory": the step's `number`th address; "local" or "register", as for buffers
    number: int


class Step(NamedTuple):
    """The step after a `detached` one may begin while that one, and any before it, still run.

    `numbers` are the values of its kernel's `step_number` symbols.
    """

    kernel: int
    addresses: tuple[Address, ...]
    locations: tuple[Location, ...] = ()
    detached: bool = False
    numbers: tuple[int, ...] = ()


def step_number(position: int) -> Symbol:
    """No graph can have a symbol of such a name."""
    return Symbol(f"#{position}", hint=4096)


class HostStep(NamedTuple):
    """`attrs` are those of the `call` node. The address of each result goes to its word in `results`."""

    attrs: dict[str, Any]
    operands: tuple[tuple[TensorType, Address], ...]
    results: tuple[int, ...]


class BindStep(NamedTuple):
    symbol: Symbol
    address: Address


class Jump(NamedTuple):
    """Unless the bool at `condition` is true, go on at step number `to`.

    One that `breaks` closes a loop in which the run may be abandoned, since no input has been changed by then.
    """

    condition: Address
    to: int
    breaks: bool = False


def addresses_of(step: Step | HostStep | BindStep | Jump) -> Sequence[Address]:
    if isinstance(step, Step):
        return step.addresses
    if isinstance(step, HostStep):
        return [address for _, address in step.operands]
    return [step.address if isinstance(step, BindStep) else step.condition]


class Region(NamedTuple):
    """Memory for buffers that are never alive together: as large as the largest of `sizes`, in bytes."""

    sizes: tuple[Size, ...]
    data: bytes = b""


class CheckKind(enum.Enum):
    """What the failure of a check means."""

    ERROR = enum.auto()  # eager raises
    INDEX_ERROR = enum.auto()  # the same, for an index
    STEERED = enum.auto()  # the program takes another path than the recorded one
    QUIRK = enum.auto()  # a lowering gives way to torch's own kernel


class Check(NamedTuple):
    """A `check` node, as a plan keeps it. Archives store these fields, so its kind follows from them."""

    error: bool
    message: str
    location: Location | None

    @property
    def kind(self) -> CheckKind:
        if self.error:
            return CheckKind.INDEX_ERROR if self.message == BAD_INDEX else CheckKind.ERROR
        return CheckKind.STEERED if self.message == STEERED else CheckKind.QUIRK


@dataclass
class Plan:
    """`setup` runs once, over `setup_arena`, and fills `constants`; `steps` run at each call, over `arena`.

    `late` gives, for each symbol that is bound during the run, the number of the step that binds it.
    """

    kernels: list[Kernel]
    setup: list[Step]
    steps: list[Step | HostStep | BindStep | Jump]
    words: int
    constants: dict[int, Region]
    setup_arena: dict[int, Region]
    arena: dict[int, Region]
    outputs: list[tuple[TensorType, Shape]]
    checks: list[Check]
    late: dict[str, int]


def stage_of(item: object, late: dict[str, int]) -> int:
    """The number of the step after which every size in `item` is known, or -1."""
    return max((late.get(symbol.name, -1) for symbol in symbols(item)), default=-1) if late else -1


class Launch(NamedTuple):
    """How to call a kernel: `items` units of work, `grain` to a task, the values of `symbols` after its addresses.

    The rest is for profiles: what it does, its floating-point operations, and the bytes that it reads and writes.
    """

    items: Size
    grain: int
    scratch: Size
    symbols: tuple[Symbol, ...]
    summary: str = ""
    flops: Size = 0
    traffic: Size = 0


class Image(NamedTuple):
    """Object code for a plan. It defines `DRIVER`, and `kernel_name(i)` for each launch."""

    code: bytes
    launches: list[Launch]


def kernel_name(number: int) -> str:
    return f"kernel{number}"
