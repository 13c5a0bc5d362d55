"""What a few periods are taken to show must hold for sizes far beyond them."""

import itertools
import random

from drypoint.capture.symbolic import periods
from drypoint.ir import sizes
from drypoint.ir.conditions import Condition

N, M = sizes.symbol("n", 1), sizes.symbol("m", 1)


def random_size(draw, symbols, depth):
    if not depth:
        return draw.choice(symbols) * draw.choice((1, 1, 2, -1)) + draw.randint(-9, 9)
    a, b = (random_size(draw, symbols, draw.randrange(depth)) for _ in range(2))
    divisor = draw.randint(2, 4)
    return draw.choice([a // divisor, a % divisor, a - b, a * (b % 2), sizes.maximum(a, b), sizes.minimum(a, 12)])


def test_answers_agree_with_trying_many_sizes():
    draw, shown = random.Random(0), 0
    for number in range(400):
        symbols = [N, M] if number % 4 == 0 else [N]
        asked = Condition(draw.choice(("==", ">=")), random_size(draw, symbols, 3))
        fact = Condition(draw.choice(("==", "!=", ">=")), random_size(draw, [N], 2))
        if (answer := periods.answer(asked, frozenset([fact]))) is None or isinstance(asked.gap, int):
            continue
        gaps = sizes.evaluator((fact.gap, asked.gap))
        for n, m in itertools.product([*range(1, 120), *range(9990, 10020)], (1, 2, 3, 40, 777)[: len(symbols) ** 3]):
            given, found = gaps({"n": n, "m": m})
            assert not fact.holds_at(given) or asked.holds_at(found) == answer, (asked, fact, n, m)
        shown += 1
    assert shown > 100


def test_a_size_that_is_a_multiple_equals_its_rounding():
    facts = frozenset([Condition("==", N // 4 % 7), Condition("==", M % 3)])
    assert periods.only_value(sizes.round_up(N // 4, 7) * sizes.round_up(M, 3) - N // 4 * M, facts) == 0
    assert periods.only_value(sizes.round_up(N, 7) - N, facts) is None


def test_which_questions_keep_changing_their_answers():
    assert periods.answer_at_round_sizes(Condition("==", (N + 7) // 8 * 8 - N)) is True
    assert periods.answer_at_round_sizes(Condition(">=", sizes.maximum(N % 4, -M % 3) - 1)) is False
    assert periods.answer_at_round_sizes(Condition(">=", N // 8 - 3)) is None
