"""Rebuild a value object from its text, such as `shop.Outer(inner=shop.Inner(1))`. Python never evaluates the text."""

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import Any

from drypoint._errors import ArchiveError

VALUE_OBJECT = "value"  # in the place of its class's name, where a signature holds one
_BUILT_IN: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
_CONVERSIONS: dict[str, Any] = {"float": float, "complex": complex, "frozenset": frozenset, "set": set}


def dotted_name(qualified: str) -> str:
    """A class's qualified name as it stands in a text. That of a local class has `<locals>` in it."""
    return ".".join(re.sub(r"\W|^(?=\d)", "_", part) for part in qualified.split("."))


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text[:80]!r} is not an expression") from None


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name):
            return f"{_dotted(owner)}.{name}"
    raise ValueError(f"{ast.unparse(node)[:80]!r} is neither a literal nor a call of a registered type")


def rebuilt(text: str, find_type: Callable[[str], type], find_constant: Callable[[str], Any]) -> Any:
    """The two functions say what a dotted name stands for, where it is called and where not, or raise `ValueError`."""

    def build(node: Any) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=operand) if type(number := build(operand)) in (int, float):
                return -number
            case ast.Tuple(elts=parts):
                return tuple(map(build, parts))
            case ast.List(elts=parts):
                return list(map(build, parts))
            case ast.Set(elts=parts):
                return set(map(build, parts))
            case ast.Dict(keys=keys, values=values) if all(keys):
                return dict(zip(map(build, keys), map(build, values)))
            case ast.Call(func=function, args=args, keywords=named) if all(item.arg for item in named):
                cls = _CONVERSIONS.get(name := _dotted(function)) or find_type(name)
                return cls(*map(build, args), **{str(item.arg): build(item.value) for item in named})
        name = _dotted(node)
        return _BUILT_IN[name] if name in _BUILT_IN else find_constant(name)

    return build(_parsed(text))


def value_in_file(text: str, build: Callable[[str], Any]) -> Any:
    try:
        return build(text)
    except Exception as error:
        raise ArchiveError(f"the value object {text[:200]} cannot be rebuilt: {error}") from None
