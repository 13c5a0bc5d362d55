"""What the lowerings share: eager's promotion of dtypes, constants, changes of shape, and checks of data."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from drypoint.host.dtypes import FROM_TORCH, TO_TORCH
from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import COMPLEX_OF, COMPLEXES, HALVES, DType, Number
from drypoint.ir.graph import RuntimeNumber, Value, scalar
from drypoint.ir.sizes import Size, Sym, product
from drypoint.ir.strides import replaced
from drypoint.lowering.assumptions import assume_at_most, assume_equal, fixed
from drypoint.lowering.registry import NotNative, only_if

Scalar = Number | Sym | RuntimeNumber
Operand = Value | Scalar
Sizes = Sequence[Size]


def default_float() -> DType:
    return FROM_TORCH[torch.get_default_dtype()]


def _category(dtype: DType) -> int:
    return {"b": 0, "u": 1, "i": 1}.get(dtype.kind, 2)


def _complex(dtype: DType) -> DType:
    only_if(dtype in COMPLEX_OF)
    return COMPLEX_OF[dtype]


def dtype_of(x: Operand | complex) -> DType:
    if isinstance(x, Value):
        return x.dtype
    if isinstance(x, RuntimeNumber):
        return default_float() if x.value.dtype.kind == "f" else x.value.dtype
    if isinstance(x, complex):
        return _complex(default_float())
    return DType.bool if isinstance(x, bool) else default_float() if isinstance(x, float) else DType.i64


def result_type(*operands: Operand | complex) -> DType:
    """Tensors with axes decide; tensors without, and then Python's numbers, count only if of a higher category.

    Any complex operand makes the result complex, and counts as a float for its precision.
    """
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        tiers[(0 if x.rank else 1) if isinstance(x, Value) else 2].append(dtype_of(x))
    dtype = max((common_type(tier) for tier in tiers if tier), key=_category)
    return _complex(dtype.real) if any(dtype_of(x) in COMPLEXES for x in operands) else dtype


def common_type(dtypes: Sequence[DType]) -> DType:
    found = functools.reduce(torch.promote_types, [TO_TORCH[dtype] for dtype in dtypes])
    only_if(found in FROM_TORCH)
    return FROM_TORCH[found]


def floating(dtype: DType) -> DType:
    return dtype if _category(dtype) == 2 else default_float()


def to(x: Operand | complex, dtype: DType) -> Value:
    if not isinstance(x, Value):
        return full((), x, dtype)
    if x.dtype is dtype:
        return x
    if x.dtype in COMPLEXES:
        real, imaginary = (to(part, dtype.real) for part in ops.parts(x))
        return (
            ops.complex_(real, imaginary) if dtype in COMPLEXES else real | imaginary if dtype is DType.bool else real
        )
    if dtype in COMPLEXES:
        return ops.complex_(to(x, dtype.real), full(x.shape, 0, dtype.real))
    if HALVES & {x.dtype, dtype} and DType.f32 not in (x.dtype, dtype):
        x = ops.cast(x, dtype=DType.f32)
    return ops.cast(x, dtype=dtype)


def widened(x: Value) -> Value:
    """`x` in a dtype that can be computed with."""
    return to(x, DType.f32) if x.dtype in HALVES else x


def promote(*operands: Operand) -> list[Value]:
    dtype = result_type(*operands)
    return [to(x, dtype) for x in operands]


def promote_to_float(*operands: Operand) -> list[Value]:
    dtype = floating(result_type(*operands))
    return [to(x, dtype) for x in operands]


def is_number(x: object, number: Number) -> bool:
    """Whether `x` is known now to be `number`."""
    return isinstance(x, int | float) and x == number


def known(x: Scalar | complex) -> Any:
    """The value of a number that decides the shape of the graph. The recording then holds for that value alone."""
    if isinstance(x, RuntimeNumber):
        raise TypeError("the number is known only at run time")  # the recorder fixes it, and tries again
    return fixed(x) if isinstance(x, Sym) else x


def derived(formula: Callable[..., Any], *numbers: Scalar) -> Any:
    """Arithmetic on numbers in double precision: now if they are known, else in the graph."""
    if all(isinstance(number, int | float) for number in numbers):
        return formula(*numbers)
    return RuntimeNumber(formula(*(to(number, DType.f64) for number in numbers)))


def scaled(x: Value, factor: Scalar) -> Value:
    return x if is_number(factor, 1) else x * factor


def full(shape: Sizes, number: Scalar | complex, dtype: DType) -> Value:
    for size in shape:
        assume_at_most(0, size)
    if dtype in COMPLEXES:
        parts = (number.real, number.imag) if isinstance(number, complex) else (number, 0)
        return ops.complex_(*(full(shape, part, dtype.real) for part in parts))
    if isinstance(number, complex):
        raise NotNative
    if dtype in HALVES:
        return expand(ops.cast(scalar(number, DType.f32), dtype=dtype), shape)
    if dtype.kind == "x":
        only_if(is_number(number, 0))
        return expand(ops.constant(data=bytes(dtype.itemsize), shape=(), dtype=dtype), shape)
    if isinstance(number, RuntimeNumber | Sym):
        return expand(scalar(number, dtype), shape)
    return ops.full(value=dtype.convert(number), shape=tuple(shape), dtype=dtype)


def filling(x: Operand, dtype: DType) -> Value:
    """`x` in `dtype`, for the operators that refuse a single value that would overflow it."""
    if isinstance(x, int | float) or dtype.kind in "bx" or dtype in (DType.f64, x.dtype if isinstance(x, Value) else 0):
        return to(x, dtype)
    number = to(x, DType.f64)
    if _category(dtype) == 2:
        size = pw.absolute(number)
        fits = ~((size > torch.finfo(TO_TORCH[dtype]).max) & (size < math.inf))
    else:
        low, high = dtype.limits
        wraps = dtype is DType.u8 and _category(dtype_of(x)) < 2
        fits = (number >= (-high if wraps else low)) & (number <= high)
    if not (isinstance(x, Sym) and dtype in (DType.i64, DType.f32)):
        insist(fits, "a value overflows the tensor's dtype")
    return to(x, dtype)


def count(size: Size, dtype: DType) -> Value:
    """A size as a scalar."""
    return full((), size, dtype)


def axis_of(x: Value, dim: Size) -> int:
    return fixed(dim) % max(x.rank, 1)


def reshape(x: Value, shape: Sizes) -> Value:
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=tuple(shape))


def flattened(x: Value) -> Value:
    return reshape(x, [product(x.shape)])


def expand(x: Value, shape: Sizes) -> Value:
    return x if x.shape == tuple(shape) else ops.expand(x, shape=tuple(shape))


def narrow(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    return ops.slice_(x, axis=axis, start=start, size=size, step=step)


def from_pairs(x: Value) -> Value:
    """The complex numbers whose parts lie along the last axis of `x`."""
    return ops.complex_(*(reshape(narrow(x, x.rank - 1, part, 1), x.shape[:-1]) for part in range(2)))


def conform(x: Value, shape: Sizes) -> Value:
    """`x`, which eager demands to have `shape`, with its sizes spelled that way."""
    only_if(x.rank == len(shape))
    for axis, size in enumerate(shape):
        only_if(x.shape[axis] == size or not isinstance(x.shape[axis] - size, int))
        assume_equal(x.shape[axis], size)
        x = narrow(x, axis, 0, size)
    return x


def refit(x: Value, shape: Sizes) -> Value:
    """A reshape, where eager demands that the numbers of elements agree."""
    return reshape(x if product(x.shape) == product(shape) else conform(flattened(x), [product(shape)]), shape)


def split_axis(x: Value, axis: int, *sizes: Size) -> Value:
    return reshape(conform(x, replaced(x.shape, axis, product(sizes))), replaced(x.shape, axis, *sizes))


def merge_axes(x: Value, axis: int, number: int = 2) -> Value:
    return reshape(x, (*x.shape[:axis], product(x.shape[axis : axis + number]), *x.shape[axis + number :]))


def move_axis(x: Value, source: int, target: int) -> Value:
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(target % x.rank, source % x.rank)
    return ops.permute(x, axes=tuple(axes))


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, placed to broadcast along `axis` of a tensor of `rank`."""
    return reshape(x, [*x.shape, *[1] * (rank - axis - 1)])


def positions(shape: Sizes, axis: int) -> Value:
    return along(ops.iota(size=shape[axis]), axis, len(shape))


def everywhere(condition: Value) -> Value:
    return reshape(ops.reduce(condition, combine="minimum", axes=tuple(range(condition.rank))), ())


def insist(condition: Value, message: str) -> None:
    """Eager raises unless `condition` holds everywhere."""
    control.check(everywhere(condition), error=True, message=message)


def expect(condition: Value, message: str) -> None:
    """The lowering gives eager's result only where `condition` holds. Once it fails, torch runs the operator."""
    control.check(everywhere(condition), error=False, message=message)


def assume_filled(sizes: Sizes) -> None:
    """Eager raises if one of `sizes` is zero."""
    for size in sizes:
        assume_at_most(1, size)


def wanted(mask: Sequence[bool], *results: Value) -> list[Value]:
    """The results of a backward operator that its `output_mask` asks for."""
    return [result for result, asked in zip(results, mask, strict=True) if asked]
