"""Copy the state that a call can reach, so that it can be compared after the call and then put back.

It owes nothing to the recorder, which is what it is used to check.
"""

import argparse
import collections
import functools
import os
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from drypoint.host import internals
from drypoint.jit.wrappers import original
from drypoint.pytrace.contents import cell_contents, declared_slots, members_of, refill, slot_contents
from drypoint.pytrace.kinds import container_base
from drypoint.pytrace.sources import MISSING

_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
# Instances of the standard library's other classes are left alone: loggers, files, locks and the like.
_PLAIN = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)
_VALUES = (bool, int, float, complex, str, bytes, np.generic, np.ndarray, torch.Tensor, type(None))
_Parts = Iterator[tuple[str, Any]]


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "drypoint" or file.startswith(_LIBRARIES)


def _attributes(value: Any) -> dict[str, Any] | None:
    cls = type(value)
    hidden = cls.__module__.partition(".")[0] in (*sys.stdlib_module_names, "drypoint") and cls not in _PLAIN
    if cls is types.FunctionType or (cls.__dictoffset__ and not hidden and not isinstance(value, type)):
        return object.__getattribute__(value, "__dict__")
    return None


def _slots(value: Any) -> list[Any]:
    return [slot for slot in declared_slots(type(value)) if not _is_library(slot.__objclass__.__module__)]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part)]
    return [*code.co_names, *inner]


def _scopes(function: types.FunctionType) -> list[dict[str, Any]]:
    """Its globals, and those of the user's modules that it names."""
    if _is_library(function.__globals__.get("__name__")):
        return []
    named = [function.__globals__.get(name) for name in _names(function.__code__)]
    modules = [x for x in named if isinstance(x, types.ModuleType) and not _is_library(x.__name__)]
    return [function.__globals__, *map(vars, modules)]


def _parts(path: str, value: Any) -> _Parts:
    cls, base = type(value), container_base(value)
    if base is not None and issubclass(base, dict):
        for at, (key, part) in enumerate(base.items(value)):
            yield f"{path}[{repr(key) if type(key) in (str, int) else f'key {at}'}]", part
    elif base in (list, tuple, collections.deque):
        yield from ((f"{path}[{at}]", part) for at, part in enumerate(base.__iter__(value)))
    elif cls is types.FunctionType:
        yield from zip(value.__code__.co_freevars, value.__closure__ or ())
        yield f"{path}'s defaults", (value.__defaults__, value.__kwdefaults__)
        for scope in _scopes(value):
            yield from ((name, scope[name]) for name in _names(value.__code__) if name in scope)
    elif cls is types.CellType:
        yield path, cell_contents(value)
    elif cls is types.MethodType:
        yield from (("self", value.__self__), (path, value.__func__))
    elif cls is functools.partial:
        yield path, (value.func, value.args, value.keywords)
    elif cls in (staticmethod, classmethod, property):
        yield path, value.fget if cls is property else value.__func__
    elif issubclass(cls, torch.Tensor) and (value.is_leaf or value.retains_grad):
        yield f"{path}.grad", value.grad
    elif issubclass(cls, type) and not _is_library(value.__module__):
        yield from ((f"{value.__name__}.{name}", part) for name, part in vars(value).items())
    yield from ((f"{path}.{name}", part) for name, part in (_attributes(value) or {}).items())
    yield from ((f"{path}.{slot.__name__}", slot_contents(slot, value)) for slot in _slots(value))
    yield from ((owner.__name__, owner) for owner in cls.__mro__[:-1] if not _is_library(owner.__module__))


def walk(roots: dict[str, Any]) -> _Parts:
    """All that can be reached, each object once, by its shortest path."""
    pending, seen = collections.deque(roots.items()), {}
    while pending:
        path, value = pending.popleft()
        value = original(value)
        if isinstance(value, _VALUES) and not isinstance(value, torch.Tensor):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            pending.extend(_parts(path, value))


