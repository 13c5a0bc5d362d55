"""Attention, one panel of queries to a task, with a running softmax over blocks of keys: memory is linear in length.

Everything is computed transposed, with a query in each lane. The softmax then needs no sum across lanes, its weights
come out as a packed panel, and keys and values are read in place. A very few queries go one at a time instead.
"""

import math
from collections.abc import Iterator, Sequence

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.kernels.pack import Axes, pack_block
from drypoint.codegen.llvm.approximations import exp_of_nonpositive
from drypoint.codegen.llvm.builder import Index, Pointer, Reg
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.llvm.shuffles import fold, transpose_block
from drypoint.codegen.matmul.dots import dot_products
from drypoint.codegen.matmul.tiles import Broadcasts, Vectors, multiply_block, row_table
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import FEW_ROWS, Attention, Expr, summed_in
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import bit_or, eq, fma, log, ne, where
from drypoint.ir.sizes import Size, at_most, ceil_div, hint, product, round_up, symbol

KEYS = 264  # in a block: whole tiles on every target


class Panel:
    """The queries from `first` that fill one panel, or are the last. Its blocks in scratch space are `[row][query]`."""

    def __init__(self, k: KernelFunction, kernel: Attention, batch: Sequence[Index], first: Index) -> None:
        self.k, self.kernel, self.batch, self.first = k, kernel, batch, first
        self.dtype = summed_in(kernel.q.dtype)
        self.lanes, self.width = k.target.lanes(self.dtype), k.target.panel(self.dtype)
        self.count = (
            self.width if kernel.queries % self.width == 0 else k.min(k.size(kernel.queries) - first, self.width)
        )
        self.zero = k.literal(0, self.dtype).widen(self.lanes)

    def block(self, rows: int) -> Pointer:
        return self.k.allocate(self.dtype, round_up(rows + self.k.target.rows, self.lanes) * self.width)

    def vectors(self, carried: list[Reg] | None = None, lanes: int = 0) -> Iterator[tuple[Index, Reg | None]]:
        """Each vector of queries, or each group of so many `lanes`, and which of its lanes are real."""
        lanes = lanes or self.lanes
        for start in self.k.loop(0, self.count, lanes, carried, entered=True):
            yield start, None if self.kernel.queries % lanes == 0 else self.k.first_lanes(self.count - start, lanes)

    def side_by_side(self) -> int:
        """How many queries take their softmax together, so that the CPU need not wait on one vector's steps."""
        filled = round_up(self.kernel.queries, self.lanes)
        return next((lanes for lanes in (self.width, 2 * self.lanes) if filled % lanes == 0), self.lanes)

    def pack(self, operand: Expr, columns: int) -> Pointer:
        """The transpose of these queries' rows of `operand`."""
        rows, depth = Axes((self.kernel.queries,), operand.strides[-2:-1]), Axes((columns,), operand.strides[-1:])
        pack_block(
            self.k,
            self.k.address(operand, self.batch),
            rows,
            self.first,
            self.count,
            depth,
            0,
            columns,
            block := self.block(columns),
            0,
        )
        return block

    def unpack(self, block: Pointer, target: Expr, columns: int) -> None:
        k, padded = self.k, hint(round_up(columns, self.lanes))
        transpose_block(block, self.width, turned := self.block(columns), padded, columns, self.count)
        copy_rows(
            turned,
            padded,
            k.address(target, [*self.batch, self.first]),
            k.size(target.strides[-2]),
            self.count,
            columns,
        )

    def visible_keys(self) -> tuple[Index, Index]:
        """A range outside which every key is masked for every one of these queries."""
        k, kernel = self.k, self.kernel
        stop = k.min(k.size(kernel.keys), self.first + self.count) if kernel.causal else k.size(kernel.keys)
        if kernel.bias is None:
            return 0, stop
        ends = [k.scalar(0), k.scalar(stop)]
        with k.repeat(ends) as leave:
            leave(ends[0] >= ends[1])
            seen = [k.literal(False, DType.bool).widen(self.lanes)] * 2
            for start, mask in self.vectors(seen):
                for side, key in enumerate((ends[0].index, ends[1].index - 1)):
                    shown = ne(self._bias(key, start, self.lanes, mask), -math.inf).widen(self.lanes)
                    seen[side] = seen[side] | (shown if mask is None else shown & mask)
            low, high = (fold(lanes, bit_or) for lanes in seen)
            leave(low & high)
            ends[:] = where(low, ends[0], ends[0] + 1), where(high, ends[1], ends[1] - 1)
        return ends[0].index, ends[1].index

    def key_count(self) -> Size:
        """What is known, before the run, of the number of visible keys."""
        kernel = self.kernel
        whole = kernel.bias is None and (
            not kernel.causal or (at_most(kernel.keys, kernel.queries) and at_most(kernel.queries, self.width))
        )
        return kernel.keys if whole else symbol("visible")

    def _bias(self, key: Index, start: Index, lanes: int, mask: Reg | None) -> Reg:
        assert self.kernel.bias
        bias = self.k.address(self.kernel.bias, [*self.batch, self.first + start, key])
        return load_wide(bias) if self.kernel.bias.strides[-2] == 0 else load_wide(bias, lanes, mask)

    def score(self, product: Reg, key: Index, start: Index, mask: Reg | None) -> Reg:
        k, kernel, lanes = self.k, self.kernel, product.width
        x = fma(product, kernel.scale, self._bias(key, start, lanes, mask)) if kernel.bias else product * kernel.scale
        if not kernel.causal:
            return x
        hidden = k.scalar(key - self.first - start).convert("trunc", DType.i32)
        return where(k.ramp(lanes, DType.i32) < hidden, -math.inf, x)

    def by_keys(self, operand: Expr, key: Index, size: Index, panel: Pointer, depth: int, result: Pointer) -> None:
        """`size` rows of `operand`, from `key`, times `panel`."""
        k, (down, across) = self.k, map(self.k.size, operand.strides[-2:])
        table = row_table(k, size, KEYS, lambda row: row * down)
        a = Broadcasts(k.address(operand, [*self.batch, key]), table, size, self.key_count(), across)
        multiply_block(k, a, Vectors(panel, self.count, self.kernel.queries, self.width, 0), result, self.width, depth)

    def over_keys(self, operand: Expr, key: Index, size: Index, weights: Pointer, columns: int, sums: Pointer) -> None:
        """Add to `sums` the transpose of those rows, times `weights`."""
        k, (down, across) = self.k, map(self.k.size, operand.strides[-2:])
        table = row_table(k, columns, columns, lambda column: column * across)
        a = Broadcasts(k.address(operand, [*self.batch, key]), table, columns, columns, down)
        multiply_block(
            k, a, Vectors(weights, self.count, self.kernel.queries, self.width, 0), sums, self.width, size, 1
        )

    def fill(self, block: Pointer, count: Index, number: float = 0) -> Pointer:
        for index in self.k.loop(0, count, self.lanes):
            (block + index).store(self.zero.literal(number).widen(self.lanes))
        return block


