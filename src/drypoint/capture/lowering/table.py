"""The table of lowerings, and what they share.

A lowering serves every overload of its operator, in-place and `out=` ones too. It takes the operator's arguments, with
values for tensors and the IR's dtypes for torch's. The real operator has already run, so the arguments are valid.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture.dtypes import FROM_TORCH, TO_TORCH
from drypoint.ir import control, ops
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size

LOWERINGS: dict[str, Callable[..., Any]] = {}
Operand = Value | Number


class NotNative(Exception):
    """This use of the operator is left to torch."""


class Updates(NamedTuple):
    """The results of an operator that also changes some arguments, and the new `values` of those."""

    results: Any
    values: list[Value]


def lowers(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except TypeError:
                try:
                    inspect.signature(function).bind(*args, **kwargs)
                except TypeError:
                    raise NotNative from None  # an overload that the lowering does not know
                raise

        LOWERINGS.update(dict.fromkeys(names.split(), checked))
        return function

    return register


def only_if(condition: object) -> None:
    if not condition:
        raise NotNative


def default_float() -> DType:
    return FROM_TORCH[torch.get_default_dtype()]


def _category(dtype: DType) -> int:
    return {"b": 0, "u": 1, "i": 1}.get(dtype.kind, 2)


def dtype_of(x: Operand) -> DType:
    if isinstance(x, Value):
        return x.dtype
    return DType.bool if isinstance(x, bool) else default_float() if isinstance(x, float) else DType.i64


def result_type(*operands: Operand) -> DType:
    """Tensors with axes decide; tensors without, and then Python's numbers, count only if of a higher category."""
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        tiers[(0 if x.rank else 1) if isinstance(x, Value) else 2].append(dtype_of(x))
    return max((common_type(tier) for tier in tiers if tier), key=_category)


def common_type(dtypes: Sequence[DType]) -> DType:
    found = functools.reduce(torch.promote_types, [TO_TORCH[dtype] for dtype in dtypes])
    only_if(found in FROM_TORCH)
    return FROM_TORCH[found]


def floating(dtype: DType) -> DType:
    return dtype if _category(dtype) == 2 else default_float()


def to(x: Operand, dtype: DType) -> Value:
    if not isinstance(x, Value):
        return full((), x, dtype)
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def promote(*operands: Operand) -> list[Value]:
    dtype = result_type(*operands)
    return [to(x, dtype) for x in operands]


def full(shape: Sequence[Size], number: Number, dtype: DType) -> Value:
    only_if(dtype.kind not in "xh")
    return ops.full(value=dtype.convert(number), shape=tuple(shape), dtype=dtype)


def count(size: Size, dtype: DType) -> Value:
    """A size as a scalar."""
    return full((), size, dtype) if isinstance(size, int) else ops.full(value=size, shape=(), dtype=dtype)


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=tuple(shape))


def expand(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else ops.expand(x, shape=tuple(shape))


def narrow(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    return ops.slice_(x, axis=axis, start=start, size=size, step=step)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, placed to broadcast along `axis` of a tensor of `rank`."""
    return reshape(x, [*x.shape, *[1] * (rank - axis - 1)])


def positions(shape: Sequence[Size], axis: int) -> Value:
    return along(ops.iota(size=shape[axis]), axis, len(shape))


def insist(condition: Value, message: str) -> None:
    """Eager raises unless `condition` holds everywhere."""
    every = ops.reduce(condition, combine="minimum", axes=tuple(range(condition.rank)))
    control.check(reshape(every, ()), error=True, message=message)
