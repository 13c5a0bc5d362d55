"""Run a call that changes something while other threads are running, so that none of their changes is lost.

Compiled calls that change the same object or tensor take turns. Other code cannot be made to wait. So the call takes
its random numbers before the graph runs, and afterwards looks whether the places that it watches are as it read them.
If they are not, it is made again. A call that cannot be is not begun while a thread of the program's could overtake it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from drypoint.capture.sharing import Shared, Sharing
from drypoint.execution.drafts import Draft
from drypoint.execution.native import RunFailed
from drypoint.host import internals, journal
from drypoint.pytrace import kinds
from drypoint.pytrace.origins import has_other_own_thread
from drypoint.pytrace.streams import Stream
from drypoint.system import forks, interrupts

if TYPE_CHECKING:
    from drypoint.jit.variant import Variant

_Values = tuple[Any, ...]  # what the guards give
_ATTEMPTS = 4
_GLANCE = 0.05  # seconds between two looks for a Ctrl-C
_PATIENCE = 2.0  # seconds of waiting for a call with custom operators, which may itself be waiting for this thread
_OVERTAKEN = (
    "another thread changed an object that this compiled call reads and changes, after the call had begun to write. "
    "The call has ended with what it read at its start, and later ones run in Python. Hold a lock around the call."
)


class Outdated(Exception):
    """The variant no longer matches the call, which has changed nothing."""


class Contended(Exception):
    """Other threads keep changing what the call depends on. It has changed nothing."""


class Exposed(Exception):
    """Another thread might change what the call depends on, too late for it to be made again. It has not begun."""


class _Turn:
    """A call's place in the queue. Inside it, no earlier call that changes any of `keys` is under way."""

    def __init__(self, keys: Sequence[int], may_block: bool) -> None:
        self.keys, self.may_block, self.thread = keys, may_block, threading.get_ident()
        self.under_way = threading.Lock()

    def wait(self) -> None:
        """Join the queue. However this ends, `leave` must follow."""
        self.under_way.acquire()
        _turns.append(self)
        if _turns[0] is self:
            return
        queue, keys = _turns.copy(), set(self.keys)
        earlier = queue[: queue.index(self)]
        if any(other.thread == self.thread for other in earlier):  # those that it waited for might wait for it
            return
        for other in earlier:
            if not keys.isdisjoint(other.keys):
                other.wait_until_over()

    def leave(self) -> None:
        _turns.remove(self)
        self.under_way.release()

    def wait_until_over(self) -> None:
        start = time.monotonic()
        while not self.under_way.acquire(timeout=_GLANCE):
            interrupts.let_through()
            if self.may_block and time.monotonic() - start > _PATIENCE:
                raise Contended
        self.under_way.release()


_turns: list[_Turn] = []  # in the order in which they were asked for


@forks.in_child
def _after_fork() -> None:
    _turns[:] = [turn for turn in _turns if turn.thread == threading.get_ident()]


class _Watch:
    """Looks whether the places that a call has read, and will change, still hold what they held when it was made."""

    def __init__(self, sharing: Sharing, values: _Values) -> None:
        self._read, self.values = sharing.watched, values
        self._before, self._exposed = self._read(values), sharing.exposed
        self._changed: set[int] = set()  # the positions of those that were found changed before some early effects
        self._has_begun = False  # whether any effect has been made

    def is_current(self) -> bool:
        return not self._changed and kinds.is_unchanged(self._read(self.values), self._before)

    def _changes(self) -> set[int]:
        pairs = enumerate(zip(self._read(self.values), self._before))
        return self._changed | {at for at, pair in pairs if not kinds.is_unchanged(*pair)}

    def has_lost_a_change(self) -> bool:
        """Whether the call has missed one that it would have seen in eager."""
        return not self._changes().isdisjoint(self._exposed)

    @contextlib.contextmanager
    def early_effects(self) -> Iterator[None]:
        """Those that come before a custom operator. Until the first of either, the run can be dropped."""
        self._changed = set() if self.is_current() else self._changes()
        if self._changed and not (self._has_begun or journal.is_in_use()):
            raise Outdated
        self._has_begun = True
        yield
        self._before = self._read(self.values)


