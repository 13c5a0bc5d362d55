"""Each turn of a rolled loop keeps only the work that the next one waits for."""

import pytest
import torch

import drypoint
from drypoint import passes
from drypoint.ir import control, ops
from drypoint.ir.edit import every_node
from tests.helpers import assert_native, assert_same


@pytest.fixture
def bodies(monkeypatch):
    """The nodes in the body of each loop that is compiled during the test."""
    found = []

    def note(name, graph):
        if name == "loop_motion":
            loops = [node for node in every_node(graph) if node.op is control.while_loop]
            found.extend(loop.attrs["body"].nodes for loop in loops)

    monkeypatch.setattr(passes, "observers", [*passes.observers, note])
    return found


def test_only_the_recurrent_matmul_stays_in_each_direction(bodies):
    weights = [torch.randn(8, 8).mul(0.3).requires_grad_() for _ in range(3)]

    def step(x):
        h, loss = torch.zeros(2, 8), torch.zeros(())
        for t in range(x.shape[1]):
            h = (x[:, t] @ weights[0] + weights[0][0].detach().exp() / 8 + h @ weights[1]).tanh()
            loss = loss + (h @ weights[2]).square().sum()
        return loss.detach(), torch.autograd.grad(loss, [x, *weights])

    fast, x = drypoint.compile(step, fullgraph=True), torch.randn(2, 65, 8, requires_grad=True)
    for _ in range(2):
        assert_same(fast(x), step(x))
    assert_native(fast)
    assert [sum(node.op is ops.matmul for node in body) for body in bodies] == [1, 1]
    assert {node.op.name for body in bodies for node in body}.isdisjoint(["exp", "bind", "update"])


def test_the_gradient_of_rows_is_added_in_place(bodies):
    def step(x):
        h = torch.zeros(5)
        for t in range(len(x) - 2):
            h = (h + x[t, 1] * x[t : t + 2].sum((0, 1))).sin()
        return torch.autograd.grad(h.sum(), x)

    fast, x = drypoint.compile(step, fullgraph=True), torch.randn(67, 2, 5, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        assert_same(fast(x), step(x))
    assert_native(fast)
    assert len(bodies) == 2 and all(x.op is not ops.full or x.outputs[0].shape != (67, 2, 5) for x in bodies[1])
