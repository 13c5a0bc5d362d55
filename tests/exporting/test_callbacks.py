import pytest
import torch

import drypoint


def test_python_that_c_calls_back_is_refused_before_it_changes_anything():
    class Counted:
        calls = 0

        def __eq__(self, other):
            Counted.calls += 1
            return True

    items = [Counted()]
    with pytest.raises(drypoint.CaptureError, match="called from C"):
        drypoint.export(lambda x: x * items.count(1), (torch.ones(2),))
    assert Counted.calls == 0
