"""Take apart, and put together again, all of the call's own objects that a turn of a loop can reach.

The recorder does not see what a call does to the objects that it has made itself. Comparing them does.
"""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from types import CellType, SimpleNamespace
from typing import Any

from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host.batches import Batch, unbatched
from drypoint.host.internals import TensorBase
from drypoint.pytrace import kinds
from drypoint.pytrace.contents import FIELDS, attributes_of, cell_contents, declared_slots, members_of, refill
from drypoint.pytrace.contents import slot_contents as contents_of_slot
from drypoint.pytrace.sources import MISSING

_Builder = Callable[[Sequence[Any]], Any]  # gives one part, given all the leaves


class Heap:
    """`leaves` are the tensors, numbers and objects from outside that `variables` lead to, with their `names`.

    Two heaps with equal `form` have their leaves and their `mutable` objects in the same places. Of the lists in
    `tails`, by id, only so many items at the end count. `hidden` names the objects whose state cannot be seen.
    """

    def __init__(self, t: TensorTracer, variables: Mapping[str, Any], tails: Mapping[int, int]) -> None:
        self.t, self._tails = t, tails
        self.leaves: list[Any] = []
        self.names: list[str] = []
        self.form: list[tuple[str, Any]] = []
        self.mutable: dict[str, Any] = {}  # by name
        self.hidden: list[str] = []
        self._numbers: dict[int, int] = {}
        self._variables = {name: self._walk(value, name) for name, value in variables.items()}
        stored = [*(part for effect in t.effects for part in (*effect.args, *effect.kwargs.values()))]
        self._stored = [self._walk(part, "what the call has stored") for part in stored if not self._is_leaf(part)]

    def filled(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """Put other leaves into the mutable objects, and give the variables as they are with those leaves."""
        for build in self._stored:
            build(leaves)
        return {name: build(leaves) for name, build in self._variables.items()}

    def difference(self, other: "Heap", young: Container[int]) -> str:
        """The name of what has another form in `other`, if anything. Only `young` objects may have been replaced."""
        for ours, theirs in zip(self.form, other.form):
            if ours != theirs:
                return ours[0]
        for (name, old), new in zip(self.mutable.items(), other.mutable.values()):
            if old is not new and (id(old) not in young or id(new) in self._numbers):
                return name.partition("#")[0]
        return ""

    def _is_leaf(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, tuple) or unbatched(value):
            return False
        plain = kind in kinds.SCALARS or kind in kinds.UNKNOWNS or issubclass(kind, TensorBase | kinds.Transient)
        return plain or value is MISSING or id(value) in self.t.known or kinds.is_pinned(value)

    def _walk(self, value: Any, name: str) -> _Builder:
        if self._is_leaf(value):
            self.form.append((name, None))
            self.names.append(name)
            self.leaves.append(value)
            return functools.partial(_leaf, len(self.leaves) - 1)
        if issubclass(type(value), tuple):
            return self._tuple(value, name)
        if found := unbatched(value):
            return self._batched(value, name, *found)
        if id(value) in self._numbers:
            self.form.append((name, self._numbers[id(value)]))
            return lambda leaves: value
        self._numbers[id(value)] = len(self._numbers)
        self.mutable[f"{name}#{len(self._numbers)}"] = value
        self.form.append((name, type(value)))
        fills = [self._contents(value, name), self._attributes(value, name)]

        def build(leaves: Sequence[Any]) -> Any:
            for fill in fills:
                fill(leaves)
            return value

        return build

    def _batched(self, value: Any, name: str, batch: Batch, inner: Any) -> _Builder:
        self.form.append((name, batch))
        self.hidden += [f"{name}, which has attributes"] * bool(vars(value))
        part = self._walk(inner, name)
        return lambda leaves: value if (new := part(leaves)) is inner else batch.around(new)

    def _tuple(self, value: Any, name: str) -> _Builder:
        cls, old = type(value), members_of(self.t.now(value))
        self.form.append((name, (cls, len(old))))
        parts = [self._walk(part, f"{name}[{at}]") for at, part in enumerate(old)]

        def build(leaves: Sequence[Any]) -> Any:
            new = [part(leaves) for part in parts]
            if all(a is b for a, b in zip(old, new)):
                return value
            return tuple.__new__(cls, new) if kinds.is_mutable_class(cls) else cls(new)

        return build

    def _contents(self, value: Any, name: str) -> _Builder:
        if id(value) in self._tails:
            tail = [self._walk(value[at], f"{name}[{at}]") for at in range(-self._tails[id(value)], 0)]
            return lambda leaves: value.__setitem__(slice(len(value) - len(tail), None), [x(leaves) for x in tail])
        if type(value) is CellType:
            held = self._walk(cell_contents(value), name)
            return lambda leaves: _put(vars(CellType)["cell_contents"], value, held(leaves))
        if (base := kinds.container_base(value)) is None:
            return lambda leaves: None
        members = members_of(value)
        keys = members if base in (set, frozenset) else members[: len(members) // 2] if issubclass(base, dict) else []
        self.form.append((name, (len(members), [key if kinds.is_constant(key) else id(key) for key in keys])))
        fixed = [self._walk(key, f"a key of {name}") for key in keys if not self._is_leaf(key)]
        labels = [repr(key) if kinds.is_constant(key) else "..." for key in keys] or range(len(members))
        parts = [self._walk(part, f"{name}[{label}]") for label, part in zip(labels, members[len(keys) :])]

        def fill(leaves: Sequence[Any]) -> None:
            new = [*keys, *(part(leaves) for part in (*parts, *fixed))][: len(members)]
            now = members_of(value)
            if len(now) != len(new) or any(a is not b for a, b in zip(now, new)):
                refill(value, new)

        return fill

    def _attributes(self, value: Any, name: str) -> _Builder:
        cls = type(value)
        if cls in FIELDS or cls in kinds.C_CALLABLES or cls in kinds.VIEWS:  # what these hold cannot be replaced
            held = attributes_of(value) if cls in FIELDS else {"": getattr(value, "__self__", None)}
            held = {"": kinds.behind(value)} if cls in kinds.VIEWS else held
            self.form.append((name, (id(value), [*map(id, getattr(value, "__dict__", {}).values())])))
            parts = [self._walk(part, name) for key, part in held.items() if key not in ("__globals__", "__code__")]
            return lambda leaves: [part(leaves) for part in parts]
        is_plain = kinds.native_base(cls) in (object, SimpleNamespace, CellType) or kinds.container_base(value)
        if not is_plain or value is self.t:
            self.hidden.append(f"{name}, which is a {cls.__name__}")
            return lambda leaves: None
        slots = {x: self._walk(contents_of_slot(x, value), f"{name}.{x.__name__}") for x in declared_slots(cls)}
        own = self._walk(kinds.own_dict(value), f"vars({name})") if cls.__dictoffset__ else None

        def fill(leaves: Sequence[Any]) -> None:
            for slot, part in slots.items():
                _put(slot, value, part(leaves))
            if own:
                own(leaves)

        return fill


def _leaf(position: int, leaves: Sequence[Any]) -> Any:
    return leaves[position]


def _put(descriptor: Any, owner: Any, value: Any) -> None:
    descriptor.__set__(owner, value)
    if value is MISSING:
        descriptor.__delete__(owner)
