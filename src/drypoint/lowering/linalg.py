"""Solving with small matrices, by elimination. LAPACK is faster on large ones, so those are left to torch."""

import functools
from typing import Any

import torch

from drypoint.host.dtypes import TO_TORCH
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value, broadcast
from drypoint.ir.pointwise import where
from drypoint.lowering.assumptions import is_at_most, is_equal, is_surely_at_most
from drypoint.lowering.helpers import conform, expand, expect, full, insist, positions, to
from drypoint.lowering.indexing import checked, take, take_along
from drypoint.lowering.reductions import extreme, reduced
from drypoint.lowering.registry import declare, lowers, only_if
from drypoint.lowering.views import diagonal, select, transpose, unsqueeze

_MAX_ROWS = 64
_ROUNDING_ERRORS = 8  # for each row: a pivot within so many of zero may be zero in eager


def _square(a: Value) -> Value:
    only_if(a.dtype in FLOATS and is_at_most(a.shape[-2], _MAX_ROWS))
    return conform(a, (*a.shape[:-1], a.shape[-2]))


def _rows_and_columns(a: Value) -> tuple[Value, Value]:
    return positions(a.shape[-2:], 0), positions(a.shape[-2:], 1)


def _identity(a: Value) -> Value:
    return expand(to(pw.eq(*_rows_and_columns(a)), a.dtype), a.shape)


def _diagonal(a: Value) -> Value:
    return diagonal(a, 0, -2, -1)


def _row(a: Value, i: Value) -> Value:
    return unsqueeze(take(a, a.rank - 2, i), -2)


def _column(a: Value, i: Value) -> Value:
    return unsqueeze(take(a, a.rank - 1, i), -1)


def _in_order(a: Value, order: Value) -> Value:
    """The rows of `a` that `order` lists."""
    return ops.gather(a, *(positions(a.shape[:-1], axis) for axis in range(a.rank - 2)), order)


def _paired(a: Value, b: Value) -> tuple[Value, Value]:
    """A square matrix and the right-hand sides for it, with their batches broadcast."""
    a, batch = _square(a), broadcast(a.shape[:-2], b.shape[:-2])
    b = conform(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]))
    return expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])


