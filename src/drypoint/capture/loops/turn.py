"""The recording of one way through one turn of a loop, with a symbol for the number of the turn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.tensors.inputs import give_history
from drypoint.capture.tensors.memory import Storage, TensorState, TracedTensor, is_wrapper, next_serial
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir import control, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node, Value, building, scalar
from drypoint.ir.sizes import Size, Sym
from drypoint.pytrace.sources import MISSING

_MAX_FORKS = 8
_TRIED = 256  # values of the counter, at either end, among which one that fits a path is looked for


class Fork(NamedTuple):
    """A question that the turns answer differently. The input of the check `marker` is its predicate."""

    marker: Node
    answer: bool
    condition: Condition | None


class Entry(NamedTuple):
    """A tensor as a turn first has it. Gradients end at its `leaf`, which it has if they are followed."""

    tensor: TracedTensor
    leaf: TracedTensor | None
    history: Any
    state: TensorState

    @property
    def has_gained_history(self) -> bool:
        return self.tensor.grad_fn is not self.history


class Turn:
    """Answers the questions about its own symbols and values, the first of them as `plan` says.

    Operators get an alias for each tensor from before the turn, so that autograd's graph of the turn stands apart.
    Those on the storages in `tracked` follow gradients in any case.
    """

    def __init__(self, t: TensorTracer, counter: Sym, length: Size | None, plan: Sequence[bool] | None) -> None:
        self.t, self.counter, self.length, self.plan = t, counter, length, plan
        (self._symbol,) = sizes.symbols(counter)
        self.graph = Graph("body")
        self.forks: list[Fork] = []
        self.names = {self._symbol.name}  # of its own symbols
        self.aliases: dict[int, tuple[TracedTensor, Entry]] = {}  # by the id of the original
        self.entries: list[Entry] = []
        self.tracked: set[Storage] = set()
        self.differs_at_first = False  # whether it has asked something that only the first turns answer otherwise
        self._sizes: dict[tuple[Graph, Value], Size] = {}
        self.indexed: list[list[Any]] = []  # lists that it has read as if it were the first turn
        self._originals: dict[int, TracedTensor] = {}
        self._facts: dict[Condition, bool] = {}
        self._first_serial = next_serial()

    @contextlib.contextmanager
    def recording(self, graph: Graph) -> Iterator[None]:
        t, symbols = self.t, self.t.symbols
        self._outer, self._outer_graph, self._graph = t.turn, t.scope_graph, graph
        self._earlier = symbols.late - self.names
        symbols.late.add(self._symbol.name)
        self._choose_turn()
        supposing, t.numbers.supposing, t.turn = t.numbers.supposing, self.suppose, self
        recipes = len(t.recorder.recipes)
        try:
            with t.inside(graph):
                yield
        finally:
            t.numbers.supposing, t.turn = supposing, self._outer
            self.names = symbols.late - self._earlier
            for key in [*t.recorder.recipes][recipes:]:  # they may rest on what is known only here
                if any(name in repr(key[1:]) for name in self.names):
                    del t.recorder.recipes[key]
            torch.clear_autocast_cache()

    # Questions

    def owns(self, item: object) -> bool:
        late = self.t.symbols.late
        return any(x.name in late and x.name not in self._earlier for x in sizes.symbols(item))

    def involves(self, item: object) -> bool:
        """Whether `item` has a symbol of this turn, or of one around it."""
        return self.owns(item) or (self._outer is not None and self._outer.involves(item))

    def known(self, condition: Condition) -> bool | None:
        if not self.owns(condition.gap):
            return self._outer and self._outer.known(condition)  # type: ignore[return-value]
        if condition in self._facts:
            return self._facts[condition]
        gap = condition.gap
        if condition.relation == "==":
            return False if self._is_never_negative(gap - 1) or self._is_never_negative(-gap - 1) else None
        return True if self._is_never_negative(gap) else False if self._is_never_negative(-gap - 1) else None

    def _is_never_negative(self, size: Size) -> bool:
        holding = [fact.taken(answer) for fact, answer in self._facts.items()]
        if any(fact.relation == ">=" and sizes.at_most(fact.gap, size) for fact in holding):
            return True
        first, slope = self.at(size, 0), self.slope(size)
        if slope is None or slope == 0:
            return False
        if not sizes.at_most(0, slope):
            if self.length is None or not sizes.at_most(slope, 0):
                return False
            first += slope * (self.length - 1)
        return bool(self.t.symbols.known(Condition(">=", first)))

    def at(self, size: Size, turn: Size) -> Size:
        """`size` in the turn of that number."""
        return sizes.substitute(size, lambda symbol: turn if symbol == self._symbol else sizes.of(symbol))

    def slope(self, size: Size) -> Size | None:
        """By how much `size` grows from turn to turn, if that is always the same."""
        slope = self.at(size, 1) - self.at(size, 0)
        return slope if self.at(size, 0) + slope * self.counter == size else None

    def decide(self, condition: Condition, expected: bool) -> bool:
        t, symbols = self.t, self.t.symbols
        if not self.owns(condition.gap):  # what holds for all turns is settled before the loop
            inner, t.turn, t.scope_graph = t.scope_graph, self._outer, self._outer_graph
            try:
                with building(self._outer_graph):
                    return symbols.decide(condition, expected)
            finally:
                t.turn, t.scope_graph = self, inner
        if (answer := symbols.known(condition)) is not None:
            if expected and not answer:
                t.refuse("sizes that do not fit an operator")
            return answer
        with building(t.scope_graph):
            if expected:
                control.check(condition.predicate(), error=True, message="an index or a size in a loop is out of range")
            else:
                later = Condition(condition.relation, self.at(condition.gap, self.counter + 2))
                self.differs_at_first |= self._is_evident(later)
            answer = expected or self._fork(condition.predicate(), condition)
        if t.scope_graph is self._graph:
            self._facts[condition] = answer
            self._choose_turn()
        return answer

    @staticmethod
    def _is_evident(condition: Condition) -> bool:
        gap = condition.gap
        return sizes.at_most(int(condition.relation == "=="), gap) or sizes.at_most(gap, -1)

    def suppose(self, predicate: Value) -> bool:
        if self.t.policy.is_constant(predicate):
            return self.t.policy.decide(predicate)
        return self._fork(predicate, None)

    def _fork(self, predicate: Value, condition: Condition | None) -> bool:
        if self.plan is None or self.t.scope_graph is not self._graph:
            self.t.refuse("a branch on what changes from turn to turn, inside a cond or a backward pass")
        if len(self.forks) == _MAX_FORKS:
            self.t.refuse(f"more than {_MAX_FORKS} branches in one turn")
        answer = self.plan[len(self.forks)] if len(self.forks) < len(self.plan) else True
        with building(self._graph):
            control.check(predicate, error=False, message=control.STEERED)
        self.forks.append(Fork(self._graph.nodes[-1], answer, condition))
        return answer

    def _choose_turn(self) -> None:
        """Operators are probed at the symbols' values, so the counter gets one that leads here."""
        values, name = self.t.symbols.values, self._symbol.name
        end = _TRIED if self.length is None else self.t.symbols.value(self.length)
        for values[name] in (*range(min(end, _TRIED)), *range(max(end - _TRIED, 0), end)):
            if all(fact.holds(values) == answer for fact, answer in self._facts.items()):
                return
        values[name] = 0

    def first_item(self, items: list[Any], index: Size) -> Any:
        """What `items[index]` is in the first turn, or MISSING. That serves only to find out that the list grows."""
        first = self.at(index, 0)
        if first == index or not isinstance(first, int) or not -len(items) <= first < len(items):
            return MISSING
        self.indexed.append(items)
        return items[first]

    def size_of(self, number: Value) -> Size:
        """An integer of the graph, as a size that is known until the end of the turn."""
        if (key := (self.t.scope_graph, number)) not in self._sizes:
            with building(self.t.scope_graph):
                message = "an integer that a loop uses as a size or a position is negative or too large"
                control.check((number >= 0) & (number < LIMIT), error=True, message=message)
                self._sizes[key] = symbol = new_symbol(self.t, LIMIT)
                control.bind(number, size=symbol, in_range=True)
        return self._sizes[key]

    @property
    def sizes_from_data(self) -> set[str]:
        """The names of the symbols that `size_of` has given."""
        return {symbol.name for symbol in sizes.symbols((*self._sizes.values(),))}

    def index(self, number: Value, size: Size) -> Size:
        """An integer of the graph, as a position along an axis of `size`."""
        length = scalar(size, DType.i64)
        position = pw.where(number < 0, number + length, number)
        control.check((position >= 0) & (position < length), error=True, message=control.BAD_INDEX)
        symbol = new_symbol(self.t, size)
        control.bind(position, size=symbol, in_range=True)
        self._facts[Condition(">=", size - 1 - symbol)] = True
        return symbol

    # Tensors

    def enter(self, state: TensorState, tracked: bool) -> Entry:
        tensor, leaf = self.t.recorder.wrap(state), None
        if tracked:
            leaf = self.t.recorder.wrap(TensorState(state.storage, state.view))
            leaf.requires_grad_()
            tensor = give_history(tensor, leaf)
            tensor.grad_fn.set_materialize_grads(False)  # type: ignore[union-attr]
        self.entries.append(Entry(tensor, leaf, tensor.grad_fn, tensor.state))
        return self.entries[-1]

    def has_made(self, tensor: Any) -> bool:
        """Whether the program's code has made `tensor` in this turn."""
        is_new = type(tensor) is TracedTensor and tensor.state.serial > self._first_serial
        return is_new and tensor.state.outside is None and not any(tensor is x.tensor for x in self.entries)

    def alias(self, tensor: TracedTensor) -> TracedTensor:
        if tensor.state.serial > self._first_serial and tensor.state.outside is None:
            return tensor
        tensor = self._outer.alias(tensor) if self._outer else tensor
        if is_wrapper(tensor):
            self.t.refuse(f"the tensor subclass {tensor.state.cls.__name__}")
        if id(tensor) not in self.aliases:
            old = tensor.state
            state = TensorState(old.storage, old.view, old.value, old.epoch, cls=old.cls)
            entry = self.t.really(self.enter, state, tensor.requires_grad or old.storage in self.tracked)
            self.aliases[id(tensor)], self._originals[id(entry.tensor)] = (tensor, entry), tensor
        return self.aliases[id(tensor)][1].tensor

    def original(self, tensor: TracedTensor) -> TracedTensor:
        tensor = self._originals.get(id(tensor), tensor)
        return self._outer.original(tensor) if self._outer else tensor


def new_symbol(t: TensorTracer, end: Size | None, hint: int = 0) -> Sym:
    """A late symbol for a number from 0 up to, but without, `end`. Nothing that an attempt learns applies to it."""
    symbols = t.symbols
    name = symbols.name(("in a loop", len(symbols.late)), "t")
    symbols.late.add(name)
    symbols.values[name] = hint
    return sizes.symbol(name, 0, end - 1 if isinstance(end, int) and end > 1 else None, hint)
