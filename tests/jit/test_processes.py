"""Threads, forks, interrupts and lifetimes."""

import gc
import multiprocessing
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import drypoint
from drypoint.backend.images import build_image
from drypoint.runtime.native.elf import Library
from tests.helpers import assert_compiles, assert_native, assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")


def mlp(width=256):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).requires_grad_(False)


def test_threads_record_and_run_at_once():
    net, start = mlp(), threading.Barrier(4)
    fast = drypoint.compile(net)

    def work(number):
        start.wait()
        for _ in range(25):
            x = torch.randn(20 + number % 2, 256)
            assert_same(fast(x), net(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert_native(fast)


def test_another_threads_work_is_not_recorded():
    net, stop, x = mlp(8), threading.Event(), torch.randn(8)
    deep, expected = nn.Sequential(*[net] * 20), net(x)

    def bystander():
        while not stop.is_set():
            assert_same(net(x), expected)
            assert not torch.compiler.is_compiling()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(bystander)
        try:
            assert_compiles(deep, x)
        finally:
            stop.set()
        running.result()


def test_a_thread_started_inside_the_call():
    def f(x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(torch.sin, [x + 1, x * 2]))

    fast = drypoint.compile(f)
    for x in torch.randn(4, 3):
        assert_same(fast(x), f(x))


@pytest.mark.parametrize("threads", [1, 3, 7])
@torch.no_grad()
def test_the_number_of_threads_may_change(threads):
    net, x, before = mlp(), torch.randn(70, 256), torch.get_num_threads()
    fast, expected = assert_compiles(net, x), net(x)
    torch.set_num_threads(threads)
    try:
        assert_same(fast(x), expected)
    finally:
        torch.set_num_threads(before)
    assert drypoint.explain(fast).recordings == 1


@torch.no_grad()
@pytest.mark.linux
def test_a_forked_child_runs_code_that_its_parent_ran_on_many_threads():
    net, x = mlp(), torch.randn(200, 256)
    fast, expected = assert_compiles(net, x), net(x).numpy()

    def child():
        calls = drypoint.explain(fast).compiled_calls
        assert abs(fast(x).numpy() - expected).max() < 1e-4
        assert drypoint.explain(fast).compiled_calls == calls + 1

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.linux
def test_a_data_loaders_workers_compile_for_themselves():
    net, rows = mlp(16), torch.randn(12, 16)
    fast = drypoint.compile(net, fullgraph=True)

    def collate(items):
        return fast(torch.stack(items)), drypoint.explain(fast).compiled_calls

    loader = torch.utils.data.DataLoader(
        rows, 2, num_workers=2, collate_fn=collate, timeout=30, multiprocessing_context="fork"
    )
    results, calls = zip(*loader)
    assert_same(torch.cat(results), net(rows))
    assert min(calls[-2:]) > 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.linux
def test_ctrl_c_at_any_moment_of_recording_or_building_does_no_harm():
    net, x, rng = nn.Sequential(*[mlp(8) for _ in range(6)]), torch.randn(3, 8), random.Random(0)
    expected, interrupted = net(x), 0
    assert_compiles(net, x)
    start = time.perf_counter()
    assert_compiles(net, x)
    span = time.perf_counter() - start
    handler = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        for _ in range(25):
            fast = drypoint.compile(net)
            try:
                signal.setitimer(signal.ITIMER_REAL, span * rng.random() ** 2 + 1e-5)
                fast(x), fast(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert torch.is_grad_enabled() and (torch.ones(1, requires_grad=True) * 2).grad_fn
            for _ in range(3):
                assert_same(fast(x), expected)
            assert_native(fast)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.signal(signal.SIGINT, before)
    assert interrupted


def test_arguments_and_results_are_freed_when_the_user_drops_them():
    fast = drypoint.compile(lambda net, x: net(x) * net.settings.gain, fullgraph=True)
    net, x = mlp(8), torch.randn(8)
    net.settings = type("Settings", (), {"gain": 2})()
    results = [fast(net, x) for _ in range(3)]
    references = [weakref.ref(item) for item in (net, net[0], net[0].weight, net.settings, x, *results)]
    del net, x, results
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert_native(fast)


def test_guards_hold_no_weak_reference_to_a_weight():
    net, x = mlp(8), torch.randn(8)
    fast = assert_compiles(net, x)
    torch.utils.swap_tensors(net[0].weight, nn.Parameter(torch.randn(8, 8), False))
    assert_same(fast(x), net(x))


def test_dropping_a_compiled_callable_frees_its_code():
    def libraries():
        gc.collect()
        return sum(type(item) is Library for item in gc.get_objects())

    before, net = libraries(), mlp(11)
    fast = assert_compiles(net, torch.randn(11))
    assert libraries() > before
    del fast
    assert libraries() == before


def test_reset_after_a_graph_break():
    layers = [nn.Linear(4, 4) for _ in range(3)]

    def f(x):
        x = torch.from_numpy(x.numpy())
        for layer in layers:
            x = layer(x)
        return x

    fast, x = drypoint.compile(f), torch.randn(4)
    for _ in range(2):
        drypoint.reset()
        assert not drypoint.explain(fast).recordings
        for _ in range(4):
            assert_same(fast(x), f(x))
        assert drypoint.explain(fast).compiled_calls


@pytest.mark.linux
def test_a_fork_waits_for_llvm_and_the_child_collects_garbage(monkeypatch):
    inside, finished = threading.Event(), []

    def slowly(*args):
        inside.set()
        time.sleep(0.3)
        image = build_image(*args)
        finished.append(True)
        return image

    def child():
        assert finished and gc.isenabled()
        assert_compiles(lambda x: x.cos() + 2, torch.ones(3))

    monkeypatch.setattr("drypoint.backend.build_image", slowly)
    monkeypatch.setattr("drypoint.backend.cache.read", lambda key: None)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(assert_compiles, lambda x: x.sin() + 2, torch.ones(3))
        assert inside.wait(60)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        compiling.result()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.linux
def test_a_child_that_is_the_first_to_compile_and_its_first_loop():
    run_python("""
        import os, signal, torch, drypoint

        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        if not (child := os.fork()):
            signal.alarm(60)

            def f(x):
                return drypoint.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, (x * x + x) / (x + 2)), (0, x))[1]

            fast, x = drypoint.compile(f, fullgraph=True), torch.ones(30000)
            assert abs(fast(x)[0] - fast(x)[0]) < 1e-6 and drypoint.explain(fast).compiled_calls == 1
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.linux
def test_ctrl_c_stops_a_loop_that_would_write_afterwards():
    total = torch.zeros(1)

    def f(x):
        total.add_(drypoint.while_loop(lambda x: x.sum() != 10, lambda x: (x + 1,), (x,))[0])

    fast, before = drypoint.compile(f), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(3):
            fast(torch.zeros(1))
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            fast(torch.tensor([0.5]))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert total == 30
    assert_native(fast)


@pytest.mark.parametrize(
    "name",
    [
        "llvmlite.binding.create_context",
        "llvmlite.binding.ffi.OutputString",
        "torch.autograd.forward_ad._current_level",
        "torch._C._set_throw_on_mutable_data_ptr",
    ],
)
def test_a_library_that_lacks_a_name_gives_one_warning_and_eagers_results(name, monkeypatch):
    net, x = nn.Linear(3, 3), torch.randn(3)
    earlier = drypoint.compile(net)
    earlier(x), earlier(x)  # its backward pass is yet to be built
    monkeypatch.setattr("drypoint.execution.lacks._warned", set())
    monkeypatch.setattr("drypoint.backend.cache.read", lambda key: None)
    monkeypatch.delattr(name)
    with pytest.warns(RuntimeWarning, match="lacks something") as warned:
        for fast in (drypoint.compile(net), drypoint.compile(net, fullgraph=True), earlier):
            for _ in range(3):
                assert_same(fast(x), net(x))
                assert_same(*[torch.autograd.grad(f(x), net.weight, x) for f in (fast, net)])
    assert len(warned) == 1


def test_a_torch_that_the_compiler_cannot_start_on():
    printed = run_python("""
        import warnings, torch, drypoint

        del torch._C._AutoDispatchBelowAutograd
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for _ in range(2):
                fast = drypoint.compile(lambda x: drypoint.cond(x > 0, torch.neg, torch.abs, (x,)))
                print(fast(torch.tensor(2)).item(), drypoint.explain(fast).compiled_calls)
        print(len(warned))
    """)
    assert printed.split() == ["-2", "0", "-2", "0", "1"]
