"""Describe a call of one of torch's operators as plain data, for a `call` node, and what making it again needs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from drypoint.host import internals, opaque
from drypoint.host.journal import Outcome
from drypoint.host.nested import flatten
from drypoint.host.tensors import overlaps
from drypoint.ir.arguments import Arguments
from drypoint.ir.calls import Call
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph, Node
from drypoint.ir.sizes import Sym
from drypoint.pytrace.refusals import Unsupported, category_of


def describe(value: Any, operand: Callable[[Any], Any]) -> Any:
    """`value` as nested tuples of literals. `operand` describes tensors, stand-ins and whatever else it knows."""
    if value is None or type(value) in (int, float, bool, str):
        return value
    if isinstance(value, list | tuple):
        return ("list", *[describe(part, operand) for part in value])
    if isinstance(value, torch.Tensor) and (found := operand(value)) is not None:
        return found
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return ("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return ("device", str(value))
    if isinstance(value, complex):
        return ("complex", value.real, value.imag)
    if (found := operand(value)) is None:
        raise Unsupported(f"passing a {type(value).__name__} to an operator", category_of(type(value)))
    return found


def revive(
    arguments: Arguments, operands: Sequence[Any], size: Callable[[Sym], Any]
) -> tuple[list[Any], dict[str, Any]]:
    def leaf(argument: Any) -> Any:
        match argument:
            case ("tensor" | "number" | "object", number):
                return operands[number]
            case ("value", text):
                return opaque.value_of(text)
            case ("torch", name):
                return getattr(torch, name)
            case ("device", name):
                return torch.device(name)
        return size(argument) if type(argument) is Sym else argument

    return arguments.revive(leaf)


def scalars(result: Any) -> str:
    """What an operator gave besides tensors. The program may have branched on it, so it must come out the same."""
    found = [part for part in flatten(result) if not isinstance(part, torch.Tensor) and part is not None]
    return repr(found) if found else ""


def operator(target: str) -> Any:
    """Not cached: a custom operator may be defined again, and calling the old one then reads freed memory."""
    return functools.reduce(getattr, target.split("."), torch.ops)


def is_operator(target: str) -> bool:
    try:
        return isinstance(operator(target), internals.OpOverload)
    except (AttributeError, RuntimeError):
        return False


def laid_out(tensor: torch.Tensor, strides: Sequence[int], copy: bool = False) -> torch.Tensor:
    """With these strides, unless elements would overlap."""
    if tensor.stride() == tuple(strides) and not (copy or tensor.is_conj() or tensor.is_neg()):
        return tensor
    if overlaps(tensor.shape, strides):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def warning_in_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call. What torch's C++ warns of in it goes to Python's `warnings` as it returns.

    `torch.ops` would leave that to the binding around it, or print it. `torch.Size` serves as such a binding.
    """
    results: list[Any] = []
    if kwargs:
        function = functools.partial(function, **kwargs)
    torch.Size(filter(results.append, itertools.starmap(function, (args,))))  # the filter lets nothing through
    return results[0]


class Diverged(RuntimeError):
    """A run of a graph met a size or a value that the graph does not hold for."""


# The target of a call that makes the effects which come before an operator. Its first operand is a function for that.
FLUSH = "drypoint.effects"
# Among the words in `Arguments.scalars`: the results are only what they were when the call was recorded.
MEASURED = "measured"
NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}  # how a graph holds such a result
AUTOCASTS = {"autocast_bfloat16": torch.bfloat16, "autocast_float16": torch.float16}
# More such words, for the modes that the call has entered around an operator.
INFERENCE, GRAD, BELOW_AUTOGRAD = "inference", "grad", "below_autograd"


def has_custom_calls(nodes: Sequence[Node]) -> bool:
    return any(call and call.is_custom for call in map(Call.of, every_node(Graph("", nodes=[*nodes]))))


def shown_name(target: str) -> str:
    return target.removesuffix(".default").replace(".", "::", 1)


def resume_drawing(entry: Outcome) -> None:
    """The operator drew from a copy of torch's generator, which this attempt does not have."""
    if entry.state is not None:
        torch.set_rng_state(entry.state.view(torch.uint8))
        entry.state = None


def parts_of(result: Any, written: Sequence[Any]) -> list[Any]:
    """The results that a node has for what an operator returns."""
    return [part for part in flatten(result) if part is not None and not any(part is x for x in written)]
