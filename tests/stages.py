"""Verify what a pass gave. `conftest.py` has this run after every pass of every test."""

import pytest

from drypoint.ir.graph import Graph, IRError, require
from drypoint.ir.kernels import Branch, Loop, While, leaves, touched, written
from drypoint.ir.plan import STATUS_ADDRESS, Jump, Plan, Step
from drypoint.ir.verifier import verify
from drypoint.passes.graph.split_on_cond import Fork
from drypoint.passes.plan.elide_copies import can_fail


def verify_after(name, stage):
    """It fails the test itself, since `compile` might take an ordinary exception for a reason to run in eager."""
    try:
        _verify(stage)
    except IRError as error:
        pytest.fail(f"the pass {name} broke a rule: {error}")


def _verify(stage):
    if isinstance(stage, Graph):
        verify(stage)
    elif isinstance(stage, Fork):
        for part in stage:
            _verify(part)
    elif isinstance(stage, Plan):
        _verify_plan(stage)
    else:
        filled = set()
        _verify_tasks([*stage.setup, *stage.steps], filled, False)
        for buffer, shape, _ in stage.outputs:
            require(buffer in filled or 0 in shape, "an output is never written")


def _verify_tasks(tasks, filled, committed):
    """Gives whether an input has been overwritten by the end, as `committed` says for the start."""
    for task in tasks:
        if isinstance(task, Branch):
            committed = _verify_tasks(task.then, filled, committed) | _verify_tasks(task.otherwise, filled, committed)
        elif isinstance(task, While):
            committed = _verify_tasks(task.test + task.body, filled, committed)
        else:
            kind, targets = type(task).__name__, written(task)
            require(not (committed and can_fail(task)), f"a {kind} can fail after an input was overwritten")
            committed = committed or any(buffer.role == "input" for buffer in targets)
            filled.update(targets)
            for buffer in touched(task):
                is_given = buffer.role in ("input", "data", "status") or buffer.size == 0
                require(is_given or buffer in filled, f"a {kind} reads a {buffer.role} that nothing has written")
            if isinstance(task, Loop):
                ranks = {len(leaf.strides) for leaf in leaves(task)}
                require(ranks <= {len(task.shape)}, "a Loop has strides for other axes than its own")
    return committed


def _verify_plan(plan):
    needs = [
        {leaf.buffer.number for leaf in leaves(kernel) if leaf.buffer and leaf.buffer.role == "memory"}
        for kernel in plan.kernels
    ]
    for steps, foreign in ((plan.setup, plan.arena), (plan.steps, plan.setup_arena)):
        for step in steps:
            if isinstance(step, Jump):
                require(0 <= step.to <= len(steps), "a jump leaves the plan")
            elif isinstance(step, Step):
                require(needs[step.kernel] == {*range(len(step.addresses))}, "a step and its kernel differ in operands")
                for word, _ in step.addresses:
                    require(STATUS_ADDRESS <= word < plan.words and word not in foreign, f"no memory is at word {word}")
