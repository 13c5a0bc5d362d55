"""The symbols of one path of an export. A question about sizes is a fork, and a requirement is a restriction.

No data depends on the symbols' values, so a path that the example does not take is recorded with others that fit it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

from drypoint.capture.symbolic import periods
from drypoint.capture.symbolic.search import range_for, satisfying
from drypoint.capture.symbolic.symbols import EqualHere, Late, Symbols
from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.sizes.findings import Case, Findings, Reason
from drypoint.exporting.tracing.explorer import Branching
from drypoint.exporting.tracing.forks import Forks
from drypoint.ir import control, ops, sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import building, cursor
from drypoint.ir.sizes import Size, Symbol
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source

_MAX_CASES = 16
_NOWHERE = Source("None")  # an export has no guards, so no symbol needs a source


def _rewritten(size: Size, new: dict[Symbol, Size]) -> Size:
    return sizes.substitute(size, lambda symbol: _rewritten(new[symbol], new) if symbol in new else sizes.of(symbol))


class PathSymbols(Symbols):
    tracer: TorchTracer
    general_layouts = True

    def __init__(self, forks: Forks, findings: Findings) -> None:
        shared = findings.knowledge
        own: dict[str, Any] = {name: dict(getattr(shared, name)) for name in ("definitions", "formulas", "ranges")}
        super().__init__(forks.tracer, dataclasses.replace(shared, **own))
        self.findings, self.forks, self.plan, self.policy = findings, forks, forks.plan, forks.policy
        self.facts: list[Condition] = []
        self.declared: dict[str, Size] = {}
        self._special: dict[Symbol, Size] = {}  # what the cases that hold on this path make of the inputs' symbols
        self._formulas: dict[Symbol, Size] = {}
        self._general: dict[Size, Size] = {}
        self._origins: dict[str, Hashable] = {}
        self.asked = 0  # how often something has depended on the facts of this path
        self.meets_remainder = False  # whether Python has forked on the remainder of a size
        self._identity = False
        self._outer_facts: int | None = None  # inside a side of a joined branch, how many are from before it
        self._rewritable: set[Size] = set()
        self._rewritten: set[tuple[int, frozenset[Size]]] = set()  # by an operator's number, the pairs it has met
        self._reason: Reason | None = None

    # The sizes of the inputs

    def start(self) -> None:
        findings = self.findings
        for name, variable in sorted(findings.variables.items(), key=lambda item: bool(item[1].kind)):
            self.declared[name] = self.early(name, self.plan.values[name], _NOWHERE, variable.low, variable.high)
            self.shaping.update(symbol.name for symbol in sizes.symbols(self.declared[name]))
        for name, variable in findings.variables.items():
            if variable.limited and name in self.knowledge.definitions:
                self.decide(Condition(">=", self.declared[name] - variable.low), True)
                self.decide(Condition(">=", 0 if variable.high is None else variable.high - self.declared[name]), True)
        for case in findings.cases:
            present = all(s.name in self.values and s not in self._special for c in case.conditions for s in c.symbols)
            cursor.location = case.place
            if present and all(self.decide(condition) for condition in case.conditions):
                self._enter(case)

    def name(self, key: Hashable, stem: str = "s") -> str:
        names = self.knowledge.names
        if key not in names:
            taken = {*names.values(), *self.findings.variables}
            names[key] = next(name for number in range(len(taken) + 1) if (name := f"{stem}{number}") not in taken)
        return names[key]

    def bound_later(self, value: int, low: int, high: int | None = None) -> Late:
        """Paths name their late symbols alike, so that they can merge, but each finds out about them for itself."""
        name = self.name(("late", len(self.late)), "u")
        self._origins[name] = name, self.findings.lessons, *(fork.answer for fork in self.forks.taken)
        for table, found in self.findings.late.get(self._origins[name], {}).items():
            getattr(self.knowledge, table)[name] = found
        late = super().bound_later(value, low, high)
        (symbol,) = sizes.symbols(late.symbol)
        return late._replace(
            symbol=sizes.symbol(symbol.name, symbol.low, symbol.high, self.findings.guesses[symbol.name])
        )

    def _new(self, name: str, value: int, low: int, high: int | None) -> Size:
        """A symbol is the same on every path, and so is its hint."""
        hints = self.findings.guesses if name in self.late else self.findings.example
        size = super()._new(name, hints.setdefault(name, value), low, high)
        self.values[name] = value if name in self.late else self.plan.values.get(name, value)
        return size

    def _enter(self, case: Case) -> None:
        for symbol, formula in case.formulas.items():
            self.values[symbol.name], self._made[symbol.name] = self.value(formula), sizes.of(symbol)
            self.shaping.add(symbol.name)
            self.sources[symbol.name] = _NOWHERE
            self.facts.append(Condition("==", formula - sizes.of(symbol)))
            control.bind(ops.full(value=formula, shape=(), dtype=DType.i64), size=sizes.of(symbol))
        self._special |= case.definitions
        self._formulas |= case.formulas

    def general(self, declared: Size) -> Size:
        """A declared size as the program's inputs have it."""
        return sizes.substitute(declared, lambda symbol: self.declared[symbol.name])

    def special(self, size: Size) -> Size:
        """A size of the program's inputs as this path writes it."""
        if not isinstance(found := _rewritten(size, self._special), int):
            self._general.setdefault(found, size)
        return found

    def generalised(self, size: Size) -> Size:
        """`size` without the symbols that only this path has."""
        return self._general.get(size) or _rewritten(size, self._formulas)

    def _on_inputs(self, condition: Condition) -> Condition:
        return condition._replace(gap=_rewritten(condition.gap, self._formulas)) if self._formulas else condition

    def _satisfying(self, *wanted: Condition) -> dict[str, int] | None:
        """Values that fit this path's facts and those conditions. Its own symbols follow the inputs'."""
        if (values := satisfying([*map(self._on_inputs, (*self.facts, *wanted))], self.values)) is not None:
            values.update(
                {symbol.name: sizes.value_at(self.generalised(sizes.of(symbol)), values) for symbol in self._formulas}
            )
        return values

    @property
    def faithful(self) -> bool:
        return all(self.values[name] == self.findings.example[name] for name in self.declared)

    def _is_global(self, condition: Condition) -> bool:
        """Whether it is about the inputs' sizes, and the example meets it."""
        local = self.is_late(condition.gap) or any(symbol in self._formulas for symbol in condition.symbols)
        return not (local or self.supposed) and condition.holds(self.findings.example)

    # Questions

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        count, outer, supposed = len(self.facts), self._outer_facts, len(self.supposed)
        self._outer_facts = count if outer is None else outer
        with super().apart():
            try:
                yield
            finally:
                self.facts[count:] = [] if self.supposed[supposed:] else self._early_facts(count)
                self._outer_facts = outer

    def _early_facts(self, start: int) -> list[Condition]:
        return [fact for fact in self.facts[start:] if not self.is_late(fact.gap)]

    def suppose(self, condition: Condition, answer: bool) -> None:
        super().suppose(condition, answer)
        self.facts += condition.taken(answer).parts()

    def _values_with(self, wanted: Condition) -> dict[str, int] | None:
        return self._satisfying(*wanted.parts())

    def range(self, symbol: Symbol) -> sizes.Range:
        self.asked += 1
        return super().range(symbol)

    def has_shown(self, condition: Condition) -> bool:
        """What one side of a branch knows of a size that depends on data is no part of that size's range."""
        if not self.is_late(condition.gap):
            return False
        self.asked += 1
        return bool(self.known(condition))

    def is_shown_equal(self, a: Size, b: Size) -> bool:
        self.asked += 1
        return super().is_shown_equal(a, b)

    def decide(self, condition: Condition, expected: bool = False) -> bool:
        self.asked += 1
        if self.tracer.turn:
            return self.tracer.turn.decide(condition, expected)
        if (answer := self.known(condition)) is None and (answer := self.implied(condition)) is None:
            if expected or condition in self.findings.assumed:
                answer = self._require(condition)
            elif condition.opposite in self.findings.assumed:
                answer = not self._require(condition.opposite)
            elif (
                self.is_late(condition.gap)
                and self.tracer.scope_graph is not self.tracer.graph
                and not (self.policy.computing or self.tracer.is_in_side)
            ):
                answer = condition.holds(self.values)  # an operator asks, where nothing can fork
                self._require(condition.taken(answer))
            else:
                answer = self._fork(condition)
            self.facts.append(condition.taken(answer))
            self._remember(condition, answer)
        if expected and not answer:
            self.policy.eager_raises(RuntimeError(f"an operator needs sizes with {condition}"))
        return answer

    def _narrow(self, condition: Condition, answer: bool) -> None:
        """A symbol that a fork leaves with one value stays a symbol, so that sides which do the same can merge."""
        shaping, self.shaping = self.shaping, set()
        super()._narrow(condition, answer)
        self.shaping = shaping

    def _fork(self, condition: Condition) -> bool:
        late = self.is_late(condition.gap) or any(symbol in self._formulas for symbol in condition.symbols)
        if self.tracer.joiner:
            self.tracer.joiner.before_asking(condition.gap)
        if self.policy.computing and not self.is_late(condition.gap) and not self.tracer.tape.values:
            self.meets_remainder |= periods.answer_at_round_sizes(condition) is not None
        if self.supposed:
            raise Unsupported("another question about sizes")
        count = len(self.facts) if self._outer_facts is None else self._outer_facts
        facts = tuple(map(self._on_inputs, [*self.facts[:count], *self._early_facts(count)]))
        details = (condition, self.faithful and not late, facts, dict(self.values))
        with building(self.tracer.scope_graph if self.is_late(condition.gap) else self.tracer.graph):
            fork = Branching(condition.holds(self.values), self.tracer.place(), *details)
            fork = fork._replace(condition_on_inputs=self._on_inputs(condition))
            answer = self.forks.add(condition.predicate(), fork)
        if answer != fork.answer:  # a late symbol has had its first value until now
            if not (values := self._satisfying(condition.taken(answer))):
                raise Unsupported(f"sizes with {condition.taken(answer)}")
            self.values.update(values)
        return answer

    def _require(self, condition: Condition) -> bool:
        if not condition.holds(self.values):
            free = self.is_late(condition.gap) or not self.faithful
            if not (values := free and self._satisfying(condition)):
                return False
            self.values.update(values)
        reason = self.findings.assumed.get(condition) or Reason(self.tracer.place())
        if not self._is_global(condition):
            if self.is_late(condition.gap) and condition.relation == "==":
                if any(symbol.name in self.shaping for symbol in condition.symbols):
                    self._solve(condition.gap)
            with building(self.tracer.scope_graph):
                control.check(condition.predicate(), error=True, message=f"the sizes must have {condition}")
            return True
        if found := range_for(condition, self.findings.example):
            symbol, low, high = found
            if low == high:
                self.knowledge.definitions[symbol.name] = low
            else:
                self.knowledge.ranges[symbol.name] = low, high
            self._learn(reason)
        if condition.relation == "==":
            self._reason = reason
            self._solve(condition.gap)
        self.findings.constraints.setdefault(condition, reason)
        return True

    def fix(self, size: Size) -> int:
        self.asked += 1
        if not self.known(Condition("==", size - self.value(size))):
            self._reason = Reason(self.tracer.place(), "Python needs its value", True)
            self.fix_all(size)
        return self.value(size)

    def fix_all(self, item: object) -> None:
        self.require_steady(item)
        if self.is_late(item):
            self.policy.needs_data("a size that depends on data is needed as a fixed number")
        found = list(dict.fromkeys(sizes.symbols(item)))
        settled = [
            symbol for symbol in found if self.known(Condition("==", sizes.of(symbol) - self.values[symbol.name]))
        ]
        if not settled and self.faithful:
            self._equate(found)
        super().fix_all(tuple(settled or found))

    def _equate(self, found: list[Symbol]) -> None:
        """Sizes that are equal in the example may only need to be equal. Those of one axis are tried first."""
        variables = self.findings.variables
        ordered = [symbol for name in self.declared for symbol in found if symbol.name == name]
        pairs = [pair for pair in itertools.combinations(ordered, 2) if pair[0].hint == pair[1].hint]
        for first, second in sorted(pairs, key=lambda pair: len({variables[s.name].path[-3:] for s in pair})):
            self.define(second, sizes.of(first))

    @contextlib.contextmanager
    def rewriting(self, given: set[Size]) -> Iterator[None]:
        """Around the lowering of an operator, whose operands can be given other sizes for those."""
        outer, self._rewritable = self._rewritable, given
        try:
            yield
            self._rewritten.clear()
        finally:
            self._rewritable = outer

    def unify(self, a: Size, b: Size) -> NoReturn:
        """A branch may have found a size equal to a late one, or to a number. Rewriting operands then spares a case."""
        old, new = sorted((a, b), key=lambda size: (not self.is_late(size), isinstance(size, int)))
        atom = (sizes.linear(old) or (None,))[0]
        if self.supposed or self.is_late(old) or (isinstance(new, int) and (new > 1 or not isinstance(atom, Symbol))):
            stumble = self.tracer.recorder.dispatched, frozenset((a, b))
            if {a, b} & self._rewritable and stumble not in self._rewritten and self.is_shown_equal(a, b):
                self._rewritten.add(stumble)
                raise EqualHere(*((old, new) if old in self._rewritable else (new, old)))
        if self.is_late((a, b)) and not self.known(Condition("==", a - b)):
            self.decide(Condition("==", a - b), True)
        if self.value(a) != self.value(b) and 1 not in (self.value(a), self.value(b)):
            self.policy.eager_raises(RuntimeError(f"the sizes {self.value(a)} and {self.value(b)} must be equal"))
        super().unify(a, b)

    # Lessons

    def _solve(self, gap: Size) -> None:
        """What seems to be zero for all sizes is no restriction. It may be shown case by case."""
        if len(self.findings.cases) < _MAX_CASES and not self.is_late(gap):
            self._identity = self._satisfying(Condition("!=", gap)) is None
        super()._solve(gap)

    def restart(self) -> NoReturn:
        self._learn(self._reason or Reason(self.tracer.place()))

    def _learn(self, reason: Reason) -> NoReturn:
        """The recorder has added to this path's knowledge. That holds for all paths, or is a case, or is too much."""
        if self.supposed:
            raise Unsupported("sizes that must be written otherwise on one side")
        findings, own = self.findings, self.knowledge
        learned = {
            (name, table): found
            for table in ("definitions", "ranges")
            for name, found in getattr(own, table).items()
            if found != self._held(name, table)
        }
        case = self._as_case([name for name, _ in learned])
        implied = bool(self.facts) and not any(self._satisfying(each.opposite) for each in case.conditions)
        implied |= self._identity and bool(case.formulas)
        if self.is_late(tuple(case.definitions)):
            if implied:
                self.policy.needs_data("a size that depends on data must be written otherwise on one side of a branch")
            for (name, table), found in learned.items():
                findings.late.setdefault(self._origins.get(name), {})[table] = found
            self.policy.start_again()
        # No input would give the value of a new symbol that stands for the difference of two sizes.
        relates = any(len({*sizes.symbols(formula)}) > 1 for formula in case.formulas.values())
        if (implied or relates) and case not in findings.cases:
            findings.cases.append(case)
        elif not relates and all(map(self._is_global, case.conditions)):
            findings.cases.clear()
            for name, formula in own.formulas.items():
                findings.example.setdefault(name, sizes.value_at(formula, findings.example))
            findings.knowledge.formulas |= own.formulas
            for (name, table), found in learned.items():
                getattr(findings.knowledge, table)[name] = found
                findings.note(name, reason)
        else:
            raise Unsupported(f"sizes other than those with {' and '.join(map(str, case.conditions))}")
        findings.lessons += 1
        self.policy.start_again()

    def _held(self, name: str, table: str) -> object:
        """What was known of a symbol when this path began."""
        if name in self.late:
            return self.findings.late.get(self._origins[name], {}).get(table)
        return getattr(self.findings.knowledge, table).get(name)

    def _as_case(self, names: list[str]) -> Case:
        conditions: list[Condition] = []
        case = Case((), {}, {}, self.tracer.place())
        for name in names:
            (symbol,) = sizes.symbols(self._made[name])
            if (definition := self.knowledge.definitions.get(name)) is None:
                limits = self.knowledge.ranges[name]  # nodes are compared by their text, so each range has its name
                definition = sizes.symbol(self.name((name, "within", limits), "r"), *limits, symbol.hint)
                formulas = dict.fromkeys(sizes.symbols(definition), self._made[name])
            else:
                parts = [part for part in sizes.symbols(definition) if part.name not in self._made]
                formulas = {part: self.knowledge.formulas[part.name] for part in parts}
            written = sizes.substitute(definition, lambda s, known=formulas: known.get(s, sizes.of(s)))  # type: ignore[misc]
            conditions.append(Condition("==", sizes.of(symbol) - written))
            for part, formula in formulas.items():
                conditions.append(Condition(">=", formula - part.low))
                conditions.append(Condition(">=", 0 if part.high is None else part.high - formula))
            case.definitions[symbol] = definition
            case.formulas.update(formulas)
        return case._replace(conditions=tuple(each for each in conditions if not isinstance(each.gap, int)))
