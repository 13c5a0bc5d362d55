"""What the earlier recordings of a callable have met. A size or a number that has changed becomes a symbol."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any


class SeenSizes:
    """The sizes and numbers that the recordings of one callable have met, and which of them have changed."""

    def __init__(self) -> None:
        self.is_erratic = False  # whether tensors' values kept steering the latest of them
        self.unrolled: dict[str, str] = {}  # why it has unrolled loops whose lengths vary, by their places
        self._first: dict[Hashable, Any] = {}
        self._changed: set[Hashable] = set()
        self._outgrown: set[int | None] = set()  # the first values of sizes that have changed
        self._pending: dict[Hashable, Any] = {}
        self.quirks: set[str] = set()  # the messages of the lowerings' `expect` checks that have failed

    def changed(self, key: Hashable, value: Any) -> bool:
        first = self._first[key] if key in self._first else self._pending.setdefault(key, value)
        alike = type(first) is type(value) or (isinstance(first, float) and isinstance(value, float))
        if key in self._first and alike and first != value and (first == first or value == value):
            self._changed.add(key)
        return key in self._changed

    def outgrow(self, key: Hashable) -> None:
        self._outgrown.add(self._first.get(key))

    def inherits(self, key: Hashable, size: int) -> bool:
        """Whether a size that is met for the first time is one that has since changed, as a cache's length is."""
        if key not in self._first and size > 1 and size in self._outgrown:
            self._changed.add(key)
        return key in self._changed

    def first(self, key: Hashable) -> Any:
        return self._first.get(key)

    def commit(self) -> None:
        """A call is over. Within one, two paths that share a key say nothing about change."""
        self._first |= self._pending
        self._pending = {}
