"""Build the `while_loop` for a turn whose variables have settled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from drypoint.capture.loops.growth import Length
from drypoint.capture.loops.joining import Way, join, rename_bound_symbols
from drypoint.capture.loops.settling import INDEX, Grown, Path, Row, Settler
from drypoint.capture.loops.turn import new_symbol
from drypoint.ir import control, edit, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.build import add_stack
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Input, Node, Output, TensorType, Value, add_node, building, cursor, scalar
from drypoint.ir.rewrite import retyped
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import full
from drypoint.pytrace import kinds
from drypoint.pytrace.turns import EXHAUSTED

_ROOMY = 1 << 24  # bytes that are set aside for the items of a loop that may end early


class Body:
    """The loop, in the graph being built. `results` has the last value of all that it carries, and `tables` the rows.

    `turns` is the number of its turns, if there is a size for that. `ending` says which of `outcomes` it has come to.
    """

    def __init__(self, settler: Settler, starts: dict[Hashable, Value], tracked: bool) -> None:
        self.t, self.settler, self.position = settler.t, settler, settler.position
        self.paths, self.graph = settler.ending_paths, settler.ending_paths[0].turn.graph
        self.t.symbols.late.update(names := {name for path in settler.paths for name in path.turn.names})
        self.t.symbols.local.update(names)
        self._require_plain_nodes(names, tracked)
        self.outcomes: list[Path | None] = [None] if settler.length is not None else []  # None: the items ran out
        numbers = [self._outcome(path) for path in self.paths]
        if not self.outcomes:
            self.t.refuse("a loop that never ends")
        self.rows = self._row_types(names)
        self.uneven = [x for x in settler.grown.values() if any(path.appended[x] != x.each for path in self.paths)]
        self._ending = Value(INDEX, None, "ending")
        ports = [
            self.position,
            self._ending,
            *(x.port for x in settler.carried.values()),
            *(x.count for x in self.uneven),
        ]
        ways = {path: self._way(path, number, tracked) for path, number in zip(self.paths, numbers)}
        self.ways = ways | {x: Way(x.turn.graph.nodes, x.turn.forks, None) for x in settler.paths if x.raises}
        self.graph.nodes, self.graph.inputs = [], [*map(Input, ports)]
        with building(self.graph):
            results = join(self.t, [*self.ways.values()])
            self.graph.outputs = [*map(Output, [self.position + 1, *results])]
        zero = scalar(0, DType.i64)
        self._first = [zero, zero, *starts.values(), *(zero for _ in self.uneven)]
        self.turns: Size | None = self._solved_turns() if any(numbers) else settler.length
        self.is_solved = self.turns is not None  # whether it is known without running it how it ends
        self._build(tracked)

    def _require_plain_nodes(self, names: set[str], tracked: bool) -> None:
        is_better_unrolled = isinstance(self.settler.length, int) and not any(
            x.growth for x in self.settler.carried.values()
        )
        changing: set[str] = set()
        for node in (node for path in self.settler.paths for node in edit.every_node(path.turn.graph)):
            if (call := Call.of(node)) and call.is_custom:
                self.t.refuse(f"the custom operator {call.target}")
            changing |= names & {s.name for value in node.outputs for s in sizes.symbols(value.shape)}
        # Where data decides the sizes, unrolled turns would not know them either.
        follow_data = any(changing & path.turn.sizes_from_data for path in self.settler.paths)
        if changing and (tracked or (not follow_data and (not self.t.exports or is_better_unrolled))):
            self.t.refuse("a tensor whose size changes from turn to turn")

    def _outcome(self, path: Path) -> int:
        """What the path leaves in `ending`: 0 to go on, and else one more than its position in `outcomes`."""
        if path.exit is None:
            return 0
        for at, other in enumerate(self.outcomes):
            exit, constants = (other.exit, other.constants) if other else (EXHAUSTED, {})
            if path.exit == exit and kinds.same((*path.constants.items(),), (*constants.items(),)):
                return at + 1
        self.outcomes.append(path)
        return len(self.outcomes)

    def _row_types(self, names: set[str]) -> dict[Row, TensorType]:
        rows: dict[Row, TensorType] = {}
        for key, value in (pair for path in self.paths for pair in path.values.items()):
            if isinstance(key, Row):
                rows[key] = rows.get(key._replace(number=0), value.type)
                if rows[key] != value.type or not names.isdisjoint(s.name for s in sizes.symbols(value.shape)):
                    self.t.refuse(f"{self.settler.name(key)}, whose items differ in dtype or shape")
        return rows

    def _way(self, path: Path, ending: int, tracked: bool) -> Way:
        with building(path.turn.graph):
            results = [
                scalar(ending, DType.i64),
                *(path.values.get(k, x.port) for k, x in self.settler.carried.items()),
            ]
            results += [grown.count + path.appended[grown] for grown in self.uneven]
            results += [path.values.get(row) or full(kind.shape, 0, kind.dtype) for row, kind in self.rows.items()]
            results.append(scalar(self.paths.index(path) * tracked, DType.i64))
        return Way(path.turn.graph.nodes, path.turn.forks, results)

    def _solved_turns(self) -> Size | None:
        """The number of turns of a loop that only counts, as in `while i < n`."""
        going = next(path.turn for path in self.paths if path.exit is None)
        if self.settler.length is not None or len(self.settler.paths) != 2 or not going.forks[0].condition:
            return None
        relation, gap = going.forks[0].condition.taken(going.forks[0].answer)
        slope, first = going.slope(gap), going.at(gap, 0)
        if relation != ">=" or not isinstance(slope, int) or slope >= 0:
            return None
        if not going.names.isdisjoint(symbol.name for symbol in sizes.symbols(first)):
            return None
        return sizes.maximum(first // -slope + 1, 0) + 1

    def _build(self, tracked: bool) -> None:
        length, count = self.settler.length, len(self._first)
        room = length if self.turns is None else self.turns
        if self.turns is None and (tracked or (self.rows and not self._has_room())):
            counting = self._add(edit.copied_open(self.graph), None, length)
            edit.keep_carried(counting, {0})
            rename_bound_symbols(self.t, counting.attrs["body"])
            room = self.turns = self._size(counting.outputs[0] - 1) + 1
        self.owner = cursor.graph
        self.node = self._add(self.graph, self.turns, length)
        values, self.path_number = dict(zip(self.rows, self._spare)), self._spare[-1]  # of the path that a turn takes
        done, self.ending, *ends = self.node.outputs[:count]
        self.results = dict(zip(self.settler.carried, ends))
        self.tables: dict[tuple[Grown, int], Value] = {}
        self.places: dict[Row, Value] = {}  # where in its table each row goes
        self._stacks: dict[Value, Value] = {}
        self._room = room
        for grown in self.settler.grown.values():
            if grown in self.uneven:
                filled = self._size(ends[len(self.results) + self.uneven.index(grown)])
            else:
                self.turns = self._size(done - 1) + 1 if self.turns is None else self.turns
                filled = self.turns * (grown.each or 0)
            self._fill_tables(grown, {row: value for row, value in values.items() if row.grown is grown}, filled)
        if not tracked:
            edit.prune(self.graph)

    def _has_room(self) -> bool:
        length, row = self.settler.length, sum(sizes.product(x.shape) * x.dtype.itemsize for x in self.rows.values())
        return length is not None and sizes.hint(length * row) <= _ROOMY

    def _add(self, body: Graph, turns: Size | None, length: Size | None) -> Node:
        """The outputs of `body` beyond what it carries are left in `_spare`."""
        with building(Graph("test")) as test:
            position, ending, *_ = [test.add_input(port.value.name, port.value.type) for port in body.inputs]
            holds = pw.eq(ending, 0) if turns is None else position < scalar(turns, DType.i64)
            holds = holds & (position < scalar(length, DType.i64)) if turns is None and length is not None else holds
            test.outputs.append(Output(holds))
        outer = edit.close_over([test, body])
        self._spare = [port.value for port in body.outputs[len(self._first) :]]
        del body.outputs[len(self._first) :]
        return add_node(control.while_loop, [*self._first, *outer], {"test": test, "body": body})

    def _size(self, count: Value) -> Size:
        """A late symbol for a count. Only `compile` needs to know what it is in this call."""
        t = self.t
        if t.turn:
            symbol = new_symbol(t, None, 2)
        elif not t.exports:
            return t.policy.size_of(count)
        else:
            symbol, size = t.symbols.bound_later(2, 0)
            if size != symbol:
                control.check(pw.eq(count, scalar(size, DType.i64)), error=True, message=f"a count must be {size}")
                return size
        control.bind(count, size=symbol)
        return symbol

    def final_size(self, key: Length) -> Size:
        """That of a tensor that grows, along its axis."""
        if self.is_solved and self.turns == self.settler.length:
            assert self.turns is not None
            return key.growth.size(self.turns)
        return self._size(self.results[key] - key.growth.size(0)) + key.growth.size(0)

    def _fill_tables(self, grown: Grown, values: dict[Row, Value], filled: Size) -> None:
        most = max((row.number + 1 for row in values), default=0)
        with building(self.graph):
            first = grown.count if grown in self.uneven else self.position if most == 1 else self.position * most
            self.places |= {row: first + row.number if row.number else first for row in values}
        for column in dict.fromkeys(row.column for row in values):
            rows = [(self.places[row], value) for row, value in values.items() if row.column == column]
            table = self.stacked(rows[0][1]) if rows[0][0] is self.position else self._stack(rows, most)
            self.tables[grown, column] = retyped(table, (filled, *table.shape[1:]))

    def stacked(self, value: Value) -> Value:
        """What a value of the body is in each turn. The loop is made to keep that, if it does not yet."""
        if value not in self._stacks:
            self._stacks[value] = self._stack([(self.position, value)], 1)
        return self._stacks[value]

    def _stack(self, rows: Sequence[tuple[Value, Value]], each: int) -> Value:
        assert self._room is not None
        with building(Graph("")) as made:
            blank = full((self._room * each, *rows[0][1].shape), 0, rows[0][1].dtype)
        if self.node in self.owner.nodes:  # else it is in a branch of another loop's turn, and is copied from there
            at = self.owner.nodes.index(self.node)
            self.owner.nodes[at:at] = made.nodes
        return add_stack(self.node, blank, rows)
