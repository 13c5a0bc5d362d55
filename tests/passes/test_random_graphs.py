import pytest
import torch

from tests.graphs import NativeGraph
from tests.passes.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_agrees_with_torch(seed):
    case = RandomGraph(seed)
    inputs = case.inputs()
    expected = case.expected(inputs)
    found = NativeGraph(case.graph)(*inputs, **case.numbers)
    torch.testing.assert_close([*found, *inputs], expected, rtol=1e-4, atol=1e-4)
