"""The rule for a function under `functools.lru_cache`. Its cache is state, which guards look into and never fill."""

import functools
import gc
import reprlib
from types import FunctionType
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.tensor_reach import TensorReach
from drypoint.capture.tracer import TorchTracer
from drypoint.host.tensors import set_generator_state
from drypoint.pytrace.reach import is_library
from drypoint.pytrace.rules.io_and_random import is_output
from drypoint.pytrace.sources import MISSING, Guard, items
from drypoint.pytrace.tracer import rule

_CACHED = "the cache of {1} holds the result"
_WRAPPER = type(functools.cache(len))


def _is_cached(wrapper: Any, typed: bool, names: tuple[str, ...], values: tuple[Any, ...]) -> bool:
    """Whether a call is a hit. The last of `values` are passed by `names`.

    The wrapper shows its table, and the mark that its keys have before named arguments, only to the collector.
    """
    *_, table, _function, mark, _link_class, _info_class, _attributes = gc.get_referents(wrapper)
    if not (names or typed):
        alone = len(values) == 1 and type(values[0]) in (int, str)
        return (values[0] if alone else values) in table
    count = len(values) - len(names)
    key = list(values[:count])
    if names:
        key += [mark, *(part for pair in zip(names, values[count:]) for part in pair)]
    if typed:
        key += map(type, values)
    return tuple(key) in table


def _wraps_library_code(wrapper: Any) -> bool:
    """Whether it caches a function of torch's or Python's own, as `typing` does, which may run at any time."""
    function = wrapper.__wrapped__
    return type(function) is FunctionType and not function.__closure__ and is_library(function.__module__)


def is_about_a_cache(guard: Guard) -> bool:
    """Whether the guard asks for a cached result. If it fails, a call in Python puts that back."""
    return guard.test.label is _CACHED


@rule(_WRAPPER.__call__)
def _call_cached(t: TorchTracer, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if t.really(_wraps_library_code, wrapper):
        return t.query(wrapper, *args, **kwargs)
    settings = t.really(wrapper.cache_parameters)
    if settings["maxsize"] == 0:
        return t.call(t.get_attribute(wrapper, "__wrapped__"), *args, **kwargs)
    args, kwargs = t.inspected(args), t.inspected(kwargs)
    name, values = getattr(wrapper, "__qualname__", "a function"), (*args, *kwargs.values())
    source, *operands = [t.operand(x) for x in (wrapper, *values)]
    if source is MISSING or any(operand is MISSING for operand in operands):
        t.refuse(f"{name} on an object made in the call")
    question = _is_cached, source, settings["typed"], tuple(kwargs), items(operands)
    if not t.really(_is_cached, wrapper, *question[2:4], values):
        if t.really(_must_wait, t, wrapper, values):
            t.guard("not {0}({1}, {2}, {3}, {4})", *question, label="the cache of {1} lacks the result")
            t.refuse(
                f"filling the cache of {name} for {t.really(reprlib.repr, values)} in the middle of a call",
                Category.CACHE,
            )
        _fill(t, wrapper, args, kwargs)
    if t.first(wrapper, (tuple(kwargs), *map(id, values))):
        t.guard("{0}({1}, {2}, {3}, {4})", *question, label=_CACHED)
    return t.query(wrapper, *args, **kwargs)


def _must_wait(t: TorchTracer, wrapper: Any, values: tuple[Any, ...]) -> bool:
    """Whether it would make a difference to run the function now, ahead of what the call has done so far."""
    reach, effects = TensorReach(t, [wrapper.__wrapped__, *values]), [*t.operators.effects.flushed, *t.effects]
    if reach.changed_in_recording_only() or any(map(reach.sees, effects)):
        return True
    if t.exports:  # no call in Python follows, which could fill the cache
        return False
    info = wrapper.cache_info()
    in_order = t.operators.recorded or any(
        effect.function is set_generator_state or is_output(effect.function) for effect in effects
    )
    return in_order or info.currsize == info.maxsize or reach.may_change_anything()


def _fill(t: TorchTracer, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    def run() -> None:
        grad = torch.is_grad_enabled()
        with torch.inference_mode(t.inference), torch.set_grad_enabled(grad):
            wrapper(*args, **kwargs)

    try:
        t.really(run)
    except Exception as error:
        if t.exports:
            raise
        t.policy.failed(error, [])  # nothing is cached, so no guard could tell that it would raise again
