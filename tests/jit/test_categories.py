"""The category of a graph break comes from its cause, whatever names its message happens to hold."""

import pickle
import time

import numpy as np
import pytest
import torch

import drypoint

_BYTES = memoryview(b"abc")
_ITEMS = iter(range(100))


class HookedNumpyView:
    def __del__(self):
        pass


def _address(x):
    return x + x.data_ptr() % 2


CAUSES = {
    "memoryview": (lambda x: x + len(memoryview(b"abc")), "native-call"),
    "a memoryview from outside": (lambda x: x + _BYTES[0], "native-call"),
    "a class with telling words in its name": (lambda x: (HookedNumpyView(), x + 1)[1], "unsupported"),
    "a clock": (lambda x: x + time.time(), "native-call"),
    "a tensor as an array": (lambda x: x.numpy(), "numpy"),
    "a C function of NumPy's": (lambda x: np.frombuffer(b"12345678"), "numpy"),
    "an address": (_address, "raw-memory"),
    "an iterator": (lambda x: x + next(_ITEMS), "iterator"),
    "new sizes for an input": (lambda x: x.resize_(9), "resize"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_category_follows_the_cause(cause):
    function, category = CAUSES[cause]
    with pytest.raises(drypoint.CaptureError) as caught:
        drypoint.compile(function, fullgraph=True)(torch.ones(3))
    assert str(caught.value).startswith(f"[{category}] ")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("cause", ["a clock", "an address", "new sizes for an input"])
def test_an_export_names_the_same_category(cause):
    function, category = CAUSES[cause]
    with pytest.raises(drypoint.CaptureError, match=rf"^\[{category}\] .* cannot be exported"):
        drypoint.export(function, (torch.ones(3),))
