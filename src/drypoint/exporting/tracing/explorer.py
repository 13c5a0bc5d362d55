"""Record each path through a call, and join the recordings at the branches where they part."""

from __future__ import annotations

import collections
import enum
import itertools
import linecache
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from drypoint._errors import CaptureError, Category
from drypoint.capture.branches.joiner import Obstacle
from drypoint.capture.symbolic.search import are_contradictory, satisfying
from drypoint.exporting.sizes.findings import Findings, Reason
from drypoint.exporting.tracing.assertions import Assertion
from drypoint.exporting.tracing.merging import Irreconcilable, Path, merge
from drypoint.ir import control
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Location, Node, Value, building, cursor, scalar
from drypoint.ir.signature import Argument, ConstantArgument, ScalarArgument
from drypoint.ir.trees import Tree

MAX_PATHS = 512
_MAX_STEERED = 64  # paths, beyond which a size that steers them is fixed, and a `while` is taken to have no end
_MANY_FORKS, _MANY_PATHS = 4, 24  # from which on branches are joined as they are recorded
MAX_FORKS = 200  # on one path, those of assertions included
_MAX_RESTARTS = 200
_NUMBERS = {bool: DType.bool, int: DType.i64, float: DType.f64}


class Restart(Exception):
    """The findings have grown, and what was recorded without them is void."""


class Joins(enum.Flag):
    """The branches of which one recording takes both sides, where it can. All others are forks."""

    NONE = 0
    ON_VALUES = enum.auto()
    ON_REMAINDERS = enum.auto()  # those on sizes that keep going both ways as the sizes grow
    ON_THRESHOLDS = enum.auto()  # all others on sizes
    ALL = ON_VALUES | ON_REMAINDERS | ON_THRESHOLDS


class Crowded(Exception):
    """There are many paths, and the `Joins` in its argument may leave fewer."""


class Answers(NamedTuple):
    """How to answer the first forks, and values of the symbols that agree with that."""

    answers: tuple[bool, ...]
    values: dict[str, int]


class Branching(NamedTuple):
    """A branch on a `condition` on sizes, or else on a value. `facts` and `values` are as they were before it.

    The facts and `condition_on_inputs` have none of the symbols that only this path has for the inputs' sizes.

    It is `faithful` if it is about the inputs' sizes, and those are the example's. One that is `on_phase` asks
    what earlier calls have left, and each of its sides may have the full number of paths.
    """

    answer: bool
    place: Location | None
    condition: Condition | None = None
    faithful: bool = False
    facts: tuple[Condition, ...] = ()
    values: dict[str, int] = {}  # noqa: RUF012
    on_phase: bool = False
    assertion: Assertion | None = None
    condition_on_inputs: Condition | None = None


class DeadEnd(NamedTuple):
    """A path that ends in an exception. If it is not `eager`'s, the path could not be recorded."""

    error: BaseException
    eager: bool


@dataclass
class PathGraph:
    """One path, or several that are joined. `markers` are the nodes at which its forks are.

    `results` has the outputs by their number, and what is overwritten by the input that it overwrites.
    """

    nodes: list[Node]
    markers: list[Node]
    structure: Tree
    leaves: list[Argument]
    results: dict[Hashable, Value]
    modules: dict[str, Any] = field(default_factory=dict)


PathEnd = PathGraph | DeadEnd


