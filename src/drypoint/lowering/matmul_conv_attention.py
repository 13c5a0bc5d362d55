"""Matrix products, convolution and attention, with their backwards."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from drypoint.ir import ops
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Shape, product
from drypoint.ir.strides import dense, dot, replaced
from drypoint.lowering.assumptions import assume_at_most, assume_equal, fixed, is_at_most
from drypoint.lowering.helpers import (
    Scalar,
    Sizes,
    along,
    conform,
    expand,
    full,
    known,
    merge_axes,
    reshape,
    scaled,
    split_axis,
    to,
    wanted,
    widened,
)
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import flip, narrow, pad, transpose, unsqueeze

Ints = tuple[int, ...]


def _product(a: Value, b: Value) -> Value:
    """Half floats are summed in float32, and stay that."""
    return ops.matmul(widened(conform(a, (*b.shape[:-2], a.shape[-2], b.shape[-2]))), widened(b))


lowers("mm bmm")(lambda a, b: to(_product(a, b), a.dtype))
lowers("mv")(lambda a, x: to(reshape(_product(a, unsqueeze(x, 1)), a.shape[:1]), a.dtype))
lowers("dot vdot")(lambda a, b: to(reduced(widened(a) * widened(conform(b, a.shape)), "add"), a.dtype))


@lowers("addmm baddbmm")
def _addmm(bias: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    only_if(known(alpha) != 0)
    result = scaled(_product(a, b), alpha)
    return to(result if known(beta) == 0 else result + expand(scaled(widened(bias), beta), result.shape), a.dtype)


class _Phases(NamedTuple):
    """A run of a transposed convolution's phases along one axis, each of which meets `taps` taps of the kernel."""

    first: int
    number: int
    taps: int


def _phases(length: int, stride: int) -> list[_Phases]:
    taps, longer = divmod(length, stride)
    runs = [_Phases(0, longer, taps + 1), _Phases(longer, stride - longer, taps)]
    return [run for run in runs if run.number and run.taps]


def _woven(first: Iterable[Any], second: Iterable[Any]) -> list[Any]:
    return [item for pair in zip(first, second) for item in pair]


