"""Sizes and numbers that keep changing become symbols, with few recordings, and stay right at the odd values."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers

import drypoint
from tests import architectures
from tests.helpers import assert_native, assert_same
from tests.jit.scenarios import like_eager

SHAPES = [(3, 6), (5, 8), (2, 4), (1, 10), (7, 2), (4, 12), (6, 6), (1, 4)] * 2


def shifted(x):
    x[:, 1:] = x[:, :-1].clone()
    x[:, -1] = x[:, 0] * 2


PROGRAMS = {
    "halves by view": lambda x: x.view(len(x), 2, -1).transpose(1, 2).reshape(len(x), -1)[:, ::2].sum(-1),
    "halves by slice": lambda x: torch.cat([-x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1) + x,
    "halves by chunk": lambda x: sum(x.chunk(2, 1)) * x.shape[1] ** -0.5,
    "positions": lambda x: x + torch.arange(x.shape[1]) / max(x.shape[0], 2),
    "sizes let out": lambda x: (x.shape, x.numel(), x.shape[0] / 2, f"{len(x)} of {x.shape}", x[1:], x.t()),
    "sizes as data": lambda x: torch.tensor(x.shape).prod() + torch.tensor([len(x), 2.5]),
    "a copy that is a view at size 1": lambda x: x.t().contiguous().add_(1),
    "writes": shifted,
    "padding to a multiple": lambda x: F.avg_pool1d(F.pad(x, (0, -x.shape[1] % 4))[None], 4),
    "windows": lambda x: (
        F.pad(x, (0, (5 - x.shape[1] % 5) % 5)).view(len(x), -1, 5).softmax(2).flatten(1)[:, : x.shape[1]] + x
    ),
    "cutting to a multiple": lambda x: x.repeat(1, 4)[:, 1:][:, : (n := 4 * x.shape[1] - 1) - n % 7].reshape(
        len(x), -1, 7
    ),
    "a causal mask": lambda x: (x @ x.t()).masked_fill(torch.ones(len(x), len(x)).tril() == 0, -math.inf).softmax(-1),
    "resampling": lambda x: F.interpolate(x[None, None], scale_factor=2, mode="bilinear"),
    "an operator left to torch": lambda x: torch.linalg.svdvals(x) + 1,
    "a mask": lambda x: (x[x > 0].mean(), x.nonzero().shape),
}


@like_eager(recordings=4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_on_sizes(wrap, name):
    fast = wrap(PROGRAMS[name])
    for shape in SHAPES:
        x = torch.randn(shape)
        yield fast(x), x


@like_eager(recordings=3)
@pytest.mark.parametrize(
    "resample",
    [
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, scale_factor=(1.3, 0.75), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, (x.shape[2] + 3, 5), mode="bicubic", align_corners=True),
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: F.avg_pool2d(x, kernel_size=(x.shape[2], 1), stride=1),
        lambda x: F.max_pool1d(x[0].floor() + x[0] * 0, x.shape[3]),
    ],
)
def test_resampling_and_its_gradient_hold_for_any_size(wrap, resample):
    fast = wrap(lambda x: ((y := resample(x)).detach(), torch.autograd.grad(y.exp().sum(), x)))
    for size in range(4, 11):
        yield fast(torch.randn(2, 3, size, 2 * size + 1, requires_grad=True))


@like_eager(recordings=2)
@pytest.mark.parametrize("part", [lambda x: x[:, -2:], lambda x: x[:, :-3], lambda x: x[:1, -1:]])
def test_a_slice_of_a_growing_tensor(wrap, part):
    fast = wrap(lambda x: x.mul_(2) + 1)
    for length in range(6, 12):
        whole = torch.randn(3, length)
        yield fast(part(whole)), whole


@like_eager(recordings=2)
def test_a_position_in_a_cache(wrap):
    @wrap
    def attend(cache, x, position):
        cache[:, position] = x
        return cache[:, : position + 1].sum(1)

    cache = torch.zeros(4, 9)
    for position in range(8):
        yield attend(cache, torch.randn(4), position), cache


@like_eager(recordings=3)
def test_integers_keep_growing_past_any_width(wrap):
    fast = wrap(lambda x, n: (x * (n % 7), n * n * n * n, n << 40, -n // 3, n / 3, str(n), divmod(n, 3)))
    for power in range(2, 24, 2):
        yield fast(torch.randn(3), 10**power)


@like_eager(recordings=3)
def test_python_arithmetic_on_a_tensors_values(wrap):
    @wrap
    def summary(x):
        total = round(x.sum().item(), 2) if math.isfinite(x.sum()) else None
        return x * math.exp(x.mean()), total, int(x[0] * 10) % 3, abs(x.min().item()), max(x[0].item(), 0.0)

    for _ in range(8):
        yield summary(torch.randint(-9, 9, (6,)) / 8)


@torch.no_grad()
def test_an_encoder_meets_many_batches_and_lengths():
    model, draw = architectures.build("BertForMaskedLM"), random.Random(0)
    fast = drypoint.compile(model)
    for _ in range(30):
        ids = torch.randint(5, 50, (draw.randint(1, 5), draw.randint(1, 12)))
        mask = torch.ones_like(ids)
        mask[-1, draw.choice([1, 99]) :] = 0
        assert_same(fast(ids, mask), model(ids, mask))
    assert_native(fast)
    assert drypoint.explain(fast).recordings <= 4


@pytest.mark.parametrize("lengths", [(7, 12, 1, 3, 16), (1, 16, 7)])
def test_generation_with_a_growing_cache(lengths):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)).eval()
    prompts = [torch.randint(3, 99, (1, length)) for length in lengths]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}

    def texts():
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in prompts]

    expected = texts()
    model.forward = drypoint.compile(model.forward)
    assert_same(texts(), expected)
    assert_native(model.forward)
    report = drypoint.explain(model.forward)
    assert report.recordings <= 4 and report.compiled_calls == 6 * len(lengths) - report.recordings


def test_repeating_a_single_group_does_not_narrow_the_length():
    def program(x):
        return F.avg_pool1d(x, 4).transpose(1, 2)[:, 1:].repeat_interleave(4, dim=1)

    fast = drypoint.compile(program)
    for length in (20, 9, 30, 8, 14):
        x = torch.randn(2, 3, length)
        found, expected = fast(x), program(x)
        assert_same(found, expected)
        assert found.stride() == expected.stride()
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2, str(drypoint.explain(fast))
