"""Rules for what reaches beyond the program's objects: output, warnings, locks and Python's random numbers."""

import _random
import functools
import io
import itertools
import logging
import operator
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any

from drypoint._errors import Category
from drypoint.pytrace import kinds
from drypoint.pytrace.instrument import is_instrumented
from drypoint.pytrace.origins import is_own_file
from drypoint.pytrace.reach import Reach
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.sources import MISSING, Source, items
from drypoint.pytrace.state import user_frame
from drypoint.pytrace.streams import STREAMS, Stream
from drypoint.pytrace.tracer import NAMED, RULES, Tracer, callers, rule
from drypoint.pytrace.undo import Effect

_READ_LATER = "read what was printed or logged after the compiled call."
_PRINT_OUTSIDE = "print or log outside that block, or call the writer's `write` yourself."
_PRINT_LAST = "print or log after the last change in place, or outside the compiled call."
_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

rule(logging.getLogger)(asks)


def _lineage(logger: Any) -> list[Any]:
    """A logger and its ancestors."""
    return [logger, *_lineage(logger.parent)] if logger else []


@rule(logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel)
def _ask_logger(t: Tracer, function: Any, logger: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The guards ask the logger, unless the call has changed what it would answer."""
    namespaces = t.really(lambda: [vars(owner) for owner in (*_lineage(logger), logger.manager)])
    if any(id(names) in t.dirty for names in namespaces):
        return t.twin(function)(logger, *args, **kwargs)
    return asks(t, function, logger, *args, **kwargs)


def _require_unread(t: Tracer, receiver: Any, callbacks: Callable[[], list[Any]]) -> None:
    """Output reaches `receiver` after the graph. So the call must not read what the Python in `callbacks()` changes."""

    def check() -> None:
        reach = Reach(t, callbacks())
        if shared := reach.changed_and_met():
            t.refuse(f"using {shared}, which the call's output may change,", Category.SHARED_STATE, _READ_LATER)
        if not t.exports and reach.sees_passing_state():
            t.refuse(
                "output through Python that reads an object or a context variable which the call sets up,",
                Category.SHARED_STATE,
                "print or log outside the compiled call.",
            )

    t.final_checks[id(receiver)] = check


def _allow_for_errors(t: Tracer, receiver: Any, is_python: bool, is_own: bool) -> None:
    """What `receiver` raises comes after the graph, where no handler of the call's is left, and tensors are written.

    `is_own` is whether it runs the program's own code. A package's writer, as in a notebook, may precede a write.
    """
    if t.exports:
        return
    if is_python and (t.open_managers or t.really(t.is_in_try)):
        cause = "output to a Python object inside a `try` or a `with`, which could not handle what that raises,"
        t.refuse(cause, Category.SHARED_STATE, _PRINT_OUTSIDE)
    writes = t.really(t.writes_outside) if is_own else 0

    def check() -> None:
        if t.writes_outside() != writes:
            t.refuse("changing a tensor after output to Python that may raise", Category.SHARED_STATE, _PRINT_LAST)

    if is_own:
        t.final_checks.setdefault((_allow_for_errors, id(receiver)), check)


def _runs_own_code(callbacks: Iterable[Any]) -> bool:
    codes = [x.__code__ for x in callbacks if type(x) in (FunctionType, MethodType) and hasattr(x, "__code__")]
    return any(is_own_file(code.co_filename) for code in codes)


def _require_open(t: Tracer, stream: Any) -> None:
    """One that is written in C raises once it is closed."""
    if not t.exports and issubclass(type(stream), io.TextIOWrapper | io.StringIO) and id(stream) in t.known:
        if t.really(t.field, stream, "closed"):
            t.refuse("writing to a closed file", Category.RAISES)


def _methods(owners: Iterable[Any], *names: str) -> list[Any]:
    return [getattr(owner, name, None) for owner in owners for name in names]


def _handling(logger: Any) -> list[Any]:
    """What a record passes through."""
    handlers = [handler for each in _lineage(logger) for handler in each.handlers]
    filters = [each for owner in (logger, *handlers) for each in owner.filters]
    helpers = [*filters, *_methods(handlers, "stream", "formatter", "buffer")]
    return [*filters, *_methods([*handlers, *helpers], "handle", "emit", "filter", "format", "write", "append")]


def _writes_in_python(stream: Any) -> bool:
    return stream is not None and type(getattr(stream, "write", None)) not in kinds.C_CALLABLES


@rule(print)
def _print(t: Tracer, _: Any, /, *args: Any, **kwargs: Any) -> None:
    texts = tuple([t.call(str, value) for value in args])
    if (stream := kwargs.get("file")) is None:
        t.pin(sys)
        stream = t.get_attribute(sys, "stdout")
    if stream is None or id(stream) in t.known:
        _require_unread(t, stream, lambda: _methods([stream], "write", "flush"))
        is_own = t.really(lambda: _runs_own_code(_methods([stream], "write", "flush")))
        _allow_for_errors(t, stream, t.really(_writes_in_python, stream), is_own)
        _require_open(t, stream)
        t.effects.append(Effect(print, texts, kwargs))
    else:
        _print_now(t, texts, **kwargs | {"file": stream})


def _print_now(
    t: Tracer, texts: tuple[Any, ...], file: Any, sep: Any = None, end: Any = None, flush: Any = False
) -> None:
    """Print to an object that the call has made, whose methods are recorded like any other."""
    if not all(x is None or t.class_of(x) is str for x in (sep, end)):
        t.refuse("a separator that is no string")
    for number, text in enumerate(texts):
        if number:
            t.call(t.get_attribute(file, "write"), " " if sep is None else sep)
        t.call(t.get_attribute(file, "write"), text)
    t.call(t.get_attribute(file, "write"), "\n" if end is None else end)
    if t.truth(flush):
        t.call(t.get_attribute(file, "flush"))


def _caller(t: Tracer, stacklevel: int) -> FrameType:
    if stacklevel > 1:
        t.require_all_frames()
    frames = [frame for frame in callers() if is_instrumented(frame.f_code)] or [sys._getframe(1)]
    return frames[min(max(stacklevel, 1), len(frames)) - 1]


def _from(frame: FrameType) -> Any:
    """A function that makes a call, which seems to come from where `frame` is now."""
    code, forward = frame.f_code, lambda function, /, *args, **kwargs: function(*args, **kwargs)
    place = {"co_filename": code.co_filename, "co_name": code.co_name, "co_firstlineno": frame.f_lineno}
    return FunctionType(forward.__code__.replace(**place), frame.f_globals)  # type: ignore[arg-type]


@rule(*(getattr(logging.Logger, name) for name in _LEVELS))
def _log(t: Tracer, function: Any, logger: Any, /, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info") or id(logger) not in t.known:
        t.refuse("logging an exception or a stack, or to a new logger,")
    _require_unread(t, logger, lambda: _handling(logger))
    is_own = t.really(lambda: _runs_own_code(_handling(logger)))  # Python's own handlers raise nothing
    _allow_for_errors(t, logger, is_own, is_own)
    call = functools.partial(_from(_caller(t, stacklevel)), function)
    t.effects.append(Effect(call, (logger, *t.snapshot(args)), t.snapshot(kwargs)))


@rule(io.TextIOWrapper.write, io.TextIOWrapper.flush, io.StringIO.write, vars(io.IOBase.__base__)["flush"])
def _write(t: Tracer, function: Any, stream: Any, *text: Any) -> Any:
    _require_open(t, stream)
    t.effect(function, stream, *text)
    return t.compute(len, *text) if text else None


@rule(warnings.warn)
def _warn(t: Tracer, _: Any, message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **more: Any) -> None:
    if isinstance(message, Warning):
        message, category = str(t.inspected(message)), type(message)
    frame, text, category = _caller(t, stacklevel), t.call(str, message), category or UserWarning
    place = (frame.f_globals.get("__name__", ""), frame.f_lineno)
    if asks(t, _is_error, text if type(text) is str else None, category, *place):
        if type(text) is str:
            raise category(text)
        t.refuse("a warning that may be an error")
    _require_unread(t, warnings, lambda: _methods([warnings], "showwarning", "_showwarnmsg_impl"))
    is_own = t.really(_runs_own_code, [warnings.showwarning])
    _allow_for_errors(t, warnings, is_own, is_own)
    t.effects.append(Effect(functools.partial(_from(frame), warnings.warn), (text, category), {}))


def _is_error(text: str | None, category: type[Warning], module: str, line: int) -> bool:
    """With no `text`, whether it may be."""

    def matches(pattern: Any, subject: str) -> bool:
        return pattern is None or (pattern == subject if isinstance(pattern, str) else bool(pattern.match(subject)))

    for action, words, kind, where, number in warnings.filters:
        if issubclass(category, kind) and matches(where, module) and number in (0, line):
            if matches(words, text) if text is not None else words is None or action == "error":
                return action == "error"
    return False


@rule(*(vars(lock)[name] for lock in _LOCKS for name in ("acquire", "release", "__enter__", "__exit__")))
def _lock(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A replay holds no lock. That is harmless only for the one that keeps a cached property from being made twice."""
    frame = user_frame()
    # An exported program has no Python effects for a lock to protect.
    if not t.exports and (frame is None or frame.f_code.co_qualname != "cached_property.__get__"):
        t.refuse("taking a lock", Category.LOCK)
    return function.__name__ in ("acquire", "__enter__")


def _environment(t: Tracer, _: Any, environment: Any, name: Any) -> Any:
    if environment is not os.environ:
        t.refuse("reading an environment of bytes")
    if (value := asks(t, os.getenv, name)) is None:
        raise KeyError(name)
    return value


NAMED["os", "_Environ.__getitem__"] = _environment


def _copy_generator(generator: Any) -> random.Random:
    copy = random.Random.__new__(random.Random)
    _random.Random.setstate(copy, _random.Random.getstate(generator))
    return copy


def _catch_up(generator: Any, copy: Any) -> None:
    _random.Random.setstate(generator, _random.Random.getstate(copy))


class _PythonStream(Stream):
    def __init__(self, generator: Any) -> None:
        super().__init__(generator)
        self._start = _random.Random.getstate(generator)

    def take(self, copy: Any) -> bool:
        self._end = _random.Random.getstate(copy)
        return self._move(self._start, self._end)

    def give_back(self) -> None:
        self._move(self._end, self._start)

    def _move(self, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
        """Only if the state is still `old`. The iterators run no bytecode, so no other thread gets the GIL between."""
        is_old = map(operator.eq, map(_random.Random.getstate, [self.generator]), [old])
        return bool([*map(_random.Random.setstate, itertools.compress([self.generator], is_old), [new])])


STREAMS[_catch_up] = _PythonStream


@rule(_random.Random.random, _random.Random.getrandbits, vars(random.Random)["_randbelow_with_getrandbits"])
def _draw(t: Tracer, function: Any, generator: Any, *args: Any) -> Any:
    """Guards draw from a copy of the generator, and an effect brings the original up to it."""
    if type(generator) is not random.Random or id(generator) not in t.known:
        t.refuse(f"drawing from a {type(generator).__name__} of the call's own", Category.RANDOM)
    if (copy := t.part(generator, _draw)) is MISSING:
        t.set_part(generator, _draw, copy := t.really(_copy_generator, generator))
        t.register(copy, Source("{1}({0})", t.known[id(generator)], _copy_generator, label="{0}"))
        t.effect(_catch_up, generator, copy)
    return t.variable(*drawn(t, function, copy, args))


def drawn(t: Tracer, function: Any, generator: Any, args: tuple[Any, ...]) -> tuple[Any, Source]:
    """One draw from a generator's copy, and its source. Its bounds may change, as a replay buffer's length does."""
    t.require_single_pass("drawing from Python's or NumPy's random generator")
    pairs = [t.early_operand(x) if t.is_early(x) else (t.inspected(x),) * 2 for x in args]
    try:
        found = t.really(function, generator, *[value for value, _ in pairs])
    except Exception:
        t.inspected(args)  # the program may catch it
        raise
    operands = items([operand for _, operand in pairs])
    source = Source("{0}({1}, *{2})", function, t.known[id(generator)], operands, label="a random number")
    t.guard("type({0}) is {1}", source, type(found))  # so that the draws are made in order
    return found, source


@rule(random.Random.betavariate, random.Random.gammavariate, random.Random.vonmisesvariate)
def _draw_by_rejection(t: Tracer, function: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As one draw: each path through its loop would otherwise be a variant."""
    return _draw(t, functools.partial(function, **t.inspected(kwargs)), generator, *args)


def output_if(function: Any, margin: int, /, *args: Any, **kwargs: Any) -> None:
    """The output of one side of a branch, which is taken where `margin` is at least 0."""
    if margin >= 0:
        function(*args, **kwargs)


def is_output(function: Any) -> bool:
    """Whether it only prints, logs or warns."""
    if type(function) is functools.partial and function.func is output_if:
        return True
    if type(function) is functools.partial and len(function.args) == 1:  # as an effect, it is called from its own line
        function = function.args[0]
    if type(function) is MethodType or (type(function) is BuiltinFunctionType and kinds.is_bound(function)):
        function = getattr(function, "__func__", None) or kinds.descriptor_of(function)
    return RULES.get(id(function), (None, None))[1] in (_print, _log, _write, _warn)
