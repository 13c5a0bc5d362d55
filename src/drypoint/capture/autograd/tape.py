"""What a recording knows of autograd's graph over its tensors, which torch builds out of the recorder's sight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.host import internals
from drypoint.ir.graph import Value

if TYPE_CHECKING:
    from drypoint.capture.autograd.callbacks import Noted

Edge = tuple[Any, int]  # a node of autograd's graph, and which of the outputs of its operator is meant


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def nodes_under(roots: Iterable[Any]) -> Iterator[Any]:
    """The nodes that a backward pass from the nodes `roots` would reach."""
    pending = [root for root in dict.fromkeys(roots) if root is not None]
    seen = {None, *pending}
    while pending:
        yield (node := pending.pop())
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                pending.append(following)


def leaves_under(roots: list[Any]) -> list[TracedTensor]:
    """The tensors that a backward pass from the tensors `roots` would end at."""
    ends = [getattr(node, "variable", None) for node in nodes_under(root.grad_fn for root in roots)]
    leaves = [*(root for root in roots if root.grad_fn is None), *ends]
    return [*{id(leaf): leaf for leaf in leaves if type(leaf) is TracedTensor}.values()]


@dataclass(eq=False)
class Hook:
    """One that the call has put on a tensor of its own. It is `spent` once a backward pass has freed its node."""

    tensor: TracedTensor
    edge: Edge
    function: Any
    handle: Any = None
    spent: bool = False


class Tape:
    def __init__(self) -> None:
        self.values: dict[Edge, tuple[Value, View]] = {}  # what the tensor with that history held
        self.hooks: list[Hook] = []
        self.accumulating: set[int] = set()  # ids of the tensors from outside whose `.grad` is their twin's just now
        self.random_state: TracedTensor | None = None  # in the place of torch's own, while a checkpoint is recomputed
        self.callbacks = 0  # how often a backward pass has run code of the program's
        self.attaching = False  # whether a custom backward is being recorded for the graph to carry
        self.later: list[Noted] | None = None  # while a backward pass for after the call is recorded: its callbacks
        self.private: list[Any] = []  # objects of the call's own whose contents those take as fixed
        self.regions = [False]  # for the call and each open `with` block of a grad mode, whether it has turned it off
        self.switches: dict[Any, list[bool]] = {}  # each bare `set_grad_enabled`, with the `regions` before it
        self.asked_grad_mode = False  # whether the program's own code has
        self.reentrant = False  # whether eager would be running this code with gradients off

    def note(self, items: Iterable[Any], fresh: bool = False) -> None:
        """Unless they are `fresh`, views may be out of date, and asking for their history would make it again."""
        for item in items if torch.is_grad_enabled() else ():
            if type(item) is TracedTensor and item.requires_grad and not is_wrapper(item):
                base = internals.base_of(item) if item.state.storage.epoch else item
                for tensor in (base, item)[: 1 + fresh]:
                    if type(tensor) is TracedTensor and tensor.grad_fn and edge_of(tensor) not in self.values:
                        self.values[edge_of(tensor)] = tensor.state.read(), tensor.state.view
                        tensor.state.storage.tracked = True
