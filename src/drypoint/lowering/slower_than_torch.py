"""The calls on which torch's kernel beats the lowering, as `tools/operator_sweep.py --mode speed` measures it.

`compile` leaves those to torch. An exported program keeps the lowering, so that it needs no torch. Each test takes the
operator's positional arguments, with a type for each tensor and with the sizes of the call that is being recorded.
"""

import math
from typing import Any

from drypoint.ir.dtypes import COMPLEXES, DType
from drypoint.ir.graph import TensorType
from drypoint.ir.sizes import hint
from drypoint.lowering.registry import declare

_LARGE = 4096  # elements: with fewer, leaving native code costs more than torch's kernel saves
_MANY = 32768  # the same, where the kernel is less than twice as fast
_FEW_ROWS = 16  # of a matrix that elimination handles as well as LAPACK does
_FEW_SHUFFLED = 200
_FEW_LANES = 8
_SHORT_ROW = 128  # which is sorted as quickly as its median is selected
_SHORT_SIGNAL = 16  # points, for which MKL has a transform with no loop
_MAX_BAG, _BICUBIC = 2, 2  # torch's numbers for those modes


def _elements(*arguments: Any) -> int:
    """The number of elements in the largest tensor."""
    return max((math.prod(map(hint, x.shape)) for x in arguments if isinstance(x, TensorType)), default=0)


def _is_large(*arguments: Any) -> bool:
    return _elements(*arguments) >= _LARGE


def _has_many(*arguments: Any) -> bool:
    return _elements(*arguments) >= _MANY


def _is_large_float64(x: Any, *others: Any) -> bool:
    """Native code calls the C library on one element at a time."""
    return isinstance(x, TensorType) and x.dtype is DType.f64 and _is_large(x, *others)


def _has_large_matrices(a: TensorType, *others: Any) -> bool:
    return _is_large(a, *others) and len(a.shape) > 1 and hint(a.shape[-2]) > _FEW_ROWS


def _sums_many_rows(
    table: TensorType, indices: TensorType, _: Any, by_count: bool = False, mode: int = 0, *__: Any
) -> bool:
    return mode != _MAX_BAG and _elements(indices) * hint(table.shape[-1]) >= _MANY


def _scans_few_lanes(x: TensorType, dim: int) -> bool:
    return _is_large(x) and _elements(x) < _FEW_LANES * hint(x.shape[dim])


def _scans_long_rows(x: TensorType, dim: int) -> bool:
    """A scan along the last axis has no lanes to share a vector."""
    return _has_many(x) and _elements(x._replace(shape=x.shape[dim:][1:])) == 1


def _has_many_matrices(a: TensorType, *others: Any) -> bool:
    return _has_large_matrices(a) or _has_many(a)


def _has_short_signals(x: TensorType, axes: list[int], *_: Any) -> bool:
    return _has_many(x) and math.prod(hint(x.shape[axis]) for axis in axes) <= _SHORT_SIGNAL


def _is_large_complex_product(a: TensorType, b: TensorType, *_: Any) -> bool:
    """The lowering first writes out `b` and `i * b`, which only very many rows repay."""
    return a.dtype in COMPLEXES and _has_many(a) and _has_many(b)


def _has_long_rows(x: TensorType, dim: int | None = None, *_: Any) -> bool:
    return _has_many(x) and (dim is None or hint(x.shape[dim]) > _SHORT_ROW)


declare("digamma polygamma special_zeta special_ndtri special_i1e frexp gcd lcm", torch_is_faster=_is_large)
declare("lgamma special_log_ndtr", torch_is_faster=_has_many)
declare("tan asin acos atan atan2 erf erfc log10 hypot", torch_is_faster=_is_large_float64)
declare(
    "_linalg_solve_ex linalg_lu_solve linalg_solve_triangular triangular_solve _linalg_slogdet cholesky"
    " linalg_cholesky_ex cholesky_solve cholesky_inverse",
    torch_is_faster=_has_large_matrices,
)
declare("linalg_inv_ex _linalg_det", torch_is_faster=_has_many_matrices)
declare("pow", torch_is_faster=lambda x, power, *_: isinstance(power, TensorType) and _is_large_float64(x, power))
declare("cummax cummin", torch_is_faster=_scans_long_rows)
declare("mm", torch_is_faster=_is_large_complex_product)
declare("_fft_c2c", torch_is_faster=_has_short_signals)
declare("_embedding_bag _embedding_bag_forward_only", torch_is_faster=_sums_many_rows)
declare("logcumsumexp _logcumsumexp", torch_is_faster=_scans_few_lanes)
declare("median nanmedian", torch_is_faster=_has_long_rows)
declare("kthvalue", torch_is_faster=lambda x, k, dim=-1, *_: _has_long_rows(x, dim))
declare("_pdist_forward _pdist_backward", torch_is_faster=_is_large)
declare("grid_sampler_2d", torch_is_faster=lambda x, grid, mode, *_: mode == _BICUBIC and _is_large(grid))
declare("randperm", torch_is_faster=lambda size: size > _FEW_SHUFFLED)
