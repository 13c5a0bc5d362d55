"""An `Interface` as data that JSON can hold, and back. Reading checks every field, and runs nothing."""

import dataclasses
import enum
import types
import typing
from collections.abc import Callable
from typing import Any

from drypoint.ir import signature, sizes
from drypoint.ir.graph import IRError, require
from drypoint.ir.input_checks import RELATIONS
from drypoint.ir.signature import Argument, Constraint, Foreign, Interface
from drypoint.ir.trees import KINDS, Tree, class_name

_ARGUMENTS = {cls.__name__: cls for cls in Argument.__subclasses__()}
_MAX_DEPTH = 200
_NAMESPACE = {**vars(signature), **vars(sizes)}


def describe(value: Any) -> Foreign:
    return Foreign(class_name(type(value)), repr(value))


def to_data(interface: Interface, foreign: Callable[[Any], Foreign] = describe) -> Any:
    """`foreign` describes each constant that is not a literal, and raises if it cannot be saved."""

    def constant(value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) in (float, bytes):
            return [type(value).__name__, value.hex()]
        if type(value) is tuple:
            return ["tuple", *map(constant, value)]
        return ["foreign", *(value if isinstance(value, Foreign) else foreign(value))]

    def write(item: Any, hint: Any) -> Any:
        if hint is Any:
            return constant(item)
        if isinstance(item, sizes.Sym):
            return [[coefficient, *(write(atom, None) for atom in atoms)] for atoms, coefficient in item.terms]
        if isinstance(item, enum.Enum):
            return item.name
        if fields := _fields(type(item)):
            data = {name: write(getattr(item, name), inner) for name, inner in fields.items()}
            return {"is": type(item).__name__, **data} if isinstance(item, Argument) else data
        if isinstance(item, tuple | list):
            return [write(part, typing.get_args(hint)[0]) for part in item]
        return item

    return write(interface, Interface)


def from_data(data: Any, revive: Callable[[Foreign], Any] = lambda value: value) -> Interface:
    """`revive` turns what `to_data`'s `foreign` gave into the constant again. Raises `IRError`."""

    def constant(item: Any, depth: int) -> Any:
        require(depth < _MAX_DEPTH, "nested too deeply")
        match item:
            case None | int() | str():
                return item
            case ["float", str(text)]:
                return float.fromhex(text)
            case ["bytes", str(text)]:
                return bytes.fromhex(text)
            case ["tuple", *parts]:
                return tuple(constant(part, depth + 1) for part in parts)
            case ["foreign", str(name), str(text)]:
                return revive(Foreign(name, text))
        raise IRError("a constant is malformed")

    def size(terms: Any, depth: int) -> sizes.Sym:
        def atom(item: Any) -> Any:
            return read(item, sizes.Function if "left" in item else sizes.Symbol, depth + 1)

        require(terms and terms[0][1:], "a size has no symbol")
        return sizes.Sym(tuple((tuple(map(atom, atoms)), read(factor, int, depth)) for factor, *atoms in terms))

    def read(item: Any, hint: Any, depth: int) -> Any:
        require(depth < _MAX_DEPTH, "nested too deeply")
        origin, inner = typing.get_origin(hint), typing.get_args(hint)
        if hint is Any:
            return constant(item, depth)
        if origin is types.UnionType:
            return item if type(item) in inner else read(item, inner[-1 if sizes.Sym in inner else 0], depth)
        if hint is sizes.Sym:
            return size(item, depth)
        if origin in (tuple, list):
            return origin(read(part, inner[0], depth + 1) for part in read(item, list, depth))
        if issubclass(hint, enum.Enum):
            return hint[item]
        cls = _ARGUMENTS[item["is"]] if hint is Argument else hint
        if fields := _fields(cls):
            return _checked(cls(**{name: read(item[name], part, depth + 1) for name, part in fields.items()}))
        require(type(item) is hint, f"expected {hint.__name__}, not {type(item).__name__}")
        return item

    try:
        return read(data, Interface, 0)
    except (IRError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise IRError(f"the signature is malformed: {error}") from None


_FIELDS: dict[type, dict[str, Any]] = {}


def _fields(cls: type) -> dict[str, Any]:
    if cls not in _FIELDS:
        names = getattr(cls, "_fields", ())
        if dataclasses.is_dataclass(cls):
            names = [field.name for field in dataclasses.fields(cls) if field.compare]
        hints = typing.get_type_hints(cls, localns=_NAMESPACE) if names else {}
        _FIELDS[cls] = {name: hints[name] for name in names}
    return _FIELDS[cls]


def _checked(item: Any) -> Any:
    if isinstance(item, Tree):
        count, names = len(item.children) - len(item.attributes), (*item.keys, *item.attributes)
        keys = {"leaf": (), "dict": (count,), "tuple": (0, count), "list": (0,), "object": (0,) * (not count)}
        fits = item == Tree() or (item.kind in KINDS and count >= 0 and len(item.keys) in keys[item.kind])
        textual = all(isinstance(key, str) for key in item.keys) or (item.kind == "dict" and not item.mirrored)
        require(fits and textual and len(set(names)) == len(names), "a structure is inconsistent")
    require(not isinstance(item, Constraint) or item.relation in RELATIONS, "an unknown relation")
    require(not isinstance(item, sizes.Function) or item.name in sizes.FUNCTIONS, "an unknown function")
    return item
