"""What `compile` returns: stand-ins for a function and for a module."""

import copy
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from drypoint._errors import CaptureError
from drypoint.capture import inference
from drypoint.capture.recording import Options
from drypoint.execution.precision import Quantiser
from drypoint.jit.dispatcher import Dispatcher
from drypoint.jit.methods import Methods, is_own_method
from drypoint.jit.quantised import QuantisedDispatcher
from drypoint.pytrace.tracer import PURE_CODE, Tracer, rule


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _new_dispatcher(name: str, options: Options, quantiser: Quantiser) -> Dispatcher:
    return QuantisedDispatcher(name, options, quantiser) if options.precision else Dispatcher(name, options)


class CompiledFunction:
    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "_function", "_options")

    def __init__(self, function: Callable[..., Any], options: Options, dispatcher: Dispatcher | None = None) -> None:
        """A `dispatcher` is given if it is shared with another stand-in."""
        if isinstance(function, types.FunctionType | types.MethodType):
            functools.update_wrapper(self, function)  # with its attributes, such as a scheduler's mark on `step`
        elif not isinstance(function, nn.Module):
            functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._dispatcher = dispatcher or _new_dispatcher(
            _name(function), options, Quantiser(options.precision, function)
        )

    @property
    def __self__(self) -> Any:
        return cast(types.MethodType, self._function).__self__

    @property
    def __func__(self) -> "CompiledFunction":
        """The function of a compiled method. Code that takes a method apart and binds it again still runs compiled."""
        return CompiledFunction(cast(types.MethodType, self._function).__func__, self._options, self._dispatcher)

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
        quantiser = Quantiser(options.precision, module)
        call = _new_dispatcher(_name(module), options, quantiser)
        forward = _new_dispatcher(f"{_name(module)}.forward", options, quantiser)  # it skips the module's own hooks
        _own(self).update(module=module, options=options, call=CompiledFunction(module, options, call))
        _own(self).update(methods=Methods(module, call, forward), stand_ins={})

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
        found = getattr(module, name)
        if name in _CHAINED:
            return lambda *args, **kwargs: self if (result := found(*args, **kwargs)) is module else result
        if name == "forward" or is_own_method(found, module):
            return _method(self, name, found)
        return found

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


def _method(compiled: CompiledModule, name: str, found: Any) -> Any:
    """The stand-in for a method. It keeps to `found`, so it may be wrapped and assigned in that method's place."""
    own = _own(compiled)
    known, stand_in = own["stand_ins"].get(name, (None, None))
    if known == found:
        return stand_in
    methods = own["methods"]
    if name == "forward":
        stand_in = CompiledFunction(found, own["options"], methods.forward)
    else:
        function = found.__func__

        @functools.wraps(function)
        def method(*args: Any, **kwargs: Any) -> Any:
            return methods.run(function, *args, **kwargs)

        stand_in = types.MethodType(method, found.__self__)
    own["stand_ins"][name] = found, stand_in
    return stand_in


def _delegate(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(_own(self)["module"], *args)


for _function in (len, iter, bool, repr, dir, operator.getitem, operator.setitem, operator.delitem, operator.contains):
    setattr(CompiledModule, f"__{_function.__name__}__", _delegate(_function))


def _require_precision(t: Tracer, options: Options) -> None:
    """A recording in float stops at a callable that has a precision."""
    if options.precision and not inference.mode.active:
        t.refuse("a callable that was compiled with a precision, in a call that has none,")


PURE_CODE.add(id(_require_precision.__code__))


@rule(_method)
def _take_in_method(t: Tracer, _: Any, compiled: CompiledModule, name: str, found: Any) -> Any:
    _require_precision(t, _own(compiled)["options"])
    return found


@rule(Methods.run)
def _take_in_run(t: Tracer, _: Any, methods: Methods, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    _require_precision(t, methods.call.options)
    return t.call(function, *args, **kwargs)


@rule(CompiledFunction.__call__, CompiledModule.__call__)
def _take_in(t: Tracer, _: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An outer recording goes through to what was compiled."""
    _require_precision(t, _own(compiled)["options"] if type(compiled) is CompiledModule else compiled._options)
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
        methods = _own(compiled)["methods"]
        return [found for root in (methods.call, methods.forward) for found in (root, *root.children)]
    if type(compiled) is not CompiledFunction:
        raise TypeError(f"expected what drypoint.compile returns, not a {type(compiled).__name__}")
    return [compiled._dispatcher, *compiled._dispatcher.children]
