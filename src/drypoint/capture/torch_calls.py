"""Ops that are left to torch: describe a call as plain data for a `call` node, and make that call again."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.dtypes import TO_TORCH
from drypoint.capture.memory import Unsupported
from drypoint.ir.graph import TensorType
from drypoint.ir.plan import HostStep
from drypoint.ir.sizes import hint
from drypoint.ir.strides import span


def flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from flatten(part)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [part for part in flatten(value) if isinstance(part, torch.Tensor)]


def describe(value: Any, operands: list[torch.Tensor]) -> Any:
    """`value` as nested tuples of literals. Its tensors are appended to `operands`."""
    if isinstance(value, torch.Tensor):
        if not any(value is operand for operand in operands):
            operands.append(value)
        return ("tensor", [operand is value for operand in operands].index(True))
    if isinstance(value, list | tuple):
        return ("list", *[describe(part, operands) for part in value])
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return ("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return ("device", str(value))
    if isinstance(value, complex):
        return ("complex", value.real, value.imag)
    if value is None or isinstance(value, int | float | str):
        return value
    raise Unsupported(f"passing a {type(value).__name__} to an operator")


def _revive(description: Any, operands: Sequence[torch.Tensor]) -> Any:
    match description:
        case ("tensor", number):
            return operands[number]
        case ("list", *parts):
            return [_revive(part, operands) for part in parts]
        case ("torch", name):
            return getattr(torch, name)
        case ("device", name):
            return torch.device(name)
        case ("complex", real, imaginary):
            return complex(real, imaginary)
    return description


def new_tensors(result: Any, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    taken = set(map(torch_internals.storage_key, operands))
    return [tensor for tensor in tensors_in(result) if torch_internals.storage_key(tensor) not in taken]


def scalars(result: Any) -> str:
    """What an operator gave besides tensors. The program may have branched on it, so it must come out the same."""
    return repr([part for part in flatten(result) if not isinstance(part, torch.Tensor)])


@functools.cache
def operator(target: str) -> Any:
    return functools.reduce(getattr, target.split("."), torch.ops)


def _view(address: int, type: TensorType, strides: Any) -> torch.Tensor:
    shape: Any = type.shape
    size = hint(span(shape, strides)) * type.dtype.itemsize
    if size == 0:
        return torch.empty_strided(shape, strides, dtype=TO_TORCH[type.dtype])
    memory = (ctypes.c_char * size).from_address(address)
    return torch.frombuffer(memory, dtype=TO_TORCH[type.dtype]).as_strided(shape, strides)


def _copy(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


class Host:
    """Runs the host steps of one call. If the call is abandoned, `undo` takes back the random numbers it drew."""

    def __init__(self) -> None:
        self._random_state: torch.Tensor | None = None
        self._kept: list[torch.Tensor] = []

    def allocate(self, output: int, sizes: dict[str, int]) -> int:
        raise NotImplementedError

    def call(self, step: HostStep, addresses: list[int], sizes: dict[str, int]) -> list[int] | None:
        op, strides = operator(step.attrs["target"]), step.attrs["strides"]
        args, kwargs, written, expected = step.attrs["arguments"]
        operands = [_view(at, type, steps) for at, (type, _), steps in zip(addresses, step.operands, strides)]
        for number in written:
            operands[number] = _copy(operands[number], strides[number])
        if self._random_state is None and torch.Tag.nondeterministic_seeded in op.tags:
            self._random_state = torch.get_rng_state()
        try:
            with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else torch.no_grad():
                result = op(*_revive(args, operands), **{name: _revive(value, operands) for name, value in kwargs})
        except Exception:
            return None  # the rerun in Python raises it, with the right effects before it
        results = [operands[number] for number in written] + new_tensors(result, operands)
        wanted = [(TO_TORCH[dtype], shape) for dtype, shape in step.attrs["results"]]
        if [(tensor.dtype, tensor.shape) for tensor in results] != wanted or scalars(result) != expected:
            return None
        placed = [t if t.stride() == s else _copy(t, s) for t, s in zip(results, strides[len(operands) :])]
        self._kept += placed
        return [tensor.data_ptr() for tensor in placed]

    def undo(self) -> None:
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
