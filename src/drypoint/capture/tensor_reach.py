"""What Python that runs outside a recording shares with the call, tensors and random streams included."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.python.reach import IN_PLACE, ITEM_STORE, Reach
from drypoint.capture.tensors import Recorded

if TYPE_CHECKING:
    from drypoint.capture.torch_tracer import TorchTracer


class TensorReach(Reach):
    """It must be made and asked outside the recording's modes: under `TorchTracer.really`."""

    t: TorchTracer

    def parts(self, value: Any) -> Iterator[Any]:
        if type(value) is torch_internals.CustomOpDef:
            yield from torch_internals.bodies_of(value)
        elif type(value) is not Recorded:
            yield from super().parts(value)
            if issubclass(type(value), torch.Tensor) and "grad" in self.names and value.is_leaf:
                yield value.grad

    def may_mutate(self, value: Any) -> bool:
        if issubclass(type(value), torch.Tensor):
            in_place = any(name.endswith("_") and not name.endswith("__") for name in self.names)
            return in_place or bool(self.names & _TENSOR_WRITES or self.assigned & {"data", "grad"})
        return _is_random_stream(value) or super().may_mutate(value)

    def _tensors(self) -> dict[int, torch.Tensor]:
        """The real tensors that the code reaches, by the address of their memory."""
        real = [x for x in self.objects.values() if issubclass(type(x), torch.Tensor) and type(x) is not Recorded]
        return {address: x for x in real if (address := _memory(x))}

    def changed_and_met(self) -> str:
        if found := super().changed_and_met():
            return found
        changing = {address for address, tensor in self._tensors().items() if self.may_mutate(tensor)}
        twins = self.t.inputs.twins.values() if changing else ()
        return next((str(twin.source) for twin in twins if _memory(twin.real) in changing), "")

    def changed_in_recording_only(self) -> str:
        """The name of something that the code reaches, and whose change by the call cannot be made ahead of its end."""
        t, memory = self.t, self._tensors()
        for port in t.inputs.ports.values() if memory else ():
            if port.cell and port.cell.epoch and _memory(port.real) in memory:
                return str(port.holder)
        changed = [id(variable) for variable, tokens in t.pending.items() if tokens]
        if "grad" in self.names:
            changed += t.gradients
        return next((str(t.known[number]) for number in changed if number in self.objects), "")


_TENSOR_WRITES = frozenset([ITEM_STORE, IN_PLACE, "out"])


def _memory(tensor: torch.Tensor) -> int:
    """The address of a tensor's storage, or 0 if it has no plain one."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain and not torch.nn.parameter.is_lazy(tensor) else 0


def _is_random_stream(value: Any) -> bool:
    if type(value) is torch.Generator:
        return value is not torch.default_generator  # from which an operator draws in its turn
    return issubclass(type(value), random.Random) or type(value).__module__.startswith("numpy.random.")
