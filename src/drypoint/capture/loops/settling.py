"""Find out what a loop carries from turn to turn, by recording a turn until the guesses about it hold.

At first nothing is taken to change. What is seen to change gets a stand-in, and the turn is recorded again.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from drypoint.capture.loops.growth import Growth, Length, growths
from drypoint.capture.loops.heap import Heap
from drypoint.capture.loops.lessons import Lesson, Lessons
from drypoint.capture.loops.stretches import Form, Growing, Stretch, columns_of, dicts_in
from drypoint.capture.loops.turn import Entry, Turn, new_symbol
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import Storage, TensorState, TracedTensor, View, is_wrapper
from drypoint.ir import control, sizes
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import TensorType, Value, scalar
from drypoint.ir.sizes import Shape, Size
from drypoint.lowering.helpers import full
from drypoint.pytrace import kinds
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.turns import Ending

INDEX = TensorType(DType.i64, ())
_MAX_PATHS = 16
_MAX_TRIALS = 12

# Records a turn, given the variables and the number of the turn.
TurnRecorder = Callable[[dict[str, Any], Size], Ending]


class Unsettled(Exception):
    """The next turn is unlike those after it. Nothing has been changed, so it can be recorded by itself."""


class Start(NamedTuple):
    """What there was before a loop's first turn: the mutable `objects` that it reaches, and so many `storages`."""

    objects: list[Any]
    storages: int | None  # None if no turn has been made yet
    shapes: Mapping[str, Shape] = {}  # of its tensors by their names, before the latest turn that has been made


@dataclass(eq=False)
class Carried:
    """A variable or a piece of memory that changes. `port` is the input of the body that holds it.

    An integer with a `step` grows by that in each turn. A tensor is `tracked` if gradients are followed through it.
    One with a `growth` lies at the start of its port, and its present size is carried under the key `Length`.
    """

    name: str
    port: Value
    step: Size | None = None
    tracked: bool = False
    growth: Growth | None = None


@dataclass(eq=False)
class Grown:
    """A list that the turns append to. They read its last `tail` items, and add `each`, if that is always the same."""

    name: str
    items: list[Any]
    each: int | None
    tail: int = 0
    uses: set[str] = field(default_factory=set)  # the methods that they call
    form: Form = None
    count: Value = field(default_factory=lambda: Value(INDEX, None, "count"))  # of the items that earlier turns added


class Row(NamedTuple):
    """Names one `column` of one of the items that a turn appends."""

    grown: Grown
    number: int
    column: int


@dataclass(eq=False)
class Path:
    """One way through a turn. The keys of its tables are positions among the heap's leaves, storages, and rows."""

    turn: Turn
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    exit: int | None = None
    raises: bool = False
    leaves: list[Any] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)  # that it gives variables as it leaves the loop
    values: dict[Hashable, Value] = field(default_factory=dict)
    tensors: dict[Hashable, TracedTensor] = field(default_factory=dict)
    appended: dict[Grown, int] = field(default_factory=dict)


