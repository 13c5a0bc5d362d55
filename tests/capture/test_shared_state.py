"""State that a compiled call shares with other threads, and with signal handlers.

Most tests need no race. They let another thread act at a fixed moment: after the guards, and before the graph.
"""

import collections
import functools
import random
import signal
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import drypoint
from drypoint.capture.tensors.dispatch import Recorder
from drypoint.execution.native import Native
from drypoint.host.draws import drawing_from
from drypoint.host.prepared import PreparedCall
from drypoint.jit.variant import Variant
from drypoint.jit.wrappers import dispatchers
from tests.helpers import assert_native, assert_same

X = torch.ones(4)
calls = 0


@pytest.fixture
def meanwhile(monkeypatch):
    """Each function that is added to this list runs on another thread, just before one of the next graphs."""
    actions = []

    def overtaken(owner, run, *args):
        if actions and threading.current_thread() is threading.main_thread():
            pool.submit(actions.pop(0)).result(20)
        return run(owner, *args)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for owner, name in ((Variant, "run_quickly"), (Native, "run")):
            monkeypatch.setattr(owner, name, functools.partialmethod(overtaken, getattr(owner, name)))
        monkeypatch.setattr(Variant, "add_shortcut", lambda *_: None)
        yield actions
    assert not actions


def warm(function, **settings):
    fast = drypoint.compile(function, **settings)
    for _ in range(4):
        fast(X)
    assert_native(fast)
    return fast


def counters():
    plain, tally, table, row, total = types.SimpleNamespace(n=0), collections.Counter(n=0), {"n": 0.5}, [0], 0
    slotted, cls, module = type("Slotted", (), {"__slots__": ["n"]})(), type("Class", (), {"n": 0}), torch.nn.Module()
    slotted.n = module.n = 0

    def attribute_of(owner):
        def add(step):
            owner.n += step

        return add, lambda: owner.n

    def item_of(owner, key):
        def add(step):
            owner[key] = owner[key] + step

        return add, lambda: owner[key]

    def add_to_cell(step):
        nonlocal total
        total += step

    def add_to_global(step):
        global calls
        calls += step

    return {
        "attribute": attribute_of(plain),
        "slot": attribute_of(slotted),
        "class": attribute_of(cls),
        "module": attribute_of(module),
        "Counter": item_of(tally, "n"),
        "dict": item_of(table, "n"),
        "list": item_of(row, 0),
        "cell": (add_to_cell, lambda: total),
        "global": (add_to_global, lambda: calls),
    }


@pytest.mark.parametrize("kind", counters())
def test_a_counter_keeps_what_another_thread_adds(kind, meanwhile):
    (add, read), weight = counters()[kind], torch.zeros(4)

    def step(x):
        weight.add_(x)
        add(1 + int(x.sum().item()))

    fast = warm(step)
    before = read()
    meanwhile.append(lambda: add(100))
    fast(X)
    assert read() == before + 105 and weight[0] == 5
    assert_native(fast)


def test_a_sum_that_is_stored_in_another_place_is_no_increment():
    row, other = [7], types.SimpleNamespace(n=0, m=0)

    def f(x):
        old = row[-1]
        row[0] = 5
        row[-1] = old + 1
        other.m = other.n + 1
        other.n += 1
        other.n -= 3
        return x + 1

    warm(f)
    assert (row, other.n, other.m) == ([11], -8, -5)


def test_a_ticket_is_not_given_out_twice(meanwhile):
    office, others = types.SimpleNamespace(next=0), []

    def take():
        ticket = office.next
        office.next += 1
        return ticket

    fast = warm(lambda x: x * take())
    meanwhile.append(lambda: others.append(take()))
    assert (fast(X)[0], others, office.next) == (5, [4], 6)
    assert_native(fast)


@drypoint.custom_op("shared_state::twice")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_an_effect_before_a_custom_operator_undoes_no_other_threads_change(meanwhile, capsys):
    state = types.SimpleNamespace(n=0)

    def f(x):
        state.n += 1
        print("once")
        return twice(x)

    fast = drypoint.compile(f, fullgraph=True)
    for _ in range(4):
        fast(X)
    meanwhile.append(lambda: setattr(state, "n", state.n + 100))
    assert_same(fast(X), X * 2)
    assert (state.n, capsys.readouterr().out.count("once"), drypoint.explain(fast).compiled_calls) == (105, 5, 5)


def test_an_item_is_not_taken_from_a_queue_twice(meanwhile):
    queue, others = collections.deque(), []
    fast = drypoint.compile(lambda x: x * queue.popleft())
    for first in range(5):
        queue.clear()
        queue.extend([first + 0.5, first + 1.5])
        meanwhile.extend([lambda: others.append(queue.popleft())] if first == 4 else [])
        found = fast(X)
    assert (others, found[0], len(queue)) == ([4.5], 5.5, 0)
    assert_native(fast)


def test_state_that_keeps_being_overtaken_is_a_graph_break(meanwhile):
    state = types.SimpleNamespace(n=1)

    def double():
        state.n = state.n * 2 % 1009

    fast = warm(lambda x: (double(), x + 1))
    meanwhile.extend([double] * 4)
    fast(X), fast(X)
    assert state.n == 2**10 % 1009
    assert "another thread" in str(drypoint.explain(fast).graph_breaks)


