"""How much more a compiled callable may spend on calls that match no recording."""

from drypoint.capture.recording import BUDGET, SeenSizes

MAX_RECORDINGS = 16
PATIENCE = 8  # with calls that gain nothing from what they try
_CALLS_PER_RECORDING = 256  # so many compiled calls earn one more recording
_COSTLY_RECORDINGS = 4  # in a row, of which none has run, are all that a large call gets


class Allowance:
    def __init__(self, history: SeenSizes) -> None:
        self._history = history
        self._recordings: float = MAX_RECORDINGS
        self._compiled_calls = self._in_a_row = self._wasted = 0

    def take(self, compiled_calls: int) -> bool:
        """Whether this call may be recorded."""
        if earned := compiled_calls - self._compiled_calls:
            self._recordings = min(MAX_RECORDINGS, self._recordings + earned / _CALLS_PER_RECORDING)
            self._compiled_calls, self._wasted = compiled_calls, max(0, self._wasted - earned)
            self._in_a_row = self._history.work = 0
        if self._recordings < 1 or (self._in_a_row >= _COSTLY_RECORDINGS and self._history.work > BUDGET):
            self._wasted += 1
            return False
        self._recordings -= 1
        self._in_a_row += 1
        return True

    @property
    def is_wasteful(self) -> bool:
        """Whether trying the variants has come to cost more than they gain."""
        return self._wasted > PATIENCE
