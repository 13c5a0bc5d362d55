"""Random operators. Each takes the draws that eager takes, in the same order, and leaves the same state."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir import strides as layout
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import TensorType, Value, broadcast
from drypoint.ir.sizes import Shape, Size, ceil_div, product
from drypoint.lowering import mersenne
from drypoint.lowering.assumptions import assume_at_most, is_at_most
from drypoint.lowering.composites import composes, require
from drypoint.lowering.elementwise import split_exponent
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    Sizes,
    conform,
    count,
    default_float,
    derived,
    expand,
    flattened,
    insist,
    is_number,
    known,
    narrow,
    reshape,
    to,
    widened,
)
from drypoint.lowering.indexing import take
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import Lowering, declare, declining, only_if
from drypoint.lowering.views import permute, select

_DIGITS = {DType.f32: 24, DType.f64: 53}
_WIDE_RANGE = 1 << 28  # an integer from a range so large takes 64 bits
_BATCH = 16  # normal values are made so many at a time, if there are enough
_MAX_SHUFFLED = (2**32 - 1) // 20  # torch shuffles longer vectors in another way


class _Draws:
    """The generator's state as an operator advances it."""

    def __init__(self, state: Value, strides: Shape | None) -> None:
        self.state, self.strides = state, strides

    def bits(self, size: Size, wide: bool, used: Value | None = None) -> Value:
        """A vector of draws. Those of 32 bits may be negative, as i32."""
        values, self.state = mersenne.draw(self.state, size, DType.i64 if wide else DType.i32, used)
        return values

    def units(self, size: Size, dtype: DType, used: Value | None = None) -> Value:
        """A vector that is uniform over [0, 1)."""
        digits = _DIGITS[dtype]
        return to(self.bits(size, dtype is DType.f64, used) & (2**digits - 1), dtype) * 2.0**-digits

    def laid_out(self, values: Value, shape: Sizes) -> Value:
        """torch fills a result in the order of its memory."""
        order = range(len(shape)) if self.strides is None else layout.memory_order(self.strides)
        return permute(reshape(values, layout.pick(shape, order)), layout.inverse(order))

    def uniform(self, shape: Sizes, dtype: DType) -> Value:
        return self.laid_out(self.units(product(shape), dtype), shape)