class Snapshot:
    """Python's, NumPy's and torch's random streams are part of it. Files, iterators and C objects are not."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self.tensors: dict[str, torch.Tensor] = {}
        self._copies: dict[int, torch.Tensor] = {}
        self._undo: list[Callable[[], object]] = []
        self._scopes: set[int] = set()
        for stream in (torch.default_generator, random, np.random):
            self._save_stream(stream)
        for path, value in walk(roots):
            self._save(path, value)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def values(self, roots: dict[str, Any]) -> dict[str, Any]:
        """A copy of each number, string, array and tensor that can be reached. An unchanged tensor is copied once."""
        found: dict[str, Any] = {}
        for path, value in walk(roots):
            if isinstance(value, torch.Tensor):
                copy = self._copies.get(id(value))
                found[path] = copy if copy is not None and _same(value, copy) else _copy(value)
            elif isinstance(value, _VALUES):
                found[path] = value.copy() if isinstance(value, np.ndarray) else value
        return found | {"torch's random state": torch.get_rng_state(), "Python's random state": random.getstate()}

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self._undo.append(functools.partial(function, *args))

    def _save_stream(self, stream: Any) -> None:
        if isinstance(stream, np.random.Generator):
            self._later(setattr, stream.bit_generator, "state", stream.bit_generator.state)
        elif hasattr(stream, "getstate"):
            self._later(stream.setstate, stream.getstate())
        else:
            self._later(stream.set_state, stream.get_state())

    def _save(self, path: str, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            self.tensors[path], self._copies[id(value)] = value, _copy(value)
            grad = value.grad if value.is_leaf else MISSING
            facts = value.data, self._copies[id(value)], grad, value.requires_grad, internals.version(value)
            self._later(_restore_tensor, value, *facts)
        elif issubclass(cls, np.ndarray) and value.flags.writeable:
            self._later(np.copyto, value, value.copy())
        elif cls in (torch.Generator, random.Random, np.random.RandomState, np.random.Generator):
            self._save_stream(value)
        elif cls is types.CellType and cell_contents(value) is not MISSING:
            self._later(setattr, value, "cell_contents", value.cell_contents)
        elif issubclass(cls, type) and not _is_library(value.__module__):
            self._later(_restore_class, value, dict(vars(value)))
        scopes = (
            [scope for scope in _scopes(value) if id(scope) not in self._scopes] if cls is types.FunctionType else []
        )
        self._scopes.update(map(id, scopes))
        for container in (value, _attributes(value), *scopes):
            if container_base(container) not in (None, tuple, frozenset):
                self._later(_restore_container, container, members_of(container))
        for slot in _slots(value):
            self._later(_restore_slot, slot, value, slot_contents(slot, value))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if torch.nn.parameter.is_lazy(tensor) else tensor.detach().clone()


def _same(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    comparable = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    if not comparable or (tensor.dtype, tensor.device, tensor.shape) != (copy.dtype, copy.device, copy.shape):
        return False
    return torch.equal(tensor, copy) or bool(((tensor == copy) | (tensor.isnan() & copy.isnan())).all())


def _restore_tensor(tensor: Any, memory: Any, copy: Any, grad: Any, requires_grad: bool, version: int) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if type(memory) is torch.Tensor and memory.layout is torch.strided and not memory.is_nested:
            tensor.data = memory
        if not _same(tensor, copy):
            for axis in range(memory.dim()) if memory.layout is torch.strided and not memory.is_nested else ():
                if memory.stride(axis) == 0 and memory.shape[axis]:
                    memory, copy = memory.narrow(axis, 0, 1), copy.narrow(axis, 0, 1)
            memory.copy_(copy)
        if grad is not MISSING:
            if not (tensor.is_leaf or internals.is_view(tensor)):
                tensor.detach_()
            if tensor.is_leaf:
                tensor.requires_grad, tensor.grad = requires_grad, grad
        internals.set_version(tensor, version)


def _restore_container(container: Any, old: list[Any]) -> None:
    base, now = container_base(container), members_of(container)
    if len(now) == len(old) and all(a is b for a, b in zip(now, old)):
        return
    if not issubclass(base, dict):
        refill(container, old)
        return
    keys, values = old[: len(old) // 2], old[len(old) // 2 :]
    for key in set(base.__iter__(container)) - set(keys):
        base.__delitem__(container, key)
    if [*base.__iter__(container)] != keys:  # only then, for other threads may be reading these globals
        base.clear(container)
    for key, value in zip(keys, values):
        base.__setitem__(container, key, value)


def _restore_class(cls: type, old: dict[str, Any]) -> None:
    for name in vars(cls).keys() - old.keys():
        type.__delattr__(cls, name)
    for name, value in old.items():
        if vars(cls).get(name, MISSING) is not value:
            type.__setattr__(cls, name, value)


def _restore_slot(slot: Any, owner: Any, old: Any) -> None:
    if old is not MISSING:
        slot.__set__(owner, old)
    elif slot_contents(slot, owner) is not MISSING:
        slot.__delete__(owner)