class _Convolution(NamedTuple):
    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int

    @classmethod
    def of(cls, rank: int, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> "_Convolution":
        return cls(_each(stride, rank), _each(padding, rank), _each(dilation, rank), fixed(groups))

    def _padded(self, x: Value, window: Shape) -> Value:
        x = pad(x, self.padding, self.padding)
        for size, length, dilation in zip(x.shape[2:], window, self.dilation):
            assume_at_most(dilation * (length - 1) + 1, size)
        return x

    def forward(self, x: Value, weight: Value) -> Value:
        x = self._padded(conform(x, replaced(x.shape, 1, weight.shape[1] * self.groups)), weight.shape[2:])
        return ops.conv(x, weight, stride=self.stride, dilation=self.dilation, groups=self.groups)

    def transposed(self, x: Value, weight: Value, area: Sizes) -> Value:
        """The gradient of `forward`'s input, whose last sizes are `area`, from `x`, that of its result."""
        inputs, _, *window = weight.shape
        x = conform(x, replaced(x.shape, 1, inputs))
        weight = transpose(split_axis(weight, 0, self.groups, inputs // self.groups), 1, 2)
        weight = merge_axes(weight, 0)
        if max(self.stride) > 1 and max(self.dilation) == 1:
            whole = self._by_phases(x, weight)
            high = [n + p - m for n, p, m in zip(area, self.padding, whole.shape[2:])]
            return pad(whole, [-p for p in self.padding], high)
        for axis, step in enumerate(self.stride, 2):  # a plain convolution, over the input spread out by the stride
            gaps = [step - 1] + [0] * (x.rank - axis - 1)
            x = merge_axes(pad(unsqueeze(x, axis + 1), [0] * len(gaps), gaps), axis)
        reaches = [d * (k - 1) for d, k in zip(self.dilation, window)]
        low = [reach - p for reach, p in zip(reaches, self.padding)]
        x = pad(x, low, [n + p - m for n, p, m in zip(area, self.padding, x.shape[2:])])
        return self._reversed(x, weight)

    def _reversed(self, x: Value, weight: Value) -> Value:
        ones = (1,) * len(self.stride)
        return ops.conv(x, flip(weight, range(2, x.rank)), stride=ones, dilation=self.dilation, groups=self.groups)

    def _by_phases(self, x: Value, weight: Value) -> Value:
        """Results that are a stride apart meet the same taps. Each such phase is one more filter.

        Phases that have fewer taps get a convolution of their own: a tap of zero would spread a NaN too far.
        """
        (filters, channels, *window), rank = weight.shape, len(self.stride)
        taps = [-(-fixed(length) // step) for length, step in zip(window, self.stride)]
        weight = pad(weight, [0] * rank, [n * step - length for n, step, length in zip(taps, self.stride, window)])
        weight = conform(weight, (filters, channels, *(n * step for n, step in zip(taps, self.stride))))
        weight = reshape(weight, (filters, channels, *_woven(taps, self.stride)))
        count, positions = x.shape[0], [size + n - 1 for size, n in zip(x.shape[2:], taps)]
        x = pad(x, [n - 1 for n in taps], [n - 1 for n in taps])
        result = full((count, *_woven(positions, self.stride), filters), 0, x.dtype)
        strides = dense(result.shape)
        for runs in itertools.product(*(_phases(fixed(length), step) for length, step in zip(window, self.stride))):
            offset = dot([run.first for run in runs], strides[2:-1:2])
            result = ops.update(result, self._of_phases(x, weight, runs), strides=strides, offset=offset)
        result = reshape(result, (count, *(n * step for n, step in zip(positions, self.stride)), filters))
        return ops.permute(result, axes=(0, rank + 1, *range(1, rank + 1)))

    def _of_phases(self, x: Value, weight: Value, runs: Sequence[_Phases]) -> Value:
        """The results at these phases, as `[batch, position, phase, position, phase, ..., filter]`."""
        (filters, channels, *_), rank, phases = weight.shape, len(runs), [run.number for run in runs]
        for axis, run in enumerate(runs):
            unused = weight.shape[2 + 2 * axis] - run.taps
            x = narrow(x, 2 + axis, unused, x.shape[2 + axis] - unused)
            weight = narrow(narrow(weight, 2 + 2 * axis, 0, run.taps), 3 + 2 * axis, run.first, run.number)
        weight = split_axis(weight, 0, self.groups, each := filters // self.groups)
        weight = ops.permute(weight, axes=(0, *range(4, weight.rank, 2), 1, 2, *range(3, weight.rank, 2)))
        y = self._reversed(x, reshape(weight, (filters * math.prod(phases), channels, *(run.taps for run in runs))))
        count, _, *positions = y.shape
        y = reshape(ops.permute(y, axes=(0, *range(2, y.rank), 1)), (count, *positions, self.groups, *phases, each))
        woven = _woven(range(1, rank + 1), range(rank + 2, 2 * rank + 2))
        return merge_axes(ops.permute(y, axes=(0, *woven, rank + 1, y.rank - 1)), y.rank - 2)

    def of_weight(self, x: Value, gradient: Value, weight: Value) -> Value:
        x = self._padded(conform(x, replaced(x.shape, 1, weight.shape[1] * self.groups)), window := weight.shape[2:])
        options = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        gradient = conform(gradient, ops.conv.rule(x.type, weight.type, **options).shape)
        return ops.conv_weight(x, gradient, size=window, **options)


def _each(values: Sizes, rank: int) -> Ints:
    return tuple(map(fixed, values)) * (rank // len(values))


@lowers("convolution _convolution")
def _convolution(x: Value, weight: Value, bias: Any, *options: Any) -> Value:
    stride, padding, dilation, transposed, extra, groups = options[:6]
    only_if(0 not in weight.shape and x.dtype is weight.dtype)
    dtype, rank = x.dtype, x.rank - 2
    c, x, weight = _Convolution.of(rank, stride, padding, dilation, groups), widened(x), widened(weight)
    if transposed:
        sizes = zip(x.shape[2:], weight.shape[2:], c.stride, c.padding, c.dilation, _each(extra, rank))
        area = [(n - 1) * s - 2 * p + d * (k - 1) + 1 + e for n, k, s, p, d, e in sizes]
        only_if(all(is_at_most(1, size) for size in (*area, *x.shape[2:])))
        result = conform(result := c.transposed(x, weight, area), (*result.shape[:2], *area))
    else:
        result = c.forward(x, weight)
    return to(result if bias is None else result + along(widened(conform(bias, result.shape[1:2])), 1, x.rank), dtype)


@lowers("convolution_backward")
def _convolution_backward(gradient: Value, x: Value, weight: Value, bias_shape: Any, *options: Any) -> list[Value]:
    stride, padding, dilation, transposed, _, groups, mask = options
    only_if(0 not in weight.shape and all(is_at_most(1, size) for size in (*x.shape[2:], *gradient.shape[2:])))
    dtype, c = x.dtype, _Convolution.of(x.rank - 2, stride, padding, dilation, groups)
    gradient, x, weight = widened(gradient), widened(x), widened(weight)
    if transposed:
        of_input = c.forward(gradient, weight)
        extra = [n - m for n, m in zip(of_input.shape[2:], x.shape[2:])]  # output padding as large as the stride
        of_weight = c.of_weight(gradient, pad(x, [0] * len(extra), extra), weight)
        of_input = pad(of_input, [0] * len(extra), [-n for n in extra])
    else:
        of_input, of_weight = c.transposed(gradient, weight, x.shape[2:]), c.of_weight(x, gradient, weight)
    results = conform(of_input, x.shape), of_weight, reduced(gradient, "add", (0, *range(2, x.rank)))
    return [to(result, dtype) for result in wanted(mask, *results)]


def _attention_operands(q: Value, k: Value, v: Value, mask: Value | None) -> list[Value]:
    """In float32 or wider. Where several heads of queries share one of keys and values, that is an axis of its own."""
    (batch, heads, queries, head), shared, keys = q.shape, k.shape[1], k.shape[2]
    if heads != shared:
        heads, shared = fixed(heads), fixed(shared)
    only_if(shared and is_at_most(1, keys))
    assume_equal(head, v.shape[3])
    q = conform(widened(q), (batch, heads, queries, fixed(head)))
    k, v = (conform(widened(x), (batch, shared, keys, q.shape[3])) for x in (k, v))
    bias = [] if mask is None else [expand(to(mask, q.dtype), (*q.shape[:3], keys))]
    if shared == q.shape[1]:
        return [q, k, v, *bias]
    q, *bias = (split_axis(x, 1, shared, x.shape[1] // shared) for x in (q, *bias))
    return [q, *(expand(unsqueeze(x, 2), q.shape[:3] + x.shape[2:]) for x in (k, v)), *bias]


def _attention_options(q: Value, dropout: Scalar, causal: bool, scale: Any) -> dict[str, Any]:
    only_if(known(dropout) == 0 and fixed(q.shape[-1]))
    return {"scale": 1 / math.sqrt(fixed(q.shape[-1])) if scale is None else float(known(scale)), "causal": causal}


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    q: Value, k: Value, v: Value, dropout: Scalar = 0, causal: bool = False, attn_mask: Any = None, scale: Any = None
) -> list[Value]:
    options, operands = _attention_options(q, dropout, causal, scale), _attention_operands(q, k, v, attn_mask)
    result, logsumexp = ops.attention(*operands, **options, logsumexp=True)
    if result.rank > q.rank:
        result, logsumexp = merge_axes(result, 1), merge_axes(logsumexp, 1)
    return [to(conform(result, q.shape), q.dtype), conform(logsumexp, q.shape[:3])]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    gradient: Value, q: Value, k: Value, v: Value, *rest: Any, attn_mask: Any = None, scale: Any = None
) -> Sequence[Value]:
    result, logsumexp, dropout, causal = rest
    options, operands = _attention_options(q, dropout, causal, scale), _attention_operands(q, k, v, attn_mask)
    shape = operands[0].shape
    plain = (shape[0], product(shape[1:-2]), *shape[-2:])
    gradient, result = (reshape(conform(widened(x), plain), shape) for x in (gradient, result))
    logsumexp, delta = reshape(conform(logsumexp, plain[:3]), shape[:-1]), reduced(gradient * result, "add", -1)
    of_q, of_k, of_v = ops.attention_backward(gradient, logsumexp, delta, *operands, **options)
    if of_q.rank > q.rank:
        of_q, of_k, of_v = merge_axes(of_q, 1), reduced(of_k, "add", 2), reduced(of_v, "add", 2)
    return [to(conform(found, x.shape), x.dtype) for found, x in zip((of_q, of_k, of_v), (q, k, v))]
