"""Lowerings: each says what one of torch's operators means in the IR's ops."""

from drypoint.capture.lowering import elementwise, indexing, layers, pooling, reductions, shapes
from drypoint.capture.lowering.table import LOWERINGS, NotNative, Updates

__all__ = ["LOWERINGS", "NotNative", "Updates", "elementwise", "indexing", "layers", "pooling", "reductions", "shapes"]
