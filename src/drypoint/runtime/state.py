"""What a model's calls change: tensors, and the generator of random numbers. Its entry points share one such state."""

import threading
from collections.abc import Mapping

import numpy as np

from drypoint.runtime.arrays import seeded_state
from drypoint.runtime.native import threads as pools

GENERATOR = ""  # the key of the generator's state. No stored tensor has that name.


class State:
    """`saved` has the tensors that calls change, by their names in the file and as the file has them."""

    def __init__(self, saved: Mapping[str, np.ndarray], seed: int = 0) -> None:
        self._saved, self._seed = saved, seed
        self.arrays = {name: array.copy() for name, array in saved.items()} | {GENERATOR: seeded_state(seed)}
        self._process, self._lock = pools.lock(), threading.RLock()

    def turn(self) -> "threading.RLock":
        """The lock for using the arrays. A forked child gets a new one, since the thread that held it may be gone."""
        if self._process is not pools.lock():
            with (process := pools.lock()):
                if self._process is not process:
                    self._lock, self._process = threading.RLock(), process
        return self._lock

    def copy(self) -> "State":
        other = State({})
        with self.turn():
            other._saved, other._seed = self._saved, self._seed
            other.arrays = {name: array.copy() for name, array in self.arrays.items()}
        return other

    def reset(self) -> None:
        with self.turn():
            for name, saved in self._saved.items():
                self.arrays[name][...] = saved
            self.seed(self._seed)

    def seed(self, seed: int) -> None:
        with self.turn():
            self._seed = seed
            self.arrays[GENERATOR][...] = seeded_state(seed)
