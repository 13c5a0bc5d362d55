"""A tensor as it was when the program turned it into text. The text itself is made when the call is replayed."""

import functools
from typing import Any

import torch

from drypoint.capture.tensors.memory import TracedTensor
from drypoint.host import internals


class Frozen:
    def __init__(self, tensor: TracedTensor) -> None:
        self.tensor: Any = tensor.detach().clone()
        history = type(tensor.grad_fn).__name__ if tensor.grad_fn else ""
        self.shown = functools.partial(_dressed, tensor.state.cls, tensor.requires_grad, history)


def _dressed(cls: type, requires_grad: bool, history: str, tensor: torch.Tensor) -> torch.Tensor:
    """With all else that its `repr` shows."""
    if history:
        return internals.with_history(tensor, history)
    return internals.make_subclass(cls, tensor, requires_grad)
