"""Pickles made by release 0.1.0, which every later release must open. Never write these files again.

A pickle names classes and functions by their modules, so what these name can be neither moved nor renamed.
"""

import pickle

import pytest
import torch
from torch import nn

import drypoint
from tests.helpers import ROOT, assert_native, assert_same


def opened(name):
    return pickle.loads((ROOT / "tests" / "pickles" / f"{name}.pickle").read_bytes())


def network():
    """It was compiled in eval mode, and exported in training mode with `Dim("batch", min=2, max=32)`."""
    net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    for number, weight in enumerate(net.parameters()):
        weight.data = torch.arange(number, number + weight.numel()).sin().view_as(weight)
    return net


@pytest.mark.parametrize(
    ("name", "original"), [("compiled_module", network().eval()), ("compiled_function", nn.functional.softsign)]
)
def test_what_was_compiled_compiles_again(name, original):
    fast = opened(name)
    for x in torch.randn(3, 5, 4):
        assert_same(fast(x), original(x))
    assert_native(fast)


@pytest.mark.parametrize("name", ["program", "program_module"])
@torch.no_grad()
def test_a_program_runs_with_its_state_and_its_ranges(name):
    module, original = opened(name).module() if name == "program" else opened(name), network()
    for batch in (2, 32):
        x = torch.randn(batch, 4)
        assert_same(module(x), original(x))
    assert_same(dict(module.named_buffers()), dict(original.named_buffers()))
    with pytest.raises(drypoint.InputError, match="32"):
        module(torch.randn(33, 4))


def test_dims_keep_their_ranges_and_relations():
    batch, odd, *hints = opened("dims")
    assert hints == [drypoint.Dim.AUTO, drypoint.Dim.DYNAMIC, drypoint.Dim.STATIC]
    example, shapes = (torch.ones(3), torch.ones(7)), ({0: batch}, {0: odd})
    module = drypoint.export(lambda x, y: x + y[1::2], example, dynamic_shapes=shapes).module()
    assert_same(module(torch.ones(32), torch.ones(65)), torch.full((32,), 2.0))
    for rows in ((33, 67), (4, 8)):
        with pytest.raises(drypoint.InputError):
            module(*map(torch.ones, rows))
