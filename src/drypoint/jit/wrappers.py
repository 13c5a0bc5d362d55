"""What `compile` returns: stand-ins for a function and for a module."""

import copy
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from drypoint._errors import CaptureError
from drypoint.capture import inference
from drypoint.capture.recording import Options
from drypoint.execution.precision import Quantiser
from drypoint.jit.dispatcher import Dispatcher
from drypoint.jit.quantised import QuantisedDispatcher
from drypoint.pytrace.tracer import Tracer, rule


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


class CompiledFunction:
    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "_function", "_options")

    def __init__(self, function: Callable[..., Any], options: Options, name: str = "", owner: Any = None) -> None:
        """A `precision` goes by the paths of `owner`, or else of `function`."""
        if not isinstance(function, nn.Module):
            functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        name = name or _name(function)
        if options.precision:
            quantiser = Quantiser(options.precision, function if owner is None else owner)
            self._dispatcher: Dispatcher = QuantisedDispatcher(name, options, quantiser)
        else:
            self._dispatcher = Dispatcher(name, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._dispatcher.__call__(self._function, args, kwargs)  # by name, it is called without entering C
        except CaptureError as error:
            error.__traceback__ = None  # a bare `raise` adds no frame, so the traceback ends at the caller
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._function, types.FunctionType | CompiledFunction)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        """A copy compiles again when it is called."""
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(getattr(self._function, "__module__", ""))
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name  # as a decorator, it has taken the function's place
        return CompiledFunction, (self._function, self._options)

    def __repr__(self) -> str:
        return f"drypoint.compile({self._function!r})"


class CompiledModule(nn.Module):
    """Calls are compiled. All else is the original module's, so state and `state_dict` keys are shared with it."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        # `forward` skips the module's own hooks, so it is a callable of its own.
        forward = CompiledFunction(functools.partial(_forward, module), options, _name(module) + ".forward", module)
        _own(self).update(module=module, options=options, call=CompiledFunction(module, options), forward=forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _own(self)["call"]
        try:
            return call._dispatcher.__call__(call._function, args, kwargs)
        except CaptureError as error:
            error.__traceback__ = None
            raise

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__reduce_ex__", "__deepcopy__"):
            return object.__getattribute__(self, name)
        module = _own(self)["module"]
        if name == "forward":
            return _own(self)["forward"]
        found = getattr(module, name)
        if name not in _CHAINED:
            return found
        return lambda *args, **kwargs: self if (result := found(*args, **kwargs)) is module else result

    def __getattr__(self, name: str) -> Any:
        return getattr(_own(self)["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_own(self)["module"], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_own(self)["module"], name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompiledModule, (_own(self)["module"], _own(self)["options"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        return CompiledModule(copy.deepcopy(_own(self)["module"], memo), _own(self)["options"])


# Methods that return the module, for chaining.
_CHAINED = frozenset(
    "train eval to to_empty type cpu cuda float double half bfloat16 apply requires_grad_ share_memory".split()
)


_own: Callable[[CompiledModule], dict[str, Any]] = vars(nn.Module)["__dict__"].__get__  # not the original's


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _delegate(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(_own(self)["module"], *args)


for _function in (len, iter, bool, repr, dir, operator.getitem, operator.setitem, operator.delitem, operator.contains):
    setattr(CompiledModule, f"__{_function.__name__}__", _delegate(_function))


@rule(CompiledFunction.__call__, CompiledModule.__call__)
def _take_in(t: Tracer, _: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An outer recording goes through to what was compiled. One in float stops at a callable that has a precision."""
    options = _own(compiled)["options"] if type(compiled) is CompiledModule else compiled._options
    if options.precision and not inference.mode.active:
        t.refuse("a callable that was compiled with a precision, in a call that has none,")
    if type(compiled) is CompiledModule:
        return t.call(t.item(t.namespace(compiled), "module"), *args, **kwargs)
    return t.call(t.get_attribute(compiled, "_function"), *args, **kwargs)


def wrap(function: Any, options: Options) -> Any:
    if not callable(function):
        raise TypeError(f"drypoint.compile takes a module, a function or a method, not a {type(function).__name__}")
    if type(function) is CompiledModule:
        function = _own(function)["module"]
    return (CompiledModule if isinstance(function, nn.Module) else CompiledFunction)(function, options)


def original(value: Any) -> Any:
    """What `value` was compiled from, or itself."""
    if type(value) is types.MethodType and type(value.__func__) is CompiledFunction:
        return types.MethodType(original(value.__func__), value.__self__)
    if type(value) is CompiledModule:
        return _own(value)["module"]
    return original(value._function) if type(value) is CompiledFunction else value


def dispatchers(compiled: Any) -> list[Dispatcher]:
    compiled = compiled.__func__ if isinstance(compiled, types.MethodType) else compiled
    if type(compiled) is CompiledModule:
        return [found for name in ("call", "forward") for found in dispatchers(_own(compiled)[name])]
    if type(compiled) is not CompiledFunction:
        raise TypeError(f"expected what drypoint.compile returns, not a {type(compiled).__name__}")
    return [compiled._dispatcher, *compiled._dispatcher.children]
