"""Custom backward methods and checkpointed regions in a loop. One recording of each serves all the turns."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType, MethodType

from drypoint.capture.loops.settling import Settler
from drypoint.capture.tensors.tape import Callback, TurnCallback, is_free
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Node, Value

_SAME_IN_ALL_TURNS = (CellType, FunctionType, MethodType, functools.partial)  # no turn can replace one of these
_LINEAR = frozenset("clone neg _to_copy sum mean mul mm bmm matmul".split())  # in any one of their tensors


@contextlib.contextmanager
def taking_callbacks(settler: Settler) -> Iterator[list[TurnCallback]]:
    """Around the backward pass of one turn. The list gets the callbacks that it runs."""
    t, tape = settler.t, settler.t.tape
    outer, found = tape.in_turn, list[TurnCallback]()
    effects, count, noted = len(t.effects), tape.callbacks, len(tape.later or ())
    tape.in_turn = found
    try:
        yield found
    finally:
        tape.in_turn = outer
    give_up = functools.partial(settler.lessons.give_up, settler.lesson)
    if len(t.effects) > effects or tape.callbacks - count > len(found) or any(x.changes_them for x in found):
        give_up("a backward pass that changes Python's objects")
    own = {id(x) for x in settler.heap.mutable.values() if type(x) not in _SAME_IN_ALL_TURNS}
    if any(id(x) in own for callback in found for x in callback.reached):  # it now holds what the last turn left
        give_up("a custom backward or a checkpoint that is given an object of the loop's")
    for callback, *_ in (tape.later or [])[noted:]:
        if callback.reentrant:
            give_up("a reentrant checkpoint")
        _keep_only_reads(callback)
    if outer is not None:
        outer += found


def _keep_only_reads(callback: Callback) -> None:
    """Its nodes go into the body of a loop, so Python cannot take their place if what it reads should change."""
    callback.arguments, callback.takes_none = None, False
    callback.operands, callback.saved, callback.nodes, callback.results = [], [], [], []


def are_linear(callbacks: Sequence[TurnCallback], backward: Graph, seeds: Sequence[Value]) -> bool:
    """Whether what they give for a sum of gradients is plainly the sum of what they give for each."""
    gradients, theirs = {*seeds}, {node for callback in callbacks for node in callback.nodes}
    for node in backward.nodes:
        if any(among := [value in gradients for value in node.inputs]):
            if node in theirs and not _is_linear(node, among):
                return False
            gradients.update(node.outputs)
    return True


def _is_linear(node: Node, among: list[bool]) -> bool:
    """`among` says which of its inputs are gradients."""
    if is_free(node):
        return True
    if (call := Call.of(node)) is None or not call.is_aten:
        return False
    name = call.target.split(".")[1].removesuffix("_")
    if name in ("add", "sub"):
        return among == [True, True]
    if name == "div":
        return not (any(among[1:]) or call.arguments.named)
    return name in _LINEAR and sum(among) == 1 and node.outputs[0].dtype.kind in "fh"
