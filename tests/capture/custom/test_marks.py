"""`allow_in_graph`, `mark_strict`, and autograd Functions in exported programs."""

import io
import threading

import pytest
import torch
from torch import nn

import drypoint
from tests.capture.custom.library import Queue, push
from tests.capture.tensors.subclasses import AllowedPair, opened
from tests.helpers import assert_compiles, assert_native, assert_same


def calls(program):
    return [node.attrs["target"] for node in program.graph.nodes if "target" in node.attrs]


def reloaded(program):
    file = io.BytesIO()
    drypoint.save(program, file, targets=[])
    return drypoint.load(io.BytesIO(file.getvalue()))


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope * (ctx.saved_tensors[0].abs() < 2), None


@drypoint.allow_in_graph
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -Reverse.apply(grad)


def quantised(x):
    return Reverse.apply(Round.apply(x * 3, 0.5)).square()


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)


@pytest.mark.parametrize("example", ["plain", "tracked", "no_grad"])
def test_an_exported_function_keeps_its_backward(example):
    x = torch.randn(9, requires_grad=example == "tracked")
    with torch.set_grad_enabled(example != "no_grad"):
        program = drypoint.export(quantised, (x,), dynamic_shapes=({0: drypoint.Dim("n")},))
    assert "allowed.Reverse" in calls(program)
    x = torch.randn(20)
    for each in (program, program.run_decompositions(), reloaded(program)):
        assert_same(gradient(each.module(), x), gradient(quantised, x))


def test_a_compiled_function_keeps_its_backward():
    fast, x = drypoint.compile(quantised, fullgraph=True), torch.randn(20)
    for _ in range(2):
        assert_same(gradient(fast, x), gradient(quantised, x))
    assert_native(fast)


def test_a_backward_that_cannot_be_exported_fails_only_when_it_is_needed():
    class Sign(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sign())
        backward = staticmethod(lambda ctx, grad: torch.from_numpy(grad.numpy()))

    x = torch.randn(3)
    module = drypoint.export(lambda x: Sign.apply(x), (x,)).module()
    assert_same(module(x), x.sign())
    with pytest.raises(RuntimeError, match=r"Sign\.backward could not be exported"):
        gradient(module, x)


@drypoint.allow_in_graph
def blend(parts, *, weight):
    parts["out"].add_(1)
    first, second = parts["inputs"]
    return {"mean": (first + second) * weight, "peak": first.amax(-1)}


def blended(x, out):
    found = blend({"inputs": (x.sin(), x), "out": out}, weight=0.5)
    return found["mean"] - found["peak"][:, None]


def test_an_allowed_function_is_one_node_until_it_is_decomposed():
    program = drypoint.export(
        blended, (torch.randn(2, 3), torch.zeros(2)), dynamic_shapes=({0: drypoint.Dim("n")}, None)
    )
    assert calls(program).count("allowed.blend") == 1 and "aten.amax.default" not in calls(program)
    assert "allowed.blend({'inputs': [sin, x], 'out': out}, weight=0.5)" in str(program)
    inlined = program.run_decompositions({})
    assert "allowed.blend" not in calls(inlined) and "aten.amax.default" in calls(inlined)
    x = torch.randn(4, 3)
    for module in (program.module(), inlined.module(), reloaded(program).module(), program.to_fx()):
        out = torch.zeros(2)
        assert_same([module(x, out), out], [blended(x, torch.zeros(2)), torch.ones(2)])


def test_an_allowed_constructor_is_one_node():
    def function(x):
        return AllowedPair(x, x * 2, "both")

    program = drypoint.export(function, (x := torch.randn(3),))
    assert "allowed.AllowedPair(x, mul, 'both')" in str(program)
    for each in (program, program.run_decompositions()):
        assert_same(opened(each.module()(x)), opened(function(x)))


@pytest.mark.parametrize("allow", [drypoint.allow_in_graph, torch.compiler.allow_in_graph])
def test_python_that_cannot_be_recorded_is_taken_on_trust(allow):
    lock, weight = threading.Lock(), torch.ones(3)

    @allow
    def locked(x):
        with lock:
            return x.exp() + torch.tensor([1.0, 2.0, 3.0])

    @allow
    def with_a_hidden_tensor(x):
        with lock:
            return x * weight

    x = torch.randn(3)
    assert_compiles(lambda x: locked(x) * 2, x)
    program = drypoint.export(lambda x: locked(x) * 2, (x,))
    assert calls(program) == ["allowed.locked", "aten.mul.Tensor"]
    assert_same(program.module()(x), locked(x) * 2)
    with pytest.raises(drypoint.CaptureError, match="a tensor that is no argument"):
        drypoint.compile(with_a_hidden_tensor, fullgraph=True)(x)


