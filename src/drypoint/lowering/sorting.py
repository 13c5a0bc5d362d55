"""Sorting and searching, and the operators whose result is as long as the data makes it."""

import math
from typing import Any

from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.control import TIES
from drypoint.ir.dtypes import FLOATS, DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size, Sym, ceil_div, hint, maximum, minimum, product
from drypoint.ir.strides import replaced
from drypoint.lowering.assumptions import assume_at_most, is_at_most
from drypoint.lowering.helpers import (
    Operand,
    Scalar,
    Sizes,
    assume_filled,
    axis_of,
    conform,
    count,
    expand,
    expect,
    flattened,
    full,
    insist,
    known,
    merge_axes,
    move_axis,
    narrow,
    positions,
    promote,
    reshape,
    split_axis,
    to,
    widened,
)
from drypoint.lowering.indexing import at_least_vector, checked, take, take_along, untake
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import declare, lowers, only_if
from drypoint.lowering.views import pad, select, stack, unsqueeze

_LENGTH = (0, 0)  # the first axis of the first result
_BOUNDS = ("minimum", "maximum")
_MIN_GROUP = 4  # smaller groups save `topk` less sorting than they cost
_FEW_MEMBERS = 200  # `isin` compares all pairs unless both sides have more
_LONGEST_SEARCH = 63  # halvings


def _rows(x: Value, dim: int) -> Value:
    return move_axis(at_least_vector(x), axis_of(x, dim), -1)


def _restored(rows: Value, x: Value, dim: int) -> Value:
    return move_axis(rows, -1, axis_of(x, dim)) if x.rank else reshape(rows, ())


def _sorted(rows: Value, descending: bool = False) -> tuple[Value, Value]:
    order = ops.argsort(widened(rows), descending=descending)
    return take_along(rows, rows.rank - 1, order), order


