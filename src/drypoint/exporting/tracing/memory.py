"""What a program remembers from one call to the next, of all that the code keeps in Python's objects.

A place is *kept* if some path writes it and some path reads what it held. A *phase* is a snapshot of the kept places,
in which tensors and changing numbers are buffers. The call is recorded from each phase, and what it leaves is a phase
too. Once no new one appears, the program holds for any number of calls, and one more buffer says which phase it is in.

To get there, a number that keeps changing is *carried* in a buffer, and a sequence that keeps growing is *forgotten*.
If Python turns out to need such a value, its slot becomes *exact* again, and each of its values makes a phase.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.symbolic.numbers import node_of
from drypoint.exporting.tracing import places
from drypoint.exporting.tracing.buffers import Buffers
from drypoint.exporting.tracing.explorer import Branching, error_at
from drypoint.exporting.tracing.places import Items, Order, Place, SkippedEntries
from drypoint.exporting.tracing.remade_lists import RemadeLists
from drypoint.exporting.tracing.run_time import PathState
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.tracing.snapshots import (
    NUMBERS,
    SEQUENCES,
    UNCARRIED,
    Content,
    Describer,
    Held,
    Slot,
    Snapshot,
    restore,
)
from drypoint.exporting.tracing.traces import Accesses
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, scalar

MAX_PHASES = 24
_MAX_LESSONS = 100
_CHANGES = 3  # different values of a slot, after which it is taken to go on changing
STEADY = "keep it in a tensor of one dtype and shape, or pass it in and return it."


class Memory:
    """The state of one export. Whatever it learns makes the recordings so far void, so it then starts them again."""

    def __init__(self, export: Export) -> None:
        self.buffers = Buffers(export)
        self.kept: list[Place] = []
        self.phases: list[Snapshot] = []  # the first is what the first call finds
        self.carried: dict[tuple[Slot, type], Slot] = {}  # numbers that have always been equal share one slot's buffer
        self.forgotten: dict[Slot, type | None] = {}  # the class of its items, if they are all alike
        self.sized: set[Slot] = set()  # carried integers that are recorded as sizes, whose relations can be followed
        self.exact: set[Slot] = set()
        self.remade = RemadeLists()
        self._written: dict[Hashable, Place] = {}
        self.accesses = Accesses()
        self._comes_round = False  # whether a later call can find what the first one does
        self._recorded = False  # whether a path has been recorded since the last start
        self._lessons = 0

    def refuse(self, path: PathState, slot: Slot, problem: str) -> NoReturn:
        path.policy.problem = path.policy.problem or error_at(Category.CHANGING_STATE, problem, slot.place.line, STEADY)
        path.tracer.refuse(problem)

    def forget_phases(self) -> None:
        self.phases, self._recorded = [], False
        self.buffers.start_anew()

    def _start_again(self, path: PathState, slot: Slot) -> NoReturn:
        self._recorded = False
        self._lessons += 1
        if self._lessons > _MAX_LESSONS:
            self.refuse(path, slot, f"each call leaves something new for the next one, such as {slot}")
        path.policy.start_again()

    def make_exact(self, slots: Iterable[Slot]) -> None:
        self.exact.update(slots)
        self.carried = {key: slot for key, slot in self.carried.items() if key[0] not in self.exact}
        self.forgotten = {slot: cls for slot, cls in self.forgotten.items() if slot not in self.exact}
        self.forget_phases()

    def need_in_sizes(self, path: PathState, slots: list[Slot]) -> NoReturn:
        """A size cannot be worked out, and may be so for want of knowing how the integers in `slots` are related."""
        if self.sized.issuperset(slots):
            self.need(path, slots)
        self.sized.update(slots)
        self._start_again(path, slots[0])

    def need(self, path: PathState, slots: list[Slot]) -> NoReturn:
        """Python needs the values of `slots`, and has only stand-ins."""
        if self.exact.issuperset(slots):
            problem = f"Python needs the value or the size of {slots[0]}, which an earlier call's data or sizes decide"
            self.refuse(path, slots[0], problem)
        self.make_exact(slots)
        self._start_again(path, slots[0])

    # One path

    def begin(self, path: PathState) -> int:
        """Choose the phase that the path starts from. The newest comes first, as it may lead to another."""
        if not self.kept:
            return 0
        if not self.phases:
            self._describe_first(path)
        for number in reversed(range(len(self.phases))):
            if not number or self._is_in_phase(path, number):
                restore(path, self.phases[number])
                break
        path.lists_met.clear()
        return number

    def _is_in_phase(self, path: PathState, number: int) -> bool:
        line = self._most_changing(self.phases[number - 1 : number + 1]).place.line
        predicate = pw.eq(path.tracer.value(self.buffers.for_phase(path.tracer)), number)
        return path.forks.add(predicate, Branching(True, line, values=dict(path.symbols.values), on_phase=True))

    def _describe_first(self, path: PathState) -> None:
        first = path.tracer.really(Describer, path, True)
        for buffer, _, value in first.stores:
            if not isinstance(value, torch.Tensor):
                path.tracer.really(buffer.fill_, value)
        self.phases = [first.snapshot]

    def _find_places(self, path: PathState) -> list[Place]:
        """Keep the places that this path reads and that some path has written. Gives those that are new."""
        known = set(self.kept)
        read = places.read_among(path.tracer, [place for place in self._written.values() if place not in known])
        for place in read:
            place.label = places.label(path.tracer, path.export.catalogue, place).removeprefix("self.")
            if isinstance(place, SkippedEntries):
                self.make_exact(self._written.pop(place.where).key)
            else:
                self.kept.append(place)
        if read:
            self.kept.sort(key=lambda place: isinstance(place, Order))
            self.forget_phases()
        return read

    def _has_reached_own_list(self, path: PathState) -> bool:
        if reached := self.remade.drop_reached(path.tracer, path.lists_met):
            self.forget_phases()
        return reached

    def learns_from_failure(self, path: PathState) -> bool:
        """Whether a path that has ended in an error may have done so for want of what an earlier call leaves."""
        if path.policy.problem and path.policy.problem.args[0] == "changing-state":
            return False
        if self._has_reached_own_list(path) or self._find_places(path):
            return True
        if self.forgotten and (path.tracer.error is None or isinstance(path.tracer.error, TypeError | AttributeError)):
            self.make_exact(list(self.forgotten))
            return True
        self._recorded = True
        return False

    def end(self, path: PathState, phase: int, results: dict[Hashable, Value]) -> None:
        """Add to `results` what the path leaves in the program's buffers."""
        changed = [*places.written(path.tracer, path.export, path.writes)]
        new = {place.where: place for place in changed if place.where not in self._written}
        self._written |= new
        self.accesses.note(path, changed)
        earlier, found = self._recorded, self._find_places(path)
        if new and earlier and not found:  # an earlier path may read them
            self._start_again(path, Slot(next(iter(new.values()))))
        if self._has_reached_own_list(path):
            path.policy.start_again()
        if self.remade.note(path.tracer, found):
            self._start_again(path, Slot(found[0]))
        if self.buffers.has_taken_over_too_much():
            self.forget_phases()
            path.policy.start_again()
        replaced = [place for place in self.kept if isinstance(place, Items) and id(place.owner) in path.replaced]
        if reached := places.read_among(path.tracer, replaced):  # past their stand-ins, as through a bound method
            self.need(path, [*map(Slot, reached)])
        if found and (path.restored or earlier):
            self._start_again(path, Slot(found[0]))
        if found:
            self._describe_first(path)
        self._recorded = True
        left = path.tracer.really(Describer, path, False)
        if joiner := path.tracer.joiner:
            kept = (path.tracer.lifted(new) for _, _, new in left.stores if isinstance(new, torch.Tensor))
            joiner.aliases.note_leaving(kept)
        self.buffers.note_sharing(path.tracer, left.stores)
        if not self.kept:
            return
        following = self._phase_of(path, left.snapshot)
        if phase and not following and not self._comes_round:
            self._comes_round = True
            self._start_again(path, Slot(self.kept[0]))
        stored = self._stored(path, left.stores)
        if following != phase:
            stored[self.buffers.for_phase(path.tracer)] = scalar(following, DType.i64)
        results |= {path.export.state_port(buffer): value for buffer, value in stored.items()}
        if not phase and not self._comes_round:
            self.buffers.start_as_constants(path.tracer, self.phases, stored, results)

    def _stored(self, path: PathState, stores: list[tuple[torch.Tensor, Slot, Any]]) -> dict[torch.Tensor, Value]:
        stored: dict[torch.Tensor, Value] = {}
        for buffer, slot, new in stores:
            if isinstance(new, torch.Tensor):
                if new is not buffer:
                    stored[buffer] = path.tracer.value(new)
                continue
            value = path.numbers.value(new if node_of(new) or type(new) is int else float(new))
            if value.dtype is DType.f64 and path.tracer.differentiable:  # a Python number has no gradient history
                value = path.tracer.value(path.tracer.operate(torch.Tensor.detach, path.tracer.proxy(value)))
            if path.forks.number_of(stored.setdefault(buffer, value)) != path.forks.number_of(value):
                first = next(other for each, other, _ in stores if each is buffer)
                self.carried |= {key: key[0] for key in self.carried if key[0] in (slot, first)}
                self.forget_phases()
                self._start_again(path, slot)
        return stored

    # Phases

    def _phase_of(self, path: PathState, snapshot: Snapshot) -> int:
        """The number of a phase that is known. A new one makes the recordings start again."""
        if (compared := _compared(snapshot)) in (known := [*map(_compared, self.phases)]):
            return known.index(compared)
        self.phases.append(snapshot)
        slot = self._most_changing(self.phases)
        if len(self.phases) > MAX_PHASES:
            *_, second, third = [content.text for content in self._history(slot)][:3]
            change = f"goes from {second} to {third}, and keeps changing" if second != third else "keeps changing"
            self.refuse(path, slot, f"{slot} {change} from call to call, in a way that a program cannot follow")
        if path.tracer.really(self._generalise, compared):
            self.forget_phases()
        self._start_again(path, slot)

    def _history(self, slot: Slot, phases: list[Snapshot] | None = None) -> list[Content]:
        return list(dict.fromkeys(each[slot] for each in phases or self.phases if slot in each))

    def _most_changing(self, phases: list[Snapshot]) -> Slot:
        return max(_compared(phases[-1]), key=lambda slot: len(self._history(slot, phases)))

    def _generalise(self, newest: Snapshot) -> bool:
        """Carry the numbers that keep changing, and forget the sequences that keep growing. Whether there are any."""
        leaders: dict[Hashable, Slot] = {}
        before = len(self.carried) + len(self.forgotten)
        for slot, content in newest.items():
            history = [each for each in self._history(slot) if each.cls is content.cls]
            if slot in self.exact or len(history) < 2:
                continue
            stand_ins = any(each.kind in (Held.NUMBER, Held.UNKNOWN) for each in history)
            if (content.cls in NUMBERS or content.cls in UNCARRIED) and (stand_ins or len(history) >= _CHANGES):
                values = tuple(each.get(slot) for each in self.phases)
                self.carried.setdefault((slot, content.cls), leaders.setdefault(values, slot))
            elif content.kind is Held.TENSOR:
                counts = [each.value.numel() for each in history if each.kind is Held.TENSOR]
                if len(counts) >= _CHANGES and counts == sorted(set(counts)):
                    self.forgotten[slot] = None
            elif content.kind is Held.MADE and content.cls in SEQUENCES:
                made = [each.value for each in history if each.kind is Held.MADE]
                lengths = [len(each.steps) for each in made]
                if len(lengths) >= _CHANGES and lengths == sorted(set(lengths)):
                    classes = {cls for each in made for cls in each.classes}
                    self.forgotten[slot] = classes.pop() if len(classes) == 1 else None
        return len(self.carried) + len(self.forgotten) > before


def _compared(snapshot: Snapshot) -> Snapshot:
    """Without the counts that torch keeps for itself."""
    return {slot: x for slot, x in snapshot.items() if not slot.place.is_of_torch}