def test_a_call_that_is_overtaken_takes_back_a_small_write(meanwhile):
    state, weight = types.SimpleNamespace(n=0), torch.zeros(4)

    def step(x):
        state.n += 1
        weight.add_(x * state.n)

    fast = warm(step)
    meanwhile.append(lambda: setattr(state, "n", state.n + 100))
    fast(X)
    assert (state.n, weight[0]) == (105, 10 + 105)
    assert_native(fast)


def ticketed(way):
    """A call that takes a ticket and cannot be made again, and the function that takes one."""
    office, weight = types.SimpleNamespace(next=0), torch.zeros(10_000, 4)

    def take():
        office.next += 1
        return office.next

    steps = {
        "large write": lambda x: weight.add_(x * (ticket := take()))[0, 0] * 0 + ticket,
        "custom operator": lambda x: twice(x)[0] * 0 + take(),
    }
    return drypoint.compile(steps[way]), take


@pytest.mark.parametrize("way", ["large write", "custom operator"])
def test_a_call_that_cannot_be_made_again_runs_in_python_beside_a_thread_of_the_programs(way, monkeypatch):
    (fast, take), run = ticketed(way), Variant.run_quickly
    tickets = [fast(X).item() for _ in range(4)]
    before = dispatchers(fast)[0].variants[0].hits
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(Variant, "run_quickly", lambda *args: tickets.append(pool.submit(take).result()) or run(*args))
        tickets += [pool.submit(take).result(), fast(X).item()]
    tickets.append(fast(X).item())
    assert sorted(tickets) == [*range(1, len(tickets) + 1)]
    assert dispatchers(fast)[0].variants[0].hits == before + 1
    assert "another thread" in str(drypoint.explain(fast).graph_breaks)


def test_a_packages_daemon_is_no_thread_of_the_programs():
    stop, (fast, _) = threading.Event(), ticketed("large write")
    waiting = threading.Thread(target=stop.wait, daemon=True)
    waiting.start()
    try:
        assert [fast(X).item() for _ in range(4)] == [1, 2, 3, 4]
    finally:
        stop.set()
        waiting.join()
    assert_native(fast)


@pytest.mark.parametrize("way", ["large write", "custom operator"])
def test_a_call_that_is_overtaken_all_the_same_raises(way, meanwhile, monkeypatch):
    monkeypatch.setattr("drypoint.jit.turns.has_other_own_thread", lambda: False)
    fast, take = ticketed(way)
    for _ in range(4):
        fast(X)
    meanwhile.append(take)
    with pytest.raises(RuntimeError, match="another thread"):
        fast(X)
    assert fast(X) == take() - 1


@pytest.mark.usefixtures("meanwhile")
def test_a_training_step_and_a_cache_stay_compiled_beside_a_thread():
    model, cache = torch.nn.Linear(4, 5000), types.SimpleNamespace(rows=torch.zeros(9, 5000), used=0)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        (y := model(x)).sum().backward()
        optimizer.step()
        cache.rows[cache.used] = y.detach()
        cache.used += 1

    assert not dispatchers(warm(step))[0].variants[0].writes.is_revocable


@pytest.mark.parametrize("row", [0, 1])
def test_a_tensor_that_is_written_before_a_check_keeps_another_threads_write(row, meanwhile):
    table = torch.zeros(2, 4)

    def f(x):
        table[0] += x
        return table[0] * 2 if table.sum() > 0 else x

    fast = warm(f)
    meanwhile.append(lambda: table[row].add_(100))
    result = fast(X)
    assert table[:, 0].tolist() == ([105, 0], [5, 100])[row] and result[0] == 2 * table[0, 0]
    assert dispatchers(fast)[0].variants[0].writes.drafted
    assert_native(fast)


def streams():
    """For each kind: how to draw, and how to start again."""
    own, generator = random.Random(), np.random.default_rng()

    def restart():
        generator.bit_generator.state = np.random.PCG64(0).state

    return {
        "random": (lambda: random.random(), lambda: random.seed(0)),
        "Random": (lambda: own.uniform(0, 1), lambda: own.seed(0)),
        "np.random": (lambda: np.random.rand(), lambda: np.random.seed(0)),
        "Generator": (lambda: generator.random(), restart),
    }


@pytest.mark.parametrize("kind", streams())
def test_a_stream_is_not_rewound(kind, meanwhile):
    (draw, restart), others = streams()[kind], []
    fast = warm(lambda x: (x + 1, draw()))
    restart()
    expected = [draw() for _ in range(3)]
    restart()
    meanwhile.append(lambda: others.append(draw()))
    assert [fast(X)[1], *others, draw()] == expected
    assert_native(fast)


