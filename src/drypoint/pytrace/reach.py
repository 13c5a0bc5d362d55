"""Find what Python that runs outside a recording shares with the recorded call, by reading its code.

The body of a custom operator, a cached function and a stream's `write` do not run where the program calls them. That
makes no difference unless one side changes something that the other reads. The search goes from the code through its
closure, and through the globals and attributes that it names. It errs towards finding too much.
"""

import contextlib
import contextvars
import functools
import itertools
import os
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from drypoint.pytrace import kinds
from drypoint.pytrace.contents import cell_contents, declared_slots, members_of, namespace_of, slot_contents
from drypoint.pytrace.reading import IN_PLACE, ITEM_STORE, Keeping, keeping_in, names_in
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.state import CONTENTS
from drypoint.pytrace.tracer import Tracer
from drypoint.pytrace.undo import Effect, is_change

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "drypoint"}  # their code touches only what it is given
# Methods that run without being named.
_IMPLICIT = frozenset(
    """__call__ __getattr__ __getitem__ __setitem__ __missing__ __contains__ __iter__ __next__ __len__ __enter__
    __exit__ __get__ __wrapped__ forward""".split()
)
# For each kind of container, the names that show that code may change one.
_MUTATORS: dict[Any, frozenset[str]] = {
    kind: frozenset([*names.split(), *instructions])
    for kind, names, instructions in (
        (dict | type(os.environ), "update pop popitem setdefault clear move_to_end subtract", [ITEM_STORE]),
        (
            list | deque,
            """append appendleft extend extendleft insert pop popleft remove clear sort reverse rotate shuffle heappush
            heappop heapreplace heappushpop heapify insort""",
            [ITEM_STORE, IN_PLACE],
        ),
        (set, "add discard remove pop clear update difference_update intersection_update", [IN_PLACE]),
        (np.ndarray, "fill sort put putmask place copyto shuffle at out", [ITEM_STORE, IN_PLACE]),
        (contextvars.ContextVar, "set reset", []),
    )
}


def is_library(module: Any) -> bool:
    """Whether it is the name of a module whose code knows nothing of the program's state."""
    return type(module) is str and module.partition(".")[0] in _LIBRARIES


