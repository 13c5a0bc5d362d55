"""The table of operators: one record for each, which says how it is recorded and lowered.

A lowering serves every overload of its operator, in-place and `out=` ones too. It takes the operator's arguments, with
values for tensors and the IR's dtypes for torch's. An int may be a symbolic size, and a float a `RuntimeNumber`.

The real operator has accepted the arguments, but only at one set of sizes and on stand-in data. So a lowering states
what else eager demands: of sizes with `assume_*`, and of data with `insist`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from drypoint._errors import Category
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value

Lowering = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Support:
    """How one operator is recorded. With no field set, it runs on torch's kernel.

    `lowering`, `complex`, `whole`, `sized_by_data`, `rounds`, `torch_is_faster`, `order_is_open`, `rounds_midway`
    and `widens` are found by the functional form's name. The rest go by the operator's own name, so an in-place one has
    its underscore. The name of an operator that is not torch's own has its namespace, as in `torchvision::nms`.
    """

    # States the operator in the IR's ops.
    lowering: Lowering | None = None
    # Takes the place of `lowering` in a call that has a complex argument or result.
    complex: Lowering | None = None
    # A lowering that also takes the generator's state first and the `strides` of its result, and gives the new state.
    random: Lowering | None = None
    # The lowering takes a new symbol, `found`, and binds it to the size of this result along this axis.
    sized_by_data: tuple[int, int] | None = None
    # The arguments that eager rounds to a half float before it computes with them. It keeps other numbers in float32.
    rounds: tuple[int | str, ...] = ()
    # Whether `compile` had better leave a call to torch's kernel, though it can be lowered.
    torch_is_faster: Callable[..., bool] | None = None
    # Whether torch does not say in which order a call gives its elements. Only an export then takes the lowering's.
    order_is_open: Callable[..., bool] | None = None
    # The half floats that eager rounds after each step, so that it may overflow or pick another element. Only an export
    # takes the lowering there.
    rounds_midway: frozenset[DType] = frozenset()
    # Whether a result for half floats is that for float32, rounded. If not, they are left to torch.
    widens: bool = True
    # Rewrites the operator in plain torch calls, which are recorded in its place. It may give `NotImplemented`.
    composite: Callable[..., Any] | None = None
    # Eager runs it by calling others, and it never gives a view. It is one node unless autograd must see its parts.
    whole: bool = False
    # Runs in place of the function that Python calls, given the tracer, the name and that function first.
    above_autograd: Callable[..., Any] | None = None
    # Answers in place of a node, given the recorder first.
    without_node: Callable[..., Any] | None = None
    # It reads the values that it finds in lists, without dispatching.
    reads_lists: bool = False
    # It reaches a tensor's memory, its identity or autograd without dispatching, and is refused with this category.
    refused: Category | None = None


OPERATORS: dict[str, Support] = {}
_LEFT_TO_TORCH = Support()


def support(name: str) -> Support:
    return OPERATORS.get(name, _LEFT_TO_TORCH)


def declare(names: str, **fields: Any) -> None:
    """Set fields in the records of the operators whose `names` are given, with spaces between them."""
    for name in names.split():
        OPERATORS[name] = dataclasses.replace(support(name), **fields)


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
        declare(names, lowering=declining(function), sized_by_data=sized_by_data)
        return function

    return register


def lowers_complex(names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        declare(names, complex=declining(function))
        return function

    return register


def only_if(condition: object) -> None:
    if not condition:
        raise NotNative
