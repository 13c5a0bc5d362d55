"""Programs of models that have no data."""

import pytest
import torch
from torch import nn

import drypoint
from tests.exporting.support import assert_agrees, rows, targets
from tests.helpers import assert_same


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


class Norm(nn.LayerNorm):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.out = nn.Embedding(10, 8), Norm(8), nn.Linear(8, 10, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids, gain=2.0, squash=False):
        x = self.norm(self.embed(ids)) + torch.arange(8, device=ids.device)
        if x.shape[-1] < 30 and x.dtype is torch.float32 and x.device == self.out.weight.device:
            x = nn.ReLU()(x) * gain
        return self.out(x.tanh() if squash else x)


def test_weights_can_be_loaded_into_a_program_of_a_meta_model():
    with torch.device("meta"):
        empty = Net()
    program, real, ids = drypoint.export(empty, (meta(2, 3, dtype=torch.long),)), Net(), torch.randint(10, (2, 3))
    with pytest.raises(RuntimeError, match="load_state_dict"):
        program.module()(ids)
    program.load_state_dict(real.state_dict())
    assert_agrees(program, real, (ids,))


def test_an_export_inside_the_meta_device_is_that_of_the_real_model():
    real = nn.BatchNorm1d(4).eval()
    with torch.device("meta"):
        program = drypoint.export(nn.BatchNorm1d(4).eval(), (torch.empty(2, 4),))
        assert torch.empty(1).is_meta
    program.load_state_dict(real.state_dict())
    assert_agrees(program, real, *rows(2))


def test_trace_takes_concrete_arguments_and_keeps_leaves():
    model, ids = Net(), torch.randint(10, (2, 3))
    program = drypoint.trace(model, {"ids": ids.to("meta")}, {"squash": True}, leaves=(Norm,))
    assert "module.norm" in targets(program.run_decompositions()) and not program.graph.find("layer_norm")
    assert_same(program.module()(ids, squash=True), model(ids, squash=True))
    with pytest.raises(TypeError, match="ids"):
        drypoint.trace(model, {})


def test_summary():
    rows = drypoint.trace(Net(), {"ids": meta(2, 3, dtype=torch.long)}).summary().rows
    assert (rows["out"].flops, rows["out"].activation_bytes, repr(rows["out"].outputs)) == (
        960,
        240,
        "(f32[2, 3, 10],)",
    )
    assert (rows[""].parameters, rows["norm"].parameters, rows["out"].parameters) == (96, 16, 80)


@torch.library.custom_op("drypoint_tracing::widen", mutates_args=())
def widen(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, 2)


def test_an_operator_without_a_rule_gives_an_unknown_shape_until_one_is_registered():
    def needs_shape(x):
        return torch.ones(widen(x).shape[1])

    with pytest.warns(UserWarning, match="widen"):
        program = drypoint.trace(lambda x: (widen(x).relu() + 1, x * 2), {"x": meta(3, 4)})
    assert "unknown, f32[3, 4]" in program.summary()
    with pytest.warns(UserWarning), pytest.raises(drypoint.CaptureError, match=r"widen(.|\n)*register_meta"):
        drypoint.trace(needs_shape, {"x": meta(3, 4)})
    drypoint.register_meta(widen, lambda x: x.new_empty(x.shape[0], 2 * x.shape[1]))
    assert_agrees(drypoint.trace(needs_shape, {"x": meta(3, 4)}), needs_shape, *rows(3), native=False)


def test_a_rule_for_a_module_stands_in_for_its_code():
    class Foreign(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.numpy()[:, :2])

    drypoint.register_meta(Foreign, lambda module, x: x.new_empty(x.shape[0], 2))
    program = drypoint.trace(nn.Sequential(Foreign(), nn.Linear(2, 5)), {"input": meta(3, 4)}, leaves=[Foreign])
    assert targets(program) == ["module.0", "aten.linear.default"] and program.graph.outputs[0].value.shape == (3, 5)


def test_a_long_graph_meets_no_recursion_limit():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    program = drypoint.trace(chain, {"x": meta(2)})
    assert program.summary().rows[""].activation_bytes == 3000 * 8 and str(program.run_decompositions())
