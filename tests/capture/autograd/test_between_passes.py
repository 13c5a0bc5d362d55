"""What changes between a compiled forward pass and its backward pass acts on the gradients as in eager."""

import contextvars
import os
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import drypoint
from tests.capture.autograd.programs import batch, follows_eager, gradients, network
from tests.jit.scenarios import Cases, outcome

PLACES = Cases()  # each gives a function that reads a number, and one that turns a change to it on or off


@PLACES
def attribute():
    box = types.SimpleNamespace(scale=2.0)
    return lambda: box.scale, lambda on: setattr(box, "scale", 3.0 if on else 2.0)


@PLACES
def absent_attribute():
    box = nn.Module()
    return lambda: getattr(
        box, "scale", 2.0
    ), lambda on: setattr(box, "scale", 3.0) if on else vars(box).pop("scale", 0)


@PLACES
def class_attribute():
    cls = type("Settings", (), {"scale": 2.0})
    return lambda: cls.scale, lambda on: setattr(cls, "scale", 3.0 if on else 2.0)


@PLACES
def cell():
    scale = 2.0

    def change(on):
        nonlocal scale
        scale = 3.0 if on else 2.0

    return lambda: scale, change


def _of_a_container(container, read, fill):
    return lambda: 2.0 + read(container), lambda on: fill(container) if on else container.clear()


@PLACES
def absent_key():
    return _of_a_container({}, lambda x: x.get("scale", 0), lambda x: x.update(scale=1))


@PLACES
def length():
    return _of_a_container({}, len, lambda x: x.update(scale=1))


@PLACES
def member_of_a_set():
    return _of_a_container(set(), lambda x: "on" in x, lambda x: x.add("on"))


@PLACES
def emptiness():
    return _of_a_container([], lambda x: 1 if x else 0, lambda x: x.append(1))


@PLACES
def last_item():
    scales = [2.0]
    return lambda: scales[-1], lambda on: scales.append(3.0 if on else 2.0)


@PLACES
def function():
    box = types.SimpleNamespace()
    options = {False: lambda: 2.0, True: lambda: 3.0}
    return lambda: box.get(), lambda on: setattr(box, "get", options[on])


@PLACES
def context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(), lambda on: variable.set(3.0 if on else 2.0)


@PLACES
def environment():
    name = "DRYPOINT_TEST_SCALE"
    return lambda: float(
        os.getenv(name, "2")
    ), lambda on: os.environ.update({name: "3"}) if on else os.environ.pop(name, 0)


@PLACES
def array():
    scales = np.ones(2)
    return lambda: float(scales[0]), lambda on: scales.fill(3.0 if on else 2.0)


@PLACES
def tensor_replaced():
    box = {}
    return lambda: box["scale"], lambda on: box.update(scale=torch.tensor(3.0 if on else 2.0))


@PLACES
def tensor_changed_in_place():
    scale = torch.tensor(2.0)
    return lambda: scale, lambda on: scale.fill_(3.0 if on else 2.0)


@PLACES
def branch_on_a_tensor():
    flag = torch.tensor(False)
    return lambda: 3.0 if flag else 2.0, flag.fill_


def scaled_by(read):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift):
            ctx.save_for_backward(x)
            ctx.shift, ctx.rows = shift, x.shape[0]
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * read() / ctx.rows + ctx.shift, None

    return Scaled.apply


def passes(fast, model, change, rows=(3, 3, 3, 3)):
    """The last forward pass is the only one after which nothing changes."""
    for number, size in enumerate(rows, 1):
        model.zero_grad()
        change(False)
        result = fast(x := torch.randn(size, 4, requires_grad=True))
        change(number < len(rows))
        result.square().sum().backward()
        yield x.grad, gradients(model)


@pytest.mark.parametrize("place", PLACES)
def test_a_custom_backward_reads_what_has_changed(place):
    def program(compile):
        (read, change), model = place(), nn.Linear(4, 4)
        scaled = scaled_by(read)
        yield from passes(compile(lambda x: scaled(model(x), 0.5).sin()), model, change)

    follows_eager(program, 1, 3)


def test_a_custom_backward_stays_native_while_nothing_changes():
    (read, change), model = attribute(), nn.Linear(4, 4)
    scaled = scaled_by(read)
    fast = drypoint.compile(lambda x: scaled(model(x), 0.5).sin(), fullgraph=True)
    for on in (False, True):
        for _ in range(3):
            change(False)
            result = fast(torch.ones(3, 4))
            change(on)
            result.sum().backward()
        assert ("a backward pass on torch's kernels" in str(drypoint.explain(fast))) == on


