import pytest
import torch

import drypoint
from examples import int8_linear, opaque_config, opaque_queue
from tests.helpers import assert_native, assert_same


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def test_queue():
    frames = torch.randn(5, 8)
    expected = [*map(opaque_queue.new_model(), frames)]
    fast = drypoint.compile(opaque_queue.new_model(), fullgraph=True)
    program = drypoint.export(opaque_queue.new_model(), (frames[0],))
    for model in (fast, program.module()):
        assert_same([*map(model, frames)], expected)
    report = drypoint.explain(fast)
    assert (report.recordings, report.compiled_calls) == (1, 5)
    assert program.runner.native_runs == 5


def test_config():
    image, config = torch.randn(4, 4), opaque_config.Config(opaque_config.Limits(-1.0, 1.0))
    fast = drypoint.compile(opaque_config.develop, fullgraph=True)
    program = drypoint.export(opaque_config.develop, (image, config))
    for function in (fast, fast, program.module()):
        assert_same(function(image, config), opaque_config.develop(image, config))
    assert drypoint.explain(fast).compiled_calls == 2
    assert program.runner.native_runs == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_int8_linear_leaves_nothing_to_torch(mode):
    model, x = int8_linear.new_model(), torch.randn(2, 5, 64)
    fast = drypoint.compile(model, fullgraph=True)
    with mode():
        program = drypoint.export(model, (x,))
        for function in (fast, fast, program.module()):
            assert_same(function(x), model(x))
    assert_native(fast)
    assert program.runner.native_runs and not program.runner.native.torch_nodes
    assert program.state_dict["0.weight.codes"].dtype is torch.int8


@pytest.mark.parametrize("example", [opaque_queue, opaque_config, int8_linear])
def test_it_runs(example, capsys):
    example.main()
    errors = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines() if line.endswith("from eager")]
    assert len(errors) == 2 and max(errors) < 1e-5
