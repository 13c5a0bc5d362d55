"""The tensor ops that are not pointwise, each declared by its type rule."""

from drypoint.ir.dtypes import COMPLEX_OF, COMPLEXES, COMPUTED, FLOATS, HALVES, NUMBERS, DType, Number
from drypoint.ir.graph import TensorType as Type
from drypoint.ir.graph import broadcast, op, require, require_equal
from drypoint.ir.sizes import Shape, Size, Sym, at_most, product
from drypoint.ir.strides import dot, pick, replaced, span

Ints = tuple[int, ...]
REDUCTIONS = ("add", "mul", "maximum", "minimum")


def _made(dtype: DType, shape: Shape) -> Type:
    require(isinstance(dtype, DType), f"{dtype!r} is not a dtype")
    require(all(size >= 0 if type(size) is int else type(size) is Sym for size in shape), "bad sizes")
    return Type(dtype, tuple(shape))


def _axis(x: Type, axis: int) -> Size:
    require(0 <= axis < len(x.shape), f"there is no axis {axis}")
    return x.shape[axis]


def _within(first: Size, last: Size, size: Size) -> None:
    require(
        not (at_most(first, -1) or at_most(last, -1) or at_most(size, first) or at_most(size, last)), "out of range"
    )


# Sources


@op
def full(*, value: Number | Size, shape: Shape, dtype: DType) -> Type:
    require(dtype in COMPUTED, f"no literals of {dtype}")
    return _made(dtype, shape)


@op
def iota(*, size: Size) -> Type:
    return _made(DType.i64, (size,))


@op
def constant(*, data: bytes, shape: Shape, dtype: DType) -> Type:
    """`data` is row-major and little-endian."""
    require(len(data) == product(shape) * dtype.itemsize, "the data does not fill the shape")
    return _made(dtype, shape)


# Rearrangements


@op
def reshape(x: Type, *, shape: Shape) -> Type:
    require(product(shape) == product(x.shape), f"cannot become {shape}")
    return _made(x.dtype, shape)


@op
def permute(x: Type, *, axes: Ints) -> Type:
    require(sorted(axes) == list(range(len(x.shape))), f"{axes} is not a permutation")
    return Type(x.dtype, pick(x.shape, axes))


@op
def expand(x: Type, *, shape: Shape) -> Type:
    require_equal(shape, broadcast(shape, x.shape))
    return _made(x.dtype, shape)


@op
def slice_(x: Type, *, axis: int, start: Size, size: Size, step: int) -> Type:
    """`size` elements from `start`. `step` may be negative."""
    if at_most(1, size):
        _within(start, start + (size - 1) * step, _axis(x, axis))
    return _made(x.dtype, replaced(x.shape, axis, size))


