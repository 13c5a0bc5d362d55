"""Run a call with every Python function replaced by its instrumented twin, and every C callable by its rule.

A watcher sees each frame that starts. One that is not instrumented was reached through C, and may have read
anything, so the recording is refused before that frame runs. Nothing has changed by then: the caller runs it eagerly.
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NoReturn

from drypoint._errors import Category
from drypoint.pytrace import kinds
from drypoint.pytrace.bytecode import is_in_try
from drypoint.pytrace.hooks import INERT, Abandoned, active
from drypoint.pytrace.instrument import instrumented, is_instrumented
from drypoint.pytrace.kinds import C_CALLABLES
from drypoint.pytrace.loops import Loop
from drypoint.pytrace.protocols import Protocols
from drypoint.pytrace.refusals import Refusal, SourceLine, category_of
from drypoint.pytrace.sources import MISSING, Source, items, show
from drypoint.pytrace.state import Read, is_users_file, user_frame
from drypoint.system import collector

# A rule takes the tracer, the callable and its arguments, makes the call, and records what that reads and changes.
Rule = Callable[..., Any]
RULES: dict[int, tuple[Any, Rule]] = {}  # by the id of the callable, which is kept beside its rule
FAMILIES: list[Callable[[Any], Rule | None]] = []  # asked in turn about a C callable that has no rule of its own
NAMED: dict[tuple[str, str], Rule] = {}  # for Python functions that may not be imported yet: by module and code name
DISABLING: set[str] = {"_drypoint_disable"}  # attributes that keep a function from being recorded
PURE_CODE: set[int] = set()  # ids of code that may run unseen: rules, and what depends on identity alone

_WORK_BETWEEN_LOOKS = 20_000
_BINDERS = ("pybind11_", "PyCapsule.")  # how the qualified name of a function that pybind11 has bound starts
_ADDRESS = re.compile(r" at 0x([0-9a-fA-F]+)>")  # as an object shows itself by default
_OWN_PACKAGES = ("pytrace", "host", "lowering", "capture")  # their code records, and is not itself recorded
_OWN_FILES = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "") for name in _OWN_PACKAGES)
OWN_PREFIXES = tuple(f"drypoint.{name}." for name in _OWN_PACKAGES)
# With the modules that the methods generated for their classes claim.
_OWN_MODULES = (*OWN_PREFIXES, "drypoint.ir.", "drypoint._errors", "namedtuple_")


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        PURE_CODE.add(id(getattr(handler, "__code__", None)))
        RULES.update({id(function): (function, handler) for function in functions})
        return handler

    return register


def place_of(error: BaseException, library: str) -> SourceLine:
    """Where the program raised `error`: in a user's file, if it can be."""
    place, trace = SourceLine(), error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        if trace.tb_lineno and is_instrumented(code) and (not place.file or is_users_file(code.co_filename, library)):
            place = SourceLine(code.co_filename, trace.tb_lineno)
        trace = trace.tb_next
    return place


