"""Walk the nested lists and tuples in which operators take their arguments and give their results."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from flatten(part)
    else:
        yield value


def tensors_in(value: Any) -> list[Any]:
    return [part for part in flatten(value) if isinstance(part, torch.Tensor)]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to each leaf, in plain lists and tuples."""
    if not isinstance(value, list | tuple):
        return change(value)
    parts = [mapped(change, part) for part in value]
    return parts if isinstance(value, list) else tuple(parts)


def shaped(like: Any, leaves: Iterator[Any]) -> Any:
    """The next `leaves`, nested as `like` is."""
    return mapped(lambda _: next(leaves), like)
