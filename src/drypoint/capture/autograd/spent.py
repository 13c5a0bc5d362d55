"""Give a result a gradient history that raises if it is followed, as eager's does once it is freed or out of date."""

from typing import Any

import torch

from drypoint.host import internals


class SpentFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[torch.Tensor, str], *sources: torch.Tensor) -> torch.Tensor:
        result, ctx.message = parts
        return result

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(ctx.message)


_apply = internals.bare_apply(SpentFunction)


def give_failing_history(result: torch.Tensor, message: str, sources: tuple[torch.Tensor, ...]) -> None:
    """`sources` are the tensors that eager's history leads to. `autograd.grad` skips a node that leads to none."""
    was_on = torch.is_grad_enabled()
    try:
        internals.set_grad_enabled(True)
        _apply((result, message), *sources or [torch.empty(0, requires_grad=True)])
    finally:
        internals.set_grad_enabled(was_on)
