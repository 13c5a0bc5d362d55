"""Merge each pointwise loop into the kernels that compute its operands, and reductions over one tensor into one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from drypoint.ir import strides as layout
from drypoint.ir.kernels import (
    Bind,
    Buffer,
    Contraction,
    HostCall,
    Loop,
    Store,
    Task,
    leaves,
    permuted,
    reshaped,
    restride,
    touched,
    written,
)
from drypoint.ir.sizes import product
from drypoint.passes.plan.elide_copies import can_fail

_MAX_STORES = 12  # more would run out of registers, and make kernels too particular to share
_MAX_SUMS = 4
_SIBLINGS = 6  # the latest readers of a tensor that are searched for a reduction like a new one


@dataclass(eq=False)
class _Group:
    step: Task
    position: int
    awaited: bool = False  # a later group depends on it, so it cannot move down
    merged_into: _Group | None = None


def _current(groups: Iterable[_Group]) -> dict[_Group, None]:
    found: dict[_Group, None] = {}
    for group in groups:
        while group.merged_into:
            group = group.merged_into
        found[group] = None
    return found


def _is_pointwise(step: Task) -> bool:
    return isinstance(step, Loop) and not step.reduced and not step.serial and not can_fail(step)


class _Fuser:
    """Takes steps in order. A step may move up to the last group that it needs, and a group down to the new step."""

    def __init__(self, steps: Sequence[Task]) -> None:
        self.groups: list[_Group] = []
        self.writer: dict[Buffer, _Group] = {}
        self.readers: dict[Buffer, list[_Group]] = {}  # since the last write
        self.fallible: list[_Group] = []
        self.clock = count()
        self.barrier = -1  # nothing moves past a fence, or a step that may bind a symbol
        self.fences = 0
        self.state = {buffer for step in steps for buffer in written(step) if buffer.role == "input"}

    def add(self, step: Task) -> None:
        buffers, targets = touched(step), written(step)
        if (fences := max((buffer.fences for buffer in targets), default=0)) > self.fences:
            self.fences, self.barrier = fences, next(self.clock)
        producers = _current(self.writer[buffer] for buffer in buffers if buffer in self.writer)
        needs = producers | _current(group for buffer in targets for group in self.readers.pop(buffer, ()))
        if not self.state.isdisjoint(targets):
            needs |= dict.fromkeys(self.fallible[-1:])
        latest = max((group.position for group in needs), default=-1)
        home = None
        if _is_pointwise(step):
            stateful = any(buffer in self.state and buffer.size == targets[0].size for buffer in buffers)
            home = self._join_producers(step, producers, latest, stateful)
        elif isinstance(step, Loop) and step.reduced:
            home = self._join_sibling(step, buffers, needs, latest)
        if home is None:
            self.groups.append(home := _Group(step, next(self.clock)))
        for group in _current(needs):
            group.awaited |= group is not home
        for buffer in buffers:
            self.readers.setdefault(buffer, []).append(home)
        self.writer.update(dict.fromkeys(targets, home))
        if can_fail(step):
            self.fallible.append(home)
        if isinstance(step, Bind | HostCall):
            self.barrier = home.position

    def _can_take(self, group: _Group, latest: int) -> bool:
        return group.position >= self.barrier and (group.position >= latest or not group.awaited)

    def _settle(self, home: _Group, step: Task, latest: int) -> _Group:
        home.step, home.position = step, home.position if home.position >= latest else next(self.clock)
        return home

    def _join_producers(self, step: Task, producers: Iterable[_Group], latest: int, stateful: bool) -> _Group | None:
        """An update of state stays out of contractions: all the parameters then share one kernel for it."""
        home = None
        for group in sorted(producers, key=lambda group: -group.position):
            if stateful and not _is_pointwise(group.step):
                continue
            if home is None:
                if self._can_take(group, latest) and (merged := _merge(group.step, step)):
                    home = self._settle(group, merged, latest)
            elif _is_pointwise(home.step) and _is_pointwise(group.step) and not group.awaited:
                if group.position >= self.barrier and (merged := _merge(group.step, home.step)):
                    home.step, group.merged_into = merged, home
        return home

    def _join_sibling(
        self, step: Loop, buffers: Iterable[Buffer], needs: dict[_Group, None], latest: int
    ) -> _Group | None:
        large = (buffer for buffer in buffers if buffer.size == product(step.shape[step.split :]))
        for group in _current(group for buffer in large for group in self.readers.get(buffer, ())[-_SIBLINGS:]):
            other = group.step
            if isinstance(other, Loop) and other._replace(stores=()) == step._replace(stores=()):
                sums = [store.target.dtype for store in other.stores + step.stores if store.combine]
                if (
                    group not in needs
                    and len(sums) <= _MAX_SUMS
                    and len(set(sums)) == 1
                    and self._can_take(group, latest)
                ):
                    return self._settle(group, other._replace(stores=other.stores + step.stores), latest)
        return None


def fuse_pointwise(steps: Sequence[Task]) -> list[Task]:
    fuser = _Fuser(steps)
    for step in steps:
        fuser.add(step)
    result = [group.step for group in sorted(fuser.groups, key=lambda group: group.position) if not group.merged_into]
    _keep_in_registers(result)
    return result


def _merge(producer: Task, consumer: Task) -> Loop | Contraction | None:
    assert isinstance(consumer, Loop)
    if isinstance(producer, Loop) and producer.reduced and not producer.split:
        return _after_reduction(producer, consumer)
    if not (isinstance(producer, Contraction) or (isinstance(producer, Loop) and _is_pointwise(producer))):
        return None
    if len(producer.stores + consumer.stores) > _MAX_STORES or product(producer.shape) != product(consumer.shape):
        return None
    targets = {store.target.buffer: store.target for store in producer.stores}
    link = next((leaf for store in consumer.stores for leaf in leaves(store.value) if leaf.buffer in targets), None)
    if link is None:
        return None
    # Walk both loops in the order of the linking buffer's memory, and give them one shape.
    order, theirs = layout.memory_order(targets[link.buffer].strides), layout.memory_order(link.strides)
    shape, their_shape = layout.pick(producer.shape, order), layout.pick(consumer.shape, theirs)
    added = permuted(consumer.stores, theirs)
    merged: Loop | Contraction
    if stores := reshaped(added, their_shape, shape):
        added = permuted(stores, layout.inverse(order))
        merged = producer._replace(stores=producer.stores + added)
    elif isinstance(producer, Loop) and (stores := reshaped(permuted(producer.stores, order), shape, their_shape)):
        merged = Loop(their_shape, stores + added)
    else:
        return None
    operands = (merged.a, merged.b, merged.in_place) if isinstance(merged, Contraction) else ()
    # Scattered stores would cost more than the pass over memory that merging saves.
    contiguous = not merged.shape or merged.shape[-1] == 1 or merged.stores[-1].target.strides[-1] == 1
    return merged if contiguous and _is_elementwise(merged.stores, operands) else None


def _after_reduction(producer: Loop, consumer: Loop) -> Loop | None:
    """The consumer runs on each result, as soon as that is known."""
    kept = range(len(producer.shape) - producer.reduced)
    sums = tuple(store for store in producer.stores if store.combine)
    results = tuple(Store(target, target) for target, _, _ in sums)
    results += tuple(store for store in producer.stores if not store.combine)
    merged = _merge(Loop(producer.shape[: len(kept)], permuted(results, kept)), consumer)
    if merged is None or merged.shape != producer.shape[: len(kept)]:
        return None
    if merged.stores[: len(results)] != permuted(results, kept):
        return None
    added = restride(merged.stores[len(results) :], lambda strides: strides + (0,) * producer.reduced)
    if not touched(tuple(store.value for store in sums)).keys().isdisjoint(written(consumer)):
        return None
    if not producer.across and product(producer.shape[: len(kept)]) != 1 and len(leaves(added)) > 8:
        return None  # it would run on one result at a time
    return producer._replace(stores=producer.stores + added)


def _is_elementwise(stores: tuple[Store, ...], operands: tuple[object, ...]) -> bool:
    """Whether each buffer that is written is accessed at one element for each point, and is not in `operands`."""
    targets = {store.target.buffer: store.target for store in stores}
    return targets.keys().isdisjoint(touched(operands)) and all(
        targets.get(leaf.buffer, leaf) == leaf for leaf in leaves(stores)
    )


def _keep_in_registers(steps: Sequence[Task]) -> None:
    """A temporary that only one kernel touches needs no memory."""
    users = Counter(buffer for step in steps for buffer in touched(step))
    for step in steps:
        if isinstance(step, Contraction) or (isinstance(step, Loop) and not step.serial):
            for buffer in written(step):
                if buffer.role == "temp" and users[buffer] == 1 and not buffer.pinned:
                    buffer.role = "register"