class Reach:
    """The objects that code which starts from `roots` can get at, as the recorded call has left them so far.

    The functions that the call is inside of are taken not to be entered again.
    """

    def __init__(self, t: Tracer, roots: Iterable[Any]) -> None:
        self.t, self._running = t, t.running()
        self.names, self.assigned = set(_IMPLICIT), set[str]()
        self._keepings: list[Keeping] = []
        roots, count = list(roots), 0
        while count < len(self.names):  # a new name may lead further from an object that has been passed
            count = len(self.names)
            self.objects: dict[int, Any] = {}
            self._namespaces: set[int] = set()  # dicts of attributes or globals, entered by name
            self._open: set[int] = set()  # objects of which any attribute may be read
            self._rebound_cells: set[int] = set()
            self._rebound_globals: set[tuple[int, str]] = set()  # the id of the namespace, and the name
            self._attributes: set[int] = set()  # those of the namespaces that belong to an object
            pending = list(roots)
            while pending:
                if type(value := pending.pop()) not in kinds.SCALARS and id(value) not in self.objects:
                    self.objects[id(value)] = value
                    pending.extend(self.parts(value))

    # The search

    def parts(self, value: Any) -> Iterator[Any]:
        """What the code can get from `value` in one step."""
        kind = type(value)
        if kind is FunctionType:
            yield from self._of_function(value)
        elif kind is CellType:
            yield self._latest(value, cell_contents(value))
        elif kind in (MethodType, BuiltinFunctionType, MethodWrapperType):
            self.names.add(getattr(value, "__name__", ""))
            yield from (value.__self__, getattr(value, "__func__", None))
        elif kind is contextvars.ContextVar:
            yield value.get(None)
        elif kind is MappingProxyType or kind in kinds.VIEWS:
            yield kinds.behind(value)
        elif issubclass(kind, weakref.ProxyTypes):
            with contextlib.suppress(ReferenceError, AttributeError):
                yield value.__sizeof__.__self__  # a proxy gives its object away only as the owner of a method
        elif issubclass(kind, weakref.ref):
            yield weakref.ref.__call__(value)
        elif issubclass(kind, type):
            for base in kinds.mro(value):
                if not is_library(kinds.class_dict(base).get("__module__", "builtins")):
                    yield base
                    yield from self._named(kinds.class_dict(base))
        elif value is not sys.modules:
            yield from self._of_instance(value)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        code, library = function.__code__, is_library(function.__globals__.get("__name__"))
        if code in self._running and not library:
            return
        yield from self._named(function.__dict__)
        if library:  # perhaps a decorator's wrapper
            yield from filter(_is_function, map(cell_contents, function.__closure__ or ()))
            return
        names = names_in(code)
        self.names |= names.used
        self.assigned |= names.assigned
        self._keepings.append(keeping_in(code))
        cells = zip(code.co_freevars, function.__closure__ or ())
        self._rebound_cells.update(id(cell) for name, cell in cells if name in names.rebound)
        rebound = names.used if "globals" in names.used else names.rebound - {*code.co_freevars}
        self._rebound_globals.update((id(function.__globals__), name) for name in rebound)
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
        yield from (sys.modules.get(name) for path in names.imported for name in (path, path.partition(".")[0]))
        self._namespaces.add(id(function.__globals__))
        yield from _entries(self.t.now(function.__globals__), names.used)

    def _of_instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind
        yield from members_of(self.t.now(value))
        for wrapper, fields in _WRAPPERS.items():
            if issubclass(kind, wrapper):
                yield from (getattr(value, field) for field in fields)
        for slot in declared_slots(kind):
            if slot.__name__ in self.names:
                yield from (slot_contents(slot, value), self.t.part(value, slot.__name__))
        if (attributes := namespace_of(value)) is None:
            return
        if issubclass(kind, ModuleType):
            yield from self._named(attributes)
            return
        is_collection = issubclass(kind, Mapping | Sequence | Set)  # a library's methods may read any attribute of it
        reads_any = not self.names.isdisjoint(("getattr", "__getattribute__"))
        if reads_any or is_collection or (callable(value) and is_library(kind.__module__)):
            self._open.add(id(value))
        yield from self._named(attributes, list(self.t.now(attributes)) if id(value) in self._open else None)
        if any("__getattr__" in kinds.class_dict(base) for base in kinds.mro(kind)):  # it may look in its tables
            for table in [x for x in attributes.values() if type(x) is dict]:
                yield from self._named(table)

    def _named(self, namespace: dict[str, Any], names: Iterable[str] | None = None) -> list[Any]:
        self._namespaces.add(id(namespace))
        self._attributes.add(id(namespace))
        return _entries(self.t.now(namespace), self.names if names is None else names)

    def _latest(self, cell: CellType, before: Any) -> Any:
        return before if (written := self.t.part(cell, CONTENTS)) is MISSING else written

    # What is shared

    @property
    def keeps_arguments(self) -> bool:
        """Whether the code may hold on to an argument after it has returned."""
        return any(each.stores_argument for each in self._keepings) and self.may_change_anything()

    @property
    def keeps_results(self) -> bool:
        return any(each.stores_result for each in self._keepings) and self.may_change_anything()

    @property
    def returns_state(self) -> bool:
        return any(each.returns_state for each in self._keepings)

    def sees(self, effect: Effect) -> bool:
        """Whether the code may read what this effect of the call changes."""
        function, (owner, name, *_) = effect.function, (*effect.args, None, None)
        if id(owner) in self._namespaces and id(owner) not in self.objects:
            return type(name) is not str or name in self.names
        if id(owner) not in self.objects:
            return False
        sets_attribute = getattr(function, "__name__", "") in ("__setattr__", "__delattr__")
        return not sets_attribute or name in self.names or id(owner) in self._open

    def sees_passing_state(self) -> bool:
        """Whether the code reads something that the call sets up for a while, and that a replay has only as it ends."""
        t = self.t
        if any(id(variable) in self.objects for variable in t.pending):
            return True
        stored = [effect.args[-1] for effect in t.effects if is_change(effect) and self.sees(effect)]
        made = [x for x in stored if id(x) not in t.known and type(x) not in kinds.UNKNOWNS and not kinds.is_pinned(x)]
        return any(type(x) in (list, dict, set) or kinds.native_base(type(x)) is object for x in made if x is not None)

    def may_mutate(self, value: Any) -> bool:
        """Whether the code may change the contents of `value`, which it reaches."""
        if type(value) is CellType:
            return id(value) in self._rebound_cells
        if getattr(value, "default_factory", None) if issubclass(type(value), dict) else False:
            return True  # reading it adds entries
        return any(issubclass(type(value), kind) and names & self.names for kind, names in _MUTATORS.items())

    def _assignable(self) -> set[str]:
        return self.names if self.names & {"setattr", "delattr"} else self.assigned

    def may_change(self, value: Any) -> bool:
        """Whether the code may change the contents or an attribute of `value`, which it reaches."""
        has_attributes = not kinds.is_pinned(value) and namespace_of(value) is not None
        return self.may_mutate(value) or (has_attributes and bool(self._assignable()))

    def may_change_anything(self) -> bool:
        """Whether the code may change something that was there before it ran."""
        return bool(self._assignable() or self._rebound_globals) or any(map(self.may_mutate, self.objects.values()))

    def changed_and_met(self) -> str:
        """The name of something that the code may change and that the call has looked at. Empty if there is none."""
        t, met = self.t, self.t.parts_met()
        for number, value in self.objects.items():
            if number in t.known and self.may_mutate(value) and (number in met or not kinds.container_base(value)):
                return str(t.known[number])
        entries = {*self._rebound_globals, *itertools.product(met.keys() & self._attributes, self._assignable())}
        slots = itertools.product(met.keys() & self.objects, self._assignable())
        names = [name for owner, name in entries if (name,) in met.get(owner, ())]
        return min([*names, *(name for owner, name in slots if name in met[owner])], default="")


def _entries(namespace: dict[str, Any], names: Iterable[str]) -> list[Any]:
    return [namespace[name] for name in namespace.keys() & names]


def _is_function(value: Any) -> bool:
    return type(value) is FunctionType or type(value) is MethodType or type(value) is functools.partial


_WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    defaultdict: ("default_factory",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
