"""Pointwise arithmetic, with torch's promotion of operands."""

import math
import sys
from typing import Any

import torch

from drypoint.host.dtypes import TO_TORCH
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import FLOATS, HALVES, INTEGERS, DType
from drypoint.ir.graph import OPS, Value, broadcast
from drypoint.ir.pointwise import Pointwise, where
from drypoint.ir.sizes import Sym
from drypoint.lowering.assumptions import assume_at_most
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    expand,
    filling,
    floating,
    full,
    insist,
    known,
    promote,
    promote_to_float,
    refit,
    reshape,
    result_type,
    scaled,
    to,
    widened,
)
from drypoint.lowering.registry import declare, lowers, only_if

_MAX_MULTIPLIED_POWER = 8
_MAX_SCALING = 2100  # a larger power of two takes every double to zero or to infinity
_EUCLID_STEPS_PER_BYTE = 12  # consecutive Fibonacci numbers take 1.44 steps a bit


def apply(op: Pointwise, *operands: Operand) -> Value:
    only_if(len(operands) == op.arity)
    dtype = result_type(*operands)
    values = [to(x, floating(dtype) if op.dtypes == FLOATS else dtype) for x in operands]
    if op in (pw.quotient, pw.fmod, pw.remainder, pw.floor_divide) and dtype in INTEGERS:
        divisor = (
            values[1] if isinstance(operands[1], int) else expand(values[1], broadcast(*(x.shape for x in values)))
        )
        insist(pw.ne(divisor, 0), "an integer is divided by zero")
    # A number is rounded to a half float before it is compared with one.
    return op(*map(widened, values)) if op.predicate else op(*values)


for _op in OPS.values():
    if isinstance(_op, Pointwise):
        lowers(" ".join(_op.aten))(lambda *operands, _op=_op: apply(_op, *operands))

declare("add sub rsub", rounds=(0, 1, 2, "alpha"))
declare("remainder fmod pow xlogy special_xlog1py atan2 hypot logaddexp", rounds=(0, 1))
declare("bucketize mul div floor_divide", rounds=(0,))
declare("searchsorted isin hardshrink logit", rounds=(1,))
declare("hardshrink_backward", rounds=(2,))
declare(
    "addbmm _adaptive_avg_pool3d ldexp linalg_cross mvlgamma prod"
    " binary_cross_entropy_with_logits mse_loss soft_margin_loss soft_margin_loss_backward",
    rounds_midway=frozenset({DType.f16}),
)
declare("fractional_max_pool2d fractional_max_pool3d histc", rounds_midway=HALVES)
declare("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward", rounds_midway=HALVES)
declare("nextafter", widens=False)


