"""Tensors that each turn of a loop makes longer, as `torch.cat` does. The loop carries room for the longest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from drypoint.capture.loops.heap import Heap
from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.ir import ops, sizes
from drypoint.ir import strides as layout
from drypoint.ir.calls import Call
from drypoint.ir.graph import TensorType, Value
from drypoint.ir.sizes import Shape, Size
from drypoint.lowering.helpers import narrow


class Growth(NamedTuple):
    """A row-major tensor that is `first` before the loop, and gains `step` along `axis` in each of at most `turns`."""

    first: TensorType
    axis: int
    step: Size
    turns: Size

    def size(self, turns: Size) -> Size:
        """Along the axis, after so many turns."""
        return self.first.shape[self.axis] + self.step * turns

    def _type(self, turns: Size) -> TensorType:
        return TensorType(self.first.dtype, layout.replaced(self.first.shape, self.axis, self.size(turns)))

    @property
    def room(self) -> TensorType:
        return self._type(self.turns)

    def describes(self, seen: View, turns: Size) -> bool:
        """Whether `seen` is what the tensor should be after so many turns."""
        return seen.type == self._type(turns) and layout.same(seen.shape, seen.strides, layout.dense(seen.shape))

    def front(self, room: Value, size: Size) -> Value:
        return narrow(room, self.axis, 0, size)

    def stored(self, room: Value, tensor: Value) -> Value:
        return room if 0 in tensor.shape else ops.update(room, tensor, strides=layout.dense(room.shape), offset=0)


class Length(NamedTuple):
    """Names the present size of the tensor that is the heap's leaf `at`."""

    at: int
    growth: Growth


def shapes_in(heap: Heap) -> dict[str, Shape]:
    """Those of its tensors that operators have met, by their names."""
    twins = heap.t.inputs.twins
    tensors = [twins[id(x)].tensor if id(x) in twins else x for x in heap.leaves]
    return {name: x.state.view.shape for name, x in zip(heap.names, tensors) if type(x) is TracedTensor}


def growths(heap: Heap, earlier: Mapping[str, Shape], turns: Size) -> dict[int, Growth]:
    """By their positions, the leaves that the last turn has made longer by `torch.cat`. `earlier` has old shapes."""
    found = {}
    for at, (name, x) in enumerate(zip(heap.names, heap.leaves)):
        if name in earlier and type(x) is TracedTensor and _is_joined(x):
            old, seen = earlier[name], x.state.view
            axes = [axis for axis, pair in enumerate(zip(old, seen.shape)) if pair[0] != pair[1]]
            if len(old) == len(seen.shape) and len(axes) == 1:
                growth = Growth(seen.type, axes[0], seen.shape[axes[0]] - old[axes[0]], turns)
                if sizes.at_most(1, growth.step) and growth.describes(seen, 0):
                    found[at] = growth
    return found


def _is_joined(x: TracedTensor) -> bool:
    if is_wrapper(x) or x.requires_grad or vars(x):
        return False
    call = Call.of(node) if (node := x.state.storage.value.node) else None
    return call is not None and call.target == "aten.cat.default"
