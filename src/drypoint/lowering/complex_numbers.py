"""Operators on complex numbers, as arithmetic on their real and imaginary parts.

An operator that only moves elements keeps its usual lowering, and one that is linear takes that lowering for each part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import COMPLEXES, DType
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.sizes import hint
from drypoint.lowering import creation, indexing, matmul_conv_attention, pooling, products, reductions  # noqa: F401
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    conform,
    expand,
    flattened,
    from_pairs,
    merge_axes,
    result_type,
    split_axis,
    to,
)
from drypoint.lowering.registry import OPERATORS, Lowering, declare, lowers_complex, only_if, support
from drypoint.lowering.views import stack, unsqueeze

_MANY_ROWS = 16  # of the left factor, which repay a doubled copy of the right one


@dataclass(frozen=True)
class Complex:
    """Two values of one dtype, which broadcast. The formulas are eager's, so that NaNs and infinities spread alike."""

    real: Value
    imaginary: Value

    @staticmethod
    def of(x: Operand | complex, dtype: DType | None = None) -> Complex:
        """`x`, in a complex `dtype`. The parts of a value that was just joined are taken as they were."""
        z = to(x, dtype or result_type(x, 1j))
        return Complex(*(z.node.inputs if z.node and z.node.op is ops.complex_ else ops.parts(z)))

    def joined(self) -> Value:
        shape = broadcast(self.real.shape, self.imaginary.shape)
        return ops.complex_(expand(self.real, shape), expand(self.imaginary, shape))

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imaginary))

    def number(self, number: Scalar | complex) -> Complex:
        """`number`, in the same dtype."""
        return Complex.of(number, result_type(self.real, 1j))

    def scaled(self, factor: Value | float) -> Complex:
        return Complex(self.real * factor, self.imaginary * factor)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    def times_i(self) -> Complex:
        return Complex(-self.imaginary, self.real)

    def over_i(self) -> Complex:
        return Complex(self.imaginary, -self.real)

    def magnitude(self) -> Value:
        return pw.hypot(self.real, self.imaginary)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        return self.times(other, pw.mul)

    def times(self, other: Complex, product: Callable[[Value, Value], Value]) -> Complex:
        """Any `product` that is linear in both its operands."""
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))

    def __truediv__(self, other: Complex) -> Complex:
        """By Smith's method: the smaller part of the divisor is first divided by the larger, so nothing overflows."""
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        flat = pw.absolute(c) >= pw.absolute(d)
        large, small = pw.where(flat, c, d), pw.where(flat, d, c)
        is_zero = pw.eq(large, 0) & flat
        ratio = pw.where(is_zero, 0, small / large)
        scale = 1 / pw.where(is_zero, 0, large + small * ratio)
        u, v = pw.where(flat, 1, ratio), pw.where(flat, ratio, 1)
        return Complex(pw.where(is_zero, a, a * u + b * v) * scale, pw.where(is_zero, b, b * u - a * v) * scale)


def _usual(name: str) -> Lowering:
    """The lowering for real numbers."""
    lowering = support(name).lowering
    assert lowering, name
    return lowering


def choose(condition: Value, a: Complex, b: Complex) -> Complex:
    return Complex(pw.where(condition, a.real, b.real), pw.where(condition, a.imaginary, b.imaginary))


def promoted(*operands: Operand) -> list[Complex]:
    dtype = result_type(*operands, 1j)
    return [Complex.of(x, dtype) for x in operands]


