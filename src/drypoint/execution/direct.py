"""Run a graph that leaves all its work to the host, with no native code in between."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture.tensors.memory import is_generator_state
from drypoint.execution.host_steps import evaluated
from drypoint.execution.native import Native, RunFailed
from drypoint.host.calls import FLUSH, is_operator, laid_out, operator
from drypoint.host.prepared import PreparedCall
from drypoint.host.schemas import study
from drypoint.ir import sizes
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node

_MAX_SIZES = 64  # sets of sizes for which the calls are kept prepared
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _needs_no_kernel(node: Node) -> bool:
    """Whether it is a call that the host makes in any case, or a view or a check that costs the host no more."""
    call = Call.of(node)
    if call is None or call.target == FLUSH or call.arguments.written:
        return False
    if call.arguments.tagged("number") or call.arguments.tagged("object"):
        return False
    return call.body is None or (
        is_operator(call.target) and (not node.outputs or study(operator(call.target)).is_view)
    )


def is_direct(native: Native) -> bool:
    """Whether `Direct` can run a graph that is built. Each output must be a tensor of its own."""
    assert native.executable
    graph = native.graph
    outputs = [port.value for port in graph.outputs]
    return (
        not native.other_mode
        and (len(graph.nodes) == 1 or not native.executable.plan.late)  # calls are prepared before the first runs
        and all(map(_needs_no_kernel, graph.nodes))
        and all(map(is_generator_state, graph.mutations))
        and len({*outputs}) == len(outputs)
        and all(value.node in native.torch_nodes and value.dtype is not DType.obj for value in outputs)
    )


class _Prepared(NamedTuple):
    """A graph at one set of sizes. Values go by their positions among the inputs and the results so far."""

    calls: list[tuple[PreparedCall, list[int]]]
    output_strides: list[tuple[int, ...]] | None  # None if they depend on data


class Direct:
    """The calls of a graph that `is_direct`, and that has been built. `usual` runs it through its native code."""

    def __init__(self, native: Native, symbols: Sequence[str], usual: Callable[[Any], list[Any]]) -> None:
        graph: Graph = native.graph
        values = [*(port.value for port in graph.inputs), *(value for node in graph.nodes for value in node.outputs)]
        places = {value: at for at, value in enumerate(values)}
        self._calls = [(node.attrs, [places[value] for value in node.inputs]) for node in graph.nodes]
        self._outputs = [places[port.value] for port in graph.outputs]
        self._strides = [*map(native.output_strides, range(len(graph.outputs)))]
        self._mutations = [(places[old], places[new]) for old, new in graph.mutations.items()]
        self._symbols, self._usual = symbols, usual
        self._prepared: dict[Sequence[int], _Prepared] = {}

    def run(self, bound: Sequence[Any]) -> list[torch.Tensor]:
        """The outputs, given what the guards gave, which begins as `Bound` does. It may raise `RunFailed`."""
        known, numbers = [], bound[2]
        for x in bound[1]:
            if type(x) not in _PLAIN:
                return self._usual(bound)
            known.append(x.detach() if x.requires_grad else x)
        values = dict(zip(self._symbols, numbers)) if numbers else {}
        calls, strides = self._prepared.get(numbers) or self._prepare(numbers, values)
        try:
            for call, places in calls:
                operands = [*map(known.__getitem__, places)]
                results = call.run(operands, values)
                known += [_apart(x, operands) for x in results] if call.is_custom else results
        except Exception as error:
            raise RunFailed(None, error) from None
        for old, new in self._mutations:
            known[old].copy_(known[new])
        outputs = map(known.__getitem__, self._outputs)
        return [*map(laid_out, outputs, strides or [evaluated(steps, values) for steps in self._strides])]

    def _prepare(self, numbers: Sequence[int], values: dict[str, int]) -> _Prepared:
        if len(self._prepared) >= _MAX_SIZES:
            self._prepared.clear()
        is_known = all(symbol.name in values for symbol in sizes.symbols(tuple(self._strides)))
        prepared = self._prepared[numbers] = _Prepared(
            [(PreparedCall(attrs, values), places) for attrs, places in self._calls],
            [evaluated(steps, values) for steps in self._strides] if is_known else None,
        )
        return prepared


def _apart(result: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """A custom operator's result as a plain tensor that shares no operand's memory."""
    for operand in operands:
        if result.untyped_storage() is operand.untyped_storage():
            return result.detach().clone()
    return result if type(result) is torch.Tensor and not result.requires_grad else result.detach().clone()
