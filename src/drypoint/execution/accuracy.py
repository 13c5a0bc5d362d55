"""How far a result is from eager's, and how far it may be."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from drypoint.ir.dtypes import HALVES
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph
from drypoint.ir.integers import precisions

_TOLERANCES = {"int16": 0.01, "int8": 0.1, "int4": 0.4}


def float_tolerance(graphs: Iterable[Graph]) -> float:
    """The `difference` that results of `graphs` may have. It is larger if they compute in 16 bits."""
    values = (value for graph in graphs for node in every_node(graph) for value in node.outputs)
    return 3e-2 if any(value.dtype in HALVES for value in values) else 1e-4


def integer_tolerance(graphs: Iterable[Graph]) -> float:
    """The `relative_error` that the coarsest precision in `graphs` may have. It is 0 if nothing is quantised."""
    return max((_TOLERANCES[name] for graph in graphs for name in precisions(graph)), default=0)


def is_float(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "fc"


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).to_dense().numpy(force=True)
    return np.asarray(value)


def difference(found: Any, expected: Any) -> float:
    """The largest gap, as a share of the largest finite value expected. Integers, infinities and NaNs must match."""
    if found is expected:
        return 0
    if type(found) is not type(expected):
        return math.inf
    if isinstance(expected, float | complex | np.ndarray | np.generic):
        if not is_float(expected):
            return 0 if np.array_equal(found, expected) else math.inf
        found, expected = (torch.from_numpy(np.array(x)) for x in (found, expected))
    if not isinstance(expected, torch.Tensor):
        return 0 if found == expected else math.inf
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return math.inf
    if expected.is_meta or not expected.numel():
        return 0
    found, expected = found.to_dense(), expected.to_dense()
    if not is_float(expected):
        return 0 if torch.equal(found, expected) else math.inf
    found, expected = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (found, expected))
    same = (found == expected) | (found.isnan() & expected.isnan())
    gap = float(torch.where(same, 0, (found - expected).abs().nan_to_num(math.inf, math.inf)).max())
    largest = float(expected.abs().nan_to_num(0, 0).max())
    return gap / largest if largest else gap


def relative_error(found: Any, expected: Any) -> float:
    """The L2 norm of the difference, over that of the floats `expected`. Infinities and NaNs must be the same."""
    if found is expected:
        return 0
    ours, eager = as_array(found), as_array(expected)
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
    ours, eager = as_array(found), as_array(expected)
    return np.count_nonzero(ours != eager) / (eager.size or 1) if ours.shape == eager.shape else 1
