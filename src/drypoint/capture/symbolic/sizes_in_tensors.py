"""A size that has passed through tensors, as in `torch.div(length, 4, rounding_mode="trunc")`, is a size again."""

import operator
from collections.abc import Callable
from typing import Any

from drypoint.capture.symbolic.symbols import LIMIT, is_intricate
from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size

_DEPTH = 24  # of the nodes that are followed


def _by_positive_int(function: Callable[[Size, int], Size]) -> Callable[[Size, Size], Size | None]:
    return lambda a, b: function(a, b) if isinstance(b, int) and b > 0 else None


_ARITHMETIC: dict[Any, Callable[..., Size | None]] = {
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


def size_in(value: Value) -> Size | None:
    """What `value` holds, if it is one integer that follows from sizes alone."""
    return _size_in(value, {}, _DEPTH)


def _size_in(value: Value, known: dict[Value, Size | None], depth: int) -> Size | None:
    if value not in known:
        plain = depth and value.dtype is DType.i64 and all(size == 1 for size in value.shape)
        size = _computed(value, known, depth - 1) if plain else None
        known[value] = size if size is not None and _cannot_wrap(size) else None
    return known[value]


def _cannot_wrap(size: Size) -> bool:
    if isinstance(size, int):
        return abs(size) < LIMIT
    return not is_intricate(size) and all(abs(coefficient) < LIMIT for _, coefficient in size.terms)


def _computed(value: Value, known: dict[Value, Size | None], depth: int) -> Size | None:
    if (node := value.node) is None:
        return None
    if node.op is ops.full:
        return node.attrs["value"]
    body = node.attrs.get("body") if node.op is control.call else None
    if body is None and node.op not in _ARITHMETIC:
        return None
    operands = [_size_in(x, known, depth) for x in node.inputs]
    if body is None:
        return None if None in operands else _ARITHMETIC[node.op](*operands)
    given = {port.value: size for port, size in zip(body.inputs, operands)}
    return _size_in(body.outputs[node.outputs.index(value)].value, given, _DEPTH)
