"""The memory of a transform: two arrays between which its points go to and fro, and its tables.

Each array or table has its real parts and then its imaginary ones, with slack around both. So whole vectors can be read
and written at any position, and what lies past the end is never used.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from drypoint.codegen.fourier.butterflies import Complex
from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Function, Index, Int, Pointer, Reg
from drypoint.ir.kernels import FOURIER_SLACK, Expr, FourierTransform
from drypoint.ir.sizes import hint

_MARGIN = 16  # the part of the slack that comes before the first position: the lanes of the widest vector


class Table(enum.IntEnum):
    ROOTS = 0  # of unity, as many as the padded points
    FIRST = 1  # the same, in the order in which the first pass reads vectors of them
    HALVES = 2  # those that join the even and the odd points of a real transform, times -i
    CHIRP = 3
    SPECTRUM = 4  # of the conjugate chirp, over the number of padded points


class Workspace(NamedTuple):
    """A `side` is 0 or 1, and picks an array. `across`, each position of an array holds a vector of rows."""

    arrays: Pointer
    tables: Pointer
    padded: Index
    across: bool

    @property
    def k(self) -> Function:
        return self.arrays.k

    @property
    def lanes(self) -> int:
        return self.k.target.lanes(self.arrays.dtype)

    @property
    def rows(self) -> int:
        """How many are transformed together."""
        return self.lanes if self.across else 1

    @property
    def room(self) -> Index:
        """From the real parts to the imaginary ones, in positions. Both start on a whole vector."""
        return (self.padded + FOURIER_SLACK) // _MARGIN * _MARGIN

    def positions(self, start: Index, stop: Index) -> Iterator[Index]:
        """A loop with one vector for each turn."""
        return self.k.loop(start, stop, self.lanes // self.rows)

    def array(self, side: Index) -> "Planes":
        """Its elements are floats, of which each position has `rows`."""
        return Planes.at(self.arrays + (side * 2 * self.room + _MARGIN) * self.rows, self.room * self.rows)

    def table(self, table: Table) -> "Planes":
        return Planes.at(self.tables + 2 * int(table) * self.room, self.room)

    def read(self, side: Index, position: Index, width: int = 0) -> Complex:
        return (self.array(side) + position * self.rows).load(width or self.lanes)

    def read_backwards(self, side: Index, position: Index) -> Complex:
        """As `read`, but lanes that are further positions count down."""
        if self.across:
            return self.read(side, position)
        planes = self.array(side) + position
        return Complex(planes.real.load_spaced(self.lanes, -1), planes.imaginary.load_spaced(self.lanes, -1))

    def write(self, side: Index, position: Index, value: Complex) -> None:
        (self.array(side) + position * self.rows).store(value)

    def look_up(self, table: Table, position: Index) -> Complex:
        """The entries that go with what `read` gives."""
        return (self.table(table) + position).load(self.lanes // self.rows)

    def zero(self, width: int) -> Reg:
        return self.k.literal(0, self.arrays.dtype).widen(width)


class Planes:
    """The addresses of the two parts of a complex number."""

    def __init__(self, real: Pointer, imaginary: Pointer) -> None:
        self.real, self.imaginary = real, imaginary

    @staticmethod
    def at(real: Pointer, gap: Index) -> "Planes":
        return Planes(real, real + gap)

    def __add__(self, index: Index) -> "Planes":
        return Planes(self.real + index, self.imaginary + index)

    def load(self, width: int) -> Complex:
        return Complex(self.real.load(width), self.imaginary.load(width))

    def store(self, value: Complex) -> None:
        self.real.store(value.real)
        self.imaginary.store(value.imaginary)


def provided(k: Function, a: Index, relation: str, b: Index, carried: list[Reg] | None = None) -> Iterator[None]:
    """Use as `for _ in provided(...)`: code for the case that `a` is `eq` or `ne` to `b`, unless that cannot be."""
    if isinstance(a, int) and isinstance(b, int):
        yield from [None] if (a == b) == (relation == "eq") else []
    else:
        with k.when(k.test(a, relation, b), carried):
            yield None


def open_workspace(
    k: KernelFunction, transform: FourierTransform, tables: Expr, across: bool
) -> tuple[Workspace, Index]:
    """The workspace of a kernel, and the number of complex points."""
    rows = k.target.lanes(tables.dtype) if across else 1
    arrays = k.allocate(tables.dtype, (4 * (transform.padded + FOURIER_SLACK) + _MARGIN) * rows)
    if isinstance(transform.size, int):
        return Workspace(arrays, k.address(tables, []), hint(transform.padded), across), hint(transform.points)
    size = k.size(transform.size)
    points = k.choose(k.test(size % 2, "eq", 0), size // 2, size) if transform.is_real else size
    return Workspace(arrays, k.address(tables, []), _padded(k, points), across), points


def _padded(k: Function, points: Index) -> Int:
    """As `FourierTransform.padded`, at run time, when the radices are fewer."""
    rest = [k.scalar(k.max(points, 1))]
    for factor in (2, 3, 5, 7):
        with k.repeat(rest) as leave:
            leave(k.test(rest[0].index % factor, "ne", 0))
            rest[0] = k.scalar(rest[0].index // factor)
    needed = k.max(points * 2 - 1, 4)
    unit = (k.scalar(1) << k.scalar(61 - Int(k, k.call("i64", "llvm.ctlz.i64", needed, "i1 true")))).index
    return k.choose(k.test(rest[0].index, "eq", 1), points, (needed + unit - 1) // unit * unit)
