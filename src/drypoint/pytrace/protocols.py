"""Python's rules for operators, truth, items, iteration and `with`, followed so that special methods are seen."""

import contextlib
import functools
import itertools
import operator
import re
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from drypoint._errors import Category
from drypoint.pytrace import kinds
from drypoint.pytrace.attributes import Attributes
from drypoint.pytrace.contents import members_of
from drypoint.pytrace.hooks import COMPARISONS, Operator
from drypoint.pytrace.kinds import C_CALLABLES, SCALARS, UNKNOWNS, container_base
from drypoint.pytrace.refusals import category_of
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.state import Sum

# C classes whose instances show nothing to operators and formatting that could change from call to call.
TRANSPARENT: set[type] = {object, types.FunctionType, types.MethodType, functools.partial, re.Match, property}
TRANSPARENT |= {operator.attrgetter, operator.itemgetter}
# Classes whose instances C code may read through what the function gives for them. Their special methods have rules.
READERS: dict[type, Callable[[Any, Any], Any]] = {}
_SIGNS = {"__add__": "+", "__sub__": "-"}
_SEQUENCES = (list, tuple, str, bytes, deque)
_MATCH_THEMSELVES = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)
_FEW = 32
_EQUALS = COMPARISONS[2]


class _Manager:
    """Stands for a context manager. It calls `count` with 1 as its block opens, and with -1 as that closes."""

    def __init__(self, enter: Any, leave: Any, count: Callable[[int], None]) -> None:
        self.enter, self.leave, self.count = enter, leave, count

    def __enter__(self) -> Any:
        entered = self.enter()
        self.count(1)
        return entered

    def __exit__(self, *exception: Any) -> Any:
        self.count(-1)
        return self.leave(*exception)


