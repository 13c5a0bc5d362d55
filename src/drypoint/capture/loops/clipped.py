"""Python's `max(box[0], 0)` in a rolled loop, which gives a tensor in some turns and an `int` in others.

Each such question would double the ways through the turn. But as the bound of a slice, or in a sum with a tensor of
integers, the two act alike. So the program gets a stand-in that serves for that alone. Any other use starts the
recording again, and then the question is asked.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NoReturn

import torch

from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.pytrace import kinds, protocols
from drypoint.pytrace.hooks import ARITHMETIC, Operator
from drypoint.pytrace.sources import MISSING

_CHANGED = "changing in place a tensor that `min` or `max` may have given"
_SUMS = [op for op in ARITHMETIC if op.method in ("__add__", "__sub__") and not op.in_place]


class Clipped(kinds.Transient):
    """The stand-in. `tensor` has its value, and `note` tells the next attempt to do without it."""

    def __init__(self, t: TensorTracer, tensor: Any, note: Hashable) -> None:
        self.t, self.tensor, self.note = t, tensor, note

    def give_up(self) -> NoReturn:
        self.t.policy.start_again_knowing(self.note)


protocols.READERS[Clipped] = lambda t, value: value.give_up()


def _holds_integers(t: TensorTracer, value: Any) -> bool:
    return t.class_of(value) in t.plain_tensors and t.operate(lambda x: x.dtype is torch.int64, value)


def clipped(t: TensorTracer, function: Any, a: Any, b: Any) -> Any:
    """The `min` or `max` of an integer tensor without axes and an `int`, or MISSING."""
    tensor, limit = (b, a) if t.class_of(a) is int else (a, b)
    if not (t.turn and t.class_of(limit) is int and _holds_integers(t, tensor)) or t.is_transformed(tensor):
        return MISSING
    note = Clipped, (t.unwatched(t.place) or ())[:2]
    if note in t.notes or (type(limit) is int and abs(limit) >= 2**62) or t.operate(lambda x: x.dim(), tensor):
        return MISSING
    extreme = pw.maximum if function is max else pw.minimum

    def clip(x: Any) -> Any:
        result = t.proxy(extreme(t.value(x), t.numbers.value(limit, DType.i64)))
        x.state.storage.before_write.append(functools.partial(setattr, result.state.storage, "outdated", _CHANGED))
        return result

    return Clipped(t, t.operate(clip, tensor), note)


def in_sum(t: TensorTracer, a: Any, b: Any, op: Operator) -> tuple[Any, Any]:
    """The operands of `op`, one of which is a stand-in, as tensors."""
    ours, other = (a, b) if type(a) is Clipped else (b, a)
    if op not in _SUMS or not _holds_integers(t, other):
        ours.give_up()
    return (ours.tensor, b) if ours is a else (a, ours.tensor)


def in_slice(part: Any) -> Any:
    """A part of a tensor's index, with tensors for the stand-ins among its bounds."""
    if type(part) is not slice:
        return part
    start, stop = (x.tensor if type(x) is Clipped else x for x in (part.start, part.stop))
    return slice(start, stop, part.step)
