"""`cond`, `while_loop` and `map` as they run outside a recording: plain Python, which needs no part of the recorder."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from drypoint.ir import trees
from drypoint.pytrace import kinds


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands)` if `pred`, else `false_fn(*operands)`. Both give one structure, dtype and rank."""
    return (true_fn if pred else false_fn)(*as_sequence(operands, "operands"))


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]) -> Any:
    """Replace the tuple by `body_fn(*it)` while `cond_fn(*it)`, and give the last. Its dtypes and shapes must stay."""
    carried = as_sequence(carried_inputs, "carried_inputs")
    while cond_fn(*carried):
        carried = as_tuple(body_fn(*carried))
    return carried


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """`f(x, *args)` for each `x` along the first axis of `xs`, stacked. Both `xs` and the result may be nested."""
    leaves, tree = trees.flatten(xs, is_operand)
    lengths = {len(leaf) for leaf in leaves}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"map needs tensors of one length, which is not zero, and got {sorted(lengths)}")
    results = [trees.flatten(f(tree.unflatten(row), *args), is_operand) for row in zip(*leaves)]
    return results[0][1].unflatten([torch.stack(parts) for parts in zip(*[parts for parts, _ in results])])


def as_sequence(given: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list):
        raise TypeError(f"{name} must be a tuple or a list, not a {type(given).__name__}")
    return tuple(given)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def is_operand(part: Any) -> bool:
    return isinstance(part, torch.Tensor | kinds.Transient) or type(part) in kinds.UNKNOWNS or callable(part)
