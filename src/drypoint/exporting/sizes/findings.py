"""What an export has found out about the sizes of its inputs, and whether that is what the user declared."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drypoint._errors import Category, ConstraintError
from drypoint.capture.symbolic.symbols import Knowledge
from drypoint.exporting.dims import Declared, Dim, DimSum, declaration, malformed
from drypoint.ir import sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.graph import Location
from drypoint.ir.sizes import Size, Symbol


class Reason(NamedTuple):
    """Why sizes are restricted. It is a `shortfall` if eager could run the sizes that are left out."""

    place: Location | None
    text: str = ""
    shortfall: bool = False


class Case(NamedTuple):
    """Where `conditions` hold, the code needs some symbols to be written otherwise. `formulas` give the new ones."""

    conditions: tuple[Condition, ...]
    definitions: dict[Symbol, Size]
    formulas: dict[Symbol, Size]
    place: Location | None


class Variable(NamedTuple):
    """A symbol as it was declared. `kind` is that of a hint, or empty for a named `Dim`."""

    path: str
    kind: str
    low: int
    high: int | None
    limited: bool = False  # a hint with limits of its own


@dataclass
class Findings:
    """`assumed` are conditions that need no fork, and `constraints` those of them that no range can say."""

    knowledge: Knowledge = field(default_factory=Knowledge)
    variables: dict[str, Variable] = field(default_factory=dict)
    example: dict[str, int] = field(default_factory=dict)
    reasons: dict[str, list[Reason]] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    assumed: dict[Condition, Reason] = field(default_factory=dict)
    constraints: dict[Condition, Reason] = field(default_factory=dict)
    reserved: set[str] = field(default_factory=set)  # the names of the user's dims
    lessons: int = 0  # how often the inputs' sizes have been written anew, which changes what the paths are
    late: dict[Hashable, dict[str, Any]] = field(default_factory=dict)  # what paths know of their late symbols
    guesses: dict[str, int] = field(default_factory=dict)  # the first value that each late symbol had

    def declare(self, entry: Declared, size: int, path: str) -> Size:
        """The size of an axis, or of an int, before anything is found out. A sum is left to `declare_sum`."""
        if entry is None or isinstance(entry, DimSum):
            return size
        if isinstance(entry, Dim):
            root, (value, rest) = entry.root, divmod(size - entry.shift, entry.scale)
            name, variable = root.__name__, Variable(path, "", root.min, root.max)
        else:
            name, value, rest = f"s{len(self.variables)}", size, 0
            while name in self.variables or name in self.reserved:
                name += "_"
            low = min(size, 1) if entry.min is None else entry.min
            variable = Variable(path, entry.kind, low, entry.max, (entry.min, entry.max) != (None, None))
        first = self.variables.setdefault(name, variable)
        if (first.low, first.high) != (variable.low, variable.high):
            raise malformed(f"{name} has two ranges, in {first.path} and {path}", "use one Dim for both.")
        inside = variable.low <= value and (variable.high is None or value <= variable.high)
        if rest or not inside or self.example.setdefault(name, value) != value:
            note = f", where {first.path} makes {name} = {self.example[name]}" if first is not variable else ""
            problem = f"{path} is declared as {entry!r}, but is {size} in the example{note}"
            raise malformed(problem, "give an example that fits the declaration.")
        symbol = sizes.symbol(name, variable.low, variable.high, value)
        return symbol * entry.scale + entry.shift if isinstance(entry, Dim) else symbol

    def declare_sum(self, entry: DimSum, size: int, path: str) -> Size:
        """The size of an axis that is a sum of dims, once all other axes have been declared."""
        total: Size = entry.shift
        for part in entry.parts:
            if (name := part.root.__name__) not in self.variables:
                raise malformed(f"{path} is declared as {entry!r}, but no axis gives {name}", f"declare one as {name}.")
            total += self.declare(part, self.example[name] * part.scale + part.shift, path)
        if (expected := sizes.value_at(total, self.example)) != size:
            problem = f"{path} is declared as {entry!r}, which is {expected} in the example, but is {size}"
            raise malformed(problem, "give an example that fits the declaration.")
        return total

    def note(self, name: str, reason: Reason) -> None:
        self.reasons.setdefault(name, []).append(reason)

    def tied(self, final: dict[str, Size]) -> Findings | None:
        """Findings to start again with, if hinted dims of one axis were fixed alike: they may need to be equal."""
        groups: dict[Hashable, list[str]] = {}
        for name, variable in self.variables.items():
            if variable.kind and isinstance(final[name], int):
                groups.setdefault((final[name], variable.path.rpartition("[")[2]), []).append(name)
        definitions: dict[str, Size] = {}
        for first, *others in groups.values():
            symbol = sizes.symbol(first, self.variables[first].low, self.variables[first].high, self.example[first])
            definitions |= dict.fromkeys(others, symbol)
        example = {name: self.example[name] for name in self.variables}
        return Findings(Knowledge(definitions=definitions), self.variables, example) if definitions else None

    def _origins(self, name: str, final: dict[str, Size]) -> list[str]:
        """The names whose reasons explain what has become of a declared symbol."""
        parts = [symbol.name for symbol in sizes.symbols(final[name]) if symbol.name not in self.variables]
        return [name, *parts]

    def verify(self, final: dict[str, Size]) -> None:
        """Raise `ConstraintError` if a declared symbol has become something that its declaration does not allow."""
        broken: dict[str, list[Reason]] = {}
        for name, variable in self.variables.items():
            reasons = [reason for each in self._origins(name, final) for reason in self.reasons.get(each, ())]
            if variable.kind == "DYNAMIC" and not isinstance(final[name], int):
                reasons = [reason for reason in reasons if reason.shortfall]
            elif isinstance(final[name], int) and not reasons:  # it was tied to another
                reasons = [reason for each in self.reasons.values() for reason in each]
            if reasons and variable.kind != "AUTO":
                broken[name] = reasons
        for condition, reason in self.constraints.items():
            kinds = {self.variables[s.name].kind for s in condition.symbols if s.name in self.variables}
            if reason.shortfall and kinds - {"AUTO"}:
                hint = "give Dim.AUTO for the sizes in it, and the program checks that at each call."
                raise _error(f"the program can hold only where {condition}", reason, hint)
        if not broken:
            return
        problems, fixes = zip(*(self._restriction(name, final[name]) for name in broken))
        reasons = next(iter(broken.values()))
        reason = next((reason for reason in reasons if reason.text), reasons[-1])
        raise _error(f"the code restricts {'; '.join(problems)}", reason, f"declare {'; '.join(fixes)}.")

    def _restriction(self, name: str, size: Size) -> tuple[str, str]:
        variable = self.variables[name]
        title = variable.path if variable.kind else f"{name} ({variable.path})"
        label = variable.path if variable.kind else name
        if isinstance(size, int):
            return f"{title} to {size}", f"{label} = Dim.STATIC, or leave it out"
        symbol, scale, shift = sizes.linear(size) or (None, 0, 0)
        if not isinstance(symbol, Symbol) or scale < 1:
            return f"{title} to {size}", f"{label} = Dim.AUTO, and it will follow from the others"
        root = symbol.name if symbol.name in self.variables else f"{name}_part"
        dim = declaration(root, symbol.low, symbol.high)
        if symbol.name == name:
            limits = f"at least {symbol.low}" if symbol.high is None else f"between {symbol.low} and {symbol.high}"
            return f"{title} to {limits}", f"{label} = {dim}"

        def line(base: str) -> str:
            return f"{scale} * " * (scale != 1) + base + f" {'+-'[shift < 0]} {abs(shift)}" * (shift != 0)

        return f"{title} to {line(root)}", f"{label} = {line(root if symbol.name in self.variables else dim)}"


def _error(problem: str, reason: Reason, hint: str) -> ConstraintError:
    file, line, _ = reason.place or Location("", 0)
    return ConstraintError(
        Category.RESTRICTED_DIM, problem + f", because {reason.text}" * bool(reason.text), file, line, hint
    )
