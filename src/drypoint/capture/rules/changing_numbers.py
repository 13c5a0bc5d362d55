"""Rules for operators that take only plain numbers, where programs change those from call to call."""

import operator
from typing import Any

import torch

from drypoint.capture.rules.operators import operator_rule
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.lowering.composites import require
from drypoint.pytrace.tracer import rule

_MEAN, _TRAINING, _MOMENTUM = 3, 5, 6  # positions of arguments
_aten = torch.ops.aten
_FILLS: dict[str, tuple[Any, dict[str, Any]]] = {  # with the defaults of their numbers
    "bernoulli_": (_aten.bernoulli_.float, {"p": 0.5}),
    "normal_": (_aten.normal_.default, {"mean": 0, "std": 1}),
    "uniform_": (_aten.uniform_.default, {"from": 0, "to": 1}),
}


def _record(t: TorchTracer, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Past torch's bindings and autograd: the recorder itself takes any number."""
    return internals.without_mode(t.recorder.dispatch, op, args, kwargs)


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


@rule(*(getattr(TensorBase, name) for name in _FILLS))
def _fill(t: TorchTracer, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`zero_` does what these would do to the tensor's version."""
    op, names = _FILLS[function.__name__]
    given = dict(zip(names, args)) | kwargs
    numbers = all(name in names and issubclass(t.class_of(value), int | float) for name, value in given.items())
    changing = any(type(value) is torch.SymFloat for value in given.values())
    whole = len(given) == len(args) + len(kwargs) and type(x) in (torch.Tensor, TracedTensor)
    if not (numbers and changing and whole and t.operate(lambda x: x.is_cpu and not x.requires_grad, x)):
        return operator_rule(t, function, x, *args, **kwargs)
    values = [value if node_of(value) else float(value) for value in (names | given).values()]
    t.operate(lambda x: _record(t, op, x.zero_(), *values), x)
    return x


@rule(torch.normal)
def _normal(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("mean", "std", "size"), args)) | kwargs
    mean, std = given.get("mean"), given.get("std")
    if type(std) is torch.SymFloat and len(given) == len(args) + len(kwargs):
        if given.keys() == {"mean", "std", "size"} and t.class_of(mean) in (int, float):
            return _fill(t, TensorBase.normal_, t.operate(torch.empty, given["size"]), mean, std)
        if given.keys() == {"mean", "std"} and t.class_of(mean) is torch.Tensor:
            if t.operate(lambda x: x.is_cpu and x.dtype is torch.float32 and not x.requires_grad, mean):
                return t.operate(lambda x: _record(t, _aten.normal.Tensor_float, x, std), mean)
    return operator_rule(t, function, *args, **kwargs)


@rule(torch.linspace)
def _linspace(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("start", "end", "steps"), args)) | kwargs
    complete = len(given) == len(args) + len(kwargs)
    start, end, steps, dtype, device = (given.pop(name, None) for name in ("start", "end", "steps", "dtype", "device"))
    plain = complete and not given and all(t.class_of(x) in (int, float) for x in (start, end))
    if not plain or type(steps) is not torch.SymInt:
        return operator_rule(t, function, *args, **kwargs)
    like = t.operate(function, 0, 1, 2, dtype=dtype, device=device)
    if not t.operate(lambda like: like.is_cpu and like.is_floating_point(), like):
        return operator_rule(t, function, *args, **kwargs)
    return t.operate(lambda like: _record(t, _aten.linspace.default, start, end, steps, dtype=like.dtype), like)


@rule(torch.nn.functional.one_hot)
def _one_hot(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its C++ does not check the classes while a dispatch mode is on."""

    def check(input: Any, num_classes: Any = -1) -> None:
        if type(num_classes) is int:
            valid = input >= 0 if num_classes == -1 else (input >= 0) & (input < num_classes)
            require(valid.all(), "a class is out of range")

    result = operator_rule(t, function, *args, **kwargs)
    t.operate(check, *args, **kwargs)
    return result


@rule(torch.ctc_loss)
def _ctc_loss(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Given lengths in lists, its C++ would write into a tensor of its own without dispatching."""
    if all(type(x) in (list, tuple, torch.Size) for x in args[2:4]):
        args = (*args[:2], *[t.call(torch.tensor, lengths) for lengths in args[2:4]], *args[4:])
    return operator_rule(t, function, *args, **kwargs)


@rule(torch.dropout, torch.dropout_, torch.feature_dropout, torch.feature_dropout_)
def _dropout(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On the CPU, it is a product with noise."""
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
        _record(t, _aten.bernoulli_.float, noise, keep)
        return x.mul_(noise.div_(keep)) if function.__name__.endswith("_") else x * noise.div_(keep)

    return t.operate(run, x, t.compute(operator.sub, 1, rate))
