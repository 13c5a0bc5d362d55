"""How much more a compiled callable may spend on calls that match no recording: in recordings, and in time."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from time import thread_time
from typing import TYPE_CHECKING

from drypoint.capture.recording import SeenSizes
from drypoint.jit.race import Race

if TYPE_CHECKING:
    from drypoint.jit.variant import Variant

_MAX_RECORDINGS = 16
_MAX_REFUSALS = 6
_PATIENCE = 8  # with calls that gain nothing from what they try
_PATIENCE_WITH_GUARDS = 64  # the same, where they try nothing but guards
_CALLS_PER_RECORDING = 256  # so many compiled calls earn one more recording
_SECONDS = 3.0  # that a family may owe for recordings and their code
_SHARE = 0.05  # of the time that its calls take in Python, which is added to that
_REUSES = 16  # so many runs pay for a recording
_REUSES_IF_DROPPED = 4096  # the same, if the module that it is of has been freed
_TO_SETTLE = 4  # the recordings that a model may need before one is reused


class Charge:
    """The time spent on a few recordings in a row, and on their code. The runs of their variants pay it off."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.recordings = 0
        self.price = _REUSES  # the reuses that pay it off
        self.first_runs = 0  # of variants that ran in the call that they were recorded from, which is no reuse
        self._variants: list[weakref.ref[Variant]] = []
        self._reuses = 0

    def add(self, variant: Variant) -> None:
        self._variants.append(weakref.ref(variant))
        variant.charge = self

    @property
    def reuses(self) -> int:
        hits = sum(variant.hits for reference in self._variants if (variant := reference()))
        self._reuses = max(self._reuses, hits - self.first_runs)
        return self._reuses

    @property
    def owed(self) -> float:
        return self.seconds * max(0, 1 - self.reuses / self.price)


class Account:
    """What the dispatchers of one family count together. Its seconds are CPU time of the threads that record."""

    def __init__(self) -> None:
        self.compiled_calls = 0
        self.trusts_modules = True  # until those that the family descends into prove a waste of time
        self.race: Race | None = None  # once something in the family has failed to settle
        self._earned = self._spent = 0.0
        self._charges: frozenset[Charge] = frozenset()

    def start_race(self) -> None:
        self.race = self.race or Race()

    @property
    def parts_lost(self) -> bool:
        return self.race is not None and self.race.parts_win is False

    def seconds_left(self, for_root: bool) -> float:
        """The time for further recordings. Until the parts have won a race that has begun, no reuse counts for them."""
        if not for_root and self.race and not self.race.parts_win:
            return _SECONDS + self._earned - self._spent
        debts = {charge: owed for charge in self._charges if (owed := charge.owed)}
        self._charges = frozenset(debts)
        return _SECONDS + self._earned - sum(debts.values())

    def clock(self) -> float:
        """This thread's CPU time, less what the family has spent on recordings and code."""
        return thread_time() - self._spent

    def pay(self, charge: Charge, seconds: float) -> None:
        charge.seconds += seconds
        self._spent += seconds
        self._charges |= {charge}

    @contextlib.contextmanager
    def earning(self) -> Iterator[None]:
        """Around a call of the family's root that no variant has served."""
        start = self.clock()
        try:
            yield
        finally:
            self._earned += _SHARE * max(0, self.clock() - start)


