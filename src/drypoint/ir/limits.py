"""What the text of a graph may hold. A few lines could otherwise take any amount of time or memory to check."""

import functools
import math
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from drypoint.ir.edit import subgraphs
from drypoint.ir.graph import Graph, Op, TensorType, require
from drypoint.ir.sizes import Function, Shape, Size, Sym

MAX_RANK = 64
MAX_TERMS = 4096  # in the product of a shape's sizes, written out
MAX_DEGREE = 10
MAX_EXTREMES = 12  # distinct uses of min and max in one size; a comparison tries each side of each
MAX_SIZE_TEXT = 4000
MAX_DEPTH = 100
MAX_NODES = 5_000_000  # with each subgraph counted once for each use


class Extent(NamedTuple):
    depth: int
    nodes: int


def extent(graph: Graph, known: Mapping[Graph, Extent]) -> Extent:
    inner = [known[subgraph] for node in graph.nodes for subgraph in subgraphs(node)]
    found = Extent(1 + max((e.depth for e in inner), default=0), len(graph.nodes) + sum(e.nodes for e in inner))
    require(found.depth <= MAX_DEPTH, f"subgraphs are nested more than {MAX_DEPTH} deep")
    require(found.nodes <= MAX_NODES, f"the graph has more than {MAX_NODES} nodes")
    return found


def _functions(size: Size) -> Iterator[Function]:
    for atoms, _ in size.terms if isinstance(size, Sym) else ():
        for atom in atoms:
            if isinstance(atom, Function):
                yield from (atom, *_functions(atom.left), *_functions(atom.right))


@functools.lru_cache(maxsize=4096)
def size(item: Size) -> Size:
    terms = item.terms if isinstance(item, Sym) else (((), item),)
    require(all(abs(factor) < 1 << 64 and len(atoms) <= MAX_DEGREE for atoms, factor in terms), "a size is too large")
    require(len(repr(item)) <= MAX_SIZE_TEXT, "a size is too intricate")
    require(len({f for f in _functions(item) if f.name.isalpha()}) <= MAX_EXTREMES, "a size is too intricate")
    return item


def shape(sizes: Shape) -> Shape:
    require(len(sizes) <= MAX_RANK, f"more than {MAX_RANK} axes")
    terms = math.prod(len(item.terms) for item in map(size, sizes) if isinstance(item, Sym))
    require(terms <= MAX_TERMS, "a shape is too intricate")
    return sizes


@functools.cache
def _annotations(op: Op) -> dict[str, Any]:
    return typing.get_type_hints(op.rule)


def check_attributes(op: Op, attrs: Mapping[str, Any]) -> None:
    """Each must be of the type that the op's rule is annotated with."""
    for name, attr in attrs.items():
        require(_conforms(attr, _annotations(op).get(name)), f"{op.name} takes no such `{name}`")
        if _annotations(op)[name] == Shape:
            shape(attr)


def _conforms(item: Any, hint: Any) -> bool:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(item, option) for option in inner)
    if origin is tuple:
        return type(item) is tuple and all(_conforms(part, inner[0]) for part in item)
    if type(item) is int and hint in (int, float):
        return abs(item) <= 1 << 64
    if hint is TensorType:
        return type(item) is hint and all(isinstance(n, Sym) or n >= 0 for n in item.shape)
    return hint is Any or type(item) is hint
