"""Describe a call of one of torch's operators as plain data, for a `call` node, and make that call again."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from drypoint.capture import opaque, torch_internals
from drypoint.capture.dtypes import TO_TORCH
from drypoint.capture.generators import swap_state, unrelated_state
from drypoint.capture.tensors import Unsupported, overlaps
from drypoint.ir import sizes
from drypoint.ir.control import Arguments
from drypoint.ir.sizes import Size, Sym


def flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from flatten(part)
    else:
        yield value


def tensors_in(value: Any) -> list[Any]:
    return [part for part in flatten(value) if isinstance(part, torch.Tensor)]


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
        raise Unsupported(f"passing a {type(value).__name__} to an operator")
    return found


def revive(
    arguments: Arguments, operands: Sequence[Any], size: Callable[[Sym], Any]
) -> tuple[list[Any], dict[str, Any]]:
    def one(description: Any) -> Any:
        match description:
            case ("tensor" | "number" | "object", number):
                return operands[number]
            case ("value", text):
                return opaque.value_of(text)
            case ("list", *parts):
                return [one(part) for part in parts]
            case ("torch", name):
                return getattr(torch, name)
            case ("device", name):
                return torch.device(name)
            case ("complex", real, imaginary):
                return complex(real, imaginary)
        return size(description) if type(description) is Sym else description

    return [one(part) for part in arguments.positional], {name: one(part) for name, part in arguments.named}


def number_operands(item: Any) -> Iterator[int]:
    """Which operands the `Arguments` pass as Python numbers."""
    if isinstance(item, tuple):
        if len(item) == 2 and item[0] == "number" and type(item[1]) is int:
            yield item[1]
        for part in item:
            yield from number_operands(part)


def scalars(result: Any) -> str:
    """What an operator gave besides tensors. The program may have branched on it, so it must come out the same."""
    found = [part for part in flatten(result) if not isinstance(part, torch.Tensor) and part is not None]
    return repr(found) if found else ""


def operator(target: str) -> Any:
    """Not cached: a custom operator may be defined again, and calling the old one then reads freed memory."""
    return functools.reduce(getattr, target.split("."), torch.ops)


def is_operator(target: str) -> bool:
    try:
        return isinstance(operator(target), torch_internals.OpOverload)
    except (AttributeError, RuntimeError):
        return False


def laid_out(tensor: torch.Tensor, strides: Sequence[int], copy: bool = False) -> torch.Tensor:
    """With these strides, unless elements would overlap."""
    if tensor.stride() == tuple(strides) and not (copy or tensor.is_conj() or tensor.is_neg()):
        return tensor
    if overlaps(tensor.shape, strides):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@contextlib.contextmanager
def drawing_from(state: torch.Tensor | None) -> Iterator[list[torch.Tensor]]:
    """Random operators draw from `state`, and leave torch's own stream as it was. The list gets the new state."""
    generator, after = torch.default_generator, list[torch.Tensor]()
    before = swap_state(generator, unrelated_state(generator) if state is None else state.view(torch.uint8))
    try:
        yield after
    finally:
        after.append(swap_state(generator, before).view(torch.int64))


@contextlib.contextmanager
def _drawing_in_call(op: Any, args: list[Any], kwargs: dict[str, Any], state: Any) -> Iterator[list[torch.Tensor]]:
    """As `drawing_from`. If `op` takes a generator, its arguments get one that no other thread can draw from."""
    names = [argument.name for argument in torch_internals.schema(op).arguments]
    if "generator" not in names:
        with drawing_from(state) as after:
            yield after
        return
    generator, after = torch.Generator().set_state(state.view(torch.uint8)), []
    if (place := names.index("generator")) < len(args):
        args[place] = generator
    else:
        kwargs["generator"] = generator
    yield after
    after.append(generator.get_state().view(torch.int64))


def warning_in_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call. What torch's C++ warns of in it goes to Python's `warnings` as it returns.

    `torch.ops` would leave that to the binding around it, or print it. `torch.Size` serves as such a binding.
    """
    results = []

    def no_sizes() -> Iterator[int]:
        results.append(function(*args, **kwargs))
        yield from ()

    torch.Size(no_sizes())
    return results[0]


class Diverged(RuntimeError):
    """A run of a graph met a size or a value that the graph does not hold for."""


def run_call(attrs: Mapping[str, Any], operands: Sequence[Any], values: dict[str, int]) -> list[torch.Tensor]:
    """The results of a `call` node. No operand is changed. New symbols in the results' sizes are added to `values`."""

    def size(item: Size) -> int:
        return sizes.value_at(item, values)

    arguments = Arguments(*attrs["arguments"])
    given = [
        laid_out(x, [*map(size, strides)], number in arguments.written) if isinstance(x, torch.Tensor) else x
        for number, (x, strides) in enumerate(zip(operands, attrs["strides"]))
    ]
    for number in set(number_operands(arguments[:2])):
        given[number] = given[number].item()
    args, kwargs = revive(arguments, given, size)
    with contextlib.ExitStack() as stack:
        op = operator(attrs["target"])
        state = stack.enter_context(_drawing_in_call(op, args, kwargs, given[-1])) if arguments.seeded else []
        stack.enter_context(torch_internals.without_autocast())
        if attrs.get("no_grad"):
            stack.enter_context(torch.no_grad())
        result = warning_in_python(op, *args, **kwargs)
    written = [given[number] for number in arguments.written]
    results = written + [x for x in tensors_in(result) if not any(x is other for other in written)] + state
    if attrs.get("no_grad"):  # a view made without gradients would still lead to its base
        results[len(written) :] = [x.detach() if x.requires_grad else x for x in results[len(written) :]]
    if len(results) != len(attrs["results"]) or scalars(result) != arguments.scalars:
        raise Diverged(f"{attrs['target']} gave another result than it did when it was recorded")
    for tensor, (dtype, shape) in zip(results, attrs["results"]):
        for found, wanted in zip(tensor.shape, shape):
            for symbol in sizes.symbols(wanted):
                if symbol.name not in values and symbol.low <= found <= (found if symbol.high is None else symbol.high):
                    values[symbol.name] = found
        known = all(symbol.name in values for symbol in sizes.symbols(shape))
        if not known or (tensor.dtype, tensor.shape) != (TO_TORCH[dtype], tuple(map(size, shape))):
            raise Diverged(f"{attrs['target']} gave {tensor.dtype} {list(tensor.shape)}, not {dtype}{list(shape)}")
    return results
