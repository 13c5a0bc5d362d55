"""`compile` and its companions. None imports torch until it is called."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from drypoint import _publish
from drypoint.system import collector, forks

if TYPE_CHECKING:
    import torch

    from drypoint.jit.explain.check import Comparison
    from drypoint.jit.explain.report import Report

F = TypeVar("F", bound=Callable[..., Any])
_noticed: set[str] = set()  # what has been warned of


class _Settings(TypedDict, total=False):
    fullgraph: bool
    dynamic: bool | None
    freeze: bool
    precision: str | Mapping[str, str | None] | None
    disable: bool
    mode: str | None
    backend: object
    options: object


def _turned_off() -> bool:
    return os.environ.get("DRYPOINT_DISABLE", "0") not in ("", "0")


@overload
def compile(f: F, **settings: Unpack[_Settings]) -> F: ...
@overload
def compile(**settings: Unpack[_Settings]) -> Callable[[F], F]: ...
def compile(
    f: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    freeze: bool = False,
    precision: str | Mapping[str, str | None] | None = None,
    disable: bool = False,
    mode: str | None = None,
    backend: object = None,
    options: object = None,
) -> Any:
    """A stand-in for the module, function or method `f` that gives the same results, from native code.

    The first call is recorded, and runs eagerly. A later one runs the recording if all that it read is still the same,
    and is recorded in turn if not. Code that cannot be recorded runs in Python, and what it calls is compiled.

    Args:
        f: What to compile. Left out, the result is a decorator.
        fullgraph: Raise `CaptureError` for a call that cannot be recorded whole.
        dynamic: When sizes become symbolic: once they have changed (None), at once (True), or never (False).
        freeze: Your promise that parameters and buffers stay as they are, so that they may be packed and folded.
        precision: "int16", "int8" or "int4", for inference with quantised weights; or a dict of those by the paths of
            modules, in which "" is the whole model and None is float. It implies `freeze`.
        disable: Give `f` back as it is.
        mode, backend, options: Accepted as in `torch.compile`. They have no effect.
    """
    flags = {"fullgraph": fullgraph, "dynamic": dynamic, "freeze": freeze, "disable": disable}
    for name, value in flags.items():
        if not isinstance(value, bool) and (name, value) != ("dynamic", None):
            raise TypeError(f"drypoint.compile: {name} must be True or False, not {value!r}")
    if any(value is not None for value in (mode, backend, options)) and "options" not in _noticed:
        _noticed.add("options")
        warnings.warn("drypoint: mode, backend and options are torch.compile's, and have no effect here", stacklevel=2)
    if f is None:
        return functools.partial(compile, precision=precision, **flags)
    if (disable or _turned_off()) and callable(f):
        return f
    try:
        with forks.excluded, collector.paused():
            from drypoint.capture.recording import Options
            from drypoint.execution.precision import parse_precision
            from drypoint.jit.wrappers import wrap
    except Exception as error:  # a torch that has moved a private name, or no LLVM
        if "torch" not in sys.modules or not callable(f):
            raise
        if "start" not in _noticed:
            _noticed.add("start")
            warnings.warn(f"drypoint: running eagerly, because it cannot start here: {error}", RuntimeWarning, 2)
        return f
    _publish()
    chosen = parse_precision(precision, f)
    return wrap(f, Options(fullgraph, dynamic, freeze or bool(chosen), chosen))


@overload
def disable(f: F, recursive: bool = True, *, reason: str | None = None) -> F: ...
@overload
def disable(*, recursive: bool = True, reason: str | None = None) -> Callable[[F], F]: ...
def disable(f: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Keep a function, a module or a class's `forward` out of compiled callers: it always runs in Python.

    Args:
        f: What to exclude. Left out, the result is a decorator.
        recursive: Whether all that it calls is excluded too.
        reason: For the reader of your code.
    """
    if f is None:
        return functools.partial(disable, recursive=recursive, reason=reason)
    if not callable(f):
        raise TypeError(f"drypoint.disable takes a function, a module or a class, not a {type(f).__name__}")
    if hasattr(f, "forward"):
        f.forward = disable(f.forward, recursive)
        return f

    @functools.wraps(f)
    def excluded(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs)

    vars(excluded)["_drypoint_disable"] = recursive
    return excluded


def mark_static_address(t: "torch.Tensor", guard: bool = True) -> None:
    """Promise that the memory of `t` stays where it is from call to call. Mark it before its first compiled call.

    A CUDA graph then reads it in place, and never through a copy. Native code reads every tensor in place anyway.

    Args:
        t: The tensor.
        guard: Whether a move leads to a new recording. If not, the recording is only bound to the new address.
    """
    import torch

    from drypoint.host.internals import STATIC_MARK

    if not isinstance(t, torch.Tensor):
        raise TypeError(f"drypoint.mark_static_address takes a tensor, not a {type(t).__name__}")
    setattr(t, STATIC_MARK, "guarded" if guard else "unguarded")


def reset() -> None:
    """Forget every recording, and free its code. Compiled callables start afresh at their next call."""
    if dispatcher := sys.modules.get("drypoint.jit.dispatcher"):
        dispatcher.reset()


def explain(compiled: Callable[..., Any]) -> "Report":
    """A report on the calls so far of what `compile` returned."""
    from drypoint.jit.explain.report import report

    if "start" in _noticed:
        return report("Drypoint cannot start here", [])
    from drypoint.jit.wrappers import dispatchers, original

    if _turned_off() and original(compiled) is compiled:
        return report("DRYPOINT_DISABLE is set", [])
    found = dispatchers(compiled)
    return report(found[0].name, found)


def check(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Comparison":
    """Compare `f(*args, **kwargs)` compiled with the same call in eager, and put back all that the calls change.

    Results, gradients and the state that the call leaves are compared. The answer is true if they agree. If not, it
    names the first operator and source line that diverge, and is also given as a warning. `f` may be compiled already.

    A keyword `precision` is as for `compile`, unless `f` has a parameter of that name. With a precision, the answer has
    the relative error, judged by that precision's tolerance, and the `layers` that add most to it.
    """
    from drypoint.jit.explain.check import compare

    if not callable(f):
        raise TypeError(f"drypoint.check takes a module, a function or a method, not a {type(f).__name__}")
    comparison = compare(f, args, kwargs)
    if not comparison:
        warnings.warn(f"drypoint: {comparison}", RuntimeWarning, stacklevel=2)
    return comparison
