"""The loss of connectionist temporal classification.

A target is spelled out as *states*, with a blank before and after each of its labels. At each step of time a path stays
in its state, moves to the next, or skips a blank between two different labels.
"""

import functools
import math
from typing import Any

from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value
from drypoint.ir.pointwise import where
from drypoint.ir.sizes import Size, Sym, product
from drypoint.lowering.assumptions import is_at_most
from drypoint.lowering.helpers import (
    along,
    assume_filled,
    conform,
    count,
    expand,
    flattened,
    full,
    insist,
    positions,
    to,
)
from drypoint.lowering.indexing import take, take_along
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import pad, stack, transpose, unsqueeze


def _column(lengths: Any, batch: Size) -> Value:
    vector = flattened(lengths) if isinstance(lengths, Value) else stack([count(size, DType.i64) for size in lengths])
    return unsqueeze(conform(to(vector, DType.i64), (batch,)), 1)


def _shifted(x: Value, places: int, fill: Any = -math.inf) -> Value:
    return pad(x, [places], [-places], fill)


def _log_sum(*terms: Value) -> Value:
    """Rounded once at the size of the terms, as in eager: over many steps that is most of the error."""
    top = functools.reduce(pw.maximum, terms)
    top = where(pw.eq(top, -math.inf), 0, top)
    return pw.log(functools.reduce(pw.add, [pw.exp(term - top) for term in terms])) + top


class _Lattice:
    """`labels` is `[batch, state]`, and `scores` holds their log-probabilities at each time."""

    def __init__(self, x: Value, targets: Value, times: Value, lengths: Value, blank: Size, states: Size) -> None:
        self.times, self.states, self.last = times, ops.iota(size=states), 2 * lengths
        if targets.rank == 1:
            starts = ops.scan(lengths, combine="add", axis=0) - lengths
            insist(pw.eq(reduced(lengths, "add"), targets.shape[0]), "the lengths do not add up to the targets")
        else:
            starts = positions(lengths.shape, 0) * conform(targets, (x.shape[1], targets.shape[1])).shape[1]
            insist(lengths <= targets.shape[1], "a length is past the end of its target")
        labels = take(flattened(to(targets, DType.i64)), 0, starts + (self.states >> 1))
        self.labels = where(pw.eq(self.states & 1, 1) & (self.states < self.last), labels, blank)
        insist((self.labels >= 0) & (self.labels < x.shape[2]), "a target class is out of range")
        self.places = [positions(x.shape, 0), positions(self.labels.shape, 0), self.labels]
        self.scores = where(self.states <= self.last, ops.gather(x, *self.places), -math.inf)

    def paths(self, direction: int) -> tuple[Value, Value]:
        """The log-probability of reaching each state at each time from one end, and those at the other end."""
        length = self.scores.shape[0]

        def step(i: Value, reached: Value, history: Value, scores: Value, skips: Value, times: Value) -> list[Value]:
            time = i if direction > 0 else -i + (length - 1)
            skipped = where(skips, _shifted(reached, 2 * direction), -math.inf)
            ways = _log_sum(reached, _shifted(reached, direction), skipped)
            reached = where(time < times, ways + take(scores, 0, time), reached)
            return [reached, ops.scatter(history, reached, time, combine=None)]

        skips = pw.ne(self.labels, _shifted(self.labels, 2 * direction, -1))
        start = where(pw.eq(self.states, 0 if direction > 0 else self.last), self.scores.literal(0), -math.inf)
        carried = [expand(start, self.labels.shape), full(self.scores.shape, 0, self.scores.dtype)]
        reached, history = repeat(length, step, carried, [self.scores, skips, self.times])
        return history, reached


@lowers("_ctc_loss", sized_by_data=(1, 2))
def _loss(
    x: Value, targets: Value, times: Any, lengths: Any, blank: Size = 0, zero_infinity: bool = False, *, found: Sym
) -> list[Value]:
    only_if(x.dtype in FLOATS and is_at_most(1, product(targets.shape)))
    assume_filled(x.shape)
    times, lengths = _column(times, x.shape[1]), _column(lengths, x.shape[1])
    insist((lengths >= 0) & (times >= 0) & (times <= x.shape[0]), "a length is out of range")
    control.bind(2 * pw.minimum(reduced(lengths, "maximum"), product(targets.shape)) + 1, size=found)
    history, reached = _Lattice(x, targets, times, lengths, blank, found).paths(1)
    ends = [where(2 * lengths >= back, take_along(reached, 1, 2 * lengths - back), -math.inf) for back in (0, 1)]
    return [-flattened(_log_sum(*ends)), transpose(history, 0, 1)]


@lowers("_ctc_loss_backward")
def _loss_backward(
    grad: Value,
    x: Value,
    targets: Value,
    times: Any,
    lengths: Any,
    losses: Value,
    forward: Value,
    blank: Size,
    zero_infinity: bool = False,
) -> Value:
    only_if(x.dtype in FLOATS and is_at_most(1, product(targets.shape)))
    times, losses = _column(times, x.shape[1]), along(losses, 1, 3)
    lattice = _Lattice(x, targets, times, _column(lengths, x.shape[1]), blank, forward.shape[2])
    through = pw.exp(transpose(forward, 0, 1) + lattice.paths(-1)[0] + losses - lattice.scores)
    through = where(lattice.states <= lattice.last, through, 0)
    shares = ops.scatter(full(x.shape, 0, x.dtype), through, *lattice.places, combine="add")
    slopes = (pw.exp(x) - shares + (x + losses) * 0) * along(grad, 1, 3)  # as in eager, an infinity gives NaN
    counted = positions(x.shape, 0) < times
    return where(counted & ~pw.isinf(losses) if zero_infinity else counted, slopes, 0)
