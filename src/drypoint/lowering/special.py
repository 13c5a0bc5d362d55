"""Special functions. Most are worked out in float64, from a series or by Newton's method, and then rounded."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import Operand, expand, expect, full, known, promote_to_float, to
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if

Formula = Callable[..., Value]
_SHIFT = 10  # terms that are added one by one, before an asymptotic series takes over
_BERNOULLI_TERMS = 8
_MAX_POLYGAMMA = 20  # the asymptotic series starts later for a higher order
_ROOT_PI = math.sqrt(math.pi)
# To float32's precision: erfinv(y) / y in powers of sqrt(-log(1 - y**2)) / 2 - 1, interpolated at Chebyshev's points.
_ERFINV = (
    *(1.85877911, 1.82683927, 0.451281196, -0.566672326, 0.214231179, 0.388570109),
    *(-0.418681392, -0.284521269, 0.562004732, 0.168586943, -0.569235974, -0.0737905157),
    *(0.408387189, 0.0203038716, -0.179010029, -0.00253763694, 0.0352496382),
)


def _in_double(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        def lower(*operands: Operand) -> Value:
            values = promote_to_float(*operands)
            return to(formula(*(to(x, DType.f64) for x in values)), values[0].dtype)

        lowers(names)(lower)
        return formula

    return register


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    return functools.reduce(lambda total, c: pw.fma(total, x, c), coefficients[-2::-1], x.literal(coefficients[-1]))


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n)) / Fraction(n + 1) if n else Fraction(1)


# The gamma function's relatives


@_in_double("digamma")
def _digamma(x: Value) -> Value:
    positive = where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    tail = _polynomial(1 / (far * far), [0, *(float(_bernoulli(2 * k) / (2 * k)) for k in range(1, _BERNOULLI_TERMS))])
    value = pw.log(far) - 0.5 / far - tail - sum(1 / (positive + k) for k in range(1, _SHIFT)) - 1 / positive
    reflected = where(pw.eq(pw.frac(x), 0), math.nan, value - math.pi / pw.tan(pw.frac(x) * math.pi))
    return where(x < 0, reflected, value)


def _power_sum(s: Value, q: Value) -> Value:
    """The sum of `(q + k) ** -s` over all `k` from 0, for a positive `q`, by the formula of Euler and Maclaurin."""
    far = q + _SHIFT
    corrections, term = far / (s - 1) + 0.5, s / far
    for k in range(1, _BERNOULLI_TERMS + 1):
        corrections = corrections + term * float(_bernoulli(2 * k) / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    tail = pw.power(far, -s)
    return sum((pw.power(q + k, -s) for k in range(_SHIFT)), where(pw.eq(tail, 0), 0, tail * corrections))


@_in_double("special_zeta")
def _zeta(s: Value, q: Value) -> Value:
    expect(pw.absolute(s + q) < math.inf, "the zeta function of a number that is not finite")
    # From a negative `q`, the terms below zero are the difference of two sums from positive numbers.
    part = q - pw.floor(q)
    below = (_power_sum(s, pw.ceil(q) - q) - _power_sum(s, 1 - q)) * pw.power(-1, s)
    value = _power_sum(s, where(q > 0, q, part)) + where(q > 0, 0, below)
    value = where((q <= 0) & pw.eq(q, pw.floor(q)), math.inf, value)
    return where(pw.eq(s, 1), math.inf, where(s < 1, math.nan, value))


@lowers("polygamma")
def _polygamma(order: Size, x: Value) -> Value:
    order, (x,), wide = known(order), promote_to_float(x), to(x, DType.f64)
    only_if(order <= _MAX_POLYGAMMA)
    if order == 0:
        return to(_digamma(wide), x.dtype)
    if order == 1:  # the sine is rounded as in eager, since near a pole that decides the result
        value, sine = to(_power_sum(wide.literal(2), pw.maximum(wide, 1 - wide)), x.dtype), pw.sin(x * math.pi)
        return where(x < 0.5, math.pi**2 / (sine * sine) - value, value)
    return to(_zeta(wide.literal(order + 1), wide) * float((-1) ** (order + 1) * math.factorial(order)), x.dtype)


@lowers("mvlgamma")
def _multivariate_log_gamma(x: Value, dimensions: Size) -> Value:
    (x,), dimensions = promote_to_float(x), known(dimensions)
    return sum(pw.lgamma(x - k / 2) for k in range(dimensions)) + dimensions * (dimensions - 1) * math.log(math.pi) / 4


# The error function's relatives


@_in_double("special_erfcx")
def _scaled_erfc(x: Value) -> Value:
    series = _polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(7)])
    return where(x > 25, series / (x * _ROOT_PI), pw.exp(x * x) * pw.erfc(x))  # further on, `erfc` underflows


@_in_double("special_log_ndtr")
def _log_normal_cdf(x: Value) -> Value:
    scaled = x * math.sqrt(0.5)
    return where(x < -1, pw.log(_scaled_erfc(-scaled) / 2) - scaled * scaled, pw.log1p(pw.erfc(scaled) / -2))


def _inverse_erf(y: Value, tail: Value) -> Value:
    """`tail` is `1 - abs(y)`, without its rounding. The first guess is Winitzki's, good to two digits."""
    central, logarithm = tail > 0.5, pw.log(tail * (2 - tail))
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    guess = pw.sqrt(pw.sqrt(middle * middle - logarithm / 0.147) - middle)
    x = where(tail > 0.99, pw.absolute(y) * (_ROOT_PI / 2), guess)
    for _ in range(3):
        # Newton's method on `erf`, but in the tail on the logarithm of `erfc`, which is much straighter.
        step = (pw.absolute(y) - pw.erf(x)) * pw.exp(x * x)
        ratio = _scaled_erfc(x)
        x = x + where(central, step, (pw.log(ratio) - x * x - pw.log(tail)) * ratio) * (_ROOT_PI / 2)
    return pw.copysign(where(pw.eq(tail, 0), math.inf, x), y)


