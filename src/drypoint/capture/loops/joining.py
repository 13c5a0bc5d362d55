"""Join the ways through a turn into one body. What they compute alike before they part is computed once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from drypoint.capture.loops.turn import Fork, new_symbol
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir import control, edit, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.build import add_cond
from drypoint.ir.graph import Graph, Node, Output, Value, building, cursor
from drypoint.ir.numbering import Meanings


@dataclass(eq=False)
class Way:
    """The `nodes` of one way, and its `results`, which are None if it raises.

    Once it is joined, `shared` has what stands for its values in the body itself, and not in a branch.
    """

    nodes: list[Node]
    forks: list[Fork]
    results: list[Value] | None
    shared: dict[Value, Value] = field(default_factory=dict)
    _new: dict[Value, Value] = field(default_factory=dict)
    _done: int = 0


def join(t: TensorTracer, ways: Sequence[Way]) -> list[Value]:
    """Add the ways to the graph being built. The first one, which must not raise, keeps its nodes until it forks."""
    return _Joiner(t, ways[0], cursor.graph).add(ways, 0, {})


class _Joiner:
    def __init__(self, t: TensorTracer, first: Way, graph: Graph) -> None:
        self.t, self.first, self.graph, self.meaning = t, first, graph, Meanings()

    def add(self, ways: Sequence[Way], depth: int, known: dict[Hashable, Sequence[Value]]) -> list[Value]:
        """`ways` have answered `depth` questions alike."""
        for way in ways:
            self._advance(way, way.forks[depth].marker if depth < len(way.forks) else None, known)
        lead = ways[0]
        if depth == len(lead.forks):
            return [lead._new.get(value, value) for value in lead.results or ()]
        marker = lead.forks[depth].marker
        predicate, cursor.location = lead._new.get(marker.inputs[0], marker.inputs[0]), marker.location
        sides = [[way for way in ways if way.forks[depth].answer == answer] for answer in (True, False)]
        for side, other, holds in zip(sides, sides[::-1], (True, False)):
            if all(way.results is None for way in other):
                control.check(predicate if holds else ~predicate, error=True, message="the code raises in a loop")
                return self.add(side, depth + 1, known)
        arms = [Graph("then"), Graph("otherwise")]
        results = []
        for arm, side in zip(arms, sides):
            with building(arm):
                results.append(self.add(side, depth + 1, dict(known)))
        cursor.location = marker.location
        return choose(self.t, predicate, arms, results)

    def _advance(self, way: Way, end: Node | None, known: dict[Hashable, Sequence[Value]]) -> None:
        stop = way.nodes.index(end) if end else len(way.nodes)
        for node in way.nodes[way._done : stop]:
            inputs = tuple([way._new.get(value, value) for value in node.inputs])
            key = self.meaning(node), inputs
            if key in known:
                way._new.update(zip(node.outputs, known[key]))
            elif way is self.first and cursor.graph is self.graph:
                node.inputs = inputs
                self.graph.nodes.append(node)
                way._new.update(zip(node.outputs, node.outputs))
            else:
                edit.copy_nodes([node], way._new)
            known.setdefault(key, [way._new[value] for value in node.outputs])
        way._done = stop + 1
        if cursor.graph is self.graph:
            way.shared = dict(way._new)


def choose(t: TensorTracer, predicate: Value, arms: Sequence[Graph], results: Sequence[list[Value]]) -> list[Value]:
    """The `results` of the first of two open graphs if `predicate` holds, and else those of the second."""
    pairs = [*dict.fromkeys(pair for pair in zip(*results) if pair[0] is not pair[1])]
    for side, arm in enumerate(arms):
        arm.outputs = [Output(pair[side]) for pair in pairs]
        edit.prune(arm)
    if all(node.op is ops.full for arm in arms for node in arm.nodes) and not any(pair[0].rank for pair in pairs):
        cursor.graph.nodes += [node for arm in arms for node in arm.nodes]
        chosen: Sequence[Value] = [pw.where(predicate, *pair) for pair in pairs]
    else:
        rename_bound_symbols(t, arms[1])
        chosen = add_cond(predicate, *arms)
    new = dict(zip(pairs, chosen))
    return [new.get(pair, pair[0]) for pair in zip(*results)]


def rename_bound_symbols(t: TensorTracer, graph: Graph) -> None:
    """Give the symbols that a copy binds names of their own: a plan binds each symbol in one place."""
    bound = [s for node in edit.every_node(graph) if node.op is control.bind for s in edit.bound_symbols([node])]
    new = {}
    for old in dict.fromkeys(bound):
        (fresh,) = sizes.symbols(new_symbol(t, None))
        t.symbols.local.add(fresh.name)
        new[old] = sizes.symbol(fresh.name, old.low, old.high, old.hint)
    if new:
        edit.rename_symbols(graph, new)
