"""Changes and settings that a recording could miss give eager's result, a graph break or an error."""

import contextlib
import io
import logging
import math
import threading

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import drypoint
from drypoint.host import calls
from tests.capture.autograd.programs import follows_eager
from tests.helpers import assert_same
from tests.jit.scenarios import compare, like_eager, outcome


def test_a_backward_pass_under_autocast_in_the_call():
    weight, x = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16)

    def step(x):
        loss = (x @ weight).sin().sum()
        with torch.autocast("cpu"):
            return torch.autograd.grad(loss, weight)[0]

    fast = drypoint.compile(step, fullgraph=True)
    gradient = [fast(x) for _ in range(2)][-1]
    assert gradient.equal(gradient.bfloat16().float()) and drypoint.explain(fast).compiled_calls == 1
    assert_same(gradient.bfloat16(), step(x).bfloat16())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_export_keeps_a_bare_switch_of_gradients(mode):
    def function(x):
        with torch.set_grad_enabled(False):
            first = x * 5
        second = torch.set_grad_enabled(False)(lambda: x * 7)() + x.sin()
        torch.set_grad_enabled(False)
        third = x * 3
        torch.set_grad_enabled(True)
        return (x + first + second + third).square()

    with mode():
        module = drypoint.export(function, (torch.ones(2),)).module()
    x = torch.randn(2, requires_grad=True)
    assert_same(torch.autograd.grad(module(x).sum(), x), torch.autograd.grad(function(x).sum(), x))


def test_an_export_under_no_grad_refuses_a_mode_that_is_put_back_by_hand():
    def function(x):
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        shift = x * 3
        torch.set_grad_enabled(before)
        return x + shift

    with torch.no_grad(), pytest.raises(drypoint.CaptureError, match="putting the grad mode back"):
        drypoint.export(function, (torch.ones(2),))


@contextlib.contextmanager
def another_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("draw", [torch.rand_like, torch.poisson, torch.nn.functional.dropout])
def test_a_recording_shows_its_random_state_to_no_other_thread(draw, monkeypatch):
    run, seen = calls.warning_in_python, []

    def interrupted(function, /, *args, **kwargs):
        """Draws as another thread would, just as an operator starts."""
        if torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()):
            seen.append(torch.rand((), dtype=torch.float64).item())
        return run(function, *args, **kwargs)

    monkeypatch.setattr(calls, "warning_in_python", interrupted)
    fast = drypoint.compile(lambda x: x + 1 if draw(x).sum() >= 0 else x, fullgraph=True)
    with another_thread():
        torch.manual_seed(0)
        fast(torch.ones(4))
        after = torch.get_rng_state()
    torch.manual_seed(0)
    assert seen == [torch.rand((), dtype=torch.float64).item() for _ in seen]
    draw(torch.ones(4))
    assert after.equal(torch.get_rng_state())


