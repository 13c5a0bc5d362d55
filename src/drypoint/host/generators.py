"""Use the state of one of torch's generators without rewinding, or repeating, the draws of another thread."""

import contextlib
import ctypes
import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from drypoint.host.tensors import generator_state, set_generator_state
from drypoint.pytrace.streams import Stream, is_alone
from drypoint.system import forks

_LEFT, _TWISTER = 1, slice(3, 627)  # places in a state, in words of 64 bits; the first word is the seed
_ABOUT_TO_TWIST = 1 | 1 << 32
_SEED_BYTES = 8
_spares: list[torch.Tensor] = []  # unrelated states that no thread has drawn from
forks.in_child(_spares.clear)


def swap_state(generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    """Set the state, and give the old one. No bytecode runs in between, so no other thread gets the GIL."""
    steps: list[Any] = [generator.get_state, functools.partial(generator.set_state, state)]
    old, _ = map(operator.methodcaller("__call__"), steps)
    return old


def unrelated_state(generator: torch.Generator) -> torch.Tensor:
    """The state of a stream that nothing has drawn from, with the same `initial_seed()`."""
    state = generator.get_state()
    words = state.numpy().view(np.uint64)
    words[_LEFT:] = 0
    words[_LEFT], words[_TWISTER] = _ABOUT_TO_TWIST, np.frombuffer(os.urandom(4 * len(words[_TWISTER])), np.uint32)
    return state


def _begin_alike(a: torch.Tensor, b: torch.Tensor, length: int) -> bool:
    return ctypes.string_at(a.data_ptr(), length) == ctypes.string_at(b.data_ptr(), length)


class Loan(Stream):
    """A graph takes a generator's state away while it runs, since it cannot tell beforehand how much it will draw.

    Other threads find an unrelated stream in its place. If they draw from that or seed it, it stays.
    """

    def take(self, copy: torch.Tensor) -> bool:
        try:
            self._stand_in = _spares.pop()
            ctypes.memmove(self._stand_in.data_ptr(), copy.data_ptr(), _SEED_BYTES)
        except IndexError:
            self._stand_in = unrelated_state(self.generator)
        self._start, self._copy = swap_state(self.generator, self._stand_in), copy
        ctypes.memmove(copy.data_ptr(), self._start.data_ptr(), copy.nbytes)
        return True

    def keep(self) -> None:
        was_seeded = not _begin_alike(self._copy, self._start, _SEED_BYTES)
        self._end(self._copy.view(torch.uint8), prevails=was_seeded)

    def give_back(self) -> None:
        self._end(self._start, prevails=False)

    def _end(self, state: torch.Tensor, prevails: bool) -> None:
        found = swap_state(self.generator, state)
        if _begin_alike(found, self._stand_in, found.nbytes):
            _spares.append(self._stand_in)
        elif not prevails:
            self.generator.set_state(found)


def random_state() -> torch.Tensor:
    return generator_state(torch.default_generator)


def take_random_state() -> torch.Tensor:
    """The state of torch's generator. Until it is set again, other threads draw from an unrelated stream."""
    state = random_state()
    if not is_alone():
        Loan(torch.default_generator).take(state)
    return state


def set_random_state(state: torch.Tensor) -> None:
    set_generator_state(torch.default_generator, state)


@contextlib.contextmanager
def borrowed_random_state() -> Iterator[torch.Tensor]:
    """The state of torch's generator, for the block to change in place. No other thread draws the same numbers."""
    state = random_state()
    if is_alone():
        yield state
        set_random_state(state)
        return
    loan = Loan(torch.default_generator)
    loan.take(state)
    try:
        yield state
    except BaseException:
        loan.give_back()
        raise
    loan.keep()
