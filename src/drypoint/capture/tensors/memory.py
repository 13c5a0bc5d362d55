"""The tensors of a recorded program. They hold no data, but know at each moment which value of the graph they are.

A `Storage` is a piece of memory: one made in the call, or a tensor from outside. Any tensor is a `View`
of one. A write gives the storage a new value, from which its other views are derived again when they are read.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from drypoint._errors import Category
from drypoint.host import internals
from drypoint.host.dtypes import FROM_TORCH, TO_TORCH
from drypoint.host.tensors import overlaps
from drypoint.ir import ops
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph, TensorType, Value, cursor
from drypoint.ir.sizes import Shape, Size, hint, product, typical
from drypoint.lowering.assumptions import fixed
from drypoint.lowering.helpers import from_pairs
from drypoint.pytrace.refusals import Unsupported


class View(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size
    device: torch.device

    @staticmethod
    def of(type: TensorType) -> View:
        return View(TO_TORCH[type.dtype], type.shape, layout.dense(type.shape), 0, torch.device("cpu"))

    @property
    def type(self) -> TensorType:
        if self.dtype not in FROM_TORCH:
            raise Unsupported(f"a tensor of {self.dtype}")
        return TensorType(FROM_TORCH[self.dtype], self.shape)

    @property
    def dense(self) -> bool:
        return 0 in self.shape or layout.is_dense(self.shape, self.strides)

    @property
    def overlaps_itself(self) -> bool:
        return overlaps([*map(typical, self.shape)], [*map(typical, self.strides)])

    def as_pairs(self) -> View:
        """The same complex numbers, as floats with a last axis for their two parts."""
        strides = (*(2 * step for step in self.strides), 1)
        return View(self.dtype.to_real(), (*self.shape, 2), strides, 2 * self.offset, self.device)

    def as_complex(self) -> View:
        """The reverse of `as_pairs`."""
        strides = tuple([step // 2 for step in self.strides[:-1]])
        return View(self.dtype.to_complex(), self.shape[:-1], strides, self.offset // 2, self.device)


next_serial = itertools.count().__next__
GENERATOR_STATE = View(torch.int64, (632,), (1,), 0, torch.device("cpu"))


def is_generator_state(port: Value) -> bool:
    """Whether an input of a graph holds a generator's state. The name alone could be that of a user's tensor."""
    return port.name == "rng_state" and port.type == GENERATOR_STATE.type


def view_of(tensor: torch.Tensor) -> View:
    """Of a real tensor, counted from its first element."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported("a sparse, nested or quantised tensor", Category.LAYOUT)
    return View(tensor.dtype, tuple(tensor.shape), tensor.stride(), 0, tensor.device)


@dataclass(eq=False)
class Storage:
    base: View
    value: Value
    graph: Graph  # the one that it was made in
    serial: int  # in the order of their making; 0 for one from outside
    outside: torch.Tensor | None = None
    inference: bool = False
    tracked: bool = False  # whether autograd has a history for what it holds
    rerouted: bool = False  # whether a hook or a custom backward lies between it and one of its views
    cloned_from: tuple[Storage, View] | None = None  # if eager may not have copied, where a size is 1
    copy_of: Storage | None = None  # the one that it shares memory with in eager
    stays_inside: str = ""  # if it must not outlive the call, the cause of the refusal
    sharers: Sequence[Storage] = ()  # all that a loop may have made one piece of memory with it, the oldest first
    outdated: str = ""  # if it must not be read any more, the cause of the refusal
    epoch: int = 0
    before_write: list[Callable[[], None]] = field(default_factory=list)  # what a write would make a difference to
    before_read: tuple[Callable[[], None], ...] = ()  # what the next read must be preceded by

    @property
    def origin(self) -> Storage:
        """What is the same for all that may be one piece of memory in eager."""
        return self.sharers[0] if self.sharers else self.copy_of or self

    def require_current(self) -> None:
        if self.outdated:
            raise Unsupported(self.outdated, Category.ALIASING)
        if self.before_read:
            pending, self.before_read = self.before_read, ()
            for callback in pending:
                callback()


class WrapperStorage(Storage):
    """Stands for the memory of a wrapper subclass `cls`, which has none: its contents are in its inner tensors."""

    def __init__(self, base: View, cls: type, outside: torch.Tensor | None = None) -> None:
        self.base, self.cls, self.outside, self.graph, self.serial, self.before_write = (
            base,
            cls,
            outside,
            cursor.graph,
            0,
            [],
        )

    def _refuse(self, *_: Any) -> Any:
        raise Unsupported(
            f"using the tensor subclass {self.cls.__name__} where only a plain tensor can be", Category.TENSOR_SUBCLASS
        )

    value: Any = property(_refuse, _refuse)


