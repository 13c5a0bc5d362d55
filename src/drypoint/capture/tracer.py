"""The tracer for programs that use torch: it joins Python's recording to that of tensors, sizes and numbers."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.custom import marks
from drypoint.capture.custom.operators import Operators
from drypoint.capture.loops.clipped import Clipped, in_sum
from drypoint.capture.loops.generators import Generators
from drypoint.capture.loops.rolling import Loops
from drypoint.capture.loops.sequences import Chain, Items, SizeRange, chain_of, is_worth_rolling, items_of
from drypoint.capture.loops.stretches import Stretched
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.tensors.integer_buffers import IntegerBuffers
from drypoint.capture.tensors.memory import TracedTensor, is_wrapper
from drypoint.capture.tensors.policy import Policy
from drypoint.capture.tensors.seen_sizes import SeenSizes
from drypoint.capture.tensors.subclasses import Subclasses
from drypoint.capture.tensors.texts import Frozen
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.ir.graph import Graph
from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import Operator
from drypoint.pytrace.loops import Loop
from drypoint.pytrace.sources import MISSING, Source
from drypoint.pytrace.tracer import Tracer

_AUTOGRAD_SLOTS = frozenset(("requires_grad", "grad_fn", "is_leaf"))
_ALL_FRAMES = "modules are called step by step"


class TorchTracer(TensorTracer):
    """The one tracer of `compile`, `export` and `trace`. Its policy gives the answers in which they differ."""

    subclasses: Subclasses
    operators: Operators

    def __init__(
        self, graph: Graph, policy: Policy, history: SeenSizes | None = None, dynamic: bool | None = False
    ) -> None:
        super().__init__(graph, policy, history or SeenSizes(), dynamic)
        self.subclasses = Subclasses(self)
        self.operators = Operators(self, self.subclasses)
        self.loops, self.generators = Loops(self), Generators(self)
        self.integer_buffers = IntegerBuffers(self)
        self.numbers.guessing = self.integer_buffers.number_in
        self._torch_allows = internals.allowed_in_graph()
        self._skipping = False  # whether a module that is running was entered without torch's own frames

    # Modules

    def call_module(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.policy.call_module(module, functools.partial(self._call_module, module, run), args, kwargs)

    def _call_module(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self.module_path = (self.module_path, self._skipping), self.policy.path_of(module)
        try:
            if _ALL_FRAMES not in self.notes and self.unwatched(only_forwards, self, module):
                self._skipping = True
                return self.callee(self.get_attribute(module, "forward"))(*args, **kwargs)
            return run(module, *args, **kwargs)
        finally:
            self.module_path, self._skipping = outer

    def require_all_frames(self) -> None:
        if self._skipping:
            self.policy.start_again_knowing(_ALL_FRAMES)

    # Loops

    def may_have_items(self, value: Any) -> bool:
        """Whether `items_of` is worth asking."""
        kind = type(value)
        return kind in (range, SizeRange, Items, TracedTensor, *self.plain_tensors) or id(value) in self.partial

    def looped_over(self, value: Any) -> Any:
        if id(value) in self.partial and (chain := self.unwatched(chain_of, self, value)):
            return chain
        if self.may_have_items(value) and (items := self.unwatched(items_of, self, value)):
            if id(value) in self.partial or is_worth_rolling(self, items.length):
                return items
            if type(value) is SizeRange:
                return items.plain()
        return self.iterable(value)

    def spread(self, function: Any, values: Any) -> Any:
        values = self.generators.used_up(values)
        if function is zip and type(filled := self.partial.get(id(values))) is Stretched:
            return (self.unwatched(filled.transposed),)
        return self.iterable(values)

    def left(self, loop: Loop) -> None:
        self.loops.visits.pop((loop, sys._getframe(2)), None)

    def turning(self, *held: Any) -> list[Any] | None:
        loop = held[-1]
        if loop.iterates and type(chain := held[loop.stacked - 1]) is Chain:
            held = (*held[: loop.stacked - 1], chain.rows, *held[loop.stacked :])
        if loop.iterates and type(held[loop.stacked - 1]) is not Items:
            return None
        return self.unwatched(self.loops.turning, loop, sys._getframe(2), held[:-1])

    # Python's side

    def binary(self, a: Any, b: Any, op: Operator) -> Any:
        if type(a) is Clipped or type(b) is Clipped:
            a, b = in_sum(self, a, b, op)
        return super().binary(a, b, op)

    def identical(self, a: Any, b: Any) -> bool:
        if type(a) is Clipped or type(b) is Clipped:
            (a if type(a) is Clipped else b).give_up()
        if self.class_of(a) is bool is self.class_of(b):  # either may be deferred
            return self.inspected(a) is self.inspected(b)
        if a is not b and self.loops.rolled and self.unwatched(self.loops.may_be_one, a, b):
            self.refuse("asking which object a result of a loop is", Category.ALIASING)
        return a is b if self.joiner and self.joiner.aliases.tells_apart(a, b) else super().identical(a, b)

    def note_identity(self, value: Any) -> None:
        if self.joiner and type(value) is TracedTensor:
            self.joiner.aliases.note_identity(value)
        super().note_identity(value)

    def meet(self, value: Any, source: Source) -> None:
        self.policy.meet(value, source)
        if issubclass(type(value), torch.nn.Module):
            self.inputs.buffers.update(map(id, self.unwatched(internals.module_buffers(value).values)))
            self.unwatched(self.integer_buffers.meet, value)
        elif issubclass(type(value), TensorBase) and type(value) not in (torch.Tensor, torch.nn.Parameter):
            self.subclasses.meet(type(value))
        self.operators.meet(value, source)
        super().meet(value, source)

    def native(self, function: Any) -> Any:
        self.policy.check_native(function)
        return super().native(function)

    def resolve(self, function: Any) -> Any:
        return self.policy.resolve(function, self._resolve)

    def _resolve(self, function: Any) -> Any:
        found = super().resolve(function)
        if name := marks.allowed_name(function, self._torch_allows):
            return self.policy.as_one_node(name, functools.partial(marks.call_allowed, self, function, found))
        if self.subclasses.overriding and self.subclasses.may_be_overridden(function):
            return functools.partial(self.subclasses.through_overrides, function, found)
        if type(found) is FunctionType and self.generators.may_roll(function):
            return functools.partial(self.generators.make, function, found)
        return found

    def find(self, getter: Any, owner: Any, name: str) -> Any:
        if id(owner) in self.operators.references:
            self.operators.refuse_access(owner, "reading", name)
        elif type(owner) in internals.OPERATOR_OWNERS:
            self.really(hasattr, owner, name)
        return super().find(getter, owner, name)

    def change(self, setter: Any, owner: Any, name: str, *value: Any) -> None:
        self.operators.refuse_access(owner, "setting", name)
        if self.joiner:
            self.joiner.aliases.note_identity(owner)
        if type(owner) is TracedTensor:
            self.require_made_in_turn(owner, f"setting {name} of")
        is_ours = type(owner) is TracedTensor and name in TracedTensor.__slots__
        if not is_ours or self._is_data(self.lookup(self.class_of(owner), name)):
            super().change(setter, owner, name, *value)
        elif value:  # the program's attribute of that name must not land in the recorder's slot
            vars(owner)[name] = value[0]
        elif vars(owner).pop(name, MISSING) is MISSING:
            raise AttributeError(name)

    def varies(self, number: int | float, source: Source) -> bool:
        if self.exports or self.operators.is_part_of_value(source):
            return False
        changed = self.history.changed(source.key, number)
        return (
            changed and not self.symbols.knowledge.static and (isinstance(number, float) or self.dynamic is not False)
        )

    def variable(self, number: int | float, source: Source) -> Any:
        return self.policy.variable(number, source)

    def is_early(self, value: Any) -> bool:
        return not self.exports and bool(node_of(value)) and self.unwatched(self.numbers.source, value) is not None

    def early_operand(self, value: Any) -> tuple[Any, Any]:
        return self.unwatched(self.numbers.number, value), self.unwatched(self.numbers.source, value)

    def derived(self, function: Any, *args: Any) -> Any:
        return self.note_read(self.unwatched(self._located, self.numbers.derived, function, args), function, *args)

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer = super().query(function, *args, **kwargs)
        if self.reads is not None:
            self.note_read(answer, _answer, function, tuple(kwargs.items()), *args)
        return answer

    def class_of(self, value: Any) -> type:
        kind = type(value)
        if kind is TracedTensor:
            return value.state.cls
        if kind is Clipped:
            value.give_up()
        if kind is torch.SymFloat and value.node.number is not None:
            return type(value.node.number)
        if kind in kinds.UNKNOWNS:
            return value.kind if kind is Deferred else int if kind is torch.SymInt else float
        return range if kind is SizeRange else kind

    def handles(self, owner: Any, name: str) -> bool:
        if issubclass(type(owner), TensorBase):
            found = self.lookup(self.class_of(owner), name)
            return found is not MISSING and found is not vars(object).get(name)
        return super().handles(owner, name)

    def compute(self, function: Any, *args: Any) -> Any:
        return self.unwatched(self._located, self.policy.compute, function, *args)

    def fixed(self, unknown: Any) -> Any:
        return self.unwatched(self._located, self.numbers.fixed, unknown)

    def _located(self, function: Callable[..., Any], *args: Any) -> Any:
        self.locate()
        return function(*args)

    def as_number(self, value: Any) -> Any:
        return self.operate(self.number_in, value) if issubclass(type(value), TensorBase) else value

    def is_late(self, value: Any) -> bool:
        if issubclass(type(value), TensorBase):
            return self.class_of(value) in (torch.Tensor, torch.nn.Parameter)
        if type(value) in kinds.CONTAINERS or type(value) in kinds.TUPLES:
            now = self.open(value)
            return any(
                part is not value and self.is_late(part) for part in (now.values() if isinstance(now, dict) else now)
            )
        return super().is_late(value)

    def snapshot(self, value: Any) -> Any:
        if not issubclass(type(value), TensorBase):
            return super().snapshot(value)
        if type(value) is not TracedTensor and not self.ask(value, "is_leaf"):
            self.refuse("showing a tensor whose gradient history began before the call", Category.AUTOGRAD)
        return self.operate(Frozen, value)

    def text(self, function: Any, *args: Any) -> Any:
        if not self.is_late(args):
            return super().text(function, *args)
        self.speculated = True
        return Deferred(str, function, self.snapshot(args))

    def read_slot(self, instance: Any, descriptor: Any, name: str) -> Any:
        if type(instance) is SizeRange:
            instance = self.inspected(instance)
        if name in _AUTOGRAD_SLOTS and issubclass(type(instance), TensorBase):
            if (found := self.policy.read_autograd_slot(instance, descriptor, name)) is not MISSING:
                return found
        if self.subclasses.in_use and (found := self.subclasses.read(instance, descriptor, name)) is not MISSING:
            return found
        if getattr(descriptor, "__objclass__", None) is TensorBase and name != "__dict__":
            return TENSOR_SLOTS["read"](self, instance, descriptor, name)
        return super().read_slot(instance, descriptor, name)

    def write_slot(self, setter: Any, owner: Any, name: str, *value: Any) -> None:
        if is_wrapper(owner) and value and kinds.is_declared_slot(self.lookup(owner.state.cls, name)):
            return vars(owner).update({name: value[0]})
        if issubclass(type(owner), TensorBase):
            return TENSOR_SLOTS["write"](self, owner, name, *value)
        return super().write_slot(setter, owner, name, *value)

    def ask(self, real: torch.Tensor, name: str) -> Any:
        """An attribute of a tensor from outside, guarded."""
        found = self.really(getattr, real, name)
        if not (self.exports or self.is_transformed(real)) and self.first(real, name):
            self.guard("getattr({0}, {1}) == {2}", self.known[id(real)], name, found, label="{0}.{1!s} == {2}")
        return found


def _answer(function: Any, named: tuple[tuple[str, Any], ...], *args: Any) -> Any:
    return function(*args, **dict(named))


TENSOR_SLOTS: dict[str, Callable[..., Any]] = {}  # filled by the rules for tensors


# A short cut past the questions that torch asks at each call of a module, with the same guards.


_DICTS = {dict, collections.OrderedDict}
_USUAL = {
    "__getattribute__": vars(object)["__getattribute__"],
    **dict.fromkeys(internals.OWN_HOOKS, MISSING),
    **internals.MODULE_CALLING,
}


def only_forwards(t: Tracer, module: torch.nn.Module) -> bool:
    """Whether a call of the module is one of its `forward`, and nothing else."""
    own, shared = t.namespace(module), t.scope(internals.MODULE_GLOBALS)
    if not (internals.CALLS_AS_USUAL and _is_usual(t, type(module))):
        return False
    plain = t.exports and t.dirty.isdisjoint((id(own), id(shared)))
    item = dict.get if plain else lambda names, name, _: t.item(names, name)
    if any(item(own, name, MISSING) is not MISSING for name in internals.MODULE_CALLING):
        return False
    tables = [item(own, name, MISSING) for name in internals.OWN_HOOKS]
    tables += [item(shared, name, MISSING) for name in internals.GLOBAL_HOOKS]
    if plain and t.dirty.isdisjoint(map(id, tables)):
        return not any(tables)
    return {*map(type, tables)} <= _DICTS and all(map(t.is_empty, tables))


def _is_usual(t: Tracer, cls: type) -> bool:
    if (usual := t.lookups.get(key := (id(cls), id(_USUAL)))) is None:
        usual = t.lookups[key] = all(t.lookup(cls, name) is value for name, value in _USUAL.items())
        for function in filter(callable, internals.MODULE_CALLING.values()) if usual else ():
            t.guard_same(function)
    return usual
