"""Steps that Python runs for native code are prepared once, and stay right when sizes and addresses change."""

import pytest
import torch

import drypoint
from drypoint.execution import host_steps

KEPT = []


@torch.library.custom_op("host_steps::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x + 1


keep.register_fake(torch.empty_like)


@pytest.fixture
def preparations(monkeypatch):
    made, prepare = [], host_steps.PreparedCall
    monkeypatch.setattr(host_steps, "PreparedCall", lambda *args: made.append(args) or prepare(*args))
    return made


def test_a_step_is_prepared_once_for_each_size(preparations):
    def function(x):
        return torch.special.airy_ai(torch.special.airy_ai(x).sin()) * 2

    fast, inputs = drypoint.compile(function, fullgraph=True), [torch.rand(rows, 3) for rows in (2, 5, 7) * 8]
    for x in inputs[:12]:
        fast(x)
    count = len(preparations)
    results = [*map(fast, inputs)]
    assert len(preparations) == count > 0
    torch.testing.assert_close(results, [*map(function, inputs)])


def test_what_a_custom_operator_keeps_outlasts_later_calls(preparations):
    def function(x):
        return keep(keep(keep(x).sin())).cos()

    fast, inputs, seen = drypoint.compile(function, fullgraph=True), torch.rand(4, 6), []
    for each in (fast, function):
        KEPT.clear()
        seen.append([*[each(x.clone()) for x in inputs], *KEPT])
    assert preparations
    torch.testing.assert_close(*seen)


def test_a_custom_operator_runs_once_in_a_call_that_changes_its_path(preparations):
    fast = drypoint.compile(lambda x: y * 2 if (y := keep(x)).sum() > 0 else y * 3, fullgraph=True)
    KEPT.clear()
    numbers = [1.0, 1.0, 1.0, -5.0, -5.0, -5.0, 1.0, -5.0]
    assert [fast(torch.tensor([n])).item() for n in numbers] == [4.0 if n > 0 else -12.0 for n in numbers]
    assert preparations and len(KEPT) == len(numbers)