@lowers("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    return [_restored(part, x, dim) for part in _sorted(_rows(x, dim), descending)]


def _differs_from_previous(rows: Value, start: Size, size: Size) -> Value:
    """For `size` elements after the one at `start`. NaN is the same as itself."""
    a, b = (narrow(widened(rows), rows.rank - 1, start + shift, size) for shift in (0, 1))
    return pw.ne(a, b) & ~(pw.isnan(a) & pw.isnan(b))


def _contenders(keys: Value, number: Size) -> Value:
    """Places that include those of the `number` largest keys: all of the groups whose own largest are the largest."""
    length = keys.shape[-1]
    members = math.isqrt(hint(length) // hint(number))  # then the groups are as many as the contenders
    if members < _MIN_GROUP:
        return expand(ops.iota(size=length), keys.shape)
    groups = ceil_div(length, members)
    table = split_axis(
        pad(keys, [0], [groups * members - length], keys.dtype.limits[0]), keys.rank - 1, members, groups
    )
    order = ops.argsort(reduced(table, "maximum", -2, keepdim=True), descending=True)
    best = narrow(order, keys.rank, 0, minimum(number, groups))
    return merge_axes(best + positions((members, 1), 0) * groups, keys.rank - 1)


@lowers("topk")
def _topk(x: Value, k: Size, dim: int = -1, largest: bool = True, in_order: bool = True) -> list[Value]:
    rows = _rows(x, dim)
    assume_at_most(0, k)
    assume_at_most(k, rows.shape[-1])
    keys, axis, length = widened(rows), rows.rank - 1, rows.shape[-1]
    if not largest:  # NaN counts as the largest
        keys = pw.where(pw.isnan(keys), -math.inf, -keys) if keys.dtype in FLOATS else ~keys
    places = _contenders(keys, k + 1)
    keys, order = _sorted(pw.where(places < length, take_along(keys, axis, places), keys.dtype.limits[0]), True)
    expect(_differs_from_previous(keys, 0, maximum(minimum(k, length - 1), 0)), TIES)
    places = pw.minimum(take_along(places, axis, narrow(order, axis, 0, k)), length - 1)
    return [_restored(part, x, dim) for part in (take_along(rows, axis, places), places)]


# Unsorted, all but the last come in the order in which the C++ library's selection happens to leave them.
declare("topk", order_is_open=lambda x, k, dim=-1, largest=True, in_order=True: not in_order and k not in (1, 2))


def _one_of(rows: Value, x: Value, dim: int, keepdim: bool) -> Value:
    return _restored(rows, x, dim) if keepdim else select(rows, -1, 0)


@lowers("kthvalue")
def _kth_value(x: Value, k: Size, dim: int = -1, keepdim: bool = False) -> list[Value]:
    rows = _rows(x, dim)
    assume_filled([k, rows.shape[-1] - k + 1])
    values, order = _sorted(rows)
    start = maximum(k - 2, 0)
    expect(_differs_from_previous(values, start, minimum(k, rows.shape[-1] - 1) - start), TIES)
    return [_one_of(narrow(part, rows.rank - 1, k - 1, 1), x, dim, keepdim) for part in (values, order)]


def _median(skip_nan: bool, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    rows = flattened(x) if dim is None else _rows(x, dim)
    only_if(is_at_most(1, rows.shape[-1]))
    numbers = reduced(to(~pw.isnan(rows), DType.i64), "add", -1, keepdim=True)
    if skip_nan:
        place = pw.where(numbers > 0, (numbers - 1) >> 1, (rows.shape[-1] - 1) // 2)
    else:  # NaN is sorted last, so the first one comes after the numbers
        place = pw.where(numbers < rows.shape[-1], numbers, (numbers - 1) >> 1)
    found = [take_along(part, rows.rank - 1, place) for part in _sorted(rows)]
    return reshape(found[0], ()) if dim is None else [_one_of(part, x, dim, keepdim) for part in found]


lowers("median")(lambda x, dim=None, keepdim=False: _median(False, x, dim, keepdim))
lowers("nanmedian")(lambda x, dim=None, keepdim=False: _median(True, x, dim, keepdim))


def _search(rows: Value, values: Value, right: bool) -> Value:
    """Where each of `values` belongs in its row, by eager's own sequence of halvings: a row may be out of order."""

    def halve(_: Value, start: Value, end: Value, rows: Value, values: Value) -> list[Value]:
        middle = start + ((end - start) >> 1)
        probe = take(rows, 0, middle) if rows.rank == 1 else take_along(rows, rows.rank - 1, middle)
        after = ~(probe > values if right else probe >= values) & (start < end)
        return [pw.where(after, middle + 1, start), pw.where(after, end, middle)]

    length = rows.shape[-1]
    ends = [full(values.shape, end, DType.i64) for end in (0, length)]
    if not is_at_most(1, length):
        return ends[0]
    return repeat(_halvings(length), halve, ends, [rows, values])[0]


def _halvings(length: Size) -> Size | Value:
    """How often `length` can be halved before nothing is left."""
    if isinstance(length, int):
        return length.bit_length()
    return reduced(to(count(length, DType.i64) >> ops.iota(size=_LONGEST_SEARCH) > 0, DType.i64), "add")


@lowers("searchsorted")
def _search_sorted(
    rows: Value, values: Operand, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Value:
    if sorter is not None:
        rows = take_along(rows, rows.rank - 1, checked(conform(sorter, rows.shape), rows.shape[-1]))
    rows, values = promote(rows, values)
    if rows.rank > 1:
        values = conform(values, (*rows.shape[:-1], values.shape[-1]))
    return to(_search(rows, values, right or side == "right"), DType.i32 if out_int32 else DType.i64)


lowers("bucketize")(lambda values, rows, out_int32=False, right=False: _search_sorted(rows, values, out_int32, right))


@lowers("isin")
def _is_in(values: Operand, allowed: Operand, assume_unique: bool = False, invert: bool = False) -> Value:
    only_if(not assume_unique)  # if the promise is false, the result depends on which method eager picks
    values, allowed = promote(values, allowed)
    allowed = flattened(allowed)
    if min(hint(allowed.shape[0]), hint(product(values.shape))) > _FEW_MEMBERS and is_at_most(1, allowed.shape[0]):
        members, values = _sorted(widened(allowed))[0], widened(values)
        keys = pw.where(pw.isnan(members), members.dtype.limits[1], members)  # the search would go on past a NaN
        found = pw.eq(values, take(members, 0, _search(keys, values, right=False)))
    else:
        found = reduced(pw.eq(unsqueeze(values, -1), allowed), "maximum", -1)
    return ~found if invert else found


def _running_count(mask: Value) -> Value:
    return ops.scan(to(mask, DType.i64), combine="add", axis=0)


def places_of(x: Value, found: Sym) -> Value:
    """The row-major positions of the elements that are not zero. `found` is bound to their number."""
    control.bind(reduced(to(to(x, DType.bool), DType.i64), "add"), size=found)
    return ops.places(widened(x), size=found)


def _coordinates(places: Value, shape: Sizes) -> Value:
    columns = [pw.quotient(places, product(shape[axis + 1 :])) for axis in range(len(shape))]
    columns[1:] = [pw.fmod(column, size) for column, size in zip(columns[1:], shape[1:])]
    return stack(columns, 1) if columns else full((*places.shape, 0), 0, DType.i64)


@lowers("nonzero", sized_by_data=_LENGTH)
def _nonzero(x: Value, *, found: Sym) -> Value:
    return _coordinates(places_of(x, found), x.shape)


@lowers("nonzero_static")
def _nonzero_static(x: Value, *, size: Size, fill_value: Size = -1) -> Value:
    assume_at_most(0, size)
    places = ops.places(widened(x), size=size)
    return pw.where(unsqueeze(places, 1) < 0, fill_value, _coordinates(places, x.shape))


@lowers("repeat_interleave", sized_by_data=_LENGTH)
def _repeat_interleave(x: Value, *given: Any, output_size: Any = None, found: Any = None) -> Value:
    if given:  # the overloads that repeat `x`, of which only the one with a fixed number is taken whole
        times, dim = given[0], given[1] if given[1:] else None
        only_if(not isinstance(times, Value) and output_size is None)
        x, axis = (flattened(x), 0) if dim is None or not x.rank else (x, axis_of(x, dim))
        assume_at_most(0, times)
        tiled = expand(unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], times))
        return reshape(tiled, replaced(x.shape, axis, x.shape[axis] * times))
    total, size = reduced(to(x, DType.i64), "add"), found if output_size is None else output_size
    only_if(size is not None and is_at_most(1, x.shape[0]))
    insist((x >= 0) & pw.eq(total, total if output_size is None else output_size), "the repeats do not fit the size")
    if output_size is None:
        control.bind(total, size=size)
    # Each element's run ends where the next one's begins, so the ends passed so far number the element.
    ends = ops.scatter(full((size + 1,), 0, DType.i64), full(x.shape, 1, DType.i64), _running_count(x), combine="add")
    return to(narrow(_running_count(ends), 0, 0, size), x.dtype)


@lowers("bincount", sized_by_data=_LENGTH)
def _bin_count(x: Value, weights: Value | None = None, least: Size = 0, *, found: Sym) -> Value:
    only_if(is_at_most(1, x.shape[0]))
    assume_at_most(0, least)
    index = to(x, DType.i64)
    insist((index >= 0) & (index < DType.i64.limits[1]), "bincount takes no negative value")
    control.bind(pw.maximum(reduced(index, "maximum") + 1, least), size=found)
    if weights is None:
        weights = full(x.shape, 1, DType.i64)
    else:
        weights = to(conform(weights, x.shape), DType.f32 if weights.dtype is DType.f32 else DType.f64)
    return ops.scatter(full((found,), 0, weights.dtype), weights, index, combine="add")


@lowers("histc")
def _histogram(x: Value, bins: Size = 100, low: Scalar = 0, high: Scalar = 0) -> Value:
    x, ends = flattened(x), (known(low), known(high))
    assume_filled([bins])
    only_if(x.dtype in FLOATS and (ends[0] != ends[1] or is_at_most(1, x.shape[0])))
    first, last = (x.literal(end) for end in ends) if ends[0] != ends[1] else (reduced(x, end) for end in _BOUNDS)
    insist(pw.absolute(last - first) < math.inf, "the range of a histogram is not finite")
    margin = to(pw.eq(first, last), x.dtype)
    first, last = first - margin, last + margin
    index = to((x - first) * bins / (last - first), DType.i64)  # `scatter` clamps it, so the last bin is closed
    return untake(to((x >= first) & (x <= last), x.dtype), 0, index, bins)


def _runs(x: Value, found: Sym) -> list[Value]:
    """For a vector: the first of each run of equal elements, each element's run, and each run's length."""
    only_if(is_at_most(1, x.shape[0]))
    rest = x.shape[0] - 1
    begins = ops.concat(full((1,), True, DType.bool), pw.ne(narrow(x, 0, 1, rest), narrow(x, 0, 0, rest)), axis=0)
    starts = places_of(begins, found)
    bounds = ops.concat(starts, full((1,), x.shape[0], DType.i64), axis=0)
    return [take(x, 0, starts), _running_count(begins) - 1, narrow(bounds, 0, 1, found) - starts]


def _as_asked(x: Value, runs: list[Value], inverse: bool, counts: bool) -> list[Value]:
    nothing = full((0,), 0, DType.i64)
    return [runs[0], reshape(runs[1], x.shape) if inverse else nothing, runs[2] if counts else nothing]


@lowers("unique_consecutive", sized_by_data=_LENGTH)
def _unique_consecutive(x: Value, inverse: bool = False, counts: bool = False, dim: Any = None, *, found: Sym) -> Any:
    only_if(dim is None)
    return _as_asked(x, _runs(flattened(x), found), inverse, counts)


@lowers("_unique2", sized_by_data=_LENGTH)
def _unique(x: Value, in_order: bool = True, inverse: bool = False, counts: bool = False, *, found: Sym) -> Any:
    values, order = _sorted(flattened(x))
    runs = _runs(values, found)
    runs[1] = ops.scatter(order, runs[1], order, combine=None)
    return _as_asked(x, runs, inverse, counts)


lowers("_unique", sized_by_data=_LENGTH)(lambda *args, found: _unique(*args, found=found)[:2])
