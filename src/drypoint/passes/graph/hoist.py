"""Run whatever can fail as early as possible: a failed run then wastes less, and more inputs are updated in place."""

from drypoint.ir import control
from drypoint.ir.edit import needed_for
from drypoint.ir.graph import Graph


def hoist_checks(graph: Graph) -> Graph:
    start = max((at for at, node in enumerate(graph.nodes) if node.op is control.fence), default=0)
    first = dict.fromkeys(needed_for(graph.nodes[start:], (), lambda node: node.ordered))
    graph.nodes[start:] = [*first, *(node for node in graph.nodes[start:] if node not in first)]
    return graph
