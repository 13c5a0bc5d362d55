"""Reductions, scans and softmax. They are spelled out in full; fusion makes each one kernel again."""

import math
from collections.abc import Sequence
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import BITS, DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, Sym, product
from drypoint.ir.strides import pick
from drypoint.lowering.assumptions import is_at_most
from drypoint.lowering.elementwise import apply, log_add_exp, power
from drypoint.lowering.helpers import (
    Scalar,
    assume_filled,
    axis_of,
    count,
    flattened,
    full,
    insist,
    known,
    move_axis,
    positions,
    promote,
    promote_to_float,
    reshape,
    to,
    widened,
)
from drypoint.lowering.indexing import take
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import diagonal

Dims = Size | Sequence[int] | None
Axes = tuple[int, ...]


def axes_of(x: Value, dims: Dims) -> Axes:
    listed = [dims] if isinstance(dims, int | Sym) else dims or range(x.rank)
    return tuple(sorted(axis_of(x, dim) for dim in listed)) if x.rank else ()


def dropped(x: Value, axes: Axes, keepdim: bool) -> Value:
    return x if keepdim else reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def reduced(x: Value, combine: str, dims: Dims = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dims)
    return dropped(to(ops.reduce(widened(x), combine=combine, axes=axes), x.dtype), axes, keepdim)


def _accumulated(x: Value, dtype: DType | None) -> Value:
    return to(x, dtype or (DType.i64 if x.dtype in BITS else x.dtype))


lowers("sum")(lambda x, dim=None, keepdim=False, dtype=None: reduced(_accumulated(x, dtype), "add", dim, keepdim))
lowers("prod")(lambda x, dim=None, keepdim=False, dtype=None: reduced(_accumulated(x, dtype), "mul", dim, keepdim))
lowers("count_nonzero")(lambda x, dim=None: reduced(to(to(x, DType.bool), DType.i64), "add", dim))
lowers("trace")(lambda x: reduced(_accumulated(diagonal(x), None), "add"))