def copy_rows(
    source: Pointer, source_step: Index, target: Pointer, target_step: Index, rows: Index, columns: int
) -> None:
    k, lanes = source.k, source.k.target.lanes(source.dtype)
    for row in k.loop(0, rows):
        for column, mask in k.vectors(0, columns, lanes, columns):
            (target + (row * target_step + column)).store((source + (row * source_step + column)).load(lanes), mask)


def emit_attention(k: KernelFunction, kernel: Attention) -> Launch:
    width = k.target.panel(kernel.q.dtype)
    items = (*kernel.batch, ceil_div(kernel.queries, width))
    singly = all(x.strides[-1] == 1 for x in (kernel.q, kernel.k, kernel.v))
    for *batch, number in k.items(items):
        panel = Panel(k, kernel, batch, 0 if at_most(kernel.queries, width) else number * width)
        if singly and at_most(kernel.queries, FEW_ROWS):
            _each_query(panel)
        elif singly and not isinstance(kernel.queries, int):
            with k.when(few := k.test(panel.count, "sle", FEW_ROWS)):
                _each_query(panel)
            with k.when(~few):
                _whole_panel(panel)
        else:
            _whole_panel(panel)
    queries = min(width, max(hint(kernel.queries), 8))
    return k.finish(product(items), hint(kernel.keys) * queries * (kernel.head + kernel.value_head + 20) / panel.lanes)


def _larger(top: Reg, x: Reg) -> Reg:
    return where(top < x, x, top)  # NaN shows in its own weight


def _shift(top: Reg) -> Reg:
    return where(eq(top, -math.inf), 0, top)


