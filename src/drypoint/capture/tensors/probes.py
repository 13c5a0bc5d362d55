"""Find out what an operator gives by running it once, on blank tensors where it can, and lay out its results."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture.tensors.memory import View, view_of
from drypoint.host import internals
from drypoint.host.calls import revive, scalars
from drypoint.host.draws import drawing_apart, drawing_from
from drypoint.host.nested import mapped, tensors_in
from drypoint.ir import control, ops
from drypoint.ir import strides as layout
from drypoint.ir.calls import Arguments
from drypoint.ir.graph import Graph, Node, Value
from drypoint.ir.sizes import Shape, Size, at_most, hint
from drypoint.lowering.assumptions import is_surely_equal
from drypoint.system.memory import zeros

_CPU = torch.device("cpu")
_MAPPED = 1 << 16  # bytes from which a blank tensor is mapped, so that it takes no memory while it is only read


class Probe(NamedTuple):
    """`form` is the result with an index in place of each tensor: into the written operands and then `fresh`."""

    form: Any
    written: list[View]
    fresh: list[View]
    scalars: str
    plain: bool  # no result is lazily conjugated or negated
    size: Callable[[Size], int]


class TensorNumber(int):
    """The place of a tensor in a `Probe.form`."""


def blank(seen: View, size: Callable[[Size], int], fill: int, device: torch.device) -> torch.Tensor:
    shape, strides = tuple(map(size, seen.shape)), tuple(map(size, seen.strides))
    length = hint(layout.span(shape, strides))
    if device.type == "meta":
        return torch.empty_strided(shape, strides, dtype=seen.dtype, device=device)
    if fill or length * seen.dtype.itemsize < _MAPPED or device.type != "cpu":
        return torch.full((length,), fill, dtype=seen.dtype, device=device).as_strided(shape, strides)
    memory = zeros(length * seen.dtype.itemsize)
    return torch.frombuffer(memory, dtype=seen.dtype).as_strided(shape, strides)


def probe(
    op: Any, arguments: Arguments, operands: Sequence[Any], size: Callable[[Size], int], device: torch.device | None
) -> Probe:
    """With a `device`, new tensors are made there."""
    args, kwargs = revive(arguments, operands, size)
    if device and any(arg.name == "device" and arg.kwarg_only for arg in internals.schema(op).arguments):
        kwargs["device"] = device
    if torch.Tag.nondeterministic_seeded not in op.tags:
        result = op(*args, **kwargs)
    elif device is None and kwargs.get("device", _CPU) == _CPU and all(x.is_cpu for x in tensors_in(operands)):
        with drawing_apart(op, None) as (draw, _):
            result = draw(*args, **kwargs)
    else:
        with drawing_from(None):
            result = op(*args, **kwargs)
    count = len(arguments.written)
    shown, tensors = formed(result, [operands[number] for number in arguments.written])
    views = [view_of(x)._replace(offset=x.storage_offset()) for x in tensors]
    plain = not any(x.is_conj() or x.is_neg() for x in tensors_in(result))
    return Probe(shown, views[:count], views[count:], scalars(result), plain, size)


def formed(result: Any, written: Sequence[Any]) -> tuple[Any, list[Any]]:
    """`result` with a `TensorNumber` for each tensor, and the tensors: `written`, then the others."""
    tensors = list(written)

    def form(part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return part
        for number in range(len(written)):
            if part is tensors[number]:
                return TensorNumber(number)
        tensors.append(part)
        return TensorNumber(len(tensors) - 1)

    return mapped(form, result), tensors


def filled(form: Any, tensors: Sequence[Any]) -> Any:
    return mapped(lambda part: tensors[part] if type(part) is TensorNumber else part, form)


def harmless(seen: View, size: Callable[[Size], int]) -> torch.Tensor:
    """Contents that operators accept: ones, with more on the diagonal of a matrix, which is then positive definite."""
    tensor = blank(seen, size, 1, seen.device)
    if tensor.is_floating_point() and tensor.dim() > 1:
        tensor.diagonal(0, -2, -1).fill_(2)
    return tensor


def like(seen: View, shape: Shape) -> View:
    """New memory of `shape`, laid out as a probe's result was."""
    if shape == seen.shape and not seen.overlaps_itself:
        return seen._replace(offset=0)
    # In an empty result, a stride of 0 is that of an axis outside the empty one.
    steps = [hint(step) or (math.inf if 0 in seen.shape else 0) for step in seen.strides]
    order = sorted(range(len(shape)), key=lambda axis: (-steps[axis], seen.shape[axis] == 1))
    return seen._replace(shape=shape, strides=layout.dense(shape, order), offset=0)


