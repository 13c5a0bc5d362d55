"""Conditions on sizes: find values that meet them, and the range of a symbol that makes one hold."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from drypoint.capture.symbolic import periods
from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.conditions import Condition
from drypoint.ir.graph import Graph, Value
from drypoint.ir.input_checks import RELATIONS
from drypoint.ir.sizes import Size, Symbol

_FAR = 1 << 40  # beyond any size
_HUGE = 1 << 24  # beyond the sizes that operators can be tried at
_NEAR = 70  # how many values above its least are all tried for a symbol
_TRIES = 20_000


def _last(holds: Callable[[int], bool], start: int, limit: int) -> int:
    """Going from `start` toward `limit`, a number that has the answer of `start` while the next has not, or `limit`."""
    answer, near, far = holds(start), start, limit
    if holds(limit) == answer:
        return limit
    while abs(far - near) > 1:
        middle = (near + far) // 2
        near, far = (middle, far) if holds(middle) == answer else (near, middle)
    return near


def _ends(symbol: Symbol) -> tuple[int, int]:
    return max(symbol.low, -_FAR), _FAR if symbol.high is None else symbol.high


def _candidates(symbol: Symbol, condition: Condition, values: Mapping[str, int]) -> list[int]:
    """Values worth trying, the likeliest first. Sizes of 0 and 1 come late, because they hide how tensors lie."""
    (low, high), now = _ends(symbol), values[symbol.name]
    found = [now + step for step in (1, 2, 3)] + [*values.values()]
    is_periodic = periods.answer_at_round_sizes(condition) is not None
    found += [now + sign * step for step in range(1, _NEAR) for sign in (1, -1)] * is_periodic
    for gap in () if is_periodic else (condition.gap, -condition.gap):

        def sign(number: int, gap: Size = gap) -> bool:
            return Condition(">=", gap).holds({**values, symbol.name: number})

        found += [_last(sign, now, end) + step for end in (low, high) for step in (0, 1, -1, 2, -2)]
    found += [*range(max(low, 0), max(low, 0) + _NEAR), *(1 << power for power in range(7, 14)), -1]
    usable = [number for number in dict.fromkeys(found) if low <= number <= high and abs(number) < _FAR - 2]
    return sorted(usable, key=lambda number: (number < 2, number > _HUGE))


def satisfying(conditions: Sequence[Condition], values: Mapping[str, int]) -> dict[str, int] | None:
    """Values near `values` for which all `conditions` hold. None means that none were found, not that none exist."""
    if not (failing := [condition for condition in conditions if not condition.holds(values)]):
        return dict(values)
    if are_contradictory(conditions, failing):
        return None
    choices = {symbol: _candidates(symbol, each, values) for each in failing for symbol in each.symbols}
    for each in [each for each in conditions if not choices.keys().isdisjoint(each.symbols)]:
        choices |= {symbol: _candidates(symbol, each, values) for symbol in each.symbols if symbol not in choices}

    def trials() -> Iterator[dict[str, int]]:
        for count, breadth in ((1, None), (2, 40), (3, 12), (4, 5)):
            for chosen in itertools.combinations(choices, count):
                options = [dict.fromkeys([*choices[s][:breadth], *choices[s][-3:]]) for s in chosen]
                for numbers in itertools.product(*options):
                    yield {**values, **{symbol.name: number for symbol, number in zip(chosen, numbers)}}

    def last_resorts() -> Iterator[dict[str, int]]:
        yield {**values, **{symbol.name: max(symbol.low, 0) for each in failing for symbol in each.symbols}}
        found = dict(values)
        for each in failing:
            found |= (periods.examples(each, frozenset(conditions)) or {}).get(True, {})
        yield found

    affected = [each for each in conditions if not choices.keys().isdisjoint(each.symbols)]
    tests = [*map(_test, dict.fromkeys([*failing, *affected]))]
    tried = itertools.chain(itertools.islice(trials(), _TRIES), last_resorts())
    return next((t for t in tried if all(test(t) for test in tests)), None)


def are_contradictory(conditions: Sequence[Condition], suspects: Iterable[Condition]) -> bool:
    """Whether one of the `suspects` is shown not to hold anywhere that all `conditions` do."""
    return any(periods.answer(each, frozenset(conditions) - {each}) is False for each in suspects)


@functools.lru_cache(1024)
def _test(condition: Condition) -> Callable[[Mapping[str, int]], bool]:
    """A faster `condition.holds`."""
    gap, relation = sizes.evaluator((condition.gap,)), RELATIONS[condition.relation]

    def holds(values: Mapping[str, int]) -> bool:
        try:
            return relation(gap(values)[0], 0)
        except (ZeroDivisionError, KeyError):
            return False

    return holds


def range_for(condition: Condition, values: Mapping[str, int]) -> tuple[Symbol, int, int | None] | None:
    """A symbol, and the range around its value in which `condition` holds, if the condition says just that."""
    if len(condition.symbols) != 1 or not condition.holds(values):
        return None
    (symbol,) = condition.symbols
    if condition.relation != ">=":  # a range, if it is about one of the two sides of zero only
        sides = [Condition(">=", gap - 1) for gap in (condition.gap, -condition.gap)]
        possible = [side for side in sides if not sizes.at_most(side.gap, -1)]
        if len(possible) != 1:
            return None
        condition = possible[0].taken(condition.relation == "!=")

    def holds(number: int) -> bool:
        return condition.holds({symbol.name: number})

    low, high = (_last(holds, values[symbol.name], end) for end in _ends(symbol))
    top = float("inf") if high == _FAR else high
    if sizes.bounds(condition.gap, lambda _: (low, top))[0] < 0 or (low, high) == _ends(symbol):
        return None
    return symbol, low, None if high == _FAR else high


def asserted_ranges(graph: Graph) -> Callable[[Symbol], sizes.Range]:
    """The range of each symbol, narrowed by the assertions that every run of `graph` makes."""
    narrowed: dict[Symbol, sizes.Range] = {}

    def range_of(symbol: Symbol) -> sizes.Range:
        return narrowed.get(symbol) or sizes.bounds(sizes.of(symbol))

    for node in graph.nodes:
        condition = _condition_of(node.inputs[0]) if node.op is control.check else None
        symbol, scale, shift = (condition and sizes.linear(condition.gap)) or (None, 0, 0)
        if isinstance(symbol, Symbol):
            low, high = range_of(symbol)
            narrowed[symbol] = (max(low, -(shift // scale)), high) if scale > 0 else (low, min(high, shift // -scale))
    return range_of


def _condition_of(predicate: Value) -> Condition | None:
    """If it is what `Condition.predicate` gives for `>=`, or the opposite of that."""
    if (node := predicate.node) and node.op is pw.bit_not:
        return (inner := _condition_of(node.inputs[0])) and inner.opposite
    if node is None or node.op is not pw.le:
        return None
    zero, gap = (x.node.attrs["value"] if x.node and x.node.op is ops.full else None for x in node.inputs)
    return Condition(">=", gap) if zero == 0 and isinstance(gap, sizes.Sym) else None
