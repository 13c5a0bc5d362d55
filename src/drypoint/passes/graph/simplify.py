"""Rewrites that keep every result, NaN and the sign of zero included, up to the order of sums."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import COMPUTED, HALVES, DType, Number
from drypoint.ir.edit import inline, prune
from drypoint.ir.graph import OPS, Graph, Node, Op, Value, add_node
from drypoint.ir.rewrite import Rule, rewrite, source
from drypoint.ir.sizes import at_most
from drypoint.ir.strides import dense, pick, same
from drypoint.passes.graph.byte_products import byte_product
from drypoint.passes.graph.optional_padding import optional_padding

_RULES: dict[Op, list[Rule]] = defaultdict(list)
_ARITHMETIC: dict[Op, Callable[..., Number]] = {
    pw.add: operator.add,
    pw.sub: operator.sub,
    pw.mul: operator.mul,
    pw.neg: operator.neg,
    pw.eq: operator.eq,
    pw.ne: operator.ne,
    pw.lt: operator.lt,
    pw.le: operator.le,
    pw.gt: operator.gt,
    pw.ge: operator.ge,
}


def simplify(graph: Graph, keep: Callable[[Node], bool] = lambda call: False) -> Graph:
    """A call is replaced by its body, unless `keep(call)`."""
    return prune(rewrite(graph, _RULES, keep))


def _rule(*targets: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for target in targets:
            _RULES[target].append(rule)
        return rule

    return register


def _uniform(value: Value) -> Any:
    """The number in every element of `value`, if it is known."""
    node = source(value, ops.full)
    return node.attrs["value"] if node and isinstance(node.attrs["value"], int | float) else None


def _filled(node: Node, number: Number) -> Value:
    dtype, shape = node.outputs[0].type
    return ops.full(value=dtype.convert(number), shape=shape, dtype=dtype)


def _zeros(node: Node) -> list[Value]:
    return [
        ops.full(value=dtype.convert(0), shape=shape, dtype=dtype) for dtype, shape in (x.type for x in node.outputs)
    ]


@_rule(*(op for op in OPS.values() if op.rule.__module__ != control.__name__ and op is not ops.full))
def _empty_result(node: Node) -> list[Value] | None:
    return _zeros(node) if 0 in node.outputs[0].shape and node.outputs[0].dtype in COMPUTED else None


@_rule(ops.matmul, ops.conv, ops.conv_weight, ops.attention, ops.attention_backward)
def _empty_sum(node: Node) -> list[Value] | None:
    summed = node.inputs[{ops.attention: 2, ops.attention_backward: 5}.get(node.op, 1)]
    return _zeros(node) if 0 in summed.shape else None


@_rule(ops.matmul)
def _product_of_bytes(node: Node) -> Value | None:
    factors = [cast.inputs[0] for x in node.inputs if (cast := source(x, ops.cast))]
    if node.outputs[0].dtype is not DType.i32 or [(x.dtype, x.rank) for x in factors] != [(DType.i8, 2)] * 2:
        return None
    return byte_product(*factors) if all(isinstance(size, int) for size in factors[1].shape) else None


@_rule(ops.reduce)
def _nothing_to_reduce(node: Node) -> Value | None:
    """A loop nest without points has no strides, so it could not say where its results go."""
    if 0 not in node.inputs[0].shape:
        return None
    low, high = node.outputs[0].dtype.limits
    return _filled(node, {"add": 0, "mul": 1, "maximum": low, "minimum": high}[node.attrs["combine"]])


@_rule(ops.reshape, ops.expand, ops.cast, ops.pad, ops.reduce)
def _changes_nothing(node: Node) -> Value | None:
    return node.inputs[0] if node.inputs[0].type == node.outputs[0].type else None


@_rule(ops.slice_)
def _whole_slice(node: Node) -> Value | None:
    return _changes_nothing(node) if node.attrs["step"] == 1 else None


@_rule(ops.reshape, ops.expand, ops.permute, ops.slice_, ops.strided, ops.windows)
def _rearranged_fill(node: Node) -> Value | None:
    number = _uniform(node.inputs[0])
    return None if number is None else _filled(node, number)


@_rule(ops.cast)
def _cast_fill(node: Node) -> Value | None:
    number, (low, high) = _uniform(node.inputs[0]), node.attrs["dtype"].limits
    if number is None or node.attrs["dtype"] in HALVES:
        return None
    return _filled(node, number) if low <= number <= high and abs(number) <= 2**53 else None


@_rule(*_ARITHMETIC)
def _arithmetic_on_fills(node: Node) -> Value | None:
    numbers = [_uniform(value) for value in node.inputs]
    return None if None in numbers else _filled(node, _ARITHMETIC[node.op](*numbers))


@_rule(ops.reshape, ops.expand)
def _repeated(node: Node) -> Value | None:
    inner = source(node.inputs[0], node.op)
    return node.op(inner.inputs[0], **node.attrs) if inner else None


@_rule(ops.permute)
def _merge_permutes(node: Node) -> Value | None:
    x, axes = node.inputs[0], node.attrs["axes"]
    if inner := source(x, ops.permute):
        return ops.permute(inner.inputs[0], axes=pick(inner.attrs["axes"], axes))
    return x if axes == tuple(range(x.rank)) else None


@_rule(ops.strided)
def _read_back_an_update(node: Node) -> Value | None:
    inner = source(node.inputs[0], ops.update)
    return inner.inputs[1] if inner and node.attrs == {**inner.attrs, "shape": inner.inputs[1].shape} else None


@_rule(ops.update)
def _update_everything(node: Node) -> Value | None:
    x, part = node.inputs
    return part if part.shape == x.shape and same(x.shape, node.attrs["strides"], dense(x.shape)) else None


@_rule(ops.concat)
def _drop_empty_parts(node: Node) -> Value | None:
    parts = [part for part in node.inputs if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    return ops.concat(*parts, **node.attrs) if 0 < len(parts) < len(node.inputs) else None


@_rule(pw.mul, pw.div, pw.add, pw.sub)
def _neutral_operand(node: Node) -> Value | None:
    for x, other in (node.inputs, node.inputs[::-1]) if node.op in (pw.mul, pw.add) else (node.inputs,):
        number = _uniform(other)
        if node.op in (pw.mul, pw.div):
            neutral = number == 1
        else:  # -0.0 + 0.0 is 0.0
            neutral = number == 0 and (x.dtype.kind != "f" or (math.copysign(1, number) < 0) == (node.op is pw.add))
        if neutral:
            return ops.expand(x, shape=node.outputs[0].shape)
    return None


@_rule(pw.where)
def _known_condition(node: Node) -> Value | None:
    condition = _uniform(node.inputs[0])
    return None if condition is None else ops.expand(node.inputs[1 if condition else 2], shape=node.outputs[0].shape)


@_rule(control.check)
def _passing_check(node: Node) -> list[Value] | None:
    return [] if _uniform(node.inputs[0]) else None


@_rule(control.custom_backward)
def _forward_only(node: Node) -> list[Value]:
    return list(node.inputs[: node.attrs["count"]])


@_rule(control.cond)
def _known_branch(node: Node) -> list[Value] | None:
    taken = _uniform(node.inputs[0])
    if taken is None or "binds" in node.attrs:
        return None
    return inline(node.attrs["then" if taken else "otherwise"], node.inputs[1:])


_rule(control.cond)(optional_padding)


@_rule(ops.cast)
def _there_and_back(node: Node) -> Value | None:
    """A half float that was widened, and is narrowed again."""
    inner = source(node.inputs[0], ops.cast)
    return inner.inputs[0] if inner and inner.inputs[0].dtype is node.attrs["dtype"] in HALVES else None


@_rule(ops.parts)
def _parts_as_given(node: Node) -> list[Value] | None:
    inner = source(node.inputs[0], ops.complex_)
    return list(inner.inputs) if inner else None


@_rule(ops.complex_)
def _rejoined(node: Node) -> Value | None:
    inner = source(node.inputs[0], ops.parts)
    return inner.inputs[0] if inner and inner.outputs == node.inputs else None


@_rule(ops.slice_)
def _one_of_each_pair(node: Node) -> Value | None:
    inner, (result,), start = source(node.inputs[0], ops.pairs), node.outputs, node.attrs["start"]
    if inner and result.shape == (*inner.inputs[0].shape, 1) and start in (0, 1):
        return ops.reshape(ops.parts(inner.inputs[0])[start], shape=result.shape)
    return None


def _before_merging(value: Value) -> Value | None:
    """The expanded tensor of which `value` merges two axes of the batch, in the dtype of `value`."""
    widening = source(value, ops.cast)
    merging = source(widening.inputs[0] if widening else value, ops.reshape)
    if not merging or not source(whole := merging.inputs[0], ops.expand):
        return None
    return (
        ops.cast(whole, dtype=value.dtype) if whole.rank > value.rank and whole.shape[-2:] == value.shape[-2:] else None
    )


@_rule(ops.attention)
def _repeated_heads(node: Node) -> list[Value] | None:
    """Keys and values that are repeated for several heads of queries are read where they are, not copied."""
    q, k, v, *bias = node.inputs
    keys, values = _before_merging(k), _before_merging(v)
    if keys is None or values is None or keys.shape[:-2] != values.shape[:-2]:
        return None
    q, *bias = (ops.reshape(x, shape=keys.shape[:-2] + x.shape[-2:]) for x in (q, *bias))
    results = add_node(ops.attention, [q, keys, values, *bias], node.attrs).outputs
    return [ops.reshape(result, shape=old.shape) for result, old in zip(results, node.outputs)]


@_rule(ops.reduce)
def _extreme_of_fill(node: Node) -> Value | None:
    number, full = _uniform(node.inputs[0]), all(at_most(1, size) for size in node.inputs[0].shape)
    return _filled(node, number) if number is not None and full and node.attrs["combine"].endswith("imum") else None
