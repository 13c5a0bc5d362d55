"""Drypoint beside torch's own compiler and exporter, and under code that is not the user's."""

import contextlib
import copy
import ctypes
import io
import tomllib

import numpy as np
import pytest
import torch

import drypoint
from tests.helpers import ROOT, assert_native, run_python

AFTER_TORCH_COMPILE = """
    import copy, sys, torch, drypoint
    from drypoint.jit import api
    from tests.helpers import assert_native, assert_same

    sys.path.append(sys.argv[1])
    compiled, compile = [], api.compile
    api.compile = lambda *args, **kwargs: compiled.append(compile(*args, **kwargs)) or compiled[-1]

    class Net(torch.nn.ModuleList):
        def forward(self, x):
            for layer in self[:2]:  # a slice is a new module, which Dynamo's patches see
                x = layer(x)
            return x + torch.arange(len(x))[:, None]

    net = Net([torch.nn.Linear(4, 3), torch.nn.GELU()])
    fast = torch.compile(net, backend="drypoint")
    for rows in (2, 2, 3, 4, 5):
        x = torch.randn(rows, 4)
        assert_same(*([y := f(x), torch.autograd.grad(y.sum(), [*net.parameters()])] for f in (fast, net)))
    for graph in compiled:
        assert_native(graph)
    print(len(compiled))

    def train(net, wrap):
        optimizer = torch.optim.AdamW(net.parameters())

        @wrap
        def step():
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step()
        return step

    train(twin := copy.deepcopy(net), lambda step: step)
    assert_native(train(net, compile(fullgraph=True)))
    assert_same(net.state_dict(), twin.state_dict())
    disable = torch.compiler.disable
    for excluded in (disable(net.forward, reason="mine"), disable(torch.optim.Adam.zero_grad)):
        try:
            compile(lambda: excluded(x), fullgraph=True)()
        except drypoint.CaptureError as error:
            print(str(error).split()[0])
"""


def test_torch_compile_finds_the_backend_and_leaves_adam_whole(tmp_path):
    """In a process of its own, because the first `torch.compile` changes torch's optimizers for good."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    (folder := tmp_path / "points-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: points\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ndrypoint = {points['drypoint']}\n")
    assert run_python(AFTER_TORCH_COMPILE, tmp_path).split() == ["2", "[disabled]", "[disabled]"]


def test_asking_the_driver_for_gpus_is_no_break(monkeypatch):
    """Lightning sets the variable. The patches make this torch one that was built for CUDA, and finds no GPU."""
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: ctypes.c_int(0).value)
    fast = drypoint.compile(lambda x: x + torch.cuda.is_available(), fullgraph=True)
    assert [fast(torch.zeros(())).item() for _ in range(3)] == [0, 0, 0]
    assert_native(fast)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: ctypes.c_int(1).value)
    assert fast(torch.zeros(())).item() == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (ROOT / "README.md").exists(),
        lambda x: copy.deepcopy(io.BytesIO()),
        lambda x: contextlib.chdir(".").__enter__(),
        lambda x: np.linalg.norm(x),
        lambda x: torch._C._jit_get_operation("aten::add"),
    ],
)
def test_a_break_names_the_users_line(function):
    with pytest.raises(drypoint.CaptureError) as caught:
        drypoint.compile(function, fullgraph=True)(torch.ones(2))
    assert f"{__file__}:{function.__code__.co_firstlineno} " in str(caught.value)
    assert "pybind11" not in str(caught.value) and "PyCapsule" not in str(caught.value)


@pytest.mark.parametrize(
    "order", [("drypoint", "accelerate.utils.dataclasses"), ("accelerate.utils.dataclasses", "drypoint")]
)
def test_the_backend_is_on_accelerates_list(order, tmp_path):
    (folder := tmp_path / "accelerate" / "utils").mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "dataclasses.py").write_text("import enum\nclass DynamoBackend(str, enum.Enum):\n    NO = 'NO'\n")
    script = f"""
        import pickle, sys
        sys.path.insert(0, sys.argv[1])
        import {", ".join(order)}
        backend = accelerate.utils.dataclasses.DynamoBackend("DRYPOINT")
        print(backend.value.lower(), pickle.loads(pickle.dumps(backend)) is backend, "torch" in sys.modules)
    """
    assert run_python(script, str(tmp_path)).split() == ["drypoint", "True", "False"]
