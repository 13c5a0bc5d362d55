"""Private. From a graph to a plan: simplify, schedule as kernels, fuse, and place in memory.

`pipeline` lists the passes in order. With `DRYPOINT_PRINT_PASSES=1`, what each one gives is printed.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from drypoint.ir import control
from drypoint.ir.edit import given_symbols, needed_for
from drypoint.ir.graph import Graph
from drypoint.ir.kernels import Branch, Target, Task, While
from drypoint.ir.plan import Plan
from drypoint.passes.graph.loop_indices import loop_indices
from drypoint.passes.graph.loop_motion import loop_motion
from drypoint.passes.graph.scattered_sums import scattered_sums
from drypoint.passes.graph.simplify import simplify
from drypoint.passes.graph.split_on_cond import split_on_cond
from drypoint.passes.graph.used_rows import used_rows
from drypoint.passes.plan.elide_copies import elide_copies
from drypoint.passes.plan.fuse_pointwise import fuse_pointwise
from drypoint.passes.plan.fuse_rows import fuse_rows
from drypoint.passes.plan.memory import plan_memory
from drypoint.passes.printer import Stage, print_stage
from drypoint.passes.schedule.lazy import Program
from drypoint.passes.schedule.scheduler import schedule
from drypoint.system.collector import paused

__all__ = ["is_printing", "make_plan", "observers", "pipeline"]

# Each is called with the name of a pass and what it gave. The tests verify every stage from here.
observers: list[Callable[[str, Stage], None]] = []


def pipeline(graph: Graph, target: Target) -> dict[str, Callable[[Any], Stage]]:
    """The passes for `graph`, by name and in order. Each takes what the one before it gave."""
    on_graphs = {
        "simplify": simplify,
        "loop_indices": loop_indices,
        "loop_motion": loop_motion,
        "used_rows": used_rows,
        "scattered_sums": scattered_sums,
        "hoist_checks": hoist_checks,
    }
    return {
        **on_graphs,
        "split_on_cond": partial(split_on_cond, passes=[*on_graphs.values()]),
        "schedule": partial(schedule, target=target),
        "elide_copies": partial(_on_steps, elide_copies),
        "fuse_pointwise": partial(_on_steps, fuse_pointwise),
        "fuse_rows": partial(_on_steps, fuse_rows),
        "plan_memory": partial(plan_memory, given=given_symbols(graph)),
    }


def is_printing() -> bool:
    return os.environ.get("DRYPOINT_PRINT_PASSES", "0") not in ("", "0")


@paused()
def make_plan(graph: Graph, target: Target) -> Plan:
    stage: Any = graph
    if is_printing():
        print(f"== {graph.name} as given\n{print_stage(stage)}\n", file=sys.stderr)
    for name, run in pipeline(graph, target).items():
        try:
            stage = run(stage)
        except Exception as error:
            error.add_note(f"in the pass {name}, on the graph {graph.name}")
            raise
        if is_printing():
            print(f"== {graph.name} after {name}\n{print_stage(stage)}\n", file=sys.stderr)
        for observe in observers:
            observe(name, stage)
    return stage


def hoist_checks(graph: Graph) -> Graph:
    """Run what can fail as early as possible: a failed run wastes less, and more inputs are updated in place."""
    start = max((at for at, node in enumerate(graph.nodes) if node.op is control.fence), default=0)
    first = dict.fromkeys(needed_for(graph.nodes[start:], (), lambda node: node.ordered))
    graph.nodes[start:] = [*first, *(node for node in graph.nodes[start:] if node not in first)]
    return graph


def _on_steps(improve: Callable[[Sequence[Task]], Sequence[Task]], program: Program) -> Program:
    """Run a pass on the steps of a program, and then on those of each branch and loop."""

    def inside(step: Task) -> Task:
        if isinstance(step, Branch):
            return step._replace(then=improved(step.then), otherwise=improved(step.otherwise))
        if isinstance(step, While):
            return step._replace(test=improved(step.test), body=improved(step.body))
        return step

    def improved(steps: Sequence[Task]) -> tuple[Task, ...]:
        return tuple(map(inside, improve(steps)))

    program.steps = list(improved(program.steps))
    return program
