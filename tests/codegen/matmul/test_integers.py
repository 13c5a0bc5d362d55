"""The kernels of integer precision, on every target's layouts."""

import math

import pytest
import torch

from drypoint.backend.images import build_image
from drypoint.codegen import host_target
from drypoint.codegen.targets import TARGETS, runs_here
from drypoint.host.equivalents import EQUIVALENTS
from drypoint.ir import integers
from drypoint.passes import make_plan
from tests.graphs import NativeGraph, parse

ERRORS = {16: 4e-4, 8: 0.016, 4: 0.08}


def product(bits, rows, columns, depth, run):
    options = f"bits={bits}, run={run}"
    return f"""
        graph g(x: f32[{rows}, {depth}], w: f32[{columns}, 1, {depth}]){" where 1 <= n" if rows == "n" else ""}:
          a = quantise_rows x, bits={max(bits, 8)}, run={run}
          b, scales = quantise_weights w, {options}, panel=16
          sums = integer_product a, b, {options}, axes=1, columns={columns}
          y = mul sums, scales
          return y, a, b, sums
    """


def layouts(name):
    """The target, or where this CPU lacks it, its vectors and tiles in the instructions that both have."""
    wanted, here = TARGETS[name], host_target().features
    return wanted if runs_here(wanted) else wanted._replace(features=tuple(f for f in wanted.features if f in here))


def error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("bits", ERRORS)
def test_every_target_gives_the_same_exact_sums(bits):
    """Among the operands are those that come closest to the limits of 16 and 32 bits."""
    rows, columns, depth, run = 23, 117, 600, 320
    x, w = torch.randn(rows, depth), torch.randn(columns, 1, depth)
    spike = torch.zeros(depth).index_fill(0, torch.arange(0, depth, 64), 1)  # the rotation makes it constant
    x[0], x[1], x[2], x[3], w[0], w[1], w[2], w[3] = spike, -spike, 1, -1, spike, -spike, 1, -1
    results = [
        NativeGraph(product(bits, rows, columns, depth, run), layouts(name))(x, w)
        for name in TARGETS
        if name != "avx512bf16"
    ]
    for y, a, b, sums in results:
        assert torch.equal(a, results[0][1]) and torch.equal(b, results[0][2])
        exact = EQUIVALENTS[integers.integer_product](a, b, bits=bits, run=run, axes=1, columns=columns)
        assert (sums - exact).abs().le(2e-7 * exact.abs().amax(1, keepdim=True)).all()
        assert error(y[4:, 4:], x[4:] @ w[4:, 0].T) < ERRORS[bits]
        assert error(y[:4, :4], x[:4] @ w[:4, 0].T) < ERRORS[bits]


@pytest.mark.parametrize("bits", ERRORS)
def test_a_row_depends_on_no_other(bits, target):
    graph = NativeGraph(product(bits, "n", 80, 128, 128))
    x, w = torch.randn(150, 128) * torch.logspace(-25, 25, 150)[:, None], torch.randn(80, 1, 128)
    whole = graph(x, w, n=150)[0]
    assert max(error(found, row @ w[:, 0].T) for found, row in zip(whole, x)) < 1.5 * ERRORS[bits]
    for count in range(1, 9):
        assert torch.equal(graph(x[:count], w, n=count)[0], whole[:count])
    x[1, 5], x[2, 100], x[3] = math.nan, -math.inf, 0
    spoilt = graph(x, w, n=150)[0]
    assert spoilt[1:3].isnan().all() and not spoilt[3].any()
    assert torch.equal(spoilt[4:], whole[4:]) and torch.equal(spoilt[0], whole[0])


@pytest.mark.parametrize("bits", [16, 8])
def test_torch_quantises_and_restores_as_the_kernels_do(bits):
    options = {"bits": bits, "run": 128}
    text = ", ".join(f"{name}={value}" for name, value in options.items())
    x = torch.randn(9, 250)
    a, words, restored, scales = NativeGraph(f"""
        graph g(x: f32[9, 250]):
          a = quantise_rows x, {text}
          w = reshape x, shape=(9, 1, 250)
          b, scales = quantise_weights w, {text}, panel=1
          words = reshape b, shape=(9, {2 * integers.weight_words(bits, 128)})
          restored = dequantise_weights words, {text}, depth=250
          return a, words, restored, scales
    """)(x)
    assert error(restored * scales[:, None], x) < ERRORS[bits]
    assert torch.equal(restored, EQUIVALENTS[integers.dequantise_weights](words, **options, depth=250))
    expected = EQUIVALENTS[integers.quantise_rows](x, **options)
    small = torch.int16 if bits == 16 else torch.int8
    assert (a[..., :-2].contiguous().view(small) - expected[..., :-2].contiguous().view(small)).abs().max() <= 1
    torch.testing.assert_close(a[..., -2].view(torch.float32), expected[..., -2].view(torch.float32), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "machine"), [("avx512vnni", "x86_64"), ("avx512", "x86_64"), ("avxvnni", "x86_64"), ("dotprod", "aarch64")]
)
def test_llvm_knows_each_targets_instructions(name, machine):
    for bits in (16, 8):
        plan = make_plan(parse(product(bits, 7, 80, 64, 64)), TARGETS[name])
        assert build_image(plan.kernels, TARGETS[name], f"{machine}-unknown-linux-gnu").code
