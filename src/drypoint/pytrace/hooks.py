"""How instrumented code reaches the recording that is under way on its thread."""

import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Operator(NamedTuple):
    function: Callable[..., Any]
    method: str
    reflected: str = ""
    in_place: str = ""


def _arithmetic(name: str, in_place: bool) -> Operator:
    method = f"__{'i' * in_place}{name}__"
    return Operator(getattr(operator, method), f"__{name}__", f"__r{name}__", method * in_place)


# In the order of BINARY_OP's and COMPARE_OP's arguments.
_NAMES = ("add", "and", "floordiv", "lshift", "matmul", "mul", "mod", "or", "pow", "rshift", "sub", "truediv", "xor")
ARITHMETIC = [_arithmetic(name, in_place) for in_place in (False, True) for name in _NAMES]
COMPARISONS = [
    Operator(getattr(operator, name), f"__{name}__", f"__{reflected}__")
    for name, reflected in zip(("lt", "le", "eq", "ne", "gt", "ge"), ("gt", "ge", "eq", "ne", "lt", "le"))
]
UNARY = {name: Operator(getattr(operator, name), f"__{name}__") for name in ("neg", "pos", "invert", "abs", "index")}


class Abandoned(GeneratorExit):
    """Unwinds a recording. No handler of the program's runs, and a generator that it leaves behind closes quietly."""


class _Inert:
    """Outside a recording, instrumented code is only ever being cleaned up, and must change nothing."""

    def __getattr__(self, hook: str) -> Any:
        raise Abandoned


INERT: Any = _Inert()


class _Active(threading.local):
    hooks = INERT
    descend: Callable[[Any], Any] | None = None  # what lightly instrumented code does with each callable


active = _Active()


class Site:
    """A constant of instrumented code. Subscripting it with a tuple of operands calls this thread's hook.

    A subscript is the one way to call out that is the same on every version of Python.
    """

    __slots__ = ("details", "hook")

    def __init__(self, hook: str, *details: Any) -> None:
        self.hook, self.details = hook, details

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        return getattr(active.hooks, self.hook)(*operands, *self.details)


class JoinerSite(Site):
    """A hook of the object that records both sides of branches."""

    __slots__ = ()

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        return getattr(active.hooks.joiner, self.hook)(*operands, *self.details)


class CallSite:
    """The only hook in lightly instrumented code, which runs for real."""

    def __getitem__(self, operands: tuple[Any]) -> Any:
        descend = active.descend
        return descend(operands[0]) if descend else operands[0]
