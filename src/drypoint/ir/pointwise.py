"""Pointwise ops. One that has a body is that formula; one without is a primitive of the code generator.

Operands share a dtype and broadcast. `aten` lists the torch operators that mean the same once their operands are
promoted: lowering them, and testing them against torch, follow from that.
"""

import math
from collections.abc import Callable
from typing import Any

from drypoint.ir.dtypes import BITS, COMPUTED, FLOATS, INTEGERS, NUMBERS, DType
from drypoint.ir.graph import Op, Operand, TensorType, broadcast, never, require

Scalar = Any  # an Operand, or a Python number beside one


class Pointwise(Op):
    def __init__(
        self,
        name: str,
        arity: int,
        dtypes: frozenset[DType],
        aten: str = "",
        *,
        predicate: bool = False,
        formula: Callable[..., Scalar] | None = None,
    ) -> None:
        super().__init__(name, self._rule, never)
        self.arity, self.dtypes, self.aten = arity, dtypes, aten.split()
        self.predicate, self.formula = predicate, formula
        self.conditions = int(name == "where")  # leading operands that are bool, whatever the others are

    def _rule(self, *operands: TensorType) -> TensorType:
        require(len(operands) == self.arity, f"takes {self.arity} operands")
        dtype = operands[-1].dtype
        require(dtype in self.dtypes, f"is not defined for {dtype}")
        for position, operand in enumerate(operands):
            require(operand.dtype is (DType.bool if position < self.conditions else dtype), "dtypes differ")
        return TensorType(DType.bool if self.predicate else dtype, broadcast(*[x.shape for x in operands]))

    def __call__(self, *operands: Scalar, **attrs: Any) -> Scalar:
        typed = next(x for x in operands[self.conditions :] if isinstance(x, Operand))
        return typed.apply(self, [x if isinstance(x, Operand) else typed.literal(x) for x in operands])


def pointwise(dtypes: frozenset[DType], aten: str = "", predicate: bool = False) -> Callable[..., Pointwise]:
    return lambda f: Pointwise(f.__name__, f.__code__.co_argcount, dtypes, aten, predicate=predicate, formula=f)


# Integers wrap. On bools, add and maximum are `or`; mul and minimum are `and`.
add = Pointwise("add", 2, COMPUTED)
sub = Pointwise("sub", 2, NUMBERS)
mul = Pointwise("mul", 2, COMPUTED, "mul")
div = Pointwise("div", 2, FLOATS)
fma = Pointwise("fma", 3, FLOATS)  # a * b + c, rounded once where the CPU can
neg = Pointwise("neg", 1, NUMBERS, "neg")
absolute = Pointwise("absolute", 1, NUMBERS, "abs")
maximum = Pointwise("maximum", 2, COMPUTED, "maximum clamp_min")  # NaN wins
minimum = Pointwise("minimum", 2, COMPUTED, "minimum clamp_max")
where = Pointwise("where", 3, COMPUTED)
# These two round toward zero. An integer divisor of zero gives some number, never a trap.
quotient = Pointwise("quotient", 2, INTEGERS)
fmod = Pointwise("fmod", 2, NUMBERS, "fmod")

eq = Pointwise("eq", 2, COMPUTED, "eq", predicate=True)
ne = Pointwise("ne", 2, COMPUTED, "ne", predicate=True)
lt = Pointwise("lt", 2, COMPUTED, "lt", predicate=True)
le = Pointwise("le", 2, COMPUTED, "le", predicate=True)

bit_and = Pointwise("bit_and", 2, BITS, "bitwise_and")
bit_or = Pointwise("bit_or", 2, BITS, "bitwise_or")
bit_xor = Pointwise("bit_xor", 2, BITS, "bitwise_xor")
bit_not = Pointwise("bit_not", 1, BITS, "bitwise_not")
# A count that is negative, or the width or more, shifts every bit out.
shift_left = Pointwise("shift_left", 2, INTEGERS, "bitwise_left_shift __lshift__")
shift_right = Pointwise("shift_right", 2, INTEGERS, "bitwise_right_shift __rshift__")

floor = Pointwise("floor", 1, NUMBERS, "floor")
ceil = Pointwise("ceil", 1, NUMBERS, "ceil")
trunc = Pointwise("trunc", 1, NUMBERS, "trunc")
round_even = Pointwise("round_even", 1, NUMBERS, "round")
copysign = Pointwise("copysign", 2, FLOATS, "copysign")
sqrt = Pointwise("sqrt", 1, FLOATS, "sqrt")
power = Pointwise("pow", 2, FLOATS)

