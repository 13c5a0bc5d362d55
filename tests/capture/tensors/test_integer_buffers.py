"""Sizes that follow from integers in buffers are sizes like any other, while the buffers stay as they are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports, count
from tests.helpers import assert_native, assert_same


class Padded(nn.Module):
    """Pads its input so that the last window is full."""

    def __init__(self, window, stride):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, window, stride)
        self.window, self.stride = nn.Buffer(torch.tensor(window)), nn.Buffer(torch.tensor(stride))

    def forward(self, x):
        before = self.window - self.stride
        after = torch.ceil((x.shape[-1] - self.stride) / self.stride + 1).long() * self.stride - x.shape[-1]
        return self.conv(F.pad(x, (before, after), "reflect" if x.shape[-1] > max(before, after) else "constant"))


class Frames(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.change, self.start, self.hop = change, nn.Buffer(torch.tensor(1)), nn.Buffer(torch.tensor(3))

    def forward(self, x):
        frames = x[..., : int((x.shape[-1] - self.start) // self.hop)] * 2
        if self.change == "in place":
            self.start += 2
        elif self.change == "replaced":
            self.start = self.start + 2
        return frames


def signals(*lengths):
    return [(torch.randn(1, 2, length),) for length in lengths]


@torch.no_grad()
def test_one_recording_serves_all_lengths():
    model = nn.Sequential(Padded(8, 4), Padded(3, 1), Padded(6, 3))
    fast = drypoint.compile(model)
    for (x,) in signals(40, 33, 47, 48, 62, 91):
        assert_same(fast(x), model(x))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2


def test_no_size_of_the_export_depends_on_data():
    model = nn.Sequential(Padded(8, 4), Padded(6, 3))
    program = assert_exports(model, *signals(40, 33, 47, 48, 20), dynamic_shapes=({2: Dim("length", min=20)},))
    assert count(program, "bind") == count(program, "cond") == 0


def test_compiled_code_follows_a_buffer_that_changes_between_calls():
    fast = drypoint.compile(model := Frames())
    for hop in (3, 3, 2, 4, 5, 6):
        model.hop.fill_(hop)
        assert_same(fast(x := torch.randn(2, 30)), model(x))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2


def test_a_program_says_that_such_a_buffer_has_changed():
    module = drypoint.export(Frames(), (x := torch.randn(2, 30),)).module()
    module.hop.fill_(2)
    with pytest.raises(RuntimeError, match="integer buffers, which have changed"):
        module(x)


@pytest.mark.parametrize("change", ["in place", "replaced"])
def test_a_buffer_that_the_call_changes_stays_data(change):
    model, x = Frames(change), torch.randn(2, 30)
    module, fast = drypoint.export(model, (x,)).module(), drypoint.compile(copy.deepcopy(model))
    for _ in range(5):
        assert_same([module(x), fast(x)], [model(x)] * 2)
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 1


class Rounded(Frames):
    def forward(self, x):
        return x[: int(torch.ceil((self.start + x.shape[0]) / self.hop)) % 7]


def test_floats_that_are_not_exact_give_what_they_do_in_eager():
    model = Rounded()
    model.start.fill_(2**26 + 3)
    fast = drypoint.compile(model)
    for length in (8, 8, 9, 10, 11, 12, 13):
        assert_same(fast(x := torch.randn(length)), model(x))
    assert_native(fast)
