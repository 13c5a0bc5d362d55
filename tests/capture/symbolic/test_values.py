"""Values that steer Python, numbers that keep changing, and the corners of arithmetic."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from tests.exporting.support import assert_exports
from tests.helpers import assert_compiles, assert_native, assert_same
from tests.jit.scenarios import compare, like_eager, outcome, revisiting


def draw(values, count):
    return torch.tensor(values)[torch.randperm(count) % len(values)]


@like_eager(recordings=3)
def test_each_path_of_a_branch_gets_a_variant(wrap):
    total, log = torch.zeros(3), []

    @wrap
    def route(x):
        total.add_(x)
        log.append("in")
        if x.sum() > 0:
            return x.exp() if (x > 1).all() else x.sin()
        return total.mul_(0.5)

    for level in [2.0, 0.5, -2.0] * 5:
        yield route(level + torch.rand(3) / 4), total, log


@like_eager(recordings=2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max().item(),
        lambda x: (x.sum().item() * 2, float(x[0]), x.tolist()),
        lambda x: x * math.sqrt(x.abs().sum().item()),
        lambda x: x * sum(x.tolist()),
        lambda x: x + int(x.abs().sum() * 100),
        lambda x: x[x.argmax().item()],
        lambda x: x[x.argmax()],
        lambda x: x[: x.argmax().item()].sum(),
        lambda x: torch.tensor([x[0], x[1] * 2]),
        lambda x: torch.full((2,), x[0].item()),
    ],
)
def test_items_stay_inside_the_call(wrap, function):
    fast = wrap(function)
    for _ in range(12):
        yield fast(torch.randn(40))


@like_eager(recordings=4)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.nonzero(),
        lambda x: x[x > 0] * 2,
        lambda x: x[x[:, 0] > 0].softmax(1).sum(0),
        lambda x: x.masked_select(x > 0).mean(),
        lambda x: torch.where(x > 0),
        lambda x: x.long().unique(),
        lambda x: len(x[x > 0]),
        lambda x: x.index_put((x > 0,), x[x > 0].neg()),
        lambda x: x.repeat_interleave((x[:, 0] > 0).long() * 2, dim=0),
    ],
)
def test_sizes_that_depend_on_data(wrap, function):
    fast = wrap(function)
    for shift in [0] * 10 + [-9, 9, 0]:
        yield fast((torch.randn(20, 3) * 3 + 3 * shift).round())


@like_eager
def test_a_loop_whose_length_depends_on_data(wrap):
    @wrap
    def halvings(x):
        count = 0
        while x.max() > 1:
            x, count = x / 2, count + 1
        return x, count

    for top in revisiting(0.5, 3.0, 7.0):
        yield halvings(torch.tensor([top, 0.1]))


@like_eager(recordings=3)
def test_a_temperature_and_a_counter_become_inputs(wrap):
    state = types.SimpleNamespace(calls=0)

    @wrap
    def sample(x, temperature, step):
        state.calls += 1
        return (x / temperature).softmax(0) * (1 - 0.9**state.calls) + step, temperature * 2, state.calls

    for step in range(30):
        yield sample(torch.randn(5), 1 + step / 7, step), vars(state)


@like_eager(recordings=5)
def test_a_changing_number_still_steers(wrap):
    fast = wrap(lambda x, step: x * step if step % 4 else x - min(step, 10))
    for step in range(30):
        yield fast(torch.randn(3), step)


@like_eager
def test_a_changing_number_keeps_pythons_arithmetic(wrap):
    fast = wrap(lambda x, n: (x + n % 7, n * n * n, n // -3, n / 3, str(n), isinstance(n, int)))
    for n in [1, 2, 3, 3, -8, 2**40, 2**70, 5]:
        yield fast(torch.randn(3), n)
    divided = wrap(lambda x, t: x * (1 / t))
    for t in [1.0, 2.0, 3.0, 4.0, 0.0, math.inf]:
        yield outcome(divided, torch.randn(3), t)


@like_eager(recordings=4)
def test_sizes_that_keep_changing(wrap):
    fast = wrap(nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True).requires_grad_(False))
    for batch, length in torch.randint(1, 12, (20, 2)).tolist():
        yield fast(torch.randn(batch, length, 16))


@like_eager
def test_type_promotion(wrap):
    fast = wrap(lambda a, b: (a.ldexp(b), a * b, a + b[0], a * 0.5, a.where(b > 1, b), torch.cat([a, b]), a.sum()))
    pairs = (
        (torch.int64, torch.bfloat16),
        (torch.half, torch.float),
        (torch.bool, torch.half),
        (torch.float, torch.double),
    )
    for dtypes in revisiting(*pairs):
        yield fast(*(torch.randint(4, (9,)).to(dtype) for dtype in dtypes))


@like_eager(tolerance=0)
def test_nan_and_infinity_pass_through(wrap):
    @wrap
    def extremes(a, b):
        pairs = a.clamp(max=b), a.maximum(b), b.minimum(a), a.fmax(b), ~(a < b)
        return *pairs, a.clamp(min=-1), a.relu(), a.amax(), a.argmax(), a.argmin(), a * 0, a - a, a / a, a == a

    special, finite = [math.nan, math.inf, -math.inf, 0.0, 2.5, -4.0], [1.0, -2.0, 3.5]
    for a, b in revisiting((finite, finite), (special, finite), (finite, special), (special, special)):
        yield extremes(draw(a, 37), draw(b, 37))


@like_eager(tolerance=0)
def test_remainders_are_exact(wrap):
    fast = wrap(lambda a, b: (a % b, a.fmod(b)))
    for n in revisiting(37, 3):
        yield fast(draw([4e18, -6e15, 3e9, 9.25, -9.25, 0.0], n), draw([7.0, -11.0, 0.3, math.inf, -math.inf], n))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: (x[i], x[:, [-1, -3]], x[-2], x[-50:-1], x.index_put((i,), torch.tensor(0.0))),
        lambda x, i: x.index_add(0, i, x[:3] * 2),
        lambda x, i: x.gather(0, i[:, None].expand(3, 4)),
        lambda x, i: F.embedding(i, x),
    ],
)
@like_eager
def test_negative_indices_wrap_or_raise(wrap, function):
    fast = wrap(function)
    for shift in revisiting(0, -5):
        yield outcome(fast, torch.randn(5, 4), torch.randperm(5)[:3] + torch.tensor([0, shift, 0]))


@pytest.mark.filterwarnings("ignore:var_mean")
def test_reductions_of_nothing():
    def scenario(wrap):
        fast = wrap(
            lambda x: (*torch.var_mean(x, 0), x.mean(), x.prod(0), x.all(), x.T @ x, x.softmax(0), x.logsumexp(0))
        )
        largest = wrap(lambda x: x.amax(0))
        for rows in revisiting(0, 4, 1):
            yield fast(torch.randn(rows, 3)), outcome(largest, torch.randn(rows, 3))

    assert all(report.compiled_calls for report in compare(scenario, whole=False))


@like_eager(whole=False)
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(3, 3, dtype=torch.complex64).conj(),
        lambda: torch.randn(3, 3).relu().to_sparse(),
        lambda: torch.randn(3, 3).to(torch.float8_e4m3fn),
        lambda: torch.randn(3, 3, dtype=torch.complex64).conj().imag,
        lambda: torch.randn(3, 3).as_subclass(type("Marked", (torch.Tensor,), {})),
        lambda: torch.empty(3, 3, device="meta"),
    ],
    ids=["complex", "sparse", "float8", "negated", "subclass", "meta"],
)
def test_other_dtypes_layouts_and_devices(wrap, make):
    fast = wrap(lambda x: (x.to(torch.promote_types(x.dtype, torch.float) if x.itemsize > 1 else torch.float) * 2).t())
    for x in [torch.randn(3, 3)] * 2 + [make() for _ in range(3)]:
        y = fast(x)
        yield type(y).__name__, y.layout, y.shape if y.is_meta else y.to_dense().as_subclass(torch.Tensor)


@like_eager
def test_a_custom_backward_given_one_tensor_twice(wrap):
    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(context, p, q):
            context.save_for_backward(q)
            return p.round() + q.sin()

        @staticmethod
        def backward(context, gradient):
            return gradient * 5, gradient * context.saved_tensors[0].cos()

    fast = wrap(lambda p, q: Blend.apply(p, q) + Blend.apply(p, p))
    for same in revisiting(False, True):
        p = torch.randn(4, requires_grad=True)
        q = p if same else torch.randn(4, requires_grad=True)
        fast(p, q).sum().backward()
        yield p.grad, q.grad


@like_eager
@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adadelta, torch.optim.Rprop])
def test_an_optimizers_counters_advance(wrap, kind):
    weight = nn.Parameter(torch.randn(5))
    optimizer = kind([weight], lr=0.05)
    step = wrap(optimizer.step)
    for _ in range(5):
        weight.grad = torch.randn(5)
        yield step(), weight, optimizer.state_dict()


@like_eager
def test_an_optimizers_closure_runs_once_with_grad(wrap):
    net, modes = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.8, nesterov=True)

    @wrap
    def step(x, y):
        def evaluate():
            modes.append(torch.is_grad_enabled())
            optimizer.zero_grad()
            loss = F.mse_loss(net(x), y)
            loss.backward()
            return loss

        return optimizer.step(evaluate)

    for _ in range(5):
        yield step(torch.randn(6, 3), torch.randn(6, 1)), net.state_dict(), modes


@like_eager(whole=False)
def test_a_scheduler_that_watches_a_metric(wrap):
    weight = nn.Parameter(torch.randn(4))
    optimizer = torch.optim.Adam([weight], lr=torch.tensor(0.5))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.25, patience=1)
    step = wrap(lambda metric: (optimizer.step(), scheduler.step(metric)))
    for metric in torch.tensor([9, 8, 7, 7.5, 7.25, 7.75, 8.5, 3, 4, 5, 2]):
        weight.grad = torch.randn(4)
        yield step(metric), weight, optimizer.state_dict(), scheduler.state_dict()


@pytest.mark.parametrize("drop", [torch.nn.functional.dropout, torch.nn.functional.dropout2d])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_dropout_rate_that_keeps_changing_is_a_run_time_number(drop, inplace):
    def function(x, rate, training=True):
        y = drop(x.sin().transpose(2, 3), rate, training, inplace)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)

    def results(function, *args):
        torch.manual_seed(0)
        return function(x, *args), torch.get_rng_state()

    fast, x = drypoint.compile(function, fullgraph=True), torch.randn(3, 4, 5, 2, requires_grad=True)
    for rate in (0.1, 0.2, 0.3, 0.5, 0.7, 0.9):
        assert_same(results(fast, rate), results(function, rate), 1e-6)
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2
    for args in [(0.0,), (1.0,), (0.4, False)] * 2:
        assert_same(results(fast, *args), results(function, *args), 1e-6)


def test_an_empty_random_tensor_is_recorded():
    def function(x):
        return x + 1, torch.randint(2, 10, (0, 5, 0)), torch.rand(3, 0, 2)

    assert_compiles(function, torch.ones(2))


@pytest.mark.parametrize("quantile", [torch.quantile, torch.Tensor.nanquantile])
def test_a_quantile_out_of_range_raises_as_in_eager(quantile):
    x = torch.randn(9)
    fast = assert_compiles(lambda x, q: quantile(x, q=q), x, torch.tensor([0.5, 0.2]))
    for level in (-0.01, 1.01, math.nan):
        with pytest.raises(RuntimeError, match="q values must be in the range"):
            fast(x, torch.tensor([0.5, level]))


def test_a_slice_exports_for_any_end_that_a_tensor_holds():
    def cut(x, end):
        return x[..., : int(end)] * 2

    assert_exports(cut, *[(torch.randn(2, 6), torch.tensor(end)) for end in (3, 0, 6, 9, -2, -6, -9)])
