"""Rolled loops with generators, lists of dicts, custom backward methods and growing tensors, and under transforms."""

import pytest
import torch
from torch.func import grad_and_value, vmap
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import drypoint
from drypoint import Dim
from tests.capture.loops.test_rolling import arguments, name, with_gradients
from tests.exporting.support import count
from tests.helpers import assert_native, assert_same
from tests.jit.scenarios import compare, like_eager


def generators(x, w):
    def states(h, scale=0.5):
        for row in x:
            h = (h @ w + row * scale).tanh()
            yield h

    total = sum((x[t] @ w).square() for t in range(len(x)))
    return torch.stack(list(states(x[0]))) * total + torch.stack(tuple(map(lambda a, b: a * b, x, x.flip(0))))


def columns(x, w):
    h, steps = x[0], [(x[0], x[0].sum())]
    for row in x:
        h = (h @ w + row).tanh()
        steps.append((h, h.sum()))
    states, sums = map(torch.stack, zip(*steps))
    best, _ = zip(*((row @ w).max(0) for row in x))
    return states.mean(0) * sums.sum() + torch.stack(best).sum(0)


def dicts(x, w):
    h, log = x[0], []
    for row in x:
        h = (h @ w + row).tanh()
        log.append({"state": h, "energy": h.square().sum()})
    return sum(torch.stack([entry[key] for entry in log]).mean() for key in log[0])


class Spike(torch.autograd.Function):
    slope = 10

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + Spike.slope * ctx.saved_tensors[0].abs()) ** 2


def spiking(x, w, fire=Spike.apply):
    v, spikes = torch.zeros(3, 4), []
    for row in x:
        v = 0.9 * v + row @ w
        spikes.append(fire(v - 1))
        v = v - spikes[-1]
    return torch.stack(spikes), v


def checkpointed_turns(x, w):
    h = x[0]
    for row in x:
        h = checkpoint(lambda h, row: functional.dropout(h @ w + row).tanh(), h, row, use_reentrant=False)
    return h


def normalised_states(x, w):
    h, states = x[0], []
    for row in x.unbind():
        h = h @ w + row
        states.append(h := h / h.norm())
    return states[-1]


def under_vmap(x, w):
    def run(x):
        h, total, states = torch.zeros(4), x[0].detach() * 0, []
        for t, row in enumerate(x.unbind(0)):
            h = (w @ h + row * x[t]).tanh() + 0.01 * torch.randn(4)
            total += h.detach()
            states.append(h)
        return torch.stack(states, 1), total

    return vmap(run, 1, randomness="different")(x)


def over_lengths(function, run, lengths=(4, 5, 7, 6)):
    def scenario(wrap):
        fast = wrap(function)
        for length in lengths:
            yield run(fast, *arguments(length, run is with_gradients))

    return scenario


def plainly(function, *args):
    return function(*args)


@pytest.mark.parametrize(
    "program", [generators, columns, dicts, spiking, checkpointed_turns, normalised_states, under_vmap], ids=name
)
def test_one_recording_and_its_gradient_serve_every_length(program):
    compare(over_lengths(program, with_gradients), recordings=2)


@pytest.mark.parametrize("program", [generators, columns, dicts], ids=name)
def test_an_export_serves_every_length(program):
    exported = drypoint.export(program, tuple(arguments(7)), dynamic_shapes=({0: Dim("n", min=2)}, None))
    assert_same(exported.module()(*arguments(12)), program(*arguments(12)))


def under_grad(x, w):
    def loss(weights, x, unused):
        h = x[0]
        for row in x:
            h = (h @ weights["w"] + row).tanh()
        return h.square().sum(), {"state": h}

    return grad_and_value(loss, (0, 2), has_aux=True)({"w": w}, x, w + 1)


def test_a_loop_under_grad_is_rolled_unless_the_gradient_needs_a_history():
    compare(over_lengths(under_grad, plainly), recordings=2)
    compare(over_lengths(under_grad, with_gradients, (3, 4, 4)))


def test_a_list_is_returned_with_tensors_of_their_own():
    def history(x, w):
        h, log = x[0], ["start"]
        for t, row in enumerate(x):
            h = (h @ w + row).tanh()
            log.append((t, {"best": h.argmax().item(), "state": h.T * 2}))
        return log

    fast = drypoint.compile(history, fullgraph=True)
    for length in (4, 5, 7):
        assert_same(log := fast(*arguments(length)), history(*arguments(length)))
    assert_native(fast)
    assert len({entry["state"].untyped_storage().data_ptr() for _, entry in log[1:]}) == 7


def changes_a_dict_afterwards(x, w):
    log = [{"state": row @ w} for row in x]
    log[-1]["state"] = x[0]
    return torch.stack([entry["state"] for entry in log])


def appends_one_dict(x, w):
    entry, log = {"state": x[0]}, []
    for row in x:
        entry["state"] = row @ w
        log.append(entry)
    return torch.stack([entry["state"] for entry in log])


class Clipped(Spike):
    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


def clips_its_gradients(x, w):
    return spiking(x, w, Clipped.apply)


