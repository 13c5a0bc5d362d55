"""Schedule sums over axes: reductions, and the matmuls and convolutions that become tiled contractions."""

from collections.abc import Sequence

from drypoint.ir import strides as layout
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.kernels import (
    FEW_ROWS,
    PAIR,
    Contraction,
    Expr,
    Loop,
    Pack,
    Store,
    Tiling,
    permuted,
    summed_in,
    widened,
)
from drypoint.ir.sizes import Shape, Size, at_most, ceil_div, divide, hint, product, round_up
from drypoint.passes.schedule.lazy import Lazy, Program
from drypoint.passes.schedule.tiling import Problem, choose_tiling, narrow_tiling, winograd_tiling

_SHORT_ROW = 8  # a reduction over fewer contiguous elements is vectorised across its results instead
# A long sum with few results is done in parts, to use every thread. The parts never depend on the number of threads.
_PARTS, _PART_TERMS, _PART_DEPTH, _FEW_RESULTS = 16, 1 << 14, 1024, 1 << 15
# A sum across rows passes over them once for every few results, so its parts are small enough to stay in cache.
_PARTS_ACROSS, _PART_PIXELS = 128, 256


def reduce(program: Program, x: Lazy, combine: str, axes: Sequence[int]) -> Lazy:
    order = [axis for axis in x.order() if x.shape[axis] != 1]
    kept, reduced = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not reduced or 0 in shape:
        result = program.allocate(x.expr.dtype, shape, layout.dense(shape, kept), [x])
        program.assign(result, x)
        return result
    within = order[order.index(kept[-1]) + 1 :] if kept else order
    around = [axis for axis in reduced if axis not in within]
    if within and hint(product(layout.pick(x.shape, within))) < 32 <= hint(product(layout.pick(x.shape, around))):
        return reduce(program, reduce(program, x, combine, around), combine, within)  # long vectors first
    if order[-1] in kept:
        x = program.lengthen_rows(x, reduced + kept) if len(kept) > 1 else x
    across = bool(kept) and (order[-1] in kept or hint(x.shape[order[-1]]) < min(_SHORT_ROW, hint(shape[kept[-1]])))
    results, work = hint(product(shape)), hint(product(x.shape))
    parts = min(_PARTS_ACROSS if across else _PARTS, work // _PART_TERMS, work // max(results, 1) // 32)
    split = parts >= 4 and results < _PARTS * (64 if across else 1)
    if split:
        x, shape = x.expand((parts, *x.shape)), (parts, *shape)
        kept, reduced = [0, *(axis + 1 for axis in kept)], [axis + 1 for axis in reduced]
    result = program.allocate(x.expr.dtype, shape, layout.dense(shape, kept), [x])
    stores = permuted((Store(result.expr, x.expr, combine),), kept + reduced)
    program.emit(Loop(layout.pick(x.shape, kept + reduced), stores, len(reduced), across, split=split))
    return _joined(program, result, combine) if split else result


def _joined(program: Program, parts: Lazy, combine: str) -> Lazy:
    return program.reshape(reduce(program, parts, combine, [0]), parts.shape[1:])


def matmul(program: Program, a: Lazy, b: Lazy, uses: int) -> Lazy:
    """`uses` is how many matmuls share `b`."""
    stored = _as_stored(b).expr
    in_place = a.shape[-2] == 1 and stored.op == "load" and not stored.plain  # one row by a matrix that is gathered
    if in_place:
        a = program.realise(a)
    else:
        a, b = _as_pairs(program, a, b) or (program.realise(a), program.realise(_as_stored(b)))
    space = (*a.shape[:-1], b.shape[-1], a.shape[-1])
    a = a.view(space, lambda old: (*old[:-1], 0, old[-1]))
    b = b.view(space, lambda old: (*old[:-2], 0, old[-1], old[-2]))
    if in_place or a.expr.dtype.kind in "iu":
        return program.reshape(_sum_of_products(program, a, b, 1), space[:-1])
    return _contract(program, a, b, len(space) - 1, uses)


def _as_stored(x: Lazy) -> Lazy:
    """The half floats or the int8 that float32 was cast from, if it was. Every float holds an int8 exactly."""
    inner = x.expr
    while inner.op == "cast" and inner.dtype in (DType.f32, *HALVES):
        inner = inner.args[0]
    is_bytes = inner.dtype is DType.i8 and x.expr.dtype is DType.f32
    return Lazy(x.shape, inner, x.terms if inner.args else 0) if is_bytes else x.unwidened()


def _as_pairs(program: Program, a: Lazy, b: Lazy) -> tuple[Lazy, Lazy] | None:
    """The operands for a CPU that multiplies bfloat16 two at a time, if that is what they are."""
    a, b, last = a.unwidened(), b.unwidened(), len(a.shape) - 1
    if not (program.target.pairs and a.expr.dtype is b.expr.dtype is DType.bf16 and a.shape[-1] % 2 == 0):
        return None
    b = program.realise(b)
    if b.expr.strides[-2] != 1 and not b.constant and hint(a.shape[-2]) <= 2 * program.target.rows:
        return None  # pairing `b` would take longer than multiplying by it
    return _paired(program, program.unit_stride(a, last), last), _paired(program, b, last - 1)


def _paired(program: Program, x: Lazy, axis: int) -> Lazy:
    shape, leaf = layout.replaced(x.shape, axis, x.shape[axis] // 2), x.expr
    *strides, offset = (divide(n, 2) for n in (*layout.replaced(leaf.strides, axis, 2), leaf.offset))
    if leaf.strides[axis] == 1 and None not in strides and offset is not None:
        return Lazy(shape, Expr("load", PAIR, (), leaf.buffer, tuple(n or 0 for n in strides), offset))
    both = (x.view(shape, lambda old: layout.replaced(old, axis, 2 * old[axis]), (*[0] * axis, i)) for i in range(2))
    return program.realise(Lazy(shape, Expr("pair", PAIR, tuple(half.expr for half in both)), 1))


def conv(program: Program, x: Lazy, weight: Lazy, stride: Shape, dilation: Shape, groups: int) -> Lazy:
    """Channels go innermost, in the input and in the result, and stay there for the ops that follow."""
    (count, _, *spatial), (filters, channels, *window) = x.shape, weight.shape
    rank = len(spatial)
    if _is_narrow(program, x, groups, channels, filters // groups):
        return _narrow_conv(program, x, weight, stride, dilation, groups)
    x, weight = program.unit_stride(x, 1).windows(tuple(window), stride, dilation), program.realise(weight.unwidened())
    positions = x.shape[2 : 2 + rank]
    space = (count, *positions, groups, filters // groups, *window, channels)
    a = x.view(space, lambda old: (old[0], *old[2 : 2 + rank], old[1] * channels, 0, *old[2 + rank :], old[1]))
    b = weight.view(space, lambda old: (0, *[0] * rank, old[0] * (filters // groups), old[0], *old[2:], old[1]))
    plain = window == [3, 3] and stride == dilation == (1, 1) and (a.expr.dtype, a.expr.strides[-1]) == (DType.f32, 1)
    squares = product((count, *(ceil_div(size, 2) for size in positions)))
    if plain and (tiling := winograd_tiling(program.target, groups, squares, filters // groups, channels)):
        result = _emit(program, Problem(a, b, [3], [0, 1, 2], [4], [5, 6, 7], 1), rank + 3, tiling)
    else:
        result = _contract(program, a, b, rank + 3, 1)
    return program.reshape(result, (count, *positions, filters)).permute((0, rank + 1, *range(1, rank + 1)))


def _is_narrow(program: Program, x: Lazy, groups: int, channels: Size, filters: Size) -> bool:
    """Whether a group, of so many channels and filters, is too small for a tile. Vectors then run across the groups."""
    lanes = program.target.lanes(x.expr.dtype)
    return channels == filters == 1 or (groups >= lanes and 2 * hint(filters) <= lanes and hint(channels) <= lanes)


def _narrow_conv(program: Program, x: Lazy, weight: Lazy, stride: Shape, dilation: Shape, groups: int) -> Lazy:
    def grouped(x: Lazy, axis: int) -> Lazy:
        shape = layout.replaced(x.shape, axis, groups, x.shape[axis] // groups)
        return program.unit_stride(program.reshape(x, shape), axis)

    (filters, channels, *window), count, rank = weight.shape, x.shape[0], len(stride)
    x, weight = grouped(x, 1).windows(tuple(window), stride, dilation), grouped(weight, 0)
    *outer, breadth = positions = x.shape[3 : 3 + rank]
    space = (count, *outer, filters // groups, breadth, groups, *window, channels)
    a = x.view(space, lambda old: (old[0], *old[3 : 2 + rank], 0, old[2 + rank], old[1], *old[3 + rank :], old[2]))
    b = weight.view(space, lambda old: (*[0] * rank, old[1], 0, old[0], *old[3:], old[2]))
    result = program.reshape(_sum_of_products(program, a, b, rank + 1), space[: rank + 3])
    result = result.permute((0, rank + 2, rank, *range(1, rank), rank + 1))
    return program.reshape(result, (count, filters, *positions))


def conv_weight(
    program: Program, x: Lazy, gradient: Lazy, window: Shape, stride: Shape, dilation: Shape, groups: int
) -> Lazy:
    """Row-major, like the weight that it will meet."""
    (count, filters, *positions), rank, channels = gradient.shape, len(window), x.shape[1] // groups
    x, gradient = program.unit_stride(x, 1).windows(window, stride, dilation), program.unit_stride(gradient, 1)
    each = filters // groups
    space = (groups, *window, channels, each, count, *positions)
    a = x.view(space, lambda old: (old[1] * channels, *old[2 + rank :], old[1], 0, old[0], *old[2 : 2 + rank]))
    b = gradient.view(space, lambda old: (old[1] * each, *[0] * rank, 0, old[1], old[0], *old[2:]))
    if channels == each == 1:
        result = program.reshape(_sum_by_patches(program, a, b, rank + 3), space[: rank + 3])
    else:
        result = _contract(program, a, b, rank + 3, 1)
    result = result.permute((0, rank + 2, rank + 1, *range(1, rank + 1)))
    return program.reshape(program.place(result, layout.dense(result.shape)), (filters, channels, *window))


def _sum_by_patches(program: Program, a: Lazy, b: Lazy, kept: int) -> Lazy:
    """The sum of `a * b` over all but the first `kept` axes: over patches that stay in cache, and then over those."""
    axis = len(a.shape) - 1
    while axis > kept and (axis == len(a.shape) - 1 or hint(product(a.shape[axis:])) <= _PART_PIXELS):
        axis -= 1
    size, most = a.shape[axis], max(1, _PART_PIXELS // max(1, hint(product(a.shape[axis + 1 :]))))
    part = max(n for n in range(1, most + 1) if size % n == 0)
    a, b = (program.reshape(x, layout.replaced(x.shape, axis, size // part, part)) for x in (a, b))
    return reduce(program, _sum_of_products(program, a, b, len(a.shape) - axis - 1), "add", range(kept, axis + 1))


def _sum_of_products(program: Program, a: Lazy, b: Lazy, depth: int) -> Lazy:
    products = Lazy(a.shape, Expr("mul", a.expr.dtype, (a.expr, b.expr)))
    return reduce(program, products, "add", range(len(a.shape) - depth, len(a.shape)))


def _contract(program: Program, a: Lazy, b: Lazy, rank: int, uses: int, whole: bool = False) -> Lazy:
    """The sum of `a * b` over all but the first `rank` axes, the last of which is the column axis. Row-major."""
    space = a.shape
    outer = [axis for axis in range(rank - 1) if space[axis] != 1]
    batch = [axis for axis in outer if b.expr.strides[axis] != 0]
    depth = [axis for axis in range(rank, len(space)) if space[axis] != 1] or [rank]
    problem = Problem(a, b, batch, [axis for axis in outer if axis not in batch], [rank - 1], depth, uses)
    if not whole and (parts := _depth_parts(problem)) > 1:
        axis, part = depth[0], space[depth[0]] // parts
        shape = (parts, *layout.replaced(space, axis, part))
        a, b = (x.view(shape, lambda old: (old[axis] * part, *old)) for x in (a, b))
        return _joined(program, _contract(program, a, b, rank + 1, uses, whole=True), "add")
    if tiling := narrow_tiling(program.target, problem):
        return _emit(program, problem._replace(b=_contiguous_columns(program, b, depth)), rank, tiling)
    return _emit(program, problem, rank, choose_tiling(program.target, problem))


def _contiguous_columns(program: Program, b: Lazy, depth: list[int]) -> Lazy:
    shape, strides = layout.pick(b.shape, depth), layout.pick(b.expr.strides, depth)
    if layout.same(shape, strides, layout.dense(shape)):
        return b
    own = Lazy(tuple(size if axis in depth or b.expr.varies(axis) else 1 for axis, size in enumerate(b.shape)), b.expr)
    return program.place(own, layout.dense(own.shape))._replace(shape=b.shape)


def _depth_parts(p: Problem) -> int:
    """Into how many equal parts to cut the outermost axis of the depth: the batch, in a weight's gradient."""
    size, results = p.a.shape[p.depth[0]], p.count(p.batch) * p.count(p.rows) * p.count(p.columns)
    if not isinstance(size, int) or results > _FEW_RESULTS or p.b.repeats_constant:
        return 1
    if p.count(p.depth) < max(4 * _PART_DEPTH, 16 * p.count(p.rows), 16 * p.count(p.columns)):
        return 1
    return max(n for n in range(1, min(_PARTS, p.count(p.depth) // _PART_DEPTH) + 1) if size % n == 0)


def _emit(program: Program, p: Problem, rank: int, tiling: Tiling) -> Lazy:
    a, b, space, order = p.a, p.b, p.a.shape, p.batch + p.rows + p.columns
    dtype = summed_in(a.expr.dtype)
    result = program.allocate(dtype, space[:rank], layout.dense(space[:rank]), [a, b])
    depth, rows = p.depth, p.size(p.rows)
    if tiling.packing == "ahead" and tiling.form != "winograd":
        broadcast = b if tiling.form == "swapped" else a
        depth = sorted(depth, key=lambda axis: -abs(hint(broadcast.expr.strides[axis])))
    if tiling.form == "swapped":
        a = _pack(program, a, p.batch, p.rows, depth)
    elif tiling.packing == "ahead":
        b = _pack(program, b, p.batch, p.columns, depth)
    packs_each_call = tiling.form == "swapped" or (tiling.packing == "inside" and tiling.form == "direct")
    may_be_few = not isinstance(rows, int) and not at_most(FEW_ROWS + 1, rows) and packs_each_call
    may_be_few &= p.is_dotted or p.is_scaled
    stores = permuted((Store(result.expr, Expr("result", dtype)),), order)
    operands = permuted((a.expr, b.expr), order + depth)
    in_place = permuted((p.a.expr, p.b.expr), order + p.depth) if may_be_few and len(depth) == 1 else ()
    shape, summed = layout.pick(space, order), layout.pick(space, depth)
    program.emit(Contraction(shape, len(p.batch), summed, operands[0], operands[1], tiling, stores, in_place))
    return result


def _pack(program: Program, x: Lazy, batch: list[int], lanes: list[int], depth: list[int]) -> Lazy:
    """`x` in panels. The strides of the result locate each batch's first panel."""
    groups = [layout.pick(x.shape, group) for group in (batch, lanes, depth)]
    source = permuted(x.expr, batch + lanes + depth)
    key, whole = (source, *groups), Lazy(sum(groups, ()), source)
    made = program.folded if whole.constant else program.made
    if key not in made:
        shape = (*groups[0], round_up(product(groups[1]), program.target.panel(source.dtype)) * product(groups[2]))
        panels = program.allocate(widened(source.dtype), shape, layout.dense(shape), [whole])
        made[key] = panels
        program.emit(Pack(groups[0], groups[1], groups[2], (Store(panels.expr, source),)))
    return made[key].view(
        x.shape, lambda old: tuple(old[batch.index(axis)] if axis in batch else 0 for axis in range(len(x.shape)))
    )
