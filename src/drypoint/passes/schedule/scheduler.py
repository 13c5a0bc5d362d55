"""Turn a graph into kernels: decide what is written to memory, and in which layout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from drypoint.ir import control, ops, sizes
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Graph, Location, Node, Op, Value
from drypoint.ir.kernels import (
    NO_GUARD,
    NO_SHIFT,
    Bind,
    Branch,
    Buffer,
    Expr,
    FourierTransform,
    HostCall,
    Loop,
    Pack,
    Places,
    Scan,
    Sort,
    Store,
    Target,
    Task,
    While,
    literal,
    load,
    permuted,
    restride,
    touched,
)
from drypoint.ir.plan import ALIGNMENT, Check
from drypoint.ir.pointwise import Pointwise
from drypoint.ir.sizes import Shape, Size, hint
from drypoint.passes.graph.split_on_cond import Fork
from drypoint.passes.schedule import attention, complex_numbers, contractions, quantised
from drypoint.passes.schedule.lazy import Lazy, Program, in_memory, index, size_of

_MAX_TERMS = 48  # bounds the depth of expressions, and the size of one kernel
_MAX_LOCATIONS = 8
# A constant output of more terms, and of at most so many elements, is computed once and copied at each call.
_FEW_TERMS, _FOLDED_OUTPUT = 3, 1 << 21
_RECOMPUTED = frozenset(
    "load literal cast add sub mul".split()
)  # with `_FEW_TERMS` at most, these are cheaper than memory
_LARGE = 1 << 14  # elements
_TURNS = 16  # that a loop is taken to make
_CONVOLUTIONS = (ops.conv, ops.conv_weight)
_CLASH = 256  # bytes


def schedule(graph: Graph | Fork, target: Target) -> Program:
    return _Scheduler(target).run(graph)


_RULES: dict[Op, Callable[..., Any]] = {}


def _rule(op: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rule takes the scheduler, then the node's inputs as lazy tensors, and its attributes."""
    return lambda rule: _RULES.setdefault(op, rule)


