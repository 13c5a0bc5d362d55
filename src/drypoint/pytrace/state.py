"""What a call has read and changed of the objects that existed before it.

Every object that the call gets hold of from outside passes through `learn`, which gives it a source. So an object
that is not `known` was made by the call, and needs no guard. A known object is never changed: a write goes to its
shadow, which later reads see, and is noted as an effect.
"""

import functools
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    GenericAlias,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    UnionType,
)
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from drypoint.pytrace import kinds
from drypoint.pytrace.contents import cell_contents, contents_of, copy_of, element_of, entry_of, slot_contents
from drypoint.pytrace.hooks import active
from drypoint.pytrace.instrument import MARK
from drypoint.pytrace.kinds import container_base, is_constant, mro
from drypoint.pytrace.sources import MISSING, Guard, Source, distinct, items
from drypoint.pytrace.streams import is_alone
from drypoint.pytrace.undo import Effect

CONTENTS, LENGTH, EMPTINESS = object(), object(), object()  # parts of an object, beside attributes and `(key,)`s
_TAIL = object()  # one more: the items that the call has appended to a sequence
_STANDARD_LIBRARY = os.path.join(os.path.dirname(functools.__file__), "")
_NUMPY = os.path.join(os.path.dirname(np.__file__), "")
_DRYPOINT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
# By the class of a stand-in, what to call with it before it matters which object it is.
BEFORE_IDENTITY: dict[type, Callable[[Any], None]] = {}


class Sum(NamedTuple):
    """`result` is `left + right` or `left - right`, as `sign` says."""

    left: Any
    sign: str
    right: Any
    result: Any


class Read(NamedTuple):
    """The program found `value` where `reader(*operands)` looks."""

    value: Any
    reader: Callable[..., Any]
    operands: tuple[Any, ...]

    @property
    def place(self) -> tuple[int, ...]:
        return id(self.reader), *map(id, self.operands)


@functools.cache
def is_users_file(file: str, library: str) -> bool:
    """Whether a message may point at `file`: it is not Python's, NumPy's, ours, or in the folder `library`."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file  # those may be installed inside it
    return not (is_standard or file.startswith((library, _NUMPY, _DRYPOINT, "<frozen ")))


def user_frame(library: str | None = None) -> FrameType | None:
    """The innermost frame of the recorded program. Given a `library`, a frame in a user's file is preferred."""
    frame: FrameType | None = sys._getframe(1)
    innermost = None
    while frame is not None:
        if (constants := frame.f_code.co_consts) and constants[-1] is MARK:
            if library is None or is_users_file(frame.f_code.co_filename, library):
                return frame
            if innermost is None or not innermost.f_code.co_filename.startswith(library):
                innermost = frame  # failing a line of the user's, one of the library's says more than one of Python's
        frame = frame.f_back
    return innermost


class Observer(Protocol):
    """Is told how a call uses the objects from outside. With it an export finds the state that calls keep there."""

    def learned(self, value: Any, source: Source, found: Any) -> Any:
        """`value` was met at `source`. Gives what the program gets: `found`, or a stand-in."""

    def note_entry(self, mapping: dict[Any, Any], key: Any) -> None: ...

    def note_change(self, container: Any) -> None: ...

    def note_part(self, owner: Any, key: Any) -> None: ...

    def note_iteration(self, iterator: Any) -> None: ...

    def skips_item(self, owner: Any, key: Any) -> bool:
        """Whether `owner[key] = ...` is to be left out."""


