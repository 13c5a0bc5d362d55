"""Run a call that changes something while other threads are running, so that none of their changes is lost.

Compiled calls that change the same object or tensor take turns. Other code cannot be made to wait. So the call takes
its random numbers before the graph runs, and afterwards looks whether the places that it watches are as it read them.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from drypoint import _interrupts
from drypoint.capture.python import kinds
from drypoint.capture.python.streams import Stream

if TYPE_CHECKING:
    from drypoint.jit.variant import Variant

_ATTEMPTS = 4
_GLANCE = 0.05  # seconds between two looks for a Ctrl-C
_PATIENCE = 2.0  # seconds of waiting for a call with custom operators, which may itself be waiting for this thread


class Outdated(Exception):
    """The variant no longer matches the call, which has changed nothing."""


class Contended(Exception):
    """Other threads keep changing what the call depends on. It has changed nothing."""


class _Turn:
    def __init__(self, keys: Iterable[int], may_block: bool) -> None:
        self.keys, self.may_block, self.thread = frozenset(keys), may_block, threading.get_ident()
        self.under_way = threading.Lock()
        self.under_way.acquire()


_turns: list[_Turn] = []  # in the order in which they were asked for


def _after_fork() -> None:
    _turns[:] = [turn for turn in _turns if turn.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _taking(turn: _Turn) -> Iterator[None]:
    _turns.append(turn)
    try:
        queue = _turns.copy()
        earlier = queue[: queue.index(turn)]
        if all(other.thread != turn.thread for other in earlier):  # else those that it waited for might wait for it
            for other in earlier:
                if not turn.keys.isdisjoint(other.keys):
                    _wait_for(other)
        yield
    finally:
        _turns.remove(turn)
        turn.under_way.release()


def _wait_for(other: _Turn) -> None:
    start = time.monotonic()
    while not other.under_way.acquire(timeout=_GLANCE):
        _interrupts.let_through()
        if other.may_block and time.monotonic() - start > _PATIENCE:
            raise Contended
    other.under_way.release()


def _are_same(now: Any, then: Any) -> bool:
    if type(now) is tuple and type(then) is tuple:
        return len(now) == len(then) and all(map(_are_same, now, then))
    return now is then or (kinds.is_constant(then) and kinds.same(now, then))


def run_in_turn(
    variant: Variant, values: tuple[Any, ...], match: Callable[[], Any], overtaken: Callable[[], None]
) -> Any:
    """The result of a call whose guards gave `values`. `match` asks them again.

    `overtaken` is called if a watched place has changed when it is too late to drop the run.
    """
    sharing = variant.sharing
    assert sharing
    with _taking(_Turn(sharing.find(values).keys, variant.has_custom_calls)):
        for _ in range(_ATTEMPTS):
            taken: list[Stream] = []
            try:
                before = sharing.watched(values)
                values, is_current = _match_and_draw(variant, values, match, taken)
                if not (is_current and _are_same(sharing.watched(values), before)):
                    continue
                outputs = variant.run(values)
                is_current = _are_same(sharing.watched(values), before)
                if not is_current and sharing.is_revocable:
                    continue
                while taken:
                    taken.pop().keep()
            finally:
                for stream in taken:
                    stream.give_back()
            result = variant.finish(values, outputs, streams_taken=True)
            if not is_current:
                overtaken()
            return result
    raise Contended


def _match_and_draw(
    variant: Variant, values: tuple[Any, ...], match: Callable[[], Any], taken: list[Stream]
) -> tuple[tuple[Any, ...], bool]:
    """The guards' values as they are now, and whether every stream could be added to `taken`."""
    assert variant.sharing
    with contextlib.ExitStack() as locks:
        streams = []
        for kind, generator, _ in variant.sharing.find(values).streams:
            locks.enter_context(kind.lock(generator))
            streams.append(kind(generator))
        if type(values := match()) is int:
            raise Outdated
        for stream, (_, generator, copy) in zip(streams, variant.sharing.find(values).streams):
            if generator is not stream.generator or not stream.take(copy):
                return values, False
            taken.append(stream)
    return values, True
