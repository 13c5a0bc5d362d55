"""Schedule the ops of integer precision."""

from collections.abc import Callable
from typing import Any

from drypoint.ir import integers
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Op
from drypoint.ir.kernels import NO_GUARD, Contraction, Expr, Recode, Store, permuted, restride
from drypoint.ir.sizes import Shape, ceil_div, product
from drypoint.passes.schedule.lazy import Lazy, Program
from drypoint.passes.schedule.tiling import integer_tiling


def _row_starts(result: Lazy, source: Lazy, kept: int) -> Store:
    """The store of `source` to `result`, whose first `kept` axes are its own."""
    strides = result.expr.strides[:kept] + (0,) * (len(source.shape) - kept)
    return Store(result.expr._replace(strides=strides), source.expr)


def _dense(program: Program, dtype: DType, shape: Shape, *sources: Lazy) -> Lazy:
    return program.allocate(dtype, shape, layout.dense(shape), sources)


def _quantise_rows(program: Program, x: Lazy, *, bits: int, run: int) -> Lazy:
    *rows, depth = x.shape
    if x.order()[-1] != len(rows):  # a transposing loop is far quicker than reading across the rows
        x = program.unit_stride(x, len(rows))
    result = _dense(program, DType.i32, (*rows, ceil_div(depth, run), integers.row_words(bits, run)), x)
    program.emit(Recode("quantise_rows", x.shape, bits, run, (_row_starts(result, x, len(rows)),)))
    return result


def _quantise_weights(program: Program, weight: Lazy, *, bits: int, run: int, panel: int) -> list[Lazy]:
    *batch, columns, taps, depth = weight.shape
    words = taps * ceil_div(depth, run) * integers.weight_words(bits, run)
    results = [
        _dense(program, DType.i32, (*batch, ceil_div(columns, panel), words, panel), weight),
        _dense(program, DType.f32, (*batch, columns), weight),
    ]
    stores = tuple(_row_starts(result, weight, len(batch) + 1) for result in results)
    program.emit(Recode("quantise_weights", weight.shape, bits, run, stores, panel))
    return results


def _dequantise_weights(program: Program, words: Lazy, *, bits: int, run: int, depth: int) -> Lazy:
    result = _dense(program, DType.f32, (*words.shape[:-1], depth), words)
    store = _row_starts(result, words, len(words.shape) - 1)
    program.emit(Recode("dequantise_weights", words.shape, bits, run, (store,), depth=depth))
    return result


def _has_whole_matrices(weights: Lazy) -> bool:
    """Whether each matrix is dense in memory. It may be one of a stack that an index picks, as an expert is."""
    leaf, inner = weights.expr, range(len(weights.shape) - 3, len(weights.shape))
    if (
        leaf.op != "load"
        or leaf.args[1:] not in ((), (NO_GUARD,))
        or any(x.varies(axis) for x in leaf.args for axis in inner)
    ):
        return False
    return layout.same(weights.shape[-3:], leaf.strides[-3:], layout.dense(weights.shape[-3:]))


def _integer_product(program: Program, a: Lazy, b: Lazy, *, bits: int, run: int, axes: int, columns: int) -> Lazy:
    batch, split = len(b.shape) - 3, len(a.shape) - 1 - axes
    if not (a.expr.plain and a.expr.strides[-1] == 1):
        a = program.place(a, layout.dense(a.shape))
    if not _has_whole_matrices(b):
        b = program.place(b, layout.dense(b.shape))
    shape, depth = (*a.shape[:split], columns), (*a.shape[split:-1], integers.weight_words(bits, run))
    result = _dense(program, DType.f32, shape, a, b)
    rows = a.expr._replace(strides=(*a.expr.strides[:split], 0, *a.expr.strides[split:]))
    weights = restride(b.expr, lambda old: old[:batch] + (0,) * (len(shape) + len(depth) - batch))
    order = [axis for axis, size in enumerate(shape) if size != 1 or axis < batch or axis == split]
    operands = permuted((rows, weights), [*order, *range(len(shape), len(shape) + len(depth))])
    stores = permuted((Store(result.expr, Expr("result", DType.f32)),), order)
    sizes = (product(shape[:batch]), product(shape[batch:-1]), columns, product(depth[:-1]) * run)
    tiling = integer_tiling(program.target, bits, run, *sizes)
    program.emit(Contraction(layout.pick(shape, order), batch, depth, operands[0], operands[1], tiling, stores))
    return result


RULES: dict[Op, Callable[..., Any]] = {
    integers.quantise_rows: _quantise_rows,
    integers.quantise_weights: _quantise_weights,
    integers.dequantise_weights: _dequantise_weights,
    integers.integer_product: _integer_product,
}
