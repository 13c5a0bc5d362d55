"""Fourier transforms. One over several axes is a transform along each in turn."""

from collections.abc import Sequence

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import COMPLEXES, DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, product
from drypoint.ir.strides import pick, replaced
from drypoint.lowering.assumptions import assume_at_most
from drypoint.lowering.complex_numbers import Complex, conjugate
from drypoint.lowering.helpers import assume_filled, count, move_axis, narrow, to
from drypoint.lowering.registry import lowers_complex, only_if
from drypoint.lowering.views import flip

_UNSCALED, _BY_ROOT = 0, 1  # torch's numbers for the ways to scale. The third divides by the number of points.


def _along(x: Value, axis: int, size: Size, kind: str) -> Value:
    return move_axis(ops.fft(move_axis(x, axis, -1), size=size, kind=kind), -1, axis)


def _scaled(x: Value, sizes: Sequence[Size], scaling: int) -> Value:
    """It is the operand that is scaled, since the kernel does that as it loads."""
    assume_filled(sizes)
    if scaling == _UNSCALED:
        return x
    points = count(product(sizes), DType.f64)
    factor = to(1 / (pw.sqrt(points) if scaling == _BY_ROOT else points), x.dtype.real)
    return Complex.of(x).scaled(factor).joined() if x.dtype in COMPLEXES else x * factor


def _along_each(x: Value, axes: Sequence[int], kind: str) -> Value:
    for axis in axes:
        x = _along(x, axis, x.shape[axis], kind)
    return x


@lowers_complex("_fft_c2c")
def _between_complex(x: Value, axes: Sequence[int], scaling: int, forward: bool) -> Value:
    only_if(all(type(axis) is int for axis in axes))
    return _along_each(
        _scaled(x, pick(x.shape, axes), scaling), sorted(axes)[::-1], "forward" if forward else "inverse"
    )


@lowers_complex("_fft_r2c")
def _from_real(x: Value, axes: Sequence[int], scaling: int, onesided: bool) -> Value:
    *others, last = axes
    size = x.shape[last]
    terms = _along(_scaled(x, pick(x.shape, axes), scaling), last, size, "from_real")
    if not onesided:
        mirrored = conjugate(flip(narrow(terms, last, 1, (size - 1) // 2), [last]))
        terms = narrow(ops.concat(terms, mirrored, axis=last), last, 0, size)
    return _along_each(terms, others, "forward")


@lowers_complex("_fft_c2r")
def _to_real(x: Value, axes: Sequence[int], scaling: int, size: Size) -> Value:
    *others, last = axes
    assume_at_most(size // 2 + 1, x.shape[last])
    x = _scaled(narrow(x, last, 0, size // 2 + 1), pick(replaced(x.shape, last, size), axes), scaling)
    return _along(_along_each(x, others, "inverse"), last, size, "to_real")
