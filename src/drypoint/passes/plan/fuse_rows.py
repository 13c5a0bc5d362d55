"""Fuse a reduction along rows with the loops around it, so that a row goes through them all while it is in cache.

Softmax, layer norm and their hand-written relatives each become one kernel this way. So does a norm with the
quantising of its result.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.kernels import (
    Buffer,
    Expr,
    Loop,
    Recode,
    Rows,
    Task,
    leaves,
    map_leaves,
    touched,
    written,
)
from drypoint.ir.plan import ALIGNMENT
from drypoint.ir.sizes import Size, hint, product
from drypoint.passes.plan.elide_copies import can_fail

_MAX_STAGES = 12
_FEW_ROWS, _LONG_ROW = 4, 1 << 14


def fuse_rows(steps: Sequence[Task]) -> list[Task]:
    result: list[Task] = []
    position = 0
    while position < len(steps):
        step, position = steps[position], position + 1
        if isinstance(step, Loop) and step.reduced and not step.across and not step.split:
            length = product(step.shape[: -step.reduced])
            rows = Rows(length, (step,), (len(step.shape) - step.reduced,))
            if _is_shareable(step, length):
                while result and (grown := _join(rows, result[-1], 0)):
                    rows = grown
                    result.pop()
                while position < len(steps) and (grown := _join(rows, steps[position], len(rows.stages))):
                    rows, position = grown, position + 1
            step = rows if len(rows.stages) > 1 else step
        result.append(step)
    users = Counter(buffer for step in result for buffer in touched(step))
    return [_localise(step, users) if isinstance(step, Rows) else step for step in result]


def _is_shareable(stage: Loop | Recode, length: Size) -> bool:
    """Rows that are both few and long would leave threads idle."""
    return hint(length) >= _FEW_ROWS or hint(product(stage.shape)) <= _LONG_ROW * hint(length)


def _outer_axes(step: Task, length: Size) -> int | None:
    """How many of the step's first axes count `length` rows, if it can be a stage over those."""
    if isinstance(step, Recode):
        return len(step.shape) - 1 if step.op == "quantise_rows" and product(step.shape[:-1]) == length else None
    if not isinstance(step, Loop) or step.serial or step.across or step.split or can_fail(step):
        return None
    outer = next((n for n in range(len(step.shape) + 1) if product(step.shape[:n]) == length), None)
    return outer if not step.reduced or outer == len(step.shape) - step.reduced else None


def _join(rows: Rows, step: Any, at: int) -> Rows | None:
    outer = _outer_axes(step, rows.length)
    if outer is None or len(rows.stages) >= _MAX_STAGES or not _is_shareable(step, rows.length):
        return None
    if isinstance(step, Recode) and at == 0:
        return None
    joined = Rows(
        rows.length, (*rows.stages[:at], step, *rows.stages[at:]), (*rows.outer[:at], outer, *rows.outer[at:])
    )
    common = touched(step).keys() & touched(rows).keys()
    shared = common & set(written(joined))
    stays = all(
        _stays_in_row(leaf, stage, outer, rows.length)
        for stage, outer in zip(joined.stages, joined.outer)
        for leaf in leaves(stage)
        if leaf.buffer in shared
    )
    return joined if stays and (shared or any(buffer.size == product(step.shape) for buffer in common)) else None


def _stays_in_row(leaf: Expr, stage: Loop | Recode, outer: int, length: Size) -> bool:
    """Whether, at row `r`, `leaf` touches only the `r`th of `length` equal parts of its buffer."""
    part = sizes.divide(leaf.buffer.size, length)
    flat = layout.reshape(stage.shape[:outer], leaf.strides[:outer], (length,))
    if part is None or flat is None or leaf.args or not layout.same((length,), flat, (part,)):
        return False
    if leaf.dtype is not leaf.buffer.dtype:
        return False
    forward = all(sizes.at_most(0, step) for step in (leaf.offset, *leaf.strides))
    return forward and sizes.at_most(leaf.offset + layout.span(stage.shape[outer:], leaf.strides[outer:]), part)


def _localise(rows: Rows, users: Counter[Buffer]) -> Rows:
    """Shrink the temporaries that only this kernel touches to one row each, in the thread's scratch space."""
    local = [b for b in dict.fromkeys(written(rows)) if b.role == "temp" and users[b] == 1 and not b.pinned]
    stages = list(zip(rows.stages, rows.outer))
    starts: dict[Buffer, Size] = {}
    used: Size = 0
    for buffer in local:
        accesses = [(leaf, stage, n) for stage, n in stages for leaf in leaves(stage) if leaf.buffer is buffer]
        if all(_stays_in_row(*access, rows.length) for access in accesses):
            buffer.role, buffer.size = "local", buffer.size // rows.length
            starts[buffer] = used * (ALIGNMENT // buffer.dtype.itemsize)
            used = used + sizes.ceil_div(buffer.size * buffer.dtype.itemsize, ALIGNMENT)

    def move(stage: Loop | Recode, outer: int) -> Loop | Recode:
        def into_scratch(leaf: Expr) -> Expr:
            if leaf.buffer not in starts:
                return leaf
            return leaf._replace(strides=(0,) * outer + leaf.strides[outer:], offset=leaf.offset + starts[leaf.buffer])

        return map_leaves(stage, into_scratch)

    return rows._replace(stages=tuple(move(*stage) for stage in stages))
