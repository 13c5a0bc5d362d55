"""Generate the function that repeats a call's effects and builds its result.

Objects that the call made are built as they were when it ended, which is all that anyone else can have seen of them.
"""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from drypoint.pytrace import kinds
from drypoint.pytrace.contents import FIELDS, SETTINGS, cell_contents, declared_slots, members_of, slot_contents
from drypoint.pytrace.refusals import Unsupported, category_of
from drypoint.pytrace.sources import MISSING, Script, Source
from drypoint.pytrace.state import State, Sum
from drypoint.pytrace.streams import STREAMS


class CannotRebuild(Unsupported):
    """The call lets out an object that cannot be made again."""


class Increment(NamedTuple):
    """An effect that adds to a number: how to read that `now`, what is `added`, and the `target` of an assignment.

    With no target, the effect's own function stores the sum.
    """

    now: Source
    added: Sum
    target: Source | None


class Replay:
    """The builder of a function that repeats a call's effects.

    `wanted` are the sources of the objects from outside that it needs. It finds them in `values`, from `first` on.
    """

    def __init__(
        self, state: State, wanted: list[Any], special: Callable[["Replay", Any], Source | None], first: int = 0
    ) -> None:
        self.state, self.wanted, self.special, self._first = state, wanted, special, first
        self.script = Script()
        self.increments: dict[int, Increment] = {}  # by the id of the effect
        self._built: dict[int, tuple[Any, Any]] = {}
        self._barred: dict[int, str] = {}

    def visit(self, result: Any) -> Any:
        for effect in self.state.effects:
            function, args, kwargs = effect
            if id(effect) in self.increments:
                self._increment(function, args[:-1], self.increments[id(effect)])
                continue
            arguments = "".join(f"{{{number}}}, " for number in range(1, len(args) + 1))
            named = f"**{{{len(args) + 1}}}" * bool(kwargs)
            template = f"{{0}}({arguments}{named})"
            if function in STREAMS:
                template = f"streams_taken or {template}"
            self.do(template, function, *map(self.build, args), kwargs and self.build(kwargs))
        return self.build(result)

    def _increment(self, store: Any, place: tuple[Any, ...], increment: Increment) -> None:
        """One statement reads, adds and stores, so that what another thread has added meanwhile stays."""
        script, (now, added, target) = self.script, increment
        total = f"{script.expression(now)} {added.sign} {script.name(self.build(added.right))}"
        if target:
            statement = f"{script.expression(target)} = {total}"
        else:
            statement = f"{script.name(store)}({', '.join(script.name(self.build(part)) for part in place)}, {total})"
        script.lines.append(statement)

    def compile(self, result: Any) -> Callable[..., Any]:
        return self.script.function("values, outputs, streams_taken=False", self.visit(result))

    def do(self, template: str, *operands: Any) -> None:
        self.script.lines.append(self.script.expression(Source(template, *operands)))

    def build(self, value: Any) -> Any:
        """An operand that stands for `value`."""
        if kinds.is_constant(value) or kinds.is_pinned(value):
            return value
        if id(value) in self._barred:
            raise CannotRebuild(self._barred[id(value)])
        if id(value) not in self._built:
            if id(value) in self.state.known:
                self.note(value, self.want(self.state.known[id(value)]))
            elif (made := self.special(self, value)) is not None:
                self.note(value, made)
            elif self.note(value, made := self._make(value)) is made:  # else a cycle has built it already
                self._fill(value, made)
        return self._built[id(value)][1]

    def bar(self, value: Any, cause: str) -> None:
        """Refuse the call if it lets out `value`, whether that is met sooner or later."""
        if self.has_built(value):
            raise CannotRebuild(cause)
        self._barred[id(value)] = cause

    def has_built(self, value: Any) -> bool:
        return id(value) in self._built

    def note(self, value: Any, made: Source) -> Source:
        return self._built.setdefault(id(value), (value, made))[1]

    def want(self, source: Source) -> Source:
        """What `source` gives before the graph runs."""
        self.wanted.append(source)
        return Source("values[{0}]", self._first + len(self.wanted) - 1)

    def _all(self, values: Any) -> Source:
        """The tuple of `values`."""
        values = [*values]
        parts = [f"{'*' * issubclass(type(value), kinds.Run)}{{{at}}}, " for at, value in enumerate(values)]
        return Source(f"({''.join(parts)})", *map(self.build, values))

    def _make(self, value: Any) -> Source:
        """The object with its immutable parts. The others come later, so that they can refer to it."""
        cls = type(value)
        base = kinds.native_base(cls)
        if issubclass(cls, kinds.Identity):
            if kinds.is_constant(value.owner) or type(value.owner) in kinds.UNKNOWNS:
                raise CannotRebuild("letting out the id of a number, a string or a tuple")
            return Source("id({0})", self.build(value.owner))
        if issubclass(cls, kinds.Run):
            return value.source(self)
        if issubclass(cls, kinds.Transient):
            raise CannotRebuild("letting out the range or the iterator of a loop")
        if cls is tuple:
            return self._all(value)
        if issubclass(cls, tuple | frozenset):
            new = next(b for b in kinds.mro(cls) if type(vars(b).get("__new__")) is types.BuiltinFunctionType).__new__
            return Source("{0}({1}, {2})", new, cls, self._all(members_of(value)))
        if cls is types.FunctionType:
            self.state.scope(value.__globals__)
        if cls is functools.partial:
            return Source("{0}(*{1}, **{2})", cls, self._all([value.func, *value.args]), self.build(value.keywords))
        if cls in FIELDS:
            return Source("{0}(*{1})", cls, self._all([getattr(value, name) for name in FIELDS[cls]]))
        if cls is types.CellType:
            return Source("{0}()", cls)
        if base is collections.deque and cls is base:
            return Source("{0}((), {1})", cls, value.maxlen)
        if base in _EMPTY:
            return Source("{0}({1})", base.__new__, cls)
        raise CannotRebuild(f"a {cls.__name__} that outlives the call", category_of(cls))

    def _fill(self, value: Any, made: Source) -> None:
        cls, base = type(value), kinds.container_base(value)
        if issubclass(cls, kinds.Identity | kinds.Run):
            return
        if base in (dict, collections.OrderedDict):
            for key in base.__iter__(value):
                self.do("{0}({1}, {2}, {3})", base.__setitem__, made, self.build(key), self.build(dict.get(value, key)))
        elif base in (list, set, collections.deque):
            self.do("{0}({1}, {2})", base.update if base is set else base.extend, made, self._all(base.__iter__(value)))
        elif cls is types.CellType and (contents := cell_contents(value)) is not MISSING:
            self.do("{0}.cell_contents = {1}", made, self.build(contents))
        for name in SETTINGS.get(kinds.native_base(cls), ()):
            self.do("setattr({0}, {1}, {2})", made, name, self.build(getattr(value, name)))
        for slot in declared_slots(cls):
            if (held := slot_contents(slot, value)) is not MISSING:
                self.do("{0}({1}, {2})", slot.__set__, made, self.build(held))
        self.fill_attributes(value, made)

    def fill_attributes(self, value: Any, made: Source) -> None:
        if type(value).__dictoffset__ and (names := object.__getattribute__(value, "__dict__")):
            self.do("{0}({1}, '__dict__').update({2})", object.__getattribute__, made, self.build(names))


_EMPTY = (object, list, dict, set, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace)
