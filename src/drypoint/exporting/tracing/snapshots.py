"""What Python's state holds between two calls of a program, in a form that can be compared and built again."""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.tensors.memory import TracedTensor, is_wrapper, view_of
from drypoint.exporting.tracing.places import Items, Order, Place
from drypoint.exporting.tracing.run_time import Forgotten, PathState
from drypoint.exporting.tracing.tables import KeptSize, Table
from drypoint.ir import sizes
from drypoint.ir.sizes import Size, Symbol
from drypoint.pytrace import kinds
from drypoint.pytrace.contents import FIELDS, attributes_of
from drypoint.pytrace.sources import MISSING, Source, show


class Slot(NamedTuple):
    """A place, or a part of the value in one. Each step is `("item", key)` or `("attribute", name)`."""

    place: Place
    steps: tuple[tuple[str, Any], ...] = ()

    def child(self, step: tuple[str, Any]) -> Slot:
        return Slot(self.place, (*self.steps, step))

    def __str__(self) -> str:
        return self.place.label + "".join(f"[{show(key)}]" if how == "item" else f".{key}" for how, key in self.steps)


class Held(enum.Enum):
    """The kinds of thing that a slot can hold."""

    CONSTANT = enum.auto()
    OUTSIDE = enum.auto()  # an object that existed before the first call
    TENSOR = enum.auto()  # one whose contents are a buffer of the program
    NUMBER = enum.auto()  # likewise
    TABLE = enum.auto()  # a tensor that sizes alone decide. Those sizes are in buffers.
    SIZE = enum.auto()  # an integer that the sizes of a table decide
    MADE = enum.auto()  # a tuple, or an object that a call has made. Its parts have slots of their own.
    AGAIN = enum.auto()  # the object of an earlier slot
    UNKNOWN = enum.auto()  # a text, say, or a tensor of a size that varies: no result may depend on it
    FORGOTTEN = enum.auto()  # a growing sequence, likewise


@dataclass(frozen=True)
class Content:
    """What one slot holds. `identity` tells it from others of its kind, and `value` serves to build it again."""

    kind: Held
    cls: type
    identity: Hashable = None
    value: Any = field(default=None, compare=False)
    text: str = field(default="a value that is known only at run time", compare=False)


class Made(NamedTuple):
    """How to build an object: the steps to its parts, a deque's `maxlen`, and the classes of the parts."""

    steps: tuple[tuple[str, Any], ...]
    limit: int | None
    classes: frozenset[type]


Snapshot = dict[Slot, Content]
NUMBERS = {int: torch.int64, float: torch.float64, np.float64: torch.float64}
UNCARRIED = (str, np.float32, np.int64, np.int32)  # these may keep changing only if no result depends on them
SEQUENCES = (list, tuple, collections.deque, set)
_PLAIN = (object, types.CellType, list, tuple, set, frozenset, dict, types.SimpleNamespace)
_PLAIN += (collections.deque, collections.OrderedDict, collections.defaultdict)  # type: ignore[assignment]


def _parts(value: Any) -> dict[tuple[str, Any], Any] | None:
    """The parts of an object by the steps to them. None if some of its state is out of Python's sight."""
    cls, base = type(value), kinds.container_base(value)
    if kinds.native_base(cls) not in _PLAIN and cls not in FIELDS and base is not tuple:
        return None
    items: Any = enumerate(base.__iter__(value)) if base else ()
    if isinstance(value, dict):
        items = [(key, dict.get(value, key)) for _, key in items]
    found = {("item", key): part for key, part in items}
    return found | {("attribute", name): part for name, part in attributes_of(value).items()}


