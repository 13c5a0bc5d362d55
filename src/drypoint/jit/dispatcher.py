"""Decide how each call of a compiled callable runs: on a variant that matches, in parts, or eagerly.

A call that matches no variant is recorded, which changes nothing, and then runs eagerly. So the recording is kept only
if eager accepts the call, and a state that never comes back, such as an optimizer's first step, is never compiled.
"""

import contextlib
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from drypoint._errors import CaptureError, Category
from drypoint.capture.recording import Options, Recording, Refusal, Refused, SeenSizes, record
from drypoint.capture.rules.cached_calls import is_about_a_cache
from drypoint.codegen import host_target
from drypoint.execution.lacks import described, is_lack, warn, warn_once
from drypoint.execution.native import RunFailed
from drypoint.host import internals, journal
from drypoint.host.calls import has_custom_calls
from drypoint.host.internals import Modes
from drypoint.ir import control
from drypoint.jit.budget import Budget
from drypoint.jit.cache import Cache, Invocation, Lacking, Miss, thread
from drypoint.jit.graph_breaks import Family
from drypoint.jit.log import Log
from drypoint.jit.resume import in_python
from drypoint.jit.transformed import Transformed
from drypoint.jit.variant import Variant
from drypoint.pytrace import bytecode
from drypoint.pytrace.refusals import SourceLine
from drypoint.system import collector, forks, interrupts, libraries

_SETTING_UP = (Category.LOCK, Category.LAZY_MODULE, Category.CACHE)  # a graph break only if they come again
_UNSETTLED = "Calls that match no recording run in Python. What they call is compiled only while that pays."
_SETTLE = "keep that value the same between calls, pass it as a tensor, or move its use out of the compiled call."

_dispatchers: weakref.WeakSet["Dispatcher"] = weakref.WeakSet()


class State(enum.Enum):
    """What a dispatcher does with a call that matches none of its variants."""

    RECORDING = enum.auto()  # it records the call
    UNSETTLED = enum.auto()  # it runs the call in parts, until its budget allows a recording again
    BROKEN = enum.auto()  # it runs the call in parts, since recordings keep being refused
    IDLE = enum.auto()  # nothing is to be gained any more, so every call goes straight to eager


_IDLE = State.IDLE  # every call reads it, and a global is found sooner than a member


def reset() -> None:
    for dispatcher in list(_dispatchers):
        if dispatcher._root is None:  # the others go with their family
            dispatcher.reset()


@forks.in_child
def _after_fork() -> None:
    for dispatcher in list(_dispatchers):
        for variant in dispatcher.variants:
            variant.shortcut = None  # it would ask for the parent's threads


