import pytest
import torch

from tests import architectures
from tests.helpers import assert_compiles, assert_same


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_it_records_whole_and_agrees_on_other_inputs(name):
    model = architectures.build(name)
    fast = assert_compiles(model, **architectures.inputs(name))
    other = architectures.inputs(name)
    with torch.no_grad():
        assert_same(fast(**other), model(**other))