class _Scheduler(Program):
    node: Node

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.status = Buffer("status", DType.i64, 1)
        self.uses: Counter[Value] = Counter()
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self.steady: set[Buffer] = set()  # what stays the same in every turn of the loop that is being scheduled
        self.lasting: set[Buffer] = set()  # inputs, and temporaries that several nodes read: in memory anyway
        self.frames: dict[Value, Lazy] = {}  # the results of `pad` nodes that were filled as their operands were made
        self.pending: dict[Value, tuple[Location, ...]] = {}  # where the arithmetic that is still lazy came from

    @property
    def shape(self) -> Shape:
        """Of the current node's result."""
        return self.node.outputs[0].shape

    def run(self, graph: Graph | Fork) -> Program:
        operands = []
        for value, strides, frozen in (graph.test if isinstance(graph, Fork) else graph).inputs:
            strides = layout.dense(value.shape) if strides is None else strides
            self.inputs.append(Buffer("input", value.dtype, layout.span(value.shape, strides), frozen))
            operands.append(in_memory(self.inputs[-1], value.shape, strides))
        self.finish(graph, operands)
        return self

    def finish(self, graph: Graph | Fork, operands: Sequence[Lazy]) -> None:
        """Compute a whole graph, and write its outputs and its mutations."""
        if isinstance(graph, Fork):
            condition = self.pinned(self.compute(graph.test, operands)[graph.test.outputs[0].value])
            ways = [self.apart(partial(self.finish, way, operands)) for way in (graph.then, graph.otherwise)]
            self.emit(Branch(condition.expr, *ways))
            return
        unchanged = (x for port, x in zip(graph.inputs, operands) if not (port.frozen or port.value in graph.mutations))
        self.lasting.update(x.expr.buffer for x in unchanged)
        values = self.compute(graph, operands)
        for number, (value, strides, free) in enumerate(graph.outputs):
            if number == len(self.outputs):
                order = values[value].order() if free else None
                strides = layout.dense(value.shape, order) if strides is None else strides
                buffer = Buffer("output", value.dtype, layout.span(value.shape, strides))
                self.outputs.append((buffer, value.shape, strides))
            self.locations = self.pending.get(value, ())
            x = values[value]
            if x.terms > _FEW_TERMS and x.constant and hint(sizes.product(x.shape)) <= _FOLDED_OUTPUT:
                x = self.realise(x)
            self.assign(in_memory(*self.outputs[number]), x)
        self.write_back([(values[old], values[new]) for old, new in graph.mutations.items()])

    def compute(self, graph: Graph, operands: Sequence[Lazy]) -> dict[Value, Lazy]:
        values = dict(zip([port.value for port in graph.inputs], operands))
        self.uses = Counter(graph.results())
        for node in graph.nodes:
            self.uses.update(set(node.inputs))
            for value in set(node.inputs):
                self.users[value].append(node)
        for position, node in enumerate(graph.nodes):
            self.node = node
            if node.op is control.fence:
                self.fence(values, [*(x for later in graph.nodes[position:] for x in later.inputs), *graph.results()])
                continue
            pending = [location for value in node.inputs for location in self.pending.get(value, ())]
            self.locations = tuple(dict.fromkeys(filter(None, [node.location, *pending])))[:_MAX_LOCATIONS]
            rule = _pointwise if isinstance(node.op, Pointwise) else _RULES[node.op]
            results = rule(self, *[values[value] for value in node.inputs], **node.attrs)
            for value, x in zip(node.outputs, results if isinstance(results, list) else [results]):
                shared = self.uses[value] > 1 and not x.free and not self.is_cheap_again(x)
                values[value] = self.keep(x) if shared or x.terms > _MAX_TERMS else x
                if self.uses[value] > 1 and values[value].free:
                    self.lasting.update(buffer for buffer in touched(values[value].expr) if buffer.role == "temp")
                self.pending[value] = () if values[value].free else self.locations
        return values

    def is_cheap_again(self, x: Lazy) -> bool:
        """Whether `x` only shifts and scales a large tensor that is in memory anyway, as a norm's deviations do."""

        def is_cheap(expr: Expr) -> bool:
            return expr.op in _RECOMPUTED and all(map(is_cheap, expr.args))

        size = hint(sizes.product(x.shape))
        if x.terms > _FEW_TERMS or size < _LARGE or not is_cheap(x.expr):
            return False
        large = [buffer for buffer in touched(x.expr) if 4 * hint(buffer.size) > size]
        return len(large) == 1 and large[0] in self.lasting and large[0].dtype.itemsize <= x.expr.dtype.itemsize

    def fence(self, values: dict[Value, Lazy], needed: Sequence[Value]) -> None:
        """Finish what is still lazy and `needed`, so that its operands can go. Later steps share no earlier copy."""
        for value in dict.fromkeys(needed):
            if value in values and not values[value].free:
                self.locations = self.pending.pop(value, ())
                values[value] = self.keep(values[value])
        self.made, self.fences = {}, self.fences + 1

    def keep(self, x: Lazy) -> Lazy:
        """`x`, made free to use again. Floats that were widened stay narrow in memory."""
        if x.narrowest() is x:
            return self.realise(x)
        kept = self.keep(Lazy(x.shape, x.expr.args[0], x.terms - 1))
        return Lazy(x.shape, _apply("cast", x.expr.dtype, kept.expr), kept.terms + 1)

    def apart(self, schedule: Callable[[], None]) -> tuple[Task, ...]:
        """The steps that `schedule` emits. They share no copy with those around them, unless it is constant."""
        outer = self.steps, self.made, self.uses
        self.steps, self.made = [], {}
        schedule()
        steps = tuple(self.steps)
        self.steps, self.made, self.uses = outer
        return steps

    def block(self, graph: Graph, operands: Sequence[Lazy], targets: Sequence[Lazy]) -> tuple[Task, ...]:
        """The steps that run a subgraph and leave its results in `targets`."""

        def schedule() -> None:
            values = self.compute(graph, operands)
            self.write_back([(target, values[port.value]) for target, port in zip(targets, graph.outputs)])

        return self.apart(schedule)

    def pinned(self, x: Lazy) -> Lazy:
        x = self.realise(x)
        x.expr.buffer.pinned = True
        return x

    def variable(self, dtype: DType, shape: Shape) -> Lazy:
        return self.pinned(self.allocate(dtype, shape, layout.dense(shape), []))

    def write_back(self, mutations: Sequence[tuple[Lazy, Lazy]]) -> None:
        """Inputs are overwritten last, after every check, and only once all new values have read the old ones."""
        mutations = [(old, new) for old, new in mutations if old != new]
        targets = {old.expr.buffer for old, _ in mutations}
        ready = [new if targets.isdisjoint(touched(new.expr)) else self.copy(new, []) for _, new in mutations]
        for (old, _), new in zip(mutations, ready):
            self.assign(old, new)

    def copy(self, x: Lazy, sources: Sequence[Lazy], order: Sequence[int] | None = None) -> Lazy:
        """`x` in memory of its own, about to be changed using `sources`."""
        strides = layout.dense(x.shape, x.order() if order is None else order)
        result = self.allocate(x.expr.dtype, x.shape, strides, [x, *sources])
        self.assign(result, x)
        return result

    def broadcast(self, x: Lazy, shape: Shape) -> Lazy:
        """`x` expanded to `shape`, computed first if expanding would repeat the work."""
        repeats = sizes.product(shape) != sizes.product(x.shape)
        return (self.realise(x) if repeats and not x.free else x).expand(shape)