class Settler:
    """After `settle`, `paths` are the ways through any turn, given what is `carried` and the lists that are `grown`."""

    def __init__(
        self,
        lessons: Lessons,
        lesson: Lesson,
        variables: dict[str, Any],
        record: TurnRecorder,
        length: Size | None,
        start: Start,
    ) -> None:
        self.t, self.lessons, self.lesson, self.length = lessons.t, lessons, lesson, length
        self._variables, self._record, self._start = variables, record, start
        self.position = Value(INDEX, None, "turn")
        self.grown: dict[int, Grown] = {}  # by the id of the list
        self.paths: list[Path] = []
        self._start_over()

    def _start_over(self) -> None:
        self.heap = Heap(self.t, self._variables, self._tails())
        self.carried: dict[Hashable, Carried] = {}
        self._tracked_at_first: set[Hashable] | None = None
        if self.heap.hidden:
            self.t.refuse(f"the variable {self.heap.hidden[0]}")
        if self.t.exports and self.length is not None:  # under `compile`, each new size would return to Python
            for at, growth in growths(self.heap, self._start.shapes, self.length).items():
                self.carried[at] = Carried(self.heap.names[at], Value(growth.room, None, "carried"), growth=growth)
                self._carry(Length(at, growth), self.heap.names[at], INDEX)

    def _tails(self) -> dict[int, int]:
        return {key: grown.tail for key, grown in self.grown.items()}

    def settle(self) -> None:
        for _ in range(_MAX_TRIALS):
            self._is_revised = self._has_new_list = False
            self.paths = [*self._explore()]
            if self._has_new_list:
                self._start_over()
                continue
            paths = self.ending_paths
            if not any(path.exit is None for path in paths):
                raise Unsettled("a body that never comes to its end")
            for key in [key for key in self.carried if type(key) is Storage]:
                if all(path.values.get(key) is self.carried[key].port for path in paths):
                    del self.carried[key]
                    self._is_revised = True
            tracked = [{key for key, x in path.tensors.items() if x.requires_grad} for path in paths]
            if self._tracked_at_first is None:
                self._tracked_at_first = set.union(*tracked)
            if not self._is_revised:
                return self._require_settled(tracked)
        self.t.refuse("variables that keep turning out to change")

    @property
    def ending_paths(self) -> list[Path]:
        return [path for path in self.paths if not path.raises]

    def _explore(self) -> Iterator[Path]:
        plans: list[tuple[bool, ...]] = [()]
        for _ in range(_MAX_PATHS):
            plan = plans.pop()
            yield (path := self._follow(plan))
            answers = [fork.answer for fork in path.turn.forks]
            plans += [(*answers[:at], not answers[at]) for at in range(len(plan), len(answers))]
            if not plans or self._has_new_list:
                return
        self.t.refuse(f"more than {_MAX_PATHS} ways through one turn")

    # One path

    def _follow(self, plan: tuple[bool, ...]) -> Path:
        """Record it, note what it shows, and put everything back."""
        t = self.t
        late, borrowed, partial, modes = set(t.symbols.late), t.recorder.borrowed, dict(t.partial), self._modes()
        counter, effects = new_symbol(t, self.length), len(t.effects)
        path = Path(Turn(t, counter, self.length, plan))
        contents = [(grown.items, [*grown.items]) for grown in self.grown.values()]
        t.recorder.borrowed = {}
        try:
            with path.turn.recording(path.turn.graph):
                control.bind(self.position, size=counter, in_range=True)
                given = self._enter(path)
                variables = self.heap.filled(given)
                lists = {grown: self._hide(path, grown) for grown in self.grown.values()}
                others = {name: [*x] for name, x in self.heap.mutable.items() if type(x) is list}
                ending = self._record(variables, counter)
                for effect in t.effects[effects:]:
                    if t.policy.is_visible(effect.function):
                        self.lessons.set_first_apart(self.lesson, _described(t, effect))
                if self._modes() != modes:
                    t.refuse("leaving a mode of torch's changed, or a hook added, at the end of a turn")
                path.exit, path.raises = ending.exit, ending.raises and not t.is_in_try()
                self._find_lists(others, lists)
                if not all(id(items) in self.grown for items in path.turn.indexed):
                    t.refuse("indexing by the counter a list that the loop does not fill")
                if not (path.raises or self._has_new_list):
                    self._compare(path, given, after := Heap(t, ending.variables, self._tails()))
                    self._note_rows(path, lists, after)
                    self._note_memory(path)
        finally:
            for storage, (graph, old) in t.recorder.borrowed.items():
                storage.graph, storage.value, storage.epoch = graph, old, storage.epoch + 1
            for items, old_items in contents:
                items[:] = old_items
            self.heap.filled(self.heap.leaves)
            t.recorder.borrowed, t.partial, t.symbols.late = borrowed, partial, late
        return path

    def _modes(self) -> Any:
        t = self.t
        changed = {key for key, (_, old) in t.settings.items() if key[0](*key[1:]) != old}
        settings = {key: key[0](*key[1:]) for key in changed}
        return (
            torch.is_grad_enabled(),
            t.inference,
            settings,
            len(t.tape.hooks),
            [*map(len, filter(None, t.pending.values()))],
        )

    def _enter(self, path: Path) -> list[Any]:
        """The leaves as the turn gets them."""
        t, turn, given = self.t, path.turn, [*self.heap.leaves]
        for key, carried in self.carried.items():
            if isinstance(key, Storage):
                assert t.recorder.borrowed is not None
                t.recorder.borrowed[key] = key.graph, key.value
                key.graph, key.value, key.epoch = turn.graph, carried.port, key.epoch + 1
                turn.tracked.update([key] if carried.tracked else [])
                continue
            if isinstance(key, Length):
                continue
            assert isinstance(key, int)
            if carried.step is not None:
                given[key] = t.numbers.of_size(_size_of(given[key]) + carried.step * turn.counter)
            elif isinstance(given[key], torch.Tensor):
                seen, value = self.view(given[key]), carried.port
                if growth := carried.growth:
                    value = growth.front(value, growth.size(turn.counter))
                    seen = View.of(value.type)
                path.entries[key] = turn.enter(TensorState(t.recorder.storage(seen, value), seen), carried.tracked)
                given[key] = path.entries[key].tensor
            else:
                given[key] = t.numbers.of_value(carried.port)
        return given

    def start_of(self, key: Any) -> Value:
        """What is carried into the first turn."""
        if isinstance(key, Storage):
            return key.value
        if isinstance(key, Length):
            return scalar(key.growth.size(0), DType.i64)
        leaf = self.heap.leaves[key]
        if growth := self.carried[key].growth:
            return growth.stored(full(growth.room.shape, 0, growth.room.dtype), self.t.value(leaf))
        return self.t.value(leaf) if isinstance(leaf, torch.Tensor) else self.t.numbers.value(leaf)

    def state(self, tensor: Any) -> TensorState:
        return (tensor if type(tensor) is TracedTensor else self.t.inputs.twin(tensor)).state

    def view(self, tensor: Any) -> View:
        return self.state(tensor).view._replace(offset=0)

    def _hide(self, path: Path, grown: Grown) -> Growing:
        before = sum(item.length if type(item) is Stretch else 1 for item in grown.items)
        if grown.each is None:
            added: Size = new_symbol(self.t, None)
            control.bind(grown.count, size=added, in_range=True)
        else:
            added = grown.each * path.turn.counter
        return Growing(self.lessons, self.lesson, grown.items, grown.tail, before + added)

    def _find_lists(self, others: dict[str, list[Any]], lists: dict[Grown, Growing]) -> None:
        for name, old in others.items():
            now = self.heap.mutable[name]
            ends = [x for x in (now, now[::-1]) if all(a is b for a, b in zip(old if x is now else old[::-1], x))]
            if id(now) not in self.grown and len(now) > len(old) and ends:
                if not all(columns_of(self.t, item) for item in ends[0][len(old) :]):
                    raise Unsettled(
                        f"the list {name.partition('#')[0]}, which gets items other than tensors and numbers"
                    )
                self.grown[id(now)], self._has_new_list = Grown(name.partition("#")[0], now, len(now) - len(old)), True
        for grown, growing in lists.items():
            if growing.looked_back > grown.tail:
                grown.tail, self._has_new_list = growing.looked_back, True

    def _compare(self, path: Path, given: list[Any], after: Heap) -> None:
        old = {*map(id, self._start.objects)}
        young = {id(x) for x in self.heap.mutable.values()} - old
        if name := self.heap.difference(after, young):
            raise Unsettled(f"the variable {name}, whose structure changes from turn to turn")
        path.leaves = after.leaves
        for at, (before, new) in enumerate(zip(given, after.leaves)):
            if at in self.carried or not _is_same(before, new):
                self._note_change(path, at, self.heap.leaves[at], new)

    def _note_change(self, path: Path, at: int, start: Any, new: Any) -> None:
        t, name = self.t, self.heap.names[at]
        classes = t.class_of(start), t.class_of(new)
        if all(issubclass(cls, torch.Tensor) for cls in classes):
            self._note_tensor(path, at, start, new)
        elif classes in ((int, int), (float, float)) and all(type(x) in classes or node_of(x) for x in (start, new)):
            self._note_number(path, at, start, new)
        elif path.exit is not None and at not in self.carried and kinds.is_constant(new):
            path.constants[at] = new
        else:
            shown = ["nothing" if x is MISSING else f"a {cls.__name__}" for x, cls in zip((start, new), classes)]
            how = "changes" if shown[0] == shown[1] else f"goes from {shown[0]} to {shown[1]}"
            raise Unsettled(f"the variable {name}, which {how} from turn to turn")

    def _carry(self, key: Hashable, name: str, type: TensorType) -> Carried:
        if key not in self.carried:
            self.carried[key], self._is_revised = Carried(name, Value(type, None, "carried")), True
        return self.carried[key]

    def _note_tensor(self, path: Path, at: int, start: Any, new: Any) -> None:
        name, tensor = self.heap.names[at], self._result(new, self.heap.names[at])
        before, after = self.view(start), tensor.state.view
        if at in self.carried and (growth := self.carried[at].growth):
            return self._note_growth(path, at, growth, tensor)
        if before.type != after.type:
            raise Unsettled(f"the variable {name}, which goes from {before.type} to {after.type} in a turn")
        if not layout.same(before.shape, before.strides, after.strides) or vars(start):
            raise Unsettled(f"the variable {name}, whose strides change from turn to turn")
        path.tensors[at], path.values[at] = tensor, tensor.state.read()
        self._track(self._carry(at, name, before.type), tensor.requires_grad or start.requires_grad)

    def _note_growth(self, path: Path, at: int, growth: Growth, tensor: TracedTensor) -> None:
        carried, counter, after = self.carried[at], path.turn.counter, tensor.state.view
        turns = [counter + 1] if path.exit is None else [counter + 1, counter]
        if tensor.requires_grad or not any(growth.describes(after, number) for number in turns):
            raise Unsettled(f"the variable {carried.name}, which grows unevenly or with a gradient history")
        path.tensors[at], path.values[at] = tensor, growth.stored(carried.port, tensor.state.read())
        path.values[Length(at, growth)] = scalar(after.shape[growth.axis], DType.i64)

    def _result(self, value: Any, name: str) -> TracedTensor:
        tensor = self.t.lifted(value)
        if is_wrapper(tensor) or self.t.class_of(value) not in self.t.plain_tensors:
            self.t.refuse(f"the variable {name}, which holds a tensor subclass")
        if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad):
            self.t.refuse(f"the variable {name}, which holds a new tensor that keeps its gradient in each turn")
        return tensor

    def _track(self, carried: Carried, tracked: bool) -> None:
        if tracked and not carried.tracked:
            carried.tracked = self._is_revised = True

    def _note_number(self, path: Path, at: int, start: Any, new: Any) -> None:
        turn, is_new = path.turn, at not in self.carried
        path.values[at] = self.t.numbers.value(new)
        carried = self._carry(at, self.heap.names[at], path.values[at].type)
        first, now = _size_of(start), _size_of(new)
        if is_new and first is not None and now is not None and not turn.owns(step := turn.at(now, 0) - first):
            carried.step = step
        elif carried.step is not None and path.exit is None and now != first + carried.step * (turn.counter + 1):
            carried.step, self._is_revised = None, True

    def _note_rows(self, path: Path, lists: dict[Grown, Growing], after: Heap) -> None:
        t = self.t
        dicts = [id(x) for growing in lists.values() for item in growing.appended for x in dicts_in(item)]
        held = {id(x) for heap in (self.heap, after) for x in heap.mutable.values()}
        if len({*dicts} - held) < len(dicts):
            t.refuse("putting in a list a dict that something else holds too")
        for grown, growing in lists.items():
            path.appended[grown] = len(growing.appended)
            grown.uses |= growing.uses
            if "insert" in grown.uses and len(grown.uses) > 1:
                growing.opened()
            if path.exit is None and grown.each not in (None, len(growing.appended)):
                grown.each, self._is_revised = None, True
            for number, item in enumerate(growing.appended):
                form, leaves = columns_of(t, item) or (None, [])
                if form is None or grown.form not in (None, form):
                    t.refuse(f"the list {grown.name}, whose items are not tensors and numbers, all nested alike")
                grown.form = form
                for column, leaf in enumerate(leaves):
                    row = Row(grown, number, column)
                    if isinstance(leaf, torch.Tensor):
                        path.tensors[row] = self._result(leaf, grown.name)
                    path.values[row] = t.value(leaf) if row in path.tensors else t.numbers.value(leaf)

    def _note_memory(self, path: Path) -> None:
        """Note the tensors from before the turn that it has changed in place."""
        t, turn = self.t, path.turn
        for storage in t.recorder.borrowed or ():
            path.values[storage] = storage.value
            self._carry(storage, self._name_of(storage), storage.base.type)
        for entry in turn.entries:
            tensor, was_tracked = entry.tensor, entry.leaf is not None
            is_switched = tensor.requires_grad != was_tracked and (was_tracked or tensor.grad_fn is None)
            if tensor.state is not entry.state or tensor.retains_grad or is_switched:
                t.refuse("changing the shape, the data or `requires_grad` of a tensor from before the turn")
        aliases = [entry for _, entry in turn.aliases.values()]
        for entry in aliases:
            storage = entry.state.storage
            if entry.has_gained_history or storage in turn.tracked:
                if entry.state.view != storage.base or sum(x.state.storage is storage for x in aliases) > 1:
                    t.refuse(f"writing with gradients to {self._name_of(storage)} through a view from before the loop")
                path.entries[storage], path.tensors[storage] = entry, entry.tensor
                self._track(self._carry(storage, self._name_of(storage), storage.base.type), True)

    def _name_of(self, storage: Storage) -> str:
        held = zip(self.heap.names, self.heap.leaves)
        names = [name for name, x in held if type(x) is TracedTensor and x.state.storage is storage]
        return names[0] if names else str(self.t.known.get(id(storage.outside), "a tensor"))

    # The whole turn

    def _require_settled(self, tracked: list[set[Hashable]]) -> None:
        paths = self.ending_paths
        if any(path.turn.differs_at_first for path in self.paths) and self._start.storages is None:
            raise Unsettled("a first turn that differs from the others")
        for path, found in zip(paths, tracked):
            if changed := found ^ ((self._tracked_at_first or set()) & path.tensors.keys()):
                raise Unsettled(f"{self.name(changed.pop())}, which needs a gradient only after some turns")
            self._require_apart(path)

    def name(self, key: Any) -> str:
        return f"the list {key.grown.name}" if type(key) is Row else f"the variable {self.carried[key].name}"

    def _require_apart(self, path: Path) -> None:
        """The turn has copies of what eager hands on itself, so nothing that it changes in place may be shared."""
        t = self.t
        ends = {key: x.state.storage for key, x in path.tensors.items() if type(key) is not Storage}
        starts = {key: self.state(self.heap.leaves[key]).storage for key in ends if isinstance(key, int)}
        for key, storage in (*ends.items(), *starts.items()):
            if storage in self.carried or any(other in self.carried for other in storage.sharers):
                t.refuse(f"{self.name(key)}, which shares memory with a tensor that the loop changes in place")
        held = collections.Counter(x.state.storage for x in self.heap.leaves if type(x) is TracedTensor)
        for key, start in starts.items():
            own = path.entries[key].state.storage
            if own.epoch:
                for other in self.ending_paths:
                    made = other.tensors[key].state.storage
                    sharing = [x for x in other.tensors.values() if x.state.storage is made]
                    is_foreign = any(made is x.state.storage and at != key for at, x in other.entries.items())
                    if (
                        len(sharing) > 1
                        or is_foreign
                        or made.before_write
                        or own.sharers
                        or made.graph is not other.turn.graph
                    ):
                        t.refuse(f"{self.name(key)}, which shares its memory and is changed in place")
                if self._start.storages is None or start.serial <= self._start.storages or held[start] > 1:
                    raise Unsettled(f"{self.name(key)}, which is changed in place and then replaced")
            elif (
                own.origin in [x.origin for x in ends.values()]
                and start.outside is not None
                and not t.exports
                and self._start.storages is None
            ):
                raise Unsettled(f"{self.name(key)}, which may still be a tensor from outside the call")


def _size_of(number: Any) -> Any:
    """The size that an integer is, or None."""
    return number if type(number) is int and abs(number) < 1 << 30 else (node := node_of(number)) and node.size


def _is_same(old: Any, new: Any) -> bool:
    if old is new or (kinds.is_constant(old) and kinds.same(new, old)):
        return True
    return isinstance(size := _size_of(old), sizes.Sym) and size == _size_of(new)


def _described(t: Any, effect: Any) -> str:
    if (source := t.known.get(id(effect.owner))) is None:
        return "printing, logging or warning in each turn"
    is_attribute = getattr(effect.function, "__name__", "") == "__setattr__"
    return f"changing {source}{f'.{effect.args[1]}' if is_attribute else ''} in each turn"
