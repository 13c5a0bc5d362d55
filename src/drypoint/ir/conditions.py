"""A relation between symbolic sizes."""

from collections.abc import Mapping
from typing import NamedTuple

from drypoint.ir import ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.input_checks import RELATIONS
from drypoint.ir.sizes import Function, Size, Symbol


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

    @property
    def margin(self) -> Size:
        """A size that is at least 0 just where it holds."""
        if self.relation == ">=":
            return self.gap
        distance = sizes.maximum(self.gap, -self.gap)
        return -distance if self.relation == "==" else distance - 1

    def either(self, other: "Condition") -> "Condition":
        return Condition(">=", sizes.maximum(self.margin, other.margin))

    def both(self, other: "Condition") -> "Condition":
        return self.opposite.either(other.opposite).opposite

    def parts(self) -> list["Condition"]:
        """Conditions that all hold just where it does. This undoes `both`."""
        atom, scale, shift = sizes.linear(self.gap) or (None, 0, 0)
        if self.relation != ">=" or not isinstance(atom, Function) or atom.name != ("min" if scale > 0 else "max"):
            return [self]
        first, second = (scale * side + shift for side in (atom.left, atom.right))
        if first == -second:
            return [Condition("==", first)]
        return [*Condition(">=", first).parts(), *Condition(">=", second).parts()]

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
