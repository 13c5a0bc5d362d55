"""Remove copies between buffers that can be one buffer. This is what turns functional updates into in-place ones."""

from collections.abc import Sequence

from drypoint.ir import strides as layout
from drypoint.ir.kernels import (
    Branch,
    Buffer,
    Expr,
    HostCall,
    Loop,
    Task,
    While,
    map_leaves,
    parts,
    touched,
    written,
)
from drypoint.ir.sizes import product


def can_fail(step: Task) -> bool:
    if isinstance(step, Branch | While):
        return any(map(can_fail, parts(step)))
    return isinstance(step, HostCall) or any(buffer.role == "status" for buffer in written(step))


def _whole_copy(step: Task) -> tuple[Buffer, Buffer] | None:
    """(source, target), if `step` makes one buffer the exact image of another."""
    if not isinstance(step, Loop) or step.reduced or step.serial:
        return None
    target, value, _ = step.stores[0]
    if not value.plain or value.strides != target.strides or value.offset != 0 or target.offset != 0:
        return None
    whole = product(step.shape) == value.buffer.size == target.buffer.size
    return (value.buffer, target.buffer) if whole and layout.is_dense(step.shape, value.strides) else None


def elide_copies(steps: Sequence[Task]) -> list[Task]:
    uses: dict[Buffer, list[int]] = {}
    for position, step in enumerate(steps):
        for buffer in touched(step):
            uses.setdefault(buffer, []).append(position)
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
        if source.role != "temp" or source.constant or source.pinned:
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

    def rename(leaf: Expr) -> Expr:
        return leaf._replace(buffer=find(leaf.buffer)) if leaf.buffer in merged else leaf

    return [map_leaves(step, rename) for position, step in enumerate(steps) if position not in dropped]
