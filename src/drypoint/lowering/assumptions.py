"""Questions about sizes that may be symbolic. Each answer that depends on a symbol is noted by the recording."""

import threading
from typing import Protocol

from drypoint.ir.conditions import Condition
from drypoint.ir.sizes import Size, at_most


class Oracle(Protocol):
    def decide(self, condition: Condition, expected: bool = False) -> bool:
        """Whether `condition`, an == or a >=, holds. If it is `expected` to, eager raises otherwise."""

    def has_shown(self, condition: Condition) -> bool:
        """Whether `condition` is known to hold, although it cannot be written into the ranges of its symbols."""

    def is_shown_equal(self, a: Size, b: Size) -> bool:
        """Whether two sizes that are written differently are equal, by what has been assumed so far."""

    def fix(self, size: Size) -> int:
        """The value of `size`, for which alone the recording holds from here on."""

    def solve_narrowly(self, item: object) -> None:
        """Start again if the sizes in `item` are known to be equal to others, but are not written like them."""


class _Current(threading.local):
    oracle: Oracle


current = _Current()


def is_equal(a: Size, b: Size) -> bool:
    return a == b or (not isinstance(a - b, int) and current.oracle.decide(Condition("==", a - b)))


def is_at_most(a: Size, b: Size) -> bool:
    return at_most(a, b) or (not at_most(b + 1, a) and current.oracle.decide(Condition(">=", b - a)))


def is_surely_at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is known without asking anything new."""
    return at_most(a, b) or (not isinstance(b - a, int) and current.oracle.has_shown(Condition(">=", b - a)))


def is_surely_equal(a: Size, b: Size) -> bool:
    """Whether `a == b` is known without asking anything new."""
    return a == b or (not isinstance(a - b, int) and current.oracle.is_shown_equal(a, b))


def assume_equal(a: Size, b: Size) -> None:
    """Eager raises unless this holds."""
    if not isinstance(a - b, int):
        current.oracle.decide(Condition("==", a - b), expected=True)


def assume_at_most(a: Size, b: Size) -> None:
    """Eager raises unless this holds."""
    if not isinstance(b - a, int) and not at_most(a, b):
        current.oracle.decide(Condition(">=", b - a), expected=True)


def fixed(size: Size) -> int:
    return size if isinstance(size, int) else current.oracle.fix(size)
