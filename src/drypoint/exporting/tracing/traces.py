"""What a call sets and reads in Python's objects, so that `save` can tell whether it leaves something for another."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import CellType, FunctionType
from typing import Any

import torch

from drypoint.exporting.origins import Assignment, Part, origin_of
from drypoint.exporting.tracing import places
from drypoint.exporting.tracing.places import DictEntry, Field, Items, Order, Place
from drypoint.exporting.tracing.run_time import PathState
from drypoint.pytrace import kinds
from drypoint.pytrace.contents import cell_contents, members_of
from drypoint.pytrace.sources import MISSING

_DEPTH = 4  # of the containers that are described by their contents


class Accesses:
    """Those of all the paths of one export."""

    def __init__(self) -> None:
        self.assigned: dict[Part, Assignment] = {}
        self.read: set[Part] = set()

    def note(self, path: PathState, changed: Iterable[Place]) -> None:
        """A path has ended. Setting a place to what it held counts too, as it may undo what another program does."""
        t = path.tracer
        for owner, parts in t.parts_read(set(t.known)).items():
            self.read.update(Part(owner, _key(part)) for part in parts)
        for place in changed:
            self._note(path, place, t.really(lambda place: {_described(path, _left_in(path, place))}, place))
        for place in places.overwritten(t, path.writes):
            self._note(path, place, set())

    def _note(self, path: PathState, place: Place, values: set[Hashable]) -> None:
        if not isinstance(place, DictEntry | Field | Items | Order) or place.is_of_torch:
            return
        is_whole = isinstance(place, Items) or type(place.owner) is CellType
        part = Part(id(place.owner), ... if is_whole else Order if isinstance(place, Order) else _key((place.key,)))
        if part not in self.assigned:
            held = path.tracer.really(place.original)
            is_tensor = type(held) in (torch.Tensor, torch.nn.Parameter)
            label = places.label(path.tracer, path.export.catalogue, place).removeprefix("self.")
            self.assigned[part] = Assignment(
                label, path.tracer.really(origin_of, held) if is_tensor else None, frozenset()
            )
        self.assigned[part] = self.assigned[part]._replace(values=self.assigned[part].values | values)


def _key(part: Any) -> Hashable:
    """For a part as the tracer names it. It holds none of the user's objects."""
    if type(part) is tuple and len(part) == 1:
        return part[0] if type(part[0]) in (str, int) else repr(part[0]) if kinds.is_constant(part[0]) else id(part[0])
    return part if type(part) is str else ...


def _left_in(path: PathState, place: Place) -> Any:
    """Without noting a read."""
    if isinstance(place, Field):
        return path.tracer.part(place.owner, place.key)
    now = path.tracer.now(place.owner)
    return (
        dict.get(now, place.key, MISSING)
        if isinstance(place, DictEntry)
        else [*now]
        if isinstance(place, Items | Order)
        else None
    )


def _described(path: PathState, value: Any, depth: int = 0) -> Hashable:
    """What is equal for two values only if the code cannot tell them apart."""
    if value is MISSING or kinds.is_constant(value):
        return repr(value)
    if id(value) in path.tracer.known and not isinstance(value, torch.Tensor):
        return id(value)
    if type(value) in kinds.CONTAINERS and depth < _DEPTH:
        return type(value), *(_described(path, part, depth + 1) for part in members_of(value))
    if type(value) is FunctionType and depth < _DEPTH:
        cells = [*map(cell_contents, value.__closure__ or ())]
        return value.__code__, _described(path, [*cells, value.__defaults__], depth + 1)
    return object()
