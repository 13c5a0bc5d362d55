"""Programs that `torch.export` has saved compile, and convert to archives."""

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from drypoint import runtime
from drypoint.cli import main
from tests.helpers import assert_compiles, assert_same


class Net(nn.Linear):
    """It has what makes torch put assertions and subgraphs in a graph."""

    def forward(self, x, extras, *, gain):
        with torch.no_grad():
            turns = torch.arange(x.shape[0]).float()
        with torch.autocast("cpu", enabled=False):
            turns = turns.cos()
        y = super().forward(x) * extras["mask"].to(torch.float32)[::2] * gain + turns[:, None]
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (y,)), x[x > 0]


def inputs(rows):
    return torch.randn(rows, 3), {"mask": torch.randint(2, (2 * rows, 1))}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net, rows, path = Net(3, 2), torch.export.Dim("rows", min=3, max=40), tmp_path_factory.mktemp("pt2") / "net.pt2"
    shapes = {"x": {0: rows}, "extras": {"mask": {0: 2 * rows}}, "gain": None}
    torch.export.save(torch.export.export(net, inputs(4), {"gain": 2}, dynamic_shapes=shapes), path)
    return net, path


@torch.no_grad()
def test_a_loaded_module_compiles_and_keeps_its_assertions(saved):
    fast = assert_compiles(torch.export.load(saved[1]).module(), *inputs(5), gain=2, options={"dynamic": True})
    assert_same(fast(*(other := inputs(9)), gain=2), saved[0](*other, gain=2))
    with pytest.raises(AssertionError, match="Guard failed"):
        fast(*inputs(41), gain=2)


@torch.no_grad()
def test_the_command_converts_a_file_with_its_ranges(saved, tmp_path, capsys):
    net, path = saved
    assert main(["export", str(path), "-o", str(tmp_path / "net.dry"), "--target", "portable"]) == 0
    assert "at 3 size(s)" in (printed := capsys.readouterr()).out and "unpickle" in printed.err
    model = runtime.load(tmp_path / "net.dry")
    for rows in (3, 40):
        x, extras = inputs(rows)
        results = model(x.numpy(), {"mask": extras["mask"].numpy()}, gain=2)
        assert_same([*map(torch.from_numpy, results)], [*net(x, extras, gain=2)])
    for rows in (2, 41):
        with pytest.raises(drypoint.InputError):
            model(np.ones((rows, 3), np.float32), {"mask": np.ones((2 * rows, 1), np.int64)}, gain=2)
    assert main(["export", str(path), "x=f32[n,3]"]) == 1 and "has its own inputs" in capsys.readouterr().err


def test_a_range_is_narrowed_to_what_the_files_assertions_allow(tmp_path):
    pool, example = nn.AvgPool1d(3, 2), torch.randn(1, 2, 16)
    program = torch.export.export(
        nn.Sequential(pool, nn.Flatten()), (example,), dynamic_shapes=[{2: torch.export.Dim.AUTO}]
    )
    torch.export.save(program, tmp_path / "pool.pt2")
    assert main(["export", str(tmp_path / "pool.pt2"), "-o", str(tmp_path / "pool.dry"), "--target", "portable"]) == 0
    x = torch.randn(1, 2, 31)
    assert_same(torch.from_numpy(runtime.load(tmp_path / "pool.dry")(x.numpy())), pool(x).flatten(1))