def _apply(op: str, dtype: DType, *args: Expr) -> Expr:
    return Expr(op, dtype, args)


def _pointwise(s: _Scheduler, *operands: Lazy, **attrs: Any) -> Lazy:
    parts = [s.broadcast(x, s.shape) for x in operands]
    foldable = [not x.free and x.constant for x in parts]
    if any(foldable) and not all(x.constant for x in parts):
        parts = [s.realise(x) if fold else x for x, fold in zip(parts, foldable)]
    expr = _apply(s.node.op.name, s.node.outputs[0].dtype, *[x.expr for x in parts])
    return Lazy(s.shape, expr, 1 + sum(x.terms for x in parts))


_rule(ops.cast)(_pointwise)
_rule(ops.complex_)(lambda s, *parts: complex_numbers.joined(_pointwise(s, *parts)))
_rule(ops.parts)(lambda s, z: complex_numbers.parts(z))
_rule(ops.pairs)(complex_numbers.pairs)


@_rule(ops.fft)
def _fft(s: _Scheduler, x: Lazy, *, size: Size, kind: str) -> Lazy:
    return complex_numbers.fft(s, x, FourierTransform(kind, size), s.node.outputs[0].type)


@_rule(ops.full)
def _full(s: _Scheduler, *, value: Number | Size, shape: Shape, dtype: DType) -> Lazy:
    if isinstance(value, sizes.Sym):
        return Lazy(shape, _apply("cast", dtype, size_of(shape, value)))
    return Lazy(shape, literal(dtype.convert(value), dtype))


@_rule(ops.iota)
def _iota(s: _Scheduler, *, size: Size) -> Lazy:
    return Lazy((size,), index((size,), 0))


@_rule(ops.constant)
def _constant(s: _Scheduler, *, data: bytes, shape: Shape, dtype: DType) -> Lazy:
    return in_memory(Buffer("data", dtype, sizes.product(shape), True, data), shape, layout.dense(shape))


@_rule(ops.reshape)
def _reshape(s: _Scheduler, x: Lazy, *, shape: Shape) -> Lazy:
    return s.reshape(x, shape)


@_rule(ops.permute)
def _permute(s: _Scheduler, x: Lazy, *, axes: tuple[int, ...]) -> Lazy:
    return x.permute(axes)


@_rule(ops.expand)
def _expand(s: _Scheduler, x: Lazy, *, shape: Shape) -> Lazy:
    return s.broadcast(x, shape)


@_rule(ops.slice_)
def _slice(s: _Scheduler, x: Lazy, *, axis: int, start: Size, size: Size, step: int) -> Lazy:
    return x.view(s.shape, lambda old: layout.replaced(old, axis, old[axis] * step), (*[0] * axis, start))