def is_wrapper(value: Any) -> bool:
    return type(value) is TracedTensor and type(value.state.storage) is WrapperStorage


@dataclass(eq=False, slots=True)
class TensorState:
    storage: Storage
    view: View
    value: Value | None = None  # valid while `epoch` is the storage's
    epoch: int = -1
    outside: torch.Tensor | None = None  # the real tensor that this one is the twin of
    cls: type = torch.Tensor
    serial: int = field(default_factory=next_serial)  # in the order of their making

    def read(self) -> Value:
        storage, seen = self.storage, self.view
        storage.require_current()
        if self.epoch == storage.epoch and self.value is not None:
            return self.value
        if seen == storage.base:
            return storage.value
        if 0 in seen.shape:
            return ops.constant(data=b"", shape=tuple(map(fixed, seen.shape)), dtype=seen.type.dtype)
        value = _viewed(storage.value, storage.base, seen)
        if cursor.graph is storage.graph:
            self.value, self.epoch = value, storage.epoch
        return value

    def write(self, value: Value) -> None:
        storage, seen = self.storage, self.view
        if cursor.graph is not storage.graph:
            raise Unsupported("changing a tensor from outside a branch, a loop or a backward pass")
        if 0 in seen.shape:
            return
        if not (seen.dense and storage.base.dense) and (seen.overlaps_itself or storage.base.overlaps_itself):
            raise Unsupported("writing to a tensor whose elements overlap", Category.ALIASING)
        while storage.before_write:
            storage.before_write.pop()()
        storage.value = _updated(storage.value, storage.base, seen, value)
        storage.epoch += 1
        self.value, self.epoch = value, storage.epoch


class TracedTensor(torch.Tensor):
    __slots__ = ("state",)
    __torch_function__ = internals.NO_TORCH_FUNCTION
    state: TensorState

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was given a tensor that exists only in a recording")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `super()` works in the methods of a wrapper subclass."""
        return getattr(getattr(getattr(self, "state", None), "storage", None), "cls", TracedTensor)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<recorded {self.state.view.type}>"


def _viewed(whole: Value, base: View, seen: View) -> Value:
    """What `seen` holds, in memory that holds `whole` as `base`. One of the two may be complex, and the other real."""
    if seen == base:
        return whole
    if seen.dtype is not base.dtype:
        if base.dtype.is_complex:
            return _viewed(ops.pairs(whole), base.as_pairs(), seen)
        return from_pairs(_viewed(whole, base, seen.as_pairs()))
    order, strides, offset = _locate(base, seen)
    return ops.strided(ops.permute(whole, axes=order), shape=seen.shape, strides=strides, offset=offset)


def _updated(whole: Value, base: View, seen: View, part: Value) -> Value:
    """`whole`, once `part` is written to `seen`."""
    if seen == base:
        return part
    if seen.dtype is not base.dtype:
        if base.dtype.is_complex:
            return from_pairs(_updated(ops.pairs(whole), base.as_pairs(), seen, part))
        return _updated(whole, base, seen.as_pairs(), ops.pairs(part))
    order, strides, offset = _locate(base, seen)
    updated = ops.update(ops.permute(whole, axes=order), part, strides=strides, offset=offset)
    return ops.permute(updated, axes=layout.inverse(order))


def _locate(base: View, seen: View) -> tuple[tuple[int, ...], Shape, Size]:
    """The axes of `base` in memory order, and `seen` as strides and an offset in that row-major order."""
    order = layout.memory_order(base.strides)
    if base.dense:
        return order, tuple([0 if n == 1 else step for n, step in zip(seen.shape, seen.strides)]), seen.offset
    shape, strides = ([*map(fixed, layout.pick(sizes, order))] for sizes in (base.shape, base.strides))
    runs = layout.collapse(tuple(shape), tuple(strides))
    steps = layout.reshape(tuple(shape), tuple(strides), runs) or ()
    view = [*map(fixed, seen.shape)], [*map(fixed, seen.strides)], fixed(seen.offset)
    moves = layout.compose([*map(hint, runs)], [*map(hint, steps)], *view)
    if moves is None or product(shape) == 0:
        raise Unsupported("a view that reaches outside its tensor", Category.ALIASING)
    weights = layout.dense(runs)
    found = tuple(layout.dot([along[axis] for along, _ in moves], weights) for axis in range(len(seen.shape)))
    return order, found, layout.dot([start for _, start in moves], weights)
