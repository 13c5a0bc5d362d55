"""Models that others wrote, in training mode."""

import pytest
import torch
from torch import optim

from tests import architectures
from tests.capture.autograd.programs import follows_eager, gradients


def loss_of(model, inputs):
    output = model(**inputs)[0]
    return (output * torch.randn_like(output)).sin().mean()


def everything(tensors):
    """As one vector, for the gradients of some parameters are no more than rounding errors."""
    return torch.cat([x.detach().flatten().float() for x in tensors if x is not None])


@pytest.mark.parametrize("name", ["LlamaForCausalLM"])
def test_whole_steps(name):
    def program(compile):
        model = architectures.build(name).train()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @compile
        def step(inputs):
            optimizer.zero_grad()
            loss = loss_of(model, inputs)
            loss.backward()
            optimizer.step()
            return loss

        for size in ((3, 9), (4, 12), (2, 10), (5, 7)):
            yield step(architectures.inputs(name, *size)) + 1
            yield everything(gradients(model).values()), everything(model.state_dict().values())

    follows_eager(program, 2, 2, tolerance=1e-3)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_language_model_inside_an_eager_loop(checkpointed):
    def program(compile):
        model = architectures.build("GPT2LMHeadModel").train()
        if checkpointed:
            model.gradient_checkpointing_enable()
        model(**architectures.inputs("GPT2LMHeadModel"), output_hidden_states=True)  # it sets itself up under a lock
        fast = compile(model)
        for size in ((3, 9), (4, 12), (2, 10)):
            inputs = architectures.inputs("GPT2LMHeadModel", *size)
            output = fast(**inputs, labels=inputs["input_ids"], use_cache=not checkpointed, output_hidden_states=True)
            output.hidden_states[1].retain_grad()
            output.loss.backward()
            yield output.loss, output.hidden_states[1].grad, everything(gradients(model).values())

    follows_eager(program, 2, 1)
