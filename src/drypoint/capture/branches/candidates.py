"""A loop over the distinct indices that the data has picked is a loop over all indices, with a branch in each turn.

That is how a mixture of experts visits those that have work: `for expert in chosen.unique().tolist()`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.host.calls import revive
from drypoint.ir import ops, sizes
from drypoint.ir.calls import Call
from drypoint.ir.graph import Value
from drypoint.pytrace import kinds
from drypoint.pytrace.tracer import rule

_MOST = 1024  # indices
# Operators whose results hold only elements of their first operand, and those of a vector in their order.
_MOVING = frozenset(
    """select slice view reshape _unsafe_view squeeze unsqueeze flatten unbind t transpose permute expand
    detach alias clone contiguous _to_copy""".split()
)
# Those that give positions along an axis: which of their results that is, and which argument names the axis.
_POSITIONS = {"topk": (1, 2), "sort": (1, 1), "max": (1, 1), "min": (1, 1)}
_POSITIONS |= dict.fromkeys(("argsort", "argmax", "argmin"), (0, 1))


class Candidate(kinds.Transient):
    """One of all the indices. `make` gives whether it has been picked, and the item that the loop then gets."""

    def __init__(self, make: Callable[[], tuple[Value, Any]]) -> None:
        self.make = make


class PickedList(kinds.Transient):
    """Stands for `indices.tolist()` where the program only loops over that."""

    def __init__(self, t: TorchTracer, indices: TracedTensor) -> None:
        self.t, self.indices = t, indices

    def __iter__(self) -> Iterator[Any]:
        return iter(self.t.call(torch.Tensor.tolist, self.indices))


rule(PickedList.__iter__)(lambda t, method, picked: method(picked))


def _name(value: Value) -> str:
    call = Call.of(value.node) if value.node else None
    return call.target.split(".")[1] if call and call.is_aten else ""


def _before_moves(value: Value) -> Iterator[Value]:
    """`value`, and the integers that it is made of by ever more moves."""
    yield value
    while (node := value.node) and (_name(value) in _MOVING or node.op in (ops.reshape, ops.permute, ops.strided)):
        if value.dtype.kind != "i" or value.dtype.itemsize < 4:
            return
        yield (value := node.inputs[0])


def _positions_below(value: Value) -> sizes.Size | None:
    """The length of the axis along which `value` holds positions."""
    *_, value = _before_moves(value)
    result, place = _POSITIONS.get(_name(value), (None, 0))
    if value.node is None or value.node.outputs.index(value) != result or not (shape := value.node.inputs[0].shape):
        return None
    args, named = revive(Call.stored(value.node.attrs).arguments, value.node.inputs, lambda size: size)
    axis = args[place] if args[place:] else named.get("dim", None if _name(value) in ("argmax", "argmin") else -1)
    return sizes.product(shape) if axis is None else shape[axis] if type(axis) is int else None


def count_candidates(t: TorchTracer, tensor: Any) -> int | None:
    """If `tensor` holds, in rising order, a number of indices that depends on data: the number that they are below."""
    if type(tensor) is not TracedTensor or t.class_of(tensor) is not torch.Tensor or t.subclasses.in_use:
        return None
    length, *rest = tensor.state.view.shape or (1,)
    if not t.symbols.is_late(length) or any(size != 1 for size in rest):
        return None
    steps = [*_before_moves(tensor.state.read())]
    source, count = steps[-1], None
    if not source.node or any([n for n in step.shape if n != 1] != [length] for step in steps):
        return None
    if _name(source) == "nonzero" and source.node.inputs[0].rank == 1:
        count = source.node.inputs[0].shape[0]
    elif _name(source) in ("_unique", "_unique2") and source is source.node.outputs[0] and "body" in source.node.attrs:
        count = _positions_below(source.node.inputs[0])
    return count if isinstance(count, int) and count <= _MOST else None


def candidates(t: TorchTracer, indices: TracedTensor, count: int, on_write: Callable[[], None] | None) -> list[Any]:
    """With `on_write`, the items are rows of `indices`, and it is called if either changes. Else they are ints."""
    row = (1,) * (indices.dim() - 1)
    picked = t.operate(lambda x: (x[(slice(None), *(0 for _ in row), None)] == torch.arange(count)).any(0), indices)

    def make(number: int) -> tuple[Value, Any]:
        predicate = t.value(t.operate(lambda: picked[number]))
        if on_write is None:
            return predicate, number
        item = t.operate(lambda: torch.full(row, number, dtype=indices.dtype))
        for tensor in (item, indices):
            tensor.state.storage.before_write.append(on_write)
        return predicate, item

    return [Candidate(lambda number=number: make(number)) for number in range(count)]  # type: ignore[misc]
