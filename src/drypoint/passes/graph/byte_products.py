"""Multiply matrices of int8, over their whole range, with the exact sums of int32.

The depth is cut into parts whose sums float32 holds exactly. A few rows go through the float kernels, which read the
weights as bytes where they lie. More go through the 16-bit product of `ir.integers`, with scales of one.
"""

import functools

from drypoint.ir import integers, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import at_most, ceil_div, hint

_EXACT_DEPTH = 2**24 // 128**2
_FEW_ROWS = 8
_ONE = 0x3F800000  # the bits of 1.0


def byte_product(a: Value, b: Value) -> Value:
    """`[rows, depth]` by `[depth, columns]`. Only the number of rows may be symbolic."""
    depth, sums = hint(a.shape[1]), []
    multiply = _in_floats if at_most(a.shape[0], _FEW_ROWS) else _in_pairs
    for start in range(0, depth, _EXACT_DEPTH):
        size = min(_EXACT_DEPTH, depth - start)
        parts = (ops.slice_(x, axis=axis, start=start, size=size, step=1) for x, axis in ((a, 1), (b, 0)))
        sums.append(ops.cast(multiply(*parts), dtype=DType.i32))
    return functools.reduce(pw.add, sums)


def _in_floats(a: Value, b: Value) -> Value:
    return ops.matmul(ops.cast(a, dtype=DType.f32), ops.cast(b, dtype=DType.f32))


def _filled(x: Value, *more: int, value: int = 0) -> Value:
    return ops.pad(x, low=(0,) * x.rank, high=more, value=value) if any(more) else x


def _words(x: Value, runs: int, run: int) -> Value:
    """`[rows, runs, run / 2]`. A word pairs an element with the one half a run on, so that both load as vectors."""
    x = ops.reshape(_filled(x, 0, runs * run - hint(x.shape[1])), shape=(x.shape[0], runs, run))
    low, high = (
        ops.cast(ops.slice_(x, axis=2, start=start, size=run // 2, step=1), dtype=DType.i32) for start in (0, run // 2)
    )
    return (low & 0xFFFF) | pw.shift_left(high, 16)


def _in_pairs(a: Value, b: Value) -> Value:
    (depth, columns), grain = map(hint, b.shape), integers.grain(16)
    runs, panels = hint(ceil_div(depth, integers.LONGEST_RUN)), hint(ceil_div(columns, integers.PANEL))
    run = hint(ceil_div(depth, runs * grain)) * grain
    rows = _filled(_words(a, runs, run), 0, 0, integers.TRAILER, value=_ONE)
    weights = _words(_filled(ops.permute(b, axes=(1, 0)), panels * integers.PANEL - columns, 0), runs, run)
    weights = ops.permute(ops.reshape(weights, shape=(panels, integers.PANEL, runs * run // 2)), axes=(0, 2, 1))
    return integers.integer_product(rows, weights, bits=16, run=run, axes=1, columns=columns)
