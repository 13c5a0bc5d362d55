"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` use for inference."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drypoint.lowering.composites import composes

_KEY_PADDING = 1  # the `mask_type` of a mask of [batch, keys]


@composes("_native_multi_head_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.is_nested or not query.shape == key.shape == value.shape or (mask is not None and mask_type is None):
        return NotImplemented
    if query is key and key is value:
        projections = functional.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        projections = tuple(map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projections)
    # Any element that is not zero hides a key, even in a mask of floats. A query that sees no key gives NaN.
    hidden = None if mask is None else (mask[:, None, None, :] if mask_type == _KEY_PADDING else mask).bool()
    weights = None
    if need_weights:
        scores = (q / math.sqrt(width // heads)) @ k.transpose(-1, -2)
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    elif hidden is None:
        mixed = functional.scaled_dot_product_attention(q, k, v)
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, ~hidden)
        mixed = mixed.masked_fill(hidden.all(-1, keepdim=True), math.nan)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@composes("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    projections, (use_gelu, norm_first, eps), norms, feed = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    if x.is_nested or (mask is not None and mask_type is None):
        return NotImplemented

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = functional.linear(y, *feed[:2])
        return functional.linear(functional.gelu(y) if use_gelu else torch.relu(y), *feed[2:])

    for block, (weight, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = block(functional.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x
