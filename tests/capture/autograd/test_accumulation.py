"""A gradient reaches its leaf as in eager: in the leaf's `grad_dtype`, and through the hooks on its accumulator."""

import pytest
import torch
from torch import optim

from tests.capture.autograd.programs import batch, follows_eager, network, plain_step, state
from tests.jit.scenarios import revisiting


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_grad_dtype(whole, make):
    def program(compile):
        weight = make(torch.ones(4, dtype=torch.bfloat16))

        def step(x):
            (weight * x).sum().backward()
            return weight.grad_dtype

        fast = compile(step if whole else lambda x: weight * x)
        for dtype in revisiting(torch.bfloat16, torch.float32, None):
            weight.grad = None
            weight.grad_dtype = dtype
            for _ in range(2):
                result = fast(torch.randn(4))
                yield result if whole else result.sum().backward(), weight.grad

    follows_eager(program, 6 if whole else 3, 18, tolerance=1e-6)


@pytest.mark.parametrize("kind", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("held", [False, True])
def test_a_hook_that_is_put_on_an_accumulator_later(kind, held):
    def program(compile):
        model, seen = network(), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        step = compile(plain_step(model, optimizer))
        history = model(batch()[0]) if held else None  # which keeps the accumulators alive from the start
        for number in range(9):
            if number == 3:
                node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
                handle = getattr(node, kind)(lambda *grads: seen.append(grads[-1]))
            if number == 6:
                handle.remove()
            yield step(*batch()).item(), state(model, optimizer), seen, history

    follows_eager(program, None, 5, breaks=["one of autograd's nodes"])
