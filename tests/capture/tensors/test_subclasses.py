import io

import pytest
import torch
from torch import nn

import drypoint
from tests.capture.custom.library import cube, taken
from tests.capture.tensors.subclasses import Pair, Scaled, opened, pair
from tests.helpers import assert_native, assert_same
from tests.jit.scenarios import compare, like_eager, revisiting


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 3)
        self.first.weight = nn.Parameter(pair(3, 4))
        self.register_buffer("count", pair(3))

    def forward(self, x, other):
        self.count.add_(1)
        made = Pair(other.sin(), other * 2)
        y = (self.first(x) + made).relu() * self.count.detach().clone()
        return y, y.left.sum(-1)


def scaled_linear():
    layer = nn.Linear(4, 3)
    layer.weight = nn.Parameter(Scaled(torch.randint(-9, 9, (3, 4), dtype=torch.int8), 0.25), requires_grad=False)
    return layer


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_inputs_state_and_results_are_lowered(mode):
    def scenario(wrap):
        model = Mixed()
        fast = wrap(model)
        for size in revisiting(2, 5, 7):
            with mode():
                yield opened([*fast(pair(size, 4), torch.randn(size, 3)), model.count]), model.count._version

    (report,) = compare(scenario, recordings=2)
    assert not report.torch_ops


@like_eager(recordings=3)
def test_inner_tensors_and_other_attributes_are_guarded(wrap):
    fast = wrap(lambda x: (x * 2, x.label))
    x = pair(3)
    for label, dtype in revisiting(("a", torch.float32), ("b", torch.float32), ("a", torch.float64)):
        x.label, x.right = label, torch.randn(3, dtype=dtype)
        yield opened(fast(x))


@like_eager(recordings=1)
def test_nested_subclasses_views_and_custom_operators(wrap):
    @wrap
    def step(x):
        x[0].mul_(2)
        return x, cube(x.t().contiguous()), float(x.left.right[1, 1])

    taken()
    for _ in range(3):
        x = Pair(pair(2, 3), pair(2, 3))
        same, *rest = step(x)
        assert same is x
        yield opened([x, rest]), taken()


@like_eager(recordings=1)
def test_torch_function_is_followed(wrap):
    layer = scaled_linear()
    fast = wrap(
        lambda x: (layer(x), nn.functional.relu(layer.weight), layer.weight * 2, layer.weight.t(), layer.weight.shape)
    )
    for _ in range(3):
        x = torch.randn(2, 4, requires_grad=True)
        results = fast(x)
        results[0].square().sum().backward()
        yield opened(results), x.grad


@pytest.mark.parametrize("inside", [False, True])
@like_eager(recordings=2)
def test_gradients(wrap, inside):
    model = Mixed()

    @wrap
    def step(x, other):
        y = model(x, other)[0]
        return y.square().sum().backward() if inside else y

    for _ in range(4):
        x = torch.randn(2, 4, requires_grad=True)
        y = step(x, torch.randn(2, 3))
        if not inside:
            y.square().sum().backward()
        yield opened([x.grad, model.first.weight.grad, model.first.bias.grad])


def test_torchs_own_test_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    def function(x, y):
        return (x + TwoTensor(y, y * 2)).view(-1).cos()

    args = TwoTensor(torch.randn(2, 3), torch.randn(2, 3)), torch.randn(2, 3)
    fast = drypoint.compile(function, fullgraph=True)
    for run in (fast, fast, drypoint.export(function, args).module()):
        assert_same(opened(run(*args)), opened(function(*args)))
    assert_native(fast)


@torch.no_grad()
def test_export_and_archive():
    batch = drypoint.Dim("batch")
    model = Mixed()
    program = drypoint.export(model, (pair(2, 4), torch.randn(2, 3)), dynamic_shapes=({0: batch}, {0: batch}))
    assert {"first.weight.left", "first.weight.right", "count.left"} <= program.state_dict.keys()
    file = io.BytesIO()
    drypoint.save(program, file, targets=[])
    modules = [program.module(), drypoint.load(io.BytesIO(file.getvalue())).module()]
    for size in (1, 5):
        args = pair(size, 4), torch.randn(size, 3)
        expected = opened(model(*args))
        for module in modules:
            assert_same(opened(module(*args)), expected)
    with pytest.raises(drypoint.InputError, match="expected a Pair"):
        modules[0](torch.randn(2, 4), torch.randn(2, 3))
    with pytest.raises(drypoint.InputError, match=r"other: expected a tensor .* a Pair"):
        modules[0](pair(2, 4), pair(2, 3))
    with pytest.raises(drypoint.InputError, match="expected 'pair'"):
        modules[0](pair(2, 4, label="else"), torch.randn(2, 3))


def test_an_exported_function_override_passes_gradients():
    layer, x = scaled_linear(), torch.randn(2, 4, requires_grad=True)
    module = drypoint.export(layer, (x.detach(),)).module()
    assert_same(*(torch.autograd.grad(each(x).square().sum(), x) for each in (module, layer)))


class Unflattened(torch.Tensor):
    __new__, __torch_dispatch__ = Pair.__new__, vars(Pair)["__torch_dispatch__"]

    def __init__(self, left, right, label=""):
        self.left, self.right, self.label = left, right, label


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("x", "lacks"),
    [
        (Unflattened(torch.ones(2), torch.ones(2)), "Unflattened, which lacks __tensor_flatten__ and __tensor_unfl"),
        (torch.ones(2).as_subclass(Tagged), "Tagged, which lacks __torch_dispatch__"),
    ],
    ids=["dispatch only", "function only"],
)
def test_a_subclass_that_cannot_be_traced(x, lacks):
    fast = drypoint.compile(lambda x: x * 2)
    for _ in range(3):
        result = fast(x)
        assert type(result) is type(x) and getattr(result, "left", result).tolist() == [2, 2]
    assert lacks in drypoint.explain(fast).graph_breaks[0]
    with pytest.raises(drypoint.CaptureError, match=lacks):
        drypoint.export(lambda x: x * 2, (x,))


def test_the_runtime_takes_and_gives_inner_arrays():
    x, file = pair(3), io.BytesIO()
    drypoint.save(drypoint.export(lambda x: x * 2, (x,)), file, targets=[])
    given = {"left": x.left.numpy(), "right": x.right.numpy(), "__context__": {"label": "pair"}, "__shape__": (3,)}
    result = drypoint.runtime.load(io.BytesIO(file.getvalue()))(given)
    assert_same([result.left, result.right], [x.left.numpy() * 2, x.right.numpy() * 2])


@like_eager(whole=False)
def test_results_that_share_a_history(wrap):
    fast = wrap(lambda x: ((y := x.sin()), y * 2))
    for _ in range(3):
        x = pair(3).requires_grad_()
        first, second = fast(x)
        torch.autograd.backward([first, second], [pair(3), pair(3)])
        yield opened(x.grad)


def test_an_exported_parameter_is_trained_through_its_inner_tensors():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    model.weight = nn.Parameter(pair(3, 4))
    module = drypoint.export(model, (x,)).module()
    model(x).square().sum().backward()
    module(x).left.square().sum().backward()
    assert_same(module.weight.left.grad, model.weight.grad.left)
