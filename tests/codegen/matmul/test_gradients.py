"""The backward kernels of convolution and attention, against the operators that autograd calls."""

import math
import random

import pytest
import torch

from tests.helpers import assert_compiles

aten = torch.ops.aten


def convolution_and_gradients(x, weight, bias, *options):
    y = aten.convolution(x, weight, bias, *options)
    return y, *aten.convolution_backward(y.cos(), x, weight, bias.shape, *options, [True] * 3)


@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions_of_any_geometry(target, transposed):
    rng = random.Random(f"{target.name} {transposed}")
    for _ in range(5):
        rank, groups = rng.randint(1, 3), rng.choice([1, 1, 3])
        inputs, outputs = rng.choices([1, 1, 3, 8, 17], k=2)
        size, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, rng.randint(1, 2)))
        padding, extra = [rng.randint(0, 2) for _ in size], [rng.randrange(step) * transposed for step in stride]
        area = [d * (k - 1) + rng.choice([5, 6, 9]) for k, d in zip(size, dilation)]
        x, bias = torch.randn(rng.randint(1, 3), inputs * groups, *area), torch.randn(outputs * groups)
        channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
        options = stride, padding, dilation, transposed, extra, groups
        assert_compiles(convolution_and_gradients, x, torch.randn(*channels, *size) / 8, bias, *options)


@pytest.mark.parametrize(("images", "inputs", "outputs", "height", "width"), [(1, 48, 80, 7, 9), (12, 32, 33, 20, 19)])
def test_a_wide_three_by_three_convolution(target, images, inputs, outputs, height, width):
    x, weight = torch.randn(images, inputs, height, width), torch.randn(outputs, inputs, 3, 3) / 20
    options = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    assert_compiles(convolution_and_gradients, x, weight, torch.randn(outputs), *options, tolerance=2e-5)


def attention_and_gradients(q, k, v, mask, causal):
    y, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, attn_mask=mask)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return y, logsumexp, *backward(y.cos(), q, k, v, y, logsumexp, 0, causal, attn_mask=mask)


@pytest.mark.parametrize(
    ("queries", "keys", "head", "sharing", "masking"),
    [(64, 64, 32, 1, "causal"), (1, 9, 7, 2, None), (70, 290, 24, 1, "mask"), (281, 270, 16, 3, "causal")],
)
def test_attention(target, queries, keys, head, sharing, masking):
    q = torch.randn(2, queries, 2 * sharing, head).transpose(1, 2)
    k, v = torch.randn(2, 2, 2, keys, head)
    mask = torch.randn(2, 1, queries, keys).masked_fill(torch.rand(keys) < 0.3, -math.inf)
    mask[0, :, :, : keys // 2] = mask[1, :, :, keys // 3 :] = -math.inf
    assert_compiles(attention_and_gradients, q, k, v, mask if masking == "mask" else None, masking == "causal")
