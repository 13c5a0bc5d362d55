"""An exported program that updates running statistics, called with gradients on."""

import copy

import pytest
import torch
from torch import nn

import drypoint


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_it_runs_natively_and_trains_as_in_eager(norm):
    model = nn.Sequential(nn.Conv1d(2, 3, 1), norm(3, affine=True, track_running_stats=True), nn.Tanh())
    program = drypoint.export(copy.deepcopy(model), (torch.randn(4, 2, 5),))
    module = program.module()
    for x in torch.randn(2, 4, 2, 5):
        for each in (model, module):
            each(x).square().sum().backward()
    assert program.runner.native_runs == 2
    torch.testing.assert_close(dict(module.named_buffers()), dict(model.named_buffers()))
    assert not any(buffer.requires_grad for buffer in module.buffers())
    grads = [{name: weight.grad for name, weight in each.named_parameters()} for each in (module, model)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
