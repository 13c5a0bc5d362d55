import operator
import pickle
import random

import pytest

from drypoint.ir import sizes

A, B, C = sizes.symbol("a"), sizes.symbol("b", 1, 40), sizes.symbol("c", 3)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


def draw(rng, points, depth):
    """A random size, and its value at each of `points` in plain arithmetic."""
    if depth == 0:
        leaf = rng.choice([A, B, C, rng.randint(-6, 9)])
        return leaf, [point.get(repr(leaf), leaf) for point in points]
    left, lefts = draw(rng, points, depth - 1)
    if rng.random() < 0.4:
        symbolic = plain = rng.choice([operator.floordiv, operator.mod])
        right = rng.choice([B, C, 2, 3, 4, 6, 16])
        rights = [point.get(repr(right), right) for point in points]
    else:
        symbolic, plain = rng.choice(OPERATIONS)
        right, rights = draw(rng, points, rng.randrange(depth))
    return symbolic(left, right), list(map(plain, lefts, rights))


@pytest.mark.parametrize("seed", range(4))
def test_sizes_keep_their_values_and_their_bounds(seed):
    rng = random.Random(seed)
    points = [{"a": 0, "b": 1, "c": 3}, {"a": 0, "b": 40, "c": 3}, {"a": 900, "b": 1, "c": 3}]
    points += [{"a": rng.randint(0, 50), "b": rng.randint(1, 40), "c": rng.randint(3, 50)} for _ in range(8)]
    for _ in range(400):
        (size, values), (other, others) = draw(rng, points, 3), draw(rng, points, 2)
        assert [sizes.evaluator((size,))(point)[0] for point in points] == values, size
        assert sizes.substitute(size, lambda symbol: points[-1][symbol.name]) == values[-1], size
        low, high = sizes.bounds(size)
        assert low <= min(values) and max(values) <= high, size
        if sizes.at_most(size, other):
            assert all(map(operator.le, values, others)), (size, other)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A - A, 0),
        ((4 * A + 6) // 2, 2 * A + 3),
        ((6 * A + 5) % 3, 2),
        (A // 2 // 3, A // 6),
        (A - A % 4, A // 4 * 4),
        (A + (7 - A % 7) % 7, sizes.round_up(A, 7)),
        (sizes.round_up(A, 7) - A, -A % 7),
        (sizes.round_up(A, 7) - -A % 7, A),
        (A + A % 2, sizes.round_up(A, 2)),
        ((B + 63) // 64, 1),
        (B % 41, B),
        (A * B // B, A),
        (sizes.minimum(B, 40), B),
        (sizes.maximum(A, C), sizes.maximum(C, A)),
        (sizes.divide(A * B + 2 * B, A + 2), B),
    ],
)
def test_equal_sizes_have_one_form(left, right):
    assert left == right and hash(left) == hash(right)


def test_what_is_not_always_so_is_not_claimed():
    assert A // 2 * 2 != A
    assert sizes.divide(A + 1, 2) is None
    assert not sizes.at_most(1, A) and sizes.at_most(1, B) and sizes.at_most(A, A * B)


@pytest.mark.parametrize("kernel", [1, 2, 3, 5])
def test_same_padding_divides_a_size_by_the_stride_at_any_depth(kernel):
    size = C
    for depth in range(1, 12):
        padding = sizes.maximum((sizes.ceil_div(size, 2) - 1) * 2 + kernel - size, 0)
        size = (size + padding // 2 + (padding - padding // 2) - kernel) // 2 + 1
        assert size == sizes.ceil_div(C, 2**depth)


def test_a_comparison_with_many_cases_ends():
    counts = [sizes.symbol(f"u{number}") for number in range(60)]
    total = sum(sizes.minimum(count, 30) for count in counts)
    assert sizes.at_most(total, 1800) and not sizes.at_most(total, 1799) and not sizes.at_most(1, total)
    assert not sizes.at_most(total, sum(counts[1:]) + 29)


def test_a_size_survives_pickling():
    size = (A * B + 3) // C
    assert pickle.loads(pickle.dumps(size)) == size


def test_a_name_never_becomes_code():
    name = "'] + 1 / 0 + ['"
    assert sizes.evaluator((sizes.symbol(name) + 1,))({name: 4}) == (5,)


@pytest.mark.parametrize(
    "size", [A // 3 - 2, 4 - (A + 1) // 5, 3 * (A // 4) - 7, 5 - 2 * ((A // 2 + 1) // 3), A % 4 - 2]
)
def test_a_size_without_quotients_has_the_same_sign(size):
    plain = sizes.without_quotients(size)
    assert "//" not in repr(plain)
    for a in range(60):
        assert (sizes.value_at(plain, {"a": a}) >= 0) == (sizes.value_at(size, {"a": a}) >= 0)
