"""Python's loops stay loops under `compile` and `export`, and give what eager gives."""

import pytest
import torch

import drypoint
from drypoint import Dim
from tests.capture.loops import programs
from tests.helpers import assert_native, assert_same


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
    for length in (40, 9, 12, 35, 5):
        assert_same(with_gradients(fast, *arguments(length, True)), with_gradients(program, *arguments(length, True)))
    assert_native(fast)
    assert drypoint.explain(fast).recordings <= 2


@pytest.mark.parametrize("program", programs.OTHERS, ids=name)
def test_a_loop_without_gradients_serves_every_length(program):
    fast = drypoint.compile(program, fullgraph=True)
    for length in (40, 9, 12, 35, 5, 21, 33):
        assert_same(fast(*arguments(length)), program(*arguments(length)))
    assert_native(fast)
    assert drypoint.explain(fast).recordings <= 3


@pytest.mark.parametrize("program", programs.DIFFERENTIABLE + programs.OTHERS, ids=name)
def test_a_loop_exports_for_every_length(program):
    with torch.no_grad():
        exported = drypoint.export(program, tuple(arguments(7)), dynamic_shapes=({0: Dim("n", min=2)}, None))
        for length in (2, 3, 12, 40):
            assert_same(exported.module()(*arguments(length)), program(*arguments(length)))
