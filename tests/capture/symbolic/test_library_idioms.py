"""What vision and speech models do with their sizes: one recording serves all of them, and so does one export."""

import pytest
import torch
import torch.nn.functional as F

import drypoint
from tests.helpers import assert_native, assert_same
from tests.jit.scenarios import like_eager

SHAPES = [(2, 2, 21, 26), (3, 2, 30, 19), (1, 2, 8, 8), (4, 2, 9, 15), (1, 2, 16, 33), (2, 2, 12, 11), (3, 2, 25, 24)]
WEIGHT = torch.linspace(-1, 1, 16).view(2, 2, 2, 2)


def shrunk(x):
    return F.avg_pool2d(x, 4)


def even_kernel(x):
    x = shrunk(x)
    return x + F.conv2d(x, WEIGHT, padding=1)[..., :-1, :-1]


def share_of_the_last_row(x):
    sums = shrunk(x).exp().cumsum(2)
    return sums / sums[:, :, -1:]


def merged_patches(x):
    for _ in range(2):
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        x = torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1)
    return x


def cropped_windows(x):
    x = shrunk(x).permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    batch, height, width, channels = x.shape
    x = F.pad(x, (0, 0, 0, -width % 3, 0, -height % 3))
    windows = x.view(batch, x.shape[1] // 3, 3, x.shape[2] // 3, 3, channels).transpose(2, 3).contiguous()
    mixed = windows.softmax(3).transpose(2, 3).contiguous().view(x.shape)
    return mixed[:, :height, :width].contiguous().sin()


def products_of_heads(x):
    heads = shrunk(x).transpose(1, 2)
    return F.linear((heads @ heads.mT).transpose(1, 2), WEIGHT[0, 0])


def heads_in_the_batch(x):
    rows = x[..., :4].flatten(0, 1)[None]
    return F.scaled_dot_product_attention(rows, rows, rows)


def chunks_counted_in_a_tensor(x):
    x = F.pad(x, (0, -x.shape[3] % 4))
    count = torch.div(x.shape[3], 4, rounding_mode="trunc") - 1
    return x.view(*x.shape[:3], count + 1, 4).sum(3)


def pooled_with_channels_last(x):
    return F.adaptive_avg_pool2d(F.avg_pool2d(x.contiguous(memory_format=torch.channels_last), 8), 1)


IDIOMS = [
    *(even_kernel, share_of_the_last_row, merged_patches, cropped_windows, products_of_heads, heads_in_the_batch),
    *(chunks_counted_in_a_tensor, pooled_with_channels_last),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_one_recording_serves_all_sizes(idiom):
    fast = drypoint.compile(idiom)
    for shape in SHAPES:
        x = torch.randn(shape)
        found, expected = fast(x), idiom(x)
        assert_same(found, expected)
        assert all(a == b or size == 1 for size, a, b in zip(found.shape, found.stride(), expected.stride()))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2, str(drypoint.explain(fast))


def only_for_even_quarters(x):
    x = shrunk(x)
    return x + x[..., : x.shape[3] // 2].repeat(1, 1, 1, 2)


def test_an_operator_that_needs_equal_sizes_is_guarded_by_just_that():
    fast = drypoint.compile(only_for_even_quarters)
    for width in (8, 17, 26, 35, 16, 9):
        x = torch.randn(1, 2, 4, width)
        assert_same(fast(x), only_for_even_quarters(x))
    assert drypoint.explain(fast).compiled_calls == 4
    with pytest.raises(RuntimeError, match="must match"):
        fast(torch.randn(1, 2, 4, 12))


def exported(function):
    sizes = {0: drypoint.Dim("batch"), 2: drypoint.Dim("height", min=8), 3: drypoint.Dim("width", min=8)}
    return drypoint.export(function, (torch.randn(SHAPES[0]),), dynamic_shapes=(sizes,)).module()


def halves_by_parity(x):
    x = shrunk(x)
    if x.shape[3] % 2:
        x = F.pad(x, (0, 1))
    return x[..., ::2] + x[..., 1::2]


@pytest.mark.parametrize("idiom", [merged_patches, heads_in_the_batch, chunks_counted_in_a_tensor, halves_by_parity])
def test_one_export_serves_all_sizes(idiom):
    module = exported(idiom)
    for shape in SHAPES:
        x = torch.randn(shape)
        assert_same(module(x), idiom(x))


def test_a_reshape_that_is_a_view_only_at_the_examples_number_of_windows():
    def windows(x):
        batch, channels, height, width = x.shape
        down, across = (height + 31) // 32, (width + 31) // 32
        x = F.pad(x, (0, -width % 32, 0, -height % 32)).view(batch, channels, 32, down, 32, across)
        return x.permute(0, 3, 5, 1, 2, 4).reshape(batch * down * across, channels, 32, 32).sin()

    module = exported(windows)
    for shape in SHAPES:
        assert_same(module(x := torch.randn(shape)), windows(x))


def written_copy(x, part):
    part.contiguous().add_(1)
    return x * 2


def written_source(x, part):
    copy = part.contiguous()
    x.add_(1)
    return copy * 2


def returned_copy(x, part):
    return part.contiguous()[:, : x.shape[1] // 4 * 4].contiguous()


def returned_copies(x, part):
    part = (x * 2)[:, : part.shape[1]]
    return part.contiguous(), part.contiguous()


def compared_copy(x, part):
    return x + (part.contiguous() is part)


def identified_copy(x, part):
    return x + (id(part.contiguous()) == id(part))


def hashed_copy(x, part):
    return x + len({part, part.contiguous()})


def looked_up_copy(x, part):
    return x + {(part, 0): 1}.get((part.contiguous(), 0), 0)


def labelled_copy(x, part):
    part.contiguous().label = 1
    return x + hasattr(part, "label")


def labelled_source(x, part):
    part.label = 1
    return x + hasattr(part.contiguous(), "label")


def turned_copy(x, part):
    part.contiguous().unsqueeze_(0)
    return x + part.dim()


def tracked_source(x, part):
    copy = (part := (x * 2)[:, : part.shape[1]]).contiguous()
    part.requires_grad_()
    return x + copy.requires_grad


USES = [written_copy, written_source, returned_copy, returned_copies, compared_copy, identified_copy, hashed_copy]


@like_eager
@pytest.mark.parametrize("use", [*USES, looked_up_copy, labelled_copy, labelled_source, turned_copy, tracked_source])
def test_a_crop_of_nothing_is_not_copied(wrap, use):
    fast = wrap(lambda x: use(x, x[:, : x.shape[1] // 2 * 2]))
    for width in (5, 7, 9, 8, 8, 11, 12):
        result = fast(x := torch.randn(2, width))
        (result[0] if isinstance(result, tuple) else result).mul_(3)
        yield x, result


@like_eager
def test_a_quotient_of_one_is_not_copied(wrap):
    def bump(x):
        part = x[:, : x.shape[1] // 4].clone()
        part.t().reshape(-1).add_(1)
        return part

    fast = wrap(bump)
    for width in (9, 13, 16, 5, 6, 7, 12):
        yield fast(torch.randn(3, width))


def test_what_is_learned_of_a_size_from_floats_holds_in_the_next_attempt():
    def grid(x):
        return torch.ones(int(x.shape[0] * (0.5 * x.dim()))) + torch.ones(x.shape[0] // 2)

    fast = drypoint.compile(grid)
    for length in (10, 13, 16, 21):
        assert_same(fast(torch.ones(length)), grid(torch.ones(length)))
    assert drypoint.explain(fast).compiled_calls == 2
