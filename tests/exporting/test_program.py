"""What an exported program holds, and how its module is called."""

import collections
import copy
import dataclasses
import pickle
import random
import threading

import pytest
import torch
from torch import nn

import drypoint
from tests.exporting.support import assert_agrees, assert_exports, rows, targets
from tests.helpers import assert_same

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    label: str
    parts: list


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(1, 1, bias=False)
        self.tied.weight = self.fc.weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.full((4,), 2.0), persistent=False)
        self.shift = torch.arange(4.0)

    def forward(self, x):
        self.calls += 1
        x.mul_(2)
        return self.tied(self.fc(x)) * self.scale + self.shift + self.calls


def test_signature_and_state():
    model = Stateful()
    program = drypoint.export(model, *rows(2))
    signature = program.graph_signature
    assert [(spec.kind.name, spec.arg.name, spec.target) for spec in signature.input_specs] == [
        ("PARAMETER", "p_fc_weight", "fc.weight"),
        ("PARAMETER", "p_fc_bias", "fc.bias"),
        ("PARAMETER", "p_unused_weight", "unused.weight"),
        ("BUFFER", "b_calls", "calls"),
        ("BUFFER", "b_scale", "scale"),
        ("CONSTANT_TENSOR", "c_shift", "shift"),
        ("USER_INPUT", "x", None),
    ]
    outputs = [(spec.kind.name, spec.target) for spec in signature.output_specs]
    assert outputs == [("BUFFER_MUTATION", "calls"), ("USER_INPUT_MUTATION", "x"), ("USER_OUTPUT", None)]
    assert program.state_dict.keys() == model.state_dict().keys() == program.module().state_dict().keys()
    assert program.state_dict["tied.weight"] is program.state_dict["fc.weight"]
    assert program.constants.keys() == program.tensor_constants.keys() == {"scale", "shift"}
    assert [name for name, _ in program.named_buffers()] == ["calls", "scale"]
    assert "aten.linear.default(" in str(program) and "test_program.py:" in str(program)
    linear = program.graph.find("linear")[0]
    assert (linear.location.module, program.dialect) == ("fc", "ATEN")


def test_export_changes_nothing_and_the_module_writes_back():
    model, (x,) = Stateful(), rows(2)[0]
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state(), random.getstate()))
    program = drypoint.export(model, (x,))
    assert_same((model.state_dict(), x, torch.get_rng_state(), random.getstate()), before)
    assert_agrees(program, copy.deepcopy(model), *rows(2, 2, 2))
    assert (model.calls, program.state_dict["calls"]) == (0, 3)


def test_graph_module_takes_flat_inputs_and_changes_none():
    model, (x,) = Stateful(), rows(2)[0]
    program, old = drypoint.export(model, (x,)), x.clone()
    with torch.no_grad():
        calls, doubled, result = program.graph_module(*program.parameters(), *program.buffers(), model.shift, x)
        assert_same((x, calls, doubled, result), (old, torch.ones(()), old * 2, model(old.clone())))


def test_nested_arguments_and_results():
    def function(pair, table, *rest, gain=1.0, mode="sum", **more):
        total = (pair.left + table["a"][0]) * gain + rest[0] + more["extra"]
        return Result(total, mode, [pair.right, None, 3]), {"rows": total.shape[0]}

    def arguments():
        first, second, third, fourth, fifth = torch.randn(5, 2, 3)
        return (Pair(first, second), {"a": [third]}, fourth), {"extra": fifth, "gain": 2.0}

    program = drypoint.export(function, *arguments())
    assert program.graph_signature.user_inputs[:3] == ("pair_left", "pair_right", "table_a_0")
    args, kwargs = arguments()
    assert_same(program.module()(*args, **dict(reversed(kwargs.items()))), function(*args, **kwargs))


def test_names_do_not_collide():
    class Clash(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.a_b = nn.ParameterDict({"b": torch.randn(2)}), nn.Parameter(torch.randn(2))

        def forward(self, p_a_b, add):
            return p_a_b + self.a["b"] * self.a_b + add

    program = assert_exports(Clash(), (torch.randn(2), torch.randn(2)))
    names = [port.value.name for port in program.graph.inputs] + [n.outputs[0].name for n in program.graph.nodes]
    assert len(set(names)) == len(names) and program.graph_signature.user_inputs == ("p_a_b", "add")


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.randn(3)
    assert_agrees(drypoint.export(torch.sub, (x, x)), torch.sub, (x, torch.randn(3)))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([torch.ones(2, 3)], 2), r"xs: expected a list of 2 items, but got a list of 1 item"),
        (([torch.ones(2, 3), torch.ones(3).int()], 2), r"xs\[1\]: expected dtype float32, but got int32"),
        (([torch.ones(2), torch.ones(3)], 2), r"xs\[0\]: expected rank 2"),
        (([torch.ones(2, 4), torch.ones(3)], 2), r"xs\[0\].shape\[1\]: expected 3, but got 4"),
        (([torch.ones(2, 3), torch.ones(3)], 3), r"power: expected 2, which was fixed at export, but got 3"),
        (([torch.ones(2, 3), torch.ones(3)],), r"power is missing"),
    ],
)
def test_wrong_inputs(args, message):
    program = drypoint.export(lambda xs, power: (xs[0] + xs[1]) ** power, ([torch.ones(2, 3), torch.ones(3)], 2))
    with pytest.raises(drypoint.InputError, match=message):
        program.module()(*args)


