"""Branches and loops: written with the control-flow functions, and written in Python."""

import pytest
import torch
from torch import nn

import drypoint
from drypoint.exporting.tracing import explorer
from tests.exporting.support import assert_agrees, assert_exports, count, rows
from tests.helpers import assert_compiles, assert_same
from tests.jit.scenarios import compare, like_eager

ROWS = ({0: drypoint.Dim("rows")},)
SIGNS = [(sign * torch.rand(3, 4),) for sign in (1, -1, 5, -5)]
LAYER = nn.Linear(4, 4)


def branching(x, cond=drypoint.cond):
    def inner(y):
        return cond(y.max() > 1, lambda z: {"y": z.sin()}, lambda z: {"y": LAYER(z) + x}, (y,))

    return cond(x.sum() > 0, inner, lambda y: {"y": y.abs().add_(1)}, (x,))["y"]


def looping(x, while_loop=drypoint.while_loop):
    return while_loop(lambda n, y: y.abs().sum() < 100, lambda n, y: (n + 1, y * 2 + x), (torch.tensor(0), x))


def mapping(x):
    return drypoint.map(lambda row, gain: (LAYER(row) * gain, row.sum()), x, x.mean())


CONTROL = {
    "cond": branching,
    "torch.cond": lambda x: branching(x, torch.cond),
    "while_loop": looping,
    "torch.while_loop": lambda x: looping(x, torch.while_loop),
    "map": mapping,
    "counting loop": lambda x: drypoint.while_loop(lambda i, y: i < len(x), lambda i, y: (i + 1, y + x[i]), (0, x[0])),
    "cond that writes": lambda x: drypoint.cond(x.sum() > 0, lambda: x[0].add_(1)[:2], lambda: x[0] * 2),
    "cond on a size": lambda x: drypoint.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,)),
}


@pytest.mark.parametrize("name", CONTROL)
def test_control_flow_exports(name):
    eager = CONTROL[name.removeprefix("torch.")]
    program = drypoint.export(CONTROL[name], SIGNS[0], dynamic_shapes=ROWS)
    assert count(program, "cond") + count(program, "while_loop")
    assert_agrees(program, eager, *SIGNS, *rows(1, 6))


@pytest.mark.parametrize("name", ["cond", "while_loop", "map"])
def test_control_flow_compiles_once(name):
    fast = assert_compiles(CONTROL[name], *SIGNS[0])
    with torch.no_grad():
        assert_same([fast(*case) for case in SIGNS], [CONTROL[name](*case) for case in SIGNS])
    assert drypoint.explain(fast).recordings == 1


def test_the_inputs_of_a_branch_are_named_after_its_operands():
    (node,) = drypoint.export(branching, SIGNS[0]).graph.find("cond")[:1]
    assert {port.value.name for port in node.attrs["then"].inputs} == {"x", "p_LAYER_weight", "p_LAYER_bias"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: drypoint.cond(x.sum() > 0, lambda: x, lambda: (x, x)), "structure"),
        (lambda x: drypoint.cond(x.sum() > 0, lambda: x, lambda: x.int()), "i32"),
        (lambda x: drypoint.map(lambda row: x.add_(1), x), "from outside"),
        (lambda x: drypoint.while_loop(lambda y: y.sum() > 0, lambda y: (y[1:],), (x,)), r"f32\[2, 4\]"),
    ],
)
def test_control_flow_that_a_graph_cannot_hold(function, message):
    with pytest.raises(drypoint.CaptureError, match=message):
        drypoint.export(function, SIGNS[0])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.small, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.register_buffer("skipped", torch.zeros(()))

    def forward(self, x):
        y = self.first(x)
        if x.sum() > 0:
            y = y.relu() if x.max().item() > 1 else self.small(y)
        else:
            self.skipped += 1
        return self.last(y), self.skipped + 0


def test_a_python_if_on_a_value_becomes_a_cond():
    program = assert_exports(Gated(), *SIGNS, *rows(1, 8), dynamic_shapes=ROWS)
    assert count(program, "cond") == 2 and len(program.graph.find("linear")) == 3


def test_sides_may_differ_in_size_and_in_numbers():
    assert_exports(lambda x: (x[:1], 1) if x.sum() > 0 else (x, 2), *SIGNS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x.sin() if x.sum() > 0 else x.cos())[y > 0.8],
        lambda x: x[x > 0.5].sum() if x.sum() > 0 else x[x < -0.5].exp().sum() * 2,
    ],
)
def test_sizes_that_depend_on_data_beside_a_branch(function):
    assert_exports(function, *SIGNS)


def detect(x):
    found = x[x[:, 0] > 0]
    if not len(found):
        return x.new_zeros(0, 2), x[:0, 0]
    best = found[found[:, 1] > 0.3]
    return best[:, 2:] * 2, torch.cat([best[:, 0], found[:, 0]])


@pytest.mark.parametrize(
    "function",
    [
        detect,
        lambda x: x[:0, 0] if x.sum() > 0 else x[x < -0.5],
        lambda x: (x[x > 0.5] if x.sum() > 0 else x.flatten()[1:]).cumsum(0),
        lambda x: x[x > 0.5] if x.sum() > 0 else x[x < -2] if x.min() < -2 else x[0],
    ],
)
def test_a_size_that_only_one_side_can_work_out(function, tmp_path):
    program = assert_exports(function, *SIGNS, *rows(1, 9), dynamic_shapes=ROWS)
    drypoint.save(program, tmp_path / "model.dry")
    model, as_fx = drypoint.runtime.load(tmp_path / "model.dry"), program.to_fx()
    assert_agrees(drypoint.load(tmp_path / "model.dry"), function, *SIGNS, native=False)
    for (x,) in SIGNS:
        assert_same(as_fx(x), function(x))
        found = model(x.numpy())
        assert_same(tuple(map(torch.tensor, found)) if function is detect else torch.tensor(found), function(x))


