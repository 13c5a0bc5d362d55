"""The graph that users' passes get, and the sweep that rewrites it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from drypoint.exporting.graphs import CONTROL_FLOW
from drypoint.exporting.transform.retracing import retrace
from drypoint.host.dtypes import FROM_TORCH
from drypoint.ir.edit import captured, close, subgraphs
from drypoint.ir.graph import Graph, Node, TensorType, Value, building, cursor, require
from drypoint.ir.printer import short_name
from drypoint.ir.signature import InputKind, InputSpec, TensorArgument

# Adds nodes to take the place of the one that it is given, and gives their results; or adds none, and gives None.
Expansion = Callable[[Node], Sequence[Value] | None]


@dataclass(eq=False, repr=False)
class EditableGraph(Graph):
    """`lifted` holds the constants that edits have added. `taken` are the names of the program's own state."""

    lifted: dict[InputSpec, torch.Tensor] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    _constants: dict[int, tuple[torch.Tensor, Value]] = field(default_factory=dict)

    def find(self, target: Any) -> list[Node]:
        """The nodes, in branches and loops too, that call an operator or an overload. `"relu"` will do for either."""
        name, found, graphs = str(target), [], [Graph("", nodes=self.nodes)]
        for graph in graphs:
            for node in graph.nodes:
                graphs += subgraphs(node) if node.op in CONTROL_FLOW else ()
                full = node.attrs.get("target", node.op.name)
                found += [node] * (name in (full, full.rpartition(".")[0], short_name(node)))
        return found

    def replace(self, nodes: Any, function: Callable[..., Any]) -> None:
        """Put what `function` computes in the place of a node, of a list of nodes, or of all that `find(nodes)` gives.

        It is written in PyTorch, and gets the operator's arguments. Tensors that it closes over become constants.
        """
        chosen = {nodes} if isinstance(nodes, Node) else set(nodes if isinstance(nodes, list) else self.find(nodes))
        left = set(chosen)

        def expand(node: Node) -> Sequence[Value] | None:
            left.discard(node)
            return retrace(function, node, self.constant) if node in chosen else None

        sweep(self, expand)
        require(not left, "a node to replace is not in this graph")

    def constant(self, tensor: torch.Tensor) -> Value:
        """A new input of the graph, which always holds `tensor`."""
        if id(tensor) not in self._constants:
            names, number = self.taken | {port.value.name for port in self.inputs}, len(self.lifted)
            while {f"lifted_tensor_{number}", f"c_lifted_tensor_{number}"} & names:
                number += 1
            value = self.add_input(
                f"c_lifted_tensor_{number}", TensorType(FROM_TORCH[tensor.dtype], tuple(tensor.shape))
            )
            spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(value.name), value.name.removeprefix("c_"))
            self.lifted[spec], self._constants[id(tensor)] = tensor.detach().contiguous(), (tensor, value)
        return self._constants[id(tensor)][1]


def sweep(graph: Graph, expand: Expansion) -> None:
    """Offer each node to `expand`, those of branches and loops too. The graph is changed in place."""
    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        new = offer(nodes, expand)
    graph.outputs = [port._replace(value=new.get(port.value, port.value)) for port in graph.outputs]
    graph.mutations = {target: new.get(value, value) for target, value in graph.mutations.items()}


def offer(nodes: Iterable[Node], expand: Expansion) -> dict[Value, Value]:
    """Add each node, or its expansion, to the graph being built. Gives what stands for each result that is gone."""
    new: dict[Value, Value] = {}
    for node in nodes:
        node.inputs, cursor.location = tuple([new.get(value, value) for value in node.inputs]), node.location
        if (results := expand(node)) is not None:
            old, now = ([value.type for value in values] for values in (node.outputs, results))
            require(old == now, f"what replaces {node.attrs.get('target', node.op.name)} gives {now}, not {old}")
            new.update(zip(node.outputs, results))
            continue
        if node.op in CONTROL_FLOW:
            inner = subgraphs(node)
            for each in inner:
                sweep(each, expand)
            added = list(dict.fromkeys(value for each in inner for value in captured(each)))
            for each in inner:
                close(each, added)
            node.inputs += tuple(added)
        cursor.graph.nodes.append(node)
    return new
