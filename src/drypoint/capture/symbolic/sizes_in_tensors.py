"""A size that has passed through tensors, as in `torch.div(length, 4, rounding_mode="trunc")`, is a size again."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from drypoint.capture.symbolic.symbols import LIMIT, is_intricate
from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size

T = TypeVar("T")
_DEPTH = 24  # of the nodes that are followed


def _by_positive_int(function: Callable[[Size, int], Size]) -> Callable[[Size, Size], Size | None]:
    return lambda a, b: function(a, b) if isinstance(b, int) and b > 0 else None


ARITHMETIC: dict[Any, Callable[..., Size | None]] = {
    **dict.fromkeys((ops.reshape, ops.expand, ops.cast), lambda a: a),
    pw.add: operator.add,
    pw.sub: operator.sub,
    pw.neg: operator.neg,
    pw.minimum: sizes.minimum,
    pw.maximum: sizes.maximum,
    pw.mul: lambda a, b: a * b if isinstance(a, int) or isinstance(b, int) else None,
    pw.floor_divide: _by_positive_int(operator.floordiv),
    pw.remainder: _by_positive_int(operator.mod),
    pw.quotient: lambda a, b: _by_positive_int(operator.floordiv)(a, b) if sizes.at_most(0, a) else None,
}


def follow_scalar(value: Value, compute: Callable[[Value, list[Any]], T | None]) -> T | None:
    """Work out a value of one element in another arithmetic, through the bodies of calls.

    `compute` gets each value with what it has made of the operands, and gives None where it cannot go on.
    """

    def follow(value: Value, known: dict[Value, T | None], depth: int) -> T | None:
        if value not in known:
            known[value] = step(value, known, depth - 1) if depth and all(size == 1 for size in value.shape) else None
        return known[value]

    def step(value: Value, known: dict[Value, T | None], depth: int) -> T | None:
        node = value.node
        operands = [follow(x, known, depth) for x in node.inputs] if node else []
        if node and node.op is control.call and (body := node.attrs.get("body")):
            given = {port.value: found for port, found in zip(body.inputs, operands)}
            return follow(body.outputs[node.outputs.index(value)].value, given, _DEPTH)
        return None if None in operands else compute(value, operands)

    return follow(value, {}, _DEPTH)


def size_in(value: Value) -> Size | None:
    """What `value` holds, if it is one integer that follows from sizes alone."""
    return follow_scalar(value, _exactly) if value.dtype is DType.i64 else None


def _exactly(value: Value, operands: list[Size]) -> Size | None:
    if (node := value.node) is None or value.dtype is not DType.i64:
        return None
    if node.op is ops.full:
        size = node.attrs["value"]
    else:
        size = ARITHMETIC[node.op](*operands) if node.op in ARITHMETIC else None
    return size if size is not None and cannot_wrap(size) else None


def cannot_wrap(size: Size) -> bool:
    if isinstance(size, int):
        return abs(size) < LIMIT
    return not is_intricate(size) and all(abs(coefficient) < LIMIT for _, coefficient in size.terms)
