"""What a call has read and changed of the objects that existed before it.

Every object that the call gets hold of from outside passes through `learn`, which gives it a source. So an object
that is not `known` was made by the call, and needs no guard. Guards always describe the state before the call.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FrameType, MappingProxyType, MethodType, MethodWrapperType
from typing import Any

from drypoint.capture.python import kinds
from drypoint.capture.python.instrument import MARK
from drypoint.capture.python.kinds import container_base, is_constant, mro
from drypoint.capture.python.sources import MISSING, Guard, Source, items

_MARKED = (MARK,)
_CONTENTS, _LENGTH = object(), object()  # parts of an object, beside its attributes and its `(key,)`s


def user_frame(skip: str = "\0") -> FrameType | None:
    """The innermost frame of the recorded program, preferring one whose file is not under `skip`."""
    frame: FrameType | None = sys._getframe(1)
    innermost = None
    while frame is not None:
        if frame.f_code.co_consts[-1:] == _MARKED:
            if not frame.f_code.co_filename.startswith(skip):
                return frame
            innermost = innermost or frame
        frame = frame.f_back
    return innermost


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


class State:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.effects: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []
        self.known: dict[int, Source] = {}
        self.lookups: dict[tuple[int, str, int], Any] = {}  # cleared when a class changes
        self._objects: dict[int, Any] = {}  # keeps the known objects alive, so that their ids stay theirs
        self._namespaces: dict[int, str] = {}  # for a dict that holds attributes or globals, the label of an item
        self._seen: set[tuple[int, Any]] = set()
        self._before: dict[int, Any] = {}
        self._compared: set[int] = set()
        self._written: set[type] = set()

    def guard(self, template: str, *operands: Any, label: str = "") -> None:
        frame = user_frame()
        test = Source(template, *operands, label=label)
        self.guards.append(Guard(test, frame.f_code, frame.f_lineno) if frame else Guard(test, None, 0))

    def first(self, owner: Any, key: Any) -> bool:
        """Whether this is the first access to the part `key` of an object from outside."""
        if id(owner) not in self.known or (id(owner), key) in self._seen:
            return False
        self._seen.add((id(owner), key))
        return True

    def register(self, value: Any, source: Source) -> Source:
        self._objects.setdefault(id(value), value)
        return self.known.setdefault(id(value), source)

    def pin(self, value: Any, label: str = "") -> Source:
        """The source of an object that is the same one at every call."""
        return self.known.get(id(value)) or self.register(value, Source("{0}", value, label=label))

    def learn(self, value: Any, source: Source) -> Any:
        """`value` was found at `source`. Guard what it is, but not yet what it holds."""
        kind = type(value)
        if value is None or value is MISSING or kind is bool:
            self.guard("{0} is {1}", source, value)
        elif is_constant(value):
            self.guard("{0} is {1} or {2}({0}, {1})", source, value, kinds.same, label="{0} is {1}")
        elif kinds.is_pinned(value):
            self.guard("{0} is {1}", source, value)
            self.pin(value)
        elif id(value) in self.known:
            self.guard("{0} is {1}", source, self.known[id(value)])
        else:
            self.guard("type({0}) is {1}", source, kind)
            self.meet(value, self.register(value, source))
        return value

    def meet(self, value: Any, source: Source) -> None:
        """Learn the parts of a new object that C code reads without asking."""
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            self.open(value)
        elif kind is MappingProxyType:
            self.learn(kinds.behind(value), Source("{1}({0})", source, kinds.behind, label="{0}"))
        elif kind in _PARTS:
            for name in _PARTS[kind]:
                self.field(value, name)

    def field(self, owner: Any, name: str) -> Any:
        """An attribute that C keeps, and that reading does not change."""
        value = getattr(owner, name)
        if self.first(owner, name):
            self.learn(value, Source("getattr({0}, {1})", self.known[id(owner)], name, label="{0}.{1!s}"))
        return value

    def slot(self, owner: Any, descriptor: Any, name: str) -> Any:
        """What a C descriptor gives for `owner`, or MISSING."""
        value = slot_contents(descriptor, owner)
        if self.first(owner, name):
            self.learn(
                value,
                Source("{2}({3}, {0})", self.known[id(owner)], name, slot_contents, descriptor, label="{0}.{1!s}"),
            )
        return value

    def cell(self, cell: CellType) -> Any:
        value = cell_contents(cell)
        if self.first(cell, _CONTENTS):
            self.learn(value, Source("{1}({0})", self.known[id(cell)], cell_contents, label="{0}"))
        return value

    def write_cell(self, value: Any, cell: CellType) -> None:
        self.first(cell, _CONTENTS)
        self.effect(setattr, cell, "cell_contents", value)

    def namespace(self, owner: Any, get: Any = None) -> Any:
        """The dict of an object's attributes, or MISSING. `get` is the `__getattribute__` that reaches it."""
        try:
            found = (get or object.__getattribute__)(owner, "__dict__")
        except AttributeError:
            return MISSING
        if self.first(owner, "__dict__"):
            source = self.known[id(owner)]
            direct = type(owner).__getattribute__ is (get or object.__getattribute__)
            path = Source(
                "{0}.__dict__" if direct else "{1}({0}, '__dict__')",
                source,
                get or object.__getattribute__,
                label="{0}",
            )
            if id(found) in self.known:
                self.guard("{0} is {1}", path, self.known[id(found)])
            self.register(found, path)
            self._namespaces[id(found)] = "{0}.{1!s}"
        return found

    def scope(self, names: dict[str, Any]) -> dict[str, Any]:
        """Globals or builtins."""
        self.pin(names, "globals")
        self._namespaces.setdefault(id(names), "{1!s}")
        return names

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        """The attribute of `cls` or of a base (past `after`), with no descriptor applied, or MISSING."""
        try:
            return self.lookups[id(cls), name, id(after)]
        except KeyError:
            pass
        self.pin(cls)
        self.lookups[id(cls), name, id(after)] = value = self._search(cls, name, after)
        return value

    def _search(self, cls: type, name: str, after: type | None) -> Any:
        bases = mro(cls)
        if kinds.is_mutable_class(cls) and self.first(cls, mro):
            self.guard("{2}({0}) is {1}", cls, bases, mro, label="the bases of {0} are unchanged")
        for base in bases[bases.index(after) + 1 :] if after else bases:
            names = kinds.class_dict(base)
            if kinds.is_mutable_class(base):
                value = self.item(self.class_namespace(base, names), name)
            elif not is_constant(value := names.get(name, MISSING)) and value is not MISSING:
                self.pin(value)
            if value is not MISSING:
                return value
        return MISSING

    def class_namespace(self, cls: type, names: dict[str, Any]) -> dict[str, Any]:
        if id(names) not in self.known:
            self.register(names, Source("{0}", names, cls, label="{1}"))
            self._namespaces[id(names)] = "{0}.{1!s}"
        return names

    def _operand(self, key: Any) -> Any:
        """How a guard can name `key`, or MISSING."""
        if is_constant(key):
            return key
        self.compare(key)
        return self.known.get(id(key), MISSING) if container_base(key) is None else MISSING

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        """The entry of a dict, or MISSING. It runs no override and no `__missing__`."""
        value = dict.get(mapping, key, MISSING)
        if id(mapping) in self.known and (id(mapping), _CONTENTS) not in self._seen:
            if (operand := key if type(key) is str else self._operand(key)) is MISSING:
                self.open(mapping)
            else:
                self._entry(mapping, key, operand)
        return value

    def _entry(self, mapping: dict[Any, Any], key: Any, operand: Any) -> None:
        if not self.first(mapping, (key,)):
            return
        source, label = self.known[id(mapping)], self._namespaces.get(id(mapping), "{0}[{1}]")
        old = dict.get(self._before.get(id(mapping), mapping), key, MISSING)
        if type(mapping) is not dict and type(mapping) is not OrderedDict:
            self.learn(old, Source("dict.get({0}, {1}, {2})", source, operand, MISSING, label=label))
        elif old is MISSING:
            self.guard("{1} not in {0}", source, operand, label=label + " is absent")
        else:
            self.learn(old, Source("{0}[{1}]", source, operand, label=label))

    def overwrite(self, mapping: dict[Any, Any], key: Any) -> None:
        """An entry is about to be set, so what it held before the call no longer matters."""
        if is_constant(key):
            self.first(mapping, (key,))

    def length(self, container: Any) -> None:
        if id(container) in self._before:
            self.open(container)
        elif self.first(container, _LENGTH):
            self._guard_length(container, container)

    def _guard_length(self, container: Any, contents: Any) -> None:
        base = container_base(container)
        size, source = container_base(contents).__len__(contents), self.known[id(container)]
        if type(container) is not base:
            self.guard("{2}({0}) == {1}", source, size, base.__len__, label="len({0}) == {1}")
        else:
            self.guard("len({0}) == {1}" if size else "not {0}", source, size, label="len({0}) == {1}")

    def element(self, sequence: Any, index: int) -> None:
        base = container_base(sequence)
        if id(sequence) in self._before or not -base.__len__(sequence) <= index < base.__len__(sequence):
            self.open(sequence)
        elif (id(sequence), _CONTENTS) not in self._seen and self.first(sequence, index):
            source = Source("{2}({0}, {1})", self.known[id(sequence)], index, base.__getitem__, label="{0}[{1}]")
            self.learn(base.__getitem__(sequence, index), source)

    def open(self, container: Any) -> None:
        """Learn all that a built-in container holds, and in which order."""
        if not self.first(container, _CONTENTS):
            return
        base, source = container_base(container), self.known[id(container)]
        contents = self._before[id(container)] if id(container) in self._before else _snapshot(container)
        self._guard_length(container, contents)
        if not contents:
            return
        listed = (
            source
            if type(container) in (list, tuple)
            else Source("[*{1}({0})]", source, base.__iter__, label="list({0})")
        )
        keys = list(contents)
        if type(contents) is dict and all(type(key) is str for key in keys):
            self.guard("{0} == {1}", listed, keys)
            for key in keys:
                self._entry(container, key, key)
            return
        for position, key in enumerate(keys):
            self.learn(key, place := Source("{0}[{1}]", listed, position))
            if type(contents) is dict:
                self.learn(contents[key], Source("dict.get({0}, {1})", source, place, label="{0}[{1}]"))

    def compare(self, value: Any) -> None:
        """The call depends on which object `value` is."""
        self._compared.add(id(value))

    def effect(self, function: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> None:
        """`function(owner, *args, **kwargs)` is about to change `owner`."""
        if id(owner) in self.known:
            self.remember(owner)
            self.effects.append((function, (owner, *args), kwargs))

    def remember(self, owner: Any) -> None:
        """`owner` is about to change. Later guards on it must still describe how it was."""
        self._written.add(type(owner))
        if container_base(owner) and id(owner) not in self._before:
            self._before[id(owner)] = _snapshot(owner)

    def guard_identities(self) -> None:
        """Objects that were distinct must stay so, if they were compared or could stand in for a changed one."""
        matter = [
            self.known[key]
            for key, value in self._objects.items()
            if key in self._compared or type(value) in self._written
        ]
        if len(matter) > 1:
            self.guard(
                "len({{*map(id, {0})}}) == {1}", items(matter), len(matter), label="distinct objects are distinct"
            )


_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__name__", "__self__"),
    MethodWrapperType: ("__name__", "__self__"),
    slice: ("start", "stop", "step"),
}


def _snapshot(container: Any) -> Any:
    base = container_base(container)
    keys = list(base.__iter__(container))
    return {key: dict.get(container, key) for key in keys} if issubclass(base, dict) else keys
