"""Rules for Python's C functions and classes, other than its containers."""

import abc
import bisect
import collections
import contextvars
import enum
import functools
import importlib
import itertools
import math
import operator
import re
import sys
import threading
import types
import weakref
from typing import Any

from drypoint._errors import Category
from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import ARITHMETIC, COMPARISONS, UNARY, Operator
from drypoint.pytrace.kinds import UNKNOWNS
from drypoint.pytrace.rules.identities import hashed
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.tracer import FAMILIES, NAMED, PURE_CODE, RULES, Rule, Tracer, rule

PURE_CODE.update(id(vars(enum.Enum)[name].__code__) for name in ("__hash__", "__str__", "__repr__", "__format__"))


def prepared(t: Tracer, roles: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments for C code. Each has a role, the last of `roles` serving for any more:

    `-` only stored, `r` read to any depth, `i` iterated over, `e` iterated over and its elements read,
    `m` merged as a mapping or as pairs, `f` called. A keyword argument is read, or called if it is `key`.
    """

    def prepare(role: str, value: Any) -> Any:
        if role == "f" and value is not None:
            function = t.callee(value)
            return lambda *args: t.inspected(function(*args))
        if role == "m":
            merged = t.mapping(value)
            return merged if type(merged) is dict else t.keyed(dict([[*t.iterable(p)] for p in t.iterable(value)]))
        return {"r": t.inspected, "i": t.iterable, "e": t.elements}.get(role, lambda same: same)(value)

    stored = "m" in roles or roles == "-"
    return [prepare(roles[min(i, len(roles) - 1)], value) for i, value in enumerate(args)], {
        name: value if stored else prepare({"key": "f", "iterable": "e"}.get(name, "r"), value)
        for name, value in kwargs.items()
    }


def pure(roles: str) -> Rule:
    """The rule for a function whose result follows from its arguments, and that changes nothing."""

    def call(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        positional, named = prepared(t, roles, args, kwargs)
        return t.in_c(function, *positional, **named)

    return call


def asks(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for a function that only reports on the world."""
    t.pin(function)
    return t.query(function, *args, **kwargs)


reads, stores = pure("r"), pure("-")


def computes(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Like `reads`, but the result is a stand-in if an argument is."""
    if not kwargs and any(type(x) in UNKNOWNS for x in args) and all(t.class_of(x) in kinds.SCALARS for x in args):
        return t.compute(function, *args)
    return reads(t, function, *args, **kwargs)


def _on_numbers(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return computes(t, function, *map(t.as_number, args), **kwargs)


rule(divmod)(lambda t, _, a, b: tuple(t.call(op, a, b) for op in (operator.floordiv, operator.mod)))
rule(pow)(lambda t, _, *args: t.call(operator.pow, *args) if len(args) == 2 else reads(t, pow, *args))
rule(str.format)(lambda t, _, *args, **kwargs: t.text(_format, args, kwargs))
rule(str.join)(lambda t, join, glue, parts: t.text(join, glue, list(t.iterable(parts))))


def _format(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return str.format(*args, **kwargs)


for _roles, _functions in {
    "-": (object, slice, types.MethodType, types.SimpleNamespace, itertools.repeat, sys.exc_info),
    "r": (
        range,
        complex,
        ord,
        chr,
        bin,
        hex,
        oct,
        itertools.count,
        operator.itemgetter,
        sys.intern,
    ),
    "i": (
        list,
        tuple,
        zip,
        itertools.chain,
        itertools.product,
        itertools.zip_longest,
        itertools.cycle,
        itertools.pairwise,
    ),
    "ir": (
        enumerate,
        collections.deque,
        itertools.islice,
        itertools.combinations,
        itertools.permutations,
        itertools.tee,
    ),
    "er": (set, frozenset, math.fsum),
    "ef": (itertools.accumulate, itertools.groupby),
    "fe": (filter, itertools.starmap, itertools.takewhile, itertools.dropwhile, itertools.filterfalse),
    "m": (dict, collections.OrderedDict),
    "-m": (collections.defaultdict,),
}.items():
    rule(*_functions)(pure(_roles))
rule(operator.attrgetter, property, staticmethod, classmethod, object.__init__, object.__init_subclass__)(stores)
rule(importlib.import_module, re.compile, vars(re)["_compile"], threading.get_ident, sys.getrecursionlimit)(asks)
rule(weakref.ref.__call__)(lambda t, _, reference: t.query(reference))
NAMED["functools", "singledispatch.<locals>.dispatch"] = lambda t, function, cls: t.query(function, cls)
rule(weakref.ref)(asks)


def _immutable(function: Any) -> Rule | None:
    """Functions of `math`, and the methods and constructors of immutable values and of exceptions."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None) or function
    name = getattr(function, "__name__", "")
    if name == "__getattribute__":
        return lambda t, function, owner, name: t.find(function, owner, name)
    if name in ("__setattr__", "__delattr__"):
        return lambda t, function, owner, name, *value: t.change(function, owner, name, *value)
    if owner is object and name in ("__reduce__", "__dir__", "__sizeof__"):  # they read its attributes
        return None
    if owner is math or owner is re.Pattern or owner is re.Match or owner is slice or owner is object:
        return stores if name == "__new__" else _on_numbers if owner is math else reads
    if not isinstance(owner, type):
        return None
    return reads if owner in kinds.SCALARS else stores if issubclass(owner, BaseException) else None


FAMILIES.append(_immutable)


@rule(type.__call__)
def _construct(t: Tracer, call: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kinds.native_base(cls) is cls or not kinds.is_mutable_class(cls):
        return (RULES[id(cls)][1](t, cls, *args, **kwargs)) if id(cls) in RULES else t.native(cls)(*args, **kwargs)
    if t.lookup(cls, "__del__") is not MISSING:
        t.refuse(f"making a {cls.__name__}, which has __del__,")
    instance = t.call(t.bind(t.lookup(cls, "__new__"), MISSING, cls, "__new__"), cls, *args, **kwargs)
    if cls in kinds.mro(t.class_of(instance)):
        t.call(t.special(instance, "__init__"), *args, **kwargs)
    return instance


@rule(functools.partial)
def _make_partial(t: Tracer, cls: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(function) is cls:  # C would take it apart unseen
        function, first, named = [t.field(function, name) for name in ("func", "args", "keywords")]
        args, kwargs = (*first, *args), t.mapping(named) | kwargs
    return cls(function, *args, **kwargs)


@rule(functools.partial.__call__)
def _partial(t: Tracer, call: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, named = [t.field(partial, name) for name in ("func", "args", "keywords")]
    return t.call(function, *first, *args, **(t.mapping(named) | kwargs))


@rule(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _getter(t: Tracer, call: Any, getter: Any, owner: Any) -> Any:
    keys = t.query(type(getter).__reduce__, getter)[1] if id(getter) in t.known else getter.__reduce__()[1]
    if type(getter) is operator.itemgetter:
        found = [t.get_item(owner, key) for key in keys]
    else:
        found = [functools.reduce(t.get_attribute, key.split("."), owner) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def _operator(op: Operator, unary: bool) -> None:
    rule(op.function)(lambda t, _, *operands: (t.unary if unary else t.binary)(*operands, op))


for _op in (*ARITHMETIC, *COMPARISONS, *UNARY.values()):
    _operator(_op, _op in UNARY.values())
rule(abs)(lambda t, _, x: t.unary(x, UNARY["abs"]))
rule(bool, operator.truth)(lambda t, _, x=False: t.truth(x))
rule(operator.not_)(lambda t, _, x: not t.truth(x))
rule(operator.getitem)(lambda t, _, owner, key: t.get_item(owner, key))
rule(operator.setitem)(lambda t, _, owner, key, value: t.set_item(value, owner, key))
rule(operator.contains)(lambda t, _, container, item: t.contains(item, container))
rule(setattr)(lambda t, _, owner, name, value: t.set_attribute(value, owner, t.inspected(name)))
rule(delattr)(lambda t, _, owner, name: t.delete_attribute(owner, t.inspected(name)))
rule(callable)(lambda t, _, value: t.lookup(t.class_of(value), "__call__") is not MISSING)
rule(vars)(lambda t, _, owner: t.get_attribute(owner, "__dict__"))
rule(type)(lambda t, _, *args, **kwargs: (t.class_of if len(args) == 1 else t.native(type))(*args, **kwargs))
rule(map)(lambda t, _, function, *args, **kw: map(t.callee(function), *map(t.iterable, args), **kw))
rule(any, all)(lambda t, function, values: function(map(t.truth, t.iterable(values))))
rule(functools.reduce)(lambda t, f, function, values, *first: f(t.callee(function), t.iterable(values), *first))
rule(staticmethod.__call__)(lambda t, _, method, /, *args, **kw: t.call(t.field(method, "__func__"), *args, **kw))
rule(property.__get__)(lambda t, _, found, owner, cls=None: found if owner is None else t.bind(found, owner, cls, ""))
rule(types.FunctionType.__get__)(stores)


@rule(sum, math.prod)
def _total(t: Tracer, function: Any, values: Any, /, *first: Any, **named: Any) -> Any:
    """Plain numbers can wait for the end. Any other item is used at once, since a generator may go on to change it."""
    rest, start = iter(t.iterable(values)), (*first, *named.values(), int(function is math.prod))[0]
    taken = []
    for item in rest:
        taken.append(item)
        if type(item) not in kinds.SCALARS or type(start) not in kinds.SCALARS:
            combine = t.callee(operator.add if function is sum else operator.mul)
            return functools.reduce(combine, itertools.chain(taken, rest), start)
    return function(taken, *first, **named) if type(start) in kinds.SCALARS else start


@rule(min, max)
def _extreme(t: Tracer, function: Any, /, *args: Any, key: Any = None, **default: Any) -> Any:
    values = t.iterable(args[0]) if len(args) == 1 else args
    if key is not None:  # it is called on each item before a generator goes on
        return function(values, key=_ordering(t, key), **default)
    if not (values := list(values)):
        return function(values, **default)
    if len({t.class_of(x) for x in values}) == 1 and t.class_of(values[0]) in (int, float):
        return functools.reduce(lambda a, b: computes(t, function, a, b), values)
    return function(values, key=_ordering(t, None))


def _ordering(t: Tracer, key: Any) -> Any:
    """A key function whose results are compared where that can be seen."""
    measure = t.callee(key) if key is not None else lambda value: value
    return lambda value: _Ordered(t, measure(value))


class _Ordered:
    def __init__(self, t: Tracer, value: Any) -> None:
        self.t, self.value = t, value

    def __lt__(self, other: "_Ordered") -> bool:
        return self.t.truth(self.t.call(operator.lt, self.value, other.value))


rule(sorted)(lambda t, _, values, key=None, **order: sorted(t.iterable(values), key=_ordering(t, key), **order))


@rule(bisect.bisect_left, bisect.bisect_right)
def _bisect(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> int:
    """A counter among milestones is compared with them, and so is not fixed."""
    if kwargs or len(args) != 2 or type(args[1]) not in UNKNOWNS or type(args[0]) not in (list, tuple):
        return reads(t, function, *args, **kwargs)
    return function([_Ordered(t, value) for value in t.iterable(args[0])], _Ordered(t, args[1]))


@rule(getattr)
def _getattr(t: Tracer, _: Any, owner: Any, name: str, default: Any = MISSING) -> Any:
    name = t.inspected(name)
    try:
        return t.get_attribute(owner, name) if isinstance(name, str) else getattr(owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


@rule(hasattr)
def _hasattr(t: Tracer, _: Any, owner: Any, name: str) -> bool:
    return _getattr(t, getattr, owner, name, _hasattr) is not _hasattr


@rule(len, int, float, str, repr, ascii, hash, round, format, reversed)
def _by_special_method(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = f"__{function.__name__}__"
    if args and type(args[0]) not in kinds.SCALARS:
        describes = function in (str, repr, ascii, format) and not kwargs
        if describes and t.is_late(args[0]):
            return t.text(function, *args)
        if t.handles(args[0], name) or (function is len and t.lookup(t.class_of(args[0]), name) is not MISSING):
            return t.call(t.special(args[0], name), *(args[1:] or ("",) * (function is format)), **kwargs)
        if describes and function is not repr and args[1:] in ((), ("",)):
            if t.lookup(type(args[0]), name) is vars(object).get(name):
                return t.call(str if function is format else repr, args[0])
        if describes:
            return t.text(function, *args)
        if function is reversed and t.overrides(args[0], "__getitem__"):
            size = t.inspected(_by_special_method(t, len, args[0]))
            return map(functools.partial(t.get_item, args[0]), range(size - 1, -1, -1))
        if function is reversed:
            return reversed(t.iterable(args[0]))
    return (hashed if function is hash else computes)(t, function, *args, **kwargs)


@rule(iter)
def _iter(t: Tracer, _: Any, value: Any, *sentinel: Any) -> Any:
    return iter(t.callee(value), t.inspected(*sentinel)) if sentinel else iter(t.iterable(value))


@rule(next, types.GeneratorType.send, types.GeneratorType.throw, types.GeneratorType.close)
def _advance(t: Tracer, function: Any, iterator: Any, /, *args: Any) -> Any:
    return function(t.iterator(iterator), *args)


def _iterator_methods(function: Any) -> Rule | None:
    advances = getattr(function, "__name__", "") in ("__next__", "__iter__")
    return _advance if advances and hasattr(getattr(function, "__objclass__", None), "__next__") else None


def _flatten(t: Tracer, function: Any, values: Any) -> Any:
    return function(map(t.iterable, t.iterable(values)))


FAMILIES.extend([_iterator_methods, lambda f: _flatten if getattr(f, "__self__", None) is itertools.chain else None])


@rule(isinstance, issubclass)
def _is_kind_of(t: Tracer, function: Any, value: Any, classes: Any) -> bool:
    if type(classes) is tuple or type(classes) is types.UnionType:
        options: Any = getattr(classes, "__args__", classes)
        return any(_is_kind_of(t, function, value, cls) for cls in options)
    if function is isinstance and t.class_of(value) is classes:
        return True
    check = t.special(classes, "__instancecheck__" if function is isinstance else "__subclasscheck__")
    return function(value, classes) if check is MISSING else t.truth(t.call(check, value))


@rule(type.__instancecheck__)
def _is_instance(t: Tracer, _: Any, cls: type, value: Any) -> bool:
    if cls in kinds.mro(t.class_of(value)):
        return True
    claims = t.overrides(value, "__getattribute__") or type(t.lookup(t.class_of(value), "__class__")) is property
    return claims and cls in kinds.mro(t.get_attribute(value, "__class__"))


rule(type.__subclasscheck__, type.mro)(stores)


@rule(abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__)
def _abstract_check(t: Tracer, function: Any, cls: type, value: Any) -> bool:
    t.query(abc.get_cache_token)  # it changes whenever a virtual subclass is registered
    if function is abc.ABCMeta.__instancecheck__ and t.class_of(value) is not type(value):
        function, value = abc.ABCMeta.__subclasscheck__, t.class_of(value)
    return t.unwatched(function, cls, value)


@rule(contextvars.ContextVar.get)
def _get_variable(t: Tracer, get: Any, variable: Any, *default: Any) -> Any:
    if not t.pending.get(variable) and t.query(get, variable, None) is None:
        if t.query(get, variable, ...) is ... and not default:
            return t.query(get, variable)
    return get(variable, *default)


@rule(contextvars.ContextVar.set)
def _set_variable(t: Tracer, function: Any, variable: Any, value: Any) -> Any:
    _get_variable(t, contextvars.ContextVar.get, variable, None)  # the token shows the old value
    token = function(variable, value)
    t.pending.setdefault(variable, []).append(token)
    return token


@rule(contextvars.ContextVar.reset)
def _reset_variable(t: Tracer, function: Any, variable: Any, token: Any) -> None:
    if not t.pending.get(variable) or t.pending[variable].pop() is not token:
        t.refuse("resetting a context variable out of order", Category.MODE)
    function(variable, token)
