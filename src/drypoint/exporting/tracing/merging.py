"""Join two recordings of one call, which took different sides of a branch, into one graph with a `cond`.

What both compute alike stays before the `cond`, and what both do alike with what differs goes after it.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from drypoint.exporting.transform.boundaries import edge
from drypoint.ir import control, sizes
from drypoint.ir.build import add_cond, give_alike
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import bound_symbols, every_node, needed_for, rename_symbols, used_symbols
from drypoint.ir.graph import Graph, Node, Value, building, cursor, scalar
from drypoint.ir.numbering import Meanings
from drypoint.ir.pointwise import maximum, where

Pair = tuple[Value, Value]


class Irreconcilable(Exception):
    """The two sides give results that no one type describes."""


class Path(NamedTuple):
    """Both paths of a merge use the same values for the inputs of the graph."""

    nodes: list[Node]
    results: list[Value]


def merge(yes: Path, no: Path, forks: tuple[Node, Node], names: Iterator[str], zero: sizes.Size) -> Path:
    """`forks` are the nodes that mark the branch in each path. Their input is its predicate, and they are dropped.

    `names` gives unused names for symbols. `zero` is a size that is 0 on the side `yes`.
    """
    given = set(sizes.symbols(tuple(x.shape for node in yes.nodes for x in node.inputs if x.node is None)))
    yes, no = _pruned(yes, forks[0]), _pruned(no, forks[1])
    meaning = Meanings()
    same = _shared(yes.nodes, no.nodes, forks, given, meaning)
    shared = {twin for twin in same.values() if isinstance(twin, Node)}
    if same.get(forks[1].inputs[0], forks[1].inputs[0]) is not forks[0].inputs[0]:
        raise Irreconcilable("the code does not come to the same branch each time")
    before = [node for node in yes.nodes if node in shared]
    sides = [[n for n in yes.nodes if n not in shared and n is not forks[0]], []]
    for node in no.nodes:
        if node not in same and node is not forks[1]:
            node.inputs = tuple([same.get(value, value) for value in node.inputs])
            sides[1].append(node)
    results = [(a, same.get(b, b)) for a, b in zip(yes.results, no.results)]
    known = given | {*bound_symbols(before)}
    local = {*bound_symbols(sides[0] + sides[1])} - known
    after, differing = _common_tail(sides, results, local, meaning)
    new: dict[Pair, Value] = {}
    graph = Graph("", nodes=before)
    with building(graph):
        cursor.location = forks[0].location
        if differing or any(node.ordered for side in sides for node in side):
            new.update(zip(differing, _branch(forks[0].inputs[0], sides, differing, known, names, zero)))
    for a, b in after:
        a.inputs = tuple([new.get(pair, pair[0]) for pair in zip(a.inputs, b.inputs)])
    return Path(graph.nodes + [a for a, _ in after], [new.get(pair, pair[0]) for pair in results])


def _pruned(path: Path, fork: Node) -> Path:
    """All that comes before the fork stays, so that equal nodes there pair off in their order."""
    before = {*path.nodes[: path.nodes.index(fork)]}
    nodes = needed_for(path.nodes, path.results, lambda node: node in before or node.ordered or bool(edge(node)))
    return path._replace(nodes=nodes)


def _shared(
    yes: Sequence[Node], no: Sequence[Node], forks: tuple[Node, Node], given: set[sizes.Symbol], meaning: Meanings
) -> dict:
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
        elif edge(node):  # what follows is not the business of the module that the branch is in
            break
        elif node.ordered:
            ordered.clear()
            unshared.update({*bound_symbols([node])} - given)
    return same


def _common_tail(
    sides: list[list[Node]], results: list[Pair], local: set[sizes.Symbol], meaning: Meanings
) -> tuple[list[tuple[Node, Node]], list[Pair]]:
    """Take the nodes that end both sides alike off them. Gives those, and the pairs of values that they need."""
    partners: dict[Value, dict[Pair, None]] = collections.defaultdict(dict)
    candidates: list[tuple[Any, Any]] = []

    def need(pairs: Sequence[Pair]) -> None:
        for pair in pairs:
            if pair[0] is not pair[1]:
                partners[pair[0]][pair] = partners[pair[1]][pair] = None
                candidates.append((pair[0].node, pair[1].node))

    def take(a: Node | None, b: Node | None) -> bool:
        if not (a and b and a in left[0] and b in left[1]) or any(uses[value] for value in a.outputs + b.outputs):
            return False
        if any(node.ordered and node is not queue[-1] for node, queue in zip((a, b), ordered)):
            return False
        pairs = list(zip(a.outputs, b.outputs))
        if meaning(a) != meaning(b) or [x.type for x in a.inputs] != [y.type for y in b.inputs]:
            return False
        if any({*partners[value]} - {pair} for pair in pairs for value in pair):
            return False
        for value in itertools.chain(*pairs):
            partners[value].clear()
        for node, nodes, queue in zip((a, b), left, ordered):
            del nodes[node], queue[len(queue) - node.ordered :]
            uses.subtract(node.inputs)
        need(list(zip(a.inputs, b.inputs)))
        after.append((a, b))
        return True

    left = [{node: position for position, node in enumerate(side)} for side in sides]
    positions, ordered = dict(left[0]), [[node for node in side if node.ordered] for side in sides]
    uses = collections.Counter(value for side in sides for node in side for value in node.inputs)
    after: list[tuple[Node, Node]] = []
    need(results)
    candidates += zip(*([node for node in side if edge(node)] for side in sides))
    while candidates or (all(ordered) and take(ordered[0][-1], ordered[1][-1])):
        if candidates:
            take(*candidates.pop())
    after.sort(key=lambda pair: positions[pair[0]])
    whole, sides[:] = list(sides), map(list, left)
    parts = [*sides[0], *sides[1]], [a for a, _ in after]
    if local and any(
        _uses(users, local.intersection(bound_symbols(binders))) for binders, users in (parts, parts[::-1])
    ):
        sides[:] = whole  # a symbol must be bound and used on the same side of the cond's end
        return [], list(dict.fromkeys(pair for pair in results if pair[0] is not pair[1]))
    return after, list({pair: None for pairs in partners.values() for pair in pairs})


def _uses(nodes: list[Node], symbols: set[sizes.Symbol]) -> bool:
    return bool(symbols) and not symbols.isdisjoint(used_symbols(Graph("", nodes=nodes)))


def _branch(
    predicate: Value,
    sides: list[list[Node]],
    pairs: list[Pair],
    known: set[sizes.Symbol],
    names: Iterator[str],
    zero: sizes.Size,
) -> Sequence[Value]:
    """Add the `cond`. A size on which its arms differ gets a symbol, bound before it if it is known by then."""
    arms = [Graph(name, nodes=nodes) for name, nodes in zip(("then", "otherwise"), sides)]
    first, second = ([s for s in dict.fromkeys(bound_symbols(every_node(arm))) if s not in known] for arm in arms)
    twice = [symbol for symbol in second if any(symbol.name == other.name for other in first)]
    if fresh := {s: sizes.symbol(next(names), s.low, s.high, s.hint) for s in twice}:
        rename_symbols(arms[1], fresh)
    for a, b in pairs:
        if a.dtype is not b.dtype or a.rank != b.rank:
            problem = f"one side of a branch gives {a.type}, and the other {b.type}"
            raise Irreconcilable(problem + ": the rank depends on it" * (a.rank != b.rank))
    local = {*first, *second, *sizes.symbols((*fresh.values(),))}
    chosen: dict[tuple[sizes.Size, sizes.Size], sizes.Size] = {}
    for pair in dict.fromkeys(pair for a, b in pairs for pair in zip(a.shape, b.shape)):
        if not local.isdisjoint(sizes.symbols(pair)):
            continue
        if pair[0] == pair[1] or sizes.divide(pair[0] - pair[1], zero) is not None:
            chosen[pair] = pair[1]
        else:
            chosen[pair] = size = _either(pair, next(names))
            control.bind(maximum(where(predicate, *(scalar(n, DType.i64) for n in pair)), 0), size=size)
    for a, b in pairs:
        for side, (arm, value) in enumerate(zip(arms, (a, b))):
            give_alike([arm], [value], tuple(chosen.get(pair, pair[side]) for pair in zip(a.shape, b.shape)))
    binds = tuple(_either(pair, next(names)) for pair in control.unequal_sizes(*arms))
    return add_cond(predicate, *arms, binds=binds)


def _either(pair: tuple[sizes.Size, sizes.Size], name: str) -> sizes.Sym:
    high = max(sizes.bounds(size)[1] for size in pair)
    return sizes.symbol(name, 0, None if high == float("inf") else int(high), max(map(sizes.hint, pair)))
