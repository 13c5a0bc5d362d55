"""Opaque types: classes whose instances a graph passes to operators whole."""

import ast
import dataclasses
import enum
import functools
import sys
import weakref
from typing import Any, Literal

import torch

from drypoint.host import internals
from drypoint.ir.value_objects import dotted_name, rebuilt
from drypoint.pytrace.kinds import CONTAINERS, mro, native_base

REFERENCE, VALUE = "reference", "value"
_LITERALS = (type(None), bool, int, float, str, bytes)
_OF_TORCH = (torch.dtype, torch.layout, torch.memory_format)

_kinds: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_by_name: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_enums: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # those that texts have named


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register_opaque_type(cls: type, typ: Literal["reference", "value"] = "reference") -> None:
    """Let instances of `cls`, and of its subclasses, be arguments of custom operators inside a graph.

    Args:
        cls: A class of your own. It is known by its qualified name, and is not kept alive.
        typ: `"reference"` for mutable state, which a graph passes on and never looks into. `"value"` for a constant,
            which a graph is specialised on. That needs `__eq__`, `__hash__` and `__fx_repr__`, all of which a frozen
            dataclass of plain values may leave out.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_opaque_type takes a class, not a {type(cls).__name__}")
    name = cls.__qualname__
    if cls.__module__ == "builtins":
        raise ValueError(f"the built-in type {name} cannot be opaque: wrap it in a class of your own")
    if issubclass(cls, torch.Tensor):
        raise ValueError(f"{name} is a tensor type, which cannot be opaque: graphs take tensors as they are")
    if issubclass(cls, CONTAINERS) or internals.is_pytree_node(cls):
        raise ValueError(f"{name} is a pytree container, which is taken apart, so it cannot be opaque")
    if typ not in (REFERENCE, VALUE):
        raise ValueError(f"typ must be 'reference' or 'value', not {typ!r}")
    if typ == VALUE and not issubclass(cls, enum.Enum):
        _require_value_methods(cls)
    _kinds[cls], _by_name[qualified_name(cls)] = typ, cls
    internals.allow_in_schemas(qualified_name(cls))


def _require_value_methods(cls: Any) -> None:
    lead = f"the value type {cls.__qualname__} needs"
    if cls.__eq__ is object.__eq__:
        raise TypeError(f"{lead} an __eq__ of its own, by which a graph is guarded")
    if cls.__hash__ in (None, object.__hash__):
        raise TypeError(f"{lead} a __hash__ of its own, which is the same for equal objects")
    if not (hasattr(cls, "__fx_repr__") or _is_frozen_dataclass(cls)):
        raise TypeError(f"{lead} __fx_repr__, which gives its source text and a dict from the names in that to types")


def _is_frozen_dataclass(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls) and getattr(cls, "__dataclass_params__").frozen  # noqa: B009


def _registration(cls: type | str) -> tuple[type, str] | None:
    """The class that was registered, here or with torch, and as what."""
    theirs = internals.opaque_types()
    if isinstance(cls, str):
        named = [_by_name[cls]] if cls in _by_name else [each for each in theirs if qualified_name(each) == cls]
        return _registration(named[-1]) if named else None
    for base in mro(cls) if isinstance(cls, type) else ():
        if type(base).__hash__ is not None and (kind := _kinds.get(base) or internals.opaque_kind(base)):
            return base, kind
    return None


def kind_of(cls: type | str) -> str:
    """`REFERENCE`, `VALUE`, or nothing."""
    return found[1] if (found := _registration(cls)) else ""


def is_opaque_type(cls: type | str) -> bool:
    """Whether a class, or the one with this qualified name, is registered as opaque, here or with torch."""
    return bool(kind_of(cls))


def is_opaque_value_type(cls: type | str) -> bool:
    """As `is_opaque_type`, for those with `typ="value"`."""
    return kind_of(cls) == VALUE


def is_opaque_reference_type(cls: type | str) -> bool:
    """As `is_opaque_type`, for those with `typ="reference"`."""
    return kind_of(cls) == REFERENCE


def get_opaque_type_name(cls: type) -> str:
    """The qualified name that `cls`, or the base that it is opaque through, is registered under."""
    if (found := _registration(cls)) is None:
        raise ValueError(f"{getattr(cls, '__qualname__', cls)} is not registered: call drypoint.register_opaque_type")
    return qualified_name(found[0])


# Value objects as text


def source_of(value: Any) -> tuple[ast.expr, dict[str, type]]:
    """What the object's `__fx_repr__` gives, checked."""
    found, lead = value.__fx_repr__(), f"{type(value).__qualname__}.__fx_repr__ must return"
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise TypeError(f"{lead} a pair of a source string and a dict from names to types, not {found!r}")
    text, names = found
    if not isinstance(text, str):
        raise TypeError(f"{lead} a string as its first item, not a {type(text).__name__}")
    if not isinstance(names, dict):
        raise TypeError(f"{lead} a dict as its second item, not a {type(names).__name__}")
    if not all(isinstance(name, str) and (isinstance(cls, type) or cls is torch) for name, cls in names.items()):
        raise TypeError(f"{lead} a dict from names to types, not {names!r}")
    try:
        return ast.parse(text.strip(), mode="eval").body, names
    except SyntaxError:
        raise TypeError(f"{lead} the source of an expression, not {text!r}") from None


