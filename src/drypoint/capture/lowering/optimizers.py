"""The operators that update many parameters in one call, as the arithmetic on each. Fusion joins it up again."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drypoint.capture.lowering.composites import COMPOSITES, composes

Tensors = Sequence[Tensor]


def _is_plain(parameters: Tensors, options: dict[str, Any]) -> bool:
    """Whether there is no loss scaling, and no half float, which the operators widen for the whole update."""
    scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
    return not scaled and all(p.dtype in (torch.float32, torch.float64) for p in parameters)


def _descent(parameter: Tensor, grad: Tensor, maximize: bool, decay: Any) -> Tensor:
    grad = -grad if maximize else grad
    return grad + parameter * decay if decay != 0 else grad


def _rate(lr: Any) -> Any:
    return lr.double().reshape(()) if isinstance(lr, Tensor) else lr


def _adam(decoupled: bool, parameters: Tensors, grads: Tensors, *state: Tensors, **options: Any) -> Any:
    if not _is_plain(parameters, options):
        return NotImplemented
    means, squares, peaks, steps = state
    lr, beta1, beta2, decay = _rate(options["lr"]), options["beta1"], options["beta2"], options["weight_decay"]
    for number, (parameter, mean, square) in enumerate(zip(parameters, means, squares)):
        grad = _descent(parameter, grads[number], options["maximize"], 0 if decoupled else decay)
        if decoupled and decay != 0:
            parameter.mul_(1 - lr * decay)
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if options["amsgrad"]:
            square = peaks[number].clamp_min_(square)
        step = steps[number].double().reshape(())
        size, correction = lr / (1 - torch.pow(beta1, step)), (1 - torch.pow(beta2, step)).sqrt()
        parameter.sub_(size * mean / (square.sqrt() / correction + options["eps"]))
    return None


COMPOSITES["_fused_adam_"] = functools.partial(_adam, False)
COMPOSITES["_fused_adamw_"] = functools.partial(_adam, True)


@composes("_fused_sgd_")
def _sgd(parameters: Tensors, grads: Tensors, velocities: Tensors, **options: Any) -> Any:
    if not _is_plain(parameters, options):
        return NotImplemented
    momentum = options["momentum"]
    for number, parameter in enumerate(parameters):
        grad = _descent(parameter, grads[number], options["maximize"], options["weight_decay"])
        if momentum != 0:
            velocity = velocities[number]
            velocity.copy_(
                grad if options["is_first_step"] else velocity * momentum + grad * (1 - options["dampening"])
            )
            grad = grad + velocity * momentum if options["nesterov"] else velocity
        parameter.sub_(grad * _rate(options["lr"]))
    return None


@composes("_fused_adagrad_")
def _adagrad(parameters: Tensors, grads: Tensors, sums: Tensors, steps: Tensors, **options: Any) -> Any:
    if not _is_plain(parameters, options):
        return NotImplemented
    for parameter, grad, total, step in zip(parameters, grads, sums, steps):
        grad = _descent(parameter, grad, options["maximize"], options["weight_decay"])
        size = _rate(options["lr"]) / (1 + (step.double().reshape(()) - 1) * options["lr_decay"])
        parameter.sub_(size * grad / (total.addcmul_(grad, grad).sqrt() + options["eps"]))
    return None