def test_an_fx_module_takes_the_random_state_away_while_it_draws():
    def function(x):
        return x + torch.rand(4)

    class Interrupted(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = super().call_function(target, args, kwargs)
            if target.__name__.endswith("random_state") and result is not None:
                others.append(torch.rand(4))
            return result

    x, others = torch.zeros(4), []
    module = drypoint.export(function, (x,)).run_decompositions().to_fx()
    with another_thread():
        torch.manual_seed(0)
        found = Interrupted(module).run(x), torch.rand(4)
    torch.manual_seed(0)
    assert_same(found, (function(x), torch.rand(4)))
    assert others and not others[0].equal(found[0])


@pytest.mark.parametrize("powers", [[-1000.0] * 4, [-1000.0, -1001.0, -1002.0, -1003.0]])
def test_numpy_is_told_to_raise_on_underflow(powers):
    def program(compile):
        fast = compile(lambda x, power: x + float(np.exp(power)))
        yield [fast(torch.ones(2), power) for power in powers]
        with np.errstate(under="raise"), pytest.raises(FloatingPointError):
            fast(torch.ones(2), powers[-1])

    follows_eager(program, None, breaks=["giving a warning"])


def test_a_reentrant_checkpoint_gives_every_float_result_a_history():
    def program(compile):
        fast = compile(lambda x: checkpoint(lambda x: (x.sin(), torch.ones(2)), x, use_reentrant=True))
        for _ in range(3):
            yield fast(torch.ones(2, requires_grad=True))[1].requires_grad

    follows_eager(program, None, 0, breaks=["reentrant checkpoint"])


class Writer:
    closed = False

    def write(self, text):
        if self.closed:
            raise OSError("closed")


def test_a_try_catches_what_a_writer_raises():
    def program(compile):
        def function(x):
            try:
                with torch.no_grad():
                    print("step", file=writer)
            except OSError:
                return x - 1
            return x + 1

        fast, writer = compile(function), Writer()
        for writer.closed in (False, False, False, True):
            yield fast(torch.ones(2))

    follows_eager(program, None, 0, breaks=["inside a `try`"])


@contextlib.contextmanager
def marked(marks):
    marks.append("open")
    try:
        yield
    finally:
        marks.append("closed")


@pytest.mark.parametrize("way", ["print", "log", "closed file"])
@pytest.mark.parametrize("around", ["suppress", "clean-up", "nothing"])
@like_eager(whole=False)
def test_output_that_raises_leaves_what_it_does_in_eager(wrap, way, around):
    writer, logger, marks, total = Writer(), logging.Logger("raising"), [], torch.zeros(2)
    logger.addFilter(lambda record: writer.write(""))
    file = io.StringIO() if way == "closed file" else writer
    block = {"suppress": lambda: contextlib.suppress(OSError, ValueError), "clean-up": lambda: marked(marks)}

    @wrap
    def function(x):
        with block.get(around, contextlib.nullcontext)():
            logger.error("step") if way == "log" else print("step", file=file)
            x = x * 2
        return total.add_(x) + 1 if around == "nothing" else x + 1

    for writer.closed in (False, False, False, True):
        if writer.closed and file is not writer:
            file.close()
        yield outcome(function, torch.ones(2)), marks, total


def test_printing_in_a_with_block_is_no_break():
    def program(compile):
        @torch.no_grad()
        def function(x):
            with torch.no_grad():
                print("step", file=writer)
            return x + 1

        fast, writer = compile(function), Writer()
        yield [fast(torch.ones(2)) for _ in range(3)]

    follows_eager(program, 1, 2)


class Key:
    uses = 0

    def __hash__(self):
        self.uses += 1
        return 1


@pytest.mark.parametrize("use", [lambda key: len({key}), lambda key: {key: 2}[key], lambda _: len({Key(): 1})])
def test_an_export_refuses_a_hash_that_changes_something(use):
    key = Key()
    with pytest.raises(drypoint.CaptureError, match="__hash__"):
        drypoint.export(lambda x: x * use(key), (torch.ones(2),))
    assert key.uses == 0


@pytest.mark.filterwarnings("ignore:var")
def test_a_variance_with_a_correction_of_nan():
    def program(compile):
        fast = compile(lambda x, correction: x.var(correction=correction))
        yield [fast(torch.arange(4.0), correction) for correction in (0.5, 1.5, 2.5, math.nan)]

    follows_eager(program, None)


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("overrides", [False, True])
def test_a_python_kernel_is_replaced(overrides):
    def program(compile):
        definitions, kernels = torch.library.Library("replaced", "FRAGMENT"), []
        definitions.define("scale(Tensor x) -> Tensor")
        fast = compile(lambda x: torch.ops.replaced.scale(x) + 1)
        for factor in (2, 3):
            if kernels and not overrides:
                kernels.pop()._destroy()
            kernels.append(torch.library.Library("replaced", "FRAGMENT"))
            kernels[-1].impl("scale", lambda x, n=factor: x * n, "CompositeImplicitAutograd", allow_override=True)
            yield [fast(torch.ones(2)) for _ in range(2)]
        for library in (*kernels, definitions):
            library._destroy()

    follows_eager(program, 2, 2)


@contextlib.contextmanager
def overriding(name, key, kernel):
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl(name, kernel, key)
        yield
    finally:
        library._destroy()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
@pytest.mark.parametrize("first", [0, 3])
def test_an_overridden_operator_of_torchs_is_followed(key, first):
    def scenario(wrap):
        fast, calls = wrap(lambda x: x.erfinv() + 1), []
        with overriding("erfc", "CUDA", torch.neg):  # as this goes the other comes, so their number stays the same
            yield [fast(torch.rand(2)) for _ in range(first)]
        with overriding("erfinv", key, lambda x: calls.append(1) or x * 2):
            yield [fast(torch.rand(2)) for _ in range(3)], calls
        yield [fast(torch.rand(2)) for _ in range(3)]

    (report,) = compare(scenario, whole=False)
    assert report.compiled_calls >= 2 and "aten::erfinv" in str(report.graph_breaks)
    with overriding("erfinv", key, torch.neg), pytest.raises(drypoint.CaptureError, match="aten::erfinv"):
        drypoint.export(torch.erfinv, (torch.rand(2),))


@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
@like_eager
def test_an_operator_is_overridden_between_the_passes(wrap):
    fast, x = wrap(torch.sin), torch.randn(3, requires_grad=True)
    results = [fast(x).sum() for _ in range(3)]
    yield torch.autograd.grad(results[1], x)
    with overriding("cos", "CPU", torch.neg):
        yield torch.autograd.grad(results[2], x)
