"""Both sides of a branch are recorded as one `cond`, so that independent branches cost a sum and not a product."""

import dataclasses
import random

import pytest
import torch
from torch import nn

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports, count, rows
from tests.helpers import assert_same


def draws(number, *shape):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(*shape, generator=generator),) for _ in range(number)]


def run_beside_eager(function, cases):
    """Every call gives eager's results, with their strides and sharing, and leaves its arguments as eager does."""
    fast = drypoint.compile(function)
    with torch.no_grad():
        for number, (x,) in enumerate(cases):
            outcomes = []
            for each in (fast, function):
                torch.manual_seed(number), random.seed(number)
                result = each(given := x.clone())
                tensors = [given, *(result if type(result) is tuple else [result])]
                places = [t.untyped_storage().data_ptr() for t in tensors if isinstance(t, torch.Tensor) and t.numel()]
                strides = [t.stride() for t in tensors if isinstance(t, torch.Tensor) and 1 < min(t.shape, default=0)]
                outcomes.append((result, given, [*map(places.index, places)], strides, torch.rand(1), random.random()))
            assert_same(*outcomes)
    return drypoint.explain(fast)


def assert_settles(function, cases, recordings=2):
    report = run_beside_eager(function, cases)
    assert report.recordings <= recordings and report.compiled_calls >= len(cases) - recordings, str(report)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: float


def gate(y, flag):
    if flag.item() > 0:
        return Pair(y.sin(), 0.5)
    return Pair(y + 1, 2.0)


def statements(x):
    y, steps = x * 1, 0
    for flag in x[0, :3]:
        if flag > 0:
            y = y * 2
            steps += 1
        elif flag < -0.5 and y.sum() > 0:
            y[1:] -= 1
        else:
            continue
        y = y.cos()
    return y, steps


def expressions(x):
    y = x
    for flag in x[0, :3]:
        pair = gate(y, flag)
        y = torch.add(pair.first, x if bool(flag.abs() > 0.7) else -x, alpha=pair.second)
    return y


def own_objects(x):
    parts, table, total = [], {"sum": x[0]}, x[1]

    def add(y):
        nonlocal total
        total = total + y

    for row in x[:3]:
        is_large = (row.max() > 1).item()
        if is_large:
            parts.append(row * 2)
            add(row)
            seen = True
        else:
            with torch.no_grad():
                parts.append(row.exp())
            table["sum"] = table["sum"] - row
            seen = False
        if seen:
            add(1)
    return torch.stack(parts), table["sum"] * 1, total * 1


def sizes_from_data(x):
    found = []
    for row in x[:3]:
        large = row[row > 0.5]
        if not len(large):
            found.append(row[:1] * 0)
        else:
            if (large <= 0).any():
                raise ValueError("a check of one side")
            found.append(large[large < large.max()] * 2)
    return torch.cat(found)


def noise_and_writes(x):
    for row in x[:4]:
        if row[0] > torch.rand(()) - 0.5:
            row += torch.randn(4)
    return x.sum()


JOINED = [statements, expressions, own_objects, sizes_from_data, noise_and_writes]


@pytest.mark.parametrize("function", JOINED)
def test_independent_branches_settle(function):
    assert_settles(function, draws(14, 4, 4))


@pytest.mark.parametrize("function", JOINED[:-1])
def test_independent_branches_export(function):
    assert_exports(function, *draws(12, 4, 4))


class Gates(nn.Sequential):
    def forward(self, x):
        for layer in self:
            y = layer(x)
            x = y.tanh() if y.sum() > 0 else x - y
        return x


def test_the_program_grows_with_the_number_of_branches():
    torch.manual_seed(0)
    program = assert_exports(Gates(*(nn.Linear(4, 4) for _ in range(24))), *draws(4, 2, 4))
    assert count(program, "cond") == len(program.graph.find("linear")) == 24


def test_independent_branches_on_sizes_export():
    def function(*parts):
        total = parts[0].sum(0)
        for part in parts:
            if len(part) % 2:
                part = torch.cat([part, part[:1]])
            total = total + part.mean(0)
        return total

    cases = [tuple(x for (x,) in rows(*(2 + (number >> bit) % 3 for bit in range(7)))) for number in (0, 45, 90, 127)]
    assert_exports(function, *cases, dynamic_shapes=(tuple({0: Dim(f"n{at}")} for at in range(7)),))


