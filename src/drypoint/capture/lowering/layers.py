"""Matrix products, convolution and attention."""

import math
from collections.abc import Sequence
from typing import Any

from drypoint.capture.lowering.reductions import reduced
from drypoint.capture.lowering.shapes import flip, pad, transpose, unsqueeze
from drypoint.capture.lowering.table import along, expand, lowers, only_if, positions, reshape, to
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import Number
from drypoint.ir.graph import Value
from drypoint.ir.sizes import hint
from drypoint.ir.strides import replaced

Ints = Sequence[int]

lowers("mm bmm")(lambda a, b: ops.matmul(a, b))
lowers("mv")(lambda a, x: reshape(ops.matmul(a, unsqueeze(x, 1)), a.shape[:1]))
lowers("dot vdot")(lambda a, b: reduced(a * b, "add"))


@lowers("addmm baddbmm")
def _addmm(bias: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    result = ops.matmul(a, b)
    only_if(alpha != 0)
    result = result if alpha == 1 else result * alpha
    return result if beta == 0 else result + (bias if beta == 1 else bias * beta)


def each(values: Ints | int, rank: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank // len(values))


@lowers("convolution _convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
    *options: bool,
) -> Value:
    rank = x.rank - 2
    stride, padding, dilation = (each(values, rank) for values in (stride, padding, dilation))
    only_if(0 not in weight.shape)
    if transposed:  # a plain convolution, with the kernel reversed, over the input spread out by the stride
        for axis, step in enumerate(stride, 2):
            gaps = [step - 1] + [0] * (x.rank - axis - 1)
            x = reshape(
                pad(unsqueeze(x, axis + 1), [0] * len(gaps), gaps), replaced(x.shape, axis, x.shape[axis] * step)
            )
        inputs, outputs, *window = weight.shape
        weight = transpose(reshape(flip(weight, range(2, x.rank)), (groups, inputs // groups, outputs, *window)), 1, 2)
        weight = reshape(weight, (groups * outputs, inputs // groups, *window))
        low = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding)]
        x, stride = pad(x, low, [n + e - (s - 1) for n, e, s in zip(low, each(extra, rank), stride)]), (1,) * rank
    else:
        x = pad(x, padding, padding)
    result = ops.conv(x, weight, stride=stride, dilation=dilation, groups=groups)
    return result if bias is None else result + along(bias, 1, x.rank)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    q: Value, k: Value, v: Value, dropout: float = 0, causal: bool = False, attn_mask: Any = None, scale: Any = None
) -> list[Value]:
    only_if(dropout == 0)
    batch, heads, queries, head = q.shape
    shared = (batch, k.shape[1], heads // k.shape[1])  # several heads of queries may share one of keys and values
    scale = 1 / math.sqrt(hint(head)) if scale is None else float(scale)
    bias = [] if attn_mask is None else [expand(to(attn_mask, q.dtype), (batch, heads, queries, k.shape[2]))]
    if shared[2] != 1:
        q, *bias = (reshape(x, shared + x.shape[2:]) for x in (q, *bias))
        k, v = (expand(unsqueeze(x, 2), shared + x.shape[2:]) for x in (k, v))
    result = reshape(ops.attention(q, k, v, *bias, scale=scale, causal=causal), (batch, heads, queries, v.shape[-1]))
    scores = sum(bias, ops.matmul(q, transpose(k, -1, -2)) * scale)
    if causal:
        scores = pw.where(positions(scores.shape[-2:], 1) <= positions(scores.shape[-2:], 0), scores, -math.inf)
    top = reduced(scores, "maximum", -1, keepdim=True)
    log_total = top + pw.log(reduced(pw.exp(scores - top), "add", -1, keepdim=True))  # dead unless it is asked for
    return [result, reshape(log_total, (batch, heads, queries))]