def unary(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lower operators by a function of one `Complex`, which gives another, or a real value."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @lowers_complex(names)
        def lower(x: Value) -> Value:
            result = function(Complex.of(x))
            return result.joined() if isinstance(result, Complex) else result

        return function

    return register


# Moves, and casts

_MOVES = """
    detach alias lift lift_fresh view _unsafe_view _reshape_alias _reshape_copy permute t transpose expand unsqueeze
    squeeze slice select narrow unbind split split_with_sizes unsafe_split unsafe_split_with_sizes unfold diagonal
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward diag_embed cat stack
    _stack flip rot90 roll repeat constant_pad_nd block_diag pixel_shuffle pixel_unshuffle channel_shuffle
    native_channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d embedding index _unsafe_index index_select gather take scatter index_copy index_fill im2col
    _to_copy clone copy zero fill full full_like new_full scalar_tensor eye _efficientzerotensor any all count_nonzero
""".split()
_MOVES += [f"{name}_copy" for name in _MOVES if f"{name}_copy" in OPERATORS]
for _name in ("zeros", "ones", "empty", "empty_strided", "empty_permuted"):
    _MOVES += [_name, f"{_name}_like", f"new_{_name}"]
for _name in _MOVES:
    declare(_name, complex=_usual(_name))

lowers_complex("view_as_real view_as_real_copy")(ops.pairs)
lowers_complex("view_as_complex view_as_complex_copy")(lambda x: from_pairs(conform(x, (*x.shape[:-1], 2))))
lowers_complex("complex")(lambda real, imaginary: Complex(real, imaginary).joined())


@lowers_complex("_conj _conj_copy _conj_physical conj_physical")
def conjugate(z: Value) -> Value:
    return Complex.of(z).conjugate().joined()


# Linear operators


def _by_parts(names: str, *places: int) -> None:
    """The operators are linear, with real coefficients, in the arguments at `places`."""

    def lower(lowering: Lowering, *args: Any, **kwargs: Any) -> Value:
        dtype = kwargs.get("dtype") or result_type(*(args[place] for place in places))
        only_if(dtype in COMPLEXES and not any(isinstance(option, complex) for option in kwargs.values()))
        kwargs |= {"dtype": dtype.real} if kwargs.get("dtype") else {}
        data = {place: Complex.of(args[place], dtype) for place in places}
        real = [data[place].real if place in data else x for place, x in enumerate(args)]
        imaginary = [data[place].imaginary if place in data else x for place, x in enumerate(args)]
        return Complex(lowering(*real, **kwargs), lowering(*imaginary, **kwargs)).joined()

    for name in names.split():
        declare(name, complex=functools.partial(lower, _usual(name)))


_by_parts("neg sum mean cumsum trace tril triu unfold_backward col2im embedding_dense_backward", 0)
_by_parts(" ".join(f"{kind}_pad{n}d_backward" for kind in ("reflection", "replication") for n in (1, 2, 3)), 0, 1)
_by_parts("where", 1, 2)
_by_parts("index_put _unsafe_index_put _index_put_impl put masked_scatter", 0, 2)
_by_parts("index_add scatter_add", 0, 3)


@lowers_complex("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    only_if(x.dtype in COMPLEXES)
    return choose(mask, Complex.of(value, x.dtype), Complex.of(x)).joined()


# Arithmetic


@lowers_complex("add")
def _add(a: Operand, b: Operand, alpha: Any = 1) -> Value:
    """As in eager, even an `alpha` of 1 is a complex factor, which makes a NaN beside an infinity."""
    x, y = promoted(a, b)
    return (x + x.number(alpha) * y).joined()


@lowers_complex("sub")
def _sub(a: Operand, b: Operand, alpha: Any = 1) -> Value:
    x, y = promoted(a, b)
    return (x - x.number(alpha) * y).joined()


lowers_complex("rsub")(lambda a, b, alpha=1: _sub(b, a, alpha))
lowers_complex("mul")(lambda a, b: Complex.__mul__(*promoted(a, b)).joined())
lowers_complex("div")(lambda a, b, rounding_mode=None: Complex.__truediv__(*promoted(a, b)).joined())
lowers_complex("polar")(lambda size, angle: Complex(size * pw.cos(angle), size * pw.sin(angle)).joined())
unary("reciprocal")(lambda z: z.number(1) / z)
unary("abs")(Complex.magnitude)
unary("angle")(lambda z: pw.atan2(z.imaginary, z.real))
unary("isnan")(lambda z: pw.isnan(z.real) | pw.isnan(z.imaginary))
unary("isinf")(lambda z: pw.isinf(z.real) | pw.isinf(z.imaginary))
for _op in (pw.logical_not, pw.logical_and, pw.logical_or, pw.logical_xor):
    lowers_complex(_op.name)(lambda *operands, _op=_op: _op(*(to(x, DType.bool) for x in operands)))


@unary("sgn")
def _direction(z: Complex) -> Complex:
    size = z.magnitude()
    return z.each(lambda part: pw.where(pw.eq(size, 0), 0, part / size))


@lowers_complex("eq")
def _equal(a: Operand, b: Operand) -> Value:
    x, y = promoted(a, b)
    return pw.eq(x.real, y.real) & pw.eq(x.imaginary, y.imaginary)


lowers_complex("ne")(lambda a, b: ~_equal(a, b))


@lowers_complex("addcmul")
def _addcmul(base: Value, a: Value, b: Value, value: Any = 1) -> Value:
    z, x, y = promoted(base, a, b)
    return (z + z.number(value) * x * y).joined()


@lowers_complex("addcdiv")
def _addcdiv(base: Value, a: Value, b: Value, value: Any = 1) -> Value:
    z, x, y = promoted(base, a, b)
    return (z + z.number(value) * x / y).joined()


@lowers_complex("lerp")
def _lerp(start: Value, end: Value, weight: Operand) -> Value:
    a, b, t = promoted(start, end, weight)
    near = t.real * t.real + t.imaginary * t.imaginary < 0.25
    return (choose(near, a, b) + choose(near, t, t - t.number(1)) * (b - a)).joined()


# Products


def _product(name: str, a: Value, b: Value) -> Complex:
    if name == "dot" or hint(a.shape[-2]) < min(_MANY_ROWS, hint(b.shape[-1]) if b.rank > 1 else 1):
        return Complex.of(a).times(Complex.of(b), _usual(name))
    if name == "mv":
        return _product("mm", a, unsqueeze(b, 1)).each(flattened)
    # One real product gives the pairs of the result: a real part of `a` meets `b`, and an imaginary part `i * b`.
    both = [merge_axes(ops.pairs(part), b.rank - 1) for part in (b, Complex.of(b).times_i().joined())]
    right = merge_axes(stack(both, -2), b.rank - 2)
    result = _usual(name)(merge_axes(ops.pairs(a), a.rank - 1), right)
    return Complex.of(from_pairs(split_axis(result, a.rank - 1, b.shape[-1], 2)))


def _added_to(name: str, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    """With a `beta` of zero, `bias` is not read."""
    only_if(alpha != 0)
    result = _product(name, a, b)
    result = result if alpha == 1 else result.number(alpha) * result
    if beta != 0:
        term = Complex.of(bias).each(lambda part: expand(part, result.real.shape))
        result = result + (term if beta == 1 else term.number(beta) * term)
    return result.joined()


for _name in ("mm", "bmm", "mv", "dot"):
    lowers_complex(_name)(lambda a, b, _name=_name: _product(_name, a, b).joined())
for _name, _plain in {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}.items():
    lowers_complex(_name)(functools.partial(_added_to, _plain))
lowers_complex("vdot")(lambda a, b: _product("dot", conjugate(a), b).joined())


# Norms and spreads


def _of_magnitudes(lowering: Lowering, x: Value, *args: Any, dtype: DType | None = None, **kwargs: Any) -> Value:
    return lowering(Complex.of(x, dtype).magnitude(), *args, **kwargs)


for _name in ("linalg_vector_norm", "norm", "linalg__powsum"):
    declare(_name, complex=functools.partial(_of_magnitudes, _usual(_name)))


lowers_complex("dist")(lambda a, b, order=2: _of_magnitudes(_usual("norm"), _sub(a, b), order))


def _spreads(name: str, root: bool) -> None:
    @lowers_complex(f"{name}_mean")
    def both(x: Value, *args: Any, **kwargs: Any) -> list[Value]:
        z = Complex.of(x)
        variances, means = zip(*(_usual("var_mean")(part, *args, **kwargs) for part in (z.real, z.imaginary)))
        variance = variances[0] + variances[1]
        return [pw.sqrt(variance) if root else variance, Complex(*means).joined()]

    lowers_complex(name)(lambda *args, **kwargs: both(*args, **kwargs)[0])


_spreads("var", root=False)
_spreads("std", root=True)