def _name_in_text(cls: Any) -> str:
    if cls is torch:
        return "torch"
    name = dotted_name(qualified_name(cls))
    if issubclass(cls, enum.Enum):
        _enums[name] = cls
    elif kind_of(cls) == VALUE:
        _by_name[qualified_name(cls)] = cls  # it may be a subclass of the one that was registered
    return name.removeprefix("builtins.")


def _written(value: Any) -> str:
    cls = type(value)
    if cls in _LITERALS or cls in _OF_TORCH:
        return repr(value)
    if cls in (tuple, list, set, frozenset):
        parts = [*map(_written, value)] if cls in (tuple, list) else sorted(map(_written, value))
        inside = ", ".join(parts) + "," * (cls is tuple and len(parts) == 1)
        return f"({inside})" if cls is tuple else f"[{inside}]" if cls is list else f"{cls.__name__}([{inside}])"
    if cls is dict:
        return "{" + ", ".join(f"{_written(key)}: {_written(part)}" for key, part in value.items()) + "}"
    if isinstance(value, enum.Enum):
        return f"{_name_in_text(cls)}.{value.name}"
    if hasattr(cls, "__fx_repr__"):
        tree, names = source_of(value)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in names:
                node.id = _name_in_text(names[node.id])
        return ast.unparse(tree)
    if not dataclasses.is_dataclass(cls):
        raise ValueError(f"a {cls.__qualname__} is no literal, and has no __fx_repr__")
    fields = [field.name for field in dataclasses.fields(cls) if field.init]
    return f"{_name_in_text(cls)}({', '.join(f'{name}={_written(getattr(value, name))}' for name in fields)})"


def text_of(value: Any) -> str:
    """The text that `value_of` makes an equal object of. Raises `TypeError` if there is none."""
    try:
        text = _written(value)
        if (again := value_of(text)) != value and _written(again) != text:
            raise ValueError(f"{text} gives an object that is not equal to it")
    except ValueError as error:
        raise TypeError(f"a {type(value).__qualname__} cannot be kept in a program: {error}") from None
    return text


def value_of(text: str) -> Any:
    """Raises `ValueError` unless the text has only literals and registered value types in it."""
    return rebuilt(text, value_type, constant)


def value_type(name: str) -> type:
    for cls in (*_by_name.values(), *reversed(list(internals.opaque_types()))):
        if dotted_name(qualified_name(cls)) == name and kind_of(cls) == VALUE and cls is not enum.Enum:
            return cls
    raise ValueError(f"{name} is not registered: call drypoint.register_opaque_type(..., typ='value') on it first")


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, "__dict__", {}).get(name)


def constant(name: str) -> Any:
    path, _, member = name.rpartition(".")
    if path == "torch" and type(vars(torch).get(member)) in _OF_TORCH:
        return vars(torch)[member]
    parts = path.split(".")
    imported = (
        functools.reduce(_member, parts[split:], module)
        for split in range(1, len(parts))
        if (module := sys.modules.get(".".join(parts[:split])))
    )
    for cls in (_enums.get(path), *imported):
        if isinstance(cls, enum.EnumType) and member in cls.__members__:
            return cls.__members__[member]
    raise ValueError(f"{name} is neither a literal, nor a member of an enum that is imported")


# Objects in a graph


class _Box:
    __slots__ = ("__weakref__", "content")

    def __init__(self, content: Any) -> None:
        self.content = content


_boxes: weakref.WeakValueDictionary[int, _Box] = weakref.WeakValueDictionary()


def stand_in(reference: Any) -> Any:
    """Another object of its class, for a recording to tell from it. Nothing of it is copied."""
    cls = type(reference)
    if native_base(cls) is not object or hasattr(cls, "__del__"):
        return reference
    made = object.__new__(cls)
    if cls.__dictoffset__:
        object.__setattr__(made, "__dict__", object.__getattribute__(reference, "__dict__"))
    return made


def handle(content: Any) -> torch.Tensor:
    """What a value of `DType.obj` holds: a number that leads to `content` for as long as this tensor lives."""
    box = _Box(content)
    _boxes[id(box)] = box
    made = torch.scalar_tensor(id(box), dtype=torch.int64, device="cpu")
    vars(made)["box"] = box
    return made


def holding(copy: torch.Tensor) -> torch.Tensor:
    """Make the copy of a handle one in its own right."""
    vars(copy)["box"] = _boxes[int(copy)]
    return copy


def content(handle: torch.Tensor) -> Any:
    return _boxes[int(handle)].content
