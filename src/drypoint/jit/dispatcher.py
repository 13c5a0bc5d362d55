"""Decide how each call of a compiled callable runs: on a variant that matches, in parts, or eagerly.

A call that matches no variant is recorded, which changes nothing, and then runs eagerly. So the recording is kept only
if eager accepts the call, and a state that never comes back, such as an optimizer's first step, is never compiled.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from drypoint import _collector, _interrupts
from drypoint._errors import CaptureError, Category
from drypoint.capture.recording import Options, Recording, Refusal, Refused, SeenSizes, record
from drypoint.capture.rules.cached_calls import is_about_a_cache
from drypoint.codegen import host_target
from drypoint.execution.lacks import described, is_lack, warn, warn_once
from drypoint.execution.native import RunFailed
from drypoint.host import internals, journal
from drypoint.host.calls import Diverged, has_custom_calls
from drypoint.ir import control
from drypoint.ir.plan import CheckKind
from drypoint.jit.budget import MAX_RECORDINGS, PATIENCE, Allowance
from drypoint.jit.graph_breaks import Family
from drypoint.jit.guards.machine import matcher
from drypoint.jit.resume import in_python
from drypoint.jit.turns import Contended, Outdated
from drypoint.jit.variant import Variant
from drypoint.pytrace import bytecode
from drypoint.pytrace.sources import Guard, items
from drypoint.runtime.native import elf

_MAX_VARIANTS = 32
_SETTING_UP = (Category.LOCK, Category.LAZY_MODULE, Category.CACHE)  # a graph break only if they come again
_MAX_REFUSALS = 6  # after that, any call that matches no variant runs in parts
_SETTLE = "keep that value the same between calls, pass it as a tensor, or move its use out of the compiled call."
_CONTENDED = "reading and changing state that another thread changes during the call"
_Kwargs = dict[str, Any]
_Miss = tuple[Variant, int | RunFailed] | None  # the variant that came nearest, and its guard or check that failed

_dispatchers: weakref.WeakSet["Dispatcher"] = weakref.WeakSet()


class _Thread(threading.local):
    covered = False  # whether the call under way has just been recorded whole, compiled callables inside it included


_thread = _Thread()
_USUAL = ((False, getattr, _thread, "covered"), (False, internals.profiler_enabled))  # what a shortcut is for
_UNHOOKED = ((None, internals.saving_hooks),)
_HOOKED = "under saved-tensor hooks"  # leads the modes of the variants for such calls


def reset() -> None:
    for dispatcher in list(_dispatchers):
        if dispatcher._root is None:  # the others go with their family
            dispatcher.reset()


def _after_fork() -> None:
    for dispatcher in list(_dispatchers):
        for variant in dispatcher.variants:
            variant.shortcut = None  # it would ask for the parent's threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Broken(NamedTuple):
    """Calls that are known to be refused. Without a `refusal`, they run eagerly and not in parts."""

    modes: tuple[Any, ...]
    match: Callable[..., Any]
    refusal: Refusal | None


class Dispatcher:
    """The function is passed to each call and not kept, so methods of many objects can share one dispatcher."""

    runs_at_once = False  # whether a new recording is run in place of the eager call

    def __init__(self, name: str, options: Options, family: Family | None = None) -> None:
        self.name, self.options = name, options
        self._root = family and weakref.proxy(family)
        self.reset()
        _dispatchers.add(self)

    def reset(self) -> None:
        self.variants: tuple[Variant, ...] = ()  # replaced, never changed, so that threads need no lock
        self.refusals: list[Refusal] = []
        self.reasons: list[str] = []  # why each recording was made
        self.notes: dict[str, str] = {}  # what else `explain` should say, after this one's name, and the fix
        self.compiled_calls = 0
        self.is_idle = False  # whether nothing is to be gained any more, so that calls go straight to eager
        self.family: Family = self._root or self._new_family()
        self._excused: set[tuple[Any, ...]] = set()
        self._history = SeenSizes()
        self._allowance = Allowance(self._history)
        self._broken: tuple[_Broken, ...] = ()
        self._refused = self._fruitless = self._hooked_recordings = 0
        try:
            if not bytecode.SUPPORTED:
                raise elf.LoadError(f"this Python ({sys.implementation.cache_tag}) is not one that it knows")
            elf.require_support()
            self.target = host_target()
        except Exception as error:
            self._give_up(error)

    def _new_family(self) -> Family:
        options = self.options  # and not `self`, which would make a cycle
        return Family(lambda name, family: Dispatcher(name, options, family))

    @property
    def children(self) -> list["Dispatcher"]:
        """Those of what its broken calls have called."""
        return [] if self._root else self.family.children

    def note(self, text: str, fix: str = "") -> None:
        if len(self.notes) < _MAX_VARIANTS:
            self.notes[text] = fix

    def _give_up(self, error: Exception) -> None:
        """Run eagerly from now on, if `error` shows that this system lacks something. Any other is raised."""
        if not is_lack(error):
            raise error
        self.note(f"runs eagerly, because {described(error)}")
        self.variants, self.is_idle = (), True
        warn_once(error)

    def _modes(self) -> tuple[Any, ...]:
        """Where torch cannot tell them, they are given as those of an intercepted call, which runs eagerly."""
        try:
            return internals.modes()
        except Exception as error:
            self._give_up(error)
            return (True,)

    def _record(self, function: Any, args: Any, kwargs: _Kwargs) -> Recording | Refused | None:
        try:
            return record(function, args, kwargs, self.name, self.options, self._history)
        except Exception as error:
            self._give_up(error)
            return None

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        variants, failed = self.variants, None
        if variants and (shortcut := variants[0].shortcut):
            outcome = shortcut(function, args, kwargs)
            if type(outcome) is tuple:
                variants[0].hits += 1
                self.compiled_calls += 1
                self.family.compiled_calls += 1
                return outcome[0]
            if outcome < 0:
                failed = variants[0], variants[0].native.failure(-outcome)
        if internals.saving_hooks() and not self.is_idle:
            return journal.under(journal.Journal(), self._under_saving_hooks, function, args, kwargs)
        if self.is_idle or _thread.covered:
            return function(*args, **kwargs)
        if not internals.profiler_enabled():
            return journal.under(journal.Journal(), self._call, failed, function, args, kwargs)
        with torch.profiler.record_function(f"drypoint::{self.name}"):
            return journal.under(journal.Journal(), self._call, failed, function, args, kwargs)

    def _call(self, failed: _Miss, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        modes = self._modes()
        done, outcome = self._try_variants(failed, modes, function, args, kwargs)
        return outcome if done else self._missed(modes, outcome, function, args, kwargs)

    def _under_saving_hooks(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        """A checkpoint makes this call again in its backward pass, and the same tensors must be saved both times.

        So the oldest variant that fits is run, a new one at once, and no more are made once a call has run eagerly.
        """
        modes = (_HOOKED, *self._modes())
        done, outcome = self._try_variants(None, modes, function, args, kwargs)
        if not (done or self._root or modes[-1]) and self._hooked_recordings < MAX_RECORDINGS:
            self._hooked_recordings += 1
            self.reasons.append(self._reason(outcome, function, args, kwargs))
            recording = self._record(function, args, kwargs)
            if isinstance(recording, Recording):
                self.variants += (Variant(recording, modes, self.target),)
                done, outcome = self._try_variants(None, modes, function, args, kwargs)
            elif recording and recording.error is None:
                self._require_whole(recording.refusal)
                self.refusals.append(recording.refusal)
        if done:
            return outcome
        self._hooked_recordings = MAX_RECORDINGS
        self.note("ran eagerly under a checkpoint or other saved-tensor hooks", "compile the code that sets them too.")
        return in_python(function, args, kwargs)

    def _try_variants(self, failed: _Miss, modes: Any, function: Any, args: Any, kwargs: _Kwargs) -> tuple[bool, Any]:
        """True and the result, or False and the nearest miss. `failed` is a variant that has been run already."""
        miss = failed
        if failed and isinstance(failed[1], RunFailed) and _is_for_eager(failed[1]):
            return False, miss
        waiting = [*reversed(self.variants)]
        while waiting:
            variant = waiting.pop()
            if variant.modes != modes or (failed and variant is failed[0]):
                continue
            values = variant.match(function, args, kwargs)
            if type(values) is int:
                if miss is None or (type(miss[1]) is int and values > miss[1]):
                    miss = variant, values
                continue
            if not variant.native.is_built and not self._build(variant, values[0]):
                break
            variant.add_shortcut(_USUAL + _UNHOOKED * (torch.is_grad_enabled() or modes[0] is _HOOKED))
            match = functools.partial(variant.match, function, args, kwargs)
            try:
                result = variant.complete(values, match, functools.partial(self._leave_to_python, variant, True))
            except Outdated:
                waiting = [*reversed(self.variants)]
                continue
            except Contended:
                self._leave_to_python(variant, self.options.fullgraph)
                break
            except RunFailed as failure:
                miss = variant, failure
                journal.restart()
                if _is_for_eager(failure):
                    break
                continue
            except Exception:  # from the effects, as when a checkpoint has recomputed all that it needs
                self._count(variant)
                raise
            self._count(variant)
            if variant in self.variants[1:] and modes[0] is not _HOOKED:
                self._put_first(variant)
            return True, result
        return False, miss

    def _count(self, variant: Variant) -> None:
        variant.hits += 1
        self.compiled_calls += 1
        self.family.compiled_calls += 1

    def _leave_to_python(self, variant: Variant, warns: bool) -> None:
        """Another thread changes what the variant's calls read and change. Only Python sees that as eager does."""
        refusal = Refusal(_CONTENDED, "", 0, Category.THREADS)
        self.variants = self._without(variant)
        self._remember(variant.modes, variant.guards, None if self.options.fullgraph else refusal)
        if refusal not in self.refusals:
            self.refusals.append(refusal)
            if warns:
                warn(f"{self.name} runs in Python from here on: it is {_CONTENDED}. Fix: {refusal.fix}")

    def _missed(self, modes: tuple[Any, ...], miss: _Miss, function: Any, args: Any, kwargs: _Kwargs) -> Any:
        intercepted = modes[-1]
        if intercepted:
            self.note("ran eagerly under a torch mode, a tracer or a function transform")
        elif failed := miss and isinstance(miss[1], RunFailed) and _is_for_eager(miss[1]) and miss[1]:
            self.note(f"ran again in eager, because native code stopped: {failed}")
        elif miss and isinstance(miss[1], int) and is_about_a_cache(miss[0].guards[miss[1]]):
            self.note("ran in eager to fill the cache of a function", "give that cache room for all its results.")
            return in_python(function, args, kwargs)
        if intercepted or failed or self.is_idle:
            return in_python(function, args, kwargs)
        if miss and isinstance(miss[1], RunFailed) and (check := miss[1].check) and check.kind is CheckKind.QUIRK:
            self._history.quirks.add(check.message)  # the next recording leaves that operator to torch
            self.variants = self._without(miss[0])
        if self._refused >= _MAX_REFUSALS and self.refusals:
            return self._in_parts(self.refusals[-1], function, args, kwargs)
        for broken in self._broken:
            if broken.modes == modes and broken.match(function, args, kwargs) == ():
                return self._in_parts(broken.refusal, function, args, kwargs)
        if not self._allowance.take(self.compiled_calls):
            return self._unsettled(miss, function, args, kwargs)
        reason = self._reason(miss, function, args, kwargs)
        if (outcome := self._record(function, args, kwargs)) is None:
            return in_python(function, args, kwargs)
        if isinstance(outcome, Refused):
            return self._refuse(outcome, reason, modes, function, args, kwargs)
        self.reasons.append(reason)
        if self.runs_at_once or has_custom_calls(outcome.graph.nodes):
            return self._run_at_once(outcome, modes, function, args, kwargs)
        covered, _thread.covered = _thread.covered, True
        try:
            result = in_python(function, args, kwargs)
        finally:
            _thread.covered = covered
        self._keep(outcome, modes)
        return result

    def _run_at_once(self, recording: Recording, modes: Any, function: Any, args: Any, kwargs: _Kwargs) -> Any:
        """So that custom operators are held to what they declare from the first call on."""
        self._keep(recording, modes)
        journal.restart()
        done, result = self._try_variants(None, modes, function, args, kwargs)
        return result if done else in_python(function, args, kwargs)

    @_collector.paused()
    @_interrupts.deferred()
    def _keep(self, recording: Recording, modes: tuple[Any, ...]) -> None:
        if self._root and not (recording.layers or any(node.op is control.call for node in recording.graph.nodes)):
            self.is_idle = not self.variants  # plain Python is faster than its guards
            return
        self._put_first(Variant(recording, modes, self.target))

    def _put_first(self, variant: Variant) -> None:
        self.variants = (variant, *self._without(variant))[:_MAX_VARIANTS]

    def _without(self, variant: Variant) -> tuple[Variant, ...]:
        return tuple(other for other in self.variants if other is not variant)

    def _remember(self, modes: tuple[Any, ...], guards: list[Guard], refusal: Refusal | None) -> None:
        self._broken = (_Broken(modes, matcher(guards, items([])), refusal), *self._broken)[:_MAX_VARIANTS]

    def _refuse(self, refused: Refused, reason: str, modes: Any, function: Any, args: Any, kwargs: _Kwargs) -> Any:
        refusal = refused.refusal
        if refused.error is not None:
            try:
                result = in_python(function, args, kwargs)  # it raises, unless the error was the recording's alone
            except Exception:
                if not refused.checked:
                    self._remember(modes, refused.guards, None)
                raise
            if is_lack(refused.error):
                self._give_up(refused.error)
                return result
        elif refusal.category in _SETTING_UP and refusal.site not in self._excused:
            self._excused.add(refusal.site)
            self.reasons.append(reason)
            return in_python(function, args, kwargs)
        self._require_whole(refusal)
        self.reasons.append(reason)
        self._refused += _MAX_REFUSALS if refused.costly else 1
        # Once may be a first-time initialisation. Twice, and such calls are not recorded again.
        if not any(earlier.site == refusal.site for earlier in self.refusals):
            self.refusals.append(refusal)
        elif not refused.checked:
            self._remember(modes, refused.guards, refusal)
        return result if refused.error is not None else self._in_parts(refusal, function, args, kwargs)

    def _require_whole(self, refusal: Refusal) -> None:
        if self.options.fullgraph:
            hint = f"{refusal.fix} Without fullgraph=True, this part runs in Python."
            raise CaptureError(
                refusal.category, f"{refusal.cause} cannot be recorded", refusal.file, refusal.line, hint
            )

    def _in_parts(self, refusal: Refusal | None, function: Any, args: Any, kwargs: _Kwargs) -> Any:
        if journal.is_in_use():
            return in_python(function, args, kwargs)
        if refusal is None or self._fruitless > PATIENCE:
            self.is_idle = not self.variants and refusal is not None
            return in_python(function, args, kwargs)
        before = self.family.compiled_calls
        result = journal.under(None, self.family.run, function, args, kwargs, refusal.stack)
        self._fruitless = 0 if self.family.compiled_calls > before else self._fruitless + 1
        return result

    def _unsettled(self, miss: _Miss, function: Any, args: Any, kwargs: _Kwargs) -> Any:
        if self.options.fullgraph or not self.family.warned:
            cause = f"{self.name} was recorded {len(self.reasons)} times, and now "
            cause += self._reason(miss, function, args, kwargs)
            if self.options.fullgraph:
                raise CaptureError(Category.TOO_MANY_RECORDINGS, cause, hint=_SETTLE)
            self.note("is not recorded any more: it" + cause.removeprefix(self.name), _SETTLE)
            self.family.warned = True
            warn(f"{cause}\nCalls that match no recording run in Python from here on.")
        if self._allowance.is_wasteful:
            self.variants = self._broken = ()
        return self._in_parts(Refusal("", "", 0), function, args, kwargs)

    def _reason(self, miss: _Miss, function: Any, args: Any, kwargs: _Kwargs) -> str:
        if miss is None:
            dropped = "the last one met a graph break" if self.refusals else "no earlier recording was kept"
            return "grad mode, autocast or the default dtype is new" if self.variants else dropped
        variant, cause = miss
        if isinstance(cause, int):
            return f"this no longer holds: {variant.guards[cause].failure(function, args, kwargs)}"
        if cause.check and cause.check.kind is CheckKind.QUIRK:
            return f"an operator met {cause.check.message}    # {cause.check.location}"
        return f"{cause.check.message}, and has changed    # {cause.check.location}" if cause.check else str(cause)

    def _build(self, variant: Variant, addresses: tuple[int, ...]) -> bool:
        try:
            variant.native.build(addresses)
        except Exception as error:
            if is_lack(error):
                self._give_up(error)
                return False
            if self.options.fullgraph:
                raise
            self.variants = self._without(variant)
            self._remember(variant.modes, variant.guards, None)
            self.note(f"runs eagerly, because of a fault in the compiler: {error!r}")
            warn(f"running {self.name} eagerly, because of a fault in the compiler: {error!r}")
        return variant.native.is_built


def _is_for_eager(failure: RunFailed) -> bool:
    """Whether another recording would not help: eager raises."""
    if failure.check:
        return failure.check.error
    return failure.error is not None and not isinstance(failure.error, Diverged)