class Explorer:
    """`untried` are the ways of joining that it may ask for."""

    def __init__(
        self, findings: Findings, record: Callable[[Answers], tuple[list[Branching], PathEnd]], untried: Joins
    ) -> None:
        self.findings, self.record, self.untried = findings, record, untried
        self.count = 0
        self.unreached: dict[Condition, Location | None] = {}  # no sizes were found for these, though some may exist
        self._failures: dict[Assertion | None, DeadEnd] = {}  # the end of each assertion's failing side
        self.names = (f"either{number}" for number in itertools.count())

    def run(self) -> PathGraph:
        for _ in range(_MAX_RESTARTS):
            try:
                self.count = 0
                self.findings.constraints.clear()
                self.unreached.clear()
                outcome = self._explore(Answers((), dict(self.findings.example)))
            except Restart:
                continue
            if isinstance(outcome, DeadEnd):
                raise outcome.error
            for condition, place in self.unreached.items():
                problem = f"no sizes with {condition} were found. If there are any, the program raises for them"
                warnings.warn_explicit(problem, UserWarning, *(place[:2] if place else ("", 0)))
            return outcome
        raise CaptureError(
            Category.DYNAMIC_SHAPES, "the sizes keep turning out to be related", hint="make fewer dynamic."
        )

    def _explore(self, plan: Answers) -> PathEnd:
        forks, outcome = self.record(plan)
        self.count += isinstance(outcome, PathGraph)
        self._look_for_crowding(forks)
        if len(forks) > MAX_FORKS or self.count > _MAX_STEERED:
            self._limit(forks)
        if isinstance(outcome, DeadEnd) and not outcome.eager:
            return outcome
        others: dict[int, PathEnd | None] = {}
        new = range(len(plan.answers), len(forks))
        # If this path raises, other sizes are tried only once some data gets the example's own sizes to an end.
        for number in new if isinstance(outcome, PathGraph) else sorted(new, key=lambda at: forks[at].faithful):
            fork = forks[number]
            if not fork.faithful or any(isinstance(end, PathGraph) for end in (outcome, *others.values())):
                others[number] = other = self._other_side(forks[: number + 1])
                if isinstance(other, DeadEnd) and fork.faithful:
                    self._exclude(fork, other)
        for number in sorted(others, reverse=True):
            outcome = self._join(forks[number], number, outcome, others[number])
        return outcome

    def _other_side(self, forks: list[Branching]) -> PathEnd | None:
        """Of the last of `forks`. None if no sizes seem to lead there."""
        *before, fork = forks
        values: dict[str, int] | None = fork.values
        if fork.condition_on_inputs:
            wanted = fork.condition_on_inputs.taken(not fork.answer)
            values = satisfying([*fork.facts, wanted], fork.values)
            if values is None and self._may_be_reached(wanted, fork.facts):
                self.unreached[wanted] = fork.place
        answers = (*(each.answer for each in before), not fork.answer)
        if fork.assertion in self._failures:
            return self._failures[fork.assertion]
        if not fork.on_phase:
            other = None if values is None else self._explore(Answers(answers, values))
            if fork.assertion and isinstance(other, DeadEnd) and other.eager:
                self._failures[fork.assertion] = other
            return other
        count, self.count = self.count, 0
        outcome, self.count = self._explore(Answers(answers, fork.values)), count
        return outcome

    def _may_be_reached(self, wanted: Condition, facts: tuple[Condition, ...]) -> bool:
        """Whether the inputs' sizes decide `wanted`, and no fact rules it out or ties its symbols to others."""
        if not all(symbol.name in self.findings.example for symbol in wanted.symbols):
            return False
        is_tied = any(fact.symbols[1:] and not {*fact.symbols}.isdisjoint(wanted.symbols) for fact in facts)
        return not (is_tied or are_contradictory([*facts, wanted], [wanted]))

    def _exclude(self, fork: Branching, other: DeadEnd) -> NoReturn:
        """Restrict the inputs' sizes to the example's side. That two dims are one is no shortfall."""
        assert fork.condition
        kept = fork.condition.taken(fork.answer)
        shortfall = not other.eager and not (kept.relation == "==" and len(kept.symbols) > 1)
        self.findings.assumed[kept] = Reason(fork.place, f"where {kept.opposite}, {_summary(other.error)}", shortfall)
        raise Restart

    def _join(self, fork: Branching, number: int, taken: PathEnd, other: PathEnd | None) -> PathEnd:
        if other is None:
            missing = fork.condition_on_inputs and fork.condition_on_inputs.taken(not fork.answer)
            return _asserted(taken, number, fork.answer, f"sizes with {missing} were not recorded")
        if isinstance(taken, DeadEnd):
            if isinstance(other, DeadEnd) or not taken.eager:
                return other if taken.eager and isinstance(other, DeadEnd) and not other.eager else taken
            return _asserted(other, number, not fork.answer, _summary(taken.error))
        if isinstance(other, PathGraph):
            try:
                return self._merged(fork, number, *((taken, other) if fork.answer else (other, taken)))
            except Irreconcilable as error:
                hint = "make both sides give the same structure, dtypes and ranks."
                other = DeadEnd(error_at(Category.UNEQUAL_BRANCHES, str(error), fork.place, hint), False)
        if fork.faithful:
            self._exclude(fork, other)
        return _asserted(taken, number, fork.answer, _summary(other.error)) if other.eager else other

    def _merged(self, fork: Branching, number: int, yes: PathGraph, no: PathGraph) -> PathGraph:
        if yes.structure != no.structure:
            raise Irreconcilable(f"the sides of a branch give different structures: {yes.structure} and {no.structure}")
        leaves = [_common_leaf(position, yes, no) for position in range(len(yes.leaves))]
        keys: list[Any] = list(dict.fromkeys([*yes.results, *no.results]))
        first, second = (Path(side.nodes, [side.results.get(key, key) for key in keys]) for side in (yes, no))
        zero = fork.condition.gap if fork.condition and fork.condition.relation == "==" else 0
        markers = yes.markers[number], no.markers[number]
        nodes, results = merge(first, second, markers, self.names, zero)
        if not {*yes.markers[:number]} <= {*nodes}:
            raise Irreconcilable("the code does not come to the same branch each time")
        modules = no.modules | yes.modules
        return PathGraph(nodes, yes.markers[:number], yes.structure, leaves, dict(zip(keys, results)), modules)

    def _look_for_crowding(self, forks: list[Branching]) -> None:
        plain = [fork for fork in forks if not (fork.assertion or fork.on_phase)]
        on_sizes = sum(bool(f.condition) and self.findings.example.keys() >= _names(f) for f in plain)
        on_values, is_many = len(plain) - on_sizes, self.count > _MANY_PATHS
        if Joins.ON_VALUES in self.untried and (on_values >= _MANY_FORKS or (on_values and is_many)):
            raise Crowded(Joins.ON_VALUES)
        if Joins.ON_THRESHOLDS in self.untried and on_sizes and is_many:
            raise Crowded(Joins.ALL)

    def _limit(self, forks: list[Branching]) -> None:
        """Start again with the sizes fixed that steer the paths, or raise if these seem to have no end."""
        place, repeats = collections.Counter(fork.place for fork in forks).most_common(1)[0]
        line = linecache.getline(place.file, place.line).split() if place else []
        is_over = len(forks) > MAX_FORKS or self.count > MAX_PATHS
        looping = (is_over and repeats > 32) or line[:1] == ["while"]
        symbols = {name for fork in forks if fork.place == place for name in _names(fork)}
        if symbols and symbols <= self.findings.example.keys():
            for name in symbols:
                self.findings.knowledge.definitions[name] = self.findings.example[name]
                self.findings.note(name, Reason(place, f"it steers more than {_MAX_STEERED} paths", True))
            raise Restart
        if looping:
            problem = "this loop depends on the value of a tensor, and so cannot be unrolled"
            hint = "keep the shapes of its variables the same in each turn, and let it change no other object."
            raise error_at(Category.UNBOUNDED_LOOP, problem, place, hint)
        if is_over:
            problem = f"the branches that cannot be joined where their sides meet make more than {MAX_PATHS} paths"
            obstacles = sorted(note for note in self.findings.knowledge.notes if isinstance(note, Obstacle))
            problem += "".join(f"\n  The one at {at.file}:{at.line} has {cause}." for at, cause in obstacles[:3])
            hint = "let both sides set the same variables to like tensors, or write them with torch.where."
            raise error_at(Category.TOO_MANY_PATHS, problem, place, hint)


