"""Rules for what shows which object a value is: `id`, and the hash that an object has by default."""

from typing import Any, NoReturn

from drypoint.pytrace import kinds
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.state import user_frame
from drypoint.pytrace.tracer import Tracer, rule

_COPYING = ("deepcopy", "__deepcopy__", "_deepcopy_tuple", "_keep_alive")  # these use an id only within the call
_ARITHMETIC = "add sub mul floordiv truediv mod divmod pow and or xor lshift rshift".split()
_OTHER_USES = "index int float repr format lt le gt ge neg pos invert abs getattr".split()


class _Identity(kinds.Identity):
    """It can be kept, compared for equality and used as a key. Anything else needs the number, and is refused."""

    __slots__ = ("_tracer",)

    def __init__(self, tracer: Tracer, owner: Any) -> None:
        self._tracer, self.owner = tracer, owner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def _refuse(self, *_: Any) -> NoReturn:
        self._tracer.refuse("computing with the id of an object made in the call")


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES):
    setattr(_Identity, f"__{_name}__", _Identity._refuse)


@rule(id)
def identity(t: Tracer, _: Any, value: Any) -> Any:
    t.compare(value)
    if ((frame := user_frame()) and frame.f_code.co_name in _COPYING) or value is None or kinds.is_pinned(value):
        return id(value)
    if id(value) in t.known:
        t.guard_address(id(value))
        return id(value)
    if (found := t.part(value, id)) is MISSING:
        t.set_part(value, id, found := _Identity(t, value))
    return found


rule(object.__repr__)(lambda t, function, value: t.text(function, value))


@rule(object.__hash__)
def hashed(t: Tracer, function: Any, value: Any) -> int:
    """`hash(value)`. An object that has no hash of its own gives one that follows from its address."""
    pending = [value := t.inspected(value)]
    while pending:
        part = pending.pop()
        if issubclass(type(part), tuple | frozenset):
            pending += kinds.container_base(part).__iter__(part)
        elif kinds.native_base(type(part)) not in kinds.SCALARS and not kinds.is_pinned(part):
            t.guard_address(id(part))
    return t.in_c(function, value)
