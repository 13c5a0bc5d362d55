"""The tensors and modules from outside an exported call: their names, and the graph's input for each."""

from __future__ import annotations

import collections
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from drypoint.capture.tensors import subclasses
from drypoint.capture.tensors.memory import view_of
from drypoint.host import internals, opaque
from drypoint.ir import trees
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Input, TensorType, Value
from drypoint.ir.printer import Names
from drypoint.ir.signature import CustomObjArgument, InputKind, InputSpec, TensorArgument
from drypoint.pytrace.contents import cell_contents

_PREFIXES = {
    InputKind.PARAMETER: "p_",
    InputKind.BUFFER: "b_",
    InputKind.CONSTANT_TENSOR: "c_",
    InputKind.CUSTOM_OBJ: "obj_",
}
_COMMON = (type(None), bool, int, float, str, tuple, dict, set, collections.OrderedDict)
OBJECT = TensorType(DType.obj, ())


@dataclass(eq=False)
class StateSlot:
    """`names` are those of one tensor. One that is not `listed` by a module is in the program only if it is read."""

    real: Any
    kind: InputKind
    names: list[str] = field(default_factory=list)
    persistent: bool | None = None
    listed: bool = False
    port: Input | None = None
    wrapper: Any = None  # the outermost tensor subclass that it is an inner tensor of

    def spec(self, written: bool) -> InputSpec:
        assert self.port
        if self.kind is InputKind.CUSTOM_OBJ:
            custom = CustomObjArgument(self.port.value.name, opaque.get_opaque_type_name(type(self.real)))
            return InputSpec(self.kind, custom, self.names[0], aliases=tuple(self.names[1:]))
        promoted = written and self.kind is InputKind.CONSTANT_TENSOR
        kind, persistent = (InputKind.BUFFER, False) if promoted else (self.kind, self.persistent)
        arg, trains = TensorArgument(self.port.value.name), kind is InputKind.PARAMETER and self._is_trained()
        return InputSpec(kind, arg, self.names[0], persistent, tuple(self.names[1:]), trains)

    def _is_trained(self) -> bool:
        return (
            self.real.requires_grad
            if self.wrapper is None
            else self.wrapper.requires_grad and self.real.is_floating_point()
        )


def _reached(function: Any) -> Iterator[tuple[str, Any]]:
    """The objects that a callable which is no module names itself."""
    if isinstance(function, functools.partial):
        yield from (*_reached(function.func), *function.keywords.items(), *(("module", x) for x in function.args))
    elif inspect.isfunction(function := inspect.unwrap(function)):
        code = function.__code__
        yield from zip(code.co_freevars, map(cell_contents, function.__closure__ or ()))
        yield from ((name, function.__globals__.get(name)) for name in code.co_names)
    elif isinstance(owner := getattr(function, "__self__", function), nn.Module):
        yield "self", owner
    elif not inspect.ismodule(owner):
        yield from getattr(owner, "__dict__", {}).items()


class Catalogue:
    def __init__(self, function: Any, names: Names) -> None:
        self.names = names  # of the graph's inputs
        self.entries: dict[int, StateSlot] = {}
        self.paths: dict[int, str] = {}  # of modules
        self.modules: dict[str, nn.Module] = {}
        self.owners: dict[int, str] = {}  # by the id of a dict that holds a module's attributes or buffers
        self._taken: set[str] = set()
        found = [("", function)] if isinstance(function, nn.Module) else _reached(function)
        modules = {id(x): (name, x) for name, x in found if isinstance(x, nn.Module)}
        inner = {id(part) for _, x in modules.values() for part in x.modules() if part is not x} if modules else ()
        roots = [pair for key, pair in modules.items() if key not in inner]
        for name, module in roots:
            self.add_module(module, name if len(roots) > 1 else None)

    def add_module(self, root: nn.Module, label: str | None) -> None:
        prefix = "" if label is None else self.unused(label)
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            self.paths.setdefault(id(module), path)
            self.modules[path] = module
            self._taken.add(path)
            parameters, buffers, transient = internals.module_tables(module)
            self.owners |= dict.fromkeys(map(id, (vars(module), parameters, buffers)), self.paths[id(module)])
            tables = ((InputKind.PARAMETER, parameters), (InputKind.BUFFER, buffers))
            for kind, table in (*tables, (InputKind.CONSTANT_TENSOR, vars(module))):
                for name, real in table.items():
                    if type(real) in _COMMON:
                        continue
                    if isinstance(real, torch.Tensor):
                        persistent = name not in transient if kind is InputKind.BUFFER else None
                        self._list(real, kind, f"{path}.{name}" if path else name, persistent)
                    elif opaque.is_opaque_reference_type(type(real)):
                        self._list(real, InputKind.CUSTOM_OBJ, f"{path}.{name}" if path else name, None)

    def _list(self, real: Any, kind: InputKind, name: str, persistent: bool | None, wrapper: Any = None) -> None:
        if trees.is_wrapper(real) and not subclasses.lacking(type(real)):
            for part in real.__tensor_flatten__()[0]:
                self._list(
                    getattr(real, part), kind, f"{name}.{part}", persistent, real if wrapper is None else wrapper
                )
            return
        entry, listed = self.entries.get(id(real)), kind in (InputKind.PARAMETER, InputKind.BUFFER)
        if entry is None or (listed and not entry.listed and entry.port is None):
            entry = self.entries[id(real)] = StateSlot(real, kind, [], persistent, listed, wrapper=wrapper)
        if entry.listed == listed:
            entry.names.append(name)
            entry.persistent = entry.persistent or persistent
            self._taken.add(name)

    def unused(self, label: str, owner: str = "") -> str:
        """A name like `label`, in the module at `owner`."""
        stem = re.sub(r"\W+", "_", label.removeprefix("self."), flags=re.ASCII).strip("_")[-80:] or "lifted_tensor"
        name = stem = f"{owner}.{stem}" if owner else stem
        number = 0
        while name in self._taken:
            name = f"{stem}_{(number := number + 1)}"
        self._taken.add(name)
        return name

    def entry(self, real: torch.Tensor, label: object, owner: str = "") -> StateSlot:
        if id(real) not in self.entries:
            kind = InputKind.PARAMETER if isinstance(real, nn.Parameter) else InputKind.CONSTANT_TENSOR
            kind = kind if isinstance(real, torch.Tensor) else InputKind.CUSTOM_OBJ
            self.entries[id(real)] = StateSlot(real, kind, [self.unused(str(label), owner)])
        return self.entries[id(real)]

    def port(self, entry: StateSlot) -> Input:
        if entry.port is None and entry.kind is InputKind.CUSTOM_OBJ:
            entry.port = Input(Value(OBJECT, None, self.names.give(entry, _PREFIXES[entry.kind] + entry.names[0])))
        if entry.port is None:
            seen = view_of(entry.real)
            name = self.names.give(entry, _PREFIXES[entry.kind] + entry.names[0])
            own_layout = seen.dense and not entry.real.is_contiguous()
            entry.port = Input(Value(seen.type, None, name), seen.strides if own_layout else None)
        return entry.port
