"""Schedule the ops on complex numbers. Their parts are read where they lie, as floats in a complex buffer."""

from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import TensorType
from drypoint.ir.kernels import (
    NO_SHIFT,
    Expr,
    Fourier,
    FourierTables,
    FourierTransform,
    Store,
    leaves,
    literal,
    permuted,
    restride,
)
from drypoint.ir.sizes import Size, divide, hint
from drypoint.passes.schedule.lazy import Lazy, Program

_SHORT = 64  # fewer points than this do not fill the vectors of their own transform


def _terms(expr: Expr) -> int:
    return bool(expr.args) + sum(map(_terms, expr.args))


def _part(z: Expr, number: int) -> Expr:
    """The real (0) or the imaginary (1) part."""
    if z.op == "complex":
        return z.args[number]
    args = z.args
    if args and args[0] != NO_SHIFT:
        args = (Expr("mul", DType.i64, (args[0], literal(2, DType.i64))), args[1])
    return Expr("load", z.dtype.real, args, z.buffer, tuple(2 * step for step in z.strides), 2 * z.offset + number)


def parts(z: Lazy) -> list[Lazy]:
    return [Lazy(z.shape, part, _terms(part)) for part in (_part(z.expr, 0), _part(z.expr, 1))]


def joined(z: Lazy) -> Lazy:
    """`z`, which is made of two parts. If those are neighbours in memory, it is just a load."""
    real, imaginary = z.expr.args
    halves = [divide(amount, 2) for amount in (real.offset, *real.strides)]
    if not real.plain or imaginary != real._replace(offset=real.offset + 1) or None in halves:
        return z
    offset, *strides = (half or 0 for half in halves)
    return Lazy(z.shape, real._replace(dtype=z.expr.dtype, strides=tuple(strides), offset=offset))


def pairs(program: Program, z: Lazy) -> Lazy:
    """If `z` has to be computed, it goes to a buffer of floats, which may then become an output."""
    shape = (*z.shape, 2)
    if z.expr.plain:
        return parts(z)[0].view(shape, lambda old: (*old, 1))
    order = z.order()
    result = program.allocate(z.expr.dtype.real, shape, layout.dense(shape, (*order, len(order))), [z])
    target = Lazy(z.shape, result.expr._replace(dtype=z.expr.dtype))
    program.assign(target.view(z.shape, lambda _: layout.dense(z.shape, order)), z)
    return result


def fft(program: Program, x: Lazy, transform: FourierTransform, made: TensorType) -> Lazy:
    """The transform of each row of `x`.

    Rows that lie side by side in memory, and short ones, go through it together, one in each lane of a vector.
    """
    if any(leaf.args for leaf in leaves(x.expr)):
        x = program.realise(x)
    (dtype, shape), last = made, len(x.shape) - 1
    order = [axis for axis in x.order() if x.shape[axis] != 1 or axis == last]
    rows = [axis for axis in order if axis != last]
    source = x.expr
    if transform.kind != "from_real":
        source = Expr("complex", source.dtype, (_part(source, 0), _part(source, 1)))

    def laid_out(order: list[int]) -> tuple[tuple[Size, ...], Expr, Expr]:
        """The rows on as few axes as possible, with the source and a target in that `order` over those."""
        ends = permuted((source, Expr("load", dtype, strides=layout.dense(shape, order))), [*rows, last])
        outer = layout.pick(shape, rows)
        merged = layout.collapse(outer, *(leaf.strides[:-1] for leaf in leaves(ends)))
        found = restride(ends, lambda old: (*(layout.reshape(outer, old[:-1], merged) or ()), old[-1]))
        return merged, found[0], found[1]

    merged, value, target = laid_out(order)
    across = bool(merged) and hint(merged[-1]) >= program.target.lanes(dtype.real)
    across &= order[-1] != last or hint(transform.points) < _SHORT
    if not across:
        merged, value, target = laid_out(order := [*rows, last])
    result = program.allocate(dtype, shape, layout.dense(shape, order), [x])
    if 0 not in shape:
        store = Store(target._replace(buffer=result.expr.buffer), value)
        program.emit(Fourier(transform, merged, across, _tables(program, transform, dtype.real), (store,)))
    return result


def _tables(program: Program, transform: FourierTransform, dtype: DType) -> Expr:
    """They are filled at load if the size is fixed, and serve both directions."""
    transform = transform._replace(kind="from_real" if transform.is_real else "forward")
    made = program.folded if isinstance(transform.size, int) else program.made
    if (transform, dtype) not in made:
        source = Lazy((transform.size,), literal(0, dtype))
        made[transform, dtype] = tables = program.allocate(dtype, (transform.table_size,), (1,), [source])
        program.emit(FourierTables(transform, (Store(tables.expr, Expr("result", dtype)),)))
    return made[transform, dtype].expr
