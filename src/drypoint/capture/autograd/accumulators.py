"""What decides how a gradient reaches a leaf from outside the call: its `grad_dtype`, and hooks on its accumulator."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import items

# By the identity of a leaf, the tables of hooks of its accumulator. An entry goes when that node does.
_tables: dict[int, list[weakref.ref[Any]]] = {}


def gradient_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype that autograd casts its gradient to. None if it takes any."""
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


def guard_gradient_dtype(t: TorchTracer, real: torch.Tensor) -> None:
    if not t.first(real, gradient_dtype):
        return
    source, dtype = t.known[id(real)], t.really(gradient_dtype, real)
    if type(real) is torch.nn.Parameter and real.is_leaf:  # this form needs no Python
        t.guard("{0}.grad_dtype is {1}", source, dtype)
    else:
        t.guard("{2}({0}) is {1}", source, dtype, gradient_dtype, label="{0}.grad_dtype is {1}")


def require_no_hooks(t: TorchTracer, leaves: Sequence[torch.Tensor]) -> None:
    """A hook on the node that accumulates a leaf's gradient needs the real backward pass."""
    if leaves:
        hooked, sources = t.really(_any_hooked, leaves), items([t.known[id(leaf)] for leaf in leaves])
        label = f"{'a' if hooked else 'no'} leaf has a hook on its accumulator"
        t.guard("{1}({0}) is {2}", sources, _any_hooked, hooked, label=label)
        if hooked:
            raise Unsupported("a backward pass through a hook on one of autograd's nodes", Category.HOOK)


def _any_hooked(leaves: Sequence[torch.Tensor]) -> bool:
    """An accumulator lives only while something holds it, and it holds its leaf. So most leaves need no close look."""
    if sum(map(internals.holders, leaves)) == len(leaves):
        return False
    if None not in (known := [*map(_tables.get, map(internals.identity, leaves))]):  # as when the last loss is kept
        return any(map(operator.call, itertools.chain.from_iterable(known)))  # type: ignore[arg-type]
    return any(_is_hooked(leaf) for leaf in leaves if internals.holders(leaf) > 1 and leaf.requires_grad)


def _is_hooked(leaf: torch.Tensor) -> bool:
    key = internals.identity(leaf)
    if (tables := _tables.get(key)) is None:
        found = internals.node_hooks(leaf)
        tables = _tables[key] = [weakref.ref(table, functools.partial(_tables.pop, key)) for table in found]
    after, before = tables
    return bool(after() or before())
