"""Keep a custom operator in order with the Python around it.

The effects that come before it are made first, if it can tell. Where it shares state with the call in a way that this
does not put right, the recording is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from drypoint._errors import Category
from drypoint.capture.custom import python_kernels
from drypoint.capture.stand_ins import Objects, source_of
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.memory import Storage, TracedTensor, is_wrapper
from drypoint.capture.tensors.subclasses import Subclasses
from drypoint.capture.tensors.tensor_reach import TensorReach
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import journal, opaque
from drypoint.host.calls import FLUSH, shown_name
from drypoint.ir.arguments import Arguments
from drypoint.ir.calls import add_call
from drypoint.ir.graph import Value, cursor
from drypoint.pytrace import kinds, undo
from drypoint.pytrace.contents import attributes_of, members_of
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.replay import Replay
from drypoint.pytrace.rules import io_and_random
from drypoint.pytrace.sources import Source, items
from drypoint.pytrace.undo import Effect

_Builder = Callable[[tuple[Any, ...], list[Any]], list[tuple[Any, ...]]]


def _make(build: _Builder, objects: tuple[Any, ...], tensors: list[Any]) -> None:
    log = journal.current()
    if log is None or log.is_behind:
        return
    effects = [*map(Effect._make, build(objects, tensors))]
    with log.watch():
        for effect in effects:
            if undo.is_change(effect):
                log.changes.make(effect)
            else:
                log.shown = log.position
                effect.function(*effect.args, **effect.kwargs)


def _handle(build: _Builder, objects: tuple[Any, ...]) -> Any:
    return opaque.handle(functools.partial(_make, build, objects))


def _settle(finished: list[tuple[Any, ...]]) -> None:
    if log := journal.current():
        log.changes.settle(finished)


class _Drafts(Replay):
    """Builds objects as they are at this point of the call, with copies of its tensors."""

    def __init__(self, tracer: TensorTracer, subclasses: Subclasses, results: Objects) -> None:
        special = functools.partial(
            source_of, objects=results, tensor=self._tensor, number=self._number, handle=self._operand
        )
        super().__init__(tracer, [], special)
        self.tracer, self._subclasses = tracer, subclasses
        self.objects: list[Any] = []  # those that the `wanted` sources give in this call
        self.operands: list[Value] = []
        self.made: list[Any] = []  # the objects of the call's own that it builds

    def build(self, value: Any) -> Any:
        count = len(self.wanted)
        built = super().build(value)
        if len(self.wanted) > count and id(value) in self.state.known:
            self.objects.append(value)
        elif type(built) is Source and id(value) not in self.state.known and type(value) not in kinds.UNKNOWNS:
            self.made.append(value)
        return built

    def _operand(self, value: Value) -> Source:
        self.operands.append(value)
        return Source("outputs[{0}]", len(self.operands) - 1)

    def _tensor(self, tensor: TracedTensor) -> Source:
        if is_wrapper(tensor):
            return self._subclasses.rebuilding(tensor, self, self._size)
        self.fill_attributes(tensor, source := self.note(tensor, self._operand(tensor.state.read())))
        return source

    def _number(self, number: Any) -> Source:
        return Source("{0}.item()", self._operand(self.tracer.numbers.value(number)))

    def _size(self, size: Any) -> Any:
        return self.build(self.tracer.numbers.of_size(size))


def _parts(value: Any) -> list[Any]:
    """The objects that one of the call's own holds now."""
    if type(value) is TracedTensor:
        return [] if is_wrapper(value) else [value.state.storage.value, *vars(value).values()]
    return [*members_of(value), *attributes_of(value).values()]


def _require_unread(reach: TensorReach, name: str) -> None:
    if shared := reach.changed_and_met():
        raise Unsupported(f"using {shared}, which the body of {name} may change,", Category.SHARED_STATE)


