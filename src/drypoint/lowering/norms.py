"""Layer, group, batch and weight normalisation, and their backwards."""

from collections.abc import Sequence
from typing import Any

from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, product
from drypoint.ir.strides import pick
from drypoint.lowering.assumptions import assume_equal, is_at_most
from drypoint.lowering.helpers import (
    Scalar,
    Sizes,
    along,
    conform,
    count,
    derived,
    full,
    refit,
    reshape,
    split_axis,
    wanted,
)
from drypoint.lowering.reductions import average, moments, norm, reduced
from drypoint.lowering.registry import Updates, lowers, only_if

Mask = Sequence[bool]


def _standardise(x: Value, axes: Sequence[int], eps: Scalar) -> tuple[Value, Value, Value]:
    """The mean, the reciprocal of the standard deviation, and the variance."""
    only_if(all(is_at_most(1, size) for size in pick(x.shape, axes)))
    variance, centre = moments(x, axes, x.dtype)
    return centre, pw.rsqrt(variance + eps), variance


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_standardising(grad: Value, standard: Value, scale: Value, axes: Sequence[int]) -> Value:
    """The gradient of `x`, from that of `standard = (x - mean) * scale`."""
    return (grad - average(grad, axes) - standard * average(grad * standard, axes)) * scale


def _summed_to(x: Value, rank: int) -> Value:
    return reduced(x, "add", range(x.rank - rank)) if x.rank > rank else x


@lowers("native_layer_norm")
def _layer_norm(x: Value, shape: Sizes, weight: Any, bias: Any, eps: Scalar) -> list[Value]:
    x = conform(x, (*x.shape[: -len(shape)], *shape))
    centre, scale, _ = _standardise(x, range(x.rank - len(shape), x.rank), eps)
    return [
        _affine((x - centre) * scale, weight and conform(weight, shape), bias and conform(bias, shape)),
        centre,
        scale,
    ]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Value, x: Value, shape: Sizes, centre: Value, scale: Value, weight: Any, bias: Any, mask: Mask
) -> list[Value]:
    rank = len(shape)
    x = conform(x, (*x.shape[:-rank], *shape))
    grad, rows = conform(grad, x.shape), (*x.shape[:-rank], *[1] * rank)
    centre, scale = refit(centre, rows), refit(scale, rows)
    # Spelled unlike the forward's, so that it is computed again from `x` rather than kept in memory.
    standard = (centre - x) * -scale
    of_input = _through_standardising(_affine(grad, weight, None), standard, scale, range(x.rank - rank, x.rank))
    return wanted(mask, of_input, _summed_to(grad * standard, rank), _summed_to(grad, rank))


def _per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [vector and along(refit(vector, x.shape[1:2]), 1, x.rank) for vector in vectors]


