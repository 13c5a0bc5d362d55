"""Recording has a budget in time. The clock is a fake one, which moves only as each test says."""

import time
import warnings

import pytest
import torch
from torch import nn

import drypoint
from drypoint.jit import budget, dispatcher
from drypoint.jit.wrappers import dispatchers
from tests.helpers import assert_same


class Clock:
    """Each recording takes `per_recording` seconds."""

    def __init__(self, monkeypatch):
        self.now = self.recording = 0.0
        self.per_recording = 1.0
        record = dispatcher.record

        def slowly(*args):
            self.now += self.per_recording
            self.recording += self.per_recording
            return record(*args)

        monkeypatch.setattr(budget, "thread_time", lambda: self.now)
        monkeypatch.setattr(dispatcher, "record", slowly)


@pytest.fixture
def clock(monkeypatch):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "drypoint: .* was recorded")
        yield Clock(monkeypatch)


def _helpers(count, body):
    """Functions with a code object each, so that each gets a dispatcher."""
    return [eval(f"lambda x, label: {body}") for _ in range(count)]


def _in_turn(parts):
    def call(x, label):
        time.time()  # a graph break
        for part in parts:
            x = part(x, label)
        return x

    return call


class Layer(nn.Linear):
    def forward(self, x, label):
        return super().forward(x).tanh()


def test_the_parts_of_a_callable_share_one_budget(clock):
    clock.per_recording = 0.25
    call, x = _in_turn(_helpers(20, "x + len(label)")), torch.randn(3)
    fast = drypoint.compile(call)
    with pytest.warns(RuntimeWarning, match="label") as caught:
        for length in range(40):
            assert_same(fast(x, "a" * length), call(x, "a" * length))
    assert len(caught) == 1 and 2 < clock.recording <= 3 + 4 * 0.25  # the budget, and the four that the root gets
    assert dispatchers(fast)[0].state is dispatcher.State.IDLE


def test_recordings_that_are_reused_are_not_charged(clock):
    clock.per_recording = 0.5
    call, x = _in_turn(_helpers(12, "x + len(label)")), torch.randn(3)
    fast = drypoint.compile(call)
    for _ in range(40):
        assert_same(fast(x, "a"), call(x, "a"))
    before = drypoint.explain(fast).compiled_calls
    fast(x, "a")
    assert clock.recording > 6 and drypoint.explain(fast).compiled_calls == before + 12


def test_a_large_model_gets_the_recordings_that_it_needs(clock):
    clock.per_recording = 60
    model = Layer(4, 4)
    fast = drypoint.compile(model)
    for rows, label in [(2, "a"), (3, "a"), (5, "a"), (1, "a"), (1, "a"), (7, "a")]:
        x = torch.randn(rows, 4)
        assert_same(fast(x, label), model(x, label))
    report = drypoint.explain(fast)
    assert report.recordings >= 2 and report.recordings + report.compiled_calls == 6


def test_so_do_the_layers_of_one_with_a_graph_break(clock):
    clock.per_recording = 60
    call = _in_turn([Layer(4, 4) for _ in range(5)])
    fast = drypoint.compile(call)
    for rows in range(2, 7):
        before, x = drypoint.explain(fast).compiled_calls, torch.randn(rows, 4)
        assert_same(fast(x, ""), call(x, ""))
    assert drypoint.explain(fast).compiled_calls == before + 5


@pytest.mark.parametrize(("fullgraph", "recordings"), [(False, 4), (True, 10)])
def test_a_large_model_gets_no_more_unless_that_would_be_an_error(clock, fullgraph, recordings):
    clock.per_recording = 60
    fast, x = drypoint.compile(lambda x, label: x * len(label), fullgraph=fullgraph), torch.randn(3)
    for length in range(10):
        assert_same(fast(x, "a" * length), x * length)
    assert drypoint.explain(fast).recordings == recordings


def test_time_in_python_earns_further_recordings(clock):
    clock.per_recording = 2
    fast, x = drypoint.compile(lambda x, label: x * len(label)), torch.randn(3)
    for length in range(6):
        fast(x, "a" * length)
    assert clock.recording == 8
    with dispatchers(fast)[0].budget.account.earning():
        clock.now += 200
    for _ in range(2):
        assert_same(fast(x, "b"), x)
    assert clock.recording == 10 and drypoint.explain(fast).compiled_calls == 1


def _halve_until_small(x):
    while x.abs().max() > 1:
        x = torch.cat([x / 2, x[:1] * 0])  # it grows, and so cannot be rolled
    return x


def test_a_loop_that_data_steers_is_given_up_in_the_middle_of_a_slow_recording(clock):
    x = torch.full((3,), 2.0**60)
    for clock.per_recording, is_whole in [(0.1, True), (2, False)]:
        fast = drypoint.compile(_halve_until_small)
        assert_same(fast(x), _halve_until_small(x))
        assert bool(drypoint.explain(fast).variants) == is_whole
    assert "so long a call" in str(drypoint.explain(fast).graph_breaks)


def test_modules_that_are_made_anew_for_each_call_do_not_count_as_reused(clock):
    clock.per_recording = 0.5
    inner, x = Layer(4, 4), torch.randn(4)

    def call(x):
        time.time()
        wrapper = Layer.__new__(Layer)
        vars(wrapper).update(vars(inner))
        for _ in range(20):
            x = wrapper(x, "")
        return x

    fast = drypoint.compile(call)
    for _ in range(20):
        assert_same(fast(x), call(x))
    assert dispatchers(fast)[0].budget.account.compiled_calls and clock.recording < 5


@pytest.mark.parametrize("native_seconds", [0.5, 2.0])
def test_code_that_does_not_settle_runs_in_parts_only_if_that_is_faster(clock, native_seconds):
    clock.per_recording = 0.01
    layer, x = Layer(4, 4), torch.randn(4)

    @drypoint.disable
    def tick(before):
        clock.now += native_seconds if drypoint.explain(fast).compiled_calls > before else 1.0

    (unsettled,) = _helpers(1, "x + len(label)")

    def call(x, label):
        time.time()
        x = unsettled(layer(x, ""), label)
        tick(before)
        return x

    fast = drypoint.compile(call)
    for length in range(40):
        before = drypoint.explain(fast).compiled_calls
        assert_same(fast(x, "a" * length), layer(x, "") + length)
    assert (drypoint.explain(fast).compiled_calls > before) == (native_seconds < 1)
    assert ("is no faster" in str(drypoint.explain(fast))) == (native_seconds > 1)


def test_a_module_may_call_its_methods_before_it_is_initialised(clock):
    class Early(nn.Module):
        def __init__(self, x):
            y = self.doubled(self.doubled(self.doubled(x)))
            super().__init__()
            self.y = y

        def doubled(self, x):
            return x * 2

    def call(x):
        time.time()
        early = Early.__new__(Early)
        early.__init__(x)
        return early.y

    fast, x = drypoint.compile(call), torch.randn(3)
    assert_same(fast(x), x * 8)
    assert dispatchers(fast)[0].budget.account.compiled_calls
