"""What fusion and memory planning make of a graph."""

import functools
import sys

import torch

from drypoint.codegen.targets import TARGETS
from drypoint.passes import make_plan
from tests.graphs import NativeGraph, parse
from tests.helpers import assert_same


def plan(inputs, *lines):
    return make_plan(parse("\n".join([f"graph g({inputs}):", *lines])), TARGETS["avx2"])


def arena_bytes(plan):
    return sum(max(region.sizes) for region in plan.arena.values())


def test_pointwise_ops_become_one_loop_with_no_temporary():
    found = plan("x: f32[64, 64], b: f32[64]", "h = add x, b", "e = tanh h", "y = mul e, h", "z = relu y", "return z")
    assert len(found.steps) == 1 and not found.arena


def test_bias_and_activation_join_the_matmul():
    inputs = "x: f32[8, 64], w: frozen(f32[64, 64]), b: f32[64]"
    found = plan(inputs, "h = matmul x, w", "s = add h, b", "y = gelu s", "return y")
    assert len(found.steps) == 1 and not found.arena


def test_a_softmax_is_one_kernel():
    found = plan(
        "x: f32[32, 100]",
        "top = reduce x, combine='maximum', axes=(1,)",
        "shifted = sub x, top",
        "e = exp shifted",
        "total = reduce e, combine='add', axes=(1,)",
        "y = div e, total",
        "return y",
    )
    assert len(found.steps) == 1


def test_only_frozen_inputs_are_folded():
    body = "e = reduce w, combine='add', axes=(0,)", "y = mul x, e", "return y"
    frozen, live = plan("x: f32[5, 9], w: frozen(f32[7, 9])", *body), plan("x: f32[5, 9], w: f32[7, 9]", *body)
    assert frozen.setup and len(frozen.steps) == 1 and not live.setup


def test_layers_share_their_kernels_and_their_memory():
    def layers(count):
        inputs = ", ".join(f"w{i}: f32[128, 128]" for i in range(count))
        lines = [line for i in range(count) for line in (f"m{i} = matmul h{i}, w{i}", f"h{i + 1} = relu m{i}")]
        return plan(f"h0: f32[128, 128], {inputs}", *lines, f"return h{count}")

    few, many = layers(4), layers(20)
    assert len(many.kernels) == len(few.kernels) and arena_bytes(many) == arena_bytes(few)


def test_an_update_of_an_input_copies_nothing():
    lines = "new = update cache, row, strides=(1,), offset=640", "cache <- new", "return"
    found = plan("cache: f32[1000, 64], row: f32[64]", *lines)
    assert len(found.steps) == 1 and not found.arena


def test_an_optimizer_is_one_pass_in_place_and_one_kernel_for_all_sizes():
    inputs = ", ".join(f"{name}{i}: f32[{i + 2}, 9]" for i in range(5) for name in "pgmv")
    lines = "a{i} = add m{i}, g{i}", "b{i} = fma g{i}, g{i}, v{i}", "c{i} = div a{i}, b{i}", "d{i} = sub p{i}, c{i}"
    writes = "m{i} <- a{i}", "v{i} <- b{i}", "p{i} <- d{i}"
    found = plan(inputs, *(line.format(i=i) for line in (*lines, *writes) for i in range(5)), "return")
    assert (len(found.steps), len(found.kernels), found.arena) == (5, 1, {})
    assert all(step.detached for step in found.steps[:-1])


def test_steps_that_differ_in_a_constant_share_a_kernel():
    lines = "c{i} = full value={i}.5, shape=(), dtype=f32", "m{i} = matmul h{i}, h{i}", "h{j} = mul m{i}, c{i}"
    text = ["graph g(h0: f32[4, 4]):", *(line.format(i=i, j=i + 1) for i in range(4) for line in lines), "return h4"]
    graph, x = NativeGraph("\n".join(text)), torch.randn(4, 4) / 2
    assert len(graph.plan.kernels) == 1
    assert_same(graph(x), [functools.reduce(lambda h, i: h @ h * (i + 0.5), range(4), x)])


