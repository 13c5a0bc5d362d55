"""The places in Python's objects where an exported call can leave something for the next call."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.tracing.state_names import Catalogue
from drypoint.ir.graph import Location
from drypoint.pytrace import kinds
from drypoint.pytrace.contents import cell_contents, members_of, refill, slot_contents
from drypoint.pytrace.sources import MISSING, Source
from drypoint.pytrace.state import CONTENTS, EMPTINESS, LENGTH


@dataclass(eq=False)
class Place:
    """A part of `owner`, an object that existed before the call. `source` leads to the owner, and `line` changes it."""

    owner: Any
    key: Any
    source: Source
    line: Location | None
    label: str = ""

    @property
    def where(self) -> tuple[Any, ...]:
        """What is equal for the same place in every recording."""
        return type(self), id(self.owner), (self.key,)

    @property
    def is_of_torch(self) -> bool:
        """Whether it is an attribute of one of torch's own classes, such as the number for the next hook."""
        return type(self) is DictEntry and str(dict.get(self.owner, "__module__")).startswith("torch.")

    def original(self) -> Any:
        """What it holds before the first call."""
        raise NotImplementedError

    def current(self, t: TorchTracer) -> Any:
        """What it holds by now in the recording."""
        raise NotImplementedError

    def put(self, t: TorchTracer, value: Any) -> None:
        """Let it hold `value`, for this recording alone."""
        raise NotImplementedError

    def is_among(self, read: set[Any]) -> bool:
        """Whether a call that has read those parts of the owner has looked at what this place held."""
        return bool(read)


class DictEntry(Place):
    """An item of a dict. Most attributes, and globals, are such items."""

    def original(self) -> Any:
        return dict.get(self.owner, self.key, MISSING)

    def current(self, t: TorchTracer) -> Any:
        return t.item(self.owner, self.key)

    def put(self, t: TorchTracer, value: Any) -> None:
        if value is self.current(t):
            return
        if value is MISSING:
            del t.changing(self.owner)[self.key]
        else:
            t.changing(self.owner)[self.key] = value

    def is_among(self, read: set[Any]) -> bool:
        return not read.isdisjoint([(self.key,), CONTENTS, LENGTH, EMPTINESS])


class Order(Place):
    """The order of a dict's keys. It is put in place after the entries."""

    def original(self) -> Any:
        return dict.fromkeys(kinds.container_base(self.owner).__iter__(self.owner))

    def current(self, t: TorchTracer) -> Any:
        return dict.fromkeys(t.open(self.owner))

    def put(self, t: TorchTracer, value: Any) -> None:
        if any(map(_differs, value, self.current(t))):
            entries = t.changing(self.owner)
            entries.update({key: entries.pop(key) for key in value if key in entries})

    def is_among(self, read: set[Any]) -> bool:
        return CONTENTS in read


class Items(Place):
    """All that a list, a deque or a set holds."""

    def _copy(self, container: Any) -> Any:
        return (set if isinstance(container, set) else list)(members_of(container))

    def original(self) -> Any:
        return self._copy(self.owner)

    def current(self, t: TorchTracer) -> Any:
        return self._copy(t.open(self.owner))

    def put(self, t: TorchTracer, value: Any) -> None:
        t.open(self.owner)
        refill(t.changing(self.owner), value)


class Field(Place):
    """A variable of a closure, an attribute from `__slots__`, or a tensor's `grad`."""

    @property
    def descriptor(self) -> Any:
        found = inspect.getattr_static(type(self.owner), self.key, None) if type(self.key) is str else None
        return found if type(found) in (MemberDescriptorType, GetSetDescriptorType) else None

    def original(self) -> Any:
        return cell_contents(self.owner) if type(self.owner) is CellType else slot_contents(self.descriptor, self.owner)

    def current(self, t: TorchTracer) -> Any:
        return t.cell(self.owner) if type(self.owner) is CellType else t.slot(self.owner, self.descriptor, self.key)

    def put(self, t: TorchTracer, value: Any) -> None:
        t.set_part(self.owner, self.key, value)

    def is_among(self, read: set[Any]) -> bool:
        return self.key in read


