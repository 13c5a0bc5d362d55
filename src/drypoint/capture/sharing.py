"""What a call changes that other threads can reach, and which of it the call has read first.

Effects are replayed after the graph has run, from what the guards read before it. A thread that changes such a place in
between would lose its change. An increment is safe, since it is replayed on the number that is there by then. Every
other place that the call reads and then changes is *watched*.

If an operator lies between the read and the change, eager can lose that thread's change too. A watched place where it
cannot, such as a counter or a queue, is *exposed*: only the compiled call would lose it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.tracer import TorchTracer
from drypoint.host.generators import Loan
from drypoint.host.internals import TensorBase
from drypoint.host.tensors import set_generator_state
from drypoint.ir import control, edit
from drypoint.ir.graph import Graph
from drypoint.pytrace import kinds, undo
from drypoint.pytrace.contents import cell_contents, contents_of, element_of, slot_contents
from drypoint.pytrace.replay import Increment, Replay
from drypoint.pytrace.sources import MISSING, Script, Source, items
from drypoint.pytrace.state import CONTENTS, EMPTINESS, LENGTH, Sum
from drypoint.pytrace.streams import STREAMS, Stream
from drypoint.pytrace.undo import Effect

_BY_KEY = ("__setitem__", "__delitem__", "pop", "setdefault")
_STORES = ("setattr", "__setattr__", "__setitem__")
_ITEM_METHODS = ("__getitem__", "__setitem__", "__contains__")
_GRAD = vars(TensorBase)["grad"]

STREAMS[set_generator_state] = Loan


class Shared(NamedTuple):
    """What one call shares: the `keys` (ids and addresses) of all that it changes, and each stream that it draws from,
    with the generator and its copy."""

    keys: tuple[int, ...]
    streams: tuple[tuple[type[Stream], Any, Any], ...]


class Sharing:
    """What the calls of one recording share. `find` and `watched` are functions of the values that its guards give.

    A call that `goes_stale` depends on something that it changes, so its guards are asked again once it has its turn.
    """

    def __init__(self, shared: Source, watched: Source, exposed: list[int], goes_stale: bool) -> None:
        self._shared, self._watched = shared, watched
        self.exposed = exposed  # positions in what `watched` gives
        self.goes_stale = goes_stale

    @functools.cached_property
    def find(self) -> Callable[[tuple[Any, ...]], Shared]:
        return Script().function("values", self._shared)

    @functools.cached_property
    def watched(self) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        """It gives what the watched places hold now."""
        return Script().function("values", self._watched)


class _ChangedPart(NamedTuple):
    """A `part` of an object, named as `State` names it. A `slot` is the descriptor that reaches it."""

    owner: Any
    part: Any
    slot: Any = None

    @property
    def key(self) -> tuple[int, Any]:
        return id(self.owner), self.part


def _place_of(effect: Effect) -> _ChangedPart | None:
    """What an effect changes. Its part is None where that may be any."""
    function: Any = effect.function
    args = effect.args
    if function is setattr and args[1] == "grad":
        return _ChangedPart(args[0], "grad", _GRAD)
    if not undo.is_change(effect):
        return None
    owner, name = args[0], function.__name__
    if function is setattr:
        return _ChangedPart(owner, CONTENTS)
    if name in ("__setattr__", "__delattr__"):
        if isinstance(owner, type):
            return _ChangedPart(kinds.class_dict(owner), (args[1],))
        if type(slot := inspect.getattr_static(type(owner), args[1], None)) is MemberDescriptorType:
            return _ChangedPart(owner, args[1], slot)
        return _ChangedPart(function.__objclass__.__getattribute__(owner, "__dict__"), (args[1],))
    if isinstance(owner, dict) and name in _BY_KEY and args[1:]:
        return _ChangedPart(owner, (args[1],))
    is_element = name == "__setitem__" and type(args[1]) is int and args[1] >= 0
    return _ChangedPart(owner, args[1] if is_element else None)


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
        self._places: list[_ChangedPart] = []
        self._counters: dict[tuple[int, Any], Any] = {}  # places that are only incremented, with what each held first
        self._exposed: set[tuple[int, Any]] = set()  # if they are watched; a part of None stands for all
        held, assigned = dict(tracer.found), set[Any]()
        self._order = {key: number for number, key in enumerate(tracer.found)}
        leading = {*map(id, tracer.operators.effects.leading)}  # a run can still be dropped just before those
        early = {id(effect): effect for effect in tracer.operators.effects.flushed}  # made before a custom operator
        for effect in (*early.values(), *tracer.effects):
            if (place := _place_of(effect)) is None or id(place.owner) not in tracer.known:
                continue
            self._places.append(place)
            _, added = (None, None) if id(effect) in early else tracer.sums.get(id(effect), (None, None))
            before = MISSING if id(place.owner) in assigned else held.get(place.key, MISSING)
            adds = added and effect.function.__name__ in _STORES and self._is_increment(added, before)
            if id(effect) not in leading and not self._races_in_eager(effect, place, bool(adds)):
                part = None if type(place.part) is int else place.part
                self._exposed |= {(id(place.owner), part), (id(place.owner), CONTENTS)}
            if added and adds and (increment := self._increment(place, added, isinstance(effect.owner, type))):
                replay.increments[id(effect)] = increment
                self._counters.setdefault(place.key, added.left)
                held[place.key] = added.result
            elif place.part is None:
                assigned.add(id(place.owner))
            else:
                assigned.add(place.key)
                held.pop(place.key, None)
        self._counters = {key: first for key, first in self._counters.items() if assigned.isdisjoint((key, key[0]))}

    def _races_in_eager(self, effect: Effect, place: _ChangedPart, adds: bool) -> bool:
        """Whether it stores to a place that the call read before some operator. A number may come from a later read."""
        if place.slot is _GRAD:
            return True
        is_parted = self._order.get(place.key, len(self._order)) < self.t.older_reads.get(id(effect), 0)
        if not is_parted or effect.function.__name__ not in _STORES:
            return False
        return adds or self.t.class_of(effect.args[-1]) not in (int, float)

    def _is_increment(self, added: Sum, held: Any) -> bool:
        numbers = (added.left, added.right)
        return added.left is held and all(issubclass(self.t.class_of(x), int | float) for x in numbers)

    def _increment(self, place: _ChangedPart, added: Sum, is_of_class: bool) -> Increment | None:
        """Where it can, it makes no call, so that no other thread gets the GIL between its read and its store."""
        owner, part = self.replay.build(place.owner), place.part
        if place.slot is not None:
            return Increment(Source("{0}.__get__({1})", place.slot, owner), added, None)
        if type(place.owner) is CellType:
            return Increment(contents := Source("{0}.cell_contents", owner), added, contents)
        base = kinds.container_base(place.owner)
        overridden = any(getattr(type(place.owner), name) is not getattr(base, name) for name in _ITEM_METHODS)
        if type(part) is int and not overridden:
            return Increment(element := Source("{0}[{1}]", owner, part), added, element)
        if type(part) is not tuple or self.t.operand(*part) is MISSING:
            return None
        key = self.replay.build(*part)
        if overridden:
            return Increment(Source("dict.get({0}, {1}, 0)", owner, key), added, None)
        target = None if is_of_class else Source("{0}[{1}]", owner, key)
        return Increment(Source("({0}[{1}] if {1} in {0} else 0)", owner, key), added, target)

    def sharing(self, inputs: Sequence[Source], addresses: list[Source]) -> Sharing | None:
        """`inputs` are the addresses of the graph's inputs, and `addresses` those of the tensors that it writes to.

        None if no other thread can come to harm: the call only increments, appends, or overwrites unread places.
        """
        build, watched = self.replay.build, self._watched(inputs)
        drawn = [(STREAMS[function], *args) for function, args, _ in self.t.effects if function in STREAMS]
        draws_in_guards = any(stream is not Loan for stream, _, _ in drawn)
        goes_stale = bool(watched or draws_in_guards)
        if not (goes_stale or drawn or addresses):
            return None
        streams = [items([stream, build(generator), build(copy)]) for stream, generator, copy in drawn]
        owners = {id(place.owner): place.owner for place in self._places}
        owners |= {id(generator): generator for _, generator, _ in drawn}
        keys = [*addresses, *(Source("id({0})", build(owner)) for owner in owners.values())]
        shared = Source("{0}({1}, {2})", Shared, items(keys), items(streams))
        exposed = [at for at, place in enumerate(watched) if {place.key, (id(place.owner), None)} & self._exposed]
        return Sharing(shared, items([*map(self._reading, watched)]), exposed, goes_stale)

    def _watched(self, inputs: Sequence[Source]) -> list[_ChangedPart]:
        t, found = self.t, dict[tuple[int, Any], _ChangedPart]()
        read = t.parts_read({id(place.owner) for place in self._places})
        for place in self._places:
            parts = read.get(id(place.owner), ())
            if place.slot is _GRAD:
                found[place.key] = place
            elif CONTENTS in parts and kinds.container_base(place.owner):
                found[id(place.owner), CONTENTS] = _ChangedPart(place.owner, CONTENTS)
            elif place.part is None or type(place.part) is int:
                own = [part for part in parts if type(part) is not str]  # strings are the names of C's fields
                found |= {(id(place.owner), part): _ChangedPart(place.owner, part) for part in own}
            elif place.part in parts:
                found[place.key] = place
        if self._counters:
            used = self._used(inputs)
            for key, first in self._counters.items():
                if t.is_early(first) and id(t.numbers.source(first)) not in used:
                    found.pop(key, None)
        return list(found.values())

    def _used(self, inputs: Sequence[Source]) -> set[int]:
        """The ids of the sources that the call's path or results depend on. A check that can only raise is no use."""
        t = self.t
        nodes = [node for node in t.graph.nodes if not (node.op is control.check and node.attrs["error"])]
        graph = edit.prune(Graph("", t.graph.inputs, nodes, t.graph.outputs, t.graph.mutations))
        symbols = [t.symbols.sources.get(symbol.name) for symbol in edit.used_symbols(graph)]
        tests = [guard.test for guard in t.guards if not _holds_for_any_number(guard.test)]
        return _reached([*tests, *inputs, *symbols, *self.replay.wanted])

    def _reading(self, place: _ChangedPart) -> Source:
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