def viewed(body: Graph, operand: View, settled: Callable[[Shape], Shape]) -> list[tuple[Shape, Size]] | None:
    """The strides and the offset of each result of a view's body, if they follow from its ops for all sizes."""
    found: dict[Value, tuple[Shape, Size]] = {body.inputs[0].value: (operand.strides, 0)}
    for node in body.nodes:
        if node.op is control.check or not node.inputs or node.inputs[0] not in found:
            continue
        x, attrs, (strides, offset) = node.inputs[0], node.attrs, found[node.inputs[0]]
        new: Shape | None = None
        if node.op is ops.permute:
            new = layout.pick(strides, attrs["axes"])
        elif node.op is ops.reshape:
            new = layout.reshape(x.shape, strides, attrs["shape"])
            new = layout.reshape(*map(settled, (x.shape, strides, attrs["shape"]))) if new is None else new
            new = new and _with_unit_strides(attrs["shape"], new)
        elif node.op is ops.expand:
            lead = len(attrs["shape"]) - x.rank
            kept = [step if old == size else 0 for old, size, step in zip(x.shape, attrs["shape"][lead:], strides)]
            new = (*[0] * lead, *kept)
        elif node.op is ops.slice_ and _only_respells(node) and layout.is_dense(x.shape, strides):
            new = layout.dense(node.outputs[0].shape, layout.memory_order(strides))
        elif node.op is ops.slice_:
            step = strides[attrs["axis"]]
            new, offset = layout.replaced(strides, attrs["axis"], step * attrs["step"]), offset + attrs["start"] * step
        elif node.op is ops.windows:
            split = x.rank - len(attrs["size"])
            steps = zip(strides[split:] * 2, attrs["stride"] + attrs["dilation"])
            new = (*strides[:split], *(step * by for step, by in steps))
        elif node.op is ops.strided and strides == layout.dense(x.shape):
            new, offset = attrs["strides"], offset + attrs["offset"]
        elif node.op is ops.strided and attrs["offset"] == 0:
            new = _along_axes(x.shape, strides, attrs["shape"], attrs["strides"])
        if new is not None:
            found[node.outputs[0]] = new, offset
    results = [port.value for port in body.outputs]
    return [found[value] for value in results] if all(value in found for value in results) else None


def _only_respells(part: Node) -> bool:
    """Whether a slice is known to keep all of its axis, though it writes the size otherwise."""
    attrs, whole = part.attrs, part.inputs[0].shape[part.attrs["axis"]]
    return (attrs["start"], attrs["step"]) == (0, 1) and is_surely_equal(attrs["size"], whole)


def _along_axes(shape: Shape, strides: Shape, sizes: Shape, steps: Shape) -> Shape | None:
    """The strides of a view whose row-major `steps` each go along one axis of a tensor, or along a diagonal of two."""
    free, dense, found = list(range(len(shape))), layout.dense(shape), []
    for size, step in zip(sizes, steps):
        fitting = [axis for axis in free if at_most(size, shape[axis])]
        choices = [*itertools.combinations(fitting, 1), *itertools.combinations(fitting, 2)]
        if (axes := next((axes for axes in choices if sum(layout.pick(dense, axes)) == step), None)) is None:
            return None
        found.append(sum(layout.pick(strides, axes)))
        free = [axis for axis in free if axis not in axes]
    return tuple(found)


def _with_unit_strides(shape: Shape, strides: Shape) -> Shape:
    """An axis of size 1 gets the stride that torch gives it: the extent of the next."""
    result = list(strides)
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            result[axis] = result[axis + 1] * shape[axis + 1] if axis + 1 < len(shape) else 1
    return tuple(result)
