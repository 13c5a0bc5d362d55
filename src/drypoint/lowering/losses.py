"""Losses and their backwards. The others are composed by torch from operators that are lowered elsewhere."""

from collections.abc import Callable
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Size, product
from drypoint.ir.strides import replaced
from drypoint.lowering.activations import log_sigmoid
from drypoint.lowering.helpers import (
    Scalar,
    assume_filled,
    conform,
    count,
    expand,
    full,
    insist,
    known,
    positions,
    promote,
    refit,
    reshape,
    to,
)
from drypoint.lowering.indexing import checked, take, take_along
from drypoint.lowering.reductions import mean, reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import unsqueeze

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for `reduction`


def _total(losses: Value, reduction: int) -> Value:
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else reduced(losses, "add")


def _shared_out(grad: Value, x: Value, reduction: int) -> Value:
    """The gradient of each element's loss."""
    return grad / count(product(x.shape), grad.dtype) if reduction == _MEAN else grad


def _elementwise_loss(name: str, loss: Callable[..., Value], slope: Callable[..., Value]) -> None:
    @lowers(name)
    def forward(x: Value, target: Value, reduction: int = _MEAN, *options: Scalar) -> Value:
        return _total(loss(*promote(x, target), *options), reduction)

    @lowers(f"{name}_backward")
    def backward(grad: Value, x: Value, target: Value, reduction: int, *options: Scalar) -> Value:
        return slope(*promote(x, target), *options) * _shared_out(grad, x, reduction)


def _smooth_l1(x: Value, target: Value, beta: Scalar = 1.0) -> Value:
    gap = pw.absolute(x - target)
    insist(x.literal(beta) >= 0, "smooth_l1_loss takes no negative beta")
    return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * x.literal(beta))


def _smooth_l1_slope(x: Value, target: Value, beta: Scalar) -> Value:
    only_if(known(beta) > 0)
    return pw.minimum(pw.maximum((x - target) / beta, -1), 1)


def _huber(x: Value, target: Value, delta: Scalar = 1.0) -> Value:
    gap = pw.absolute(x - target)
    insist(x.literal(delta) > 0, "huber_loss takes a positive delta")
    return where(gap < delta, 0.5 * gap * gap, (gap - 0.5 * x.literal(delta)) * delta)


