"""The rule for a function under `functools.lru_cache`. Its cache is state, which guards look into and never fill.

A key with a size that varies, or with a tensor of the call, cannot be looked up. The function itself is then recorded,
if its result depends on nothing but that key. A function that only logs a text with such a size, as a `warn_once` does,
is called when the effects are replayed.
"""

import contextlib
import functools
import gc
import reprlib
from types import FunctionType
from typing import Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.tensor_reach import TensorReach
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.nested import flatten
from drypoint.host.tensors import set_generator_state
from drypoint.ir import edit
from drypoint.ir.graph import Graph, cursor
from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import Abandoned
from drypoint.pytrace.reach import is_library
from drypoint.pytrace.rules.io_and_random import is_output
from drypoint.pytrace.sources import MISSING, Guard, items
from drypoint.pytrace.tracer import rule
from drypoint.pytrace.undo import Effect

_CACHED = "the cache of {1} holds the result"
_WRAPPER = type(functools.cache(len))


def _table_and_mark(wrapper: Any) -> tuple[dict[Any, Any], object]:
    """The wrapper shows its table, and the mark that its keys have before named arguments, only to the collector."""
    *_, table, _function, mark, _link_class, _info_class, _attributes = gc.get_referents(wrapper)
    return table, mark


def _is_cached(wrapper: Any, typed: bool, names: tuple[str, ...], values: tuple[Any, ...]) -> bool:
    """Whether a call is a hit. The last of `values` are passed by `names`."""
    table, mark = _table_and_mark(wrapper)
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
    parts = t.unwatched(_key_parts, (*args, *kwargs.values()))
    if any(type(x) is TracedTensor or node_of(x) for x in parts) and _may_record(t, wrapper, parts):
        return _recorded(t, wrapper, parts, args, kwargs)
    if settings["maxsize"] is None and Deferred in map(type, parts) and _may_record(t, wrapper, parts):
        return _said_once(t, wrapper, args, kwargs)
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


def _key_parts(key: Any) -> list[Any]:
    return [part for item in key for part in _key_parts(item)] if isinstance(key, tuple) else [key]


def _may_record(t: TorchTracer, wrapper: Any, parts: list[Any]) -> bool:
    """Whether to try recording the function. A recursive one needs its cache, and a list in the key is an error."""
    if (_recorded, id(wrapper)) in t.notes or any(type(x) in (list, dict, set) for x in parts):
        return False
    return getattr(wrapper.__wrapped__, "__code__", None) not in t.running()


def _use_cache(t: TorchTracer, wrapper: Any) -> NoReturn:
    t.policy.start_again_knowing((_recorded, id(wrapper)))


def _without_cache(t: TorchTracer, wrapper: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return t.call(t.get_attribute(wrapper, "__wrapped__"), *args, **kwargs)
    except Abandoned:
        if t.policy.has_learned() or t.error is not None or t.budget < 0:
            raise
        t.refusal = None
        _use_cache(t, wrapper)


def _said_once(t: TorchTracer, wrapper: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Record the function only to see that it does nothing but give output."""
    first, before = len(t.effects), (t.recorder.dispatched, len(t.operators.effects.flushed))
    if not all(type(x) is Deferred or id(x) in t.known or kinds.is_constant(x) for x in (*args, *kwargs.values())):
        _use_cache(t, wrapper)
    result = _without_cache(t, wrapper, args, kwargs)
    only_says = t.really(lambda: all(is_output(effect.function) for effect in t.effects[first:]))
    if result is not None or not only_says or before != (t.recorder.dispatched, len(t.operators.effects.flushed)):
        _use_cache(t, wrapper)
    t.effects[first:] = [Effect(wrapper, args, kwargs)]


def _recorded(t: TorchTracer, wrapper: Any, parts: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Record the function in place of its cache. If that shows a difference, start again and use the cache."""
    given = [x.state for x in parts if type(x) is TracedTensor]
    allowed = t.unwatched(lambda: {value for state in given for value in (state.read(), state.storage.value)})
    held = {state.storage: state.storage.value for state in given}
    nodes = cursor.graph.nodes
    mark, effects = len(nodes), (len(t.effects), len(t.operators.effects.flushed))
    result = _without_cache(t, wrapper, args, kwargs)

    def is_pure() -> bool:
        numbers = {node.value for x in parts if (node := node_of(x))}
        if not {*edit.captured(Graph("", nodes=nodes[mark:]))} <= allowed | numbers:  # weights, or a generator
            return False
        if effects != (len(t.effects), len(t.operators.effects.flushed)):
            return False
        if given or not t.first(wrapper, _is_current):
            return True
        t.guard(
            "{1}({0}, {2})", t.known[id(wrapper)], _stays_current, [], label="no result in the cache of {0} is changed"
        )
        return _is_current(wrapper)

    def check_unchanged() -> None:
        if any(storage.value is not value for storage, value in held.items()):
            _use_cache(t, wrapper)

    if not t.really(is_pure):
        _use_cache(t, wrapper)
    tensors = [x for x in t.unwatched(lambda: [*flatten(result)]) if type(x) is TracedTensor]
    held |= {x.state.storage: x.state.storage.value for x in tensors}
    t.final_checks[check_unchanged] = check_unchanged
    return result


def _stays_current(wrapper: Any, verified: list[Any]) -> bool:
    """As `_is_current`, which it asks only if the versions of the cached tensors are not those last `verified`."""
    held = flatten([*_table_and_mark(wrapper)[0].values(), *gc.get_referents(wrapper)])
    versions = internals.versions([x for x in held if isinstance(x, torch.Tensor)])
    if versions != verified and not _is_current(wrapper):
        return False
    verified[:] = versions
    return True


def _is_current(wrapper: Any) -> bool:
    """Whether the cache holds what its function gives now: no result is stale, or has been changed since."""
    table, mark = _table_and_mark(wrapper)
    with contextlib.suppress(Exception):
        for key in list(table):
            key = key if type(key) is tuple else (key,)
            if any(isinstance(part, torch.Tensor) for part in key):  # it is not a key of sizes
                continue
            end = next((at for at, part in enumerate(key) if part is mark), len(key))
            if wrapper.cache_parameters()["typed"]:  # the key ends with a class for each argument
                count = len(key) // 2 if end == len(key) else end + (len(key) - 2 * end - 1) // 3
                key = key[:-count]
            args, kwargs = key[:end], dict(zip(key[end + 1 :: 2], key[end + 2 :: 2]))
            kept, fresh = (flatten(function(*args, **kwargs)) for function in (wrapper, wrapper.__wrapped__))
            for a, b in zip(kept, fresh, strict=True):
                if not (a.dtype is b.dtype and torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b):
                    return False
        return True
    return False


def _must_wait(t: TorchTracer, wrapper: Any, values: tuple[Any, ...]) -> bool:
    """Whether it would make a difference to run the function now, ahead of what the call has done so far."""
    reach, effects = TensorReach(t, [wrapper.__wrapped__, *values]), [*t.operators.effects.flushed, *t.effects]
    if reach.changed_in_recording_only() or any(map(reach.sees, effects)):
        return True
    if t.exports:  # no call in Python follows, which could fill the cache
        return False
    info = wrapper.cache_info()
    in_order = t.operators.recorded or any(
        function is set_generator_state or type(function) is _WRAPPER or is_output(function) for function, *_ in effects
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
