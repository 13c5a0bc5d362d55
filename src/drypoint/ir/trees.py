"""The structure of nested arguments and results: take a value apart into leaves, and put one together again."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drypoint._errors import InputError

KINDS = ("leaf", "tuple", "list", "dict", "object")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_OF_WRAPPERS = ("__context__", "__shape__")  # the last attributes in the tree of an `Unwrapped`
_PLAIN: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict}


class Record(dict[Any, Any]):
    """Stands in for an object whose class is not at hand. Its fields are attributes, items and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


class Unwrapped(NamedTuple):
    """A wrapper tensor subclass, as its `__tensor_flatten__` describes it."""

    cls: Any
    inner: dict[str, Any]
    context: Any
    shape: tuple[Any, ...]

    def wrapped(self, call: Callable[..., Any] = operator.call) -> Any:
        """It is laid out as the first of its inner tensors that has its rank, or else row-major."""
        like = next((x for x in self.inner.values() if x.dim() == len(self.shape)), None)
        order = sorted(range(len(self.shape)), key=lambda axis: _stride_hint(like, axis) or -axis)
        strides, extent = [1] * len(self.shape), 1
        for axis in order:
            strides[axis], extent = extent, extent * self.shape[axis]
        return call(self.cls.__tensor_unflatten__, self.inner, self.context, self.shape, tuple(strides))


_Wrap = Callable[[Unwrapped], Any]


def _stride_hint(like: Any, axis: int) -> int:
    return 0 if like is None or like.is_contiguous() else like.stride(axis) + 1


def is_wrapper(value: Any) -> bool:
    return hasattr(type(value), "__tensor_flatten__") and hasattr(type(value), "__tensor_unflatten__")


@dataclass(frozen=True)
class Tree:
    """`children` are the items, and then the `attributes`. `keys` are a dict's, or the fields of a named tuple.

    `name` is the class's, as `module:qualified.name`, unless it is the plain one of its `kind`. In a `mirrored` dict
    each item is an attribute as well. `cls` is known only in the process that took the value apart.
    """

    kind: str = "leaf"
    children: tuple[Tree, ...] = ()
    keys: tuple[Any, ...] = ()
    attributes: tuple[str, ...] = ()
    name: str = ""
    mirrored: bool = False
    cls: type | None = field(default=None, compare=False, repr=False)

    @functools.cached_property
    def num_leaves(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.num_leaves for child in self.children)

    @property
    def is_wrapper(self) -> bool:
        return self.attributes[-2:] == _OF_WRAPPERS

    @functools.cached_property
    def steps(self) -> tuple[str, ...]:
        """How Python gets from the value to each child."""
        count = len(self.children) - len(self.attributes)
        if self.kind == "dict":
            items = [f"[{key!r}]" for key in self.keys]
        else:
            items = [f".{key}" for key in self.keys] or [f"[{number}]" for number in range(count)]
        return (*items, *(f".{name}" for name in self.attributes))

    def paths(self, root: str) -> list[str]:
        if self.kind == "leaf":
            return [root]
        return [path for child, step in zip(self.children, self.steps) for path in child.paths(root + step)]

    def unflatten(self, leaves: Iterable[Any], classes: bool = True, wrap: _Wrap = Unwrapped.wrapped) -> Any:
        """No constructor is called. Without `classes`, stand-ins take the place of all but the plain containers."""
        return self._build(iter(leaves), classes, wrap)

    def _build(self, leaves: Iterator[Any], classes: bool, wrap: _Wrap) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        parts = [child._build(leaves, classes, wrap) for child in self.children]
        split = len(parts) - len(self.attributes)
        items, attributes = parts[:split], dict(zip(self.attributes, parts[split:]))
        cls: Any = (self.cls or _imported(self.name, self.kind)) if classes and self.name else None
        if cls is None:
            if self.kind in ("tuple", "list"):
                return _named_tuple(self.keys)(*items) if self.keys else _PLAIN[self.kind](items)
            return (Record if self.name else dict)(zip((*self.keys, *self.attributes), parts))
        if self.is_wrapper and hasattr(cls, "__tensor_unflatten__"):
            return wrap(Unwrapped(cls, dict(zip(self.attributes, parts[:-2])), *parts[-2:]))
        if self.kind == "tuple":
            built = tuple.__new__(cls, items) if _written_in_python(cls) else cls(items)
        else:
            base: Any = next(base for base in cls.__mro__ if not _written_in_python(base))
            built = base.__new__(cls)
            if self.kind == "list":
                base.extend(built, items)
            for key, item in zip(self.keys, items):
                base.__setitem__(built, key, item)
        for name, part in (*(zip(self.keys, items) if self.mirrored else ()), *attributes.items()):
            object.__setattr__(built, name, part)
        return built

    def match(self, value: Any, path: str, leaves: list[Any]) -> None:
        """Add the leaves of `value` to `leaves`, or raise `InputError` if it has another structure."""
        if self.kind == "leaf":
            leaves.append(value)
            return
        for child, part, step in zip(self.children, self.parts(value, path), self.steps):
            child.match(part, path + step, leaves)

    def parts(self, value: Any, path: str) -> list[Any]:
        found, parts = _split(value) or (LEAF, [])
        if self.name and self.kind != "tuple" and type(value) in (dict, Record):
            wanted, fits = (*self.keys, *self.attributes), True
        else:
            wanted = self.keys
            same_class = self.name == found.name or (self.kind == "tuple" and self.keys and self.keys == found.keys)
            fits = found.kind == self.kind and bool(same_class or (self.kind == "dict" and not self.name))
            fits = fits or (self.kind == "dict" and not self.name and isinstance(value, Mapping))
            if fits and self.kind == "dict" and not self.name:
                found, parts = Tree("dict", keys=tuple(value)), list(value.values())
            wanted += self.attributes
        names = (*found.keys, *found.attributes)
        if not fits or len(parts) != len(self.children) or set(names) != set(wanted):
            got = found.describe(len(parts)) if found is not LEAF else f"a {type(value).__name__}"
            raise InputError(f"{path}: expected {self.describe(len(self.children))}, but got {got}")
        split = len(parts) - len(names)
        by_name = dict(zip(names, parts[split:]))
        return [*parts[:split], *(by_name[name] for name in wanted)]

    def describe(self, count: int) -> str:
        names = (*self.keys, *self.attributes)
        content = f"with {', '.join(map(repr, names))}" if names else f"of {count} item{'s' * (count != 1)}"
        return f"a {self.name.rpartition(':')[2] or self.kind} {content}"

    def __str__(self) -> str:
        if self.kind == "leaf":
            return "*"
        names = [""] * (len(self.children) - len(self.keys) - len(self.attributes))
        names += [f"{key!r}: " if not self.name else f"{key}=" for key in (*self.keys, *self.attributes)]
        inside = ", ".join(f"{name}{child}" for name, child in zip(names, self.children))
        brackets = "()" if self.name else {"tuple": "()", "list": "[]", "dict": "{}"}[self.kind]
        return self.name.rpartition(":")[2] + brackets[0] + inside + brackets[1]


