"""Python's loops stay loops under `compile` and `export`, and give what eager gives."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import drypoint
from drypoint import Dim
from tests.capture.loops import programs
from tests.exporting.support import assert_exports, count
from tests.helpers import assert_native, assert_same
from tests.jit.scenarios import compare, outcome


def arguments(length, requires_grad=False):
    torch.manual_seed(length)
    return [x.requires_grad_(requires_grad) for x in (torch.randn(length, 3, 4), torch.randn(4, 4) * 0.4)]


def with_gradients(function, x, w):
    result = function(x, w)
    leaves = [y for y in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(y) and y.requires_grad]
    return result, torch.autograd.grad(sum(y.sin().sum() for y in leaves), (x, w), allow_unused=True)


def name(function):
    return function.__name__


@pytest.mark.parametrize("program", programs.DIFFERENTIABLE, ids=name)
def test_a_loop_and_its_gradient_serve_every_length(program):
    fast = drypoint.compile(program, fullgraph=True)
    for length in (64, 9, 12, 5):
        assert_same(with_gradients(fast, *arguments(length, True)), with_gradients(program, *arguments(length, True)))
    assert_native(fast)
    assert drypoint.explain(fast).recordings <= 2


@pytest.mark.parametrize("program", programs.OTHERS, ids=name)
def test_a_loop_without_gradients_serves_every_length(program):
    fast = drypoint.compile(program, fullgraph=True)
    for length in (64, 9, 12, 35, 5, 21, 33):
        assert_same(fast(*arguments(length)), program(*arguments(length)))
    assert_native(fast)
    assert drypoint.explain(fast).recordings <= 3


@pytest.mark.parametrize("program", programs.DIFFERENTIABLE + programs.OTHERS, ids=name)
def test_a_loop_exports_for_every_length(program):
    with torch.no_grad():
        exported = drypoint.export(program, tuple(arguments(7)), dynamic_shapes=({0: Dim("n", min=2)}, None))
        for length in (2, 3, 12, 40):
            assert_same(exported.module()(*arguments(length)), program(*arguments(length)))


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_scan_and_its_gradient():
    def plain(x, w):
        h, outs = torch.ones(3, 4), []
        for row in x.flip(0):
            outs.append(h * row)
            h = (h @ w + row).tanh()
        return h, torch.stack(outs[::-1], 1)

    fast = drypoint.compile(programs.scanned, fullgraph=True)
    for length in (4, 9, 6, 12):
        assert_same(with_gradients(fast, *arguments(length, True)), with_gradients(plain, *arguments(length, True)))
    assert_native(fast)


def test_the_graph_does_not_grow_with_the_turns():
    def diffuse(turns):
        def function(u):
            for _ in range(turns):
                u = u + 0.1 * (u.roll(1) - u)
            return u

        return drypoint.export(function, (torch.randn(8),))

    assert len({re.sub(r"\d+", "", str(diffuse(turns).graph)) for turns in (100, 100_000)}) == 1


def test_a_result_that_gets_no_gradient_gives_none():
    def two_results(x, w, other):
        h, lengths = x[0] * 0, []
        for row in x:
            lengths.append((h @ other).square().sum().sqrt())  # its derivative is NaN in the first turn
            h = (h @ w + row).tanh()
        return h, torch.stack(lengths)

    fast, other = drypoint.compile(two_results, fullgraph=True), torch.randn(4, 4, requires_grad=True)
    for length in (64, 9, 12):
        x, w = arguments(length, True)
        found = [
            torch.autograd.grad(f(x, w, other)[0].sum(), (w, other), allow_unused=True) for f in (fast, two_results)
        ]
        assert_same(*found)
    assert_native(fast)


def test_an_index_out_of_range_and_a_failed_assertion_raise_as_in_eager():
    def total(x, n):
        h = x[0]
        for t in range(n):
            h = h + x[t]
            assert h.sum() < 100
        return h

    fast = drypoint.compile(total)
    for n in (3, 4, 5, 0, 6):
        assert_same(fast(torch.ones(8, 2), n), total(torch.ones(8, 2), n))
    assert_native(fast)
    with pytest.raises(IndexError):
        fast(torch.ones(8, 2), 9)
    with pytest.raises(AssertionError):
        fast(torch.full((8, 2), 20.0), 5)


@pytest.mark.parametrize("program", programs.OBSTACLES, ids=name)
def test_a_loop_that_does_not_fit_is_unrolled_and_its_obstacle_named(program):
    def scenario(wrap):
        fast, programs.HELD.count = wrap(program), 0
        for length in (3, 4, 4, 4):
            yield fast(*arguments(length)), programs.HELD.count

    (report,) = compare(scenario)
    assert programs.OBSTACLES[program] in str(report)
    with pytest.raises(drypoint.CaptureError, match=f"{programs.OBSTACLES[program]}|random generator"):
        drypoint.export(program, tuple(arguments(5)), dynamic_shapes=({0: Dim("n")}, None))


@pytest.mark.parametrize("program", programs.GRADIENT_OBSTACLES, ids=name)
def test_a_gradient_that_does_not_fit_is_unrolled(program):
    def scenario(wrap):
        fast = wrap(program)
        for length in (3, 4, 4, 4):
            yield with_gradients(fast, *arguments(length, True))

    (report,) = compare(scenario)
    assert programs.GRADIENT_OBSTACLES[program] in str(report)


def test_a_weight_that_no_turn_uses_gets_no_gradient():
    def seldom(x, w):
        h = x[0] * 1
        for row in x:
            h = h @ w if row.max() > 100 else h + row
        return h

    def scenario(wrap):
        fast = wrap(seldom)
        for length, peak in [(3, 200), (4, 200), (5, 200), (5, 0), (6, 200)]:
            x, w = arguments(length, True)
            x.data[1, 0, 0] = peak
            yield torch.autograd.grad(fast(x, w).sum(), (x, w), allow_unused=True)

    compare(scenario, recordings=2)


def _picks_an_early_state(x, w):
    h, states = x[0], []
    for row in x:
        h = (h @ w + row).tanh() * row
        states.append(h)
    return states[2]


def _picks_one_in_each_turn(x, w):
    total = x[0]
    for row in x[:4]:
        total = total + _picks_an_early_state(x, w) * row
    return total


@pytest.mark.parametrize("program", [_picks_an_early_state, _picks_one_in_each_turn], ids=name)
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("padding", [torch.inf, torch.nan])
def test_turns_that_nothing_uses_give_no_nan(program, inside, padding):
    def gradients(function, x, w):
        return torch.autograd.grad(function(x, w).sum(), (x, w))

    fast = drypoint.compile((lambda x, w: gradients(program, x, w)) if inside else program)
    run = fast if inside else lambda x, w: gradients(fast, x, w)
    for length in (7, 8, 9, 10):
        assert_same(run(*arguments(length, True)), gradients(program, *arguments(length, True)))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2
    for length in (9, 11, 11, 11):
        x, w = arguments(length, True)
        x.data[5:] = padding
        expected = gradients(program, x, w)
        assert all(gradient.isfinite().all() for gradient in expected)
        assert_same(run(x, w), expected)


def test_a_loop_that_depends_on_no_input_is_left_to_be_folded():
    def with_positions(x):
        table = torch.zeros(64, 4)
        for position in range(64):
            table[position] = position
        return x + table

    assert count(assert_exports(with_positions, (torch.randn(64, 4),)), "while_loop") == 0


def test_batch_norm_keeps_its_statistics_in_a_loop():
    def scenario(wrap):
        norm = torch.nn.BatchNorm1d(4, dtype=torch.float64)

        def run(x):
            h = x[0]
            for row in x:
                h = norm(h + row).tanh()
            return torch.autograd.grad(h.square().sum(), norm.weight)

        fast = wrap(run)
        for length in (3, 4, 5, 6):
            yield fast(torch.randn(length, 8, 4, dtype=torch.float64)), norm.state_dict()

    compare(scenario, recordings=2)


def test_a_loop_inside_a_checkpoint_is_unrolled():
    def scenario(wrap):
        fast = wrap(lambda x, w: checkpoint(programs.rows, x, w, use_reentrant=False))
        for length in (3, 4, 4):
            yield with_gradients(fast, *arguments(length, True))

    compare(scenario)


@pytest.mark.parametrize("last", [torch.tanh, torch.neg])
@pytest.mark.parametrize("inside", [True, False])
def test_a_change_to_what_the_last_turn_has_saved_is_noticed(last, inside):
    def function(x, w):
        h = x[0] * 1
        for row in x:
            h = last(h @ w + row)
        return h.add_(1) if inside else h

    def scenario(wrap):
        fast = wrap(function)
        for length in (3, 4, 5, 5):
            result = fast(*(given := arguments(length, True)))
            found = outcome(torch.autograd.grad, (result if inside else result.mul_(2)).sum(), given)
            yield found[0] if found[0] is RuntimeError else found

    compare(scenario)
