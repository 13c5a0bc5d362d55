"""An assertion that is passed many times costs one more recording, not one for each time."""

import pytest
import torch

import drypoint
from drypoint.exporting.tracing import session
from tests.exporting.support import assert_exports


def unless_small(x):
    if (x > 100).any():
        raise ValueError("too large")


def if_not_small(x):
    if not (x <= 100).all():
        raise ValueError("too large")


@pytest.mark.parametrize("require", [unless_small, if_not_small])
def test_each_pass_is_checked_but_not_recorded_again(require, monkeypatch):
    def f(x):
        for _ in range(30):
            require(x := x + 1)
        return x

    attempts, attempt = [], session.attempt
    monkeypatch.setattr(session, "attempt", lambda *args: attempts.append(1) or attempt(*args))
    program = assert_exports(f, (torch.zeros(3),), (torch.full((3,), 70.0),))
    assert len(attempts) <= 3
    with pytest.raises(Exception, match="too large"):
        program.module()(torch.full((3,), 71.0))


def test_a_message_that_varies_is_kept():
    def f(x):
        for turn in range(3):
            if ((x := x + 1) > 2).any():
                raise ValueError(f"in turn {turn}")
        return x

    with pytest.raises(Exception, match="in turn 2"):
        drypoint.export(f, (torch.full((3,), -5.0),)).module()(torch.zeros(3))
