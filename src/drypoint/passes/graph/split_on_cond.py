"""Turn a graph whose `cond` gives the new contents of an input into one whole graph for each way that it can go.

A subgraph cannot write to an input, so a cache that a branch updates would be copied into it and out again.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from drypoint.ir import control, ops
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import every_node, needed_for
from drypoint.ir.graph import Graph, Node, Output, Value
from drypoint.ir.rewrite import source
from drypoint.ir.sizes import hint, product

_MAX_DEPTH = 3  # each level doubles what lies outside the branch
_CHEAP = 16  # nodes in a predicate, all of which may run twice
_LARGE = 1024  # elements


class Fork(NamedTuple):
    """A choice between two graphs by a third, `test`, which gives one bool. All take the same inputs."""

    test: Graph
    then: "Graph | Fork"
    otherwise: "Graph | Fork"


def split_on_cond(graph: Graph, passes: Sequence[Callable[[Graph], Graph]], depth: int = 0) -> Graph | Fork:
    """A fork between two graphs, or `graph` if that would not pay. Both go through `passes`, and may be split again."""
    large = (new for new in graph.mutations.values() if hint(product(new.shape)) >= _LARGE)
    branch = next(filter(None, (source(new, control.cond) for new in large)), None)
    if branch is None or depth == _MAX_DEPTH:
        return graph
    if any(node.op in (control.bind, control.call) or "binds" in node.attrs for node in every_node(graph)):
        return graph
    predicate = branch.inputs[0]
    nodes = needed_for(graph.nodes, [predicate], lambda node: False)
    if len(nodes) > _CHEAP or any(node.ordered or node.op in (ops.matmul, ops.conv) for node in nodes):
        return graph
    test = Graph(graph.name, graph.inputs, nodes, [Output(predicate)])
    ways = [_assuming(graph, predicate, holds) for holds in (True, False)]
    for run in passes:
        ways = [run(way) for way in ways]
    return Fork(test, *(split_on_cond(way, passes, depth + 1) for way in ways))


def _assuming(graph: Graph, predicate: Value, holds: bool) -> Graph:
    known = Node(ops.full, (), {"value": holds, "shape": (), "dtype": DType.bool}, None)
    nodes = [known, *map(copy.copy, graph.nodes)]
    for node in nodes:
        node.inputs = tuple(known.outputs[0] if value is predicate else value for value in node.inputs)
    return dataclasses.replace(graph, nodes=nodes)
