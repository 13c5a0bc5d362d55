"""The running totals of a reduction: their type, their width, and the step that adds a term."""

from collections.abc import Sequence

from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.llvm.builder import Reg
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.ir import sizes
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import OPS
from drypoint.ir.kernels import Store, leaves
from drypoint.ir.pointwise import fma, where
from drypoint.ir.sizes import Size

_LONG_SUM = 2048  # a float32 accumulator that would take more terms than this is a float64


def vector_width(k: KernelFunction, stores: Sequence[Store]) -> int:
    """The lanes in a vector. A sum in float64 of narrower floats reads whole vectors of those."""
    sums = sums_and_rest(stores)[0]
    read = [leaf for store in sums for leaf in leaves(store.value) if leaf.dtype.kind in "fh"]
    return max(k.target.lanes(x.dtype.real) for x in (*read, *(store.target for store in sums or stores)))


def accumulator(k: KernelFunction, store: Store, terms: Size, width: int) -> Reg:
    """An accumulator for `terms` terms."""
    dtype = store.target.dtype
    if dtype is DType.f32 and store.combine == "add" and not sizes.at_most(terms, _LONG_SUM):
        dtype = DType.f64
    return neutral(k, str(store.combine), dtype).widen(width)


def neutral(k: KernelFunction, combine: str, dtype: DType) -> Reg:
    low, high = dtype.limits
    return k.literal({"add": 0, "mul": 1, "maximum": low, "minimum": high}[combine], dtype)


def accumulate(stores: Sequence[Store], point: Point, totals: list[Reg], first: int) -> None:
    """Add each store's term at `point` to its total, counted from `first`."""
    for number, store in enumerate(stores, first):
        dtype = totals[number].dtype
        if store.combine == "add" and store.value.op == "mul" and store.value.dtype is dtype in FLOATS:
            total = fma(*map(point.value, store.value.args), totals[number])
        else:
            total = OPS[str(store.combine)](totals[number], emit_cast(point.value(store.value), dtype))
        ragged = point.mask is not None and point.axis == -1  # lanes past the end would be folded into the result
        totals[number] = where(point.mask, total, totals[number]) if ragged else total


def sums_and_rest(stores: Sequence[Store]) -> tuple[list[Store], list[Store]]:
    return [store for store in stores if store.combine], [store for store in stores if not store.combine]
