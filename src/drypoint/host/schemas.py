"""What can be read off an operator's schema."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from drypoint.host import internals


class OperatorFacts(NamedTuple):
    own_name: str
    name: str  # of the functional form
    written: tuple[int | str, ...]  # positions, or names of keyword arguments
    takes_sizes: frozenset[int | str]
    is_view: bool
    reshapes: bool  # changes a tensor's sizes or strides in place
    reads_data: bool  # the sizes of its results, or a Python value that it gives, depend on data
    is_random: bool


@functools.cache
def study(op: Any) -> OperatorFacts:
    schema = internals.schema(op)
    name = own_name = schema.name.removeprefix("aten::")
    places = {arg.name if arg.kwarg_only else at: arg for at, arg in enumerate(schema.arguments)}
    written = tuple(at for at, arg in places.items() if arg.alias_info and arg.alias_info.is_write)
    if 0 in written:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return OperatorFacts(
        own_name,
        name,
        written,
        takes_sizes=frozenset(at for at, arg in places.items() if "int" in str(arg.type)),
        is_view=not written and (name == "_unsafe_view" or any(result.alias_info for result in schema.returns)),
        reshapes=torch.Tag.inplace_view in op.tags or name in ("resize", "resize_as", "set"),
        reads_data=name != "index"
        and bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


def changed_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that the operator's schema says it writes to."""
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    return [given.get(at) for at in study(op).written]
