"""Python's rules for operators, truth, items, iteration and `with`, followed so that special methods are seen."""

import functools
import itertools
import operator
import re
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from drypoint.capture.python import kinds
from drypoint.capture.python.attributes import Attributes
from drypoint.capture.python.hooks import COMPARISONS, Operator
from drypoint.capture.python.kinds import C_CALLABLES, SCALARS, container_base
from drypoint.capture.python.sources import MISSING

# C classes whose instances show nothing to operators and formatting that could change from call to call.
TRANSPARENT: set[type] = {object, types.FunctionType, types.MethodType, functools.partial, re.Match, property}
_SEQUENCES = (list, tuple, str, bytes, deque)
_EQUALS = COMPARISONS[2]


class _Manager:
    def __init__(self, enter: Any, leave: Any) -> None:
        self.enter, self.leave = enter, leave

    def __enter__(self) -> Any:
        return self.enter()

    def __exit__(self, *exception: Any) -> Any:
        return self.leave(*exception)


class Protocols(Attributes):
    def inspected(self, value: Any, identity: bool = True, seen: set[int] | None = None) -> Any:
        """C code may read `value` to any depth, and with `identity`, compare or hash what it finds."""
        kind = type(value)
        if kind in SCALARS:
            return value
        if (base := container_base(value)) is not None:
            self.open(value)
            parts = [*base.__iter__(value), *(dict.values(value) if issubclass(base, dict) else ())]
        elif kind is slice:
            parts = [value.start, value.stop, value.step]
        elif kind is types.MappingProxyType:
            parts = [kinds.behind(value)]
        elif kind in kinds.VIEWS and id(value) not in self.known:
            parts = list(value)
        else:
            base = kinds.native_base(kind)
            fresh = id(value) not in self.known and (hasattr(base, "__next__") or issubclass(base, BaseException))
            if not (fresh or base in TRANSPARENT or base in SCALARS or kind in C_CALLABLES or kinds.is_pinned(value)):
                self.refuse(f"a {kind.__module__}.{kind.__name__}")
            elif base in SCALARS and not kinds.is_pinned(value) and self.first(value, base):
                self.guard("{1}({0}, {2})", self.known[id(value)], operator.is_, value, label="{0} is the same object")
            if identity:
                self.compare(value)
            return value
        seen = set() if seen is None else seen
        if id(value) not in seen:
            seen.add(id(value))
            for part in parts:
                self.inspected(part, identity, seen)
        return value

    def keyed(self, container: Any) -> Any:
        for key in container:
            self.inspected(key)
        return container

    def formatted(self, value: Any) -> Any:
        return self.inspected(value)

    def identical(self, a: Any, b: Any) -> bool:
        if type(a) is type(b):
            self.compare(a)
            self.compare(b)
        return a is b

    def truth(self, value: Any) -> bool:
        if type(value) in SCALARS:
            return bool(value)
        if type(value) in kinds.CONTAINERS:
            self.length(value)
            return bool(value)
        for name in ("__bool__", "__len__"):
            if (method := self.special(value, name)) is not MISSING:
                return bool(self.call(method))
        return True

    def unary(self, x: Any, op: Operator) -> Any:
        if type(x) not in SCALARS and self.overrides(x, op.method):
            return self.call(self.special(x, op.method))
        return op.function(self.inspected(x, identity=False))

    def binary(self, a: Any, b: Any, op: Operator) -> Any:
        if type(a) in SCALARS and type(b) in SCALARS:
            return op.function(a, b)
        attempts = [(a, op.method, b), (b, op.reflected, a)]
        compares = op in COMPARISONS
        if type(a) is type(b) and not compares:
            del attempts[1]
        elif type(a) is not type(b) and type(a) in kinds.mro(type(b)):
            if compares or self.lookup(type(a), op.reflected) is not self.lookup(type(b), op.reflected):
                attempts.reverse()
        elif op.method in ("__add__", "__mul__") and type(a) in _SEQUENCES:  # concatenation comes last
            attempts.reverse()
        if op.in_place and self.lookup(type(a), op.in_place) is not MISSING:
            attempts.insert(0, (a, op.in_place, b))
            if container_base(a):
                return self.call(self.special(a, op.in_place), b)
        if op.method == "__ne__" and not self.overrides(a, "__ne__") and self.overrides(a, "__eq__"):
            return not self.truth(self.binary(a, b, _EQUALS))
        if not any(self.overrides(owner, name) for owner, name, _ in attempts):
            return op.function(self.inspected(a, compares), self.inspected(b, compares))
        for owner, name, other in attempts:
            if (method := self.special(owner, name)) is not MISSING:
                if (result := self.call(method, other)) is not NotImplemented:
                    return result
        if op.method in ("__eq__", "__ne__"):
            return self.identical(a, b) == (op.method == "__eq__")
        raise TypeError(f"unsupported operand types for {op.method}: {type(a).__name__!r} and {type(b).__name__!r}")

    def get_item(self, owner: Any, key: Any) -> Any:
        if type(owner) is dict and type(key) is str:
            self.item(owner, key)
            return owner[key]
        method = self.special(owner, "__getitem__")
        if method is MISSING and issubclass(type(owner), type):
            return self.query(operator.getitem, owner, key)
        return owner[key] if method is MISSING else self.call(method, key)

    def set_item(self, value: Any, owner: Any, key: Any) -> Any:
        method = self.special(owner, "__setitem__")
        return operator.setitem(owner, key, value) if method is MISSING else self.call(method, key, value)

    def delete_item(self, owner: Any, key: Any) -> Any:
        method = self.special(owner, "__delitem__")
        return operator.delitem(owner, key) if method is MISSING else self.call(method, key)

    def contains(self, item: Any, container: Any) -> bool:
        if type(container) is dict and type(item) is str:  # a short cut: Module.__getattr__ does little else
            return self.item(container, item) is not MISSING
        method = self.special(container, "__contains__")
        if method is not MISSING and not (type(container) in (list, tuple) and self.overrides(item, "__eq__")):
            return self.truth(self.call(method, item))
        for other in self.iterable(container):
            if self.identical(item, other) or self.truth(self.binary(other, item, _EQUALS)):
                return True
        return False

    def iterable(self, value: Any) -> Any:
        """`value`, or an iterator over it, that C code can consume unwatched."""
        if type(value) in SCALARS:
            return value
        if self.overrides(value, "__iter__"):
            return self.iterator(self.call(self.special(value, "__iter__")))
        if container_base(value):
            self.open(value)
        elif type(value) is types.MappingProxyType:
            return self.iterable(kinds.behind(value))
        elif self.lookup(type(value), "__iter__") is not MISSING:
            return self.iterator(value)
        elif self.lookup(type(value), "__getitem__") is not MISSING:
            return self._by_index(value)
        return value

    def iterator(self, iterator: Any) -> Any:
        if self.overrides(iterator, "__next__"):
            return self._by_next(iterator)
        if id(iterator) in self.known:
            self.refuse(f"iterating over a {type(iterator).__name__} made before the call")
        return iterator

    def _by_next(self, iterator: Any) -> Iterator[Any]:
        while True:
            try:
                yield self.call(self.special(iterator, "__next__"))
            except StopIteration:
                return

    def _by_index(self, sequence: Any) -> Iterator[Any]:
        for index in itertools.count():
            try:
                yield self.get_item(sequence, index)
            except IndexError:
                return

    def elements(self, value: Any) -> Any:
        """Like `iterable`, for C code that also looks into each element."""
        value = self.iterable(value)
        return map(self.inspected, value) if hasattr(type(value), "__next__") else self.inspected(value)

    def mapping(self, value: Any) -> Any:
        """`value`, or a plain dict, that C code can merge unwatched."""
        if type(value) is dict:
            self.open(value)
            return self.keyed(value)
        try:
            keys = self.get_attribute(value, "keys")
        except AttributeError:
            return value
        return {self.inspected(key): self.get_item(value, key) for key in self.iterable(self.call(keys))}

    def manager(self, value: Any) -> Any:
        enter, leave = self.special(value, "__enter__"), self.special(value, "__exit__")
        return value if enter is MISSING or leave is MISSING else _Manager(self.callee(enter), self.callee(leave))

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
