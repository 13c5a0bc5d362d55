"""Run a call with every Python function replaced by its instrumented twin, and every C callable by its rule.

A watcher sees each frame that starts. One that is not instrumented was reached through C, and may have read
anything, so the recording is refused. A refused call carries on as plain Python.
"""

import functools
import gc
import os
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from drypoint.capture.python import kinds
from drypoint.capture.python.hooks import PLAIN, active
from drypoint.capture.python.instrument import instrumented, is_instrumented
from drypoint.capture.python.kinds import C_CALLABLES
from drypoint.capture.python.protocols import Protocols
from drypoint.capture.python.sources import MISSING, Source, items, show
from drypoint.capture.python.state import user_frame

# A rule takes the tracer, the callable and its arguments, makes the call, and records what that reads and changes.
Rule = Callable[..., Any]
RULES: dict[int, tuple[Any, Rule]] = {}  # by the id of the callable, which is kept beside its rule
FAMILIES: list[Callable[[Any], Rule | None]] = []  # asked in turn about a C callable that has no rule of its own
PURE_CODE: set[int] = set()  # ids of code that C may call unseen, because its result depends on identity alone

_OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        RULES.update({id(function): (function, handler) for function in functions})
        return handler

    return register


class Refusal(NamedTuple):
    """Why a call cannot be replayed, and how many guards lead up to that."""

    cause: str
    file: str
    line: int
    guards: int


class Tracer(Protocols):
    trusted: tuple[str, ...] = (_OWN_FILES,)  # files whose code is part of the recording machinery
    library = "\0"  # a refusal is reported at the innermost line that is not under this folder

    def __init__(self) -> None:
        super().__init__()
        self.refusal: Refusal | None = None
        self.pending: dict[Any, list[Any]] = {}  # changes, by what they change, that the call must undo before it ends
        self._twins: dict[int, FunctionType] = {}
        self._outer_trace = sys.gettrace()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # finalizers would run in frames of their own
        try:
            self.learn(args, Source("args"))
            self.open(self.learn(dict(kwargs), Source("kwargs")))
            self.learn(function, Source("function", name, label="{0!s}"))
            self.resume()
            return self.callee(function)(*args, **kwargs)
        finally:
            self.pause()
            if collecting:
                gc.enable()

    def close(self) -> None:
        """Let go of the user's objects now, not when the collector finds the tracer's cycles.

        An iterator that outlives the call may still use the tracer, which from here on knows nothing.
        """
        for name in list(vars(self)):
            delattr(self, name)
        Tracer.__init__(self)
        self.refusal, self.__class__ = Refusal("the call has ended", "", 0, 0), Tracer

    def pause(self) -> None:
        active.hooks = PLAIN
        sys.settrace(self._outer_trace)

    def resume(self) -> None:
        if self.refusal is None:
            active.hooks = self
            sys.settrace(self._watch)

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active.hooks is not self:
            return function(*args, **kwargs)
        self.pause()
        try:
            return function(*args, **kwargs)
        finally:
            self.resume()

    def _watch(self, frame: FrameType, event: str, arg: Any) -> None:
        if frame.f_code.co_filename.startswith(self.trusted):
            return
        if not (is_instrumented(code := frame.f_code) or id(code) in PURE_CODE):
            self.refuse(f"{code.co_qualname}, called from C code,")

    def refuse(self, cause: str) -> None:
        if self.refusal is None:
            self.pause()
            frame = user_frame(self.library)
            place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
            self.refusal = Refusal(cause, *place, len(self.guards))

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that only reports on the world, and guard its answer by asking again."""
        operands = [self.operand(function), *[self.operand(self.inspected(x)) for x in (*args, *kwargs.values())]]
        if any(operand is MISSING for operand in operands):
            self.refuse(f"{show(function)} on an object made in the call")
        result = self.unwatched(function, *args, **kwargs)
        if self.first(function, tuple([id(x) if type(x) is Source else repr(x) for x in (*operands, *kwargs)])):
            named = Source("dict(zip({0}, {1}))", tuple(kwargs), items(operands[1 + len(args) :]))
            arguments = items(operands[1 : 1 + len(args)])
            source = Source("{0}(*{1}, **{2})", operands[0], arguments, named, label="{0}{1}")
            self.learn(result, source if args or kwargs else Source("{0}()", operands[0]))
        return result

    def operand(self, value: Any) -> Any:
        """How a guard can name `value`, or MISSING."""
        if kinds.is_constant(value):
            return value
        if type(value) is tuple:
            parts = [self.operand(part) for part in value]
            return MISSING if any(part is MISSING for part in parts) else items(parts)
        return self.pin(value) if kinds.is_pinned(value) else self.known.get(id(value), MISSING)

    def read_global(self, names: dict[str, Any], name: str) -> None:
        if self.item(self.scope(names), name) is MISSING:
            self.item(self.scope(sys._getframe(2).f_builtins), name)

    def write_global(self, value: Any, names: dict[str, Any], name: str) -> None:
        self.overwrite(self.scope(names), name)
        self.effect(dict.__setitem__, names, name, value)

    def read_cell(self, cell: Any) -> None:
        self.cell(cell)

    def import_name(self, level: int, names: tuple[str, ...] | None, scope: dict[str, Any], name: str) -> Any:
        self.item(self.scope(sys.modules), name)
        module = self.unwatched(PLAIN.import_name, level, names, scope, name)
        self.pin(module)
        return module

    def import_from(self, module: Any, name: str) -> None:
        try:
            self.get_attribute(module, name)
        except AttributeError:
            pass  # the instruction goes on to raise its own error

    def callee(self, function: Any) -> Any:
        kind = type(function)
        if id(function) in RULES:
            return functools.partial(RULES[id(function)][1], self, function)
        if kind is FunctionType:
            return self._twin(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if kind in C_CALLABLES:
            if kinds.is_bound(function):
                return functools.partial(self.callee(kinds.descriptor_of(function)), function.__self__)
            return self.native(function)
        if function is super or function is None:  # `super()` reads its caller's frame
            return function
        call = self.lookup(kind, "__call__")
        if call is MISSING:
            return function
        if type(call) not in C_CALLABLES:
            return self.callee(self.bind(call, function, kind, "__call__"))
        return functools.partial(self.callee(call), function) if id(call) in RULES else self.native(function)

    def native(self, function: Any) -> Any:
        for family in FAMILIES:
            if handler := family(function):
                return functools.partial(handler, self, function)
        self.refuse(f"a call of {getattr(function, '__qualname__', type(function).__name__)}")
        return function

    def _twin(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        if code.co_filename.startswith(_OWN_FILES) or is_instrumented(code):
            return function
        if id(function) in self._twins:
            return self._twins[id(function)]
        source = self.known.get(id(function))
        if source is not None:
            self.guard("{0}.__code__ is {1}", source, code)
            self.guard("{0}.__globals__ is {1}", source, function.__globals__, label="{0} has the same globals")
            self.learn(function.__defaults__, Source("{0}.__defaults__", source))
            if code.co_kwonlyargcount and self.learn(function.__kwdefaults__, Source("{0}.__kwdefaults__", source)):
                self.open(function.__kwdefaults__)
            for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
                path = Source("{0}.__closure__[{1}]", source, position, name, label="{2!s}")
                if id(cell) in self.known:
                    self.guard("{0} is {1}", path, self.known[id(cell)])
                self.register(cell, path)
        new = self.unwatched(instrumented, code)
        twin = FunctionType(new, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        if source is not None:
            self._twins[id(function)] = twin
        return twin
