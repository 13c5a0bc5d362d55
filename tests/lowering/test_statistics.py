"""Means, spreads and norms of awkward data are at least as close to the truth as eager's."""

import pytest
import torch
import torch.nn.functional as F

import drypoint
from tests.helpers import assert_compiles, assert_native


def statistics(x):
    images = x.reshape(4, 12, 8, 8)
    return [
        x.std(0),
        x.var(1),
        *torch.var_mean(x),
        x - x.mean(0),
        F.layer_norm(x, x.shape[1:], eps=1e-12),
        F.group_norm(images, 3),
        F.instance_norm(images),
        F.batch_norm(images, None, None, training=True),
    ]


def with_gradients(x, weights):
    x = x.detach().requires_grad_()
    results = statistics(x)
    gradients = [
        torch.autograd.grad((y.flatten() * weights[: y.numel()]).sum(), x, retain_graph=True)[0] for y in results
    ]
    return [y.detach() for y in results] + gradients


@pytest.fixture(scope="module")
def fast():
    compiled = drypoint.compile(with_gradients, fullgraph=True)
    compiled(torch.randn(48, 64), torch.randn(48 * 64))
    return compiled


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1.7e9, 300), (1000, 0.01), (-5, 1e-6)])
def test_results_and_gradients_are_as_accurate_as_eagers(fast, centre, spread):
    x, weights = torch.randn(48, 64) * spread + centre, torch.randn(48 * 64)
    truths = with_gradients(x.double(), weights.double())
    for number, (ours, eagers, truth) in enumerate(zip(fast(x, weights), with_gradients(x, weights), truths)):
        rounding = 2 * torch.finfo(torch.float32).eps * truth.norm()
        assert (ours - truth).norm() <= 1.05 * (eagers - truth).norm() + rounding, number
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_equal_values_have_no_spread(dtype):
    def spreads(x):
        return x.std(1), x.T.contiguous().var(0), F.layer_norm(x, x.shape[1:], eps=1e-12)

    x = torch.linspace(0.1, 9.9, 50, dtype=dtype)[:, None].repeat(1, 771)
    fast = drypoint.compile(spreads, fullgraph=True)
    fast(x)
    assert not any(result.any() for result in fast(x))
    assert_native(fast)


def test_the_spread_of_huge_values_is_finite():
    assert_compiles(lambda x: torch.std_mean(x, 1), torch.randn(4, 64) * 1e30)
