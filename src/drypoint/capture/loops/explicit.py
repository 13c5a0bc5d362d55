"""`while_loop`, `map` and torch's `scan`, written as Python loops that are recorded like the program's own.

Only the two functions with the loops are instrumented, so they must hold no comprehension and no lambda.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.pytrace import kinds


class _Step(kinds.Transient):
    """A function of ours for the loop to call. It keeps nothing that one turn hands to the next."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def _repeat(test: Any, body: Any, carried: Any, as_tuple: Any) -> Any:
    while test(*carried):
        carried = as_tuple(body(*carried))
    return carried


def _scan(step: Any, given: Any, carry: Any, tables: Any) -> Any:
    columns: list[list[Any]] = []
    for row in zip(*tables):
        carry, results = step(given, carry, row)
        for at, result in enumerate(results):
            if at == len(columns):
                columns.append([])
            columns[at].append(result)
    return carry, list(map(torch.stack, columns))


def repeat(t: TensorTracer, test: Any, body: Any, carried: Any, as_tuple: Callable[[Any], Any]) -> Any:
    return t.watched(t.as_program(_repeat), test, body, carried, _Step(as_tuple))


def scan(t: TensorTracer, step: Callable[..., Any], given: Any, carry: Any, tables: Sequence[Any]) -> Any:
    """`carry, results = step(given, carry, row)` for each row of the tables. Gives the last carry, and the stacks.

    `step` may reach the program's objects only through its arguments.
    """
    return t.watched(t.as_program(_scan), _Step(step), given, carry, tuple(tables))
