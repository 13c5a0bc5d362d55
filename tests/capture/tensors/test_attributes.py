import torch

import drypoint


def test_an_attribute_may_have_the_name_of_the_recorders_own():
    def tagged(x):
        y, z = x * 2, x + 1
        y.state = z.state = "kept"
        del z.state
        return y, y + 1, hasattr(z, "state")

    fast = drypoint.compile(tagged, fullgraph=True)
    for _ in range(3):
        y, more, has_state = fast(torch.ones(2))
        assert (y.state, more.tolist(), has_state) == ("kept", [3.0, 3.0], False)
    assert drypoint.explain(fast).compiled_calls == 2
