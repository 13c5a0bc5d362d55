"""The error of a precision, as `check`, the command and `summary` report it."""

import json

import pytest
import torch
from torch import nn

import drypoint
from drypoint.cli import main


class Branches(nn.Module):
    """Its layers are equally wrong, but the errors of `loud` count for most."""

    def __init__(self):
        super().__init__()
        self.quiet = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
        self.loud = nn.Sequential(nn.Linear(256, 256))

    def forward(self, x):
        return self.quiet(x) + 10 * self.loud(x)


def test_check_gives_the_error_and_the_layers_that_matter():
    model, x = Branches(), torch.randn(8, 256)
    found = drypoint.check(model, x, precision="int8")
    fast = drypoint.compile(model, precision="int8")
    assert found and found.error == pytest.approx(((fast(x) - model(x)).norm() / model(x).norm()).item(), rel=1e-3)
    assert next(iter(found.layers)) == "loud.0" and len(found.layers) == 3 and "'loud.0'" in str(found)
    assert found.layers["loud.0"] == pytest.approx(found.error, rel=0.05)
    better = drypoint.check(drypoint.compile(model, precision={"": "int8", "loud.0": None}), x)
    assert better.error < found.error / 5 and set(better.layers) == {"quiet.0", "quiet.1"}


def test_floats_are_judged_and_integers_are_only_reported():
    layer, x = nn.Linear(256, 256), torch.randn(200, 256)
    found = drypoint.check(lambda x: layer(x).argmax(-1), x, precision="int4")
    assert found and "not judged" in str(found) and len(found.layers) == 1
    with pytest.warns(RuntimeWarning, match="the tolerance is 10.00%"):
        assert not drypoint.check(lambda x: (layer(x) * 300).sin(), x, precision="int8")


def test_a_function_keeps_its_own_parameter_named_precision():
    assert drypoint.check(lambda x, *, precision: x * len(precision), torch.ones(3), precision="int8").error == 0


def test_the_command_exports_with_a_precision_and_inspect_shows_it(tmp_path, capsys):
    path = str(tmp_path / "model.dry")
    command = ["export", f"{__name__}:Branches", "x=f32[4,256]", "-o", path, "--target", "x86_64"]
    assert not main([*command, "--precision", "int8", "--precision", "loud=int16", "--precision", "quiet.0=float"])
    assert "%) in int16 and int8" in capsys.readouterr().out
    assert not main(["inspect", path, "--json"])
    assert json.loads(capsys.readouterr().out)["precision"] == ["int16", "int8"]
    assert drypoint.load(path).summary().rows[""].flops == 3 * 2 * 4 * 256 * 256
    assert main([*command, "--precision", "int4", "--tolerance", "0.01"])
    assert "of its norm" in capsys.readouterr().err


def test_explain_lists_a_large_weight_that_no_integer_op_can_take():
    fast = drypoint.compile(nn.Bilinear(64, 64, 64), precision="int8")
    fast(torch.randn(2, 64), torch.randn(2, 64))
    assert drypoint.explain(fast).precisions == {"weight": "float"}
    assert "has no integer form" in str(drypoint.explain(fast))
