"""Operators that make a tensor from numbers alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, Sym, at_most, ceil_div
from drypoint.lowering.assumptions import assume_at_most
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    Sizes,
    count,
    default_float,
    dtype_of,
    expand,
    filling,
    full,
    known,
    positions,
    result_type,
    to,
)
from drypoint.lowering.registry import Lowering, declare, lowers, only_if, support
from drypoint.lowering.special import scaled_bessel
from drypoint.lowering.views import stack


def _filled(shape: Sizes, value: Operand, dtype: DType) -> Value:
    if isinstance(value, int | float):
        return full(shape, value, dtype)
    for size in shape:
        assume_at_most(0, size)
    return expand(filling(value, dtype), shape)


lowers("zero")(lambda x: full(x.shape, 0, x.dtype))
lowers("fill")(lambda x, value: _filled(x.shape, value, x.dtype))
lowers("full")(lambda shape, value, dtype=None, **_: _filled(shape, value, dtype or dtype_of(value)))
lowers("full_like")(lambda x, value, dtype=None, **_: _filled(x.shape, value, dtype or x.dtype))
lowers("new_full")(lambda x, shape, value, dtype=None, **_: _filled(shape, value, dtype or x.dtype))
lowers("scalar_tensor")(lambda value, dtype=None, **_: _filled((), value, dtype or default_float()))


def _factories(names: str, value: int) -> None:
    for name in names.split():
        lowers(name)(lambda shape, *order, dtype=None, **_: full(shape, value, dtype or default_float()))
        lowers(f"{name}_like")(lambda x, dtype=None, **_: full(x.shape, value, dtype or x.dtype))
        lowers(f"new_{name}")(lambda x, shape, *order, dtype=None, **_: full(shape, value, dtype or x.dtype))


_factories("zeros empty empty_strided empty_permuted", 0)
_factories("ones", 1)
declare("_efficientzerotensor", lowering=support("zeros").lowering)  # autograd makes these, and they have no memory


def _whole(number: Scalar) -> Any:
    """`number` as a size if it is one, else as a float."""
    if isinstance(number, Sym):
        return number
    value = known(number)
    return int(value) if value == int(value) else value


@lowers("arange")
def _arange(*bounds: Scalar, dtype: DType | None = None, **_: Any) -> Value:
    dtype = dtype or result_type(0, *bounds)
    start, end, step = map(_whole, (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3])
    step = known(step)
    if any(isinstance(bound, float) for bound in (start, end, step)):
        only_if(dtype.kind in "fh")
        steps = ops.iota(size=math.ceil((known(end) - known(start)) / step))
        return to(to(steps, DType.f64) * step + start, dtype)
    distance = end - start if step > 0 else start - end
    assume_at_most(0, distance)
    steps = ops.iota(size=ceil_div(distance, abs(step)))
    return to(steps if (start, step) == (0, 1) else steps * step + start, dtype)


@lowers("range")
def _range(start: Scalar, end: Scalar, step: Scalar = 1, dtype: DType | None = None, **_: Any) -> Value:
    start, end, step = map(known, (start, end, step))
    dtype = dtype or default_float()
    only_if(dtype.kind in "fh" or all(number == int(number) for number in (start, end, step)))
    return to(to(ops.iota(size=int((end - start) / step) + 1), DType.f64) * step + start, dtype)


def _index_dtype(*sizes: Size) -> DType:
    """The narrower, the more positions fit a vector."""
    return DType.i32 if all(at_most(size, 2**31 - 1) for size in sizes) else DType.i64


def _frequencies(negative: bool, size: Size, spacing: Scalar = 1.0, dtype: DType | None = None, **_: Any) -> Value:
    assume_at_most(1, size)
    cycles = to(ops.iota(size=size if negative else size // 2 + 1), _index_dtype(size))
    cycles = pw.where(cycles < (size + 1) // 2, cycles, cycles - size) if negative else cycles
    return to(to(cycles, DType.f64) * (1 / (count(size, DType.f64) * spacing)), dtype or default_float())


lowers("fft_fftfreq")(functools.partial(_frequencies, True))
lowers("fft_rfftfreq")(functools.partial(_frequencies, False))


def evenly_spaced(start: Operand, end: Operand, steps: Size) -> Value:
    """In float64. As in eager, the first half counts up from `start` and the second down from `end`."""
    assume_at_most(0, steps)
    first, last, index = to(start, DType.f64), to(end, DType.f64), ops.iota(size=steps)
    gaps = pw.maximum(count(steps - 1, DType.f64), 1)
    step, at = (last - first) / gaps, to(index, DType.f64)
    step = pw.where(count(steps, DType.i64) > 1, step, 0)  # one step is `start`, even if `end` is not finite
    return pw.where((index < steps // 2) | pw.eq(index, 0), first + step * at, last - step * (gaps - at))


@lowers("linspace")
def _linspace(start: Operand, end: Operand, steps: Size, dtype: DType | None = None, **_: Any) -> Value:
    dtype = dtype or default_float()
    only_if(dtype.kind in "fh")  # integers would be cut from values that depend on the last bit
    return to(evenly_spaced(start, end, steps), dtype)


@lowers("logspace")
def _logspace(start: Operand, end: Operand, steps: Size, base: Scalar = 10, dtype: Any = None, **_: Any) -> Value:
    dtype = dtype or default_float()
    only_if(dtype.kind in "fh")
    return to(pw.power(base, evenly_spaced(start, end, steps)), dtype)


@lowers("eye")
def _eye(rows: Size, columns: Size | None = None, dtype: DType | None = None, **_: Any) -> Value:
    shape = (rows, rows if columns is None else columns)
    for size in shape:
        assume_at_most(0, size)
    index = _index_dtype(*shape)
    return to(pw.eq(to(positions(shape, 0), index), to(positions(shape, 1), index)), dtype or default_float())


def _triangle(lower: bool, rows: Size, columns: Size, offset: Size = 0, dtype: DType | None = None, **_: Any) -> Value:
    """The rows, and then the columns, of the elements in a triangle."""
    shape, offset = (known(rows), known(columns)), known(offset)
    edges = [min(max(row + offset + lower, 0), shape[1]) for row in range(shape[0])]
    size = sum(edges) if lower else math.prod(shape) - sum(edges)
    only_if(size)
    diagonals = positions(shape, 1) - positions(shape, 0)
    places = ops.places(diagonals <= offset if lower else diagonals >= offset, size=size)
    return to(stack([pw.quotient(places, shape[1]), pw.fmod(places, shape[1])]), dtype or DType.i64)


lowers("tril_indices")(functools.partial(_triangle, True))
lowers("triu_indices")(functools.partial(_triangle, False))


def _window(name: str) -> Callable[[Lowering], Lowering]:
    """A window is a function of a number that goes from -1 to 1."""

    def register(shape: Lowering) -> Lowering:
        @lowers(f"{name}_window")
        def window(size: Size, periodic: bool = True, *options: Scalar, dtype: DType | None = None, **_: Any) -> Value:
            assume_at_most(0, size)
            values = shape(to(ops.iota(size=size), DType.f64) * 2 / (size if periodic else size - 1) - 1, *options)
            return to(pw.where(pw.eq(count(size, DType.i64), 1), 1, values), dtype or default_float())

        return shape

    return register


_window("bartlett")(lambda x: 1 - pw.absolute(x))
_window("hann")(lambda x: pw.cos(x * math.pi) * 0.5 + 0.5)
_window("hamming")(lambda x, alpha=0.54, beta=0.46: pw.cos(x * math.pi) * beta + alpha)
_window("blackman")(lambda x: pw.cos(x * math.pi) * 0.5 + pw.cos(x * (2 * math.pi)) * 0.08 + 0.42)


@_window("kaiser")
def _kaiser(x: Value, beta: Scalar = 12.0) -> Value:
    peak = pw.absolute(x.literal(beta))
    level = pw.sqrt(pw.relu(1 - x * x)) * peak
    return scaled_bessel(0, level) / scaled_bessel(0, peak) * pw.exp(level - peak)
