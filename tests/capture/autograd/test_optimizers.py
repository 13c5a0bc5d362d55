"""Optimizers and schedulers go through the general recorder."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from tests.capture.autograd.programs import batch, follows_eager, network, plain_step, state

SETTINGS = {
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "Adamax": {"weight_decay": 0.1},
    "ASGD": {"t0": 1, "weight_decay": 0.1},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}
FORMS = [
    (name, form)
    for name in SETTINGS
    for form in ("plain", "foreach", "fused")
    if form == "plain" or form in inspect.signature(getattr(optim, name)).parameters
]


def train(compile, make, steps=8, between=lambda number, model, optimizer: None, dtype=torch.float64):
    model = network(dtype=dtype)
    optimizer = make(model)
    step = compile(plain_step(model, optimizer))
    for number in range(steps):
        yield step(*batch(dtype=dtype)), state(model, optimizer)
        between(number, model, optimizer)


def decay(number, model, optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 0.9


def test_every_optimizer_is_covered():
    names = {name for name in optim.__all__ if inspect.isclass(getattr(optim, name))}
    assert names - {*SETTINGS} == {"Optimizer", "LBFGS", "SparseAdam", "Muon"}


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_optimizer_under_a_changing_rate(name, form):
    def make(model):
        return getattr(optim, name)(
            model.parameters(), lr=0.05, **SETTINGS[name], **({form: True} if form != "plain" else {})
        )

    recordings = {"RAdam": 3, "ASGD": 4 if form == "plain" else 3}.get(name, 2)  # their rules change with the step
    follows_eager(lambda compile: train(compile, make, between=decay), recordings, 8 - recordings, tolerance=1e-6)


def test_muon():
    def make(model):
        return optim.Muon([model[0].weight, model[2].weight], lr=0.01)

    follows_eager(lambda compile: train(compile, make, 5, decay, torch.float32), 2, 3, tolerance=3e-2)  # in bfloat16


@pytest.mark.parametrize("fused", [False, True])
def test_a_tensor_as_the_rate(fused):
    def make(model):
        return optim.Adam(model.parameters(), lr=torch.tensor(0.05), fused=fused)

    follows_eager(lambda compile: train(compile, make, 5, decay), 2, 3, tolerance=1e-6)


def test_a_rate_from_numpy_and_other_settings_that_change():
    def change(number, model, optimizer):
        optimizer.param_groups[0].update(
            lr=np.cos(number / 9) / 10, weight_decay=0.1 / (number + 2), eps=number / 100 + 0.1
        )

    def make(model):
        return optim.AdamW(model.parameters(), lr=0.05)

    follows_eager(lambda compile: train(compile, make, 6, change), 2, 4)


def test_a_fused_optimizer_on_half_floats():
    def make(model):
        return optim.AdamW(model.parameters(), lr=0.05, fused=True)

    follows_eager(lambda compile: train(compile, make, 4, decay, torch.bfloat16), 2, 2)


SCHEDULERS = {
    "LambdaLR": {"lr_lambda": lambda step: min(step / 3, 1 / math.sqrt(step + 1))},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.9},
    "StepLR": {"step_size": 1},
    "MultiStepLR": {"milestones": [1, 4, 6]},
    "ConstantLR": {"total_iters": 4},
    "LinearLR": {"total_iters": 4},
    "ExponentialLR": {"gamma": 0.8},
    "PolynomialLR": {"total_iters": 5},
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 13},
    "ReduceLROnPlateau": {"patience": 0, "factor": 0.5},
    "SequentialLR": {"milestones": [3]},
    "ChainedScheduler": {},
    "SWALR": {"swa_lr": 0.01, "anneal_epochs": 4},
}


def scheduled(name, optimizer):
    """A function of the loss that advances the scheduler."""
    parts = {}
    if name in ("SequentialLR", "ChainedScheduler"):
        parts["schedulers"] = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.8)]
    kind = getattr(swa_utils if name == "SWALR" else lr_scheduler, name)
    scheduler = kind(optimizer=optimizer, **SCHEDULERS[name], **parts)
    return scheduler.step if name == "ReduceLROnPlateau" else lambda loss: scheduler.step()


def test_every_scheduler_is_covered():
    assert {*lr_scheduler.__all__} - {*SCHEDULERS} == {"LRScheduler"}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_between_steps(name):
    def program(compile):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.05)
        advance, step = scheduled(name, optimizer), compile(plain_step(model, optimizer))
        for _ in range(12):
            advance(step(*batch()).item())
            yield state(model, optimizer)

    recordings = 3 if name in ("ConstantLR", "ReduceLROnPlateau") else 2  # their rate first changes later
    follows_eager(program, recordings, 12 - recordings)


@pytest.mark.parametrize(
    ("name", "recordings"), [("LambdaLR", 2), ("OneCycleLR", 3), ("MultiStepLR", 4), ("SequentialLR", 5)]
)
def test_scheduler_inside_the_step(name, recordings):
    """Each branch that the scheduler's own code takes is one more recording."""

    def program(compile):
        model = network()
        optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        advance, plain = scheduled(name, optimizer), plain_step(model, optimizer)
        step = compile(lambda x, y: advance(plain(x, y).detach()))
        for _ in range(12):
            step(*batch())
            yield state(model, optimizer)

    follows_eager(program, recordings, 12 - recordings)


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            fast, slow = group["betas"]
            for parameter in filter(lambda parameter: parameter.grad is not None, group["params"]):
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                parameter.add_((mean * fast + parameter.grad * (1 - fast)).sign_(), alpha=-group["lr"])
                mean.lerp_(parameter.grad, 1 - slow)


