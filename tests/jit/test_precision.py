"""`precision=`, under `compile` and `export`."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from drypoint import runtime
from tests.helpers import assert_native

ERRORS = {"int16": (1e-6, 4e-4), "int8": (2e-3, 0.017), "int4": (0.02, 0.08)}  # the least and the most, of one layer


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_quantised(found, expected, precision, layers=1):
    least, most = ERRORS[precision]
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert least < error(found, expected) < most * math.sqrt(layers)


def quantised_call(model, *args, precision="int8"):
    fast = drypoint.compile(model, precision=precision, fullgraph=True)
    first = fast(*args)
    assert all(torch.equal(fast(*args), first) for _ in range(2)) and not first.requires_grad
    assert_native(fast)
    return fast, first


class Words(nn.Module):
    """A small language model, whose head is tied to its table."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.gate = nn.Embedding(1601, 128), nn.LayerNorm(128), nn.Linear(128, 4)
        self.mlp = nn.Sequential(nn.Linear(128, 600), nn.GELU(), nn.Linear(600, 128))
        self.head = nn.Linear(128, 1601, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        return self.head(self.norm(self.mlp(x) * self.gate(x).sigmoid().mean(-1, True)))


class Applied(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.weight)


OFFSETS = torch.tensor([2, 2, 21, 30], dtype=torch.int32)
LAYERS = {
    "odd sizes": lambda: (nn.Linear(333, 301), (2, 5, 333)),
    "transposed input": lambda: (Applied(lambda x, w: x.transpose(0, 1) @ w, 200, 170), (3, 7, 200)),
    "weight on the left": lambda: (Applied(lambda x, w: w @ x, 170, 200), (2, 200, 9)),
    "one matrix for each expert": lambda: (Applied(torch.bmm, 3, 200, 170), (3, 5, 200)),
    "experts that the data picks": lambda: (
        Applied(lambda x, w: x @ w[x[:, 0, :4].argmax(1)].mT, 4, 170, 200),
        (5, 1, 200),
    ),
    "an expert that a number picks": lambda: (
        Applied(lambda x, w: F.linear(x, w[x[0, :4].argmax()]), 4, 170, 200),
        (5, 200),
    ),
    "grouped experts": lambda: (Applied(lambda x, w: torch._grouped_mm(x, w.mT, OFFSETS), 4, 176, 208), (30, 208)),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)), (256,)),
    "convolution": lambda: (nn.Conv2d(80, 72, 3, stride=2, padding=1), (2, 80, 9, 11)),
    "dilated groups": lambda: (nn.Conv1d(128, 128, 3, dilation=2, groups=2, padding="same"), (2, 128, 15)),
    "patches": lambda: (nn.Conv2d(3, 200, 8, stride=8), (2, 3, 16, 24)),
    "strided pointwise": lambda: (nn.Conv2d(64, 96, 1, stride=2), (1, 64, 7, 7)),
    "transposed convolution": lambda: (nn.ConvTranspose2d(64, 64, 3, stride=2), (1, 64, 5, 4)),
}


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "int8") for name in LAYERS), ("convolution", "int16"), ("convolution", "int4")]
)
def test_each_kind_of_layer_is_quantised(name, precision):
    layer, shape = LAYERS[name]()
    fast, found = quantised_call(layer, x := torch.randn(shape), precision=precision)
    assert_quantised(found, layer(x), precision)
    assert set(drypoint.explain(fast).precisions.values()) == {precision}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_floats_are_quantised(dtype):
    model, ids = Words().to(dtype), torch.randint(1601, (2, 9))
    assert_quantised(quantised_call(model, ids)[1], model(ids), "int8", layers=4)


def test_quantising_joins_the_norm_before_it_and_scales_join_the_matmul():
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256))
    fast, found = quantised_call(model, x := torch.randn(2, 9, 256))
    assert_quantised(found, model(x), "int8")
    assert len(drypoint.explain(fast).variants[0].profile.steps) == 2


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_huge_activations_that_meet_tiny_weights_add_little_error(precision):
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(9, 256)
    layer.weight.data[:, [3, 200]] /= 40
    x[:, [3, 200]] *= 40
    assert_quantised(quantised_call(layer, x, precision=precision)[1], layer(x), precision)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_weights_that_are_zero_or_nan_spoil_no_other_column(precision):
    layer, x = nn.Linear(256, 256), torch.randn(9, 256)
    layer.weight.data[:, 7], layer.weight.data[1] = 0, 0
    assert_quantised(quantised_call(layer, x, precision=precision)[1], layer(x), precision)
    layer.weight.data[0, 5] = math.nan
    found = drypoint.compile(copy.deepcopy(layer), precision=precision)(x)
    assert found[:, 0].isnan().all()
    assert_quantised(found[:, 1:], layer(x)[:, 1:], precision)


def test_matmuls_of_one_tensor_share_its_quantised_rows():
    first, second, x = nn.Linear(256, 256), nn.Linear(256, 256), torch.randn(2, 9, 256)
    fast, found = quantised_call(lambda x: first(x) + second(x), x)
    assert_quantised(found, first(x) + second(x), "int8")
    assert sum("quantise" in step.summary for step in drypoint.explain(fast).variants[0].profile.steps) == 1


