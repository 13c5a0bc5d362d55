"""Sizes that vary stay symbolic through the code that libraries are made of."""

import functools
import math
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports, rows
from tests.helpers import assert_same

ROWS = ({0: Dim("n")},)


def signals(*lengths):
    return [(torch.randn(1, 2, length),) for length in lengths]


# Cached helpers


@pytest.mark.parametrize("typed", [False, True])
def test_a_cached_helper_takes_sizes_that_vary(typed):
    plan = functools.lru_cache(typed=typed)(lambda shape, *, parts: [shape[0] * parts, shape[1] // parts])
    ramp = functools.cache(lambda n: torch.arange(n)[:, None])

    def f(x):
        return (x + ramp(len(x))).reshape(plan(x.shape, parts=2))

    fast = drypoint.compile(f, fullgraph=True)
    for (x,) in rows(*range(2, 10)):
        assert_same(fast(x), f(x))
    assert drypoint.explain(fast).recordings == 2 and drypoint.explain(fast).compiled_calls
    assert_exports(f, *rows(3, 1, 20), dynamic_shapes=ROWS)


def test_a_cached_helper_takes_a_tensor_of_the_call():
    positions = functools.lru_cache(1)(lambda mask: mask.cumsum(0))
    assert_exports(lambda x: x + positions(x > 0), *rows(3, 7), dynamic_shapes=ROWS)


@pytest.mark.parametrize("kind", ["draws", "weight", "counts", "stale", "changed"])
def test_a_cache_that_makes_a_difference_is_not_passed_over(kind):
    def results(wrap):
        torch.manual_seed(0)
        state = types.SimpleNamespace(weight=torch.ones(()), base=1.0, count=0)

        @functools.cache
        def table(n):
            if kind == "counts":
                state.count += 1
            if kind == "draws":
                return torch.rand(n, 1)
            return torch.ones(n, 1) * (state.weight if kind == "weight" else state.base)

        step = wrap(lambda x: x + (table(len(x)).add_(1) if kind == "changed" else table(len(x))))
        for number, count in enumerate([2, 3, 4, 4, 4, 3, 3, 2]):
            state.weight += 1
            if kind == "stale" and number == 2:
                state.base = 5.0
            yield step(torch.zeros(count, 4)), state.count

    assert_same(list(results(drypoint.compile)), list(results(lambda f: f)))


# Floats


@pytest.mark.parametrize("scale", [0.3, 0.7, math.sqrt(2)])
def test_resizing_by_any_factor(scale):
    def f(x):
        resize = functools.partial(functional.interpolate, scale_factor=scale, mode="linear")
        return resize(x) + resize(x.cos())

    assert_exports(f, *signals(20, 90, 170, 7), dynamic_shapes=({2: Dim("n", min=4)},))


def test_shrinking_to_the_nearest_by_a_factor_that_is_no_fraction():
    shrink = functools.partial(functional.interpolate, scale_factor=0.7)
    assert_exports(lambda x: shrink(x), *signals(20, 90, 3), dynamic_shapes=({2: Dim("n", min=2)},))


def test_a_float_division_that_comes_out_even_is_a_size():
    def f(x):
        windows = x.reshape(-1, 7)
        return windows.view(int(len(windows) / (x.shape[1] / 7)), -1) + x

    cases = [(torch.randn(batch, 7 * count),) for batch, count in ((2, 3), (1, 1), (5, 4))]
    assert_exports(f, *cases, dynamic_shapes=({0: Dim("batch"), 1: 7 * Dim("count")},))


# torch's composites


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "padding_value": -1.0, "padding_side": "left"}])
def test_pad_sequence(options):
    cases = [(torch.randn(a, 4), torch.randn(b, 4)) for a, b in ((3, 5), (6, 2), (1, 1))]
    assert_exports(lambda *parts: rnn.pad_sequence(parts, **options), *cases, dynamic_shapes=(*ROWS, {0: Dim("m")}))


