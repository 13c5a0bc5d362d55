"""Merge each pointwise loop into the loop or contraction that computes one of its operands."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from drypoint.ir import strides as layout
from drypoint.ir.kernels import (
    Bind,
    Buffer,
    Contraction,
    Expr,
    HostCall,
    Kernel,
    Loop,
    Task,
    leaves,
    permuted,
    reshaped,
    touched,
    written,
)
from drypoint.ir.sizes import product
from drypoint.passes.copies import can_fail

_MAX_STORES = 12  # more would run out of registers, and make kernels too particular to share


@dataclass(eq=False)
class _Group:
    step: Task
    position: int
    awaited: bool = False  # a later group depends on it, so it cannot move down


def _is_pointwise(step: Task) -> bool:
    return isinstance(step, Loop) and not step.reduced and not step.serial and not can_fail(step)


def fuse_pointwise(steps: Sequence[Task]) -> list[Task]:
    groups: list[_Group] = []
    writers: dict[Buffer, list[_Group]] = {}
    users: dict[Buffer, list[_Group]] = {}
    fallible: list[_Group] = []
    clock = count()
    barrier = -1  # nothing moves up past a step that may bind a symbol
    for step in steps:
        buffers, targets = touched(step), written(step)
        producers = {group: None for buffer in buffers for group in writers.get(buffer, ())}
        needs = producers | {group: None for buffer in targets for group in users.get(buffer, ())}
        if any(buffer.role == "input" for buffer in targets):
            needs |= dict.fromkeys(fallible[-1:])
        latest = max((group.position for group in needs), default=-1)
        for home in sorted(producers, key=lambda group: -group.position) if _is_pointwise(step) else ():
            if home.position < barrier:
                continue
            if (home.position == latest or not home.awaited) and (merged := _merge(home.step, step)):
                home.step, home.position = merged, home.position if home.position == latest else next(clock)
                break
        else:
            groups.append(home := _Group(step, next(clock)))
        for group in needs:
            group.awaited |= group is not home
        for buffer in buffers:
            users.setdefault(buffer, []).append(home)
        for buffer in targets:
            writers.setdefault(buffer, []).append(home)
        if can_fail(step):
            fallible.append(home)
        if isinstance(step, Bind | HostCall):
            barrier = home.position
    result = [group.step for group in sorted(groups, key=lambda group: group.position)]
    _keep_in_registers(result)
    return result


def _merge(producer: Task, consumer: Task) -> Kernel | None:
    assert isinstance(consumer, Loop)
    if not (isinstance(producer, Contraction) or (isinstance(producer, Loop) and _is_pointwise(producer))):
        return None
    if len(producer.stores) >= _MAX_STORES or product(producer.shape) != product(consumer.shape):
        return None
    targets = {store.target.buffer: store.target for store in producer.stores}
    link = next((leaf for leaf in leaves(consumer.stores[0].value) if leaf.buffer in targets), None)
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
    return merged if _is_elementwise(merged) and _is_vectorisable(merged) else None


def _is_elementwise(kernel: Loop | Contraction) -> bool:
    """Whether each buffer that the kernel writes is accessed at one element for each point."""
    targets: dict[Buffer, Expr] = {store.target.buffer: store.target for store in kernel.stores}
    if isinstance(kernel, Contraction) and not targets.keys().isdisjoint(touched((kernel.a, kernel.b))):
        return False
    return all(targets.get(leaf.buffer, leaf) == leaf for leaf in leaves(kernel.stores))


def _is_vectorisable(kernel: Loop | Contraction) -> bool:
    """Scattered stores would cost more than the pass over memory that merging saves."""
    return not kernel.shape or kernel.shape[-1] == 1 or kernel.stores[-1].target.strides[-1] == 1


def _keep_in_registers(steps: Sequence[Task]) -> None:
    """A temporary that only one kernel touches needs no memory."""
    users = Counter(buffer for step in steps for buffer in touched(step))
    for step in steps:
        if isinstance(step, Contraction) or _is_pointwise(step):
            for buffer in written(step):
                if buffer.role == "temp" and users[buffer] == 1 and not buffer.pinned:
                    buffer.role = "register"
