"""What the earlier recordings of a callable have met. A size or a number that has changed becomes a symbol."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any

from drypoint.pytrace.sources import Guard


class SeenSizes:
    """The sizes and numbers that the recordings of one callable have met, and which of them have changed."""

    def __init__(self) -> None:
        self.is_erratic = False  # whether tensors' values kept steering the latest of them
        self.unrolled: dict[str, str] = {}  # why it has unrolled loops whose lengths vary, by their places
        self.joins_branches = False  # whether the next ones take both sides of the branches on tensors' values
        self.joins_remainders = False  # the same for the branches on whether a size is a multiple of something
        self.expects_tokens = False  # whether its calls are steps of a loop, in which sequences of indices vary
        self._other_ways = 0
        self._size_questions: set[tuple[str, int]] = set()  # the lines at which Python has compared sizes that vary
        self._turned: list[tuple[str, int]] = []  # for each call that has answered one otherwise, its function
        self._first: dict[Hashable, Any] = {}
        self._changed: set[Hashable] = set()
        self._outgrown: set[int | None] = set()  # the first values of sizes that have changed
        self._unequal: set[tuple[Hashable, int, int]] = set()  # tensors, each with two of its axes
        self._pending: dict[Hashable, Any] = {}
        self.quirks: set[str] = set()  # the messages of the lowerings' `expect` checks that have failed

    def changed(self, key: Hashable, value: Any) -> bool:
        first = self._first[key] if key in self._first else self._pending.setdefault(key, value)
        alike = type(first) is type(value) or (isinstance(first, float) and isinstance(value, float))
        if key in self._first and alike and first != value and (first == first or value == value):
            self._changed.add(key)
        return key in self._changed

    def note_other_way(self, decisions: int) -> None:
        """A call has left the path of a recording with so many `decisions`. Two paths are best two variants."""
        self._other_ways += 1
        self.joins_branches |= decisions > 1 or self._other_ways > 1

    def note_size_question(self, code: CodeType, line: int) -> None:
        self._size_questions.add((code.co_filename, line))

    def note_failed_guard(self, guard: Guard) -> None:
        if guard.code and (guard.code.co_filename, guard.line) in self._size_questions:
            self._turned.append((guard.code.co_filename, guard.code.co_firstlineno))

    @property
    def joins_thresholds(self) -> bool:
        """Whether the next ones take both sides of other branches on sizes too. The steps of a loop stay apart."""
        return len(self._turned) > 1 and not self.expects_tokens

    def has_turned(self, code: CodeType) -> bool:
        """Whether a question about sizes in that function has sent a call another way."""
        return (code.co_filename, code.co_firstlineno) in self._turned

    def presumes(self, size: int) -> bool:
        """Whether to take a size of a tensor of indices to vary, before it has. After the first call, a 1 may stay."""
        return self.expects_tokens and (size > 1 or not self._first)

    def outgrow(self, key: Hashable) -> None:
        self._outgrown.add(self._first.get(key))

    def inherits(self, key: Hashable, size: int) -> bool:
        """Whether a size that is met for the first time is one that has since changed, as a cache's length is."""
        if key not in self._first and size > 1 and size in self._outgrown:
            self._changed.add(key)
        return key in self._changed

    def has_differed(self, key: Hashable, shape: Sequence[int], axis: int) -> bool:
        """Whether an axis is as long as an earlier one of its tensor only by chance, as in a square among oblongs."""
        earlier = [(key, other, axis) for other in range(axis)]
        self._unequal.update(pair for pair, size in zip(earlier, shape) if size != shape[axis])
        return any(pair in self._unequal and size == shape[axis] for pair, size in zip(earlier, shape))

    def first(self, key: Hashable) -> Any:
        return self._first.get(key)

    def commit(self) -> None:
        """A call is over. Within one, two paths that share a key say nothing about change."""
        self._first |= self._pending
        self._pending = {}