def test_weights_inside_a_loop_are_quantised():
    layer = nn.GRU(256, 256)
    fast, found = quantised_call(lambda x: layer(x)[0], x := torch.randn(5, 2, 256))
    assert_quantised(found, layer(x)[0], "int8", layers=2)
    assert [*drypoint.explain(fast).precisions.values()] == ["int8"] * 2


def test_a_dict_overrides_by_layer_and_explain_says_what_is_left():
    model, ids = Words(), torch.randint(1601, (2, 9))
    fast, _ = quantised_call(model, ids, precision={"": "int4", "mlp.2": "int16", "table": None})
    report = drypoint.explain(fast)
    assert report.precisions == {
        "table.weight": "float",
        "mlp.0.weight": "int4",
        "mlp.2.weight": "int16",
        "gate.weight": "float",
        "head.weight": "int8",  # it is as wide as a table is long
    }
    assert "gate.weight: it is 4 by 128, too narrow to gain" in str(report)


@pytest.mark.parametrize("entry", [drypoint.compile, drypoint.export])
def test_an_unknown_name_or_path_is_refused_at_once(entry):
    with pytest.raises(ValueError, match="'int16', 'int8', 'int4'"):
        entry(Words(), precision="fp8")
    with pytest.raises(ValueError, match=r"'lm_head'.*'mlp\.0'"):
        entry(Words(), precision={"lm_head": "int8"})


def test_an_image_depends_on_no_other_and_a_nan_stays_in_its_windows():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(3, 64, 6, 6)
    fast, clean = quantised_call(layer, x)
    x[1] *= 1e6
    x[2, 0, 0, 0] = math.inf
    found = fast(x)
    assert torch.equal(found[0], clean[0]) and torch.equal(found.isfinite(), layer(x).isfinite())


def test_variants_share_their_weights_until_those_change():
    layer = nn.Linear(256, 256)
    fast = drypoint.compile(layer, precision="int8")
    x = torch.randn(9, 256)
    assert torch.equal(fast(x)[:1], fast(x[:1])) and torch.equal(fast(x)[0], fast(x[0]))
    (dispatcher, _) = drypoint.jit.wrappers.dispatchers(fast)
    assert len(dispatcher.variants) == 3 and len(dispatcher.quantiser._made) == 3  # words, scales and spread
    with torch.no_grad():
        layer.weight.neg_()
    assert_quantised(fast(x), layer(x), "int8")


def test_the_first_call_is_quantised_after_a_graph_break_too():
    layer = nn.Linear(256, 256)

    def broken(x):
        return layer(drypoint.disable(torch.neg)(x))

    fast, x = drypoint.compile(broken, precision="int8"), torch.randn(4, 256)
    first = fast(x)
    assert_quantised(first, broken(x), "int8")
    assert all(torch.equal(fast(x), first) for _ in range(3))
    assert "computes in float in the frames that run in Python" in str(drypoint.explain(fast))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_backward_pass_is_an_error(breaks):
    layer = nn.Linear(256, 256)

    def step(x):
        with torch.enable_grad():
            loss = F.linear(drypoint.disable(torch.neg)(x) if breaks else x, layer.weight).sum()
        loss.backward()

    with pytest.raises(RuntimeError, match="is for inference"):
        drypoint.compile(step, precision="int8")(torch.randn(2, 256))
    assert layer.weight.grad is None and torch.is_grad_enabled()


def test_copies_and_float_callers_keep_the_precision():
    fast, first = quantised_call(nn.Linear(256, 256), x := torch.randn(2, 256))
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), drypoint.compile(lambda x: fast(x))):
        assert all(torch.equal(other(x), first) for _ in range(3))


@pytest.mark.parametrize(("precision", "share"), [("int16", 0.56), ("int8", 0.3), ("int4", 0.26)])
def test_an_archive_holds_the_small_weights(precision, share):
    model, ids = Words(), torch.randint(1601, (2, 9))
    shapes = ({0: drypoint.Dim("batch", min=1), 1: drypoint.Dim("length", min=1)},)
    program = drypoint.export(model, (ids,), dynamic_shapes=shapes, precision=precision)
    stored, floats = (
        sum(x.nbytes for x in set(tensors)) for tensors in (program.state_dict.values(), model.parameters())
    )
    assert stored < share * floats
    ids = torch.randint(1601, (3, 20))
    found = program.module()(ids)
    assert_quantised(found, model(ids), precision, layers=4)
    assert not found.requires_grad and model.table.weight.requires_grad
    drypoint.save(program, file := io.BytesIO(), targets=[])
    assert np.array_equal(runtime.load(io.BytesIO(file.getvalue()))(ids.numpy()), found.numpy())
    assert torch.equal(drypoint.load(io.BytesIO(file.getvalue())).module()(ids), found)
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        program.module()(ids + 1601)
