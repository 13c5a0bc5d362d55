"""Keep torch from asking how a tensor of varying sizes lies, where the answer would make no difference.

Its C++ finds that out by asking of each size whether it is 1, and of each gap whether it is empty. Every answer would
be a guard. Here it takes the path that is right for all sizes, as it does under `export`. Tensors that need gradients
are left out, since the layouts of their gradients follow the path. A tensor remembers the answers, so torch gets a
twin of it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from drypoint.capture.tensors import assumed_copies, size_one_views
from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.nested import flatten, mapped, tensors_in
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.graph import cursor
from drypoint.lowering.assumptions import is_at_most
from drypoint.lowering.registry import declare
from drypoint.pytrace.state import BEFORE_IDENTITY


def _may_generalise(t: TorchTracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if t.symbols.general_layouts or not t.symbols.shaping or t.subclasses.in_use or "out" in kwargs:
        return False
    operands = list(tensors_in([*args, *kwargs.values()]))
    if internals.are_transforms_active() or any(type(x) is not TracedTensor for x in operands):
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        return False
    return any(type(size) is sizes.Sym for x in operands for size in x.state.view.shape)


@contextlib.contextmanager
def _general_layouts(t: TorchTracer) -> Iterator[None]:
    t.symbols.general_layouts = True
    try:
        yield
    finally:
        t.symbols.general_layouts = False


def _product(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its result is new, and lies alike whichever of the operands it has copied."""
    if not _may_generalise(t, args, kwargs):
        return function(*args, **kwargs)

    def twin(x: Any) -> Any:
        return t.recorder.wrap(x.state) if type(x) is TracedTensor and not _lies_in(x.state.view, None) else x

    with _general_layouts(t), size_one_views.unseen_copies():
        return function(*mapped(twin, args), **{key: twin(x) for key, x in kwargs.items()})


def _pool(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Over whole images it is a mean, which keeps the channels last if they were."""
    if len(args) == 2 and not kwargs and type(x := args[0]) is TracedTensor and not t.subclasses.in_use:
        seen, whole = x.state.view, [type(size) is int and size for size in flatten(args[1])] in ([1], [1, 1])
        if whole and len(seen.shape) == 4 and type(channels := seen.shape[1]) is int and channels > 1:
            by_rows, channels_last = (_lies_in(seen, axes) for axes in (None, (0, 2, 3, 1)))
            if by_rows != channels_last and any(sizes.symbols(seen.shape)):
                mean = x.mean((-1, -2), keepdim=True)
                return mean.as_strided_(mean.shape, (channels, 1, channels, channels)) if channels_last else mean
    return function(*args, **kwargs)


def _pad(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A padding that adds nothing is a clone, which keeps an order of the axes that any other would not."""
    x, amounts = (*args, None, None)[0], (*args[1:], kwargs.get("pad"))[0]
    if type(x) is TracedTensor and isinstance(amounts, list | tuple) and not t.exports:
        order = layout.memory_order(x.state.view.strides)
        is_kept = order in (tuple(range(x.dim())), (0, 2, 3, 1), (0, 2, 3, 4, 1))
        if not is_kept and torch.SymInt in map(type, amounts):
            is_at_most(functools.reduce(sizes.maximum, map(t.numbers.as_size, amounts)), 0)
    return function(*args, **kwargs)


def _lies_in(seen: View, order: tuple[int, ...] | None) -> bool:
    return layout.same(seen.shape, seen.strides, layout.dense(seen.shape, order))


def _has_foreseen_views(seen: View) -> bool:
    """Whether `size_one_views` finds all the sizes at which eager reshapes it without a copy."""
    return seen.dense and all(sizes.at_most(2, size) or size == 1 or sizes.linear(size) for size in seen.shape)


def _reshape(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It is a view for all sizes, or a copy for all but the foreseen ones. Else torch has to ask."""
    if args and _may_generalise(t, args, kwargs) and not _lies_in((source := args[0].state).view, None):
        twin, is_foreseen = torch.ops.aten.alias.default(args[0]), _has_foreseen_views(source.view)
        with _general_layouts(t), contextlib.nullcontext() if is_foreseen else size_one_views.unseen_copies():
            result = function(twin, *args[1:], **kwargs)
        if is_foreseen or result.state.storage is source.storage:
            return args[0] if result is twin else result
    return _noting_copy(t, name, function, *args, **kwargs)


def _noting_copy(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that copies only if it has to. Under `export`, it does so unless it never has to."""
    result = function(*args, **kwargs)
    given = args[0] if args else kwargs["input"]
    if t.exports and all(type(x) is TracedTensor and not is_wrapper(x) for x in (given, result)):
        source, copy = given.state, result.state
        varies = any(sizes.symbols((source.view.shape, source.view.strides)))
        if varies and copy.storage is not source.storage and _lies_in(copy.view, None):
            assumed_copies.note(source, copy, reshapes=name not in ("contiguous", "ravel"))
    return result


def _contiguous(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Take a copy. If it could ever show that eager has made none, start again, and let torch ask at this line."""
    note = "asks whether a tensor is contiguous", cursor.location and cursor.location[:2]
    if len(args) != 1 or kwargs or note in t.notes or not _may_generalise(t, args, kwargs) or vars(args[0]):
        return _noting_copy(t, name, function, *args, **kwargs)
    source = args[0].state
    if _lies_in(source.view, None):
        return args[0]
    with size_one_views.unseen_copies():
        copy = args[0].clone(memory_format=torch.contiguous_format)
    size_one_views.note_doubt(source, copy.state, functools.partial(t.policy.start_again_knowing, note))
    return copy


BEFORE_IDENTITY[TracedTensor] = lambda x: size_one_views.note_identity_asked(x.state.storage)
declare("matmul __matmul__ linear einsum scaled_dot_product_attention repeat_interleave", above_autograd=_product)
declare("adaptive_avg_pool2d", above_autograd=_pool)
declare("pad constant_pad_nd", above_autograd=_pad)
declare("reshape flatten", above_autograd=_reshape)
declare("ravel reshape_as", above_autograd=_noting_copy)
declare("contiguous", above_autograd=_contiguous)
