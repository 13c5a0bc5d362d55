"""Vectorised float32 functions, within a few units in the last place.

Coefficients are lowest power first, from minimax fits of the relative error over the stated ranges. A clamp is
written so that NaN fails its comparison and passes through.
"""

import math
from collections.abc import Callable, Sequence

from drypoint.codegen.builder import Reg
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.pointwise import Pointwise, fma, where

_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXP = (0.499999934, 0.166665205, 0.0416683899, 0.00836873557, 0.00138145598)
# (log(1 + m) - m) / m**2 for sqrt(1/2) <= 1 + m <= sqrt(2)
_LOG = (
    -0.499999883,
    0.333333257,
    -0.25001583,
    0.200019741,
    -0.166090823,
    0.141818229,
    -0.132429875,
    0.12904446,
    -0.0762179372,
)
# f(x) / x as a ratio of polynomials in x**2, up to the limit beyond which f rounds to 1
_TANH = (
    (0.999999979, 0.133810267, 0.00349558937, 2.06091019e-05, 1.33546869e-08),
    (1, 0.467143423, 0.0258769869, 0.000328563681, 7.77656909e-07),
    9.0,
)
_ERF = (
    (1.12837915, 0.190407014, 0.0527488015, 0.00376564207, 0.000284883574, 2.05008677e-06),
    (1, 0.502076563, 0.114109343, 0.0149692666, 0.00116254213, 3.80917542e-05),
    3.92,
)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.literal(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Reg, low: float, high: float) -> Reg:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _split_exp(x: Reg) -> tuple[Reg, Reg]:
    """`exp(x)` as a mantissa near 1, and an integer whose low bits are the exponent."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return _polynomial(r, (1, 1, *_EXP)), rounded.convert("bitcast", DType.i32)


def _two_to(exponent: Reg) -> Reg:
    return (exponent + 127).shifted("shl", 23).convert("bitcast", DType.f32)


def _exp(x: Reg) -> Reg:
    mantissa, exponent = _split_exp(_clamp(x, -104, 89))
    half = exponent.shifted("ashr", 1)  # two factors reach subnormals and infinity; one cannot
    return mantissa * _two_to(half) * _two_to(exponent - half)


def exp_of_nonpositive(x: Reg) -> Reg:
    """A cheaper `exp` for the weights of a softmax: a result that would be subnormal is zero."""
    if x.dtype is not DType.f32:
        return pw.exp(x)
    mantissa, exponent = _split_exp(x)
    return where(x < -87, 0, mantissa * _two_to(exponent))


def _log(x: Reg) -> Reg:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).convert("bitcast", DType.i32)
    exponent = (bits - 0x3F3504F3).shifted("ashr", 23)  # the bits of sqrt(1/2)
    m = (bits - exponent.shifted("shl", 23)).convert("bitcast", DType.f32) - 1
    n = exponent.convert("sitofp", DType.f32) - where(subnormal, 23, x.literal(0))
    result = fma(n, _LN2_HIGH, m + fma(n, _LN2_LOW, m * m * _polynomial(m, _LOG)))
    special = where(pw.eq(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def _sigmoidal(above: Sequence[float], below: Sequence[float], limit: float) -> Callable[[Reg], Reg]:
    """An odd function that rises to exactly 1."""

    def function(x: Reg) -> Reg:
        # Past the limit the ratio is held and x is not, so the product overshoots and the clamp gives 1.
        square = x * x
        square = where(square > limit * limit, limit * limit, square)
        return _clamp(x * (_polynomial(square, above) / _polynomial(square, below)), -1, 1)

    return function


FLOAT32: dict[Pointwise, Callable[[Reg], Reg]] = {
    pw.exp: _exp,
    pw.log: _log,
    pw.tanh: _sigmoidal(*_TANH),
    pw.erf: _sigmoidal(*_ERF),
}
