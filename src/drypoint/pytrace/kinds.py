"""How each kind of Python object is guarded, and what C code can see of it."""

import collections
import contextvars
import ctypes
import enum
import functools
import gc
import operator
import re
import types
from typing import Any, ParamSpec, TypeVar

import numpy as np

from drypoint.pytrace.sources import MISSING

# Immutable, and guarded by value. The torch half of capture adds its own.
SCALARS: set[type] = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
SCALARS |= {np.dtype(code).type for code in "?bhilBHILefd"}
VARYING = (int, float, np.float64)  # may be replaced by stand-ins. Schedules are often worked out with NumPy.
TUPLES: set[type] = {tuple}
# Classes of the stand-ins for numbers and strings that are known only when the recording runs.
UNKNOWNS: set[type] = set()

BuiltinMethod = type(re.compile("").search)  # one that knows the class that defines it
TupleField = type(vars(collections.namedtuple("_", "a"))["a"])

# Guarded by identity, with a lasting reference: they belong to the program, not to its data.
PINNED: set[type] = {
    *(type, types.ModuleType, types.CodeType, enum.Enum, re.Pattern, contextvars.ContextVar, np.ufunc),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, TupleField),
    *(types.GenericAlias, types.UnionType, TypeVar, ParamSpec),
}
CONTAINERS: tuple[type, ...] = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)
VIEWS = frozenset(type(view) for d in ({}, collections.OrderedDict()) for view in (d.keys(), d.values(), d.items()))  # type: ignore[var-annotated]
C_CALLABLES = frozenset(
    (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType)
) | {types.ClassMethodDescriptorType, BuiltinMethod}

_IMMUTABLE_TYPE = 1 << 8
_DEALLOCATE, _GET_ATTRIBUTE = 52, 58  # slot numbers of the stable ABI
_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_PYTHON_DEALLOCATE, _GENERIC_GET = _slot(type("_", (), {}), _DEALLOCATE), _slot(object, _GET_ATTRIBUTE)

mro = type.__dict__["__mro__"].__get__
_flags, _class_dict = type.__dict__["__flags__"].__get__, type.__dict__["__dict__"].__get__


_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


class Identity:
    """The stand-in for the `id` of an object that the call has made, and that each replay makes anew."""

    __slots__ = ("owner",)
    owner: Any


class Transient:
    """An object that the program holds only while it is recorded."""


class Run(Transient):
    """Stands for any number of items in a row, in a list or a tuple."""

    def source(self, replay: Any) -> Any:
        """What gives the real items to a `Replay`."""
        raise NotImplementedError


def own_dict(owner: Any) -> Any:
    """Where Python looks for an object's own attributes, whatever its class says of `__dict__`."""
    return _generic_dict(ctypes.py_object(owner), None)


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in SCALARS:
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind in TUPLES and all(map(is_constant, value))


def same(a: Any, b: Any) -> bool:
    """Whether `a` is the constant `b`, telling 1 from 1.0 and 0.0 from -0.0, and taking NaN to equal itself."""
    kind = type(b)
    if type(a) is not kind:
        return False
    if kind in TUPLES:
        return len(a) == len(b) and all(map(same, a, b))
    return a == b if kind is int or kind is str or (kind is float and b and b == b) else repr(a) == repr(b)


def is_unchanged(now: Any, then: Any) -> bool:
    """Whether `now` is the object `then`, or the same constant, or a tuple of such."""
    if now is then:
        return True
    if issubclass(type(then), tuple):
        if type(now) is not type(then) or len(now) != len(then):
            return False
        return all(map(operator.is_, now, then)) or all(map(is_unchanged, now, then))
    return is_constant(then) and same(now, then)


def is_pinned(value: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return not is_bound(value)
    return type(value) is object or not PINNED.isdisjoint(mro(type(value)))


def is_bound(function: Any) -> bool:
    """Whether a C callable is a method of an instance, so that the instance's class has its descriptor."""
    return unbound(function) is not MISSING


def unbound(function: Any) -> Any:
    """The descriptor of a C callable that `is_bound`, or else MISSING."""
    owner, wrapper = getattr(function, "__self__", None), type(function) is types.MethodWrapperType
    if owner is None or (not wrapper and issubclass(type(owner), types.ModuleType)):
        return MISSING
    return descriptor_of(function) or (None if wrapper else MISSING)


def descriptor_of(method: Any) -> Any:
    """The unbound form of a bound C method."""
    owner = method.__self__
    for cls in mro(type(owner)):
        found = _class_dict(cls).get(method.__name__)
        if type(found) in (types.MethodDescriptorType, types.WrapperDescriptorType):
            if found.__get__(owner, type(owner)) == method:
                return found
    return None


def class_method_of(method: Any) -> Any:
    """The unbound form of a C method that is bound to a class, or `method` itself."""
    owner = getattr(method, "__self__", None)
    for cls in mro(owner) if issubclass(type(owner), type) else ():
        if type(found := _class_dict(cls).get(method.__name__)) is types.ClassMethodDescriptorType:
            return found
    return method


def is_mutable_class(cls: type) -> bool:
    return not _flags(cls) & _IMMUTABLE_TYPE


def is_declared_slot(descriptor: Any) -> bool:
    """Whether it comes from a class's `__slots__`, so that no C code reads what it holds."""
    return type(descriptor) is types.MemberDescriptorType and "__slots__" in vars(descriptor.__objclass__)


def native_base(cls: type) -> type:
    """The class written in C that gives instances of `cls` their state, other than attributes."""
    for base in mro(cls):
        if base.__basicsize__ > object.__basicsize__:
            if not is_mutable_class(base) or _slot(base, _DEALLOCATE) != _PYTHON_DEALLOCATE:
                return base
    return object


def container_base(value: Any) -> Any:
    """The built-in container class whose methods read `value` without running its overrides, or None."""
    kind = type(value)
    if not issubclass(kind, CONTAINERS):
        return None
    return kind if kind in CONTAINERS else next(base for base in CONTAINERS if issubclass(kind, base))


@functools.cache
def has_generic_attributes(cls: type) -> bool:
    """`cls` is written in C."""
    return _slot(cls, _GET_ATTRIBUTE) == _GENERIC_GET


def behind(proxy: Any) -> Any:
    """The mapping that a read-only proxy, or a view of a dict, stands for."""
    return gc.get_referents(proxy)[0]


def class_dict(cls: type) -> dict[str, Any]:
    return behind(_class_dict(cls))
