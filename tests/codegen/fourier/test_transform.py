"""The kernel of `fft`, against NumPy's in long doubles. On some CPUs, torch's own is less exact than ours."""

import math

import numpy as np
import pytest
import torch

from drypoint.host.dtypes import TO_TORCH
from drypoint.ir import ops, sizes
from drypoint.ir.dtypes import COMPLEX_OF, DType
from drypoint.ir.graph import Graph, Output, TensorType, building
from drypoint.ir.kernels import Fourier, FourierTables
from tests.graphs import NativeGraph, at_the_brink

EXACT = {"forward": np.fft.fft, "inverse": np.fft.ifft, "from_real": np.fft.rfft, "to_real": np.fft.irfft}
KINDS = (*EXACT,)


def operand(kind, size, rows, dtype):
    return TensorType(
        dtype if kind == "from_real" else COMPLEX_OF[dtype], (rows, size // 2 + 1 if kind == "to_real" else size)
    )


def transforms(cases, dtype, by_columns):
    """A graph with an input and an output for each (kind, size, rows)."""
    with building(Graph("transforms")) as graph:
        for kind, size, rows in cases:
            x = graph.add_input("", operand(kind, size, rows, dtype), (1, rows) if by_columns else None)
            graph.outputs.append(Output(ops.fft(x, size=size, kind=kind)))
    return graph


def assert_transforms(run, cases, dtype, by_columns, **symbols):
    """The first of several rows is NaN, which must reach no other."""
    inputs = []
    for kind, size, rows in cases:
        element, shape = operand(kind, size, rows, dtype)
        x = at_the_brink(shape, (1, rows) if by_columns else (shape[1], 1), TO_TORCH[element]).normal_()
        inputs.append(x.index_fill_(0, torch.arange(int(rows > 1)), math.nan))
    for (kind, size, rows), x, found in zip(cases, inputs, run(*inputs, **symbols)):
        wide = x[rows > 1 :].numpy().astype(np.clongdouble if x.is_complex() else np.longdouble)
        exact = EXACT[kind](wide, size, norm="forward" if kind in ("inverse", "to_real") else "backward")
        error = np.linalg.norm(found[rows > 1 :].numpy() - exact) / np.linalg.norm(exact)
        assert error < 6 * torch.finfo(x.dtype).eps, (kind, size, rows)


@pytest.mark.parametrize("by_columns", [False, True])
def test_sizes_that_vary(target, by_columns):
    n, rows = sizes.symbol("n", 1), sizes.symbol("rows", 1)
    run = NativeGraph(transforms([(kind, n, rows) for kind in KINDS], DType.f32, by_columns))
    assert {kernel.across for kernel in run.plan.kernels if isinstance(kernel, Fourier)} == {by_columns}
    for size in (*range(1, 70), 97, 100, 128, 194, 243, 400, 420, 1000, 1024, 4099):
        count = size % 19 + 1
        assert_transforms(run, [(kind, size, count) for kind in KINDS], DType.f32, by_columns, n=size, rows=count)


@pytest.mark.parametrize(("dtype", "by_columns"), [(DType.f32, False), (DType.f64, False), (DType.f64, True)])
def test_fixed_sizes(target, dtype, by_columns):
    lengths = (1, 2, 6, 7, 512, 74, 400, 175, 11, 37, 1, 280)
    cases = [(KINDS[number % 4], size, (17, 1, 3)[number % 3]) for number, size in enumerate(lengths)]
    run = NativeGraph(transforms(cases, dtype, by_columns))
    assert not any(isinstance(run.plan.kernels[step.kernel], FourierTables) for step in run.plan.steps)
    assert_transforms(run, cases, dtype, by_columns)
