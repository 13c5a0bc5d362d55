"""Rules for operators that take only plain floats, where programs change those at each step."""

import operator
from typing import Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.python.tracer import rule
from drypoint.capture.torch_rules import operator_rule
from drypoint.capture.torch_tracer import TorchTracer

_MEAN, _TRAINING, _MOMENTUM = 3, 5, 6  # positions of arguments


@rule(torch.batch_norm)
def _batch_norm(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A momentum of one gives the batch's own statistics, which are then blended in."""
    if len(args) <= _MOMENTUM or type(args[_MOMENTUM]) is not torch.SymFloat:
        return operator_rule(t, function, *args, **kwargs)
    running, training, momentum = args[_MEAN:_TRAINING], t.truth(args[_TRAINING]), args[_MOMENTUM]
    blends = training and all(x is not None for x in running) and t.operate(lambda x: bool(x.numel()), args[0])
    current = [t.operate(torch.zeros_like, x) for x in running] if blends else running
    result = operator_rule(t, function, *args[:_MEAN], *current, training, 1.0, *args[_MOMENTUM + 1 :], **kwargs)
    for pair in zip(running, current) if blends else ():
        t.operate(lambda old, new: old.data.copy_(new * momentum + old.data * (1 - momentum)), *pair)
    return result


@rule(torch.dropout, torch.dropout_, torch.feature_dropout, torch.feature_dropout_)
def _dropout(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On the CPU, it is a product with noise, for which the recorder itself takes any rate."""
    if len(args) != 3 or kwargs or type(args[1]) is not torch.SymFloat:
        return operator_rule(t, function, *args, **kwargs)
    (x, rate, training), by_channel = args, "feature" in function.__name__
    ordinary = t.operate(lambda x: x.is_cpu and x.is_floating_point() and x.dim() >= 2 * by_channel, x)
    if not (ordinary and t.truth(t.compute(operator.lt, 0, rate)) and t.truth(t.compute(operator.lt, rate, 1))):
        return operator_rule(t, function, *args)
    if not (t.truth(training) and t.operate(lambda x: bool(x.numel()), x)):
        return x

    def run(x: torch.Tensor, keep: float) -> torch.Tensor:
        noise = x.new_empty(*x.shape[:2], *[1] * (x.dim() - 2)) if by_channel else torch.empty_like(x)
        torch_internals.without_mode(t.recorder.dispatch, torch.ops.aten.bernoulli_.float, (noise, keep), {})
        return x.mul_(noise.div_(keep)) if function.__name__.endswith("_") else x * noise.div_(keep)

    return t.operate(run, x, t.compute(operator.sub, 1, rate))
