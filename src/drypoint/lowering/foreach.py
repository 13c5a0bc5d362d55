"""The operators that update many parameters in one call, as the arithmetic on each. Fusion joins it up again."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from drypoint.lowering.composites import composes
from drypoint.lowering.registry import declare

Tensors = Sequence[Tensor]


def _widened(x: Tensor) -> Tensor:
    """The operators work on half floats in float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _fused(update: Callable[..., None]) -> Callable[..., Any]:
    """`update` with loss scaling: gradients are first divided by the scale, and after an overflow nothing changes."""

    def run(parameters: Tensors, grads: Tensors, *state: Tensors, **options: Any) -> None:
        scale: Any = options.get("grad_scale")
        overflow: Any = options.get("found_inf")
        old = [parameters, grads, *state]
        in_place = overflow is None and all(x.element_size() > 2 for x in parameters)
        new = old if in_place else [[_widened(x).clone() for x in tensors] for tensors in old]
        for grad in new[1] if scale is not None else ():
            grad.div_(scale.reshape(()))
        update(*new, **options)
        for before, after in zip(chain(*old), chain(*new)) if not in_place else ():
            before.copy_(after if overflow is None else torch.where(overflow.reshape(()) == 1, before, after))

    return run


def _descent(parameter: Tensor, grad: Tensor, maximize: bool, decay: Any) -> Tensor:
    grad = -grad if maximize else grad
    return grad + parameter * decay if decay != 0 else grad


def _rate(lr: Any) -> Any:
    return lr.double().reshape(()) if isinstance(lr, Tensor) else lr


def _adam(decoupled: bool, parameters: Tensors, grads: Tensors, *state: Tensors, **options: Any) -> None:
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


declare("_fused_adam_", composite=_fused(functools.partial(_adam, False)))
declare("_fused_adamw_", composite=_fused(functools.partial(_adam, True)))


@composes("_fused_sgd_")
@_fused
def _sgd(parameters: Tensors, grads: Tensors, velocities: Tensors, **options: Any) -> None:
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


@composes("_fused_adagrad_")
@_fused
def _adagrad(parameters: Tensors, grads: Tensors, sums: Tensors, steps: Tensors, **options: Any) -> None:
    for parameter, grad, total, step in zip(parameters, grads, sums, steps):
        grad = _descent(parameter, grad, options["maximize"], options["weight_decay"])
        size = _rate(options["lr"]) / (1 + (step.double().reshape(()) - 1) * options["lr_decay"])
        parameter.sub_(size * grad / (total.addcmul_(grad, grad).sqrt() + options["eps"]))


@composes("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(grads: Tensors, overflow: Tensor, factor: Tensor) -> None:
    for grad in grads:
        overflow.masked_fill_(~grad.isfinite().all(), 1)
        grad.copy_(_widened(grad) * factor.reshape(()))


@composes("_amp_update_scale_")
def _update_scale(
    scale: Tensor, streak: Tensor, overflow: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed, due = overflow.reshape(()) != 0, streak.reshape(()) + 1 == interval
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    streak.add_(1).masked_fill_(failed | due, 0)
    return scale.copy_(torch.where(failed, shrunk, torch.where(due & grown.isfinite(), grown, scale)))
