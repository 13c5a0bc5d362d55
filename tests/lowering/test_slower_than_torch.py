"""`compile` calls torch's kernel where that is faster, and an archive keeps the lowering."""

import pytest
import torch
from torch.nn import functional

import drypoint
from drypoint import runtime
from drypoint.codegen import host_target
from drypoint.ir.plan import Jump, Step
from drypoint.ir.sizes import product
from drypoint.passes import make_plan
from tests.helpers import assert_compiles, assert_native, assert_same


def bags(x):
    return functional.embedding_bag(torch.arange(2 * len(x)) % len(x), x, torch.arange(0, len(x), 2), mode="mean")


def solved(x):
    a = x.view(-1, 32, 32)
    return torch.linalg.solve(a @ a.mT + 32 * torch.eye(32), a)


CALLS = {
    "aten._embedding_bag": bags,
    "aten._linalg_solve_ex": solved,
    "aten.digamma": lambda x: x.clone().digamma_(),
    "aten.tan": lambda x: x.double().tan(),
    "aten._pdist_forward": functional.pdist,
    "aten.logcumsumexp": lambda x: x.flatten().logcumsumexp(0),
    "aten.cummax": lambda x: x.repeat(1, 2).cummax(1),
    "aten.pow": lambda x: x.double() ** x,
    "aten._fft_c2c": lambda x: torch.fft.fft(torch.complex(x, x).repeat(2, 1).view(-1, 16)),
    "aten.mm": lambda x: (z := torch.complex(x, x).repeat(1, 2)).T @ z,
}


@pytest.mark.parametrize("name", CALLS)
def test_only_large_calls_go_to_torch(name):
    function = CALLS[name]
    assert_compiles(function, torch.rand(32, 32) + 0.1)
    fast = assert_compiles(function, torch.rand(512, 32) + 0.1, native=False, options={"dynamic": True})
    (left,) = drypoint.explain(fast).torch_ops
    assert left.startswith(name)
    with torch.no_grad():
        assert_same(fast(x := torch.rand(576, 32) + 0.1), function(x))


@pytest.mark.parametrize("function", [bags, solved])
def test_gradients_follow_torchs_kernel(function):
    fast, x = drypoint.compile(function, fullgraph=True), torch.rand(512, 32, requires_grad=True)
    for _ in range(3):
        assert_same(*(torch.autograd.grad(f(x).square().sum(), x) for f in (fast, function)))
    report = drypoint.explain(fast)
    assert report.compiled_calls and report.torch_ops


def test_a_long_shuffle_leaves_the_generator_as_eager_does():
    def draws(x):
        return torch.rand(3), x[torch.randperm(len(x))], torch.rand(3)

    def outcome(function):
        torch.manual_seed(1)
        return function(torch.arange(1000)), torch.get_rng_state()

    fast = drypoint.compile(draws, fullgraph=True)
    for _ in range(2):
        assert_same(outcome(fast), outcome(draws))
    report = drypoint.explain(fast)
    assert report.compiled_calls and report.torch_ops == ["aten.randperm.default"]


def test_a_call_on_constants_stays_native():
    assert_native(assert_compiles(lambda x: x + torch.arange(8192.0).double().tan(), torch.rand(8192)))


def test_a_call_on_frozen_weights_stays_native():
    weight = torch.nn.Parameter(torch.rand(8192) + 1)
    fast = assert_compiles(
        lambda x: x.lgamma() + weight.digamma(), torch.rand(8, 8192), native=False, options={"freeze": True}
    )
    assert drypoint.explain(fast).torch_ops == ["aten.lgamma.default"]


@pytest.mark.parametrize("function", [bags, solved])
def test_an_archive_keeps_the_lowering(function, tmp_path):
    x = torch.rand(512, 32)
    drypoint.save(drypoint.export(function, (x,)), tmp_path / "large.dry")
    assert_same(torch.from_numpy(runtime.load(tmp_path / "large.dry")(x.numpy())), function(x))


def test_a_native_shuffle_swaps_in_place():
    plan = make_plan(drypoint.export(lambda x: x[torch.randperm(5000)], (torch.rand(5000),)).graph, host_target())
    end, jump = [(number, step) for number, step in enumerate(plan.steps) if type(step) is Jump][-1]
    turn = [plan.kernels[step.kernel] for step in plan.steps[jump.to : end] if type(step) is Step]
    assert turn and all(product(kernel.shape) <= 2 for kernel in turn)
