"""A `backward()` that is made under autocast, outside the compiled call."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import drypoint


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            exact = grad @ w.T
        return exact, x.T @ grad


FUNCTIONS = {
    "plain": lambda x, w: (x @ w).sin(),
    "batched": lambda x, w: x.view(2, 4, 8) @ w.expand(2, 8, 8),
    "custom": lambda x, w: Product.apply(x, w).sin(),
    "checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).sin() @ w, x, use_reentrant=False),
}


def gradients(function, inputs, forward_autocasts, backward_autocasts):
    with torch.autocast("cpu", enabled=forward_autocasts):
        result = function(*inputs)
    with torch.autocast("cpu", enabled=backward_autocasts):
        return torch.autograd.grad(result, inputs, torch.full_like(result, 0.37)), result.grad_fn.name()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_pass_is_cast_as_in_eager(name):
    function, inputs = FUNCTIONS[name], [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    fast = drypoint.compile(function, fullgraph=True)
    for autocasts in (False, False, False, True, False):
        found, node = gradients(fast, inputs, False, autocasts)
        torch.testing.assert_close(found, gradients(function, inputs, False, autocasts)[0])
    assert "Compiled" in node


def test_a_pass_that_autocast_does_not_change_stays_native():
    function, inputs = FUNCTIONS["plain"], [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    fast = drypoint.compile(function, fullgraph=True)
    for _ in range(3):
        assert gradients(fast, inputs, True, True)[0][0].isfinite().all()
    assert "autocast was on" not in str(drypoint.explain(fast))
    for _ in range(2):
        gradients(fast, inputs, False, True)
    assert "autocast was on" in str(drypoint.explain(fast))
