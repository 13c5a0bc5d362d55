"""Where the sides of a branch meet, make one variable of what each of them has left."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture.branches import choices
from drypoint.capture.branches.aliases import Aliases
from drypoint.capture.branches.questions import Question, as_condition, deferred_flag
from drypoint.capture.loops.heap import Heap
from drypoint.capture.subgraphs import Subgraph, add_choice
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.symnodes import as_size
from drypoint.capture.tensors.memory import Storage, TensorState, TracedTensor, View
from drypoint.capture.tracer import TorchTracer
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, building, scalar
from drypoint.ir.sizes import Function, Size
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.regions import Region


class Side(NamedTuple):
    """One that has been recorded: its nodes, what it has left in Python, and the storages that it has `made`."""

    arm: Subgraph
    heap: Heap
    made: list[Storage]


class Meeting:
    """The results of two `sides` of one form, inside which the symbols named `inner` were bound.

    `guesses` is whether a number or a size is less well known afterwards. `indicators` are the parts of sizes that only
    tell which side was taken.
    """

    def __init__(
        self,
        t: TorchTracer,
        region: Region,
        question: Question,
        sides: Sequence[Side],
        aliases: Aliases,
        inner: set[str],
    ) -> None:
        self.t, self.region, self.question, self.sides, self.aliases = t, region, question, sides, aliases
        self.guesses, self._inner = False, inner
        self.indicators: list[Function] = []
        self._pairs: list[list[Value]] = []
        self._results: Sequence[Value] = ()

    def leaves(self, taken: bool | None) -> list[Any]:
        """Add the `cond`, and give the leaves that stand for those of both heaps."""
        heaps, makers = [side.heap for side in self.sides], {}
        keys = []  # what is one object on both sides stays one, except that a flag may become a mere question
        for name, a, b in zip(heaps[0].names, heaps[0].leaves, heaps[1].leaves):
            keys.append(key := (id(a), id(b), name in self.region.only_tested and not isinstance(a, torch.Tensor)))
            if not (a is b or (kinds.is_constant(a) and kinds.same(b, a)) or key in makers):
                makers[key] = self._maker(name, (a, b))
        arms = [side.arm for side in self.sides]
        self._results = add_choice(self.t, self.question.predicate(), arms, self._pairs, lambda: taken, self._formula)
        self.guesses |= any(a.shape != b.shape for a, b in self._pairs)
        made = {key: make() for key, make in makers.items()}
        return [made.get(key, a) for key, a in zip(keys, heaps[0].leaves)]

    def _is_outer(self, item: object) -> bool:
        return all(symbol.name not in self._inner for symbol in sizes.symbols(item))

    def _plain_formula(self, a: Size, b: Size) -> Size | None:
        condition = self.question.condition
        return choices.plain_choice(self.t.symbols, condition, a, b) if condition and self._is_outer((a, b)) else None

    def _formula(self, a: Size, b: Size) -> Size | None:
        """One size for `a` of the first side and `b` of the second, if they meet after a branch on sizes."""
        condition = self.question.condition
        if (size := self._plain_formula(a, b)) is not None or not condition:
            return size
        if not self.t.symbols.is_late((condition.gap, a, b)):
            self._note_indicator(condition)
            size = choices.any_choice(condition, a, b)
        return size

    def _note_indicator(self, condition: Condition) -> None:
        self.indicators += itertools.islice(sizes.functions(choices.indicator_of(condition)), 1)  # the outermost

    def _output(self, read: Any, pair: Sequence[Any]) -> int:
        """The number of the `cond`'s result for what `read` makes of each side's part of `pair`."""
        values = []
        for side, part in zip(self.sides, pair):
            with building(side.arm.graph):
                values.append(read(side.arm, part))
        self._pairs.append(values)
        return len(self._pairs) - 1

    def _maker(self, name: str, pair: tuple[Any, Any]) -> Any:
        """A function that gives the joined leaf, once the `cond` is there."""
        t, classes = self.t, {*map(self.t.class_of, pair)}
        if classes == {torch.Tensor} and not any(map(vars, pair)):
            return self._tensor_maker(name, [t.lifted(x) for x in pair])
        if name in self.region.only_tested and (condition := self._flag_on_sizes(*pair)):
            return lambda: Question.on_sizes(t, condition)
        if classes == {bool} and (condition := self._flag_on_sizes(*pair)):
            self._note_indicator(condition)
            self.guesses = True
            return lambda: deferred_flag(t, condition)
        if {*map(type, pair)} <= {bool, Question} and name in self.region.only_tested:
            at = self._output(lambda _, x: scalar(x, DType.bool) if type(x) is bool else x.predicate(), pair)
            return lambda: Question.of(t, self._results[at])
        first, second = map(as_size, pair)
        if first is not None and second is not None and (size := self._formula(first, second)) is not None:
            self.guesses = True
            return lambda: t.numbers.of_size(size)
        if classes in ({int}, {float}) and all(node_of(x) or type(x) is float or _fits(x) for x in pair):
            at, self.guesses = self._output(lambda _, x: t.numbers.value(x), pair), True
            return lambda: t.numbers.of_value(self._results[at])
        raise Unsupported(f"{name}, which its sides set to different things")

    def _flag_on_sizes(self, a: Any, b: Any) -> Condition | None:
        """Where a flag is true afterwards, if the inputs' sizes alone decide that."""
        asked, first, second = self.question.condition, as_condition(a), as_condition(b)
        if not (asked and first and second) or self.t.symbols.is_late((asked.gap, first.gap, second.gap)):
            return None
        if choices.may_divide_by_zero(first.gap) or choices.may_divide_by_zero(second.gap):
            return None
        if type(a) is bool and type(b) is bool:
            return asked.taken(a)
        if type(a) is bool:
            return asked.either(second) if a else asked.opposite.both(second)
        if type(b) is bool:
            return asked.opposite.either(first) if b else asked.both(first)
        return asked.both(first).either(asked.opposite.both(second))

    def _view_maker(self, tensors: list[TracedTensor]) -> Any:
        """For two views of one storage, as after `if padded: x = x[:, :length]`. None if no one view says both."""
        a, b = (x.state.view for x in tensors)
        parts = [(*seen.shape, *seen.strides, seen.offset) for seen in (a, b)]
        numbers: list[Any] = [*map(self._plain_formula, *parts)]
        if None in numbers:
            return None
        rank, at = len(a.shape), self._output(_read, [x.state for x in tensors])
        seen = a._replace(shape=tuple(numbers[:rank]), strides=tuple(numbers[rank:-1]), offset=numbers[-1])

        def make() -> TracedTensor:
            self.aliases.add_view(self.region, storage := tensors[0].state.storage)
            return self.t.recorder.wrap(TensorState(storage, seen, self._results[at], storage.epoch))

        return make

    def _tensor_maker(self, name: str, tensors: list[TracedTensor]) -> Any:
        t, aliases = self.t, self.aliases
        views, storages = [x.state.view for x in tensors], [x.state.storage for x in tensors]
        is_special = any(x.requires_grad for x in tensors) or any(s.copy_of or s.stays_inside for s in storages)
        if is_special or len({(seen.dtype, len(seen.shape), seen.device) for seen in views}) > 1:
            raise Unsupported(f"{name}, which its sides set to tensors of different kinds")
        if self.question.condition and storages[0] is storages[1] and (maker := self._view_maker(tensors)):
            return maker
        orders = [layout.memory_order(seen.strides) for seen in views]
        order = next((each for each in orders if all(_lies_in(seen, each) for seen in views)), None)
        if order is None and not (t.exports and orders[0] == orders[1]):
            raise Unsupported(f"{name}, which its sides set to tensors with different strides")
        at, flag = self._output(_read, [x.state for x in tensors]), None
        may_be_outside = any(map(aliases.may_be_outside, storages))
        if may_be_outside and not t.exports:
            flag = self._output(
                lambda _, s: aliases.is_outside.get(s) or scalar(s.outside is not None, DType.bool), storages
            )

        def make() -> TracedTensor:
            value = self._results[at]
            seen = views[0]._replace(shape=value.shape, strides=layout.dense(value.shape, order or orders[0]), offset=0)
            tensor = t.recorder.tensor(value, seen)
            aliases.add(self.region, storage := tensor.state.storage, storages)
            if may_be_outside:
                aliases.is_outside[storage] = None if flag is None else self._results[flag]
            if order is None:  # eager would copy it where this one is only viewed
                storage.before_write.append(functools.partial(t.refuse, f"changing {name} in place after a branch"))
            return tensor

        return make


def _fits(number: Any) -> bool:
    return type(number) is int and abs(number) < 2**62


def _lies_in(seen: View, order: Sequence[int]) -> bool:
    return 0 in seen.shape or layout.same(seen.shape, seen.strides, layout.dense(seen.shape, order))


def _read(arm: Subgraph, state: TensorState) -> Value:
    """What a tensor holds at the end of `arm`."""
    if state.storage not in arm.changed:
        return state.read()
    return TensorState(dataclasses.replace(state.storage, value=arm.changed[state.storage][1]), state.view).read()