@_rule(ops.windows)
def _windows(s: _Scheduler, x: Lazy, *, size: Shape, stride: Shape, dilation: Shape) -> Lazy:
    overlap = any(hint(step) < hint(length) for step, length in zip(stride, size))
    return (s.realise(x) if overlap and x.terms > 1 else x).windows(size, stride, dilation)


@_rule(ops.strided)
def _strided(s: _Scheduler, x: Lazy, *, shape: Shape, strides: Shape, offset: Size) -> Lazy:
    flat = s.realise(s.reshape(x, (sizes.product(x.shape),)))
    return flat.view(shape, lambda old: tuple(old[0] * step for step in strides), (offset,))


def _read_before_changing(s: _Scheduler, part: Lazy, x: Lazy) -> Lazy:
    """`part`, in memory if it reads what `x` does. If nothing reads that after `x` is copied, the copy is elided."""
    return part if touched(part.expr).keys().isdisjoint(touched(x.expr)) else s.copy(part, [])


@_rule(ops.update)
def _update(s: _Scheduler, x: Lazy, part: Lazy, *, strides: Shape, offset: Size) -> Lazy:
    part = _read_before_changing(s, part, x)
    place = Lazy((*strides, offset), part.expr)  # a constant that is put at a symbolic place gives no constant
    result = s.copy(x, [part, place], range(len(x.shape)))
    s.assign(s.reshape(result, (sizes.product(x.shape),)).view(part.shape, lambda _: strides, (offset,)), part)
    return result


@_rule(ops.pad)
def _pad(s: _Scheduler, x: Lazy, *, low: Shape, high: Shape, value: Number) -> Lazy:
    fill = literal(x.expr.dtype.convert(value), x.expr.dtype)
    if 0 in x.shape:
        return Lazy(s.shape, fill)
    if s.node.outputs[0] in s.frames:
        return s.frames.pop(s.node.outputs[0])
    if _pads_for_convolution(s, s.node) or all(user.op is control.call for user in s.users[s.node.outputs[0]]):
        return _framed(s, s.node, [x])
    tests = []
    for axis, size in enumerate(x.shape):
        if low[axis] != 0:
            tests.append(_apply("le", DType.bool, size_of(s.shape, low[axis]), index(s.shape, axis)))
        if high[axis] != 0:
            tests.append(_apply("lt", DType.bool, index(s.shape, axis), size_of(s.shape, low[axis] + size)))
    inside = tests.pop()
    for test in tests:
        inside = _apply("bit_and", DType.bool, inside, test)
    moved = s.realise(x).view(s.shape, lambda old: old, [-amount for amount in low]).expr
    guarded = moved._replace(args=(NO_SHIFT, inside))
    zero = fill == literal(0, fill.dtype)
    return Lazy(s.shape, guarded if zero else _apply("where", fill.dtype, inside, guarded, fill), 1)


def _pads_for_convolution(s: _Scheduler, node: Node) -> bool:
    return node.op is ops.pad and any(user.op in _CONVOLUTIONS for user in s.users[node.outputs[0]])


def _framed(s: _Scheduler, pad: Node, parts: Sequence[Lazy], joined: int = 0) -> Lazy:
    """What `pad` makes of `parts`, side by side along `joined`. Their kernels can write straight into the frame."""
    (dtype, whole), inside, low, high = pad.outputs[0].type, pad.inputs[0].shape, pad.attrs["low"], pad.attrs["high"]
    order = (0, *range(2, len(whole)), 1) if _pads_for_convolution(s, pad) else parts[0].order()
    fill = literal(dtype.convert(pad.attrs["value"]), dtype)
    room = whole
    if any(user.attrs.get("groups", 1) != 1 for user in s.users[pad.outputs[0]] if user.op in _CONVOLUTIONS):
        # A group is read from many pixels in turn. A multiple of `_CLASH` apart, they would evict each other.
        skew = ALIGNMENT // dtype.itemsize if whole[1] * dtype.itemsize % _CLASH == 0 else 0
        room = layout.replaced(whole, 1, whole[1] + skew)
    result = s.allocate(dtype, whole, layout.dense(room, order), [*parts, Lazy((*low, *high), fill)])
    _assign_parts(s, result.view(inside, lambda old: old, low), parts, joined)
    for axis, (size, before, after) in enumerate(zip(inside, low, high)):
        sides = [(2, 0, before)] if before == after else [(1, 0, before), (1, before + size, after)]
        for number, start, width in sides:
            shape, strides = (number, *layout.replaced(whole, axis, width)), result.expr.strides
            edges = in_memory(result.expr.buffer, shape, (strides[axis] * (before + size), *strides))
            s.assign(Lazy(shape, edges.expr._replace(offset=start * strides[axis])), Lazy(shape, fill))
    return result


