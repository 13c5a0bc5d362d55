"""Private. What each of torch's operators means in the IR's ops. Importing a module fills the table."""

from drypoint.lowering import (  # noqa: F401
    activations,
    complex_functions,
    complex_numbers,
    composites,
    creation,
    ctc,
    detection,
    elementwise,
    embedding_bag,
    foreach,
    fourier,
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
    random,
    reductions,
    rnn,
    slower_than_torch,
    sorting,
    special,
    transformer,
    views,
)
from drypoint.lowering.mersenne import random_is_native
from drypoint.lowering.registry import OPERATORS, NotNative, Updates, support

__all__ = ["OPERATORS", "NotNative", "Updates", "random_is_native", "support"]
