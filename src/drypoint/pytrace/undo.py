"""Make a call's changes to Python's objects before the call is over, in such a way that they can be taken back."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

from drypoint.pytrace import kinds
from drypoint.pytrace.contents import members_of, refill
from drypoint.pytrace.sources import MISSING


class Effect(NamedTuple):
    """A call that a replay makes: it changes an object from outside, or gives output."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def owner(self) -> Any:
        """The object that it changes, if it changes one."""
        return self.args[0] if self.args else None


class _Restorable(NamedTuple):
    """What an effect changes: one entry, slot or cell, or a whole container. `read` lists the objects in it."""

    key: tuple[int, Any]
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]


def is_change(effect: Effect) -> bool:
    function, owner = effect.function, effect.owner
    if function is setattr:
        return type(owner) is CellType
    return _is_setter(function) or (hasattr(function, "__objclass__") and kinds.container_base(owner) is not None)


def _is_setter(function: Any) -> bool:
    return getattr(function, "__name__", "") in ("__setattr__", "__delattr__")


def _single(
    owner: Any, name: Any, get: Callable[[], Any], put: Callable[[Any], Any], drop: Callable[[], Any]
) -> _Restorable:
    def read() -> list[Any]:
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            return [] if (found := get()) is MISSING else [found]
        return []

    def write(parts: list[Any]) -> None:
        if parts:
            put(*parts)
        elif read():
            drop()

    return _Restorable((id(owner), name), read, write)


def _entry(mapping: Any, key: Any) -> _Restorable:
    return _single(
        mapping,
        key,
        lambda: dict.get(mapping, key, MISSING),
        lambda x: dict.__setitem__(mapping, key, x),
        lambda: dict.pop(mapping, key),
    )


def _place(function: Any, owner: Any, name: Any = None, *_: Any) -> _Restorable:
    if function is dict.__setitem__:
        return _entry(owner, name)
    if function is not setattr and not _is_setter(function):
        return _Restorable((id(owner), MISSING), lambda: members_of(owner), lambda parts: refill(owner, parts))
    if isinstance(owner, type):
        put, drop = type.__setattr__, type.__delattr__
        return _single(owner, name, lambda: vars(owner)[name], lambda x: put(owner, name, x), lambda: drop(owner, name))
    slot = inspect.getattr_static(type(owner), name, None)
    if function is setattr or type(slot) is MemberDescriptorType:
        field: Any = slot
        return _single(
            owner,
            name,
            lambda: field.__get__(owner),
            lambda x: field.__set__(owner, x),
            lambda: field.__delete__(owner),
        )
    return _entry(function.__objclass__.__getattribute__(owner, "__dict__"), name)


def _stored(args: Iterable[Any]) -> list[Any]:
    """What a change with these arguments may have put somewhere: each, or the items of one that is merged in."""
    found = []
    for value in args:
        found += [value, *(value if type(value) is list else value.values() if type(value) is dict else ())]
    return found


class Changes:
    """An object that the call made is not finished while the call goes on, so a change stores a draft of it."""

    def __init__(self) -> None:
        self._before: dict[tuple[int, Any], tuple[_Restorable, list[Any]]] = {}
        self._after: list[tuple[_Restorable, list[Any]]] = []  # only while they are taken back
        self._drafts: list[tuple[Any, ...]] = []  # the arguments of each change

    def make(self, effect: Effect) -> None:
        function, args, kwargs = effect
        place = _place(function, *args)
        if place.key not in self._before:
            self._before[place.key] = place, place.read()
        self._drafts.append((*args[1:], *kwargs.values()))
        function(*args, **kwargs)

    def undo(self) -> None:
        if not self._after:
            self._after = [(place, place.read()) for place, _ in self._before.values()]
            for place, parts in reversed(self._before.values()):
                place.write(parts)

    def redo(self) -> None:
        after, self._after = self._after, []
        for place, parts in after:
            place.write(parts)

    def catch_up(self) -> None:
        """Python has made the changes again, with objects of its own. Add what the operators did to the same places."""
        drafts = {id(x) for args in self._drafts for x in _stored(args) if not kinds.is_constant(x)}
        self._after = [
            (place, parts)
            for place, parts in self._after
            if len(parts) != len(place.read()) or drafts.isdisjoint(map(id, parts))
        ]
        self.redo()

    def settle(self, finished: Sequence[tuple[Any, ...]]) -> None:
        """Put the finished objects in place of their drafts. `finished` has the arguments of each change."""
        swaps = {}
        for drafts, args in zip(self._drafts, finished):
            for draft, value in zip(drafts, args):
                for old, new in zip(_stored([draft]), _stored([value])):
                    if old is not new and not kinds.is_constant(old):
                        swaps[id(old)] = new
        for place, _ in self._before.values():
            if not swaps.keys().isdisjoint(map(id, parts := place.read())):
                place.write([swaps.get(id(part), part) for part in parts])
