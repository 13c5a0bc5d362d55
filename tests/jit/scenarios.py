"""Run a program twice, eagerly and compiled, and compare all that it lets be seen."""

import functools
import inspect
import random

import numpy as np
import pytest
import torch

import drypoint
from tests.helpers import assert_same, snapshot


def revisiting(*situations):
    """Each three times, so that it is recorded and then runs compiled; then each once more."""
    return [situation for situation in situations for _ in range(3)] + list(situations)


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error)


def compare(scenario, *, whole=True, recordings=None, tolerance=None):
    """`scenario(wrap)` yields its observations. Gives the report on each callable that it wrapped.

    With `whole`, each must have run compiled code, with no graph break. `recordings` is the most that one may need.
    """
    compiled = []

    def compiling(function):
        compiled.append(drypoint.compile(function))
        return compiled[-1]

    def observe(wrap):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        return [snapshot(seen) for seen in scenario(wrap)]

    expected = observe(lambda function: function)
    assert expected
    assert_same(observe(compiling), expected, tolerance)
    reports = [drypoint.explain(fast) for fast in compiled]
    for report in reports:
        assert not whole or (report.compiled_calls and not report.graph_breaks), str(report)
        assert recordings is None or report.recordings <= recordings, str(report)
    return reports


def like_eager(scenario=None, **expectations):
    """Make a test of a scenario. Its parameters after `wrap` are pytest's."""
    if scenario is None:
        return functools.partial(like_eager, **expectations)

    @functools.wraps(scenario)
    def test(**parameters):
        compare(functools.partial(scenario, **parameters), **expectations)

    test.__signature__ = inspect.Signature(list(inspect.signature(scenario).parameters.values())[1:])
    return test


class Cases(list):
    """A decorator that collects functions, as the parameters of one test."""

    def __call__(self, case):
        self.append(pytest.param(case, id=case.__name__))
        return case
