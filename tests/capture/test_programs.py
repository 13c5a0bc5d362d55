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


# Programs around a loop that can be rolled. `n` changes from call to call, and `i` counts the turns.
LOOPS = [
    ["for i in range(n):"],
    ["for i in range(n - 1, 0, -1):"],
    ["for i, row in enumerate(steps):", " v = v + row"],
    ["i = 0", "while i < n - 1:", " i += 1"],
    ["i, left = 0, steps.abs().sum()", "while left > 3:", " i, left = (i + 1) % n, left / 2"],
]
TURNS = [
    "{a} = {b} + steps[i]",
    "{a} = {b} * (i % 3) - count",
    "{a} = {b} + table[i - 1]",
    "{a} = steps[i]",
    "{a} = {b} + steps[i] @ weight - weight.t() @ steps[n - 1 - i]",
    "total = total + {a}.t() @ {b} + {c} @ weight",
    "kept.append({a} @ weight)",
    "{a} = {b} + {c}[i % 3]",
    "{a} = kept[-1] - {b}",
    "{a}, held['a'] = held['a'], {b}",
    "table[i] = {a}",
    "table[i]{part}.add_({number})",
    "kept.append({a})",
    "kept.append({a} - {b})",
    "count += 2",
    "count = (count * 3 + i) % 5",
]
BRANCHES = ["if i % 2:", "if i == 0:", "if {a}.sum() > 0:", "for j in range(i):", "for j in range(n):"]
EXITS = ["if {a}[0, 0] > 2: break", "if {a}[1, 0] > 0: continue", "if {a}[0, 1] < -2: return {b}, count"]
ENDS = ["x, y, u, v", "u * 1, v * total, count", "u, torch.stack(kept), table", "held['a'] + v, sum(kept), kept[-1]"]


def loop_program(seed):
    rng = random.Random(seed)
    values, changes = ([text for text in table if "state" not in text] for table in (VALUES, CHANGES))

    def lines(count, indent):
        for _ in range(count):
            kind = rng.choices([VIEWS, values, changes, TURNS, BRANCHES, EXITS], [1, 4, 2, 7, 1.5 * (indent < 3), 1])[0]
            text = "{d} = ({text}) % 5" if kind is values else "{d} = {text}" if kind is VIEWS else "{text}"
            names = {name: rng.choice("xyuuvv") for name in "abcd"}
            numbers = {"axis": rng.randint(0, 1), "number": rng.randint(-3, 3), "part": rng.choice(PARTS)}
            yield " " * indent + text.replace("{text}", rng.choice(kind)).format(**names, **numbers)
            if kind is BRANCHES:
                yield from lines(1, indent + 1)

    start = "u, v, table, count, kept, held = x * 2, y + 1, steps * 2, 0, [x - 1], {'a': x + y}"
    start += "; weight, total = x - y, y * 0"
    loop = [f" {line}" for line in (start, *rng.choice(LOOPS))]
    after = [" " + rng.choice(["u.add_(1)", "v[0] = 2", "pass", "pass", "pass"]), f" return {rng.choice(ENDS)}"]
    return "\n".join(["def f(x, y, steps, n):", *loop, *lines(4, 2), *after])


def run_loop(seed):
    """Odd seeds take gradients too."""
    scope, dtype = {"torch": torch}, torch.float64
    exec(source := loop_program(seed).replace(".float()", ".double()"), scope)
    print(source)

    def gradients(results, leaves):
        total = sum(x.sin().sum() for x in results if torch.is_tensor(x))
        return torch.autograd.grad(total, leaves, allow_unused=True)

    def scenario(wrap):
        fast = wrap(scope["f"])
        for n in (4, 6, 5, 7, 5, 6):
            shapes = [(3, 3), (3, 3), (n, 3, 3)]
            leaves = [torch.randint(-2, 4, shape, dtype=dtype, requires_grad=bool(seed % 2)) for shape in shapes]
            results = outcome(fast, *(given := [leaf * 1 for leaf in leaves]), n)
            yield results, given, sharing([*given, *filter(torch.is_tensor, results)])
            if seed % 2:
                found = outcome(gradients, results, leaves)
                yield found[0] if type(found[0]) is type else found

    return compare(scenario, whole=False)[0]


@pytest.mark.filterwarnings("ignore:drypoint")
@pytest.mark.parametrize("first", range(0, int(os.environ.get("DRYPOINT_TEST_PROGRAMS", "10")), 10))
def test_generated_loops(first):
    reports = [run_loop(seed) for seed in range(first, first + 10)]
    assert sum(any("while_loop" in variant.graph for variant in report.variants) for report in reports) >= 3
