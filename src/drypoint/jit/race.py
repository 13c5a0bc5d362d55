"""Find out whether code that does not settle is any faster in parts than as plain Python."""

import contextlib
from collections.abc import Callable, Iterator

_WARM_UP = 0.5  # seconds of calls in parts, before which too little is at stake
_CLEAR_LEAD = 0.3  # seconds, which end the race early
_MIN_PAIRS, _MAX_PAIRS = 3, 32


class Race:
    """Calls run in parts and as plain Python by turns, until it is known whether `parts_win`."""

    def __init__(self) -> None:
        self.parts_win: bool | None = None
        self.is_plains_turn = False
        self._warm_up = _WARM_UP
        self._lead = 0.0  # of the calls in parts, in seconds
        self._pairs = 0

    @contextlib.contextmanager
    def turn(self, clock: Callable[[], float]) -> Iterator[None]:
        """Around one call. One that raises does not count."""
        start, is_plain = clock(), self.is_plains_turn
        yield
        seconds = clock() - start
        if self._warm_up > 0:
            self._warm_up -= seconds
        elif not is_plain:
            self._lead -= seconds
            self.is_plains_turn = True
        else:
            self._lead += seconds
            self._pairs += 1
            self.is_plains_turn = False
            if self._pairs >= (_MIN_PAIRS if abs(self._lead) > _CLEAR_LEAD else _MAX_PAIRS):
                self.parts_win = self._lead > 0
