"""A backward pass that is made under autocast, which in eager applies to the operators of that pass too."""

from collections.abc import Sequence
from typing import Any

import torch

from drypoint.host import internals
from drypoint.host.calls import is_operator, operator, revive
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.interpreter import run_cond, run_node
from drypoint.host.nested import tensors_in
from drypoint.ir import control, sizes
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph, Node

# Autocast gives the operands of these the widest dtype among them, as they do themselves.
_PROMOTING = ("aten.cat.", "aten.stack.", "aten.index_copy.")


def is_changed_by(graph: Graph, dtype: torch.dtype) -> bool:
    """Whether autocast to `dtype` may change what `graph` gives. It does not where all products are in that dtype."""
    return any(_may_be_cast(node, dtype) for node in every_node(graph))


def _may_be_cast(node: Node, dtype: torch.dtype) -> bool:
    call = Call.of(node)
    if call is None or call.target.startswith(_PROMOTING) or not is_operator(call.target):
        return False
    eligible = [TO_TORCH[value.dtype] for value in node.inputs if value.dtype is DType.f32 or value.dtype in HALVES]
    is_seen = call.is_custom or internals.has_autocast_kernel(operator(call.target))
    return is_seen and any(found is not dtype for found in eligible)


def run_autocasting(node: Node, operands: list[Any], symbols: dict[str, int]) -> Sequence[Any]:
    """As `run_node`, under the thread's autocast. Results get their own dtypes back, as autograd's gradients do."""
    if node.op is control.cond:
        return run_cond(node, operands, symbols, run_autocasting)
    call, dtype = Call.of(node), torch.get_autocast_dtype("cpu")
    if not (call and call.is_aten and torch.is_autocast_enabled("cpu") and _may_be_cast(node, dtype)):
        return run_node(node, operands, symbols)
    numbers = call.arguments.tagged("number")
    given = [x.item() if number in numbers else x for number, x in enumerate(operands)]
    args, kwargs = revive(call.arguments, given, lambda size: sizes.value_at(size, symbols))
    results = tensors_in(operator(call.target)(*args, **kwargs))
    return [x.to(TO_TORCH[value.dtype]) for x, value in zip(results, node.outputs, strict=True)]
