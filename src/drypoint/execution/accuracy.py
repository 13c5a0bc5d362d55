"""How the results of integer precision are judged against eager's."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from drypoint.ir.graph import Graph
from drypoint.ir.integers import precisions

_TOLERANCES = {"int16": 0.01, "int8": 0.1, "int4": 0.4}


def integer_tolerance(graphs: Iterable[Graph]) -> float:
    """The `relative_error` that the coarsest precision in `graphs` may have. It is 0 if nothing is quantised."""
    return max((_TOLERANCES[name] for graph in graphs for name in precisions(graph)), default=0)


def is_float(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "fc"


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).to_dense().numpy(force=True)
    return np.asarray(value)


def relative_error(found: Any, expected: Any) -> float:
    """The L2 norm of the difference, over that of the floats `expected`. Infinities and NaNs must be the same."""
    if found is expected:
        return 0
    ours, eager = _array(found), _array(expected)
    finite = np.isfinite(eager)
    if not is_float(ours) or ours.shape != eager.shape:
        return math.inf
    if not np.array_equal(ours[~finite], eager[~finite], equal_nan=True):
        return math.inf
    eager = eager[finite].astype(np.promote_types(eager.dtype, float))
    error = float(np.linalg.norm(ours[finite] - eager) / (np.linalg.norm(eager) or 1))
    return math.inf if math.isnan(error) else error


def share_changed(found: Any, expected: Any) -> float:
    """The share of the elements that differ, for results that are not floats."""
    if not isinstance(expected, torch.Tensor | np.ndarray):
        return float(found != expected)
    ours, eager = _array(found), _array(expected)
    return np.count_nonzero(ours != eager) / (eager.size or 1) if ours.shape == eager.shape else 1
