"""Models that are quantised already keep their own arithmetic."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import drypoint
from drypoint import runtime
from tests.helpers import assert_compiles, assert_native, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|migrat)")
needs_x86 = pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="other engines are left to torch")


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 2100, 70), (5, 33, 7), (19, 2100, 37), (24, 64, 32)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_bytes_are_exact(rows, depth, columns, transposed):
    a, b = codes(rows, depth), codes(columns, depth).t() if transposed else codes(depth, columns)
    a[0], b[:, 0], b[:, 1] = -128, -128, 127
    a[0, 0] = b[0, 0] = 1  # an odd sum, past what float32 holds
    fast = assert_compiles(lambda a, b: torch._int_mm(a, b), a, b)
    assert torch.equal(fast(a, b), a.int() @ b.int())


@pytest.mark.parametrize("rows", [1, 11, 70])
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_in_bytes(rows, transposed):
    weight = codes(77, 203).t() if transposed else codes(203, 77)
    assert_compiles(lambda x, w: x @ w.float() / 128, torch.randn(rows, 203), weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_in_bytes_with_scales(dtype):
    x, scales = torch.randn(3, 64, dtype=dtype), torch.rand(40, dtype=dtype) / 128
    assert_compiles(lambda *args: torch._weight_int8pack_mm(*args), x, codes(40, 64), scales)


@pytest.mark.parametrize(("rows", "columns"), [(1, 80), (9, 112)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_in_nibbles(rows, columns, dtype):
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (columns, 128), dtype=torch.int32), 1)
    x, numbers = torch.randn(rows, 128, dtype=dtype), torch.randn(4, columns, 2, dtype=dtype) / 16
    assert_compiles(lambda x, w, n: torch._weight_int4pack_mm_for_cpu(x, w, 32, n), x, packed, numbers)


def dynamic(config=quantization.default_dynamic_qconfig, bias=True):
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(200, 300, bias)), {nn.Linear: config})


@needs_x86
@pytest.mark.parametrize("freeze", [False, True])
def test_dynamic_linear_layers(freeze):
    model = dynamic(quantization.per_channel_dynamic_qconfig, bias=False) if freeze else dynamic()
    x = torch.randn(2, 7, 200)
    fast = assert_compiles(model, x, options={"freeze": freeze})
    assert ("frozen" in drypoint.explain(fast).variants[0].graph) == freeze
    with torch.no_grad():
        for other in (x.abs(), -x.abs(), x * 0, x * 1e-4, x * 1e4):
            torch.testing.assert_close(fast(other), model(other))
    assert_native(fast)


@needs_x86
def test_new_packed_weights_are_noticed():
    model, x = dynamic(), torch.randn(1, 200)
    fast = assert_compiles(model, x)
    model[0].set_weight_bias(torch.quantize_per_tensor(torch.randn(300, 200), 0.03, 5, torch.qint8), torch.randn(300))
    with torch.no_grad():
        for _ in range(2):
            assert_same(fast(x), model(x))
    assert_native(fast)


@needs_x86
def test_an_archive_holds_the_bytes_of_a_dynamic_layer(tmp_path):
    model, path = dynamic(), tmp_path / "model.dry"
    program = drypoint.export(model, (torch.randn(12, 200),), dynamic_shapes=({0: drypoint.Dim("rows")},))
    drypoint.save(program, path)
    assert path.stat().st_size < 200 * 300 * 4
    for x in (torch.randn(1, 200), torch.randn(21, 200)):
        assert_same(torch.from_numpy(runtime.load(path)(x.numpy())), model(x))
        assert_same(drypoint.load(path).module()(x), model(x))


@needs_x86
def test_a_dynamic_layer_refuses_nan():
    fast = assert_compiles(dynamic(), torch.randn(2, 200))
    with torch.no_grad(), pytest.raises(RuntimeError, match="ChooseQuantizationParams"):
        fast(torch.full((2, 200), torch.nan))
