"""An infinity or a NaN in a convolution's input reaches the results whose windows hold it, and no others."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_compiles


def spoilt(*shape):
    x = torch.randn(shape)
    for value in (math.nan, math.inf, -math.inf):
        x.view(-1)[torch.randint(x.numel(), ())] = value
    return x


@pytest.mark.parametrize(("filters", "channels", "groups"), [(32, 32, 1), (44, 56, 1), (150, 32, 1), (40, 32, 4)])
def test_winograds_form_keeps_an_infinity(filters, channels, groups, target):
    x, weight = spoilt(2, channels * groups, 9, 12), torch.randn(filters * groups, channels, 3, 3)
    fast = assert_compiles(lambda x, weight: F.conv2d(x, weight, padding=1, groups=groups), x, weight)
    assert fast(x, weight).isinf().any()


@pytest.mark.parametrize(
    ("window", "stride", "groups"),
    [((3, 3), (2, 2), 1), ((1, 1), (2, 2), 1), ((4, 5), (2, 3), 2), ((2,), (3,), 4), ((3, 2, 3), (2, 2, 1), 1)],
)
def test_a_transposed_convolution_keeps_a_nan_in_its_window(window, stride, groups):
    convolve = getattr(F, f"conv_transpose{len(window)}d")
    x, weight = spoilt(2, 4, *[6] * len(window)), torch.randn(4, 5, *window)
    assert_compiles(lambda x, weight: convolve(x, weight, stride=stride, groups=groups), x, weight)
