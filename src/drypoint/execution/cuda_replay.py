"""Plan a graph for replay on an accelerator, where a captured launch has its addresses and its numbers baked in."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from drypoint.host.calls import operator
from drypoint.host.schemas import study
from drypoint.ir import control, edit
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Node, Value, add_node, building

_MOVES = 2  # after so many, an input that has not been promised to stay is copied


class Addresses:
    """Which inputs are bound by their address, and which are `copied` to a fixed buffer at each call.

    An input is bound until it has moved repeatedly. One that is `static` stays bound wherever it goes.
    """

    def __init__(self) -> None:
        self.copied: set[int] = set()
        self._last: dict[int, int] = {}
        self._moves: dict[int, int] = {}

    def bind(self, addresses: dict[int, int], static: Collection[int]) -> tuple[tuple[int, int], ...] | None:
        """The bound inputs with their addresses, or None if one of them is not where it was in the call before."""
        moved = {number for number, address in addresses.items() if self._last.get(number) != address}
        for number in moved.intersection(self._last):
            self._moves[number] = self._moves.get(number, 0) + 1
        self._last = addresses
        self.copied = {number for number, moves in self._moves.items() if moves >= _MOVES and number not in static}
        return None if moved - self.copied else tuple(pair for pair in addresses.items() if pair[0] not in self.copied)


class Split(NamedTuple):
    """The `host` nodes run at each call: they have the checks, and the arithmetic on rates and step counts.

    The values that they have `sent` go to fixed buffers, from which the `device` nodes read them.
    """

    host: list[Node]
    sent: list[Value]
    device: list[Node]
    results: list[Value]  # as `Graph.results`
    resident: set[Value]  # those on the device


class NotReplayable(Exception):
    """The host would have to wait for the device in mid-run."""


def split(graph: Graph, resident: Collection[Value], kind: str) -> Split:
    """`resident` are the inputs on the device, whose type is `kind`."""
    host, device, new, there = Graph("host"), Graph("device"), dict[Value, Value](), set(resident)
    for node in graph.nodes:
        named = _devices_named(node)
        on_device = kind in named or any(new.get(value, value) in there for value in node.inputs)
        if on_device and (named - {kind} or _needs_host(node)):
            raise NotReplayable(f"the host needs a value from the device    # {node.location}")
        part = device if on_device else host
        count = len(part.nodes)
        with building(part):
            if on_device and (call := Call.of(node)):
                _copy_call(node, call, new)
            else:
                edit.copy_nodes([node], new)
        if on_device:
            there.update(value for made in part.nodes[count:] for value in made.outputs)
    sent = [value for value in edit.captured(device) if value not in there]
    return Split(host.nodes, sent, device.nodes, [new.get(value, value) for value in graph.results()], there)


def _devices_named(node: Node) -> set[str]:
    call = Call.of(node)
    return {torch.device(name).type for name in call.arguments.tagged("device")} if call else set()


def _needs_host(node: Node) -> bool:
    if (call := Call.of(node)) is None:
        return node.ordered
    if call.arguments.tagged("number"):
        return call.body is None or call.arguments.seeded or node.ordered
    return bool(call.arguments.scalars) or study(operator(call.target)).reads_data


def _copy_call(node: Node, call: Call, new: dict[Value, Value]) -> None:
    """A number would be baked in, so a call that takes one runs as its body. The CPU's generator is passed by."""
    operands = [new.get(value, value) for value in node.inputs]
    if call.body and call.arguments.tagged("number"):
        new.update(zip(node.outputs, edit.inline(call.body, operands)))
    elif call.arguments.seeded:
        *operands, state = operands
        strides = (*call.strides[: len(operands)], *call.strides[len(operands) + 1 : -1])
        arguments = call.arguments._replace(seeded=False)
        unseeded = Call(call.target, arguments, strides, call.results[:-1], no_grad=call.no_grad)
        new.update(zip(node.outputs, [*add_node(control.call, operands, unseeded.attrs()).outputs, state]))
    else:
        edit.copy_nodes([node], new)
