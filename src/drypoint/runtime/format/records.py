"""Plain data as JSON: numbers, strings, bytes, containers, sizes, and the IR's named records.

The text is a table in which equal things appear once. An entry is a JSON scalar, or a list of a kind and the positions
of earlier entries, which are its parts. The last entry is the whole. Reading builds only the kinds that it is given.
"""

import binascii
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from drypoint.ir.dtypes import DType
from drypoint.ir.sizes import FUNCTIONS, Function, Sym

_SCALARS = (int, str, bool, type(None))


def _sym(terms: tuple[Any, ...]) -> Sym:
    for atoms, coefficient in terms:
        if type(coefficient) is not int or any(type(a) is Function and a.name not in FUNCTIONS for a in atoms):
            raise ValueError("a size is malformed")
    return Sym(terms)


# For each type that is not a record: how to take it apart, and how to put it together.
_BUILT_IN: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    tuple: (iter, lambda *parts: parts),
    list: (iter, lambda *parts: list(parts)),
    frozenset: (lambda items: sorted(items, key=repr), lambda *parts: frozenset(parts)),
    dict: (dict.items, lambda *pairs: dict(pairs)),
    float: (lambda number: [repr(number)], float),
    bytes: (lambda data: [binascii.b2a_base64(data, newline=False).decode()], binascii.a2b_base64),
    DType: (lambda dtype: [dtype.name], DType.__getitem__),
    Sym: (lambda size: [size.terms], _sym),
}


def _fields(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def kinds_in(*modules: ModuleType) -> dict[str, type]:
    """The named tuples and dataclasses that `modules` define."""
    found = (
        kind for m in modules for kind in vars(m).values() if isinstance(kind, type) and kind.__module__ == m.__name__
    )
    return {kind.__name__: kind for kind in found if _fields(kind)}


def encode(whole: Any, kinds: Mapping[str, type]) -> bytes:
    """Raises `TypeError` for anything but plain data and `kinds`."""
    positions: dict[Any, int] = {}
    seen: dict[int, tuple[int, Any]] = {}  # by id; holding each item keeps its id its own
    fields: dict[str, list[str]] = {}

    def parts(item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind in _BUILT_IN:
            return _BUILT_IN[kind][0](item)
        if kinds.get(kind.__name__) is not kind:
            raise TypeError(f"a {kind.__name__} cannot be stored")
        if kind.__name__ not in fields:
            fields[kind.__name__] = _fields(kind)
        return [getattr(item, name) for name in fields[kind.__name__]]

    def add(item: Any) -> int:
        if type(item) in _SCALARS:
            return positions.setdefault((type(item), item), len(positions))
        if id(item) not in seen:
            entry = (type(item).__name__, *map(add, parts(item)))
            seen[id(item)] = positions.setdefault(entry, len(positions)), item
        return seen[id(item)][0]

    add(whole)
    table = [entry if isinstance(entry[0], str) else entry[1] for entry in positions]
    return json.dumps({"fields": fields, "table": table}, separators=(",", ":")).encode()


def decode(text: bytes, kinds: Mapping[str, type]) -> Any:
    """A record may have gained trailing fields with defaults since it was written. Raises `ValueError`."""
    try:
        document = json.loads(text)
        makers = {kind.__name__: make for kind, (_, make) in _BUILT_IN.items()}
        for name, fields in document["fields"].items():
            if fields != _fields(kinds[name])[: len(fields)]:
                raise ValueError(f"{name} has other fields")
            makers[name] = kinds[name]
        built: list[Any] = []
        for entry in document["table"]:
            built.append(makers[entry[0]](*[built[i] for i in entry[1:]]) if type(entry) is list else entry)
        return built[-1]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"malformed records: {error!r}") from None
