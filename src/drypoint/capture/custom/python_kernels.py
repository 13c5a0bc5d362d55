"""Find the Python function that `torch.library` has registered as an operator's kernel.

The dispatcher does not give it back. So the operator is called, and stopped as the kernel's frame starts.
"""

import contextlib
import gc
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from drypoint.host import internals
from drypoint.pytrace.tracer import OWN_PREFIXES


@dataclass
class KernelCall:
    """A kernel and the arguments that the dispatcher gives it, with those of a `partial` or a method among them."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def parts(self) -> list[Any]:
        return [self.function, *self.args, *self.kwargs.values()]


class _Stopped(BaseException):
    pass


def stopped_at_kernel(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the C function `run`. Gives a `KernelCall` if that enters a Python kernel, and otherwise its result."""
    caller, outer = sys._getframe(), sys.gettrace()
    entered: list[FrameType] = []

    def stop(frame: FrameType, event: str, _: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        on_the_way = internals.serves_dispatcher(module) or module.startswith(OWN_PREFIXES)
        if frame.f_back is caller and not on_the_way:
            entered.append(frame)
            raise _Stopped

    sys.settrace(stop)
    try:
        return run(*args, **kwargs)
    except _Stopped:
        return _call_in(entered.pop())
    finally:
        sys.settrace(outer)


def _call_in(frame: FrameType) -> KernelCall:
    """The call that started a frame, which has ended before its first instruction."""
    code = frame.f_code
    function = next(x for x in gc.get_referents(frame) if type(x) is FunctionType and x.__code__ is code)
    names, rest, named_rest, values = inspect.getargvalues(frame)
    args = [values[name] for name in names[: code.co_argcount]]
    kwargs = {name: values[name] for name in names[code.co_argcount :]}
    return KernelCall(function, (*args, *values.get(rest or "", ())), kwargs | values.get(named_rest or "", {}))


def bodies(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The Python that computes a custom operator on the CPU, and what is bound to it. Empty for one written in C++."""
    if (definition := internals.definition_of(op)) is not None:
        return [definition]
    if run := internals.python_backend(op):
        with contextlib.suppress(RuntimeError):  # it is one of torch's own functions, which wants real tensors
            if type(found := stopped_at_kernel(run, *args, **kwargs)) is KernelCall:
                return found.parts
    return []
