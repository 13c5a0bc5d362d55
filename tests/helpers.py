"""Comparisons with eager PyTorch, for all the tests."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

import drypoint

ROOT = Path(__file__).parent.parent
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def snapshot(value):
    """A copy that later changes cannot reach. Tensors keep their layout; sequences become lists."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [snapshot(item) for item in value]
    return value


def assert_same(actual, expected, tolerance=None, where="result"):
    """Equal in structure, type, dtype and shape. Floats agree within `tolerance` of the largest finite one expected."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{where} is a {type(actual).__name__}"
        tolerance = TOLERANCES.get(expected.dtype.to_real(), 0) if tolerance is None else tolerance
        inexact = expected.numel() and (expected.is_floating_point() or expected.is_complex())
        largest = expected.detach().abs().nan_to_num(0, 0, 0).max().item() if inexact else 0
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
        return
    assert type(actual) is type(expected), f"{where} is {actual!r}, not {expected!r}"
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected), f"{where} has other keys"
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), f"{where} has {len(actual)} items, not {len(expected)}"
        for number, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, tolerance, f"{where}[{number}]")
    elif dataclasses.is_dataclass(expected) and not isinstance(expected, type):
        assert_same(vars(actual), vars(expected), tolerance, f"vars({where})")
    elif isinstance(expected, np.ndarray | float):
        pair = (torch.from_numpy(np.array(item)) for item in (actual, expected))
        assert_same(*pair, 1e-4 if tolerance is None and isinstance(expected, float) else tolerance, where)
    else:
        assert actual == expected, f"{where} is {actual!r}, not {expected!r}"


def assert_native(fast):
    """Compiled code ran, and nothing was left to Python or to torch."""
    report = drypoint.explain(fast)
    assert report.compiled_calls and not report.graph_breaks and not report.torch_ops, str(report)


def assert_compiles(function, *args, native=True, tolerance=None, options=None, **kwargs):
    """`function`, which changes nothing, records whole, and its compiled code gives eager's result. Returns it."""
    fast = drypoint.compile(function, fullgraph=True, **(options or {}))
    with torch.no_grad():
        expected = function(*args, **kwargs)
        for _ in range(2):
            assert_same(fast(*args, **kwargs), expected, tolerance)
    report = drypoint.explain(fast)
    assert report.compiled_calls and not (native and report.torch_ops), str(report)
    return fast


def run_python(code, *arguments, python=sys.executable, timeout=120, **environment):
    """What `code` prints in a new process, which must succeed."""
    paths = os.pathsep.join([str(Path(drypoint.__file__).parent.parent), str(ROOT)])
    done = subprocess.run(
        [python, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