@_rule(ops.concat)
def _concat(s: _Scheduler, *parts: Lazy, axis: int) -> Lazy:
    order = max(parts, key=lambda part: hint(part.shape[axis])).order()
    users = s.users[s.node.outputs[0]]
    if s.uses[s.node.outputs[0]] == len(users) == 1 and 0 not in s.shape and _pads_for_convolution(s, users[0]):
        frame = s.frames[users[0].outputs[0]] = _framed(s, users[0], parts, axis)
        return frame.view(s.shape, lambda old: old, users[0].attrs["low"])
    if len(users) == 1 and users[0].op is ops.permute and users[0].attrs["axes"][-1] == order[-1]:
        order = users[0].attrs["axes"]  # a reshape is likely to follow
    result = s.allocate(parts[0].expr.dtype, s.shape, layout.dense(s.shape, order), parts)
    _assign_parts(s, result, parts, axis)
    return result


def _assign_parts(s: _Scheduler, target: Lazy, parts: Sequence[Lazy], axis: int) -> None:
    start: Size = 0
    for part in parts:
        s.assign(target.view(part.shape, lambda old: old, (*[0] * axis, start)), part)
        start = start + part.shape[axis]


def _indexed(s: _Scheduler, x: Lazy, indices: Sequence[Lazy], shape: Shape) -> Lazy:
    """The elements `x[indices]` of a tensor in memory, as a load over `shape`."""
    trailing = x.expr.strides[len(indices) :]
    lead = shape[: len(shape) - len(trailing)]
    strides, offset, shift, terms = (0,) * len(lead) + trailing, x.expr.offset, NO_SHIFT, 1
    # Where single elements are picked, and the same ones again along some axis, their places are worked out once.
    single = 1 not in trailing
    for position, size, step in zip(indices, x.shape, x.expr.strides):
        position = position.expand(lead) if single else s.broadcast(position, lead)
        position = position.view(shape, lambda old: old + (0,) * len(trailing))
        at = position.expr
        last = at.offset + layout.dot([n - 1 for n in shape], at.strides)
        forward = all(sizes.at_most(0, n) for n in (at.offset, *at.strides))
        if at.op == "index" and forward and sizes.at_most(last, size - 1):  # an axis that only counts up: a stride
            strides, offset = tuple(a + b * step for a, b in zip(strides, at.strides)), offset + at.offset * step
            continue
        at = _apply("maximum", DType.i64, _apply("minimum", DType.i64, at, size_of(shape, size - 1)), NO_SHIFT)
        at = _apply("mul", DType.i64, at, size_of(shape, step))
        shift, terms = at if shift == NO_SHIFT else _apply("add", DType.i64, shift, at), terms + position.terms + 3
    varying = {shift.varies(axis) for axis, size in enumerate(shape) if size != 1}
    if single and varying == {True, False}:
        shift, terms = s.realise(Lazy(shape, shift, terms)).expr, 2
    args = () if shift == NO_SHIFT else (shift, NO_GUARD)
    return Lazy(shape, Expr("load", x.expr.dtype, args, x.expr.buffer, strides, offset), terms)


@_rule(ops.gather)
def _gather(s: _Scheduler, x: Lazy, *indices: Lazy) -> Lazy:
    return _indexed(s, s.realise(x), indices, s.shape)


