"""Record a part of the program as a subgraph, and make a `cond` of two."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from drypoint.capture.structures import taken_apart
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.symbols import Late
from drypoint.capture.tensors.memory import Storage
from drypoint.capture.tracer import TorchTracer
from drypoint.ir import control, edit, sizes, trees
from drypoint.ir import pointwise as pw
from drypoint.ir.build import add_cond, give_alike
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Value, scalar
from drypoint.ir.rewrite import retyped
from drypoint.ir.sizes import Size
from drypoint.ir.trees import Tree
from drypoint.pytrace.refusals import Unsupported


@dataclass
class Subgraph:
    """A function of the program's, recorded as a subgraph that is not closed yet.

    `changed` has, for each piece of memory from around it that it writes to, the contents before and after.
    """

    graph: Graph
    tree: Tree = trees.LEAF
    leaves: list[Any] = field(default_factory=list)
    values: list[Value | None] = field(default_factory=list)  # None for a constant
    changed: dict[Storage, tuple[Value, Value]] = field(default_factory=dict)

    @property
    def tracked(self) -> bool:
        """Whether autograd would have to follow it."""
        tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        return any(storage.tracked for storage in self.changed) or any(x.requires_grad for x in tensors)

    def end(self, t: TorchTracer, result: Any) -> None:
        self.leaves, self.tree = taken_apart(t, result)
        self.values = t.unwatched(lambda: [value_of(t, leaf) for leaf in self.leaves])


@contextlib.contextmanager
def _borrowing(t: TorchTracer, found: Subgraph) -> Iterator[None]:
    outer, t.recorder.borrowed = t.recorder.borrowed, {}
    try:
        yield
    finally:
        for storage, (graph, old) in t.recorder.borrowed.items():
            found.changed[storage] = old, storage.value
            storage.graph, storage.value, storage.epoch = graph, old, storage.epoch + 1
        t.recorder.borrowed = outer
        torch.clear_autocast_cache()  # what it holds exists only in the subgraph


def region(t: TorchTracer, name: str, work: Callable[[Graph], Any], effects: bool = False) -> Subgraph:
    """Call it unwatched. `work` runs watched. Unless `effects`, it may not change Python's objects."""
    found, count = Subgraph(Graph(name)), len(t.effects)
    with t.inside(found.graph), _borrowing(t, found):
        found.end(t, t.watched(work, found.graph))
    if not effects and any(t.policy.is_visible(function) for function, *_ in t.effects[count:]):
        raise Unsupported("changing Python's objects, or printing, in a branch or a loop")
    return found


def value_of(t: TorchTracer, leaf: Any) -> Value | None:
    if isinstance(leaf, torch.Tensor):
        return t.value(leaf)
    return t.numbers.value(leaf) if node_of(leaf) else None


def add_choice(
    t: TorchTracer,
    predicate: Value,
    arms: Sequence[Subgraph],
    pairs: Sequence[Sequence[Value]],
    taken: Callable[[], bool | None],
    formula: Callable[[Size, Size], Size | None] = lambda a, b: None,
) -> list[Value]:
    """Add the `cond` that gives one of each of `pairs`, and that makes the changes in place of one of `arms`.

    `taken` gives the predicate's value in this call, if it has one. `formula` may give one size for a size of each arm.
    """
    graphs, storages = [arm.graph for arm in arms], [*(arms[0].changed | arms[1].changed)]
    written = [[arm.changed[x][1] if x in arm.changed else x.value for arm in arms] for x in storages]
    inner = {symbol for graph in graphs for symbol in edit.bound_symbols(edit.every_node(graph))}
    late: dict[tuple[Size, Size], Late] = {}
    early: dict[tuple[Size, Size], Size] = {}  # for the pairs of sizes that are known before the `cond`
    for both in dict.fromkeys(both for a, b in pairs for both in zip(a.shape, b.shape) if both[0] != both[1]):
        is_inner = not inner.isdisjoint(sizes.symbols(both))
        if not is_inner and (size := formula(*both)) is not None:
            early[both] = size
            continue
        values, answer = [*map(t.symbols.value, both)], taken()
        late[both] = t.symbols.bound_later(max(values) if answer is None else values[not answer], 0)
        if not is_inner:
            early[both] = late[both].symbol
            control.bind(pw.maximum(pw.where(predicate, *(scalar(n, DType.i64) for n in both)), 0), size=early[both])
    for a, b in (*pairs, *written):
        for side, (graph, value) in enumerate(zip(graphs, (a, b))):
            give_alike([graph], [value], tuple(early.get(both, both[side]) for both in zip(a.shape, b.shape)))
    binds = tuple(late[both].symbol for both in control.unequal_sizes(*graphs))
    results = add_cond(predicate, *map(edit.prune, graphs), binds=binds)
    for storage, value in zip(storages, results[len(pairs) :]):
        t.recorder.overwrite(storage, value)
    known: dict[Size, Size] = {symbol: size for symbol, size in late.values() if size != symbol}
    for symbol, size in known.items():
        t.policy.require_size(scalar(symbol, DType.i64), size)
    return [retyped(value, tuple(known.get(n, n) for n in value.shape)) for value in results[: len(pairs)]]
