"""Arithmetic on strides, which count elements."""

from collections.abc import Sequence
from typing import TypeVar

from drypoint.ir.sizes import Shape, Size, divide, typical

T = TypeVar("T")


def pick(items: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple([items[axis] for axis in axes])


def replaced(items: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    return items[:axis] + new + items[axis + 1 :]


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def dot(a: Sequence[Size], b: Sequence[Size]) -> Size:
    total: Size = 0
    for x, y in zip(a, b):
        total = total + x * y
    return total


def dense(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, the axes laid out as in `order`, outermost first. Axes not in `order` get 0."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def memory_order(strides: Shape) -> tuple[int, ...]:
    """The axes, outermost first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(typical(strides[axis]))))


def same(shape: Shape, a: Shape, b: Shape) -> bool:
    return all(x == y or size == 1 for size, x, y in zip(shape, a, b))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return same(shape, strides, dense(shape, memory_order(strides)))


def span(shape: Shape, strides: Shape) -> Size:
    """The number of elements from the first one addressed to the last, for strides that are not negative."""
    return 0 if 0 in shape else 1 + dot([size - 1 for size in shape], strides)


def collapse(shape: Shape, *layouts: Shape) -> Shape:
    """The shortest shape that every one of `layouts` can be reshaped to."""
    sizes: list[Size] = []
    last = -1
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(strides[last] == strides[axis] * size for strides in layouts):
            sizes[-1] = sizes[-1] * size
        else:
            sizes.append(size)
        last = axis
    return tuple(sizes)


def reshape(shape: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Strides that address the same elements, in row-major order, under the shape `new`, if there are any."""
    if 0 in shape:
        return (0,) * len(new)
    if same(shape, strides, dense(shape)):
        return tuple([0 if size == 1 else stride for size, stride in zip(new, dense(new))])
    runs: list[tuple[Size, Size]] = []  # (length, step) of each evenly spaced run, innermost first
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    result: list[Size] = []
    for size in reversed(new):
        if size == 1:
            result.append(0)
            continue
        if not runs or (rest := divide(runs[0][0], size)) is None:
            return None
        result.append(runs[0][1])
        runs[:1] = [] if rest == 1 else [(rest, runs[0][1] * size)]
    return None if runs else tuple(reversed(result))


def compose(
    base_shape: Sequence[int], base: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int
) -> list[tuple[tuple[int, ...], int]] | None:
    """A view of memory as a view of the tensor that lies there with strides `base`.

    For each base axis: how far each axis of the view moves along it, and where the view starts. None if the view
    wraps around an axis or reaches memory outside the tensor.
    """
    rest = [*(stride if size > 1 else 0 for size, stride in zip(shape, strides)), offset]
    moves = [((0,) * len(shape), 0)] * len(base)
    for axis in memory_order(tuple(base)):
        if base_shape[axis] > 1 and base[axis] > 0:
            *steps, start = (amount // base[axis] for amount in rest)
            rest = [amount % base[axis] for amount in rest]
            if start < 0 or start + sum((size - 1) * step for size, step in zip(shape, steps)) >= base_shape[axis]:
                return None
            moves[axis] = (tuple(steps), start)
    return None if any(rest) else moves
