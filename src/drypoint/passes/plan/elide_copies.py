"""Remove copies between buffers that can be one buffer. This is what turns functional updates into in-place ones."""

from collections.abc import Sequence

from drypoint.ir import strides as layout
from drypoint.ir.kernels import (
    Bind,
    Branch,
    Buffer,
    Expr,
    HostCall,
    Loop,
    Task,
    While,
    leaves,
    map_leaves,
    parts,
    touched,
    written,
)
from drypoint.ir.sizes import product


def can_fail(step: Task) -> bool:
    """Whether the run may be abandoned there, so that no input may be changed before it."""
    if isinstance(step, While) and not step.counted:
        return True
    if isinstance(step, Branch | While):
        return any(map(can_fail, parts(step)))
    return isinstance(step, Bind | HostCall) or any(buffer.role == "status" for buffer in written(step))


def _whole_copy(step: Task) -> tuple[Buffer, Buffer] | None:
    """(source, target), if `step` makes one buffer the exact image of another."""
    if not isinstance(step, Loop) or step.reduced or step.serial:
        return None
    target, value, _ = step.stores[0]
    if not value.plain or value.strides != target.strides or value.offset != 0 or target.offset != 0:
        return None
    whole = product(step.shape) * value.dtype.itemsize == value.buffer.nbytes == target.buffer.nbytes
    return (value.buffer, target.buffer) if whole and layout.is_dense(step.shape, value.strides) else None


def _uses(steps: Sequence[Task]) -> dict[Buffer, list[int]]:
    uses: dict[Buffer, list[int]] = {}
    for position, step in enumerate(steps):
        for buffer in touched(step):
            uses.setdefault(buffer, []).append(position)
    return uses


def _renamed(steps: Sequence[Task], uses: dict[Buffer, list[int]], new: dict[Buffer, Buffer]) -> list[Task]:
    def rename(leaf: Expr) -> Expr:
        return leaf._replace(buffer=new[leaf.buffer]) if leaf.buffer in new else leaf

    changed = {position for buffer in new for position in uses[buffer]}
    return [map_leaves(step, rename) if position in changed else step for position, step in enumerate(steps)]


def _is_private(buffer: Buffer) -> bool:
    return buffer.role == "temp" and not buffer.constant and not buffer.pinned


def elide_copies(steps: Sequence[Task]) -> list[Task]:
    return _finish_in_outputs(_merge_copies(steps))


def _finish_in_outputs(steps: Sequence[Task]) -> list[Task]:
    """A temporary that lasts, until it is changed element by element into an output, lives there from the start.

    So gradients that are clipped take no more memory than those that are not.
    """
    uses, new = _uses(steps), dict[Buffer, Buffer]()
    for position, step in enumerate(steps):
        if not isinstance(step, Loop) or step.reduced or step.serial:
            continue
        target, value, _ = step.stores[0]
        if target.buffer.role != "output" or uses[target.buffer][0] != position:
            continue
        for source in touched(value):
            lasts = len(uses[source]) > 2 and uses[source][-1] == position and source.nbytes == target.buffer.nbytes
            twin = target._replace(buffer=source)
            if lasts and _is_private(source) and all(x == twin for x in leaves(value) if x.buffer is source):
                new[source] = target.buffer
                break
    return _renamed(steps, uses, new)


def _merge_copies(steps: Sequence[Task]) -> list[Task]:
    uses = _uses(steps)
    original_uses = dict(uses)
    last_failure = max((position for position, step in enumerate(steps) if can_fail(step)), default=-1)
    merged: dict[Buffer, Buffer] = {}
    origin: dict[Buffer, tuple[Buffer, int]] = {}  # temporaries that began as a copy of outside memory, and where
    dropped = set()

    def find(buffer: Buffer) -> Buffer:
        while buffer in merged:
            buffer = merged[buffer]
        return buffer

    for position, step in enumerate(steps):
        if not (copy := _whole_copy(step)):
            continue
        source, target = find(copy[0]), copy[1]
        private = target.role == "temp" and not target.pinned and uses[target][0] == position
        if (source.role == "input" or source.pinned) and private:
            origin[target] = (source, position)
        if not _is_private(source):
            continue
        if private and uses[source][-1] == position:
            merged[target], uses[source] = source, uses[target]
        elif target.role == "output":  # written once, so the source may live on in it
            merged[source] = target
        elif source in origin and origin[source][0] is target:
            # Updating the input itself is safe if nothing can fail, and nothing reads the old contents, meanwhile.
            start = origin[source][1]
            if (start < last_failure and target.role == "input") or uses[target][-2:] != [start, position]:
                continue
            merged[source] = target
            dropped.add(start)
        else:
            continue
        dropped.add(position)

    renamed = _renamed(steps, original_uses, {buffer: find(buffer) for buffer in merged})
    return [step for position, step in enumerate(renamed) if position not in dropped]
