"""A whole training step is one compiled call, and leaves what eager leaves."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.capture.autograd.programs import batch, follows_eager, gradients, network, plain_step, state


def steps_of(make, count=5, middle=tuple, dtype=torch.float64, **settings):
    """The program that runs `make(model, optimizer)` on new batches."""

    def program(compile):
        model = network(*middle(), dtype=dtype)
        optimizer = optim.SGD(model.parameters(), **({"lr": 0.1, "momentum": 0.9} | settings))
        step = compile(make(model, optimizer))
        for _ in range(count):
            yield step(*batch(dtype=dtype)), state(model, optimizer)

    return program


def with_loss(loss_of, before_update=lambda model: None):
    def make(model, optimizer):
        def step(x, y):
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            seen = before_update(model)
            optimizer.step()
            return loss, seen

        return step

    return make


def entropy(model, x, y):
    return F.cross_entropy(model(x), y)


CLIPPING = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.3),
    "checked": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.3, math.inf, True, foreach=True),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.05),
}


@pytest.mark.parametrize("how", CLIPPING)
def test_clipping(how):
    follows_eager(steps_of(with_loss(entropy, CLIPPING[how])), 2, 3)


def test_dropout_and_batch_statistics():
    def middle():
        return nn.BatchNorm1d(7), nn.Dropout(0.3), nn.BatchNorm1d(7, momentum=None)

    follows_eager(steps_of(with_loss(entropy), middle=middle), 2, 3, tolerance=1e-6)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_over_calls(set_to_none):
    def program(compile):
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.05)

        @compile
        def step(x, y, number):
            (entropy(model, x, y) / 3).backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none)

        for number in range(12):
            yield step(*batch(), number), state(model, optimizer)

    follows_eager(program, 5 if set_to_none else 4, 7)


def test_accumulation_within_a_call():
    def make(model, optimizer):
        def step(x, y):
            optimizer.zero_grad()
            total = 0.0
            for part in zip(x.chunk(3), y.chunk(3)):
                loss = entropy(model, *part)
                loss.backward()
                total += loss.item()
            optimizer.step()
            return total

        return step

    follows_eager(steps_of(make), 2, 3)


@pytest.mark.parametrize("how", ["by hand", "ema", "swa"])
def test_an_average_of_the_weights(how):
    def make(model, optimizer):
        rule = swa_utils.get_ema_multi_avg_fn(0.9) if how == "ema" else None
        average = copy.deepcopy(model) if how == "by hand" else swa_utils.AveragedModel(model, multi_avg_fn=rule)
        plain = plain_step(model, optimizer)

        def step(x, y):
            plain(x, y)
            if how != "by hand":
                average.update_parameters(model)
            else:
                for mean, value in zip(average.state_dict().values(), model.state_dict().values()):
                    mean.copy_(0.9 * mean + 0.1 * value)
            return [*average.parameters(), *average.buffers()]

        return step

    follows_eager(steps_of(make, middle=lambda: [nn.BatchNorm1d(7)]), 2, 3, tolerance=1e-6)


@pytest.mark.parametrize("penalty", [False, True])
def test_a_gan(penalty):
    def program(compile):
        maker = nn.Sequential(nn.Linear(2, 5), nn.LeakyReLU(0.2), nn.Linear(5, 5)).double()
        critic = network(nn.LayerNorm(7), nn.GELU())
        making, judging = optim.Adam(maker.parameters(), 0.01), optim.RMSprop(critic.parameters(), 0.01)

        @compile
        def step(real):
            fake = maker(torch.randn(len(real), 2, dtype=real.dtype))
            judging.zero_grad()
            loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
            if penalty:
                mixed = torch.lerp(real, fake.detach(), torch.rand(len(real), 1, dtype=real.dtype)).requires_grad_()
                scores = critic(mixed)
                (slope,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
                loss = loss + 10 * (slope.norm(dim=1) - 1).square().mean()
            loss.backward()
            judging.step()
            making.zero_grad()
            critic.requires_grad_(False)
            fooled = F.softplus(-critic(fake)).mean()
            fooled.backward()
            critic.requires_grad_(True)
            making.step()
            return loss, fooled

        for _ in range(5):
            yield step(batch()[0]), state(maker, making), state(critic, judging)

    follows_eager(program, 2, 3, tolerance=1e-8)


def test_a_loss_on_second_derivatives():
    def residual(model, x, y):
        x.requires_grad_()
        value = model(x)[:, 0]
        (slope,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (slope[:, 1] + value * slope[:, 0] - 0.1 * curvature[:, 0]).square().mean()

    follows_eager(steps_of(with_loss(residual)), 2, 3)


def test_learning_through_an_inner_update():
    def adapted(model, x, y):
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(entropy(model, x[:3], y[:3]), weights.values(), create_graph=True)
        weights = {name: weight - 0.3 * slope for (name, weight), slope in zip(weights.items(), slopes)}
        return F.cross_entropy(torch.func.functional_call(model, weights, x[3:]), y[3:])

    follows_eager(steps_of(with_loss(adapted)), 2, 3)


def test_a_step_is_skipped_when_the_loss_is_not_finite():
    def program(compile):
        model = network(nn.Dropout(0.2))
        optimizer = optim.Adam(model.parameters(), 0.05)

        @compile
        def step(x, y):
            optimizer.zero_grad()
            loss = entropy(model, x, y)
            loss.backward()
            if not torch.isfinite(loss):
                return None
            optimizer.step()
            return loss

        for number in range(9):
            x, y = batch()
            x[0, 0] = math.nan if number in (3, 6, 7) else 1
            yield step(x, y), state(model, optimizer)

    follows_eager(program, 3, 6)


def test_a_bad_label_raises_and_changes_no_weight():
    def program(compile):
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.05)
        step = compile(plain_step(model, optimizer))
        for _ in range(2):
            for _ in range(3):
                step(*batch())
            with pytest.raises(IndexError):
                step(batch()[0], torch.full((6,), 3))
            yield state(model, optimizer)

    follows_eager(program, 3, 3)


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_loss_scaling(form):
    def program(compile):
        model = network(dtype=torch.float32)
        optimizer = optim.AdamW(model.parameters(), 0.01, **{form: True})
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)

        @compile
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(entropy(model, x, y)).backward()
            if form == "foreach":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

        for number in range(10):
            x, y = batch(dtype=torch.float32)
            x[0, 0] = math.inf if number in (4, 6) else 1
            step(x, y)
            yield dict(model.state_dict()), optimizer.state_dict(), scaler.state_dict()

    follows_eager(program, 3 if form == "foreach" else 2, 7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def mixed(model, x, y):
        with torch.autocast("cpu", dtype):
            return entropy(model, x, y) + model(x).square().mean()

    follows_eager(steps_of(with_loss(mixed), dtype=torch.float32), 2, 3, tolerance=5e-2)


def test_autocast_casts_a_weight_again_after_its_update():
    def make(model, optimizer):
        def step(x, y):
            for _ in range(2):
                optimizer.zero_grad()
                with torch.autocast("cpu"):
                    loss = entropy(model, x, y)
                loss.backward()
                optimizer.step()
            return loss

        return step

    follows_eager(steps_of(make, 3, dtype=torch.float32, lr=1.0), 2, 1, tolerance=5e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_step(reentrant):
    def saving(model, x, y):
        hidden = checkpoint(model[1:3], model[0](x), use_reentrant=reentrant)
        return F.cross_entropy(checkpoint_sequential(model[3:], 2, hidden, use_reentrant=reentrant), y)

    def middle():
        return nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 7), nn.Dropout(0.2)

    follows_eager(steps_of(with_loss(saving), middle=middle), 2, 3, tolerance=1e-6)


def test_hooks_on_parameters_run_inside_a_step():
    def program(compile):
        model, norms = network(), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        model[0].weight.register_hook(lambda grad: norms.append(grad.norm()))
        step = compile(plain_step(model, optimizer))
        for number in range(9):
            if number == 3:
                handle = model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            if number == 6:
                handle.remove()
            yield step(*batch()), state(model, optimizer), norms

    follows_eager(program, 3, 6)


def test_an_optimizer_inside_the_backward_pass():
    def program(compile):
        model = network()
        optimizers = {parameter: optim.Adam([parameter], 0.05) for parameter in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        step = compile(lambda x, y: entropy(model, x, y).backward())
        for _ in range(5):
            yield step(*batch()), state(model, *optimizers.values())

    follows_eager(program, 2, 3)


def test_hooks_made_inside_a_step():
    def make(model, optimizer):
        seen = []

        def step(x, y):
            optimizer.zero_grad()
            hidden = model[0](x)
            hidden.retain_grad()
            handle = hidden.register_hook(lambda grad: seen.append(grad.sum()) or -grad)
            loss = F.cross_entropy(model[1:](hidden), y)
            loss.backward(retain_graph=True)
            handle.remove()
            (loss * 3).backward()
            optimizer.step()
            return hidden.grad, seen

        return step

    follows_eager(steps_of(make), 2, 3)


def test_backward_to_chosen_inputs():
    def make(model, optimizer):
        def step(x, y):
            optimizer.zero_grad()
            entropy(model, x.requires_grad_(), y).backward(inputs=[x, *model[2].parameters()])
            optimizer.step()
            return x.grad

        return step

    follows_eager(steps_of(make), 2, 3)


@pytest.mark.parametrize("how", ["tied", "weight norm", "spectral norm", "pruned"])
def test_shared_and_derived_weights(how):
    def middle():
        first, second = nn.Linear(7, 7), nn.Linear(7, 7)
        if how == "tied":
            second.weight = first.weight
        elif how == "pruned":
            from torch.nn.utils import prune

            prune.l1_unstructured(first.double(), "weight", 0.5)
        else:
            getattr(nn.utils.parametrizations, how.replace(" ", "_"))(first)
        return first, nn.ReLU(inplace=True), second

    follows_eager(steps_of(with_loss(entropy), middle=middle), 2, 3)


def test_a_checkpoint_moves_both_ways():
    def program(compile):
        saved = None
        for compiled in (False, True, False):
            model = network(nn.BatchNorm1d(7))
            optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
            if saved:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            step = compile(plain_step(model, optimizer)) if compiled else plain_step(model, optimizer)
            for _ in range(3):
                yield step(*batch())
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    follows_eager(program, 2, 1)


def test_batches_of_varying_size():
    def program(compile):
        layers = [nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
        model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Flatten(), nn.Linear(36, 3))
        optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)
        step = compile(plain_step(model, optimizer))
        for size in (8, 5, 7, 2, 9, 17, 3):
            yield step(torch.randn(size, 2, 6, 6), torch.randint(3, (size,))), state(model, optimizer)

    follows_eager(program, 2, 5)


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11)
        if kind == "attention":
            self.mixer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        else:
            self.mixer = getattr(nn, kind)(8, 8, batch_first=True)

    def forward(self, tokens):
        if isinstance(self.mixer, nn.RNNBase):
            return self.head(self.mixer(self.table(tokens))[0]).transpose(1, 2)
        return self.head(self.mixer(self.table(tokens), src_key_padding_mask=tokens == 0)).transpose(1, 2)


@pytest.mark.parametrize("kind", ["attention", "LSTM"])
def test_sequences_of_varying_length(kind):
    def program(compile):
        model = Tagger(kind)
        optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)
        step = compile(plain_step(model, optimizer))
        for shape in ((4, 6), (3, 9), (5, 4), (2, 17), (7, 7)):
            tokens = torch.randint(1, 11, shape)
            tokens[0, -1] = 0
            yield step(tokens, tokens.roll(1, 1)), state(model, optimizer)

    follows_eager(program, 2, 3)


def test_a_hidden_state_carried_between_steps():
    def program(compile):
        cell, carried = nn.GRUCell(5, 4).double(), {"hidden": torch.zeros(6, 4, dtype=torch.float64)}

        @compile
        def step(x):
            hidden = carried["hidden"].detach()
            for _ in range(3):
                hidden = cell(x, hidden)
            hidden.square().sum().backward()
            carried["hidden"] = hidden

        for _ in range(5):
            yield step(batch()[0]), carried, gradients(cell)

    follows_eager(program, 2, 3)