def test_a_custom_backward_at_varying_sizes_reads_what_the_call_has_set():
    def program(compile):
        (read, change), model = attribute(), nn.Linear(4, 4)
        scaled = scaled_by(read)

        def forward(x):
            change(True)
            return scaled(scaled(model(x), x.detach().mean()).sin(), x.sum().item())

        yield from passes(compile(forward), model, lambda on: change(not on), rows=(3, 4, 5, 6, 7))

    follows_eager(program, 2, 3)


def test_a_custom_backward_that_now_gives_no_gradient():
    def program(compile):
        (read, change), model = attribute(), nn.Linear(4, 4)

        class Gate(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: None if read() > 2 else grad)

        yield from passes(compile(lambda x: Gate.apply(model(x)) + x), model, change)

    follows_eager(program, 1, 3)


def test_a_custom_backward_that_changes_its_context():
    class Popping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.scales = [2.0, 3.0]
            return x * 2

        backward = staticmethod(lambda ctx, grad: grad * ctx.scales.pop())

    def program(compile):
        yield from passes(fast := compile(lambda x: Popping.apply(x)), nn.Module(), bool)
        total = fast(x := torch.ones(3, 4, requires_grad=True)).sum()
        yield torch.autograd.grad(total, x, retain_graph=True), torch.autograd.grad(total, x)

    follows_eager(program, 1, 4)


@pytest.mark.parametrize("materialize", [True, False])
def test_a_custom_backward_gets_only_some_of_its_gradients(materialize):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.set_materialize_grads(materialize)
            return x * 2, y * 3

        backward = staticmethod(lambda ctx, one, two: (one * 5, None) if two is None else (one, two))

    def program(compile):
        model = nn.Linear(4, 4)
        fast = compile(lambda x: Pair.apply(x, model(x)))
        yield from passes(lambda x: fast(x)[0], model, bool)

    follows_eager(program, 1, 3)


def test_the_formula_of_a_custom_operator_reads_what_has_changed():
    read, change = absent_key()

    @torch.library.custom_op("between_passes::total", mutates_args=())
    def total(parts: list[torch.Tensor], last: torch.Tensor) -> torch.Tensor:
        return sum(parts) + last

    total.register_fake(lambda parts, last: torch.empty_like(last))
    total.register_autograd(lambda ctx, grad: ([grad, grad * read()], grad))

    def program(compile):
        model = nn.Linear(4, 4)
        yield from passes(compile(lambda x: total([x.detach(), model(x)], x).sin()), model, change)

    follows_eager(program, 1, 3, torch_ops=None)


def test_a_custom_backward_reads_an_object_that_the_call_has_let_out():
    def program(compile):
        model = nn.Linear(4, 4)
        scaled = scaled_by(lambda: model.settings["scale"])

        def forward(x):
            model.settings = {"scale": 2.0}
            return scaled(model(x), 0.5)

        model.settings = {}
        yield from passes(compile(forward), model, lambda on: model.settings.update(scale=3.0))

    follows_eager(program, None, breaks=["an object which the call lets out"])


def test_second_derivatives_raise_after_a_change():
    read, change = attribute()
    scaled, x = scaled_by(read), torch.ones(3, requires_grad=True)
    fast = drypoint.compile(lambda x: scaled(x, 0.5))
    results = [fast(x).sum() for _ in range(2)]
    change(True)
    with pytest.raises(RuntimeError, match="no second derivatives if its backward pass reads something"):
        torch.autograd.grad(results[-1], x, create_graph=True)


@pytest.mark.parametrize("place", [attribute, tensor_replaced, tensor_changed_in_place])
def test_a_checkpointed_region_reads_what_has_changed(place):
    def program(compile):
        (read, change), model = place(), nn.Linear(4, 4)

        def region(x):
            return F.dropout(model(x) + read(), 0.3).sin()

        yield from passes(compile(lambda x: checkpoint(region, x.cos(), use_reentrant=False)), model, change)

    follows_eager(program, 1, 3)