def _substituted(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """The solution of `a @ x == b`. Only one triangle of `a` is read, and with `unit` not its diagonal."""

    def step(i: Value, b: Value, a: Value) -> list[Value]:
        i, rows = -i + (a.shape[-1] - 1) if upper else i, _rows_and_columns(a)[0]
        solved = _row(b, i) if unit else _row(b, i) / _row(_column(a, i), i)
        return [where(rows < i if upper else rows > i, b - _column(a, i) * solved, where(pw.eq(rows, i), solved, b))]

    a, b = _paired(a, b)
    return repeat(a.shape[-1], step, [b], [a])[0]


@lowers("linalg_solve_triangular")
def _solve_triangular(a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    if left:
        return _substituted(a, b, upper, unitriangular)
    return transpose(_substituted(transpose(a, -1, -2), transpose(b, -1, -2), not upper, unitriangular), -1, -2)


@lowers("triangular_solve")
def _triangular_solve(b: Value, a: Value, upper: bool = True, transposed: bool = False, unit: bool = False) -> Any:
    return [_substituted(transpose(a, -1, -2) if transposed else a, b, upper != transposed, unit), _paired(a, b)[0]]


def _expect_regular(pivots: Value, scales: Value) -> None:
    """Nearer to a singular matrix, rounding decides whether eager raises. Each pivot began as large as its scale."""
    noise = scales * pivots.shape[-1] * (_ROUNDING_ERRORS * torch.finfo(TO_TORCH[scales.dtype]).eps)
    expect(pivots > noise, "a nearly singular matrix")


def _no_errors(a: Value) -> Value:
    """LAPACK's `info`."""
    return full(a.shape[:-2], 0, DType.i32)


@lowers("_linalg_check_errors")
def _check_errors(info: Value, name: str, is_matrix: bool) -> list[Value]:
    insist(pw.eq(info, 0), "a matrix cannot be factored")
    return []


# LU factors: both triangles in one matrix, and the row, counted from 1, that each row was swapped with in its turn.


def _swapped(places: Value, i: Value, other: Value) -> Value:
    return where(pw.eq(places, i), other, where(pw.eq(places, other), i, places))


def _factored(a: Value) -> tuple[Value, Value]:
    def step(i: Value, a: Value, pivots: Value) -> list[Value]:
        places, (rows, columns) = ops.iota(size=a.shape[-1]), _rows_and_columns(a)
        sizes = where(places >= i, pw.absolute(take(a, a.rank - 1, i)), -1)
        if not is_surely_at_most(1, a.shape[-1]):  # there is no turn then, but nor may the choice be empty
            sizes = ops.pad(sizes, low=(0,) * sizes.rank, high=(*[0] * (sizes.rank - 1), 1), value=-1)
        _, other = extreme(sizes, "maximum", -1, keepdim=True)
        a = _in_order(a, _swapped(places, i, other))
        pivot = _row(_column(a, i), i)
        ratios = _column(a, i) / where(pw.eq(pivot, 0), 1, pivot)
        cleared = where(pw.eq(columns, i), ratios, a - ratios * _row(a, i))
        return [where((rows > i) & (columns >= i), cleared, a), where(pw.eq(places, i), other + 1, pivots)]

    factors, pivots = repeat(a.shape[-1], step, [a, full(a.shape[:-1], 0, DType.i64)])
    return factors, to(pivots, DType.i32)


def _order_of(pivots: Value) -> Value:
    """For each row of the factors, the row of the matrix that it came from."""

    def step(i: Value, order: Value, others: Value) -> list[Value]:
        places = _swapped(ops.iota(size=order.shape[-1]), i, _column(others, i))
        return [take_along(order, order.rank - 1, places)]

    size = pivots.shape[-1]
    return repeat(size, step, [expand(ops.iota(size=size), pivots.shape)], [checked(pivots - 1, size)])[0]


def _regular_factors(a: Value) -> tuple[Value, Value]:
    factors, pivots = _factored(a)
    _expect_regular(pw.absolute(_diagonal(factors)), reduced(pw.absolute(a), "maximum", -2))
    return factors, pivots


@lowers("linalg_lu_solve")
def _lu_solve(factors: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False) -> Value:
    if not left:
        return transpose(_lu_solve(factors, pivots, transpose(b, -1, -2), adjoint=not adjoint), -1, -2)
    order = _order_of(conform(pivots, factors.shape[:-1]))
    factors, b = _paired(factors, b)
    if not adjoint:
        return _substituted(factors, _substituted(factors, _in_order(b, order), upper=False, unit=True), upper=True)
    factors = transpose(factors, -1, -2)
    solved = _substituted(factors, _substituted(factors, b, upper=False), upper=True, unit=True)
    return _in_order(solved, ops.argsort(order, descending=False))


@lowers("_linalg_solve_ex")
def _solve(a: Value, b: Value, left: bool = True, check_errors: bool = False) -> list[Value]:
    a = _square(a)
    vectors = b.rank == 1 or (b.rank == a.rank - 1 and all(map(is_equal, b.shape, a.shape)))
    only_if(left or not vectors)
    factors, pivots = _regular_factors(a)
    solved = _lu_solve(factors, pivots, unsqueeze(b, -1) if vectors else b, left)
    return [select(solved, -1, 0) if vectors else solved, factors, pivots, _no_errors(a)]


@lowers("linalg_inv_ex")
def _inverse(a: Value, check_errors: bool = False) -> list[Value]:
    a = _square(a)
    return [_lu_solve(*_regular_factors(a), _identity(a)), _no_errors(a)]


def _signed_diagonal(factors: Value, pivots: Value) -> Value:
    """Numbers whose product is the determinant: each swap changes a sign."""
    stayed = pw.eq(to(pivots, DType.i64), ops.iota(size=pivots.shape[-1]) + 1)
    return where(stayed, _diagonal(factors), -_diagonal(factors))


@lowers("_linalg_det")
def _determinant(a: Value) -> list[Value]:
    factors, pivots = _factored(transpose(_square(a), -1, -2))
    return [reduced(_signed_diagonal(factors, pivots), "mul", -1), factors, pivots]


@lowers("_linalg_slogdet")
def _log_determinant(a: Value) -> list[Value]:
    factors, pivots = _regular_factors(transpose(_square(a), -1, -2))
    terms = _signed_diagonal(factors, pivots)
    return [reduced(pw.sign(terms), "mul", -1), reduced(pw.log(pw.absolute(terms)), "add", -1), factors, pivots]


def _of_contiguous(name: str, a: torch.Tensor, **out: torch.Tensor) -> Any:
    """Eager factors the transpose of a contiguous matrix, but any other as it is. The backward relies on that."""
    return NotImplemented if a.is_contiguous() else getattr(torch.ops.aten, name)(a.mT.contiguous(), **out)


for _name in ("_linalg_det", "_linalg_slogdet"):
    declare(_name, composite=functools.partial(_of_contiguous, _name))


@lowers("cholesky")
def _cholesky(a: Value, upper: bool = False) -> Value:
    def step(i: Value, a: Value) -> list[Value]:
        columns = _rows_and_columns(a)[1]
        column = _column(a, i) / pw.sqrt(_row(_column(a, i), i))
        return [where(columns > i, a - column * transpose(column, -1, -2), where(pw.eq(columns, i), column, a))]

    a = transpose(_square(a), -1, -2) if upper else _square(a)
    rows, columns = _rows_and_columns(a)
    lower = where(columns <= rows, repeat(a.shape[-1], step, [a])[0], 0)
    _expect_regular(_diagonal(lower) * _diagonal(lower), _diagonal(a))
    return transpose(lower, -1, -2) if upper else lower


lowers("linalg_cholesky_ex")(lambda a, upper=False, check_errors=False: [_cholesky(a, upper), _no_errors(a)])


@lowers("cholesky_solve")
def _cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    lower = transpose(factor, -1, -2) if upper else factor
    return _substituted(transpose(lower, -1, -2), _substituted(lower, b, upper=False), upper=True)


@lowers("cholesky_inverse")
def _cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    factor = _square(factor)
    insist(pw.ne(_diagonal(factor), 0), "a matrix is singular")
    return _cholesky_solve(_identity(factor), factor, upper)
