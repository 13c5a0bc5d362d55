"""What a call changes that other threads can reach, and which of it the call has read first.

Effects are replayed after the graph has run, from what the guards read before it. A thread that changes such a place in
between would lose its change. An increment is safe, since it is replayed on the number that is there by then. Every
other place that the call reads and then changes is *watched*.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import CellType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, NamedTuple

from drypoint.capture.generators import Loan
from drypoint.capture.inputs import set_generator_state
from drypoint.capture.python import changes, kinds
from drypoint.capture.python.changes import Effect
from drypoint.capture.python.replay import Replay
from drypoint.capture.python.sources import MISSING, Script, Source, items
from drypoint.capture.python.state import (
    CONTENTS,
    EMPTINESS,
    LENGTH,
    Sum,
    cell_contents,
    contents_of,
    element_of,
    slot_contents,
)
from drypoint.capture.python.streams import STREAMS, Stream
from drypoint.capture.symbols import LIMIT
from drypoint.capture.torch_internals import TensorBase
from drypoint.ir import control, edit
from drypoint.ir.graph import Graph

if TYPE_CHECKING:
    from drypoint.capture.torch_tracer import TorchTracer

_BY_KEY = ("__setitem__", "__delitem__", "pop", "setdefault")
_STORES = ("setattr", "__setattr__", "__setitem__")
_READERS = ("__getitem__", "__contains__")
_GRAD = vars(TensorBase)["grad"]

STREAMS[set_generator_state] = Loan


class Shared(NamedTuple):
    """What one call shares: the `keys` (ids and addresses) of all that it changes, and each stream that it draws from,
    with the generator and its copy."""

    keys: tuple[int, ...]
    streams: tuple[tuple[type[Stream], Any, Any], ...]


class Sharing:
    """What the calls of one recording share. `find` and `watched` are functions of the values that its guards give.

    A run `is_revocable` if it writes to no tensor of the program's, so that its results can simply be dropped.
    """

    def __init__(self, shared: Source, watched: Source, is_revocable: bool) -> None:
        self._shared, self._watched, self.is_revocable = shared, watched, is_revocable

    @functools.cached_property
    def find(self) -> Callable[[tuple[Any, ...]], Shared]:
        return _function(self._shared)

    @functools.cached_property
    def watched(self) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        """It gives what the watched places hold now."""
        return _function(self._watched)


def _function(source: Source) -> Callable[..., Any]:
    script = Script()
    last = script.name(source)
    return script.define("values", [*script.lines, f"return {last}"])


class _Place(NamedTuple):
    """A `part` of an object, named as `State` names it. A `slot` is the descriptor that reaches it."""

    owner: Any
    part: Any
    slot: Any = None

    @property
    def key(self) -> tuple[int, Any]:
        return id(self.owner), self.part


def _place_of(effect: Effect) -> _Place | None:
    """What an effect changes. Its part is None where that may be any."""
    function, args, _ = effect
    if function is setattr and args[1] == "grad":
        return _Place(args[0], "grad", _GRAD)
    if not changes.is_change(effect):
        return None
    owner, name = args[0], function.__name__
    if function is setattr:
        return _Place(owner, CONTENTS)
    if name in ("__setattr__", "__delattr__"):
        if isinstance(owner, type):
            return _Place(kinds.class_dict(owner), (args[1],))
        if type(slot := inspect.getattr_static(type(owner), args[1], None)) is MemberDescriptorType:
            return _Place(owner, args[1], slot)
        return _Place(function.__objclass__.__getattribute__(owner, "__dict__"), (args[1],))
    if isinstance(owner, dict) and name in _BY_KEY and args[1:]:
        return _Place(owner, (args[1],))
    is_element = name == "__setitem__" and type(args[1]) is int and args[1] >= 0
    return _Place(owner, args[1] if is_element else None)


def _reached(sources: Iterable[Any]) -> set[int]:
    """The ids of these sources, and of all that they are worked out from."""
    pending, found = list(sources), set()
    while pending:
        if type(source := pending.pop()) is Source and id(source) not in found:
            found.add(id(source))
            pending += source.operands
    return found


def _holds_for_any_number(test: Source) -> bool:
    is_range = test.template == "{1} <= {0} <= {2}" and test.operands[1:] == (-LIMIT, LIMIT)
    return is_range or test.template == "type({0}) is {1}"


class Changed:
    """The places that a recorded call changes. It tells `replay` which of the effects are increments."""

    def __init__(self, tracer: TorchTracer, replay: Replay) -> None:
        self.t, self.replay = tracer, replay
        self._places: list[_Place] = []
        self._counters: dict[tuple[int, Any], Any] = {}  # places that are only incremented, with what each held first
        held, assigned = dict(tracer.found), set[Any]()
        for effect in tracer.effects:
            if (place := _place_of(effect)) is None or id(place.owner) not in tracer.known:
                continue
            self._places.append(place)
            _, added = tracer.sums.get(id(effect), (None, None))
            before = MISSING if id(place.owner) in assigned else held.get(place.key, MISSING)
            stores = effect[0].__name__ in _STORES
            if stores and added and self._is_increment(added, before) and (now := self._number_at(place)):
                replay.increments[id(effect)] = now, added
                self._counters.setdefault(place.key, added.left)
                held[place.key] = added.result
            elif place.part is None:
                assigned.add(id(place.owner))
            else:
                assigned.add(place.key)
                held.pop(place.key, None)
        self._counters = {key: first for key, first in self._counters.items() if assigned.isdisjoint((key, key[0]))}

    def _is_increment(self, added: Sum, held: Any) -> bool:
        numbers = (added.left, added.right)
        return added.left is held and all(issubclass(self.t.class_of(x), int | float) for x in numbers)

    def _number_at(self, place: _Place) -> Source | None:
        """It is read with no call where that can be, as in eager, so that no other thread gets the GIL."""
        owner, part = self.replay.build(place.owner), place.part
        if place.slot is not None:
            return Source("{0}.__get__({1})", place.slot, owner)
        if type(place.owner) is CellType:
            return Source("{0}.cell_contents", owner)
        base = kinds.container_base(place.owner)
        overridden = any(getattr(type(place.owner), name) is not getattr(base, name) for name in _READERS)
        if part is None or (overridden and type(part) is not tuple):
            return None
        if type(part) is int:
            return Source("{0}[{1}]", owner, part)
        template = "dict.get({0}, {1}, 0)" if overridden else "({0}[{1}] if {1} in {0} else 0)"
        return Source(template, owner, self.replay.build(*part)) if self.t.operand(*part) is not MISSING else None

    def sharing(self, addresses: list[Source], watch: bool) -> Sharing | None:
        """`addresses` are those of the program's tensors that the graph writes to. None if nothing is shared."""
        build, watched = self.replay.build, self._watched() if watch else []
        drawn = [(STREAMS[function], *args) for function, args, _ in self.t.effects if function in STREAMS]
        streams = [items([stream, build(generator), build(copy)]) for stream, generator, copy in drawn]
        owners = {id(place.owner): place.owner for place in self._places}
        owners |= {id(generator): generator for _, generator, _ in drawn}
        keys = [*addresses, *(Source("id({0})", build(owner)) for owner in owners.values())]
        if not keys:
            return None
        shared = Source("{0}({1}, {2})", Shared, items(keys), items(streams))
        return Sharing(shared, items([*map(self._reading, watched)]), not addresses)

    def _watched(self) -> list[_Place]:
        t, found = self.t, dict[tuple[int, Any], _Place]()
        read = t.parts_read({id(place.owner) for place in self._places})
        for place in self._places:
            parts = read.get(id(place.owner), ())
            if place.slot is _GRAD:
                found[place.key] = place
            elif CONTENTS in parts and kinds.container_base(place.owner):
                found[id(place.owner), CONTENTS] = _Place(place.owner, CONTENTS)
            elif place.part is None or type(place.part) is int:
                own = [part for part in parts if type(part) is not str]  # strings are the names of C's fields
                found |= {(id(place.owner), part): _Place(place.owner, part) for part in own}
            elif place.part in parts:
                found[place.key] = place
        if self._counters:
            used = self._used()
            for key, first in self._counters.items():
                if t.is_early(first) and id(t.numbers.source(first)) not in used:
                    found.pop(key, None)
        return list(found.values())

    def _used(self) -> set[int]:
        """The ids of the sources that the call's path or results depend on. A check that can only raise is no use."""
        t, (addresses, _, _, *for_effects) = self.t, self.replay.wanted
        nodes = [node for node in t.graph.nodes if not (node.op is control.check and node.attrs["error"])]
        graph = edit.prune(Graph("", t.graph.inputs, nodes, t.graph.outputs, t.graph.mutations))
        symbols = [t.symbols.sources.get(symbol.name) for symbol in edit.used_symbols(graph)]
        tests = [guard.test for guard in t.guards if not _holds_for_any_number(guard.test)]
        return _reached([*tests, addresses, *symbols, *for_effects])

    def _reading(self, place: _Place) -> Source:
        owner, part, base = self.replay.build(place.owner), place.part, kinds.container_base(place.owner)
        if place.slot is not None:
            return Source("{0}({1}, {2})", slot_contents, place.slot, owner)
        if part is CONTENTS:
            return Source("{0}({1})", contents_of if base else cell_contents, owner)
        if part is LENGTH or part is EMPTINESS:
            return Source("{0}({1})" if part is LENGTH else "{0}({1}) == 0", base.__len__, owner)
        if type(part) is int:
            return Source("{0}({1}, {2})", element_of, owner, part)
        return Source("dict.get({0}, {1}, {2})", owner, self.replay.build(*part), MISSING)
