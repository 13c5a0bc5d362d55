"""What it takes to record a call on an accelerator's tensors. Its graph is the same, but runs on torch's kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host.calls import has_custom_calls
from drypoint.ir import control, ops
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Node
from drypoint.pytrace.refusals import Unsupported

ACCELERATORS = frozenset({"cuda"})


@contextlib.contextmanager
def undoing_draws(always: bool) -> Iterator[None]:
    """The state of CUDA's generators is no value of a graph. It is put back if the block raises, or `always`."""
    states, done = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [], False
    try:
        yield
        done = True
    finally:
        if states and (always or not done):
            torch.cuda.set_rng_state_all(states)


def is_draw(node: Node) -> bool:
    return (call := Call.of(node)) is not None and call.arguments.seeded


def close(t: TensorTracer, backward: list[Node]) -> None:
    """Refuse what is recorded for the CPU alone, and guard the device's own settings.

    `backward` has the nodes of the backward pass that is recorded for after the call.
    """
    assert t.device
    nodes = [*t.graph.nodes, *backward]
    if has_custom_calls(nodes) or any(node.op in (control.cond, control.while_loop) for node in nodes):
        raise Unsupported(f"a tensor on {t.device.type} beside a custom operator, a loop or a cond,", Category.DEVICE)
    if any(map(is_draw, backward)) or not _draws_in_turn(t.graph):
        raise Unsupported(f"a tensor on {t.device.type} beside a change of the random state,", Category.DEVICE)
    if any(x.rank and x.node and x.node.op is ops.constant for x in t.graph.results()):
        raise Unsupported(f"a tensor on {t.device.type} beside a constant result,", Category.DEVICE)
    if t.device.type == "cuda":
        t.query(torch.cuda.current_device)
        t.query(torch.is_autocast_enabled, "cuda")
        t.query(torch.get_autocast_dtype, "cuda")


def _draws_in_turn(graph: Graph) -> bool:
    """Whether each draw goes on from the one before, so that the device's generator can be left to follow by itself."""
    draws = [*filter(is_draw, graph.nodes)]
    if not draws:
        return True
    start, *others = (node.inputs[-1] for node in draws)
    return [*others, graph.mutations.get(start)] == [node.outputs[-1] for node in draws]
