"""An exported program follows eager over many calls whatever state the code keeps, or else is refused."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import drypoint
from drypoint import runtime
from drypoint.execution.native import Native
from drypoint.system.libraries import LoadError
from tests import architectures
from tests.exporting.support import assert_agrees, rows
from tests.exporting.tracing import stateful
from tests.helpers import assert_same


def inputs(count=104):
    return [(x,) for x in torch.randn(count, 4, generator=torch.Generator().manual_seed(1))]


def results(function, cases):
    torch.manual_seed(0)
    with torch.no_grad():
        return [function(*copy.deepcopy(case)) for case in cases]


@pytest.mark.parametrize("name", stateful.CARRIED)
def test_state_is_carried(name):
    (make,), cases = stateful.CARRIED[name], inputs()
    model = make()
    program = drypoint.export(model, cases[0])
    assert_same(results(program.module(), cases), results(model, cases))
    assert program.runner.native_runs == len(cases)


@pytest.mark.filterwarnings("ignore:once")
@pytest.mark.parametrize("name", stateful.UNUSED)
def test_state_that_no_result_depends_on_is_left_out(name):
    model = stateful.UNUSED[name][0]()
    program = drypoint.export(model, *inputs(1))
    assert not program.graph_signature.buffers_to_mutate
    assert_agrees(program, model, *inputs(3))


@pytest.mark.parametrize("name", stateful.REFUSED)
def test_state_that_cannot_be_carried_is_named_with_its_line(name):
    make, named = stateful.REFUSED[name]
    with pytest.raises(drypoint.CaptureError, match=named) as caught:
        drypoint.export(make(), *inputs(1))
    assert caught.value.args[3] or name == "a_context_variable"


@pytest.mark.parametrize("name", ["a_threshold_on_the_hundredth_call", "a_helper_object", "a_window_of_tensors"])
def test_an_archive_carries_the_state(name):
    model, cases, file = stateful.CARRIED[name][0](), inputs(), io.BytesIO()
    drypoint.save(drypoint.export(model, cases[0]), file, targets="x86_64")
    expected, served = results(model, cases), runtime.load(io.BytesIO(file.getvalue()))
    for _ in range(2):
        assert_same([torch.from_numpy(served(x.numpy())) for (x,) in cases], expected)
        served.reset()
    assert_same(results(drypoint.load(io.BytesIO(file.getvalue())).module(), cases), expected)


@pytest.mark.parametrize("leaf", [False, True])
@pytest.mark.parametrize("name", ["a_counter", "a_calibration", "two_names_of_which_one_is_rebound"])
def test_trace_carries_the_state(name, leaf):
    inner, cases = stateful.CARRIED[name][0](), inputs(5)
    model = nn.Sequential(inner)
    program = drypoint.trace(model, {"input": torch.empty(4, device="meta")}, leaves=[type(inner)] if leaf else [])
    assert_same(results(program.module(), cases), results(model, cases))


def test_state_with_sizes_that_vary():
    class Rows(nn.Module):
        seen, last = 0, None

        def forward(self, x):
            first, self.last = self.last is None, x
            self.seen += len(x)
            return x if first else x / self.seen

    model = Rows()
    program = drypoint.export(model, *rows(2), dynamic_shapes=({0: drypoint.Dim("n")},))
    assert_agrees(program, model, *rows(2, 5, 1, 3))


def test_a_training_step_with_a_scheduler_and_accumulation():
    def make():
        torch.manual_seed(0)
        model, calls = nn.Linear(4, 1), 0
        opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 3, 0.5)

        def step(x):
            nonlocal calls
            (loss := model(x).square().mean()).backward()
            if (calls := calls + 1) % 2 == 0:
                opt.step()
                scheduler.step()
                opt.zero_grad()
            return loss.detach()

        return step

    cases, eager = inputs(24), make()
    module = drypoint.export(make(), cases[0]).module()
    assert_same([module(*case) for case in cases], [eager(*case) for case in cases])


def test_a_parameter_that_a_training_step_freezes_for_good():
    def make():
        weight, calls = torch.ones(4, requires_grad=True), []

        def step(x):
            (x := x.clone().requires_grad_()).mul(weight).sum().backward()
            if len(calls) < 3:
                calls.append(None)
            else:
                weight.requires_grad_(False)
            return weight.grad + x.grad

        return step

    cases, eager = inputs(7), make()
    module = drypoint.export(make(), cases[0]).module()
    assert_same([module(*case) for case in cases], [eager(*case) for case in cases])


def test_a_carried_number_has_no_gradient_history():
    class Scaled(nn.Linear):
        scale = 0.0

        def forward(self, x):
            y = super().forward(x)
            self.scale = 0.9 * self.scale + y.mean().item()
            return y * self.scale

    model, cases = Scaled(4, 4), inputs(3)
    program = drypoint.export(model, cases[0])
    both = program.module(), model
    assert_same(*[[torch.autograd.grad(each(x).sum(), model.weight) for (x,) in cases] for each in both])
    assert program.runner.native_runs == len(cases)


def test_a_decoder_with_a_sliding_cache_that_its_first_call_makes():
    transformers = pytest.importorskip("transformers")

    def make():
        torch.manual_seed(0)
        model = architectures.build("MistralForCausalLM")
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        return lambda ids: model(ids, cache=cache, use_cache=True).logits

    cases = [(torch.tensor([[token]]),) for token in range(3, 13)]
    assert_same(results(drypoint.export(make(), cases[0]).module(), cases), results(make(), cases))


def test_an_argument_may_change_only_if_it_is_returned():
    def step(x, state):
        state["total"] = state["total"] + x * state.pop("scale")
        return state["total"]

    example = torch.ones(4), {"total": torch.ones(4), "scale": 2}
    with pytest.raises(drypoint.CaptureError, match=r"changes state\['total'\]"):
        drypoint.export(step, example)
    module = drypoint.export(lambda x, state: (step(x, state), state), example).module()
    assert_same(module(*example)[1], {"total": torch.full((4,), 3.0)})


@pytest.mark.interpreted
def test_a_program_whose_code_cannot_be_loaded_says_so_and_builds_once(monkeypatch):
    attempts = []

    def refuse(*args):
        attempts.append(args)
        raise LoadError("this process may not make memory executable")

    monkeypatch.setattr(Native, "build", refuse)
    module, (x,) = drypoint.export(torch.sin, *rows(2)).module(), rows(2)[0]
    with pytest.warns(RuntimeWarning, match="torch's kernels.*executable") as said:
        assert_same([module(x) for _ in range(3)], [x.sin()] * 3)
    assert len(attempts) == len(said) == 1


def test_an_unflattened_program_pickles():
    model, (x,) = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), rows(3)[0]
    program = drypoint.export(model, (x,), preserve_module_call_signature=("0", "1"))
    rebuilt = pickle.loads(pickle.dumps(drypoint.unflatten(program)))
    with torch.no_grad():
        assert_same(
            (rebuilt(x), rebuilt[0](x), rebuilt[1].running_mean), (model(x), model[0](x), model[1].running_mean)
        )


class Anchors(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.anchors = use, [torch.ones(2), torch.arange(2.0)]
        self.other_name = self.anchors

    def forward(self, x):
        if self.use == "compares" and x.sum() > 0:
            x = x + (self.other_name is self.anchors)
        if self.use == "changes" and x.sum() > 0:
            self.other_name.reverse()
        self.anchors = [anchor.to(x.dtype) for anchor in self.anchors]
        if self.use == "writes":
            self.anchors[0].add_(1)
        return x * self.anchors[0] + self.anchors[1]


@pytest.mark.parametrize("use", ["reads", "writes", "compares", "changes"])
@pytest.mark.parametrize("signs", [(1, 1, -1, 1), (-1, 1, 1, -1)])
def test_a_list_that_each_call_makes_again_needs_no_phase_unless_it_has_another_name(use, signs):
    model = Anchors(use)
    program = drypoint.export(model, (torch.ones(2) * signs[0],))
    module = program.module()
    for sign in signs:
        assert_same(module(x := torch.ones(2) * sign * 3), model(x))
    assert ("phase" in program.constants) == (use in ("compares", "changes"))
