"""What a recording knows of autograd's graph over its tensors, which torch builds out of the recorder's sight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.host import internals
from drypoint.host.calls import is_operator, operator
from drypoint.host.schemas import study
from drypoint.ir import ops
from drypoint.ir.calls import Call
from drypoint.ir.graph import Node, Value
from drypoint.pytrace.sources import Source
from drypoint.pytrace.state import Read

_REARRANGEMENTS = (ops.permute, ops.strided, ops.reshape)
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


def is_free(node: Node) -> bool:
    """Whether a backward pass does better to run `node` again than to save its results."""
    if (call := Call.of(node)) is None:
        return node.op in _REARRANGEMENTS or (not node.inputs and not node.ordered)
    return bool(call.body) and is_operator(call.target) and (study(operator(call.target)).is_view or not node.inputs)


@dataclass(eq=False)
class Hook:
    """One that the call has put on a tensor of its own. It is `spent` once a backward pass has freed its node."""

    tensor: TracedTensor
    edge: Edge
    function: Any
    handle: Any = None
    spent: bool = False


@dataclass(eq=False)
class Callback:
    """One run of a custom backward or a checkpointed region.

    `function(*arguments(objects, tensors))` makes it for real, and gives a tensor or None for each result.
    `objects` come from outside the call, and `tensors` hold the `operands`.
    Without `arguments`, it cannot be made again.
    """

    name: str
    function: Callable[..., list[Any]]
    operands: list[Value] = field(default_factory=list)
    saved: list[Value] = field(default_factory=list)  # those of its tensors that autograd forbids to be changed
    start: int = 0  # how many nodes the backward pass had before it
    nodes: list[Node] = field(default_factory=list)  # its recording
    results: list[Value | None] = field(default_factory=list)
    arguments: Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]] | None = None
    reentrant: bool = False  # whether it is a checkpoint of that kind, which only a whole `backward()` may pass
    takes_none: bool = False  # whether a gradient that is absent comes to it as None, and not as zeros
    changes_context: bool = False  # whether it changes its first argument, which a later backward pass gets again

    def mark(self, result: Any) -> Any:
        """Note the next result. Gives it as a value of its own, which only what comes later uses."""
        if is_wrapper(result):
            self.arguments = None
        elif type(result) is TracedTensor:
            result = result.detach().clone()
        self.results.append(result.state.read() if type(result) is TracedTensor and not is_wrapper(result) else None)
        return result


class Noted(NamedTuple):
    """What only the recording needs of a callback: the sources of its `objects`, and what it has read.

    `made` has the mutable objects of the call's own that it can reach. What it reads of those is not noted.
    """

    callback: Callback
    sources: list[Source]
    reads: list[Read]
    made: list[Any]


class TurnCallback(NamedTuple):
    """A callback in the backward pass of a loop's turn: its `nodes`, and the call's own objects that it can reach."""

    nodes: list[Node]
    reached: list[Any]
    changes_them: bool


class Tape:
    def __init__(self) -> None:
        self.values: dict[Edge, tuple[Value, View]] = {}  # what the tensor with that history held
        self.hooks: list[Hook] = []
        self.accumulating: set[int] = set()  # ids of the tensors from outside whose `.grad` is their twin's just now
        self.random_state: TracedTensor | None = None  # in the place of torch's own, while a checkpoint is recomputed
        self.callbacks = 0  # how often a backward pass has run code of the program's
        self.attaching = False  # whether a custom backward is being recorded for the graph to carry
        self.later: list[Noted] | None = None  # while a backward pass for after the call is recorded: its callbacks
        self.in_turn: list[TurnCallback] | None = None  # while the backward pass of a turn is recorded
        self.forbidden: list[Value] = []  # results of loops that eager saves, where that pass reads a copy
        self.may_be_partial = False  # whether only some of the results that that pass starts from may get gradients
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
