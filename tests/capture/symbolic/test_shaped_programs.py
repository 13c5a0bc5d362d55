"""Seeded programs whose sizes and numbers change at each call, with gradients, compared with eager."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from tests.jit.scenarios import compare, outcome

# Each takes and gives a tensor of three axes, whatever their sizes. `{d}` and `{e}` are axes.
STEPS = [
    "x = x.transpose({d}, {e})",
    "x = x.contiguous()",
    "x = x.reshape(x.shape[1], -1, x.shape[0])",
    "x = x.flatten(0, 1).unsqueeze({d})",
    "x = x.narrow({d}, x.shape[{d}] // 2, (x.shape[{d}] + 1) // 2)",
    "x = x[:, ::2]",
    "x = x[:, :, -2:]",
    "x = x[: n + 1]",
    "x = x[:, n % x.shape[1], None]",
    "x = x.chunk(2, {d})[-1]",
    "x = x.split(2, {d})[0]",
    "x = torch.cat([x, x * rate], {d})",
    "x = F.pad(x, (n % 3, 1))",
    "x = x.repeat(1, 2, 1)",
    "x = x.sum({d}, keepdim=True).expand_as(x)",
    "x = x - x.mean({d}, keepdim=True)",
    "x = x.softmax({d})",
    "x = x.cumsum({d}).flip({e})",
    "x = x.roll(n, {d})",
    "x = (x @ x.mT).tanh()",
    "x = x * rate**2 / x.shape[{d}]",
    "x = x + torch.arange(x.shape[2]) * rate",
    "x = x + y.sum() if x.shape[{d}] > 2 else x * y.mean()",
    "x = x * (y if y.shape == x.shape else 2)",
    "x = F.avg_pool1d(x, 2, ceil_mode=True)",
    "x = F.dropout(x, 0.25)",
    "x = x[:, torch.arange(x.shape[1]) % 2 == 0]",
    "x = torch.cat([x, x[x.sum((1, 2)) > 0.123]])",
    "x = x * x.detach().abs().max().item()",
    "x = x.sin(); x[0].mul_(rate)",
    "x = x * 2; x.transpose({d}, {e})[-1, :, :1] = y.sum()",
    "x = x + 1; x.reshape(-1)[::3].zero_()",
    "x = x.tril(n - 1)",
    "kept.append(x)",
    "kept.append(x.detach()[-1])",
    "x, y = y, x",
]


def program(seed):
    draw = random.Random(seed)
    steps = [step.format(d=draw.randrange(3), e=draw.randrange(3)) for step in draw.choices(STEPS, k=6)]
    return "\n ".join(["def f(x, y, n, rate):", "kept = []", *steps, "return [x, *kept]"])


def run(seed):
    scope = {"torch": torch, "F": F}
    exec(source := program(seed), scope)
    print(source)

    def scenario(wrap):
        fast, draw = wrap(scope["f"]), random.Random(seed)
        for call in range(8):
            shape = [draw.randint(1 + (call < 4), 5) for _ in range(3)] if call != 3 else [4, 4, 4]
            x, y = (torch.randn(shape, dtype=torch.float64, requires_grad=seed % 2 == 1) for _ in range(2))
            given = (x.mT if seed % 3 == 0 else x, y, draw.randrange(4), draw.random() + 0.5)
            for _ in range(2):
                results = outcome(fast, *given)
                tensors = results if isinstance(results, list) else []
                if tracked := [result.cos().sum() for result in tensors if result.requires_grad]:
                    sum(tracked[: 1 + call % 3]).backward()
                strides = [[step for step, size in zip(t.stride(), t.shape) if size > 1] for t in tensors]
                # Gradients that cancel leave only rounding, so each is compared beside its input.
                yield results, strides, [None if t.grad is None else t + t.grad for t in (x, y)]

    return compare(scenario, whole=False, tolerance=1e-9)[0]


@pytest.mark.filterwarnings("ignore:drypoint")
@pytest.mark.parametrize("first", range(0, int(os.environ.get("DRYPOINT_TEST_PROGRAMS", "30")), 10))
def test_generated_programs(first):
    reports = [run(seed) for seed in range(first, first + 10)]
    assert sum(report.compiled_calls for report in reports) >= 60


def test_a_backward_pass_asks_about_a_size_that_depends_on_data():
    def f(x):
        y = x[x > 0] + 1
        y[::3].zero_()
        return y.square().sum()

    def scenario(wrap):
        fast = wrap(f)
        for count in (7, 8, 5, 2, 3, 7):
            x = (count - 0.5 - torch.arange(9.0)).requires_grad_()
            yield torch.autograd.grad(fast(x), x)

    compare(scenario)
