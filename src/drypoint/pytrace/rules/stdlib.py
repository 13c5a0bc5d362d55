"""Rules for the less common corners of the standard library."""

import collections
import copyreg
import heapq
import operator
import warnings
from collections import OrderedDict, defaultdict, deque
from typing import Any

from drypoint.pytrace import kinds
from drypoint.pytrace.contents import declared_slots
from drypoint.pytrace.refusals import category_of
from drypoint.pytrace.rules import containers  # noqa: F401
from drypoint.pytrace.rules.builtins import asks, prepared, stores
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.state import user_frame
from drypoint.pytrace.tracer import RULES, Rule, Tracer, rule
from drypoint.pytrace.undo import Effect

rule(property.__new__, property.__init__)(stores)


@rule(heapq.heapify, heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop)
def _on_heap(t: Tracer, function: Any, heap: Any, /, *items: Any) -> Any:
    if id(heap) in t.known or t.inspected(heap) is not heap:
        t.refuse("a heap from outside the call, or of run-time values,")
    return function(heap, *t.inspected(items))


@rule(vars(collections)["_count_elements"])
def _count(t: Tracer, _: Any, counts: Any, values: Any) -> None:
    for value in t.iterable(values):
        t.set_item(t.call(operator.add, t.call(t.get_attribute(counts, "get"), value, 0), 1), counts, value)


@rule(collections.namedtuple)
def _tuple_class(t: Tracer, function: Any, /, *args: Any, module: str | None = None, **kwargs: Any) -> Any:
    """Every replay shares the one class."""
    frame = user_frame()
    module = module or (frame.f_globals.get("__name__") if frame else None)
    return t.really(function, *t.inspected(args), module=module, **t.inspected(kwargs))


def _entry_by_entry(plain: Rule) -> Rule:
    """An OrderedDict is filled through its subclass's `__setitem__`."""

    def fill(t: Tracer, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or not t.overrides(owner, "__setitem__"):
            return plain(t, method, owner, *args, **kwargs)
        for entries in (*prepared(t, "m", args, {})[0], kwargs):
            for key, value in list(entries.items()):
                t.set_item(value, owner, key)
        return None

    return fill


for _method in (OrderedDict.__init__, OrderedDict.update):
    rule(_method)(_entry_by_entry(RULES[id(_method)][1]))


@rule(object.__reduce_ex__)
def _reduce(t: Tracer, _: Any, value: Any, protocol: Any) -> Any:
    """How `copy` takes an object apart."""
    cls = t.class_of(value)
    if t.lookup(cls, "__reduce__") is not object.__reduce__:
        return t.call(t.get_attribute(value, "__reduce__"))
    plain = kinds.native_base(cls) in (object, dict, list, tuple) and t.lookup(cls, "__getnewargs_ex__") is MISSING
    if t.inspected(protocol) < 2 or not plain:
        t.refuse(f"copying a {cls.__name__}", category_of(cls))
    arguments = () if (method := t.special(value, "__getnewargs__")) is MISSING else t.call(method)
    state = t.call(t.get_attribute(value, "__getstate__"))
    items = t.call(iter, value) if issubclass(cls, list) else None
    entries = t.call(iter, t.call(t.get_attribute(value, "items"))) if issubclass(cls, dict) else None
    return vars(copyreg)["__newobj__"], (cls, *t.iterable(arguments)), state, items, entries


@rule(set.__reduce__, frozenset.__reduce__, deque.__reduce__, OrderedDict.__reduce__, defaultdict.__reduce__)
def _reduce_container(t: Tracer, method: Any, value: Any) -> Any:
    if type(value) is not method.__objclass__:
        t.refuse(f"copying a {type(value).__name__}", category_of(type(value)))
    if type(value) is deque:
        return deque, ((), t.get_attribute(value, "maxlen")), None, iter(t.open(value))
    if not isinstance(value, dict):
        return type(value), ([*t.open(value)],), None
    if type(value) is defaultdict:
        return defaultdict, (t.field(value, "default_factory"),), None, None, iter(t.open(value).items())
    return OrderedDict, (), _state(t, None, value), None, iter(t.open(value).items())


@rule(object.__getstate__)
def _state(t: Tracer, _: Any, value: Any) -> Any:
    names = t.namespace(value)
    attributes = None if names is MISSING else dict(t.open(names)) or None
    slots = {slot.__name__: t.slot(value, slot, slot.__name__) for slot in declared_slots(type(value))}
    slots = {name: held for name, held in slots.items() if held is not MISSING}
    return (attributes, slots) if slots else attributes


# Filters of warnings change only when the effects are replayed. That is all one while no warning is an error.


def _has_error_filter() -> bool:
    return any(action == "error" for action, *_ in warnings.filters)


@rule(warnings.catch_warnings)
def _catch_warnings(t: Tracer, cls: Any, **options: Any) -> Any:
    options = t.inspected(options)
    errors = "action" in options and (options["action"] == "error" or asks(t, _has_error_filter))
    if errors or options.get("record") or options.get("module"):
        t.refuse("catching warnings to look at them, or where some are errors,")
    return t.really(cls, **options)


@rule(warnings.catch_warnings.__enter__, warnings.catch_warnings.__exit__)
def _enter_or_leave(t: Tracer, method: Any, manager: Any, *exception: Any) -> None:
    if id(manager) in t.known:
        t.refuse("a catch_warnings from outside the call")
    t.effects.append(Effect(method, (manager, *[None] * len(exception)), {}))


@rule(warnings.simplefilter, warnings.filterwarnings)
def _filter(t: Tracer, function: Any, action: Any, *args: Any, **kwargs: Any) -> None:
    if t.inspected(action) not in ("ignore", "always", "default", "module", "once") or asks(t, _has_error_filter):
        t.refuse("changing the filters of warnings, where some are errors,")
    t.effects.append(Effect(function, t.snapshot((action, *args)), t.snapshot(kwargs)))
