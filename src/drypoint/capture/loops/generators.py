"""A generator that is used up at once runs as a function that fills a list, so that its loops can be rolled."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

from drypoint.capture.loops.sequences import Items
from drypoint.capture.loops.stretches import Stretch
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import internals
from drypoint.pytrace.collecting import collecting, has_handlers
from drypoint.pytrace.state import is_users_file


def mapped(function: Callable[..., Any], rows: Any) -> Iterator[Any]:
    """Python's `map` over the items that `zip` has put in `rows`. It is recorded as the program's own code is."""
    for row in rows:
        yield function(*row)


def is_mapped(value: Any) -> bool:
    return type(value) is GeneratorType and value.gi_code.co_filename == mapped.__code__.co_filename


class _Call(NamedTuple):
    generator: weakref.ref[Any]  # it has no callback, which would run in the midst of the program
    function: FunctionType
    twin: FunctionType
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Generators:
    """Knows how the call's generators were made."""

    def __init__(self, t: TensorTracer) -> None:
        self.t = t
        self._calls: dict[int, _Call] = {}  # by the id of the generator

    def may_roll(self, function: Any) -> bool:
        """Whether `function` makes a generator whose loops are worth a look."""
        if type(function) is not FunctionType or not function.__code__.co_flags & inspect.CO_GENERATOR:
            return False
        return not self.t.symbols.knowledge.static and is_users_file(function.__code__.co_filename, self.t.library)

    def make(self, function: Any, twin: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        generator = twin(*args, **kwargs)
        if function.__code__.co_varnames[:1] != (".0",) or type(args[0]) is Items:  # an expression has its iterator
            self._calls[id(generator)] = _Call(weakref.ref(generator), function, twin, args, kwargs)
        return generator

    def used_up(self, values: Any) -> Any:
        """A list of what `values` yields, if it is such a generator and has not begun. Otherwise `values` itself."""
        if type(values) is not GeneratorType or not (found := self.t.unwatched(self._as_function, values)):
            return values
        function, args, kwargs = found
        is_ours = function.__globals__ is globals()
        try:
            return (self.t.as_program if is_ours else self.t.twin)(function)(*args, **kwargs)
        except StopIteration:
            self.t.refuse("a StopIteration inside a generator")

    def summed(self, values: Any, start: Any) -> Any:
        """As `used_up`, for `sum`, which in eager adds each item before the generator goes on.

        Adding them afterwards is the same only if none can have changed, and no `with` has set a mode around a `yield`.
        """
        if type(values) is not GeneratorType:
            return values
        note = sum, values.gi_code.co_filename, values.gi_code.co_firstlineno
        call = self._calls.get(id(values))
        if not call or note in self.t.notes or self.t.unwatched(has_handlers, call.function.__code__):
            return values
        found = self.used_up(values)
        if found is not values and not self.t.unwatched(lambda: all(map(self._is_unchanged, [start, *found]))):
            self.t.policy.start_again_knowing(note)
        return found

    def _is_unchanged(self, item: Any) -> bool:
        """Whether `item` is surely as it was made. A loop that changes what it has put in a list is not rolled."""
        t = self.t
        if type(item) is Stretch or t.class_of(item) in (bool, int, float, complex):
            return True
        if t.class_of(item) not in t.plain_tensors:
            return False
        return not t.lifted(internals.untransformed(item)).state.storage.epoch

    def _as_function(self, generator: Any) -> tuple[FunctionType, Any, Any] | None:
        call = self._calls.pop(id(generator), None)
        if (
            not call
            or id(call.generator()) != id(generator)
            or inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
        ):
            return None
        _, original, twin, args, kwargs = call
        if (code := collecting(original.__code__)) is None:
            return None
        generator.close()
        function = FunctionType(code, twin.__globals__, twin.__name__, twin.__defaults__, twin.__closure__)
        function.__kwdefaults__ = twin.__kwdefaults__
        return function, args, kwargs
