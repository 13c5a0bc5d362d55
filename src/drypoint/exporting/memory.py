"""What a program remembers from one call to the next, of all that the code keeps in Python's objects.

A place is *kept* if some path writes it and some path reads what it held. A *phase* is a snapshot of the kept places,
in which tensors and changing numbers are buffers. The call is recorded from each phase, and what it leaves is a phase
too. Once no new one appears, the program holds for any number of calls, and one more buffer says which phase it is in.

To get there, a number that keeps changing is *carried* in a buffer, and a sequence that keeps growing is *forgotten*.
If Python turns out to need such a value, its slot becomes *exact* again, and each of its values makes a phase.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from drypoint.capture import torch_internals
from drypoint.capture.inputs import apart, extent_of
from drypoint.capture.interpreter import run_graph
from drypoint.capture.numbers import node_of
from drypoint.capture.python.sources import Source
from drypoint.capture.tensors import Cell, Window, window_of
from drypoint.exporting import places
from drypoint.exporting.catalogue import Catalogue
from drypoint.exporting.paths import Fork, error_at
from drypoint.exporting.places import Entry, Items, Log, Order, Place
from drypoint.exporting.snapshots import (
    NUMBERS,
    SEQUENCES,
    UNCARRIED,
    Content,
    Describer,
    Kind,
    Slot,
    Snapshot,
    restore,
)
from drypoint.ir import control, edit, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node, Output, Value, scalar

if TYPE_CHECKING:
    from drypoint.exporting.tracer import ExportTracer

MAX_PHASES = 24
_MAX_LESSONS = 100
_CHANGES = 3  # different values of a slot, after which it is taken to go on changing
_SMALL = 1 << 16  # elements up to which a buffer has memory, though the model is on the meta device
STEADY = "keep it in a tensor of one dtype and shape, or pass it in and return it."


class Memory:
    """The state of one export. Whatever it learns makes the recordings so far void, so it then starts them again."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.kept: list[Place] = []
        self.phases: list[Snapshot] = []  # the first is what the first call finds
        self.carried: dict[tuple[Slot, type], Slot] = {}  # numbers that have always been equal share one slot's buffer
        self.forgotten: dict[Slot, bool] = {}  # whether it has held only numbers
        self.exact: set[Slot] = set()
        self.routes: dict[int, list[Source]] = {}  # the ways in which the code has reached each tensor
        self._written: dict[Hashable, Place] = {}
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._originals: dict[Hashable, torch.Tensor] = {}  # the model's tensors that serve as the buffers of slots
        self._buffer_ids: set[int] = set()
        self._arbitrary: dict[Slot, torch.Tensor] = {}
        self._starts: dict[int, torch.Tensor] = {}
        self._changed_in_place: set[int] = set()
        self._sharing: dict[int, Slot] = {}  # tensors that share memory in eager, but not in the program
        self._comes_round = False  # whether a later call can find what the first one does
        self._recorded = False  # whether a path has been recorded since the last start
        self._lessons = 0

    def refuse(self, t: ExportTracer, slot: Slot, problem: str) -> NoReturn:
        t.problem = t.problem or error_at("changing-state", problem, slot.place.line, STEADY)
        t.refuse(problem)

    def forget_phases(self) -> None:
        self.phases, self._originals, self._sharing = [], {}, {}
        self._recorded = False

    def _start_again(self, t: ExportTracer, slot: Slot) -> NoReturn:
        self._recorded = False
        self._lessons += 1
        if self._lessons > _MAX_LESSONS:
            self.refuse(t, slot, f"each call leaves something new for the next one, such as {slot}")
        t.start_again()

    def make_exact(self, slots: Iterable[Slot]) -> None:
        self.exact.update(slots)
        self.carried = {key: slot for key, slot in self.carried.items() if key[0] not in self.exact}
        self.forgotten = {slot: numbers for slot, numbers in self.forgotten.items() if slot not in self.exact}
        self.forget_phases()

    def need(self, t: ExportTracer, slots: list[Slot]) -> NoReturn:
        """Python needs the values of `slots`, and has only stand-ins."""
        if self.exact.issuperset(slots):
            problem = f"Python needs the value or the size of {slots[0]}, which an earlier call's data or sizes decide"
            self.refuse(t, slots[0], problem)
        self.make_exact(slots)
        self._start_again(t, slots[0])

    # Buffers

    def _buffer(self, t: ExportTracer, slot: Slot | None, key: Hashable, shape: Any = (), **options: Any) -> Any:
        if (slot, key) not in self._buffers:
            buffer = t.really(torch.zeros, shape, **{"device": "cpu", **options})
            if key and key[0] is torch.nn.Parameter:  # type: ignore[index]
                buffer = t.really(torch.nn.Parameter, buffer, buffer.requires_grad)
            module = self.catalogue.owners.get(id(slot.place.owner), "") if slot else ""
            self.catalogue.entry(buffer, str(slot or "phase").removeprefix(f"{module}."), module)
            self._buffers[slot, key] = buffer
            self._buffer_ids.add(id(buffer))
        return self._buffers[slot, key]

    def buffer_for_number(self, t: ExportTracer, slot: Slot, cls: type) -> torch.Tensor:
        return self._buffer(t, self.carried.get((slot, cls), slot), (NUMBERS[cls],), dtype=NUMBERS[cls])

    def buffer_for_forgotten(self, t: ExportTracer, slot: Slot) -> torch.Tensor:
        return self._arbitrary.setdefault(slot, self._buffer(t, slot, (), dtype=torch.float64))

    def buffer_for_tensor(self, t: ExportTracer, slot: Slot, tensor: torch.Tensor, seen: Window) -> torch.Tensor:
        key = _sort_of(t, tensor, seen)
        if (slot, key) in self._originals:
            return self._originals[slot, key]
        device = t.blank_device if t.blank_device and sizes.hint(sizes.product(seen.shape)) > _SMALL else "cpu"
        return self._buffer(t, slot, key, seen.shape, dtype=seen.dtype, device=device, requires_grad=key[1])

    def take_over(self, t: ExportTracer, slot: Slot, tensor: torch.Tensor) -> bool:
        """Make the tensor that the first call finds in `slot` its buffer, if the code knows it by no other name."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or self._has_other_names(tensor):
            return False
        self._originals[slot, _sort_of(t, tensor, window_of(tensor))] = tensor
        t.register(tensor, Source("{0!s}", str(slot)))
        return True

    def _has_other_names(self, tensor: torch.Tensor) -> bool:
        entry, modules = self.catalogue.entries.get(id(tensor)), self.catalogue.modules
        names = [name.rpartition(".") for name in entry.names] if entry else []
        holders = {(id(modules.get(path)), last) for path, _, last in names}
        return len(holders) > 1 or len({*map(str, self.routes.get(id(tensor), ()))}) > 1

    def is_buffer(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._buffer_ids or any(tensor is original for original in self._originals.values())

    def source_of(self, key: Any, slot: Slot) -> Source:
        return next(iter(self.routes.get(id(key), ())), None) or Source("{0!s}", f"a key of {slot}")

    def _phase_buffer(self, t: ExportTracer) -> torch.Tensor:
        t.register(buffer := self._buffer(t, None, (), dtype=torch.int64), Source("phase"))
        return buffer

    # One path

    def begin(self, t: ExportTracer) -> int:
        """Choose the phase that the path starts from. The newest comes first, as it may lead to another."""
        if not self.kept:
            return 0
        if not self.phases:
            self._describe_first(t)
        for number in reversed(range(len(self.phases))):
            if not number or self._is_in_phase(t, number):
                restore(t, self.phases[number])
                break
        return number

    def _is_in_phase(self, t: ExportTracer, number: int) -> bool:
        line = self._most_changing(self.phases[number - 1 : number + 1]).place.line
        predicate = pw.eq(t.value(self._phase_buffer(t)), number)
        return t.fork(predicate, Fork(True, line, values=dict(t.symbols.values), on_phase=True))

    def _describe_first(self, t: ExportTracer) -> None:
        first = t.really(Describer, t, True)
        for buffer, _, value in first.stores:
            if not isinstance(value, torch.Tensor):
                t.really(buffer.fill_, value)
        self.phases = [first.snapshot]

    def _find_places(self, t: ExportTracer) -> list[Place]:
        """Keep the places that this path reads and that some path has written. Gives those that are new."""
        known = set(self.kept)
        read = places.read_among(t, [place for place in self._written.values() if place not in known])
        for place in read:
            place.label = places.label(t, place).removeprefix("self.")
            if isinstance(place, Log):
                self.make_exact(self._written.pop(place.where).key)
            else:
                self.kept.append(place)
        if read:
            self.kept.sort(key=lambda place: isinstance(place, Order))
            self.forget_phases()
        return read

    def learns_from_failure(self, t: ExportTracer) -> bool:
        """Whether a path that has ended in an error may have done so for want of what an earlier call leaves."""
        if t.problem and t.problem.args[0] == "changing-state":
            return False
        if self._find_places(t):
            return True
        if self.forgotten and (t.error is None or isinstance(t.error, TypeError | AttributeError)):
            self.make_exact(list(self.forgotten))
            return True
        self._recorded = True
        return False

    def end(self, t: ExportTracer, phase: int, results: dict[Hashable, Value]) -> None:
        """Add to `results` what the path leaves in the program's buffers."""
        new = {place.where: place for place in places.written(t) if place.where not in self._written}
        self._written |= new
        earlier, found = self._recorded, self._find_places(t)
        if new and earlier and not found:  # an earlier path may read them
            self._start_again(t, Slot(next(iter(new.values()))))
        if any(map(self._has_other_names, self._originals.values())):
            self.forget_phases()
            t.start_again()
        replaced = [place for place in self.kept if isinstance(place, Items) and id(place.owner) in t.replaced]
        if reached := places.read_among(t, replaced):  # past their stand-ins, as through a bound method
            self.need(t, [*map(Slot, reached)])
        if found and (t.restored or earlier):
            self._start_again(t, Slot(found[0]))
        if found:
            self._describe_first(t)
        self._changed_in_place.update(
            id(known.real) for known in t.inputs.ports.values() if known.cell and known.cell.epoch
        )
        self._recorded = True
        if not self.kept:
            return
        left = t.really(Describer, t, False)
        following = self._phase_of(t, left.snapshot)
        if phase and not following and not self._comes_round:
            self._comes_round = True
            self._start_again(t, Slot(self.kept[0]))
        stored = self._stored(t, left.stores)
        self._note_sharing(t, left.stores)
        if following != phase:
            stored[self._phase_buffer(t)] = scalar(following, DType.i64)
        results |= {t.export.port(buffer, "", t.symbols): value for buffer, value in stored.items()}
        if not phase and not self._comes_round:
            self._start_as_constants(t, stored, results)

    def _stored(self, t: ExportTracer, stores: list[tuple[torch.Tensor, Slot, Any]]) -> dict[torch.Tensor, Value]:
        stored: dict[torch.Tensor, Value] = {}
        for buffer, slot, new in stores:
            if isinstance(new, torch.Tensor):
                if new is not buffer:
                    stored[buffer] = t.value(new)
                continue
            value = t.numbers.value(new if node_of(new) or type(new) is int else float(new))
            if value.dtype is DType.f64 and t.differentiable:  # a Python number has no gradient history
                value = t.value(t.operate(torch.Tensor.detach, t.proxy(value)))
            if t.number_of(stored.setdefault(buffer, value)) != t.number_of(value):
                first = next(other for each, other, _ in stores if each is buffer)
                self.carried |= {key: key[0] for key in self.carried if key[0] in (slot, first)}
                self.forget_phases()
                self._start_again(t, slot)
        return stored

    def _note_sharing(self, t: ExportTracer, stores: list[tuple[torch.Tensor, Slot, Any]]) -> None:
        """Each buffer is memory of its own, though the tensors that they stand for may be views of one another."""
        staying = {id(buffer) for buffer, _, new in stores if new is buffer}
        holders: dict[Cell, list[int]] = {}
        for buffer, slot, new in stores:
            if isinstance(new, torch.Tensor) and new is not buffer:
                if (cell := t.lifted(new).held.cell) not in holders:
                    base = cell.outside
                    passing = base is None or id(base) in t.export.tensors or self.is_buffer(base)
                    holders[cell] = [id(base)] if id(base) in staying or not passing else []
                holders[cell].append(id(buffer))
                self._sharing |= dict.fromkeys(holders[cell] if holders[cell][1:] else (), slot)

    def _start_as_constants(self, t: ExportTracer, stored: dict[Any, Value], results: dict[Hashable, Value]) -> None:
        """A new tensor that starts as a constant is in its buffer already, so the first call may be like the others."""
        in_use, starts = {content.identity for content in self.phases[0].values() if content.kind is Kind.TENSOR}, {}
        made = {content.identity for each in self.phases for content in each.values() if content.kind is Kind.TENSOR}
        for buffer, value in stored.items():
            if id(buffer) in made - in_use and not buffer.is_meta and (origin := t.really(_constant_origin, value)):
                if id(buffer) not in self._starts:  # the first path to ask decides
                    self._starts[id(buffer)] = t.really(lambda: buffer.detach().copy_(origin[1]))  # noqa: B023
                if t.really(torch.equal, buffer, origin[1]):
                    starts[origin[0]] = t.export.port(buffer, "", t.symbols)
        edit.replace_uses(t.graph, starts)
        results.update({key: starts.get(value, value) for key, value in results.items()})

    # Phases

    def _phase_of(self, t: ExportTracer, snapshot: Snapshot) -> int:
        """The number of a phase that is known. A new one makes the recordings start again."""
        if (compared := _compared(snapshot)) in (known := [*map(_compared, self.phases)]):
            return known.index(compared)
        self.phases.append(snapshot)
        slot = self._most_changing(self.phases)
        if len(self.phases) > MAX_PHASES:
            *_, second, third = [content.text for content in self._history(slot)][:3]
            change = f"goes from {second} to {third}, and keeps changing" if second != third else "keeps changing"
            self.refuse(t, slot, f"{slot} {change} from call to call, in a way that a program cannot follow")
        if t.really(self._generalise, compared):
            self.forget_phases()
        self._start_again(t, slot)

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
            stand_ins = any(each.kind in (Kind.NUMBER, Kind.UNKNOWN) for each in history)
            if (content.cls in NUMBERS or content.cls in UNCARRIED) and (stand_ins or len(history) >= _CHANGES):
                values = tuple(each.get(slot) for each in self.phases)
                self.carried.setdefault((slot, content.cls), leaders.setdefault(values, slot))
            elif content.kind is Kind.TENSOR:
                counts = [each.value.numel() for each in history if each.kind is Kind.TENSOR]
                if len(counts) >= _CHANGES and counts == sorted(set(counts)):
                    self.forgotten[slot] = False
            elif content.kind is Kind.MADE and content.cls in SEQUENCES:
                made = [each.value for each in history if each.kind is Kind.MADE]
                lengths = [len(each.steps) for each in made]
                if len(lengths) >= _CHANGES and lengths == sorted(set(lengths)):
                    self.forgotten[slot] = all(each.only_numbers for each in made)
        return len(self.carried) + len(self.forgotten) > before

    # The whole program

    def forgotten_among(self, needed: Collection[Value]) -> list[Slot]:
        """The forgotten sequences that a result depends on, if it needs those inputs."""
        ports = {slot: self.catalogue.entries[id(buffer)].port for slot, buffer in self._arbitrary.items()}
        return [slot for slot, port in ports.items() if port and port.value in needed]

    def require_apart(self, needed: Collection[Value]) -> None:
        """State that is changed in place may share memory with no other state that the program needs."""
        problem = "shares memory with another tensor, and one of them is changed in place"
        hint = "keep a clone() of it, or take the view anew in each call."
        for changed in self._changed_in_place & self._sharing.keys():
            slot = self._sharing[changed]
            raise error_at("changing-state", f"{slot} {problem}", slot.place.line, hint)
        entries = [
            entry
            for entry in self.catalogue.entries.values()
            if entry.port and entry.port.value in needed and isinstance(entry.real, torch.Tensor)
            if not entry.real.is_meta
        ]
        addresses, spans = [entry.real.data_ptr() for entry in entries], [extent_of(entry.real) for entry in entries]
        written = [at for at, entry in enumerate(entries) if id(entry.real) in self._changed_in_place]
        if not apart(addresses, spans, frozenset(written)):
            name = next(entries[at].names[0] for at in written if not apart(addresses, spans, frozenset([at])))
            raise error_at("changing-state", f"{name} {problem}", None, hint)


