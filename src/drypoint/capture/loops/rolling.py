"""Decide, each time that the program is at the head of a loop, whether to roll the turns that are left."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import Any

from drypoint.capture.loops.growth import shapes_in
from drypoint.capture.loops.heap import Heap
from drypoint.capture.loops.lessons import Lesson, Lessons
from drypoint.capture.loops.results import Results
from drypoint.capture.loops.sequences import Items
from drypoint.capture.loops.settling import Settler, Start, Unsettled
from drypoint.capture.loops.stretches import Stretched
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import internals
from drypoint.ir import control, edit
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import is_at_most
from drypoint.pytrace import kinds
from drypoint.pytrace.loops import Loop
from drypoint.pytrace.refusals import SourceLine
from drypoint.pytrace.turns import RunningLoop

GRAD_BY_AUTOGRAD = "`torch.func.grad` is recorded as plain autograd, so that the loops in it can be rolled"  # a note
_MAX_PEELED = 3
_FOLDED = 512  # up to so many turns that depend on no input are unrolled, so that they run only once, at load


@dataclass
class _Visit:
    """One run of a loop. `asked` is how many questions on run-time values the call had put when it began."""

    asked: int
    turns: int = 0
    start: Start | None = None  # once a turn has been peeled


class Loops(Lessons):
    """A loop is rolled if its length is long or may change, or if its turns depend on run-time values."""

    def __init__(self, t: TensorTracer) -> None:
        super().__init__(t)
        self.visits: dict[tuple[Loop, FrameType], _Visit] = {}  # of the `while` loops that are running
        self.may_replace_grad = False  # whether the latest transform to take derivatives is `grad`, and no `vjp`

    def turning(self, loop: Loop, frame: FrameType, held: tuple[Any, ...]) -> list[Any] | None:
        t, items = self.t, held[loop.stacked - 1] if loop.iterates else None
        if t.symbols.knowledge.static or t.device or internals.saving_hooks():
            return None
        lesson = self.of(loop.site, SourceLine(loop.flow.code.co_filename, loop.line))
        if lesson.obstacle or (items and items.made_in is not t.turn) or not self._may_come_to_roll():
            return None
        if items and items.rest is not None:  # it is being unrolled, which an export's paths multiply if it may break
            is_steered = t.exports and items.visit and t.numbers.asked > items.visit.asked
            if is_steered and not lesson.wanted and loop.is_separable and not all(map(loop.raises_at, loop.exits)):
                lesson.wanted = True
                t.policy.start_again_knowing(lesson)
            return None
        if items:
            visit = items.visit = items.visit or _Visit(t.numbers.asked)
        else:
            visit = self.visits.setdefault((loop, frame), _Visit(t.numbers.asked))
        visit.turns += 1
        if not (lesson.wanted or (items and (not isinstance(items.length, int) or items.length >= t.long_loop))):
            if loop.is_separable and (visit.turns > t.long_loop or t.numbers.asked > visit.asked):
                lesson.wanted = True
                t.policy.start_again_knowing(lesson)
            return None
        t.locate()
        if not loop.is_separable or (items and not is_at_most(items.taken + 1, items.length)):
            if loop.is_separable and items:
                items.give_away(self, lesson, end=True)
            return None
        if not self.transforms_allow():
            return None
        with internals.transforms_set_aside() as layers:
            return self._roll(RunningLoop(loop, frame, held, t.run_part), items, lesson, visit, layers)

    def _may_come_to_roll(self) -> bool:
        """Whether `transforms_allow` it, or may in another attempt."""
        active = internals.active_transforms()
        return {*active} <= {"Vmap"} or (
            active == ["Grad"] and self.may_replace_grad and GRAD_BY_AUTOGRAD not in self.t.notes
        )

    def transforms_allow(self) -> bool:
        """Whether a loop can be rolled under the transforms that are active. A lone `grad` gives way to autograd."""
        if not self._may_come_to_roll():
            return False
        if "Grad" in internals.active_transforms():
            self.t.policy.start_again_knowing(GRAD_BY_AUTOGRAD)
        return True

    def _roll(
        self, running: RunningLoop, items: Items | None, lesson: Lesson, visit: _Visit, layers: Any
    ) -> list[Any] | None:
        """The `layers` of `vmap` that have been set aside are active only while the program's code runs."""
        t, variables = self.t, running.variables()
        length: Size | None = items.length - items.taken if items else None

        def record(variables: dict[str, Any], counter: Size) -> Any:
            with internals.transforms_put_back(layers):
                return running.turn(variables, items.item(items.taken + counter) if items else None)

        self.open.append(lesson)
        lesson.is_needed |= lesson.wanted or not isinstance(length, int)
        before = Heap(t, variables, {})
        lists = [x for x in map(t.partial.get, map(id, before.mutable.values())) if isinstance(x, Stretched)]
        for filled in lists if t.turn is None else ():
            filled.prepare()
        settler = Settler(
            self, lesson, variables, record, length, visit.start or Start([*before.mutable.values()], None)
        )
        try:
            if lesson.is_first_apart and not visit.start:
                raise Unsettled
            settler.settle()
            if not self._computes(settler) and not (t.exports and items and not isinstance(length, int)):
                lesson.obstacle = "a body without tensors"
                lesson.is_needed = t.exports
            elif isinstance(length, int) and length <= _FOLDED and self._is_constant(settler):
                lesson.obstacle = "a result that is the same in every call"
        except Unsettled as reason:
            visit.start = visit.start or Start([*before.mutable.values()], t.recorder.storages_made)
            visit.start = visit.start._replace(shapes=shapes_in(before))
            if visit.turns > _MAX_PEELED:
                lesson.obstacle = str(reason)
            elif items:
                items.has_next = True
            self.open.pop()
            return None
        finally:
            for filled in lists if t.turn is None else ():
                filled.forget()
        ending = None if lesson.obstacle else Results(settler).ending()
        self.open.pop()
        if ending is None:
            return None
        self.note_rolled(lesson)
        if items:
            items.give_away(self, lesson, end=ending.exit is None)
        return running.skipped(ending)

    @staticmethod
    def _computes(settler: Settler) -> bool:
        return any(node.op is control.call for path in settler.paths for node in edit.every_node(path.turn.graph))

    def _is_constant(self, settler: Settler) -> bool:
        ports = {settler.position, *(carried.port for carried in settler.carried.values())}
        read = [value for path in settler.paths for value in edit.captured(path.turn.graph) if value not in ports]
        starts = map(settler.start_of, settler.carried)
        return all(map(self.t.policy.is_fixed_at_load, (*read, *starts)))

    def note_rolled(self, lesson: Lesson) -> None:
        self.rolled.append(lesson)
        self.t.final_checks[Loops] = self._require_nothing_stored

    def _require_nothing_stored(self) -> None:
        if any(isinstance(leaf, kinds.Transient) for leaf in Heap(self.t, {}, {}).leaves):
            self.t.refuse("keeping the list or the range of a loop beyond the call")
