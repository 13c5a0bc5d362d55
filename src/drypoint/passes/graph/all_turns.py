"""Compute at once, along a new first axis, what a value of a loop's body is in each of its turns."""

from collections.abc import Callable, Container, Mapping

from drypoint.ir import ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.graph import Node, Value, scalar
from drypoint.ir.pointwise import Pointwise
from drypoint.ir.sizes import Size

_ALONG_AXES = (ops.reshape, ops.permute, ops.expand, ops.slice_, ops.reduce, ops.concat)


def can_widen(node: Node, changing: Container[Value]) -> bool:
    """Whether `AllTurns` has a rule for `node`. The values that are not `changing` are the same in each turn."""
    if node.op is ops.matmul:
        return node.inputs[0].rank == 2 and not all(x in changing for x in node.inputs)
    if node.op is ops.gather:
        return node.inputs[0] not in changing
    return isinstance(node.op, Pointwise) or node.op is ops.cast or node.op in _ALONG_AXES


def line_of(value: Value, counter: Value) -> tuple[Size, int] | None:
    """The start and the step of an integer that is a size plus a multiple of `counter`."""
    node = value.node
    if value is counter or node is None or value.rank or value.dtype is not counter.dtype:
        return (0, 1) if value is counter else None
    if node.op is ops.full:
        return node.attrs["value"], 0
    if node.op not in (pw.add, pw.sub, pw.mul):
        return None
    a, b = (line_of(x, counter) for x in node.inputs)
    if not (a and b):
        return None
    if node.op is not pw.mul:
        sign = 1 if node.op is pw.add else -1
        return a[0] + sign * b[0], a[1] + sign * b[1]
    (start, step), (factor, growth) = (a, b) if a[1] else (b, a)
    return (start * factor, step * factor) if isinstance(factor, int) and not growth else None


class AllTurns:
    """Adds nodes to the graph around the loop. The last turn comes first if `backward`.

    `steady` gives the value in that graph for one that is the same in each turn. `given` are not to be computed.
    """

    def __init__(
        self,
        turns: Size,
        changing: Container[Value],
        steady: Callable[[Value], Value],
        counter: Value,
        given: Mapping[Value, Value],
        backward: bool,
    ) -> None:
        self.turns, self._changing, self._steady, self._counter = turns, changing, steady, counter
        self._first, self._step = (turns - 1, -1) if backward else (0, 1)
        numbers = ops.iota(size=turns)
        self._made = {counter: scalar(turns - 1, counter.dtype) - numbers if backward else numbers, **given}

    def __call__(self, value: Value) -> Value:
        if value not in self._changing:
            return ops.expand(self._steady(value), shape=(self.turns, *value.shape))
        if value not in self._made:
            self._made[value] = self._widened(value)
        return self._made[value]

    def _aligned(self, value: Value, rank: int) -> Value:
        """For an op that broadcasts to that rank."""
        if value not in self._changing:
            return self._steady(value)
        return ops.reshape(self(value), shape=(self.turns, *[1] * (rank - value.rank), *value.shape))

    def _widened(self, value: Value) -> Value:
        node, shape = value.node, (self.turns, *value.shape)
        assert node
        op, attrs, first = node.op, node.attrs, node.inputs[0]
        if op is ops.matmul:
            return self._product(*node.inputs)
        if op is ops.gather and len(node.inputs) == 2 and (line := line_of(node.inputs[1], self._counter)):
            start, step = line[0] + line[1] * self._first, line[1] * self._step
            if (
                step > 0
                and sizes.at_most(0, start)
                and sizes.at_most(start + step * (self.turns - 1) + 1, first.shape[0])
            ):
                return ops.slice_(self._steady(first), axis=0, start=start, size=self.turns, step=step)
        if op is ops.gather:
            rank = max(index.rank for index in node.inputs[1:])
            return ops.gather(self._steady(first), *(self._aligned(index, rank) for index in node.inputs[1:]))
        if op is ops.reshape:
            return ops.reshape(self(first), shape=shape)
        if op is ops.expand:
            return ops.expand(self._aligned(first, value.rank), shape=shape)
        if op not in _ALONG_AXES:
            return op(*(self._aligned(x, value.rank) for x in node.inputs), **attrs)
        if "axis" in attrs:
            return op(*map(self, node.inputs), **attrs | {"axis": attrs["axis"] + 1})
        axes = tuple(axis + 1 for axis in attrs["axes"])
        return op(self(first), **attrs | {"axes": (0, *axes) if op is ops.permute else axes})

    def _product(self, a: Value, b: Value) -> Value:
        if a in self._changing:
            product = ops.matmul(self.rows(a), self._steady(b))
            return ops.reshape(product, shape=(self.turns, a.shape[0], b.shape[1]))
        product = ops.matmul(self.columns(b), ops.permute(self._steady(a), axes=(1, 0)))
        return ops.permute(ops.reshape(product, shape=(self.turns, b.shape[1], a.shape[0])), axes=(0, 2, 1))

    def rows(self, matrix: Value) -> Value:
        """The rows of a matrix in all turns, as one matrix."""
        return _merged(self(matrix))

    def columns(self, matrix: Value) -> Value:
        """Its columns in all turns, as the rows of one matrix."""
        return _merged(ops.permute(self(matrix), axes=(0, 2, 1)))


def _merged(x: Value) -> Value:
    return ops.reshape(x, shape=(sizes.product(x.shape[:2]), x.shape[2]))
