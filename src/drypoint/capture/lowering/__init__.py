"""Lowerings: each says what one of torch's operators means in the IR's ops. Importing a module fills the tables."""

from drypoint.capture.lowering import (  # noqa: F401
    activations,
    bags,
    creation,
    ctc,
    elementwise,
    experts,
    grids,
    indexing,
    layers,
    linalg,
    losses,
    nibbles,
    norms,
    optimizers,
    pooling,
    products,
    recurrent,
    reductions,
    sampling,
    shapes,
    sorting,
    special,
    transformer,
)
from drypoint.capture.lowering.composites import COMPOSITES
from drypoint.capture.lowering.distributions import RANDOM
from drypoint.capture.lowering.mersenne import random_is_native
from drypoint.capture.lowering.table import LOWERINGS, SIZED_BY_DATA, NotNative, Updates

__all__ = ["COMPOSITES", "LOWERINGS", "RANDOM", "SIZED_BY_DATA", "NotNative", "Updates", "random_is_native"]
