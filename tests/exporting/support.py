"""What the tests of export share."""

import copy

import torch

import drypoint
from drypoint.ir.edit import every_node, host_calls
from tests.helpers import assert_same


def targets(program):
    """The operator, or the core op, of each node at the top of the graph."""
    return [node.attrs.get("target", node.op.name) for node in program.graph.nodes]


def count(program, op):
    return sum(node.op.name == op for node in every_node(program.graph))


def assert_agrees(program, function, *cases, native=True):
    """For each tuple of arguments, the program gives eager's result, and leaves the arguments as eager does."""
    program.validate()
    assert not (native and host_calls(program.graph)), [node.attrs["target"] for node in host_calls(program.graph)]
    module, runs = program.module(), program.runner.native_runs
    with torch.no_grad():
        for case in cases:
            ours, theirs = copy.deepcopy(case), copy.deepcopy(case)
            assert_same((module(*ours), ours), (function(*theirs), theirs))
    assert program.runner.native_runs == runs + len(cases)


def assert_exports(function, *cases, native=True, **options):
    """The first case is the example."""
    program = drypoint.export(function, cases[0], **options)
    assert_agrees(program, function, *cases, native=native)
    return program


def rows(*counts, width=4):
    return [(torch.randn(count, width),) for count in counts]
