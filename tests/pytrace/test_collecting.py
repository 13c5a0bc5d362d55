"""The function that is made of a generator's code gives what the generator yields."""

import types

import pytest

from drypoint.pytrace.collecting import collecting


def with_cells(numbers, scale=2):
    total = 0

    def add(number):
        nonlocal total
        total += number * scale

    for number in numbers:
        try:
            add(1 // number)
        except ZeroDivisionError:
            yield "zero"
            continue
        assert (yield total, number) is None
        if total < 0:
            return
    yield "end"


def as_function(generator_function):
    code, closure = collecting(generator_function.__code__), generator_function.__closure__
    return types.FunctionType(code, globals(), None, generator_function.__defaults__, closure)


@pytest.mark.parametrize("numbers", [[], [1, 0, 2], [-1, 5]])
def test_a_generator_with_cells_handlers_and_an_early_return(numbers):
    assert as_function(with_cells)(numbers) == [*with_cells(numbers)]


def test_a_generator_with_free_variables():
    step = 3

    def counting(end):
        at = 0
        while at < end:
            yield (at := at + step)

    assert as_function(counting)(10) == [3, 6, 9, 12]


def test_one_that_yields_from_another_is_left_alone():
    def nested(rows):
        for row in rows:
            yield from row

    assert collecting(nested.__code__) is None