@lowers("erfinv")
def _erfinv(y: Value) -> Value:
    (y,) = promote_to_float(y)
    if y.dtype is DType.f64:
        return _inverse_erf(y, 1 - pw.absolute(y))
    depth = pw.sqrt(-pw.log((1 - y) * (1 + y)))
    return y * where(depth > 4, math.inf, _polynomial(depth / 2 - 1, _ERFINV))


_in_double("special_ndtri")(lambda p: _inverse_erf(2 * p - 1, 2 * pw.minimum(p, 1 - p)) * math.sqrt(2))


# Modified Bessel functions of the first kind

_BESSEL_SWITCH, _BESSEL_TERMS = 16, 32  # both series are good to 14 digits there


def scaled_bessel(order: int, x: Value) -> Value:
    """Times `exp(-abs(x))`, for an `order` of 0 or 1."""
    size, terms = pw.absolute(x), range(_BESSEL_TERMS)
    near = _polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in terms])
    ratios = [((2 * k + 1) ** 2 - 4 * order) / (8 * (k + 1)) for k in terms]
    far = _polynomial(1 / size, [math.prod(ratios[:k]) for k in terms]) / pw.sqrt(size * (2 * math.pi))
    value = where(size < _BESSEL_SWITCH, (near * size / 2 if order else near) * pw.exp(-size), far)
    return pw.copysign(value, x) if order else value


def _bessel(order: int, x: Value) -> Value:
    (x,) = promote_to_float(x)
    return to(scaled_bessel(order, to(x, DType.f64)), x.dtype) * pw.exp(pw.absolute(x))  # it overflows where eager does


for _order, _names in enumerate(("i0 special_modified_bessel_i0", "special_i1 special_modified_bessel_i1")):
    _in_double(f"special_i{_order}e")(functools.partial(scaled_bessel, _order))
    lowers(_names)(functools.partial(_bessel, _order))


# Orthogonal polynomials

_MAX_DEGREE = 128  # eager has other rules past it
_UNROLLED_DEGREE = 8


def _polynomials(name: str, first: Formula, following: Formula, shifted: bool = False) -> None:
    """`first(x)` is the one of degree 1, and `following(x, k, p, q)` comes after `p` and `q`, whose degree is `k`."""

    def step(i: Value, previous: Value, current: Value, x: Value, degree: Value) -> list[Value]:
        going = i + 1 < degree
        return [current, where(going, following(x, to(i + 1, x.dtype), previous, current), current)]

    @lowers(f"special_{'shifted_' * shifted}{name}")
    def evaluate(point: Operand, number: Operand) -> Value:
        x, degree = promote_to_float(point, number)
        shape, x, degree = broadcast(x.shape, degree.shape), 2 * x - 1 if shifted else x, to(degree, DType.i64)
        expect(degree <= _MAX_DEGREE, "a polynomial of a high degree")
        previous, values = full(shape, 1, x.dtype), expand(first(x), shape)
        if isinstance(number, int) and number <= _UNROLLED_DEGREE:
            for k in range(1, number):
                previous, values = values, following(x, x.literal(k), previous, values)
        else:
            _, values = repeat(pw.relu(reduced(degree, "maximum")), step, [previous, values], [x, degree])
        expect(pw.absolute(values) < math.inf, "a polynomial that is not finite")  # rounding decides if it turns to NaN
        return where(degree > 0, values, to(pw.eq(degree, 0), x.dtype))


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}.items():
    for _shifted in (False, True):
        _polynomials(f"chebyshev_polynomial_{_kind}", _first, lambda x, k, p, q: 2 * x * q - p, _shifted)
_polynomials("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * q - 2 * k * p)
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * q - k * p)
_polynomials("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * q - k * p) / (k + 1))
_polynomials("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1))
