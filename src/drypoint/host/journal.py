"""What a call has done that cannot be undone, so that no further attempt at that call does it again.

A call may take several attempts: variants whose checks fail, recordings, and at last Python. All of them follow eager's
path, so each meets the same custom operators in the same order. The first to reach one runs it. The others are given
what it gave.

An operator's body must find Python's objects as the call has left them by then. Those changes are taken back for each
new attempt, and are made again when it has caught up.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from drypoint.pytrace.undo import Changes

T = TypeVar("T")


@dataclass
class Outcome:
    """One run of an operator. `written` are the tensors that it changed, and `state` its generator's afterwards."""

    target: str
    result: Any = None
    written: tuple[torch.Tensor, ...] = ()
    state: torch.Tensor | None = None
    error: Exception | None = None


class Journal:
    def __init__(self) -> None:
        self.entries: list[Outcome] = []
        self.position = 0
        self.shown = -1  # the position of the last operator before which the call's output has been let out
        self.changes = Changes()
        self.watch: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each batch of early effects
        self.kept: list[Any] = []  # what must live as long as the call

    @property
    def is_behind(self) -> bool:
        """Whether the attempt under way has yet to catch up."""
        return self.position < len(self.entries)

    def restart(self) -> None:
        self.position = 0
        self.changes.undo()

    def next(self, target: str, perform: Callable[..., Outcome], *args: Any) -> Outcome:
        """The entry for this attempt's next operator. It raises what the operator raised."""
        if self.position == len(self.entries):
            self.changes.redo()
            try:
                entry = under(None, perform, *args)
            except Exception as error:
                self.entries.append(Outcome(target, error=error))
                self.position += 1
                raise
            self.entries.append(entry)
            self.position += 1
            return entry
        entry = self.entries[self.position]
        if entry.target != target:
            raise RuntimeError(
                f"a compiled call ran {entry.target}, and calls {target} in its place when it is repeated"
            )
        self.position += 1
        if not self.is_behind:
            self.changes.redo()
        if entry.error:
            raise entry.error
        return entry


class _Thread(threading.local):
    journal: Journal | None = None


_thread = _Thread()


def current() -> Journal | None:
    """That of the call which this thread is making. `export` makes none, and has none."""
    return _thread.journal


def is_in_use() -> bool:
    return bool(_thread.journal and _thread.journal.entries)


def restart() -> None:
    """Another attempt at this thread's call begins."""
    if _thread.journal:
        _thread.journal.restart()


def under(journal: Journal | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    outer, _thread.journal = _thread.journal, journal
    try:
        return function(*args, **kwargs)
    finally:
        _thread.journal = outer