@lowers("add")
def _add(a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    x, y = promote(a, b)
    return x + scaled(y, alpha)


@lowers("sub")
def _sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    x, y = promote(a, b)
    return x - scaled(y, alpha)


lowers("rsub")(lambda a, b, alpha=1: _sub(b, a, alpha))
lowers("_add_relu")(lambda a, b, alpha=1: pw.relu(_add(a, b, alpha)))


@lowers("div")
def _div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return apply(pw.floor_divide, a, b)
    if rounding_mode and result_type(a, b) in INTEGERS:
        return apply(pw.quotient, a, b)
    return pw.trunc(apply(pw.div, a, b)) if rounding_mode else apply(pw.div, a, b)


def _multiplied(x: Value, times: int) -> Value:
    if times < 2:
        return x if times else full(x.shape, 1, x.dtype)
    root = _multiplied(x, times // 2)
    return root * root * x if times % 2 else root * root


def _integer_power(x: Value, y: Value) -> Value:
    def square(bit: Value, result: Value, base: Value, exponent: Value) -> list[Value]:
        return [where(pw.ne((exponent >> to(bit, exponent.dtype)) & 1, 0), result * base, result), base * base]

    ones = full(broadcast(x.shape, y.shape), 1, x.dtype)
    result, _ = repeat(8 * x.dtype.itemsize, square, [ones, x], [y])
    return where((y < 0) & pw.ne(pw.absolute(x), 1), 0, result)


@lowers("pow")
def power(base: Operand, exponent: Operand) -> Value:
    x, y = promote(base, exponent)
    if x.dtype in INTEGERS:
        if isinstance(exponent, Sym):
            assume_at_most(0, exponent)
        elif not isinstance(exponent, Value):
            return _multiplied(x, known(exponent))
        return _integer_power(x, y)
    if isinstance(exponent, Value | Sym):
        return pw.power(x, y)
    if not isinstance(exponent, int | float):  # eager takes a square root where it can, and that differs at -inf
        return where(pw.eq(pw.absolute(y), 0.5) & pw.eq(x, -math.inf), math.nan, pw.power(x, y))
    if abs(exponent) == 0.5:
        return pw.sqrt(x) if exponent > 0 else pw.rsqrt(x)
    if exponent not in range(-2, _MAX_MULTIPLIED_POWER + 1):
        return pw.power(x, y)
    result = _multiplied(x, abs(int(exponent)))
    return result if exponent >= 0 else 1 / result


@lowers("clamp")
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    dtype = result_type(x, *(bound for bound in (low, high) if bound is not None))
    x = to(x, dtype) if low is None else pw.maximum(to(x, dtype), to(low, dtype))
    return x if high is None else pw.minimum(x, to(high, dtype))


@lowers("round")
def _round(x: Value, decimals: int = 0) -> Value:
    places = known(decimals)
    if places == 0:
        return pw.round_even(x)
    return pw.round_even(x * 10**places) / 10**places if places > 0 else pw.round_even(x / 10**-places) * 10**-places


lowers("where")(lambda condition, a, b: where(to(condition, DType.bool), *promote(a, b)))
lowers("isposinf")(lambda x: pw.isinf(x) & (x > 0))
lowers("isneginf")(lambda x: pw.isinf(x) & (x < 0))
lowers("deg2rad")(lambda x: to(x, floating(x.dtype)) * (math.pi / 180))
lowers("rad2deg")(lambda x: to(x, floating(x.dtype)) * (180 / math.pi))


@lowers("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return to(where(mask, widened(filling(value, x.dtype)), widened(x)), x.dtype)


@lowers("addcmul")
def _addcmul(x: Value, a: Value, b: Value, value: Scalar = 1) -> Value:
    x, a, b = promote(x, a, b)
    return x + scaled(a, value) * b


@lowers("addcdiv")
def _addcdiv(x: Value, a: Value, b: Value, value: Scalar = 1) -> Value:
    x, a, b = promote(x, a, b)
    return x + scaled(a, value) / b


@lowers("lerp")
def _lerp(start: Value, end: Value, weight: Operand) -> Value:
    start, end, t = promote(start, end, weight)
    near = pw.absolute(t) < 0.5
    return pw.fma(where(near, t, t - 1), end - start, where(near, start, end))


@lowers("_to_copy clone")
def _to_copy(x: Value, dtype: DType | None = None, **placement: Any) -> Value:
    """Strides are the recorder's business, and it refuses other devices and layouts."""
    return to(x, dtype or x.dtype)


def broadcast_into(value: Value, shape: Any) -> Value:
    """As an assignment broadcasts: it also drops leading axes of size 1."""
    return expand(reshape(value, value.shape[max(0, value.rank - len(shape)) :]), shape)


lowers("copy")(lambda x, source, non_blocking=False: broadcast_into(to(source, x.dtype), x.shape))


@lowers("nan_to_num")
def _nan_to_num(x: Value, nan: Any = None, high: Any = None, low: Any = None) -> Value:
    if x.dtype.kind not in "fh":
        return x
    limit, y = torch.finfo(TO_TORCH[x.dtype]).max, widened(x)
    finite = where(pw.eq(y, math.inf), limit if high is None else high, y)
    finite = where(pw.eq(y, -math.inf), -limit if low is None else low, finite)
    return to(where(pw.isnan(y), 0 if nan is None else nan, finite), x.dtype)


@lowers("ldexp")
def _ldexp(x: Value, exponent: Value) -> Value:
    dtype = floating(result_type(x, exponent))
    if exponent.dtype.kind in "fh" or x.dtype.kind not in "fh":
        return to(x, dtype) * pw.power(2, to(exponent, dtype))
    # A whole exponent scales exactly, even if its own power of two is out of range.
    whole = clamp(to(exponent, DType.f64), -_MAX_SCALING, _MAX_SCALING)
    third = pw.trunc(whole / 3)
    return to(to(x, DType.f64) * pw.power(2, third) * pw.power(2, third) * pw.power(2, whole - 2 * third), dtype)


@lowers("frexp")
def split_exponent(x: Value) -> list[Value]:
    size = pw.absolute(to(x, DType.f64))
    guess = pw.floor(pw.log(size) / math.log(2))  # it may be one off
    exponent = guess + to(size >= pw.power(2, guess), size.dtype) + to(size >= pw.power(2, guess + 1), size.dtype)
    exponent = to(where((size > 0) & (size < math.inf), exponent, 0), DType.i32)
    mantissa = _ldexp(x, -exponent)
    if sys.platform == "win32":  # C leaves the exponent of an infinity or a NaN open, and eager gives its library's
        exponent = where(size < math.inf, exponent, -1)
    return [mantissa, exponent]


@lowers("heaviside")
def _heaviside(x: Value, at_zero: Value) -> Value:
    return where(pw.eq(x, 0), at_zero, to(x > 0, x.dtype))


@lowers("angle")
def _angle(x: Value) -> Value:
    (x,) = promote_to_float(x)
    return where(pw.isnan(x), x, to(x < 0, x.dtype) * math.pi)


@lowers("sinc")
def _sinc(x: Value) -> Value:
    (x,) = promote_to_float(x)
    return where(pw.eq(x, 0), 1, pw.sin(x * math.pi) / (x * math.pi))


@lowers("logit")
def _logit(x: Value, eps: Any = None) -> Value:
    (x,) = promote_to_float(x)
    if eps is not None and (margin := known(eps)) >= 0:
        x = where(x < margin, margin, pw.minimum(x, 1 - x.literal(margin)))
    return pw.log(x / (1 - x))


@lowers("special_entr")
def _entropy(x: Value) -> Value:
    (x,) = promote_to_float(x)
    return where(x < 0, -math.inf, where(pw.eq(x, 0), 0, -x * pw.log(x)))


def _times_logarithm(logarithm: Pointwise, a: Operand, b: Operand) -> Value:
    x, y = promote_to_float(a, b)
    return where(pw.eq(x, 0) & ~pw.isnan(y), 0, x * logarithm(y))


lowers("xlogy")(lambda a, b: _times_logarithm(pw.log, a, b))
lowers("special_xlog1py")(lambda a, b: _times_logarithm(pw.log1p, a, b))


@lowers("logaddexp")
def log_add_exp(a: Value, b: Value, base: float = math.e) -> Value:
    a, b = promote_to_float(a, b)
    rest = pw.log1p(pw.exp(pw.absolute(a - b) * -math.log(base))) / math.log(base)
    return where(pw.isinf(a) & pw.eq(a, b), a, pw.maximum(a, b) + rest)


lowers("logaddexp2")(lambda a, b: log_add_exp(a, b, 2))


@lowers("gcd")
def _gcd(a: Value, b: Value) -> Value:
    def divide(_: Value, x: Value, y: Value) -> list[Value]:
        return [where(pw.eq(y, 0), x, y), where(pw.eq(y, 0), 0, pw.fmod(x, y))]

    pair = [expand(pw.absolute(x), broadcast(a.shape, b.shape)) for x in promote(a, b)]
    return repeat(_EUCLID_STEPS_PER_BYTE * pair[0].dtype.itemsize + 2, divide, pair)[0]


@lowers("lcm")
def _lcm(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    common = _gcd(a, b)
    return where(pw.eq(common, 0), 0, pw.absolute(pw.quotient(a, common) * b))


@lowers("_assert_async")
def _assert(x: Value, message: str = "") -> list[Value]:
    insist(to(refit(x, ()), DType.bool), message or "an assertion on a tensor fails")
    return []
