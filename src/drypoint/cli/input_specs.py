"""The inputs of `drypoint export`, as they are typed: `input_ids=i64[batch,seq]` and `use_cache=False`."""

import ast
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from drypoint.cli.terminal import CommandError
from drypoint.ir.dtypes import DType

_DTYPES = {name: dtype for dtype in DType if dtype is not DType.obj for name in (dtype.name, dtype.long_name)}
_TENSOR = re.compile(r"(\w+)\s*\[(.*)\]")
_RANGE = re.compile(r"\s*(\w+)\s*=\s*(\d*)\s*:\s*(\d*)\s*", re.ASCII)
_WORDS = {"true": True, "false": False, "none": None}

Range = tuple[int | None, int | None]


class TensorSpec(NamedTuple):
    """A size is a number, or the name of a dim."""

    dtype: DType
    shape: tuple[int | str, ...]


def parse_inputs(items: Iterable[str]) -> dict[str, Any]:
    """A `TensorSpec` or a constant for each name."""
    inputs = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or not name.isidentifier():
            raise CommandError(
                f"{item!r} is not an input; write one as input_ids=i64[batch,seq], in quotes if it has spaces"
            )
        if name in inputs:
            raise CommandError(f"the input {name} is given twice")
        inputs[name] = _tensor(item, *match.groups()) if (match := _TENSOR.fullmatch(text)) else _constant(item, text)
    return inputs


def _tensor(item: str, dtype: str, axes: str) -> TensorSpec:
    if dtype.lower() not in _DTYPES:
        raise CommandError(
            f"{item}: {dtype} is not a dtype; choose from {', '.join({d.name: 0 for d in _DTYPES.values()})}"
        )
    sizes = [size.strip() for size in axes.strip().removesuffix(",").split(",")] if axes.strip(" ()") else []
    for size in sizes:
        if not size.isascii() or not (size.isdecimal() or size.isidentifier()):
            raise CommandError(f"{item}: {size!r} is not a size; give a whole number, or a name for a size that varies")
    return TensorSpec(_DTYPES[dtype.lower()], tuple(int(size) if size.isdecimal() else size for size in sizes))


def _constant(item: str, text: str) -> Any:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise CommandError(
            f"{item}: expected a type such as f32[batch,64], or a Python literal such as False"
        ) from None


def parse_ranges(items: Iterable[str], inputs: dict[str, Any]) -> dict[str, Range]:
    """For each dim of `inputs`. A limit that is not given is None."""
    shapes = [spec.shape for spec in inputs.values() if isinstance(spec, TensorSpec)]
    ranges: dict[str, Range] = {size: (None, None) for shape in shapes for size in shape if isinstance(size, str)}
    for item in items:
        if not (match := _RANGE.fullmatch(item)):
            raise CommandError(f"--dim {item}: expected NAME=MIN:MAX, such as seq=1:512; either limit may be left out")
        if match[1] not in ranges:
            raise CommandError(f"--dim {item}: no input has a size named {match[1]}")
        low, high = (int(limit) if limit else None for limit in match.groups()[1:])
        if high is not None and high < (1 if low is None else low):
            raise CommandError(f"--dim {item}: the range is empty")
        ranges[match[1]] = low, high
    return ranges
