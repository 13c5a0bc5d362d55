"""Kernels that move elements by shuffles, by gathering or by the bits of a mask, on each kind of CPU."""

import math

import pytest
import torch
from torch.nn import functional

from tests.helpers import assert_compiles


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int64])
def test_short_steps(target, dtype):
    def moved(x, planes):
        spaced = [x[1::step].clone() for step in (2, 3, 4)]
        return [*spaced, x.flip(0), *(planes[:count].T.contiguous() for count in (2, 3, 4))]

    x, planes = (torch.randint(-2, 3, shape).to(dtype) for shape in ((129,), (4, 2085)))
    assert_compiles(moved, x, planes, tolerance=0)


def test_interleaved_updates_read_the_old_values(target):
    def updated(points, shifts):
        points = points.clone().mul_(shifts[:, None])
        return points, points + torch.arange(3)

    assert_compiles(updated, torch.randn(37, 3), torch.randn(37))


def test_gathers(target):
    def gathered(x, columns, places):
        return x[:, columns], x.gather(1, places), x.flatten()[places * 2 + 1], x.T[columns]

    assert_compiles(
        gathered, torch.randn(5, 40), torch.randint(-40, 40, (35,)), torch.randint(40, (5, 35)), tolerance=0
    )


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_places_of_a_mask(target, share):
    def places(mask):
        return mask.nonzero(), *(torch.nonzero_static(mask.T, size=size) for size in (1, 70, 300))

    assert_compiles(places, torch.rand(7, 29) < share)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
@pytest.mark.parametrize("amounts", [(2, 2, 1, 3), (0, 3, -1, 2), (-2, 4, 0, 0)])
def test_padding(mode, amounts):
    def padded(x):
        return [functional.pad(y, amounts, mode) for y in (x, x.contiguous(memory_format=torch.channels_last))]

    assert_compiles(padded, torch.randn(2, 3, 6, 21), tolerance=0)


@pytest.mark.parametrize(("low", "high"), [(5, 6), (-300, 300), (1 << 40, (1 << 40) + 70_000), (-(2**63), 2**63 - 1)])
def test_sorting_keys_of_any_range(low, high):
    assert_compiles(lambda x: x.sort(stable=True), torch.randint(low, high, (300,)))


@pytest.mark.parametrize("extras", [(math.nan, -math.inf), (math.nan, math.inf, -0.0), ()])
def test_membership_among_many(extras):
    values = torch.cat([torch.arange(-500.0, 500), torch.tensor([math.nan, math.inf, -math.inf])])
    members = torch.cat([torch.tensor(extras * 150), torch.randint(1, 400, (300,))])
    assert_compiles(torch.isin, values, members, options={"dynamic": True})


@pytest.mark.parametrize("combine", ["sum", "amax", None])
def test_a_scatter_by_an_expanded_index_keeps_the_order_of_its_rows(combine):
    def scattered(table, index, rows):
        index = index[:, None].expand_as(rows)
        return table.scatter_reduce(0, index, rows, combine) if combine else table.scatter(0, index, rows)

    assert_compiles(scattered, torch.randn(5, 19), torch.randint(5, (40,)), torch.randn(40, 19))
