"""The wrappers that `vmap` puts around tensors. A rolled loop carries what is inside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from drypoint.host import internals


class Batch(NamedTuple):
    """One wrapper: the `level` of its `vmap`, and the `axis` of the tensor inside that the batch lies along."""

    level: int
    axis: int

    def around(self, inner: Any) -> Any:
        return internals.with_batch(inner, self.axis, self.level)


def unbatched(value: Any) -> tuple[Batch, Any] | None:
    """The outermost wrapper and what is inside it, if that is one of `vmap`."""
    if not internals.is_transformed(value):
        return None
    (inner,), (axis,) = internals.without_batches([value], level := internals.level_of(value))
    return None if axis is None else (Batch(level, axis), inner)


def changed_inside(value: Any, change: Callable[[Any], Any]) -> Any:
    """The wrappers of `vmap` that `value` has, around what `change` makes of a plain tensor inside those."""
    if not (found := unbatched(value)):
        return value if internals.is_transformed(value) else change(value)
    batch, inner = found
    return value if (new := changed_inside(inner, change)) is inner else batch.around(new)
