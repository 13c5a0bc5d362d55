"""What the driver takes from its caller: signals, and the floating-point mode."""

import io
import signal

import numpy as np
import pytest
import torch

import drypoint
from drypoint import runtime
from drypoint.runtime.native import frames
from tests.helpers import assert_compiles, assert_native


class Counter(torch.nn.Module):
    """Its loop ends only if `x` is a whole number."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2048))

    def forward(self, x):
        self.seen[:8] += 1
        return drypoint.while_loop(lambda x: x.sum() != 0, lambda x: ((x - 1).abs(),), (x,))[0]


def in_the_runtime(model, x):
    drypoint.save(drypoint.export(model, (x,)), file := io.BytesIO(), targets="portable")
    file.seek(0)
    loaded = runtime.load(file)
    return lambda x: loaded(x.numpy()), lambda: loaded.state_dict()["seen"]


def as_a_module(model, x):
    module = drypoint.export(model, (x,)).module()
    return module, lambda: module.state_dict()["seen"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("way", ["compile", "module", "runtime"])
@pytest.mark.linux
def test_a_signal_stops_a_loop_and_the_call_has_changed_nothing(way, error):
    model, x = Counter(), torch.tensor([3.0])
    if way == "compile":
        call, seen = drypoint.compile(model, fullgraph=True), lambda: model.seen
    else:
        call, seen = (as_a_module if way == "module" else in_the_runtime)(model, x)
    for _ in range(3):
        call(x)

    def interrupt(*_):
        raise error

    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(error):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            call(torch.tensor([0.5]))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert seen()[0] == 3 and call(x) == 0 and seen()[0] == 4
    if way == "compile":
        assert_native(call)


def test_nested_loops_go_on_after_each_break(monkeypatch):
    monkeypatch.setattr(frames, "_TICKS_BETWEEN_BREAKS", 2)

    def repeat(step, x):
        return drypoint.while_loop(lambda n, _: n < 5, lambda n, x: (n + 1, step(x) + n), (0, x))[1]

    def iterate(x):
        return repeat(lambda x: repeat(torch.neg, x.cumsum(1) % 7), x)

    x = torch.randint(7, (512, 512))
    fast = assert_compiles(iterate, x)
    with torch.no_grad():
        assert fast(x).equal(iterate(x))  # through the native entry this time


@torch.no_grad()
def test_every_thread_flushes_as_the_caller_does():
    """Torch's own threads are left as they were."""
    x, threads = torch.full((1 << 20,), 1e-30), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fast = assert_compiles(lambda x: x * 1e-10, x)
        for flush in (True, False):
            torch.set_flush_denormal(flush)
            assert {np.count_nonzero(fast(x).view(torch.int32)) for _ in range(50)} == {0 if flush else len(x)}
            torch.set_flush_denormal(False)
            assert (x * 1e-10).view(torch.int32).all()
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


@torch.no_grad()
def test_constants_follow_a_change_of_flushing():
    def scaled(x):
        return x * (torch.full((4,), 1e-30) * 1e-10).sqrt()

    x, fast = torch.ones(4), drypoint.compile(scaled, fullgraph=True)
    try:
        for flush in (False, True, False):
            torch.set_flush_denormal(flush)
            assert [bool(fast(x).any()) for _ in range(3)] == [bool(scaled(x).any())] * 3 == [not flush] * 3
    finally:
        torch.set_flush_denormal(False)
    assert drypoint.explain(fast).compiled_calls == 8
