"""Record a call of a region that is marked strict. What it cannot do is an error, and no graph break."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from drypoint._errors import CaptureError, Category
from drypoint.capture.custom import marks
from drypoint.capture.tensors.memory import TracedTensor, is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.host.nested import tensors_in
from drypoint.pytrace import kinds
from drypoint.pytrace.contents import declared_slots, members_of, namespace_of
from drypoint.pytrace.hooks import Abandoned
from drypoint.pytrace.refusals import category_of
from drypoint.pytrace.tracer import NAMED


class _Given(NamedTuple):
    """What a strict region was given: its tensors, and the objects made in the call with what they held."""

    tensors: list[torch.Tensor]
    contents: list[tuple[Any, list[Any]]]


def _parts(t: TorchTracer, value: Any) -> list[Any]:
    if kinds.container_base(value):
        return members_of(t.now(value))
    if isinstance(value, type | ModuleType | FunctionType) or id(value) in t.operators.references:
        return []
    slots = [] if type(value) is TracedTensor else declared_slots(type(value))
    return [*(getattr(value, slot.__name__, None) for slot in slots), namespace_of(value)]


def _reach(t: TorchTracer, roots: Iterable[Any]) -> _Given:
    found, seen, pending = _Given([], []), set(), list(roots)
    while pending:
        if type(value := pending.pop()) not in kinds.SCALARS and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                found.tensors.append(value)
            pending += (parts := _parts(t, value))
            if id(value) not in t.known:
                found.contents.append((value, parts))
    return found


class _Strict:
    def __init__(self, t: TorchTracer, name: str, given: Any) -> None:
        self.t, self.name, self.reach = t, name, _reach(t, given)
        recorded = [x.state.storage for x in self.reach.tensors if type(x) is TracedTensor]
        self.own = {*map(id, self.reach.tensors), *map(id, recorded), *(id(storage.outside) for storage in recorded)}
        self.own.discard(id(None))
        self.first, self.effects = t.recorder.storages_made, self._effects()
        self.outer = t.recorder.intercept

    def _effects(self) -> list[Any]:
        """Both those still to come and those that an operator has waited for."""
        effects = self.t.operators.effects
        return [*effects.flushed, *effects.pending()]

    def require_own(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.state.storage if type(tensor) is TracedTensor else None
            real = storage.outside if storage else tensor
            if (
                is_wrapper(tensor)
                or (storage and storage.serial > self.first)
                or not self.own.isdisjoint((id(storage), id(real)))
            ):
                continue
            if storage or id(real) in self.t.known:
                shown = self.t.known.get(id(real), "a tensor")
                self.t.refuse(f"using {shown}, which is neither an argument nor the region's own state,")

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.require_own(tensors_in([*args, *kwargs.values()]))
        return self.outer(op, args, kwargs) if self.outer else NotImplemented

    def end(self, result: Any) -> None:
        t, before = self.t, set(map(id, self.effects))
        self.require_own(_reach(t, [result]).tensors)
        changed = any([*map(id, _parts(t, value))] != [*map(id, parts)] for value, parts in self.reach.contents)
        if changed or any(id(effect) not in before for effect in self._effects()):
            t.refuse("changing Python's objects, or printing,")


def _call_strict(t: TorchTracer, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = t.get_attribute(wrapper, "__wrapped__")
    region = t.unwatched(_Strict, t, wrapper.__qualname__, [*args, *kwargs.values()])
    t.recorder.intercept = region.intercept
    try:
        try:
            result = t.call(function, *args, **kwargs)
            t.unwatched(region.end, result)
        except t.faults as fault:
            t.refuse(str(fault), category_of(fault))
    except Abandoned:
        static = t.symbols.knowledge.static or not (t.speculated or t.symbols.values)  # or else that is tried next
        if t.refusal and marks.is_final(t) and (static or t.exports):
            cause, (file, line) = t.refusal.site
            problem = f"{region.name} is marked strict, and {cause.removesuffix(',')} is not possible in such a region"
            t.interruption = CaptureError(Category.STRICT, problem, file, line, _STRICT_ADVICE)
        raise
    finally:
        t.recorder.intercept = region.outer
    return result


_STRICT_ADVICE = "move it out of the region, pass what it needs as arguments, or remove drypoint.mark_strict."
NAMED[marks.__name__, marks.STRICT.co_qualname] = _call_strict
