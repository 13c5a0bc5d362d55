"""Kernels: loop nests over buffers. The passes make them and the code generator emits them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from drypoint.ir import strides as layout
from drypoint.ir.dtypes import HALVES, DType, Number
from drypoint.ir.graph import Location
from drypoint.ir.integers import PANEL
from drypoint.ir.sizes import Shape, Size, Symbol, hint, round_up


class Target(NamedTuple):
    """A kind of CPU. A matmul tile is `rows` by `vectors` registers of `vector_bytes`, and sums `depth` at a time.

    With `pairs`, it multiplies bfloat16 two at a time. A tile of 8-bit or 16-bit integers has `rows8` or `rows16` rows.
    A kernel is cut up for `cores`, but runs on any number.
    """

    name: str
    features: tuple[str, ...]
    vector_bytes: int
    rows: int
    vectors: int
    depth: int = 256
    pairs: bool = False
    rows8: int = 6
    rows16: int = 6
    cores: int = 4

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // max(dtype.itemsize, 4))

    def panel(self, dtype: DType) -> int:
        return self.lanes(dtype) * self.vectors

    def integer_tile(self, bits: int) -> tuple[int, int]:
        """The rows and the columns of a tile, for weights of `bits`."""
        return self.rows16 if bits == 16 else self.rows8, max(self.panel(DType.i32), PANEL)


PAIR = DType.u32  # as an operand of a contraction: two bfloat16 that are neighbours along the depth


FEW_ROWS = 3  # so many rows of a matmul, or queries, go by dot products on operands that are read in place


_LARGEST_RADIX = 31  # of a pass of a Fourier transform whose size is fixed
FOURIER_SLACK = 96  # elements beside an array of such a transform, which its vectors may run into


NARROW = HALVES | {DType.i8}  # what a contraction widens to float32 as it reads


def widened(dtype: DType) -> DType:
    return DType.f32 if dtype in NARROW else dtype


def summed_in(dtype: DType) -> DType:
    """The type that products of `dtype` are added in."""
    return dtype if dtype is DType.f64 else DType.f32


@dataclass(eq=False)
class Buffer:
    """`size` elements of memory. A `constant` one is the same at every call, so it is filled once.

    `temp` lives in the arena, `local` in a thread's scratch space, `register` nowhere. `host` is allocated by a
    `HostCall`, `data` holds given bytes, and `status` is the word in which a failed check leaves its number.
    A `pinned` one passes into or out of a branch or a loop, so it stays a buffer of its own.
    """

    role: Literal["input", "output", "temp", "local", "register", "host", "data", "status"]
    dtype: DType
    size: Size
    constant: bool = False
    data: bytes = b""
    pinned: bool = False
    fences: int = 0  # how many of the graph's fences come before the step that fills it
    locations: tuple[Location, ...] = ()  # of the nodes whose arithmetic fills it

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize


class Expr(NamedTuple):
    """A scalar at each point of a loop nest. `op` names a pointwise op, or is one of:

    - `index`: `offset + dot(strides, point)`.
    - `load`: the element of `buffer` at that index. With `args = (shift, guard)`, `shift` is added to the index,
      and where `guard` is false nothing is read and the result is zero. The index counts elements of the load's own
      `dtype`, which for the parts of complex numbers is not the buffer's.
    - `literal`: the number written in `text`. Text keeps 0.0 and -0.0 apart, and NaN equal to itself.
    - `number`: the 64 bits of `offset`, a symbol that each step gives a value.
    - `pair`: its two arguments, as a `PAIR`.
    - `complex`: its two arguments, as the parts of a complex number.
    - `cast`, and `result`, which stands for what the enclosing kernel computes.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    buffer: Any = None
    strides: Shape = ()
    offset: Size = 0
    text: str = ""

    @property
    def plain(self) -> bool:
        return self.op == "load" and not self.args

    @property
    def number(self) -> Number:
        return float(self.text) if self.dtype.kind == "f" else int(self.text)

    def varies(self, axis: int) -> bool:
        return (bool(self.strides) and self.strides[axis] != 0) or any(arg.varies(axis) for arg in self.args)


def literal(number: Number, dtype: DType) -> Expr:
    return Expr("literal", dtype, text=repr(float(number) if dtype.kind == "f" else int(number)))


def load(buffer: Buffer, strides: Shape, offset: Size = 0) -> Expr:
    return Expr("load", buffer.dtype, (), buffer, strides, offset)


NO_SHIFT, NO_GUARD = literal(0, DType.i64), literal(True, DType.bool)


class Store(NamedTuple):
    target: Expr
    value: Expr
    combine: str | None = None


