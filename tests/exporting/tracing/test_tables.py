"""Tables that a module works out from sizes, and keeps for its next call."""

import io

import pytest
import torch
from torch import nn

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports, rows
from tests.helpers import assert_same

ROWS = ({0: Dim("rows")},)
LENGTHS = rows(3, 3, 9, 2, 9, 12, 1, 5)


class Grids(nn.Module):
    def __init__(self):
        super().__init__()
        self.grids, self.scales = [torch.empty(0)] * 2, [None] * 2

    def forward(self, x):
        results = []
        for level in range(2):
            y = x[:: level + 1, :: level + 1]
            if self.grids[level].shape != y.shape:
                self.grids[level] = torch.arange(y.shape[0])[:, None] * 10.0 + torch.arange(y.shape[1])
                self.scales[level] = y.new_full(y.shape, level + 2)
            results.append((y + self.grids[level]) * self.scales[level])
        return results


@pytest.mark.parametrize("used", [False, True])
def test_grids_that_are_made_anew_for_other_sizes(used):
    cases = [(torch.randn(shape),) for shape in ((4, 6), (4, 6), (3, 5), (3, 8), (7, 8), (4, 6))]
    model = Grids()
    for _ in range(used):
        model(*cases[0])
    assert_exports(model, *cases, dynamic_shapes=({0: Dim("h"), 1: Dim("w")},))


class Angles(nn.Module):
    """With `stretch`, the table depends on the longest length so far."""

    def __init__(self, start, stretch=False):
        super().__init__()
        self.register_buffer("rates", torch.tensor([1.0, 0.5, 0.25, 0.1]))
        self.stretch = stretch
        self.build(start)

    def build(self, length):
        angles = torch.outer(torch.arange(length).type_as(self.rates), self.rates) / (length if self.stretch else 1)
        self.length, self.cos, self.sin = length, angles.cos(), angles.sin()

    def forward(self, x):
        if len(x) > self.length:
            self.build(len(x))
        return x * self.cos[: len(x)] + self.sin[: len(x)]


@pytest.mark.parametrize(("start", "stretch"), [(0, False), (4, True)])
def test_a_table_that_grows_to_the_longest_length(start, stretch):
    model, file = Angles(start, stretch), io.BytesIO()
    drypoint.save(drypoint.export(model, LENGTHS[0], dynamic_shapes=ROWS), file, targets="portable")
    served = drypoint.runtime.load(io.BytesIO(file.getvalue()))
    for (x,) in LENGTHS:
        assert_same(torch.from_numpy(served(x.numpy())), model(x))


class Keeping(nn.Module):
    def __init__(self, make, use=lambda self: None):
        super().__init__()
        self.make, self.use, self.table, self.length, self.rate = make, use, None, None, torch.ones(())

    def forward(self, x):
        if self.length != len(x):
            self.length, self.table = len(x), self.make(self, x)
        self.use(self)
        return x + self.table


def positions(self, x):
    return torch.arange(len(x))[:, None] * self.rate


def test_a_table_beside_the_size_that_it_was_made_for():
    assert_exports(Keeping(positions), *LENGTHS, dynamic_shapes=ROWS)


@pytest.mark.parametrize(
    "model",
    [
        Keeping(lambda self, x: x * 2),
        Keeping(lambda self, x: torch.rand(len(x), 1)),
        Keeping(positions, lambda self: self.table.add_(1)),
        Keeping(positions, lambda self: self.rate.add_(1)),
    ],
)
def test_a_tensor_that_sizes_alone_do_not_decide_is_refused_by_name(model):
    with pytest.raises(drypoint.CaptureError, match=r"table|length"):
        drypoint.export(model, LENGTHS[0], dynamic_shapes=ROWS)