def test_a_reentrant_checkpoint_raises_after_a_change():
    read, change = attribute()
    fast = drypoint.compile(lambda x: checkpoint(lambda x: (x * read()).sin(), x, use_reentrant=True))
    results = [fast(torch.ones(3, requires_grad=True)).sum() for _ in range(2)]
    change(True)
    with pytest.raises(RuntimeError, match="a reentrant checkpoint reads something that has changed"):
        results[-1].backward()


def test_only_a_whole_backward_pass_goes_through_a_reentrant_checkpoint():
    def program(compile):
        model = network()
        fast = compile(lambda x: model[2](checkpoint(model[:2], x, use_reentrant=True)))
        for _ in range(3):
            total = fast(x := batch()[0].requires_grad_()).sum()
            yield torch.autograd.grad(total, model[2].weight, retain_graph=True)
            yield outcome(torch.autograd.grad, total, x)[0]

    follows_eager(program, 1, 2)


def test_a_reentrant_checkpoint_gives_no_history_to_nested_results():
    def program(compile):
        fast = compile(lambda x: checkpoint(lambda x: (x.sin(), [x.cos()]), x, use_reentrant=True))
        for _ in range(3):
            yield fast(torch.ones(2, requires_grad=True))[1][0].requires_grad

    follows_eager(program, None, 0, breaks=["reentrant checkpoint"])


class Twice(nn.Linear):
    """Autograd saves both its weight and a view of that."""

    def forward(self, x):
        return super().forward(x).tanh() @ self.weight


MODELS = {
    "linear": lambda: nn.Linear(4, 4),
    "twice": lambda: Twice(4, 4),
    "norm": lambda: nn.LayerNorm(4),
    "convolution": lambda: nn.Conv1d(3, 3, 2),
    "gru": lambda: nn.GRU(4, 4),
    "lstm": lambda: nn.LSTM(4, 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_data_is_replaced_or_changed(name):
    def program(compile):
        model = MODELS[name]()
        fast = compile(model)
        for in_place in (False, False, True):
            model.zero_grad()
            result = fast(x := torch.randn(2, 3, 4, requires_grad=True))
            for tensor in (x, *model.parameters()):
                tensor.data = tensor.data.mul_(0.5) if in_place else tensor.data * 0.5
            result[0].sum().backward()
            yield x.grad, gradients(model)

    follows_eager(program, 1, 2)


def test_second_derivatives_after_a_change_through_data():
    def program(compile):
        model = network(nn.LayerNorm(7))
        fast = compile(model)
        for _ in range(3):
            result = fast(x := batch()[0].requires_grad_())
            model[0].weight.data.clamp_(-0.1, 0.1)
            (slope,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield slope, gradients(model)

    follows_eager(program, 1, 2)


def test_the_data_of_results_is_replaced():
    def program(compile):
        model = nn.Linear(4, 4)
        fast = compile(lambda x: (hidden := x.exp(), model(hidden.t()).sin() * hidden))
        for _ in range(3):
            hidden, result = fast(x := torch.randn(4, 4, requires_grad=True))
            hidden.data = hidden.data * 3
            result.sum().backward()
            yield x.grad, gradients(model)

    follows_eager(program, 1, 2)


def test_an_input_that_is_changed_in_place_raises():
    def program(compile):
        fast = compile(nn.Linear(4, 4))
        for _ in range(3):
            result = fast(x := torch.ones(2, 3, 4))
            x.mul_(2)
            yield outcome(result.sum().backward)[0]

    follows_eager(program, 1, 2)


def test_the_backward_pass_is_outside_the_callers_autocast():
    def program(compile):
        model = nn.Linear(4, 4)

        @compile
        def forward(x):
            with torch.autocast("cpu", enabled=False):
                return model(x)

        for _ in range(3):
            with torch.autocast("cpu"):
                result = forward(torch.randn(3, 4))
            result.square().sum().backward()
            yield gradients(model)

    follows_eager(program, 1, 2, tolerance=1e-5)


@pytest.mark.parametrize("uses_buffer", [True, False])
def test_data_that_the_call_has_replaced_is_replaced_again_by_the_next(uses_buffer):
    def program(compile):
        average, weight = torch.ones(3), torch.randn(3, requires_grad=True)

        @compile
        def f(x):
            average.data = new = average * 0.5 + x
            return (weight * (average if uses_buffer else new)).sum()

        for _ in range(3):
            yield torch.autograd.grad(f(torch.randn(3)) + f(torch.randn(3)), weight)

    follows_eager(program, 1, 4)
