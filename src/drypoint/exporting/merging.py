"""Join two recordings of one call, which took different sides of a branch, into one graph with a `cond`.

What both compute alike stays before the `cond`, and what both do alike with what differs goes after it.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from drypoint.exporting.graphs import bound_symbols, copied_nodes, meaning, renaming
from drypoint.ir import control, ops, sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import captured, close, needed_for
from drypoint.ir.graph import Graph, Node, Output, Value, add_node, building, cursor, scalar
from drypoint.ir.pointwise import maximum, where

Pair = tuple[Value, Value]


class Irreconcilable(Exception):
    """The two sides give results that no one type describes."""


@dataclass
class Path:
    """Both paths of a merge use the same values for the inputs of the graph."""

    nodes: list[Node]
    results: list[Value]


def merge(yes: Path, no: Path, forks: tuple[Node, Node], given: set[sizes.Symbol], names: Iterator[str]) -> Path:
    """`forks` are the nodes that mark the branch in each path. Their input is its predicate, and they are dropped.

    `given` are the symbols of the graph's inputs, and `names` gives unused names for others.
    """
    same = _shared(yes.nodes, no.nodes, forks, given)
    shared = {twin for twin in same.values() if isinstance(twin, Node)}
    before = [node for node in yes.nodes if node in shared]
    sides = [[n for n in yes.nodes if n not in shared and n is not forks[0]], []]
    for node in no.nodes:
        if node not in same and node is not forks[1]:
            node.inputs = tuple([same.get(value, value) for value in node.inputs])
            sides[1].append(node)
    results = [(a, same.get(b, b)) for a, b in zip(yes.results, no.results)]
    local = {*bound_symbols(sides[0] + sides[1])} - given - {*bound_symbols(before)}
    after, differing = _common_tail(sides, results, local)
    new: dict[Pair, Value] = {}
    graph = Graph("", nodes=before)
    with building(graph):
        cursor.location = forks[0].location
        if differing or any(sides):
            new.update(zip(differing, _branch(forks[0].inputs[0], sides, differing, local, names)))
    for a, b in after:
        a.inputs = tuple([new.get(pair, pair[0]) for pair in zip(a.inputs, b.inputs)])
    return Path(graph.nodes + [a for a, _ in after], [new.get(pair, pair[0]) for pair in results])


def _shared(yes: Sequence[Node], no: Sequence[Node], forks: tuple[Node, Node], given: set[sizes.Symbol]) -> dict:
    """For each node of `no` that `yes` has too, and for each of its results: the twin in `yes`."""
    pure: dict[Hashable, collections.deque[Node]] = collections.defaultdict(collections.deque)
    for node in yes:
        if not node.ordered:
            pure[meaning(node), node.inputs].append(node)
    ordered = collections.deque(node for node in yes if node.ordered and node is not forks[0])
    unshared: set[sizes.Symbol] = set()  # bound by nodes that are not shared
    same: dict = {}
    for node in no:
        if node is forks[1]:
            continue
        key, twin = (meaning(node), tuple([same.get(value, value) for value in node.inputs])), None
        if unshared and not unshared.isdisjoint(sizes.symbols(tuple(node.attrs.values()))):
            pass
        elif not node.ordered:
            twin = pure[key].popleft() if pure.get(key) else None
        elif ordered and key == (meaning(ordered[0]), ordered[0].inputs):
            twin = ordered.popleft()
        if twin:
            same.update(zip((node, *node.outputs), (twin, *twin.outputs)))
        elif node.ordered:
            ordered.clear()
            unshared.update({*bound_symbols([node])} - given)
    return same


def _common_tail(
    sides: list[list[Node]], results: list[Pair], local: set[sizes.Symbol]
) -> tuple[list[tuple[Node, Node]], list[Pair]]:
    """Take the nodes that end both sides alike off them. Gives those, and the pairs of values that they need."""
    partners: dict[Value, dict[Pair, None]] = collections.defaultdict(dict)

    def need(pairs: Sequence[Pair]) -> None:
        for pair in pairs:
            if pair[0] is not pair[1]:
                partners[pair[0]][pair] = partners[pair[1]][pair] = None

    need(results)
    after: list[tuple[Node, Node]] = []
    while all(sides):
        a, b = sides[0][-1], sides[1][-1]
        alike = meaning(a) == meaning(b) and [x.type for x in a.inputs] == [y.type for y in b.inputs]
        pairs = list(zip(a.outputs, b.outputs))
        if not alike or any({*partners[value]} - {pair} for pair in pairs for value in pair):
            break
        for value in itertools.chain(*pairs):
            partners[value].clear()
        need(list(zip(a.inputs, b.inputs)))
        after.append((sides[0].pop(), sides[1].pop()))
    after.reverse()
    inside = local and local.intersection(bound_symbols(sides[0] + sides[1]))
    if inside and any(not inside.isdisjoint(sizes.symbols(tuple(a.attrs.values()))) for a, _ in after):
        for side, nodes in zip(sides, zip(*after)):  # a symbol that a side binds is known only there
            side += nodes
        return [], list(dict.fromkeys(pair for pair in results if pair[0] is not pair[1]))
    return after, list({pair: None for pairs in partners.values() for pair in pairs})


def _branch(
    predicate: Value, sides: list[list[Node]], pairs: list[Pair], local: set[sizes.Symbol], names: Iterator[str]
) -> Sequence[Value]:
    arms = [Graph(name, nodes=nodes) for name, nodes in zip(("then", "otherwise"), sides)]
    results = [[pair[side] for pair in pairs] for side in (0, 1)]
    if twice := local & {*bound_symbols(sides[0])} & {*bound_symbols(sides[1])}:
        fresh = {s: sizes.symbol(next(names), s.low, s.high, s.hint) for s in sorted(twice, key=repr)}
        new: dict[Value, Value] = {}
        arms[1].nodes = copied_nodes(arms[1].nodes, new, renaming(fresh))
        results[1], local = (
            [new.get(value, value) for value in results[1]],
            local | {*sizes.symbols((*fresh.values(),))},
        )
    return conditional(predicate, arms, results, local, names)


def conditional(
    predicate: Value, arms: list[Graph], results: list[list[Value]], local: set[sizes.Symbol], names: Iterator[str]
) -> Sequence[Value]:
    """Add a `cond` of two arms that are not closed yet. A size on which they differ gets a symbol, bound before it."""
    chosen: dict[tuple[sizes.Size, sizes.Size], sizes.Size] = {}
    for a, b in zip(*results):
        if a.dtype is not b.dtype or a.rank != b.rank:
            raise Irreconcilable(f"one side gives {a.type}, and the other {b.type}")
        for pair in zip(a.shape, b.shape):
            for arm, size in zip(arms, pair):
                if needed := local.intersection(sizes.symbols(size)):
                    _bind_early(arm, needed, f"one side gives {a.type}, and the other {b.type}")
            if pair not in chosen:
                chosen[pair] = pair[0] if pair[0] == pair[1] else _either(predicate, pair, next(names))
        shape = tuple(chosen[pair] for pair in zip(a.shape, b.shape))
        for arm, value in zip(arms, (a, b)):
            with building(arm):
                for axis, size in enumerate(shape):
                    if value.shape[axis] != size:
                        value = ops.slice_(value, axis=axis, start=0, size=size, step=1)
            arm.outputs.append(Output(value))
    operands = list(dict.fromkeys(captured(arms[0]) + captured(arms[1])))
    then, otherwise = (close(arm, operands) for arm in arms)
    return add_node(control.cond, [predicate, *operands], {"then": then, "otherwise": otherwise}).outputs


def _either(predicate: Value, pair: tuple[sizes.Size, sizes.Size], name: str) -> sizes.Sym:
    high = max(sizes.bounds(size)[1] for size in pair)
    size = sizes.symbol(name, 0, None if high == float("inf") else int(high), max(map(sizes.hint, pair)))
    control.bind(maximum(where(predicate, *(scalar(n, DType.i64) for n in pair)), 0), size=size)
    return size


def _bind_early(arm: Graph, symbols: set[sizes.Symbol], problem: str) -> None:
    """Move the binding of `symbols` out of the arm, if running it on the other side as well does no harm."""
    binding = {node for node in arm.nodes if not symbols.isdisjoint(bound_symbols([node]))}
    moved = needed_for(arm.nodes, (), binding.__contains__)
    gone = set(moved)
    stay = [node for node in arm.nodes if node not in gone]
    used = set(sizes.symbols(tuple(tuple(node.attrs.values()) for node in moved)))
    if any(node.ordered and node.op is not control.bind for node in moved):
        raise Irreconcilable(f"{problem}, with a size that only that side can work out")
    arm.nodes = stay
    if inner := used.intersection(bound_symbols(stay)):
        _bind_early(arm, inner, problem)
    cursor.graph.nodes += moved
