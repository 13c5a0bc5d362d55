"""The warnings that torch's C++ gives while a call is recorded. Each becomes an effect, as one from Python does.

Some are given only once in a process. To tell those from the others, the recording starts again at each new warning.
One that does not come back is no effect, and is given when the recording is over.
"""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any

from drypoint.capture.symbolic.symbols import Knowledge
from drypoint.capture.tensors.call import CallTracer, OperatorCall
from drypoint.host.calls import warning_in_python
from drypoint.ir import sizes
from drypoint.lowering.assumptions import is_at_most
from drypoint.pytrace.state import user_frame

Heard = dict[tuple[str, type[Warning]], None]  # the text and the category of each, in order
_SPREADS = frozenset(("var", "std", "var_mean", "std_mean"))


class _Listener:
    """Stands for both the pattern and the category in a filter, which takes all the warnings of one thread.

    `catch_warnings` would take those of other threads too, and make Python forget which warnings it has shown.
    """

    def __init__(self) -> None:
        self.heard: Heard = {}
        self._thread, self._text = threading.get_ident(), ""

    def match(self, text: str) -> bool:
        if threading.get_ident() != self._thread:
            return False
        self._text = text
        return True

    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if threading.get_ident() == self._thread and self._text:
            self.heard[self._text, category], self._text = None, ""
        return True


def listen(t: CallTracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Heard]:
    """Make a call with its warnings held back. Gives its result, and the warnings that come each time."""
    if t.exports:  # an exported program has no effects
        return function(*args, **kwargs), {}
    listener, filters = _Listener(), warnings.filters
    entry: Any = ("ignore", listener, listener, None, 0)
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        result = warning_in_python(function, *args, **kwargs)
    finally:
        with contextlib.suppress(ValueError):  # another thread may have reset the filters
            filters.remove(entry)  # type: ignore[attr-defined]
    known = t.symbols.knowledge.warnings
    new = [warning for warning in listener.heard if warning not in known]
    frame = user_frame() if new else None
    place = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")) if frame else ("", 0, "")
    known.update({warning: place if warning in new else None for warning in listener.heard})
    if new:
        t.symbols.restart()
    return result, listener.heard


def repeat(t: CallTracer, heard: Heard) -> None:
    """Have each replay give these warnings."""
    for text, category in heard:
        t.call(warnings.warn, text, category)


def give_single_ones(knowledge: Knowledge) -> None:
    """Give the warnings that came only once, so that the eager call will not give them."""
    for (text, category), place in knowledge.warnings.items():
        if place is not None:
            warnings.warn_explicit(text, category, *place)


def separate_sizes_that_warn(call: OperatorCall) -> None:
    """A variance of too few elements warns, so a recording must not hold both for such sizes and for others."""
    if call.study.name not in _SPREADS or call.tracer.exports or not (shape := call.views[0].shape):
        return
    axes = next((x for x in call.args[1:] if isinstance(x, list | tuple)), None) or range(len(shape))
    correction = call.kwargs.get("correction")
    if not isinstance(correction, int | float):
        correction = next((x for x in call.args[1:] if type(x) is bool), True)  # as `unbiased` says
    count = sizes.product(shape[axis] for axis in axes)
    if is_at_most(count, math.floor(correction)):
        call.tracer.symbols.fix_all(count)
