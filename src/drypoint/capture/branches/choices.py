"""One formula for a size that is `a` where a condition on sizes holds, and `b` elsewhere.

After `if n % 8: n += 8 - n % 8`, that is `8 * ((n + 7) // 8)`, which later code can see to be a multiple of 8.
"""

from collections.abc import Iterator

from drypoint.capture.symbolic.symbols import Symbols, is_intricate
from drypoint.ir import sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.sizes import Function, Size

_LONGEST_PERIOD = 4096


def plain_choice(symbols: Symbols, condition: Condition, a: Size, b: Size) -> Size | None:
    """A formula that is no harder to reason about than `a` and `b` are, if there is one."""
    if a == b:
        return a
    if may_divide_by_zero(a) or may_divide_by_zero(b):  # a formula is worked out for either side
        return None
    found: list[Size] = []
    for where, size, other in ((condition, a, b), (condition.opposite, b, a)):
        if (step := _only_value(symbols, size - other, where)) == 0:
            found.append(other)
        elif step is not None:
            found += [other + step * indicator for indicator in _plain_indicators(where)]
    for extreme, where in ((sizes.maximum, condition), (sizes.minimum, condition.opposite)):
        if not found and _is_at_most(symbols, b, a, where) and _is_at_most(symbols, a, b, where.opposite):
            found.append(extreme(a, b))
    return min(found, key=lambda size: len(repr(size)), default=None)


def any_choice(condition: Condition, a: Size, b: Size) -> Size | None:
    """A formula that has the condition's own indicator in it."""
    size = b + (a - b) * indicator_of(condition)
    return None if may_divide_by_zero(size) or is_intricate(size) else size


def indicator_of(condition: Condition) -> Size:
    """A size that is 1 where any `condition` holds, and else 0."""
    return sizes.minimum(sizes.maximum(condition.margin + 1, 0), 1)


def _only_value(symbols: Symbols, size: Size, where: Condition) -> int | None:
    if isinstance(size, int):
        return size
    if any(part.relation == "==" and sizes.divide(size, part.gap) is not None for part in where.parts()):
        return 0
    return symbols.only_value(size, where)


def _is_at_most(symbols: Symbols, a: Size, b: Size, where: Condition) -> bool:
    if any(part.relation == ">=" and sizes.at_most(part.gap, b - a) for part in where.parts()):
        return True
    return bool(symbols.implied(Condition(">=", b - a), where))


def _plain_indicators(condition: Condition) -> Iterator[Size]:
    """Sizes that are 1 where `condition` holds, and else 0."""
    low, high = sizes.bounds(condition.gap)
    if high - low == 1 and condition.holds_at(int(low)) != condition.holds_at(int(high)):
        yield condition.gap - int(low) if condition.holds_at(int(high)) else int(high) - condition.gap
    atom, scale, shift = sizes.linear(condition.gap) or (None, 0, 0)
    if isinstance(atom, Function) and atom.name == "%" and isinstance(period := atom.right, int):
        answers = [condition.holds_at(scale * rest + shift) for rest in range(period * (period <= _LONGEST_PERIOD))]
        changes = [rest for rest in range(1, len(answers)) if answers[rest] != answers[rest - 1]]
        if len(changes) == 1:
            is_past = (atom.left + period - changes[0]) // period - atom.left // period
            yield is_past if answers[-1] else 1 - is_past


def may_divide_by_zero(size: Size) -> bool:
    """If so, `size` may have a value only in the side that has worked it out."""
    return any(atom.name in ("//", "%") and not sizes.at_most(1, atom.right) for atom in sizes.functions(size))
