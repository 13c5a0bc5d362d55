"""What a call has changed in Python's objects, and what a program makes of that.

A tensor that takes the place of one of the same type is a change of state. Tensors that appear where there were none
make the call a first call: later calls are recorded apart, on objects that hold such tensors already.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from drypoint.capture.control_flow import taken_apart
from drypoint.capture.interpreter import run_graph
from drypoint.capture.python import kinds
from drypoint.capture.python.sources import MISSING, Source
from drypoint.capture.tensors import Recorded, window_of
from drypoint.ir import control, sizes, trees
from drypoint.ir.graph import Graph, Node, Output, Value
from drypoint.ir.trees import Tree

if TYPE_CHECKING:
    from drypoint.exporting.tracer import ExportTracer

_NUMBERS = (int, float)


class Change(NamedTuple):
    """The item `key` of a dict, a whole list (`key` is None), or the `part` called `key` of another object."""

    owner: Any
    key: Any
    part: bool
    old: Any
    new: Any
    read: bool  # whether the call looked at `old`

    @property
    def where(self) -> Hashable:
        return id(self.owner), self.key if kinds.is_constant(self.key) else id(self.key)


@dataclass
class Later:
    """A place as later calls find it: with a tensor of the program's own for each one that the first call made.

    Its `leaves` are None if it cannot be made so.
    """

    change: Change
    label: str
    tree: Tree
    leaves: list[Any] | None


@dataclass
class Review:
    rebound: list[tuple[Any, Any, str]] = field(default_factory=list)  # the old tensor, the new one, their place
    grown: dict[Hashable, str] = field(default_factory=dict)  # how each such place has changed
    counters: list[str] = field(default_factory=list)


def label(t: ExportTracer, change: Change) -> str:
    if (path := t.export.catalogue.owners.get(id(change.owner))) is not None:
        return f"{path}.{change.key}".lstrip(".")
    entries = t.export.catalogue.entries
    owner, key = (entries[id(x)].names[0] if id(x) in entries else None for x in (change.owner, change.key))
    key = key or (change.key if kinds.is_constant(change.key) else None)
    return (owner or str(t.known[id(change.owner)])) + f".{key}" * (key is not None)


def _described(t: ExportTracer, leaves: list[Any], tree: Tree) -> str:
    def one(leaf: Any) -> str:
        if isinstance(leaf, torch.Tensor):
            return repr((leaf.held.window if type(leaf) is Recorded else window_of(leaf)).type)
        return repr(leaf) if kinds.is_constant(leaf) or leaf is MISSING else f"a {t.class_of(leaf).__name__}"

    return one(leaves[0]) if tree == trees.LEAF else f"{tree} of {', '.join(map(one, leaves))}"


def _is_of_torch(change: Change) -> bool:
    """Whether it is an attribute of one of torch's own classes, such as the count of hooks."""
    return type(change.owner) is dict and str(change.owner.get("__module__")).startswith("torch.")


def review(t: ExportTracer, changes: list[Change]) -> Review:
    found = Review()
    for change in changes:
        if not change.read or _is_of_torch(change):
            continue
        new, tree = taken_apart(t, change.new)
        in_module = id(change.owner) in t.export.catalogue.owners
        old, old_tree = trees.flatten(change.old, lambda x: isinstance(x, torch.Tensor) or not kinds.container_base(x))
        tensors = any(isinstance(x, torch.Tensor) for x in (*old, *new))
        before, after = _described(t, old, old_tree), _described(t, new, tree)
        if tensors and before == after:
            pairs = [pair for pair in zip(old, new) if isinstance(pair[0], torch.Tensor) and pair[0] is not pair[1]]
            found.rebound += [(*pair, label(t, change)) for pair in pairs]
        elif tensors or (in_module and {type(change.old), type(change.new)} == {bool} and before != after):
            found.grown[change.where] = f"{label(t, change)} goes from {before} to {after}"
        elif (
            before != after
            and type(change.old if change.old is not MISSING or not in_module else change.new) in _NUMBERS
        ):
            found.counters.append(label(t, change))
    return found


def for_later_calls(t: ExportTracer, changes: list[Change]) -> dict[Hashable, Later]:
    catalogue, made, places = t.export.catalogue, dict[int, torch.Tensor](), {}
    for change in changes:
        leaves, tree = taken_apart(t, change.new)
        places[change.where] = later = Later(change, label(t, change), tree, None)
        shapes = tuple(leaf.held.window.shape for leaf in leaves if type(leaf) is Recorded)
        if any(sizes.symbols(shapes)) or any(type(leaf) in kinds.UNKNOWNS for leaf in leaves):
            continue
        owner = catalogue.owners.get(id(change.owner))
        for leaf, path in zip(leaves, tree.paths(later.label if owner is None else str(change.key))):
            if _is_of_the_call(t, leaf) and id(leaf) not in made:
                seen = t.lifted(leaf).held.window
                made[id(leaf)] = t.really(torch.zeros, seen.shape, dtype=seen.dtype, device=t.blank_device or "cpu")
                catalogue.entry(made[id(leaf)], path, owner or "")
        later.leaves = [made.get(id(leaf), leaf) for leaf in leaves]
    return places


def _is_of_the_call(t: ExportTracer, leaf: Any) -> bool:
    return type(leaf) is Recorded or id(leaf) in t.export.tensors


def transplant(t: ExportTracer, places: dict[Hashable, Later]) -> list[Later]:
    """Make the objects look, to this recording alone, as the first call leaves them. Gives the places that cannot."""
    for later in places.values():
        if later.leaves is not None:
            source = Source("{0!s}", later.label)
            t.preset(later.change, t.learn(later.tree.unflatten(later.leaves), source), source)
    return [later for later in places.values() if later.leaves is None]


def created(t: ExportTracer, changes: list[Change], places: dict[Hashable, Later]) -> Iterator[tuple[Any, Any]]:
    """Each tensor that this first call has made, after the one that stands for it in later calls."""
    for change in changes:
        if (later := places.get(change.where)) and later.leaves is not None:
            leaves, tree = taken_apart(t, change.new)
            if _described(t, leaves, tree) != _described(t, later.leaves, later.tree):
                t.stop("changing-state", f"{later.label} depends on the path that the first call takes", STEADY)
            yield from ((state, leaf) for state, leaf in zip(later.leaves, leaves) if _is_of_the_call(t, leaf))


STEADY = "give it one dtype and shape from the start, or pass it in and return it."


def constant_origin(value: Value) -> tuple[Value, torch.Tensor] | None:
    """What a tensor held before it was changed in place, and its contents then, if those are always the same."""
    while (node := value.node) and node.op is control.call:
        written, number = control.Arguments(*node.attrs["arguments"]).written, node.outputs.index(value)
        if number >= len(written):
            break
        value = node.inputs[written[number]]
    if node is None or node.ordered or len(node.outputs) != 1:
        return None
    graph = node.attrs.get("body") or Graph("", nodes=[node], outputs=[Output(value)])
    if any(map(_varies, graph.nodes)) or any(result.node is None for result in graph.results()):
        return None
    return value, run_graph(graph, [], {})[0]


def _varies(node: Node) -> bool:
    own = all(value.node is not None and not value.node.inputs for value in node.inputs)
    return not own or any(sizes.symbols(tuple(node.attrs.values())))
