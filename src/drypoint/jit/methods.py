"""A method of a compiled module, such as `generate`, runs as Python, and the modules that it calls are compiled."""

import functools
from collections.abc import Callable, Generator
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from torch import nn

from drypoint.jit.dispatcher import Dispatcher
from drypoint.jit.graph_breaks import is_entered, lightly
from drypoint.pytrace.hooks import active


def is_own_method(found: Any, module: nn.Module) -> bool:
    """Whether `found` is a method of `module` that is written in Python, and not one that every module has."""
    if type(found) is not MethodType or found.__self__ is not module or type(found.__func__) is not FunctionType:
        return False
    return found.__func__.__module__ != nn.Module.__module__


class Methods:
    """It runs the methods of one compiled module. `call` and `forward` are the dispatchers of the module itself."""

    def __init__(self, module: nn.Module, call: Dispatcher, forward: Dispatcher) -> None:
        self.module, self.call, self.forward = module, call, forward

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.descending(lightly(function), *args, **kwargs)
        return _resumed(_Steps(self, result)) if type(result) is GeneratorType else result

    def descending(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, active.descend = active.descend, self._callee
        try:
            return function(*args, **kwargs)
        finally:
            active.descend = outer

    def _callee(self, callee: Any) -> Any:
        """What to call in place of `callee`: a module's dispatcher, or a twin whose own calls come here."""
        kind = type(callee)
        if kind is functools.partial:
            return functools.partial(self._callee(callee.func), *callee.args, **callee.keywords)
        if issubclass(kind, nn.Module) and is_entered(kind.__call__.__module__):
            own = callee is self.module
            return _through(self.call if own else self.call.family.child(callee, None, kind.__qualname__), callee)
        function = callee.__func__ if kind is MethodType else callee
        if type(function) is not FunctionType:
            function = getattr(kind, "__call__", None)  # noqa: B004
        if type(function) is not FunctionType or not is_entered(function.__globals__.get("__name__") or ""):
            return callee
        owner = callee.__self__ if kind is MethodType else None
        if issubclass(type(owner), nn.Module) and function is getattr(type(owner), "forward", None):
            own, name = owner is self.module, f"{type(owner).__qualname__}.forward"
            return _through(self.forward if own else self.call.family.child(owner, function.__code__, name), callee)
        return lightly(callee)


def _through(dispatcher: Dispatcher | None, callee: Any) -> Callable[..., Any]:
    """A module that is met for the first time has no dispatcher yet."""
    if dispatcher is None:
        return lightly(callee)
    return lambda *args, **kwargs: dispatcher(callee, args, kwargs)


class _Steps:
    """A generator that a method has returned, as `yield from` uses it. It goes on descending when it is resumed."""

    def __init__(self, methods: Methods, generator: Generator[Any, Any, Any]) -> None:
        self.send = functools.partial(methods.descending, generator.send)
        self.throw = functools.partial(methods.descending, generator.throw)
        self.close = functools.partial(methods.descending, generator.close)

    def __iter__(self) -> "_Steps":
        return self

    def __next__(self) -> Any:
        return self.send(None)


def _resumed(steps: _Steps) -> Generator[Any, Any, Any]:
    return (yield from steps)
