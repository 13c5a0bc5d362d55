"""Seeded small programs of views, mutation, branches and changing Python state, compared with eager."""

import os
import random
import types

import pytest
import torch

from tests.jit.scenarios import compare, outcome

# Every variable is an n-by-n matrix of small whole numbers, so any two combine, and arithmetic is exact.
VIEWS = ["{a}.t()", "{a}.detach()", "{a}.contiguous()", "{a}.flatten().view_as({b})", "{a}[None][0]", "{a}.float()"]
VALUES = [
    "{a} + {b}",
    "{a} * state.gain - {b}",
    "({a} @ {b}) % 7",
    "{a}.clone()",
    "{a}.flip({axis})",
    "{a}.cumsum({axis})",
    "{a} - {b}.amax({axis}, keepdim=True)",
    "torch.where({a} > {b}, {c}, {number})",
    "torch.cat([{a}[1:], {b}[:1]])",
    "{a}[{b}.argmax({axis})]",
    "{a} + {b}[0, 1].item()",
    "{a} + torch.randint_like({b}, 3)",
    "{a} + state.items[-1]",
    "{a} * len(state.table) + state.calls",
]
PARTS = ["", "[0]", "[:, 1]", "[1:, :2]", "[::2]", ".diagonal()", ".t()[-1]", ".flatten()[1::3]"]
CHANGES = [
    "{a}{part}.add_({number})",
    "{a}{part}.copy_({b}{part} * 2)",
    "{a}{part}.zero_()",
    "{a}.clamp_(-5, 5)",
    "{a} -= {b}.clone()",
    "{a}[{b} > 1] = {number}",
    "{a}, {b} = {b}, {a}",
    "state.calls += 1",
    "state.flag = not state.flag",
    "state.kept = {a}",
    "{a} = state.kept",
    "state.items[-1] = {a}.sum() % 5",
    "state.table['{a}'] = {b}",
    "{a} = state.table.pop('{b}', {c})",
]
HEADS = ["if state.flag:", "if {a}.sum() > 0:", "if state.gain > 1:", "if {a} is state.kept:", "for _ in range(2):"]


def statements(rng, count, indent):
    for _ in range(count):
        kind = rng.choices([VIEWS, VALUES, CHANGES, HEADS], [2, 4, 5, 2 * (indent < 3)])[0]
        text = (rng.choice("xyuv") + " = ") * (kind in (VIEWS, VALUES)) + rng.choice(kind)
        names = {name: rng.choice("xyuv") for name in "abc"}
        yield " " * indent + text.format(
            **names, axis=rng.randint(0, 1), number=rng.randint(-3, 3), part=rng.choice(PARTS)
        )
        if kind is HEADS:
            yield from statements(rng, rng.randint(1, 2), indent + 1)


def program(seed):
    body = statements(random.Random(seed), 9, 1)
    return "\n".join(["def f(x, y, state):", " u, v = x * 2, state.kept", *body, " return x, y, u, v"])


def sharing(tensors):
    """For each tensor: the first that has its memory, the first that it is, and its place in that memory."""
    memory, identities = [x.untyped_storage().data_ptr() for x in tensors], list(map(id, tensors))
    return [
        (memory.index(at), identities.index(id(x)), x.stride(), x.storage_offset()) for x, at in zip(tensors, memory)
    ]


def run(seed):
    scope = {"torch": torch}
    exec(source := program(seed), scope)
    print(source)

    def scenario(wrap):
        fast, rng = wrap(scope["f"]), random.Random(seed)
        state = types.SimpleNamespace(gain=2, calls=0, flag=True, kept=None, items=[1], table={})
        for call in range(10):
            if call % 5 == 0:
                size, state.table, relation = rng.choice([3, 3, 5]), {}, rng.choice([0, 0, 0, 1, 2, 3])
            x, y, state.kept = (torch.randint(-2, 4, (size, size)).float() for _ in range(3))
            y = [y, y.t(), x, x.t()][relation]
            state.gain = rng.choice([state.gain] * 5 + [1, 3.0])
            given, results = [x, y, state.kept], outcome(fast, x, y, state)
            yield results, given, vars(state), sharing([*given, *filter(torch.is_tensor, results), state.kept])

    return compare(scenario, whole=False, tolerance=1e-6)[0]


@pytest.mark.filterwarnings("ignore:drypoint")
@pytest.mark.parametrize("first", range(0, int(os.environ.get("DRYPOINT_TEST_PROGRAMS", "40")), 10))
def test_generated_programs(first):
    reports = [run(seed) for seed in range(first, first + 10)]
    assert sum(report.compiled_calls for report in reports) >= 25
