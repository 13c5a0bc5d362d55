"""A graph as text: the same text each time. `parser` reads back the full form; the brief one is for people."""

import keyword
import os
import re
from collections.abc import Iterable
from typing import Any

from drypoint.ir import control, sizes
from drypoint.ir.arguments import Arguments
from drypoint.ir.edit import given_symbols, subgraphs, used_symbols
from drypoint.ir.graph import Graph, Location, Node


class Names(dict[object, str]):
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


def print_graph(graph: Graph, brief: bool = False) -> str:
    """Subgraphs come first, each before its first use; `graph` is last. `brief` leaves out layouts and bodies."""
    printer = _Printer(brief)
    printer.graph(graph, given_symbols(graph))
    if len(printer.blocks) > 1 or not printer.symbols <= {*given_symbols(graph)}:
        if (symbols := printer.symbols | used_symbols(graph)) and not brief:
            printer.blocks.insert(0, f"symbols {printer.ranges(sorted(symbols, key=repr))}")
    return "\n\n".join(printer.blocks)


def short_name(node: Node) -> str:
    """`linear` for a call of `aten.linear.default`."""
    return node.attrs["target"].split(".")[:2][-1] if node.op is control.call else node.op.name


class _Printer:
    def __init__(self, brief: bool) -> None:
        self.brief, self.graphs = brief, Names()
        self.blocks: list[str] = []
        self.symbols: set[sizes.Symbol] = set()

    def ranges(self, symbols: Iterable[sizes.Symbol]) -> str:
        def one(s: sizes.Symbol) -> str:
            usual = self.brief or sizes.of(s) == sizes.symbol(s.name, s.low, s.high)
            return f"{s.low} <= {s.name}" + f" <= {s.high}" * (s.high is not None) + f" near {s.hint}" * (not usual)

        return ", ".join(map(one, symbols))

    def graph(self, graph: Graph, given: Iterable[sizes.Symbol] = ()) -> None:
        for node in graph.nodes:
            if node.op in (control.bind, control.call, control.cond):
                self.symbols.update(sizes.symbols(tuple(map(node.attrs.get, ("size", "results", "binds")))))
            for inner in () if self.brief and node.op is control.call else subgraphs(node):
                if inner not in self.graphs:
                    self.graph(inner)
        names, ranges = Names(), self.ranges(given)
        inputs = [
            f"{names.give(value, value.name)}: {self.marked(repr(value.type), strides, 'frozen' * frozen)}"
            for value, strides, frozen in graph.inputs
        ]
        listed = "".join(f"\n    {item}," for item in inputs) + "\n" if self.brief and len(inputs) > 3 else None
        name = self.graphs.give(graph, graph.name)
        lines = [f"graph {name}({listed or ', '.join(inputs)}){ranges and f' where {ranges}'}:"]
        lines += [self.node(node, names) for node in graph.nodes]
        lines += [f"{names[target]} <- {names[value]}" for target, value in graph.mutations.items()]
        outputs = (self.marked(names[value], strides, "free" * free) for value, strides, free in graph.outputs)
        self.blocks.append("\n  ".join([*lines, _words("return", outputs)]))

    def marked(self, text: str, strides: sizes.Shape | None, mark: str) -> str:
        text = text if strides is None or self.brief else f"{text} @ {strides}"
        return f"{mark}({text})" if mark else text

    def node(self, node: Node, names: Names) -> str:
        operands = [names[value] for value in node.inputs]
        if self.brief and node.op is control.call:
            text = call_text(node, operands)
        else:
            text = _words(node.op.name, [*operands, *(f"{k}={self.literal(v)}" for k, v in sorted(node.attrs.items()))])
        if node.outputs:
            results = ", ".join(names.give(value, value.name or short_name(node)) for value in node.outputs)
            text = f"{results} = {text} : {', '.join(repr(value.type) for value in node.outputs)}"
        return text if node.location is None else f"{text}  # {self.place(node.location)}"

    def literal(self, attr: object) -> str:
        """`repr`, with the characters that delimit the parts of a line escaped. They occur only inside strings."""
        if isinstance(attr, Graph):
            return f"graph.{self.graphs[attr]}"
        if self.brief and isinstance(attr, bytes):
            return f"<{len(attr)} bytes>"
        return ascii(attr).replace("#", r"\x23").replace(":", r"\x3a")

    def place(self, location: Location) -> str:
        def escaped(text: str) -> str:
            return re.sub(r":| $", lambda m: f"\\x{ord(m[0]):x}", text.encode("unicode_escape").decode())

        file = os.path.basename(location.file) if self.brief else location.file
        return f"{escaped(file)}:{location.line}" + f" in {escaped(location.module)}" * bool(location.module)


def call_text(node: Node, operands: list[str]) -> str:
    """A `call` as one would write it in Python."""

    def show(argument: Any) -> str:
        match argument:
            case ("tensor" | "number" | "object", number):
                return operands[number]
            case ("list", *parts):
                return f"[{', '.join(map(show, parts))}]"
            case ("dict", *entries):
                return "{" + ", ".join(f"{key!r}: {show(part)}" for _, key, part in entries) + "}"
            case ("torch", name):
                return f"torch.{name}"
            case ("device" | "value", text):
                return repr(text) if argument[0] == "device" else text
        return repr(argument)

    arguments = Arguments(*node.attrs["arguments"])
    named = [f"{name}={show(argument)}" for name, argument in arguments.named]
    return f"{node.attrs['target']}({', '.join([*map(show, arguments.positional), *named])})"


def _words(head: str, items: Iterable[str]) -> str:
    return f"{head} {', '.join(items)}".rstrip()
