"""Record the linear layers of `torch.ao`'s dynamic quantisation, whose weights lie in an object of torch's own.

Such an object never changes, so it is unpacked once. The arithmetic is that of the x86 engines, in ordinary operators.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.lowering.composites import require
from drypoint.pytrace.sources import MISSING, Source

_LEVELS = 127  # of activations, with `reduce_range`
_MIDDLE = 64  # taken from each activation, so that one which was rounded up to 128 fits a signed byte
_LEAST_SCALE = 6.1e-5


class _Unpacked(NamedTuple):
    """`sums` are those of each row of `weight`. There is no `zero_point` if it is zero."""

    weight: Tensor
    sums: Tensor
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None


_unpacked: dict[int, _Unpacked] = {}


def _unpack(packed: Any) -> _Unpacked:
    if id(packed) not in _unpacked:
        with torch.inference_mode(False):
            weight, bias = torch.ops.quantized.linear_unpack(packed)
            if weight.qscheme() == torch.per_tensor_affine:
                scale, zero = (torch.tensor(x, dtype=torch.float64) for x in (weight.q_scale(), weight.q_zero_point()))
            else:
                scale, zero = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            codes, bias = weight.int_repr(), None if bias is None else bias.detach()
            sums = codes.sum(1, dtype=torch.int32)
            _unpacked[id(packed)] = _Unpacked(codes, sums, scale.float(), zero.int() if zero.any() else None, bias)
        weakref.finalize(packed, _unpacked.pop, id(packed))
    return _unpacked[id(packed)]


def _scale_and_zero_point(x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = x.amin().clamp(max=0).double(), x.amax().clamp(min=0).double()
    require(low <= high, "the input of a dynamically quantised layer holds NaN")
    scale = (high - low) / _LEVELS
    scale = torch.where(scale.float().reciprocal().isinf(), 0.1, scale)
    zero = torch.where((high == 0) & (low < 0), _LEVELS, (-low / scale).round())
    return scale.float().clamp(min=_LEAST_SCALE), zero


def _linear(x: Tensor, *parts: Any) -> Tensor:
    layer = _Unpacked(*parts)
    rows = x.detach().reshape(-1, x.shape[-1])
    scale, zero = _scale_and_zero_point(rows)
    # In float64, since eager multiplies and adds with one rounding.
    codes = (rows.double() * scale.reciprocal().double() + zero).float().round()
    codes, shift = (codes - _MIDDLE).to(torch.int8), (_MIDDLE - zero).int()
    sums = internals.int_mm(codes, layer.weight.t()) + shift * layer.sums
    if layer.zero_point is not None:
        sums = sums - (codes.int() + shift).sum(1, keepdim=True, dtype=torch.int32) * layer.zero_point
    result = sums.float() * (scale * layer.scale)
    if layer.bias is not None:
        result = result + layer.bias
    return result.reshape(*x.shape[:-1], layer.weight.shape[0])


def linear_dynamic(t: TorchTracer, x: Any, packed: Any, reduce_range: bool = False) -> Any:
    """MISSING where the call is left to torch. Without `reduce_range`, eager's sums saturate on some CPUs."""
    if reduce_range is not True or id(packed) not in t.known or t.get_attribute(x, "dtype") is not torch.float32:
        return MISSING
    if t.really(getattr, torch.backends.quantized, "engine") not in ("x86", "fbgemm"):
        return MISSING
    if not t.exports and torch.is_grad_enabled() and t.get_attribute(x, "requires_grad"):
        return MISSING  # eager's result then has a history, which warns in a backward pass
    parts = [
        t.learn(part, Source("getattr({1}({0}), {2})", t.known[id(packed)], _unpack, name, label="{0}.{2!s}"))
        for name, part in zip(_Unpacked._fields, t.really(_unpack, packed))
    ]
    t.inputs.buffers.update(id(part) for part in parts if part is not None)
    return t.operate(_linear, x, *parts)
