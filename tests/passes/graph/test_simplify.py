"""Text in, text out. Each case's lines are the body of a graph of `x: f32[2, 3]` and `i: i64[2, 3]`."""

import re

import pytest

from drypoint.ir.verifier import verify
from drypoint.passes.graph.simplify import simplify
from tests.graphs import parse


def simplified(body):
    graph = simplify(parse("graph g(x: f32[2, 3], i: i64[2, 3]):\n" + body.replace("; ", "\n")))
    verify(graph)
    return "; ".join(re.sub(" : .*", "", line.strip()) for line in str(graph).splitlines()[1:])


def fill(value, dtype="f32", shape="()"):
    return f"full dtype={dtype}, shape={shape}, value={value}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("dead = exp x; y = neg x; return y", "y = neg x; return y"),
        ("a = exp x; b = exp x; y = sub a, b; return y", "a = exp x; y = sub a, a; return y"),
        ("a = permute x, axes=(1, 0); b = permute a, axes=(1, 0); return b", "return x"),
        ("a = reshape x, shape=(6,); b = reshape a, shape=(3, 2); return b", "b = reshape x, shape=(3, 2); return b"),
        (f"a = {fill(2.0)}; b = {fill(3.5)}; c = mul a, b; return c", f"c = {fill(7.0)}; return c"),
        (f"a = {fill(100, 'i8')}; b = add a, a; return b", f"b = {fill(-56, 'i8')}; return b"),
        (f"one = {fill(1.0)}; y = mul one, x; return y", "return x"),
        (f"zero = {fill(-0.0)}; y = add x, zero; return y", "return x"),
        (f"zero = {fill(0, 'i64')}; y = add i, zero; return y", "return i"),
        (f"yes = {fill(True, 'bool')}; n = neg x; y = where yes, x, n; return y", "return x"),
        (f"yes = {fill(True, 'bool')}; check yes, error=True, message='m'; return x", "return x"),
        ("e = slice x, axis=0, start=0, size=0, step=1; y = concat e, x, axis=0; return y", "return x"),
    ],
)
def test_rewrites(before, after):
    assert simplified(before) == after


@pytest.mark.parametrize(
    "body",
    [
        f"zero = {fill(0.0)}; y = mul x, zero; return y",  # NaN
        f"zero = {fill(0.0)}; y = add x, zero; return y",  # -0.0
        f"a = {fill(0.0)}; b = {fill(-0.0)}; return a, b",
        "y = sub x, x; return y",
        "half = cast x, dtype=bf16; y = cast half, dtype=f32; return y",
        "y = slice x, axis=1, size=3, start=2, step=-1; return y",
        f"no = {fill(False, 'bool')}; check no, error=True, message='m'; return x",
    ],
)
def test_what_would_change_a_result_is_left(body):
    assert simplified(body) == body
