import random

import torch

from drypoint.ir import strides


def test_reshape_finds_strides_exactly_where_torch_finds_a_view():
    rng = random.Random(0)
    for _ in range(500):
        x = torch.arange(144).view(rng.choice([(2, 6, 12), (4, 1, 36), (3, 4, 2, 6)]))
        x = x.permute(rng.sample(range(x.dim()), x.dim()))[..., :: rng.choice([1, 1, 2])]
        first = rng.choice([n for n in range(1, 13) if x.numel() % n == 0])
        shape = rng.choice([(first, x.numel() // first), (x.numel() // first, 1, first)])
        found = strides.reshape(tuple(x.shape), x.stride(), shape)
        assert (found is not None) == (x.reshape(shape).data_ptr() == x.data_ptr())
        assert found is None or torch.equal(x.as_strided(shape, found), x.reshape(shape))
