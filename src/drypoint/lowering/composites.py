"""Operators rewritten in plain torch calls, which the recorder runs in their place.

A function may change its arguments, or give `NotImplemented` before it has changed any. A number among them may be
symbolic.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drypoint.host import internals
from drypoint.lowering.registry import declare

declare(
    """linear bilinear matmul __matmul__ conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    layer_norm group_norm rms_norm batch_norm scaled_dot_product_attention softmax log_softmax cross_entropy_loss
    max_pool1d max_pool2d max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d lstm gru rnn_tanh
    rnn_relu lstm_cell gru_cell _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d""",
    whole=True,
)


def composes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        declare(" ".join(names), composite=function)
        return function

    return register


def require(condition: Tensor, message: str) -> None:
    """Eager raises unless `condition` holds. Unlike an `if`, this calls for no other recording."""
    torch.ops.aten._assert_async.msg(condition, message)


# Operators on lists of tensors


# In order, the names by which a caller from Python may give what is positional in the schemas.
_OPERANDS = "self tensor1 tensors1 tensor2 other src exponent weight weights scalar scalars".split()


def _for_each(function: Callable[..., Tensor], in_place: bool, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    if len(lengths) != 1 or 0 in lengths:
        return NotImplemented
    rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * min(lengths) for arg in args))
    results = [function(*row, **kwargs) for row in rows]
    return None if in_place else results


def _method(name: str, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    if name.startswith("addc") and args[2:]:
        args, kwargs = args[:-1], {"value": args[-1]}
    return getattr(x, name)(*args, **kwargs) if isinstance(x, Tensor) else getattr(torch, name)(x, *args, **kwargs)


def _for_each_method(name: str, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    args = (*args, *(kwargs.pop(key) for key in _OPERANDS if key in kwargs))
    if name.startswith("addc") and len(args) == 4 and isinstance(args[3], Tensor):  # it holds a number for each
        args = (*args[:3], [number.item() for number in args[3]])
    return _for_each(functools.partial(_method, name), name.endswith("_"), *args, **kwargs)


_METHODS = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp"
    " lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
for _name, _each in {
    **{name: name for name in _METHODS.split()},
    "maximum": "clamp_min",
    "minimum": "clamp_max",
}.items():
    for _suffix in ("", "_"):
        declare(f"_foreach_{_name}{_suffix}", composite=functools.partial(_for_each_method, _each + _suffix))
for _name in ("zero_", "copy_", "clone", "max", "mm"):
    declare(f"_foreach_{_name}", composite=functools.partial(_for_each_method, _name))


@composes("_foreach_norm")
def _norms(tensors: Sequence[Tensor], ord: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]


@composes("_foreach_powsum")
def _power_sums(tensors: Sequence[Tensor], ord: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [x.to(dtype or x.dtype).abs().pow(ord).sum() for x in tensors]


# Masks, as the positions at which they hold


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """The same indices as integers, or None if there is nothing to change or eager would raise."""
    axis = 0
    for index in indices:
        rank = index.dim() if index is not None and _is_mask(index) else 1
        if index is not None and _is_mask(index) and (not rank or index.shape != x.shape[axis : axis + rank]):
            return None
        axis += rank
    if not any(map(_is_mask, indices)):
        return None
    return [part for i in indices for part in (i.nonzero().unbind(1) if i is not None and _is_mask(i) else [i])]


@composes("index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    plain = _without_masks(x, [i.bool() if i is not None and i.dtype is torch.uint8 else i for i in indices])
    if plain is None:
        return NotImplemented
    if any(index is not None and index.dtype is torch.uint8 for index in indices):
        internals.without_mode(_warn_of_bytes)
    return torch.ops.aten.index.Tensor(x, plain)


def _warn_of_bytes() -> None:
    """Have torch give its warning about a mask of uint8."""
    mask = torch.zeros(1, dtype=torch.uint8)
    mask[mask]


def _index_put(name: str, x: Tensor, indices: Sequence[Any], values: Tensor, *options: bool) -> Tensor:
    if values.dim() == 0 and all(index is None for index in indices[:-1]):
        return NotImplemented  # one value under one mask is lowered as `where`
    plain = _without_masks(x, indices)
    return NotImplemented if plain is None else getattr(torch.ops.aten, name).default(x, plain, values, *options)


for _name in ("index_put", "index_put_", "_index_put_impl_"):
    declare(_name, composite=functools.partial(_index_put, _name))


@composes("masked_select")
def _masked_select(x: Tensor, mask: Tensor, **out: Tensor) -> Tensor:
    if out or not _is_mask(mask):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero().squeeze(1))


@composes("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    chosen = _masked_select(grad, mask)
    return functional.pad(chosen, (0, math.prod(shape) - chosen.shape[0])).view(shape)


# Comparisons that give a Python bool


@composes("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@composes("allclose")
def _all_close(a: Tensor, b: Tensor, *tolerances: Any) -> bool:
    return bool(torch.isclose(a, b, *tolerances).all())


# Random complex numbers, whose parts are drawn as floats


@composes("uniform_")
def _uniform_parts(x: Tensor, *bounds: Any, **options: Any) -> Tensor:
    if not x.is_complex():
        return NotImplemented
    torch.view_as_real(x).uniform_(*bounds, **options)
    return x


@composes("normal_")
def _normal_parts(x: Tensor, mean: Any = 0, std: Any = 1, **options: Any) -> Tensor:
    if not x.is_complex():
        return NotImplemented
    torch.view_as_real(x).normal_(mean, std / math.sqrt(2), **options)
    return x


def _drawn(fill: Callable[..., Tensor], like: Any, *, generator: Any = None, **options: Any) -> Tensor:
    """`like` is a tensor or a shape."""
    is_tensor = isinstance(like, Tensor)
    dtype = options.get("dtype") or (like.dtype if is_tensor else torch.get_default_dtype())
    if not dtype.is_complex or {"out", "names"} & options.keys():
        return NotImplemented
    return fill((torch.empty_like if is_tensor else torch.empty)(like, **options), generator=generator)


declare("rand rand_like", composite=functools.partial(_drawn, _uniform_parts))
declare("randn randn_like", composite=functools.partial(_drawn, _normal_parts))


# Operators with a plainer spelling


def _mean_relu(
    in_place: bool, x: Tensor, noise: Tensor, low: Any = 1 / 8, high: Any = 1 / 3, training: bool = False, *_: Any
) -> Tensor:
    return NotImplemented if training else functional.leaky_relu(x, (low + high) / 2, in_place)


declare("rrelu_with_noise", composite=functools.partial(_mean_relu, False))
declare("rrelu_with_noise_", composite=functools.partial(_mean_relu, True))


@composes("conv_tbc")
def _time_first_convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int = 0) -> Tensor:
    result = functional.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=padding)
    return result.permute(2, 0, 1).contiguous()
