"""Compiled code runs when transforms of `torch.func` are around a compiled callable."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import drypoint
from tests.helpers import assert_native, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's forward mode, when it is first used


def compare(use, function, *shapes, calls=3):
    """`use(f, *tensors)` gives the same for `function` and for the compiled one, which is returned."""
    fast = drypoint.compile(function)
    for _ in range(calls):
        tensors = [torch.randn(shape) for shape in shapes]
        assert_same(use(fast, *tensors), use(function, *tensors))
    return fast


def energy(x):
    y = torch.zeros(2, *x.shape)
    with torch.no_grad():
        scale = x.cos()
    return (x.sin().mul_(scale).square() + x.detach() * x + y[0]).sum()


USES = {
    "grad": lambda f, x: grad(f)(x),
    "vmap": lambda f, x: vmap(vmap(f), 1)(x),
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: jacrev(f)(x),
    "jacfwd without gradients": lambda f, x: torch.no_grad()(jacfwd(f))(x),
    "hessian": lambda f, x: hessian(f)(x),
    "vmap of grad": lambda f, x: vmap(grad(f))(x),
    "grad of vmap": lambda f, x: grad(lambda x: vmap(f)(x).square().sum())(x),
    "grad of grad": lambda f, x: grad(lambda x: grad(f)(x).square().sum())(x),
    "grad of jvp": lambda f, x: grad(lambda x: jvp(f, (x,), (x * 2,))[1])(x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_compiled_code_runs_under_a_transform(use):
    fast = compare(use, energy, (3, 2), calls=2)
    assert_native(fast)
    assert "eagerly" not in str(drypoint.explain(fast))


def test_per_sample_gradients_through_a_compiled_module():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Linear(8, 3))
    fast, weights = drypoint.compile(net), {name: p.detach() for name, p in net.named_parameters()}

    def per_sample(model, x, y):
        return vmap(grad(lambda w, x, y: F.mse_loss(functional_call(model, w, x), y)), (None, 0, 0))(weights, x, y)

    for n in (5, 5, 7, 9):
        batch = torch.randn(n, 4), torch.randn(n, 3)
        assert_same(per_sample(fast, *batch), per_sample(net, *batch))
    assert_native(fast)
    assert drypoint.explain(fast).compiled_calls == 6


def test_the_gradient_of_a_derivative_reaches_the_weights():
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def use(model, x):
        return torch.autograd.grad(vmap(jacrev(model))(x).square().sum(), [*net.parameters()], allow_unused=True)

    assert_native(compare(use, net, (5, 2), calls=2))


def test_results_keep_their_structure_and_effects_happen_once(monkeypatch):
    def function(x, constant):
        first, second = (x * 2).chunk(2)
        state.calls += state.step
        return {"halves": (first, second), "constant": constant + 1, "fixed": x.detach() * 2, "name": "text"}

    def use(f, x, constant):
        def inner(x):
            state.calls = 0
            result = f(x, constant)
            assert (result["fixed"].requires_grad, result["name"], state.calls) == (False, "text", 1)
            return (result["halves"][1] * result["fixed"][:2]).sum() * result["constant"].item()

        return vmap(grad(inner))(x)

    state = types.SimpleNamespace(calls=0, step=1)
    monkeypatch.setattr("drypoint.jit.transformed.is_alone", lambda: True)  # the test runner may have threads
    assert_native(compare(use, function, (3, 4), ()))


def test_a_pull_back_is_that_of_the_call_whatever_has_changed_since():
    state = types.SimpleNamespace(power=2)

    def use(f, x):
        state.power = 2
        y, pull_back = vjp(f, x)
        state.power = 3
        return pull_back(y), f(x)

    assert_native(compare(use, lambda x: x**state.power, (3,)))


def test_an_argument_that_eager_does_not_save_may_be_changed_afterwards():
    def use(f, x):
        def run(x):
            x = x * 1
            x += 0.1 * f(x)
            return x.square().sum()

        return grad(run)(x)

    assert_native(compare(use, lambda x: (x * 2).tanh(), (3,)))


def changes_a_detached_tensor(x):
    y = x * 2
    y.detach().mul_(3)
    return y.square().sum()


OBSTACLES = {
    "a tensor's value": lambda x: x.sum() if x[0] > 0 else x.square().sum(),
    "random numbers": lambda x: (x + 0 * torch.rand(3)).sum(),
    "autograd does not follow": changes_a_detached_tensor,
    "as_strided": lambda x: (x * 2).as_strided((2,), (2,)).sum(),
    "a view of an input": lambda x: x[0],
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_is_no_pure_graph_runs_eagerly(cause):
    report = drypoint.explain(compare(lambda f, x: grad(f)(x), OBSTACLES[cause], (3,)))
    assert cause in str(report) and not report.compiled_calls


@pytest.mark.parametrize("shape", [(3, 4), (12,)])
def test_a_hook_on_a_result_sees_the_gradient_from_a_later_one(shape):
    def chained(x):
        y = x.exp().view(shape)
        return y, y * 2

    def use(f, x):
        def loss(x):
            y, z = f(x)
            y.register_hook(lambda gradient: gradient * 5)
            return y.sum() + z.sum()

        return grad(loss)(x), vmap(f)(x[None])

    assert "one result is computed from another" in str(drypoint.explain(fast := compare(use, chained, (3, 4))))
    assert drypoint.explain(fast).compiled_calls


def test_a_detached_result_beside_the_loss_is_no_obstacle():
    def with_logits(x):
        logits = x.exp()
        return logits.sum(), logits.detach()

    assert_native(compare(lambda f, x: grad(f, has_aux=True)(x), with_logits, (3, 4)))
