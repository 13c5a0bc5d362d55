"""Kernels: loop nests over buffers. The passes make them and the code generator emits them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Location
from drypoint.ir.sizes import Shape, Size, Symbol


class Target(NamedTuple):
    """A kind of CPU. A matmul tile is `rows` by `vectors` registers of `vector_bytes`."""

    name: str
    features: tuple[str, ...]
    vector_bytes: int
    rows: int
    vectors: int

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // max(dtype.itemsize, 4))

    def panel(self, dtype: DType) -> int:
        return self.lanes(dtype) * self.vectors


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
    locations: tuple[Location, ...] = ()  # of the nodes whose arithmetic fills it


class Expr(NamedTuple):
    """A scalar at each point of a loop nest. `op` names a pointwise op, or is one of:

    - `index`: `offset + dot(strides, point)`.
    - `load`: the element of `buffer` at that index. With `args = (shift, guard)`, `shift` is added to the index,
      and where `guard` is false nothing is read and the result is zero.
    - `literal`: the number written in `text`. Text keeps 0.0 and -0.0 apart, and NaN equal to itself.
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
    them. The first `serial` axes run in order on one thread; there, `combine` merges with what is in memory.
    """

    shape: Shape
    stores: tuple[Store, ...]
    reduced: int = 0
    across: bool = False
    serial: int = 0


class Rows(NamedTuple):
    """Loops that share their first axes, `outer[i]` of them in stage `i`: each of `length` rows goes through all."""

    length: Size
    stages: tuple[Loop, ...]
    outer: tuple[int, ...]


class Tiling(NamedTuple):
    """How a `Contraction` runs. One task covers `rows` by `columns` of the result, `depth` at a time.

    `direct` broadcasts elements of `a` against vectors of `b`; `swapped` is the reverse; `dot` runs vectors along the
    depth. The operand that supplies vectors is either `packed` already, or packed block by block inside each task.
    """

    form: Literal["direct", "swapped", "dot"]
    rows: int
    columns: int
    depth: int
    packed: bool


class Contraction(NamedTuple):
    """`result = sum over depth of a * b` at each point of `shape`, then `stores`.

    `shape` is `batch` axes, then the row axes (along which only `a` varies), then one column axis (only `b`).
    The strides of `a` and `b` cover `shape + depth`.
    """

    shape: Shape
    batch: int
    depth: Shape
    a: Expr
    b: Expr
    tiling: Tiling
    stores: tuple[Store, ...]


class Pack(NamedTuple):
    """Copy a load over `batch + lanes + depth` to `[batch][panel][depth][lane in the panel]`."""

    batch: Shape
    lanes: Shape
    depth: Shape
    stores: tuple[Store]


class Attention(NamedTuple):
    """The strides of each operand cover `batch` and its own last two axes."""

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
    stores: tuple[Store]


class Sort(NamedTuple):
    """The positions that put the last axis of the load in order."""

    shape: Shape
    descending: bool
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
    """The steps of `test` set `condition`. Those of `body` run while it holds."""

    condition: Expr
    test: tuple[Any, ...]
    body: tuple[Any, ...]


Kernel = Loop | Rows | Contraction | Pack | Attention | Sort
Task = Kernel | HostCall | Bind | Branch | While


def leaves(item: Any) -> Iterator[Expr]:
    """Every `load` and `index` in an expression, a kernel or a tuple of them, store targets included."""
    if type(item) is Expr:
        if item.op == "load" or item.op == "index":
            yield item
        item = item.args
    for part in item:
        if isinstance(part, tuple):
            yield from leaves(part)


def map_leaves(item: Any, change: Callable[[Expr], Expr]) -> Any:
    """`item` with `change` applied to what `leaves` yields, innermost first."""
    if type(item) is Expr:
        if item.args:
            item = Expr(item.op, item.dtype, tuple([map_leaves(arg, change) for arg in item.args]), *item[3:])
        return change(item) if item.op == "load" or item.op == "index" else item
    return tuple.__new__(type(item), [map_leaves(part, change) if isinstance(part, tuple) else part for part in item])


def restride(item: Any, change: Callable[[Shape], Shape]) -> Any:
    return map_leaves(item, lambda leaf: Expr(*leaf[:4], change(leaf.strides), leaf.offset))


def permuted(item: Any, axes: tuple[int, ...] | list[int]) -> Any:
    """`item` over a loop nest whose axes are `axes` of the old one. An axis left out stays at 0."""
    return restride(item, lambda strides: layout.pick(strides, axes))


def reshaped(item: Any, shape: Shape, new: Shape) -> Any:
    """`item` over `new` instead of `shape`, in the same row-major order; None if strides cannot express that."""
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
