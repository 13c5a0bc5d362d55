"""Branches on sizes are joined, so that one recording serves the sizes that need padding and those that do not."""

import math

import pytest
import torch
from torch.nn import functional

import drypoint
from drypoint import Dim
from drypoint.ir import control
from drypoint.ir.edit import every_node
from drypoint.passes.graph.simplify import simplify
from tests.capture.branches.test_joined_branches import assert_settles, run_beside_eager
from tests.exporting.support import assert_exports, count
from tests.helpers import assert_same

SIZES = [(8, 12), (9, 14), (12, 16), (13, 12), (16, 7), (10, 10), (6, 20), (15, 11)]
DIMS = {"dynamic_shapes": ({0: Dim("height", min=5), 1: Dim("width", min=5)},)}


def images(shapes=SIZES):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(*shape, 2, generator=generator),) for shape in shapes]


def mixed_in_windows(x, size):
    height, width, channels = x.shape
    windows = x.view(height // size, size, width // size, size, channels)
    return (windows - windows.amax((1, 3), keepdim=True)).reshape(height, width, channels)


def pads_each_axis(x):
    height, width, _ = x.shape
    if width % 4 != 0:
        x = functional.pad(x, (0, 0, 0, 4 - width % 4))
    if height % 4:
        x = functional.pad(x, (0, 0, 0, 0, 0, 4 - height % 4), value=1.0)
    return mixed_in_windows(x, 4)


def keeps_a_flag(x):
    for size in (2, 3):
        height, width, _ = x.shape
        below, beside = -height % size, -width % size
        is_padded = below > 0 or beside > 0
        y = mixed_in_windows(functional.pad(x, (0, 0, 0, beside, 0, below)) if is_padded else x, size)
        if is_padded:
            y = y[:height, :width].contiguous()
        x = x + y
    return x


def resizes(x):
    height, width, _ = x.shape
    rows, columns, was_resized = math.ceil(height / 2) * 2, math.ceil(width / 2) * 2, False
    y = x.movedim(2, 0)[None].contiguous()
    if rows != height or columns != width:
        y, was_resized = functional.interpolate(y, size=(rows, columns)), True
    y = y.view(2, rows // 2, 2, columns // 2, 2).cumsum(2).view(1, 2, rows, columns)
    if was_resized:
        y = functional.interpolate(y, size=(height, width))
    return y.sin()


def picks_numbers(x):
    for _ in range(2):
        amount = 1 if len(x) % 2 == 0 else 3 - len(x) % 2
        blocks = x.shape[1] // 4 + 1 if x.shape[1] % 4 else x.shape[1] // 4
        x = functional.pad(x, (0, 0, 0, 0, amount // 2, amount - amount // 2)).unfold(0, 3, 2).sum(-1) * blocks
    return x


def crops_a_view(x):
    extra = -x.shape[1] % 4
    whole = y = functional.pad(x, (0, 0, 0, extra)).cos()
    if extra:
        y = y[:, : x.shape[1]]
    y[0] += 1
    return y, whole.sum()


def has_unlike_strides(x):
    height, width, _ = x.shape
    y = x.movedim(2, 0).contiguous().movedim(0, 2)
    if height % 2 or width % 2:
        y = functional.pad(y, (0, 0, 0, width % 2, 0, height % 2))
    windows = y.view(y.shape[0] // 2, 2, y.shape[1] // 2, 2, 2)
    return windows.sum(3).contiguous()


def needs_plain_numbers(x):
    def stage(y):
        mode = "floor" if len(y) % 2 else "trunc"
        return torch.div(y * 9, 2, rounding_mode=mode).transpose(0, 1).contiguous()

    return stage(stage(x))


def into_pairs(x):
    was_padded = False
    if len(x) % 2 or x.shape[1] % 2:
        x, was_padded = functional.pad(x, (0, 0, 0, x.shape[1] % 2, 0, len(x) % 2)), True
    return mixed_in_windows(x, 2), {"was_padded": was_padded}


def hands_on_a_flag(x):
    y, notes = into_pairs(x)
    if notes["was_padded"]:
        y = y[: len(x), : x.shape[1]]
    return x + y


JOINED = [
    hands_on_a_flag,
    pads_each_axis,
    keeps_a_flag,
    resizes,
    picks_numbers,
    crops_a_view,
    has_unlike_strides,
    needs_plain_numbers,
]


@pytest.mark.parametrize("function", JOINED)
def test_branches_on_remainders_settle(function):
    assert_settles(function, images())


@pytest.mark.parametrize("function", JOINED)
def test_branches_on_remainders_export(function):
    assert_exports(function, *images(), **DIMS)


def test_thresholds_are_joined_once_they_keep_turning():
    def shifted(x):
        down = 2 if x.shape[0] > 8 else 0
        right = 2 if x.shape[1] > 8 else 0
        y = x.roll((down, right), (0, 1))
        y[-3:-down, -3:-right] = 0  # which asks of each bound whether it is negative
        return y

    def plain(x):
        for axis in (0, 1):
            if x.shape[axis] > 8:
                x = x + 1
            if x.shape[axis] > 12:
                x = x.sin()
        return x * 2

    grid = [(height, width) for height in (6, 10, 14) for width in (7, 11, 15)]
    for function in (plain, shifted):
        assert_settles(function, images([(3, 4), *grid]), recordings=4)


def test_a_square_among_oblongs_does_not_tie_its_sides():
    def function(x):
        return x.sum(0) if len(x) > 8 else x.mean(0)

    assert_settles(function, images([(10, 10), (9, 14), (6, 6), (7, 12), (5, 4)]), recordings=3)


def test_sizes_that_are_always_round_get_no_cond():
    fast = drypoint.compile(keeps_a_flag)
    for (x,) in images([(6, 12), (12, 18), (18, 6)]):
        torch.testing.assert_close(fast(x), keeps_a_flag(x))
    report = drypoint.explain(fast)
    assert report.recordings == 2 and report.compiled_calls == 1
    assert not any("cond" in variant.graph for variant in report.variants)


def test_padding_that_may_be_empty_needs_no_branch_in_native_code():
    program = assert_exports(pads_each_axis, *images()[:3], **DIMS)
    assert count(program, "cond") == 2
    assert not any(node.op is control.cond for node in every_node(simplify(program.graph)))


def padded(x):
    return functional.pad(x, (0, 0, 0, 0, 0, 1)) if len(x) % 2 else x


def cropped(x):
    return x[:-1] if len(x) % 2 else x


def writes_what_may_be_the_input(x):
    return padded(x).add_(1).sum()


def reads_what_may_have_been_written(x):
    padded(y := x + 1).add_(1)
    return y


def asks_for_identity(x):
    y = x + 1
    return y * (cropped(y) is y) + (padded(y) is y)


def reshapes_what_may_be_the_same_tensor(x):
    cropped(y := x + 1).unsqueeze_(0)
    padded(z := x + 2).unsqueeze_(0)
    return y, z


def labels_what_may_be_the_same_tensor(x):
    cropped(y := x + 1).label = 3
    padded(z := x + 2).label = 5
    return y * getattr(y, "label", 1) + getattr(z, "label", 0)


def asks_on_one_side_how_a_tensor_lies(x):
    y = functional.pad(x, (0, 0, 0, x.shape[1] % 2))[:, : x.shape[1]]
    scale = 3 if x.shape[1] % 2 else 2 * y.is_contiguous()
    return y * scale * (1 + y.is_contiguous())


def pads_columns_by_what_may_be_nothing(x):
    return functional.pad(x.transpose(0, 1), (0, 0, 0, len(x) % 2))


def needs_a_flag_itself(x):
    y, notes = into_pairs(x)
    return y * (2 if notes["was_padded"] is True else 3)


def returns_a_flag(x):
    y, notes = into_pairs(x)
    return y, notes["was_padded"]


def asks_more_on_one_side(x):
    y = x + 1
    if len(x) % 2:
        y = y * (3 if min(x.shape[1], 12) == 12 else 5)
    return y


def divides_by_the_remainder(x):
    return x * (100 // (len(x) % 4) if len(x) % 4 else 7) * (1 / (len(x) % 2) if len(x) % 2 else 0.5)


def has_a_size_on_one_side_only(x):
    is_short = len(x) % 4 > 0 and 12 // (len(x) % 4) % 3 == 1
    y = x + 1
    if len(x) % 4:
        count = x.shape[1] // (len(x) % 4)
        y = y * torch.ones(count, 3).cumsum(0).softmax(0)[:2].sum() * min(count, 2) * [1, 2][count > 1]
    return y * 2 if is_short else y


def has_a_flag_beside_a_number(x):
    flag = number = 0
    if len(x) % 2:
        flag = number = 1
    return (x * 2 if flag else x * 3) + number


@pytest.mark.parametrize(
    "function",
    [
        padded,
        cropped,
        writes_what_may_be_the_input,
        reads_what_may_have_been_written,
        asks_for_identity,
        reshapes_what_may_be_the_same_tensor,
        labels_what_may_be_the_same_tensor,
        asks_on_one_side_how_a_tensor_lies,
        pads_columns_by_what_may_be_nothing,
        needs_a_flag_itself,
        returns_a_flag,
        asks_more_on_one_side,
        divides_by_the_remainder,
        has_a_size_on_one_side_only,
        has_a_flag_beside_a_number,
    ],
)
def test_what_one_formula_cannot_say_stays_exact(function):
    assert run_beside_eager(function, images([(4, 6), (9, 13), (8, 14), (7, 5), (6, 8), (11, 15)])).compiled_calls


def test_a_message_of_one_side_comes_only_on_that_side(capsys):
    def function(x):
        if len(x) % 4:
            print(f"padding {len(x)} rows")
            if x.shape[1] % 2:
                print("an odd width")
            x = functional.pad(x, (0, 0, 0, 0, 0, -len(x) % 4))
        return x + 1

    fast = drypoint.compile(function)
    for (x,) in images():
        outcomes = [(each(x), capsys.readouterr().out) for each in (fast, function)]
        assert_same(*outcomes)
    assert drypoint.explain(fast).compiled_calls >= len(SIZES) - 3


def test_a_side_is_recorded_at_sizes_near_the_calls():
    def function(x):
        if len(x) // 8 % 7 > 0:
            x = x[1:]
        return x + 1

    assert_settles(function, images([(9, 2), (20, 2), (57, 2), (3, 2)]))


def test_an_input_that_is_handed_on_is_the_same_object():
    fast = drypoint.compile(cropped)
    for (x,) in images() * 2:
        assert (fast(x) is x) == (len(x) % 2 == 0)
    assert drypoint.explain(fast).compiled_calls
