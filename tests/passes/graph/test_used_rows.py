"""Only the rows that a slice takes are computed, and the results are eager's."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from tests.helpers import assert_compiles, assert_same


def products(fast):
    steps = drypoint.explain(fast).variants[0].profile.steps
    return sum(step.flops for step in steps if "matmul" in step.summary or "attention" in step.summary)


class Layer(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.q, self.kv, self.out, self.causal = nn.Linear(16, 16), nn.Linear(16, 32), nn.Linear(16, 400), causal

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (2, 8)).transpose(1, 2) for y in (self.q(x), *self.kv(x).chunk(2, -1)))
        bias = None if self.causal else x[:, None, :, :1] * x[:, None, None, :, 1]
        y = F.scaled_dot_product_attention(q, k, v, bias, is_causal=self.causal).transpose(1, 2).flatten(2)
        return self.out(F.layer_norm(x + y, (16,))).relu()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("rows", "dynamic"), [(0, False), (0, True), (-1, False), (-1, True), (slice(2, 4), False)])
def test_unused_rows_are_not_computed(causal, dynamic, rows):
    layer, x, options = Layer(causal), torch.randn(3, 20, 16), {"dynamic": dynamic}
    fast = assert_compiles(lambda x: layer(x)[:, rows], x, options=options)
    assert products(fast) < products(assert_compiles(layer, x, options=options)) / 2
    with torch.no_grad():
        for other in (torch.randn(1, 5, 16), torch.randn(4, 33, 16)) * 2:
            assert_same(fast(other), layer(other)[:, rows])


def test_a_result_that_is_also_used_whole_stays_whole():
    layer = Layer(False)
    assert_compiles(lambda x: [(y := layer(x))[:, 0], y[:, 1], (y * 2)[0], y.sum()], torch.randn(3, 20, 16))


STEPS = [
    lambda y, n: y.movedim(n % y.dim(), n // 7 % y.dim()),
    lambda y, n: y.reshape([(4, 36), (24, 6), (2, 2, 6, 6), (12, 2, 6), (6, 4, 6)][n % 5]),
    lambda y, n: y - y.amax(n % y.dim(), keepdim=True).sin(),
    lambda y, _: y @ torch.arange(y.shape[-1] ** 2.0).view(y.shape[-1], -1).cos() / 3,
    lambda y, _: y @ y.mT @ y / 20,
]


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_that_end_in_a_slice(seed):
    rng = random.Random(seed)
    chain, last = [(rng.choice(STEPS), rng.randrange(1000)) for _ in range(5)], rng.randrange(1000)

    def function(x, weight):
        y = x @ weight
        for step, number in chain:
            y = step(y, number)
        axis = last % y.dim()
        return y.narrow(axis, last // 7 % (y.shape[axis] - 1), 1 + last // 500)

    assert_compiles(function, torch.randn(4, 6, 6) / 2, torch.randn(6, 6) / 2)
