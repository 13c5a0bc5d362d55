"""A call that cannot be recorded whole runs as Python, and the modules and functions that it calls are compiled."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch

from drypoint.capture.custom import marks
from drypoint.capture.inference import refuse_backward
from drypoint.host import internals
from drypoint.jit.budget import Account
from drypoint.pytrace.hooks import active
from drypoint.pytrace.instrument import instrumented
from drypoint.pytrace.tracer import DISABLING

if TYPE_CHECKING:
    from drypoint.jit.dispatcher import Dispatcher

_MAX_CHILDREN = 2048
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Of torch's own Python, only these call back into the program or do enough work to be worth compiling.
_TORCH_ENTERED = (
    "torch.nn.modules.",
    "torch.nn.parallel.",
    "torch.nn.utils.clip_grad",
    "torch.optim.",
    "torch.utils.checkpoint",
)


@functools.cache
def is_entered(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "torch":
        return module.startswith(_TORCH_ENTERED) or module in internals.CALL_WRAPPERS
    return package not in sys.stdlib_module_names and package not in ("numpy", "drypoint")


class Family:
    """The dispatchers of all that a compiled callable's broken calls have called.

    Something gets one when it is met a second time, so that what is made anew for each call is never recorded. A
    family that is not `patient` gives one at the first meeting.
    """

    def __init__(self, make: Callable[[str, Family], Dispatcher], patient: bool = True) -> None:
        self.make, self.patient = make, patient
        self.warned = False
        self.account = Account()
        self._children: dict[tuple[int, int], tuple[Any, Dispatcher | None]] = {}

    @property
    def children(self) -> list[Dispatcher]:
        return [child for _, child in list(self._children.values()) if child]

    def child(self, owner: Any, code: CodeType | None, name: str) -> Dispatcher | None:
        key, children = (id(owner), id(code)), self._children
        if key not in children:
            if len(children) < _MAX_CHILDREN:
                children[key] = weakref.ref(owner, functools.partial(_forget, weakref.ref(self), key)), None
            if self.patient or key not in children:
                return None
        if children[key][1] is None:
            children[key] = children[key][0], self.make(name, self)
        return children[key][1]

    def _strict_child(self, function: Any) -> Dispatcher:
        """It is recorded from its first call on, and may not fall back on Python."""
        child = self.child(function, None, function.__qualname__) or self.child(function, None, function.__qualname__)
        child = child or self.make(function.__qualname__, self)
        child.options = child.options._replace(fullgraph=True)
        return child

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], broken: Collection[CodeType]) -> Any:
        """`broken` is the code that was running when the recording was refused."""
        outer, active.descend = active.descend, functools.partial(self._callee, broken)
        try:
            return lightly(function)(*args, **kwargs)
        finally:
            active.descend = outer

    def _callee(self, broken: Collection[CodeType], callee: Any) -> Any:
        function = callee.__func__ if type(callee) is MethodType else callee
        if any(
            function is backward for backward in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        ):
            refuse_backward()
        if type(function) is FunctionType:
            code, module = function.__code__, function.__globals__.get("__name__") or ""
            if vars(function).get("_drypoint_disable") is False:
                inner = lightly(vars(function)["__wrapped__"])
                return MethodType(inner, callee.__self__) if type(callee) is MethodType else inner
            if code is marks.STRICT:
                return functools.partial(_call, self._strict_child(function), callee)
            if not is_entered(module) or code.co_flags & _SUSPENDS or not DISABLING.isdisjoint(function.__dict__):
                return callee
            comprehension = code.co_varnames[:1] == (".0",)  # its argument is an iterator, which it advances unseen
            if comprehension or module in internals.CALL_WRAPPERS or any(code is other for other in broken):
                return lightly(callee)
            owner = callee.__self__ if type(callee) is MethodType else None
            child = self.child(owner if isinstance(owner, torch.nn.Module) else code, code, code.co_qualname)
        elif issubclass(type(callee), torch.nn.Module) and is_entered(type(callee).__call__.__module__):
            child = self.child(callee, None, type(callee).__qualname__)
        elif type(callee) is functools.partial:
            return functools.partial(self._callee(broken, callee.func), *callee.args, **callee.keywords)
        else:
            return callee
        if child is None:
            return lightly(callee)
        return callee if child.is_idle else functools.partial(_call, child, callee)


def _forget(family: weakref.ref[Family], key: tuple[int, int], _: Any) -> None:
    if alive := family():
        _, child = alive._children.pop(key, (None, None))
        if child:
            child.budget.write_off()


def _call(child: Dispatcher, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return child(function, args, kwargs)


def lightly(callee: Any) -> Any:
    """The same callable, but what its own code calls goes through `active.descend`."""
    kind = type(callee)
    if kind is MethodType:
        return MethodType(lightly(callee.__func__), callee.__self__)
    if kind is functools.partial:
        return functools.partial(lightly(callee.func), *callee.args, **callee.keywords)
    if kind is not FunctionType:
        call = inspect.getattr_static(kind, "__call__", None)
        return MethodType(lightly(call), callee) if type(call) is FunctionType else callee
    if not DISABLING.isdisjoint(callee.__dict__):
        return callee
    code = instrumented(callee.__code__, light=True)
    twin = FunctionType(code, callee.__globals__, callee.__name__, callee.__defaults__, callee.__closure__)
    twin.__kwdefaults__, twin.__qualname__ = callee.__kwdefaults__, callee.__qualname__
    return twin
