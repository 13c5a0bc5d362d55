"""The mode of a call that has a `precision`: gradients are off, and a backward pass is an error."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from drypoint.host import internals

T = TypeVar("T")


class InferenceOnly(RuntimeError):
    """A call that has a `precision` has asked for a backward pass."""


class _Mode(threading.local):
    active = False


mode = _Mode()


def for_inference(function: Callable[..., T], *args: Any) -> T:
    outer, mode.active, grad = mode.active, True, torch.is_grad_enabled()
    internals.set_grad_enabled(False)
    try:
        return function(*args)
    finally:
        mode.active = outer
        internals.set_grad_enabled(grad)


def refuse_backward() -> None:
    if mode.active:
        raise InferenceOnly(
            "drypoint: precision= is for inference, and this call runs a backward pass. Train without precision."
        )
