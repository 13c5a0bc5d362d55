"""Read back what `printer` writes. Expressions go through Python's parser, and are never evaluated by Python."""

import ast
import functools
import math
import operator
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from drypoint.ir import sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import subgraphs
from drypoint.ir.graph import OPS, Graph, IRError, Location, Node, Op, Output, TensorType, Value, require
from drypoint.ir.sizes import Shape, Size, Sym
from drypoint.ir.verifier import verify

_HEADER = re.compile(r"graph (\w+)\((.*)\)(?: where ([^()]*))?:")
_RANGE = re.compile(r"(-?\d+) <= ([A-Za-z_]\w*)(?: <= (-?\d+))?(?: near (-?\d+))?")
_NODE = re.compile(r"(?:([\w, ]+) = )?(\w++)([^:#]*+)(?::([^#]*+))?(?:# ([^:]*+):(\d++)(?: in (.*))?)?")
_MUTATION = re.compile(r"(\w+) <- (\w+)")
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_NAMES: dict[str, Any] = {**DType.__members__, "inf": math.inf, "nan": math.nan}
_MALFORMED = (IRError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError)


def parse_graph(text: str) -> Graph:
    """The last graph in `text`, verified. Raises `IRError` with the number of the line at fault."""
    parser = _Parser()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            parser.line(line.strip())
        except KeyError as error:
            raise IRError(f"line {number}: {error} is not defined") from None
        except _MALFORMED as error:
            raise IRError(f"line {number}: {error}") from None
    require(parser.graphs and parser.graph is None, "the text does not end with a whole graph")
    graph = next(reversed(parser.graphs.values()))
    try:
        verify(graph)
    except _MALFORMED as error:
        raise IRError(str(error)) from None
    return graph


def _arguments(text: str) -> ast.Call:
    match ast.parse(f"_({text})", mode="eval").body:
        case ast.Call(func=ast.Name()) as call:
            return call
    raise IRError("unbalanced brackets")


