"""What fusion and memory planning make of a graph."""

from drypoint.codegen import host_target
from drypoint.passes import make_plan
from tests.graphs import parse


def plan(inputs, *lines):
    return make_plan(parse("\n".join([f"graph g({inputs}):", *lines])), host_target())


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