LEAF = Tree()


def flatten(
    value: Any, is_leaf: Callable[[Any], bool], now: Callable[[Any], Any] = lambda part: part
) -> tuple[list[Any], Tree]:
    """Containers, and objects of classes written in Python, are taken apart. A cycle is a `ValueError`.

    `now` gives what to take apart in the place of each.
    """
    leaves: list[Any] = []
    inside: set[int] = set()

    def visit(part: Any) -> Tree:
        if is_leaf(part) or (split := _split(now(part))) is None:
            leaves.append(part)
            return LEAF
        if id(part) in inside:
            raise ValueError(f"a {type(part).__name__} contains itself")
        inside.add(id(part))
        children = tuple(map(visit, split[1]))
        inside.remove(id(part))
        return dataclasses.replace(split[0], children=children)

    tree = visit(value)
    return leaves, tree


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _written_in_python(cls: type) -> bool:
    heap = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return heap and not isinstance(vars(cls).get("__new__"), type(len))


def _split(value: Any) -> tuple[Tree, list[Any]] | None:
    """The value's tree without its children, and its parts."""
    cls = type(value)
    if cls is tuple or cls is list:
        return Tree(cls.__name__), list(value)
    if cls is dict:
        return Tree("dict", keys=tuple(value)), list(value.values())
    if is_wrapper(value):
        names, context = value.__tensor_flatten__()
        value = Unwrapped(cls, {name: getattr(value, name) for name in names}, context, tuple(value.shape))
    if type(value) is Unwrapped:
        tree = Tree("object", (), (), (*value.inner, *_OF_WRAPPERS), class_name(value.cls), cls=value.cls)
        return tree, [*value.inner.values(), value.context, value.shape]
    keys: tuple[Any, ...] = ()
    if issubclass(cls, tuple):
        kind, items, keys = "tuple", list(value), tuple(getattr(cls, "__match_args__", ()))
    elif issubclass(cls, list | collections.deque):
        kind, items = "list", list(value)
    elif issubclass(cls, dict):
        kind, items, keys = "dict", list(value.values()), tuple(value.keys())
    elif all(map(_written_in_python, cls.__mro__[:-1])) and cls is not object and not issubclass(cls, enum.Enum):
        kind, items = "object", []
    else:
        return None
    state: Any = object.__getstate__(value) if _written_in_python(cls) else None
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    mirrored = kind == "dict" and bool(keys) and all(attributes.get(k, LEAF) is v for k, v in zip(keys, items))
    if mirrored:  # what is left at the class's default needs no place of its own
        attributes = {k: v for k, v in attributes.items() if k not in keys and getattr(cls, k, LEAF) is not v}
    return Tree(kind, (), keys, tuple(attributes), class_name(cls), mirrored, cls), [*items, *attributes.values()]


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", fields, rename=True)


def _imported(name: str, kind: str) -> type | None:
    """The class that a file names, if it is imported already and its instances are mere data."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or hasattr(found, "__del__") or not issubclass(found, _PLAIN.get(kind, object)):
        return None
    named = kind == "tuple" and hasattr(found, "__match_args__")
    named = named or (kind == "object" and hasattr(found, "__tensor_unflatten__"))
    return found if named or dataclasses.is_dataclass(found) or found is collections.OrderedDict else None
