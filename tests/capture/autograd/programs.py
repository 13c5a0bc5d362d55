"""Run a training program twice, eagerly and compiled, and compare all that it shows."""

import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from tests.helpers import assert_same, snapshot


def follows_eager(program, recordings, calls=1, breaks=(), torch_ops=(), tolerance=None):
    """`program(compile)` yields what is to be compared. Gives the reports of what it compiled.

    Over those, it must take so many `recordings`, make at least so many compiled `calls`, break only for causes that
    contain one of `breaks`, and leave exactly `torch_ops` to torch. None stands for any.
    """
    compiled = []

    def compile(function, **options):
        compiled.append(drypoint.compile(function, **options))
        return compiled[-1]

    def run(compile):
        torch.manual_seed(0)
        return [*map(snapshot, program(compile)), torch.rand(3)]

    expected, actual = run(lambda function, **options: function), run(compile)
    reports = [*map(drypoint.explain, compiled)]
    text = "\n".join(str(report).partition("Kernels of")[0] for report in reports)
    assert_same(actual, expected, tolerance)
    causes = [str(cause) for report in reports for cause in report.graph_breaks]
    assert all(any(part in cause for part in breaks) for cause in causes), text
    assert all(any(part in cause for cause in causes) for part in breaks), text
    assert torch_ops is None or {name for report in reports for name in report.torch_ops} == set(torch_ops), text
    assert sum(report.compiled_calls for report in reports) >= calls, text
    assert recordings is None or sum(report.recordings for report in reports) == recordings, text
    return reports


def network(*middle, dtype=torch.float64):
    """Doubles, so that many steps can be compared closely."""
    bias = not any(isinstance(layer, nn.BatchNorm1d) for layer in middle)  # whose gradient would be mere noise
    return nn.Sequential(nn.Linear(5, 7, bias), *middle, nn.Tanh(), nn.Linear(7, 3)).to(dtype)


def batch(size=6, dtype=torch.float64):
    return torch.randn(size, 5, dtype=dtype), torch.randint(3, (size,))


def plain_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def state(model, *optimizers):
    """All that a step may have changed."""
    return [dict(model.state_dict()), gradients(model), *(optimizer.state_dict() for optimizer in optimizers)]
