"""Graph breaks descend, recording is bounded, and annotations keep their meaning."""

import inspect
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from tests.helpers import assert_native, assert_same
from tests.jit.scenarios import like_eager


class Detour(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        y = self.before(x)
        middle = np.median(y.detach().numpy())
        return self.after(y - torch.tensor(middle))


DETOUR_LINE = inspect.getsourcelines(Detour.forward)[1] + 2


def eager_operators(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return {event.name for event in profile.events()}


@torch.no_grad()
def test_one_numpy_call_does_not_cost_the_layers_around_it():
    net = nn.Sequential(nn.Linear(4, 4), Detour())
    fast = drypoint.compile(net)
    for x in torch.randn(6, 3, 4):
        assert_same(fast(x), net(x))
    assert "aten::addmm" in eager_operators(net, x) - eager_operators(fast, x)
    report = drypoint.explain(fast)
    assert report.compiled_calls and any(f"test_breaks.py:{DETOUR_LINE}" in str(entry) for entry in report.graph_breaks)


@like_eager(whole=False)
def test_a_training_step_with_a_break_in_it(wrap):
    net, history = Detour(), []
    optimizer = torch.optim.Adam(net.parameters(), 0.01)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        history.append(float(np.log(loss.detach().numpy())))
        optimizer.step()

    for _ in range(7):
        yield step(torch.randn(3, 4)), history, net.state_dict()


def test_fullgraph_raises_at_the_users_line_each_time():
    fast = drypoint.compile(Detour(), fullgraph=True)
    for _ in range(2):
        with pytest.raises(drypoint.CaptureError, match=rf"(?s)test_breaks.py:{DETOUR_LINE} .*np.median.*Fix: "):
            fast(torch.randn(3, 4))


def test_code_that_never_settles_gets_one_warning_and_is_left_alone():
    fast, x = drypoint.compile(lambda x, label: x * len(label)), torch.randn(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(200):
            assert_same(fast(x, "a" * length), x * length)
    assert len(caught) == 1 and "label" in str(caught[0].message) and caught[0].filename == __file__
    assert drypoint.explain(fast).recordings < 70


@pytest.mark.parametrize("disable", [lambda f: drypoint.disable(f), lambda f: torch.compiler.disable(f)])
def test_a_disabled_function_runs_in_python_at_every_call(disable):
    inner = disable(lambda x: x.sin())
    fast, x = drypoint.compile(lambda x: inner(x.exp()) + 1), torch.randn(3)
    for _ in range(4):
        assert_same(fast(x), x.exp().sin() + 1)
    assert "aten::sin" in eager_operators(fast, x) and drypoint.explain(fast).graph_breaks
    with pytest.raises(drypoint.CaptureError, match="disable"):
        drypoint.compile(lambda x: inner(x), fullgraph=True)(x)


def test_reset_forgets_every_recording():
    fast, x = drypoint.compile(torch.sin), torch.randn(3)
    fast(x), fast(x)
    assert "aten::sin" not in eager_operators(fast, x)
    drypoint.reset()
    assert drypoint.explain(fast).recordings == 0
    for _ in range(2):
        assert_same(fast(x), x.sin())
    assert_native(fast)


def test_torchs_marks_keep_their_meaning():
    from torch import _dynamo

    allowed = torch.compiler.allow_in_graph(lambda x: x.sin())
    table = torch.randn(3)
    _dynamo.mark_static_address(table)
    fast = drypoint.compile(lambda x: allowed(x) + table, fullgraph=True)
    for rows in (4, 5, 9):
        x = torch.randn(rows, 3)
        _dynamo.mark_dynamic(x, 0)
        assert_same(fast(x), x.sin() + table)
    assert drypoint.explain(fast).recordings == 1


@pytest.mark.parametrize(("dynamic", "recordings"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic_says_when_sizes_become_symbolic(dynamic, recordings):
    fast = drypoint.compile(lambda x: x.softmax(0) * len(x.shape), dynamic=dynamic)
    for x in [torch.randn(rows, 3) for rows in (4, 5, 9, 7, 7)]:
        assert_same(fast(x), x.softmax(0) * 2)
    assert drypoint.explain(fast).recordings == recordings
    assert_native(fast)


@like_eager
def test_code_cannot_tell_that_it_is_recorded(wrap):
    @wrap
    def probe(x):
        y = x + 1
        answers = torch.compiler.is_compiling(), torch.overrides.has_torch_function((x, y)), y.device
        return y, answers, type(y) is torch.Tensor, y.__class__.__name__, isinstance(y.size(0), int), y.is_leaf

    for _ in range(3):
        yield probe(torch.randn(3))


@like_eager(whole=False)
def test_comprehensions_beside_a_break_see_all_their_items(wrap):
    @wrap
    def count(*tensors):
        kept = [x * 2 for x in tensors if x.dim()]
        tensors[0].numpy().sum()
        return kept, {x.dim() for x in tensors}, sum(x.sum() for x in kept)

    for _ in range(5):
        yield count(torch.randn(2), torch.randn(()), torch.randn(3))


@torch.no_grad()
def test_a_long_loop_is_compiled_by_its_body(monkeypatch):
    monkeypatch.setattr("drypoint.capture.recording.BUDGET", 20_000)
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(4)

    def iterate(x):
        for layer in [net] * 200:
            x = layer(x)
        return x

    fast = drypoint.compile(iterate)
    assert_same(fast(x), iterate(x))
    report = drypoint.explain(fast)
    assert report.compiled_calls > 190 and "so long a call" in str(report.graph_breaks)


@torch.no_grad()
def test_setting_up_once_is_no_break_but_a_lock_at_each_call_is():
    lock, tables, layer, x = threading.Lock(), [], nn.LazyLinear(3), torch.randn(2, 4)

    def once(x):
        if not tables:
            with lock:
                tables.append(torch.arange(4))
        return x + tables[0]

    def always(x):
        with lock:
            return x + 1

    for function in (once, layer):
        fast = drypoint.compile(function, fullgraph=True)
        for _ in range(3):
            assert_same(fast(x), function(x))
        assert_native(fast)
    fast = drypoint.compile(always, fullgraph=True)
    fast(x)
    with pytest.raises(drypoint.CaptureError, match="lock"):
        fast(x)
