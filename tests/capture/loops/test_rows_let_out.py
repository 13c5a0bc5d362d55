"""A call may return the list of a tensor's rows, however many there are."""

import pytest
import torch

import drypoint
from tests.exporting.support import rows
from tests.helpers import assert_native, assert_same


def leaves(value):
    return [value] if isinstance(value, torch.Tensor) else [leaf for part in value for leaf in leaves(part)]


def run(program):
    """The number of recordings, and the result of the last call, which ran natively."""
    fast = drypoint.compile(program)
    for (x,) in rows(3, 5, 1, 2, 7, 5):
        found = fast(x)
        assert_same(found, program(x))
    assert_native(fast)
    return drypoint.explain(fast).recordings, found


@pytest.mark.parametrize(
    "program",
    [
        lambda x: list(x.sin()),
        lambda x: (x.cos().unbind(), list(x)),
        lambda x: leaves([x + 1, [x * 2, list(x.sin()), (x - 1,)], x.sum()]),
        lambda x: [part * 2 for part in [x.sum(0)[:2]] + list(x.sin()) + [x]],
        lambda x: leaves([list(x.sin()), list(x.sum(1))]),
    ],
)
def test_one_recording_serves_all_lengths(program):
    assert run(program)[0] == 2


def test_rows_share_memory_and_identity_as_in_eager():
    def program(x):
        parts = list(y := x.sin())
        return y, parts, leaves([parts])

    recordings, (whole, parts, again) = run(program)
    assert recordings == 2
    assert all(a is b for a, b in zip(parts, again, strict=True))
    parts[1].zero_()
    assert not whole[1].any()


def test_a_row_beside_its_list_is_the_same_object():
    def program(x):
        parts = list(x.sin())
        return parts, parts[0]

    _, (parts, first) = run(program)
    assert parts[0] is first


def reshaped_row(x):
    parts = list(x.sin())
    parts[0].unsqueeze_(0)
    return parts


def changed_rows(x):
    found = []
    for row in list(x.sin()):
        found.append(row.mul_(2))
    return found


def reversed_rows(x):
    parts = list(x.sin())
    return [parts[-1 - at] for at in range(len(parts))]


@pytest.mark.parametrize("program", [reshaped_row, changed_rows, reversed_rows])
def test_rows_that_are_changed_or_moved(program):
    run(program)


def test_an_attribute_of_a_row_is_kept():
    def program(x):
        parts = list(x.sin())
        (parts + [x[0]])[1].tag = "second"
        return parts

    fast = drypoint.compile(program)
    for (x,) in rows(3, 5, 4, 5):
        assert fast(x)[1].tag == "second"
    assert_native(fast)
