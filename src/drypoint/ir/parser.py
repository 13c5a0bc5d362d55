"""Read back what `printer` writes. Expressions go through Python's parser, and are never evaluated by Python."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from drypoint.ir import sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS, Graph, IRError, Location, Node, Output, TensorType, Value, require
from drypoint.ir.verifier import verify

_HEADER = re.compile(r"graph (\w+)\((.*)\)(?: where (.*))?:")
_RANGE = re.compile(r"(\d+) <= (\w+)(?: <= (\d+))?")
_NODE = re.compile(r"(?:([\w, ]+) = )?(\w+)([^:#]*)(?::([^#]*))?(?:# (.*):(\d+))?")
_MUTATION = re.compile(r"(\w+) <- (\w+)")
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_NAMES: dict[str, Any] = {**DType.__members__, "inf": math.inf, "nan": math.nan}


def parse_graph(text: str) -> Graph:
    """The last graph in `text`, verified. Raises `IRError` with the number of the line at fault."""
    parser = _Parser()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            parser.line(line.strip())
        except KeyError as error:
            raise IRError(f"line {number}: {error} is not defined") from None
        except (IRError, SyntaxError, ValueError, TypeError, ZeroDivisionError, RecursionError, MemoryError) as error:
            raise IRError(f"line {number}: {error}") from None
    require(parser.graphs and parser.graph is None, "the text does not end with a whole graph")
    graph = next(reversed(parser.graphs.values()))
    verify(graph)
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

    def line(self, line: str) -> None:
        if not line or line.startswith("#"):
            return
        if self.graph is None:
            self._header(line)
        elif line == "return" or line.startswith("return "):
            for item in _arguments(line.removeprefix("return")).args:
                name, strides = self._strided(item)
                self.graph.outputs.append(Output(self._value(name), strides))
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
        for item in header[3].split(", ") if header[3] else ():
            if not (limits := _RANGE.fullmatch(item)):
                raise IRError(f"{item!r} is not a range")
            self.symbols[limits[2]] = sizes.symbol(limits[2], int(limits[1]), int(limits[3]) if limits[3] else None)
        inputs = _arguments(header[2].replace(":", "="))
        require(not inputs.args, "an input has no type")
        for item in inputs.keywords:
            match item.value:
                case ast.Call(func=ast.Name(id="frozen"), args=[marked]):
                    frozen = True
                case marked:
                    frozen = False
            expression, strides = self._strided(marked)
            type = self._literal(expression)
            require(isinstance(type, TensorType), f"{item.arg} has no type")
            self._define(str(item.arg), self.graph.add_input("", type, strides, frozen))

    def _node(self, names: str | None, op: str, arguments: str, types: str | None, file: str, line: str) -> Node:
        call = _arguments(arguments)
        attrs = {str(item.arg): self._literal(item.value) for item in call.keywords}
        location = Location(file.encode().decode("unicode_escape"), int(line)) if line else None
        node = Node(OPS[op], [self._value(item) for item in call.args], attrs, location)
        found = [value.type for value in node.outputs]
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
        return self.values[ast.unparse(expression)]

    def _strided(self, expression: ast.expr) -> tuple[ast.expr, sizes.Shape | None]:
        if isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.MatMult):
            return expression.left, self._shape(expression.right)
        return expression, None

    def _shape(self, expression: ast.expr) -> sizes.Shape:
        return tuple(map(self._size, expression.elts if isinstance(expression, ast.Tuple) else [expression]))

    def _size(self, expression: ast.expr) -> sizes.Size:
        size = self._literal(expression)
        require(type(size) in (int, sizes.Sym), f"{size!r} is not a size")
        return size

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
                return _ARITHMETIC[type(op)](self._size(left), self._size(right))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                return (sizes.minimum if name == "min" else sizes.maximum)(self._size(left), self._size(right))
        raise IRError(f"cannot read {ast.unparse(expression)!r}")
