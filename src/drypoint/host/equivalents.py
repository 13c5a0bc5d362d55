"""Each op of the IR, but for those of `ir.control`, in differentiable calls of torch's.

Tensors go by position and attributes by keyword, as the node has them, but with ints (or `torch.SymInt`) for sizes.
An op with several results gives a list. A result may be a view of an operand. No operand is changed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drypoint.host import integer_equivalents
from drypoint.host.dtypes import FROM_TORCH, TO_TORCH
from drypoint.ir import ops
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS, Graph, Op, TensorType, building
from drypoint.ir.pointwise import Pointwise

Ints = tuple[int, ...]
EQUIVALENTS: dict[Op, Callable[..., Any]] = dict(integer_equivalents.EQUIVALENTS)
_SCATTERED = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def _equivalent(function: Callable[..., Any]) -> Callable[..., Any]:
    EQUIVALENTS[OPS[function.__name__.strip("_")]] = function
    return function


@_equivalent
def _full(*, value: Any, shape: Ints, dtype: DType) -> Tensor:
    return torch.full(shape, dtype.convert(value) if type(value) is int else value, dtype=TO_TORCH[dtype])


@_equivalent
def _iota(*, size: int) -> Tensor:
    return torch.arange(size)


@_equivalent
def _constant(*, data: bytes, shape: Ints, dtype: DType) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=TO_TORCH[dtype])
    return torch.frombuffer(bytearray(data), dtype=TO_TORCH[dtype]).reshape(shape)


@_equivalent
def _slice(x: Tensor, *, axis: int, start: int, size: int, step: int) -> Tensor:
    if step > 0:
        return x[(slice(None),) * axis + (slice(start, start + size * step, step),)]
    return x.index_select(axis, torch.arange(size, device=x.device) * step + start)


@_equivalent
def _windows(x: Tensor, *, size: Ints, stride: Ints, dilation: Ints) -> Tensor:
    for axis, (length, step, gap) in enumerate(zip(size, stride, dilation), x.ndim - len(size)):
        x = x.unfold(axis, (length - 1) * gap + 1, step)[..., ::gap]
    return x


@_equivalent
def _strided(x: Tensor, *, shape: Ints, strides: Ints, offset: int) -> Tensor:
    return x.contiguous().view(-1)[offset:].as_strided(shape, strides)


@_equivalent
def _update(x: Tensor, part: Tensor, *, strides: Ints, offset: int) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    result.as_strided(part.shape, strides, offset).copy_(part)
    return result


@_equivalent
def _pad(x: Tensor, *, low: Ints, high: Ints, value: Any) -> Tensor:
    return torch.constant_pad_nd(x, [amount for pair in reversed([*zip(low, high)]) for amount in pair], value)


def _clamped(x: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
    return [index.clamp(0, size - 1) for index, size in zip(indices, x.shape)]


@_equivalent
def _gather(x: Tensor, *indices: Tensor) -> Tensor:
    return torch.ops.aten.index(x, _clamped(x, indices))


@_equivalent
def _scatter(x: Tensor, values: Tensor, *indices: Tensor, combine: str | None) -> Tensor:
    first, *others = _clamped(x, indices)
    for index, size in zip(others, x.shape[1:]):
        first = first * size + index
    flat, rest = x.flatten(0, len(others)), x.shape[len(indices) :]
    values = values.reshape(first.numel(), *rest)
    index = first.reshape(first.numel(), *[1] * len(rest)).expand(values.shape)
    if combine is None:
        return flat.scatter(0, index, values).reshape(x.shape)
    return flat.scatter_reduce(0, index, values, _SCATTERED[combine]).reshape(x.shape)


@_equivalent
def _reduce(x: Tensor, *, combine: str, axes: Ints) -> Tensor:
    if not axes:
        return x
    if combine == "add":
        return x.sum(axes, keepdim=True, dtype=x.dtype)
    if combine == "mul":
        for axis in axes:
            x = x.prod(axis, keepdim=True, dtype=x.dtype)
        return x
    if any(type(x.shape[axis]) is int and x.shape[axis] == 0 for axis in axes):
        limits = FROM_TORCH[x.dtype].limits
        return x.new_full([1 if axis in axes else n for axis, n in enumerate(x.shape)], limits[combine == "minimum"])
    return x.amax(axes, keepdim=True) if combine == "maximum" else x.amin(axes, keepdim=True)


@_equivalent
def _scan(x: Tensor, *, combine: str, axis: int) -> Tensor:
    if combine in ("add", "mul"):
        return (x.cumsum if combine == "add" else x.cumprod)(axis).to(x.dtype)
    return (x.cummax if combine == "maximum" else x.cummin)(axis)[0]


@_equivalent
def _conv(x: Tensor, weight: Tensor, *, stride: Ints, dilation: Ints, groups: int) -> Tensor:
    zeros = [0] * len(stride)
    return torch.convolution(x, weight, None, stride, zeros, dilation, False, zeros, groups)


@_equivalent
def _conv_weight(x: Tensor, gradient: Tensor, *, size: Ints, stride: Ints, dilation: Ints, groups: int) -> Tensor:
    weight, zeros = x.new_zeros(gradient.shape[1], x.shape[1] // groups, *size), [0] * len(size)
    options = (stride, zeros, dilation, False, zeros, groups)
    return torch.ops.aten.convolution_backward(gradient, x, weight, None, *options, [False, True, False])[1]


def _without_future(scores: Tensor) -> Tensor:
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1), -math.inf)


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = q @ k.mT * scale if bias is None else q @ k.mT * scale + bias
    return _without_future(scores) if causal else scores


@_equivalent
def _attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float, causal: bool, logsumexp: bool = False
) -> Any:
    if causal and bias is not None:
        bias, causal = _without_future(bias), False
    result = functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)
    if not logsumexp:
        return result
    totals = _scores(q, k, bias, scale, causal).logsumexp(-1)
    return [result, totals.masked_fill(totals == -math.inf, 0)]


@_equivalent
def _attention_backward(
    gradient: Tensor, logsumexp: Tensor, delta: Tensor, *operands: Tensor, scale: float, causal: bool
) -> list[Tensor]:
    q, k, v, *bias = operands
    weights = (_scores(q, k, bias[0] if bias else None, scale, causal) - logsumexp[..., None]).exp()
    of_scores = weights * (gradient @ v.mT - delta[..., None]) * scale
    return [of_scores @ k, of_scores.mT @ q, weights.mT @ gradient]


@_equivalent
def _fft(x: Tensor, *, size: int, kind: str) -> Tensor:
    if kind in ("forward", "from_real"):
        return (torch.fft.fft if kind == "forward" else torch.fft.rfft)(x, size)
    return (torch.fft.ifft if kind == "inverse" else torch.fft.irfft)(x, size, norm="forward")


def _dividing(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """In the IR an integer divisor of zero gives some number, and a `check` beside it reports it."""
    return lambda a, b: divide(a, b if b.is_floating_point() else b.masked_fill(b == 0, 1))


EQUIVALENTS |= {
    ops.reshape: lambda x, *, shape: x.reshape(shape),
    ops.permute: lambda x, *, axes: x.permute(axes),
    ops.expand: lambda x, *, shape: x.expand(shape),
    ops.concat: lambda *parts, axis: torch.cat(parts, axis),
    ops.cast: lambda x, *, dtype: x.to(TO_TORCH[dtype]),
    ops.argsort: lambda x, *, descending: x.argsort(dim=-1, descending=descending, stable=True),
    ops.places: lambda x, *, size: torch.nonzero_static(x.reshape(-1), size=size)[:, 0],
    ops.matmul: torch.matmul,
    ops.complex_: torch.complex,
    ops.parts: lambda z: [*torch.view_as_real(z.resolve_conj()).unbind(-1)],
    ops.pairs: lambda z: torch.view_as_real(z.resolve_conj()),
}
_POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "div", "where", "pow")},
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "quotient": _dividing(lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    **{name: _dividing(getattr(torch, name)) for name in ("fmod", "remainder", "floor_divide")},
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
}


def _by_formula(op: Pointwise) -> Callable[..., Tensor]:
    """For an op that torch has no operator for: its formula, as a graph of other ops, run on torch."""

    def run(*tensors: Tensor) -> Tensor:
        assert op.formula, f"{op.name} has neither a formula nor an equivalent"
        with building(Graph(op.name)) as graph:
            known = {graph.add_input("", TensorType(FROM_TORCH[x.dtype], ())): x for x in tensors}
            result = op.formula(*known)
        for node in graph.nodes:
            known[node.outputs[0]] = EQUIVALENTS[node.op](*(known[value] for value in node.inputs), **node.attrs)
        return known[result]

    return run


for _op in OPS.values():
    if isinstance(_op, Pointwise):
        _named = getattr(torch.ops.aten, _op.aten[0]) if _op.aten else _by_formula(_op)
        EQUIVALENTS[_op] = _POINTWISE.get(_op.name, _named)