def _whole_panel(p: Panel) -> None:
    k, kernel, lanes, width = p.k, p.kernel, p.side_by_side(), p.width
    queries, scores = p.pack(kernel.q, kernel.head), p.block(KEYS)
    sums = p.fill(p.block(kernel.value_head), kernel.value_head * width)
    maxima, totals = p.fill(k.allocate(p.dtype, width), width, -math.inf), p.fill(k.allocate(p.dtype, width), width)

    def rescale(start: Index, factor: Reg) -> None:
        for place in (sums + (row * width + start) for row in k.loop(0, kernel.value_head)):
            place.store(place.load(lanes) * factor)

    begin, end = p.visible_keys()
    for key in k.loop(begin, end, KEYS):
        size = k.min(end - key, KEYS)
        p.by_keys(kernel.k, key, size, queries, kernel.head, scores)
        for start, mask in p.vectors(lanes=lanes):
            old = (maxima + start).load(lanes)
            top = [old]
            for row in k.loop(0, size, 1, top, entered=True):
                place = scores + (row * width + start)
                place.store(x := p.score(place.load(lanes), key + row, start, mask))
                top[0] = _larger(top[0], x)
            shift, total = _shift(top[0]), [p.zero.literal(0).widen(lanes)]
            if not at_most(kernel.keys, KEYS):
                rescale(start, factor := exp_of_nonpositive(old - shift))
                total = [(totals + start).load(lanes) * factor]
            for row in k.loop(0, size, 1, total, entered=True):
                place = scores + (row * width + start)
                place.store(weight := exp_of_nonpositive(place.load(lanes) - shift))
                total[0] = total[0] + weight
            (maxima + start).store(top[0])
            (totals + start).store(total[0])
        p.over_keys(kernel.v, key, size, scores, kernel.value_head, sums)
    for start, mask in p.vectors(lanes=lanes):
        divisor = (totals + start).load(lanes)
        divisor = where(eq(divisor, 0), 1, divisor)
        rescale(start, 1 / divisor)
        for store in kernel.stores[1:]:
            value = _shift((maxima + start).load(lanes)) + log(divisor)
            k.address(store.target, [*p.batch, p.first + start]).store(value, mask)
    p.unpack(sums, kernel.stores[0].target, kernel.value_head)


def _each_query(p: Panel) -> None:
    k, kernel, lanes, batch = p.k, p.kernel, p.lanes, p.batch
    scores, group = k.allocate(p.dtype, kernel.keys + 2 * lanes), min(4, lanes)
    for query in k.loop(p.first, p.first + p.count):
        keys = k.min(k.size(kernel.keys), query + 1) if kernel.causal else k.size(kernel.keys)
        for key in k.loop(0, keys, group):
            rows = [k.address(kernel.k, [*batch, k.min(key + i, keys - 1)]) for i in range(group)]
            (scores + key).store(*dot_products([k.address(kernel.q, [*batch, query])], rows, kernel.head))
        top = [p.zero.literal(-math.inf).widen(lanes)]
        for key in k.loop(0, keys, lanes, top):
            mask, x = k.first_lanes(keys - key, lanes), (scores + key).load(lanes) * kernel.scale
            if kernel.bias:
                step = kernel.bias.strides[-1]
                offsets = None if step == 1 else k.ramp(lanes) * k.scalar(k.size(step))
                x = x + load_wide(k.address(kernel.bias, [*batch, query, key]), lanes, mask, offsets)
            (scores + key).store(x := where(mask, x, -math.inf))
            top[0] = _larger(top[0], x)
        shift, total = _shift(fold(top[0], _larger)), [p.zero]
        for key in k.loop(0, keys, lanes, total):
            (scores + key).store(weight := exp_of_nonpositive((scores + key).load(lanes) - shift))
            total[0] = total[0] + weight
        divisor = fold(total[0], Reg.__add__)
        divisor = where(eq(divisor, 0), 1, divisor)
        for first in range(0, kernel.value_head, 8 * lanes):
            starts = range(first, min(first + 8 * lanes, kernel.value_head), lanes)
            masks = [k.first_lanes(left, lanes) if (left := kernel.value_head - at) < lanes else None for at in starts]
            sums = [p.zero] * len(starts)
            for key in k.loop(0, keys, 1, sums):
                weight, row = (scores + key).load(), k.address(kernel.v, [*batch, key])
                sums[:] = [fma(weight, load_wide(row + at, lanes, on), s) for at, on, s in zip(starts, masks, sums)]
            for at, on, value in zip(starts, masks, sums):
                (k.address(kernel.stores[0].target, [*batch, query]) + at).store(value / divisor, on)
        for store in kernel.stores[1:]:
            k.address(store.target, [*batch, query]).store(shift + log(divisor))
