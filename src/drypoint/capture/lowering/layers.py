"""Matrix products, convolution, pooling and attention."""

import math
from collections.abc import Sequence
from typing import Any

from drypoint.capture.lowering.indexing import take
from drypoint.capture.lowering.reductions import mean, reduced
from drypoint.capture.lowering.shapes import flip, pad, transpose, unsqueeze
from drypoint.capture.lowering.table import along, expand, full, lowers, only_if, positions, reshape, to
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, hint, product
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


def _each(values: Ints | int, rank: int) -> tuple[int, ...]:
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
    stride, padding, dilation = (_each(values, rank) for values in (stride, padding, dilation))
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
        x, stride = pad(x, low, [n + e - (s - 1) for n, e, s in zip(low, _each(extra, rank), stride)]), (1,) * rank
    else:
        x = pad(x, padding, padding)
    result = ops.conv(x, weight, stride=stride, dilation=dilation, groups=groups)
    return result if bias is None else result + along(bias, 1, x.rank)


class _Pool:
    """The windows of a pooling over the last `rank` axes of `x`."""

    def __init__(
        self, x: Value, rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
    ) -> None:
        self.size, self.stride, self.padding, self.dilation = (
            _each(v, rank) for v in (size, stride or size, padding, dilation)
        )
        self.area, self.axes = x.shape[-rank:], range(-rank, 0)
        self.beyond: list[Size] = []  # what the last window needs past the padding
        for n, k, s, p, d in zip(map(hint, self.area), self.size, self.stride, self.padding, self.dilation):
            reach = d * (k - 1) + 1
            last = (n + 2 * p - reach + (s - 1) * ceil) // s
            last -= ceil and last * s >= n + p
            self.beyond.append(last * s + reach - n - 2 * p)

    def windows(self, x: Value, outside: Number, padded: bool = False) -> Value:
        low = (0,) * len(self.area) if padded else self.padding
        x = pad(x, low, [p + extra for p, extra in zip(low, self.beyond)], outside)
        return ops.windows(x, size=self.size, stride=self.stride, dilation=self.dilation)


def _poolings(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def largest(
        x: Value, size: Ints, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> Any:
        pool = _Pool(x, rank, size, stride, padding, dilation, ceil)
        values, none = pool.windows(x, x.dtype.limits[0]), DType.i64.limits[1]
        index = pool.windows(reshape(ops.iota(size=product(pool.area)), pool.area), none)
        best = reduced(values, "maximum", pool.axes, keepdim=True)
        # The first of the largest, but the last NaN.
        first = reduced(
            pw.where(pw.isnan(values), ~index, pw.where(pw.eq(values, best), index, none)), "minimum", pool.axes
        )
        return reshape(best, first.shape), pw.where(first < 0, ~first, first)

    @lowers(f"avg_pool{rank}d")
    def average(
        x: Value,
        size: Ints,
        stride: Ints = (),
        padding: Any = 0,
        ceil: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Value:
        pool = _Pool(x, rank, size, stride, padding, (1,), ceil)
        ones = full([n + 2 * p * count_padding for n, p in zip(pool.area, pool.padding)], 1, x.dtype)
        counts = divisor or reduced(pool.windows(ones, 0, padded=count_padding), "add", pool.axes)
        return reduced(pool.windows(x, 0), "add", pool.axes) / counts


_poolings(2)
_poolings(3)


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Value, sizes: Ints) -> Value:
    only_if(0 not in sizes)
    for axis, bins in enumerate(sizes, x.rank - len(sizes)):
        n = hint(x.shape[axis])
        if n % bins == 0:
            x = mean(reshape(x, replaced(x.shape, axis, bins, n // bins)), axis + 1)
            continue
        number, shape = positions((bins, 1), 0), (bins, n // bins + 2, *[1] * (x.rank - axis - 1))
        start, end = pw.quotient(number * n, bins), pw.quotient((number + 1) * n + (bins - 1), bins)
        index = start + ops.iota(size=shape[1])
        total = reduced(pw.where(reshape(index < end, shape), take(x, axis, index), 0), "add", axis + 1)
        x = total / to(reshape(end - start, replaced(shape, 1)), x.dtype)
    return x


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
