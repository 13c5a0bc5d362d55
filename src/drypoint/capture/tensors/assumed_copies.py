"""An exported program copies wherever `reshape` or `contiguous` does at most sizes. At some, eager gives a view.

That shows only if one of the two tensors is changed and the other is then read. There the program checks its sizes.
"""

import functools

from drypoint.capture.tensors.memory import Storage, TensorState, View
from drypoint.ir import control, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, building, scalar
from drypoint.ir.sizes import Shape, Size

_MESSAGE = "at these sizes, a tensor that is changed in place would be a view in eager and not a copy; clone() it"


def note(source: TensorState, copy: TensorState, reshapes: bool) -> None:
    """`copy` is what `reshape` has made of `source`, or else `contiguous`."""
    seen, shape = source.view, copy.view.shape

    def check(other: Storage) -> None:
        with building(other.graph):  # it is made once, so not in a branch or a loop that a run may pass over
            control.check(~_is_view(seen, shape if reshapes else None), error=True, message=_MESSAGE)

    def written(other: Storage) -> None:
        if other.outside is None:
            other.before_read += (functools.partial(check, other),)
        else:
            check(other)

    source.storage.before_write.append(functools.partial(written, copy.storage))
    copy.storage.before_write.append(functools.partial(written, source.storage))


def _number(size: Size) -> Value:
    return scalar(size, DType.i64)


def _is_view(seen: View, shape: Shape | None) -> Value:
    """Each axis must follow on from the next, or end where an axis of the new `shape` does."""
    ends = [] if shape is None else [_number(sizes.product(shape[axis:])) for axis in range(len(shape) + 1)]
    holds, extent = _number(sizes.product(seen.shape)) > 0, _number(1)
    for axis in reversed(range(len(seen.shape))):
        size, step, inner = map(_number, (seen.shape[axis], seen.strides[axis], sizes.product(seen.shape[axis + 1 :])))
        fits = pw.eq(size, 1) | pw.eq(step, extent)
        for end in ends:
            fits |= pw.eq(inner, end)
        holds, extent = holds & fits, pw.where(pw.eq(size, 1), extent, size * step)
    return holds
