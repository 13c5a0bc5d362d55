"""The ops of `ir.integers`, in calls of torch's. They are slow, and give no gradient."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drypoint.ir import integers
from drypoint.ir.graph import Op
from drypoint.ir.integers import BLOCK, GROUP, NIBBLE_GROUP, NORM, SHRINK, SIGNS, TRAILER, WEIGHT


def _hadamard(x: Tensor) -> Tensor:
    """Each block of the last axis, times the Hadamard matrix."""
    for level in range(int(math.log2(BLOCK))):
        first, second = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x


def _signed(x: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, BLOCK)) * (x.new_tensor(SIGNS) / SHRINK)).flatten(-2)


def _step_for_norm(runs: Tensor) -> Tensor:
    """The least step at which each run keeps within 16 bits and within `NORM`."""
    return torch.maximum(runs.double().norm(dim=-1).div(NORM).float(), runs.abs().amax(-1) / 32_766)


def _usable(step: Tensor) -> Tensor:
    """The step, but never too small to divide by, and NaN in place of an infinity."""
    return step.clamp_min(integers.LEAST_STEP) + (step - step)


def _quantise_rows(x: Tensor, *, bits: int, run: int) -> Tensor:
    x = torch.constant_pad_nd(x.detach(), (0, -x.shape[-1] % run)).unflatten(-1, (-1, run))
    if bits == 16:
        step = _step_for_norm(x)
    else:
        x = _hadamard(_signed(x))
        groups = x.unflatten(-1, (-1, 2, 2, 2))
        both_signs = groups.sum(-1).sum(-2).abs() + groups.abs().sum(-1).sum(-2)
        step = torch.maximum(x.abs().amax(-1) * (1 / 127), both_signs.amax((-2, -1)) * (0.5 / (GROUP - 2)))
    step = _usable(step)[..., None]
    rounded = (x * (1 / step)).round().nan_to_num(0)
    total = -WEIGHT * rounded.sum(-1, keepdim=True) if bits == 8 else torch.zeros_like(step)
    words = rounded.to(torch.int16 if bits == 16 else torch.int8).contiguous().view(torch.int32)
    return torch.cat([words, step.contiguous().view(torch.int32), total.int()], -1)


def _quantise_weights(weight: Tensor, *, bits: int, run: int, panel: int) -> list[Tensor]:
    runs = torch.constant_pad_nd(weight.detach(), (0, -weight.shape[-1] % run)).flatten(-2).unflatten(-1, (-1, run))
    if bits == 16:
        step = scales = _usable(_step_for_norm(runs).amax(-1))
    else:
        runs = _hadamard(_signed(runs))
        step = _usable(runs.abs().amax((-2, -1)) * (1 / WEIGHT))
        scales = step * (SHRINK * SHRINK // BLOCK)  # the rotation of both operands divides their product by that
    x = (runs.flatten(-2) * (1 / step[..., None])).nan_to_num(0)
    if bits == 16:
        stored = x.round().to(torch.int16)
    else:
        stored = ((x + WEIGHT).round() if bits == 8 else _in_nibbles(x + WEIGHT)).to(torch.uint8)
    words, columns = stored.contiguous().view(torch.int32), weight.shape[-3]
    padded = torch.arange(columns + -columns % panel).clamp_max(columns - 1)  # the last panel repeats the last column
    return [words[..., padded, :].unflatten(-2, (-1, panel)).mT, scales]


def _in_nibbles(x: Tensor) -> Tensor:
    """The bytes of each column's blocks. Each group gets the best of six steps and bases, as in generated code."""
    x = x.unflatten(-1, (-1, 2, NIBBLE_GROUP))
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)

    def nibbles(step: Tensor, base: Tensor) -> Tensor:
        return ((x - base) * (1 / step)).clamp(0, 15).round()

    tried = []
    for shift, larger in itertools.product((-1 / 3, 0, 1 / 3), (0, 1)):
        step = (((high - low) * (1 / 15.5) - 0.5).round() + larger).clamp(1, 2 * WEIGHT // 15)
        base = (low + high) * 0.5 + step * (shift - 7.5)
        left = x - base - nibbles(step, base) * step
        moved = (base + left.mean(-1, keepdim=True)).round().clamp_min(0).minimum(2 * WEIGHT - step * 15)
        tried.append(((left + base - moved).square().sum(-1, keepdim=True), step, moved))
    errors, steps, bases = map(torch.stack, zip(*tried))
    step, base = (part.gather(0, errors.argmin(0, keepdim=True))[0] for part in (steps, bases))
    first, second = nibbles(step, base).unflatten(-1, (4, 2, 4)).unbind(-2)
    return torch.cat([torch.cat([step, base], -1).flatten(-2), (first + 16 * second).flatten(-3)], -1).flatten(-2)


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
    integers.quantise_weights: _quantise_weights,
    integers.dequantise_weights: _dequantise_weights,
    integers.integer_product: _integer_product,
}
