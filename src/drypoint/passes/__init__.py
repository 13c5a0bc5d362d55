"""Private. From a graph to a plan: simplify, schedule as kernels, fuse, and place in memory."""

from collections.abc import Sequence

from drypoint._collector import paused
from drypoint.ir.edit import given_symbols
from drypoint.ir.graph import Graph
from drypoint.ir.kernels import Branch, Target, Task, While
from drypoint.ir.plan import Plan
from drypoint.passes.graph.split_on_cond import prepare
from drypoint.passes.plan.elide_copies import elide_copies
from drypoint.passes.plan.fuse_pointwise import fuse_pointwise
from drypoint.passes.plan.fuse_rows import fuse_rows
from drypoint.passes.plan.memory import plan_memory
from drypoint.passes.schedule.scheduler import schedule

__all__ = ["make_plan"]


@paused()
def make_plan(graph: Graph, target: Target) -> Plan:
    program = schedule(prepare(graph), target)
    program.steps = _fuse(program.steps)
    return plan_memory(program, given_symbols(graph))


def _fuse(steps: Sequence[Task]) -> list[Task]:
    def inside(step: Task) -> Task:
        if isinstance(step, Branch):
            return step._replace(then=tuple(_fuse(step.then)), otherwise=tuple(_fuse(step.otherwise)))
        if isinstance(step, While):
            return step._replace(test=tuple(_fuse(step.test)), body=tuple(_fuse(step.body)))
        return step

    return [inside(step) for step in fuse_rows(fuse_pointwise(elide_copies(steps)))]
