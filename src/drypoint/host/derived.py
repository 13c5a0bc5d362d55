"""A graph as a function of tensors, and what each transform of `torch.func` makes of such a function.

A derived function takes and gives the tensors that are inside the transform's wrappers. It enters that transform anew
when it runs, so the batching rules and the derivatives are torch's own.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from drypoint.host import internals
from drypoint.host.calls import operator, parts_of, revive
from drypoint.host.interpreter import run_graph, run_node
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Node

Mask = tuple[bool, ...]
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")  # their operand may lie otherwise than it did


class Results(NamedTuple):
    """Each of `tensors` may be None. Each transform adds to `notes` what it takes to wrap them again."""

    tensors: tuple[Any, ...]
    notes: tuple[Any, ...] = ()


Function = Callable[[Sequence[torch.Tensor]], Results]


def of_graph(graph: Graph, tensors: Sequence[torch.Tensor]) -> Results:
    """The outputs of a graph of fixed sizes, from the operators that it was recorded from."""
    return Results(tuple(run_graph(graph, tensors, {}, _run_operator)))


def _run_operator(node: Node, operands: list[Any], symbols: dict[str, int]) -> Sequence[Any]:
    if (call := Call.of(node)) is None:
        return run_node(node, operands, symbols)
    function = torch.reshape if call.target in _VIEWS else operator(call.target)
    with torch.no_grad() if call.no_grad else contextlib.nullcontext():
        for number in call.arguments.written:
            operands[number] = operands[number].clone()
        args, kwargs = revive(call.arguments, operands, lambda size: size)
        written = [operands[number] for number in call.arguments.written]
        return [*written, *parts_of(function(*args, **kwargs), written)]


def batched(function: Function, axes: tuple[int | None, ...], tensors: Sequence[torch.Tensor]) -> Results:
    """`function` under `vmap`. Its note is the axis of the batch in each result, or None."""
    size = next(x.shape[axis] for x, axis in zip(tensors, axes) if axis is not None)
    with internals.entering_vmap(size, "error") as level:
        results = function([internals.with_batch(x, axis, level) for x, axis in zip(tensors, axes)])
        inner, found = internals.without_batches(results.tensors, level)
    return Results(inner, (*results.notes, found))


def tracked(function: Function, wanted: Mask, tensors: Sequence[torch.Tensor]) -> Results:
    """`function`, where the `wanted` tensors need gradients. Its note says which results then do."""
    with internals.entering_grad() as level, torch.enable_grad():
        results = function([internals.with_gradient(x, level, needs) for x, needs in zip(tensors, wanted)])
        found = tuple(x is not None and x.requires_grad for x in results.tensors)
        return Results(internals.unwrapped_at(results.tensors, level), (*results.notes, found))


def pulled_back(function: Function, wanted: Mask, given: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> Results:
    """The gradients of the `wanted` arguments of `function`. Those of its results at `given` follow the arguments."""
    with internals.entering_grad() as level, torch.enable_grad():
        arguments = [internals.with_gradient(x, level, needs) for x, needs in zip(tensors, wanted)]
        results = function(arguments).tensors
        seeds = [internals.with_gradient(x, level, False) for x in tensors[len(wanted) :]]
        leaves = [x for x in arguments if x.requires_grad]
        grads = torch.autograd.grad([results[at] for at in given], leaves, seeds, create_graph=True, allow_unused=True)
        return Results(internals.unwrapped_at(grads, level))


def pushed_forward(function: Function, given: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> Results:
    """The results of `function`, and then their tangents. Those of its arguments at `given` follow the arguments."""
    count = len(tensors) - len(given)
    with internals.entering_jvp() as level:
        tangents = dict(zip(given, tensors[count:]))
        results = function([internals.with_tangent(x, tangents.get(at), level) for at, x in enumerate(tensors[:count])])
        found = [None if x is None else forward_ad.unpack_dual(x).tangent for x in results.tensors]
        return Results(internals.unwrapped_at((*results.tensors, *found), level), results.notes)
