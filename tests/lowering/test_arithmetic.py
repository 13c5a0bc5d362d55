"""Eager's rules of promotion, overflow and division, and the accuracy of the functions that we work out ourselves."""

import itertools
import math

import pytest
import torch
from torch import special

import drypoint
from tests.helpers import assert_compiles, assert_native

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, torch.float32, torch.float64]


def extremes(dtype):
    if dtype.is_floating_point:
        limit = torch.finfo(dtype).max
        return torch.tensor(
            [0, -0.0, 1, -1, 0.5, -2.5, 7, -7, limit, -limit, math.inf, -math.inf, math.nan], dtype=dtype
        )
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 7, 63, limits.max]).to(dtype)


def assert_each_close(function, *args, rtol=0.0, atol=0.0):
    """Element by element, so that a large one hides no error in a small one."""
    fast = drypoint.compile(function, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(fast(*args), function(*args), rtol=rtol, atol=atol, equal_nan=True)
    assert_native(fast)


def test_promotion_between_tensors_scalars_and_numbers():
    vectors = [torch.tensor([0, 1, 100]).to(dtype) for dtype in DTYPES]

    def products(vectors, scalars):
        pairs = itertools.product(vectors, [*vectors, *scalars, True, 3, 2.5])
        return [a * b for a, b in pairs]

    assert_each_close(products, vectors, [vector[2] for vector in vectors])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_divide_as_in_eager(dtype):
    def arithmetic(a, b, divisor):
        ratios = a // divisor, a % divisor, a.fmod(divisor), a.div(divisor, rounding_mode="trunc")
        return a + b, a - b, a * b, -a, a.abs(), a << b, a >> b, a**3, a / b, *ratios

    values = extremes(dtype)
    # The lowest value over -1 traps in eager.
    assert_each_close(arithmetic, values[:, None], values, values.where((values != 0) & (values != -1), 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_and_infinity_go_where_they_do_in_eager(dtype):
    def arithmetic(a, b):
        bounds = a.maximum(b), a.minimum(b), a.fmax(b), a.clamp(b, b + 1), a.relu(), a.sign(), a.nan_to_num()
        return a / b, a // b, a**b, a.copysign(b), a.xlogy(b), a.logaddexp(b), a.heaviside(b), *bounds, *a.frexp()

    values = extremes(dtype)
    assert_each_close(arithmetic, values[:, None], values, rtol=1e-6)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_divisor_of_zero_raises(divide):
    fast = assert_compiles(lambda a, b: divide(a, b), torch.tensor([7, -7]), torch.tensor([2, 3]))
    with torch.no_grad(), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(torch.tensor([7, -7]), torch.tensor([2, 0]))


WIDE = torch.cat([sign * torch.logspace(-8, 2.5, 400, dtype=torch.float64) for sign in (1, -1)])
TAILS = torch.logspace(-15, 0, 300, dtype=torch.float64)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.digamma, WIDE),
        (lambda x: torch.polygamma(1, x), WIDE),
        (lambda x: torch.polygamma(4, x), WIDE),
        (lambda x: special.zeta(x.abs() + 1.01, x.abs().flip(0)), WIDE.clamp(-20, 20)),
        (torch.erfinv, torch.cat([TAILS, TAILS - 1, TAILS + 1])),
        (special.ndtri, torch.cat([TAILS**20, TAILS, 1 - TAILS])),
        (lambda x: (special.erfcx(x), special.log_ndtr(x)), WIDE),
        (lambda x: (special.i0(x), special.i0e(x), special.i1(x), special.i1e(x)), WIDE),
    ],
)
def test_special_functions_are_accurate(function, x):
    assert_each_close(function, x, rtol=1e-8, atol=1e-290)


def test_windows_and_frequencies():
    def vectors(x):
        size = x.shape[0]
        windows = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
        made = [window(size, periodic) for window in (*windows, torch.kaiser_window) for periodic in (True, False)]
        return [x * vector for vector in (*made, torch.fft.fftfreq(size, 0.5))], torch.fft.rfftfreq(size)

    for size in (1, 2, 9):
        assert_each_close(vectors, torch.ones(size), atol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_of_no_elements_fill_their_whole_result(dynamic):
    def reductions(x):
        return x.sum(0), x.prod(0), x.all(0), x.logsumexp(0), x.mean(0)

    assert_compiles(reductions, torch.randn(0, 3, 8), options={"dynamic": dynamic})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factors", [{}, {"alpha": 0.01, "beta": 300}, {"alpha": 700, "beta": 0}])
def test_addr_rounds_half_floats_after_each_step(dtype, factors):
    torch.manual_seed(0)
    bias, a, b = ((torch.randn(shape) * scale).to(dtype) for shape, scale in (((9, 37), 2e4), (9, 300), (37, 200)))
    assert_each_close(lambda *given: torch.addr(*given, **factors), bias, a, b)


def test_float16_overflows_inside_an_operator_where_it_does_in_eager():
    def functions(x):
        losses = torch.nn.functional.mse_loss(x, x.flip(1)), torch.nn.functional.soft_margin_loss(x / 20, -x.sign())
        return *losses, x.cross(x + 1, 1), torch.ldexp(x / 9000, x / 16), x.t().prod(0)

    x = torch.zeros(9, 3, dtype=torch.float16)
    x[0] = torch.tensor([300, 290, 0])
    assert_compiles(functions, x, native=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_positions_in_half_floats_pick_what_eager_picks(dtype):
    def sample(image, grid):
        pooled = torch.nn.functional.fractional_max_pool2d(image, 3, 41, _random_samples=grid[:, 0, :2].abs())
        nearest = torch.nn.functional.grid_sample(image * 2, grid, "nearest", align_corners=False)
        return pooled, nearest, grid.histc(333, -1, 1)

    torch.manual_seed(0)
    image, grid = torch.randn(1, 2, 90, 90).to(dtype), (torch.rand(1, 40, 40, 2) * 2 - 1).to(dtype)
    assert_compiles(sample, image, grid, native=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_next_half_float_is_another_one(dtype):
    fast, x = drypoint.compile(lambda x: torch.nextafter(x, x * 2) - x), torch.ones(5, dtype=dtype)
    for _ in range(3):
        assert fast(x).tolist() == [torch.finfo(dtype).eps] * 5
    assert drypoint.explain(fast).compiled_calls == 2


@pytest.mark.parametrize("space", [torch.linspace, torch.logspace])
def test_a_space_of_one_step_ignores_its_end(space):
    for end in (math.inf, math.nan):
        assert_each_close(lambda end: space(2, end, 1), torch.tensor(end))


def test_a_group_norm_rejects_sizes_that_are_not_those_of_its_input():
    fast = drypoint.compile(lambda x, area: torch.native_group_norm(x, None, None, 1, 6, area, 2, 0.5))
    for length in (3, 4, 5, 7):
        fast(torch.randn(1, 6, length), length)
    assert_native(fast)
    with pytest.raises(RuntimeError, match="numel"):
        fast(torch.randn(1, 6, 8), 9)
