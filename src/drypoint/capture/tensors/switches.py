"""The switches that torch's C++ consults: for its choice of kernels, for determinism, and for warnings.

No Python of the call reads them, but they decide which operators run, how results are laid out, and what raises.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.host import internals, overrides
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.tracer import Tracer

_UNFILLED = frozenset("empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split())


@functools.cache
def _getters(name: str, deterministic: bool) -> tuple[Callable[[], Any], ...]:
    getters = [internals.is_deterministic, internals.always_warns]
    if deterministic:
        getters += [internals.only_warns_of_nondeterminism, internals.fills_new_memory]
    if name.endswith("scaled_dot_product_attention"):
        getters += internals.ATTENTION_SWITCHES
    if name.lstrip("_").startswith(("conv", "lstm")):
        getters.append(internals.uses_mkldnn)
    return tuple(getters)


def consult(t: Tracer, settings: Container[tuple[Any, ...]], name: str) -> tuple[Any, ...]:
    """Guard the switches that bear on the operator `name`, and give their values. The call has set `settings`."""
    getters = _getters(name, internals.is_deterministic())
    for getter in getters:
        t.pin(getter)
        if (getter,) not in settings and t.first(getter, consult):  # else the call has set it, or it has its guard
            asks(t, getter)
    return tuple([getter() for getter in getters])


def require_torchs_kernels(t: Tracer) -> None:
    """Refuse a call while an operator of torch's is overridden. Any other may call that one, out of our sight."""
    name = t.really(overrides.overridden_operator)
    test = overrides.still_overridden(name)
    t.guard(test.template, *test.operands, label=test.label)
    if name:
        fix = "define your kernel as a custom operator, and call that in its place."
        t.refuse(f"running operators while torch.library overrides {name},", Category.MODE, fix)


def filler(name: str, result: Any) -> float | None:
    """The number that deterministic algorithms fill the result of the operator `name` with, if there is one."""
    if name not in _UNFILLED or not (internals.is_deterministic() and internals.fills_new_memory()):
        return None
    if result.is_floating_point() or result.is_complex():
        return math.nan
    return True if result.dtype is torch.bool else torch.iinfo(result.dtype).max
