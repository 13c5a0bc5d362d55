"""An operator's body sees each change to an object that the call has made, wherever the object keeps it."""

import types

import pytest
import torch

import drypoint
from tests.helpers import assert_same

_STATE = types.SimpleNamespace(factor=None)


@drypoint.custom_op("made_in_the_call::scaled")
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * _STATE.factor()


scaled.register_fake(torch.empty_like)


class InSlot:
    __slots__ = ("number",)

    def __call__(self):
        return self.number


class InDict:
    def __call__(self):
        return self.number


def _with_attribute(x, cls):
    _STATE.factor = factor = cls()
    factor.number = 2
    first = scaled(x)
    factor.number = 3
    return first + scaled(x)


def _with_closure(x):
    number = 2
    _STATE.factor = lambda: number
    first = scaled(x)
    number = 3
    return first + scaled(x)


@pytest.mark.parametrize(
    "function",
    [lambda x: _with_attribute(x, InDict), lambda x: _with_attribute(x, InSlot), _with_closure],
    ids=["dict", "slot", "closure"],
)
def test_a_change_between_two_operators_is_seen_by_the_second(function):
    fast, x = drypoint.compile(function), torch.ones(2)
    for _ in range(3):
        assert_same(fast(x), x * 5)
    with pytest.raises(drypoint.CaptureError, match=r"\[shared-state\] changing a \w+ made in the call"):
        drypoint.compile(function, fullgraph=True)(x)