class Training(Place):
    """Whether a tensor requires a gradient. Every operator on it reads that."""

    def original(self) -> Any:
        return self.owner.requires_grad

    def current(self, t: TorchTracer) -> Any:
        return t.inputs.twin(self.owner).requires_grad

    def put(self, t: TorchTracer, value: Any) -> None:
        t.really(t.inputs.twin(self.owner).requires_grad_, value)

    def is_among(self, read: set[Any]) -> bool:
        return True


class SkippedEntries(Place):
    """The entries that a dict has not been given, because their keys come from the carried numbers in `key`."""


class PathWrites:
    """What one path has done to Python's objects, beyond what its tracer notes."""

    def __init__(self) -> None:
        self.parts_set: dict[Hashable, tuple[Any, Any]] = {}  # the owner and the key of each field that was written
        self.entries_set: dict[Hashable, tuple[Any, Any]] = {}  # likewise for the entries of dicts
        self.logs: dict[int, tuple[Any, tuple[Hashable, ...]]] = {}  # dicts that got a key computed from those slots
        self.lines: dict[Hashable, Location | None] = {}  # where each place, and each container, was last written


def written(t: TorchTracer, export: Export, writes: PathWrites) -> Iterator[Place]:
    """The places that hold something else by now than they did before the first call."""

    def place(kind: type[Place], owner: Any, key: Any = None) -> Any:
        return kind(
            owner, key, t.known[id(owner)], writes.lines.get((id(owner), (key,))) or writes.lines.get(id(owner))
        )

    for twin in t.inputs.twins.values() if export.autograd else ():
        if id(twin.real) not in export.tensors and twin.tensor.is_leaf and twin.storage.outside is twin.real:
            if t.really(lambda x: x.real.requires_grad != x.tensor.requires_grad, twin):
                yield place(Training, twin.real, "requires_grad")
    for owner, slots in writes.logs.values():
        yield place(SkippedEntries, owner, slots)
    for owner, key in writes.parts_set.values():
        field = place(Field, owner, key)
        if (type(owner) is CellType or field.descriptor) and _differs(field.original(), t.part(owner, key)):
            yield field
    for owner in t.changed_containers():
        now, old = t.now(owner), [*kinds.container_base(owner).__iter__(owner)]
        if isinstance(owner, dict):
            for key in dict.fromkeys([*now, *old]):
                if _differs(dict.get(owner, key, MISSING), now.get(key, MISSING)):
                    yield place(DictEntry, owner, key)
        if len(old) != len(now) or any(map(_differs, old, now)):
            yield place(Order if isinstance(owner, dict) else Items, owner)


def overwritten(t: TorchTracer, writes: PathWrites) -> Iterator[Place]:
    """The places that the path has set, though it may be to what they held. A dict that it has emptied is `Items`."""
    for kind, found in ((DictEntry, writes.entries_set), (Field, writes.parts_set)):
        for owner, key in found.values():
            place = kind(owner, key, t.known[id(owner)], None)
            if not isinstance(place, Field) or type(owner) is CellType or place.descriptor:
                yield place
    with_entries = {id(owner) for owner, _ in writes.entries_set.values()}
    for owner in t.changed_containers():
        if id(owner) not in with_entries and any(effect.owner is owner for effect in t.effects):
            yield Items(owner, None, t.known[id(owner)], None)


def read_among(t: TorchTracer, places: Collection[Place]) -> list[Place]:
    """Those of which the recording has looked at what they held when the call began."""
    parts = t.parts_read({id(place.owner) for place in places}) if places else {}
    return [place for place in places if place.is_among(parts[id(place.owner)])]


def _differs(old: Any, new: Any) -> bool:
    return new is not old and not (kinds.is_constant(old) and kinds.same(new, old))


def label(t: TorchTracer, catalogue: Catalogue, place: Place) -> str:
    """What the user would call it."""
    if (path := catalogue.owners.get(id(place.owner))) is not None:
        return f"{path}.{place.key or '__dict__'}".lstrip(".")
    owner, key = (catalogue.entries.get(id(part)) for part in (place.owner, place.key))
    name = owner.names[0] if owner else str(place.source)
    if isinstance(place, DictEntry) and not key:
        return t.name_of_item(place.owner, place.key)
    return f"{name}.{key.names[0] if key else place.key}" if key or type(place.key) is str else name
