"""Checks for what the verifier has to take on trust: that views at symbolic sizes stay inside their tensors.

The recorder guards or constrains such sizes. A graph from a file may have been edited since.
"""

import functools
import operator

from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import CONTROL_FLOW, every_node, subgraphs, sweep
from drypoint.ir.graph import Graph, Node, Value, cursor, scalar
from drypoint.ir.sizes import Shape, Size, at_most, product
from drypoint.ir.strides import span

_MESSAGE = "the graph reaches outside a tensor at these sizes"


def check_bounds(graph: Graph) -> Graph:
    """Put a check before each node that might reach outside a tensor. The graph is changed in place."""
    checked = set()

    def check_before(node: Node) -> None:
        if node.op is control.call:  # its body says all, or its host checks its results
            return
        for count, gaps in _conditions(node):
            open_gaps = tuple(gap for gap in gaps if not at_most(0, gap))
            if open_gaps and count != 0 and (cursor.graph, count, open_gaps) not in checked:
                checked.add((cursor.graph, count, open_gaps))
                _check(count, open_gaps)

    bodies = [body for node in every_node(graph) if node.op not in CONTROL_FLOW for body in subgraphs(node)]
    for part in dict.fromkeys([graph, *bodies]):
        sweep(part, check_before)
    return graph


def _check(count: Size, gaps: Shape) -> None:
    def number(size: Size) -> Value:
        return scalar(size, DType.i64)

    holds = functools.reduce(operator.and_, [number(gap) >= 0 for gap in gaps])
    control.check(holds | pw.eq(number(count), 0), error=True, message=_MESSAGE)


def _conditions(node: Node) -> list[tuple[Size, Shape]]:
    """Pairs of a number of elements, and sizes that may not be negative unless that number is 0."""
    attrs, shapes = node.attrs, [value.shape for value in node.inputs]
    made = tuple(size for value in node.outputs if node.op not in CONTROL_FLOW for size in value.shape)
    found: list[tuple[Size, Shape]] = [(1, made + attrs.get("low", ()) + attrs.get("high", ()))]
    if node.op is ops.slice_:
        ends = (attrs["start"], attrs["start"] + (attrs["size"] - 1) * attrs["step"])
        found.append((product(made), (*ends, *(shapes[0][attrs["axis"]] - 1 - end for end in ends))))
    elif node.op is ops.strided or node.op is ops.update:
        shape = made if node.op is ops.strided else shapes[1]
        room = product(shapes[0]) - attrs["offset"] - span(shape, attrs["strides"])
        found.append((product(shape), (attrs["offset"], room, *attrs["strides"])))
    elif node.op is ops.gather or node.op is ops.scatter:
        shape, indices = (made, len(shapes) - 1) if node.op is ops.gather else (shapes[1], len(shapes) - 2)
        found.append((product(shape), tuple(size - 1 for size in shapes[0][:indices])))
    return found