@lowers("nansum")
def _nansum(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    return reduced(_accumulated(pw.where(pw.isnan(x), 0, x), dtype), "add", dim, keepdim)


def _bound(x: Value, combine: str, dim: Dims = None, keepdim: bool = False) -> Value:
    """The largest or the smallest, of which there is none among no elements."""
    assume_filled(pick(x.shape, axes_of(x, dim)))
    return reduced(x, combine, dim, keepdim)


lowers("amax")(lambda x, dim=None, keepdim=False: _bound(x, "maximum", dim, keepdim))
lowers("amin")(lambda x, dim=None, keepdim=False: _bound(x, "minimum", dim, keepdim))
lowers("aminmax _aminmax")(
    lambda x, dim=None, keepdim=False: [_bound(x, combine, dim, keepdim) for combine in ("minimum", "maximum")]
)


def _logical(x: Value, combine: str, dim: Dims, keepdim: bool) -> Value:
    result = to(x, DType.bool) if dim == [] else reduced(to(x, DType.bool), combine, dim, keepdim)
    return to(result, DType.u8) if x.dtype is DType.u8 else result


lowers("any _is_any_true")(lambda x, dim=None, keepdim=False: _logical(x, "maximum", dim, keepdim))
lowers("all _is_all_true")(lambda x, dim=None, keepdim=False: _logical(x, "minimum", dim, keepdim))


def average(x: Value, dim: Dims) -> Value:
    """The mean in the dtype of `x`, with the reduced axes kept."""
    return reduced(x, "add", dim, keepdim=True) / count(product(pick(x.shape, axes_of(x, dim))), x.dtype)


@lowers("mean")
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    """Summed in float64 and rounded once, since programs subtract it from values that are very close to it."""
    x = to(x, dtype or x.dtype)
    return dropped(to(average(to(x, DType.f64), dim), x.dtype), axes_of(x, dim), keepdim)


def extreme(x: Value, combine: str, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """The extreme value, and the first position that has it."""
    best = _bound(x, combine, dim, keepdim=True)
    index = positions(x.shape, axis_of(x, dim)) if x.rank else full((), 0, DType.i64)
    found = pw.where(pw.eq(x, best) | pw.isnan(x), index, DType.i64.limits[1])
    return dropped(best, axes_of(x, dim), keepdim), reduced(found, "minimum", dim, keepdim)


def _extremes(name: str, op: pw.Pointwise) -> None:
    @lowers(name)
    def value(x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Value):
            return apply(op, x, dim)
        return _bound(x, op.name) if dim is None else extreme(x, op.name, dim, keepdim)

    @lowers(f"arg{name}")
    def position(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is not None:
            return extreme(x, op.name, dim, keepdim)[1]
        return reshape(extreme(flattened(x), op.name, 0, False)[1], [1] * x.rank * keepdim)

    @lowers(f"cum{name}")
    def running(x: Value, dim: int) -> list[Value]:
        if not x.rank:
            return [x, full((), 0, DType.i64)]
        best = _scan(x, op.name, dim)
        renewed = pw.where(pw.eq(x, best) | pw.isnan(x), positions(x.shape, axis_of(x, dim)), 0)
        return [best, _scan(renewed, "maximum", dim)]


_extremes("max", pw.maximum)
_extremes("min", pw.minimum)


def _scan(x: Value, combine: str, dim: int) -> Value:
    return to(ops.scan(widened(x), combine=combine, axis=axis_of(x, dim)), x.dtype) if x.rank else x


lowers("cumsum")(lambda x, dim, dtype=None: _scan(_accumulated(x, dtype), "add", dim))
lowers("cumprod")(lambda x, dim, dtype=None: _scan(_accumulated(x, dtype), "mul", dim))


@lowers("logcumsumexp _logcumsumexp")
def _log_cumsum_exp(x: Value, dim: int) -> Value:
    def step(i: Value, total: Value, rows: Value) -> list[Value]:
        total = log_add_exp(total, take(rows, 0, i))
        return [total, ops.scatter(rows, total, i, combine=None)]

    if not x.rank or 0 in x.shape:
        return x
    rows = to(move_axis(x, axis_of(x, dim), 0), DType.f64)
    _, rows = repeat(rows.shape[0], step, [full(rows.shape[1:], -math.inf, DType.f64), rows])
    return to(move_axis(rows, 0, axis_of(x, dim)), x.dtype)


def _precise_mean(x: Value, dim: Dims) -> Value:
    """The mean in float64, with the reduced axes kept. That of equal elements is exactly their value."""
    rough = average(to(x, DType.f64), dim)
    if x.dtype is not DType.f64:
        return rough
    return pw.where(pw.isinf(rough), rough, rough + average(x - rough, dim))


def moments(x: Value, dim: Dims, squares: DType, correction: Scalar = 0) -> tuple[Value, Value]:
    """The variance and the mean, with the reduced axes kept. Both, and the squared deviations, have dtype `squares`."""
    precise, size = _precise_mean(x, dim), count(product(pick(x.shape, axes_of(x, dim))), squares)
    centre = to(precise, squares)
    deviation = to(x, squares) - centre
    total = reduced(deviation * deviation, "add", dim, keepdim=True)
    if squares is not DType.f64:  # take out what the rounding of the mean has added
        rounding = precise - to(centre, DType.f64)
        total = to(pw.relu(to(total, DType.f64) - rounding * rounding * to(size, DType.f64)), squares)
    freedom = size - correction
    return total / pw.where(freedom > 0, freedom, 0), centre


def _spreads(name: str, root: bool) -> None:
    @lowers(f"{name}_mean")
    def both(x: Value, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False) -> list[Value]:
        only_if(not isinstance(dim, bool))  # the overload that takes `unbiased`
        variance, centre = moments(x, dim, DType.f64, 1 if correction is None else correction)
        spread = pw.sqrt(variance) if root else variance
        return [dropped(to(y, x.dtype), axes_of(x, dim), keepdim) for y in (spread, centre)]

    lowers(name)(lambda x, dim=None, **options: both(x, dim, **options)[0])


_spreads("var", root=False)
_spreads("std", root=True)


@lowers("linalg_vector_norm")
def norm(x: Value, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    size, order = pw.absolute(to(x, dtype or x.dtype)), known(order)
    if all(x.shape[axis] == 1 for axis in axes_of(x, dim)) and order != 0:
        return dropped(size, axes_of(x, dim), keepdim)
    if order < 0 or order == math.inf:
        only_if(all(is_at_most(1, x.shape[axis]) for axis in axes_of(x, dim)))
    if math.isinf(order):
        return reduced(size, "maximum" if order > 0 else "minimum", dim, keepdim)
    if order in (0, 1):
        return reduced(size if order else to(pw.ne(size, 0), size.dtype), "add", dim, keepdim)
    return power(reduced(power(size, order), "add", dim, keepdim), 1 / order)


@lowers("norm")
def _legacy_norm(x: Value, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return norm(x, 2 if order is None else order, dim, keepdim, dtype)


lowers("dist")(lambda a, b, order=2: norm(pw.sub(*promote(a, b)), order))
lowers("linalg__powsum")(
    lambda x, order=2, dim=None, keepdim=False, dtype=None: reduced(
        power(pw.absolute(to(x, dtype or x.dtype)), known(order)), "add", dim, keepdim
    )
)


@lowers("renorm")
def _renorm(x: Value, order: Scalar, dim: int, limit: Scalar) -> Value:
    insist(x.literal(limit) >= 0, "renorm takes no negative maxnorm")
    sizes = norm(x, order, [axis for axis in range(x.rank) if axis != axis_of(x, dim)], keepdim=True)
    return x * pw.where(sizes > limit, x.literal(limit) / (sizes + 1e-7), 1)


@lowers("logsumexp")
def _log_sum_exp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    (x,) = promote_to_float(x)
    top = reduced(x, "maximum", dim, keepdim=True)
    top = pw.where(pw.isinf(top), 0, top)
    return dropped(pw.log(reduced(pw.exp(x - top), "add", dim, keepdim=True)) + top, axes_of(x, dim), keepdim)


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


@lowers("_softmax_backward_data")
def _softmax_backward(grad: Value, y: Value, dim: int, dtype: DType) -> Value:
    return (grad - reduced(grad * y, "add", dim, keepdim=True)) * y


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(grad: Value, y: Value, dim: int, dtype: DType) -> Value:
    return grad - pw.exp(y) * reduced(grad, "add", dim, keepdim=True)