class Dispatcher:
    """It runs the calls of one compiled callable, or of one part of a call that has a graph break.

    The function is passed to each call and not kept, so methods of many objects can share one dispatcher.
    """

    runs_at_once = False  # whether a new recording is run in place of the eager call

    def __init__(self, name: str, options: Options, family: Family | None = None) -> None:
        self.name, self.options = name, options
        self._root = family and weakref.proxy(family)
        self.reset()
        _dispatchers.add(self)

    def reset(self) -> None:
        self.state = State.RECORDING
        self.family: Family = self._root or self._new_family()
        self._history = SeenSizes()
        self.log, self.budget = Log(self.name), Budget(self._history, self.family.account, is_root=self._root is None)
        self._cache = Cache(self.log, self.budget)
        self._derived: list[Dispatcher] = []  # of the functions that transforms of `torch.func` have made of it
        new_derived = functools.partial(_add_derived, self._derived, self.name, self.options)
        self._transformed = Transformed(self.log, new_derived)
        self._excused: set[tuple[str, SourceLine]] = set()  # the sites of refusals that were taken for setting up
        try:
            if not bytecode.SUPPORTED:
                raise libraries.LoadError(f"this Python ({sys.implementation.cache_tag}) is not one that it knows")
            libraries.require_support()
            self.target = host_target()
        except Exception as error:
            self._give_up(error)

    def _new_family(self) -> Family:
        options = self.options  # and not `self`, which would make a cycle
        return Family(lambda name, family: Dispatcher(name, options, family))

    @property
    def children(self) -> list["Dispatcher"]:
        """The dispatchers of what its broken calls have called, and of its calls under transforms."""
        return [] if self._root else [*self.family.children, *self._derived]

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self._cache.variants

    @property
    def is_idle(self) -> bool:
        return self.state is _IDLE

    def expect_tokens(self) -> None:
        """Its calls come from a method, such as `generate`, whose sequences will have many lengths."""
        self._history.expects_tokens = True

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variants, tried = self._cache.variants, None
        if variants and (shortcut := (latest := variants[0]).shortcut):
            try:
                outcome = shortcut(function, args, kwargs)
            except RunFailed as failure:
                outcome, tried = 0, Miss(latest, failure=failure.with_traceback(None))
            if type(outcome) is tuple:
                budget = self.budget
                latest.hits += 1
                budget.compiled_calls += 1
                budget.account.compiled_calls += 1
                return outcome[0]
            if outcome < 0:
                tried = Miss(latest, failure=latest.native.failure(-outcome))
        if self.state is _IDLE or (thread.covered and not internals.saving_hooks()):
            return function(*args, **kwargs)
        call = Invocation(function, args, kwargs)
        log = (tried and tried.failure and tried.failure.journal) or journal.Journal()
        if not internals.profiler_enabled():
            return journal.under(log, self._call, call, tried)
        with torch.profiler.record_function(f"drypoint::{self.name}"):
            return journal.under(log, self._call, call, tried)

    def _call(self, call: Invocation, tried: Miss | None) -> Any:
        try:
            modes = self._modes()
        except Exception as error:
            self._give_up(error)
            return in_python(*call)
        if modes.hooked:
            return self._under_saving_hooks(call, modes)
        if modes.intercepted and self._serves_transforms(modes):
            return self._transformed.run(call, modes)
        done, outcome = self._try_variants(call, modes, tried)
        if done:
            return outcome
        with contextlib.nullcontext() if self._root else self.budget.account.earning():
            return self._missed(call, modes, outcome)

    def _modes(self) -> Modes:
        return internals.modes()

    def _serves_transforms(self, modes: Modes) -> bool:
        """Whether the call is under transforms of `torch.func`, and under nothing else that keeps it in eager."""
        is_plain = not (modes.autocast or self._root or self.options.precision)
        return is_plain and internals.are_transforms_active() and internals.only_transforms_intercept()

    def _try_variants(self, call: Invocation, modes: Modes, tried: Miss | None = None) -> tuple[bool, Any]:
        try:
            return self._cache.run(call, modes, self.options.fullgraph, tried)
        except Lacking as lack:
            self._give_up(*lack.args)
            return False, None

    def _under_saving_hooks(self, call: Invocation, modes: Modes) -> Any:
        """A checkpoint makes this call again in its backward pass, and the same tensors must be saved both times.

        So the oldest variant that fits is run, a new one at once, and no more are made once a call has run eagerly.
        """
        done, outcome = self._try_variants(call, modes)
        if not (done or self._root or modes.intercepted) and self.budget.take_hooked_recording():
            self.log.reasons.append(self._reason(call, modes, outcome))
            recording = self._record(call)
            if isinstance(recording, Recording):
                self._cache.variants += (self._new_variant(recording, modes),)
                done, outcome = self._try_variants(call, modes)
            elif recording and recording.error is None:
                self._require_whole(recording.refusal)
                self.log.add_refusal(recording.refusal)
        if done:
            return outcome
        self.budget.end_hooked_recordings()
        fix = "compile the code that sets them too."
        self.log.note("ran eagerly under a checkpoint or other saved-tensor hooks", fix)
        return in_python(*call)

    def _missed(self, call: Invocation, modes: Modes, miss: Miss | None) -> Any:
        """Run a call that no variant has completed, as the state says."""
        if miss and miss.is_exposed:
            return in_python(*call) if self.options.fullgraph else self._in_parts(call)
        if self._needs_eager(modes, miss) or self.is_idle:
            return in_python(*call)
        if miss and miss.quirk:
            self._history.quirks.add(miss.quirk.message)  # the next recording leaves that operator to torch
            self._cache.drop(miss.variant)
        if miss and miss.took_another_way:
            self._history.note_other_way(miss.variant.decisions)
        if miss and not miss.failure:
            self._history.note_failed_guard(miss.variant.guards[miss.guard])
        if self.state is State.BROKEN:
            return self._in_parts(call, self.log.refusals[-1].stack)
        if broken := self._cache.find_broken(call, modes):
            return self._in_parts(call, broken.refusal.stack) if broken.refusal else in_python(*call)
        # What a call raises, and how precisely it computes, must not depend on a clock.
        if not self.budget.take_recording(call.has_weights, is_timed=not (self.options.fullgraph or self.runs_at_once)):
            self._become_unsettled(call, modes, miss)
            return self._in_parts(call)
        self.state = State.RECORDING
        return self._record_and_run(call, modes, self._reason(call, modes, miss))

    def _needs_eager(self, modes: Modes, miss: Miss | None) -> bool:
        """Whether no recording could serve this one call. The log then says why."""
        if modes.intercepted:
            self.log.note("ran eagerly under a torch mode, a tracer or a function transform")
        elif miss and miss.is_for_eager:
            self.log.note(f"ran again in eager, because native code stopped: {miss.failure}")
        elif miss and not miss.failure and is_about_a_cache(miss.variant.guards[miss.guard]):
            self.log.note("ran in eager to fill the cache of a function", "give that cache room for all its results.")
        else:
            return False
        return True

    def _reason(self, call: Invocation, modes: Modes, miss: Miss | None) -> str:
        """Why this call needs a recording."""
        if miss:
            return miss.describe(call)
        if any(variant.modes == modes and not variant.native.is_built for variant in self.variants):
            return "no time is left to generate code for a path that tensors' values chose"
        if self.variants:
            return "grad mode, autocast or the default dtype is new"
        return "the last one met a graph break" if self.log.refusals else "no earlier recording was kept"

    # Recording

    def _record(self, call: Invocation, is_late: Callable[[], bool] = lambda: False) -> Recording | Refused | None:
        """None if the system lacks something."""
        try:
            return record(*call, self.name, self.options, self._history, is_late)
        except Exception as error:
            self._give_up(error)
            return None

    def _record_and_run(self, call: Invocation, modes: Modes, reason: str) -> Any:
        with self.budget.recording():
            outcome = self._record(call, self.budget.deadline())
        if outcome is None:
            return in_python(*call)
        if isinstance(outcome, Refused):
            return self._run_refused(call, modes, outcome, reason)
        self.log.reasons.append(reason)
        if self.runs_at_once or has_custom_calls(outcome.graph.nodes) or not modes.keeps_subnormals:
            # From the first call on, custom operators are held to what they declare, and all threads flush alike.
            self._keep(outcome, modes)
            self.budget.charge.first_runs += 1
            journal.restart()
            done, result = self._try_variants(call, modes)
            return result if done else in_python(*call)
        covered, thread.covered = thread.covered, True
        try:
            result = in_python(*call)
        finally:
            thread.covered = covered
        self._keep(outcome, modes)
        return result

    @collector.paused()
    @interrupts.deferred()
    def _keep(self, recording: Recording, modes: Modes) -> None:
        for place, obstacle in self._history.unrolled.items():
            self.log.note(f"unrolls the loop at {place}, because of {obstacle}")
        if self._root and not (recording.layers or any(node.op is control.call for node in recording.graph.nodes)):
            self._idle_if_empty()  # plain Python is faster than its guards
        else:
            self._cache.put_first(self._new_variant(recording, modes))

    def _new_variant(self, recording: Recording, modes: Modes) -> Variant:
        with self.budget.spending(self.budget.charge):
            variant = Variant(recording, modes, self.target)
        self.budget.charge.add(variant)
        return variant

    # Graph breaks

    def _run_refused(self, call: Invocation, modes: Modes, refused: Refused, reason: str) -> Any:
        refusal = refused.refusal
        if refused.error is not None:
            try:
                result = in_python(*call)  # it raises, unless the error was the recording's alone
            except Exception:
                if not refused.checked:
                    self._cache.add_broken(modes, refused.guards, None)
                raise
            if is_lack(refused.error):
                self._give_up(refused.error)
                return result
        elif refusal.category in _SETTING_UP and refusal.site not in self._excused:
            self._excused.add(refusal.site)
            self.log.reasons.append(reason)
            return in_python(*call)
        self._require_whole(refusal)
        self.log.reasons.append(reason)
        # Once may be a first-time initialisation. Twice, and such calls are not recorded again.
        if not self.log.add_refusal(refusal) and not refused.checked:
            self._cache.add_broken(modes, refused.guards, refusal)
        if not self.budget.take_refusal(refused.costly):
            self.state = State.BROKEN
        return result if refused.error is not None else self._in_parts(call, refusal.stack)

    def _require_whole(self, refusal: Refusal) -> None:
        if self.options.fullgraph:
            problem = f"{refusal.cause} cannot be recorded"
            hint = f"{refusal.fix} Without fullgraph=True, this part runs in Python."
            raise CaptureError(refusal.category, problem, *refusal.place, hint)

    def _in_parts(self, call: Invocation, broken: tuple[CodeType, ...] = ()) -> Any:
        """Run the call as Python, and compile what it calls, except for the `broken` code."""
        if journal.is_in_use():
            return in_python(*call)
        if not self.budget.parts_pay:
            if self.budget.account.parts_lost and not self._root:
                self.log.note("runs as plain Python, because it does not settle and is no faster in parts", _SETTLE)
            self._idle_if_empty()
            return in_python(*call)
        account, race = self.budget.account, self.budget.race
        before = account.compiled_calls
        with race.turn(account.clock) if race else contextlib.nullcontext():
            if race and race.is_plains_turn:
                return in_python(*call)
            result = journal.under(None, self.family.run, *call, broken)
        self.budget.ran_in_parts(account.compiled_calls > before)
        return result

    # Giving up

    def _become_unsettled(self, call: Invocation, modes: Modes, miss: Miss | None) -> None:
        if self.options.fullgraph or (self.log.reasons and not self.family.warned):
            times = "once" if len(self.log.reasons) == 1 else f"{len(self.log.reasons)} times"
            problem = f"was recorded {times}, and now {self._reason(call, modes, miss)}"
            if self.options.fullgraph:
                raise CaptureError(Category.TOO_MANY_RECORDINGS, f"{self.name} {problem}", hint=_SETTLE)
            self.log.note(f"is not recorded any more: it {problem}", _SETTLE)
            self.family.warned = True
            self.budget.account.start_race()
            warn(f"{self.name} {problem}\n{_UNSETTLED}")
        self.state = State.UNSETTLED
        if not self.budget.variants_pay(one_ran=bool(miss and miss.failure)):
            self._cache.clear()

    def _idle_if_empty(self) -> None:
        if not (self.variants or self.budget.is_waiting):
            self.state = State.IDLE

    def _give_up(self, error: Exception) -> None:
        """Run eagerly from now on, if `error` shows that this system lacks something. Any other is raised."""
        if not is_lack(error):
            raise error
        self.log.note(f"runs eagerly, because {described(error)}")
        self._cache.clear()
        self.state = State.IDLE
        warn_once(error)


class _Derived(Dispatcher):
    """The dispatcher of a function that transforms have made of a recording. Eager has accepted that one already."""

    runs_at_once = True

    def _modes(self) -> Modes:
        """A `jvp` that has been set aside still has its level of dual tensors open, but none of those gets here."""
        return internals.modes()._replace(intercepted=False)


def _add_derived(known: list[Dispatcher], name: str, options: Options) -> Dispatcher:
    known.append(
        new := _Derived(f"{name} under torch.func", Options(dynamic=False if options.dynamic is False else None))
    )
    return new
