"""Views, and operators that only move elements. A view with no lowering here is worked out from its strides."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from drypoint.ir import ops
from drypoint.ir.dtypes import COMPLEXES, DType
from drypoint.ir.graph import Value
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Shape, Size, ceil_div, divide, hint, maximum, minimum, product
from drypoint.ir.strides import dense, dot, pick, replaced
from drypoint.lowering.assumptions import (
    assume_at_most,
    assume_equal,
    fixed,
    is_at_most,
    is_equal,
    is_surely_at_most,
    is_surely_equal,
)
from drypoint.lowering.helpers import (
    Scalar,
    Sizes,
    assume_filled,
    axis_of,
    common_type,
    conform,
    expand,
    full,
    known,
    move_axis,
    narrow,
    positions,
    refit,
    reshape,
    to,
    widened,
)
from drypoint.lowering.registry import declare, lowers, only_if, support

_ENDLESS = 1 << 62  # Python's `x[1:]` arrives with the largest integer for an end

lowers("detach alias lift lift_fresh")(lambda x: x)


@lowers("view _unsafe_view _reshape_alias _reshape_copy")
def _view(x: Value, shape: Sizes | DType, strides: object = None) -> Value | None:
    if isinstance(shape, DType):
        return x if shape is x.dtype else None
    for size in shape:
        assume_at_most(int(-1 in shape), 1 if size == -1 else size)
    rest = product(size for size in shape if size != -1)
    if divide(product(x.shape), rest) is None:
        x = _spelled_like(x, shape)
    return refit(x, [product(x.shape) // rest if size == -1 else size for size in shape])


def _spelled_like(x: Value, shape: Sizes) -> Value:
    """`x`, with each size that is known to be a product of neighbours in `shape` written as that product.

    Then a view that splits an axis keeps its strides, as when a branch has shown that windows fit into it.
    """
    start = 0
    for axis, size in enumerate(x.shape):
        runs = ((first, end) for first in range(start, len(shape)) for end in range(first + 1, len(shape) + 1))
        if run := next((run for run in runs if is_surely_equal(size, product(shape[slice(*run)]))), None):
            x, start = narrow(x, axis, 0, product(shape[slice(*run)])), run[1]
    return x


@lowers("permute")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ops.permute(x, axes=tuple(axis_of(x, dim) for dim in dims))


@lowers("t transpose")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


@lowers("expand")
def _expand(x: Value, shape: Sizes, implicit: bool = False) -> Value:
    sizes = [x.shape[axis - len(shape)] if size == -1 else size for axis, size in enumerate(shape)]
    for size in sizes:
        assume_at_most(0, size)
    return expand(x, sizes)


@lowers("unsqueeze")
def unsqueeze(x: Value, dim: int) -> Value:
    axis = fixed(dim) % (x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lowers("squeeze")
def _squeeze(x: Value, dims: Any = None) -> Value:
    listed = range(x.rank) if dims is None else dims if isinstance(dims, list | tuple) else [dims]
    axes = [axis_of(x, dim) for dim in listed]
    ones = [axis for axis, size in enumerate(x.shape) if axis in axes and is_equal(size, 1)]
    for axis in ones:
        x = narrow(x, axis, 0, 1)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in ones])


def slice_range(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """Where a slice of an axis of `size` begins, and how many elements it has."""

    def clipped(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        if isinstance(index, int):
            if abs(index) >= _ENDLESS:
                return size if index > 0 else 0
            if index == 0 or is_surely_at_most(abs(index), size):
                return size + index if index < 0 else index
            return maximum(size + index, 0) if index < 0 else minimum(index, size)
        # A computed bound nearly always lies inside. Asking keeps the sizes that follow from it simple.
        if is_at_most(0, index):
            return index if is_at_most(index, size) else size
        return size + index if is_at_most(0, size + index) else 0

    first, last = clipped(start, 0), clipped(end, size)
    if first == 0 or is_surely_at_most(first, last):
        return first, ceil_div(last - first, step)
    if isinstance(start, int | None) and isinstance(end, int | None):
        return first, ceil_div(maximum(last - first, 0), step)
    return first, ceil_div(last - first, step) if is_at_most(first, last) else 0


@lowers("slice")
def _slice(x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Value:
    axis = axis_of(x, dim)
    return narrow(x, axis, *slice_range(x.shape[axis], start, end, fixed(step)), fixed(step))


def _position(size: Size, index: Size) -> Size:
    index = index if is_at_most(0, index) else size + index
    assume_at_most(0, index)
    assume_at_most(index + 1, size)
    return index


@lowers("select")
def select(x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(x, dim)
    return reshape(narrow(x, axis, _position(x.shape[axis], index), 1), replaced(x.shape, axis))


@lowers("narrow narrow_copy")
def _narrow(x: Value, dim: int, start: Any, length: Size) -> Value:
    only_if(not isinstance(start, Value))
    axis = axis_of(x, dim)
    start = start if is_at_most(0, start) else x.shape[axis] + start
    for amount in (start, length, x.shape[axis] - start - length):
        assume_at_most(0, amount)
    return narrow(x, axis, start, length)


lowers("unbind")(lambda x, dim=0: [select(x, dim, index) for index in range(fixed(x.shape[axis_of(x, dim)]))])


def _parts(total: Size, size: Size) -> int:
    """How many it takes. Halves are two whatever the total, which bounds show and a quotient of symbols does not."""
    count = hint(ceil_div(total, size))
    bounded = is_at_most((count - 1) * size + 1, total) and is_at_most(total, count * size)
    return count if bounded else fixed(ceil_div(total, size))


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    axis = axis_of(x, dim)
    total = x.shape[axis]
    if not isinstance(sizes, list | tuple):
        whole = 0 if is_at_most(total, sizes) else _parts(total, sizes) - 1
        sizes = [sizes] * whole + [total - sizes * whole]
    for size in sizes:
        assume_at_most(0, size)
    assume_equal(sum(sizes), total)
    return [narrow(x, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes))]


@lowers("unfold")
def _unfold(x: Value, dim: int, size: Size, step: Size) -> Value:
    only_if(x.rank and is_at_most(1, size))
    axis = axis_of(x, dim)
    assume_at_most(size, x.shape[axis])
    windows = ops.windows(move_axis(x, axis, -1), size=(fixed(size),), stride=(fixed(step),), dilation=(1,))
    return move_axis(windows, -2, axis)


def _diagonal_window(shape: Shape, offset: Size, dim1: int, dim2: int) -> dict[str, Any]:
    first, second = (fixed(dim) % len(shape) for dim in (dim1, dim2))
    row, column = (0, offset) if is_at_most(0, offset) else (-offset, 0)
    length = maximum(minimum(shape[first] - row, shape[second] - column), 0)
    others, strides = [axis for axis in range(len(shape)) if axis not in (first, second)], dense(shape)
    return {
        "shape": (*pick(shape, others), length),
        "strides": (*pick(strides, others), strides[first] + strides[second]),
        "offset": row * strides[first] + column * strides[second],
    }


@lowers("diagonal")
def diagonal(x: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return ops.strided(x, **_diagonal_window(x.shape, offset, dim1, dim2))


for _name in (
    "alias detach lift_fresh view _reshape_alias permute t transpose expand unsqueeze squeeze slice select unbind split"
    " split_with_sizes unfold diagonal"
).split():
    declare(f"{_name}_copy", lowering=support(_name).lowering)


# Writes through a view, as pure operators


@lowers("slice_scatter")
def _slice_scatter(x: Value, part: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Value:
    axis, strides = axis_of(x, dim), dense(x.shape)
    first, length = slice_range(x.shape[axis], start, end, fixed(step))
    part = conform(to(part, x.dtype), replaced(x.shape, axis, length))
    return ops.update(x, part, strides=replaced(strides, axis, strides[axis] * step), offset=first * strides[axis])


@lowers("select_scatter")
def _select_scatter(x: Value, part: Value, dim: int, index: Size) -> Value:
    axis, strides = axis_of(x, dim), dense(x.shape)
    part = conform(to(part, x.dtype), replaced(x.shape, axis))
    return ops.update(x, part, strides=replaced(strides, axis), offset=_position(x.shape[axis], index) * strides[axis])


@lowers("diagonal_scatter")
def _diagonal_scatter(x: Value, part: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Value:
    window = _diagonal_window(x.shape, offset, dim1, dim2)
    return ops.update(x, conform(to(part, x.dtype), window.pop("shape")), **window)


@lowers("slice_backward")
def _slice_backward(grad: Value, shape: Sizes, dim: int, start: Size, end: Size, step: Size) -> Value:
    axis = axis_of(grad, dim)
    if step != 1:
        return _slice_scatter(full(shape, 0, grad.dtype), grad, dim, start, end, step)
    first, length = slice_range(shape[axis], start, end, 1)
    grad = conform(grad, replaced(tuple(shape), axis, length))
    return pad_axis(grad, axis, first, shape[axis] - first - length)


lowers("select_backward")(lambda grad, shape, *place: _select_scatter(full(shape, 0, grad.dtype), grad, *place))
lowers("diagonal_backward")(lambda grad, shape, *place: _diagonal_scatter(full(shape, 0, grad.dtype), grad, *place))


@lowers("diag_embed")
def _diag_embed(x: Value, offset: Size = 0, dim1: int = -2, dim2: int = -1) -> Value:
    shape = list(x.shape[:-1])
    for axis in sorted(fixed(dim) % (x.rank + 1) for dim in (dim1, dim2)):
        shape.insert(axis, x.shape[-1] + abs(fixed(offset)))
    return _diagonal_scatter(full(shape, 0, x.dtype), x, fixed(offset), dim1, dim2)


# Copies


@lowers("cat")
def cat(parts: Sequence[Value], dim: int = 0) -> Value:
    dtype, rank = common_type([part.dtype for part in parts]), max(part.rank for part in parts)
    for part in parts:
        if part.rank < rank:  # torch lets an empty vector join any shape
            assume_equal(part.shape[0], 0)
    kept = [to(part, dtype) for part in parts if part.rank == rank]
    axis = axis_of(kept[0], dim)
    return ops.concat(*kept, axis=axis)


@lowers("stack _stack")
def stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return cat([unsqueeze(part, dim) for part in parts], dim)


@lowers("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in dims if x.rank):
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("rot90")
def _rot90(x: Value, turns: Size = 1, dims: Sequence[int] = (0, 1)) -> Value:
    for _ in range(fixed(turns) % 4):
        x = transpose(flip(x, dims[1:]), *dims)
    return x


@lowers("roll")
def _roll(x: Value, shifts: Sizes, dims: Sequence[int] = ()) -> Value:
    if not dims:
        return reshape(_roll(reshape(x, [product(x.shape)]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims):
        axis = axis_of(x, dim)
        if x.rank and is_at_most(1, size := x.shape[axis]):
            moved = shift % size
            x = ops.concat(narrow(x, axis, size - moved, moved), narrow(x, axis, 0, size - moved), axis=axis)
    return x


@lowers("repeat")
def _repeat(x: Value, repeats: Sizes) -> Value:
    shape = (*[1] * (len(repeats) - x.rank), *x.shape)
    spaced = reshape(x, [n for size in shape for n in (1, size)])
    tiled = _expand(spaced, [n for pair in zip(repeats, shape) for n in pair])
    return reshape(tiled, [a * b for a, b in zip(repeats, shape)])


def pad(x: Value, low: Sizes, high: Sizes, value: Scalar = 0) -> Value:
    """Pad the last axes. A negative amount crops."""
    lead = (0,) * (x.rank - len(low))
    grown = [lead + tuple(maximum(amount, 0) for amount in side) for side in (low, high)]
    result = x
    if any(grown[0] + grown[1]) and x.dtype in COMPLEXES:
        shape = tuple(before + size + after for before, size, after in zip(grown[0], x.shape, grown[1]))
        result = ops.update(full(shape, value, x.dtype), x, strides=dense(shape), offset=dot(grown[0], dense(shape)))
    elif any(grown[0] + grown[1]):
        result = to(ops.pad(widened(x), low=grown[0], high=grown[1], value=known(value)), x.dtype)
    for axis, (before, after) in enumerate(zip(low, high), len(lead)):
        result = narrow(result, axis, maximum(-before, 0), x.shape[axis] + before + after)
    return result


def pad_axis(x: Value, axis: int, before: Size, after: Size) -> Value:
    rest = [0] * (x.rank - axis - 1)
    return pad(x, [before, *rest], [after, *rest])


@lowers("constant_pad_nd")
def _constant_pad(x: Value, amounts: Sizes, value: Scalar = 0) -> Value:
    low, high = amounts[-2::-2], amounts[::-2]
    for size, before, after in zip(x.shape[x.rank - len(low) :], low, high):
        assume_at_most(0, size + minimum(before, 0) + minimum(after, 0))
    return pad(x, low, high, value)


def _diagonals(x: Value) -> Value:
    return positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)


lowers("tril")(lambda x, diagonal=0: to(where(_diagonals(x) <= diagonal, widened(x), 0), x.dtype))
lowers("triu")(lambda x, diagonal=0: to(where(_diagonals(x) >= diagonal, widened(x), 0), x.dtype))


def _shuffled(x: Value, parts: Sizes, order: Sequence[int], shape: Sizes) -> Value:
    """The last three axes of `x` cut into `parts`, put in `order`, and joined again as `shape`."""
    lead = x.shape[:-3]
    return reshape(permute(refit(x, (*lead, *parts)), [*range(len(lead)), *order]), (*lead, *shape))


@lowers("pixel_shuffle")
def _pixel_shuffle(x: Value, factor: Size) -> Value:
    r, (channels, height, width) = fixed(factor), x.shape[-3:]
    channels = channels // (r * r)
    assume_equal(channels * r * r, x.shape[-3])
    return _shuffled(x, (channels, r, r, height, width), (-5, -2, -4, -1, -3), (channels, height * r, width * r))


@lowers("pixel_unshuffle")
def _pixel_unshuffle(x: Value, factor: Size) -> Value:
    r, (channels, height, width) = fixed(factor), x.shape[-3:]
    height, width = height // r, width // r
    x = conform(x, (*x.shape[:-2], height * r, width * r))
    return _shuffled(x, (channels, height, r, width, r), (-5, -3, -1, -4, -2), (channels * r * r, height, width))


@lowers("channel_shuffle native_channel_shuffle")
def _channel_shuffle(x: Value, groups: Size) -> Value:
    assume_filled([groups])
    x = conform(x, replaced(x.shape, 1, x.shape[1] // groups * groups))
    return reshape(transpose(reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups)), 1, 2), x.shape)


@lowers("block_diag")
def _block_diag(parts: Sequence[Value]) -> Value:
    only_if(parts)
    blocks = [reshape(part, (1, 1, *part.shape)[-2:]) for part in parts]
    ends = list(accumulate(block.shape[1] for block in blocks))
    return cat([pad(block, [end - block.shape[1]], [ends[-1] - end]) for block, end in zip(blocks, ends)])