def _compared(snapshot: Snapshot) -> Snapshot:
    """Without the counts that torch keeps for itself."""
    return {slot: x for slot, x in snapshot.items() if not (isinstance(slot.place, Entry) and slot.place.is_of_torch)}


def _sort_of(t: ExportTracer, tensor: torch.Tensor, seen: Window) -> tuple[Any, ...]:
    """What two tensors have in common if one buffer can stand for either."""
    trained = torch_internals.without_mode(lambda: tensor.requires_grad and tensor.is_leaf)
    return t.class_of(tensor), trained and (t.export.autograd or isinstance(tensor, torch.nn.Parameter)), seen.type


def _constant_origin(value: Value) -> tuple[Value, torch.Tensor] | None:
    """What a tensor held before it was changed in place, and its contents then, if those are always the same."""
    while (node := value.node) and node.op is control.call:
        written, number = control.Arguments(*node.attrs["arguments"]).written, node.outputs.index(value)
        if number >= len(written):
            break
        value = node.inputs[written[number]]
    if node is None or node.ordered or len(node.outputs) != 1:
        return None
    graph = node.attrs.get("body") or Graph("", nodes=[node], outputs=[Output(value)])
    if any(map(_varies, graph.nodes)) or any(result.node is None for result in graph.results()):
        return None
    return value, run_graph(graph, [], {})[0]


def _varies(node: Node) -> bool:
    own = all(value.node is not None and not value.node.inputs for value in node.inputs)
    return not own or any(sizes.symbols(tuple(node.attrs.values())))
