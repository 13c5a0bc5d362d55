"""Rules for the methods of Python's containers: how much of the container each reads, and whether it changes it."""

import itertools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import ARITHMETIC
from drypoint.pytrace.rules.builtins import prepared, pure
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.tracer import FAMILIES, Rule, Tracer, rule

# Method: what it reads (nothing, its `length`, one `entry`, each item if `open`, or everything if `deep`) or which
# entries it replaces unread (`overwrite`, `merge`), whether it changes the container, and the roles of its arguments.
# A method that is not listed is refused.
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __repr__ __hash__"
_ANY = {
    "__iter__ __reversed__ copy keys values items": ("open", False, "r"),
    _COMPARISONS: ("deep", False, "r"),
    "clear": ("", True, "r"),
}
_MAPPING = {
    "get __contains__": ("entry", False, "r-"),
    "__setitem__": ("overwrite", True, "r-"),
    "__delitem__ pop setdefault": ("entry", True, "r-"),
    "update __ior__ __init__": ("merge", True, "m"),
    "popitem move_to_end": ("open", True, "r"),
    "__or__ __ror__": ("open", False, "m"),
}
_SEQUENCE = {
    "__getitem__": ("element", False, "r"),
    "__add__": ("open", False, "i"),
    "__contains__ index count __mul__ __rmul__": ("deep", False, "r"),
    "append appendleft": ("", True, "-"),
    "extend extendleft __iadd__ __init__": ("", True, "ir"),
    "insert __setitem__": ("length", True, "r-"),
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


_BY_KEY = ("entry", "overwrite", "merge")
_IN_ORDER = frozenset(("append", "extend", "__iadd__"))  # changes that leave the items that were there in place


def _method(access: str, changes: bool, roles: str) -> Rule:
    def call(t: Tracer, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, known = method.__name__, id(owner) in t.known
        if id(owner) in t.partial:
            return t.partial[id(owner)].call(name, args, kwargs)
        uses = "ri" if name == "__setitem__" and type(args[0]) is slice else roles
        positional, named = prepared(t, uses, args, kwargs)
        if access in ("entry", "overwrite") and positional:
            (t.item if access == "entry" else t.overwrite)(owner, positional[0])
        elif access == "element" and type(positional[0]) is int:
            t.element(owner, positional[0])
        elif access == "length":
            t.inspected(t.length(owner))
        elif access == "deep" and not (changes and named.get("key")):
            read = t.inspected(owner)
            if not changes:
                return t.in_c(method, read, *positional, **named)
        elif access not in ("", "merge"):
            t.open(owner)
        if not known:
            return t.in_c(method, owner, *positional, **named)
        if type(owner) not in (*kinds.CONTAINERS, defaultdict) and _sees_subclass(t, owner, name):
            t.refuse(f"{type(owner).__name__}.{name}")
        if not changes:
            return t.in_c(method, t.now(owner), *positional, **named)
        # The effect keeps a copy of what is consumed: the original may be used up, or may change later in the call.
        for i, (role, value) in enumerate(zip(uses.ljust(len(positional), uses[-1]), positional)):
            if role in "iem":
                positional[i] = (dict if role == "m" else set if isinstance(value, set) else list)(value)
        for key in itertools.chain(*positional, named) if access == "merge" else ():
            t.overwrite(owner, key)
        in_order = access in _BY_KEY or (name in _IN_ORDER and getattr(owner, "maxlen", None) is None)
        shadow = t.changing(owner, scramble=not in_order)
        result = t.in_c(method, shadow, *positional, **named)
        if name == "sort":
            t.effect(list.__setitem__, owner, slice(None), list(shadow))
        elif isinstance(owner, set) and name == "pop":
            t.refuse("set.pop")  # the shadow may give another element
        else:
            t.effect(method, owner, *positional, **named)
        return owner if result is shadow else result

    return call


def _sees_subclass(t: Tracer, owner: Any, name: str) -> bool:
    """Whether this method would act otherwise on the shadow, which is of the built-in class."""
    if isinstance(owner, OrderedDict) and name in ("update", "setdefault", "pop", "popitem", "__ior__"):
        return any(t.overrides(owner, hook) for hook in ("__getitem__", "__setitem__", "__delitem__"))
    return name in ("copy", "__or__", "__ror__", "__add__") and isinstance(owner, OrderedDict | defaultdict | deque)


rule(*(vars(cls).get("__len__", dict.__len__) for cls in kinds.CONTAINERS))(
    lambda t, _, owner: t.binary(*t.length(owner), ARITHMETIC[0])
)


def declare(table: dict[str, tuple[str, bool, str]], *classes: type) -> None:
    for names, behaviour in (_ANY | table).items():
        methods = [vars(cls)[name] for cls in classes for name in names.split() if vars(cls).get(name) is not None]
        rule(*methods)(_method(*behaviour))


def declare_tuple(cls: type) -> None:
    """A C subclass of tuple that is a plain value."""
    kinds.TUPLES.add(cls)
    declare(_SEQUENCE, cls)
    rule(cls)(lambda t, _, parts=(): cls([x if t.class_of(x) is int else t.inspected(x) for x in t.iterable(parts)]))


declare(_MAPPING, dict, OrderedDict, defaultdict)
declare(_SEQUENCE, list, tuple, deque)
declare(_SET, set, frozenset)
rule(*(cls.__new__ for cls in (dict, list, set, deque)), types.SimpleNamespace.__init__)(pure("-"))
rule(tuple.__new__, frozenset.__new__)(pure("-i"))
rule(defaultdict.__init__)(_method("", True, "-m"))


_plain_item, _plain_get = _method(*_SEQUENCE["__getitem__"]), _method(*_MAPPING["get __contains__"])


@rule(dict.get)
def _get(t: Tracer, method: Any, owner: Any, /, *args: Any) -> Any:
    """A counter that is none of a few milestones is not fixed."""
    if len(args) in (1, 2) and t.is_among_few(args[0], owner) and not t.contains(args[0], owner):
        return (*args, None)[1]
    return _plain_get(t, method, owner, *args)


@rule(list.__getitem__, tuple.__getitem__)
def _get_item(t: Tracer, method: Any, owner: Any, index: Any) -> Any:
    """A counter may index a table, and the tail of a growing list may be read, with neither fixed."""
    outside = type(owner) is list and id(owner) in t.known and not t.exports
    if t.is_early(index) and t.class_of(index) is int:
        if (outside and id(owner) not in t.dirty) or kinds.is_constant(owner):
            try:
                return t.derived(operator.getitem, owner, index)
            except IndexError:  # which depends on the length, so that needs its guard
                return _plain_item(t, method, owner, index)
    elif outside and type(index) is slice and type(index.start) is int and index.stop is index.step is None:
        if index.start < 0 and t.truth(t.call(operator.ge, t.call(len, owner), -index.start)):
            return [_plain_item(t, method, owner, position) for position in range(index.start, 0)]
    return _plain_item(t, method, owner, index)


@rule(dict.__getitem__)
def _get_entry(t: Tracer, method: Any, owner: Any, key: Any) -> Any:
    if (value := t.item(owner, key := t.inspected(key))) is not MISSING:
        return value
    if (fallback := t.special(owner, "__missing__")) is MISSING:
        raise KeyError(key)
    return t.call(fallback, key)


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
