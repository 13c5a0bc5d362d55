"""torch's dtypes and the IR's."""

import torch

from drypoint.ir.dtypes import DType

TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.long_name) for dtype in DType if dtype is not DType.obj
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
IN_MEMORY = TO_TORCH | {DType.obj: torch.int64}  # an object is there as its handle
