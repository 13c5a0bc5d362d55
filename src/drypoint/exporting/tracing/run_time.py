"""Stand-ins for Python's state in an export: numbers that the program carries, and sequences that it forgets."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from drypoint._errors import Category
from drypoint.capture.symbolic.numbers import Deferred, Numbers, node_of
from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.symbolic.symnodes import COMPARISONS
from drypoint.exporting.sizes.late_numbers import LateNumbers
from drypoint.exporting.tracing.path_symbols import PathSymbols
from drypoint.exporting.tracing.places import PathWrites
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.tracing.tables import Tables
from drypoint.host.internals import TensorBase
from drypoint.host.interpreter import ancestors
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, Sym
from drypoint.pytrace import kinds
from drypoint.pytrace.sources import Source
from drypoint.pytrace.tracer import rule

if TYPE_CHECKING:
    from drypoint.exporting.tracing.memory import Memory
    from drypoint.exporting.tracing.snapshots import Slot

_MAX_PERIOD = 16
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


class PathState:
    """Python's state on one path: the stand-ins for what earlier calls have left, and what this call changes.

    It is the tracer's observer.
    """

    def __init__(self, export: Export, memory: Memory, symbols: PathSymbols) -> None:
        self.export, self.memory, self.symbols = export, memory, symbols
        self.tracer, self.policy, self.forks = symbols.tracer, symbols.policy, symbols.forks
        self.numbers = StateNumbers(self)
        self.writes, self.tables = PathWrites(), Tables(self)
        self.restored = False  # whether the objects have been made to look as a phase has them
        self.objects: list[Any] = []  # what has been put in their places for that
        self.replaced: dict[int, Forgotten] = {}
        self.unknown_tensors: dict[int, Slot] = {}
        self.rebuilt_arrays: set[int] = set()
        self.lists_met: set[int] = set()  # the ids of those from outside that the call has got hold of

    def unknown(self, slot: Slot, cls: type) -> Any:
        """A tensor, a text or a number that the code may hand on, but not look at."""
        if cls is not torch.Tensor:
            return Deferred(cls, functools.partial(self.memory.need, self, [slot]), ())
        self.tracer.register(tensor := self.tracer.really(torch.empty, 0), Source("{0!s}", str(slot)))
        self.unknown_tensors[id(tensor)] = slot
        return tensor

    def learned(self, value: Any, source: Source, found: Any) -> Any:
        if issubclass(type(value), TensorBase):
            self.memory.buffers.routes.setdefault(id(value), []).append(source)
        elif type(value) is list:
            self.lists_met.add(id(value))
        return self.replaced.get(id(found), found)

    def note_entry(self, mapping: dict[Any, Any], key: Any) -> None:
        if id(mapping) in self.tracer.known and kinds.is_constant(key):
            self.writes.entries_set[id(mapping), key] = mapping, key
            self.writes.lines[id(mapping), (key,)] = self.tracer.place()

    def note_change(self, container: Any) -> None:
        self.writes.lines[id(container)] = self.tracer.place()

    def note_part(self, owner: Any, key: Any) -> None:
        if id(owner) in self.tracer.known:
            self.writes.parts_set[id(owner), key] = owner, key
            self.writes.lines[id(owner), (key,)] = self.tracer.place()

    def note_iteration(self, iterator: Any) -> None:
        problem = f"{self.tracer.known[id(iterator)]} is a {type(iterator).__name__} that moves on from call to call"
        self.policy.stop(
            Category.CHANGING_STATE, problem, "count with an int, or pass its next item in as an argument."
        )

    def skips_item(self, owner: Any, key: Any) -> bool:
        """A log whose keys are a carried counter is left as it is, for as long as nothing reads it."""
        slots = self.tracer.unwatched(self.numbers.slots_in, key) if type(key) in kinds.UNKNOWNS else []
        if slots and type(owner) is dict and id(owner) in self.tracer.known and self.memory.exact.isdisjoint(slots):
            self.writes.logs[id(owner)] = owner, tuple(slots)
            return True
        return False


class StateNumbers(LateNumbers):
    """Arithmetic that knows which numbers come from Python's state."""

    def __init__(self, path: PathState) -> None:
        super().__init__(path.policy)
        self.path = path
        self._slots: dict[Value, list[Slot]] = {}  # by the input that holds the number
        self._sizes: dict[Value, Size] = {}
        self.periods: dict[Value, int] = {}  # for each remainder of a carried number, its small divisor
        self._arbitrary: dict[Value | None, Slot] = {}

    def carried(self, slot: Slot, buffer: torch.Tensor) -> Any:
        """The number in `buffer`, as the stand-in for what `slot` holds."""
        self.tracer.register(buffer, Source("{0!s}", str(slot)))
        self._slots.setdefault(value := self.tracer.value(buffer), []).append(slot)
        if value.dtype is not DType.i64 or slot not in self.path.memory.sized:
            return self.of_value(value)
        if value not in self._sizes:
            self._sizes[value] = self.policy.size_of(value)
        return self.of_size(self._sizes[value])

    def arbitrary(self, slot: Slot, cls: type) -> Any:
        """A number from a forgotten sequence. It is unlike any other, and a program that needs it is not kept."""
        start = self.carried(slot, self.path.memory.buffers.for_forgotten(self.path.tracer, slot))
        value = self.value(start) + len(self._arbitrary)
        number = self.of_value(value > 0 if cls is bool else ops.cast(value, dtype=DType.i64) if cls is int else value)
        if node := node_of(number):
            self._arbitrary[node.value] = slot
        return number

    def slots_behind(self, value: Value | None) -> list[Slot]:
        """The state that `value` is computed from."""
        if value is None or not self._slots:
            return []
        inputs = [value, *(each for node in ancestors([value], ()) for each in node.inputs)]
        return [slot for each in dict.fromkeys(inputs) for slot in self._slots.get(each, ())]

    def slots_in(self, key: Any) -> list[Slot]:
        """The state that a number or a text is computed from."""
        if type(key) in (Deferred, tuple, list):
            return [slot for part in getattr(key, "args", key) for slot in self.slots_in(part)]
        return self.slots_behind(node.value) if (node := node_of(key)) else []

    def compute(self, function: Any, *args: Any) -> Any:
        """Counters do not become sizes when they are compared, and counting needs no check of its range."""
        values = [node.value for x in args if (node := node_of(x)) and node.size is None]
        classes = [self.tracer.class_of(x) for x in args]
        if slots := [self._arbitrary[value] for value in values if value in self._arbitrary]:
            if all(issubclass(cls, int | float) for cls in classes):
                cls = type(function(*[cls(1) for cls in classes]))
                if issubclass(cls, int | float):
                    return self.arbitrary(slots[0], cls)
        if Deferred in map(type, args) and (function in _ARITHMETIC or (function is round and args[1:])):
            if all(issubclass(cls, int | float | np.number) for cls in classes):
                return Deferred(type(function(*[cls(1) for cls in classes])), function, args)
        if set(classes) == {int} and any(map(self.slots_behind, values)):
            if function in COMPARISONS:
                return Numbers.compute(self, function, *args)
            if function is operator.mod and type(args[1]) is int and 0 < args[1] <= _MAX_PERIOD:
                self.periods[remainder := pw.remainder(self.value(args[0]), args[1])] = args[1]
                return self.of_value(remainder)
            if function in (operator.add, operator.sub) and len(values) == 1:
                if all(node_of(x) or abs(x) < LIMIT for x in args):
                    return self.of_value(function(*[self.value(x, DType.i64) for x in args]))
        result = super().compute(function, *args)
        if function in (operator.eq, operator.ne) and result is (function is operator.eq):
            pair = [node.size if (node := node_of(x)) else x for x in args]
            if all(isinstance(size, int | Sym) for size in pair):
                self.path.tables.note_equal(*pair)
        return result