class Describer:
    """Takes a snapshot of the kept places: as the recording leaves them, or if `first`, as the first call finds them.

    `stores` has each buffer of the snapshot with the slot that it serves and the tensor or number that it is to hold.
    """

    def __init__(self, path: PathState, first: bool) -> None:
        self.path, self.t, self.memory, self.first = path, path.tracer, path.memory, first
        self.snapshot: Snapshot = {}
        self.stores: list[tuple[torch.Tensor, Slot, Any]] = []
        self._met: dict[int, tuple[Slot, Any]] = {}
        self._unfinished: set[int] = set()  # objects that cannot be made before their parts are
        # Tables of equal sizes share buffers. For those sizes: the first such table, and the buffer of each symbol.
        self._groups: dict[tuple[Size, ...], tuple[Slot, dict[Symbol, KeptSize]]] = {}
        for place in self.memory.kept:
            slot = Slot(place)
            if isinstance(place, Items) and slot in self.memory.forgotten:
                self.snapshot[slot] = Content(Held.FORGOTTEN, type(place.owner), slot)
            else:
                self._check_key(place.key, slot)
                self._visit(place.original() if first else place.current(self.t), slot, outside=first)
        if self._groups:
            self.stores = [store for store in self.stores if not self._follows_table(*store[1:])]
            for slot, kept in self._groups.values():
                self.stores += [(each.buffer, slot, self.t.numbers.of_size(sizes.of(s))) for s, each in kept.items()]

    def _refuse(self, slot: Slot, problem: str) -> NoReturn:
        self.memory.refuse(self.path, slot, f"{slot} {problem}")

    def _check_key(self, key: Any, slot: Slot) -> None:
        t = self.t
        if id(key) in self.path.export.tensors or (type(key) is int and key in self.path.export.tensors):
            self._refuse(slot, "depends on which tensor object a call is given")
        if type(key) is tuple:
            for part in key:
                self._check_key(part, slot)
        elif not (self.first or kinds.is_constant(key) or kinds.is_pinned(key) or id(key) in t.known):
            self._refuse(slot, f"has a key that the call has made, a {t.class_of(key).__name__}")

    def _visit(self, value: Any, slot: Slot, outside: bool, hashed: bool = False) -> None:
        self.snapshot[slot] = Content(Held.CONSTANT, object)  # a slot comes before its parts
        self.snapshot[slot] = self._content(value, slot, outside, hashed)

    def _content(self, value: Any, slot: Slot, outside: bool, hashed: bool) -> Content:
        t, cls = self.t, self.t.class_of(value)
        if type(value) is Forgotten:
            return Content(Held.FORGOTTEN, value.cls, value.slot)
        if type(value) is Deferred or (cls in UNCARRIED and (slot, cls) in self.memory.carried and not hashed):
            return Content(Held.UNKNOWN, cls)
        if node_of(value) or ((slot, cls) in self.memory.carried and not hashed and _fits(value)):
            buffer = self.memory.buffers.for_number(t, self.memory.carried.get((slot, cls), slot), cls)
            self.stores.append((buffer, slot, value))
            return Content(Held.NUMBER, cls, id(buffer), buffer)
        if cls in kinds.SCALARS or value is MISSING:
            self._check_key(value if cls is int else None, slot)
            return Content(Held.CONSTANT, cls, value if cls in (str, bytes) else repr(value), value, show(value))
        if id(value) in self._met:
            if id(value) in self._unfinished:
                self._refuse(slot, f"is a {cls.__name__} that refers to itself")
            return Content(Held.AGAIN, cls, self._met[id(value)][0], text=f"the same as {self._met[id(value)][0]}")
        if not issubclass(cls, tuple):
            self._met[id(value)] = slot, value
        if issubclass(cls, torch.Tensor) and (content := self._tensor(value, slot)):
            return content
        is_copy = not slot.steps and (isinstance(slot.place, Items | Order) or self._is_remade(slot))
        if not (is_copy or issubclass(cls, tuple)) and (outside or id(value) in t.known or kinds.is_pinned(value)):
            source = t.known.get(id(value)) or Source("{0!s}", str(slot))
            if not (cls is np.ndarray and id(value) in self.path.rebuilt_arrays):
                return Content(Held.OUTSIDE, cls, id(value), (value, source), f"{source}")
        if cls is np.ndarray and value.dtype.kind in "biufc":
            return Content(Held.CONSTANT, cls, (value.dtype, value.shape, value.tobytes()), value, show(value))
        return self._made(t.now(value), slot, outside, hashed)

    def _is_remade(self, slot: Slot) -> bool:
        return self.first and slot.place in self.memory.remade.places

    def _tensor(self, value: Any, slot: Slot) -> Content | None:
        """None for one that stays what it is, and is only referred to."""
        t, buffers = self.t, self.memory.buffers
        if id(value) in self.path.unknown_tensors or (type(value) is TracedTensor and is_wrapper(value)):
            return Content(Held.UNKNOWN, torch.Tensor)
        if t.is_transformed(value):
            return Content(Held.UNKNOWN, torch.Tensor)
        if type(value) is TracedTensor and (table := self.path.tables.describe(value)):
            return self._table(table, slot)
        if self.first:
            if self._is_remade(slot) or not buffers.take_over(t, slot, value):
                return None
        elif not (type(value) is TracedTensor or id(value) in self.path.export.tensors or buffers.is_buffer(value)):
            return None
        seen = view_of(value) if self.first or buffers.is_buffer(value) else t.lifted(value).state.view
        if any(sizes.symbols(seen.shape)) or (slot in self.memory.forgotten and not self.first):
            return Content(Held.UNKNOWN, torch.Tensor, text=repr(seen.type))
        buffer = buffers.for_tensor(t, slot, value, seen)
        self.stores.append((buffer, slot, value))
        return Content(Held.TENSOR, torch.Tensor, id(buffer), buffer, repr(seen.type))

    def _table(self, table: Table, slot: Slot) -> Content:
        leader, kept = self._groups.setdefault(table.varying_sizes, (slot, {}))
        for symbol in table.symbols:
            if symbol not in kept:
                (name,) = sizes.symbols(sizes.symbol(f"size{len(kept)}", symbol.low, symbol.high))
                buffer = self.memory.buffers.for_number(self.t, leader.child(("attribute", name.name)), int)
                kept[symbol] = KeptSize(buffer, name, symbol.hint)
        self.memory.buffers.table_sources |= dict.fromkeys(map(id, table.sources), slot)
        table, buffers = table.renamed({s: sizes.of(each.name) for s, each in kept.items()}), (*kept.values(),)
        identity = str(table.graph), *map(id, table.sources), *(id(each.buffer) for each in buffers)
        return Content(Held.TABLE, torch.Tensor, identity, (table, buffers))

    def _follows_table(self, slot: Slot, number: Any) -> bool:
        """Describe a number by the sizes of a table, if they decide it, so that the next call knows how they relate."""
        if not (node := node_of(number)) or node.size is None or (slot, int) in self.memory.carried:
            return False
        size = node.size
        for _, (_, kept) in sorted(self._groups.items(), key=lambda group: size not in group[0]):
            if kept.keys() >= {*sizes.symbols(size)}:
                formula = sizes.substitute(size, lambda symbol, kept=kept: sizes.of(kept[symbol].name))  # type: ignore[misc]
                identity = formula, *(id(each.buffer) for each in kept.values())
                self.snapshot[slot] = Content(Held.SIZE, int, identity, (formula, (*kept.values(),)))
                return True
        return False

    def _made(self, value: Any, slot: Slot, outside: bool, hashed: bool) -> Content:
        cls = type(value)
        if cls in SEQUENCES and slot in self.memory.forgotten:
            return Content(Held.FORGOTTEN, cls, slot)
        if (parts := _parts(value)) is None:
            self._refuse(slot, f"keeps a {cls.__name__} for the next call, and a program cannot hold one")
        if cls is types.FunctionType:
            self.t.scope(value.__globals__)
        if cls in FIELDS or issubclass(cls, frozenset):
            self._unfinished.add(id(value))
        for step, part in parts.items():
            self._check_key(step[1], slot)
            self._visit(part, slot.child(step), outside, hashed or isinstance(value, set | frozenset))
        self._unfinished.discard(id(value))
        classes = frozenset(map(self.t.class_of, parts.values()))
        made = Made(tuple(parts), value.maxlen if isinstance(value, collections.deque) else None, classes)
        size = f" of {len(parts)} item{'s' * (len(parts) != 1)}" if kinds.container_base(value) else ""
        return Content(Held.MADE, cls, (made.steps, made.limit), made, f"a {cls.__name__}{size}")


