"""Seeded property tests: each family of kernels at ragged, empty and one-element sizes, on strided inputs."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import drypoint
from tests.helpers import assert_compiles, assert_same

EDGES = [1, 1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 63, 65, 97]
TRIALS = 4


@pytest.fixture
def rng(target):
    """Each target meets other cases."""
    return random.Random(target.name)


def scattered(rng, *shape, dtype=torch.float32):
    """Random numbers in a random layout: any order of axes, with gaps and an offset."""
    if rng.random() < 0.4:
        return (torch.randn(shape) * 3).to(dtype)
    order, steps = rng.sample(range(len(shape)), len(shape)), [rng.choice([1, 1, 2]) for _ in shape]
    whole = (torch.randn([shape[axis] * steps[axis] + 1 for axis in order]) * 3).to(dtype)
    return whole.movedim(list(range(len(shape))), order)[tuple(slice(1, None, step) for step in steps)]


def test_pointwise_ops_broadcast(rng):
    def f(a, b):
        return F.gelu(a) * b.sigmoid() + a.abs().sqrt(), torch.where(a > b, a.tanh(), b.exp()), (a * b).long() // 3

    for _ in range(TRIALS):
        shape = rng.choices([0, *EDGES], k=rng.randint(0, 3))
        other = [rng.choice([size, 1]) for size in shape[rng.randint(0, 1) :]]
        dtype = rng.choice([torch.float32, torch.float64])
        assert_compiles(f, scattered(rng, *shape, dtype=dtype), scattered(rng, *other, dtype=dtype))


def test_functions_are_accurate_over_their_whole_range(target):
    magnitudes = torch.cat(
        [torch.logspace(-44, 38, 2000), torch.linspace(0, 110, 2000), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([magnitudes, -magnitudes])
    functions = [
        torch.exp,
        torch.log,
        torch.tanh,
        torch.erf,
        torch.sigmoid,
        torch.log1p,
        torch.expm1,
        torch.sin,
        torch.cos,
    ]
    fast = assert_compiles(lambda x: [function(x) for function in functions], x)
    with torch.no_grad():
        for function, found in zip(functions, fast(x)):
            torch.testing.assert_close(found, function(x.double()).float(), rtol=2e-6, atol=2e-38, equal_nan=True)


def test_reductions(rng):
    def f(x, axes):
        return x.sum(axes), x.amax(axes), (x > 0).any(axes[0]), x.argmin(axes[0]), x.cumsum(axes[0])

    for _ in range(TRIALS):
        shape = rng.choices(EDGES, k=rng.randint(1, 3))
        axes = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
        assert_compiles(f, scattered(rng, *shape, dtype=rng.choice([torch.float32, torch.float64, torch.int32])), axes)


def test_a_long_sum_loses_no_accuracy(target):
    assert_compiles(lambda x: (x.sum(), x.view(-1, 2).mean(0), x.var()), torch.rand(3_000_002) + 100, tolerance=1e-5)


def test_norms_and_softmax(rng):
    def f(x, weight, axis):
        return F.layer_norm(x, weight.shape, weight, weight), F.rms_norm(x, weight.shape), x.softmax(axis)

    for _ in range(TRIALS):
        shape = [*rng.choices([0, *EDGES], k=rng.randint(0, 2)), rng.choice([*EDGES[2:], 770])]
        assert_compiles(f, scattered(rng, *shape), scattered(rng, shape[-1]), rng.randrange(len(shape)))


def test_a_group_norm_with_channels_last(rng):
    for groups, each in [(8, 2), (3, 10)]:
        x = torch.randn(2, groups * each, 9, rng.choice([7, 40])).contiguous(memory_format=torch.channels_last)
        assert_compiles(torch.nn.GroupNorm(groups, groups * each), x)


@pytest.mark.parametrize("freeze", [False, True])
def test_linear_layers(rng, freeze):
    def f(x, weight, bias):
        return F.silu(F.linear(x, weight, bias))

    shapes = [(1, 1, 1), (1, 801, 130), (32, 385, 100), (131, 790, 200), (0, 4, 4), (4, 0, 4)]
    for m, k, n in shapes + [rng.choices(EDGES, k=3) for _ in range(TRIALS)]:
        weight, bias = (torch.nn.Parameter(x) for x in (scattered(rng, n, k), scattered(rng, n)))
        assert_compiles(f, scattered(rng, m, k), weight, bias, options={"freeze": freeze})


def test_batched_matmul(rng):
    for _ in range(TRIALS):
        (m, k, n), dtype = rng.choices(EDGES, k=3), rng.choice([torch.float32, torch.float64, torch.int64])
        a, b = scattered(rng, 2, rng.choice([1, 3]), m, k, dtype=dtype), scattered(rng, 3, k, n, dtype=dtype)
        assert_compiles(lambda a, b: a @ b, a, b)


@pytest.mark.parametrize("freeze", [False, True])
def test_convolutions(rng, freeze):
    cases = [(2, 1, 32, 48, 3, 1, 1), (2, 19, 1, 1, 3, 1, 1), (2, 1, 40, 70, 1, 1, 1), (2, 1, 3, 16, 7, 2, 1)]
    for _ in range(TRIALS):
        widths = rng.choices([1, 3, 8, 17], k=2)
        cases.append((rng.randint(1, 3), rng.choice([1, 1, 3]), *widths, *(rng.randint(1, n) for n in (3, 3, 2))))
    for rank in (1, 2, 2, 3):  # groups that are many and narrow
        cases.append((rank, rng.choice([16, 19]), *rng.choices([1, 2, 3, 4], k=2), *rng.choices([1, 2, 3], k=3)))
    for rank, groups, inputs, outputs, size, stride, dilation in cases:
        kind = getattr(torch.nn, f"Conv{rank}d")
        layer = kind(inputs * groups, outputs * groups, size, stride, rng.randint(0, 2), dilation, groups)
        area = [dilation * (size - 1) + rng.choice([1, 2, 6, 13]) for _ in range(rank)]
        x = scattered(rng, rng.randint(1, 3), inputs * groups, *area)
        assert_compiles(torch.nn.Sequential(layer, torch.nn.ReLU6()), x, options={"freeze": freeze})


def test_pooling(rng):
    def f(x, size, stride, padding, ceil):
        largest = F.max_pool2d(x, size, stride, padding, ceil_mode=ceil, return_indices=True)
        return largest, F.avg_pool2d(x, size, stride, padding, ceil), F.adaptive_avg_pool2d(x, 1)

    for _ in range(TRIALS):
        size = rng.randint(1, 3)
        x = scattered(rng, rng.randint(1, 2), rng.choice(EDGES), size + rng.randint(0, 9), size + rng.randint(0, 9))
        assert_compiles(f, x, size, rng.randint(1, 3), rng.randint(0, size // 2), rng.random() < 0.5)


def test_attention(rng):
    def f(q, k, v, mask, causal):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    for trial in range(TRIALS):
        (m, n), head = rng.choices([*EDGES, 260], k=2), rng.choice([1, 7, 32, 80])
        q, k, v = (scattered(rng, 2, 3, length, head) / 2 for length in (m, n, n))
        mask = [None, torch.rand(2, 1, m, n) < 0.7, scattered(rng, 1, n)][trial % 3]
        assert_compiles(f, q, k, v, mask, mask is None and trial > 0)


def test_indexing(rng):
    def f(x, rows, columns):
        picked = x[rows]
        return picked, x.gather(1, columns), x.index_add(0, rows.abs(), picked), torch.cat([x, picked]).flip(1)

    for _ in range(TRIALS):
        m, n, count = rng.choice(EDGES), rng.choice(EDGES), rng.choice([0, *EDGES])
        assert_compiles(f, scattered(rng, m, n), torch.randint(1 - m, m, (count,)), torch.randint(n, (m, count)))


@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x[:, 0].gather(0, i),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x[:, 0].scatter_add(0, i, x[:, 1]),
        lambda x, i: F.cross_entropy(x.t(), i),
    ],
)
def test_an_index_out_of_range_raises_what_eager_raises(function, bad):
    x, good, wrong = torch.randn(5, 3), torch.tensor([0, 4, 2]), torch.tensor([0, bad, 2])
    fast = assert_compiles(function, x, good)
    with torch.no_grad():
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, wrong)
        with pytest.raises(expected.type) as found:
            fast(x, wrong)
        assert str(found.value) == str(expected.value)
        calls = drypoint.explain(fast).compiled_calls
        assert_same(fast(x, good), function(x, good))
    assert drypoint.explain(fast).compiled_calls == calls + 1


def test_integer_division_by_zero_raises_and_overflow_does_not_trap(target):
    a, b = torch.tensor([7, -7, -(2**63)] * 7), torch.tensor([2, 2, -1] * 7)
    fast = assert_compiles(lambda a, b: (a // b, a % b), a, b)
    with torch.no_grad(), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(a, b * 0)


def test_a_copy_over_a_buffer_that_was_filled_before():
    def f(a, b):
        y, zeros = a.tanh(), torch.zeros(2, 2, 4)
        return zeros.select_scatter(y, 0, 1) * 2, zeros[:1].select_scatter(y, 0, 0)[0] * b

    assert_compiles(f, torch.randn(2, 4), torch.randn(2, 4))
