"""Complex arithmetic, views between complex numbers and floats, and training with complex parameters."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import drypoint
from drypoint import Dim, runtime
from tests.exporting.support import assert_exports
from tests.helpers import assert_compiles, assert_native, assert_same
from tools import operator_sweep as sweep


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic(dtype):
    def mixed(a, b, x, counts):
        sums = (
            torch.add(a, b, alpha=2j),
            1 - a,
            a.lerp(b, 0.3),
            a.addcdiv(b, a, value=1j),
            a.sum(0),
            a.mean(),
            a.cumsum(1),
        )
        products = a * b, a / b, a * x, x / b, counts * 1j, x.double() * a, a[0, 0] * x, torch.polar(x.abs(), x)
        choices = (
            torch.where(x > 0, a, 2),
            a.masked_fill(x > 0, 1j),
            a.tril(),
            a == b,
            a.index_add(0, counts[:2], b[:2]),
        )
        return sums, products, choices, a.abs(), a.angle(), a.sgn(), a.std(1), a.norm(), a.conj_physical()

    assert_compiles(
        mixed, numbers(5, 19, dtype=dtype), numbers(5, 19, dtype=dtype), torch.randn(5, 19), torch.arange(19)
    )


def test_functions_on_their_cuts_and_far_from_the_origin():
    names = "exp expm1 exp2 log log1p log10 sqrt rsqrt sin cos tan sinh cosh tanh reciprocal abs angle".split()

    def functions(z):
        return [*(getattr(z, name)() for name in names), z**2, z**0.5, z**1.5, z**0, 2**z]

    parts = (0.0, -0.0, 1e-10, -0.3, 0.99, -2.0, 7.0, -40.0)
    z = torch.tensor([complex(*pair) for pair in itertools.product(parts, parts) if any(pair)])
    for found, expected in zip(assert_compiles(functions, z)(z), functions(z)):
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=1e-18)


def test_zeros_infinities_and_extreme_sizes():
    def functions(z):
        return z.exp(), z.log(), z.sqrt(), z.abs(), z.angle(), z.isfinite()

    parts = (0.0, -0.0, 1.0, -3e38, 1e-40, math.inf, -math.inf, math.nan)
    z = torch.tensor([complex(*pair) for pair in itertools.product(parts, parts)])
    fast = drypoint.compile(functions)
    for _ in range(2):
        for pair in zip(fast(z), functions(z)):
            found, expected = (torch.view_as_real(x) if x.is_complex() else x for x in pair)
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-30, equal_nan=True)
    assert_native(fast)


def test_infinities_and_nans_come_out_in_eagers_parts():
    def functions(x, y):
        return x.sin(), x.cos(), x.tan(), x.sinh(), x.cosh(), x.tanh(), x.log1p(), x**y, x / y

    parts = (0.0, -0.0, 1.0, -2.0, 100.0, math.inf, -math.inf, math.nan)
    z = torch.tensor([complex(*pair) for pair in itertools.product(parts, parts)])
    pairs, fast = (z.repeat_interleave(len(z)), z.repeat(len(z))), drypoint.compile(functions)
    for _ in range(2):
        for pair in zip(fast(*pairs), functions(*pairs)):
            found, expected = (torch.where(x.isfinite(), 0, x) for x in map(torch.view_as_real, pair))
            torch.testing.assert_close(found, expected, equal_nan=True)
    assert_native(fast)


@pytest.mark.parametrize("factorise", [torch.svd_lowrank, torch.pca_lowrank])
def test_singular_vectors_are_eagers_but_for_their_phases(factorise):
    torch.manual_seed(0)
    x, fast = torch.randn(2, 4, 3, dtype=torch.complex64), drypoint.compile(factorise, fullgraph=True)
    for _ in range(2):
        (u, s, v), expected = (torch.manual_seed(1) and function(x, q=2) for function in (fast, factorise))
        phases = (u.conj() * expected[0]).sum(-2, keepdim=True).sgn()
        assert_same((u * phases, s, v * phases), expected)
    assert drypoint.explain(fast).compiled_calls


def test_products():
    def products(a, b, v):
        return a @ b, a[0] @ v, v @ b[0], a[:, :2] @ b, torch.addmm(b[0, 0], a[0], b[0], beta=1j), v.vdot(v), a.mH @ a

    cases = [(numbers(2, m, k), numbers(2, k, 20), numbers(k)) for m, k in ((24, 7), (3, 30))]
    assert_exports(products, *cases, dynamic_shapes=({1: Dim("m", min=2), 2: (k := Dim("k"))}, {1: k}, {0: k}))


def test_parts_are_views():
    def change(z, x):
        z.real.mul_(2)
        z.imag[1:] += z.real[:-1]
        pairs = torch.view_as_complex(x[:, 2:].unflatten(1, (-1, 2)))
        pairs *= 1j
        made = z * z
        made.imag = x[:, :5]
        torch.view_as_real(made)[0] = 0
        return made, made.real, made.imag, z.imag, pairs

    fast = drypoint.compile(change, fullgraph=True)
    for rows in (3, 3, 4, 9, 9):
        ours = numbers(rows, 5), torch.randn(rows, 8)
        theirs = copy.deepcopy(ours)
        found, expected = fast(*ours), change(*theirs)
        assert_same((found, ours), (expected, theirs))
        assert [x.stride() for x in found] == [x.stride() for x in expected]
        assert [x.data_ptr() for x in found[1:]] == [
            found[0].data_ptr(),
            found[0].data_ptr() + 4,
            ours[0].data_ptr() + 4,
            ours[1].data_ptr() + 8,
        ]
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2


def test_a_conjugate_that_outlives_a_change_is_not_compiled():
    def stale(z):
        mirrored = z.conj()
        z.mul_(2)
        return mirrored + 1

    fast, z = drypoint.compile(stale), numbers(4)
    for _ in range(3):
        assert_same(fast(z.clone()), stale(z.clone()))
    assert "shares memory" in str(drypoint.explain(fast).graph_breaks[0])


def test_a_conjugate_follows_its_source_from_turn_to_turn():
    def accumulate(z, steps):
        mirrored, total = z.conj(), torch.zeros_like(z)
        for step in steps:
            total = total + mirrored * step
            z.mul_(1j)
        return total

    fast = drypoint.compile(accumulate, dynamic=True)
    for turns in (40, 41, 42, 43):
        z, steps = numbers(4), torch.randn(turns)
        assert_same(fast(z.clone(), steps), accumulate(z.clone(), steps))
    assert "shares memory" in str(drypoint.explain(fast).graph_breaks[0])


def test_random_numbers_are_eagers():
    def draw(z):
        return torch.randn(40, dtype=z.dtype), torch.rand_like(z), z.clone().normal_(1, 2), torch.randn_like(z.T)

    fast, z = drypoint.compile(draw, fullgraph=True), numbers(3, 5)
    for seed in range(3):
        found, expected = ((torch.manual_seed(seed) and f(z), torch.rand(1)) for f in (fast, draw))
        assert_same(found, expected)
    assert_native(fast)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.mix = nn.Parameter(numbers(3, 3, 4)), nn.Linear(3, 3, dtype=torch.complex64)

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros_like(spectrum)
        kept[..., :4] = torch.einsum("bix,iox->box", spectrum[..., :4], self.weight)
        return torch.fft.irfft(self.mix(kept.mT).mT.tanh(), x.shape[-1])


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, 0.01, amsgrad=True),
        lambda weights: torch.optim.Adam(weights, 0.01, foreach=True),
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    ],
    ids=["adamw", "foreach", "sgd"],
)
def test_a_whole_training_step(make):
    def stepper(model):
        optimizer = make(model.parameters())

        def step(x):
            optimizer.zero_grad()
            (model(x / 8) - x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        return step

    ours = copy.deepcopy(theirs := Spectral())
    fast, plain = drypoint.compile(stepper(ours), fullgraph=True), stepper(theirs)
    for x in torch.randn(5, 2, 3, 14):
        fast(x), plain(x)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_native(fast)


def test_gradients_taken_after_the_call():
    def parts(z, w):
        return (y := (z * w.conj()).exp()).real, y.imag, (z / w).abs()

    fast = drypoint.compile(parts, fullgraph=True)
    for rows in (3, 3, 5, 6):
        leaves = numbers(rows, 4).requires_grad_(), numbers(4).requires_grad_()
        found, expected = (torch.autograd.grad(math.prod(f(*leaves)).sum(), leaves) for f in (fast, parts))
        assert_same(found, expected)
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@torch.no_grad()
def test_an_archive_takes_holds_and_gives_complex_numbers(dtype, tmp_path):
    layer = nn.Linear(4, 3, dtype=dtype)

    def apply(z):
        return layer(z).conj(), z.imag

    program = drypoint.export(apply, (numbers(5, 4, dtype=dtype),), dynamic_shapes=({0: Dim("n")},))
    drypoint.save(program, path := tmp_path / "a.dry", targets=[])
    z = numbers(21, 4, dtype=dtype)
    assert_same(tuple(map(torch.from_numpy, runtime.load(path)(z.numpy()))), apply(z))
    assert_same(drypoint.load(path).module()(z), apply(z))


@pytest.mark.parametrize(("mode", "every"), [("samples", 17), ("gradients", 37)])
def test_samples_agree_with_eager(mode, every):
    verdicts = [sweep.judge(info, torch.complex64, mode, limit=1) for info in sweep.operators()[3::every]]
    verdicts = [verdict for verdict in verdicts if verdict]
    assert not [verdict for verdict in verdicts if verdict[0] in sweep.FAULTS]
    assert sum(verdict == "native" for verdict, _ in verdicts) >= len(verdicts) / 2 > 0
