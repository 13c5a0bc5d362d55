"""Python's rules for attributes, followed step by step, so that each step is guarded and each callback is seen."""

import threading
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NoReturn

from drypoint._errors import Category
from drypoint.pytrace import kinds
from drypoint.pytrace.kinds import C_CALLABLES, UNKNOWNS
from drypoint.pytrace.refusals import category_of
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.state import State

_SLOTS = frozenset((GetSetDescriptorType, MemberDescriptorType, kinds.TupleField))
_METHODS = frozenset((FunctionType, MethodDescriptorType, WrapperDescriptorType))
_local: Any = threading.local


class Attributes(State):
    def callee(self, function: Any) -> Any:
        """Something that does the same as `function`, but where it can be seen."""
        raise NotImplementedError

    def forget_classes(self) -> None:
        """A class is about to change."""
        self.lookups.clear()

    def refuse(self, cause: str, category: Category = Category.UNSUPPORTED, fix: str = "") -> NoReturn:
        raise NotImplementedError

    def fixed(self, unknown: Any) -> Any:
        """The value that a stand-in has in this call. The recording then holds for that value only."""
        raise NotImplementedError

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.callee(function)(*args, **kwargs)

    def special(self, owner: Any, name: str) -> Any:
        """A special method, bound, or MISSING."""
        found = self.lookup(cls := self.class_of(owner), name)
        if type(found) in _METHODS:
            return MethodType(found, owner)
        return found if found is MISSING or found is None else self.bind(found, owner, cls, name)

    def overrides(self, owner: Any, name: str) -> bool:
        """Whether that special method exists and is not C's."""
        found = self.lookup(self.class_of(owner), name)
        return found is not MISSING and found is not None and type(found) not in C_CALLABLES

    def bind(self, found: Any, instance: Any, cls: type, name: str) -> Any:
        """Apply the descriptor protocol to a class's attribute. `instance` is MISSING for access through the class."""
        kind = self.class_of(found)
        if kind is FunctionType:
            return found if instance is MISSING else MethodType(found, instance)
        getter = self.lookup(kind, "__get__")
        if getter is MISSING:
            return found
        if type(getter) not in C_CALLABLES:
            return self.call(getter, found, None if instance is MISSING else instance, cls)
        owner = getter.__objclass__
        if owner is staticmethod:
            return self.field(found, "__func__")
        if owner is classmethod:
            return MethodType(self.field(found, "__func__"), cls)
        if instance is MISSING:
            return getter(found, None, cls)
        if owner is property and self.field(found, "fget") is not None:
            return self.call(found.fget, instance)
        return self.read_slot(instance, found, name) if kind in _SLOTS else getter(found, instance, cls)

    def read_slot(self, instance: Any, descriptor: Any, name: str) -> Any:
        if name == "__class__":
            return self.class_of(instance)
        if name == "__dict__" and issubclass(type(instance), type):
            self.class_namespace(instance, kinds.class_dict(instance))
        elif name == "__dict__":
            return self.namespace(instance)
        elif name in ("__globals__", "__builtins__"):
            return self.scope(descriptor.__get__(instance))
        elif type(instance) is CellType:
            return self.cell(instance)
        elif (value := self.slot(instance, descriptor, name)) is MISSING:
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        else:
            return value
        return descriptor.__get__(instance)

    def _is_data(self, found: Any) -> bool:
        kind = self.class_of(found)
        if found is MISSING or kind is FunctionType or self.lookup(kind, "__get__") is MISSING:
            return False
        return self.lookup(kind, "__set__") is not MISSING or self.lookup(kind, "__delete__") is not MISSING

    def get_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if (found := self.lookups.get((id(kind), name), self)) is not self:
            if (own := self.item(self.namespace(owner), name)) is not MISSING:
                return own
            if found is not MISSING:
                return MethodType(found, owner) if type(found) is FunctionType else self.bind(found, owner, kind, name)
        elif kind in UNKNOWNS:
            cls = self.class_of(owner)
            if name == "__class__":
                return cls
            if type(found := getattr(cls, name)) in _METHODS:
                return MethodType(found, owner)
            owner = self.fixed(owner)
        if found is MISSING and kind is not ModuleType:
            if type(fallback := self.lookup(kind, "__getattr__")) is FunctionType:
                return self.callee(fallback)(owner, name)
        getter = self.lookup(self.class_of(owner), "__getattribute__")
        try:
            return self.find(getter, owner, name) if type(getter) in C_CALLABLES else self.call(getter, owner, name)
        except AttributeError:
            if (fallback := self.special(owner, "__getattr__")) is MISSING:
                raise
        return self.call(fallback, name)

    def find(self, getter: Any, owner: Any, name: str) -> Any:
        """What the C function `getter`, some class's `__getattribute__`, does."""
        base, cls = getter.__objclass__, self.class_of(owner)
        if base is super and name != "__class__":
            instance, start = owner.__self__, owner.__self_class__
            if start and (found := self.lookup(start, name, after=owner.__thisclass__)) is not MISSING:
                return self.bind(found, MISSING if instance is start else instance, start, name)
        elif base not in (type, ModuleType, MethodType, _local, super) and not kinds.has_generic_attributes(base):
            if not kinds.is_pinned(owner):
                self.refuse(f"an attribute of a {cls.__name__}", category_of(cls))
            return getter(owner, name)
        found = self.lookup(cls, name)
        if self._is_data(found):
            return self.bind(found, owner, cls, name)
        if base in (object, ModuleType) and cls is type(owner) and cls.__dictoffset__:
            plain = found is MISSING or type(found) is FunctionType or kinds.is_constant(found)
            if plain and self.lookup(cls, "__getattribute__") is getter and (base is object or cls is base):
                self.lookups[id(cls), name] = found  # a short cut for its other instances
        if base is type:
            self.pin(owner)
            if (own := self.lookup(owner, name)) is not MISSING:
                return self.bind(own, MISSING, owner, name)
        elif (names := self._own(owner, base)) is not MISSING and (own := self.item(names, name)) is not MISSING:
            return own
        if found is not MISSING:
            return self.bind(found, owner, cls, name)
        if base is MethodType:
            return self.get_attribute(owner.__func__, name)
        if base is ModuleType and (fallback := self.item(names, "__getattr__")) is not MISSING:
            return self.call(fallback, name)
        if base is type or base is ModuleType:
            raise AttributeError(f"{cls.__name__} {getattr(owner, '__name__', '?')!r} has no attribute {name!r}")
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")

    def super_attribute(self, function: Any, cls: type, instance: Any, name: str) -> Any:
        return self.get_attribute(function(cls, instance), name)

    def _own(self, owner: Any, base: type) -> Any:
        if base is _local:
            return self.namespace(owner, _local.__getattribute__)
        return self.namespace(owner) if type(owner).__dictoffset__ else MISSING

    def set_attribute(self, value: Any, owner: Any, name: str) -> None:
        self.call(self.special(owner, "__setattr__"), name, value)

    def delete_attribute(self, owner: Any, name: str) -> None:
        self.call(self.special(owner, "__delattr__"), name)

    def change(self, setter: Any, owner: Any, name: str, *value: Any) -> None:
        """What the C function `setter`, some class's `__setattr__` or (with no `value`) `__delattr__`, does."""
        self.note_identity(owner)
        base, found = setter.__objclass__, self.lookup(self.class_of(owner), name)
        method = (
            MISSING if found is MISSING else self.lookup(self.class_of(found), "__set__" if value else "__delete__")
        )
        if base is type:
            self.lookup(owner, name)
            self.forget_classes()
        if method is MISSING:
            names = self.class_namespace(owner, kinds.class_dict(owner)) if base is type else self._own(owner, base)
            if names is MISSING or id(names) not in self.known or (base is type and not kinds.is_mutable_class(owner)):
                return setter(owner, name, *value)
            if value:
                self.overwrite(names, name)
                self.changing(names)[name] = value[0]
            elif self.item(names, name) is MISSING:
                raise AttributeError(name)
            else:
                del self.changing(names)[name]
            self.effect(setter, owner, name, *value)
        elif type(method) not in C_CALLABLES:
            self.call(method, found, owner, *value)
        elif method.__objclass__ is property:
            if (function := self.field(found, "fset" if value else "fdel")) is None:
                raise AttributeError(f"property {name!r} of {type(owner).__name__!r} object cannot be changed")
            self.call(function, owner, *value)
        elif kinds.is_declared_slot(found) and id(owner) in self.known:
            if not value:
                self.read_slot(owner, found, name)
            self.set_part(owner, name, value[0] if value else MISSING)
            self.effect(setter, owner, name, *value)
        else:
            self.write_slot(setter, owner, name, *value)

    def write_slot(self, setter: Any, owner: Any, name: str, *value: Any) -> None:
        """Through a C descriptor."""
        if id(owner) in self.known or name in ("__class__", "__dict__"):
            self.refuse(f"setting {type(owner).__name__}.{name}", category_of(type(owner)))
        setter(owner, name, *value)