def _random(names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        def run(state: Value, *args: Any, strides: Shape | None = None, **kwargs: Any) -> tuple[Any, Value]:
            stream = _Draws(state, strides)
            return declining(function)(stream, *args, **kwargs), stream.state

        declare(names, random=run)
        return function

    return register


def _made(shape: Sizes, dtype: DType) -> TensorType:
    for size in shape:
        assume_at_most(0, size)
    return TensorType(dtype, tuple(shape))


def _computed(dtype: DType) -> DType:
    only_if(dtype.kind in "fh")
    return DType.f64 if dtype is DType.f64 else DType.f32


def _require(condition: Callable[..., Any], message: str, *numbers: Scalar) -> None:
    """Check what eager demands of numbers that are known only at run time."""
    if not all(isinstance(number, int | float) for number in numbers):
        insist(condition(*(to(number, DType.f64) for number in numbers)), message)


@_random("uniform uniform_")
def _uniform(stream: _Draws, x: Value | TensorType, low: Scalar = 0, high: Scalar = 1) -> Value:
    _require(lambda a, b: (a <= b) & (b - a < math.inf), "the range of uniform_ is empty", low, high)
    units = stream.uniform(x.shape, _computed(x.dtype))
    values = widened(to(pw.fma(units, units.literal(high) - low, low), x.dtype))
    return to(pw.where(pw.eq(values, widened(to(high, x.dtype))), low, values), x.dtype)  # it may round up to `high`


_random("rand")(lambda stream, shape, dtype=None, **_: _uniform(stream, _made(shape, dtype or default_float())))
_random("rand_like")(lambda stream, x, dtype=None, **_: _uniform(stream, _made(x.shape, dtype or x.dtype)))


def _coin(stream: _Draws, shape: Sizes, p: Operand) -> Value:
    if isinstance(p, Value):
        p = widened(p)
        insist((p >= 0) & (p <= 1), "a probability is not between 0 and 1")
        return stream.uniform(shape, p.dtype) < expand(p, shape)
    _require(lambda p: (p >= 0) & (p <= 1), "a probability is not between 0 and 1", p)
    limit = to(pw.ceil(to(p, DType.f64) * 2.0**53), DType.i64)  # as `uniform < p`, without a conversion of each draw
    return stream.laid_out((stream.bits(product(shape), wide=True) & (2**53 - 1)) < limit, shape)


@_random("bernoulli")
def _bernoulli(stream: _Draws, x: Value, p: Operand | None = None) -> Value:
    only_if(p is not None or x.dtype.kind in "fh")
    return to(_coin(stream, x.shape, x if p is None else p), x.dtype)


_random("bernoulli_")(lambda stream, x, p=0.5: _bernoulli(stream, x, p))


@_random("native_dropout")
def _dropout(stream: _Draws, x: Value, p: Scalar, train: bool | None) -> list[Value]:
    only_if(x.dtype.kind in "fh" and is_at_most(1, product(x.shape)))
    if train is False:
        return [x, expand(to(True, DType.bool), x.shape)]
    keep = to(derived(lambda p: 1 - p, p), DType.f64)
    mask, values = _coin(stream, x.shape, derived(lambda p: 1 - p, p)), widened(x)
    return [to(values * to(mask, values.dtype) * to(pw.where(keep > 0, 1 / keep, 0), values.dtype), x.dtype), mask]


def _integers(stream: _Draws, x: Value | TensorType, low: Size, high: Size) -> Value:
    assume_at_most(low + 1, high)
    # Floats narrow the range to what they can hold, and a range past the largest i64 needs unsigned arithmetic.
    limit = 2 ** (_DIGITS[x.dtype] if x.dtype in FLOATS else 8 if x.dtype.kind == "h" else 61)
    only_if(x.dtype.kind != "x" and is_at_most(high, limit) and is_at_most(-limit, low))
    if x.dtype.kind in "iub":
        assume_at_most(int(x.dtype.limits[0]), low)
        assume_at_most(high - 1, int(x.dtype.limits[1]))
    size, wide = high - low, is_at_most(_WIDE_RANGE, high - low)
    bits = to(stream.bits(product(x.shape), wide), DType.i64)
    if wide:  # the remainder of an unsigned number, from that of its upper 63 bits
        values = pw.fmod(pw.fmod((bits >> 1) & (2**63 - 1), size) * 2 + (bits & 1), size)
    else:
        values = pw.fmod(bits & (2**32 - 1), size)
    return stream.laid_out(to(values + low, x.dtype), x.shape)


@_random("random random_")
def _random_integers(stream: _Draws, x: Value | TensorType, *bounds: Any) -> Value:
    if not bounds and x.dtype is DType.i64:
        return stream.laid_out(stream.bits(product(x.shape), wide=True) & (2**63 - 1), x.shape)
    only_if(bounds and not isinstance(bounds[-1], Value | None))
    return _integers(stream, x, *(0, *bounds)[-2:])


@_random("randint")
def _randint(stream: _Draws, *args: Any, dtype: DType | None = None, **_: Any) -> Value:
    return _random_integers(stream, _made(args[-1], dtype or DType.i64), *args[:-1])


@_random("randint_like")
def _randint_like(stream: _Draws, x: Value, *bounds: Any, dtype: DType | None = None, **_: Any) -> Value:
    return _random_integers(stream, _made(x.shape, dtype or x.dtype), *bounds)


@_random("randperm")
def _shuffle(stream: _Draws, size: Size, dtype: DType | None = None, **_: Any) -> Value:
    def swap(i: Value, order: Value, draws: Value) -> list[Value]:
        other = i + pw.fmod(to(take(draws, 0, i), DType.i64) & (2**32 - 1), i.literal(size) - i)
        pair = ops.concat(reshape(i, (1,)), reshape(other, (1,)), axis=0)
        return [ops.scatter(order, take(order, 0, narrow(pair, 0, 1, 2, -1)), pair, combine=None)]

    only_if(dtype in (None, DType.i64) and is_at_most(2, size) and is_at_most(size + 1, _MAX_SHUFFLED))
    return repeat(size - 1, swap, [ops.iota(size=size)], [stream.bits(size - 1, wide=False)])[0]


def _box_muller(radial: Value, angular: Value, axis: int) -> Value:
    """Two normal values from each two uniform ones, joined along `axis`. `radial` is the logarithm of one."""
    radius, angle = pw.sqrt(radial * -2), angular * (2 * math.pi)
    return ops.concat(radius * pw.cos(angle), radius * pw.sin(angle), axis=axis)


def _normal_in_batches(stream: _Draws, size: Size, dtype: DType) -> Value:
    """A ragged tail is made by one more batch, over the last elements."""
    whole, ragged = size // _BATCH, ceil_div(size % _BATCH, _BATCH)
    units = stream.units(size + _BATCH, dtype, used=count(size + ragged * _BATCH, DType.i64))

    def batches(start: Size, number: Size) -> Value:
        halves = reshape(narrow(units, 0, start, number * _BATCH), (number, 2, _BATCH // 2))
        return flattened(_box_muller(pw.log(1 - select(halves, 1, 0)), select(halves, 1, 1), 1))

    front = narrow(batches(0, whole), 0, 0, size - ragged * _BATCH)
    return ops.concat(front, narrow(batches(size, 1), 0, 0, ragged * _BATCH), axis=0)


def _bits_of(x: Value) -> Value:
    """The encoding of a float64 scalar that is zero or normal."""
    mantissa, exponent = split_exponent(pw.absolute(x))
    bits = to(mantissa * 2.0**53, DType.i64) + ((to(exponent, DType.i64) + 1021) << 52)
    return pw.where(pw.eq(x, 0), 0, bits) | (to(pw.signbit(x), DType.i64) << 63)


def _from_bits(bits: Value) -> Value:
    exponent = (bits >> 52) & 0x7FF
    size = to((bits & (2**52 - 1)) | 2**52, DType.f64) * pw.power(2, to(exponent - 1075, DType.f64))
    return pw.where(pw.eq(exponent, 0), 0, pw.where(bits < 0, -size, size))


def _normal_in_pairs(stream: _Draws, size: Size) -> Value:
    """In float64. The second of a pair that is not used up stays in the generator, for the next call."""
    spare, stored = (mersenne.field(stream.state, at) for at in (mersenne.HAS_SPARE_NORMAL, mersenne.SPARE_NORMAL))
    spare, pairs = spare & 1, size // 2 + 1
    units = reshape(stream.units(2 * pairs, DType.f64, used=(1 - spare + size) & ~1), (pairs, 2))
    fresh = flattened(_box_muller(pw.log1p(-narrow(units, 1, 1, 1)), narrow(units, 1, 0, 1), 1))
    values = take(
        ops.concat(reshape(_from_bits(stored), (1,)), fresh, axis=0), 0, ops.iota(size=size + 1) + (1 - spare)
    )
    left = (spare + size) & 1
    for at, value in (
        (mersenne.HAS_SPARE_NORMAL, left),
        (mersenne.SPARE_NORMAL, _bits_of(select(values, 0, size)) * left),
    ):
        stream.state = ops.update(stream.state, value, strides=(), offset=at)
    return narrow(values, 0, 0, size)


@_random("normal_ normal_functional")
def _gaussian(stream: _Draws, x: Value | TensorType, mean: Scalar = 0, deviation: Scalar = 1) -> Value:
    _require(lambda d: d >= 0, "a standard deviation is negative", deviation)
    size, dtype = product(x.shape), _computed(x.dtype)
    contiguous = stream.strides is None or layout.same(x.shape, stream.strides, layout.dense(x.shape))
    only_if(contiguous or layout.memory_order(stream.strides or ()) != tuple(range(len(x.shape))))
    if contiguous and is_at_most(_BATCH, size):
        only_if(dtype is x.dtype or known(size % _BATCH) == 0)  # half floats draw less for a ragged tail
        values = _normal_in_batches(stream, size, dtype)
    else:
        values = _normal_in_pairs(stream, size)
    values = values if is_number(mean, 0) and is_number(deviation, 1) else pw.fma(values, deviation, mean)
    return stream.laid_out(to(values, x.dtype), x.shape)


_random("randn")(lambda stream, shape, dtype=None, **_: _gaussian(stream, _made(shape, dtype or default_float())))
_random("randn_like")(lambda stream, x, dtype=None, **_: _gaussian(stream, _made(x.shape, dtype or x.dtype)))


@_random("normal")
def _normal(stream: _Draws, mean: Any, deviation: Any = 1, shape: Any = None, dtype: Any = None, **_: Any) -> Value:
    if shape is not None:
        return _gaussian(stream, _made(shape, dtype or default_float()), mean, deviation)
    if not isinstance(deviation, Value):
        return _gaussian(stream, mean, 0, deviation) + mean
    insist(deviation >= 0, "a standard deviation is negative")
    like = mean if isinstance(mean, Value) else deviation
    return _gaussian(stream, _made(broadcast(like.shape, deviation.shape), like.dtype)) * deviation + mean


@_random("exponential exponential_")
def _exponential(stream: _Draws, x: Value | TensorType, rate: Scalar = 1) -> Value:
    _require(lambda rate: rate > 0, "the rate of exponential_ is not positive", rate)
    return to(pw.log1p(-stream.uniform(x.shape, DType.f64)) * derived(lambda rate: -1 / rate, rate), x.dtype)


@_random("cauchy cauchy_")
def _cauchy(stream: _Draws, x: Value, median: Scalar = 0, width: Scalar = 1) -> Value:
    _require(lambda width: width > 0, "the width of cauchy_ is not positive", width)
    return to(pw.tan((stream.uniform(x.shape, DType.f64) - 0.5) * math.pi) * width + median, x.dtype)


@_random("geometric geometric_")
def _geometric(stream: _Draws, x: Value, p: Scalar) -> Value:
    _require(lambda p: (p > 0) & (p < 1), "a probability is not between 0 and 1", p)
    return to(pw.ceil(pw.log(stream.uniform(x.shape, DType.f64)) / pw.log1p(-to(p, DType.f64))), x.dtype)


@_random("log_normal log_normal_")
def _log_normal(stream: _Draws, x: Value, mean: Scalar = 1, deviation: Scalar = 2) -> Value:
    _require(lambda d: d > 0, "a standard deviation is not positive", deviation)
    return stream.laid_out(to(pw.exp(_normal_in_pairs(stream, product(x.shape)) * deviation + mean), x.dtype), x.shape)


def _random_relu(stream: _Draws, x: Value, noise: Value, low: Scalar, high: Scalar, training: bool) -> list[Value]:
    """The result and the slopes. Only an element that is not positive takes a draw."""
    only_if(training and x.dtype in FLOATS)
    takes = flattened(to(x <= 0, DType.i64))
    units = stream.units(takes.shape[0], DType.f64, used=reduced(takes, "add"))
    units = reshape(take(units, 0, ops.scan(takes, combine="add", axis=0) - 1), x.shape)
    slopes = pw.where(x <= 0, to(units * (units.literal(high) - low) + low, x.dtype), 1)
    return [x * slopes, conform(slopes, noise.shape)]


_random("rrelu_with_noise_")(_random_relu)
_random("rrelu_with_noise")(lambda *args: _random_relu(*args)[::-1])  # what is written to comes first


@composes("multinomial")
def _multinomial(weights: Tensor, samples: int, replacement: bool = False, **others: Any) -> Any:
    """Without replacement, the samples are the winners of a race with exponential times."""
    if any(other is not None for other in others.values()) or weights.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if (
        weights.dim() not in (1, 2)
        or not 0 < samples <= (1 if replacement else weights.shape[-1])
        or not weights.numel()
    ):
        return NotImplemented
    valid = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
    require(valid, "probabilities are negative, not finite, or all zero")
    speeds = weights / torch.empty_like(weights).exponential_()
    return speeds.argmax(-1, keepdim=True) if samples == 1 else speeds.topk(samples).indices.contiguous()