@_rule(ops.scatter)
def _scatter(s: _Scheduler, x: Lazy, values: Lazy, *indices: Lazy, combine: str | None) -> Lazy:
    """Into a plain fill, such as a gradient's zeros, the axes that are not indexed lie as those of `values` do."""
    if hint(sizes.product(values.shape)) < hint(sizes.product(x.shape)):
        values = _read_before_changing(s, values, x)
    indexed = len(values.shape) - (len(x.shape) - len(indices))
    rest = [axis for axis in values.order() if axis >= indexed]
    like_values = (*range(len(indices)), *(axis - indexed + len(indices) for axis in rest))
    result = s.copy(x, [values, *indices], like_values if x.expr.op == "literal" else None)
    store = Store(_indexed(s, result, indices, values.shape).expr, values.expr, combine)
    if 0 not in values.shape:
        axes = (*range(indexed), *rest)
        stores = restride((store,), lambda old: (0, *layout.pick(old, axes)))  # serial, even if no axis is indexed
        # An index that is the same along the last axis, as an expanded one is, writes whole rows.
        place = store.target
        by_rows = not rest and place.strides[-1:] == (1,) and not any(arg.varies(indexed - 1) for arg in place.args)
        s.emit(Loop((1, *layout.pick(values.shape, axes)), stores, serial=1 + indexed - by_rows))
    return result


@_rule(ops.reduce)
def _reduce(s: _Scheduler, x: Lazy, *, combine: str, axes: tuple[int, ...]) -> Lazy:
    return contractions.reduce(s, x, combine, axes)


@_rule(ops.scan)
def _scan(s: _Scheduler, x: Lazy, *, combine: str, axis: int) -> Lazy:
    order = [other for other in x.order() if x.shape[other] != 1 or other == axis]
    result = s.allocate(x.expr.dtype, x.shape, layout.dense(x.shape, order), [x])
    axes = [*(other for other in order if other != axis), axis]
    s.emit(Scan(layout.pick(x.shape, axes), order[-1] != axis, permuted((Store(result.expr, x.expr, combine),), axes)))
    return result


@_rule(ops.argsort)
def _argsort(s: _Scheduler, x: Lazy, *, descending: bool) -> Lazy:
    result = s.allocate(DType.i64, x.shape, layout.dense(x.shape), [x])
    s.emit(Sort(x.shape, descending, (Store(result.expr, s.realise(x).expr),)))
    return result


@_rule(ops.places)
def _places(s: _Scheduler, x: Lazy, *, size: Size) -> Lazy:
    hits = x.expr if x.expr.dtype is DType.bool else _apply("ne", DType.bool, x.expr, literal(0, x.expr.dtype))
    mask = Lazy((1,), literal(False, DType.bool)) if 0 in x.shape else Lazy(x.shape, hits).expand((1, *x.shape))
    result = s.allocate(DType.i64, (size,), (1,), [mask])
    start = result.expr._replace(strides=(0,) * len(mask.shape))
    s.emit(Places(mask.shape, size, (Store(start, mask.expr),)))
    return result


@_rule(ops.matmul)
def _matmul(s: _Scheduler, a: Lazy, b: Lazy) -> Lazy:
    steady = b.free and b.unwidened().expr.buffer in s.steady
    factor = s.node.inputs[1]
    uses = sum(user.op is ops.matmul and user.inputs[1] is factor for user in s.users[factor][:_TURNS])
    return contractions.matmul(s, a, b, _TURNS if steady else max(uses, 1))


@_rule(ops.conv)
def _conv(s: _Scheduler, x: Lazy, weight: Lazy, *, stride: Shape, dilation: Shape, groups: int) -> Lazy:
    return contractions.conv(s, x, weight, stride, dilation, groups)


@_rule(ops.conv_weight)
def _conv_weight(
    s: _Scheduler, x: Lazy, gradient: Lazy, *, size: Shape, stride: Shape, dilation: Shape, groups: int
) -> Lazy:
    return contractions.conv_weight(s, x, gradient, size, stride, dilation, groups)


for _op, _schedule in quantised.RULES.items():
    _rule(_op)(_schedule)


@_rule(ops.attention)
def _attention(s: _Scheduler, *operands: Lazy, scale: float, causal: bool, logsumexp: bool = False) -> list[Lazy]:
    return attention.attention(s, operands, scale, causal, logsumexp and s.uses[s.node.outputs[1]] > 0)


