"""After `y = f(x) if c else x`, eager's `y` may be `x` itself. The recorded one never is, which must not show."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from drypoint.capture.tensors import size_one_views
from drypoint.capture.tensors.memory import Storage, TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.ir import control
from drypoint.ir.graph import Value
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.regions import Region

GiveUp = Callable[[Iterable[Region], str], NoReturn]


@dataclass(eq=False)
class _Group:
    """Storages of which some may be one in eager, because of those `regions`."""

    storages: set[Storage] = field(default_factory=set)
    regions: set[Region] = field(default_factory=set)
    viewed: set[Storage] = field(default_factory=set)  # those with two views that may be one object in eager


class Aliases:
    """The storages that joined branches have made. Where sharing would make a difference, the join is given up."""

    def __init__(self, t: TorchTracer, give_up: GiveUp) -> None:
        self.t, self._give_up = t, give_up
        # For those that may be a tensor from outside the call: whether they are. An export does not work that out.
        self.is_outside: dict[Storage, Value | None] = {}
        self.blamed: dict[str, set[Region]] = {}  # by the cause of a refusal
        self._doubtful: dict[Storage, list[Storage]] = {}  # for each result, its sources that may share yet more
        self._groups: dict[Storage, _Group] = {}

    def may_be_outside(self, storage: Storage) -> bool:
        return storage.outside is not None or storage in self.is_outside

    def add(self, region: Region, made: Storage, sources: Collection[Storage]) -> None:
        """`made` is one of `sources` in eager."""
        group = _Group({made, *sources}, {region})
        for old in {self._groups[source] for source in sources if source in self._groups}:
            group.storages |= old.storages
            group.regions |= old.regions
            group.viewed |= old.viewed
        self._groups |= dict.fromkeys(group.storages, group)
        self._doubtful[made] = doubtful = [x for source in sources for x in self._doubtful.get(source, ())]
        doubtful += [source for source in sources if self._other_callbacks(source)]
        if any(self.t.symbols.is_late(x.base.shape) and x.graph is not made.graph for x in doubtful):
            raise Unsupported("a tensor that may or may not be a copy")
        for storage in (made, *sources):
            storage.before_write.append(functools.partial(self._note_write, storage))

    def add_view(self, region: Region, storage: Storage) -> None:
        """A new view of `storage` is one of its older ones in eager, on one side at least."""
        group = self._groups.setdefault(storage, _Group({storage}))
        group.regions.add(region)
        group.viewed.add(storage)

    def forget(self, storages: Collection[Storage]) -> None:
        """They existed only inside a side."""
        for storage in storages:
            if group := self._groups.pop(storage, None):
                group.storages.discard(storage)
                group.viewed.discard(storage)

    def outdate(self, storage: Storage, regions: Iterable[Region], cause: str) -> None:
        """From now on, reading `storage` is a refusal for which `regions` are to blame."""
        storage.outdated = storage.stays_inside = f"{cause} (line {min(region.line for region in regions)})"
        self.blamed.setdefault(storage.outdated, set()).update(regions)

    def _refuse(self, storage: Storage, what: str) -> NoReturn:
        self._give_up(self._groups[storage].regions, f"{what} a tensor that only one of its sides leaves as it was")

    def _note_write(self, written: Storage) -> None:
        group = self._groups.get(written)
        self._require_inside(written, "a later change in place of")
        if group is None:
            return
        for other in group.storages - {written}:
            if other.outside is None and (written.outside is None or other in self.is_outside):
                self.outdate(other, group.regions, "a later change in place of a tensor that one of its sides hands on")
        for source in self._doubtful.get(written, ()):
            for callback in self._other_callbacks(source):
                callback()

    def _other_callbacks(self, storage: Storage) -> list[Callable[[], None]]:
        return [each for each in storage.before_write if getattr(each, "func", None) != self._note_write]

    def _require_inside(self, storage: Storage, what: str) -> None:
        """A compiled call may rest on its not being a tensor from outside, if that is so in this call."""
        if storage not in self.is_outside:
            return
        if (flag := self.is_outside[storage]) is not None and self.t.policy.is_blind:
            control.check(~flag, error=False, message=control.STEERED)
        elif flag is None or self.t.policy.decide(flag):
            self._refuse(storage, what)

    def note_leaving(self, tensors: Iterable[TracedTensor]) -> None:
        """Those outlive the call."""
        views = Counter(state.storage for state in {tensor.state for tensor in tensors})
        for storage, count in views.items():
            if (
                (group := self._groups.get(storage))
                and storage in group.viewed
                and (count > 1 or storage.outside is not None)
            ):
                self._refuse(storage, "letting out")
        storages = {other for storage in views for other in (storage, *storage.sharers)}
        if doubtful := {source for storage in storages for source in self._doubtful.get(storage, ())}:
            size_one_views.note_let_out([*storages, *doubtful])
        for storage in storages:
            self._require_inside(storage, "letting out")
            group = self._groups.get(storage)
            if group and storage.outside is None:
                if any(other in storages and other.outside is None for other in group.storages - {storage}):
                    self._refuse(storage, "letting out")

    def _group_of(self, value: Any) -> _Group | None:
        twin = self.t.inputs.twins.get(id(value))
        storage = value.state.storage if type(value) is TracedTensor else twin and twin.storage
        return self._groups.get(storage) if storage else None

    def tells_apart(self, a: Any, b: Any) -> bool:
        """The program asks whether `a is b`. Gives whether that is all that it learns of their identities."""
        group, other = self._group_of(a), self._group_of(b)
        if group and group is other and a is not b:
            self._give_up(group.regions, "asking which object a tensor is")
        return bool(group or other) and TracedTensor in (type(a), type(b))

    def note_identity(self, value: Any) -> None:
        """`value` is about to be told from its equals, or changed in a way that they are not."""
        if (group := self._group_of(value)) and (group.viewed or len(group.storages) > 1):
            self._give_up(group.regions, "asking which object a tensor is")
