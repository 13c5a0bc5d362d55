"""Slices in a rolled loop whose bounds come from tensors, as when each detection's mask is pasted into its box.

The lowering of a slice asks whether each bound is negative or past the end, and each question would double the ways
through the turn. Here the graph clips the bounds, and nothing is asked.
"""

from typing import Any

import torch

from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, scalar

_PLAIN_INDICES = (int, slice, type(None), type(...))


def has_computed_bound(t: TensorTracer, part: Any) -> bool:
    """Whether `part` of an index is such a slice."""
    if not t.turn or type(part) is not slice or part.step is not None:
        return False
    bounds = [x for x in (part.start, part.stop) if x is not None]
    are_integers = all(type(x) is torch.SymInt or (type(x) is int and abs(x) < 2**62) for x in bounds)
    return are_integers and any((node := node_of(x)) and node.size is None and node.value for x in bounds)


def sliced(t: TensorTracer, x: TracedTensor, axis: int, part: slice) -> Any:
    assert t.turn
    size = scalar(x.state.view.shape[axis], DType.i64)

    def clipped(bound: Any) -> Value:
        value = t.numbers.value(bound, DType.i64)
        return pw.minimum(pw.relu(pw.where(value < 0, value + size, value)), size)

    first = clipped(0 if part.start is None else part.start)
    count = pw.relu((size if part.stop is None else clipped(part.stop)) - first)
    start = 0 if part.start is None else t.turn.size_of(first)
    return x.narrow(axis, t.numbers.of_size(start), t.numbers.of_size(t.turn.size_of(count)))


def fitted(t: TensorTracer, source: Any, x: Any, index: Any) -> Any:
    """`source`, to be assigned to `x[index]`, with the sizes of that where either's change from turn to turn."""
    if not (t.turn and type(source) is type(x) is TracedTensor):
        return source
    is_view = all(type(part) in _PLAIN_INDICES for part in (index if type(index) is tuple else [index]))
    if not (is_view and t.turn.involves((source.state.view.shape, x.state.view.shape))):
        return source
    target: Any = x[index]
    ours, theirs = source.state.view.shape, target.state.view.shape
    for axis in range(-min(len(ours), len(theirs)), 0):
        if ours[axis] not in (1, theirs[axis]) and t.turn.involves((ours[axis], theirs[axis])):
            length = scalar(ours[axis], DType.i64)
            fits = pw.eq(length, 1) | pw.eq(length, scalar(theirs[axis], DType.i64))
            control.check(fits, error=True, message="a tensor does not fit the slice that it is assigned to")
            places = pw.minimum(ops.iota(size=theirs[axis]), length - 1)
            source = source.index_select(axis, t.proxy(places))
    return source