def _in_groups(x: Value, channels: Size, groups: Size) -> Value:
    assume_equal(x.shape[1], channels)
    return split_axis(x, 1, groups, channels // groups)


@lowers("native_group_norm")
def _group_norm(
    x: Value, weight: Any, bias: Any, batch: Size, channels: Size, area: Size, groups: Size, eps: Scalar
) -> list[Value]:
    assume_equal(product(x.shape), batch * channels * area)
    grouped = _in_groups(x, channels, groups)
    x = reshape(grouped, (x.shape[0], product(grouped.shape[1:3]), *x.shape[2:]))
    centre, scale, _ = _standardise(grouped, range(2, grouped.rank), eps)
    weight, bias = (
        v and _in_groups(reshape(v, (1, *v.shape)), channels, groups) for v in _per_channel(x, weight, bias)
    )
    result = _affine(grouped - centre, _affine(scale, weight, None), bias)
    return [reshape(result, x.shape), reshape(centre, grouped.shape[:2]), reshape(scale, grouped.shape[:2])]


@lowers("native_group_norm_backward")
def _group_norm_backward(grad: Value, x: Value, centre: Value, scale: Value, weight: Any, *rest: Any) -> list[Value]:
    _, channels, _, groups, mask = rest
    grad, grouped = (_in_groups(y, channels, groups) for y in (conform(grad, x.shape), x))
    centre, scale = (along(conform(y, grouped.shape[:2]), 1, grouped.rank) for y in (centre, scale))
    weight = weight and along(refit(weight, grouped.shape[1:3]), 2, grouped.rank)
    standard, others = (grouped - centre) * scale, (0, *range(3, grouped.rank))
    of_input = _through_standardising(_affine(grad, weight, None), standard, scale, range(2, grouped.rank))
    of_weight, of_bias = (refit(reduced(y, "add", others), (channels,)) for y in (grad * standard, grad))
    return wanted(mask, refit(of_input, x.shape), of_weight, of_bias)


def _with_channels_of(x: Value, *vectors: Value | None) -> Value:
    """`x`, its number of channels spelled as in the first of `vectors` that there is."""
    sizes = [product(vector.shape) for vector in vectors if vector is not None]
    return conform(x, (x.shape[0], sizes[0], *x.shape[2:])) if sizes else x


@lowers("native_batch_norm")
def _batch_norm(
    x: Value, weight: Any, bias: Any, old_mean: Any, old_variance: Any, training: bool, momentum: Scalar, eps: Scalar
) -> Any:
    x = _with_channels_of(x, weight, old_mean)
    only_if(all(is_at_most(1, size) for size in x.shape))
    if not training:
        scale = _affine(pw.rsqrt(old_variance + eps), weight, None)
        nothing = full((0,), 0, x.dtype)
        return _affine(x, *_per_channel(x, scale, _affine(-old_mean * scale, None, bias))), nothing, nothing
    centre, inverse, variance = (reshape(y, x.shape[1:2]) for y in _standardise(x, (0, *range(2, x.rank)), eps))
    size = count(product((x.shape[0], *x.shape[2:])), x.dtype)
    shift, scale, offset = _per_channel(x, centre, _affine(inverse, weight, None), bias)
    running = [(old_mean, centre), (old_variance, variance * (size / (size - 1)))]
    updates = [new * momentum + old * derived(lambda m: 1 - m, momentum) for old, new in running if old is not None]
    return Updates([_affine(x - shift, scale, offset), centre, inverse], updates)


@lowers("_native_batch_norm_legit")
def _legit_batch_norm(x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    statistics, (training, momentum, eps) = rest[:-3], rest[-3:]
    only_if(training or statistics)
    result = _batch_norm(x, weight, bias, *(statistics or (None, None)), training, momentum, eps)
    return result if training else Updates(result, list(statistics))


lowers("_native_batch_norm_legit_no_training")(lambda *args: _batch_norm(*args[:5], False, *args[5:]))


@lowers("_batch_norm_with_update")
def _batch_norm_with_update(*args: Any) -> Updates:
    results, updates = _batch_norm(*args[:5], True, *args[5:])
    return Updates([*results, full((0,), 0, DType.u8)], updates)  # the last is space that only a GPU needs


@lowers("native_batch_norm_backward")
def _batch_norm_backward(
    grad: Value, x: Value, weight: Any, old_mean: Any, old_variance: Any, centre: Any, inverse: Any, *rest: Any
) -> list[Value]:
    training, eps, mask = rest
    if not training:
        centre, inverse = old_mean, pw.rsqrt(old_variance + eps)
    x = _with_channels_of(x, centre)
    grad, others = conform(grad, x.shape), (0, *range(2, x.rank))
    shift, scale = _per_channel(x, centre, _affine(inverse, weight, None))
    # Spelled unlike the forward's `x - shift`, so that it is computed again rather than kept in memory.
    of_bias, of_weight = reduced(grad, "add", others), reduced(grad * (shift - x), "add", others) * -inverse
    if training:
        size = count(product(pick(x.shape, others)), x.dtype)
        level, slope = _per_channel(x, of_bias / size, of_weight * inverse / size)
        grad = grad - level - (x + -shift) * slope
    return wanted(mask, grad * scale, of_weight, of_bias)


lowers("batch_norm_backward")(lambda *args: _batch_norm_backward(*args[:-1]))


def _all_but(v: Value, dim: int) -> list[int]:
    only_if(v.rank > 1)
    return [axis for axis in range(v.rank) if axis != dim % v.rank]


@lowers("_weight_norm_interface")
def _weight_norm(v: Value, g: Value, dim: int = 0) -> list[Value]:
    length = norm(v, 2, _all_but(v, dim), keepdim=True)
    return [v * (refit(g, length.shape) / length), refit(length, g.shape)]


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(grad: Value, v: Value, g: Value, length: Value, dim: int) -> list[Value]:
    overlap = reduced(grad * v, "add", _all_but(v, dim), keepdim=True)
    gain, length = refit(g, overlap.shape), refit(length, overlap.shape)
    return [(grad - v * (overlap / (length * length))) * (gain / length), refit(overlap / length, g.shape)]
