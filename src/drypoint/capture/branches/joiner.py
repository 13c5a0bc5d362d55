"""The hooks with which a recording takes both sides of a branch, one after the other, and goes on only once.

Joining is a guess. Whatever stands in its way starts the recording again, with that branch decided as any other is.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch

from drypoint.capture.branches import candidates, questions
from drypoint.capture.branches.aliases import Aliases
from drypoint.capture.branches.candidates import Candidate, PickedList
from drypoint.capture.branches.choices import may_divide_by_zero
from drypoint.capture.branches.meeting import Meeting, Side
from drypoint.capture.branches.questions import Question
from drypoint.capture.loops.heap import Heap
from drypoint.capture.subgraphs import region as subgraph
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.symbolic.symnodes import as_size
from drypoint.capture.tensors.memory import TracedTensor, is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.calls import has_custom_calls
from drypoint.host.internals import TensorBase
from drypoint.ir import control, sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.sizes import Function, Size, Symbol
from drypoint.pytrace import kinds
from drypoint.pytrace.hooks import Abandoned, Operator
from drypoint.pytrace.refusals import SourceLine, Unsupported
from drypoint.pytrace.regions import Region
from drypoint.pytrace.rules.io_and_random import is_output, output_if
from drypoint.pytrace.sides import RunningBranch
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.undo import Effect

_MOST_WIDENED = 3  # branches inside each other, each of which doubles the code up to its end
_CACHED = type(functools.cache(print))  # such a function is an effect only if it does nothing but give output


class Obstacle(NamedTuple):
    """A note of why the branch at `place` is not joined."""

    place: SourceLine
    cause: str


class Joiner:
    """With `on_values`, branches on tensors' values are joined. `on_sizes` picks among those on the inputs' sizes."""

    def __init__(self, t: TorchTracer, on_values: bool, on_sizes: Callable[[Condition], bool]) -> None:
        self.t, self._on_values, self._on_sizes = t, on_values, on_sizes
        self.depth = 0  # how many sides are being recorded
        self.aliases = Aliases(t, self._give_up)
        self._joined: set[Region] = set()
        self._guessing: set[Region] = set()  # those after which the program knows less of a number or a size
        self._widened = 0  # how many of the sides being recorded go on past the place where they first meet
        self._on_symbols: dict[Symbol, set[Region]] = {}  # the joined branches on the inputs' sizes
        self._indicated: dict[Function, set[Region]] = {}  # by the part of a size that tells which side was taken

    def _wants(self, condition: Condition | None) -> bool:
        if condition is None or self.t.symbols.is_late(condition.gap):
            return self._on_values or self.depth > 0
        return self._on_sizes(condition)

    def _may_join(self, region: Region | None = None) -> bool:
        """Autograd cannot follow a `cond`, and a rolled loop or a `while_loop`'s test has its own way with branches."""
        t = self.t
        is_busy = t.tape.values or t.numbers.supposing or t.turn or t.device or internals.are_transforms_active()
        return not (is_busy or region in t.notes)

    # Hooks that leave a question open

    def compared(self, a: Any, b: Any, op: Operator) -> Any:
        numbers = [node_of(x) or type(x) in (int, float) for x in (a, b)]
        if all(numbers) and (node_of(a) or node_of(b)) and self._may_join():
            return questions.compared(self.t, a, b, op, self._wants)
        return self.t.binary(a, b, op)

    def tested_callee(self, function: Any) -> Any:
        t, (plain, owner) = self.t, _taken_apart(function)
        callee = t.callee(function)
        if not (questions.is_asking(plain) and (plain is bool or self._wants(None)) and self._may_join()):
            return callee

        def call(*args: Any, **kwargs: Any) -> Any:
            if not all(questions.is_plain_operand(t, x) for x in (*owner, *args, *kwargs.values())):
                return callee(*args, **kwargs)
            if plain is bool and len(args) == 1:
                return questions.truth_of(t, args[0], self._wants)
            return questions.left_open(t, lambda: callee(*args, **kwargs))

        return call

    def listed_callee(self, function: Any) -> Any:
        t, (plain, owner) = self.t, _taken_apart(function)
        if plain is TensorBase.tolist and owner and self._wants(None) and self._may_join():
            if t.unwatched(candidates.count_candidates, t, *owner) is not None and len(owner[0].state.view.shape) == 1:
                return lambda: PickedList(t, t.operate(torch.clone, *owner))
        return t.callee(function)

    def candidates(self, value: Any, region: Region) -> Any:
        """What a `for` loop runs over."""
        t, is_list = self.t, type(value) is PickedList
        indices = value.indices if is_list else value
        may_join = self._wants(None) and self._may_join(region)
        count = t.unwatched(candidates.count_candidates, t, indices) if may_join else None
        if count is None:
            return t.looped_over(value)
        on_write = None if is_list else functools.partial(self._give_up, [region], "changing the indices in place")
        return t.unwatched(candidates.candidates, t, indices, count, on_write)

    def asserted(self, value: Any, passing: bool) -> bool:
        """The test of a branch that raises unless it is `passing`. Inside a side, that is a check of that side."""
        t = self.t
        if not (self.depth and self._may_join()) or t.unwatched(t.is_in_try):
            return t.truth(value)
        if type(question := questions.truth_of(t, value, self._wants)) is bool:
            return question
        t.unwatched(self._assert, question, passing)
        return passing

    def _assert(self, question: Question, passing: bool) -> None:
        self.t.locate()
        holds = question.predicate() if passing else ~question.predicate()
        control.check(holds, error=True, message="the code raises an exception")
        if isinstance(question.subject, Condition):
            self.t.symbols.suppose(question.subject, question.wanted == passing)

    # The hooks of a region

    def branching(self, value: Any, *held: Any) -> tuple[list[Any] | None, Any]:
        """What the frame goes on with where the sides meet, or None and what it takes one of them with.

        `held` are the frame's cells, the branch's region, and a wider one to fall back on or None.
        """
        t, (*cells, region, wider), item = self.t, held, []
        if region in t.notes and self._may_widen(wider, value):
            region = wider
        if region.is_loop:
            if type(value) is not Candidate:
                return None, value
            predicate, *item = t.unwatched(value.make)
            question: Any = Question.of(t, predicate)
        elif region.is_short_circuit and not (type(value) is Question or node_of(value)):
            return None, value
        elif not self._may_join(region):
            return None, t.truth(value)
        elif type(question := questions.truth_of(t, value, self._wants)) is bool:
            return None, question
        running = t.unwatched(RunningBranch, region, sys._getframe(2), cells, t.run_part)
        self._widened += region is wider
        try:
            return t.unwatched(self._join, running, question, item), None
        finally:
            self._widened -= region is wider

    def _may_widen(self, wider: Region | None, value: Any) -> bool:
        """Where the sides of a branch on the inputs' sizes cannot meet at once, each may go on alone for a while."""
        condition = questions.as_condition(value)
        is_early = condition is not None and not self.t.symbols.is_late(condition.gap)
        return bool(wider) and is_early and self._widened < _MOST_WIDENED

    def leaving_side(self, *stacked: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return stacked, dict(sys._getframe(2).f_locals)

    def _join(self, running: RunningBranch, question: Question, item: list[Any]) -> list[Any]:
        t, region, variables = self.t, running.region, running.variables()
        with self._blaming(region):
            t.locate()
            before = Heap(t, variables | self._other_objects(), {})
            hidden = [name for name, leaf in zip(before.names, before.leaves) if _has_hidden_state(leaf)]
            if not self._may_join() or (hidden := [*before.hidden, *hidden]):
                raise Unsupported(hidden[0] if hidden else "gradients")
            taken, late = self._taken(question), {*t.symbols.late}
            yes, no = (
                self._side(running, question, answer, taken, before, variables, item) for answer in (True, False)
            )
            young = {*map(id, yes.heap.mutable.values())} - {*map(id, before.mutable.values())}
            if name := yes.heap.difference(no.heap, young):
                raise Unsupported(f"{name}, which its sides leave in different forms")
            t.locate()
            meeting = Meeting(t, region, question, (yes, no), self.aliases, t.symbols.late - late)
            left = no.heap.filled(meeting.leaves(taken))
            if any(value is MISSING and variables.get(name, value) is not value for name, value in left.items()):
                raise Unsupported("deleting a variable")
        self.aliases.forget(made := [*yes.made, *no.made])
        for storage in made:
            self.aliases.outdate(storage, [region], "keeping a tensor of one side of a branch for later")
        self._joined.add(region)
        self._guessing.update([region] * meeting.guesses)
        if question.condition and not t.symbols.is_late(question.condition.gap):
            for symbol in question.condition.symbols:
                self._on_symbols.setdefault(symbol, set()).add(region)
        for indicator in meeting.indicators:
            self._indicated.setdefault(indicator, set()).add(region)
        return running.skipped(left)

    def _other_objects(self) -> dict[str, Any]:
        """Those of the call's own that a side can reach through objects from outside."""
        t = self.t
        kept = [x.get() for x, tokens in t.pending.items() if tokens and type(x) is contextvars.ContextVar]
        return {"what the call has stored": (*kept, *t.policy.restored_objects())}

    def _taken(self, question: Question) -> bool | None:
        """The answer in this call, if there is data to tell."""
        t = self.t
        if t.exports or t.policy.is_blind:
            return None
        if isinstance(question.subject, Condition):
            return t.symbols.holds(question.subject) == question.wanted
        return t.really(bool, t.policy.evaluate(question.subject))

    def _side(
        self,
        running: RunningBranch,
        question: Question,
        answer: bool,
        taken: bool | None,
        before: Heap,
        variables: dict[str, Any],
        item: list[Any],
    ) -> Side:
        t, heaps, first, state = self.t, [], self.t.recorder.storages_made, self._unjoinable_state(before)

        def work(_: Any) -> None:
            heaps.append(t.unwatched(lambda: Heap(t, before.mutable | running.side(answer, variables, *item), {})))

        blind, t.policy.is_blind, effects = t.policy.is_blind, taken is not answer, len(t.effects)
        self.depth += 1
        try:
            with t.knowing_apart():
                if isinstance(question.subject, Condition):
                    t.symbols.suppose(question.subject, question.wanted == answer)
                arm = subgraph(t, "then" if answer else "otherwise", work, effects=True)
        finally:
            t.policy.is_blind = blind
            self.depth -= 1
        if t.tape.values or state != self._unjoinable_state(before) or heaps[0].hidden:
            raise Unsupported("gradients, or a change to a mode or to a tensor's attributes")
        where = question.condition and question.condition.taken(answer)
        t.effects[effects:] = [self._only_where(where, effect) for effect in t.effects[effects:]]
        if has_custom_calls(arm.graph.nodes) and not t.exports:
            raise Unsupported("a custom operator")
        before.filled(before.leaves)
        if question.condition:
            self._forget_layouts([*before.leaves, *(twin.tensor for twin in t.inputs.twins.values())])
        alive = filter(None, (reference() for reference in reversed(t.evaluator.storages)))
        newest = itertools.takewhile(lambda storage: storage.serial > first or not storage.serial, alive)
        return Side(arm, heaps[0], [storage for storage in newest if storage.graph is arm.graph])

    def _only_where(self, condition: Condition | None, effect: Effect) -> Effect:
        """An effect of one side. A message, as that the input gets padded, can follow the inputs' sizes."""
        t, (function, args, kwargs) = self.t, effect
        is_message = is_output(function) or type(function) is _CACHED
        if not t.policy.is_visible(function) or (is_message and t.exports):  # a program gives no messages
            return effect
        is_early = condition and not t.symbols.is_late(condition.gap) and self._is_early([args, [*kwargs.values()]])
        if not (condition and is_message and is_early):
            raise Unsupported("changing Python's objects, or printing, in a branch or a loop")
        return Effect(functools.partial(output_if, function), (t.numbers.of_size(condition.margin), *args), kwargs)

    def _is_early(self, part: Any) -> bool:
        """Whether a part of a message can be made before the graph runs, whichever side the call takes."""
        if type(part) in (tuple, list, Deferred):
            return all(map(self._is_early, part.args if type(part) is Deferred else part))
        if (size := as_size(part)) is not None:
            return not (self.t.symbols.is_late(size) or may_divide_by_zero(size))
        return kinds.is_constant(part) or id(part) in self.t.known

    def _forget_layouts(self, leaves: list[Any]) -> None:
        """torch remembers whether a tensor is contiguous, which may have been so only in the side that asked."""
        for x in leaves:
            if type(x) is TracedTensor and not is_wrapper(x) and any(sizes.symbols(x.state.view.shape)):
                internals.set_data(x, self.t.recorder.wrap(x.state))

    def _unjoinable_state(self, heap: Heap) -> tuple[Any, ...]:
        """What a side must leave as it was."""
        t, tensors = self.t, [leaf for leaf in heap.leaves if type(leaf) is TracedTensor]
        now = {(getter, *key): (getter(*key), old) for (getter, *key), (_, old) in t.settings.items()}
        return (
            {key: value for key, (value, old) in now.items() if value != old},
            (torch.is_grad_enabled(), t.inference, {id(x): len(tokens) for x, tokens in t.pending.items() if tokens}),
            [id(t.part(real, "grad")) for real in t.gradients.values()],
            [(x.state.serial, x.requires_grad, [*map(id, vars(x).values())]) for x in tensors],
        )

    # Giving up

    def before_asking(self, gap: Size) -> None:
        """A guard or a fork on which side was taken would undo what joining has gained."""
        if self._indicated and (regions := {r for atom in sizes.functions(gap) for r in self._indicated.get(atom, ())}):
            self._give_up(regions, "a later question about a number that its sides set to different things")

    def before_fixing(self, symbols: Collection[Symbol]) -> None:
        """It may be only a join that has made a size too intricate for an operator."""
        if regions := {region for symbol in symbols for region in self._on_symbols.get(symbol, ())}:
            self._give_up(regions, "a later operator that needs plain numbers for its sizes")

    @contextlib.contextmanager
    def _blaming(self, region: Region) -> Iterator[None]:
        t, knowledge, loops = self.t, self.t.symbols.knowledge, len(self.t.loops.open)
        late = {name: (knowledge.definitions.get(name), knowledge.ranges.get(name)) for name in t.symbols.late}
        try:
            yield
        except (Exception, Abandoned) as error:
            if t.interruption or t.budget < 0 or (len(t.loops.open) > loops and not t.policy.has_learned()):
                raise
            if t.policy.has_learned() and all(self._holds_outside(name, *old) for name, old in late.items()):
                raise
            cause = t.refusal.cause if t.refusal else str(error)
            self._give_up(self.aliases.blamed.get(cause, [region]), cause)

    def _holds_outside(self, name: str, definition: Any, limits: Any) -> bool:
        """Whether what a side has found out about an earlier symbol seems to hold on the other side too."""
        symbols = self.t.symbols
        if symbols.knowledge.ranges.get(name) != limits:
            return False
        if (new := symbols.knowledge.definitions.get(name)) is None or new == definition:
            return True
        is_so_now = Condition("==", new - symbols.values[name]).holds(symbols.values)
        return not isinstance(new, int) and (self.t.exports or is_so_now)

    def _give_up(self, regions: Iterable[Region], cause: str) -> NoReturn:
        self._note(regions, cause)
        self.t.policy.start_again_despite_refusal()

    def _note(self, regions: Iterable[Region], cause: str) -> None:
        for region in regions:
            place = SourceLine(region.flow.code.co_filename, region.line)
            self.t.notes.update((region, Obstacle(place, cause)))
        self.t.policy.forget_late_symbols()

    def learn_from(self, cause: str) -> bool:
        """Whether another attempt, after a refusal, will join less."""
        if blamed := self.aliases.blamed.get(cause) or self._guessing or self._joined:
            self._note(blamed, cause)
        return bool(blamed)


def _taken_apart(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """A method's function and its instance."""
    if type(function) is MethodType:
        return function.__func__, (function.__self__,)
    if type(function) in kinds.C_CALLABLES and issubclass(type(getattr(function, "__self__", None)), TensorBase):
        return kinds.unbound(function), (function.__self__,)
    return function, ()


def _has_hidden_state(leaf: Any) -> bool:
    return isinstance(leaf, kinds.Transient) and type(leaf) not in (Question, PickedList)
