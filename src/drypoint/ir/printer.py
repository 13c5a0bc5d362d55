"""A graph as text: the same text each time, and text that `parser` reads back."""

import keyword
import re
from collections.abc import Iterable

from drypoint.ir import sizes
from drypoint.ir.graph import Graph, Node, Value


class _Names(dict[object, str]):
    """A distinct identifier for each object, close to the name that it asks for."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def give(self, owner: object, wanted: str) -> str:
        stem = name = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")
        if not stem.isidentifier() or keyword.iskeyword(stem):
            stem = name = f"v{stem}"
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name], self[owner] = 0, name
        return name


def print_graph(graph: Graph) -> str:
    """Subgraphs come first, each before its first use; `graph` itself is last."""
    blocks: list[str] = []
    _graph(graph, _Names(), blocks)
    return "\n\n".join(blocks)


def _graph(graph: Graph, graphs: _Names, blocks: list[str]) -> None:
    for node in graph.nodes:
        for attr in node.attrs.values():
            if isinstance(attr, Graph) and attr not in graphs:
                _graph(attr, graphs, blocks)
    names = _Names()
    inputs = ", ".join(
        f"{names.give(value, value.name)}: {_marked(repr(value.type), strides, frozen)}"
        for value, strides, frozen in graph.inputs
    )
    symbols = dict.fromkeys(sizes.symbols(tuple(port.value.shape for port in graph.inputs)))
    ranges = ", ".join(f"{s.low} <= {s.name}" + ("" if s.high is None else f" <= {s.high}") for s in symbols)
    lines = [f"graph {graphs.give(graph, graph.name)}({inputs}){ranges and f' where {ranges}'}:"]
    lines += [_node(node, names, graphs) for node in graph.nodes]
    lines += [f"{names[target]} <- {names[value]}" for target, value in graph.mutations.items()]
    lines.append(_words("return", (_marked(names[value], strides, False) for value, strides in graph.outputs)))
    blocks.append("\n  ".join(lines))


def _marked(text: str, strides: sizes.Shape | None, frozen: bool) -> str:
    text = text if strides is None else f"{text} @ {strides}"
    return f"frozen({text})" if frozen else text


def _words(head: str, items: Iterable[str]) -> str:
    return f"{head} {', '.join(items)}".rstrip()


def _node(node: Node, names: _Names, graphs: _Names) -> str:
    def name(value: Value) -> str:
        return names.give(value, value.name or node.op.name)

    attrs = (
        f"{key}=graph.{graphs[attr]}" if isinstance(attr, Graph) else f"{key}={_literal(attr)}"
        for key, attr in sorted(node.attrs.items())
    )
    text = _words(node.op.name, [*(names[value] for value in node.inputs), *attrs])
    if node.outputs:
        text = f"{', '.join(map(name, node.outputs))} = {text} : {', '.join(repr(v.type) for v in node.outputs)}"
    if node.location is None:
        return text
    return f"{text}  # {node.location.file.encode('unicode_escape').decode()}:{node.location.line}"


def _literal(attr: object) -> str:
    """`repr`, with the characters that delimit the parts of a line escaped. They occur only inside strings."""
    return repr(attr).replace("#", r"\x23").replace(":", r"\x3a")