class OldLamb(optim.Optimizer):
    """In the style of early PyTorch: `.data`, a Python step count, and branches on norms."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                kept, grad = self.state[parameter], parameter.grad.data
                if len(kept) == 0:
                    kept["step"], kept["square"] = 0, torch.zeros_like(parameter.data)
                kept["step"] += 1
                kept["square"].mul_(0.9).addcmul_(grad, grad, value=0.1)
                update = grad / (kept["square"].sqrt() / math.sqrt(1 - 0.9 ** kept["step"]) + 1e-6)
                size, length = parameter.data.norm().clamp(0, 10), update.norm()
                kept["trust"] = trust = 1 if size == 0 or length == 0 else size / length
                parameter.data.add_(update, alpha=-group["lr"] * trust)


class Rebinding:
    """No `Optimizer` at all, and each parameter is given new memory at each step."""

    def __init__(self, parameters, lr):
        self.param_groups = [{"params": list(parameters), "lr": lr}]

    def zero_grad(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.detach_().zero_()

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            noise = torch.randn_like(parameter) * 0.01
            parameter.data = parameter.data - self.param_groups[0]["lr"] * parameter.grad + noise

    def state_dict(self):
        return {}


@pytest.mark.parametrize(("kind", "recordings"), [(Lion, 2), (OldLamb, 3), (Rebinding, 2)])
def test_optimizers_that_users_write(kind, recordings):
    def make(model):
        return kind(model.parameters(), 0.05)

    follows_eager(lambda compile: train(compile, make, between=decay), recordings, 8 - recordings)


def test_the_step_alone_notices_missing_gradients():
    def program(compile):
        model = network()
        optimizer = optim.Adam(model.parameters(), lr=0.05)
        step = compile(optimizer.step)
        for number in range(9):
            optimizer.zero_grad()
            model(batch()[0]).square().sum().backward()
            if number % 3 == 2:
                model[0].bias.grad = None
            step()
            yield state(model, optimizer)

    follows_eager(program, 3, 6)


def test_a_compiled_step_in_the_place_of_the_method():
    def program(compile):
        model = network()
        optimizer = optim.Adam(model.parameters(), lr=0.05)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.step = compile(optimizer.step)
        for _ in range(5):
            plain_step(model, optimizer)(*batch())
            scheduler.step()
            yield state(model, optimizer)

    follows_eager(program, 2, 3)


def _clear(model, optimizer):
    optimizer.state.clear()


def _load(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    for kept in saved["state"].values():
        kept["step"] += 7
        kept["exp_avg"] *= 3
    optimizer.load_state_dict(saved)


def _add_group(model, optimizer):
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01})


def _freeze(model, optimizer):
    model[0].bias.requires_grad_(False)


def _reload_weights(model, optimizer):
    model.load_state_dict(network().state_dict())


def _change_betas(model, optimizer):
    optimizer.param_groups[0].update(betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1)


@pytest.mark.parametrize(
    ("change", "recordings"),
    [(_clear, 3), (_load, 2), (_add_group, 4), (_freeze, 4), (_reload_weights, 2), (_change_betas, 3)],
)
def test_a_change_between_steps_is_noticed(change, recordings):
    def make(model):
        return optim.Adam(model[0].parameters(), lr=0.05)

    def between(number, model, optimizer):
        if number == 3:
            change(model, optimizer)

    follows_eager(lambda compile: train(compile, make, between=between), recordings, 8 - recordings)


def test_a_closure_that_changes_parameters():
    def program(compile):
        model, (x, y) = network(), batch()
        optimizer = optim.RMSprop(model.parameters(), lr=0.01)

        def closure():
            optimizer.zero_grad()
            with torch.no_grad():
                model[0].weight.clamp_(-0.3, 0.3)
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        step = compile(optimizer.step)
        for _ in range(5):
            yield step(closure), state(model, optimizer)

    follows_eager(program, 2, 3)


def test_hooks_of_the_optimizer_run():
    def program(compile):
        model, seen = network(), []
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: seen.append(model[0].weight.grad.norm()))
        optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.detach().norm()))
        step = compile(plain_step(model, optimizer))
        for _ in range(4):
            yield step(*batch()), seen

    follows_eager(program, 2, 2)


@pytest.mark.parametrize("whole", [True, False])
def test_lbfgs(whole):
    """A short one settles into whole steps. With a line search, it is the closure that is worth compiling."""
    settings = {"max_iter": 1, "history_size": 1} if whole else {"max_iter": 3, "line_search_fn": "strong_wolfe"}

    def program(compile):
        model, (x, y) = network(), batch(20)
        optimizer = optim.LBFGS(model.parameters(), lr=0.3, **settings)

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        step, closure = (compile(optimizer.step), closure) if whole else (optimizer.step, compile(closure))
        for _ in range(7):
            yield step(closure), state(model, optimizer)

    follows_eager(program, 3 if whole else 2, 3, tolerance=1e-6)


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.SGD])
def test_sparse_gradients(kind):
    def program(compile):
        table, head = nn.Embedding(9, 5, sparse=True).double(), network()
        optimizer = kind(table.parameters(), lr=0.1)
        step = compile(plain_step(nn.Sequential(table, head), optimizer))
        for _ in range(6):
            yield step(torch.randint(9, (6,)), batch()[1]), table.weight, table.weight.grad.to_dense()
            yield table.weight.grad.layout

    follows_eager(program, None, 2, breaks=["sparse"])