def test_sums_over_one_tensor_go_through_it_once():
    lines = "a = reduce x, combine='add', axes=(0,)", "s = mul x, x", "b = reduce s, combine='add', axes=(0,)"
    assert len(plan("x: f32[40, 64]", *lines, "return a, b").steps) == 1


def test_a_convolution_writes_into_the_padding_of_the_next():
    options = "stride=(1, 1), dilation=(1, 1), groups=1"
    found = plan(
        "x: f32[1, 8, 9, 9] @ (648, 1, 72, 8), w: frozen(f32[8, 8, 3, 3])",
        f"h = conv x, w, {options}",
        "r = relu h",
        "framed = pad r, low=(0, 0, 1, 1), high=(0, 0, 1, 1), value=0.0",
        f"y = conv framed, w, {options}",
        "return y @ (392, 1, 56, 8)",
    )
    assert arena_bytes(found) == 4 * 8 * 9 * 9


def test_tensors_are_joined_straight_into_the_padding_of_a_convolution():
    found = plan(
        "a: f32[1, 3, 7, 7], b: f32[1, 5, 7, 7], w: frozen(f32[8, 8, 3, 3])",
        "joined = concat a, b, axis=1",
        "framed = pad joined, low=(0, 0, 1, 1), high=(0, 0, 1, 1), value=0.0",
        "y = conv framed, w, stride=(1, 1), dilation=(1, 1), groups=1",
        "return y @ (392, 1, 56, 8)",
    )
    assert arena_bytes(found) == 4 * 8 * 9 * 9


def test_deviations_from_a_mean_are_computed_again_rather_than_stored():
    lines = "h = matmul x, w", "m = reduce h, combine='add', axes=(0,)", "d = sub h, m", "s = mul d, d"
    lines += "v = reduce s, combine='add', axes=(0,)", "y = div d, v"
    assert arena_bytes(plan("x: f32[1024, 8], w: frozen(f32[8, 64])", *lines, "return y")) < 1.5 * 4 * 1024 * 64


def test_a_chain_far_longer_than_the_recursion_limit():
    count = 3 * sys.getrecursionlimit()
    text = ["graph g(h0: f32[3]):", *(f"h{i + 1} = neg h{i}" for i in range(count)), f"return h{count}"]
    x = torch.randn(3)
    assert_same(NativeGraph("\n".join(text))(x), [x * (-1) ** count])


def test_a_cache_that_a_branch_updates_is_not_copied():
    arms = [
        f"graph {name}(cache: f32[100, 64], row: f32[64]):\n"
        f"new = update cache, row, strides=(1,), offset={offset}\nreturn new\n"
        for name, offset in (("front", 0), ("back", 6336))
    ]
    whole = """graph g(p: bool[()], cache: f32[100, 64], row: f32[64]):
        new = cond p, cache, row, then=graph.front, otherwise=graph.back
        total = reduce new, combine='add', axes=(0,)
        cache <- new
        return total"""
    graph, cache = NativeGraph("".join(arms) + whole), torch.randn(100, 64)
    expected = cache.clone()
    for place in (0, -1):
        expected[place] = row = torch.randn(64)
        assert_same([*graph(torch.tensor(place == 0), cache, row), cache], [expected.sum(0, True), expected])
    assert arena_bytes(graph.plan) == 0


def test_repeated_keys_and_values_are_not_copied():
    graph = NativeGraph("""
        graph g(q: f32[2, 6, 1, 16], k: f32[2, 2, 1, 50, 16]):
          each = expand k, shape=(2, 2, 3, 50, 16)
          keys = reshape each, shape=(2, 6, 50, 16)
          y = attention q, keys, keys, scale=0.25, causal=False
          return y
    """)
    q, k = torch.randn(2, 6, 1, 16), torch.randn(2, 2, 1, 50, 16)
    keys = k.expand(2, 2, 3, 50, 16).flatten(1, 2)
    assert_same(graph(q, k), [(q @ keys.mT / 4).softmax(-1) @ keys])
    assert arena_bytes(graph.plan) < k.nbytes
