"""One chunk and several share a recording, unless the strides that eager gives a single one would show."""

import pytest
import torch
import torch.nn.functional as F

import drypoint
from tests.helpers import assert_native, assert_same

LENGTHS = (11, 5, 19, 3, 30, 6, 13)


def merged_chunks(x):
    """In eager it is a view, whose columns lie together, only if there is one chunk."""
    chunks = F.pad(x, (0, -x.shape[1] % 8)).reshape(4, -1, 8).transpose(0, 1).contiguous().sin()
    return chunks.transpose(1, 2).reshape(-1, 4)


def run(program):
    torch.manual_seed(0)
    fast = drypoint.compile(program)
    for length in LENGTHS:
        x = torch.randn(4, length)
        found, expected = fast(x), program(x)
        assert_same(found, expected)
        assert found.stride() == expected.stride()
    assert_native(fast)
    return drypoint.explain(fast).recordings


def test_strides_that_end_in_a_product_cost_no_recording():
    weight = torch.arange(12.0).view(3, 4)

    def program(x):
        y = merged_chunks(x)[: x.shape[1]].to(torch.float32)
        return F.linear(F.silu(y * y.pow(2).mean(-1, keepdim=True)).reshape(-1, y.shape[-1]), weight)

    assert run(program) == 2


def written(y):
    y.reshape(-1).mul_(2)
    return y.sum(0)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y * 2,
        lambda y: y.cos() * 2,
        lambda y: y.sum(0) * (y + 1).stride(0),
        lambda y: y.sum(0) + y.exp().is_contiguous(),
        lambda y: y.sum(0) + (y.contiguous() is y),
        lambda y: (y * 2).as_strided((4,), (1,)) @ torch.eye(4),
        written,
    ],
)
def test_strides_that_would_show_are_eagers(use):
    run(lambda x: use(merged_chunks(x)))


def test_a_write_to_a_single_chunk_reaches_what_it_was_merged_into():
    def program(x):
        chunks = F.pad(x, (0, -x.shape[1] % 8)).reshape(4, -1, 8).transpose(0, 1).contiguous().sin()
        merged = chunks.transpose(1, 2).reshape(-1, 4)
        chunks.add_(1)
        return merged @ torch.eye(4)

    run(program)
