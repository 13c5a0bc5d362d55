"""Run each side of a branch that the program is about to take, and then let it go on from where they meet."""

from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any

from drypoint.pytrace.instrument import one_side
from drypoint.pytrace.regions import Region
from drypoint.pytrace.sources import MISSING


class RunningBranch:
    """A region whose frame is at its test. `cells` are the frame's, and `run` is as for a `RunningLoop`.

    Variables go by their names, and so does what a side leaves on the stack.
    """

    def __init__(self, region: Region, frame: FrameType, cells: Sequence[Any], run: Callable[..., Any]) -> None:
        self.region, self._frame, self._run = region, frame, run
        self._names, self._cells = region.flow.slots, dict(zip(region.flow.cells, cells))

    def variables(self) -> dict[str, Any]:
        """All that a side can reach without going through an object from outside the call."""
        found, names = self._frame.f_locals, self._names
        return {names[at]: self._cells.get(at, found.get(names[at], MISSING)) for at in self.region.variables}

    def side(self, answer: bool, variables: dict[str, Any], *item: Any) -> dict[str, Any]:
        """Record one side, and give what it leaves. The turn of a loop gets an `item`."""
        region, found = self.region, variables
        stacked: Sequence[Any] = [answer] * region.is_short_circuit
        if region.starts[answer] != region.end:
            code = region.codes[answer] = region.codes.get(answer) or one_side(region, answer)
            closure = [*self._cells.values()][len(self._cells) - len(code.co_freevars) :]
            function = FunctionType(code, self._frame.f_globals, None, None, tuple(closure))
            given = self._slots(variables | {self._names[at]: cell for at, cell in self._cells.items()})
            result = self._run(function, region.flow.code, [*given, *item])
            stacked, found = ([result], {}) if region.end is None else result
        assigned = {self._names[at]: found.get(self._names[at], MISSING) for at in region.assigned}
        return assigned | dict(zip(region.stacked, stacked))

    def _slots(self, variables: dict[str, Any]) -> list[Any]:
        return [None if (value := variables.get(name, MISSING)) is MISSING else (value,) for name in self._names]

    def skipped(self, left: dict[str, Any]) -> list[Any]:
        """What the hook gives for the frame to go on as after a side that has `left` this."""
        return [*self._slots(left), *(left[name] for name in self.region.stacked), self.region]
