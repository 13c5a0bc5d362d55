"""Rules for torch's settings of the thread. They really change while the call is recorded, and are then put back."""

from typing import Any

import torch

from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.pytrace.rules import builtins
from drypoint.pytrace.tracer import rule


def _setting(getter: Any, setter: Any, default: tuple[str, ...] = ()) -> None:
    def get(t: TorchTracer, _: Any, *key: Any) -> Any:
        key = key or default
        return getter(*key) if (getter, *key) in t.settings else builtins.asks(t, getter, *key)

    def change(t: TorchTracer, _: Any, *args: Any) -> None:
        *key, value = t.inspected(args)
        key = key or [*default]
        t.settings.setdefault((getter, *key), (setter, get(t, getter, *key)))
        setter(*key, value)

    rule(getter)(get)
    rule(setter)(change)


_setting(torch.is_autocast_enabled, torch.set_autocast_enabled, ("cuda",))
_setting(torch.get_autocast_dtype, torch.set_autocast_dtype)
_setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
for _getter, _setter in internals.BACKEND_SETTINGS:
    _setting(_getter, _setter)
rule(torch.clear_autocast_cache)(builtins.reads)
rule(internals.set_grad_enabled, torch.get_default_dtype)(builtins.reads)
rule(torch.is_inference_mode_enabled)(lambda t, _: t.inference)


def _nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_nesting(depth: int) -> None:
    while _nesting() != depth:
        (torch.autocast_increment_nesting if _nesting() < depth else torch.autocast_decrement_nesting)()


@rule(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
def _nest(t: TorchTracer, function: Any) -> int:
    """The outermost region ends by dropping the casts of weights that autocast has kept."""
    t.settings.setdefault((_nesting,), (_set_nesting, _nesting()))
    return function()


class _InferenceMode:
    def __init__(self, t: TorchTracer, on: bool) -> None:
        def swap(inference: bool, grad: bool) -> tuple[bool, bool]:
            t.require_no_transform("inference mode")
            before, t.inference = (t.inference, torch.is_grad_enabled()), inference
            internals.set_grad_enabled(grad)
            return before

        self.swap, self.state = swap, (on, not on)

    def __enter__(self) -> None:
        self.state = self.swap(*self.state)

    def __exit__(self, *exception: Any) -> None:
        self.__enter__()


rule(internals.InferenceMode)(lambda t, _, on: _InferenceMode(t, on))
