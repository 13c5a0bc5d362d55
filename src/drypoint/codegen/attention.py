"""Attention, one panel of queries to a task, with a running softmax over blocks of keys: memory is linear in length.

Everything is computed transposed, with a query in each lane. The softmax then needs no sum across lanes, its weights
come out as a packed panel, and keys and values are read in place.
"""

import math

from drypoint.codegen.approximations import exp_of_nonpositive
from drypoint.codegen.builder import Index, Pointer, Reg
from drypoint.codegen.kernel import KernelFunction
from drypoint.codegen.pack import Axes, pack_block
from drypoint.codegen.tiles import multiply_block, transpose_block
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Attention
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import eq, fma, where
from drypoint.ir.sizes import at_most, ceil_div, hint, product, round_up, symbol

_KEYS = 264  # in a block: whole tiles on every target


def emit_attention(k: KernelFunction, kernel: Attention) -> Launch:
    dtype, head, value_head = kernel.q.dtype, kernel.head, kernel.value_head
    lanes, width = k.target.lanes(dtype), k.target.panel(dtype)
    starts = range(0, width, lanes)
    padded = hint(round_up(value_head + k.target.rows, lanes))
    panel, scores = k.allocate(dtype, head * width), k.allocate(dtype, _KEYS * width)
    sums, turned = k.allocate(dtype, padded * width), k.allocate(dtype, width * padded)
    zero = k.literal(0, dtype).widen(lanes)
    items = (*kernel.batch, ceil_div(kernel.queries, width))

    def key(number: Index) -> Pointer:
        return k.address(kernel.k, [*batch, block + number])

    def value(column: Index) -> Pointer:
        return k.address(kernel.v, [*batch, block, column])

    def score(number: Index, start: int) -> Reg:
        x = (scores + (number * width + start)).load(lanes)
        if kernel.bias is None:
            x = x * kernel.scale
        else:
            bias = k.address(kernel.bias, [*batch, first + start, block + number])
            x = fma(x, kernel.scale, bias.load() if kernel.bias.strides[-2] == 0 else bias.load(lanes, masks[start]))
        if kernel.causal:
            hidden = k.scalar(k.min(block + number - first, width) - start).convert("trunc", DType.i32)
            x = where(k.ramp(lanes, DType.i32) < hidden, -math.inf, x)
        return x

    for *batch, number in k.items(items):
        first, ragged = number * width, kernel.queries % width != 0
        count = k.min(k.size(kernel.queries) - first, width) if ragged else width
        masks = {start: k.first_lanes(count - start, lanes) if ragged else None for start in starts}
        queries, depth = Axes((kernel.queries,), kernel.q.strides[-2:-1]), Axes((head,), kernel.q.strides[-1:])
        pack_block(k.address(kernel.q, batch), queries, first, count, depth, 0, head, panel, 0)
        keys = k.min(k.size(kernel.keys), first + count) if kernel.causal else k.size(kernel.keys)
        for index in k.loop(0, value_head * width, lanes):
            (sums + index).store(zero)
        state = [zero.literal(-math.inf).widen(lanes)] * len(starts) + [zero] * len(starts)  # maxima, then totals
        single = at_most(kernel.keys, _KEYS)
        for block in k.loop(0, 1 if single else keys, _KEYS, state):
            size, columns = k.min(keys - block, _KEYS), (count, kernel.queries)
            rows = (size, symbol("visible") if kernel.causal else kernel.keys)
            multiply_block(
                k, key, rows, kernel.k.strides[-1], panel, 0, columns, scores, width, head, k.test(0, "ne", 0)
            )
            maxima = state[: len(starts)]
            for row in k.loop(0, size, 1, maxima):
                for i, start in enumerate(starts):
                    x = score(row, start)
                    (scores + (row * width + start)).store(x)
                    maxima[i] = where(maxima[i] < x, x, maxima[i])  # NaN shows in its own weight, below
            shifts = [where(eq(top, -math.inf), 0, top) for top in maxima]
            factors = [zero if single else exp_of_nonpositive(old - shift) for old, shift in zip(state, shifts)]
            totals = [total * factor for total, factor in zip(state[len(starts) :], factors)]
            for row in k.loop(0, size, 1, totals):
                for i, start in enumerate(starts):
                    place = scores + (row * width + start)
                    place.store(weight := exp_of_nonpositive(place.load(lanes) - shifts[i]))
                    totals[i] = totals[i] + weight
            for row in k.loop(0, 0 if single else value_head):
                for start, factor in zip(starts, factors):
                    place = sums + (row * width + start)
                    place.store(place.load(lanes) * factor)
            rows, later = (value_head, value_head), k.test(block, "ne", 0)
            multiply_block(k, value, rows, kernel.v.strides[-2], scores, 0, columns, sums, width, size, later)
            state[:] = maxima + totals
        scales = [where(eq(total, 0), 0, 1 / total) for total in state[len(starts) :]]
        for row in k.loop(0, value_head):
            for start, scale in zip(starts, scales):
                place = sums + (row * width + start)
                place.store(place.load(lanes) * scale)
        transpose_block(sums, width, turned, padded, value_head, count)
        for row in k.loop(0, count):
            result = k.address(kernel.stores[0].target, [*batch, first + row])
            for column, mask in k.vectors(0, value_head, lanes, value_head):
                (result + column).store((turned + (row * padded + column)).load(lanes), mask)
    return k.finish(product(items), hint(kernel.keys) * width * (head + value_head + 20) / lanes / 2)
