"""The steps of a native run that Python makes: operators that have no lowering, and outputs sized by data."""

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from drypoint.host.calls import laid_out
from drypoint.host.dtypes import IN_MEMORY
from drypoint.host.prepared import PreparedCall
from drypoint.host.tensors import overlaps
from drypoint.ir import edit, ops, sizes
from drypoint.ir import strides as layout
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Output, TensorType, Value, building
from drypoint.ir.plan import HostStep
from drypoint.ir.sizes import Shape

_MAX_STEPS = 4096  # that one graph keeps prepared, counting each set of sizes
_LARGE = 1024  # elements, from which on a result is not copied to its output
_MAX_VIEWS = 8  # addresses for which one operand keeps a tensor


def evaluated(shape: Shape, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([size if type(size) is int else sizes.value_at(size, values) for size in shape])


def handing_over(graph: Graph, excluded: Collection[int]) -> tuple[Graph, dict[int, Shape]]:
    """A graph in which the host itself gives the large outputs that its calls make, and the strides of those.

    Native code has empty tensors in their places, and so copies nothing.
    """
    handed: dict[Value, tuple[int, Shape]] = {}
    for number, (value, wanted, is_free) in enumerate(graph.outputs):
        call = Call.of(value.node) if value.node else None
        if call and call.body is None and number not in excluded and sizes.hint(sizes.product(value.shape)) >= _LARGE:
            assert value.node
            strides = call.strides[len(value.node.inputs) + value.node.outputs.index(value)]
            if is_free or strides == (layout.dense(value.shape) if wanted is None else wanted):
                handed.setdefault(value, (number, strides))
    if not handed:
        return graph, {}
    with building(new := edit.copied(graph, Graph)):
        for old, node in zip(graph.nodes, new.nodes):
            if not handed.keys().isdisjoint(old.outputs):
                node.attrs["outputs"] = tuple(handed[x][0] if x in handed else None for x in old.outputs)
        for value, (number, _) in handed.items():
            new.outputs[number] = Output(ops.constant(data=b"", shape=(0,), dtype=value.dtype))
    return new, dict(handed.values())


class _OperandLayout:
    """The layout of one operand of a step, and the tensors that show it where it has lately been.

    It `is_kept` if the operator may hold on to it after the step, as a custom one may.
    """

    def __init__(
        self, type: TensorType, strides: Shape, values: Mapping[str, int], is_written: bool, is_kept: bool
    ) -> None:
        self.shape, self.strides = evaluated(type.shape, values), evaluated(strides, values)
        self.dtype, self.is_written, self.is_kept = IN_MEMORY[type.dtype], is_written, is_kept
        span = sizes.hint(layout.span(self.shape, self.strides))
        self.extent, self.overlaps_itself = span * self.dtype.itemsize, overlaps(self.shape, self.strides)
        is_dense = span == math.prod(self.shape) and not self.overlaps_itself
        self.copy = torch.Tensor.clone if is_dense else functools.partial(laid_out, strides=self.strides, copy=True)
        self.views: dict[int, torch.Tensor] = {}

    def view(self, address: int) -> torch.Tensor:
        """A new tensor on memory that it does not own, so that it may be read only during a step."""
        if self.extent:
            flat = torch.frombuffer((ctypes.c_char * self.extent).from_address(address), dtype=self.dtype)
            view = flat.as_strided(self.shape, self.strides)
        else:
            view = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        if len(self.views) >= _MAX_VIEWS:
            self.views.clear()
        self.views[address] = view
        return view

    def shown_by(self, owner: Any) -> torch.Tensor | None:
        """The operand as a tensor that shares the memory of `owner`, the tensor at its address, if it can be."""
        if not isinstance(owner, torch.Tensor) or owner.dtype is not self.dtype or not self.extent:
            return None
        if owner.shape == self.shape and owner.stride() == self.strides and not owner.requires_grad:
            return owner
        return owner.detach().as_strided(self.shape, self.strides)


class _PreparedStep:
    """A host step at one set of sizes."""

    def __init__(self, step: HostStep, values: Mapping[str, int]) -> None:
        self.call = PreparedCall(step.attrs, values)
        strides, written = self.call.call.strides, self.call.call.arguments.written
        self.outputs = self.call.call.outputs
        self.operands = [
            _OperandLayout(kind, strides[number], values, number in written, self.call.is_custom)
            for number, (kind, _) in enumerate(step.operands)
        ]
        self.result_strides: tuple[Any, ...] = strides[len(step.operands) :]
        self.is_sized_by_data = any(symbol.name not in values for symbol in sizes.symbols(self.result_strides))
        if not self.is_sized_by_data:
            self.result_strides = tuple(evaluated(steps, values) for steps in self.result_strides)


Steps = dict[Hashable, _PreparedStep]  # by the step's id, and the names and values of the symbols


class TorchHost:
    """The host of one native run. `owners` hold the memory of the inputs, which is at `addresses`."""

    error: Exception | None = None

    def __init__(
        self,
        steps: Steps,
        make_output: Callable[[int, dict[str, int]], torch.Tensor],
        outputs: list[Any],
        addresses: Sequence[int],
        owners: Sequence[Any],
    ) -> None:
        self._steps, self._make_output, self._outputs = steps, make_output, outputs
        self._lasting = dict(zip(addresses, owners))  # the inputs, and the results of steps, by their addresses
        self._results: dict[int, torch.Tensor] = {}  # by their words

    def call(self, step: HostStep, addresses: list[int], sizes: dict[str, int]) -> list[int] | None:
        key = (id(step), *sizes.items()) if sizes else id(step)
        if (prepared := self._steps.get(key)) is None:
            if len(self._steps) >= _MAX_STEPS:
                self._steps.clear()
            prepared = self._steps[key] = _PreparedStep(step, sizes)
        operands = [*map(self._tensor, prepared.operands, addresses)]
        try:
            results = prepared.call.run(operands, sizes)
        except Exception as error:
            self.error = error
            return None
        places = []
        for word, result, strides in zip(step.results, results, prepared.result_strides):
            place, is_view = result.data_ptr(), False
            for operand, address in zip(prepared.operands, addresses):
                is_view = is_view or address <= place < address + operand.extent
            kept = laid_out(result, evaluated(strides, sizes) if prepared.is_sized_by_data else strides, is_view)
            if kept is not result:
                place = kept.data_ptr()
            if word in self._results:  # from a loop's last turn
                self._lasting.pop(self._results[word].data_ptr(), None)
            self._results[word] = self._lasting[place] = kept
            places.append(place)
        for word, number in zip(step.results, prepared.outputs) if prepared.outputs else ():
            if number is not None:
                kept = self._results[word]
                is_plain = type(kept) is torch.Tensor and not kept.requires_grad
                self._outputs[number] = kept if is_plain else laid_out(kept.detach(), kept.stride(), copy=True)
        return places

    def _tensor(self, operand: _OperandLayout, address: int) -> torch.Tensor:
        """What the operator gets. It is a copy if the operator writes to it, or may keep memory that will not last."""
        if not operand.is_kept and (tensor := operand.views.get(address)) is not None:
            return operand.copy(tensor) if operand.is_written else tensor
        if address in self._lasting and (tensor := operand.shown_by(self._lasting[address])) is not None:
            return (
                operand.copy(tensor) if operand.is_written or (operand.is_kept and operand.overlaps_itself) else tensor
            )
        if (tensor := operand.views.get(address)) is None:
            tensor = operand.view(address)
        return operand.copy(tensor) if operand.is_written or operand.is_kept else tensor

    def allocate(self, output: int, sizes: dict[str, int]) -> int:
        self._outputs[output] = self._make_output(output, sizes)
        return self._outputs[output].data_ptr()
