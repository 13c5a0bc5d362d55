"""Decide how each call of a compiled callable runs: on a variant that matches, recorded, or eagerly."""

import sys
import warnings
from typing import Any

import torch

from drypoint._errors import CaptureError
from drypoint.capture import torch_internals
from drypoint.capture.python import bytecode
from drypoint.capture.python.sources import compile_guards, items
from drypoint.capture.recording import Recording, Refusal, Refused, record
from drypoint.codegen import host_target
from drypoint.jit.variant import Variant
from drypoint.runtime import elf

MAX_RECORDINGS = 16
_MISS_ALLOWANCE = 8  # a variant is dropped when this many more runs have been abandoned than have finished
_Kwargs = dict[str, Any]

_warned: set[str] = set()  # of what stops all compilation in this process


def _warn(message: str) -> None:
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("drypoint."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"drypoint: {message}", RuntimeWarning, stacklevel=level)


class Dispatcher:
    """The function is passed to each call and not kept, so methods of many objects can share one dispatcher."""

    def __init__(self, name: str, fullgraph: bool, freeze: bool) -> None:
        self.name, self.fullgraph, self.freeze = name, fullgraph, freeze
        self.target = host_target()
        self.variants: tuple[Variant, ...] = ()  # replaced, never changed, so that threads need no lock
        self.refusals: list[Refusal] = []
        self.reasons: list[str] = []  # why each recording was made
        self.compiled_calls = 0
        self._eager: tuple[tuple[tuple[Any, ...], Any], ...] = ()  # modes and guards of calls known to be refused
        self._recording = True
        try:
            if not bytecode.SUPPORTED:
                raise elf.LoadError(f"this Python ({sys.implementation.cache_tag}) is not one that it knows")
            elf.require_support()
        except elf.LoadError as error:
            self._unavailable(error)

    def _unavailable(self, error: elf.LoadError) -> None:
        self.variants, self._recording = (), False
        if str(error) not in _warned:
            _warned.add(str(error))
            _warn(f"running eagerly, because {error}")

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        if not torch_internals.profiler_enabled():
            return self._call(function, args, kwargs)
        with torch.profiler.record_function(f"drypoint::{self.name}"):
            return self._call(function, args, kwargs)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        modes = torch_internals.modes()
        miss: Any = None  # the first variant tried, and the guard (from 0) or the check (from -1) that failed
        for variant in self.variants:
            if variant.modes != modes:
                continue
            values = variant.match(function, args, kwargs)
            if type(values) is int:
                miss = miss or (variant, values)
                continue
            executable = variant.executable or self._build(variant, values[0])
            if executable is None:
                return function(*args, **kwargs)
            outputs = variant.allocate()
            status = variant.run(executable, values[0], outputs)
            if not status:
                variant.hits += 1
                self.compiled_calls += 1
                if variant is not self.variants[0]:
                    self._put_first(variant)
                return variant.finish(values, outputs)
            if status > 0 and executable.plan.checks[status - 1].error:
                return function(*args, **kwargs)  # raises
            miss = (variant, -status if status > 0 else None)
            variant.misses += 1
            if variant.misses > variant.hits + _MISS_ALLOWANCE and not self._recording:
                self.variants = tuple(other for other in self.variants if other is not variant)
        intercepted = modes[-1]
        if intercepted or any(m == modes and match(function, args, kwargs) == () for m, match in self._eager):
            return function(*args, **kwargs)
        if self._recording and len(self.reasons) >= MAX_RECORDINGS:
            self._give_up(f"{self.name} was recorded {MAX_RECORDINGS} times, and now {self._reason(miss)}")
        return self._record(function, args, kwargs, modes, miss) if self._recording else function(*args, **kwargs)

    def _put_first(self, variant: Variant) -> None:
        self.variants = (variant, *(other for other in self.variants if other is not variant))

    def _give_up(self, cause: str) -> None:
        if self.fullgraph:
            raise CaptureError(
                "too-many-recordings", cause, hint="keep sizes and Python values the same between calls."
            )
        self._recording = False
        _warn(f"{cause}. Calls that match no recording run eagerly from here on.")

    def _reason(self, miss: Any) -> str:
        if miss is None:
            return "grad mode, autocast or the default dtype is new" if self.variants else "there was no recording"
        variant, number = miss
        if number is None:
            return "an op left to torch gave another size or value"
        if number >= 0:
            return f"this no longer holds: {variant.guards[number]}"
        check = variant.executable.plan.checks[-number - 1]
        return f"{check.message}, and has changed    # {check.location}"

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs, modes: tuple[Any, ...], miss: Any) -> Any:
        result, recording = record(function, args, kwargs, self.name, self.freeze)
        self.reasons.append(self._reason(miss))
        if isinstance(recording, Recording):
            self._put_first(Variant(recording, modes, self.target))
        else:
            self._refuse(recording, modes)
        return result

    def _refuse(self, refused: Refused, modes: tuple[Any, ...]) -> None:
        cause, file, line, _ = refused.refusal
        if self.fullgraph:
            self.reasons.pop()
            hint = "move it out of the compiled call, or drop fullgraph=True to run this call eagerly."
            raise CaptureError("unsupported", f"{cause} cannot be recorded", file, line, hint)
        # Once may be a first-time initialisation. Twice, and such calls go straight to eager.
        if any(earlier[:3] == (cause, file, line) for earlier in self.refusals):
            self._eager += ((modes, compile_guards(refused.guards, items([]))),)
        else:
            self.refusals.append(refused.refusal)

    def _build(self, variant: Variant, addresses: tuple[int, ...]) -> Any:
        try:
            return variant.build(addresses)
        except elf.LoadError as error:
            self._unavailable(error)
        except Exception as error:
            if self.fullgraph:
                raise
            self.variants = tuple(other for other in self.variants if other is not variant)
            self._eager += ((variant.modes, compile_guards(variant.guards, items([]))),)
            _warn(f"running {self.name} eagerly, because of a fault in the compiler: {error!r}")
        return None
