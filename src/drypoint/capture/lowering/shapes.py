"""Views, and operators that only move elements. A view with no lowering here is worked out from its strides."""

from collections.abc import Sequence
from itertools import accumulate

from drypoint.capture.lowering.table import axis_of, common_type, expand, lowers, narrow, positions, reshape, to
from drypoint.ir import ops
from drypoint.ir.dtypes import Number
from drypoint.ir.graph import Value
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Size, ceil_div, hint, maximum, minimum, product
from drypoint.ir.strides import replaced

lowers("detach alias lift_fresh lift_fresh_copy")(lambda x: x)


@lowers("view _unsafe_view _reshape_alias")
def _view(x: Value, shape: Sequence[Size], strides: object = None) -> Value | None:
    if not isinstance(shape, list):  # a dtype
        return None
    rest = product(size for size in shape if size != -1)
    return reshape(x, [product(x.shape) // rest if size == -1 else size for size in shape])


@lowers("permute")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ops.permute(x, axes=tuple(axis_of(x, dim) for dim in dims))


@lowers("t transpose")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


@lowers("expand")
def _expand(x: Value, shape: Sequence[Size], implicit: bool = False) -> Value:
    return expand(x, [x.shape[axis - len(shape)] if size == -1 else size for axis, size in enumerate(shape)])


@lowers("unsqueeze")
def unsqueeze(x: Value, dim: int) -> Value:
    axis = dim % (x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lowers("squeeze")
def _squeeze(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    axes = range(x.rank) if dims is None else [axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@lowers("slice")
def _slice(x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    size = x.shape[dim]

    def bound(index: int | None, default: Size) -> Size:
        return default if index is None else maximum(size + index, 0) if index < 0 else minimum(index, size)

    first = bound(start, 0)
    return narrow(x, axis_of(x, dim), first, ceil_div(maximum(bound(end, size) - first, 0), step), step)


@lowers("select")
def select(x: Value, dim: int, index: int) -> Value:
    axis = axis_of(x, dim)
    return reshape(narrow(x, axis, x.shape[axis] + index if index < 0 else index, 1), replaced(x.shape, axis))


lowers("unbind")(lambda x, dim=0: [select(x, dim, index) for index in range(hint(x.shape[dim]))])


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    if isinstance(sizes, int):
        total = hint(x.shape[dim])
        sizes = [min(sizes, total - start) for start in range(0, total or 1, sizes or 1)]
    return [narrow(x, axis_of(x, dim), end - size, size) for size, end in zip(sizes, accumulate(sizes))]


@lowers("cat")
def _cat(parts: Sequence[Value], dim: int = 0) -> Value:
    dtype = common_type([part.dtype for part in parts])
    kept = [part for part in parts if part.shape != (0,)] or parts[:1]  # torch lets these join any shape
    return ops.concat(*(to(part, dtype) for part in kept), axis=axis_of(kept[0], dim))


lowers("stack")(lambda parts, dim=0: _cat([unsqueeze(part, dim) for part in parts], dim))


@lowers("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in dims if x.rank):
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("repeat")
def _repeat(x: Value, repeats: Sequence[int]) -> Value:
    shape = (*[1] * (len(repeats) - x.rank), *x.shape)
    spaced = reshape(x, [n for size in shape for n in (1, size)])
    return reshape(
        expand(spaced, [n for pair in zip(repeats, shape) for n in pair]), [a * b for a, b in zip(repeats, shape)]
    )


def pad(x: Value, low: Sequence[Size], high: Sequence[Size], value: Number = 0) -> Value:
    """Pad the last axes. A negative amount crops."""
    lead = (0,) * (x.rank - len(low))
    grown = [lead + tuple(maximum(amount, 0) for amount in side) for side in (low, high)]
    result = ops.pad(x, low=grown[0], high=grown[1], value=value) if any(grown[0] + grown[1]) else x
    for axis, (before, after) in enumerate(zip(low, high), len(lead)):
        if (size := x.shape[axis] + before + after) != result.shape[axis]:
            result = narrow(result, axis, maximum(-before, 0), size)
    return result


lowers("constant_pad_nd")(lambda x, amounts, value=0: pad(x, amounts[-2::-2], amounts[::-2], value))


def _diagonals(x: Value) -> Value:
    return positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)


lowers("tril")(lambda x, diagonal=0: where(_diagonals(x) <= diagonal, x, 0))
lowers("triu")(lambda x, diagonal=0: where(_diagonals(x) >= diagonal, x, 0))
