"""Run random operators on a given state of the generator, and leave torch's own stream as it is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from drypoint.host import internals
from drypoint.host.generators import swap_state, unrelated_state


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
def drawing_apart(op: Any, state: torch.Tensor | None) -> Iterator[tuple[Callable[..., Any], list[torch.Tensor]]]:
    """As `drawing_from`, for one of torch's own operators. It also gives what to call in the place of `op`.

    That draws from a generator of its own, which no other thread can draw from or seed.
    """
    if (seedable := _with_generator(op)) is None:  # an operator for another device, or one that draws nothing here
        with drawing_from(state) as after:
            yield op, after
        return
    generator, after = torch.Generator(), []
    if state is not None:
        generator.set_state(state.view(torch.uint8))
    yield functools.partial(seedable, generator), after
    after.append(generator.get_state().view(torch.int64))


@functools.cache
def _with_generator(op: Any) -> Callable[..., Any] | None:
    """A function that does what `op` does, and takes a generator before its arguments."""
    if op is torch.ops.aten.native_dropout.default:
        return _dropout
    own = _parameters(op)
    for overload in (op, *internals.overloads_of(op.overloadpacket)):
        names = [argument.name for argument in internals.schema(overload).arguments]
        if "generator" in names and _parameters(overload) == own:
            return functools.partial(_call, overload, names.index("generator"))
    return None


def _parameters(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in internals.schema(op).arguments if each.name != "generator"]


def _call(op: Any, place: int, generator: torch.Generator, /, *args: Any, **kwargs: Any) -> Any:
    if place < len(args):
        return op(*args[:place], generator, *args[place + 1 :], **kwargs)
    return op(*args, **kwargs | {"generator": generator})


def _dropout(generator: torch.Generator, x: torch.Tensor, p: float, train: bool | None) -> Any:
    """`native_dropout` has no overload that takes a generator."""
    if train is False or not x.numel():
        return torch.native_dropout(x, p, train)
    mask = torch.empty_like(x, dtype=torch.bool, memory_format=torch.contiguous_format)
    mask.bernoulli_(1 - p, generator=generator)
    return x.mul(mask).mul_(1 / (1 - p) if p != 1 else 0.0), mask
