"""The graph that users' passes get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from drypoint.exporting.transform.retracing import retrace
from drypoint.host.dtypes import FROM_TORCH
from drypoint.ir.edit import blocks, sweep
from drypoint.ir.graph import Graph, Node, TensorType, Value, require
from drypoint.ir.printer import short_name
from drypoint.ir.signature import InputKind, InputSpec, TensorArgument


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
                graphs += blocks(node)
                full = node.attrs.get("target", node.op.name)
                if name in (full, full.rpartition(".")[0], short_name(node)):
                    found.append(node)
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
