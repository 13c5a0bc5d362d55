"""Python's numbers behave as Python's and as in eager's operators, also once they have become run-time inputs."""

import pytest
import torch
import torch.nn.functional as F

import drypoint
from tests.helpers import assert_compiles
from tests.jit.scenarios import like_eager, outcome

PRIME = 1_000_003


@pytest.mark.parametrize(
    ("source", "formula"),
    [
        ("argument", lambda n: n * n * n % PRIME + min(n**3, 7)),
        ("argument", lambda n: n * 2**31 * 2**31 * 8 % PRIME),
        ("argument", lambda n: -n // 10**9 // 10**9 // 10**9),
        ("item", lambda n: (n * n * n + n) // PRIME),
        ("size", lambda n: n * n * n % PRIME),
    ],
)
@like_eager
def test_integers_do_not_wrap(wrap, source, formula):
    give, take = {
        "argument": (int, int),
        "item": (torch.tensor, torch.Tensor.item),
        "size": (lambda n: torch.empty(n, dtype=torch.uint8), len),
    }[source]
    fast = wrap(lambda x, given: x + formula(take(given)))
    for n in (2, 3, 4, 3_000_000, 3_000_001, 5):
        yield fast(torch.zeros(2, dtype=torch.int64), give(n))


def test_an_exported_program_raises_where_an_integer_would_wrap():
    program = drypoint.export(
        lambda x: x[:1] + len(x) ** 2 * len(x) ** 2 % PRIME,
        (torch.zeros(4, dtype=torch.int64),),
        dynamic_shapes=({0: drypoint.Dim("n")},),
    )
    module = program.module()
    assert module(torch.zeros(100, dtype=torch.int64)).item() == 100**4 % PRIME
    with pytest.raises(Exception, match="out of range"):
        module(torch.zeros(100_000, dtype=torch.int64))


@pytest.mark.parametrize(
    ("function", "dtype", "numbers", "late"),
    [
        (lambda x, n: x.clamp(max=n), torch.uint8, (2, 3, 255, 256, -255, -256, 4), False),
        (lambda x, n: x**n, torch.int8, (2, 3, 4, 128, 5), True),
        (lambda x, n: x.clamp(min=n), torch.float16, (1.5, 2.5, 65504.0, 7e4, -7e4, float("inf")), True),
        (lambda x, n: x.add(x, alpha=n), torch.float32, (1.5, 2.5, 3.5, 1e39, 4.5), False),
        (lambda x, n: F.threshold(x, 50, n), torch.int16, (1.5, 2.5, 3.5, 4e4, float("nan")), False),
    ],
)
@like_eager
def test_a_changing_number_that_overflows_the_dtype_raises(wrap, function, dtype, numbers, late):
    fast = wrap(lambda x, n: function(x, n.item() if late else n))
    for n in numbers:
        held = torch.tensor(n, dtype=torch.float64 if isinstance(n, float) else torch.int64)
        yield outcome(fast, torch.tensor([1, 100, 127], dtype=dtype), held if late else n)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@like_eager(tolerance=0)
def test_a_number_is_rounded_to_a_half_float_where_eager_rounds_it(wrap, dtype):
    fast = wrap(lambda x, n: [x % n, n % x, x.fmod(n), x - n, n - x, x * n, F.hardshrink(x, n), torch.isin(x, n)])
    for n in (1.5, 2.5, 0.7, 100.3, 257, 2049, 257):
        yield fast(torch.tensor([0.7, 100.3, 257, 2049], dtype=dtype), n)


def test_so_is_a_constant_or_a_tensor_without_axes():
    x = torch.tensor([0.7, 3.0], dtype=torch.bfloat16)
    assert_compiles(lambda x, y: [x % 0.7, x - 0.7, x % y, x - y], x, torch.tensor(0.7), tolerance=0)


@like_eager(recordings=3)
def test_an_integer_of_more_than_64_bits_is_no_operand(wrap):
    fast = wrap(lambda x, n: x * 2**n)
    for n in (2, 3, 4, 300):
        yield outcome(fast, torch.ones(2), n)


@like_eager
def test_one_hot_rejects_a_class_that_is_out_of_range(wrap):
    fast = wrap(lambda x: F.one_hot(x, 2))
    for last in (1, 1, 2, -1):
        yield outcome(fast, torch.tensor([0, last]))


@like_eager
def test_a_remainder_of_zero_has_its_divisors_sign_and_a_large_integer_is_no_float(wrap):
    remainders, is_float = wrap(lambda x: (x.item() % 2, x.item() % -2)), wrap(lambda x: x.item() == float(x.item()))
    yield [repr(remainders(torch.tensor(x))) for x in (3.0, 4.0, -4.0, -0.0)]
    yield [is_float(torch.tensor(n)) for n in (3, 4, 2**53 + 1)]
