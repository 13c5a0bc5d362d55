"""The matmul whose weights torch has packed in four bits.

Columns come in blocks, each stored as `[depth, bytes]`. With x86 vectors, a whole block has its first half in the low
nibbles. Other blocks have their even columns there.
"""

import platform
import sys

import torch

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.lowering.assumptions import fixed
from drypoint.lowering.helpers import conform, flattened, narrow, reshape, to
from drypoint.lowering.registry import lowers, only_if

_HALVED_BLOCKS = {"AVX2": 32, "AVX512": 64}
_PLAIN_BLOCK = 32


def _blocks(x: Value, packed: Value, numbers: Value, width: int, halved: bool) -> Value:
    """The product with some blocks of `width` columns. `numbers` is `[groups, columns, scale and zero]`."""
    (rows, depth), (groups, columns, _) = x.shape, numbers.shape
    blocks, half = columns // width, width // 2
    codes = to(reshape(packed, (blocks, 1, groups, depth // groups, half)), DType.i32)
    shifts = reshape(to(ops.iota(size=2), DType.i32) * 4, (2, 1, 1, 1))
    codes = to((pw.shift_right(codes, shifts) & 15) - 8, DType.f32)
    numbers = reshape(numbers, (groups, 1, blocks, *((2, half) if halved else (half, 2)), 2))
    numbers = ops.permute(numbers, axes=(5, 2, 3, 0, 1, 4) if halved else (5, 2, 4, 0, 1, 3))
    scale, zero = (reshape(narrow(numbers, 0, which, 1), numbers.shape[1:]) for which in range(2))
    weight = reshape(codes * scale + zero, (blocks, 2, depth, half))
    if rows == 1:  # each weight is used as it is unpacked
        result = ops.reduce(weight * reshape(x, (depth, 1)), combine="add", axes=(2,))
        return reshape(result if halved else ops.permute(result, axes=(0, 3, 2, 1)), (1, columns))
    weight = ops.permute(weight, axes=(2, 0, 1, 3) if halved else (2, 0, 3, 1))
    return ops.matmul(x, reshape(weight, (depth, columns)))


@lowers("_weight_int4pack_mm_for_cpu")
def _int4_matmul(x: Value, packed: Value, group: int, numbers: Value) -> Value:
    columns, depth = fixed(packed.shape[0]), 2 * fixed(packed.shape[1])
    only_if((sys.platform, platform.machine()) == ("linux", "x86_64"))  # other builds of torch have other blocks
    only_if(columns and depth and depth % fixed(group) == 0)
    x, packed = conform(x, (x.shape[0], depth)), flattened(conform(packed, (columns, depth // 2)))
    numbers = conform(numbers, (depth // fixed(group), columns, 2))
    capability = torch.backends.cpu.get_cpu_capability()
    block = _HALVED_BLOCKS.get(capability, _PLAIN_BLOCK)
    whole, parts = columns // block * block, []
    for start, size, width in ((0, whole, block), (whole, columns - whole, columns - whole)):
        if size:
            stored = narrow(packed, 0, start * depth // 2, size * depth // 2)
            halved = width == block and capability in _HALVED_BLOCKS
            parts.append(_blocks(x, stored, narrow(numbers, 1, start, size), width, halved))
    return ops.concat(*parts, axis=1) if parts[1:] else parts[0]