class Forgotten:
    """Stands in for a sequence that grows from call to call, such as a log.

    It takes any change, and its length and its items are arbitrary. What else the code asks of it needs the sequence.
    """

    def __init__(self, path: PathState, slot: Slot, cls: type) -> None:
        self.path, self.slot, self.cls = path, slot, cls

    def _needed(self, *args: Any) -> NoReturn:
        self.path.memory.need(self.path, [self.slot])

    def _add(self, *args: Any) -> None:
        """The last argument is the new item, which must be like the others."""
        if self.path.memory.forgotten.get(self.slot) not in (None, self.path.tracer.class_of(args[-1])):
            self._needed()

    def _join(self, items: Any) -> Forgotten:
        for item in self.path.tracer.open(items) if type(items) in (list, tuple) else self._needed():
            self._add(item)
        return self

    def _remove(self, *args: Any) -> None:
        pass

    def _length(self) -> Any:
        return self.path.numbers.arbitrary(self.slot, int)

    def _truth(self, *args: Any) -> Any:
        return self.path.numbers.arbitrary(self.slot, bool)

    def _item(self, index: Any = None) -> Any:
        if type(index) is slice:
            return self
        cls = self.path.memory.forgotten.get(self.slot)
        if cls is int or cls is float:
            return self.path.numbers.arbitrary(self.slot, cls)
        return self.path.unknown(self.slot, cls) if cls in (torch.Tensor, str, dict, list, tuple) else self._needed()

    def _class(self) -> type:
        return self.cls

    __class__ = property(_class)
    append = appendleft = add = insert = __setitem__ = _add
    extend = __add__ = __radd__ = __iadd__ = _join
    discard = clear = __delitem__ = _remove
    pop = popleft = __getitem__ = _item
    __len__, __bool__, __contains__ = _length, _truth, _truth
    __getattr__ = __call__ = __iter__ = __eq__ = __repr__ = __hash__ = _needed


rule(*filter(callable, vars(Forgotten).values()))(lambda t, method, /, *args: t.unwatched(method, *args))


def _total(path: PathState, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is Forgotten:
        return path.tracer.get_item(args[0], 0)
    return function(*args, **kwargs)


def _type(path: PathState, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return args[0].cls if len(args) == 1 and type(args[0]) is Forgotten else function(*args, **kwargs)


def _joined(path: PathState, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for part in path.tracer.open(args[0]) if args and type(args[0]) in (list, tuple) and "out" not in kwargs else ():
        if id(part) in path.unknown_tensors:
            return part
    return function(*args, **kwargs)


# What to call in the place of functions that may be given a forgotten sequence or tensor, by their ids.
GATHERING = {id(sum): _total, id(min): _total, id(max): _total, id(type): _type, id(torch.cat): _joined}