def checkpoints_its_state(x, w):
    state = [x[0] * 1]
    for row in x:
        state = [checkpoint(lambda state, row: (state[0] @ w + row).tanh(), state, row, use_reentrant=False)]
    return state[0]


class Decayed(Spike):
    @staticmethod
    def backward(ctx, grad):
        return grad + ctx.saved_tensors[0]


def keeps_only_its_last_turn(x, w):
    for row in x:
        h = Decayed.apply(row @ w)
    return h


def drops_its_first_turn(x, w):
    return torch.stack([Decayed.apply(row @ w) for row in x][1:])


def drops_a_root_of_zero(x, w):
    return torch.stack([((row @ w).square() * t).sqrt() for t, row in enumerate(x)][1:])


def asks_for_its_last_item(x, w):
    h, states = x[0], []
    for row in x:
        states.append(h := h @ w + row)
    return h * (states[-1] is h)


def picks_an_item_twice(x, w):
    pairs = [(row, row @ w) for row in x]
    return pairs[-1][1] * (pairs[-1] is pairs[-1])


def passes_over_a_root_of_zero(x, w):
    total = x[0] @ w
    for t, root in enumerate([((row @ w).square() * t).sqrt() for t, row in enumerate(x)]):
        total = total + root if t else total
    return total


def asks_what_its_iterator_is(x, w):
    rows = map(torch.sin, x)
    return sum(rows) @ w * isinstance(rows, list | map)


OBSTACLES = {
    passes_over_a_root_of_zero: "may be infinite",
    asks_what_its_iterator_is: "the class of",
    keeps_only_its_last_turn: "not linear",
    drops_its_first_turn: "not linear",
    drops_a_root_of_zero: "may be infinite",
    asks_for_its_last_item: "which object",
    picks_an_item_twice: "which object",
    changes_a_dict_afterwards: "changing a dict",
    appends_one_dict: "something else holds",
    clips_its_gradients: "not linear",
    checkpoints_its_state: "an object of the loop's",
}


@pytest.mark.parametrize("program", OBSTACLES, ids=name)
def test_what_would_not_be_exact_is_unrolled(program):
    (report,) = compare(over_lengths(program, with_gradients, (3, 4, 4)))
    assert OBSTACLES[program] in str(report)


def sums_one_tensor(x):
    running = torch.zeros(4)
    return sum(running.add_(row) for row in x), sum(map(running.sub_, x))


def sums_one_list(x):
    def growing(parts):
        for scale in range(3):
            parts.append(x * scale)
            yield parts

    return sum(growing([]), [])  # noqa: RUF017


def sums_without_gradients(x):
    def doubled(weight):
        for row in x:
            product = row * weight
            with torch.no_grad():
                yield product

    return sum(doubled(torch.ones(4, requires_grad=True))).requires_grad, x + 1


def measures_one_tensor(x):
    running, norms = torch.zeros(4), []
    max((running.add_(row) for row in x), key=lambda item: norms.append(item.norm()) or 0)
    return norms


def moves_a_clipped_bound(x):
    marks = torch.zeros(9)
    for box in (x * 3).long():
        start = max(box[0], 0)
        box += 1
        marks[start:] += 1
    return marks


@pytest.mark.parametrize("program", [sums_one_tensor, sums_one_list, sums_without_gradients, measures_one_tensor])
@like_eager
def test_an_item_is_used_before_its_generator_goes_on(wrap, program):
    fast = wrap(program)
    for length in (3, 3, 5, 5):
        yield fast(torch.randn(length, 4))


@like_eager
def test_a_clipped_bound_follows_a_write_to_its_tensor(wrap):
    fast = wrap(moves_a_clipped_bound)
    for length in (2, 2, 3, 3):
        yield fast(torch.ones(length, 4))


def test_a_backward_in_a_loop_raises_if_what_it_reads_has_changed_since_the_forward_pass(monkeypatch):
    fast = drypoint.compile(spiking, fullgraph=True)
    spikes, _ = [fast(*arguments(64, True)) for _ in range(2)][-1]
    monkeypatch.setattr(Spike, "slope", 5)
    with pytest.raises(RuntimeError, match=r"Spike\.backward reads something that has changed"):
        spikes.sum().backward()


def test_a_decoder_that_joins_its_tokens_exports_as_a_loop():
    table = torch.rand(12, 4)

    def decode(x, w):
        tokens, keys = torch.zeros(1, dtype=torch.int64), torch.empty(3, 0, 4)
        for t in range(12):
            keys = torch.cat([keys, (x[0] * len(tokens)).sin()[:, None]], 1)
            token = ((keys @ w).softmax(1) * w[tokens] * table[: t + 1]).sum((0, 1)).sin().argmax(0, keepdim=True)
            if token.item() == 2:
                break
            tokens = torch.cat([tokens, token])
        return tokens, keys

    exported, lengths = drypoint.export(decode, tuple(arguments(3))), set()
    for seed in range(24):
        torch.manual_seed(seed)
        given = torch.randn(3, 3, 4), torch.randn(4, 4)
        assert_same(found := exported.module()(*given), decode(*given))
        lengths.add(len(found[0]))
    assert count(exported, "while_loop") == 1 and len(lengths) > 2
