"""An operator that cannot be undone runs after the effects that come before it: output, and changes to objects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from drypoint.capture import journal, opaque
from drypoint.capture.custom_calls import FLUSH
from drypoint.capture.numbers import Deferred, node_of
from drypoint.capture.python import changes, kinds, world_rules
from drypoint.capture.python.changes import Effect
from drypoint.capture.python.replay import Replay
from drypoint.capture.python.sources import Source, items
from drypoint.capture.tensors import Recorded, is_wrapper
from drypoint.capture.texts import Frozen
from drypoint.ir import control
from drypoint.ir import strides as layout
from drypoint.ir.graph import Value, add_node

if TYPE_CHECKING:
    from drypoint.capture.torch_tracer import TorchTracer

_Builder = Callable[[tuple[Any, ...], list[Any]], list[Effect]]


def _make(build: _Builder, objects: tuple[Any, ...], tensors: list[Any]) -> None:
    log = journal.current()
    if log is None or log.is_behind:
        return
    for effect in build(objects, tensors):
        if changes.is_change(effect):
            log.changes.make(effect)
        else:
            log.shown = log.position
            effect[0](*effect[1], **effect[2])


def _handle(build: _Builder, objects: tuple[Any, ...]) -> Any:
    return opaque.handle(functools.partial(_make, build, objects))


def _settle(finished: list[tuple[Any, ...]]) -> None:
    if log := journal.current():
        log.changes.settle(finished)


class _Drafts(Replay):
    """Builds objects as they are at this point of the call, with copies of its tensors."""

    def __init__(self, tracer: TorchTracer) -> None:
        super().__init__(tracer, [], lambda _, value: self._stand_in(value))
        self.tracer = tracer
        self.objects: list[Any] = []  # those that the `wanted` sources give in this call
        self.operands: list[Value] = []

    def build(self, value: Any) -> Any:
        count = len(self.wanted)
        built = super().build(value)
        if len(self.wanted) > count and id(value) in self.state.known:
            self.objects.append(value)
        return built

    def _operand(self, value: Value) -> Source:
        self.operands.append(value)
        return Source("outputs[{0}]", len(self.operands) - 1)

    def _stand_in(self, value: Any) -> Source | None:
        if is_wrapper(value):
            return self.tracer.subclasses.rebuilding(value, self, self._size)
        if type(value) is Recorded:
            return self._operand(value.held.read())
        if type(value) is Deferred:
            return Source("{0}(*{1})", value.function, self.build(value.args))
        if type(value) is Frozen:
            return Source("{0}({1})", value.shown, self.build(value.tensor))
        if node_of(value):
            return Source("{0}.item()", self._operand(self.tracer.numbers.value(value)))
        if (made := self.tracer.operators.made.get(id(value))) is not None:
            return Source("{0}({1})", opaque.content, self._operand(made[1]))
        return None

    def _size(self, size: Any) -> Any:
        return self.build(self.tracer.numbers.of_size(size))


class Effects:
    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer = tracer
        self.flushed: list[Effect] = []
        self._changes: list[tuple[Any, ...]] = []  # the arguments of those that are made early

    def pending(self) -> list[Effect]:
        """Those on Python's objects, and output."""
        return [
            effect for effect in self.tracer.effects if changes.is_change(effect) or world_rules.is_output(effect[0])
        ]

    def flush(self) -> None:
        """Add a node that makes the effects so far. They are no longer among those at the end of the call."""
        t = self.tracer
        if not (early := self.pending()):
            return
        self.flushed += early
        taken = set(map(id, early))
        t.effects[:] = [effect for effect in t.effects if id(effect) not in taken and effect[0] is not _settle]
        self._changes += [(*args[1:], *named.values()) for _, args, named in filter(changes.is_change, early)]
        known = all(kinds.is_constant(x) or id(x) in t.known for args in self._changes for x in args)
        t.effects.insert(0, (_settle, ([] if known else self._changes,), {}))

        drafts = _Drafts(t)
        built = [
            items([function, items([*map(drafts.build, args)]), drafts.build(named)]) for function, args, named in early
        ]
        last = drafts.script.name(items(built))
        build = drafts.script.define("values, outputs", [*drafts.script.lines, f"return {last}"])
        real = t.really(_handle, build, tuple(drafts.objects))
        source = Source("{0}({1}, {2})", _handle, build, items(drafts.wanted), label="the effects before an operator")
        operands = [t.inputs.add_object(real, source, "effects"), *drafts.operands]
        positional = (("object", 0), *(("tensor", number) for number in range(1, len(operands))))
        strides = tuple(layout.dense(value.shape) for value in operands)
        attrs = {"target": FLUSH, "arguments": tuple(control.Arguments(positional)), "strides": strides, "results": ()}
        add_node(control.call, operands, attrs)