@pytest.mark.usefixtures("meanwhile")
def test_draws_are_given_back_when_a_check_fails():
    def f(x):
        found = random.random() + np.random.rand() + torch.rand(())
        return found if x.sum() > 0 else -found

    def results(function):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [*(function(sign * X).item() for sign in (1, -1, 1, -1)), torch.rand(()).item()]

    assert results(warm(f)) == pytest.approx(results(f))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_no_thread_repeats_the_numbers_of_a_graph(generator, meanwhile):
    def draw():
        return torch.rand(50, dtype=torch.float64, generator=generator)

    fast, drawn, seed = warm(lambda x: draw()), [], (generator or torch.default_generator).initial_seed()
    meanwhile.extend([lambda: drawn.append(draw())] * 2)
    drawn += [fast(X), fast(X), fast(X), draw()]
    assert torch.cat(drawn).unique().numel() == 300
    assert (generator or torch.default_generator).initial_seed() == seed
    assert_native(fast)


class DrawsMeanwhile(TorchDispatchMode):
    """Just before each operator, it draws from torch's generator as another thread might."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        torch.rand(3)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randperm(300),
        lambda x: torch.randint_like(x.long(), -(2**62), 2**62),
        lambda x: torch.randint(-(2**62), 2**62, (5,)),
        lambda x: torch.poisson(x * 9),
        lambda x: torch.native_dropout(x.to(torch.complex64).expand(5, 4).t(), 0.5, True),
    ],
)
def test_an_operator_that_is_left_to_torch_draws_from_the_calls_own_stream(draw, monkeypatch):
    fast, run = drypoint.compile(draw, fullgraph=True), PreparedCall.run

    def disturbed(*args):
        with DrawsMeanwhile():
            return run(*args)

    fast(X)
    torch.manual_seed(0)
    expected = draw(X)
    monkeypatch.setattr(PreparedCall, "run", disturbed)
    torch.manual_seed(0)
    assert_same(fast(X), expected)
    report = drypoint.explain(fast)
    assert report.compiled_calls and report.torch_ops


def test_a_seed_from_another_thread_stays(meanwhile):
    fast = warm(lambda x: torch.rand(3))
    meanwhile.append(lambda: torch.manual_seed(7))
    fast(X)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))


def test_compiled_calls_that_share_state_take_turns():
    a, office = torch.randn(100, 100), types.SimpleNamespace(next=0)

    def f(x):
        office.next += 1
        return a @ a, office.next, torch.rand(1, dtype=torch.float64)

    both = [warm(f), warm(f)]
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        results = [result for found in pool.map(lambda f: [f(X) for _ in range(50)], both) for result in found]
    torch.manual_seed(0)
    expected = [(ticket, torch.rand(1, dtype=torch.float64).item()) for ticket in range(9, 109)]
    assert sorted((ticket, number.item()) for _, ticket, number in results) == expected
    for fast in both:
        assert_native(fast)


def test_calls_that_change_different_things_do_not_wait_for_each_other(meanwhile):
    def count(state, x):
        state.n += 1
        return x + 1

    fast, states = drypoint.compile(count), [types.SimpleNamespace(n=0) for _ in range(2)]
    for state in states * 3:
        fast(state, X)
    meanwhile.append(lambda: fast(states[1], X))
    fast(states[0], X)
    assert [state.n for state in states] == [4, 4]
    assert_native(fast)


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_a_signal_does_not_come_between_the_writes_and_the_effects(number, alone, monkeypatch):
    monkeypatch.setattr("drypoint.jit.variant.is_alone", lambda: alone)
    weight, log = torch.zeros(4), []

    def step(x):
        log.append(1)
        weight.add_(x)
        log.append(2)

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename == "<drypoint>" and weight[0] > len(log) // 2:
            sys.setprofile(None)
            signal.raise_signal(number)

    fast, before = warm(step), signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(profile)
            fast(X)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        sys.setprofile(None)
        signal.signal(number, before)
    assert (weight[0], log) == (5, [1, 2] * 5)


@pytest.mark.usefixtures("meanwhile")
def test_a_recording_sees_one_state_though_another_thread_changes_it(monkeypatch):
    state, log, dispatch = types.SimpleNamespace(gain=2, shift=1, last=None), [], Recorder.dispatch

    def f(x):
        state.last = state.gain
        log.append(1)
        y = x + 1
        return y * state.gain + state.shift, len(log)

    def changing(*args):
        state.gain, state.shift, log[:] = 3, 5, [0] * 7
        return dispatch(*args)

    fast = drypoint.compile(f)
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "dispatch", changing)
        fast(X)
    state.gain, log[:] = 2, []
    assert_same(fast(X), (X * 9, 1))
    assert_native(fast)


def test_an_exported_program_does_not_repeat_another_threads_numbers(meanwhile):
    def draw(x):
        return torch.rand(50, dtype=torch.float64)

    program, drawn = drypoint.export(draw, (X,)), []
    for module in (program.module(), drypoint.unflatten(program)):
        meanwhile.append(lambda: drawn.append(draw(X)))
        drawn.extend([module(X), draw(X)])
    assert torch.cat(drawn).unique().numel() == 300


def test_probing_a_random_operator_rewinds_no_other_thread():
    with drawing_from(None):
        during = torch.rand(5)
    assert not torch.equal(during, torch.rand(5))
