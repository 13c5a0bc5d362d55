import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from drypoint.lowering.registry import OPERATORS, Support
from tests.helpers import assert_same, snapshot

CALLS = 0


def assert_agrees(function, *args, **kwargs):
    comparison = drypoint.check(function, *args, **kwargs)
    assert comparison and comparison.error < 1e-4 and "No native code" not in str(comparison), comparison


def differing(function, *args):
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        comparison = drypoint.check(function, *args)
    assert not comparison and comparison.error > 1e-4
    return comparison


@pytest.fixture
def faulty_tanh(monkeypatch):
    right = OPERATORS["tanh"].lowering
    monkeypatch.setitem(OPERATORS, "tanh", Support(lambda x: right(x) * 1.01))


def test_a_training_step_agrees_and_leaves_no_trace(capsys):
    net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), []

    def step(x, *, y):
        global CALLS
        CALLS += 1
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x.mul_(random.random())), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print("step")
        return loss

    def state():
        grads = [weight.grad for weight in net.parameters()]
        streams = torch.get_rng_state(), random.getstate()
        return snapshot([net.state_dict(), optimizer.state_dict(), grads, losses, x, x._version, CALLS, streams])

    x, y = torch.randn(6, 4), torch.randint(2, (6,))
    for _ in range(2):  # before the optimizer has state, and after
        before = state()
        assert_agrees(step, x, y=y)
        assert_same(state(), before, 0)
        assert capsys.readouterr().out == ""
        step(x, y=y)
        capsys.readouterr()


def test_state_is_put_back_when_eager_raises_or_the_graph_breaks():
    class Counter:
        __slots__ = ("array", "seen")
        total = 0

        def __call__(self, x, fail):
            Counter.total += 1
            self.seen = x
            self.array += np.random.rand()
            if fail:
                raise KeyError("asked for")
            return layer(x) * float(self.array[0])

    counter, layer, stream = Counter(), nn.Linear(2, 2), np.random.get_state()[1].copy()
    counter.array = np.zeros(2)
    with pytest.raises(KeyError):
        drypoint.check(counter, torch.ones(2), True)
    assert_agrees(counter, torch.ones(2), False)
    assert Counter.total == 0 and not hasattr(counter, "seen") and not counter.array.any()
    assert (np.random.get_state()[1] == stream).all()


def test_a_pending_backward_pass_survives():
    net, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(4, 2)
    loss = net(x).square().sum()
    assert_agrees(net, x)
    loss.backward()
    assert net[0].weight.grad is not None


@pytest.mark.parametrize("broken", [False, True])
def test_the_first_operator_to_diverge_is_named(faulty_tanh, broken):
    def inner(x):
        y = x.sin() + 1
        y = y.tanh()
        return y.exp()

    def outer(x):
        return inner(torch.from_numpy(x.numpy()) if broken else x)

    comparison = differing(outer, torch.randn(5))
    assert (comparison.op, comparison.location) == (
        "aten.tanh.default",
        f"{__file__}:{inner.__code__.co_firstlineno + 2}",
    )
    assert "y = y.tanh()" in str(comparison)


def test_changed_state_is_compared_too(faulty_tanh):
    x = torch.randn(5)
    before = x.clone()
    assert "x differs by" in str(differing(lambda x: x.tanh_().shape, x))
    assert torch.equal(x, before)


def test_gradients_are_compared_too(monkeypatch):
    monkeypatch.setitem(OPERATORS, "tanh_backward", Support(lambda grad, y: grad * y))
    assert "the gradient differs" in str(differing(torch.tanh, torch.randn(5, requires_grad=True)))


def test_a_broken_promise_of_freezing_is_found():
    net, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval(), torch.randn(1, 3, 8, 8)
    fast = drypoint.compile(net, freeze=True)
    with torch.no_grad():
        assert_agrees(fast, x)
        for weight in net.parameters():
            weight.data.add_(1)
        comparison = differing(fast, x)
    assert comparison.op is None and "freeze=True" in str(comparison)


def test_a_call_that_differs_from_itself_is_told_apart():
    ticks = itertools.count(1)
    assert "Two eager calls differ" in str(differing(lambda x: x * next(ticks), torch.ones(2)))


def test_half_floats_get_a_wider_tolerance():
    net = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).bfloat16()
    with torch.no_grad():
        assert drypoint.check(net, torch.randn(8, 64).bfloat16())


def test_only_a_callable_can_be_checked():
    with pytest.raises(TypeError, match="not a Tensor"):
        drypoint.check(torch.ones(2))
