"""An archive of each format version, which every later release must open. Never write these files again.

If the stored code stops working after a change to plans, frames or the pool, raise `runtime.format.code.ABI`: it is
then rebuilt from the graph. If the graph or the manifest stops loading, the change breaks users' files.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import drypoint
from drypoint import runtime
from drypoint.cli import main
from tests.helpers import assert_same, snapshot

VERSION_1 = Path(__file__).with_name("version1.dry")


class Original(nn.Module):
    """What the archive was exported from, with `batch` and `length` (up to 16) symbolic, and `scale=0.5`."""

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(7, 4), nn.Linear(4, 7), nn.LayerNorm(4)
        self.conv, self.head.weight = nn.Conv1d(4, 4, 3, padding=1), self.embed.weight
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("positions", torch.linspace(0, 1, 16), persistent=False)
        for number, weight in enumerate(self.parameters()):
            weight.data = torch.arange(number, number + weight.numel()).sin().view_as(weight)

    def forward(self, ids, *, scale):
        self.calls += 1
        x = self.embed(ids) + self.positions[: ids.shape[1], None]
        x = self.norm(self.conv(x.mT).mT).unsqueeze(1)
        logits = self.head(functional.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]) * scale
        logits = drypoint.cond(self.calls % 2 == 0, torch.tanh, torch.neg, (logits,))
        _, power = drypoint.while_loop(lambda n, _: n > 0, lambda n, x: (n - 1, x * 2), (self.calls, torch.ones(())))
        return {"logits": logits, "more": (power, ids[ids > 3], None)}


def assert_runs_as_the_original(call):
    original = Original()
    for size in [(2, 5), (1, 1), (3, 16)]:
        ids = torch.randint(7, size)
        assert_same(snapshot(call(ids, scale=0.5)), snapshot(original(ids, scale=0.5)))


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"rebuild": True}])
def test_the_runtime_runs_version_1(options):
    model = runtime.load(VERSION_1, verify=True, **options)
    assert_runs_as_the_original(model)
    assert model.state_dict()["calls"] == 3


def test_load_and_inspect_read_version_1(capsys):
    program = drypoint.load(VERSION_1, verify=True)
    with torch.no_grad():
        assert_runs_as_the_original(program.module())
    assert main(["inspect", str(VERSION_1)]) == 0 and "1 <= length <= 16" in capsys.readouterr().out


VERSION_2 = Path(__file__).with_name("version2.dry")  # "add" sums its inputs in `total`; "read" scales by `scale`


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"rebuild": True}])
def test_the_runtime_runs_version_2(options):
    model = runtime.load(VERSION_2, verify=True, **options)
    assert [model["add"]([1, 2]).tolist() for _ in range(2)] == [[3, 10], [6, 20]]
    assert model["read"]([1, 1]).tolist() == [9, 25] and model.extra_files == {"note.txt": b"frozen"}


def test_load_reads_version_2():
    programs = drypoint.load(VERSION_2, verify=True)
    programs["add"].module()(torch.tensor([1.0, 2.0]))
    assert programs["read"].module()(torch.ones(2)).tolist() == [6, 15]
