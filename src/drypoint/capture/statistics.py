"""The rule for batch norm with a momentum that changes, as that of a cumulative average does at each step."""

from typing import Any

import torch

from drypoint.capture.python.tracer import rule
from drypoint.capture.torch_rules import operator_rule
from drypoint.capture.torch_tracer import TorchTracer

_MEAN, _TRAINING, _MOMENTUM = 3, 5, 6  # positions of arguments


@rule(torch.batch_norm)
def _batch_norm(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch takes only a plain float. A momentum of one gives the batch's own statistics, which are then blended in."""
    if len(args) <= _MOMENTUM or type(args[_MOMENTUM]) is not torch.SymFloat:
        return operator_rule(t, function, *args, **kwargs)
    running, training, momentum = args[_MEAN:_TRAINING], t.truth(args[_TRAINING]), args[_MOMENTUM]
    blends = training and all(x is not None for x in running) and t.operate(lambda x: bool(x.numel()), args[0])
    current = [t.operate(torch.zeros_like, x) for x in running] if blends else running
    result = operator_rule(t, function, *args[:_MEAN], *current, training, 1.0, *args[_MOMENTUM + 1 :], **kwargs)
    for pair in zip(running, current) if blends else ():
        t.operate(lambda old, new: old.data.copy_(new * momentum + old.data * (1 - momentum)), *pair)
    return result
