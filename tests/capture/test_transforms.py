"""The transforms of `torch.func` are recorded as the plain operators that they come down to."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import drypoint
from tests.helpers import assert_compiles, assert_native, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's forward mode, when it is first used
Pair = collections.namedtuple("Pair", "first second")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def per_sample_gradients(net):
    def loss(weights, x, target):
        return (functional_call(net, weights, x) - target).square().sum()

    return vmap(grad(loss), (None, 0, 0)), {name: p.detach() for name, p in net.named_parameters()}


def pulled_back_twice(x):
    y, pull_back = vjp(lambda x: x.sin() * x.sum(), x)
    return pull_back(y), pull_back(torch.ones_like(y))


def written_in_place(x):
    y = torch.zeros(3, 4)
    y[1:] = x[:2] * 2
    return y.mul_(x).T


def partly_constant(x):
    with torch.no_grad():
        square = x**2
    return (x * square + x.detach() * x).sum()


def with_both_arguments(x):
    return grad_and_value(lambda x, y: ((x * y).sum(), {"y": y, "made": torch.tensor([2.0])}), (0, 1), True)(x, x + 1)


def with_a_list_as_keyword(x):
    notes = [x]
    return vmap(lambda row, notes: (notes.append(1), row * 2)[1])(x, notes=notes), len(notes)


PROGRAMS = {
    "trees": lambda x: vmap(lambda p, k: Pair(p.first.max(0), p.second * k), (1, None))(Pair(x, x + 1), 3),
    "keywords": with_a_list_as_keyword,
    "grad_and_value": with_both_arguments,
    "vjp": pulled_back_twice,
    "jvp in place": lambda x: jvp(written_in_place, (x,), (x.cos(),)),
    "no_grad": grad(partly_constant),
    "jacrev in chunks": jacrev(lambda x: x.logsumexp(0), chunk_size=3),
    "jacfwd": jacfwd(lambda x: x.softmax(1)),
    "hessian": vmap(hessian(lambda x: (x**3).sum() / x.norm())),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_transform_compiles_and_exports(program):
    x, other = torch.randn(2, 3, 4).unbind()
    assert_compiles(program, x)
    assert_same(drypoint.export(program, (x,)).module()(other), program(other))


def test_per_sample_gradients_of_batches_that_vary():
    net = network()
    (program, weights), parameters = per_sample_gradients(net), list(net.parameters())
    fast = drypoint.compile(program, fullgraph=True)
    for n in (5, 9, 12, 3, 7):
        batch = torch.randn(n, 4), torch.randn(n, 3)
        assert_same(fast(weights, *batch), program(weights, *batch))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2
    assert all(now is before for now, before in zip(net.parameters(), parameters, strict=True))


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_jacobians_of_batches_that_vary(jacobian):
    program = vmap(lambda x: jacobian(lambda x: x.sin() * x[0])(x).T.trace())
    fast = drypoint.compile(program, fullgraph=True)
    for x in (torch.randn(n, 4) for n in (5, 9, 4, 3)):
        assert_same(fast(x), program(x))
    assert drypoint.explain(fast).compiled_calls == 2


def test_a_batching_rule_that_takes_a_plain_size_fixes_it():
    program, batch = vmap(grad(F.cross_entropy)), (torch.randn(5, 3), torch.randint(3, (5,)))
    assert_compiles(program, *batch, options={"dynamic": True})
    with pytest.raises(drypoint.ConstraintError, match="restricts n"):
        drypoint.export(lambda x, y: program(x, y), batch, dynamic_shapes=({0: drypoint.Dim("n")},) * 2)


def test_an_export_holds_for_other_batches_and_branches():
    def energy(x):
        return vmap(lambda row: row.sin() @ row)(x).sum() if x.sum() > 0 else x.cos().sum()

    x = torch.rand(5, 4)
    program = drypoint.export(lambda x: grad(energy)(x), (x,), dynamic_shapes=({0: drypoint.Dim("n")},)).module()
    for other in (torch.rand(7, 4), -torch.rand(2, 4), torch.rand(1, 4)):
        assert_same(program(other), grad(energy)(other))


@pytest.mark.parametrize("inside", [True, False])
def test_the_gradient_of_a_derivative_reaches_the_weights(inside):
    net, x = network(), torch.randn(5, 4)
    laplacian = vmap(lambda x: hessian(lambda x: net(x).square().sum())(x).trace())

    def gradients(forward):
        return torch.autograd.grad(forward(x).square().sum(), list(net.parameters()))

    fast = drypoint.compile(gradients if inside else laplacian, fullgraph=True)
    for _ in range(2):
        assert_same(fast(laplacian) if inside else gradients(fast), gradients(laplacian))
    assert_native(fast)


def test_an_absent_tangent_times_infinity_is_zero():
    mask, scale = torch.tensor([0, -torch.inf, 0]), torch.tensor(2.0)
    program = jacfwd(lambda x: ((x + mask) * scale).softmax(0))
    x = torch.randn(3)
    assert program(x).isfinite().all()
    assert_compiles(program, x)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_random_numbers_are_those_of_eager(randomness):
    program, x = vmap(lambda x: F.dropout(x) + torch.rand(4), randomness=randomness), torch.randn(3, 4)
    fast = drypoint.compile(program, fullgraph=True)
    for seed in range(2):
        torch.manual_seed(seed)
        expected = program(x), torch.rand(1)
        torch.manual_seed(seed)
        assert_same((fast(x), torch.rand(1)), expected)
    assert_native(fast)


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


BREAKS = {
    "a custom Function": grad(lambda x: Steep.apply(x).sum()),
    "a checkpoint": vmap(lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    "this use of a tensor": grad(lambda x: x.sum() * x.tolist()[0]),
    "inference mode": torch.inference_mode()(grad(lambda x: x.sin().sum())),
    "outlives the call": lambda x: [vjp(torch.sin, x)[1]],
}


@pytest.mark.parametrize("cause", BREAKS)
def test_what_cannot_be_recorded_breaks_the_graph(cause):
    program, x = BREAKS[cause], torch.randn(3)
    fast = drypoint.compile(program)
    for _ in range(2):
        found, expected = (y[0](x) if type(y) is list else y for y in (fast(x), program(x)))
        assert_same(found, expected)
    assert cause in str(drypoint.explain(fast).graph_breaks[0])


def test_a_branch_on_a_batched_tensor_raises_as_in_eager():
    fast = drypoint.compile(vmap(lambda x: x if x.sum() > 0 else -x))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="data-dependent control flow"):
            fast(torch.randn(1, 3))


def test_a_transform_around_a_compiled_function_can_be_compiled_too():
    assert_compiles(hessian(drypoint.compile(lambda x: x.sin().square().sum())), torch.randn(3))
