"""Symbolic sizes: declared, restricted by the code, branched on, and dependent on data."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_agrees, assert_exports, count, rows

ROWS = {"x": {0: Dim("rows")}}


@pytest.mark.parametrize("example", [1, 4])
def test_size_one_is_not_special(example):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Unflatten(1, (2, 3)), nn.Softmax(-1), nn.Flatten())
    program = assert_exports(model, *rows(example, 1, 7), dynamic_shapes=({0: Dim("batch", max=9)},))
    assert program.range_constraints == {"batch": (1, 9)} and not count(program, "cond")
    with pytest.raises(drypoint.InputError, match=r"shape\[0\]: expected batch with 1 <= batch <= 9, but got 10"):
        program.module()(torch.ones(10, 4))


@pytest.mark.parametrize("make", [Dim, torch.export.Dim])
def test_derived_dims(make):
    def function(x, y):
        return x + y[1::2]

    half, cases = make("half", max=50), [(torch.randn(n), torch.randn(2 * n + 1)) for n in (3, 1, 20)]
    program = assert_exports(function, *cases, dynamic_shapes=[[half], {0: 2 * half + 1}])
    with pytest.raises(drypoint.InputError, match=r"y.shape\[0\]: expected 7"):
        program.module()(torch.ones(3), torch.ones(8))


def padded(x, length):
    return nn.functional.pad(x, (0, 0, 0, length - len(x))).view(-1, 3, 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: padded(x, math.ceil(len(x) / 3) * 3),
        lambda x: padded(x, int(np.ceil(float(len(x)) / 3.0)) * 3) / np.sqrt(len(x)),
        lambda x: x[: int(len(x) * 0.75)],
        lambda x: x[: round(len(x) / 2)],
        lambda x: x.view(int(np.prod(x.shape))),
        lambda x: x.sum() + torch.arange(math.floor((len(x) + 2 - 3) / 7 + 1)),
        lambda x: x * int((5 - len(x)) / 3),
        lambda x: x * math.floor(len(x) / 49 * 49) * int(len(x) * 0.29),  # rounded twice, so no fraction will do
        lambda x: x * torch.linspace(-1, 1, len(x))[:, None],
        lambda x: nn.functional.one_hot(x.argmax(0), len(x)),
    ],
)
def test_sizes_that_pass_through_floats_or_plain_integers(function):
    assert_exports(function, *rows(9, 1, 2, 3, 4, 8, 12, 27, 100), dynamic_shapes=ROWS)


@pytest.mark.parametrize("example", [1, 6])
def test_padding_to_a_multiple_needs_no_branch(example):
    cases = rows(example, 1, 2, 3, 4, 7)
    assert not count(assert_exports(lambda x: padded(x, len(x) + -len(x) % 3), *cases, dynamic_shapes=ROWS), "cond")


@pytest.mark.parametrize("size", [Dim("rows", min=2), 2 * Dim("half", min=1)])
def test_a_symbolic_axis_is_cut_in_two(size):
    assert_exports(lambda x: x.chunk(2), *rows(6, 2, 14), dynamic_shapes=({0: size},))


@pytest.mark.parametrize("kind", [Dim, torch.export.Dim])
def test_automatic_dims_take_what_the_code_allows(kind):
    table = torch.randn(16, 4)

    def function(x, y):
        return x + y + table[: x.shape[0]]

    cases = [(torch.randn(n, 4), torch.randn(n, 4)) for n in (5, 1, 16)]
    program = assert_exports(function, *cases, dynamic_shapes=[[kind.DYNAMIC, kind.AUTO], [kind.AUTO, kind.STATIC]])
    assert [*program.range_constraints.values()] == [(1, 16)]


def test_an_int_may_be_dynamic():
    cases = [(torch.randn(3), n) for n in (4, 1, 9)]
    assert_exports(lambda x, n: x.repeat(n) * n / math.sqrt(n), *cases, dynamic_shapes={"n": Dim.DYNAMIC})


def too_long(x):
    if x.shape[0] > 10:
        raise ValueError("too long")
    return x


@pytest.mark.parametrize(
    ("function", "declaration"),
    [
        (lambda x: x + torch.ones(32, 4)[: len(x)], r'Dim\("rows", max=32\)'),
        (lambda x: x.unfold(0, 3, 1), r'Dim\("rows", min=3\)'),
        (too_long, r'Dim\("rows", max=10\)'),
        (lambda x: x.view(-1, 2, 4), r'2 \* Dim\("rows'),
        (lambda x: x + torch.ones(6, 4), r"Dim.STATIC"),
        (lambda x: sum([x] * len(x)), r"Dim.STATIC"),
        (lambda x: x.squeeze(), r'rank(.|\n)*Dim\("rows", min=2\)'),
    ],
)
def test_a_restriction_gives_the_line_and_a_declaration(function, declaration):
    with pytest.raises(drypoint.ConstraintError, match=declaration) as raised:
        drypoint.export(function, *rows(6), dynamic_shapes=ROWS)
    assert "test_shapes.py:" in str(raised.value)
    assert_exports(function, *rows(6), dynamic_shapes={"x": {0: Dim.AUTO}})


def test_dims_that_must_be_equal():
    with pytest.raises(drypoint.ConstraintError, match=r"b = a"):
        drypoint.export(lambda x, y: x * y, (torch.ones(3), torch.ones(3)), dynamic_shapes=([Dim("a")], [Dim("b")]))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": None}, "'z', which is no argument"),
        (({0: Dim("a")}, None), "2 entries"),
        ({"x": {2: Dim("a")}}, "no axis 2"),
        ({"x": {0: Dim("a", max=2)}}, "is 3 in the example"),
        ({"x": [Dim("a"), Dim("a")]}, "is 4 in the example"),
        ({"x": [Dim("a", max=8), Dim("a") + 1]}, "two ranges"),
    ],
)
def test_malformed_declarations(shapes, message):
    with pytest.raises(drypoint.ConstraintError, match=message):
        drypoint.export(lambda x: x, *rows(3), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin() if x.shape[0] > 3 else x.cos() if x.shape[0] % 2 else -x,
        lambda x: x + torch.arange(5.0)[:, None].sum(0) if len(x) == 1 else x[1:],
        lambda x: x[len(x) // 2 - 2 if len(x) > 1 else 0],
        lambda x: x.view(4)[None] * 2 if len(x) == 1 else x,
        lambda x: x + torch.arange(4.0)[: len(x), None] if len(x) <= 4 else x,
        lambda x: x.view(-1, 8).flip(1).view(-1, 4) if len(x) % 2 == 0 else x,
    ],
)
@pytest.mark.parametrize("example", [1, 6])
def test_a_branch_on_a_size_forks(function, example):
    assert count(assert_exports(function, *rows(example, 1, 2, 3, 4, 7), dynamic_shapes=ROWS), "cond")


def test_identical_arms_merge():
    def function(x):
        for _ in range(20):
            x = x * 2 if len(x) > 1 else x.mul(2)
        return x

    assert not count(assert_exports(function, *rows(3, 1), dynamic_shapes=ROWS), "cond")


def test_sizes_that_depend_on_data():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return chosen * 2, x.nonzero().shape[0], chosen.sum(0)

    cases = [*rows(6, 1, 9), (-torch.ones(3, 4),)]
    assert len(assert_exports(function, *cases, dynamic_shapes=ROWS).range_constraints) == 3


def test_a_branch_on_a_size_that_depends_on_data():
    assert_exports(lambda x: y.max() if (y := x[x > 1]).numel() else x.sum(), (torch.zeros(3),), (torch.arange(3.0),))


def test_a_check_on_a_value_is_honoured():
    def function(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= x.shape[0])
        return x.narrow(0, 0, n).mean(0) + torch.ones(n).sum()

    x = torch.randn(5, 4)
    program = assert_exports(function, *((x, torch.tensor(n)) for n in (3, 1, 5)))
    assert [*program.range_constraints.values()] == [(1, 5)]
    for bad in (0, 6):
        with pytest.raises(RuntimeError):
            program.module()(x, torch.tensor(bad))
    assert_agrees(program, function, (x, torch.tensor(2)))


def test_a_value_that_python_needs_is_an_error():
    with pytest.raises(drypoint.CaptureError, match="data-dependent"):
        drypoint.export(lambda x: [x * step for step in range(x.sum().int().item())], (torch.ones(3),))
