"""Hugging Face's architectures export unmodified, for any batch and length."""

import os

import pytest
import torch

import drypoint
from tests import architectures
from tests.helpers import assert_same

# One of each kind, unless DRYPOINT_TEST_ALL is set: all thirty take minutes.
QUICK = ("BertForMaskedLM", "LlamaForCausalLM", "ResNetForImageClassification")
CASES = architectures.ARCHITECTURES if os.environ.get("DRYPOINT_TEST_ALL") else QUICK


@pytest.mark.parametrize("name", CASES)
def test_architecture(name):
    model, axes = architectures.build(name), architectures.varying_axes(name)
    shapes = {key: dict.fromkeys(varying, drypoint.Dim.DYNAMIC) for key, varying in axes.items()}
    module = drypoint.export(model, (), architectures.inputs(name), dynamic_shapes=shapes).module()
    with torch.no_grad():
        for batch, length in ((2, 9), (1, 1), (1, 3), (3, 16)):  # the last row is padded from a length of 4
            inputs = architectures.inputs(name, batch, length)
            assert_same(module(**inputs), model(**inputs))
