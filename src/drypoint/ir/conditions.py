"""A relation between symbolic sizes."""

from collections.abc import Mapping
from typing import NamedTuple

from drypoint.ir import ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.input_checks import RELATIONS
from drypoint.ir.sizes import Size, Symbol


class Condition(NamedTuple):
    """`gap` stands in `relation` (==, != or >=) to zero."""

    relation: str
    gap: Size

    @property
    def opposite(self) -> "Condition":
        if self.relation == ">=":
            return Condition(">=", -self.gap - 1)
        return Condition("!=" if self.relation == "==" else "==", self.gap)

    @property
    def symbols(self) -> list[Symbol]:
        return list(dict.fromkeys(sizes.symbols(self.gap)))

    def taken(self, answer: bool) -> "Condition":
        return self if answer else self.opposite

    def holds_at(self, gap: int) -> bool:
        """Whether it holds if its gap comes to that number."""
        return RELATIONS[self.relation](gap, 0)

    def holds(self, values: Mapping[str, int]) -> bool:
        try:
            return self.holds_at(sizes.value_at(self.gap, values))
        except (ZeroDivisionError, KeyError):
            return False

    def predicate(self) -> Value:
        """As a node of the graph being built."""
        test = {"==": pw.eq, "!=": pw.ne, ">=": pw.le}[self.relation]
        return test(0, ops.full(value=self.gap, shape=(), dtype=DType.i64))

    def __str__(self) -> str:
        terms = self.gap.terms if isinstance(self.gap, sizes.Sym) else ()
        constant, falling = dict(terms).get((), 0), bool(terms) and terms[0][1] < 0
        if falling:
            return f"{constant - self.gap} {self.relation.replace('>', '<')} {constant}"
        return f"{self.gap - constant} {self.relation} {-constant}"
