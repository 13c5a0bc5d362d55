import copy

import pytest
import torch

import drypoint
from tests.helpers import assert_compiles, assert_native, assert_same

OPTIMIZERS = [
    ("Adam", {"fused": True, "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"fused": True, "maximize": True}),
    ("SGD", {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {"fused": True, "lr_decay": 0.1}),
    ("AdamW", {"foreach": True}),
    ("RMSprop", {"foreach": True, "centered": True, "momentum": 0.5}),
    ("Adamax", {"foreach": True}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_operators_on_lists_of_parameters(name, options):
    def train(parameters, wrap):
        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **options)

        def update():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()

        step = wrap(update)
        torch.manual_seed(1)
        for _ in range(6):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return step, ([parameter.data for parameter in parameters], optimizer.state_dict()["state"])

    parameters = [torch.randn(3, 5, requires_grad=True), torch.randn(19, requires_grad=True)]
    _, expected = train(copy.deepcopy(parameters), lambda update: update)
    fast, found = train(parameters, drypoint.compile(fullgraph=True))
    assert_same(found, expected)
    assert_native(fast)


def test_operands_given_by_keyword():
    def combine(a, b):
        mixed = torch._foreach_addcmul(a, tensor2=a, tensor1=b, scalars=[2, 3])
        return mixed, torch._foreach_sub(a, other=b, alpha=2), torch._foreach_norm(a, ord=1), torch._foreach_pow(2, a)

    assert_compiles(combine, [torch.randn(3), torch.randn(2, 2)], [torch.randn(3), torch.randn(2, 2)])
