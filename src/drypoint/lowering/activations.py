"""Activations that take options, and the backwards of all of them."""

import math
from typing import Any

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.pointwise import where
from drypoint.ir.strides import replaced
from drypoint.lowering.elementwise import clamp
from drypoint.lowering.helpers import Scalar, axis_of, conform, derived, insist, known, narrow, promote, to
from drypoint.lowering.registry import lowers

lowers("hardtanh")(lambda x, low=-1, high=1: clamp(x, to(low, x.dtype), to(high, x.dtype)))
lowers("gelu")(lambda x, approximate="none": pw.gelu_tanh(x) if approximate == "tanh" else pw.gelu(x))
lowers("leaky_relu")(lambda x, slope=0.01: pw.leaky_relu(x, slope))
lowers("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
lowers("hardshrink")(lambda x, limit=0.5: where(pw.absolute(x) <= limit, 0, x))


@lowers("softshrink")
def _softshrink(x: Value, limit: Scalar = 0.5) -> Value:
    insist((x.literal(limit) >= 0) & ~pw.isinf(x.literal(limit)), "softshrink takes no negative or infinite lambda")
    return where(x > limit, x - limit, where(-x > limit, x + limit, x * 0))


@lowers("elu")
def _elu(x: Value, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Value:
    return where(x > 0, x * scale, pw.expm1(x * input_scale) * (x.literal(alpha) * scale))


lowers("celu")(lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / known(alpha)))


@lowers("softplus")
def _softplus(x: Value, beta: Scalar = 1, threshold: Scalar = 20) -> Value:
    return where(x * beta > threshold, x, pw.log1p(pw.exp(x * beta)) / beta)


def log_sigmoid(x: Value) -> Value:
    return pw.minimum(x, 0) - pw.log1p(pw.exp(-pw.absolute(x)))


lowers("log_sigmoid_forward")(lambda x: [log_sigmoid(x), pw.exp(-pw.absolute(x))])


def _halves(x: Value, dim: int) -> tuple[Value, Value]:
    axis = axis_of(x, dim)
    half = x.shape[axis] // 2
    x = conform(x, replaced(x.shape, axis, 2 * half))
    return narrow(x, axis, 0, half), narrow(x, axis, half, half)


@lowers("glu")
def _glu(x: Value, dim: int = -1) -> Value:
    value, gate = _halves(x, dim)
    return value * pw.sigmoid(gate)


@lowers("glu_backward")
def _glu_backward(grad: Value, x: Value, dim: int) -> Value:
    value, gate = _halves(x, dim)
    opened = pw.sigmoid(gate)
    return ops.concat(grad * opened, (1 - opened) * opened * value * grad, axis=axis_of(x, dim))


@lowers("threshold_backward")
def _threshold_backward(grad: Value, x: Value, threshold: Scalar) -> Value:
    grad, x = promote(grad, x)
    return where(x <= threshold, 0, grad)


lowers("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
lowers("tanh_backward")(lambda grad, y: grad * (1 - y * y))
lowers("hardtanh_backward")(lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
lowers("hardsigmoid_backward")(lambda grad, x: where(pw.absolute(x) < 3, grad / 6, 0))
lowers("hardswish_backward")(lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)))
lowers("hardshrink_backward softshrink_backward")(lambda grad, x, limit: where(pw.absolute(x) <= limit, 0, grad))
lowers("log_sigmoid_backward")(lambda grad, x, buffer: grad * pw.sigmoid(-x))
lowers("native_dropout_backward")(lambda grad, mask, scale: grad * to(mask, grad.dtype) * scale)
lowers("_prelu_kernel_backward")(lambda grad, x, slope: [where(x > 0, grad, grad * slope), where(x > 0, 0, x * grad)])


@lowers("leaky_relu_backward")
def _leaky_relu_backward(grad: Value, x: Value, slope: Scalar, is_result: bool) -> Value:
    if is_result:
        insist(to(slope, DType.f64) >= 0, "an in-place leaky_relu with a negative slope has no gradient")
    return where(x > 0, grad, grad * slope)


@lowers("elu_backward")
def _elu_backward(grad: Value, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, x: Value) -> Value:
    depth = derived(lambda a, b: a * b, alpha, scale)
    if is_result:
        insist(to(alpha, DType.f64) >= 0, "an in-place elu with a negative alpha has no gradient")
    slope = x + depth if is_result else pw.exp(x * input_scale) * depth
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@lowers("gelu_backward")
def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        square, steepness = x * x, math.sqrt(2 / math.pi)
        level = pw.tanh((x + square * x * 0.044715) * steepness)
        return grad * (0.5 * (1 + level) + 0.5 * x * (1 - level * level) * (steepness * (1 + square * (3 * 0.044715))))
    # The cumulative part is spelled unlike the forward's, so that it is computed again rather than kept in memory.
    density = pw.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 - 0.5 * pw.erf(x * -math.sqrt(0.5)) + x * density)


@lowers("silu_backward")
def _silu_backward(grad: Value, x: Value) -> Value:
    gate = pw.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@lowers("mish_backward")
def _mish_backward(grad: Value, x: Value) -> Value:
    gate = pw.tanh(pw.log1p(pw.exp(x)))
    return grad * (gate + x * pw.sigmoid(x) * (1 - gate * gate))


@lowers("softplus_backward")
def _softplus_backward(grad: Value, x: Value, beta: Scalar, threshold: Scalar) -> Value:
    return where(x * beta > threshold, grad, grad * pw.sigmoid(x * beta))


@lowers("logit_backward")
def _logit_backward(grad: Value, x: Value, eps: Any = None) -> Value:
    slope = grad / (x * (1 - x))
    if eps is None or known(eps) < 0:
        return where((x < 0) | (x > 1), math.nan, slope)
    return where((x < eps) | (x > 1 - x.literal(eps)), 0, slope)


@lowers("rrelu_with_noise_backward")
def _rrelu_backward(
    grad: Value, x: Value, noise: Value, low: Scalar, high: Scalar, training: bool, is_result: bool
) -> Value:
    if training:
        return grad * noise
    return _leaky_relu_backward(grad, x, derived(lambda a, b: (a + b) / 2, low, high), is_result)