class Partial(Protocol):
    """Answers for a list or a tuple in which one object stands for a run of items, whose number may be unknown."""

    def opened(self) -> NoReturn:
        """Something needs all of its items."""

    def length(self) -> Any: ...

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method of its class on it."""


class State:
    library = "\0"  # a guard or a refusal is placed at the innermost line that is not under this folder
    # Whether the graph will stand alone, with none of the program's Python to fall back on. What is read is then only
    # noted, and no number varies.
    exports = False

    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.guards: list[Guard] = []
        self.effects: list[Effect] = []
        self.known: dict[int, Source] = {}
        self.lookups: dict[tuple[Any, ...], Any] = {}  # cleared when a class changes
        self.globals_read: dict[tuple[int, str], Any] = {}  # cleared when a namespace changes
        self.paused_at: tuple[CodeType | None, int] | None = None  # the program's place, while it is not running
        self.reads: list[Read] | None = None  # while they are wanted: those of objects from outside
        self.dirty: set[int] = set()  # containers whose shadows differ from them
        self.found: dict[tuple[int, Any], Any] = {}  # what each part of an object held when the call first read it
        self.partial: dict[int, Partial] = {}  # by the id of the container, which is one of the call's own
        self.last_sum: Sum | None = None
        self.sums: dict[int, tuple[Any, Sum]] = {}  # by id: each effect that stores the latest sum, and that sum
        self._objects: dict[int, Any] = {}  # keeps the known objects alive, so that their ids stay theirs
        self._namespaces: dict[int, str] = {}  # for a dict that holds attributes or globals, the label of an item
        self._seen: set[tuple[int, Any]] = set()
        self._unread: set[tuple[int, Any]] = set()  # those among the seen that were overwritten first
        self._shadows: dict[int, Any] = {}
        self._among_threads = not is_alone()  # so that a container may change while the call is recorded
        self._first_seen: dict[int, Any] = {}
        self._parts: dict[tuple[int, Any], Any] = {}  # what cells, slots and lengths hold now
        self._scrambled: set[int] = set()  # containers in which an unread item may no longer be where it was
        self._edits: dict[int, list[Any]] = defaultdict(list)  # the effects on each list or deque
        self._compared: set[int] = set()
        self._written: set[type] = set()

    def varies(self, number: int | float, source: Source) -> bool:
        """Whether the recording should hold for any number at `source`."""
        return False

    def variable(self, number: int | float, source: Source) -> Any:
        """The stand-in for a number that `varies`."""
        raise NotImplementedError

    def is_early(self, value: Any) -> bool:
        """Whether it is a stand-in for a number that guards can work out."""
        return False

    def early_operand(self, value: Any) -> tuple[Any, Any]:
        """For one that `is_early`: what it is in this call, and how a guard names it."""
        raise NotImplementedError

    def derived(self, function: Any, *args: Any) -> Any:
        """`function(*args)`, which guards work out too. The arguments are constants, known objects, or `is_early`."""
        raise NotImplementedError

    def class_of(self, value: Any) -> type:
        """The class that `value` would have in eager."""
        return type(value)

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run code that is known to call none of the program's. That is faster too."""
        raise NotImplementedError

    def guard(self, template: str, *operands: Any, label: str = "") -> None:
        if self.exports:
            return
        if (place := self.paused_at) is None:
            frame = user_frame(self.library)
            place = (frame.f_code, frame.f_lineno) if frame else (None, 0)
            self.paused_at = None if active.hooks is self else place
        self.guards.append(Guard(Source(template, *operands, label=label), *place))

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

    def learn(self, value: Any, source: Source, vary: bool = False) -> Any:
        """`value` was found at `source`. Guard what it is, but not yet what it holds.

        With `vary`, the result may be a stand-in, which the program must be given in its place.
        """
        kind = type(value)
        if value is None or value is MISSING or kind is bool:
            self.guard("{0} is {1}", source, value)
        elif is_constant(value):
            if vary and self._any_varies(value, source):
                self.guard("type({0}) is {1}", source, kind)
                return self._open_tuple(value, source, True) if kind in kinds.TUPLES else self.variable(value, source)
            self.guard("{0} is {1} or {2}({0}, {1})", source, value, kinds.same, label="{0} is {1}")
        elif kinds.is_pinned(value):
            self.guard("{0} == {1}" if kind in (GenericAlias, UnionType) else "{0} is {1}", source, value)
            self.pin(value)
        elif id(value) in self.known:
            self.guard("{0} is {1}", source, self.known[id(value)])
        else:
            self.guard("type({0}) is {1}", source, kind)
            self.register(value, source)
            if issubclass(kind, tuple) and self.first(value, CONTENTS):
                self._shadows[id(value)] = self._open_tuple(value, source, vary and _is_plain_tuple(kind))
            self.meet(value, source)
        found = self.now(value) if issubclass(kind, tuple) else value
        return found if self.observer is None else self.observer.learned(value, source, found)

    def _any_varies(self, value: Any, source: Source) -> bool:
        if type(value) in kinds.TUPLES:  # no short cut: each number is noted for the next recording
            return sum(self._any_varies(x, Source("{0}[{1}]", source, i)) for i, x in enumerate(value)) > 0
        return type(value) in kinds.VARYING and self.varies(value, source)

    def _open_tuple(self, value: Any, source: Source, vary: bool) -> Any:
        kind, old = type(value), [*tuple.__iter__(value)]
        listed = source if kind in kinds.TUPLES else Source("[*{1}({0})]", source, tuple.__iter__, label="{0}")
        self.guard("len({0}) == {1}", listed, len(old))
        new = [self.learn(part, Source("{0}[{1}]", listed, i), vary) for i, part in enumerate(old)]
        if all(a is b for a, b in zip(old, new)):
            return value
        return kind(new) if kind in kinds.TUPLES else tuple.__new__(kind, new)

    def meet(self, value: Any, source: Source) -> None:
        """Learn the parts of a new object that C code reads without asking."""
        kind = type(value)
        if issubclass(kind, frozenset):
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
            source = Source("getattr({0}, {1})", self.known[id(owner)], name, label="{0}.{1!s}")
            self._parts[id(owner), name] = self.learn(value, source)
        value = self._parts.get((id(owner), name), value)
        return self.note_read(value, getattr, owner, name) if id(owner) in self.known else value

    def slot(self, owner: Any, descriptor: Any, name: str) -> Any:
        """What a C descriptor gives for `owner`, or MISSING."""
        value = slot_contents(descriptor, owner)
        if self.first(owner, name):
            source = Source("{2}({3}, {0})", self.known[id(owner)], name, slot_contents, descriptor, label="{0}.{1!s}")
            value = self.learn(value, source, kinds.is_declared_slot(descriptor))
            self._parts[id(owner), name] = self.found[id(owner), name] = value
        value = self._parts.get((id(owner), name), value)
        return self.note_read(value, slot_contents, descriptor, owner) if id(owner) in self.known else value

    def part(self, owner: Any, key: Any) -> Any:
        return self._parts.get((id(owner), key), MISSING)

    def set_part(self, owner: Any, key: Any, value: Any) -> None:
        """What a slot of a known object held before the call no longer matters."""
        if self.observer is not None:
            self.observer.note_part(owner, key)
        self._pass_over(owner, key)
        self._parts[id(owner), key] = value

    def _pass_over(self, owner: Any, key: Any) -> None:
        if self.first(owner, key):
            self._unread.add((id(owner), key))

    def parts_read(self, owners: set[int]) -> dict[int, set[Any]]:
        """For the objects with these ids, the parts whose contents from before the call have been read."""
        read = defaultdict(set)
        for owner, part in self._seen - self._unread:
            if owner in owners:
                read[owner].add(part)
        return read

    def cell(self, cell: CellType) -> Any:
        value = cell_contents(cell)
        if self.first(cell, CONTENTS):
            source = Source("{1}({0})", self.known[id(cell)], cell_contents, label="{0}")
            self._parts[id(cell), CONTENTS] = self.found[id(cell), CONTENTS] = self.learn(value, source, True)
        value = self._parts.get((id(cell), CONTENTS), value)
        return self.note_read(value, cell_contents, cell) if id(cell) in self.known else value

    def write_cell(self, value: Any, cell: CellType) -> None:
        if id(cell) in self.known:
            self.set_part(cell, CONTENTS, value)
            self.effect(setattr, cell, "cell_contents", value)
        else:
            cell.cell_contents = value

    def namespace(self, owner: Any, get: Any = object.__getattribute__) -> Any:
        """The dict of an object's attributes, or MISSING. `get` is the `__getattribute__` that reaches it."""
        try:
            found = get(owner, "__dict__")
        except AttributeError:
            return MISSING
        if id(found) not in self._namespaces or (id(owner), "__dict__") not in self._seen:
            self._meet_namespace(owner, get, found)
        return found

    def _meet_namespace(self, owner: Any, get: Any, found: dict[str, Any]) -> None:
        if self.first(owner, "__dict__"):
            usual = get is object.__getattribute__ and type(owner).__dictoffset__ and kinds.own_dict(owner) is found
            template, reader = ("{1}({0})", kinds.own_dict) if usual else ("{1}({0}, '__dict__')", get)
            path = Source(template, self.known[id(owner)], reader, label="{0}")
            if id(found) in self.known:
                self.guard("{0} is {1}", path, self.known[id(found)])
            self.register(found, path)
            self._namespaces[id(found)] = "{0}.{1!s}"

    def scope(self, names: dict[str, Any]) -> dict[str, Any]:
        """Globals or builtins."""
        if id(names) not in self._namespaces:
            self.pin(names, "globals")
            self._namespaces[id(names)] = "{1!s}"
        return names

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        """The attribute of `cls` or of a base (past `after`), with no descriptor applied, or MISSING."""
        try:
            return self.lookups[id(cls), name, id(after)]
        except KeyError:
            pass
        self.lookups[id(cls), name, id(after)] = value = self.unwatched(self._search, cls, name, after)
        return value

    def _search(self, cls: type, name: str, after: type | None) -> Any:
        self.pin(cls)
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

    def now(self, container: Any) -> Any:
        """A built-in container that holds what `container` would hold by now."""
        return self._shadows.get(id(container), container)

    def _as_found(self, container: Any) -> Any:
        """A list or a deque from outside as the call first saw it, whatever other threads have done since."""
        if not (self._among_threads and id(container) in self.known and issubclass(type(container), list | deque)):
            return container
        if id(container) not in self._first_seen:
            self._first_seen[id(container)] = found = copy_of(container)
            self._shadows[id(container)] = copy_of(found)
        return self._first_seen[id(container)]

    def _hold_entry(self, mapping: dict[Any, Any], key: Any, found: Any) -> None:
        """The call sees the entry as its guard does, whatever other threads do before or after that first read."""
        if id(mapping) not in self._scrambled:
            if found is MISSING:
                self.shadow(mapping).pop(key, None)
            else:
                self.shadow(mapping)[key] = found

    def shadow(self, container: Any) -> Any:
        found = self._as_found(container)
        if id(container) not in self._shadows:
            self._shadows[id(container)] = copy_of(found)
        return self._shadows[id(container)]

    def changing(self, container: Any, scramble: bool = False) -> Any:
        """What to change in place of `container`. Unless `scramble`, it is appended to, or one entry is changed."""
        if self.observer is not None:
            self.observer.note_change(container)
        if id(container) not in self.known:
            return container
        self.dirty.add(id(container))
        self._written.add(type(container))
        if id(container) in self._namespaces:
            self.globals_read.clear()
        if scramble:
            self._scrambled.add(id(container))
        return self.shadow(container)

    def _learn_item(self, container: Any, key: Any, old: Any, source: Source) -> None:
        if id(container) in self._scrambled:
            self.learn(old, source)
            return
        new = self.learn(old, source, True)
        self.found.setdefault((id(container), (key,) if issubclass(type(container), dict) else key), new)
        if new is not old:
            self.dirty.add(id(container))
            self.shadow(container)[key] = new

    def _operand(self, key: Any) -> Any:
        """How a guard can name `key`, or MISSING."""
        if is_constant(key):
            return key
        self.compare(key)
        return self.known.get(id(key), MISSING) if container_base(key) is None else MISSING

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        """The entry of a dict, or MISSING. It runs no override and no `__missing__`."""
        if (number := id(mapping)) not in self.known:
            return dict.get(mapping, key, MISSING)
        if type(key) is str:
            if (place := (number, (key,))) not in self._seen and (number, CONTENTS) not in self._seen:
                if not self.exports:
                    self.unwatched(self._entry, mapping, key, key)
                elif (old := dict.get(mapping, key, MISSING)) is MISSING or type(old) in kinds.SCALARS:
                    self._seen.add(place)
                else:
                    self._entry(mapping, key, key)
        elif (number, CONTENTS) not in self._seen:
            if (operand := self._operand(key)) is MISSING:
                self.open(mapping)
            else:
                self._entry(mapping, key, operand)
        value = dict.get(self._shadows.get(number, mapping), key, MISSING)
        return value if self.reads is None else self.note_read(value, entry_of, mapping, key)

    def note_read(self, value: Any, reader: Callable[..., Any], *operands: Any) -> Any:
        """Gives `value`, which `reader(*operands)` would give by now."""
        if self.reads is not None:
            self.reads.append(Read(value, reader, operands))
        return value

    def _entry(self, mapping: dict[Any, Any], key: Any, operand: Any) -> None:
        if not self.first(mapping, (key,)):
            return
        source, label = self.known[id(mapping)], self._namespaces.get(id(mapping), "{0}[{1}]")
        old = dict.get(mapping, key, MISSING)
        if self._among_threads:
            self._hold_entry(mapping, key, old)
        if type(mapping) is not dict and type(mapping) is not OrderedDict:
            self._learn_item(
                mapping, key, old, Source("dict.get({0}, {1}, {2})", source, operand, MISSING, label=label)
            )
        elif old is MISSING:
            label = f"{label} is absent" if id(mapping) in self._namespaces else ""
            self.guard("{1} not in {0}", source, operand, label=label)
        else:
            self._learn_item(mapping, key, old, Source("{0}[{1}]", source, operand, label=label))

    def overwrite(self, mapping: dict[Any, Any], key: Any) -> None:
        """An entry is about to be set, so what it held before the call no longer matters."""
        if self.observer is not None:
            self.observer.note_entry(mapping, key)
        if is_constant(key) or issubclass(type(key), kinds.Identity):
            self._pass_over(mapping, (key,))
        else:
            self.item(mapping, key)

    def name_of_item(self, mapping: dict[Any, Any], key: Any) -> str:
        """What the user would call an entry of a known dict."""
        return str(Source(self._namespaces.get(id(mapping), "{0}[{1}]"), self.known[id(mapping)], key))

    def changed_containers(self) -> list[Any]:
        return [self._objects[key] for key in self._shadows if key in self.dirty]

    def _added(self, container: Any) -> int | None:
        """How many items the call has added to a known container, if that does not depend on what it held."""
        base = container_base(container)
        if id(container) not in self.dirty:
            return 0
        if not self._in_order(container):
            return None
        return len(self.now(container)) - base.__len__(self._as_found(container))

    def _in_order(self, container: Any) -> bool:
        return id(container) not in self._scrambled and issubclass(type(container), list | deque)

    def _size(self, container: Any) -> Source:
        base, source = container_base(container), self.known[id(container)]
        plain = type(container) is base
        return Source("len({0})", source) if plain else Source("{1}({0})", source, base.__len__, label="len({0})")

    def length(self, container: Any) -> tuple[Any, int]:
        """Two numbers that add up to its length. The first may be a stand-in."""
        base = container_base(container)
        if id(container) in self.partial:
            return self.partial[id(container)].length(), 0
        if id(container) in self.known and (id(container), CONTENTS) not in self._seen:
            if (added := self._added(container)) is not None:
                if self.first(container, LENGTH):
                    size = self.learn(base.__len__(self._as_found(container)), self._size(container), True)
                    self._parts[id(container), LENGTH] = size
                return self.note_read(self._parts[id(container), LENGTH], _length_less, container, added), added
        return base.__len__(self.open(container)), 0

    def is_empty(self, container: Any) -> bool:
        if id(container) in self.partial:
            return self.unwatched(lambda: not self.partial[id(container)].length())
        self._as_found(container)
        empty = not container_base(container).__len__(self.now(container))
        if self.reads is not None and id(container) in self.known:
            self.note_read(empty, _is_empty, container)
        if (id(container), EMPTINESS) in self._seen and id(container) not in self.dirty:
            return empty
        if id(container) in self.known and (added := self._added(container)) is None:
            self.open(container)
        elif id(container) in self.known and not added and self.first(container, EMPTINESS):
            plain = type(container) in kinds.CONTAINERS
            subject = self.known[id(container)] if plain else self._size(container)
            self.guard("not {0}" if empty else "{0}", subject, label="{0} is empty" if empty else "{0} is not empty")
        return empty

    def element(self, sequence: Any, index: int) -> None:
        self._learn_element(sequence, index)
        if self.reads is not None and id(sequence) in self.known:
            self.note_read(element_of(self.now(sequence), index), element_of, sequence, index)

    def _learn_element(self, sequence: Any, index: int) -> None:
        base = container_base(sequence)
        if id(sequence) not in self.known or (id(sequence), CONTENTS) in self._seen:
            return
        self._pass_over(sequence, _TAIL)
        found = self._as_found(sequence)
        size, added = base.__len__(found), self._added(sequence)
        if added is None or not -size - added <= index < size:
            self.open(sequence)
        elif not -added <= index < 0 and self.first(sequence, index := index + added * (index < 0)):
            source = Source("{2}({0}, {1})", self.known[id(sequence)], index, base.__getitem__, label="{0}[{1}]")
            self._learn_item(sequence, index % size, base.__getitem__(found, index), source)

    def open(self, container: Any) -> Any:
        """Learn all that a built-in container holds, and in which order. Gives `now(container)`, for good."""
        if id(container) in self.partial:
            self.partial[id(container)].opened()
        now = self._open(container)
        if self.reads is not None and id(container) in self.known:
            self.note_read(contents_of(now), contents_of, container)
        return now

    def _open(self, container: Any) -> Any:
        if not self.first(container, CONTENTS):
            return self.now(container)
        base, source = container_base(container), self.known[id(container)]
        keys = list(base.__iter__(self._as_found(container)))
        if type(container) is base:
            self.guard("len({0}) == {1}" if keys else "not {0}", source, len(keys), label="len({0}) == {1}")
        else:
            self.guard("{0} == {1}", self._size(container), len(keys))
        listed = source if type(container) is list else Source("[*{1}({0})]", source, base.__iter__, label="list({0})")
        if keys and issubclass(base, dict) and all(type(key) is str for key in keys):
            self.guard("{0} == {1}", listed, keys)
            for key in keys:
                self._entry(container, key, key)
            return self.shadow(container)
        if base is list or base is deque:
            return self._open_sequence(container, keys, listed)
        for position, key in enumerate(keys):
            self.learn(key, place := Source("{0}[{1}]", listed, position))
            if issubclass(base, dict) and self.first(container, (key,)):
                entry = Source("dict.get({0}, {1})", source, place, label="{0}[{1}]")
                old = dict.get(container, key)
                if self._among_threads:
                    self._hold_entry(container, key, old)
                self._learn_item(container, key, old, entry)
        # A copy of a set may be in another order, so a set has a shadow only once it is changed.
        return self.now(container) if base in (set, frozenset) else self.shadow(container)

    def _open_sequence(self, sequence: Any, old: list[Any], listed: Source) -> Any:
        """If its items have moved, the changes so far are made again, with the stand-ins in their first places."""
        shadow, places = self.shadow(sequence), [Source("{0}[{1}]", listed, i) for i in range(len(old))]
        if id(sequence) not in self._scrambled:
            for position, (value, place) in enumerate(zip(old, places)):
                self._learn_item(sequence, position, value, place)
            return shadow
        new = [self.learn(value, place, True) for value, place in zip(old, places)]
        if any(a is not b for a, b in zip(old, new)):
            shadow.clear()
            shadow.extend(new)
            for method, args, kwargs in self._edits[id(sequence)]:
                method(shadow, *args, **kwargs)
        return shadow

    def compare(self, value: Any) -> None:
        """The call depends on which object `value` is."""
        self.note_identity(value)
        self._compared.add(id(value))

    def note_identity(self, value: Any) -> None:
        """`value` is about to be told from its equals, or changed in a way that they are not."""
        if type(value) in BEFORE_IDENTITY:
            self.unwatched(BEFORE_IDENTITY[type(value)], value)

    def effect(self, function: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> None:
        """In eager, `function(owner, *args, **kwargs)` would now change the known object `owner`."""
        self._written.add(type(owner))
        self.effects.append(effect := Effect(function, (owner, *args), kwargs))
        if args and self.last_sum and args[-1] is self.last_sum.result:
            self.sums[id(effect)] = effect, self.last_sum
        if getattr(function, "__objclass__", None) in (list, deque):
            self._edits[id(owner)].append((function, args, kwargs))

    def guard_identities(self) -> None:
        """Objects that were distinct must stay so, if they were compared or could stand in for a changed one."""
        matter = [
            self.known[key]
            for key, value in self._objects.items()
            if key in self._compared or type(value) in self._written
        ]
        if len(matter) > 1:
            self.guard("{1}({0})", items(matter), distinct, label="distinct objects are distinct")


_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__name__", "__self__"),
    kinds.BuiltinMethod: ("__name__", "__self__"),
    MethodWrapperType: ("__name__", "__self__"),
    slice: ("start", "stop", "step"),
}


def _is_plain_tuple(cls: type) -> bool:
    """Whether its items are all there is to an instance."""
    return cls is tuple or (hasattr(cls, "_fields") and kinds.is_mutable_class(cls) and not cls.__dictoffset__)


def _length_less(container: Any, added: int) -> int:
    return container_base(container).__len__(container) - added


def _is_empty(container: Any) -> bool:
    return not _length_less(container, 0)