class Effects:
    """The effects of a call that its custom operators wait for. Only a call with a journal can make them early."""

    def __init__(self, tracer: TensorTracer, subclasses: Subclasses, results: Objects, has_journal: bool) -> None:
        self.tracer, self._subclasses, self._results, self._has_journal = tracer, subclasses, results, has_journal
        self.flushed: list[Effect] = []
        self.leading: list[Effect] = []  # those among them that come before the first operator
        self._is_first = True
        self._changes: list[tuple[Any, ...]] = []  # the arguments of those that are made early
        self._drafted: dict[int, tuple[Any, list[Any]]] = {}  # by id: objects of the call's own, and what a draft holds
        self._kept_inputs: list[tuple[Storage, int, str]] = []  # each with its epoch then, and how to describe it

    def precede(self, call: OperatorCall, references: list[Any], irreversible: bool) -> TensorReach:
        """Prepare for the operator of `call`, which takes these reference objects."""
        t, name = self.tracer, shown_name(str(call.op))
        reach = t.really(lambda: TensorReach(t, [*python_kernels.bodies(call.op, call.args, call.kwargs), *references]))
        for storage, epoch, cause in self._kept_inputs:
            if storage.epoch != epoch:  # which shows only once the call is over
                raise Unsupported(f"changing {cause}", Category.SHARED_STATE)
        seen = [effect for effect in t.effects if reach.sees(effect)]
        can_flush = self._has_journal and cursor.graph is t.graph
        unmade = [effect for effect in seen if not io_and_random.is_output(effect.function)]
        if can_flush:
            unmade = [effect for effect in unmade if not undo.is_change(effect)]
        labels = [str(t.known.get(id(effect.owner), "an object")) for effect in unmade]
        if changed := next(iter(labels), "") or t.really(reach.changed_in_recording_only):
            raise Unsupported(f"changing {changed} before the body of {name} reads it", Category.SHARED_STATE)
        if can_flush and (
            irreversible or seen or any(io_and_random.is_output(effect.function) for effect in t.effects)
        ):
            self.flush()
        if self._is_first:
            self.leading, self._is_first = list(self.flushed), False
        t.really(self._require_apart, reach, name)
        t.final_checks[name] = functools.partial(_require_unread, reach, name)
        return reach

    def follow(self, call: OperatorCall, reach: TensorReach, results: list[Any]) -> None:
        """The operator of `call` has its node. A tensor that its body holds on to is not the graph's, but a copy."""
        shared = [*(call.operands if reach.keeps_arguments else ())]
        shared += results if self.tracer.really(lambda: reach.shares_results) else ()
        cause = f"a tensor that the body of {shown_name(str(call.op))} may have kept"

        def refuse() -> None:
            raise Unsupported(f"changing {cause}", Category.SHARED_STATE)

        for storage in [x.state.storage for x in shared if type(x) is TracedTensor]:
            if storage.outside is not None:
                self._kept_inputs.append((storage, storage.epoch, cause))
            else:
                storage.before_write.append(refuse)
                storage.stays_inside = "" if self.tracer.exports else f"letting out {cause}"

    def _require_apart(self, reach: TensorReach, name: str) -> None:
        _require_unread(reach, name)
        for number in self._drafted.keys() & reach.objects.keys():
            value, parts = self._drafted[number]
            if reach.may_change(value) or [*map(id, _parts(value))] != [*map(id, parts)]:
                kind = self.tracer.class_of(value).__name__
                raise Unsupported(
                    f"changing a {kind} made in the call, which the body of {name} can reach,", Category.SHARED_STATE
                )

    def pending(self) -> list[Effect]:
        """Those on Python's objects, and output."""
        return [
            effect
            for effect in self.tracer.effects
            if undo.is_change(effect) or io_and_random.is_output(effect.function)
        ]

    def flush(self) -> None:
        """Add a node that makes the effects so far. They are no longer among those at the end of the call."""
        t = self.tracer
        if not (early := self.pending()):
            return
        self.flushed += early
        taken = set(map(id, early))
        t.effects[:] = [effect for effect in t.effects if id(effect) not in taken and effect.function is not _settle]
        self._changes += [(*args[1:], *named.values()) for _, args, named in filter(undo.is_change, early)]
        known = all(kinds.is_constant(x) or id(x) in t.known for args in self._changes for x in args)
        t.effects.insert(0, Effect(_settle, ([] if known else self._changes,), {}))

        drafts = _Drafts(t, self._subclasses, self._results)
        built = [
            items([function, items([*map(drafts.build, args)]), drafts.build(named)]) for function, args, named in early
        ]
        self._drafted |= {id(value): (value, _parts(value)) for value in drafts.made}
        build = drafts.script.function("values, outputs", items(built))
        real = t.really(_handle, build, tuple(drafts.objects))
        source = Source("{0}({1}, {2})", _handle, build, items(drafts.wanted), label="the effects before an operator")
        operands = [t.inputs.add_object(real, source, "effects"), *drafts.operands]
        positional = (("object", 0), *(("tensor", number) for number in range(1, len(operands))))
        add_call(FLUSH, Arguments(positional), operands, ())
