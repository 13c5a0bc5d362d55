"""A 3 by 3 convolution by Winograd's F(2, 3): 16 products for each square of 2 by 2 results, in place of 36.

A task transforms its squares and its weights, a chunk of channels at a time, into 16 planes each. It multiplies the
planes pairwise, and transforms the 16 results back. All of that stays in its cache.

The transforms subtract, which turns an infinity into NaN. So a result that is not finite is summed again, directly.
"""

import functools
from collections.abc import Callable, Sequence

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.kernels.loops import map_results
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.matmul.tiles import Broadcasts, Coming, Vectors, multiply_block, row_table
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Contraction
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import fma, isnan
from drypoint.ir.sizes import at_most, ceil_div, hint, product, round_up

_PLANES = 16
_SKEW = 16  # elements between planes, or all would fall into one set of the cache


def _inputs(d: Sequence[Reg]) -> list[Reg]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _weights(g: Sequence[Reg]) -> list[Reg]:
    ends = g[0] + g[2]
    return [g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]]


def _results(m: Sequence[Reg]) -> list[Reg]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _transform(module: Module, name: str, rule: Callable[[Sequence[Reg]], list[Reg]], side: int) -> None:
    """Apply `rule` along both axes of a square of vectors, for `count` lanes. The results go `target_step` apart.

    The square's rows and columns are evenly spaced but for the last of each, which has an offset of its own.
    """
    names = ("down", "across", "last_down", "last_across", "target_step", "count")
    k = Function(module, name, ", ".join(["ptr %source, ptr %target", *(f"i64 %{n}" for n in names)]), "internal void")
    down, across, last_down, last_across, target_step, count = (Int(k, f"%{n}") for n in names)
    lanes = k.target.lanes(DType.f32)
    columns = [*(across * j for j in range(side - 1)), last_across]
    for lane in k.loop(0, count, lanes):
        source, target = (Pointer(k, name, DType.f32) + lane for name in ("%source", "%target"))
        rows = [source + offset for offset in (*(down * i for i in range(side - 1)), last_down)]
        halfway = [rule([(row + column).load(lanes) for column in columns]) for row in rows]
        for value in (value for row in zip(*map(rule, zip(*halfway))) for value in row):
            target.store(value)
            target += target_step
    k.do("ret void")


def _is_spoilt(rows: Sequence[Pointer], count: Index) -> Reg:
    """Whether any of the first `count` elements of these rows may be infinite or NaN."""
    k = rows[0].k
    lanes = k.target.lanes(DType.f32)
    zero = k.literal(0, DType.f32).widen(lanes)
    total = [zero]
    for lane in k.loop(0, count, lanes, total, entered=True):
        total[0] = fma(functools.reduce(Reg.__add__, [(row + lane).load(lanes) for row in rows]), zero, total[0])
    return isnan(total[0]).any()


