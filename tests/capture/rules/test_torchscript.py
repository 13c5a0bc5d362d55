"""Scripted functions and modules are recorded, with sizes that vary."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports, rows
from tests.helpers import assert_native, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
ROWS = ({0: Dim("n")},)


def helper(x: torch.Tensor, widths: list[int], gain: float = 2):
    count, width = x.shape
    if width != 4:
        raise ValueError(f"a width of {width}")
    parts = []
    for part in widths:
        parts.append(x[:, :part].to(x.dtype) * gain / count)
    joined = torch.cat(parts, 1) + torch.arange(count, dtype=torch.float32)[:, None]
    if count > 5:
        joined = functional.interpolate(joined[None], scale_factor=1.0, mode="linear")[0].neg()
    return joined.reshape([count * joined.size(1)]), x.size()[1:]


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout(), nn.LayerNorm(6)).eval()


def reloaded(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def test_a_function_that_reads_sizes():
    scripted = torch.jit.script(helper)

    def f(x):
        return scripted(x, (1, 3))

    assert_exports(f, *rows(3, 1, 9), dynamic_shapes=ROWS)
    fast = drypoint.compile(f, fullgraph=True)
    for (x,) in rows(6, 7, 8, 9, 10):
        assert_same(fast(x), f(x))
    assert drypoint.explain(fast).recordings == 2
    assert_native(fast)
    with pytest.raises(torch.jit.Error, match="a width of 5"):
        drypoint.compile(f, dynamic=True)(torch.ones(3, 5))


@pytest.mark.parametrize("convert", [torch.jit.script, reloaded, lambda net: torch.jit.trace(net, rows(2)[0])])
def test_a_submodule_is_exported(convert):
    assert_exports(nn.Sequential(nn.Linear(4, 4), convert(network())), *rows(3, 1, 8), dynamic_shapes=ROWS)


def test_a_compiled_call_follows_the_module():
    model, x = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0)).eval())), torch.ones(2, 4)
    fast = drypoint.compile(model, fullgraph=True)
    changes = [
        lambda: None,
        lambda: setattr(next(model[0].children()), "weight", nn.Parameter(torch.eye(4))),
        model.train,
        lambda: model.__setitem__(0, torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))),
    ]
    for change in changes:
        change()
        before = drypoint.explain(fast).compiled_calls
        for _ in range(3):
            ours, theirs = ((y := f(x), torch.autograd.grad(y.sum(), [*model.parameters()])) for f in (fast, model))
            assert_same(ours, theirs)
        assert drypoint.explain(fast).compiled_calls > before