class Loop(NamedTuple):
    """Each store, in order, at each point of `shape`. A store may load what an earlier one wrote at that point.

    The last `reduced` axes are reduced by the stores' `combine`, vectorised along them, or `across` the axis before
    them; stores with no `combine` then run on the results. The first `serial` axes run in order on one thread;
    there, `combine` merges with what is in memory.
    In a `split` reduction, axis 0 counts parts: each takes its share of the terms, and has results of its own.
    """

    shape: Shape
    stores: tuple[Store, ...]
    reduced: int = 0
    across: bool = False
    serial: int = 0
    split: bool = False


class Rows(NamedTuple):
    """Loops that share their first axes, `outer[i]` of them in stage `i`: each of `length` rows goes through all."""

    length: Size
    stages: tuple[Loop | Recode, ...]
    outer: tuple[int, ...]


Form = Literal["direct", "swapped", "dot", "narrow", "scaled", "winograd", "integer"]
Packing = Literal["ahead", "inside", "never"]


class Tiling(NamedTuple):
    """How a `Contraction` runs. One task covers `rows` by `columns` of the result, `depth` at a time.

    `direct` broadcasts elements of `a` against vectors of `b`; `swapped` is the reverse; `dot` runs vectors along the
    depth, and so does `narrow`, for very few columns; `scaled` adds up rows of `b`. The operand that supplies vectors
    is packed `ahead`, block by block `inside` each task, or `never`. With `strips`, each task also copies the broadcast
    operand, which is not contiguous along the depth.
    `winograd` is `direct` for a 3 by 3 convolution, whose `rows` count squares of 2 by 2 results.
    `integer` takes the operands of `integer_product`, with weights of `bits`, and `depth` is the length of a run.
    """

    form: Form
    rows: int
    columns: int
    depth: int
    packing: Packing
    strips: bool = False
    bits: int = 0


class Contraction(NamedTuple):
    """`result = sum over depth of a * b` at each point of `shape`, then `stores`.

    `shape` is `batch` axes, then the row axes (along which only `a` varies), then one column axis (only `b`).
    The strides of `a` and `b` cover `shape + depth`. Half floats are widened as they are read.
    If the rows may turn out to be few, `in_place` has both operands as they were before any packing.
    """

    shape: Shape
    batch: int
    depth: Shape
    a: Expr
    b: Expr
    tiling: Tiling
    stores: tuple[Store, ...]
    in_place: tuple[Expr, ...] = ()


class Pack(NamedTuple):
    """Copy a load over `batch + lanes + depth` to `[batch][panel][depth][lane in the panel]`."""

    batch: Shape
    lanes: Shape
    depth: Shape
    stores: tuple[Store]


class Recode(NamedTuple):
    """An op of `ir.integers` that changes the format of each row of the store's value, along the last axis of `shape`.

    The store's target has the start of each row. For weights, the last axes are columns, taps and depth, the target's
    stride along the columns is that between panels, and a second store takes the scales.
    """

    op: Literal["quantise_rows", "quantise_weights", "dequantise_weights"]
    shape: Shape
    bits: int
    run: int
    stores: tuple[Store, ...]
    panel: int = 1
    depth: int = 0  # of the weights that `dequantise_weights` gives


class Attention(NamedTuple):
    """The strides of each operand cover `batch` and its own last two axes. A second store takes the logsumexp."""

    batch: Shape
    queries: Size
    keys: Size
    head: int
    value_head: int
    q: Expr
    k: Expr
    v: Expr
    bias: Expr | None
    scale: float
    causal: bool
    stores: tuple[Store, ...]


class AttentionBackward(NamedTuple):
    """`stores` take the gradients of `q`, `k` and `v`. `logsumexp` and `delta` have one element for each query."""

    forward: Attention
    gradient: Expr
    logsumexp: Expr
    delta: Expr
    stores: tuple[Store, ...]


class Scan(NamedTuple):
    """The store's running `combine` along the last axis. With `across`, the axis before that goes in vectors."""

    shape: Shape
    across: bool
    stores: tuple[Store]


class Sort(NamedTuple):
    """The positions that put the last axis of the load in order."""

    shape: Shape
    descending: bool
    stores: tuple[Store]


class Places(NamedTuple):
    """The first `size` positions in `shape`, in row-major order, at which the store's value holds, and then -1."""

    shape: Shape
    size: Size
    stores: tuple[Store]


