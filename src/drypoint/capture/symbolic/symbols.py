"""The symbols of one recording: where each gets its value, and what the program has assumed of them.

An early symbol is worked out from the call's arguments before the graph runs, and assumptions on it are guards. A late
one is bound inside the graph, and they are checks. When two sizes turn out to be one, the recording starts again
knowing that, so that sizes which are equal are always written alike.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

from drypoint.capture.symbolic import periods
from drypoint.capture.symbolic.search import satisfying
from drypoint.ir import control, sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Value, building, scalar
from drypoint.ir.sizes import Function, Size, Sym, Symbol
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source, items

LIMIT = 2**31  # on the size of a Python integer that becomes a symbol, so that a product of two cannot overflow
_LONGEST_TEXT = 500  # of a size
_REMAINDERS_TRIED = 64


def is_intricate(size: Size) -> bool:
    """Whether it should have a symbol of its own. In a loop, each step could double its formula."""
    return not isinstance(size, int) and len(repr(size)) > _LONGEST_TEXT


def _functions_in(size: Sym) -> list[Function]:
    return [atom for atoms, _ in size.terms for atom in atoms if isinstance(atom, Function)]


def _divided(size: Sym) -> Iterator[tuple[Symbol, int]]:
    """Each symbol under a quotient or a remainder, with the divisor."""
    for atom in _functions_in(size):
        if atom.name in ("//", "%") and isinstance(atom.right, int) and atom.right > 1:
            yield from ((symbol, atom.right) for symbol in sizes.symbols(atom.left))


def _ample(symbol: Symbol) -> int:
    """A value far above its hint."""
    value = max(symbol.hint, 2) * 1024
    return value if symbol.high is None else min(value, symbol.high)


@dataclass
class Knowledge:
    """What the attempts so far to record one call have found out."""

    names: dict[Hashable, str] = field(default_factory=dict)  # in the order of their first use
    definitions: dict[str, Size] = field(default_factory=dict)
    formulas: dict[str, Size] = field(default_factory=dict)  # for the symbols that definitions brought in
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    # By the id of a tensor from outside that overlaps others: their group, its offset, and the length of them all.
    shared: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    static: bool = False
    notes: set[Hashable] = field(default_factory=set)  # whatever else the next attempt must know from its start
    # The warnings that operators have given, by text and category, with the place of each that has not come again.
    warnings: dict[tuple[str, type[Warning]], tuple[str, int, Any] | None] = field(default_factory=dict)
    loops: dict[Hashable, Any] = field(default_factory=dict)  # what has been found out about each of Python's loops
    unrolled: bool = False  # whether recurrent layers must be, to be differentiated twice


class EqualHere(Exception):
    """An operator needs two sizes to be one, and on this path they are. Its operands get the second for the first."""


class Late(NamedTuple):
    """An integer of the graph, and the `size` to use for it. If that is not its symbol, a check compares them."""

    symbol: Sym
    size: Size


class TurnQuestions(Protocol):
    """The turn of a loop that is being recorded. It has symbols of its own, and answers the questions about them."""

    def size_of(self, number: Value) -> Size: ...

    def involves(self, item: object) -> bool: ...

    def known(self, condition: Condition) -> bool | None: ...

    def decide(self, condition: Condition, expected: bool) -> bool: ...


class SizeJoins(Protocol):
    """What has joined branches on sizes. It takes a join back where that would only narrow the recording."""

    def before_asking(self, gap: Size) -> None: ...

    def before_fixing(self, symbols: Collection[Symbol]) -> None: ...


class Assuming(Protocol):
    """A recording, as far as it takes assumptions: guards, and checks in the graph of the current scope."""

    scope_graph: Graph
    checked: bool
    exports: bool
    joiner: SizeJoins | None

    @property
    def turn(self) -> TurnQuestions | None: ...

    def guard(self, template: str, *operands: Any, label: str = "") -> None: ...

    def refuse(self, cause: str) -> NoReturn: ...


class Symbols:
    general_layouts = False  # whether torch is kept from the short cuts that only particular sizes allow

    def __init__(self, tracer: Assuming, knowledge: Knowledge) -> None:
        self.tracer, self.knowledge = tracer, knowledge
        self.values: dict[str, int] = {}  # in this call, or in the side of a branch that is being recorded
        self.given: dict[str, int] = {}  # of the early ones, in this call
        self.sources: dict[str, Source] = {}
        self.late: set[str] = set()
        self.local: set[str] = set()  # those of the late ones that exist only inside a loop
        self.shaping: set[str] = set()  # those in the sizes of tensors
        self.learned = False
        self.supposed: list[Condition] = []  # those on the inputs' sizes that lead to the side being recorded
        self._facts: dict[Condition, bool] = {}
        self._narrowed: dict[str, sizes.Range] = {}
        self._expressions: dict[Size, Source] = {}
        self._made: dict[str, Size] = {}
        self._unsolved: dict[Sym, None] = {}  # these are zero, though the sizes are not written so that it shows
        self._abbreviations: dict[Size, Size] = {}

    def name(self, key: Hashable, stem: str = "s") -> str:
        return self.knowledge.names.setdefault(key, f"{stem}{len(self.knowledge.names)}")

    def early(self, name: str, value: int, source: Source, low: int, high: int | None = None) -> Size:
        """The size to use for the integer at `source`."""
        if name not in self._made:
            self.sources[name], self.given[name] = source, value
            low, high = self.knowledge.ranges.get(name, (low, high))
            self.tracer.guard("{1} <= {0}" + " <= {2}" * (high is not None), source, low, high)
            self._made[name] = size = self._new(name, value, low, high)
            if name in self.knowledge.definitions:
                self.tracer.guard("{0} == {1}", source, self.expression(size))
        return self._made[name]

    def bound_later(self, value: int, low: int, high: int | None = None) -> Late:
        self.late.add(name := self.name(("late", len(self.late)), "u"))
        low, high = self.knowledge.ranges.get(name, (low, high))
        self._made[name] = self._new(name, value, low, high)
        return Late(sizes.symbol(name, low, high, value), self._made[name])

    def abbreviated(self, size: Size) -> Size:
        """A tensor's size, or a late symbol for it if it is intricate. Equal sizes get one symbol."""
        if is_intricate(size) and size not in self._abbreviations:
            symbol, found = self.bound_later(self.value(size), int(max(sizes.bounds(size)[0], 0)))
            if found == symbol:  # else an earlier attempt has needed the formula
                control.bind(scalar(size, DType.i64), size=symbol)
            self._abbreviations[size] = symbol if found == symbol else size
        return self._abbreviations.get(size, size)

    def _new(self, name: str, value: int, low: int, high: int | None) -> Size:
        self.values[name] = value
        if name in self.knowledge.definitions:
            return sizes.substitute(self.knowledge.definitions[name], self._current)
        return sizes.symbol(name, low, high, value)

    def _current(self, symbol: Symbol) -> Size:
        if symbol.name not in self._made:
            if (formula := self.knowledge.formulas.get(symbol.name)) is None:
                raise Unsupported("sizes that are met in another order at each attempt to record them")
            self.early(symbol.name, self.value(formula), self.expression(formula), symbol.low, symbol.high)
        return self._made[symbol.name]

    def value(self, size: Size) -> int:
        return size if type(size) is int else sizes.value_at(size, self.values)

    def holds(self, condition: Condition) -> bool:
        """Whether it holds in this call."""
        return condition.holds_at(self.value(condition.gap))

    def is_late(self, item: object) -> bool:
        return bool(self.late) and any(symbol.name in self.late for symbol in sizes.symbols(item))

    def is_of_input_shapes(self, size: Size) -> bool:
        """Whether its symbols are all early ones from the sizes of tensors."""
        return all(symbol.name in self.shaping and symbol.name not in self.late for symbol in sizes.symbols(size))

    def expression(self, size: Size) -> Any:
        """An early size, as an operand of guards."""
        if isinstance(size, int):
            return size
        if size not in self._expressions:
            names = list(dict.fromkeys(symbol.name for symbol in sizes.symbols(size)))
            template = sizes.as_python(size, lambda symbol: f"{{{names.index(symbol.name)}}}")
            operands = [self.sources[name] for name in names]
            self._expressions[size] = operands[0] if template == "({0})" else Source(template, *operands)
        return self._expressions[size]

    def expressions(self, shape: sizes.Shape) -> Any:
        return shape if all(type(size) is int for size in shape) else items([*map(self.expression, shape)])

    def known(self, condition: Condition) -> bool | None:
        """Whether `condition`, an == or a >=, holds, if that follows from what has been assumed so far."""
        relation, gap = condition
        if isinstance(gap, int):
            return condition.holds_at(gap)
        if condition in self._facts:
            return self._facts[condition]
        if self.tracer.turn and (answer := self.tracer.turn.known(condition)) is not None:
            return answer
        low, high = sizes.bounds(gap, self.range)
        if high < 0 or sizes.at_most(gap, -1):
            return False
        if relation == ">=":
            answer = True if low >= 0 or sizes.at_most(0, gap) else None
        else:
            answer = False if low > 0 or sizes.at_most(1, gap) else True if low == high else None
        return self.implied(condition) if answer is None and self.supposed else answer

    def implied(self, condition: Condition, *where: Condition) -> bool | None:
        """As `known`, by a slower search that sees through remainders. The conditions `where` are assumed too."""
        return periods.answer(condition, self._facts_on(condition.gap, where))

    def only_value(self, size: Size, *where: Condition) -> int | None:
        """The value of `size`, if what has been assumed and the conditions `where` leave it only one."""
        return periods.only_value(size, self._facts_on(size, where))

    def _facts_on(self, size: Size, more: Iterable[Condition]) -> frozenset[Condition]:
        found = {*sizes.symbols(size)}
        facts = [fact.taken(answer) for fact, answer in self._facts.items() if periods.only_symbol(fact.gap) in found]
        return frozenset([*facts, *(part for condition in more for part in condition.parts())])

    def is_shown_equal(self, a: Size, b: Size) -> bool:
        equal = Condition("==", a - b)
        return self.holds(equal) and bool(self.known(equal) or self.implied(equal))

    def has_shown(self, condition: Condition) -> bool:
        """A recording can start again with narrower ranges, so it need not draw on what it has assumed."""
        return bool(self.tracer.turn and self.tracer.turn.known(condition))

    def usual(self, condition: Condition) -> bool:
        """The answer for most sizes."""
        if self.general_layouts and condition.relation == "==":
            return condition.gap == 0
        if not self.general_layouts and (known := self.known(condition)) is not None:
            return known
        if self.general_layouts and any(sizes.functions(condition.gap)):  # strides may have cut a hint down to 1
            return condition.holds({symbol.name: _ample(symbol) for symbol in condition.symbols})
        return condition.holds_at(sizes.typical(condition.gap))

    def range(self, symbol: Symbol) -> sizes.Range:
        return self._narrowed.get(symbol.name) or (symbol.low, math.inf if symbol.high is None else symbol.high)

    def settled(self, shape: sizes.Shape) -> sizes.Shape:
        """`shape` without the symbols, and the quotients, that have only one value left."""

        def only(size: Size) -> Size:
            low, high = sizes.bounds(size, self.range)
            value = int(low) if low == high else self.only_value(size) if self.supposed else None
            return size if value is None else value

        functions = {**sizes.FUNCTIONS, "min": sizes.minimum, "max": sizes.maximum, "//": lambda a, b: only(a // b)}
        return tuple(sizes.evaluate(size, lambda symbol: only(sizes.of(symbol)), functions) for size in shape)

    def decide(self, condition: Condition, expected: bool = False) -> bool:
        if self.tracer.turn:
            return self.tracer.turn.decide(condition, expected)
        if (answer := self.known(condition)) is None:
            if self.tracer.joiner:
                self.tracer.joiner.before_asking(condition.gap)
            answer = self.choose(condition, expected)
            self._remember(condition, answer)
        if expected and not answer:
            raise Unsupported("sizes that do not fit an operator")
        if condition.relation == "==" and answer and any(symbol.name in self.shaping for symbol in condition.symbols):
            self._solve(condition.gap)
        return answer

    def choose(self, condition: Condition, expected: bool) -> bool:
        """Answer an open question as this call does, and see to it that the recording applies only if so."""
        relation, gap = condition
        answer = self.holds(condition)
        if self.is_late(gap):
            with building(self.tracer.scope_graph):
                holds = condition.predicate()
                control.check(holds if answer else ~holds, error=expected, message=control.STEERED)
                self.tracer.checked = True
        elif self.supposed:
            self._guard_in_side(condition.taken(answer))
        else:
            assert isinstance(gap, Sym)
            test = relation if answer else {"==": "!=", ">=": "<"}[relation]
            constant = dict(gap.terms).get((), 0)
            if gap.terms[0][1] < 0:  # as one would write it
                gap, constant, test = -gap, -constant, {">=": "<=", "<": ">"}.get(test, test)
            self.tracer.guard(f"{{0}} {test} {{1}}", self.expression(gap - constant), -constant)
        return answer

    def _guard_in_side(self, condition: Condition) -> None:
        """Hold to `condition` only the calls that take the side which is being recorded."""
        either = functools.reduce(Condition.both, self.supposed).opposite.either(condition)
        conditions = [condition, *self.supposed]
        held, *where = (f"{{{number}}} {each.relation} 0" for number, each in enumerate(conditions))
        operands = [self.expression(each.gap) for each in (*conditions, either)]
        self.tracer.guard(f"{{{len(conditions)}}} >= 0", *operands, label=f"{held} where {' and '.join(where)}")

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Around one side of a branch. Of what it assumes, only what guards see to is known afterwards."""
        facts, narrowed, values = dict(self._facts), dict(self._narrowed), dict(self.values)
        abbreviations, self._abbreviations = self._abbreviations, dict(self._abbreviations)
        supposed, self.supposed = self.supposed, list(self.supposed)
        try:
            yield
        finally:
            if self.supposed == supposed:
                facts |= {fact: answer for fact, answer in self._facts.items() if not self.is_late(fact.gap)}
                narrowed |= {name: limits for name, limits in self._narrowed.items() if name not in self.late}
            self._facts, self._narrowed, self._abbreviations, self.supposed = facts, narrowed, abbreviations, supposed
            self.values.update(values)

    def suppose(self, condition: Condition, answer: bool) -> None:
        """Take an answer for granted in the side that is being recorded, and give the symbols values that fit it."""
        if (values := self._values_with(condition.taken(answer))) is None:
            raise Unsupported(f"sizes with {condition.taken(answer)}")
        self.values.update(values)
        if not self.is_late(condition.gap):
            self.supposed.append(condition.taken(answer))
        shaping, self.shaping = self.shaping, set()  # so that a symbol with one value left stays a symbol
        self._remember(condition, answer)
        for part in condition.taken(answer).parts():
            self._remember(*((part.opposite, False) if part.relation == "!=" else (part, True)))
        self.shaping = shaping

    def _values_with(self, wanted: Condition) -> dict[str, int] | None:
        """For a condition on late symbols, the early ones keep theirs, since guards are made from those."""
        if not self.is_late(wanted.gap):
            early = [fact.taken(answer) for fact, answer in self._facts.items() if not self.is_late(fact.gap)]
            found = satisfying([*early, *wanted.parts()], self.values)
            # Operators are probed at those sizes, which must not take much more memory than the call does.
            return found if found and all(found[name] <= 2 * abs(n) + 256 for name, n in self.given.items()) else None

        def with_early_values(condition: Condition) -> Condition:
            gap = sizes.substitute(condition.gap, lambda s: sizes.of(s) if s.name in self.late else self.values[s.name])
            return condition._replace(gap=gap)

        known = [fact.taken(answer) for fact, answer in self._facts.items() if self.is_late(fact.gap)]
        return (
            dict(self.values)
            if self.holds(wanted)
            else satisfying([*map(with_early_values, [*known, wanted])], self.values)
        )

    def _remember(self, condition: Condition, answer: bool) -> None:
        self._facts[condition] = answer
        if condition.relation == "==":
            self._facts[Condition("==", -condition.gap)] = answer
        else:
            self._facts[condition.opposite] = not answer
        self._narrow(condition, answer)

    def _narrow(self, condition: Condition, answer: bool) -> None:
        relation, gap = condition
        gap = gap if relation == "==" else sizes.without_quotients(gap if answer else -gap - 1)
        symbol, scale, shift = sizes.linear(gap) or (None, 0, 0)
        if not isinstance(symbol, Symbol):
            return
        low, high = self.range(symbol)
        if relation == ">=":
            low, high = (max(low, -(shift // scale)), high) if scale > 0 else (low, min(high, shift // -scale))
        elif answer:
            low = high = -shift // scale
        else:
            low, high = low + (scale * low + shift == 0), high - (scale * high + shift == 0)
        self._narrowed[symbol.name] = low, high
        if low == high and symbol.name in self.shaping and not self._is_only_supposed(symbol):
            self.define(symbol, int(low))

    def _is_only_supposed(self, item: object) -> bool:
        """Whether what is known of the early symbols in `item` may hold only in this side of a branch."""
        return bool(self.supposed) and any(symbol.name not in self.late for symbol in sizes.symbols(item))

    def require_steady(self, item: object) -> None:
        """What changes from turn to turn of a loop can be neither fixed nor solved for."""
        if self.tracer.turn and self.tracer.turn.involves(item):
            self.tracer.refuse("a use of the counter, or of a number that changes with it, that needs a plain int")

    def fix(self, size: Size) -> int:
        self.require_steady(size)
        if not isinstance(size, int):
            fixed = Condition("==", size - self.value(size))
            if self._is_only_supposed(size) and not self.known(fixed):
                raise Unsupported("a size that one side needs as a plain number")
            self.decide(fixed, expected=False)
        return self.value(size)

    def fix_all(self, item: object) -> None:
        """Give up on the symbols in `item`. It returns only if there are none."""
        self.require_steady(item)
        self.solve_narrowly(item)
        if found := {symbol for symbol in sizes.symbols(item) if symbol.name not in self.local}:
            if self.tracer.joiner:
                self.tracer.joiner.before_fixing(found)
            self.knowledge.definitions.update({symbol.name: self.values[symbol.name] for symbol in found})
            self.restart()

    def unify(self, a: Size, b: Size) -> NoReturn:
        """An op needs two sizes to be the same."""
        if self.value(a) == self.value(b):
            self._solve(a - b)
            self.fix_all(a - b)
        else:  # eager broadcasts a size that happens to be 1, or raises
            self.fix_all(tuple(size for size in (a, b) if self.value(size) == 1))
        raise Unsupported(f"an operator on sizes {self.value(a)} and {self.value(b)}")

    def _solve(self, gap: Size) -> None:
        """Start again, knowing more about why `gap` is zero, if there is more to know."""
        if isinstance(gap, int) or (self.supposed and not self.is_late(gap)):
            return
        self.require_steady(gap)
        if (last := self._last_symbol(gap)) and (rest := sizes.divide(gap, last[1])) is not None:
            self.define(last[0], sizes.of(last[0]) - rest)
        for atom in _functions_in(gap):
            if atom.name in ("min", "max"):
                step = atom.right - atom.left
                tie = (self._replaced(gap, atom, atom.left) == 0) == (atom.name == "min")
                self._bound(step if self.value(step) > 0 or (self.value(step) == 0 and tie) else -step)
        if (line := sizes.linear(sizes.without_quotients(gap))) and isinstance(line[0], Symbol):
            self._narrow(Condition(">=", -gap), True)
            self._bound(gap)
        for symbol, divisor in _divided(gap):
            if self._holds_at_one_remainder(gap, symbol, divisor):
                self._split(symbol, divisor)
        self._unsolved[gap] = None
        if self.tracer.exports:  # what one path needs must not restrict the others, and so becomes a case of its own
            self.solve_narrowly(gap)

    def _holds_at_one_remainder(self, gap: Sym, symbol: Symbol, divisor: int) -> bool:
        """Whether `gap` seems to be zero only where `symbol` has the remainder that it has now."""
        steps = (step for size in range(1, min(divisor, _REMAINDERS_TRIED)) for step in (size, -size))
        others = ({**self.values, symbol.name: self.values[symbol.name] + step} for step in steps)
        return not any(map(Condition("==", gap).holds, others))

    def solve_narrowly(self, item: object) -> None:
        """Start again such that what is known of the symbols in `item` shows, even if fewer sizes are served then."""
        if self._is_only_supposed(item):
            raise Unsupported("sizes that must be written otherwise on one side")
        wanted = set(sizes.symbols(item))
        for gap in reversed(self._unsolved):
            for symbol, divisor in _divided(gap):
                if symbol in wanted:
                    self._split(symbol, divisor)

    @staticmethod
    def _replaced(size: Sym, atom: Function, new: Size) -> Size:
        return size + (new - sizes.of(atom)) * dict(size.terms).get((atom,), 0)

    def _last_symbol(self, size: Sym) -> tuple[Symbol, int] | None:
        """The symbol met last, and its coefficient, if it has a term to itself and is in no other."""
        found, order = list(sizes.symbols(size)), list(self._made)
        last = max(found, key=lambda symbol: (symbol.name in self.late, order.index(symbol.name)))
        scale = dict(size.terms).get((last,))
        return (last, scale) if scale and found.count(last) == 1 else None

    def _bound(self, gap: Size) -> None:
        """Start again such that `gap >= 0` follows from the symbols' ranges, if that can be arranged."""
        gap = sizes.without_quotients(gap)
        if isinstance(gap, int) or self._is_only_supposed(gap) or not (last := self._last_symbol(gap)):
            return
        symbol, scale = last
        if sizes.linear(gap):
            self._narrow(Condition(">=", gap), True)
            low, high = self.range(symbol)
            self.knowledge.ranges[symbol.name] = int(low), None if high == math.inf else int(high)
            self.restart()
        if abs(scale) == 1 and gap not in self._made.values():  # else a definition would be undone, without end
            self._introduce(symbol, gap, 0, lambda slack: sizes.of(symbol) + (slack - gap) * scale)

    def _split(self, symbol: Symbol, divisor: int) -> None:
        rest = self.values[symbol.name] % divisor
        low = -((rest - symbol.low) // divisor)
        self._introduce(symbol, sizes.of(symbol) // divisor, low, lambda part: part * divisor + rest)

    def _introduce(self, symbol: Symbol, formula: Size, low: int, definition: Callable[[Sym], Size]) -> None:
        """Define `symbol` through a new one, which stands for `formula`."""
        if not (self.is_late(formula) or self.supposed):
            self.knowledge.formulas[name := self.name((symbol.name, "part"))] = formula
            self.define(symbol, definition(sizes.symbol(name, low, None, self.value(formula))))

    def define(self, symbol: Symbol, size: Size) -> NoReturn:
        self.knowledge.definitions[symbol.name] = size
        self.restart()

    def restart(self) -> NoReturn:
        self.learned = True
        self.tracer.refuse("sizes that keep turning out to be related")