@pytest.mark.parametrize("given", [3, nn.Linear, nn.ReLU(), len])
def test_allow_in_graph_says_what_it_takes(given):
    with pytest.raises(TypeError, match="takes a Python function, an autograd Function, or a tensor subclass"):
        drypoint.allow_in_graph(given)


@pytest.mark.parametrize("given", [3, dict, nn.ReLU()])
def test_mark_strict_says_what_it_takes(given):
    with pytest.raises(TypeError, match=r"takes a subclass of torch\.nn\.Module or a function"):
        drypoint.mark_strict(given)


@drypoint.mark_strict
class Strict(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.layer, self.offsets, self.fault = nn.Linear(3, 3), [torch.ones(3)], fault
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, notes):
        self.calls.add_(1)
        y = self.layer(x) + self.offsets[0] + torch.tensor([1.0, 2.0, 3.0])
        return self.fault(self, y, notes) if self.fault else y


OUTSIDE, QUEUE = torch.ones(3), Queue()
FAULTS = {
    "numpy": (lambda self, y, notes: torch.from_numpy(y.detach().numpy()), "numpy"),
    "attribute": (lambda self, y, notes: setattr(self, "seen", True) or y, "changing Python's objects"),
    "argument": (lambda self, y, notes: notes.append(1) or y, "changing Python's objects"),
    "print": (lambda self, y, notes: (print("here"), push(QUEUE, y), y)[2], "printing"),
    "global": (lambda self, y, notes: y * OUTSIDE, "OUTSIDE, which is neither an argument nor"),
    "returned": (lambda self, y, notes: OUTSIDE, "OUTSIDE, which is neither an argument nor"),
}


def around(region, breaks):
    def function(x):
        x = torch.from_numpy(x.numpy() * 2) if breaks == "before" else x * 2
        y = region(x, [])
        return torch.from_numpy(y.detach().numpy()) if breaks == "after" else y

    return function


@pytest.mark.parametrize("breaks", ["before", "after", "nowhere"])
def test_a_sound_strict_region_is_compiled(breaks):
    function, x = around(Strict(), breaks), torch.randn(3)
    fast = drypoint.compile(function)
    for _ in range(4):
        assert_same(fast(x), function(x))
    assert drypoint.explain(fast).compiled_calls


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_strict_region_is_an_error(fault):
    region, x = Strict(FAULTS[fault][0]), torch.randn(3)
    for attempt in (
        *(drypoint.compile(around(region, breaks)) for breaks in ("before", "after", "nowhere")),
        lambda x: drypoint.export(around(region, "nowhere"), (x,)),
    ):
        with pytest.raises(drypoint.CaptureError, match=rf"Strict\.forward is marked strict.*{FAULTS[fault][1]}"):
            attempt(x)
    assert region.calls == 0


def test_a_strict_function_may_not_use_its_callers_tensors():
    def function(x, leak):
        hidden = x + 1
        return drypoint.mark_strict(lambda y: y * (hidden if leak else y))(x)

    inner = drypoint.mark_strict(lambda y, parts: y * parts["scale"])
    x = torch.randn(3)
    assert_compiles(lambda x: inner(x, {"scale": x + 1}), x)
    assert_same(drypoint.export(lambda x: inner(x, {"scale": x + 1}), (x,)).module()(x), x * (x + 1))
    assert_compiles(function, x, False)
    with pytest.raises(drypoint.CaptureError, match="neither an argument"):
        drypoint.compile(function)(x, True)


def test_an_allowed_function_that_branches_on_a_value_is_inlined():
    signed = drypoint.allow_in_graph(lambda x: x if x.sum() > 0 else -x)
    module = drypoint.export(lambda x: signed(x) + blended(x, x[:, 0].clone()), (torch.ones(2, 3),)).module()
    for x in (torch.ones(2, 3), -torch.ones(2, 3)):
        assert_same(module(x), signed(x) + blended(x, x[:, 0].clone()))
