"""Find the modules whose quantising adds most to the error of a call.

The call is compiled once more, with a switch on each layer between float and integers. It then runs with one module
switched on at a time, from the whole model down into the parts that do worst.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import nn

from drypoint.execution.accuracy import is_float, relative_error, share_changed
from drypoint.jit.explain.snapshot import Snapshot
from drypoint.jit.quantised import QuantisedDispatcher

_WANTED = 5  # modules
_RUNS = 80  # after so many, no further module is looked into


class _WithoutParameters(Snapshot):
    """Comparing frozen weights after each run would take longer than the run."""

    def _save(self, path: str, value: Any) -> None:
        if not isinstance(value, nn.Parameter):
            super()._save(path, value)


def worst_modules(dispatcher: QuantisedDispatcher, function: Any, args: Any, kwargs: Any) -> dict[str, float]:
    """By path, worst first, the error of the result when only that module is quantised."""
    quantiser = copy.copy(dispatcher.quantiser)
    switches = quantiser.switches = {}
    switched = QuantisedDispatcher(dispatcher.name, dispatcher.options, quantiser)
    snapshot = _WithoutParameters({"call": (function, args, kwargs)})

    def result(chosen: list[str]) -> dict[str, Any]:
        for path, switch in switches.items():
            switch.fill_(path in chosen)
        try:
            return snapshot.values({"": switched(function, args, kwargs)})
        finally:
            snapshot.restore()

    in_float = result([])
    floats = [path for path, value in in_float.items() if is_float(value)]

    def error(chosen: list[str]) -> float:
        found, measure = result(chosen), relative_error if floats else share_changed
        return max(measure(found.get(path), in_float[path]) for path in floats or in_float)

    return _search([*switches], error)


def _search(paths: list[str], error: Callable[[list[str]], float]) -> dict[str, float]:
    """Split the worst group of layers into its submodules, until the worst are single or the runs are used up."""
    errors, members, runs = {"": math.inf}, {"": paths}, 0
    if len(paths) < 2:
        return {path: error([path]) for path in paths}
    while True:
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:_WANTED]
        group = next((path for path in worst if len(members[path]) > 1), None)
        if group is None or runs >= _RUNS:
            return {path: errors[path] for path in worst if errors[path]}
        del errors[group]
        for path, inside in _submodules(members.pop(group)).items():
            errors[path], members[path], runs = error(inside), inside, runs + 1


def _submodules(paths: list[str]) -> dict[str, list[str]]:
    """Two or more paths, grouped at the first level where they part. A group of one goes by its full path."""
    groups: dict[str, list[str]] = {}
    depth = 0
    while len(groups) < 2:
        groups, depth = {}, depth + 1
        for path in paths:
            groups.setdefault(".".join(path.split(".")[:depth]), []).append(path)
    return {inside[0] if len(inside) == 1 else prefix: inside for prefix, inside in groups.items()}
