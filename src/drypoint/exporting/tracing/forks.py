"""The branches that one path of an export takes."""

from __future__ import annotations

from typing import Any

from drypoint._errors import Category
from drypoint.exporting.dataless import DatalessPolicy
from drypoint.exporting.tracing.assertions import assertion_at
from drypoint.exporting.tracing.explorer import MAX_FORKS, Answers, Branching
from drypoint.host.interpreter import ancestors
from drypoint.ir import control
from drypoint.ir.graph import Node, Value, cursor
from drypoint.ir.numbering import Meanings


class Forks:
    """Takes the sides that `plan` asks for. `markers` has the check that stands for each fork in the graph."""

    def __init__(self, policy: DatalessPolicy, plan: Answers) -> None:
        self.policy, self.tracer, self.plan = policy, policy.tracer, plan
        self.taken: list[Branching] = []
        self.markers: list[Node] = []
        self._answers: dict[int, bool] = {}
        self._numbers: dict[Any, int] = {}  # equal for values that are computed alike
        self._meaning = Meanings()

    def add(self, predicate: Value, fork: Branching) -> bool:
        """Give the side that this path takes: the planned one, or else that of `fork`."""
        if cursor.graph is not self.tracer.graph:
            hint = "write it with drypoint.cond, or move it out of there."
            self.policy.stop(
                Category.NESTED_BRANCH, "this depends on a tensor's value, inside a cond, a loop or a leaf", hint
            )
        if len(self.taken) < len(self.plan.answers):
            fork = fork._replace(answer=self.plan.answers[len(self.taken)])
        control.check(predicate, error=False, message=control.STEERED)
        self.taken.append(fork)
        self.markers.append(self.tracer.graph.nodes[-1])
        if len(self.taken) > MAX_FORKS:
            self.tracer.refuse("so many branches")
        return fork.answer

    def decide(self, condition: Value) -> bool:
        """Whether `condition` holds on this path. Asking the same again makes no new fork."""
        if (number := self.number_of(condition)) not in self._answers:
            fork = Branching(True, self.tracer.place(), values=dict(self.tracer.symbols.values))
            if not self.policy.computing and (assertion := assertion_at(self.tracer)):
                fork = fork._replace(answer=assertion.passing, assertion=assertion)
            self._answers[number] = self.add(condition, fork)
        return self._answers[number]

    def number_of(self, wanted: Value) -> int:
        """A number that is equal for values that are computed alike."""
        numbers = self._numbers
        for node in ancestors([wanted], numbers):
            operands = [numbers.setdefault(value, len(numbers)) for value in node.inputs]
            key = node if node.ordered and "body" not in node.attrs else (self._meaning(node), *operands)
            for position, value in enumerate(node.outputs):
                numbers[value] = numbers.setdefault((key, position), len(numbers))
        return numbers.setdefault(wanted, len(numbers))