def _names(fork: Branching) -> set[str]:
    return {symbol.name for symbol in fork.condition.symbols} if fork.condition else set()


def error_at(category: Category, problem: str, place: Location | None, hint: str) -> CaptureError:
    return CaptureError(category, problem, *(place[:2] if place else ("", 0)), hint)


def _summary(error: BaseException) -> str:
    return error.args[1] if isinstance(error, CaptureError) else f"the code raises {type(error).__name__}: {error}"


def _asserted(outcome: PathEnd, number: int, answer: bool, message: str) -> PathEnd:
    """Only this side of a fork is in the program."""
    if isinstance(outcome, PathGraph):
        marker = outcome.markers[number]
        with building(Graph("")) as graph:
            cursor.location = marker.location
            control.check(marker.inputs[0] if answer else ~marker.inputs[0], error=True, message=message)
        position = outcome.nodes.index(marker)
        outcome.nodes[position : position + 1] = graph.nodes
    return outcome


def _common_leaf(position: int, *sides: PathGraph) -> Argument:
    """Python numbers that differ become scalars of the graph."""
    first, second = (side.leaves[position] for side in sides)
    if repr(first) == repr(second):
        return first
    for side in sides:
        leaf = side.leaves[position]
        if isinstance(leaf, ConstantArgument) and type(leaf.value) in _NUMBERS:
            with building(Graph("", nodes=side.nodes)):
                side.results[position] = scalar(leaf.value, _NUMBERS[type(leaf.value)])
        elif not isinstance(leaf, ScalarArgument):
            shown = [repr(each.value) if isinstance(each, ConstantArgument) else "a tensor" for each in (first, second)]
            raise Irreconcilable(f"one side of a branch gives {shown[0]}, and the other {shown[1]}")
    return ScalarArgument("")
