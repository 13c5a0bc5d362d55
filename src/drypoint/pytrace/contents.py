"""Read and write what a Python object holds, without running any override that its class has."""

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

from drypoint.pytrace.kinds import class_dict, container_base, is_declared_slot, mro, own_dict
from drypoint.pytrace.sources import MISSING

# Classes whose instances are made from these attributes.
FIELDS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    FunctionType: ("__code__", "__globals__", "__name__", "__defaults__", "__closure__"),
}
# Attributes that C keeps, and that can be set once the instance is made.
SETTINGS: dict[type, tuple[str, ...]] = {
    defaultdict: ("default_factory",),
    FunctionType: ("__kwdefaults__", "__qualname__", "__doc__", "__module__"),
}


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def slot_contents(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return MISSING


def declared_slots(cls: type) -> list[Any]:
    """The descriptors for the `__slots__` of a class and of its bases."""
    namespaces = [names for names in map(class_dict, mro(cls)) if "__slots__" in names]
    return [slot for names in namespaces for slot in names.values() if is_declared_slot(slot)]


def namespace_of(value: Any) -> dict[str, Any] | None:
    """The dict of an instance's or a module's own attributes, if it has one."""
    if issubclass(type(value), threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    return own_dict(value) if type(value).__dictoffset__ else None


def attributes_of(value: Any) -> dict[str, Any]:
    """All the attributes that an object holds itself: in C's fields, in slots and in its dict."""
    cls = type(value)
    found = {name: getattr(value, name) for name in (*FIELDS.get(cls, ()), *SETTINGS.get(cls, ()))}
    if cls is CellType:
        found["cell_contents"] = cell_contents(value)
    found |= {slot.__name__: slot_contents(slot, value) for slot in declared_slots(cls)}
    found |= namespace_of(value) or {}
    return {name: part for name, part in found.items() if part is not MISSING}


def entry_of(mapping: dict[Any, Any], key: Any) -> Any:
    return dict.get(mapping, key, MISSING)


def element_of(sequence: Any, index: int) -> Any:
    base = container_base(sequence)
    size = base.__len__(sequence)
    return base.__getitem__(sequence, index) if -size <= index < size else MISSING


def contents_of(container: Any) -> tuple[Any, ...]:
    """The items of a built-in container. Those of a dict are pairs."""
    base = container_base(container)
    return tuple(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def members_of(value: Any) -> list[Any]:
    """The objects in a built-in container: of a dict, its keys and then its values. Anything else has none."""
    if (base := container_base(value)) is None:
        return []
    if issubclass(base, dict):
        keys, values = base.keys(value), base.values(value)
        return [*keys, *values]
    return [*base.__iter__(value)]


def refill(container: Any, members: Sequence[Any]) -> None:
    """Make a built-in container hold `members`, which are as `members_of` gives them."""
    base = container_base(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(members, members[len(members) // 2 :]):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, members)


def copy_of(container: Any) -> Any:
    """A built-in container with the same contents."""
    base = container_base(container)
    if issubclass(base, dict):
        pairs = [(key, dict.get(container, key)) for key in list(base.__iter__(container))]
        return defaultdict(container.default_factory, pairs) if isinstance(container, defaultdict) else base(pairs)
    return deque(deque.__iter__(container), container.maxlen) if base is deque else base(base.__iter__(container))
