"""The variants of one compiled callable: find the one that matches a call, build it and run it."""

import contextlib
import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch

from drypoint._errors import Category
from drypoint.capture.recording import Bound
from drypoint.execution.lacks import is_lack, warn
from drypoint.execution.native import RunFailed
from drypoint.host import internals, journal
from drypoint.host.calls import Diverged
from drypoint.host.internals import Modes
from drypoint.ir.plan import Check, CheckKind
from drypoint.jit.budget import Budget
from drypoint.jit.guards.machine import matcher
from drypoint.jit.log import Log
from drypoint.jit.turns import Contended, Exposed, Outdated
from drypoint.jit.variant import Variant
from drypoint.pytrace.refusals import Refusal
from drypoint.pytrace.sources import Guard, items

_CAPACITY = 32
_CONTENDED = Refusal(
    "reading and changing state that another thread changes during the call", category=Category.THREADS
)
_EXPOSED = Refusal(
    "updating a number or a container that another thread may use, beside large writes or a custom operator,",
    category=Category.THREADS,
    special_fix="update it outside the compiled call, or keep it in a tensor.",
)


class _Thread(threading.local):
    covered = False  # whether the call under way has just been recorded whole, compiled callables inside it included


thread = _Thread()
_USUAL = ((False, getattr, thread, "covered"), (False, internals.profiler_enabled))  # what a shortcut is for
_UNHOOKED = (*_USUAL, (None, internals.saving_hooks))


