"""Run single turns of a loop that the program is about to run, each on any variables, and then skip the loop."""

import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from drypoint.pytrace.instrument import one_turn
from drypoint.pytrace.loops import Loop
from drypoint.pytrace.sources import MISSING

EXHAUSTED = -1  # the exit of a `break` that leads where the end of the iterator does
_codes: weakref.WeakKeyDictionary[Loop, CodeType] = weakref.WeakKeyDictionary()


class Ending(NamedTuple):
    """How a turn ends. `exit` is where the program goes on, or None if the loop does. An unset variable is MISSING."""

    exit: int | None
    variables: dict[str, Any]
    raises: bool = False  # whether the program is sure to raise from there


class RunningLoop:
    """A loop whose frame is at its head. `held` has what the loop keeps on the stack, and then the frame's cells.

    `run` calls an instrumented function, given that, the code that it comes from, and its argument.
    """

    def __init__(self, loop: Loop, frame: FrameType, held: Sequence[Any], run: Callable[..., Any]) -> None:
        self.loop, self._frame, self._run = loop, frame, run
        self._stack, self._cells = held[: loop.stacked], dict(zip(loop.flow.cells, held[loop.stacked :]))

    def variables(self) -> dict[str, Any]:
        """All that a turn can reach without going through an object from outside the call."""
        return self._picked(self._frame.f_locals)

    def _picked(self, found: Any) -> dict[str, Any]:
        names = self.loop.flow.slots
        variables = {names[slot]: found.get(names[slot], MISSING) for slot in self.loop.variables}
        variables |= {names[slot]: self._cells[slot] for slot in self.loop.cells}
        return variables | dict(zip(["the comprehension"], self._stack[:-1]))

    def turn(self, variables: dict[str, Any], item: Any) -> Ending:
        """Record one turn. A `for` loop gets `item` from its iterator."""
        loop = self.loop
        if loop not in _codes:
            _codes[loop] = one_turn(loop)
        code = _codes[loop]
        closure = [*self._cells.values()][len(self._cells) - len(code.co_freevars) :]
        function = FunctionType(code, self._frame.f_globals, None, None, tuple(closure))
        slots = self._slots(variables)
        for slot, cell in self._cells.items():
            slots[slot] = (cell,)
        position, found = self._run(function, loop.flow.code, [*slots, *self._stack, item])
        if position == loop.head:
            return Ending(None, self._picked(found))
        exit = loop.first_like(position)
        return Ending(EXHAUSTED if exit == loop.head else exit, self._picked(found), loop.raises_at(position))

    def _slots(self, variables: dict[str, Any]) -> list[Any]:
        slots: list[Any] = [None for _ in self.loop.flow.slots]
        for slot in self.loop.variables:
            if (value := variables[self.loop.flow.slots[slot]]) is not MISSING:
                slots[slot] = (value,)
        return slots

    def skipped(self, ending: Ending) -> list[Any]:
        """What the hook gives for the frame to go on as after `ending`. With no exit, the iterator must have ended."""
        return [*self._slots(ending.variables), *(True if at == ending.exit else None for at in self.loop.exits)]
