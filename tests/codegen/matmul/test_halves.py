"""Matmuls and attention on half floats, which are read where they lie and summed in float32."""

import pytest
import torch

from drypoint.backend.images import build_image
from drypoint.codegen.targets import TARGETS
from drypoint.ir.kernels import PAIR, Contraction
from drypoint.passes import make_plan
from tests.graphs import NativeGraph, parse
from tests.helpers import assert_same

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


def linear(name, rows, depth, weight):
    return f"""
        graph g(x: {name}[{rows}, {depth}], w: {weight}){" where 0 <= m near 1" * (rows == "m")}:
          a = cast x, dtype=f32
          b = cast w, dtype=f32
          y = matmul a, b
          return y
    """


@pytest.mark.parametrize(
    ("name", "rows", "depth", "transposed", "frozen"),
    [
        ("bf16", 1, 70, True, False),
        ("bf16", 37, 1610, True, False),
        ("bf16", 400, 70, True, True),
        ("bf16", 37, 71, True, False),
        ("bf16", 37, 70, False, False),
        ("bf16", "m", 70, True, False),
        ("f16", 2, 70, False, True),
        ("f16", "m", 71, True, False),
    ],
)
def test_a_matmul_loses_nothing(target, name, rows, depth, transposed, frozen):
    weight = f"{name}[{depth}, 80]{f' @ (1, {depth})' * transposed}"
    graph = NativeGraph(linear(name, rows, depth, f"frozen({weight})" if frozen else weight))
    w = (torch.randn(80, depth).t() if transposed else torch.randn(depth, 80)).to(DTYPES[name])
    for m in [1, 3, 4, 0, 301] if rows == "m" else [rows]:
        x = torch.randn(m, depth).to(w.dtype)
        assert_same(graph(x, w, m=m), [x.float() @ w.float()], tolerance=1e-5)


def test_weights_are_not_widened_in_memory(target):
    plan = make_plan(parse(linear("bf16", 1, 512, "bf16[512, 4096] @ (1, 512)")), target)
    assert sum(max(region.sizes) for region in plan.arena.values()) <= 4 * 512


@pytest.mark.parametrize("rows", [1, 100])
def test_the_pair_instruction_is_emitted(rows):
    target = TARGETS["avx512bf16"]
    plan = make_plan(parse(linear("bf16", rows, 64, "bf16[64, 64] @ (1, 64)")), target)
    assert [kernel.a.dtype for kernel in plan.kernels if isinstance(kernel, Contraction)] == [PAIR]
    assert build_image(plan.kernels, target, "x86_64-unknown-linux-gnu").code


@pytest.mark.parametrize(("name", "queries"), [("bf16", 1), ("f16", 3), ("bf16", 20)])
def test_attention(target, name, queries):
    graph = NativeGraph(f"""
        graph g(q: {name}[2, {queries}, 40], k: {name}[2, n, 40], v: {name}[2, n, 40]) where 1 <= n:
          a = cast q, dtype=f32
          b = cast k, dtype=f32
          c = cast v, dtype=f32
          y = attention a, b, c, scale=0.125, causal=False
          return y
    """)
    for n in (1, 13, 300):
        q, k, v = (torch.randn(2, length, 40).to(DTYPES[name]) for length in (queries, n, n))
        assert_same(graph(q, k, v, n=n), [(q.float() @ k.float().mT / 8).softmax(-1) @ v.float()], tolerance=1e-5)
