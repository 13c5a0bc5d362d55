"""`compile` and `explain`. Neither imports torch until it is called."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

if TYPE_CHECKING:
    from drypoint.jit.report import Report

F = TypeVar("F", bound=Callable[..., Any])


@overload
def compile(f: F, *, fullgraph: bool = False, dynamic: bool | None = None, freeze: bool = False) -> F: ...
@overload
def compile(*, fullgraph: bool = False, dynamic: bool | None = None, freeze: bool = False) -> Callable[[F], F]: ...
def compile(f: Any = None, *, fullgraph: bool = False, dynamic: bool | None = None, freeze: bool = False) -> Any:
    """A stand-in for the module, function or method `f` that gives the same results, from native code.

    The first call is recorded as it runs. A later one runs the recording if all that it read is still the same, and
    is recorded in turn if not. A call that cannot be recorded runs eagerly; `explain` says why.

    Args:
        f: What to compile. Left out, the result is a decorator.
        fullgraph: Raise `CaptureError` for a call that cannot be recorded.
        dynamic: Accepted as in `torch.compile`. Whatever its value, each new set of sizes is recorded.
        freeze: Your promise that parameters and buffers stay as they are, so that they may be packed and folded.
    """
    for name, value in {
        "fullgraph": fullgraph,
        "dynamic": False if dynamic is None else dynamic,
        "freeze": freeze,
    }.items():
        if not isinstance(value, bool):
            raise TypeError(f"drypoint.compile: {name} must be True or False, not {value!r}")
    if f is None:
        return functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, freeze=freeze)
    if os.environ.get("DRYPOINT_DISABLE", "0") not in ("", "0") and callable(f):
        return f
    from drypoint.jit.wrappers import wrap

    return wrap(f, {"fullgraph": fullgraph, "freeze": freeze})


def explain(compiled: Callable[..., Any]) -> "Report":
    """A report on the calls so far of what `compile` returned."""
    from drypoint.jit.report import report
    from drypoint.jit.wrappers import dispatchers

    return report(dispatchers(compiled))