class _Parser:
    def __init__(self) -> None:
        self.graphs: dict[str, Graph] = {}
        self.graph: Graph | None = None
        self.values: dict[str, Value] = {}
        self.symbols: dict[str, sizes.Sym] = {}
        self.extents: dict[Graph, Extent] = {}

    def line(self, line: str) -> None:
        if not line or line.startswith("#"):
            return
        if self.graph is None and line.startswith("symbols "):
            self._declare(line.removeprefix("symbols "))
        elif self.graph is None:
            self._header(line)
        elif line == "return" or line.startswith("return "):
            for item in _arguments(line.removeprefix("return")).args:
                name, strides, free = self._marked(item, "free")
                self.graph.outputs.append(Output(self._value(name), strides, free))
            self.extents[self.graph] = extent_of(self.graph, self.extents)
            self.graphs[self.graph.name], self.graph = self.graph, None
        elif match := _MUTATION.fullmatch(line):
            self.graph.mutations[self.values[match[1]]] = self.values[match[2]]
        elif match := _NODE.fullmatch(line):
            self.graph.nodes.append(self._node(*match.groups()))
        else:
            raise IRError("expected a node, a mutation or `return`")

    def _header(self, line: str) -> None:
        if not (header := _HEADER.fullmatch(line)):
            raise IRError("expected `graph name(inputs):`")
        require(header[1] not in self.graphs, f"graph {header[1]} is defined twice")
        self.graph, self.values = Graph(header[1]), {}
        self.graph.symbols = self._declare(header[3]) if header[3] else []
        inputs = _arguments(header[2].replace(":", "="))
        require(not inputs.args, "an input has no type")
        for item in inputs.keywords:
            expression, strides, frozen = self._marked(item.value, "frozen")
            type = self._literal(expression)
            require(isinstance(type, TensorType), f"{item.arg} has no type")
            self._define(str(item.arg), self.graph.add_input("", type, strides, frozen))

    def _declare(self, text: str) -> list[sizes.Symbol]:
        declared: list[sizes.Symbol] = []
        for item in text.split(", "):
            if not (found := _RANGE.fullmatch(item)):
                raise IRError(f"{item!r} is not a range")
            low, name, high, hint = found.groups()
            size = sizes.symbol(name, int(low), int(high) if high else None, *([int(hint)] if hint else []))
            require(all(len(text or "") < 20 for text in (low, high, hint)), f"the range of {name} is too wide")
            require(self.symbols.setdefault(name, size) == size, f"{name} has two ranges")
            declared += sizes.symbols(size)
        return declared

    def _node(self, names: str | None, op: str, arguments: str, types: str | None, *place: str) -> Node:
        call = _arguments(arguments)
        attrs = {str(item.arg): self._literal(item.value) for item in call.keywords}
        file, line, module = ((text or "").encode().decode("unicode_escape") for text in place)
        location = Location(file, int(line), module) if line else None
        check_attributes(OPS[op], attrs)
        node = Node(OPS[op], [self._value(item) for item in call.args], attrs, location)
        found = [TensorType(value.dtype, bounded_shape(value.shape)) for value in node.outputs]
        require(types is None or found == [self._literal(t) for t in _arguments(types).args], f"{op} gives {found}")
        given = names.split(",") if names else []
        require(len(given) == len(found), f"{op} has {len(found)} results")
        for name, value in zip(given, node.outputs):
            self._define(name.strip(), value)
        return node

    def _define(self, name: str, value: Value) -> None:
        require(name not in self.values, f"{name} is defined twice")
        value.name, self.values[name] = name, value

    def _value(self, expression: ast.expr) -> Value:
        return self.values[expression.id if isinstance(expression, ast.Name) else ast.unparse(expression)]

    def _marked(self, expression: ast.expr, mark: str) -> tuple[ast.expr, sizes.Shape | None, bool]:
        match expression:
            case ast.Call(func=ast.Name(id=name), args=[inner]) if name == mark:
                return *self._marked(inner, "")[:2], True
            case ast.BinOp(left=left, op=ast.MatMult(), right=right):
                return left, self._shape(right), False
        return expression, None, False

    def _shape(self, expression: ast.expr) -> sizes.Shape:
        items = expression.elts if isinstance(expression, ast.Tuple) else [expression]
        return bounded_shape(tuple(map(self._size, items)))

    def _size(self, expression: ast.expr) -> sizes.Size:
        size = self._literal(expression)
        require(type(size) in (int, sizes.Sym), f"{size!r} is not a size")
        return bounded_size(size)

    def _literal(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=value):
                return value
            case ast.Tuple(elts=items):
                return tuple(map(self._literal, items))
            case ast.Name(id=name):
                return self.symbols[name] if name in self.symbols else _NAMES[name]
            case ast.Attribute(value=ast.Name(id="graph"), attr=name):
                return self.graphs[name]
            case ast.Subscript(value=ast.Name(id=dtype), slice=shape):
                return TensorType(DType[dtype], self._shape(shape))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._literal(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                pair = (self._size(left), self._size(right))
                return bounded_size(_ARITHMETIC[type(op)](*(bounded_shape(pair) if type(op) is ast.Mult else pair)))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                return (sizes.minimum if name == "min" else sizes.maximum)(self._size(left), self._size(right))
        raise IRError(f"cannot read {ast.unparse(expression)!r}")


# What the text of a graph may hold. A few lines could otherwise take any amount of time or memory to check.


MAX_RANK = 64
MAX_TERMS = 4096  # in the product of a shape's sizes, written out
MAX_DEGREE = 10
MAX_SIZE_TEXT = 4000
MAX_DEPTH = 100
MAX_NODES = 5_000_000  # with each subgraph counted once for each use


class Extent(NamedTuple):
    depth: int
    nodes: int


def extent_of(graph: Graph, known: Mapping[Graph, Extent]) -> Extent:
    inner = [known[subgraph] for node in graph.nodes for subgraph in subgraphs(node)]
    found = Extent(1 + max((e.depth for e in inner), default=0), len(graph.nodes) + sum(e.nodes for e in inner))
    require(found.depth <= MAX_DEPTH, f"subgraphs are nested more than {MAX_DEPTH} deep")
    require(found.nodes <= MAX_NODES, f"the graph has more than {MAX_NODES} nodes")
    return found


@functools.lru_cache(maxsize=4096)
def bounded_size(item: Size) -> Size:
    terms = item.terms if isinstance(item, Sym) else (((), item),)
    require(all(abs(factor) < 1 << 64 and len(atoms) <= MAX_DEGREE for atoms, factor in terms), "a size is too large")
    require(len(repr(item)) <= MAX_SIZE_TEXT, "a size is too intricate")
    return item


def bounded_shape(sizes: Shape) -> Shape:
    require(len(sizes) <= MAX_RANK, f"more than {MAX_RANK} axes")
    terms = math.prod(len(item.terms) for item in map(bounded_size, sizes) if isinstance(item, Sym))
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
            bounded_shape(attr)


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
