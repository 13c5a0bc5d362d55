"""Use the state of one of torch's generators without rewinding, or repeating, the draws of another thread."""

import functools
import operator
import os

import numpy as np
import torch

from drypoint.capture.python.streams import Stream

_SEED, _LEFT, _TWISTER = 0, 1, slice(3, 627)  # places in a state, in words of 64 bits
_ABOUT_TO_TWIST = 1 | 1 << 32


def swap_state(generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    """Set the state, and give the old one. No bytecode runs in between, so no other thread gets the GIL."""
    old, _ = map(operator.call, (generator.get_state, functools.partial(generator.set_state, state)))
    return old


def unrelated_state(generator: torch.Generator) -> torch.Tensor:
    """The state of a stream that nothing has drawn from, with the same `initial_seed()`."""
    state = generator.get_state()
    words = state.numpy().view(np.uint64)
    words[_SEED + 1 :] = 0
    words[_LEFT], words[_TWISTER] = _ABOUT_TO_TWIST, np.frombuffer(os.urandom(4 * len(words[_TWISTER])), np.uint32)
    return state


class Loan(Stream):
    """A graph takes a generator's state away while it runs, since it cannot tell beforehand how much it will draw.

    Other threads find an unrelated stream in its place. If they draw from that or seed it, it stays.
    """

    def take(self, copy: torch.Tensor) -> bool:
        self._stand_in, self._copy = unrelated_state(self.generator), copy
        self._start = swap_state(self.generator, self._stand_in)
        copy.numpy()[:] = self._start.numpy().view(np.int64)
        return True

    def keep(self) -> None:
        was_seeded = self._copy.numpy()[_SEED] != self._start.numpy().view(np.int64)[_SEED]
        if was_seeded or self._is_untouched():
            self.generator.set_state(self._copy.view(torch.uint8))

    def give_back(self) -> None:
        if self._is_untouched():
            self.generator.set_state(self._start)

    def _is_untouched(self) -> bool:
        return self.generator.get_state().numpy().tobytes() == self._stand_in.numpy().tobytes()
