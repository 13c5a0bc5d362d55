"""Ops that do more than compute: checks, calls out of the graph, and subgraphs.

A subgraph is closed: all that it uses comes through its inputs.
"""

from collections.abc import Sequence
from typing import Any

from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, ordered_op, require
from drypoint.ir.graph import TensorType as Type
from drypoint.ir.sizes import Shape

_PREDICATE = Type(DType.bool, ())


def _results(graph: Graph, operands: Sequence[Type]) -> list[Type]:
    require([port.value.type for port in graph.inputs] == list(operands), f"{graph.name} takes other operands")
    require(not graph.mutations, f"{graph.name} mutates its inputs")
    return [port.value.type for port in graph.outputs]


def _has_ordered_node(attrs: dict[str, Any]) -> bool:
    return any(node.ordered for graph in attrs.values() for node in graph.nodes)


@ordered_op(lambda attrs: True)
def check(condition: Type, *, error: bool, message: str) -> list[Type]:
    """Abandon the run unless `condition`: the program would raise (`error`), or would take another path."""
    require(condition == _PREDICATE, "the condition must be one bool")
    return []


@ordered_op(lambda attrs: True)
def call(
    *operands: Type, target: str, arguments: tuple[Any, ...], strides: tuple[Shape, ...], results: tuple[Type, ...]
) -> list[Type]:
    """Run the host's operator `target`, which may raise or draw random numbers.

    `arguments` is the host's own description of how to pass the operands. `strides` gives the layout of each
    operand, and then of each result.
    """
    require([len(s) for s in strides] == [len(t.shape) for t in operands + results], "strides do not match")
    return list(results)


@ordered_op(_has_ordered_node)
def cond(predicate: Type, *operands: Type, then: Graph, otherwise: Graph) -> list[Type]:
    require(predicate == _PREDICATE, "the predicate must be one bool")
    require(_results(then, operands) == _results(otherwise, operands), "the branches give different types")
    return _results(then, operands)


@ordered_op(_has_ordered_node)
def while_loop(*operands: Type, test: Graph, body: Graph) -> list[Type]:
    """The body's results replace the leading operands, while `test` holds. The other operands stay as they are."""
    require(_results(test, operands) == [_PREDICATE], "the test must give one bool")
    carried = _results(body, operands)
    require(carried == list(operands[: len(carried)]), "the body changes the type of a carried value")
    return carried


@ordered_op(_has_ordered_node)
def custom_backward(*operands: Type, forward: Graph, backward: Graph) -> list[Type]:
    """`forward`, differentiated by `backward`: (operands, results, results' gradients) to operands' gradients."""
    results = _results(forward, operands)
    require(_results(backward, [*operands, *results, *results]) == list(operands), "gradients do not match operands")
    return results
