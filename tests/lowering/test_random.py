"""With the same seed, compiled code draws eager's numbers and leaves eager's state."""

import pytest
import torch
import torch.nn.functional as F

import drypoint
from drypoint.lowering import random_is_native
from tests.helpers import assert_same

DRAWS = {
    "uniform": lambda x: (torch.rand_like(x), x.clone().uniform_(-2, 3), torch.rand(x.shape, dtype=torch.float64)),
    "normal": lambda x: (
        torch.randn_like(x),
        torch.randn(3),
        torch.normal(x, 2.0),
        torch.randn(1, dtype=torch.float64),
    ),
    "transposed": lambda x: (torch.rand_like(x.T), torch.randn_like(x.T), F.dropout(x.T)),
    "dropout": lambda x: (F.dropout(x, 0.3), F.dropout1d(x), F.alpha_dropout(x, training=True), x.bernoulli()),
    "integers": lambda x: (torch.randint(-3, 9, x.shape), torch.randint(2**40, (3,)), torch.randperm(x.shape[0] + 1)),
    "others": lambda x: (x.clone().exponential_(2), x.clone().geometric_(0.2), x.clone().log_normal_(0, 0.5)),
    "slopes": lambda x: (F.rrelu(x - 0.5, training=True), F.rrelu(x - 0.7, 0.1, 0.2, True, True), F.rrelu(x - 0.5)),
    "choices": lambda x: (x.multinomial(1), x[0].multinomial(3), F.gumbel_softmax(x)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_eagers_stream(name):
    draw = DRAWS[name]
    fast = drypoint.compile(draw, fullgraph=True, dynamic=True)
    inputs = [torch.rand(rows, 7) for rows in (5, 5, 16, 89, 300, 3, 4)]  # some cross the twister's blocks of 624

    def run(function):
        torch.manual_seed(1)
        return [(function(x), torch.rand(1), torch.randn(1)) for x in inputs], torch.rand(700)

    assert_same(run(fast), run(draw))
    report = drypoint.explain(fast)
    assert report.compiled_calls >= 5
    assert bool(report.torch_ops) != random_is_native(), str(report)


def test_a_bad_probability_raises_and_draws_nothing():
    fast = drypoint.compile(lambda p: torch.bernoulli(p), fullgraph=True)
    for _ in range(2):
        fast(torch.rand(4))
    assert drypoint.explain(fast).compiled_calls
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="p_in >= 0"):
        fast(torch.full((4,), 1.5))
    assert torch.equal(torch.get_rng_state(), state)
