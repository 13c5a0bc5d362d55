"""Pointwise operators, casts and fills."""

import math
from typing import Any

from drypoint.capture.lowering.table import (
    Operand,
    default_float,
    dtype_of,
    expand,
    floating,
    full,
    insist,
    lowers,
    only_if,
    promote,
    reshape,
    result_type,
    to,
)
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import FLOATS, INTEGERS, DType, Number
from drypoint.ir.graph import OPS, Value
from drypoint.ir.pointwise import Pointwise, where

_MAX_MULTIPLIED_POWER = 8


def apply(op: Pointwise, *operands: Operand) -> Value:
    only_if(len(operands) == op.arity)
    dtype = result_type(*operands)
    values = [to(x, floating(dtype) if op.dtypes == FLOATS else dtype) for x in operands]
    if op in (pw.quotient, pw.fmod, pw.remainder, pw.floor_divide) and dtype in INTEGERS:
        insist(pw.ne(values[1], 0), "an integer is divided by zero")
    return op(*values)


for _op in OPS.values():
    if isinstance(_op, Pointwise):
        lowers(" ".join(_op.aten))(lambda *operands, _op=_op: apply(_op, *operands))


def _scaled(x: Value, factor: Number) -> Value:
    return x if factor == 1 else x * factor


@lowers("add")
def _add(a: Operand, b: Operand, alpha: Number = 1) -> Value:
    x, y = promote(a, b)
    return x + _scaled(y, alpha)


@lowers("sub")
def _sub(a: Operand, b: Operand, alpha: Number = 1) -> Value:
    x, y = promote(a, b)
    return x - _scaled(y, alpha)


lowers("rsub")(lambda a, b, alpha=1: _sub(b, a, alpha))


@lowers("div")
def _div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return apply(pw.floor_divide, a, b)
    if rounding_mode and result_type(a, b) in INTEGERS:
        return apply(pw.quotient, a, b)
    return pw.trunc(apply(pw.div, a, b)) if rounding_mode else apply(pw.div, a, b)


@lowers("pow")
def _pow(base: Operand, exponent: Operand) -> Value:
    x, y = promote(base, exponent)
    if isinstance(exponent, Value):
        return pw.power(x, y)
    if abs(exponent) == 0.5:
        return pw.sqrt(x) if exponent > 0 else pw.rsqrt(x)
    if exponent not in range(-2, _MAX_MULTIPLIED_POWER + 1):
        return pw.power(x, y)
    result = full(x.shape, 1, x.dtype)
    for _ in range(abs(int(exponent))):
        result = result * x
    return result if exponent >= 0 else 1 / result


@lowers("clamp")
def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    dtype = result_type(x, *(bound for bound in (low, high) if bound is not None))
    x = to(x, dtype) if low is None else pw.maximum(to(x, dtype), to(low, dtype))
    return x if high is None else pw.minimum(x, to(high, dtype))


lowers("hardtanh")(lambda x, low=-1, high=1: _clamp(x, low, high))
lowers("where")(lambda condition, a, b: where(to(condition, DType.bool), *promote(a, b)))
lowers("masked_fill")(lambda x, mask, value: where(mask, to(value, x.dtype), x))
lowers("gelu")(lambda x, approximate="none": pw.gelu_tanh(x) if approximate == "tanh" else pw.gelu(x))
lowers("leaky_relu")(lambda x, slope=0.01: pw.leaky_relu(x, slope))
lowers("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
lowers("isposinf")(lambda x: pw.isinf(x) & (x > 0))
lowers("isneginf")(lambda x: pw.isinf(x) & (x < 0))


@lowers("elu")
def _elu(x: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    return where(x > 0, x * scale, pw.expm1(x * input_scale) * (alpha * scale))


@lowers("softplus")
def _softplus(x: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    return where(x * beta > threshold, x, pw.log1p(pw.exp(x * beta)) / beta)


@lowers("addcmul")
def _addcmul(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    x, a, b = promote(x, a, b)
    return x + _scaled(a, value) * b


@lowers("addcdiv")
def _addcdiv(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    x, a, b = promote(x, a, b)
    return x + _scaled(a, value) / b


@lowers("lerp")
def _lerp(start: Value, end: Value, weight: Operand) -> Value:
    start, end, t = promote(start, end, weight)
    return where(pw.absolute(t) < 0.5, pw.fma(t, end - start, start), pw.fma(t - 1, end - start, end))


@lowers("_to_copy clone")
def _to_copy(x: Value, dtype: DType | None = None, **placement: Any) -> Value:
    """Strides are the recorder's business, and it refuses other devices and layouts."""
    return to(x, dtype or x.dtype)


@lowers("copy fill")
def _copy(x: Value, source: Operand, non_blocking: bool = False) -> Value:
    value = to(source, x.dtype)
    return expand(reshape(value, value.shape[max(0, value.rank - x.rank) :]), x.shape)


lowers("zero")(lambda x: full(x.shape, 0, x.dtype))
lowers("full")(lambda shape, value, dtype=None, **_: full(shape, value, dtype or dtype_of(value)))
lowers("full_like")(lambda x, value, dtype=None, **_: full(x.shape, value, dtype or x.dtype))
lowers("new_full")(lambda x, shape, value, dtype=None, **_: full(shape, value, dtype or x.dtype))
lowers("scalar_tensor")(lambda value, dtype=None, **_: full((), value, dtype or default_float()))


def _factories(names: str, value: int) -> None:
    for name in names.split():
        lowers(name)(lambda shape, *order, dtype=None, **_: full(shape, value, dtype or default_float()))
        lowers(f"{name}_like")(lambda x, dtype=None, **_: full(x.shape, value, dtype or x.dtype))
        lowers(f"new_{name}")(lambda x, shape, *order, dtype=None, **_: full(shape, value, dtype or x.dtype))


_factories("zeros empty empty_strided empty_permuted", 0)
_factories("ones", 1)


@lowers("arange")
def _arange(*bounds: Number, dtype: DType | None = None, **_: Any) -> Value:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = dtype or result_type(0, *bounds)
    only_if(dtype in FLOATS or not any(isinstance(bound, float) for bound in bounds))
    steps = ops.iota(size=math.ceil((end - start) / step) if dtype in FLOATS else -int((start - end) // step))
    return to((to(steps, DType.f64) if dtype in FLOATS else steps) * step + start, dtype)