class Protocols(Attributes):
    open_managers = 0  # how many `with` blocks the program is inside, of those that may act on an exception

    def compute(self, function: Any, *args: Any) -> Any:
        """A pure function of plain values, some of which are stand-ins."""
        return function(*self.inspected(args))

    def in_c(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call C code with the program's objects. It might call back."""
        return function(*args, **kwargs)

    def as_number(self, value: Any) -> Any:
        """The number, or the stand-in, that C code would convert `value` to. Otherwise `value` itself."""
        return value

    def is_late(self, value: Any) -> bool:
        """Whether what `value` looks like as text is known only at run time."""
        return type(value) in UNKNOWNS

    def snapshot(self, value: Any) -> Any:
        """A copy of nested containers of plain values and stand-ins, to be made into text when the call is replayed."""
        if type(value) in SCALARS or type(value) in UNKNOWNS or kinds.is_pinned(value):
            return value
        if type(value) not in (*kinds.CONTAINERS, *kinds.TUPLES):
            self.refuse(f"a {self.class_of(value).__name__} in deferred text")
        return self.mapped(value, self.snapshot, copy=True)

    def text(self, function: Any, *args: Any) -> Any:
        """`function(*args)`, a string that describes its arguments."""
        return self.in_c(function, *self.inspected(args))

    def inspected(self, value: Any, identity: bool = True, seen: frozenset[int] = frozenset()) -> Any:
        """What to give C code that may read `value` to any depth, and with `identity`, compare or hash its parts."""
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind in UNKNOWNS:
            return self.fixed(value)
        if kind in READERS:
            return READERS[kind](self, value)
        if kind is types.MappingProxyType:
            return self.inspected(kinds.behind(value), identity, seen)
        if container_base(value) or kind is slice or (kind in kinds.VIEWS and id(value) not in self.known):
            inside = seen | {id(value)}
            return value if id(value) in seen else self.mapped(value, lambda x: self.inspected(x, identity, inside))
        base = kinds.native_base(kind)
        fresh = id(value) not in self.known and (hasattr(base, "__next__") or issubclass(base, BaseException))
        if not (fresh or base in TRANSPARENT or base in SCALARS or kind in C_CALLABLES or kinds.is_pinned(value)):
            self.refuse(f"a {kind.__module__}.{kind.__name__}", category_of(kind))
        if base in SCALARS and not kinds.is_pinned(value) and self.first(value, base):
            self.guard("{1}({0}, {2})", self.known[id(value)], operator.is_, value, label="{0} is the same object")
        if identity:
            self.compare(value)
        return value

    def mapped(self, container: Any, change: Callable[[Any], Any], copy: bool = False) -> Any:
        """The container as it is now, with `change` applied to its parts. It is itself, if that is all the same."""
        kind, base = type(container), container_base(container)
        if base is None:
            old = [container.start, container.stop, container.step] if kind is slice else list(container)
        else:
            old = members_of(self.open(container))
        new = [change(part) for part in old]
        if not (copy or id(container) in self.dirty) and all(map(operator.is_, old, new)):
            return container
        if base is tuple:
            return tuple.__new__(kind, new) if kinds.is_mutable_class(kind) else kind(new)
        if kind is slice:
            return slice(*new)
        if kind is not base:
            self.refuse(f"reading a {kind.__name__} that has changed, or that holds a run-time value, from C code")
        return kind(zip(new, new[len(new) // 2 :])) if issubclass(kind, dict) else kind(new)

    def keyed(self, container: Any) -> Any:
        """A new dict or set, whose keys are hashed."""
        for key in container:
            if self.inspected(key) is not key:
                self.refuse("a key that is known only at run time")
        return container

    def new_dict(self, *keys_and_values: Any) -> dict[Any, Any]:
        return dict(zip(map(self.inspected, keys_and_values[::2]), keys_and_values[1::2]))

    def new_set(self, *items: Any) -> set[Any]:
        return set(map(self.inspected, items))

    def formatted(self, value: Any, spec: Any, conversion: Any) -> Any:
        return self.call(format, self.call(conversion, value) if conversion else value, spec)

    def joined(self, *parts: Any) -> Any:
        return self.text("".join, parts)

    def identical(self, a: Any, b: Any) -> bool:
        if type(a) is type(b):
            self.compare(a)
            self.compare(b)
        return a is b

    def truth(self, value: Any) -> bool:
        if type(value) in SCALARS:
            return bool(value)
        if type(value) in UNKNOWNS:
            return self.compute(bool, value)
        if type(value) in kinds.CONTAINERS:
            return not self.is_empty(value)
        for name in ("__bool__", "__len__"):
            if (method := self.special(value, name)) is not MISSING:
                return self.truth(self.call(method))
        return True

    def unary(self, x: Any, op: Operator) -> Any:
        if type(x) in UNKNOWNS:
            return self.compute(op.function, x)
        if type(x) not in SCALARS and self.handles(x, op.method):
            return self.call(self.special(x, op.method))
        return op.function(self.inspected(x, identity=False))

    def handles(self, owner: Any, name: str) -> bool:
        """Whether an operator on `owner` must be a call of that special method, to be seen."""
        return self.overrides(owner, name) or (type(owner) in READERS and self.lookup(type(owner), name) is not MISSING)

    def _noting_sums(self, a: Any, b: Any, op: Operator, result: Any) -> Any:
        if op.method in _SIGNS:
            self.last_sum = Sum(a, _SIGNS[op.method], b, result)
        return result

    def binary(self, a: Any, b: Any, op: Operator) -> Any:
        if type(a) in SCALARS and type(b) in SCALARS:
            return self._noting_sums(a, b, op, op.function(a, b))
        first, second = self.class_of(a), self.class_of(b)
        if first is str and op.method == "__mod__":
            return self.text(operator.mod, a, b)
        if first in SCALARS and second in SCALARS:
            return self._noting_sums(a, b, op, self.compute(getattr(operator, op.method), a, b))
        attempts = [(a, op.method, b), (b, op.reflected, a)]
        compares = op in COMPARISONS
        if first is second and not compares:
            del attempts[1]
        elif first is not second and first in kinds.mro(second):
            if compares or self.lookup(first, op.reflected) is not self.lookup(second, op.reflected):
                attempts.reverse()
        elif op.method in ("__add__", "__mul__") and first in _SEQUENCES:  # concatenation comes last
            attempts.reverse()
        if op.in_place and self.lookup(first, op.in_place) is not MISSING:
            attempts.insert(0, (a, op.in_place, b))
            if container_base(a):
                return self.call(self.special(a, op.in_place), b)
        if op.method == "__ne__" and not self.handles(a, "__ne__") and self.overrides(a, "__eq__"):
            return not self.truth(self.binary(a, b, _EQUALS))
        if not any(self.handles(owner, name) for owner, name, _ in attempts):
            return self._built_in(a, b, op)
        for owner, name, other in attempts:
            if type(owner) in UNKNOWNS and self.class_of(owner) is not str and not isinstance(other, int | float):
                continue  # a number would decline, whatever its value
            if (method := self.special(owner, name)) is not MISSING:
                if (result := self.call(method, other)) is not NotImplemented:
                    return result
        if op.method in ("__eq__", "__ne__"):
            return self.identical(a, b) == (op.method == "__eq__")
        raise TypeError(f"unsupported operand types for {op.method}: {first.__name__!r} and {second.__name__!r}")

    def _built_in(self, a: Any, b: Any, op: Operator) -> Any:
        """Sequences are joined and compared without asking for the values of the stand-ins in them."""
        bases = {container_base(a), container_base(b)}
        for owner, other, name in ((a, b, op.method), (b, a, op.reflected)):
            if id(owner) in self.partial:
                return self.partial[id(owner)].call(name, (other,), {})
        if op.method in ("__add__", "__mul__") and bases & {list, tuple}:
            return op.function(*[self.open(x) if container_base(x) else self.inspected(x) for x in (a, b)])
        if op.method in ("__eq__", "__ne__") and bases in ({list}, {tuple}):
            left, right = (members_of(self.open(x)) for x in (a, b))
            return (len(left) == len(right) and all(map(self._matches, left, right))) == (op.method == "__eq__")
        return self.in_c(op.function, self.inspected(a, op in COMPARISONS), self.inspected(b, op in COMPARISONS))

    def _matches(self, a: Any, b: Any) -> bool:
        return self.identical(a, b) or self.truth(self.binary(a, b, _EQUALS))

    def get_item(self, owner: Any, key: Any) -> Any:
        if type(owner) is dict and type(key) is str:
            if (value := self.item(owner, key)) is MISSING:
                raise KeyError(key)
            return value
        method = self.special(owner, "__getitem__")
        if method is MISSING and issubclass(type(owner), type):
            if kinds.class_dict(owner).get("__module__") == "collections.abc":  # an annotation, which may hold a list
                return self.unwatched(operator.getitem, owner, self.inspected(key, identity=False))
            return self.query(operator.getitem, owner, key)
        return owner[key] if method is MISSING else self.call(method, key)

    def set_item(self, value: Any, owner: Any, key: Any) -> Any:
        if self.observer is not None and self.observer.skips_item(owner, key):
            return None
        method = self.special(owner, "__setitem__")
        return operator.setitem(owner, key, value) if method is MISSING else self.call(method, key, value)

    def delete_item(self, owner: Any, key: Any) -> Any:
        method = self.special(owner, "__delitem__")
        return operator.delitem(owner, key) if method is MISSING else self.call(method, key)

    def contains(self, item: Any, container: Any) -> bool:
        if type(container) is dict and type(item) is str:  # a short cut: Module.__getattr__ does little else
            return self.item(container, item) is not MISSING
        if type(container) is range and self.is_early(item):
            return self.derived(operator.contains, container, item)
        method = self.special(container, "__contains__")
        one_by_one = type(container) in (list, *kinds.TUPLES) or self.is_among_few(item, container)
        if method is not MISSING and not one_by_one:
            return self.truth(self.call(method, item))
        return any(self._matches(other, item) for other in self.iterable(container))

    def is_among_few(self, item: Any, container: Any) -> bool:
        """Whether `item` is a counter, which hashing would fix, and is better compared with each of some integers."""
        if type(item) not in UNKNOWNS or self.class_of(item) is not int or not isinstance(container, dict | set):
            return False
        if any(self.overrides(container, name) for name in ("__contains__", "__iter__")):
            return False
        keys = container_base(container).__iter__(self.now(container))
        return [type(key) is int for key in itertools.islice(keys, _FEW)].count(True) == len(self.now(container))

    def iterable(self, value: Any) -> Any:
        """`value`, or an iterator over it, that C code can consume unwatched."""
        if type(value) in SCALARS:
            return value
        if type(value) in UNKNOWNS:
            return self.fixed(value)
        if type(value) in READERS:
            return self.inspected(value)
        if self.overrides(value, "__iter__") and not issubclass(type(value), kinds.Transient):
            return self.iterator(self.call(self.special(value, "__iter__")))
        if container_base(value):
            return self.open(value)
        if type(value) is types.MappingProxyType:
            return self.iterable(kinds.behind(value))
        if self.lookup(type(value), "__iter__") is not MISSING:
            return self.iterator(value)
        if self.lookup(type(value), "__getitem__") is not MISSING:
            return self._by_index(value)
        return value

    def spread(self, function: Any, values: Any) -> Any:
        """As `iterable`, for `function(*values)`."""
        return self.iterable(values)

    def iterator(self, iterator: Any) -> Any:
        if self.overrides(iterator, "__next__") and not issubclass(type(iterator), kinds.Transient):
            return self._by_next(iterator)
        if id(iterator) in self.known:
            if self.observer is not None:
                self.observer.note_iteration(iterator)
            self.refuse(f"iterating over a {type(iterator).__name__} made before the call", Category.ITERATOR)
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
            return self.keyed(self.open(value))
        try:
            keys = self.get_attribute(value, "keys")
        except AttributeError:
            return value
        return {self.inspected(key): self.get_item(value, key) for key in self.iterable(self.call(keys))}

    def match_class(self, subject: Any, cls: Any, names: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
        if not self.call(isinstance, subject, cls):
            return None
        fields = self.call(getattr, cls, "__match_args__", None) if positional else ()
        itself = fields is None and positional == 1 and issubclass(cls, _MATCH_THEMSELVES)
        names = (*(fields or ())[:positional], *names)
        if (not itself and len(fields or ()) < positional) or len(set(names)) < len(names):
            self.refuse("a pattern that does not fit its class")
        try:
            return (*[subject] * itself, *[self.get_attribute(subject, name) for name in names])
        except AttributeError:
            return None

    def manager(self, value: Any) -> Any:
        enter, leave = self.special(value, "__enter__"), self.special(value, "__exit__")
        if enter is MISSING or leave is MISSING:
            return value
        weight = int(self.unwatched(self._may_act_on_errors, value, leave))

        def count(step: int) -> None:
            self.open_managers += step * weight

        return _Manager(self.callee(enter), self.callee(leave), count)

    def _may_act_on_errors(self, manager: Any, leave: Any) -> bool:
        """Whether it may swallow an exception, or clean up after one. The library's managers only switch modes."""
        if type(manager) is contextlib._GeneratorContextManager:
            code = getattr(manager.gen, "gi_code", None)
        else:
            code = getattr(leave, "__code__", None) if type(leave) is types.MethodType else None
        is_inert = type(manager) is contextlib.nullcontext or code is None
        return not (is_inert or code.co_filename.startswith(self.library))  # type: ignore[union-attr]

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
