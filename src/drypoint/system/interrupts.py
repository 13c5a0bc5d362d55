"""Hold Ctrl-C back while torch's modes or LLVM's objects are half set up, or a compiled call is half made."""

import _signal  # type: ignore[import-not-found]  # `signal` takes microseconds to turn its results into enums
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from drypoint.system import forks

T = TypeVar("T")

# Those whose handlers raise, or save the program's state.
_HELD = [getattr(_signal, name) for name in ("SIGINT", "SIGALRM", "SIGTERM") if hasattr(_signal, name)]

_main_thread = threading.main_thread().ident


@forks.in_child
def _after_fork() -> None:
    global _main_thread
    _main_thread = threading.get_ident()
    # A DataLoader's worker handles SIGTERM in C, and setting the handler that it has inherited would undo that.
    _HELD[:] = [number for number in _HELD if number != _signal.SIGTERM]


def is_main_thread() -> bool:
    return threading.get_ident() == _main_thread


@contextlib.contextmanager
def deferred(hurry: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Ctrl-C calls `hurry`, and is raised when the block ends. A second one is raised at once."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or not is_main_thread():
        yield
        return
    pressed = False

    def note(*_: object) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True
        hurry()

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt


class _Hold:
    """While it is in force, it stands in for Python's signal handlers, and runs them when it ends."""

    def __init__(self) -> None:
        self.outer, self.is_open = _thread.hold, False
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}

    def begin(self) -> None:
        _thread.hold = self
        for number in _HELD:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_safe = self.is_open or (frame is not None and frame.f_code is holding.__code__)
        if is_safe or number in self._pending:  # a second one does not wait
            self._pending.pop(number, None)
            self._handlers[number](number, frame)
        else:
            self._pending[number] = frame

    def deliver(self) -> None:
        while self._pending:
            number, frame = self._pending.popitem()
            self._handlers[number](number, frame)

    def end(self) -> None:
        _thread.hold = self.outer
        try:
            self._put_back()
        except BaseException:  # from a handler that is back already
            self._put_back()
            raise
        self.is_open = True
        self.deliver()

    def _put_back(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)


class _Thread(threading.local):
    hold: _Hold | None = None


_thread = _Thread()


def holding(function: Callable[..., T], /, *args: Any) -> T:
    """Call `function` on the main thread, with signals held back until it ends.

    Native code that is called from here directly may still let them through, by asking Python to handle them.
    """
    hold = _Hold()
    try:
        hold.begin()
        return function(*args)
    finally:
        hold.end()


def let_through() -> None:
    """This is a moment at which the call that is under way can be abandoned."""
    if _thread.hold:
        _thread.hold.deliver()


def allowing(function: Callable[..., T], /, *args: Any) -> T:
    """Call `function`, throughout which the call that is under way can be abandoned."""
    if (hold := _thread.hold) is None or hold.is_open:
        return function(*args)
    try:
        hold.is_open = True
        hold.deliver()
        return function(*args)
    finally:
        hold.is_open = False
