"""Reductions, scans, softmax and the norms. They are spelled out in full; fusion makes each one kernel again."""

import math
from collections.abc import Sequence
from typing import Any

from drypoint.capture.lowering.elementwise import apply
from drypoint.capture.lowering.table import (
    Updates,
    along,
    axis_of,
    count,
    full,
    lowers,
    only_if,
    positions,
    reshape,
    to,
)
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import BITS, DType, Number
from drypoint.ir.graph import Value
from drypoint.ir.sizes import product
from drypoint.ir.strides import pick

Dims = int | Sequence[int] | None
Axes = tuple[int, ...]


def _axes(x: Value, dims: Dims) -> Axes:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(axis_of(x, dim) for dim in dims)) if x.rank else ()


def _dropped(x: Value, axes: Axes, keepdim: bool) -> Value:
    return x if keepdim else reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def reduced(x: Value, combine: str, dims: Dims = None, keepdim: bool = False) -> Value:
    return _dropped(ops.reduce(x, combine=combine, axes=_axes(x, dims)), _axes(x, dims), keepdim)


def _widened(x: Value, dtype: DType | None) -> Value:
    return to(x, dtype or (DType.i64 if x.dtype in BITS else x.dtype))


lowers("sum")(lambda x, dim=None, keepdim=False, dtype=None: reduced(_widened(x, dtype), "add", dim, keepdim))
lowers("prod")(lambda x, dim=None, keepdim=False, dtype=None: reduced(_widened(x, dtype), "mul", dim, keepdim))
lowers("amax")(lambda x, dim=None, keepdim=False: reduced(x, "maximum", dim, keepdim))
lowers("amin")(lambda x, dim=None, keepdim=False: reduced(x, "minimum", dim, keepdim))


def _logical(x: Value, combine: str, dim: Dims, keepdim: bool) -> Value:
    result = to(x, DType.bool) if dim == [] else reduced(to(x, DType.bool), combine, dim, keepdim)
    return to(result, DType.u8) if x.dtype is DType.u8 else result


lowers("any")(lambda x, dim=None, keepdim=False: _logical(x, "maximum", dim, keepdim))
lowers("all")(lambda x, dim=None, keepdim=False: _logical(x, "minimum", dim, keepdim))


@lowers("mean")
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    x = to(x, dtype or x.dtype)
    return reduced(x, "add", dim, keepdim) / count(product(pick(x.shape, _axes(x, dim))), x.dtype)


