"""A method of a compiled module, such as `generate`, runs as Python, and the modules that it calls are compiled."""

import collections
import functools
import sys
from collections.abc import Callable, Generator
from types import CodeType, FunctionType, GeneratorType, MethodType
from typing import Any

from torch import nn

from drypoint.jit.dispatcher import Dispatcher
from drypoint.jit.graph_breaks import is_entered, lightly
from drypoint.pytrace.hooks import active
from drypoint.pytrace.tracer import callers

_PATIENCE = 8  # calls of a helper, in one call of a method, before it is taken to call no module


def is_own_method(found: Any, module: nn.Module) -> bool:
    """Whether `found` is a method of `module` that is written in Python, and not one that every module has."""
    if type(found) is not MethodType or found.__self__ is not module or type(found.__func__) is not FunctionType:
        return False
    return found.__func__.__module__ != nn.Module.__module__


class Methods:
    """It runs the methods of one compiled module. `call` and `forward` are the dispatchers of the module itself."""

    def __init__(self, module: nn.Module, call: Dispatcher, forward: Dispatcher) -> None:
        self.module, self.call, self.forward = module, call, forward
        self._leading: set[tuple[str, int]] = set()  # the functions that have led to a module

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        descend = functools.partial(self._callee, collections.Counter())
        result = _descending(descend, lightly(function), *args, **kwargs)
        return _resumed(_Steps(descend, result)) if type(result) is GeneratorType else result

    def _callee(self, entered: collections.Counter[tuple[str, int]], callee: Any) -> Any:
        """What to call in place of `callee`: a module's dispatcher, or a twin whose own calls come here.

        Twins are slower than their originals, so a helper is left alone once it has often been `entered` in vain.
        """
        kind = type(callee)
        if kind is functools.partial:
            return functools.partial(self._callee(entered, callee.func), *callee.args, **callee.keywords)
        if issubclass(kind, nn.Module) and is_entered(kind.__call__.__module__):
            own = callee is self.module
            return self._through(self.call if own else self.call.family.child(callee, None, kind.__qualname__), callee)
        function = callee.__func__ if kind is MethodType else callee
        if type(function) is not FunctionType:
            function = getattr(kind, "__call__", None)  # noqa: B004
        if type(function) is not FunctionType or not is_entered(function.__globals__.get("__name__") or ""):
            return callee
        owner: Any = callee.__self__ if kind is MethodType else None
        if not issubclass(type(owner), nn.Module):
            entered[place := _place(function.__code__)] += 1
            return lightly(callee) if entered[place] <= _PATIENCE or place in self._leading else callee
        if function is type(owner).__call__:
            return self._callee(entered, owner)
        if function is not type(owner).forward:
            return lightly(callee)
        own, name = owner is self.module, f"{type(owner).__qualname__}.forward"
        return self._through(self.forward if own else self.call.family.child(owner, function.__code__, name), callee)

    def _through(self, dispatcher: Dispatcher | None, callee: Any) -> Callable[..., Any]:
        """A module that is met for the first time has no dispatcher yet."""
        for frame in callers(sys._getframe()):
            if frame.f_code is _descending.__code__:
                break
            self._leading.add(_place(frame.f_code))
        if dispatcher is None:
            return lightly(callee)
        dispatcher.expect_tokens()
        return lambda *args, **kwargs: dispatcher(callee, args, kwargs)


def _place(code: CodeType) -> tuple[str, int]:
    """What a function's code has in common with that of its twin."""
    return code.co_filename, code.co_firstlineno


def _descending(descend: Callable[[Any], Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, active.descend = active.descend, descend
    try:
        return function(*args, **kwargs)
    finally:
        active.descend = outer


class _Steps:
    """A generator that a method has returned, as `yield from` uses it. It goes on descending when it is resumed."""

    def __init__(self, descend: Callable[[Any], Any], generator: Generator[Any, Any, Any]) -> None:
        self.send = functools.partial(_descending, descend, generator.send)
        self.throw = functools.partial(_descending, descend, generator.throw)
        self.close = functools.partial(_descending, descend, generator.close)

    def __iter__(self) -> "_Steps":
        return self

    def __next__(self) -> Any:
        return self.send(None)


def _resumed(steps: _Steps) -> Generator[Any, Any, Any]:
    return (yield from steps)
