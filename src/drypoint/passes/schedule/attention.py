"""Schedule attention and its gradients."""

from collections.abc import Sequence

from drypoint.ir import strides as layout
from drypoint.ir.kernels import FEW_ROWS, Attention, AttentionBackward, Expr, Store
from drypoint.ir.sizes import Shape, at_most, hint
from drypoint.passes.schedule.lazy import Lazy, Program

_LONG = 384  # so many queries read the keys and values often enough for those to be worth making contiguous


def _kernel(program: Program, operands: Sequence[Lazy], scale: float, causal: bool, in_place: bool) -> Attention:
    """With no stores yet. Half floats are read `in_place` if they are contiguous."""
    q, k, v, *bias = operands
    narrow = [x.unwidened() for x in (q, k, v)]
    if in_place and all(x.order()[-1] == len(x.shape) - 1 and x.shape[-1] != 1 for x in narrow):
        narrow = [program.realise(x) for x in narrow]
        q, k, v = narrow if all(x.expr.strides[-1] == 1 for x in narrow) else (q, k, v)
    elif hint(q.shape[-2]) >= _LONG:
        k, v = (program.realise(x, range(len(x.shape))) for x in (k, v))
    mask = program.unit_stride(bias[0], len(q.shape) - 2).expr if bias else None
    head, value_head = q.shape[-1], v.shape[-1]
    assert isinstance(head, int) and isinstance(value_head, int)
    queries, keys, values = (program.realise(x).expr for x in (q, k, v))
    return Attention(
        q.shape[:-2], q.shape[-2], k.shape[-2], head, value_head, queries, keys, values, mask, scale, causal, ()
    )


def _by_position(shape: Shape) -> Shape:
    """Positions outside the heads, so that the usual transpose and reshape after attention are free."""
    last = len(shape) - 1
    first = min(1, last - 2)
    return layout.dense(shape, (*range(first), last - 1, *range(first, last - 1), last))


def _stores(results: Sequence[Lazy]) -> tuple[Store, ...]:
    return tuple(Store(x.expr, Expr("result", x.expr.dtype)) for x in results)


def attention(program: Program, operands: Sequence[Lazy], scale: float, causal: bool, logsumexp: bool) -> list[Lazy]:
    q, _, v = operands[:3]
    shape = (*q.shape[:-1], v.shape[-1])
    results = [program.allocate(q.expr.dtype, shape, _by_position(shape), operands)]
    if logsumexp:
        results.append(program.allocate(q.expr.dtype, shape[:-1], layout.dense(shape[:-1]), operands))
    kernel = _kernel(program, operands, scale, causal, at_most(q.shape[-2], FEW_ROWS))
    program.emit(kernel._replace(stores=_stores(results)))
    return results


def attention_backward(program: Program, operands: Sequence[Lazy], scale: float, causal: bool) -> list[Lazy]:
    gradient, *statistics = operands[:3]
    results = [program.allocate(x.expr.dtype, x.shape, _by_position(x.shape), operands) for x in operands[3:6]]
    logsumexp, delta = (program.unit_stride(x, len(x.shape) - 1).expr for x in statistics)
    forward = _kernel(program, operands[3:], scale, causal, False)
    program.emit(AttentionBackward(forward, program.realise(gradient).expr, logsumexp, delta, _stores(results)))
    return results
