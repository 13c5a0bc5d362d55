"""A program's own regions without gradients stay so, in whichever grad mode it was exported."""

import pytest
import torch

import drypoint
from tests.helpers import assert_same


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 7)


@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.set_grad_enabled(False), torch.inference_mode])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_region_without_gradients(mode, region):
    def function(x):
        with region():
            shift = x * 3 + Doubled.apply(x)
        return (x + shift).square() + Doubled.apply(x)

    with mode():
        module = drypoint.export(function, (torch.ones(2),)).module()
    x = torch.randn(2, requires_grad=True)
    assert_same(torch.autograd.grad(module(x).sum(), x), torch.autograd.grad(function(x).sum(), x))
