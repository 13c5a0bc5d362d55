"""Run the `call` node of a custom operator: once a call, with its results held to what it declares."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from drypoint.capture import journal, opaque, torch_internals
from drypoint.capture.dtypes import TO_TORCH
from drypoint.capture.journal import Entry
from drypoint.capture.torch_calls import (
    Diverged,
    drawing_from,
    flatten,
    laid_out,
    number_operands,
    operator,
    revive,
)
from drypoint.ir import control, sizes
from drypoint.ir.control import Arguments
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph, Node, TensorType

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
    BELOW_AUTOGRAD: torch_internals.below_autograd,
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


def perform(attrs: Mapping[str, Any], operands: Sequence[Any], values: dict[str, int]) -> Entry:
    """Run the operator, unless this call has done so already. It may keep its operands."""

    def size(item: sizes.Size) -> int:
        return sizes.value_at(item, values)

    def run() -> Entry:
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
        return Entry(target, result, tuple(given[number] for number in arguments.written), next(iter(state), None))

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


def resume_drawing(entry: Entry) -> None:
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