def _redo_unless_finite(module: Module, name: str, channels: int) -> None:
    """Sum one pixel's `count` results directly, from its window and the packed weights, if any is not finite."""
    parameters = "ptr %results, ptr %window, ptr %packed, i64 %down, i64 %across, i64 %count"
    k = Function(module, name, parameters, "internal void")
    results, window, packed = (Pointer(k, f"%{n}", DType.f32) for n in ("results", "window", "packed"))
    down, across, count = (Int(k, f"%{n}") for n in ("down", "across", "count"))
    lanes, width = k.target.lanes(DType.f32), k.target.panel(DType.f32)
    zero = k.literal(0, DType.f32).widen(lanes)
    with k.when(_is_spoilt([results], count)):
        for lane in k.loop(0, count, lanes, entered=True):
            total, weights = [zero], packed + (lane // width * (9 * channels * width) + lane % width)
            for row, column, channel in k.nest((3, 3, channels), total):
                weight = (weights + ((row * 3 + column) * channels + channel) * width).load(lanes)
                total[0] = fma((window + (row * down + column * across + channel)).load(), weight, total[0])
            (results + lane).store(total[0])
    k.do("ret void")


def emit_winograd(k: KernelFunction, kernel: Contraction) -> Launch:
    (groups, images, height, breadth, filters), channels = kernel.shape, hint(kernel.depth[-1])
    block, columns, chunk = kernel.tiling.rows, kernel.tiling.columns, kernel.tiling.depth
    squares, width = (images, ceil_div(height, 2), ceil_div(breadth, 2)), k.target.panel(DType.f32)
    down, across = (k.size(stride) for stride in kernel.a.strides[5:7])
    rows, step = hint(round_up(block, k.target.rows)), columns + k.target.lanes(DType.f32)
    sizes = input_plane, weight_plane, sum_plane = [
        size + _SKEW for size in (rows * chunk, chunk * columns, rows * step)
    ]
    inputs, weights, sums = (k.allocate(DType.f32, _PLANES * size) for size in sizes)
    results, tap = k.allocate(DType.f32, 4 * step), channels * width

    def transform(rule: Callable[..., list[Reg]], side: int, *arguments: Pointer | Index) -> None:
        k.call("void", k.module.helper(_transform, rule, side), *arguments)

    def corner(square: Index) -> list[Index]:
        image, y, x = k.coordinates(first + square, squares)
        return [group, image, y * 2, x * 2]

    blocks = (ceil_div(product(squares), block), ceil_div(filters, columns))
    flip = 1 if hint(product(squares)) > 2 * hint(filters) else -1
    for outer, group, inner in k.items((blocks[::flip][0], groups, blocks[::flip][1])):
        row_block, column_block = (outer, inner)[::flip]
        filters_of_task = k.address(kernel.b, [group]) + column_block * (columns * 9 * channels)
        first, first_column = row_block * block, column_block * columns
        count = k.size(product(squares))
        count = count if at_most(product(squares), block) else k.min(count - first, block)
        extent = columns if filters % columns == 0 else k.min(k.size(filters) - first_column, columns)
        table = row_table(k, count, block, lambda row: row * chunk)
        for start in k.loop(0, channels, chunk):
            for square in k.loop(0, count):
                point = corner(square)
                # A square that overhangs the edge reads its third row or column twice, for results that are dropped.
                last = [k.min(k.size(size) + 1 - at, 3) for size, at in zip((height, breadth), point[2:])]
                source, target = k.address(kernel.a, point) + start, inputs + square * chunk
                transform(
                    _inputs, 4, source, target, down, across, last[0] * down, last[1] * across, input_plane, chunk
                )
            packed = filters_of_task + start * width
            for lane in k.loop(0, extent, width):
                source, target = packed + lane * (9 * channels), weights + lane * chunk
                transform(_weights, 3, source, target, 3 * tap, tap, 6 * tap, 2 * tap, weight_plane, chunk * width)
            more = k.test(start + chunk, "slt", channels)
            following = packed + k.choose(more, chunk * width, 9 * channels * columns - start * width)
            for plane in k.loop(0, _PLANES):
                a = Broadcasts(inputs + plane * input_plane, table, count, product(squares), 1)
                b = Vectors(weights + plane * weight_plane, extent, filters, width, chunk * width)
                coming = Coming(following + plane * 9 // _PLANES * tap, width, width * width, 9 * tap)
                multiply_block(k, a, b, sums + plane * sum_plane, step, chunk, start, coming)
        for square in k.loop(0, count):
            spacing = (4 * sum_plane, sum_plane, 12 * sum_plane, 3 * sum_plane)
            transform(_results, 4, sums + square * step, results, *spacing, step, extent)
            (_, image, y, x), spoilt = corner(square), _is_spoilt([results + i * step for i in range(4)], extent)
            for i in k.loop(0, k.min(k.size(height) - y, 2), entered=True):
                for j in k.loop(0, k.min(k.size(breadth) - x, 2), entered=True):
                    values, pixel = results + (i * 2 + j) * step, [group, image, y + i, x + j]
                    with k.when(spoilt):
                        direct = (k.address(kernel.a, pixel), filters_of_task)
                        redo = k.module.helper(_redo_unless_finite, channels)
                        k.call("void", redo, values, *direct, down, across, extent)
                    map_results(k, kernel.stores, pixel, values, first_column, extent, filters, columns)
    return k.finish(groups * product(blocks), block * columns * channels / 2)
