"""The table of lowerings.

A lowering serves every overload of its operator, in-place and `out=` ones too. It takes the operator's arguments, with
values for tensors and the IR's dtypes for torch's. An int may be a symbolic size, and a float a `RuntimeNumber`.

The real operator has accepted the arguments, but only at one set of sizes and on stand-in data. So a lowering states
what else eager demands: of sizes with `assume_*`, and of data with `insist`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from drypoint.ir.graph import Value

LOWERINGS: dict[str, Callable[..., Any]] = {}
# These lowerings take a new symbol, `found`, and bind it to the size of this result along this axis.
SIZED_BY_DATA: dict[str, tuple[int, int]] = {}
Lowering = Callable[..., Any]


class NotNative(Exception):
    """This use of the operator is left to torch."""


class Updates(NamedTuple):
    """The results of an operator that also changes some arguments, and the new `values` of those."""

    results: Any
    values: list[Value]


def declining(function: Lowering) -> Lowering:
    """`function`, but an overload that its signature does not take is left to torch."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError:
                raise NotNative from None
            raise

    return checked


def lowers(names: str, sized_by_data: tuple[int, int] | None = None) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), declining(function)))
        SIZED_BY_DATA.update(dict.fromkeys(names.split(), sized_by_data) if sized_by_data else {})
        return function

    return register


def only_if(condition: object) -> None:
    if not condition:
        raise NotNative