class Budget:
    """The counters of one dispatcher, and what they allow. One that `is_root` is that of the compiled callable."""

    def __init__(self, history: SeenSizes, account: Account, is_root: bool) -> None:
        self.compiled_calls, self.account = 0, account
        self.charge = Charge()  # that of the latest recording
        self._charges = [self.charge]
        self._history, self._is_root = history, is_root
        self._is_model = is_root
        self._is_timed = True
        self._latest_seconds = 0.0  # that the latest recording took
        self._recordings: float = _MAX_RECORDINGS  # that are left
        self._hooked_recordings = _MAX_RECORDINGS  # the same, for calls under saved-tensor hooks
        self._credited_calls = 0  # the compiled calls that have earned their share of a recording
        self._in_a_row = 0  # the latest recordings, of which none has been reused
        self._denied = 0  # calls that were denied a recording, less the compiled calls since
        self._refusals = 0
        self._fruitless = 0  # calls in a row that ran in parts, of which no part ran natively

    def take_recording(self, has_weights: bool, is_timed: bool) -> bool:
        """Whether this call may be recorded. Time has no say unless the call `is_timed`."""
        self._is_model = self._is_model or (has_weights and self.account.trusts_modules)
        self._is_timed = is_timed
        if earned := self.compiled_calls - self._credited_calls:
            self._recordings = min(_MAX_RECORDINGS, self._recordings + earned / _CALLS_PER_RECORDING)
            self._credited_calls, self._denied = self.compiled_calls, max(0, self._denied - earned)
        if self.charge.reuses:
            self._in_a_row = 0
        if self._recordings < 1 or not (self._is_settling(self._in_a_row + 1) or self._can_afford()):
            self._denied += 1
            if has_weights and not self._is_root and self._in_a_row >= _TO_SETTLE:
                self.account.trusts_modules = False
            return False
        if self.charge.reuses or self.charge.recordings >= _TO_SETTLE:
            self.charge = Charge()
            self._charges = [*self._charges[-_MAX_RECORDINGS:], self.charge]
        self.charge.recordings += 1
        self._recordings -= 1
        self._in_a_row += 1
        return True

    def _is_settling(self, in_a_row: int) -> bool:
        """Whether a recording with this place in the row is one of those that a model gets whatever they cost."""
        return self._is_model and in_a_row <= _TO_SETTLE and not self._history.is_erratic

    def _can_afford(self) -> bool:
        """Whether there is time for something that takes as long as the latest recording."""
        return not self._is_timed or self.account.seconds_left(self._is_root) > self._latest_seconds

    def deadline(self) -> Callable[[], bool]:
        """A function that tells whether half of the time that is left now is gone. The code takes the rest."""
        end = thread_time() + self.account.seconds_left(self._is_root) / 2
        return lambda: self._is_timed and thread_time() > end

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = self.charge.seconds
        with self.spending(self.charge):
            yield
        self._latest_seconds = self.charge.seconds - before
        if self._history.is_erratic:
            self.account.start_race()

    @contextlib.contextmanager
    def spending(self, charge: Charge) -> Iterator[None]:
        start = thread_time()
        try:
            yield
        finally:
            self.account.pay(charge, thread_time() - start)

    def may_build(self, variant: Variant) -> bool:
        """Whether to generate code for a variant whose guards match. One with decisions may yet prove useless."""
        is_sure = variant.modes.hooked or not variant.decisions
        return is_sure or self._is_settling(self._in_a_row) or self._can_afford()

    def write_off(self) -> None:
        """The dispatcher's module has been freed. One that is made anew for each call must not count as reused."""
        for charge in self._charges:
            charge.price = _REUSES_IF_DROPPED
            if charge.owed:
                self.account.pay(charge, 0)
        if self.account.seconds_left(self._is_root) < self._latest_seconds:
            self.account.trusts_modules = False

    @property
    def is_waiting(self) -> bool:
        """Whether it has had no recording for lack of time, and may get one when others have paid off theirs."""
        return not self.charge.recordings and 0 < self._denied <= _PATIENCE_WITH_GUARDS

    def take_hooked_recording(self) -> bool:
        self._hooked_recordings -= 1
        return self._hooked_recordings >= 0

    def end_hooked_recordings(self) -> None:
        self._hooked_recordings = 0

    def take_refusal(self, costly: bool) -> bool:
        """Count a refused recording, and tell whether others are still worth trying."""
        self._refusals += 1
        # Two refusals establish a graph break. A model's parts must not go without for those.
        if self._refusals <= 2 and self._is_settling(self._in_a_row):
            self.charge.seconds -= self._latest_seconds
        return not costly and self._refusals < _MAX_REFUSALS

    @property
    def race(self) -> Race | None:
        """The race that is under way, if the calls of this dispatcher are the ones to run it."""
        race = self.account.race
        return race if race and race.parts_win is None and self._is_root and self._is_timed else None

    def ran_in_parts(self, any_natively: bool) -> None:
        self._fruitless = 0 if any_natively else self._fruitless + 1

    @property
    def parts_pay(self) -> bool:
        """Whether running a call in parts has lately run any of them natively, and has not proved slower."""
        return self._fruitless <= _PATIENCE and not self.account.parts_lost

    def variants_pay(self, one_ran: bool) -> bool:
        """Whether trying the variants still gains more than it costs, after a call in which `one_ran` in vain."""
        return self._denied <= (_PATIENCE if one_ran else _PATIENCE_WITH_GUARDS)
