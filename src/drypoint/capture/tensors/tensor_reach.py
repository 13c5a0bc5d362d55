"""What Python that runs outside a recording shares with the call, tensors and random streams included."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import internals
from drypoint.host.tensors import extent_of
from drypoint.pytrace.reach import Reach
from drypoint.pytrace.reading import IN_PLACE, ITEM_STORE


class TensorReach(Reach):
    """It must be made and asked outside the recording's modes: under `TensorTracer.really`."""

    t: TensorTracer

    def parts(self, value: Any) -> Iterator[Any]:
        if type(value) is internals.CustomOpDef:
            yield from internals.bodies_of(value)
        elif type(value) is TracedTensor:
            yield from self._named(vars(value))
        else:
            yield from super().parts(value)
            if issubclass(type(value), torch.Tensor) and "grad" in self.names and value.is_leaf:
                yield value.grad

    def may_mutate(self, value: Any) -> bool:
        if issubclass(type(value), torch.Tensor):
            in_place = any(name.endswith("_") and not name.endswith("__") for name in self.names)
            return in_place or bool(self.names & _TENSOR_WRITES or self.assigned & {"data", "grad"})
        return _is_random_stream(value) or super().may_mutate(value)

    def _memory(self, changing: bool) -> list[range]:
        """The addresses of the tensors and arrays that the code reaches; with `changing`, of those it may change."""
        found = [
            byte_range(x) for x in self.objects.values() if _has_memory(x) and (not changing or self.may_mutate(x))
        ]
        return [addresses for addresses in found if addresses]

    @property
    def shares_results(self) -> bool:
        """Whether the code may return a tensor that something else holds on to."""
        return self.keeps_results or (self.returns_state and bool(self._memory(changing=False)))

    def changed_and_met(self) -> str:
        if found := super().changed_and_met():
            return found
        memory = self._memory(changing=True)
        twins = self.t.inputs.twins.values() if memory else ()
        return next((str(twin.source) for twin in twins if _lies_in(twin.real, memory)), "")

    def changed_in_recording_only(self) -> str:
        """The name of something that the code reaches, and whose change by the call cannot be made ahead of its end."""
        t, memory = self.t, self._memory(changing=False)
        for port in t.inputs.ports.values() if memory else ():
            if port.storage and port.storage.epoch and _lies_in(port.real, memory):
                return str(port.holder)
        changed = [id(variable) for variable, tokens in t.pending.items() if tokens]
        if "grad" in self.names:
            changed += t.gradients
        return next((str(t.known[number]) for number in changed if number in self.objects), "")


_TENSOR_WRITES = frozenset([ITEM_STORE, IN_PLACE, "out"])


def _has_memory(value: Any) -> bool:
    if not issubclass(type(value), torch.Tensor):
        return issubclass(type(value), np.ndarray)
    plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not torch.nn.parameter.is_lazy(value)
    return plain and value.layout is torch.strided and not value.is_nested


def byte_range(array: torch.Tensor | np.ndarray) -> range:
    """The addresses from the first byte of a tensor or an array to its last."""
    if isinstance(array, torch.Tensor):
        return range(array.data_ptr(), array.data_ptr() + extent_of(array))
    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    start = array.__array_interface__["data"][0] + sum(step for step in steps if step < 0)
    return range(start, start + sum(map(abs, steps)) + array.itemsize) if array.size else range(0)


def _lies_in(tensor: torch.Tensor, memory: list[range]) -> bool:
    own = byte_range(tensor) if _has_memory(tensor) else range(0)
    return any(own.start < other.stop and other.start < own.stop for other in memory)


def _is_random_stream(value: Any) -> bool:
    if type(value) is torch.Generator:
        return value is not torch.default_generator  # from which an operator draws in its turn
    return issubclass(type(value), random.Random) or type(value).__module__.startswith("numpy.random.")
