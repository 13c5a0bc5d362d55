"""A table of shapes, parameters, FLOPs and activation memory, by module."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from drypoint.ir import control, integers, ops, sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import given_symbols, subgraphs
from drypoint.ir.graph import Graph, Node, TensorType
from drypoint.ir.signature import InputKind, Interface

_VIEWS = (ops.reshape, ops.permute, ops.expand, ops.slice_, ops.strided, ops.windows, control.custom_backward)


@dataclass
class Row:
    """A module's figures include those of the modules inside it. `outputs` are the types of the last it computed."""

    path: str
    outputs: tuple[TensorType, ...] = ()
    parameters: int = 0
    flops: int = 0
    activation_bytes: int = 0


class Summary(str):
    """The table as text. `rows` holds the figures by module path, with the whole program's under `""`."""

    rows: dict[str, Row]

    def __repr__(self) -> str:
        return str(self)


def _count(shape: sizes.Shape) -> int:
    return math.prod(map(sizes.hint, shape))


def _lineage(path: str) -> Iterator[str]:
    yield ""
    for end, character in enumerate(path + "."):
        if character == "." and end:
            yield path[:end]


class _Costs(dict[Graph, tuple[int, bool]]):
    """The FLOPs of a subgraph, and whether it only gives views of its operands."""

    def __missing__(self, graph: Graph) -> tuple[int, bool]:
        costs = [self.of(node) for node in graph.nodes]
        self[graph] = sum(flops for flops, _ in costs), all(view for _, view in costs)
        return self[graph]

    def of(self, node: Node) -> tuple[int, bool]:
        if node.op in _VIEWS:
            return 0, True
        if inner := subgraphs(node):
            return max(self[graph][0] for graph in inner), node.op is control.call and self[inner[0]][1]
        if node.op is ops.matmul:
            return 2 * _count(node.outputs[0].shape + node.inputs[0].shape[-1:]), False
        if node.op is ops.conv:
            return 2 * _count(node.outputs[0].shape + node.inputs[1].shape[1:]), False
        if node.op is integers.integer_product:  # with the zeros that fill up the last run
            runs = node.inputs[0].shape[-1 - node.attrs["axes"] : -1]
            return 2 * _count(node.outputs[0].shape + runs) * node.attrs["run"], False
        if node.op is ops.attention:
            q, k, v = (value.shape for value in node.inputs[:3])
            return 2 * _count((*q[:-1], k[-2], q[-1] + v[-1])), False
        return 0, False


def summarise(graph: Graph, interface: Interface) -> Summary:
    rows: dict[str, Row] = {}
    lineages: dict[str, list[Row]] = {}

    def rows_of(path: str) -> list[Row]:
        if path not in lineages:
            lineages[path] = [rows.setdefault(each, Row(each)) for each in _lineage(path)]
        return lineages[path]

    for entry in interface.module_calls:
        rows_of(entry.fqn.partition("@")[0])
    for spec, port in zip(interface.signature.ports, graph.inputs):
        if spec.kind is InputKind.PARAMETER:
            owners = {
                row.path for name in (spec.target or "", *spec.aliases) for row in rows_of(name.rpartition(".")[0])
            }
            for path in owners:
                rows[path].parameters += _count(port.value.shape)
    costs = _Costs()
    for node in graph.nodes:
        flops, view = costs.of(node)
        types = tuple(value.type for value in node.outputs)
        size = 0 if view else sum(_count(t.shape) * t.dtype.itemsize for t in types if t.dtype is not DType.obj)
        for row in rows_of(node.location.module if node.location else ""):
            row.flops, row.activation_bytes, row.outputs = (
                row.flops + flops,
                row.activation_bytes + size,
                types or row.outputs,
            )
    rows_of("")[0].outputs = tuple(port.value.type for port in graph.outputs)
    summary = Summary(_table(graph, rows))
    summary.rows = rows
    return summary


def _table(graph: Graph, rows: dict[str, Row]) -> str:
    def shapes(types: tuple[TensorType, ...]) -> str:
        shown = ["unknown" if type.dtype is DType.obj else repr(type) for type in types[:3]]
        return ", ".join(shown + [f"and {len(types) - 3} more"] * (len(types) > 3))

    lines = [["module", "output shape", "parameters", "FLOPs", "activation bytes"]]
    for row in [*rows.values()][1:] + [rows[""]]:
        name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in row.path) or f"total ({graph.name})"
        lines.append(
            [name, shapes(row.outputs), *(f"{n:,}" for n in (row.parameters, row.flops, row.activation_bytes))]
        )
    widths = [max(map(len, column)) for column in zip(*lines)]
    text = ["  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>>", widths)) for line in lines]
    if symbols := given_symbols(graph):
        text.append("with " + ", ".join(f"{symbol} = {symbol.hint}" for symbol in symbols))
    return "\n".join(text)