@_rule(ops.attention_backward)
def _attention_backward(s: _Scheduler, *operands: Lazy, scale: float, causal: bool) -> list[Lazy]:
    return attention.attention_backward(s, operands, scale, causal)


@_rule(control.check)
def _check(s: _Scheduler, condition: Lazy, *, error: bool, message: str) -> list[Lazy]:
    s.checks.append(Check(error, message, s.node.location))
    number = _apply("where", DType.i64, condition.expr, literal(0, DType.i64), literal(len(s.checks), DType.i64))
    s.emit(Loop((), (Store(load(s.status, ()), number),)))
    return []


@_rule(control.bind)
def _bind(s: _Scheduler, value: Lazy, *, size: sizes.Sym, in_range: bool = False) -> list[Lazy]:
    s.emit(Bind(next(sizes.symbols(size)), s.pinned(value).expr))
    return []


@_rule(control.cond)
def _cond(
    s: _Scheduler, predicate: Lazy, *operands: Lazy, then: Graph, otherwise: Graph, binds: tuple[sizes.Sym, ...] = ()
) -> list[Lazy]:
    """A result whose size the branch decides has no memory until that is bound, and is copied there afterwards."""
    results = [s.variable(*value.type) for value in s.node.outputs]
    condition, *given = map(s.pinned, (predicate, *operands))
    lengths, pairs = [s.variable(DType.i64, ()) for _ in binds], control.unequal_sizes(then, otherwise)

    def run(side: int, arm: Graph, targets: list[Lazy]) -> None:
        s.steps += s.block(arm, given, targets)
        for length, pair in zip(lengths, pairs):
            s.assign(length, Lazy((), size_of((), pair[side])))

    def hand_over(targets: list[Lazy]) -> None:
        for result, x in zip(results, targets):
            if x is not result and 0 not in x.shape:
                s.assign(result, in_memory(x.expr.buffer, result.shape, layout.dense(result.shape)))

    runs, copies = [], []
    for side, arm in enumerate((then, otherwise)):
        made = [port.value for port in arm.outputs]
        targets = [x if x.shape == value.shape else s.variable(*value.type) for x, value in zip(results, made)]
        runs.append(s.apart(partial(run, side, arm, targets)))
        copies.append(s.apart(partial(hand_over, targets)))
    s.emit(Branch(condition.expr, *runs))
    for symbol, length in zip(sizes.symbols(binds), lengths):
        s.emit(Bind(symbol, length.expr))
    if any(copies):
        s.emit(Branch(condition.expr, *copies))
    return results


@_rule(control.while_loop)
def _while_loop(s: _Scheduler, *operands: Lazy, test: Graph, body: Graph, counted: bool = False) -> list[Lazy]:
    condition, carried = s.variable(DType.bool, ()), [s.variable(*value.type) for value in s.node.outputs]
    for variable, first in zip(carried, operands):
        s.assign(variable, first)
    given = carried + [s.pinned(x) for x in operands[len(carried) :]]
    tests, outer = s.block(test, given, [condition]), s.steady
    s.steady = {x.expr.buffer for x in given[len(carried) :]}
    turn = []
    for step in s.block(body, given, carried):
        if isinstance(step, Pack) and step.stores[0].value.buffer in s.steady:  # weights are packed once, before it
            step.stores[0].target.buffer.pinned = True
            s.steps.append(step)
        else:
            turn.append(step)
    s.steady = outer
    s.emit(While(condition.expr, tests, tuple(turn), counted))
    return carried


@_rule(control.call)
def _call(s: _Scheduler, *operands: Lazy, **attrs: Any) -> list[Lazy]:
    placed = tuple(s.place(x, strides).expr for x, strides in zip(operands, attrs["strides"]))
    results = [
        in_memory(Buffer("host", dtype, layout.span(shape, strides)), shape, strides)
        for (dtype, shape), strides in zip(attrs["results"], attrs["strides"][len(operands) :])
    ]
    stores = tuple(Store(x.expr, Expr("result", x.expr.dtype)) for x in results)
    s.emit(HostCall(attrs, tuple(x.shape for x in operands), placed, stores))
    return results
