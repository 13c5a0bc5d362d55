"""Exponentials, logarithms, roots and their kin, on complex numbers. The cuts are C's, with the sign of a zero."""

import functools
import math
import operator
from collections.abc import Callable

from drypoint.ir import pointwise as pw
from drypoint.ir.graph import OPS, Value
from drypoint.ir.pointwise import where
from drypoint.lowering.complex_numbers import Complex, choose, promoted, unary
from drypoint.lowering.helpers import Operand, full, known
from drypoint.lowering.registry import lowers_complex

_SATURATED = 30  # beyond this real part, a hyperbolic tangent is 1 to the last bit


def _unless_zero(factor: Value, value: Value) -> Value:
    """`factor * value`, but a factor of zero stays zero beside an infinity or a NaN."""
    return where(pw.eq(factor, 0) & ~(pw.absolute(value) < math.inf), factor, factor * value)


def _is_aimless(z: Complex) -> Value:
    """Whether its exponential has an infinite size, or none, and no direction."""
    return pw.isinf(z.real) & ~(pw.absolute(z.imaginary) < math.inf)


def _product_in_c(x: Complex, y: Complex) -> Complex:
    """`x * y`, but as in C an infinite one is not lost where both of its parts come out as NaN."""

    def direction(z: Complex) -> Complex:
        is_infinite = pw.isinf(z.real) | pw.isinf(z.imaginary)
        return z.each(lambda part: where(pw.isinf(part), pw.sign(part), where(is_infinite | pw.isnan(part), 0, part)))

    plain, parts = x * y, (x.real, x.imaginary, y.real, y.imaginary)
    terms = [*parts, *(a * b for a in parts[:2] for b in parts[2:])]
    is_lost = pw.isnan(plain.real) & pw.isnan(plain.imaginary) & functools.reduce(operator.or_, map(pw.isinf, terms))
    return choose(is_lost, (direction(x) * direction(y)).scaled(math.inf), plain)


@unary("exp")
def _exp(z: Complex) -> Complex:
    """The size is applied in two halves, since it may overflow where the parts do not."""
    a, b = z.real, z.imaginary
    half = pw.exp(a * 0.5)
    real, imaginary = pw.cos(b) * half * half, where(pw.eq(b, 0), b, pw.sin(b) * half * half)
    aimless = _is_aimless(z)
    return Complex(where(aimless, half, real), where(aimless & (a < 0), 0, imaginary))


@unary("expm1")
def _expm1(z: Complex) -> Complex:
    half = pw.sin(z.imaginary * 0.5)
    return Complex(pw.expm1(z.real) * pw.cos(z.imaginary) - 2 * half * half, pw.exp(z.real) * pw.sin(z.imaginary))


def _log_magnitude(z: Complex) -> Value:
    """Near the unit circle it is worked out from how far the square of the magnitude is from 1."""
    sizes = z.each(pw.absolute)
    large, small = pw.maximum(sizes.real, sizes.imaginary), pw.minimum(sizes.real, sizes.imaginary)
    near = pw.log1p(pw.fma(large - 1, large + 1, small * small)) * 0.5
    scale = where(large > 1, 0.5, large.literal(1))  # or the magnitude might overflow
    far = pw.log(z.scaled(scale).magnitude()) + where(large > 1, math.log(2), large.literal(0))
    return where((large > 0.5) & (large < 2), near, far)


@unary("log")
def _log(z: Complex) -> Complex:
    return Complex(_log_magnitude(z), pw.atan2(z.imaginary, z.real))


@unary("log1p")
def _log1p(z: Complex) -> Complex:
    a, b = z.real, z.imaginary
    far = _log(Complex(a + 1, b))
    real = where(z.magnitude() < 0.5, pw.log1p(a * (a + 2) + b * b) * 0.5, far.real)
    return Complex(where(pw.isnan(a) | pw.isnan(b), math.nan, real), far.imaginary)


unary("log2")(lambda z: _log(z).scaled(1 / math.log(2)))
unary("log10")(lambda z: _log(z).scaled(1 / math.log(10)))
unary("exp2")(lambda z: _exp(z.scaled(math.log(2))))


