"""Make torch's aliasing and mutation functional: know, at each moment, which value of the graph a tensor holds.

A cell is a piece of memory: a storage made in the call, or a tensor from outside. Any tensor is a window on a cell.
A write gives the cell a new value and forgets its windows, which are derived again from their strides when read.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from drypoint.capture import torch_internals
from drypoint.capture.dtypes import FROM_TORCH
from drypoint.ir import ops
from drypoint.ir import strides as layout
from drypoint.ir.graph import TensorType, Value
from drypoint.ir.sizes import Shape, hint, product


class Unsupported(Exception):
    """The call did something with tensors that cannot be replayed."""


class Window(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def type(self) -> TensorType:
        if self.dtype not in FROM_TORCH:
            raise Unsupported(f"a tensor of {self.dtype}")
        return TensorType(FROM_TORCH[self.dtype], self.shape)

    @property
    def overlaps_itself(self) -> bool:
        reach = 0
        for stride, size in sorted((stride, size) for size, stride in zip(self.shape, self.strides) if size > 1):
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False


def window(tensor: torch.Tensor) -> Window:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported(f"a tensor that is not a dense one on the CPU ({tensor.layout} on {tensor.device})")
    if tensor.is_conj() or tensor.is_neg():
        raise Unsupported("a lazily conjugated or negated tensor")
    return Window(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass(eq=False)
class Cell:
    base: Window
    value: Value
    outside: torch.Tensor | None = None
    blank: bool = False  # allocated, and not yet written by any op that was seen
    windows: dict[Window, Value] = field(default_factory=dict)


class Memory:
    def __init__(self) -> None:
        self._cells: dict[int, list[Cell]] = {}  # by storage; tensors from outside may share one, or may not next time
        self._outside: dict[int, tuple[torch.Tensor, Cell]] = {}  # those tensors and their views, by id
        self._held: list[int] = []

    def release(self) -> None:
        while self._held:
            torch_internals.free_storage_key(self._held.pop())

    def add(self, tensor: torch.Tensor, value: Value, outside: bool = False) -> Cell:
        cell = Cell(window(tensor), value, tensor if outside else None)
        self._held.append(torch_internals.hold_storage_key(tensor))
        if outside:
            self._cells.setdefault(torch_internals.storage_key(tensor), []).append(cell)
            self._outside[id(tensor)] = (tensor, cell)
        else:
            self._cells[torch_internals.storage_key(tensor)] = [cell]
        return cell

    def has(self, tensor: torch.Tensor) -> bool:
        return torch_internals.storage_key(tensor) in self._cells

    def cell(self, tensor: torch.Tensor) -> Cell:
        if id(tensor) in self._outside:
            return self._outside[id(tensor)][1]
        seen, cells = window(tensor), self._cells.get(torch_internals.storage_key(tensor), [])
        if len(cells) > 1:
            cells = [cell for cell in cells if seen == cell.base or seen in cell.windows]
        if len(cells) != 1:
            raise Unsupported("a tensor whose origin was not seen")
        return cells[0]

    def alias(self, view: torch.Tensor, cell: Cell, value: Value | None) -> None:
        if cell.outside is not None:
            self._outside[id(view)] = (view, cell)
        if value is not None:
            cell.windows[window(view)] = value

    def read(self, tensor: torch.Tensor) -> Value:
        cell, seen = self.cell(tensor), window(tensor)
        if seen == cell.base:
            return cell.value
        if seen not in cell.windows:
            if 0 in seen.shape:
                return ops.full(value=0, shape=seen.shape, dtype=seen.type.dtype)
            order, strides, offset = _locate(cell, seen)
            memory = ops.permute(cell.value, axes=order)
            cell.windows[seen] = ops.strided(memory, shape=seen.shape, strides=strides, offset=offset)
        return cell.windows[seen]

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        cell, seen = self.cell(tensor), window(tensor)
        if 0 in seen.shape:
            return
        if seen.overlaps_itself or cell.base.overlaps_itself:
            raise Unsupported("writing to a tensor whose elements overlap")
        if seen == cell.base:
            cell.value = value
        else:
            order, strides, offset = _locate(cell, seen)
            updated = ops.update(ops.permute(cell.value, axes=order), value, strides=strides, offset=offset)
            cell.value = ops.permute(updated, axes=layout.inverse(order))
        cell.windows, cell.blank = {seen: value}, False


def _locate(cell: Cell, seen: Window) -> tuple[tuple[int, ...], Shape, int]:
    """The cell's axes in memory order, and `seen` as strides and an offset in that row-major order."""
    base = cell.base
    order = layout.memory_order(base.strides)
    shape, strides = layout.pick(base.shape, order), layout.pick(base.strides, order)
    runs = layout.collapse(shape, strides)
    steps = layout.reshape(shape, strides, runs) or ()
    moves = layout.compose([*map(hint, runs)], [*map(hint, steps)], seen.shape, seen.strides, seen.offset - base.offset)
    if moves is None or seen.dtype is not base.dtype or product(shape) == 0:
        raise Unsupported("a view that reinterprets a tensor's memory, or reaches outside it")
    weights = layout.dense(runs)
    found = tuple(layout.dot([along[axis] for along, _ in moves], weights) for axis in range(len(seen.shape)))
    return order, found, hint(layout.dot([start for _, start in moves], weights))
