"""An operator's body sees each change that the call makes before it, however it gets at the object."""

import collections
import functools
import types
import weakref

import pytest
import torch

import drypoint
from tests.helpers import assert_same

_STATE = types.SimpleNamespace(factor=None)


@drypoint.custom_op("what_bodies_read::scaled")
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


def _with_tensor(x):
    made = x + 1
    made.number, _STATE.factor = 2, lambda: made.number
    first = scaled(x)
    made.number = 3
    return first + scaled(x)


@pytest.mark.parametrize(
    "function",
    [lambda x: _with_attribute(x, InDict), lambda x: _with_attribute(x, InSlot), _with_closure, _with_tensor],
    ids=["dict", "slot", "closure", "tensor"],
)
def test_a_change_between_two_operators_is_seen_by_the_second(function):
    fast, x = drypoint.compile(function), torch.ones(2)
    for _ in range(3):
        assert_same(fast(x), x * 5)
    with pytest.raises(drypoint.CaptureError, match=r"\[shared-state\] changing a \w+ made in the call"):
        drypoint.compile(function, fullgraph=True)(x)


def _calling(function, argument):
    return lambda: function(argument)


# Given an object and a dict, each makes a function that reads the `number` of one of them.
ROUTES = {
    "weak reference": lambda owner, table: _calling(lambda alive: alive().number, weakref.ref(owner)),
    "weak proxy": lambda owner, table: _calling(lambda proxy: proxy.number, weakref.proxy(owner)),
    "weak dict": lambda owner, table: _calling(lambda weak: weak[0].number, weakref.WeakValueDictionary({0: owner})),
    "method in C": lambda owner, table: functools.partial(owner.__getattribute__, "number"),
    "factory": lambda owner, table: _calling(lambda made: made.copy()[0], collections.defaultdict(owner)),
    "read-only proxy": lambda owner, table: _calling(lambda proxy: proxy["number"], types.MappingProxyType(table)),
    "view": lambda owner, table: functools.partial(sum, table.values()),
    "chain": lambda owner, table: _calling(lambda chain: chain["number"], collections.ChainMap(table)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_body_sees_changes_to_an_object_that_it_reaches_indirectly(route):
    owner, table, x = InDict(), {}, torch.ones(2)
    _STATE.factor = ROUTES[route](owner, table)

    def function(x):
        owner.number = table["number"] = 2
        first = scaled(x)
        owner.number = table["number"] = 3
        return first + scaled(x)

    fast = drypoint.compile(function, fullgraph=True)
    for _ in range(3):
        assert_same(fast(x), x * 5)
    assert drypoint.explain(fast).compiled_calls


def test_a_strict_region_may_not_change_a_slot():
    region = drypoint.mark_strict(lambda x, owner: setattr(owner, "number", 3) or x + 1)
    with pytest.raises(drypoint.CaptureError, match="changing Python's objects"):
        drypoint.compile(lambda x: region(x, InSlot()))(torch.ones(2))
