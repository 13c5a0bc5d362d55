"""Views, overlap and changes in place."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from tests.jit.scenarios import compare, like_eager, outcome, revisiting


def shares(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.parametrize("shifts", [(None, 6, 2, 0), (0, 2, 6, None)])
def test_inputs_that_come_to_overlap(shifts):
    def scenario(wrap):
        fast = wrap(lambda a, b: b * 3 + a.sub_(1.5) * b)
        for shift in revisiting(*shifts):
            pool = torch.randn(12)
            b = torch.randn(6) if shift is None else pool[shift : shift + 6]
            yield fast(pool[:6], b), pool, b

    [report] = compare(scenario, whole=False)
    assert report.compiled_calls >= 4, str(report)


@like_eager
def test_one_tensor_given_twice(wrap):
    fast = wrap(lambda a, b: (a.mul_(2) + b, a is b))
    for same in revisiting(False, True):
        a = torch.randn(3)
        yield fast(a, a if same else torch.randn(3)), a


@like_eager(whole=False)
def test_an_attribute_rebound_to_another_view(wrap):
    net = nn.Module()
    net.table = torch.zeros(5, 3)
    fast = wrap(lambda x: net.column.add_(x.square()).sum() + net.table.sum(0))
    for column in revisiting(0, 2, 1):
        net.column = net.table[:, column]
        yield fast(torch.randn(5)), net.table


@like_eager
def test_a_prefix_of_any_length_is_written(wrap):
    memory = torch.zeros(6, 2)

    @wrap
    def store(rows):
        memory[: len(rows)] = rows
        return memory.cumsum(0)

    for length in revisiting(6, 4, 1, 0):
        yield store(torch.randn(length, 2)), memory


@like_eager
def test_ops_that_may_return_their_input(wrap):
    @wrap
    def change(x):
        F.dropout(x, 0.3, training=False).mul_(3)
        x.contiguous().add_(1)
        x.float().neg_()
        x.reshape(-1)[0] = 9
        return x.sum(0), x.contiguous() is x

    for layout in revisiting(torch.clone, torch.t, torch.Tensor.double):
        x = layout(torch.randn(3, 3))
        yield change(x), x


@like_eager
def test_copies_hold_the_old_values(wrap):
    @wrap
    def shuffle(backup, live, left, right):
        backup[:] = live[:]
        live.mul_(0.5).add_(2)
        held = left.clone()
        left.copy_(right)
        right.copy_(held)
        live.copy_(live.flip(1))
        backup[:, 1:] = backup[:, :-1].clone()
        return live - backup

    for _ in range(4):
        args = torch.randn(2, 39), torch.randn(2, 39), torch.randn(2, 39), torch.randn(2, 39)
        yield shuffle(*args), args


@like_eager
def test_returned_views_stay_views(wrap):
    @wrap
    def views(x):
        y = x * 3
        return x[1:, ::2], x.t(), x.detach(), x, y, y[2], y

    for start in revisiting(0, 2):
        pool = torch.randn(6, 4)
        x = pool[start : start + 3]
        corner, turned, detached, same, y, row, again = results = views(x)
        corner.fill_(7.0)
        row.zero_()
        x[0] = -1.0
        yield results, pool, y is again, same is x, shares(turned, x), shares(detached, x)
        yield corner.storage_offset(), corner.stride()


@like_eager
def test_no_result_shares_memory_unless_it_does_in_eager(wrap):
    fast = wrap(lambda x: (x.clone(), x + 0, x.exp(), x.exp(), torch.zeros(3), torch.tensor([1.0, 2.0, 3.0])))
    kept = []
    for _ in range(4):
        x = torch.randn(3)
        kept += [x, *fast(x)]
        for number, tensor in enumerate(kept):
            tensor.add_(number)
        yield kept


@like_eager
def test_results_have_eagers_strides(wrap):
    conv = nn.Conv2d(4, 4, 1).requires_grad_(False)
    fast = wrap(lambda x: (x.relu(), conv(x), x.mT + 1, torch.cat([x, x]), F.max_pool2d(x, 2), x[:, :1].expand_as(x)))
    for layout in revisiting(torch.contiguous_format, torch.channels_last):
        yield [(y, y.stride()) for y in fast(torch.randn(2, 4, 6, 6).to(memory_format=layout))]


@like_eager
def test_indexed_writes_on_an_expanded_tensor(wrap):
    @wrap
    def write(row, i, values):
        grid = row.expand(6, 5)
        return (
            grid.index_add(0, i, values),
            grid.index_fill(0, i, -9),
            grid.index_put((i,), values),
            grid.index_copy(0, i, values),
        )

    for _ in range(4):
        row = torch.randn(1, 5)
        yield write(row, torch.randperm(6)[:2], torch.randn(2, 5)), row


@like_eager(whole=False)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t_(),
        lambda x: x.unsqueeze_(0) + 1,
        lambda x: x.resize_(2).mul_(2),
        lambda x: x.requires_grad_() * 2,
        lambda x: setattr(x, "data", x * 2),
        lambda x: x.data.add_(1),
        lambda x: x.view(torch.int32).add_(1),
        lambda x: torch.mul(x, 2, out=x),
        lambda x: torch.cumsum(x, 0, out=torch.empty(0)),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].expand(3, 2).add_(1),
        lambda x: x.as_strided((2,), (1,), 0).zero_(),
        lambda x: setattr(x, "note", "seen"),
    ],
)
def test_unusual_changes_to_an_input(wrap, function):
    fast = wrap(function)
    for _ in range(4):
        pool = torch.randn(4, 2)
        x = pool[1:]
        yield outcome(fast, x), x, x.stride(), x.requires_grad, vars(x), pool


@like_eager(whole=False)
def test_the_strides_of_a_gradient_that_torch_computes_otherwise_for_stand_ins(wrap):
    def gradient(reflectors, scales, x):
        return torch.autograd.grad(torch.ormqr(reflectors, scales, x).sum(), reflectors)[0]

    fast = wrap(gradient)
    for _ in range(3):
        reflectors, scales = torch.geqrf(torch.randn(4, 4))
        found = fast(reflectors.requires_grad_(), scales, torch.randn(4, 3))
        yield found, found.stride()


@like_eager(whole=False)
def test_a_reshape_is_a_view_where_two_products_of_sizes_happen_to_be_equal(wrap):
    fast = wrap(lambda x, z: x.flatten(1)[:, : z.numel()].reshape(-1).add_(1))
    for sizes in [(5, 3, 2, 2), (6, 4, 3, 3), (7, 5, 4, 5), (7, 6, 3, 5), (4, 6, 3, 8), (4, 9, 6, 6), (7, 7, 2, 3)]:
        x = torch.zeros(3, *sizes[:2])
        yield shares(fast(x, torch.zeros(sizes[2:])), x), x


@pytest.mark.parametrize("sizes", [[(2, 3), (3, 5), (4, 3), (4, 4), (3, 6)], [(2, 4), (3, 6), (4, 5), (3, 6), (3, 5)]])
@like_eager
def test_a_slice_with_a_step_is_reshaped_without_a_copy_at_some_sizes(wrap, sizes):
    written = wrap(lambda x: ((y := x * 2), y[:, ::2].reshape(-1).add_(1))[0])
    returned = wrap(lambda x: (x * 2)[:, ::2].flatten())
    for size in sizes:
        yield written(torch.randn(size)), returned(torch.randn(size)).stride()


@like_eager
def test_a_transpose_is_reshaped_without_a_copy_where_its_sizes_are_equal(wrap):
    fast = wrap(lambda x: ((y := x * 2), y.t().reshape(y.shape).add_(1))[0])
    derived = wrap(lambda x: x.t().reshape(x.shape) * 2)
    for size in [(2, 3), (3, 5), (4, 3), (4, 4), (2, 5)]:
        yield fast(torch.randn(size)), derived(torch.randn(size)).stride()


@pytest.mark.parametrize(
    "reshaped", [lambda x: x.t().reshape(-1, 2), lambda x: torch.stack([x, x], 2).permute(2, 0, 1)[..., ::3].flatten(1)]
)
@like_eager
def test_later_results_lie_as_a_reshape_does_that_is_a_view_at_some_sizes(wrap, reshaped):
    fast = wrap(lambda x: torch.dropout(reshaped(x), 0.5, True))
    for size in [(4, 6), (5, 8), (6, 10), (3, 14), (2, 12), (2, 12)]:
        yield (result := fast(torch.randn(size))), result.stride()


def windows(x):
    batch, rows, columns = x.shape[:3]
    return x.view(batch, rows, 2, columns, 2, 1).transpose(2, 3).reshape(batch * rows * columns, 4, 1)


def folded(x):
    batch, rows, columns = x.shape[:3]
    return x.view(batch, 2, rows * columns, 2).transpose(1, 3).reshape(batch * 2 * rows, columns, 2)


@pytest.mark.parametrize("reshaped", [windows, folded])
@like_eager
def test_merged_axes_lie_as_in_eager_whichever_sizes_are_1(wrap, reshaped):
    fast = wrap(lambda x: reshaped(x) * 2)
    for size in [(5, 6, 7), (3, 4, 5), *itertools.product((3, 1), repeat=3)]:
        result = fast(torch.randn(*size, 4))
        yield result, [step for step, length in zip(result.stride(), result.shape) if length > 1]


def test_windows_need_no_recording_for_a_single_column():
    fast = drypoint.compile(lambda x: windows(x).sum(1), fullgraph=True)
    for size in [(5, 6, 7), (3, 4, 5), (3, 4, 1), (3, 4, 2)]:
        torch.testing.assert_close(fast(x := torch.randn(*size, 4)), windows(x).sum(1))
    assert drypoint.explain(fast).compiled_calls == 2


@pytest.mark.parametrize(
    "inner",
    [
        lambda x: drypoint.cond(x[0, 0] > 0, lambda: x.t() * 2, lambda: x.t() + 1),
        lambda x: drypoint.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * 2), (torch.tensor(0), x.t()))[1],
    ],
)
@like_eager
def test_what_is_inside_a_cond_keeps_its_strides(wrap, inner):
    fast = wrap(lambda x: drypoint.cond(x.sum() > 0, lambda: inner(x) + 1, lambda: x.t().contiguous()))
    for sign in revisiting(1, -1):
        yield (result := fast(sign * torch.ones(3, 4))), result.stride()


@like_eager
def test_map_gives_its_function_rows_that_lie_as_in_eager(wrap):
    fast = wrap(lambda x: drypoint.map(lambda row: torch.dropout(row, 0.5, True), x))
    for length in (3, 3, 5):
        yield fast(torch.randn(length, 4, 3).mT)


@like_eager
def test_a_loop_of_conds_may_hand_on_what_it_was_given(wrap):
    @wrap
    def f(x):
        def turn(count, h):
            return count + 1, drypoint.cond(h[0] > 0, lambda: h * 2, lambda: h)

        drypoint.while_loop(lambda count, _: count < 2, turn, (0, y := x * 1))[1].add_(1)
        return y

    for sign in revisiting(1, -1):
        yield f(sign * torch.ones(2))
