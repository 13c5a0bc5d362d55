"""A compiled model inside an eager loop has a compiled backward pass, and autograd treats it as eager code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import drypoint
from tests.capture.autograd.programs import batch, follows_eager, gradients, network, plain_step, state
from tests.helpers import assert_same


def rounds_of(use, middle=tuple, count=3):
    """The program that calls `use(compiled model, input that needs a gradient)`, and shows all gradients."""

    def program(compile):
        model = network(*middle())
        fast = compile(model)
        for _ in range(count):
            x = batch()[0].requires_grad_()
            yield use(fast, x), x.grad, gradients(model), dict(model.state_dict())

    return program


def test_the_backward_pass_runs_no_operator_of_torchs():
    model, x = network(), batch()[0]
    fast = drypoint.compile(model)
    for _ in range(2):
        model.zero_grad()
        result = fast(x)
    tangent = torch.ones_like(result)
    with torch.profiler.profile() as profile:
        result.backward(tangent)
    assert not {"aten::mm", "aten::tanh_backward", "aten::sum", "aten::copy_"} & {x.name for x in profile.events()}
    assert_same([x.grad for x in model.parameters()], [*torch.autograd.grad(model(x).sum(), model.parameters())])


def test_an_eager_loop_with_varying_batches():
    def program(compile):
        model = network(nn.BatchNorm1d(7), nn.Dropout(0.2))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        step = plain_step(compile(model), optimizer)
        for size in (6, 6, 4, 9, 2, 30):
            yield step(*batch(size)), state(model, optimizer)

    follows_eager(program, 2, 4, tolerance=1e-6)


def test_hooks_on_inputs_parameters_and_results():
    def use(fast, x):
        seen = []
        handle = fast[0].weight.register_hook(lambda grad: grad * 3)
        x.register_hook(seen.append)
        result = fast(x)
        result.register_hook(lambda grad: grad - 1)
        result.retain_grad()
        result.square().sum().backward()
        handle.remove()
        return seen, result.grad

    follows_eager(rounds_of(use), 1, 2)


def test_frozen_parameters():
    def program(compile):
        model = network()
        fast = compile(model)
        for frozen in (model[0], model[0], model[2], model[2], model, model):
            model.requires_grad_().zero_grad()
            frozen.requires_grad_(False)
            result = fast(batch()[0])
            if result.requires_grad:
                result.sum().backward()
            yield result, result.requires_grad, gradients(model)

    follows_eager(program, 3, 3)


def test_retain_graph():
    def use(fast, x):
        result = fast(x)
        result.sum().backward(retain_graph=True)
        first = torch.autograd.grad(result.square().sum(), x, retain_graph=True)
        result[0].sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            result.sum().backward()
        return first

    follows_eager(rounds_of(use), 1, 2)


@pytest.mark.parametrize("cause", ["a second time", "modified by an inplace operation"])
def test_a_history_that_cannot_be_followed_raises_for_chosen_inputs_too(cause):
    def f(x, w):
        inner = x * 2
        spent = (inner * w).exp()
        if cause == "a second time":
            spent.sum().backward(inputs=[w])
        else:
            spent.add_(1)
        return inner, spent, spent.sum()

    def program(compile):
        fast, x, w = compile(f), *(torch.randn(3, requires_grad=True) for _ in range(2))
        for _ in range(4):
            w.grad = None
            inner, spent, total = fast(x, w)
            for wanted in (x, w, inner):
                with pytest.raises(RuntimeError, match=cause):
                    torch.autograd.grad(total + wanted.sum(), wanted, retain_graph=True)
            yield spent, torch.autograd.grad(inner.sum(), x)

    follows_eager(program, 1, 3)


SAVED_AND_SHARED = {
    "an input that was written": lambda x, kept: ((kept.add_(1) * x).sum(), kept),
    "a written part of one": lambda x, kept: ((kept[:1].add_(1) * x).sum(), kept),
    "the base of a result": lambda x, kept: ((y := x.exp()).sum(), y.view(-1, 1)),
}


@pytest.mark.parametrize("name", SAVED_AND_SHARED)
def test_a_later_change_to_what_is_saved_is_noticed(name):
    def program(compile):
        fast, x = compile(SAVED_AND_SHARED[name]), torch.randn(3, requires_grad=True)
        for _ in range(3):
            total, shared = fast(x, torch.randn(3))
            yield torch.autograd.grad(total, x, retain_graph=True)
            shared.data.mul_(2)
            yield torch.autograd.grad(total, x, retain_graph=True) if name != "the base of a result" else None
            shared.detach().add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                torch.autograd.grad(total, x)

    follows_eager(program, 1, 2)


def test_a_write_to_no_element_is_a_change_too():
    fast, x = drypoint.compile(lambda kept: kept[:0].zero_().sum()), torch.randn(3, requires_grad=True)
    for kept in (torch.randn(3) for _ in range(3)):
        total = (x * kept).sum()
        fast(kept)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()
    assert drypoint.explain(fast).compiled_calls


def test_several_forwards_before_one_backward():
    def use(fast, x):
        (fast(x) * fast(x * 2) + fast(x.flip(0)).exp()).sum().backward()

    follows_eager(rounds_of(use, lambda: [nn.Dropout(0.3)]), 1, 8)


def test_a_result_that_is_changed_in_place():
    def use(fast, x):
        fast(x).relu_().mul(2).sum().backward()

    follows_eager(rounds_of(use), 1, 2)


def test_a_saved_weight_that_is_changed_raises():
    def use(fast, x):
        result = fast(x)
        with torch.no_grad():
            fast[2].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()

    follows_eager(rounds_of(use), 1, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_compiled_call(reentrant):
    def use(fast, x):
        checkpoint(lambda x: fast(x.sin()).cos(), x, use_reentrant=reentrant).sum().backward()

    follows_eager(rounds_of(use, lambda: [nn.Dropout(0.3)], 4), 2 if reentrant else 1, 4)


def test_a_checkpoint_around_calls_of_several_sizes_recomputes_each_as_it_ran():
    def program(compile):
        model = network(nn.Dropout(0.3))
        fast = compile(model)
        for _ in range(2):
            sum(checkpoint(fast, batch(size)[0], use_reentrant=False).sum() for size in (6, 4, 6, 9)).backward()
            yield gradients(model)

    follows_eager(program, 2, 16)


class Checkpointed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(7, 7), nn.Dropout(0.3), nn.GELU())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_compiled_call(reentrant):
    follows_eager(rounds_of(lambda fast, x: fast(x).sum().backward(), lambda: [Checkpointed(reentrant)]), 1, 2)


def test_saved_tensors_can_be_packed():
    def use(fast, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.numpy(force=True).copy(), torch.from_numpy):
            result = fast(x)
        result.square().sum().backward()

    follows_eager(rounds_of(use), 1, 2)


MIDDLES = {
    "plain": tuple,
    "norms": lambda: [nn.BatchNorm1d(7), nn.SiLU(), nn.LayerNorm(7)],
    "dropout": lambda: [nn.Dropout(0.3), nn.ReLU(inplace=True)],
    "checkpointed": lambda: [Checkpointed(False)],
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_double_backward(middle):
    def use(fast, x):
        (slope,) = torch.autograd.grad(fast(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    follows_eager(rounds_of(use, MIDDLES[middle]), 1, 2, tolerance=1e-6)


def test_jacobians_and_gradcheck():
    def use(fast, x):
        assert torch.autograd.gradcheck(fast, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(fast, x, fast_mode=True)
        functional = torch.autograd.functional
        return functional.jacobian(fast, x, vectorize=True), functional.hessian(lambda x: fast(x).sum(), x)

    follows_eager(rounds_of(use, count=2), None, 4)


def test_a_model_that_takes_gradients_itself():
    def program(compile):
        model = network()

        @compile
        def energy_and_forces(x):
            energy = model(x.requires_grad_()).sum()
            return energy, -torch.autograd.grad(energy, x, create_graph=True)[0]

        for _ in range(3):
            x = batch()[0]
            energy, forces = energy_and_forces(x)
            (energy + forces.square().sum()).backward()
            (slope,) = torch.autograd.grad(energy_and_forces(x)[1].square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield energy, forces, x.grad, gradients(model)

    follows_eager(program, 2, 4)


@pytest.mark.parametrize("depth", [1, 12])
def test_results_that_depend_on_each_other(depth):
    def program(compile):
        layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(depth)).double()

        @compile
        def forward(x):
            hidden = [x.exp()]
            for layer in layers:
                hidden.append(layer(hidden[-1]).tanh() + hidden[-1])
            return hidden[-1].square().mean() + hidden[0].sum(), hidden

        for _ in range(3):
            x, seen = batch()[0].requires_grad_(), []
            loss, hidden = forward(x)
            yield torch.autograd.grad(loss, hidden[-2], retain_graph=True)
            yield torch.autograd.grad(hidden[1].sum(), layers.parameters(), retain_graph=True, allow_unused=True)
            hidden[-1].register_hook(lambda grad, seen=seen: seen.append(grad) or grad * 2)
            hidden[0].retain_grad()
            (loss + hidden[1].sum()).backward()
            yield seen, hidden[0].grad, x.grad, gradients(layers)

    follows_eager(program, 1, 2)


def test_results_that_share_a_trunk():
    def program(compile):
        trunk = nn.Sequential(*[nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(12)]).double()
        heads = nn.ModuleList([network(), network()])

        @compile
        def forward(x):
            features = trunk(x) + x
            logits = heads[0](features)
            return logits.square().mean(), logits, heads[1](features)

        for _ in range(3):
            heads.zero_grad()
            loss, logits, other = forward(batch()[0])
            yield torch.autograd.grad(loss, logits, retain_graph=True)
            logits.register_hook(lambda grad: grad * 5)
            loss.backward(retain_graph=True)
            yield gradients(heads), gradients(trunk)
            (other.sum() + logits.sum() + loss).backward()
            yield gradients(heads), gradients(trunk)

    follows_eager(program, 1, 2)


def test_second_derivatives_through_results_that_share_inner_tensors():
    def program(compile):
        cell = nn.LSTMCell(5, 4).double()
        forward = compile(lambda x: cell(x, cell(x)))
        for _ in range(2):
            x = batch()[0].requires_grad_()
            hidden, memory = forward(x)
            (slope,) = torch.autograd.grad(hidden.sum() + memory.square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            forward(x)[1].sum().backward()
            yield gradients(cell)

    follows_eager(program, 1, 3)


def test_independent_results_have_separate_backward_passes():
    def program(compile):
        actor, critic = network(), network()
        forward = compile(lambda x: (actor(x), critic(x)))
        optimizers = [optim.SGD(model.parameters(), 0.1) for model in (actor, critic)]
        for _ in range(3):
            for result, optimizer in zip(forward(batch()[0]), optimizers):
                result.square().sum().backward()
                optimizer.step()
            yield state(actor), state(critic)

    follows_eager(program, 1, 2)


def test_backward_hooks_of_modules():
    def program(compile):
        model, seen = network(), []
        model[0].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
        fast = compile(model)
        for _ in range(5):
            fast(batch()[0].requires_grad_()).sum().backward()
            yield seen, gradients(model)

    follows_eager(program, None, 2, breaks=["_FunctionBase.name"])


def test_a_hook_inside_reads_its_setting_at_the_backward_pass():
    def program(compile):
        model, settings = network(), {"scale": 1.0}

        @compile
        def forward(x):
            hidden = model[0](x)
            hidden.register_hook(lambda grad: grad * settings["scale"])
            return model[1:](hidden)

        for number in range(5):
            settings["scale"] = 1.0
            result = forward(batch()[0])
            settings["scale"] = number + 2.0
            result.sum().backward()
            yield gradients(model)

    follows_eager(program, 1, 2)


def test_an_input_with_a_history_is_changed_in_place():
    def program(compile):
        model = network()
        head = compile(nn.Sequential(nn.ReLU(inplace=True), model[2]))
        for _ in range(3):
            hidden = model[0](batch()[0])
            (head(hidden).sum() + hidden.square().sum()).backward()
            yield hidden, gradients(model)

    follows_eager(program, 1, 2)


def test_a_backward_pass_inside_reaches_a_history_outside():
    def program(compile):
        model = network()
        finish = compile(lambda hidden, y: F.cross_entropy(model[2](hidden), y).backward())
        for _ in range(5):
            x, y = batch()
            finish(model[0](x), y)
            yield gradients(model)

    follows_eager(program, 3, 2, breaks=["history that began before the call"])


def test_autocast_around_a_compiled_model():
    def program(compile):
        model = network(dtype=torch.float32)
        fast = compile(model)
        for _ in range(3):
            with torch.autocast("cpu"):
                result = fast(batch(dtype=torch.float32)[0])
            result.sum().backward()
            yield result, gradients(model)

    follows_eager(program, 1, 2, tolerance=3e-2)


@pytest.mark.parametrize("place", ["attribute", "class", "item", "cell", "tensor"])
def test_a_custom_backward_follows_a_setting_that_changes(place):
    module, items, cell = nn.Module(), [2.0], 2.0
    module.alpha, module.tensor = 2.0, torch.tensor(2.0)

    class Reverse(torch.autograd.Function):
        scale = 2.0

        @staticmethod
        def forward(ctx, x):
            return x * module.alpha

        @staticmethod
        def backward(ctx, grad):
            return -grad * module.alpha * Reverse.scale * items[0] * cell * module.tensor

    def change(value):
        nonlocal cell
        match place:
            case "attribute":
                module.alpha = value
            case "class":
                Reverse.scale = value
            case "item":
                items[0] = value
            case "cell":
                cell = value
            case "tensor":
                module.tensor = torch.tensor(value)

    fast, x = drypoint.compile(lambda x: Reverse.apply(x), fullgraph=True), torch.ones(3, requires_grad=True)
    for value in (2.0, 2.0, 3.0, 4.0, 5.0):  # a change before the forward pass is followed
        change(value)
        assert_same(torch.autograd.grad(fast(x).sum(), x)[0], torch.full((3,), -16 * value))
    calls, result = drypoint.explain(fast).compiled_calls, fast(x).sum()
    assert drypoint.explain(fast).compiled_calls == calls + 1
    change(6.0)
    assert_same(torch.autograd.grad(result, x)[0], torch.full((3,), -96.0))
