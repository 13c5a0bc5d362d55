"""Vectorised functions, within a few units in the last place. Those that are not here come from the C library.

Coefficients are lowest power first: Taylor's, or from minimax fits of the relative error over the stated ranges. A
clamp is written so that NaN fails its comparison and passes through.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from drypoint.codegen.llvm.builder import Reg
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS, Op
from drypoint.ir.pointwise import fma, where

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
# erfc(x) * exp(x**2) / t in powers of t - 1/2, where t = 2 / (2 + x), up to the limit beyond which erfc rounds to 0
_ERFC = (
    *(0.510791354, 0.687160695, 0.558943536, 0.145767316, -0.172045665, -0.103618812),
    *(0.0980053706, 0.0532985082, -0.0758955916, -0.0121674187, 0.0357873125),
)
_ERFC_LIMIT = 10.1
_ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)]  # (sin(r) - r) / r**3 for |r| <= pi / 2
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(1, 9)]  # (atan(t) - t) / t**3 for |t| <= tan(pi / 8)
_AREA_TANGENT = [2 / (2 * k + 1) for k in range(1, 11)]  # 2 * (atanh(s) - s) / s**3 for |s| <= 0.18
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10  # the first times an integer under 2**20 is exact
_PI_IN_THREE = (_PI_HIGH, 1.2154201012607932e-10, 4.044532497591901e-21)  # and so is the second of these
_SINE_OF_DOUBLE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)]


class _Format(NamedTuple):
    integer: DType  # of the same size
    digits: int  # after the point
    bias: int
    exponents: tuple[int, int]  # beyond which `exp` is zero or infinite
    ln2: tuple[float, float]  # a sum: the first has few bits, so that its product with an exponent is exact
    exp: Sequence[float]


_FORMATS = {
    DType.f32: _Format(DType.i32, 23, 127, (-104, 89), (355 / 512, math.log(2) - 355 / 512), _EXP),
    DType.f64: _Format(
        DType.i64,
        52,
        1023,
        (-746, 710),
        (0.6931471803691238, 1.9082149292705877e-10),
        [1 / math.factorial(k) for k in range(2, 14)],
    ),
}


class Partial(NamedTuple):
    """A `value` that holds only in the lanes that are `valid`. The C library works out the others."""

    value: Reg
    valid: Reg


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.literal(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Reg, low: float, high: float) -> Reg:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _split_exp(x: Reg) -> tuple[Reg, Reg]:
    """`x` as a remainder near 0 and a multiple of ln(2), which is in the low bits of an integer."""
    form = _FORMATS[x.dtype]
    rounder = 1.5 * 2**form.digits  # adding it leaves the nearest integer in the low bits
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    return fma(n, -form.ln2[1], fma(n, -form.ln2[0], x)), rounded.convert("bitcast", form.integer)


def _two_to(exponent: Reg, dtype: DType) -> Reg:
    return (exponent + _FORMATS[dtype].bias).shifted("shl", _FORMATS[dtype].digits).convert("bitcast", dtype)


def _exp(x: Reg) -> Reg:
    return _scaled_exp(*_split_exp(_clamp(x, *_FORMATS[x.dtype].exponents)))


def _exp2(x: Reg) -> Reg:
    form = _FORMATS[x.dtype]
    x, rounder = _clamp(x, *(end / math.log(2) for end in form.exponents)), 1.5 * 2**form.digits
    rounded = x + rounder
    return _scaled_exp((x - (rounded - rounder)) * math.log(2), rounded.convert("bitcast", form.integer))


def _scaled_exp(rest: Reg, exponent: Reg) -> Reg:
    """`exp(rest)` times a power of two, both as `_split_exp` gives them."""
    half = exponent.shifted("ashr", 1)  # two factors reach subnormals and infinity; one cannot
    mantissa = _polynomial(rest, (1, 1, *_FORMATS[rest.dtype].exp))
    return mantissa * _two_to(half, rest.dtype) * _two_to(exponent - half, rest.dtype)


def exp_of_nonpositive(x: Reg) -> Reg:
    """A cheaper `exp` for the weights of a softmax: a result under 8e-39 is zero."""
    if x.dtype is not DType.f32:
        return pw.exp(x)
    # One constant is enough to split it: what that loses grows with `-x`, but the weight shrinks far faster.
    x = where(x < -88, -88, x)  # there the power of two has no bits left
    rounded = fma(x, 1 / math.log(2), _ROUNDER + 127)
    rest = fma(rounded - (_ROUNDER + 127), -math.log(2), x)
    return _polynomial(rest, (1, 1, *_EXP)) * _as_exponent(rounded)


def _as_exponent(rounded: Reg) -> Reg:
    """The float32 whose biased exponent is the integer in the low bits of `rounded`."""
    return rounded.convert("bitcast", DType.i32).shifted("shl", 23).convert("bitcast", DType.f32)


def _logistic_divisor(x: Reg) -> Reg:
    """`1 + exp(-x)` in float32. Beside 1, no subnormal number counts, so one power of two reaches all that do."""
    x, (high, low) = _clamp(x, -89, 86), _FORMATS[DType.f32].ln2
    rounded = fma(x, -1 / math.log(2), _ROUNDER + 126)
    n = rounded - (_ROUNDER + 126)
    rest = fma(n, low, fma(n, high, x))  # negated
    twice = _polynomial(rest, [2 * (-1) ** power * c for power, c in enumerate((1, 1, *_EXP))])
    return fma(twice, _as_exponent(rounded), 1)


def _expm1(x: Reg) -> Reg:
    rest, exponent = _split_exp(_clamp(x, -40, _FORMATS[x.dtype].exponents[1]))
    excess, half = fma(rest * rest, _polynomial(rest, _FORMATS[x.dtype].exp), rest), _two_to(exponent - 1, x.dtype)
    return where(pw.absolute(x) < 2.0**-60, x, fma(excess, half, half - 0.5) * 2)


def _log(x: Reg, base: float = math.e) -> Reg:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(subnormal, x * 2.0**form.digits, x).convert("bitcast", form.integer)
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.digits)  # the bits of sqrt(1/2)
    exponent = (bits - root_half).shifted("ashr", form.digits)
    m = (bits - exponent.shifted("shl", form.digits)).convert("bitcast", x.dtype) - 1
    n = exponent.convert("sitofp", x.dtype) - where(subnormal, form.digits, x.literal(0))
    if x.dtype is DType.f32:
        rest = m * m * _polynomial(m, _LOG)
    else:  # log(1 + m) is 2 * atanh(s), and 2 * s is m - m * s
        s = m / (m + 2)
        rest = s * fma(s * s, _polynomial(s * s, _AREA_TANGENT), -m)
    if base == math.e:
        result = fma(n, form.ln2[0], m + fma(n, form.ln2[1], rest))
    else:  # rounded once at the end, so that a whole power of the base gives a whole number
        high = round(math.log(2, base) * 512) / 512
        result = fma(n, high, fma(n, math.log(2, base) - high, (m + rest) * (1 / math.log(base))))
    special = where(pw.eq(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def _log1p(x: Reg) -> Reg:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(pw.eq(rounded, 1), x, _log(rounded) + lost)


def _tanh_of_double(x: Reg) -> Reg:
    excess = _expm1(_clamp(2 * pw.absolute(x), 0, 40))
    return pw.copysign(excess / (excess + 2), x)


def _sinh(x: Reg) -> Partial:
    excess = _expm1(pw.absolute(x))
    value = pw.copysign((excess + excess / (excess + 1)) * 0.5, x)
    return Partial(value, pw.absolute(x) < _FORMATS[x.dtype].exponents[1] - 1)


def _cosh(x: Reg) -> Partial:
    grown = _exp(pw.absolute(x))
    return Partial(fma(grown, 0.5, 0.5 / grown), grown < math.inf)


def _asinh(x: Reg) -> Partial:
    square = x * x
    return Partial(pw.copysign(_log1p(pw.absolute(x) + square / (1 + pw.sqrt(square + 1))), x), square < math.inf)


def _acosh(x: Reg) -> Partial:
    square = (x - 1) * (x + 1)
    return Partial(_log1p(x - 1 + pw.sqrt(square)), (x >= 1) & (square < math.inf))


def _atanh(x: Reg) -> Reg:
    size = pw.absolute(x)
    return pw.copysign(_log1p(2 * size / (1 - size)) * 0.5, x)


def _erfc(x: Reg) -> Reg:
    size = _clamp(pw.absolute(x), 0, _ERFC_LIMIT)
    coarse, t = pw.round_even(size * 256) * (1 / 256), 2 / (2 + size)  # the square of `coarse` is exact
    correction = _polynomial((coarse - size) * (coarse + size), (1, 1, *_EXP))
    tail = _polynomial(t - 0.5, _ERFC) * t * correction * _exp(-coarse * coarse)
    return where(pw.eq(x, 0), 1, where(x < 0, 2 - tail, tail))


def _next_after(x: Reg, goal: Reg) -> Reg:
    bits = x.convert("bitcast", _FORMATS[x.dtype].integer)
    moved = where(pw.eq(x < goal, x > 0), bits + 1, bits - 1).convert("bitcast", x.dtype)
    least = pw.copysign(bits.literal(1).convert("bitcast", x.dtype), goal)
    return where(pw.isnan(x) | pw.isnan(goal), math.nan, where(pw.eq(x, goal), goal, where(pw.eq(x, 0), least, moved)))


def _sigmoidal(above: Sequence[float], below: Sequence[float], limit: float) -> Callable[[Reg], Reg]:
    """An odd function that rises to exactly 1."""

    def function(x: Reg) -> Reg:
        # Past the limit the ratio is held and x is not, so the product overshoots and the clamp gives 1.
        square = x * x
        square = where(square > limit * limit, limit * limit, square)
        return _clamp(x * (_polynomial(square, above) / _polynomial(square, below)), -1, 1)

    return function


def _wide(x: Reg) -> Reg:
    return x.convert("fpext", DType.f64)


def _narrow(x: Reg) -> Reg:
    return x.convert("fptrunc", DType.f32)


def _is_whole(x: Reg) -> Reg:
    return pw.eq(pw.trunc(x), x)


def _sine(x: Reg, shift: float) -> Partial:
    """The sine of `x + shift * pi`. The nearest multiple of pi is taken off in float64."""
    turns = pw.round_even(fma(x, 1 / math.pi, shift))
    multiple = _wide(turns - shift)
    rest = _narrow(fma(multiple, -_PI_LOW, fma(multiple, -_PI_HIGH, _wide(x))))
    rest = where(_is_whole(turns * 0.5), rest, -rest)
    value = _clamp(fma(rest * rest * rest, _polynomial(rest * rest, _SINE), rest), -1, 1)
    return Partial(value if shift else where(pw.eq(x, 0), x, value), pw.absolute(x) < 2.0**18)


def _sine_of_double(x: Reg, shift: float) -> Partial:
    """As `_sine`, with the multiple of pi taken off in three parts."""
    turns, rest = pw.round_even(fma(x, 1 / math.pi, shift)), x
    for part in _PI_IN_THREE:
        rest = fma(turns - shift, -part, rest)
    rest = where(_is_whole(turns * 0.5), rest, -rest)
    value = _clamp(fma(rest * rest * rest, _polynomial(rest * rest, _SINE_OF_DOUBLE), rest), -1, 1)
    return Partial(where(pw.eq(x, 0), 1 if shift else x, value), pw.absolute(x) < 2.0**18)


def _tangent(x: Reg) -> Partial:
    sine = _sine(x, 0)
    return Partial(sine.value / _sine(x, 0.5).value, sine.valid)


def _arctangent(y: Reg, x: Reg) -> Partial:
    low, high = pw.minimum(pw.absolute(x), pw.absolute(y)), pw.maximum(pw.absolute(x), pw.absolute(y))
    steep = low > high * math.tan(math.pi / 8)
    ratio = where(steep, low - high, low) / where(steep, low + high, where(pw.eq(high, 0), 1, high))
    angle = fma(ratio * ratio * ratio, _polynomial(ratio * ratio, _ARCTANGENT), ratio)
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(pw.absolute(y) > pw.absolute(x), math.pi / 2 - angle, angle)
    return Partial(pw.copysign(where(pw.signbit(x), math.pi - angle, angle), y), high < 2.0**126)


def _other_leg(x: Reg) -> Reg:
    """The cosine of the angle whose sine is `x`."""
    return pw.sqrt((1 - x) * (1 + x))


def _hypotenuse(a: Reg, b: Reg) -> Reg:
    length = _narrow(pw.sqrt(fma(_wide(a), _wide(a), _wide(b) * _wide(b))))
    return where(pw.isinf(a) | pw.isinf(b), math.inf, length)


def _power(x: Reg, y: Reg) -> Partial:
    size = _narrow(_exp(_log(_wide(pw.absolute(x))) * _wide(y)))
    signed = where(_is_whole(y), where(_is_whole(y * 0.5), size, pw.copysign(size, x)), where(x < 0, math.nan, size))
    return Partial(where(pw.eq(y, 0), 1, signed), (pw.absolute(x) < math.inf) & (pw.absolute(y) < math.inf))


def _remainder(a: Reg, b: Reg) -> Partial:
    """In float64 each step is exact, unless the quotient is large."""
    whole = pw.trunc(_wide(a) / _wide(b))
    valid = (pw.absolute(whole) < 2.0**28) & (pw.absolute(b) < math.inf)
    return Partial(pw.copysign(_narrow(fma(-whole, _wide(b), _wide(a))), a), valid)


_BOTH: dict[Op, Callable[..., Reg | Partial]] = {
    pw.exp: _exp,
    pw.exp2: _exp2,
    pw.expm1: _expm1,
    pw.log: _log,
    pw.log1p: _log1p,
    pw.log2: lambda x: _log(x, 2),
    pw.nextafter: _next_after,
    OPS["sinh"]: _sinh,
    OPS["cosh"]: _cosh,
    OPS["asinh"]: _asinh,
    OPS["acosh"]: _acosh,
    OPS["atanh"]: _atanh,
}
FUNCTIONS: dict[DType, dict[Op, Callable[..., Reg | Partial]]] = {
    DType.f64: {
        **_BOTH,
        pw.tanh: _tanh_of_double,
        pw.sin: lambda x: _sine_of_double(x, 0),
        pw.cos: lambda x: _sine_of_double(x, 0.5),
    },
    DType.f32: {
        **_BOTH,
        pw.tanh: _sigmoidal(*_TANH),
        pw.erf: _sigmoidal(*_ERF),
        pw.sigmoid: lambda x: 1 / _logistic_divisor(x),
        pw.silu: lambda x: x / _logistic_divisor(x),
        pw.sin: lambda x: _sine(x, 0),
        pw.cos: lambda x: _sine(x, 0.5),
        pw.tan: _tangent,
        pw.atan2: _arctangent,
        pw.atan: lambda x: _arctangent(x, x.literal(1)),
        pw.fmod: _remainder,
        pw.erfc: _erfc,
        pw.hypot: _hypotenuse,
        pw.log10: lambda x: _log(x, 10),
        OPS["asin"]: lambda x: _arctangent(x, _other_leg(x)),
        OPS["acos"]: lambda x: _arctangent(_other_leg(x), x),
        pw.power: _power,  # by way of float64, so that a result that float32 can hold exactly is exact
    },
}