def _extreme(x: Value, combine: str, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """The extreme value, and the first position that has it."""
    best = reduced(x, combine, dim, keepdim=True)
    index = positions(x.shape, axis_of(x, dim)) if x.rank else full((), 0, DType.i64)
    found = pw.where(pw.eq(x, best) | pw.isnan(x), index, DType.i64.limits[1])
    return _dropped(best, _axes(x, dim), keepdim), reduced(found, "minimum", dim, keepdim)


def _extremes(name: str, op: pw.Pointwise) -> None:
    @lowers(name)
    def value(x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Value):
            return apply(op, x, dim)
        return reduced(x, op.name) if dim is None else _extreme(x, op.name, dim, keepdim)

    @lowers(f"arg{name}")
    def position(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is not None:
            return _extreme(x, op.name, dim, keepdim)[1]
        return reshape(_extreme(reshape(x, [product(x.shape)]), op.name, 0, False)[1], [1] * x.rank * keepdim)


_extremes("max", pw.maximum)
_extremes("min", pw.minimum)


def _scan(x: Value, combine: str, dim: int) -> Value:
    return ops.scan(x, combine=combine, axis=axis_of(x, dim)) if x.rank else x


lowers("cumsum")(lambda x, dim, dtype=None: _scan(_widened(x, dtype), "add", dim))
lowers("cumprod")(lambda x, dim, dtype=None: _scan(_widened(x, dtype), "mul", dim))


@lowers("var_mean")
def _var_mean(x: Value, dim: Dims = None, *, correction: Number | None = None, keepdim: bool = False) -> list[Value]:
    axes, centre = _axes(x, dim), mean(x, dim, keepdim=True)
    freedom = pw.relu(count(product(pick(x.shape, axes)), x.dtype) - (1 if correction is None else correction))
    return [reduced((x - centre) * (x - centre), "add", dim, keepdim) / freedom, _dropped(centre, axes, keepdim)]


lowers("var")(
    lambda x, dim=None, *, correction=None, keepdim=False: _var_mean(x, dim, correction=correction, keepdim=keepdim)[0]
)
lowers("std")(
    lambda x, dim=None, *, correction=None, keepdim=False: pw.sqrt(
        _var_mean(x, dim, correction=correction, keepdim=keepdim)[0]
    )
)


@lowers("linalg_vector_norm")
def _norm(x: Value, order: Number = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    size = pw.absolute(to(x, dtype or x.dtype))
    only_if(0 not in x.shape)
    if all(x.shape[axis] == 1 for axis in _axes(x, dim)) and order != 0:
        return _dropped(size, _axes(x, dim), keepdim)
    if math.isinf(order):
        return reduced(size, "maximum" if order > 0 else "minimum", dim, keepdim)
    if order in (0, 1):
        return reduced(size if order else to(pw.ne(size, 0), size.dtype), "add", dim, keepdim)
    if order == 2:
        return pw.sqrt(reduced(size * size, "add", dim, keepdim))
    return pw.power(reduced(pw.power(size, order), "add", dim, keepdim), 1 / order)


@lowers("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    weights = pw.exp(x - reduced(x, "maximum", dim, keepdim=True))
    return weights * (1 / reduced(weights, "add", dim, keepdim=True))


@lowers("_safe_softmax")
def _safe_softmax(x: Value, dim: int, dtype: DType | None = None) -> Value:
    x = to(x, dtype or x.dtype)
    return pw.where(pw.eq(reduced(x, "maximum", dim, keepdim=True), -math.inf), 0, softmax(x, dim))


@lowers("_log_softmax")
def _log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    shifted = x - reduced(x, "maximum", dim, keepdim=True)
    return shifted - pw.log(reduced(pw.exp(shifted), "add", dim, keepdim=True))


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    only_if(0 not in x.shape)
    variance, centre = _var_mean(x, axes, correction=0, keepdim=True)
    return centre, variance


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@lowers("native_layer_norm")
def _layer_norm(x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    centre, variance = _moments(x, range(x.rank - len(shape), x.rank))
    scale = pw.rsqrt(variance + eps)
    return [_affine((x - centre) * scale, weight, bias), centre, scale]


def _per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [vector and along(vector, 1, x.rank) for vector in vectors]


@lowers("native_group_norm")
def _group_norm(x: Value, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float) -> Any:
    grouped = reshape(x, (batch, groups, channels // groups, area))
    centre, variance = _moments(grouped, (2, 3))
    scale = pw.rsqrt(variance + eps)
    result = _affine(reshape((grouped - centre) * scale, x.shape), *_per_channel(x, weight, bias))
    return result, reshape(centre, (batch, groups)), reshape(scale, (batch, groups))


@lowers("native_batch_norm")
def _batch_norm(
    x: Value, weight: Any, bias: Any, old_mean: Any, old_variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        scale = _affine(pw.rsqrt(old_variance + eps), weight, None)
        nothing = full((0,), 0, x.dtype)
        return _affine(x, *_per_channel(x, scale, _affine(-old_mean * scale, None, bias))), nothing, nothing
    centre, variance = (reshape(moment, x.shape[1:2]) for moment in _moments(x, (0, *range(2, x.rank))))
    inverse, size = pw.rsqrt(variance + eps), count(product(x.shape) // x.shape[1], x.dtype)
    shift, scale, offset = _per_channel(x, centre, _affine(inverse, weight, None), bias)
    running = [(old_mean, centre), (old_variance, variance * (size / (size - 1)))]
    updates = [new * momentum + old * (1 - momentum) for old, new in running if old is not None]
    return Updates([_affine(x - shift, scale, offset), centre, inverse], updates)
