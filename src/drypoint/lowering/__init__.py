"""Private. What each of torch's operators means in the IR's ops. Importing a module fills the tables."""

from drypoint.lowering import (  # noqa: F401
    activations,
    creation,
    ctc,
    elementwise,
    embedding_bag,
    foreach,
    grid_sample,
    grouped_mm,
    indexing,
    interpolate,
    linalg,
    losses,
    matmul_conv_attention,
    nibbles,
    norms,
    pooling,
    products,
    reductions,
    rnn,
    sorting,
    special,
    transformer,
    views,
)
from drypoint.lowering.composites import COMPOSITES
from drypoint.lowering.mersenne import random_is_native
from drypoint.lowering.random import RANDOM
from drypoint.lowering.registry import LOWERINGS, SIZED_BY_DATA, NotNative, Updates

__all__ = ["COMPOSITES", "LOWERINGS", "RANDOM", "SIZED_BY_DATA", "NotNative", "Updates", "random_is_native"]
