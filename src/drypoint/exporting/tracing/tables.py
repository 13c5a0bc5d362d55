"""Tables that a call works out from sizes alone and keeps for the next call, such as a grid of positions.

No buffer can hold a tensor whose size varies. So the program keeps the sizes, and works the table out from them again.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from drypoint.capture.tensors.memory import TracedTensor
from drypoint.ir import control, edit, sizes
from drypoint.ir.graph import Graph, Input, Node, Output, Value, cursor
from drypoint.ir.rewrite import retyped, rewrite
from drypoint.ir.sizes import Size, Symbol
from drypoint.pytrace.sources import Source

if TYPE_CHECKING:
    from drypoint.exporting.tracing.run_time import PathState
    from drypoint.exporting.tracing.snapshots import Slot


class Table(NamedTuple):
    """`graph` computes it from `sources`, which are tensors of the model that no call changes."""

    graph: Graph
    sources: tuple[torch.Tensor, ...]

    @property
    def symbols(self) -> list[Symbol]:
        return sorted(edit.used_symbols(self.graph), key=repr)

    @property
    def varying_sizes(self) -> tuple[Size, ...]:
        return tuple(size for size in self.graph.outputs[0].value.shape if not isinstance(size, int))

    def renamed(self, new: dict[Symbol, Size]) -> Table:
        edit.rename_symbols(graph := edit.copied(self.graph, Graph), new)
        return self._replace(graph=graph)


class KeptSize(NamedTuple):
    """A buffer for the value of a symbol. In a snapshot it goes by `name`, and `guess` is a likely value."""

    buffer: torch.Tensor
    name: Symbol
    guess: int


class Tables:
    """The tables of one path: those that an earlier call has left, and those that this one leaves."""

    def __init__(self, path: PathState) -> None:
        self.path, self.t = path, path.tracer
        self._restored: dict[int, tuple[TracedTensor, Slot, Table]] = {}
        self._earlier: dict[int, Size] = {}  # by the id of its buffer, each size of an earlier call

    def describe(self, tensor: TracedTensor) -> Table | None:
        """How to work `tensor` out again, if sizes alone decide it."""
        if id(tensor) in self._restored:
            return self._restored[id(tensor)][2]
        result = tensor.state.read()
        if not any(sizes.symbols(result.shape)) or (nodes := self._nodes_for(result)) is None:
            return None
        graph = Graph("table", nodes=[node for node in self.t.graph.nodes if node in nodes], outputs=[Output(result)])
        operands = edit.captured(graph)
        graph.inputs = [Input(value) for value in operands]
        graph = rewrite(graph, {})
        graph.nodes = edit.needed_for(graph.nodes, graph.results(), lambda node: False)
        used = edit.used_values(graph)
        sources = [self.t.inputs.ports[x].real for x, port in zip(operands, graph.inputs) if port.value in used]
        edit.use_only_if_needed(graph)
        table = Table(graph, tuple(sources))
        grows = any(sizes.of(symbol) in self._earlier.values() for symbol in table.symbols)
        return None if grows else table

    def _nodes_for(self, result: Value) -> set[Node] | None:
        """Those whose results decide it. An operand that only lends its dtype, as to `new_zeros`, does not."""
        nodes, pending = set[Node](), [result]
        while pending:
            if (node := (value := pending.pop()).node) is None:
                if not self._is_fixed(value):
                    return None
            elif node not in nodes:
                nodes.add(node)
                if body := node.attrs.get("body") if node.op is control.call else None:
                    used = edit.used_values(body)
                    pending += [x for x, port in zip(node.inputs, body.inputs) if port.value in used]
                elif node.op is control.call or edit.subgraphs(node):
                    return None
                else:
                    pending += node.inputs
        return nodes

    def _is_fixed(self, port: Value) -> bool:
        export, known = self.path.export, self.t.inputs.ports.get(port)
        if known is None or type(known.real) is not torch.Tensor or port is export.generator:
            return False
        return id(known.real) not in export.tensors and not self.path.memory.buffers.is_buffer(known.real)

    def earlier_sizes(self, slot: Slot, kept: tuple[KeptSize, ...]) -> dict[Symbol, Size]:
        """What an earlier call has left in those buffers, as late symbols."""
        for buffer, name, guess in kept:
            if id(buffer) not in self._earlier:
                symbol, size = self.t.symbols.bound_later(guess, name.low, name.high)
                if size != symbol:
                    self.path.memory.refuse(self.path, slot, f"{slot} fits only the sizes of the call that made it")
                self.t.register(buffer, Source("{0!s}", str(slot)))
                control.bind(self.t.value(buffer), size=symbol)
                self._earlier[id(buffer)] = symbol
        return {name: self._earlier[id(buffer)] for buffer, name, _ in kept}

    def restore(self, slot: Slot, table: Table, kept: tuple[KeptSize, ...]) -> TracedTensor:
        table = table.renamed(self.earlier_sizes(slot, kept))
        for source in table.sources:
            self.t.register(source, Source("{0!s}", f"a source of {slot}"))
        (value,) = edit.inline(table.graph, [*map(self.t.value, table.sources)])
        tensor = self._read_only(value, slot)
        self._restored[id(tensor)] = tensor, slot, table
        return tensor

    def _read_only(self, value: Value, slot: Slot) -> TracedTensor:
        problem = f"{slot} has a size that varies, and a later call changes it in place"
        tensor = self.t.proxy(value)
        tensor.state.storage.before_write.append(functools.partial(self.path.memory.refuse, self.path, slot, problem))
        return tensor

    def note_equal(self, *pair: Any) -> None:
        """The code has found two sizes equal. Where one is an earlier call's, the tables get the other in its place."""
        old, new = sorted(pair, key=self.t.symbols.is_late, reverse=True)
        if self.t.symbols.is_late(new) or cursor.graph is not self.t.graph:
            return
        for tensor, slot, _ in self._restored.values():
            before = tensor.state.view.shape
            shape = tuple(_replaced(size, old, new) for size in before)
            if shape != before:
                fitting = self._read_only(retyped(tensor.state.read(), shape), slot)
                self.t.really(self.t.recorder.become, tensor, fitting)


def _replaced(size: Size, old: Size, new: Size) -> Size:
    return new if size == old else sizes.substitute(size, lambda s: new if sizes.of(s) == old else sizes.of(s))
