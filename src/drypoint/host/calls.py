"""Describe a call of one of torch's operators as plain data, for a `call` node, and make that call again."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from drypoint.host import internals, journal, opaque
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.generators import swap_state, unrelated_state
from drypoint.host.journal import Outcome
from drypoint.host.nested import flatten, tensors_in
from drypoint.host.tensors import overlaps
from drypoint.ir import control, sizes
from drypoint.ir.control import Arguments
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph, Node, TensorType
from drypoint.ir.sizes import Size, Sym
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
    names = [argument.name for argument in internals.schema(op).arguments]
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
        stack.enter_context(internals.without_autocast())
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


# Run the `call` node of a custom operator: once a call, with its results held to what it declares.


# The target of a call that makes the effects which come before an operator. Its first operand is a function for that.
FLUSH = "drypoint.effects"
# Among the words in `Arguments.scalars`: the results are only what they were when the call was recorded.
MEASURED = "measured"
NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}  # how a graph holds such a result
AUTOCASTS = {"autocast_bfloat16": torch.bfloat16, "autocast_float16": torch.float16}
# More such words, for the modes that the call has entered around an operator.
INFERENCE, GRAD, BELOW_AUTOGRAD = "inference", "grad", "below_autograd"
_MODES: dict[str, Any] = {
    INFERENCE: torch.inference_mode,
    GRAD: torch.enable_grad,
    BELOW_AUTOGRAD: internals.below_autograd,
}


def is_custom(attrs: Mapping[str, Any]) -> bool:
    return "body" not in attrs and not attrs["target"].startswith("aten.")


def has_custom_calls(nodes: Sequence[Node]) -> bool:
    return any(node.op is control.call and is_custom(node.attrs) for node in every_node(Graph("", nodes=[*nodes])))


def shown_name(target: str) -> str:
    return target.removesuffix(".default").replace(".", "::", 1)


def _tagged(item: Any, tag: str) -> list[Any]:
    if not isinstance(item, tuple):
        return []
    return [item[1]] if len(item) == 2 and item[0] == tag else [x for part in item for x in _tagged(part, tag)]


@functools.lru_cache(maxsize=1024)
def _conversions(arguments: Arguments) -> dict[int, Callable[[torch.Tensor], Any]]:
    """For the operands that the operator does not get as tensors."""
    numbers = dict.fromkeys(number_operands(arguments[:2]), torch.Tensor.item)
    return {**numbers, **dict.fromkeys(_tagged(arguments[:2], "object"), opaque.content)}


def perform(attrs: Mapping[str, Any], operands: Sequence[Any], values: dict[str, int]) -> Outcome:
    """Run the operator, unless this call has done so already. It may keep its operands."""

    def size(item: sizes.Size) -> int:
        return sizes.value_at(item, values)

    def run() -> Outcome:
        given = [
            laid_out(x, [*map(size, strides)], number in arguments.written)
            for number, (x, strides) in enumerate(zip(operands, attrs["strides"]))
        ]
        converted: list[Any] = list(given)
        for number, convert in _conversions(arguments).items():
            converted[number] = convert(given[number])
        args, kwargs = revive(arguments, converted, size)
        dtype = next((AUTOCASTS[word] for word in arguments.scalars.split() if word in AUTOCASTS), None)
        with contextlib.ExitStack() as stack:
            state = stack.enter_context(drawing_from(given[-1])) if arguments.seeded else []
            if dtype or torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch.autocast("cpu", dtype, enabled=bool(dtype)))
            for word in _MODES.keys() & arguments.scalars.split():
                stack.enter_context(_MODES[word]())
            if attrs.get("no_grad"):
                stack.enter_context(torch.no_grad())
            result = _defined(target)(*args, **kwargs)
        return Outcome(target, result, tuple(given[number] for number in arguments.written), next(iter(state), None))

    target, arguments, log = attrs["target"], Arguments(*attrs["arguments"]), journal.current()
    entry = log.next(target, run) if log else run()
    if entry.state is not None and not arguments.seeded:
        resume_drawing(entry)
    return entry


def _defined(target: str) -> Any:
    try:
        return operator(target)
    except AttributeError:
        name = shown_name(target)
        raise RuntimeError(f"the program calls the custom operator {name}: import what defines it first") from None


def resume_drawing(entry: Outcome) -> None:
    """The operator drew from a copy of torch's generator, which this attempt does not have."""
    if entry.state is not None:
        torch.set_rng_state(entry.state.view(torch.uint8))
        entry.state = None


def parts_of(result: Any, written: Sequence[Any]) -> list[Any]:
    """The results that a node has for what an operator returns."""
    return [part for part in flatten(result) if part is not None and not any(part is x for x in written)]


def run_custom(attrs: Mapping[str, Any], operands: Sequence[Any], values: dict[str, int]) -> list[torch.Tensor]:
    """As `run_call`."""
    if attrs["target"] == FLUSH:
        opaque.content(operands[0])(list(operands[1:]))
        return []
    entry, arguments = perform(attrs, operands, values), Arguments(*attrs["arguments"])
    state = [operands[-1] if entry.state is None else entry.state] if arguments.seeded else []
    parts, declared = [*entry.written, *parts_of(entry.result, entry.written), *state], attrs["results"]
    name, extra = shown_name(attrs["target"]), len(entry.written) + len(state)
    if len(parts) != len(declared):
        problem = f"gave {len(parts) - extra} results, but declares {len(declared) - extra}"
    else:
        results = [*map(_as_tensor, parts, declared)]
        problems = map(functools.partial(_mismatch, values), parts, results, declared)
        if not (problem := next(filter(None, problems), "")):
            return results
    if MEASURED in arguments.scalars.split():
        raise Diverged(f"{name} gave another result than it did when it was recorded")
    entry.error = RuntimeError(f"the custom operator {name} {problem}")
    raise entry.error


def _as_tensor(part: Any, declared: TensorType) -> Any:
    if declared.dtype is DType.obj:
        made = opaque.handle(part)
        if log := journal.current():
            log.kept.append(made)
        return made
    if type(part) in NUMBERS:
        return torch.scalar_tensor(part, dtype=NUMBERS[type(part)], device="cpu")
    return part


def _mismatch(values: dict[str, int], part: Any, result: Any, declared: TensorType) -> str:
    """New symbols among the declared sizes are added to `values`."""
    if declared.dtype is DType.obj:
        return ""
    if not isinstance(result, torch.Tensor) or not result.is_cpu or result.layout is not torch.strided:
        kind = f"{part.layout} tensor on {part.device}" if isinstance(part, torch.Tensor) else type(part).__name__
        return f"gave a {kind}, but declares {declared}"
    for found, size in zip(result.shape, declared.shape):
        for symbol in sizes.symbols(size):
            if sizes.of(symbol) == size and symbol.low <= found and (symbol.high is None or found <= symbol.high):
                values.setdefault(symbol.name, found)
    shape = [
        sizes.value_at(size, values) if all(s.name in values for s in sizes.symbols(size)) else size
        for size in declared.shape
    ]
    if result.dtype is TO_TORCH[declared.dtype] and list(result.shape) == shape:
        return ""
    return (
        f"gave {result.dtype} of shape {list(result.shape)}, but declares {TO_TORCH[declared.dtype]} of shape {shape}"
    )