def test_same_padding_through_many_strided_layers():
    layers = [nn.Conv1d(2, 2, kernel, stride=2) for kernel in (3, 5, 1, 3, 5, 3, 3)]

    def f(x):
        for layer in layers:
            extra = max((math.ceil(x.shape[2] / 2) - 1) * 2 + layer.kernel_size[0] - x.shape[2], 0)
            x = layer(functional.pad(x, (extra // 2, extra - extra // 2)))
        return x

    assert_exports(f, *signals(224, 9, 257), dynamic_shapes=({2: Dim("n")},))


def test_padding_a_packed_sequence():
    def f(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(packed, batch_first=True)

    cases = [(torch.randn(len(n), max(n), 4), torch.tensor(n)) for n in ([3, 5, 2], [7], [1, 9, 4, 4])]
    assert_exports(f, *cases, dynamic_shapes=({0: Dim("b"), 1: Dim("t")}, {0: Dim("b")}))


def test_a_size_from_a_float_is_padded_to_a_multiple():
    def f(x):
        y = functional.interpolate(x, scale_factor=math.sqrt(2), mode="linear")
        canvas = y.new_zeros(1, 2, -(-y.shape[2] // 8) * 8)
        canvas[:, :, : y.shape[2]].copy_(y)
        return canvas

    assert_exports(f, *signals(20, 17, 5), dynamic_shapes=({2: Dim("n", min=4)},))


def test_a_diagonal_of_a_fixed_length():
    auto = {0: Dim.AUTO, 1: Dim.AUTO}
    assert_exports(lambda x: x.diagonal_scatter(torch.ones(4)), *rows(4), dynamic_shapes=(auto,))


def test_a_size_is_held_below_another():
    auto, cases = {0: Dim.AUTO}, [(torch.randn(a), torch.randn(b)) for a, b in ((3, 5), (2, 2), (4, 9))]
    assert_exports(lambda x, y: x + y.new_ones(min(len(x), len(y))), *cases, dynamic_shapes=(auto, auto))


# Sums of dims


def test_a_mask_covers_the_past_and_the_new_positions():
    def f(mask, past, new):
        return torch.cat([past, new]) * mask[1:]

    past, new = Dim("past", min=0), Dim("new")
    cases = [(torch.randn(a + b + 1), torch.randn(a), torch.randn(b)) for a, b in ((3, 2), (0, 1), (7, 9))]
    shapes = {0: past + new + 1}, {0: past}, {0: new}
    program = assert_exports(f, *cases, dynamic_shapes=shapes)
    with pytest.raises(drypoint.InputError, match="expected 6"):
        program.module()(torch.ones(5), *cases[0][1:])
    with pytest.raises(drypoint.ConstraintError, match="no axis gives new"):
        drypoint.export(f, cases[0], dynamic_shapes=(*shapes[:2], None))


COMPOSITES = {
    "cov": lambda x: torch.cov(x.T, correction=0) + torch.cov(x.T),
    "corrcoef": lambda x: torch.corrcoef(x.T),
    "gradient": lambda x: torch.gradient(x, spacing=0.5),
    "max_pool1d": lambda x: functional.max_pool1d(x.T[None], 3, 2, 1, ceil_mode=True),
    "tensor_split": lambda x: x.tensor_split(3),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_whose_own_code_would_fix_the_sizes(name):
    assert_exports(COMPOSITES[name], *rows(5, 3, 4, 12), dynamic_shapes=({0: Dim("n", min=3)},))


def test_a_spectrogram_of_any_length():
    window = torch.hann_window(12)

    def f(wave):
        return torch.view_as_real(torch.stft(wave, 16, 4, 12, window, normalized=True, return_complex=True))

    assert_exports(f, *rows(2, width=40), *rows(2, width=77), native=False, dynamic_shapes=({1: Dim("n", min=16)},))


@pytest.mark.filterwarnings("ignore:cov")
def test_a_composite_that_needs_a_plain_size_is_named_as_the_cause():
    with pytest.raises(drypoint.ConstraintError, match=r"restricts n .* to 5"):
        drypoint.export(lambda x: torch.cov(x.T, fweights=x[:, 0].long().abs() + 1), rows(5)[0], dynamic_shapes=ROWS)


def test_a_size_whose_formula_doubles_at_each_step():
    def f(x):
        count = len(x)
        for step in range(24):
            count = count + count // (step + 9) - count % 3
        return x.new_ones(count) * x.sum()

    assert_exports(f, *rows(30, 100, 41), dynamic_shapes=({0: Dim("n", min=30)},))
    fast = drypoint.compile(f, dynamic=True, fullgraph=True)
    for (x,) in rows(30, 100, 41):
        assert_same(fast(x), f(x))
    assert drypoint.explain(fast).recordings == 1 and drypoint.explain(fast).compiled_calls


def test_a_tensor_whose_formula_doubles_at_each_step():
    def f(x):
        for _ in range(14):
            x = torch.cat([x, x[::3]])[1:]
        return x

    assert_exports(f, *rows(20, 90, 11), dynamic_shapes=({0: Dim("n", min=10)},))
    fast = drypoint.compile(f, dynamic=True, fullgraph=True)
    for (x,) in rows(20, 90, 11):
        assert_same(fast(x), f(x))
    assert drypoint.explain(fast).recordings == 1 and drypoint.explain(fast).compiled_calls


def test_a_float_from_a_size_that_one_side_of_a_branch_writes_otherwise():
    def f(x, y):
        count = min(len(x), len(y))
        return (x + y.new_ones(count)) / math.sqrt(len(y))

    auto = {0: Dim.AUTO}
    assert_exports(f, *[(torch.randn(a), torch.randn(b)) for a, b in ((3, 5), (4, 9))], dynamic_shapes=(auto, auto))


def test_the_item_of_a_tensor_whose_size_is_left_open():
    assert_exports(lambda x: x * x.item(), (torch.randn(1),), (torch.randn(1),), dynamic_shapes=([Dim.AUTO],))


@pytest.mark.parametrize("function", [torch.linalg.inv, torch.linalg.det, torch.logdet])
def test_matrices_that_may_be_empty(function):
    cases = [(torch.eye(n) * 2 + 0.1,) for n in (0, 3, 1)]
    assert_exports(function, *cases, dynamic_shapes=([Dim("n", min=0, max=8)] * 2,))


def test_a_result_that_is_left_to_torch_may_have_the_lesser_of_two_sizes():
    def factors(x):
        q, r = torch.linalg.qr(x)
        return q @ r, r.abs()

    cases = [(torch.randn(shape, dtype=torch.complex64),) for shape in [(5, 2), (1, 3), (4, 4), (3, 7), (6, 3)]]
    assert_exports(factors, *cases, native=False, dynamic_shapes=([Dim("rows"), Dim("columns")],))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_weighted_cross_entropy_of_probabilities_takes_any_number_of_classes(smoothing):
    def loss(x, target, weight):
        return functional.cross_entropy(x, target.softmax(1), weight, label_smoothing=smoothing)

    cases = [(torch.randn(n, c, 2), torch.randn(n, c, 2), torch.rand(c)) for n, c in [(2, 3), (4, 5), (1, 2)]]
    both = {0: Dim("n"), 1: Dim("c")}
    assert_exports(loss, *cases, dynamic_shapes=(both, both, {0: both[1]}))


def test_masked_reductions():
    def reduced(x):
        mask = x > x.amin(1, keepdim=True)
        return torch.masked.mean(x, 1, mask=mask), torch.masked.softmax(x, 1, mask=mask), torch.masked.amax(x, 0)

    assert_exports(reduced, (torch.randn(3, 4),), (torch.randn(5, 4),), dynamic_shapes=({0: Dim("n")},))


def test_segments_have_the_leading_sizes_of_their_data():
    def sums(x, offsets):
        return torch.segment_reduce(x, "sum", offsets=offsets, axis=1)

    cases = [(torch.randn(n, 5), torch.tensor([[0, 2, 5]] * n)) for n in (2, 4)]
    program = assert_exports(sums, *cases, native=False, dynamic_shapes=({0: Dim.AUTO},) * 2)
    with pytest.raises(drypoint.InputError):
        program.module()(cases[1][0], cases[0][1])


def test_antialiasing_beyond_the_end_of_the_source_gives_zeros():
    def resized(x):
        return torch.ops.aten._upsample_bilinear2d_aa(x, (3, 3), False, 1.7, 0.9)

    assert_exports(resized, (torch.randn(1, 2, 10, 1),))


COPIES = {
    "a slice with a step": lambda y: y[:, ::2].reshape(-1),
    "a transpose": lambda y: y.t().flatten(),
    "a crop": lambda y: y[:, :3].contiguous(),
    "a crop that keeps its rows": lambda y: y[:, :3].reshape(1, -1),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_write_to_what_is_a_view_at_some_sizes_is_right_or_raises(name):
    def reads_both(x):
        copy = COPIES[name](y := x * 2)
        return copy.add_(1), y

    shapes, example = ({0: Dim("rows"), 1: Dim("columns", min=3)},), torch.randn(3, 5)
    cases = [(torch.randn(shape),) for shape in ((3, 5), (3, 6), (1, 5), (2, 3), (4, 7))]
    assert_exports(lambda x: COPIES[name](x * 2).add_(1), *cases, dynamic_shapes=shapes)
    module = drypoint.export(reads_both, (example,), dynamic_shapes=shapes).module()
    for (x,) in cases:
        if torch.equal((expected := reads_both(x))[1], x * 2):
            assert_same(module(x), expected)
        else:
            with pytest.raises(RuntimeError, match="would be a view"):
                module(x)


def test_a_write_to_what_is_a_view_at_some_sizes_is_checked_whichever_side_reads_it():
    def reads_in_a_cond(x):
        torch.flatten(input=(y := x * 2).t()).add_(1)
        return drypoint.cond(x.sum() < 0, lambda: y * 2, lambda: y * 3)

    module = drypoint.export(reads_in_a_cond, (x := torch.ones(3, 5),), dynamic_shapes=({0: Dim("rows")},)).module()
    assert_same(module(x), reads_in_a_cond(x))
    with pytest.raises(RuntimeError, match="would be a view"):
        module(x[:1])


def test_a_result_that_is_left_to_torch_may_have_a_size_from_its_arguments():
    def resized(x, like):  # it is not native in float64
        return functional.interpolate(x, len(like))

    cases = [(torch.randn(1, 2, 20).double(), torch.ones(length)) for length in (3, 5, 1)]
    assert_exports(resized, *cases, native=False, dynamic_shapes=(None, {0: Dim("length")}))


def test_a_remainder_by_a_size_that_may_be_zero():
    assert_exports(lambda x: x.roll(2, 0), *rows(0, 3, 1), dynamic_shapes=({0: Dim("n", min=0)},))


@pytest.mark.parametrize("count", [lambda x: len({len(x): x, 2: x}), lambda x: len({len(x), 2})])
def test_a_size_as_a_key_is_fixed_and_the_error_says_so(count):
    with pytest.raises(drypoint.ConstraintError, match=r"restricts n .* to 3, because Python needs its value"):
        drypoint.export(lambda x: x * count(x), rows(3)[0], dynamic_shapes=({0: Dim("n")},))
    assert_exports(lambda x: x * count(x), *rows(2), dynamic_shapes=({0: Dim.AUTO},))


def test_least_squares_of_other_proportions_than_the_examples():
    def solved(a, b):
        return torch.linalg.lstsq(a, b, driver="gels")[:2]

    cases = [(torch.randn(m, n), torch.randn(m, k)) for m, n, k in [(3, 3, 3), (4, 4, 6), (5, 2, 3), (2, 4, 1)]]
    assert_exports(solved, *cases, native=False, dynamic_shapes=([Dim.AUTO] * 2,) * 2)


def test_unique_rows_are_as_many_as_the_data_has():
    cases = [(torch.tensor(data),) for data in ([[1, 2], [1, 2], [0, 3]], [[1, 1]] * 3, [[1, 2], [3, 4], [5, 6]])]
    assert_exports(lambda x: x.unique(dim=0, return_counts=True, return_inverse=True), *cases, native=False)
