"""The gradient of a tensor that is read row by row is summed in place."""

import pytest
import torch

import drypoint
from drypoint.ir import pointwise as pw
from drypoint.passes.graph.scattered_sums import scattered_sums
from drypoint.passes.graph.simplify import simplify
from tests.helpers import assert_native


def gradient_of_rows(rows, axis):
    def program(x, scale):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(sum((x.select(axis, row) * scale).sum() for row in rows), x)[0]

    return program


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("batch", [2, drypoint.Dim("batch")])
def test_whole_tensors_are_added_only_once(axis, batch):
    shapes = ({0: batch} if axis and batch != 2 else None), None
    program = drypoint.export(
        gradient_of_rows(range(8), axis), (torch.ones(8, 9, 10), torch.ones(())), dynamic_shapes=shapes
    )
    graph = scattered_sums(simplify(program.graph))
    assert sum(node.op is pw.add and node.outputs[0].rank == 3 for node in graph.nodes) == 1


@pytest.mark.parametrize("rows", [(0, 1, 2, 3, 1), (2, 2, 2, 2), (0, 1, 1, 1)])
def test_the_sum_is_that_of_eager_to_the_sign_of_zero(rows):
    program, x, scale = gradient_of_rows(rows, 1), torch.ones(2, 4, 3), torch.tensor([-0.0, 1.5, torch.inf])
    fast = drypoint.compile(program, fullgraph=True)
    for _ in range(2):
        assert torch.equal(fast(x, scale).view(torch.int32), program(x, scale).view(torch.int32))
    assert_native(fast)