def test_only_one_side_needs_a_value_that_a_test_computes_again():
    def function(x):
        total = x.sum()
        if x.sum() > 0:
            return x * total if x.max() > 1 else x
        return -x

    assert_exports(function, *SIGNS)


def test_a_side_that_raises_becomes_an_assertion():
    def function(x):
        if x.min() < 0:
            raise ValueError("negative input")
        return x.sqrt()

    program = assert_exports(function, SIGNS[0])
    with pytest.raises((RuntimeError, ValueError), match="negative input"):
        program.module()(*SIGNS[1])


def raises_on_the_first_path(x):
    y = x.sum(1) if len(x) % 2 else x.mean(1)
    if len(x) > 4:
        y = y * 2
    if x.isnan().any():
        y = y.view(len(x) + 1)
    return y


def has_a_rare_side(x):
    return x + [1, 2][len(x) % 331 == 200]


def reshapes_columns(x):
    columns = (x.t() + 1).sum(1, keepdim=True) + x.t()
    return columns.reshape(len(x), -1)


@pytest.mark.parametrize("function", [raises_on_the_first_path, has_a_rare_side, reshapes_columns])
def test_a_program_serves_all_the_sizes_that_it_claims(function):
    cases = [(torch.randn(*shape),) for shape in ((7, 9), (8, 3), (3, 3), (2, 5), (200, 2))]
    assert_exports(function, *cases, dynamic_shapes=({0: drypoint.Dim("n", min=2), 1: drypoint.Dim("m", min=2)},))


def test_sizes_that_a_branch_has_shown_to_fit_stay_free():
    bias = torch.randn(9)

    def function(x):
        y = x[::4, ::4].t()
        if y.shape[0] == 3 and y.shape[1] == 3:
            return (y.flatten() + bias).sum() * (y.flatten().cos() + bias).sum()
        if len(y) % 2 == 0 and x.sum() != 0:
            return y.view(len(y) // 2, 2, -1).amax(1).sum()
        return y.sum()

    cases = [(torch.rand(*shape),) for shape in ((20, 18), (9, 12), (11, 7), (14, 16))]
    assert_exports(function, *cases, dynamic_shapes=({0: drypoint.Dim("n", min=5), 1: drypoint.Dim("m", min=5)},))


def test_an_export_warns_of_a_side_for_which_it_finds_no_sizes():
    def function(x):
        return x + 1 if x.numel() == 1009 * 1013 else x - 1

    with pytest.warns(UserWarning, match="no sizes with m . n == 1022117 were found"):
        dims = {0: drypoint.Dim("n", min=2), 1: drypoint.Dim("m", min=2)}
        assert_exports(function, *rows(3, 5), dynamic_shapes=(dims,))


def test_a_bounded_loop_with_an_early_exit():
    def function(x):
        for _ in range(6):
            if x.abs().max() > 6:
                break
            x = x * 2
        return x

    assert_exports(function, *SIGNS, (torch.zeros(3, 4),))


def unbounded(x):
    while x.norm() > 1e-3:
        x = torch.cat([x, x[:1]]) / 2
    return x


def many(x):
    names = ""
    for name, flag in zip("abcdef", x.flatten()[:6].unbind()):
        if flag > 0:
            names += name
    return x * len({*names})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unbounded, r"unbounded-loop(.|\n)*the variable x, which goes from(.|\n)*while x.norm\(\) > 1e-3:"),
        (many, r"more than 20 paths(.|\n)*test_control.py:\d+ has names"),
        (lambda x: x if x.sum() > 0 else (x, x), "different structures"),
        (lambda x: x if x.sum() > 0 else x[0], "rank"),
    ],
)
def test_python_control_flow_that_does_not_export(function, message, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_PATHS", 20)
    monkeypatch.setattr(explorer, "_MAX_STEERED", 20)
    with pytest.raises(drypoint.CaptureError, match=message):
        drypoint.export(function, SIGNS[0])


def _halved(y):
    return drypoint.while_loop(lambda y: y.sum() > 1, lambda y: (y / 2,), (y,))[0]


SHARING = {
    "an operand": lambda y: drypoint.cond(y.sum() > 0, lambda y: y, torch.sin, (y,)),
    "a view of one": lambda y: drypoint.cond(y.sum() > 0, lambda: y[1], lambda: y[0] * 2),
    "a loop of no turns": _halved,
    "a loop that swaps": lambda y: drypoint.while_loop(
        lambda n, a, b: n < 1, lambda n, a, b: (n + 1, b, a), (0, -y, y)
    )[1],
}


@pytest.mark.parametrize("name", SHARING)
def test_a_result_shares_memory_as_in_eager(name):
    def f(x):
        y = x * 1
        return SHARING[name](y).add_(1) + y

    def scenario(wrap):
        fast = wrap(f)
        for (x,) in SIGNS * 2:
            yield fast(x)

    compare(scenario)
    with pytest.raises(drypoint.CaptureError, match="may share its memory"):
        drypoint.export(f, SIGNS[0])


@like_eager
def test_a_result_has_eagers_strides_and_kind(wrap):
    @wrap
    def f(x):
        total, _ = drypoint.while_loop(lambda _, n: n < 2, lambda total, n: (total + x.argmax(), n + 1), (0, 0))
        return drypoint.cond(x.sum() > 0, torch.sin, torch.cos, (x.t(),)).stride(), _halved(x.t()).stride(), total

    for (x,) in SIGNS * 2:
        yield f(x)