@unary("sqrt")
def _sqrt(z: Complex) -> Complex:
    a, b = z.real, z.imaginary
    huge = pw.maximum(pw.absolute(a), pw.absolute(b)) > 1  # the sum below might overflow, or else its half underflow
    scaled = z.scaled(where(huge, 1 / 16, a.literal(1)))
    size = scaled.magnitude()
    large = pw.sqrt((pw.absolute(scaled.real) + size) * 2) * where(huge, 2, a.literal(0.5))
    large = where(pw.isinf(size) & pw.isnan(large), size, large)
    small = where(pw.eq(large, 0), 0, where(pw.isinf(b), math.inf, pw.absolute(b) / (2 * large)))
    return Complex(where(a < 0, small, large), pw.copysign(where(a < 0, large, small), b))


unary("rsqrt")(lambda z: z.number(1) / _sqrt(z))


@unary("sinh")
def _sinh(z: Complex) -> Complex:
    a, b = z.real, z.imaginary
    real = where(_is_aimless(z), math.inf, _unless_zero(OPS["sinh"](a), pw.cos(b)))
    return Complex(real, _unless_zero(pw.sin(b), OPS["cosh"](a)))


@unary("cosh")
def _cosh(z: Complex) -> Complex:
    a, b = z.real, z.imaginary
    real = where(_is_aimless(z), math.inf, OPS["cosh"](a) * pw.cos(b))
    return Complex(real, where(pw.eq(a, 0), a, _unless_zero(pw.sin(b), OPS["sinh"](a))))


@unary("tanh")
def _tanh(z: Complex) -> Complex:
    a, cosine, sine = z.real, pw.cos(z.imaginary), pw.sin(z.imaginary)
    sinh, far = OPS["sinh"](a), ((pw.absolute(a) > _SATURATED) & ~pw.isnan(cosine)) | pw.isinf(a)
    divisor = sinh * sinh + cosine * cosine
    real = where(far, pw.copysign(1, a), where(pw.eq(a, 0), a, sinh * OPS["cosh"](a) / divisor))
    imaginary = where(far, _unless_zero(pw.exp(-2 * pw.absolute(a)), 4 * sine * cosine), sine * cosine / divisor)
    return Complex(real, where(pw.eq(z.imaginary, 0), z.imaginary, imaginary))


@unary("sin")
def _sin(z: Complex) -> Complex:
    found = _sinh(z.times_i()).over_i()
    return Complex(found.real, where(_is_aimless(z.times_i()), math.inf, found.imaginary))


unary("cos")(lambda z: _cosh(z.times_i()))
unary("tan")(lambda z: _tanh(z.times_i()).over_i())
unary("sigmoid")(lambda z: z.number(1) / (z.number(1) + _exp(z.each(pw.neg))))


@lowers_complex("sigmoid_backward")
def _sigmoid_backward(grad: Value, result: Value) -> Value:
    g, y = promoted(grad, result)
    return (g * ((y.number(1) - y) * y).conjugate()).joined()


@lowers_complex("tanh_backward")
def _tanh_backward(grad: Value, result: Value) -> Value:
    g, y = promoted(grad, result)
    return (g * (y.number(1) - y * y).conjugate()).joined()


# The exponents for which eager has a formula of its own.
_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    0: lambda z: Complex(full(z.real.shape, 1, z.real.dtype), z.real.literal(0)),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    -1: lambda z: z.number(1) / z,
    -2: lambda z: z.number(1) / (z * z),
    0.5: _sqrt,
    -0.5: lambda z: z.number(1) / _sqrt(z),
}


@lowers_complex("pow")
def _power(base: Operand, exponent: Operand) -> Value:
    x, y = promoted(base, exponent)
    if not isinstance(exponent, Value) and (formula := _POWERS.get(known(exponent))):
        return formula(x).joined()
    if isinstance(base, int | float | complex) and base == 1:
        return _POWERS[0](y).joined()
    return _exp(_product_in_c(y, _log(x))).joined()
