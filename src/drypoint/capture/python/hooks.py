"""What instrumented code calls. These do just what Python would; a recording puts its own in their place."""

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


def _same(value: Any, *details: Any) -> Any:
    return value


def _nothing(*operands: Any) -> None:
    return None


class Hooks:
    # These do the instruction's work.
    get_attribute: Any = staticmethod(getattr)
    get_item: Any = staticmethod(operator.getitem)
    delete_attribute: Any = staticmethod(delattr)
    delete_item: Any = staticmethod(operator.delitem)
    identical: Any = staticmethod(operator.is_)
    truth: Any = staticmethod(bool)

    def set_attribute(self, value: Any, owner: Any, name: str) -> None:
        setattr(owner, name, value)

    def set_item(self, value: Any, owner: Any, key: Any) -> None:
        owner[key] = value

    def contains(self, item: Any, container: Any) -> bool:
        return item in container

    def unary(self, x: Any, op: Operator) -> Any:
        return op.function(x)

    def binary(self, a: Any, b: Any, op: Operator) -> Any:
        return op.function(a, b)

    def super_attribute(self, function: Any, cls: type, instance: Any, name: str) -> Any:
        return self.get_attribute(function(cls, instance), name)

    def import_name(self, level: int, names: tuple[str, ...] | None, scope: dict[str, Any], name: str) -> Any:
        return __import__(name, scope, None, names or (), level)

    # These give the instruction something that does the same as its operand, but where it can be seen.
    callee: Any = staticmethod(_same)
    iterable: Any = staticmethod(_same)
    elements: Any = staticmethod(_same)
    mapping: Any = staticmethod(_same)
    manager: Any = staticmethod(_same)
    inspected: Any = staticmethod(_same)
    formatted: Any = staticmethod(_same)
    keyed: Any = staticmethod(_same)

    # These only watch.
    read_global: Any = staticmethod(_nothing)
    write_global: Any = staticmethod(_nothing)
    read_cell: Any = staticmethod(_nothing)
    write_cell: Any = staticmethod(_nothing)
    import_from: Any = staticmethod(_nothing)
    refuse: Any = staticmethod(_nothing)


PLAIN = Hooks()


class _Active(threading.local):
    hooks = PLAIN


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