class Invocation(NamedTuple):
    """One call of a compiled callable."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def has_weights(self) -> bool:
        """Whether the function is a module with parameters or an optimizer, or a method of one."""
        owner: Any = self.function.__self__ if type(self.function) is MethodType else self.function
        if issubclass(type(owner), torch.nn.Module):
            with contextlib.suppress(AttributeError):  # from one whose `__init__` is still running
                return any(torch.nn.Module.named_parameters(owner))
        return issubclass(type(owner), torch.optim.Optimizer)


class Miss(NamedTuple):
    """The variant that came nearest to a call: the number of its `guard` that failed, or the `failure` of its run.

    It `is_exposed` if it matched, but cannot be run beside the threads that there are now.
    """

    variant: Variant
    guard: int = -1
    failure: RunFailed | None = None
    is_exposed: bool = False

    @property
    def is_for_eager(self) -> bool:
        """Whether another recording would not help: eager raises."""
        if self.failure is None:
            return False
        if self.failure.check:
            return self.failure.check.error
        return self.failure.error is not None and not isinstance(self.failure.error, Diverged)

    @property
    def quirk(self) -> Check | None:
        """The check that failed, if it is one by which a lowering gives way to torch."""
        check = self.failure.check if self.failure else None
        return check if check and check.kind is CheckKind.QUIRK else None

    @property
    def took_another_way(self) -> bool:
        """Whether tensors' values have steered the call off the variant's path."""
        return bool(self.failure and self.failure.check and self.failure.check.kind is CheckKind.STEERED)

    def describe(self, call: Invocation) -> str:
        if self.failure is None:
            return f"this no longer holds: {self.variant.guards[self.guard].failure(*call)}"
        if self.quirk:
            return f"an operator met {self.failure}"
        check = self.failure.check
        return f"{check.message}, and has changed    # {check.location}" if check else str(self.failure)


class Broken(NamedTuple):
    """Calls that are known to be refused. Without a `refusal`, they run eagerly and not in parts."""

    modes: Modes
    match: Callable[..., Any]
    refusal: Refusal | None


class Lacking(Exception):
    """A variant cannot be built, because the system lacks something. The argument is the error that shows it."""


class Cache:
    """The variants of a callable, the latest to run first, and the calls that are known to have none.

    Both are replaced and never changed, so that threads need no lock.
    """

    def __init__(self, log: Log, budget: Budget) -> None:
        self.variants: tuple[Variant, ...] = ()
        self._broken: tuple[Broken, ...] = ()
        self._log, self._budget = log, budget

    def clear(self) -> None:
        self.variants = self._broken = ()

    def put_first(self, variant: Variant) -> None:
        self.variants = (variant, *self._without(variant))[:_CAPACITY]

    def drop(self, variant: Variant) -> None:
        self.variants = self._without(variant)

    def _without(self, variant: Variant) -> tuple[Variant, ...]:
        return tuple(other for other in self.variants if other is not variant)

    def add_broken(self, modes: Modes, guards: list[Guard], refusal: Refusal | None) -> None:
        self._broken = (Broken(modes, matcher(guards, items([])), refusal), *self._broken)[:_CAPACITY]

    def find_broken(self, call: Invocation, modes: Modes) -> Broken | None:
        return next((broken for broken in self._broken if broken.modes == modes and broken.match(*call) == ()), None)

    def run(self, call: Invocation, modes: Modes, fullgraph: bool, tried: Miss | None) -> tuple[bool, Any]:
        """True and the result, or False and the nearest miss, if any. The variant of `tried` has been run already."""
        miss = tried
        if tried and tried.is_for_eager:
            return False, miss
        waiting = [*reversed(self.variants)]
        while waiting:
            variant = waiting.pop()
            if variant.modes != modes or (tried and variant is tried.variant):
                continue
            values = variant.match(*call)
            if type(values) is int:
                if miss is None or (miss.failure is None and values > miss.guard):
                    miss = Miss(variant, values)
                continue
            if not variant.native.is_built:
                if not self._budget.may_build(variant):
                    continue
                if not self._build(variant, values, fullgraph):
                    break
            variant.add_shortcut(_UNHOOKED if modes.grad or modes.hooked else _USUAL)
            overtaken = functools.partial(self._leave_to_python, variant, fullgraph)
            try:
                result = variant.complete(values, functools.partial(variant.match, *call), overtaken)
            except Outdated:
                waiting = [*reversed(self.variants)]
                continue
            except Contended:
                self._leave_to_python(variant, fullgraph)
                break
            except Exposed:
                self._note_threads(_EXPOSED, fullgraph)
                return False, Miss(variant, is_exposed=True)
            except RunFailed as failure:
                miss = Miss(variant, failure=failure)
                journal.restart()
                if miss.is_for_eager:
                    break
                continue
            except Exception:  # from the effects, as when a checkpoint has recomputed all that it needs
                self._count(variant)
                raise
            self._count(variant)
            if not modes.hooked and variant in self.variants[1:]:
                self.put_first(variant)
            return True, result
        return False, miss

    def _count(self, variant: Variant) -> None:
        variant.hits += 1
        self._budget.compiled_calls += 1
        self._budget.account.compiled_calls += 1

    def _build(self, variant: Variant, values: tuple[Any, ...], fullgraph: bool) -> bool:
        try:
            with self._budget.spending(variant.charge):
                variant.native.build(Bound.of(values).addresses)
        except Exception as error:
            if is_lack(error):
                raise Lacking(error) from None
            if fullgraph:
                raise
            self.drop(variant)
            self.add_broken(variant.modes, variant.guards, None)
            self._log.note(f"runs eagerly, because of a fault in the compiler: {error!r}")
            warn(f"running {self._log.name} eagerly, because of a fault in the compiler: {error!r}")
        return variant.native.is_built

    def _leave_to_python(self, variant: Variant, fullgraph: bool) -> None:
        """Another thread changes what the variant's calls read and change. Only Python sees that as eager does."""
        self.drop(variant)
        self.add_broken(variant.modes, variant.guards, None if fullgraph else _CONTENDED)
        self._note_threads(_CONTENDED, fullgraph)

    def _note_threads(self, refusal: Refusal, fullgraph: bool) -> None:
        if self._log.add_refusal(refusal) and fullgraph:
            warn(f"{self._log.name} runs in Python: {refusal.cause} cannot be recorded. Fix: {refusal.fix}")
