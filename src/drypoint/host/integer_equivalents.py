"""The ops of `ir.integers` that a program can hold, in calls of torch's. They are slow, and give no gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drypoint.ir import integers
from drypoint.ir.graph import Op
from drypoint.ir.integers import BLOCK, GROUP, NORM, SHRINK, SIGNS, TRAILER, WEIGHT


def _hadamard(x: Tensor) -> Tensor:
    """Each block of the last axis, times the Hadamard matrix."""
    for level in range(int(math.log2(BLOCK))):
        first, second = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x


def _signed(x: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, BLOCK)) * (x.new_tensor(SIGNS) / SHRINK)).flatten(-2)


def _quantise_rows(x: Tensor, *, bits: int, run: int) -> Tensor:
    x = torch.constant_pad_nd(x.detach(), (0, -x.shape[-1] % run)).unflatten(-1, (-1, run))
    if bits == 16:
        step = torch.maximum(x.double().norm(dim=-1).div(NORM).float(), x.abs().amax(-1) / 32_766)
    else:
        x = _hadamard(_signed(x))
        groups = x.unflatten(-1, (-1, 2, 2, 2))
        both_signs = groups.sum(-1).sum(-2).abs() + groups.abs().sum(-1).sum(-2)
        step = torch.maximum(x.abs().amax(-1) * (1 / 127), both_signs.amax((-2, -1)) * (0.5 / (GROUP - 2)))
    step = (step.clamp_min(integers.LEAST_STEP) + (step - step))[..., None]
    rounded = (x * (1 / step)).round().nan_to_num(0)
    total = rounded.sum(-1, keepdim=True) if bits == 8 else torch.zeros_like(step)
    words = rounded.to(torch.int16 if bits == 16 else torch.int8).contiguous().view(torch.int32)
    return torch.cat([words, step.contiguous().view(torch.int32), total.int()], -1)


def _weights(words: Tensor, bits: int) -> Tensor:
    """The integers in each column's words, as float64."""
    if bits == 16:
        return words.contiguous().view(torch.int16).double()
    stored = words.contiguous().view(torch.uint8)
    if bits == 4:
        blocks = stored.unflatten(-1, (-1, 36))
        steps, bases = blocks[..., :4].unflatten(-1, (2, 2, 1, 1)).unbind(-3)
        packed = blocks[..., 4:].unflatten(-1, (2, 4, 4))
        stored = (torch.cat([packed & 15, packed >> 4], -1) * steps + bases).flatten(-4)
    return stored.double() - WEIGHT


def _dequantise_weights(words: Tensor, *, bits: int, run: int, depth: int) -> Tensor:
    x = _weights(words, bits).float()
    return (x if bits == 16 else _signed(_hadamard(x)))[..., :depth]


def _integer_product(rows: Tensor, weights: Tensor, *, bits: int, run: int, axes: int, columns: int) -> Tensor:
    batch, shape = weights.shape[:-3], (*rows.shape[: -1 - axes], columns)
    b = _weights(weights.mT.flatten(-3, -2)[..., :columns, :], bits).unflatten(-1, (-1, run))
    rows = rows.reshape(*batch, math.prod(shape[len(batch) : -1]), b.shape[-2], rows.shape[-1])
    a = rows[..., :-TRAILER].contiguous().view(torch.int16 if bits == 16 else torch.int8).double()
    scales = rows[..., -TRAILER].contiguous().view(torch.float32).double()
    result = a.new_zeros((), dtype=torch.float32)
    for number in range(b.shape[-2]):
        sums = (a[..., number, :] @ b[..., number, :].mT).float()
        result = (sums * scales[..., number, None] + result).float()
    return result.reshape(shape)


EQUIVALENTS: dict[Op, Callable[..., Any]] = {
    integers.quantise_rows: _quantise_rows,
    integers.dequantise_weights: _dequantise_weights,
    integers.integer_product: _integer_product,
}