def _fits(number: Any) -> bool:
    return type(number) is not int or abs(number) < 2**62


def restore(path: PathState, snapshot: Snapshot) -> None:
    """Make the objects look, to this recording alone, as the snapshot has them."""
    t, built = path.tracer, dict[Slot, Any]()

    def build(slot: Slot) -> Any:
        content = snapshot[slot]
        match content.kind:
            case Held.CONSTANT if content.cls is np.ndarray:
                path.rebuilt_arrays.add(id(content.value))
                built[slot] = t.learn(content.value, Source("{0!s}", str(slot)))
            case Held.CONSTANT:
                return content.value
            case Held.AGAIN:
                return built[content.identity]  # type: ignore[index]
            case Held.OUTSIDE:
                built[slot] = t.learn(*content.value)
            case Held.TENSOR:
                t.register(content.value, Source("{0!s}", str(slot)))
                built[slot] = content.value
            case Held.NUMBER:
                return path.numbers.carried(slot, content.value)
            case Held.TABLE:
                built[slot] = path.tables.restore(slot, *content.value)
            case Held.SIZE:
                earlier = path.tables.earlier_sizes(slot, content.value[1])
                return path.numbers.of_size(sizes.substitute(content.value[0], earlier.__getitem__))
            case Held.UNKNOWN:
                built[slot] = path.unknown(slot, content.cls)
            case Held.FORGOTTEN:
                built[slot] = Forgotten(path, content.identity, content.cls)  # type: ignore[arg-type]
            case Held.MADE:
                make(slot, content.cls, content.value)
        return built[slot]

    def make(slot: Slot, cls: Any, made: Made) -> None:
        base: Any = kinds.native_base(cls)
        fields = FIELDS.get(cls, ())
        keys = [key for how, key in made.steps if how == "item"]
        items = (build(slot.child(("item", key))) for key in keys)  # not yet: they may refer to the object
        if fields:
            first, *rest = [build(slot.child(("attribute", name))) for name in fields]
            built[slot] = cls(first, *rest[0], **rest[1]) if cls is functools.partial else cls(first, *rest)
        elif issubclass(cls, tuple | frozenset):
            built[slot] = base.__new__(cls, [*items]) if kinds.is_mutable_class(cls) else cls([*items])
        else:
            built[slot] = value = base.__new__(cls)
            if base is collections.deque:
                base.__init__(value, (), made.limit)
            if issubclass(base, dict):
                for key, item in zip(keys, items):
                    base.__setitem__(value, learned(key, slot), item)
            elif keys:
                (base.update if base is set else base.extend)(value, items)
        for how, name in made.steps:
            if how == "attribute" and name not in fields:
                _set_attribute(built[slot], name, build(slot.child((how, name))))

    def learned(key: Any, slot: Slot) -> Any:
        return key if kinds.is_constant(key) else t.learn(key, path.memory.buffers.source_of(key, slot))

    places = [slot.place for slot in snapshot if not slot.steps]
    for place in places:
        t.learn(place.owner, place.source)
        learned(place.key if isinstance(place.owner, dict) else None, Slot(place))
    values = {place: build(Slot(place)) for place in places}
    path.objects = [*values.values()]
    for place, value in values.items():
        if isinstance(place, Items) and type(value) is Forgotten:
            path.replaced[id(place.owner)] = value
    for place, value in values.items():
        if not (isinstance(place, Items) and type(value) is Forgotten):
            place.put(t, path.replaced.get(id(value), value))


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` or property."""
    found = next((names[name] for names in map(kinds.class_dict, kinds.mro(type(owner))) if name in names), None)
    if type(found) in (types.MemberDescriptorType, types.GetSetDescriptorType):
        found.__set__(owner, value)  # type: ignore[union-attr]
    else:
        kinds.own_dict(owner)[name] = value
