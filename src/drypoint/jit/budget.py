"""How much more a compiled callable may spend on calls that match no recording."""

from drypoint.capture.recording import BUDGET, SeenSizes

_MAX_RECORDINGS = 16
_MAX_REFUSALS = 6
_PATIENCE = 8  # with calls that gain nothing from what they try
_CALLS_PER_RECORDING = 256  # so many compiled calls earn one more recording
_COSTLY_RECORDINGS = 4  # in a row, of which none has run, are all that a large call gets


class Account:
    """What the dispatchers of one family count together."""

    def __init__(self) -> None:
        self.compiled_calls = 0


class Budget:
    """The counters of one dispatcher, and what they allow."""

    def __init__(self, history: SeenSizes, account: Account) -> None:
        self.compiled_calls, self.account = 0, account
        self._history = history
        self._recordings: float = _MAX_RECORDINGS  # that are left
        self._hooked_recordings = _MAX_RECORDINGS  # the same, for calls under saved-tensor hooks
        self._credited_calls = 0  # the compiled calls that have earned their share of a recording
        self._in_a_row = 0  # recordings since the last compiled call
        self._denied = 0  # calls that were denied a recording, less the compiled calls since
        self._refusals = 0
        self._fruitless = 0  # calls in a row that ran in parts, of which no part ran natively

    def take_recording(self) -> bool:
        """Whether this call may be recorded."""
        if earned := self.compiled_calls - self._credited_calls:
            self._recordings = min(_MAX_RECORDINGS, self._recordings + earned / _CALLS_PER_RECORDING)
            self._credited_calls, self._denied = self.compiled_calls, max(0, self._denied - earned)
            self._in_a_row = self._history.work = 0
        if self._recordings < 1 or (self._in_a_row >= _COSTLY_RECORDINGS and self._history.work > BUDGET):
            self._denied += 1
            return False
        self._recordings -= 1
        self._in_a_row += 1
        return True

    def take_hooked_recording(self) -> bool:
        self._hooked_recordings -= 1
        return self._hooked_recordings >= 0

    def end_hooked_recordings(self) -> None:
        self._hooked_recordings = 0

    def take_refusal(self, costly: bool) -> bool:
        """Count a refused recording, and tell whether others are still worth trying."""
        self._refusals += 1
        return not costly and self._refusals < _MAX_REFUSALS

    def ran_in_parts(self, any_natively: bool) -> None:
        self._fruitless = 0 if any_natively else self._fruitless + 1

    @property
    def parts_pay(self) -> bool:
        """Whether running a call in parts has lately run any of them natively."""
        return self._fruitless <= _PATIENCE

    @property
    def variants_pay(self) -> bool:
        """Whether trying the variants still gains more than it costs."""
        return self._denied <= _PATIENCE
