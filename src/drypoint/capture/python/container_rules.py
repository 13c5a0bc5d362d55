"""Rules for the methods of Python's containers: how much of the container each reads, and whether it changes it."""

import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from drypoint.capture.python import kinds
from drypoint.capture.python.builtin_rules import prepared, pure
from drypoint.capture.python.sources import MISSING
from drypoint.capture.python.tracer import FAMILIES, Rule, Tracer, rule

# Method: what it reads (nothing, its `length`, one `entry`, each item if `open`, or everything if `deep`), whether it
# changes the container, and the roles of its arguments. A method that is not listed is refused.
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __repr__ __hash__"
_ANY = {
    "__len__": ("length", False, "r"),
    "__iter__ __reversed__ copy keys values items": ("open", False, "r"),
    _COMPARISONS: ("deep", False, "r"),
    "clear": ("", True, "r"),
}
_MAPPING = {
    "get __contains__": ("entry", False, "r-"),
    "__setitem__": ("overwrite", True, "r-"),
    "__delitem__ pop setdefault": ("entry", True, "r-"),
    "update __ior__ __init__": ("", True, "m"),
    "popitem move_to_end": ("open", True, "r"),
    "__or__ __ror__": ("open", False, "m"),
}
_SEQUENCE = {
    "__getitem__": ("element", False, "r"),
    "__add__": ("open", False, "i"),
    "__contains__ index count __mul__ __rmul__ numel": ("deep", False, "r"),
    "append appendleft": ("", True, "-"),
    "extend extendleft __iadd__ __init__": ("", True, "ir"),
    "insert": ("length", True, "r-"),
    "__setitem__": ("length", True, "r-"),
    "pop popleft reverse rotate __delitem__ __imul__": ("open", True, "r"),
    "remove sort": ("deep", True, "r"),
}
_SET = {
    "__contains__": ("open", False, "r"),
    "add discard": ("", True, "r"),
    "remove pop": ("open", True, "r"),
    "update difference_update intersection_update __ior__ __iand__ __isub__ __init__": ("", True, "e"),
    "union intersection difference symmetric_difference issubset issuperset isdisjoint": ("deep", False, "e"),
    "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__": ("deep", False, "r"),
}


def _method(access: str, changes: bool, roles: str) -> Rule:
    def call(t: Tracer, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        spliced = method.__name__ == "__setitem__" and type(args[0]) is slice
        positional, named = prepared(t, "ri" if spliced else roles, args, kwargs)
        if access in ("entry", "overwrite") and positional:
            (t.item if access == "entry" else t.overwrite)(owner, positional[0])
        elif access == "element" and type(positional[0]) is int:
            t.element(owner, positional[0])
        elif access:
            getattr(t, {"deep": "inspected", "element": "open"}.get(access, access))(owner)
        if not changes or id(owner) not in t.known:
            return method(owner, *positional, **named)
        # The effect keeps a copy of what is consumed: the original may be used up, or may change later in the call.
        for i, role in enumerate("ri" if spliced else roles.ljust(len(positional), roles[-1])):
            if role in "iem" and i < len(positional):
                positional[i] = (dict if role == "m" else set if isinstance(positional[i], set) else list)(
                    positional[i]
                )
        if method.__name__ == "sort":
            t.effect(list.__setitem__, owner, slice(None), ordered := sorted(owner, **named))
            return list.__setitem__(owner, slice(None), ordered)
        t.effect(method, owner, *positional, **named)
        try:
            return method(owner, *positional, **named)
        except Exception:
            t.effects.pop()
            raise

    return call


def declare(table: dict[str, tuple[str, bool, str]], *classes: type) -> None:
    for names, behaviour in (_ANY | table).items():
        methods = [vars(cls)[name] for cls in classes for name in names.split() if vars(cls).get(name) is not None]
        rule(*methods)(_method(*behaviour))


def declare_tuple(cls: type) -> None:
    """A C subclass of tuple that is a plain value."""
    kinds.TUPLES.add(cls)
    declare(_SEQUENCE, cls)
    rule(cls)(pure("e"))


declare(_MAPPING, dict, OrderedDict, defaultdict)
declare(_SEQUENCE, list, tuple, deque)
declare(_SET, set, frozenset)
rule(*(cls.__new__ for cls in (dict, list, set, deque)), types.SimpleNamespace.__init__)(pure("-"))
rule(tuple.__new__, frozenset.__new__)(pure("-i"))
rule(defaultdict.__init__)(_method("", True, "-m"))


@rule(dict.__getitem__)
def _get_entry(t: Tracer, method: Any, owner: Any, key: Any) -> Any:
    value = t.item(owner, t.inspected(key))
    if value is MISSING and (fallback := t.special(owner, "__missing__")) is not MISSING:
        return t.call(fallback, key)
    return method(owner, key)


@rule(defaultdict.__missing__)
def _make_entry(t: Tracer, method: Any, owner: Any, key: Any) -> Any:
    if (factory := t.field(owner, "default_factory")) is None:
        raise KeyError(key)
    t.set_item(value := t.call(factory), owner, key)
    return value


def _through_proxy(t: Tracer, method: Any, proxy: Any, /, *args: Any) -> Any:
    return t.call(t.get_attribute(kinds.behind(proxy), method.__name__), *args)


def _on_view(t: Tracer, method: Any, view: Any, /, *args: Any) -> Any:
    """The dict was opened when the view was made, unless that was before the call."""
    return method(t.iterator(view), *map(t.inspected, args))


def _views(function: Any) -> Rule | None:
    owner = getattr(function, "__objclass__", None)
    if owner is types.MappingProxyType:
        return _through_proxy
    if getattr(function, "__name__", "") == "fromkeys":
        return pure("e-")
    return _on_view if owner in kinds.VIEWS else None


FAMILIES.append(_views)
rule(types.MappingProxyType)(pure("-"))
