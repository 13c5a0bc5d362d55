"""Products that are a matmul and a little more, and distances."""

import math
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.sizes import Size
from drypoint.ir.strides import replaced
from drypoint.lowering.assumptions import is_at_most
from drypoint.lowering.elementwise import power
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    axis_of,
    conform,
    expand,
    is_number,
    known,
    merge_axes,
    promote,
    refit,
    reshape,
    scaled,
    to,
    widened,
)
from drypoint.lowering.indexing import take, untake
from drypoint.lowering.reductions import norm, reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import transpose, unsqueeze

_FEW_POINTS = 25  # with more, eager works out Euclidean distances by a matmul


def _added_to(bias: Value, result: Value, beta: Scalar, alpha: Scalar) -> Value:
    """With a `beta` of zero, `bias` is not read."""
    result, bias = scaled(result, alpha), expand(to(bias, result.dtype), result.shape)
    return result if known(beta) == 0 else result + scaled(bias, beta)


@lowers("addmv")
def _addmv(bias: Value, a: Value, x: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    only_if(known(alpha) != 0)
    return _added_to(bias, reshape(ops.matmul(a, unsqueeze(x, 1)), a.shape[:1]), beta, alpha)


@lowers("addbmm")
def _addbmm(bias: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    only_if(known(alpha) != 0)
    b = conform(b, (a.shape[0], a.shape[2], b.shape[2]))
    return _added_to(bias, ops.matmul(merge_axes(transpose(a, 0, 1), 1), merge_axes(b, 0)), beta, alpha)


@lowers("addr")
def _addr(bias: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    bias, a, b = promote(reshape(bias, bias.shape or (1,)), a, b)

    def times(x: Value, y: Operand) -> Value:
        """Eager rounds half floats after each step, so a product may overflow where the sum would not."""
        return x if is_number(y, 1) else to(widened(x) * widened(to(y, x.dtype)), x.dtype)

    outer = times(times(unsqueeze(a, 1), alpha), b)
    bias = expand(bias, outer.shape)
    return outer if known(beta) == 0 else to(widened(times(bias, beta)) + widened(outer), outer.dtype)


@lowers("_addmm_activation")
def _activated(bias: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1, use_gelu: bool = False) -> Value:
    only_if(known(alpha) != 0)
    return (pw.gelu if use_gelu else pw.relu)(_added_to(bias, ops.matmul(a, b), beta, alpha))


lowers("_int_mm")(lambda a, b: ops.matmul(to(a, DType.i32), to(b, DType.i32)))
lowers("_weight_int8pack_mm")(lambda x, weight, scales: ops.matmul(x, transpose(to(weight, x.dtype))) * scales)


@lowers("_trilinear")
def _trilinear(*args: Any) -> Value:
    """The product of three tensors, each given new axes, summed over some axes."""
    factors, summed = [], args[6]
    for x, axes in zip(args[:3], args[3:6]):
        for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
            x = unsqueeze(x, axis)
        factors.append(x)
    only_if(summed)
    return reduced(factors[0] * factors[1] * factors[2], "add", summed)


@lowers("linalg_cross")
def _cross(a: Value, b: Value, dim: int = -1) -> Value:
    axis = axis_of(a, dim)
    a, b = (conform(x, replaced(x.shape, axis, 3)) for x in (a, b))
    after, before = (pw.fmod(ops.iota(size=3) + shift, 3) for shift in (1, 2))
    return take(a, axis, after) * take(b, axis, before) - take(a, axis, before) * take(b, axis, after)


@lowers("_euclidean_dist")
def _euclidean(a: Value, b: Value) -> Value:
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (expand(x, batch + x.shape[-2:]) for x in (a, transpose(b, -1, -2)))
    squares = reduced(a * a, "add", -1, keepdim=True) + reduced(b * b, "add", -2, keepdim=True)
    return pw.sqrt(pw.relu(squares - 2 * ops.matmul(a, b)))


@lowers("_cdist_forward")
def _distances(a: Value, b: Value, order: Scalar, mode: int | None) -> Value:
    b = conform(b, (*b.shape[:-1], a.shape[-1]))
    if known(order) == 2 and mode != 2:
        if mode == 1 or not all(is_at_most(x.shape[-2], _FEW_POINTS) for x in (a, b)):
            return _euclidean(a, b)
    return norm(unsqueeze(a, -2) - unsqueeze(b, -3), order, -1)


def _distance_slopes(grad: Value, gaps: Value, order: Scalar, distances: Value) -> Value:
    """The gradient of `gaps`, whose norms along the last axis are `distances`."""
    grad, distances = (unsqueeze(refit(x, gaps.shape[:-1]), -1) for x in (grad, distances))
    order, size = known(order), pw.absolute(gaps)
    if order in (0, 1, math.inf):
        counts = pw.eq(size, distances) if order == math.inf else to(bool(order), DType.bool)
        return pw.where(counts, pw.sign(gaps) * grad, 0)
    slopes = pw.sign(gaps) * power(size / distances, order - 1) * grad
    return pw.where(pw.eq(distances, 0) | pw.eq(gaps, 0), 0, slopes)


@lowers("_cdist_backward")
def _distances_backward(grad: Value, a: Value, b: Value, order: Scalar, distances: Value) -> Value:
    return reduced(_distance_slopes(grad, unsqueeze(a, -2) - unsqueeze(b, -3), order, distances), "add", -2)


def _pairs(rows: Size) -> tuple[Value, Value]:
    """The first and the second of each pair of rows."""
    size = rows * (rows - 1) // 2
    # Counted from the end, the pairs fill a triangle whose rows are 1, 2, 3... long.
    back = -ops.iota(size=size) + (size - 1)
    row = to((pw.sqrt(to(8 * back + 1, DType.f64)) - 1) / 2, DType.i64)
    return -row + (rows - 2), ((row * (row + 1)) >> 1) - back + (rows - 1)


@lowers("_pdist_forward")
def _pair_distances(x: Value, order: Scalar = 2) -> Value:
    only_if(is_at_most(1, x.shape[1]))
    first, second = _pairs(x.shape[0])
    return norm(take(x, 0, first) - take(x, 0, second), order, 1)


@lowers("_pdist_backward")
def _pair_distances_backward(grad: Value, x: Value, order: Scalar, distances: Value) -> Value:
    first, second = _pairs(x.shape[0])
    slopes = _distance_slopes(grad, take(x, 0, first) - take(x, 0, second), order, distances)
    return untake(slopes, 0, first, x.shape[0]) - untake(slopes, 0, second, x.shape[0])
