"""Rules for what only the graphs of `torch.export` call: assertions, and operators that take a subgraph."""

from typing import Any

import torch

from drypoint.capture.control_functions import cond, while_loop
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.lowering.registry import declare
from drypoint.pytrace.tracer import NAMED, Rule


def _assert_metadata(
    a: torch.Tensor, size: Any = None, stride: Any = None, dtype: Any = None, *, device: Any = None, layout: Any = None
) -> None:
    for name, wanted, found in (("dtype", dtype, a.dtype), ("layout", layout, a.layout)):
        _assert(wanted is None or wanted == found, f"a tensor's {name} is {found}, and not {wanted}")
    _assert(device is None or torch.device(device).type == a.device.type, "a tensor is on another device")
    _assert(size is None or [*size] == [*a.shape], "a tensor has other sizes")
    _assert(stride is None or [*stride] == [*a.stride()], "a tensor has other strides")


def _assert(self: Any, assert_msg: str) -> None:
    if not self:
        raise RuntimeError(assert_msg)


def _assert_range(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    _assert(min is None or size >= min, f"a size is below {min}")
    _assert(max is None or size <= max, f"a size is above {max}")


def _assert_size(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    _assert_range(size, min=min or 0, max=max)


def _in_place_of(name: str, stand_in: Any) -> None:
    declare(name, above_autograd=lambda t, name, function, *args, **kwargs: stand_in(*args, **kwargs))


_in_place_of("_assert_tensor_metadata", _assert_metadata)
_in_place_of("_assert_scalar", _assert)
_in_place_of("sym_constrain_range", _assert_range)
_in_place_of("sym_constrain_range_for_size", _assert_size)


def _within(t: TorchTracer, context: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    t.call(t.get_attribute(context, "__enter__"))
    result = t.call(function, *args, **kwargs)
    t.call(t.get_attribute(context, "__exit__"), None, None, None)
    return result


def _with_grad_mode(t: TorchTracer, _: Any, op: Any, on: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    t.pin(torch.set_grad_enabled)
    return _within(t, t.call(torch.set_grad_enabled, on), function, args, kwargs)


def _with_autocast(t: TorchTracer, _: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    device, dtype, enabled, cache_enabled, function, *operands = args
    t.pin(torch.autocast)
    return _within(t, t.call(torch.autocast, device, dtype, enabled, cache_enabled), function, (*operands,), kwargs)


def _cond(t: TorchTracer, _: Any, op: Any, /, *args: Any) -> Any:
    t.pin(cond)
    return t.call(cond, *args)


def _while_loop(t: TorchTracer, _: Any, op: Any, test: Any, body: Any, carried: Any, constant: Any) -> Any:
    def with_constants(function: Any) -> Any:
        return lambda *operands: t.call(function, *operands, *constant)

    t.pin(while_loop)
    return t.call(while_loop, with_constants(test), with_constants(body), carried)


def _call_graph_module(t: TorchTracer, _: Any, wrapper: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call without torch's handler, which reads source files to comment on an exception."""
    if (own := t.get_attribute(wrapper, "cls_call")) is not None:
        return t.call(own, module, *args, **kwargs)
    return t.call(t.super_attribute(super, t.get_attribute(wrapper, "cls"), module, "__call__"), *args, **kwargs)


NAMED[internals.CALL_OF_GRAPH_MODULE] = _call_graph_module
_HIGHER_ORDER: dict[str, Rule] = {
    "set_grad_enabled": _with_grad_mode,
    "autocast": _with_autocast,
    "cond": _cond,
    "while_loop": _while_loop,
}
NAMED.update({internals.HIGHER_ORDER[name]: handler for name, handler in _HIGHER_ORDER.items()})