class FourierTransform(NamedTuple):
    """The attributes of an `fft` op, and the lengths that follow from them.

    A real transform of even size is a complex one of half as many points. If those have a large prime factor, they are
    padded to a length that has none, for a convolution with a chirp.
    """

    kind: str
    size: Size

    @property
    def is_real(self) -> bool:
        return self.kind in ("from_real", "to_real")

    @property
    def points(self) -> Size:
        """Of the complex transform. For a symbolic size it is an upper bound, as are the lengths below."""
        return self.size // 2 if self.is_real and isinstance(self.size, int) and self.size % 2 == 0 else self.size

    @property
    def padded(self) -> Size:
        """The points, or else the least number with three binary digits that leaves room for the convolution."""
        if not isinstance(rest := self.points, int):
            return 5 * rest // 2
        for factor in range(2, _LARGEST_RADIX + 1):
            while rest % factor == 0:
                rest //= factor
        needed = 2 * hint(self.points) - 1
        return self.points if rest == 1 else round_up(needed, 1 << needed.bit_length() - 3)

    @property
    def table_size(self) -> Size:
        """In floats: five tables of complex numbers."""
        return 10 * (self.padded + FOURIER_SLACK)


class FourierTables(NamedTuple):
    """Fill the store's target with the roots of unity, and what else a `Fourier` kernel looks up."""

    transform: FourierTransform
    stores: tuple[Store]


class Fourier(NamedTuple):
    """Transform each of `rows` of the store's value. The strides of the store cover `rows`, and then the points.

    Vectors run along the points, or `across` the last axis of `rows`.
    """

    transform: FourierTransform
    rows: Shape
    across: bool
    tables: Expr
    stores: tuple[Store]


class HostCall(NamedTuple):
    """A `call` node, run by the host between two native stretches."""

    attrs: dict[str, Any]
    shapes: tuple[Shape, ...]
    operands: tuple[Expr, ...]
    stores: tuple[Store, ...]


class Bind(NamedTuple):
    """A symbol takes the value of a load. Later steps can use it."""

    symbol: Symbol
    value: Expr


class Branch(NamedTuple):
    condition: Expr
    then: tuple[Any, ...]
    otherwise: tuple[Any, ...]


class While(NamedTuple):
    """The steps of `test` set `condition`. Those of `body` run while it holds.

    Unless it is `counted`, it may never end, so Ctrl-C can abandon the run in it.
    """

    condition: Expr
    test: tuple[Any, ...]
    body: tuple[Any, ...]
    counted: bool = False


Kernel = (
    Loop
    | Rows
    | Contraction
    | Pack
    | Recode
    | Attention
    | AttentionBackward
    | Scan
    | Sort
    | Places
    | Fourier
    | FourierTables
)
Task = Kernel | HostCall | Bind | Branch | While

_LEAVES = frozenset({"load", "index"})
_new: Any = tuple.__new__  # several times faster than a named tuple's own constructor


def leaves(item: Any) -> list[Expr]:
    """Every `load` and `index` in an expression, a kernel or a tuple of them, store targets included."""
    found: list[Expr] = []
    _collect((item,), found)
    return found


def _collect(items: Any, found: list[Expr]) -> None:
    for item in items:
        if type(item) is Expr:
            if item.op in _LEAVES:
                found.append(item)
            if item.args:
                _collect(item.args, found)
        elif isinstance(item, tuple):
            _collect(item, found)


def map_leaves(item: Any, change: Callable[[Expr], Expr], ops: frozenset[str] = _LEAVES) -> Any:
    """`item` with `change` applied to what `leaves` yields, or to other `ops`, innermost first."""
    if type(item) is Expr:
        if item.args:
            item = _new(Expr, (*item[:2], tuple([map_leaves(arg, change, ops) for arg in item.args]), *item[3:]))
        return change(item) if item.op in ops else item
    return _new(type(item), [map_leaves(part, change, ops) if isinstance(part, tuple) else part for part in item])


def restride(item: Any, change: Callable[[Shape], Shape]) -> Any:
    return map_leaves(item, lambda leaf: _new(Expr, (*leaf[:4], change(leaf.strides), *leaf[5:])))


def permuted(item: Any, axes: Sequence[int]) -> Any:
    """`item` over a loop nest whose axes are `axes` of the old one. An axis left out stays at 0."""
    return restride(item, lambda strides: tuple([strides[axis] for axis in axes]))


def reshaped(item: Any, shape: Shape, new: Shape) -> Any:
    """`item` over `new` instead of `shape`, in the same row-major order; None if strides cannot express that."""
    if shape == new:
        return item
    found = {strides: layout.reshape(shape, strides, new) for strides in {leaf.strides for leaf in leaves(item)}}
    return None if None in found.values() else restride(item, lambda strides: found[strides] or ())


def parts(task: Task) -> tuple[Task, ...]:
    """The tasks directly inside this one."""
    return task.stages if isinstance(task, Rows) else task[1] + task[2] if isinstance(task, Branch | While) else ()


def written(task: Task) -> list[Buffer]:
    own = [store.target.buffer for store in getattr(task, "stores", ())]
    return own + [buffer for part in parts(task) for buffer in written(part)]


def touched(item: Any) -> dict[Buffer, None]:
    """The buffers that `item` reads or writes, as an ordered set."""
    return {leaf.buffer: None for leaf in leaves(item) if leaf.buffer is not None}