def test_an_object_that_only_looks_the_same_is_called_another():
    program = drypoint.export(lambda x, layer: layer(x), (torch.ones(2), nn.Tanh()))
    with pytest.raises(drypoint.InputError, match=r"expected Tanh\(\).* but got another object"):
        program.module()(torch.ones(2), nn.Tanh())


def test_a_module_with_a_call_in_place_of_forward():
    class Gap(nn.Module):
        def __call__(self, prediction, target):
            return prediction - target

    program = drypoint.export(Gap(), (), {"prediction": torch.ones(2), "target": torch.zeros(2)})
    assert_agrees(program, Gap(), (torch.randn(2), torch.randn(2)))


def test_misuse_is_explained():
    program = drypoint.export(nn.Linear(4, 2), *rows(2))
    with pytest.raises(RuntimeError, match=r"\.module\(\)"):
        program(torch.ones(2, 4))
    for method in (program.module().train, program.module().eval):
        with pytest.raises(NotImplementedError, match="fixed at export"):
            method()
    with pytest.raises(TypeError, match="tuple"):
        drypoint.export(nn.Linear(4, 2), torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        drypoint.export(nn.Linear(3, 2), *rows(2))


class Rebinding(nn.Module):
    def __init__(self, step, start):
        super().__init__()
        self.step, self.state = step, start

    def forward(self, x):
        self.state = self.step(self.state, x)
        return self.state.sum() * x


@pytest.mark.parametrize(
    ("step", "start"),
    [(torch.add, torch.zeros(2, 4)), (lambda state, x: x if state is None else state * 0.5 + x, None)],
    ids=["always there", "made by the first call"],
)
def test_a_rebound_attribute_becomes_state(step, start):
    model = Rebinding(step, start)
    program = drypoint.export(model, *rows(2))
    assert model.state is start and "state" in program.graph_signature.buffers_to_mutate.values()
    assert_agrees(program, model, *rows(2, 2, 2))


def test_state_that_changes_shape_is_an_error():
    with pytest.raises(drypoint.CaptureError, match=r"state goes from f32\[3, 4\] to f32\[5, 4\]"):
        drypoint.export(Rebinding(lambda state, x: torch.cat([state, x]), torch.zeros(1, 4)), *rows(2))


def test_random_numbers_follow_torchs_generator():
    model, (x,) = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4)), rows(8)[0]
    results = []
    for function in (drypoint.export(model, (x,)).module(), model):
        torch.manual_seed(3)
        results.append([function(x).detach(), function(x).detach(), torch.rand(2)])
    assert_same(*results)


def test_the_module_is_differentiable_and_keeps_no_grad_and_autocast_regions():
    class Regions(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                frozen = super().forward(x)
            with torch.autocast("cpu", torch.bfloat16):
                rounded = super().forward(x)
            return super().forward(x) * frozen, rounded

    model, (x,) = Regions(4, 4), rows(3)[0]
    program = drypoint.export(model, (x,))
    for module in (program.module(), program.run_decompositions().module()):
        results = [(y, torch.autograd.grad(y[0].sum(), model.weight)) for y in (module(x), model(x))]
        assert_same(*results)


def test_results_need_gradients_only_where_eagers_do():
    x, lock = torch.ones(2, requires_grad=True), threading.Lock()

    def function(x):
        with lock:
            return x, torch.zeros_like(x), x * 2

    same, zeros, doubled = drypoint.export(function, (x,)).module()(x)
    assert same is x and not zeros.requires_grad and doubled.requires_grad


def test_libraries_are_told_that_it_is_an_export():
    program = drypoint.export(lambda x: x + torch.compiler.is_exporting() + torch.compiler.is_compiling(), *rows(1))
    assert_same(program.module()(torch.zeros(1, 4)), torch.full((1, 4), 2.0))
    assert not torch.compiler.is_exporting()


def test_what_cannot_be_recorded_is_named_with_its_line():
    def function(x):
        return torch.from_numpy(x.numpy() * 2)

    with pytest.raises(drypoint.CaptureError, match=r"test_program.py:\d+ +return torch.from_numpy"):
        drypoint.export(function, *rows(2))


def test_copies_and_pickles_are_whole_programs():
    model = nn.Linear(4, 2)
    program = drypoint.export(model, *rows(2))
    for other in (copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        assert other.state_dict["weight"] is not model.weight and targets(other) == targets(program)
        assert_agrees(other, model, *rows(2))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.AdamW(parameters, 1e-2),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.1),
    ],
)
def test_a_training_step(optimizer):
    def make():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        opt = optimizer(model.parameters())

        def step(x, y):
            opt.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            return loss.detach()

        return step, model, opt

    (step, model, opt), (eager, trained, _) = make(), make()
    batches = [(torch.randn(count, 4), torch.randint(3, (count,))) for count in (6, 6, 9, 4, 6)]
    batch = drypoint.Dim("batch", min=2)
    module = drypoint.export(step, batches[0], dynamic_shapes=({0: batch}, {0: batch})).module()
    assert not opt.state and all(weight.grad is None for weight in model.parameters())
    assert_same([module(*each) for each in batches], [eager(*each) for each in batches])
    assert_same(dict(sorted(module.state_dict().items())), dict(sorted(trained.state_dict().items())))