# Named as in C's maths library and in torch.
exp, log, log1p, expm1, tanh, erf, sin, cos, tan, erfc, lgamma, exp2, log2, log10, atan, *_ = (
    Pointwise(name, 1, FLOATS, name)
    for name in (
        *("exp", "log", "log1p", "expm1", "tanh", "erf", "sin", "cos", "tan", "erfc", "lgamma", "exp2", "log2"),
        *("log10", "atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"),
    )
)
atan2, hypot, nextafter = (Pointwise(name, 2, FLOATS, name) for name in ("atan2", "hypot", "nextafter"))


@pointwise(COMPUTED, "gt", predicate=True)
def gt(a: Scalar, b: Scalar) -> Scalar:
    return b < a


@pointwise(COMPUTED, "ge", predicate=True)
def ge(a: Scalar, b: Scalar) -> Scalar:
    return b <= a


@pointwise(COMPUTED, "isnan", predicate=True)
def isnan(x: Scalar) -> Scalar:
    return ne(x, x)


@pointwise(NUMBERS, "isinf", predicate=True)
def isinf(x: Scalar) -> Scalar:
    return eq(absolute(x), math.inf) if x.dtype in FLOATS else ne(x, x)


@pointwise(NUMBERS, "signbit", predicate=True)
def signbit(x: Scalar) -> Scalar:
    return (copysign(1, x) if x.dtype in FLOATS else x) < 0


@pointwise(COMPUTED, "logical_not", predicate=True)
def logical_not(x: Scalar) -> Scalar:
    return eq(x, 0)


@pointwise(COMPUTED, "logical_and", predicate=True)
def logical_and(a: Scalar, b: Scalar) -> Scalar:
    return ne(a, 0) & ne(b, 0)


@pointwise(COMPUTED, "logical_or", predicate=True)
def logical_or(a: Scalar, b: Scalar) -> Scalar:
    return ne(a, 0) | ne(b, 0)


@pointwise(COMPUTED, "logical_xor", predicate=True)
def logical_xor(a: Scalar, b: Scalar) -> Scalar:
    return ne(a, 0) ^ ne(b, 0)


@pointwise(COMPUTED, "fmax")
def fmax(a: Scalar, b: Scalar) -> Scalar:
    return where((a < b) | isnan(a), b, a)


@pointwise(COMPUTED, "fmin")
def fmin(a: Scalar, b: Scalar) -> Scalar:
    return where((b < a) | isnan(a), b, a)


@pointwise(COMPUTED, "sign sgn")
def sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, x.literal(0)))


def _rounded_up(rest: Scalar, b: Scalar) -> Scalar:
    """Whether a division toward zero, by `b` and leaving `rest`, came out above the true quotient."""
    return ne(rest, 0) & ne(rest < 0, b < 0)


@pointwise(NUMBERS, "remainder")
def remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    return where(_rounded_up(rest, b), rest + b, rest)


@pointwise(NUMBERS, "floor_divide")
def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    whole = quotient(a, b) if a.dtype in INTEGERS else round_even((a - rest) / b)
    whole = where(_rounded_up(rest, b), whole - 1, whole)
    return whole if a.dtype in INTEGERS else where(eq(b, 0), a / b, where(eq(whole, 0), copysign(0, a / b), whole))


@pointwise(FLOATS, "frac")
def frac(x: Scalar) -> Scalar:
    return x - trunc(x)


@pointwise(FLOATS, "reciprocal")
def reciprocal(x: Scalar) -> Scalar:
    return 1 / x


@pointwise(FLOATS, "rsqrt")
def rsqrt(x: Scalar) -> Scalar:
    return 1 / sqrt(x)


@pointwise(NUMBERS, "relu")
def relu(x: Scalar) -> Scalar:
    return where(x < 0, 0, x)


@pointwise(FLOATS, "sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + exp(-x))


@pointwise(FLOATS, "silu")
def silu(x: Scalar) -> Scalar:
    return x / (1 + exp(-x))


@pointwise(FLOATS, "mish")
def mish(x: Scalar) -> Scalar:
    return x * tanh(log1p(exp(x)))


@pointwise(FLOATS, "hardsigmoid")
def hardsigmoid(x: Scalar) -> Scalar:
    return minimum(relu(x + 3), 6) / 6


@pointwise(FLOATS, "hardswish")
def hardswish(x: Scalar) -> Scalar:
    return x * minimum(relu(x + 3), 6) / 6


@pointwise(FLOATS)
def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@pointwise(FLOATS)
def gelu_tanh(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


@pointwise(FLOATS, "_prelu_kernel")
def leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    return where(x > 0, x, x * slope)