_elementwise_loss("mse_loss", lambda x, y: (x - y) * (x - y), lambda x, y: 2 * (x - y))
_elementwise_loss("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_elementwise_loss("huber_loss", _huber, lambda x, y, delta: pw.minimum(pw.maximum(x - y, -x.literal(delta)), delta))
_elementwise_loss("soft_margin_loss", lambda x, y: pw.log1p(pw.exp(-x * y)), lambda x, y: -y * pw.sigmoid(-x * y))


def _weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * to(weight, x.dtype)


@lowers("binary_cross_entropy")
def _binary_cross_entropy(x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN) -> Value:
    target = refit(target, x.shape)
    insist((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is not between 0 and 1")
    losses = (target - 1) * pw.maximum(pw.log1p(-x), -100) - target * pw.maximum(pw.log(x), -100)
    return _total(_weighted(losses, weight), reduction)


@lowers("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(
    grad: Value, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    slope = (x - refit(target, x.shape)) / pw.maximum((1 - x) * x, 1e-12)
    return _weighted(slope * _shared_out(grad, x, reduction), weight)


@lowers("binary_cross_entropy_with_logits")
def _with_logits(x: Value, target: Value, weight: Any = None, positive: Any = None, reduction: int = _MEAN) -> Value:
    only_if(x.dtype is target.dtype and broadcast(x.shape, target.shape) == target.shape)
    likelihood = log_sigmoid(x) if positive is None else log_sigmoid(x) * (_weighted(target, positive - 1) + 1)
    return _total(_weighted((1 - target) * x - likelihood, weight), reduction)


def _classes(x: Value, target: Value, weight: Value | None, ignored: Size) -> tuple[int, Value, Value, Value]:
    """The axis of classes. Then, with size 1 along it: each target, whether it counts, and its weight."""
    axis = min(1, x.rank - 1)
    assume_filled([x.shape[axis]])
    target = conform(target, replaced(x.shape, axis)) if x.rank > 1 else refit(target, ())
    target = reshape(to(target, DType.i64), replaced(x.shape, axis, 1))
    counts = pw.ne(target, ignored)
    insist(~counts | ((target >= 0) & (target < x.shape[axis])), "a target class is out of range")
    weights = x.literal(1) if weight is None else take(refit(weight, [x.shape[axis]]), 0, target)
    return axis, target, counts, weights


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size) -> list[Value]:
    axis, target, counts, weights = _classes(x, target, weight, ignored)
    losses = where(counts, -take_along(x, axis, target) * weights, 0)
    if reduction == _NONE and x.rank > 1:
        return [reshape(losses, replaced(x.shape, axis)), full((), 0, x.dtype)]
    total, total_weight = reduced(losses, "add"), reduced(where(counts, weights, 0), "add")
    return [total / total_weight if reduction == _MEAN else total, total_weight]


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size, total_weight: Value
) -> Value:
    axis, target, counts, weights = _classes(x, target, weight, ignored)
    grad = refit(grad, target.shape if reduction == _NONE else ())
    slope = where(counts, -(grad / refit(total_weight, ()) if reduction == _MEAN else grad) * weights, 0)
    return expand(where(pw.eq(positions(x.shape, axis), target), slope, 0), x.shape)


def _as_rows(x: Value) -> Value:
    rows = reshape(x, (1, 1, *x.shape)[-2:])
    assume_filled(rows.shape[1:])
    return rows


def _margins(x: Value, target: Value, margin: Scalar, weight: Value | None) -> tuple[Value, Value, Any]:
    """For each row: by how much each other class comes within `margin` of the target, which that is, and its weight."""
    rows = _as_rows(x)
    chosen = checked(refit(target, (rows.shape[0], 1)), rows.shape[1])
    excess, is_target = rows - take_along(rows, 1, chosen) + margin, pw.eq(positions(rows.shape, 1), chosen)
    return (
        where((excess > 0) & ~is_target, excess, 0),
        is_target,
        weight and take(refit(weight, rows.shape[1:]), 0, chosen),
    )


@lowers("multi_margin_loss")
def _multi_margin_loss(
    x: Value, target: Value, order: Scalar = 1, margin: Scalar = 1, weight: Any = None, reduction: int = _MEAN
) -> Value:
    excess, _, weights = _margins(x, target, margin, weight)
    losses = mean(_weighted(excess if known(order) == 1 else excess * excess, weights), 1)
    return _total(losses if target.rank else reshape(losses, ()), reduction)


def _from_rows(grad: Value, slopes: Value, x: Value, reduction: int) -> Value:
    """The gradient of `x`, from the `slopes` of sums whose means over the classes are the rows' losses."""
    grad = refit(grad, (slopes.shape[0], 1) if reduction == _NONE else ())
    return reshape(slopes * grad / (product(slopes.shape) if reduction == _MEAN else slopes.shape[1]), x.shape)


@lowers("multi_margin_loss_backward")
def _multi_margin_loss_backward(
    grad: Value, x: Value, target: Value, order: Scalar, margin: Scalar, weight: Any = None, reduction: int = _MEAN
) -> Value:
    excess, is_target, weights = _margins(x, target, margin, weight)
    slopes = _weighted(to(excess > 0, x.dtype) if known(order) == 1 else 2 * excess, weights)
    return _from_rows(grad, where(is_target, -reduced(slopes, "add", 1, keepdim=True), slopes), x, reduction)


def _label_margins(x: Value, target: Value) -> tuple[Value, Value]:
    """The loss of each `[row, label, other class]`, and how often each `[row, class]` is a label. -1 ends a list."""
    rows = _as_rows(x)
    labels = refit(target, rows.shape)
    insist((labels >= -1) & (labels < rows.shape[1]), "a target class is out of range")
    listed = ops.scan(to(labels >= 0, x.dtype), combine="minimum", axis=1)
    times = ops.scatter(full(rows.shape, 0, x.dtype), listed, positions(rows.shape, 0), labels, combine="add")
    excess = 1 - unsqueeze(rows, 2) + unsqueeze(rows, 1)
    return where((excess > 0) & unsqueeze(times > 0, 2) & unsqueeze(pw.eq(times, 0), 1), excess, 0), times


@lowers("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: Value, target: Value, reduction: int) -> list[Value]:
    excess, times = _label_margins(x, target)
    losses = mean(reduced(excess, "add", 2) * times, 1)
    return [_total(reshape(losses, x.shape[:-1]), reduction), reshape(to(times > 0, x.dtype), target.shape)]


@lowers("multilabel_margin_loss_backward")
def _multilabel_margin_loss_backward(grad: Value, x: Value, target: Value, reduction: int, _: Value) -> Value:
    excess, times = _label_margins(x, target)
    active = to(excess > 0, x.dtype) * unsqueeze(times, 2)
    return _from_rows(grad, reduced(active, "add", 1) - reduced(active, "add", 2), x, reduction)
