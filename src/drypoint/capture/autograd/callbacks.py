"""The program's Python that a backward pass after the call runs: custom backward methods, and checkpointed regions.

It is recorded with the forward pass, on what it finds as the call ends. What it has read is noted, and read again
before the real backward pass. If any of that has changed, the Python itself runs in the place of its recording.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch

from drypoint.capture.loops.heap import Heap
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.tensors.memory import TracedTensor, is_wrapper
from drypoint.capture.tensors.tape import Callback, Noted, TurnCallback
from drypoint.capture.tracer import TorchTracer
from drypoint.host.nested import flatten
from drypoint.ir.graph import cursor
from drypoint.pytrace import kinds
from drypoint.pytrace.replay import CannotRebuild, Replay
from drypoint.pytrace.sources import MISSING, Source
from drypoint.pytrace.state import Read


def _is_made(t: TorchTracer, value: Any) -> bool:
    """Whether it is an object that the call has made, and neither a tensor nor a number."""
    plain = kinds.is_constant(value) or kinds.is_pinned(value) or type(value) in (TracedTensor, *kinds.UNKNOWNS)
    return not (plain or value is MISSING or id(value) in t.known)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for part in value:
            yield from _parts(part)
    else:
        yield value


@contextlib.contextmanager
def noting(
    t: TorchTracer, name: str, function: Callable[..., list[Any]], args: tuple[Any, ...], saved: Sequence[Any]
) -> Iterator[Noted | None]:
    """Inside, record what `function(*args)` does for real. Gives None unless that is a callback of its own."""
    with _noting_for_turn(t, args), _noting_for_later(t, name, function, args, saved) as noted:
        yield noted


@contextlib.contextmanager
def _noting_for_turn(t: TorchTracer, args: tuple[Any, ...]) -> Iterator[None]:
    if (found := t.tape.in_turn) is None:
        yield
        return
    before, start = Heap(t, {"arguments": args}, {}), len(cursor.graph.nodes)
    try:
        yield
    finally:
        after = Heap(t, {"arguments": args}, {})
        is_changed = (
            before.hidden or before.difference(after, ()) or any(map(operator.is_not, before.leaves, after.leaves))
        )
        found.append(TurnCallback(cursor.graph.nodes[start:], [*before.mutable.values()], bool(is_changed)))


@contextlib.contextmanager
def _noting_for_later(
    t: TorchTracer, name: str, function: Callable[..., list[Any]], args: tuple[Any, ...], saved: Sequence[Any]
) -> Iterator[Noted | None]:
    if t.tape.later is None or t.reads is not None:
        yield None
        return
    noted = Noted(callback := Callback(name, function), [], [], [])
    tensors = [x for x in flatten(t.lifted(tuple(saved))) if type(x) is TracedTensor and not is_wrapper(x)]
    callback.saved = [x.state.read() for x in tensors]
    with contextlib.suppress(CannotRebuild):
        callback.arguments = _builder(t, noted, args)
    callback.start = len(cursor.graph.nodes)
    t.tape.later.append(noted)
    reads: list[Read] = []
    try:
        with t.noting_reads(reads):
            yield noted
    finally:  # a checkpoint ends its region by an exception
        callback.nodes = cursor.graph.nodes[callback.start :]
        for read in reads:
            made = [part for part in _parts((read.value, read.operands)) if _is_made(t, part)]
            noted.made.extend(made)
            if not made:
                noted.reads.append(read)


def _builder(t: TorchTracer, noted: Noted, args: tuple[Any, ...]) -> Any:
    """The function that builds `args` again, as they are now."""
    operands = noted.callback.operands

    def special(replay: Replay, value: Any) -> Source | None:
        if is_wrapper(value) or type(value) is Deferred or id(value) in t.operators.made:
            raise CannotRebuild("an argument that only the recording has")
        if type(value) is TracedTensor:
            operands.append(value.state.read())
            return Source("{0}(outputs[{1}], {2})", _fresh, len(operands) - 1, value.requires_grad)
        if node_of(value):
            if (source := t.numbers.source(value)) is not None:
                return replay.want(source)
            operands.append(t.numbers.value(value))
            return Source("outputs[{0}].item()", len(operands) - 1)
        if not isinstance(value, tuple | frozenset | FunctionType | MethodType | functools.partial):
            noted.made.append(value)
        return None

    replay = Replay(t, noted.sources, special)
    return replay.script.function("values, outputs", replay.build(args))


def _fresh(tensor: torch.Tensor | None, requires_grad: bool) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().requires_grad_(requires_grad)


def disagree(first: Sequence[Read], second: Sequence[Read]) -> bool:
    """Whether two recordings have found different things in one place."""
    found = {read.place: read.value for read in first}
    return any(read.place in found and not kinds.is_unchanged(read.value, found[read.place]) for read in second)
