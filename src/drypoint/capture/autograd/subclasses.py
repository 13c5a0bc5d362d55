"""Gradients of wrapper subclasses, for a backward pass outside the call.

That pass is a graph of plain tensors. So a wrapper among a call's results gets its history through one plain tensor for
each part of its gradient, and a gradient that is a wrapper reaches its leaf through one for each of its inner tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from drypoint._errors import Category
from drypoint.capture.structures import taken_apart
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.ir import trees
from drypoint.ir.sizes import Size
from drypoint.ir.trees import Tree
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.replay import Replay
from drypoint.pytrace.sources import Source, items

INEXACT = "gradients pass through a tensor subclass"


class Parts(NamedTuple):
    """A wrapper taken apart. `leaves` are its inner tensors, and what else describes it."""

    leaves: list[Any]
    tree: Tree

    @property
    def tensors(self) -> list[Any]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def filled(self, tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        return [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]


def parts_of(t: TorchTracer, wrapper: TracedTensor) -> Parts:
    t.differs_from_autograd = INEXACT
    leaves, tree = taken_apart(t, t.released(wrapper), unwrap=True)
    return Parts([t.lifted(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], tree)


def _is_plain(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and not trees.is_wrapper(part)


# Results


class _Split(torch.autograd.Function):
    """In the recording. A gradient is taken to be of the result's own class, unless that holds more than floats."""

    @staticmethod
    def forward(ctx: Any, t: TorchTracer, wrapper: TracedTensor) -> tuple[Any, ...]:
        ctx.t, ctx.parts = t, parts_of(t, wrapper)
        if all(x.is_floating_point() for x in ctx.parts.tensors):
            return tuple(torch.zeros_like(x) for x in ctx.parts.tensors)
        ctx.parts = None
        return (torch.zeros(wrapper.shape, dtype=wrapper.dtype),)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        if ctx.parts is None:
            return None, *tangents
        return None, ctx.parts.tree.unflatten(ctx.parts.filled(tangents), wrap=ctx.t.subclasses.wrapped)


def split(t: TorchTracer, result: TracedTensor) -> tuple[TracedTensor, ...]:
    """The plain tensors that the call lets out for the history of `result`."""
    with torch.enable_grad():
        return _Split.apply(t, result)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[torch.Tensor], *carriers: torch.Tensor) -> torch.Tensor:
        leaves, ctx.tree = trees.flatten(result[0], _is_plain)
        ctx.is_plain = not all(x.is_floating_point() for x in leaves if _is_plain(x))
        ctx.template = Parts([x.detach() if _is_plain(x) else x for x in leaves], ctx.tree)
        return result[0]

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor) -> Any:
        if ctx.is_plain:
            return None, tangent
        if trees.flatten(tangent, _is_plain)[1] != ctx.tree:
            zeros = ctx.template.filled([*map(torch.zeros_like, ctx.template.tensors)])
            tangent = ctx.tree.unflatten(zeros) + tangent
        return None, *filter(_is_plain, trees.flatten(tangent, _is_plain)[0])


def join(result: torch.Tensor, *carriers: torch.Tensor) -> None:
    with torch.enable_grad():
        _Join.apply([result], *carriers)


# Leaves


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, tree: Tree, described: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        leaves = [torch.empty((), dtype=x.dtype).expand(x.shape) if type(x) is _Like else x for x in described]
        ctx.parts = Parts([x.detach() if isinstance(x, torch.Tensor) else x for x in leaves], tree)
        return tuple(x for x in leaves if isinstance(x, torch.Tensor))

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor) -> Any:
        return ctx.parts.tree.unflatten(ctx.parts.filled(tangents)), None, None


class _Like(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def _spread(leaf: torch.Tensor, tree: Tree, described: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    with torch.enable_grad():
        return _Spread.apply(leaf, tree, described)


def carriers(replay: Replay, size: Callable[[Size], Any], leaf: Any, gradient: Parts) -> list[Source]:
    """The tensors whose gradients are the inner ones of the gradient of `leaf`, which is a source."""

    def described(part: Any) -> Any:
        if not isinstance(part, TracedTensor):
            return replay.build(part)
        if not part.is_floating_point():
            raise Unsupported(
                "a gradient that is a tensor subclass with more than floats in it", Category.TENSOR_SUBCLASS
            )
        return Source("{0}({1}, {2})", _Like, part.dtype, items([*map(size, part.state.view.shape)]))

    made = Source("{0}({1}, {2}, {3})", _spread, leaf, gradient.tree, items([*map(described, gradient.leaves)]))
    return [Source("{0}[{1}]", made, number) for number in range(len(gradient.tensors))]