@op
def windows(x: Type, *, size: Shape, stride: Ints, dilation: Ints) -> Type:
    """Sliding windows over the last `len(size)` axes: `[..., *positions, *size]`."""
    split = len(x.shape) - len(size)
    require(split >= 0 and min(stride + dilation) > 0 and all(at_most(1, n) for n in size), "bad window")
    spare = [n - d * (k - 1) - 1 for n, k, d in zip(x.shape[split:], size, dilation, strict=True)]
    require(not any(at_most(n, -1) for n in spare), "the window does not fit")
    return Type(x.dtype, (*x.shape[:split], *(n // s + 1 for n, s in zip(spare, stride, strict=True)), *size))


@op
def strided(x: Type, *, shape: Shape, strides: Shape, offset: Size) -> Type:
    """Any view of `x`, with strides and offset counted in its row-major order."""
    require(len(shape) == len(strides) and not any(at_most(stride, -1) for stride in strides), "bad strides")
    if 0 not in shape:
        _within(offset, offset + span(shape, strides) - 1, product(x.shape))
    return _made(x.dtype, shape)


@op
def update(x: Type, part: Type, *, strides: Shape, offset: Size) -> Type:
    """`x`, but with `part` in the elements that `strided` would select."""
    require(strided.rule(x, shape=part.shape, strides=strides, offset=offset) == part, "dtypes differ")
    return x


@op
def pad(x: Type, *, low: Shape, high: Shape, value: Number) -> Type:
    require(x.dtype in COMPUTED and not any(at_most(n, -1) for n in low + high), "bad padding")
    return Type(x.dtype, tuple(dot(sizes, (1, 1, 1)) for sizes in zip(x.shape, low, high, strict=True)))


@op
def concat(*parts: Type, axis: int) -> Type:
    size = dot([_axis(part, axis) for part in parts], [1] * len(parts))
    for part in parts:
        require(part.dtype is parts[0].dtype, "dtypes differ")
        require_equal(replaced(parts[0].shape, axis), replaced(part.shape, axis))
    return Type(parts[0].dtype, replaced(parts[0].shape, axis, size))


# Indexing. An index out of range is clamped, so these are pure and safe; a `check` beside them reports it.


@op
def gather(x: Type, *indices: Type) -> Type:
    """`x[indices]`, with one index tensor for each leading axis."""
    require(0 < len(indices) <= len(x.shape) and all(i.dtype is DType.i64 for i in indices), "bad indices")
    shape = broadcast(*(index.shape for index in indices))
    require(0 in shape or 0 not in x.shape[: len(indices)], "an indexed axis is empty")
    return Type(x.dtype, shape + x.shape[len(indices) :])


@op
def scatter(x: Type, values: Type, *indices: Type, combine: str | None) -> Type:
    """`x` after `x[indices] = values`, element by element in row-major order, each combined with what is there."""
    require(x.dtype is values.dtype, "dtypes differ")
    require_equal(gather.rule(x, *indices).shape, values.shape)
    require(combine is None or (combine in REDUCTIONS and x.dtype in COMPUTED), f"cannot combine by {combine}")
    return x


# Complex numbers. Arithmetic on them is that on their parts.


@op
def complex_(real: Type, imaginary: Type) -> Type:
    require(real == imaginary and real.dtype in FLOATS, "bad parts")
    return Type(COMPLEX_OF[real.dtype], real.shape)


@op
def parts(z: Type) -> list[Type]:
    """The real parts, and the imaginary ones."""
    require(z.dtype in COMPLEXES, "is not complex")
    return [Type(z.dtype.real, z.shape)] * 2


@op
def pairs(z: Type) -> Type:
    """The two parts of each element, along a new last axis."""
    return Type(parts.rule(z)[0].dtype, (*z.shape, 2))


@op
def fft(x: Type, *, size: Size, kind: str) -> Type:
    """The discrete Fourier transform of `size` points along the last axis, with no scaling.

    It is `forward` or `inverse` on complex numbers. `from_real` gives the first `size // 2 + 1` terms of the forward
    one. `to_real` is the inverse one, from those terms; it ignores the imaginary parts that would have to be zero.
    """
    half = size // 2 + 1
    given, made = {
        "forward": (size, size),
        "inverse": (size, size),
        "from_real": (size, half),
        "to_real": (half, size),
    }[kind]
    require(x.dtype in (FLOATS if kind == "from_real" else COMPLEXES) and not at_most(size, 0), "bad operand")
    require_equal(x.shape[-1:], (given,))
    return _made(x.dtype.real if kind == "to_real" else COMPLEX_OF[x.dtype.real], (*x.shape[:-1], made))


# Arithmetic


@op
def cast(x: Type, *, dtype: DType) -> Type:
    pair = {x.dtype, dtype}
    require(pair <= COMPUTED or (DType.f32 in pair and pair & HALVES), f"cannot cast to {dtype}")
    return Type(dtype, x.shape)


@op
def reduce(x: Type, *, combine: str, axes: Ints) -> Type:
    """The reduced axes stay, with size 1. With nothing to reduce, the result is `combine`'s identity."""
    require(combine in REDUCTIONS and x.dtype in COMPUTED, f"cannot reduce by {combine}")
    require(sorted(set(axes) & set(range(len(x.shape)))) == list(axes), f"bad axes {axes}")
    return Type(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


@op
def scan(x: Type, *, combine: str, axis: int) -> Type:
    """The running reduction along `axis`."""
    reduce.rule(x, combine=combine, axes=(axis,))
    return x


@op
def argsort(x: Type, *, descending: bool) -> Type:
    """The positions that put the last axis in order. Equal elements keep theirs, and NaN is the largest."""
    require(x.dtype in COMPUTED and x.shape, "bad operand")
    return Type(DType.i64, x.shape)


@op
def places(x: Type, *, size: Size) -> Type:
    """The row-major positions of the first `size` elements that are not zero, and -1 where there are no more."""
    require(x.dtype in COMPUTED, "bad operand")
    return _made(DType.i64, (size,))


@op
def matmul(a: Type, b: Type) -> Type:
    """`[..., m, k]` by `[..., k, n]`."""
    require(a.dtype is b.dtype and a.dtype in NUMBERS, "bad dtypes")
    require(len(a.shape) == len(b.shape) > 1, "bad ranks")
    require_equal(a.shape[:-2] + a.shape[-1:], b.shape[:-1])
    return Type(a.dtype, a.shape[:-1] + b.shape[-1:])


@op
def conv(x: Type, weight: Type, *, stride: Ints, dilation: Ints, groups: int) -> Type:
    """`[n, c, *spatial]` correlated with `[o, c / groups, *kernel]`, without padding."""
    require(x.dtype is weight.dtype and x.dtype in FLOATS and len(x.shape) == len(weight.shape), "bad operands")
    require_equal((weight.shape[1] * groups, 0), (x.shape[1], weight.shape[0] % groups))
    positions = windows.rule(x, size=weight.shape[2:], stride=stride, dilation=dilation).shape[2 : len(x.shape)]
    return Type(x.dtype, (x.shape[0], weight.shape[0], *positions))


@op
def conv_weight(x: Type, gradient: Type, *, size: Shape, stride: Ints, dilation: Ints, groups: int) -> Type:
    """The gradient of the weight of `conv`, whose kernel has this `size`, from that of its result."""
    weight = Type(x.dtype, (gradient.shape[1], x.shape[1] // groups, *size))
    result = conv.rule(x, weight, stride=stride, dilation=dilation, groups=groups)
    require(gradient.dtype is x.dtype, "dtypes differ")
    require_equal(result.shape, gradient.shape)
    return weight


@op
def attention(
    q: Type, k: Type, v: Type, bias: Type | None = None, *, scale: float, causal: bool, logsumexp: bool = False
) -> list[Type]:
    """`softmax(q @ k.T * scale + bias) @ v` over the last two axes. A query with every key at -inf gives zeros.

    With `logsumexp`, a second result is that of each query's scores, or 0 for such a query.
    """
    require(q.dtype is k.dtype is v.dtype and q.dtype in FLOATS and len(q.shape) > 2, "bad operands")
    require_equal(q.shape[:-2] + q.shape[-1:] + k.shape[:-1], k.shape[:-2] + k.shape[-1:] + v.shape[:-1])
    require(isinstance(q.shape[-1], int) and isinstance(v.shape[-1], int), "the head sizes must be fixed")
    require(bias in (None, Type(q.dtype, q.shape[:-1] + k.shape[-2:-1])), "bad bias")
    return [Type(q.dtype, q.shape[:-1] + v.shape[-1:]), *[Type(q.dtype, q.shape[:-1])] * logsumexp]


@op
def attention_backward(
    gradient: Type, logsumexp: Type, delta: Type, *operands: Type, scale: float, causal: bool
) -> list[Type]:
    """The gradients of `q`, `k` and `v`, from that of the result of `attention` on `operands`.

    `delta` is the sum, over the last axis, of that result times its gradient.
    """
    result, statistic = attention.rule(*operands, scale=scale, causal=causal, logsumexp=True)
    require((gradient, logsumexp, delta) == (result, statistic, statistic), "bad operands")
    return list(operands[:3])
