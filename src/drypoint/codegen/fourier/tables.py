"""The kernel that fills a transform's tables. If the size varies it runs at each call, so its sines are vectors."""

import math

from drypoint.codegen.fourier.butterflies import Complex
from drypoint.codegen.fourier.passes import first_radix, run_passes
from drypoint.codegen.fourier.workspace import Table, Workspace, open_workspace, provided
from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import FourierTables
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import eq, floor, fma, round_even, where
from drypoint.ir.sizes import hint

_TERMS = {DType.f32: 5, DType.f64: 9}  # of each Taylor series, for angles of up to an eighth of a turn


def emit_fourier_tables(k: KernelFunction, kernel: FourierTables) -> Launch:
    transform, (store,) = kernel
    space, points = open_workspace(k, transform, store.target, across=False)
    _fill(space, Table.ROOTS, 0, space.padded, space.padded, linear=1)
    radix = first_radix(k, space.padded)
    for term in k.loop(1, radix):
        count = space.padded // radix
        _fill(space, Table.FIRST, term * count, count, space.padded, linear=term)
    if transform.is_real:
        for _ in provided(k, points, "ne", k.size(transform.size)):
            _fill(space, Table.HALVES, 0, points + 1, points * 4, constant=points, linear=2)
    for _ in provided(k, points, "ne", space.padded):
        _fill(space, Table.CHIRP, 0, points, points * 2, square=1)
        _fill_spectrum(space, points)
    return k.finish(1, 10 * hint(transform.padded))


def _fill_spectrum(space: Workspace, points: Index) -> None:
    """The conjugate chirp goes out from position 0 in both directions, around a circle of the padded length."""
    k = space.k
    for position in space.positions(0, space.padded):
        space.write(0, position, Complex(space.zero(space.lanes), space.zero(space.lanes)))
    scale = 1 / emit_cast(k.scalar(space.padded), space.arrays.dtype)
    for position in k.loop(0, points):
        value = (space.table(Table.CHIRP) + position).load(1).conjugate().scaled(scale)
        space.write(0, position, value)
        space.write(0, space.padded - position, value)
    side = run_passes(space, 0)
    for position in space.positions(0, space.padded):
        (space.table(Table.SPECTRUM) + position).store(space.read(side, position))


def _fill(
    space: Workspace,
    table: Table,
    start: Index,
    count: Index,
    period: Index,
    constant: Index = 0,
    linear: Index = 0,
    square: Index = 0,
) -> None:
    """Entry j from `start` is a clockwise turn by `(constant + linear * j + square * j * j) / period` of a circle."""
    k, planes = space.k, space.table(table) + start
    name = k.module.helper(_roots_of_unity, space.tables.dtype)
    k.call("void", name, planes.real, planes.imaginary, count, period, constant, linear, square)


def _roots_of_unity(module: Module, name: str, dtype: DType) -> None:
    """Whole quarter turns are taken out exactly, since float64 holds these integers."""
    names = ("period", "constant", "linear", "square")
    parameters = ", ".join(["ptr %real, ptr %imaginary, i64 %count", *(f"i64 %{each}" for each in names)])
    k, lanes = Function(module, name, parameters, "internal void"), module.target.lanes(dtype)
    period, constant, linear, square = (emit_cast(k.scalar(Int(k, f"%{each}")), DType.f64) for each in names)
    to_quarters, to_radians = 4 / period, (math.pi / 2) / period
    for first in k.loop(0, Int(k, "%count"), lanes):
        j = emit_cast(k.scalar(first), DType.f64) + k.ramp(lanes, DType.f64)
        amount = fma(fma(square, j, linear), j, constant)
        quarters = round_even(amount * to_quarters)
        angle = fma(quarters, -period, amount * 4) * to_radians
        cosine, sine = (emit_cast(x, dtype) for x in (_series(angle, 0, dtype), _series(angle, 1, dtype) * angle))
        quadrant = emit_cast(fma(floor(quarters * 0.25), -4, quarters), dtype)
        upright = eq(quadrant, 1) | eq(quadrant, 3)
        cosine, sine = where(upright, -sine, cosine), where(upright, cosine, sine)
        (Pointer(k, "%real", dtype) + first).store(where(quadrant < 2, cosine, -cosine))
        (Pointer(k, "%imaginary", dtype) + first).store(where(quadrant < 2, -sine, sine))
    k.do("ret void")


def _series(angle: Reg, first: int, dtype: DType) -> Reg:
    """The cosine if `first` is 0. If it is 1, the sine over the angle."""
    square, total = angle * angle, None
    for term in reversed(range(_TERMS[dtype] + 1 - first)):
        coefficient = angle.literal((-1) ** term / math.factorial(2 * term + first))
        total = coefficient if total is None else fma(total, square, coefficient)
    assert total is not None
    return total