class Tracer(Protocols):
    trusted: tuple[str, ...] = _OWN_FILES  # files whose code is part of the recording machinery
    faults: tuple[type[Exception], ...] = ()  # raised by the machinery, and not for the program to catch

    joiner: Any = None  # if both sides of branches are to be recorded, the object with the hooks for that

    def __init__(self, exports: bool = False) -> None:
        super().__init__()
        self.exports = exports
        # Watching slows all Python, so with no guards to miss, frames are watched only where C may call back.
        self.watches_frames = not exports
        self.budget = math.inf  # the work that is left before the recording is given up, in calls of hooks
        self.is_hopeless: Callable[[Any], bool] = lambda tracer: False  # it is asked now and then, and ends the budget
        self._next_look = math.inf  # the budget at which it is next asked
        self.interruption: BaseException | None = None
        self.refusal: Refusal | None = None
        self.pending: dict[Any, list[Any]] = {}  # changes, by what they change, that the call must undo before it ends
        self.final_checks: dict[Any, Callable[[], None]] = {}  # made when the program has run; they may refuse or guard
        self._twins: dict[int, FunctionType] = {}
        self.callees: dict[int, Any] = {}
        self._originals: dict[int, CodeType] = {}  # by the id of the instrumented code
        self._outer_trace = sys.gettrace()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]) -> Any:
        """`names` are what to call the function and its positional arguments in messages."""
        self.learn(function, Source("function", names[0], label="{0!s}"))
        self.guard("len({0}) == {1}", Source("args"), len(args))
        labels = [*names[1:], *(f"args[{at}]" for at in range(len(names) - 1, len(args)))]
        given = [self.learn(x, Source("args[{0}]", at, labels[at], label="{1!s}"), True) for at, x in enumerate(args)]
        named = self.learn(dict(kwargs), Source("kwargs"))
        self._namespaces[id(named)] = "{1!s}"
        named = self.open(named)
        result = self.watched(lambda: self.callee(function)(*given, **named))
        self.make_final_checks()
        return result

    def make_final_checks(self) -> None:
        for check in self.final_checks.values():
            self.really(check)

    def run_part(self, twin: FunctionType, original: CodeType, *args: Any) -> Any:
        """Record a function that runs a part of the code `original`."""
        self._originals[id(twin.__code__)] = original
        return self.watched(twin, *args)

    def running(self) -> list[CodeType]:
        """The program's code that has a frame open, innermost first."""
        return [code for frame in callers() if (code := self._originals.get(id(frame.f_code)))]

    def is_in_try(self) -> bool:
        """Whether the program, apart from the library's own files, is inside a `try` statement."""
        places = [(self._originals.get(id(frame.f_code)), frame.f_lineno) for frame in callers()]
        return any(
            code and not code.co_filename.startswith(self.library) and is_in_try(code, line) for code, line in places
        )

    def writes_outside(self) -> int:
        """A count that grows with each write to a tensor from outside. A replay makes those before its effects."""
        return 0

    def parts_met(self) -> dict[int, set[Any]]:
        """By the id of each object from outside, the parts that the call has read or overwritten."""
        met = collections.defaultdict(set)
        for owner, part in self._seen:
            met[owner].add(part)
        return met

    def guard_address(self, address: int) -> None:
        """The call depends on where the object at `address` lies."""
        if address not in self.known:
            self.refuse("using the address of an object made in the call")
        if self.first(self._objects[address], id):
            self.guard("id({0}) == {1}", self.known[address], address, label="{0} is the same object")

    def text(self, function: Any, *args: Any) -> Any:
        result = super().text(function, *args)
        if not kinds.is_constant(args):
            for address in self.unwatched(_ADDRESS.findall, result):
                self.guard_address(int(address, 16))
        return result

    def close(self) -> None:
        """Let go of the user's objects now, not when the collector finds the tracer's cycles."""
        vars(self).clear()

    def _switch(self, on: bool) -> None:
        active.hooks, self.paused_at = self if on and self.refusal is None else INERT, None
        if self.watches_frames:
            sys.settrace(self._watch if on else self._outer_trace)

    def watch_frames(self) -> None:
        """From now on, see each frame start."""
        self.watches_frames = True
        self._switch(active.hooks is self)

    def in_c(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.watches_frames or active.hooks is not self:
            return function(*args, **kwargs)
        try:
            self.watch_frames()
            return function(*args, **kwargs)
        finally:
            self.watches_frames = False
            sys.settrace(self._outer_trace)

    def watched(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run code of ours that calls the program's."""
        if active.hooks is self:
            return function(*args)
        with collector.paused():  # finalizers would run in frames of their own
            try:
                self._switch(True)
                result = function(*args)
                if self.refusal:
                    raise Abandoned
                return result
            finally:
                self._switch(False)

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active.hooks is not self:
            return function(*args, **kwargs)
        self._switch(False)
        try:
            return function(*args, **kwargs)
        finally:
            self._switch(True)

    def really(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run code as if nothing were being recorded."""
        return self.unwatched(function, *args, **kwargs)

    def _watch(self, frame: FrameType, event: str, arg: Any) -> None:
        code, self.budget = frame.f_code, self.budget - 1
        if self.budget < 0:
            self.spend(0)
        if not (code.co_filename.startswith(self.trusted) or is_instrumented(code) or id(code) in PURE_CODE):
            ours = frame.f_globals.get("__name__", "").startswith(_OWN_MODULES)
            if not (ours or self.unwatched(_handles_signal, frame)):
                self.refuse(f"{code.co_qualname}, called from C code,", Category.CALLBACK)

    @contextlib.contextmanager
    def noting_reads(self, reads: list[Read] | None) -> Iterator[None]:
        if reads is not None:
            self.lookups.clear()
            self.globals_read.clear()
        outer, self.reads = self.reads, reads
        try:
            yield
        finally:
            self.reads = outer

    def require_all_frames(self) -> None:
        """The program looks at its callers, so none of them may have been passed over."""

    def require_single_pass(self, what: str) -> None:
        """Refuse `what` in code that is recorded once but runs many times."""

    def looped_over(self, value: Any) -> Any:
        """As `iterable`, for a `for` statement or a comprehension."""
        return self.iterable(value)

    def left(self, loop: Loop) -> None:
        """The program has come to a place that a `while` loop may end at."""

    def turning(self, *held: Any) -> list[Any] | None:
        """A loop is about to make a turn. `RunningLoop` takes the arguments, and makes the result if it is not None."""
        return None

    def leaving(self, position: int) -> tuple[int, dict[str, Any]]:
        """A turn that runs apart from its loop has come to that instruction."""
        return position, dict(sys._getframe(2).f_locals)

    def spend(self, work: int) -> None:
        self.budget -= work
        if self.budget < self._next_look:
            self._next_look = self.budget - _WORK_BETWEEN_LOOKS
            if self.unwatched(self.is_hopeless, self):
                self.budget = -1
        if self.budget < 0 and self.refusal is None:
            self.refuse("so long a call", Category.TOO_LONG)

    def handling(self) -> None:
        """The program is about to handle an exception."""
        error = sys.exception()
        if self.refusal is None and isinstance(error, self.faults):
            place = place_of(error, self.library)  # and not the handler's, which may have no line
            self.refusal, active.hooks = Refusal(str(error), place, category_of(error), tuple(self.running())), INERT
        if self.refusal is None and isinstance(error, KeyboardInterrupt | MemoryError | RecursionError):
            self.interruption = error if isinstance(error, KeyboardInterrupt) else None
            self.refuse(f"a {type(error).__name__}")
        if self.refusal:
            raise Abandoned

    def refuse(self, cause: str, category: Category = Category.UNSUPPORTED, fix: str = "") -> NoReturn:
        if self.refusal is None:
            frame = user_frame(self.library)
            place = SourceLine(frame.f_code.co_filename, frame.f_lineno) if frame else SourceLine()
            self.refusal, active.hooks = Refusal(cause, place, category, tuple(self.running()), fix), INERT
        raise Abandoned

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that only reports on the world, and guard its answer by asking again."""
        args, kwargs = self.inspected(args), self.inspected(kwargs)
        operands = [self.operand(x) for x in (function, *args, *kwargs.values())]
        if any(operand is MISSING for operand in operands):
            self.refuse(f"{show(function)} on an object made in the call")
        result = self.really(function, *args, **kwargs)
        if self.first(function, tuple([id(x) if type(x) is Source else repr(x) for x in (*operands, *kwargs)])):
            given = ", ".join(f"{{{number}}}" for number in range(1, 1 + len(args)))
            source = Source(f"{{0}}({given})", *operands)
            if kwargs:
                named = Source("dict(zip({0}, {1}))", tuple(kwargs), items(operands[1 + len(args) :]))
                source = Source(
                    "{0}(*{1}, **{2})", operands[0], items(operands[1 : 1 + len(args)]), named, label="{0}{1}"
                )
            self.learn(result, source)
        return result

    def operand(self, value: Any) -> Any:
        """How a guard can name `value`, or MISSING."""
        if kinds.is_constant(value):
            return value
        if type(value) is tuple:
            parts = [self.operand(part) for part in value]
            return MISSING if any(part is MISSING for part in parts) else items(parts)
        return self.pin(value) if kinds.is_pinned(value) else self.known.get(id(value), MISSING)

    def read_global(self, names: dict[str, Any], name: str) -> Any:
        if (value := self.globals_read.get((id(names), name), MISSING)) is not MISSING:
            return value
        if (value := self.item(self.scope(names), name)) is MISSING:
            if (value := self.item(self.scope(sys._getframe(2).f_builtins), name)) is MISSING:
                raise NameError(f"name {name!r} is not defined")
        self.globals_read[id(names), name] = value
        return value

    def write_global(self, value: Any, names: dict[str, Any], name: str) -> None:
        self.overwrite(self.scope(names), name)
        self.changing(names)[name] = value
        self.effect(dict.__setitem__, names, name, value)

    def read_cell(self, cell: Any) -> Any:
        if (value := self.cell(cell)) is MISSING:
            raise NameError("a free variable has no value yet")
        return value

    def import_name(self, level: int, names: tuple[str, ...] | None, scope: dict[str, Any], name: str) -> Any:
        try:
            module = self.really(__import__, name, scope, None, names or (), level)
        finally:
            self.item(self.scope(sys.modules), name)
        self.pin(module)
        return module

    def import_from(self, module: Any, name: str) -> Any:
        try:
            return self.get_attribute(module, name)
        except AttributeError:
            raise ImportError(f"cannot import name {name!r} from {module.__name__!r}") from None

    def callee(self, function: Any) -> Any:
        if (found := self.callees.get(id(function))) is not None:
            return found
        kind, known = type(function), id(function) in self.known
        if kind is MethodType and not known and not issubclass(type(function.__self__), type):
            return MethodType(self.callee(function.__func__), function.__self__)
        found = self.resolve(function)
        if id(function) in RULES or (known and (kind is FunctionType or kind is type or kind in C_CALLABLES)):
            self.callees[id(function)] = found
        return found

    def forget_classes(self) -> None:
        super().forget_classes()
        self.callees.clear()

    def resolve(self, function: Any) -> Any:
        """What `callee` gives. For a function or a class, it is asked once until `callees` is cleared."""
        kind = type(function)
        if id(function) in RULES:
            self.guard_same(function)
            return functools.partial(RULES[id(function)][1], self, function)
        if kind is FunctionType:
            named = NAMED.get((function.__globals__.get("__name__"), function.__code__.co_qualname))
            if not (named or DISABLING.isdisjoint(function.__dict__)):
                self.refuse_disabled(function)
            if named and self.first(function, rule):
                self.guard("{0}.__code__ is {1}", self.known[id(function)], function.__code__)
            return functools.partial(named, self, function) if named else self.twin(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if kind in C_CALLABLES:
            if (descriptor := kinds.unbound(function)) is not MISSING:
                return functools.partial(self.callee(descriptor), function.__self__)
            if id(descriptor := kinds.class_method_of(function)) in RULES:
                return functools.partial(self.callee(descriptor), function.__self__)
            return self.native(function)
        if function is super or function is None:  # `super()` reads its caller's frame
            return function
        call = self.lookup(kind := self.class_of(function), "__call__")
        if call is MISSING:
            return function
        if type(call) not in C_CALLABLES:
            return self.callee(self.bind(call, function, kind, "__call__"))
        return functools.partial(self.callee(call), function) if id(call) in RULES else self.native(function)

    def refuse_disabled(self, function: FunctionType) -> NoReturn:
        self.refuse(f"{function.__qualname__}, which is excluded from compilation,", Category.DISABLED)

    def guard_same(self, function: Any) -> None:
        """A rule stands in for `function`, so another one of the same class must not pass for it."""
        if type(function) not in C_CALLABLES and not kinds.is_pinned(function) and self.first(function, rule):
            self.guard("{0} is {1}", self.known[id(function)], function)

    def native(self, function: Any) -> Any:
        for family in FAMILIES:
            if handler := family(function):
                self.guard_same(function)
                return functools.partial(handler, self, function)
        name = getattr(function, "__qualname__", type(function).__name__)
        if name.startswith(_BINDERS):
            name = f"{function.__module__}.{function.__name__}"
        self.refuse(f"a call of {name}", category_of(function, Category.NATIVE_CALL))

    def twin(self, function: FunctionType) -> FunctionType:
        if id(function) in self._twins:
            return self._twins[id(function)]
        code = function.__code__
        if code.co_filename.startswith(_OWN_FILES) or is_instrumented(code):
            return function
        return self.unwatched(self._new_twin, function, code)

    def as_program(self, function: Any) -> FunctionType:
        """The twin of a function of ours, which is to be recorded as if it were the program's."""
        self.pin(function)
        return self._twins.get(id(function)) or self.unwatched(self._new_twin, function, function.__code__)

    def _new_twin(self, function: FunctionType, code: CodeType) -> FunctionType:
        source, defaults, named = self.known.get(id(function)), function.__defaults__, function.__kwdefaults__
        if source is not None:
            self.guard("{0}.__code__ is {1}", source, code)
            self.guard("{0}.__globals__ is {1}", source, function.__globals__, label="{0} has the same globals")
            defaults = self.learn(defaults, Source("{0}.__defaults__", source))
            if code.co_kwonlyargcount and self.learn(named, Source("{0}.__kwdefaults__", source)) is not None:
                named = self.open(named)
            for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
                path = Source("{0}.__closure__[{1}]", source, position, name, label="{2!s}")
                if id(cell) in self.known:
                    self.guard("{0} is {1}", path, self.known[id(cell)])
                self.register(cell, path)
        new = instrumented(code, joining=self.joiner is not None)
        twin = FunctionType(new, function.__globals__, function.__name__, defaults, function.__closure__)
        twin.__kwdefaults__, twin.__qualname__, self._originals[id(new)] = named, function.__qualname__, code
        if source is not None:
            self._twins[id(function)] = twin
        return twin


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _handles_signal(frame: FrameType) -> bool:
    """A signal's handler is no part of the call, and must run."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    foreign = itertools.takewhile(lambda caller: not is_instrumented(caller.f_code), callers(frame))
    return any(caller.f_code is code for caller in foreign for code in handlers)
