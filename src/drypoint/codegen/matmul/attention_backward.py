"""The gradients of attention, one head to a task. The weights are computed again, a block at a time."""

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.kernels.pack import Axes, pack_block
from drypoint.codegen.llvm.approximations import exp_of_nonpositive
from drypoint.codegen.llvm.builder import Index, Pointer
from drypoint.codegen.matmul.attention import KEYS, Panel, copy_rows
from drypoint.codegen.matmul.tiles import Broadcasts, Vectors, multiply_block, row_table
from drypoint.ir.kernels import AttentionBackward, Expr
from drypoint.ir.plan import Launch
from drypoint.ir.sizes import hint, product, round_up


def emit_attention_backward(k: KernelFunction, backward: AttentionBackward) -> Launch:
    kernel, (dq, dk, dv) = backward.forward, [store.target for store in backward.stores]
    dtype, heads = dq.dtype, (kernel.head, kernel.value_head)
    lanes, width, keys = k.target.lanes(dtype), k.target.panel(dtype), k.size(kernel.keys)
    steps = [hint(round_up(head, lanes)) for head in heads]
    key_sums, value_sums = (k.allocate(dtype, (kernel.keys + k.target.rows) * step) for step in steps)

    def as_vectors(operand: Expr, head: int) -> Vectors:
        """The panel's rows of `operand`, with the head along the lanes."""
        source, (down, across) = k.address(operand, [*batch, first]), operand.strides[-2:]
        if across == 1 and head % lanes == 0:
            return Vectors(source, head, head, k.size(down), width)
        space = k.allocate(dtype, round_up(head, width) * width)
        pack_block(
            k,
            source,
            Axes((head,), (across,)),
            0,
            head,
            Axes((kernel.queries,), (down,)),
            0,
            p.count,
            space,
            width * width,
        )
        return Vectors(space, head, head, width, width * width)

    def add_to_keys(weights: Pointer, b: Vectors, sums: Pointer, step: Index) -> None:
        p.fill(weights + size * width, width)  # the rows that only fill up a tile must add nothing
        a = Broadcasts(weights, row_table(k, size + 1, KEYS + 1, lambda row: row * width), size, p.key_count(), 1)
        multiply_block(k, a, b, sums + key * step, step, p.count, 1)

    for batch in k.items(kernel.batch):
        for sums, step in zip((key_sums, value_sums), steps):
            for index in k.loop(0, keys * step, lanes):
                (sums + index).store(k.literal(0, dtype).widen(lanes))
        for first in k.loop(0, k.size(kernel.queries), width):
            p = Panel(k, kernel, batch, first)
            queries, gradients = p.pack(kernel.q, kernel.head), p.pack(backward.gradient, kernel.value_head)
            query_rows, gradient_rows = map(as_vectors, (kernel.q, backward.gradient), heads)
            weights, slopes, query_sums = (
                p.block(KEYS),
                p.block(KEYS),
                p.fill(p.block(kernel.head), kernel.head * width),
            )
            begin, end = p.visible_keys()
            for key in k.loop(begin, end, KEYS):
                size = k.min(end - key, KEYS)
                p.by_keys(kernel.k, key, size, queries, kernel.head, weights)
                p.by_keys(kernel.v, key, size, gradients, kernel.value_head, slopes)
                for start, mask in p.vectors():
                    logsumexp, delta = (
                        k.address(x, [*batch, first + start]).load(*((lanes, mask) if x.strides[-1] else ()))
                        for x in (backward.logsumexp, backward.delta)
                    )
                    for row in k.loop(0, size, entered=True):
                        weight, slope = weights + (row * width + start), slopes + (row * width + start)
                        weight.store(
                            x := exp_of_nonpositive(p.score(weight.load(lanes), key + row, start, mask) - logsumexp)
                        )
                        slope.store(x * (slope.load(lanes) - delta) * kernel.scale)
                add_to_keys(weights, gradient_rows, value_sums, steps[1])
                add_to_keys(slopes, query_rows, key_sums, steps[0])
                p.over_keys(kernel.k, key, size, slopes, kernel.head, query_sums)
            p.unpack(query_sums, dq, kernel.head)
        for sums, step, target, head in zip((key_sums, value_sums), steps, (dk, dv), heads):
            copy_rows(sums, step, k.address(target, batch), k.size(target.strides[-2]), keys, head)
    return k.finish(product(kernel.batch), hint(kernel.keys * kernel.queries) * (2 * sum(heads) + 20) / lanes)
