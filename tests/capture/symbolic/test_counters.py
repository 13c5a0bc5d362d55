"""Counters, schedules and running statistics: wherever a program keeps them, the recordings must settle."""

import collections
import math
import random

import numpy as np
import pytest
import torch

from tests.jit.scenarios import compare, like_eager, outcome

CALLS = 14


def bump(numbers):
    numbers[0] += 1
    return numbers[0]


def slide(numbers, x):
    numbers.append(x.sum().item())
    return sum(numbers) / len(numbers)


def shift(numbers, x):
    numbers.appendleft(x[0].item())
    numbers.extend([7.5])
    return numbers[0] - numbers[1]


def merge(table, x):
    table.update({"last": x.sum().item(), "fixed": 0}, other=1)
    table["count"] += 1
    return table["count"] + table["fixed"] + table["other"]


def tail(history, x):
    history.append(x.sum().item())
    return sum(history[-3:])


@like_eager(recordings=4)
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [0, "other"], lambda numbers, x: bump(numbers)),
        (lambda: collections.deque([1.0, 2.0, 3.0], maxlen=3), slide),
        (lambda: collections.deque([1.0, 2.0, 3.0], maxlen=3), shift),
        (lambda: {"count": 0, "fixed": 0, "other": 1}, merge),
        (list, tail),
    ],
)
def test_numbers_are_read_after_their_container_changes(wrap, make, change):
    state = make()
    fast = wrap(lambda x: x * change(state, x))
    for step in range(CALLS):
        yield fast(torch.arange(3.0) + step), dict(state) if isinstance(state, dict) else list(state)


@like_eager(recordings=4)
@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_counter_indexes_a_table(wrap, kind):
    table = kind([0.9**i for i in range(CALLS)])
    fast = wrap(lambda x, step: x * table[step] + table[-1 - step])
    for step in range(CALLS):
        if kind is list:
            table[step] += 1
        yield fast(torch.ones(3), step)


@like_eager(recordings=2)
def test_a_counter_picks_a_tensor_to_change(wrap):
    batches = [torch.rand(3) for _ in range(5)]
    fast = wrap(lambda step: batches[step % 5].add_(step))
    for step in range(CALLS):
        yield fast(step) is batches[step % 5], batches


@like_eager(recordings=4)
@pytest.mark.parametrize(
    "pick",
    [
        lambda size: torch.randint(size, (4,)),
        lambda size: np.random.randint(0, size, size=4),
        lambda size: random.randrange(size),
    ],
)
def test_sampling_a_buffer_that_fills(wrap, pick):
    buffer = torch.arange(50.0)
    fast = wrap(lambda size: buffer[pick(size)] * 2)
    for size in [*range(2, CALLS), 0, 30]:
        yield outcome(fast, size)


@like_eager
def test_a_table_that_ends_or_changes(wrap):
    table = [1.5, 2.5, 3.5, 4.5, 5.5]

    @wrap
    def scale(x, step):
        try:
            return x * table[step]
        except IndexError:
            return -x

    for step in [0, 1, 2, 3, 5, 5, 4, 6]:
        yield scale(torch.ones(3), step)
    table += [7, torch.tensor(8.0)]
    for step in [5, 5, 6, 6, 0]:
        yield scale(torch.ones(3), step)


@like_eager
def test_an_error_of_arithmetic_that_the_program_catches(wrap):
    @wrap
    def scale(x, level):
        try:
            return x * math.log(level)
        except ValueError:
            return -x

    for level in [-1.0, -2.0, -2.0, -2.0, 3.0, 4.0, 5.0, -6.0]:
        yield scale(torch.ones(3), level)


@like_eager(recordings=3)
@pytest.mark.parametrize(
    "schedule",
    [
        lambda step: np.exp(-step / 50) * np.cos(np.pi * step / 20),
        lambda step: np.interp(step, [0, 5, 9], [0, 1, 0.5]),
        lambda step: float(np.clip(step / 8, 0, 1)),
        lambda step: 2 if step in range(4, 9) else 3,
        lambda step: {6: 0.5}.get(step, 2),
    ],
)
def test_schedules(wrap, schedule):
    fast = wrap(lambda x, step: x * schedule(step))
    for step in range(CALLS):
        yield fast(torch.ones(3), step)


def test_a_schedule_warns_when_numpy_does():
    def scenario(wrap):
        fast = wrap(lambda x, level: x * np.log(level))
        for level in [1.0, 2.0, 3.0, 4.0]:
            yield fast(torch.ones(3), level)
        with pytest.warns(RuntimeWarning, match="divide by zero"):
            result = fast(torch.ones(3), 0.0)
        yield result

    (report,) = compare(scenario, whole=False)  # the call that warns runs in Python
    assert report.compiled_calls == 2


@like_eager(recordings=1)
def test_mixing_a_batch_at_random(wrap):
    @wrap
    def mix(x):
        share = random.betavariate(0.4, 0.4) / random.gammavariate(alpha=2.0, beta=1.0)
        return share * x + x[np.random.permutation(len(x))] + x[:, np.random.randint(2, size=2)]

    for _ in range(CALLS):
        yield mix(torch.arange(10.0).view(5, 2)), random.random()


@like_eager(recordings=3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "noise",
    [
        lambda x, level: x.float() + torch.normal(0, level, x.shape),
        lambda x, level: torch.normal(x.float(), std=level),
        lambda x, level: x.normal_(std=level),
        lambda x, level: x[:, ::2].uniform_(-level, level),
        lambda x, level: x.t().bernoulli_(level),
    ],
)
def test_noise_whose_level_changes(wrap, noise, dtype):
    fast = wrap(noise)
    for level in [0.9, 0.8, 0.7, 0.6, 0.5, 0.0, -0.5, 0.4]:
        x = torch.ones(5, 4, dtype=dtype)
        yield outcome(fast, x, level), x, torch.rand(1)
