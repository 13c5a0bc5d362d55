"""Private. From a graph to a plan: simplify, schedule as kernels, fuse, and place in memory."""

from drypoint.ir.graph import Graph
from drypoint.ir.kernels import Target
from drypoint.ir.plan import Plan
from drypoint.passes.copies import elide_copies
from drypoint.passes.fuse import fuse_pointwise
from drypoint.passes.memory import plan_memory
from drypoint.passes.rows import fuse_rows
from drypoint.passes.schedule import schedule
from drypoint.passes.simplify import simplify

__all__ = ["make_plan"]


def make_plan(graph: Graph, target: Target) -> Plan:
    program = schedule(simplify(graph), target)
    program.steps = fuse_rows(fuse_pointwise(elide_copies(program.steps)))
    return plan_memory(program)
