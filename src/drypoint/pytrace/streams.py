"""Random streams that a compiled call shares with other threads.

Alone, a call draws from a copy of a generator, and an effect brings the generator up to that copy. That would rewind a
thread that has drawn meanwhile. So among threads, the call makes its draws its own before the graph runs.
"""

import _thread
import contextlib
from collections.abc import Callable
from typing import Any

from drypoint.system.interrupts import is_main_thread


def is_alone() -> bool:
    """Whether the process has no other thread that runs Python."""
    return not _thread._count() and is_main_thread()


class Stream:
    """One call's use of a generator. It is made before the guards draw, and `lock` is held from then until `take`."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    @staticmethod
    def lock(generator: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def take(self, copy: Any) -> bool:
        """Keep other threads from the numbers that `copy` gives the call. False if one has had them already."""
        raise NotImplementedError

    def keep(self) -> None:
        """The call has gone through."""

    def give_back(self) -> None:
        """The call is abandoned. Its numbers go back, unless another thread has drawn later ones."""
        raise NotImplementedError


# By the effect that brings a generator up to date. Its arguments are the generator and the copy.
STREAMS: dict[Callable[..., Any], type[Stream]] = {}