class Experts(nn.Module):
    def __init__(self, visit):
        super().__init__()
        torch.manual_seed(0)
        self.visit, self.router, self.experts = visit, nn.Linear(4, 5), nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        weights, chosen = self.router(x * 4).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        self.visit(
            chosen,
            lambda number, at, slots: out.index_add_(0, at, self.experts[number](x[at]) * weights[at, slots, None]),
        )
        return out


def skipping(chosen, run):
    for number in range(5):
        at, slots = torch.where(chosen == number)
        if at.numel() == 0:
            continue
        run(number, at, slots)


def by_unique(chosen, run):
    for number in chosen.unique().tolist():
        run(number, *torch.where(chosen == number))


def by_nonzero(chosen, run):
    mask = nn.functional.one_hot(chosen, 6).permute(2, 0, 1)
    hit = (mask.sum((1, 2)) > 0).nonzero()
    for number in hit:
        if number[0] != 5:
            run(number[0], *torch.where(mask[number[0]]))


@pytest.mark.parametrize("visit", [skipping, by_unique, by_nonzero])
def test_a_mixture_of_experts(visit):
    model = Experts(visit)
    assert_settles(model, draws(12, 2, 4))
    assert_exports(model, *draws(2, 9, 4), *draws(5, 1, 4), dynamic_shapes=({0: Dim("tokens")},))


def maybe_doubled(x):
    y = x
    for flag in x[0, :2].clone():
        if flag > 0:
            y = y * 2
    return y


def writes_what_may_be_the_input(x):
    return maybe_doubled(x).add_(1).sum()


def reads_what_may_have_been_written(x):
    y = x + 1
    maybe_doubled(y).add_(1)
    return y


def lets_out_what_may_be_one_tensor(x):
    return (y := x + 1), maybe_doubled(y)


def asks_for_identity(x):
    y = x + 1
    return y * (maybe_doubled(y) is y)


def differs_in_strides(x):
    for flag in x[0, :2]:
        x = x.t() * 1 if flag > 0 else x * 1
    return x


def advances_an_iterator(x):
    numbers = iter([2, 3, 5])
    for flag in x[0, :2]:
        if flag > 0:
            x = x * next(numbers)
    return x + next(numbers)


def draws_from_python(x):
    y = x * random.random()
    for flag in x[0, :2]:
        if flag > 0:
            y = y + random.random()
    return y


def needs_a_count(x):
    steps = 0
    for flag in x[0, :2]:
        if flag > 0:
            steps += 1
    return x * [2, 3, 5][steps]


@pytest.mark.parametrize(
    "function",
    [
        maybe_doubled,
        writes_what_may_be_the_input,
        reads_what_may_have_been_written,
        lets_out_what_may_be_one_tensor,
        asks_for_identity,
        differs_in_strides,
        advances_an_iterator,
        draws_from_python,
        needs_a_count,
    ],
)
def test_what_a_cond_cannot_say_stays_exact(function):
    cases = [(x.copysign(torch.tensor([a, b, 1.0])),) for (x,) in draws(2, 3, 3) for a in (1, -1) for b in (1, -1)]
    assert run_beside_eager(function, cases[:1] + cases).compiled_calls


def test_an_export_follows_each_path_where_python_needs_to_know_it():
    def function(x):
        names = ""
        for flag, name in zip(x[0], "abcd"):
            if flag > 0:
                names += name
        return x * sum(map(ord, names))

    assert_exports(function, *draws(8, 2, 4))


def test_gradients_are_eagers():
    torch.manual_seed(0)
    fast = drypoint.compile(model := Gates(nn.Linear(4, 4), nn.Linear(4, 4)))
    for (x,) in draws(4, 2, 4) * 2:
        assert_same(*(torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (fast, model)))
    assert drypoint.explain(fast).compiled_calls


def test_a_side_of_a_cond_may_have_a_size_that_depends_on_data():
    def function(x):
        return drypoint.cond(x.sum() > 0, lambda: x[x > 0], lambda: x[0] * 2).cumsum(0)

    assert_settles(function, draws(6, 3, 4), recordings=1)
    assert_exports(function, *draws(6, 3, 4))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_mixtral_exports_with_nothing_left_to_torch(experts):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts).eval()
    cases = [(torch.randint(30, (1, length)),) for length in (5, 1, 9)]
    assert_exports(lambda ids: model(ids, use_cache=False).logits, *cases, dynamic_shapes=({1: Dim("n", max=32)},))
