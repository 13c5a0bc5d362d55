"""Operators whose sizes, or whose right to run natively, depend on their data."""

import pytest
import torch

import drypoint
from drypoint import runtime
from tests.helpers import assert_compiles, assert_native, assert_same


def assign(x):
    y = x.clone()
    y[x > 4] = x[x > 4] * 2
    return y


SIZED = {
    "nonzero": lambda x: (x > 4).nonzero(),
    "mask": lambda x: (x[x > 4], x[x[:, 0] > 4], x.masked_select(x[0] > 4)),
    "assignment": assign,
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "consecutive": lambda x: x.unique_consecutive(return_counts=True),
    "bincount": lambda x: x.flatten().bincount(minlength=3),
    "repeats": lambda x: x.repeat_interleave(x[:, 0], dim=0),
}


@pytest.mark.parametrize("name", SIZED)
def test_one_recording_serves_any_number_of_results(name):
    function = SIZED[name]
    fast = assert_compiles(function, torch.randint(9, (6, 5)))
    with torch.no_grad():
        for x in (torch.randint(9, (6, 5)), torch.randint(3, 20, (6, 5))):
            assert_same(fast(x), function(x))
        assert drypoint.explain(fast).recordings == 1
        for x in (torch.zeros(6, 5, dtype=torch.int64), torch.full((6, 5), 7)):
            assert_same(fast(x), function(x))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_topk_of_long_rows(dtype, largest):
    def best(x):
        return tuple(x.topk(5, largest=largest))

    def rows(length):
        x = torch.stack([torch.randperm(length) - 20, torch.arange(length), -torch.arange(length)]).to(dtype)
        x[0, 1] = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).min
        return x

    fast = assert_compiles(best, rows(1003), options={"dynamic": True})
    with torch.no_grad():
        for x in map(rows, (5, 6, 13, 97, 5000)):
            assert_same(fast(x), best(x))
    assert drypoint.explain(fast).compiled_calls >= 6


def test_ties_in_topk_come_in_eagers_order():
    def best(x):
        return tuple(x.topk(5))

    fast = assert_compiles(best, torch.randn(3, 40))
    with torch.no_grad():
        for _ in range(3):
            x = torch.randint(3, (3, 40)).float()
            assert_same(fast(x), best(x))
    report = drypoint.explain(fast)
    assert (report.compiled_calls, report.torch_ops) == (3, ["aten.topk.default"])
    assert "equal elements" in str(report)


def regular(*shape):
    return torch.randn(*shape, shape[-1]) + 3 * torch.eye(shape[-1]).roll(1, 0)


def test_small_systems_are_solved_natively():
    def solve(a, b):
        factor = torch.linalg.cholesky(a @ a.mT)
        return a.inverse(), a.det(), a.mT.logdet(), torch.linalg.solve(a, b), factor, b.cholesky_solve(factor)

    assert_compiles(solve, regular(2, 4), torch.randn(2, 4, 3))


@pytest.mark.parametrize("function", [torch.linalg.inv, torch.linalg.cholesky])
def test_a_singular_matrix_raises(function):
    fast = assert_compiles(lambda a: function(a), torch.eye(3) + 0.1)
    with torch.no_grad(), pytest.raises(torch.linalg.LinAlgError):
        fast(torch.ones(3, 3))


@pytest.mark.interpreted  # with ties, torch is asked for its own order
def test_ties_do_not_stop_an_exported_or_a_saved_program(tmp_path):
    x = torch.randint(3, (3, 40)).float()
    program = drypoint.export(lambda x: tuple(x.topk(5)), (torch.randn(3, 40),))
    assert_same(program.module()(x), tuple(x.topk(5)))
    drypoint.save(program, tmp_path / "best.dry", targets=[])
    values, places = map(torch.from_numpy, runtime.load(tmp_path / "best.dry")(x.numpy()))
    assert_same([values, x.gather(1, places)], [x.topk(5).values] * 2)
    assert all(len(row.unique()) == 5 for row in places)


def test_nonzero_has_eagers_strides_after_a_call_that_found_nothing():
    fast = drypoint.compile(torch.nonzero, fullgraph=True)
    for count in (0, 2, 3):
        x = (torch.arange(20) < count).view(4, 5)
        assert fast(x).stride() == x.nonzero().stride()
    assert_native(fast)
