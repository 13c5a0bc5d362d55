"""Move work out of loops, so that each turn does only what the next one waits for.

What is the same in every turn goes before the loop, and so does a matmul on each turn's row of a tensor, as one large
matmul. What only feeds a sum or a stack goes after it: a weight's gradient is then one matmul too.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from drypoint.ir import control, edit, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir import strides as layout
from drypoint.ir.build import add_loop
from drypoint.ir.dtypes import COMPUTED, FLOATS, HALVES, DType
from drypoint.ir.graph import Graph, Input, Node, Output, TensorType, Value, building, cursor, scalar
from drypoint.ir.pointwise import Pointwise
from drypoint.ir.rewrite import source
from drypoint.ir.sizes import Size
from drypoint.passes.graph.all_turns import AllTurns, can_widen, line_of
from drypoint.passes.graph.simplify import simplify

_LITERALS = (ops.full, ops.iota, ops.constant)
# Work on all turns at once may take this many bytes, or else so many times those of the rows that the loop has anyway.
_SMALL, _GROWTH = 1 << 25, 8


def loop_motion(graph: Graph) -> Graph:
    if not any(node.op in edit.CONTROL_FLOW for node in graph.nodes) or not any(map(_is_loop, edit.every_node(graph))):
        return graph
    _drop_unused(graph)
    _improve(graph, set())
    _drop_unused(graph := simplify(graph))
    return graph


def _is_loop(node: Node) -> bool:
    """A `counted` one is part of an operator, whose lowering has arranged its work."""
    return node.op is control.while_loop and not node.attrs.get("counted")


def _drop_unused(graph: Graph) -> None:
    used, kept = set(graph.results()), []
    for node in reversed(graph.nodes):
        if node.ordered or not used.isdisjoint(node.outputs):
            if _is_loop(node):
                edit.keep_carried(node, [at for at, value in enumerate(node.outputs) if value in used])
            for block in edit.blocks(node):
                _drop_unused(block)
            used.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def _improve(graph: Graph, sums: set[Value]) -> None:
    """Inner loops come first, so that what leaves them may leave the outer ones too."""
    nodes, graph.nodes, new = graph.nodes, [], dict[Value, Value]()
    with building(graph):
        for node in nodes:
            node.inputs, cursor.location = tuple([new.get(value, value) for value in node.inputs]), node.location
            for block in edit.blocks(node):
                _improve(block, sums)
            if _is_loop(node):
                new.update(zip(node.outputs, _Loop(node, sums).rebuilt()))
            else:
                graph.nodes.append(node)
    edit.replace_uses(graph, new)


def _turns(node: Node) -> Size | None:
    """The number of turns of a loop whose first value counts from 0 up to a size."""
    test, body = node.attrs["test"], node.attrs["body"]
    below = source(test.outputs[0].value, pw.lt)
    step = source(body.outputs[0].value, pw.add) if body.outputs else None
    if not (below and step and below.inputs[0] is test.inputs[0].value and step.inputs[0] is body.inputs[0].value):
        return None
    first, stride, end = (_filling(x) for x in (node.inputs[0], step.inputs[1], below.inputs[1]))
    is_count = isinstance(end, int | sizes.Sym) and not any(x.ordered for x in test.nodes) and not below.inputs[0].rank
    return sizes.maximum(end, 0) if is_count and (first, stride) == (0, 1) else None


def _filling(value: Value) -> Any:
    return fill.attrs["value"] if (fill := source(value, ops.full)) else None


def _is_zeros(value: Value) -> bool:
    number = _filling(value)
    return isinstance(number, int | float) and number == 0 and math.copysign(1, number) > 0


def _bytes(values: Iterable[Value]) -> int:
    return sum(sizes.hint(sizes.product(x.shape)) * x.dtype.itemsize for x in values)


class _Loop:
    """A loop, taken apart. Its `nodes` use the values from around it directly, and so can move out.

    `sums` has results of loops that hold no -0.0, so that adding zeros to them can be left out.
    """

    def __init__(self, node: Node, sums: set[Value]) -> None:
        self.turns, self._sums, count = _turns(node), sums, len(node.outputs)
        self.test, self.body = node.attrs["test"], node.attrs["body"]
        for graph in (self.test, self.body):
            edit.replace_uses(graph, {port.value: x for port, x in zip(graph.inputs[count:], node.inputs[count:])})
            del graph.inputs[count:]
        self.starts, self.ports = [*node.inputs[:count]], [port.value for port in self.body.inputs]
        same = {port: x for port, x, end in zip(self.ports, self.starts, self.body.outputs) if end.value is port}
        for inner in self.body.nodes:  # what is handed on as it is, as the gradient of a running sum is
            inner.inputs = tuple([same.get(value, value) for value in inner.inputs])
        self._outside: dict[Value, Value] = {}
        self._local = {*edit.bound_symbols(self.body.nodes)}

    def rebuilt(self) -> Sequence[Value]:
        if self.turns in (0, 1):
            new = dict(zip(self.ports, self.starts))
            edit.copy_nodes(self.body.nodes if self.turns else (), new)
            return [new.get(port.value, port.value) for port in self.body.outputs] if self.turns else self.starts
        self._hoist()
        if self.turns is None or self._local:
            self._add_in_place(self._accumulators())
            return self._add()
        self._multiply_before()
        return self._finish_after()

    def _add(self) -> Sequence[Value]:
        self.test.inputs += [Input(Value(port.value.type)) for port in self.body.inputs[len(self.test.inputs) :]]
        return add_loop(self.starts, self.test, edit.prune(edit.copied_open(self.body)))

    # Before the loop

    def _steady(self, value: Value) -> Value:
        """A value that is the same in each turn, in the graph around the loop."""
        if value.node in self._inner and value not in self._outside:
            assert value.node
            self._outside.update({x: self._steady(x) for x in value.node.inputs})
            edit.copy_nodes([value.node], self._outside)
        return self._outside.get(value, value)

    def _hoist(self) -> None:
        """Literals stay, and so do narrow weights, which kernels widen as they read them."""
        self._inner, self.changing = {*self.body.nodes}, {*self.ports}
        staying, moved = set[Value](), {}
        for node in self.body.nodes:
            uses_local = bool(self._local) and not self._local.isdisjoint(edit.used_symbols(Graph("", nodes=[node])))
            if node.ordered or uses_local or not self.changing.isdisjoint(node.inputs):
                self.changing.update(node.outputs)
            elif not _is_plain(node) or not staying.isdisjoint(node.inputs):
                staying.update(node.outputs)
            elif node.op not in _LITERALS:
                moved.update({value: self._steady(value) for value in node.outputs})
        edit.replace_uses(self.body, moved)
        edit.prune(self.body)

    def _find_sliced(self) -> None:
        """The values that follow from the number of the turn alone."""
        self.sliced = {self.ports[0]}
        for node in self.body.nodes:
            if node.outputs and node.outputs[0] in self.changing and can_widen(node, self.changing):
                if all(x in self.sliced or x not in self.changing for x in node.inputs):
                    self.sliced.update(node.outputs)
        rows = [x for x in self.sliced if source(x, ops.gather)]
        rows += [node.inputs[1] for node in self.body.nodes if node.op is ops.scatter and node.inputs[0] in self.ports]
        few = _SMALL // self.turns if isinstance(self.turns, int) else 0
        self._allowed = max(_GROWTH * _bytes(rows), few)  # bytes for each turn, in one value

        lines = [line_of(node.inputs[1], self.ports[0]) for node in self.body.nodes if node.op is ops.gather]
        self._backward = sum(line[1] for line in lines if line) < 0  # whether it reads its rows from the last one on

    def _all_turns(self, stacks: dict[Value, Value]) -> AllTurns:
        assert self.turns is not None
        return AllTurns(self.turns, self.changing, self._steady, self.ports[0], stacks, self._backward)

    def _place(self) -> Value:
        """Where `_all_turns` has the current turn."""
        assert self.turns is not None
        return scalar(self.turns - 1, DType.i64) - self.ports[0] if self._backward else self.ports[0]

    def _multiply_before(self) -> None:
        self._find_sliced()
        all_turns, tables = self._all_turns({}), {}
        for node in self.body.nodes:
            if node.op is ops.matmul and node.outputs[0] in self.sliced and self._fits(self._behind(node.outputs, ())):
                tables[node] = all_turns(node.outputs[0])
        edit.sweep(self.body, lambda node: [ops.gather(tables[node], self._place())] if node in tables else None)
        self._hoist()
        self._find_sliced()

    def _behind(self, values: Iterable[Value], kept: Iterable[Value]) -> list[Value]:
        """The changing values that `values` are widened from, back to what is `kept` or cannot be widened."""
        found, pending, kept = dict[Value, None](), [*values], {*kept}
        while pending:
            if (value := pending.pop()) in self.changing and value not in found:
                found[value] = None
                if self._is_widened(value, kept):
                    assert value.node
                    pending += value.node.inputs
        return [*found]

    def _is_widened(self, value: Value, kept: set[Value]) -> bool:
        is_free = value in self.sliced or value not in kept or bool(source(value, ops.permute))
        return value.node is not None and is_free and can_widen(value.node, self.changing)

    def _fits(self, values: Sequence[Value]) -> bool:
        return all(_bytes([x]) <= self._allowed and x.dtype in COMPUTED for x in values)

    # After the loop

    def _unread(self) -> list[int]:
        """The positions of the carried values that go only into their own next ones, each by a single node."""
        users: dict[Value, list[Node | None]] = {}
        for node in self.body.nodes:
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        for port in self.body.outputs:
            users.setdefault(port.value, []).append(None)
        tested = edit.used_values(self.test)
        return [
            at
            for at, (port, end) in enumerate(zip(self.ports, self.body.outputs))
            if end.value.node and users.get(port) == [end.value.node] and users[end.value] == [None]
            if self.test.inputs[at].value not in tested
        ]

    def _accumulators(self) -> dict[int, list[Value]]:
        """For each carried sum that nothing else reads, the terms that a turn adds to it."""
        found = {}
        for at in self._unread():
            end = self.body.outputs[at].value
            if (add := source(end, pw.add)) and end.dtype in FLOATS and add.inputs[0].type == add.inputs[1].type:
                found[at] = _terms(add.inputs[add.inputs[0] is self.ports[at]])
        return found

    def _add_in_place(self, accumulators: dict[int, list[Value]]) -> None:
        """Add each row to a sum where it belongs, and not a whole tensor of zeros with that row in it."""
        with building(self.body):
            for at, terms in accumulators.items():
                total, is_clean = self.ports[at], _is_zeros(self.starts[at]) or self.starts[at] in self._sums
                for term in terms:
                    total = _added(total, term) if is_clean else total + term
                self.body.outputs[at] = Output(total)

    def _finish_after(self) -> Sequence[Value]:
        ends, accumulators = [port.value for port in self.body.outputs], self._accumulators()
        writes = {
            at: x for at in self._unread() if (x := source(ends[at], ops.scatter)) and x.inputs[0] is self.ports[at]
        }
        needed = [end for at, end in enumerate(ends) if at not in accumulators and at not in writes]
        core = edit.needed_for(self.body.nodes, needed, lambda node: node.ordered)
        kept = {*self.ports, *(value for node in core for value in node.outputs)}
        jobs = [(at, term, _factors(term, self.changing)) for at, terms in accumulators.items() for term in terms]
        jobs += [(at, ends[at], node.inputs[1:]) for at, node in writes.items()]
        stacked, later = dict[Value, None](), dict[int, list[Value]]()
        for needs_matmul in (True, False):
            for at, result, operands in jobs:
                behind = self._behind(operands, kept)
                frontier = [x for x in behind if not self._is_widened(x, kept) and x is not self.ports[0]]
                multiplies = any(source(x, ops.matmul) for x in (_unwrapped(result), *behind) if x not in frontier)
                gains = multiplies if needs_matmul else not multiplies and stacked.keys() >= {*frontier}
                if behind and gains and self._fits(behind):
                    stacked.update(dict.fromkeys(frontier))
                    later.setdefault(at, []).append(result)
        for at, moved in later.items():
            for result in moved if at in accumulators else ():
                accumulators[at].remove(result)
            self.body.outputs[at] = Output(self.ports[at])
        self._add_in_place(accumulators)
        self._backward &= later.keys().isdisjoint(writes)  # the later of two writes to one place must win
        stacks = {x.inputs[1]: at for at, x in writes.items() if at not in later and self._is_stack(x)}
        stacks |= {value: self._stack(value) for value in stacked if value not in stacks}
        results = [*self._add()]
        all_turns = self._all_turns({value: results[stacks[value]] for value in stacked})
        for at, moved in later.items():
            results[at] = results[at] if accumulators.get(at) else self.starts[at]
            for result in moved:
                if at in writes:
                    results[at] = _written(all_turns, results[at], writes[at])
                else:
                    results[at] = results[at] + _total(all_turns, result, self.changing)
        self._sums.update(
            results[at] for at in accumulators if _is_zeros(self.starts[at]) or self.starts[at] in self._sums
        )
        return results[: len(ends)]

    def _is_stack(self, write: Node) -> bool:
        table, _, *places = write.inputs
        return (
            not self._backward
            and places == self.ports[:1]
            and table.shape[0] == self.turns
            and write.attrs["combine"] is None
        )

    def _stack(self, value: Value) -> int:
        """Have the loop keep `value` from each turn. Gives the position of that result."""
        assert self.turns is not None
        kind = TensorType(value.dtype, (self.turns, *value.shape))
        self.starts.append(ops.full(value=value.dtype.convert(0), shape=kind.shape, dtype=kind.dtype))
        with building(self.body):
            table = self.body.add_input("stack", kind)
            self.body.outputs.append(Output(ops.scatter(table, value, self._place(), combine=None)))
        return len(self.starts) - 1


def _is_plain(node: Node) -> bool:
    if node.op is ops.cast:
        return node.inputs[0].dtype not in HALVES and node.inputs[0].dtype.itemsize > 1
    return isinstance(node.op, Pointwise) or node.op.rule.__module__ == ops.__name__ or node.op in edit.CONTROL_FLOW


def _terms(value: Value) -> list[Value]:
    add = source(value, pw.add)
    return (
        [x for part in add.inputs for x in _terms(part)]
        if add and add.inputs[0].type == add.inputs[1].type
        else [value]
    )


def _unwrapped(value: Value) -> Value:
    """`value` before it was transposed or reshaped."""
    while value.node and value.node.op in (ops.permute, ops.reshape):
        value = value.node.inputs[0]
    return value


def _into_zeros(value: Value) -> Node | None:
    """The `scatter` that gives `value`, if that is the same as adding its rows to zeros."""
    node = source(value, ops.scatter)
    if node and _is_zeros(node.inputs[0]):
        if node.attrs["combine"] == "add" or (
            node.attrs["combine"] is None and all(map(_is_distinct, node.inputs[2:]))
        ):
            return node
    return None


def _is_distinct(index: Value) -> bool:
    """Whether it is a single position, or a run of them."""
    if add := source(index, pw.add):
        return not index.rank or (not add.inputs[1].rank and _is_distinct(add.inputs[0]))
    return not index.rank or bool(source(index, ops.iota))


def _added(total: Value, term: Value) -> Value:
    if not (write := _into_zeros(_unwrapped(term))):
        return total + term
    if (node := term.node) is write:
        return ops.scatter(total, *write.inputs[1:], combine="add")
    assert node
    inner = node.inputs[0]
    before = {"axes": layout.inverse(node.attrs["axes"])} if node.op is ops.permute else {"shape": inner.shape}
    return node.op(_added(node.op(total, **before), inner), **node.attrs)


def _is_outer_product(value: Value, changing: set[Value]) -> bool:
    node = source(value, ops.matmul)
    return node is not None and value.rank == 2 and changing.issuperset(node.inputs)


def _factors(term: Value, changing: set[Value]) -> Sequence[Value]:
    """The values that `_total` needs from each turn."""
    inner = _unwrapped(term)
    if write := _into_zeros(inner):
        return write.inputs[1:]
    return inner.node.inputs if inner.node and _is_outer_product(inner, changing) else [term]


def _total(all_turns: AllTurns, term: Value, changing: set[Value]) -> Value:
    """The sum of `term` over all turns."""
    inner, node = _unwrapped(term), term.node
    if not (node and (_into_zeros(inner) or _is_outer_product(inner, changing))):
        return ops.reshape(ops.reduce(all_turns(term), combine="add", axes=(0,)), shape=term.shape)
    if inner is not term:
        return node.op(_total(all_turns, node.inputs[0], changing), **node.attrs)
    if node.op is ops.matmul:
        return ops.matmul(ops.permute(all_turns.columns(node.inputs[0]), axes=(1, 0)), all_turns.rows(node.inputs[1]))
    zeros = ops.full(value=0.0, shape=term.shape, dtype=term.dtype)
    return _written(all_turns, zeros, node, "add")


def _written(all_turns: AllTurns, table: Value, write: Node, combine: str | None = None) -> Value:
    """`table` after the `scatter` of every turn."""
    _, rows, *indices = write.inputs
    rank = max(index.rank for index in indices)
    places = [ops.reshape(all_turns(x), shape=(all_turns.turns, *[1] * (rank - x.rank), *x.shape)) for x in indices]
    combine, whole = combine or write.attrs["combine"], all_turns(rows)
    if combine is None and len(indices) == 1 and source(all_turns(indices[0]), ops.iota) and whole.type == table.type:
        return whole
    return ops.scatter(table, whole, *places, combine=combine)
