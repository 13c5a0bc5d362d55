"""Run whatever can fail as early as possible: a failed run then wastes less, and more inputs are updated in place."""

from drypoint.ir.edit import needed_for
from drypoint.ir.graph import Graph


def hoist_checks(graph: Graph) -> Graph:
    first = dict.fromkeys(needed_for(graph.nodes, (), lambda node: node.ordered))
    graph.nodes = [*first, *(node for node in graph.nodes if node not in first)]
    return graph