def run_in_turn(variant: Variant, values: _Values, match: Callable[[], Any], overtaken: Callable[[], None]) -> Any:
    """The result of a call whose guards gave `values`. `match` asks them again.

    `overtaken` is called if a watched place has changed when it is too late to drop the run. If that place
    is exposed, the call raises as it ends.
    """
    sharing = variant.sharing
    assert sharing
    is_revocable = variant.writes.is_revocable and not variant.has_custom_calls
    if sharing.exposed and not is_revocable and has_other_own_thread():
        raise Exposed
    shared = sharing.find(values)
    turn, is_resumed = _Turn(shared.keys, variant.has_custom_calls), journal.is_in_use()
    try:
        turn.wait()
        for _ in range(_ATTEMPTS):
            taken: list[Stream] = []
            try:
                watch = _Watch(sharing, values)
                values, has_drawn = _match_and_draw(sharing, shared, values, match, taken)
                watch.values = values
                if not (has_drawn and watch.is_current()):
                    shared = sharing.find(values)
                    continue
                if (run := _run(variant, values, watch)) is None:
                    continue
                # A resumed call makes again the changes of its earlier attempts, which the watch knows nothing of.
                is_current = not run.clashes and (is_resumed or watch.is_current())
                if not is_current and is_revocable:
                    continue
                is_wrong = not (is_current or is_resumed) and watch.has_lost_a_change()
                for draft in run.drafts:
                    draft.merge()
                while taken:
                    taken.pop().keep()
            finally:
                for stream in taken:
                    stream.give_back()
            result = variant.finish(values, run.outputs, streams_taken=True)
            if not is_current:
                overtaken()
            if is_wrong:
                raise RuntimeError(_OVERTAKEN)
            return result
    finally:
        turn.leave()
    raise Contended


def _match_and_draw(
    sharing: Sharing, shared: Shared, values: _Values, match: Callable[[], Any], taken: list[Stream]
) -> tuple[_Values, bool]:
    """The guards' values as they are now, and whether every stream could be added to `taken`."""
    if not shared.streams:
        return _matched(match) if sharing.goes_stale else values, True
    with contextlib.ExitStack() as locks:
        for kind, generator, _ in shared.streams:
            locks.enter_context(kind.lock(generator))
        streams = [kind(generator) for kind, generator, _ in shared.streams]
        if sharing.goes_stale:
            shared = sharing.find(values := _matched(match))
        for stream, (_, generator, copy) in zip(streams, shared.streams):
            if generator is not stream.generator or not stream.take(copy):
                return values, False
            taken.append(stream)
    return values, True


class _Run(NamedTuple):
    """A finished graph. It `clashes` if another thread has written where it writes back."""

    outputs: list[Any]
    drafts: list[Draft]
    clashes: bool


def _run(variant: Variant, values: _Values, watch: _Watch) -> _Run | None:
    """None if the watch has stopped it before its first custom operator."""
    if not variant.has_custom_calls:
        return _run_on_drafts(variant, values)
    log = journal.current()
    assert log
    outer, log.watch = log.watch, watch.early_effects
    try:
        return _run_on_drafts(variant, values)
    except RunFailed as failure:
        if isinstance(failure.error, Outdated):
            return None
        raise
    finally:
        log.watch = outer


def _run_on_drafts(variant: Variant, values: _Values) -> _Run:
    drafted, watched, _ = variant.writes
    if not (drafted or watched):
        return _Run(variant.run_quickly(values), [], False)
    addresses, tensors, *rest = values
    versioned = [tensors[number] for number in watched]
    versions = internals.versions(versioned)
    drafts = {number: Draft(tensors[number]) for number in drafted if tensors[number].numel()}
    if drafts:
        addresses = tuple([drafts[at].address if at in drafts else address for at, address in enumerate(addresses)])
    outputs = variant.run_quickly((addresses, tensors, *rest))
    clashes = internals.versions(versioned) != versions or any(draft.clashes for draft in drafts.values())
    return _Run(outputs, [*drafts.values()], clashes)


def _matched(match: Callable[[], Any]) -> _Values:
    if type(values := match()) is int:
        raise Outdated
    return values
