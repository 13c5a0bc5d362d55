"""A stable sort of positions, one row to an item. Nothing in it branches on the data, which a CPU cannot predict."""

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Index, Pointer, Reg
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Sort
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import eq, isnan, maximum, minimum, ne, where
from drypoint.ir.sizes import at_most, hint, product, round_up

_SHORT = 128  # the longest row in which every key is compared with every other
_BITS = 8  # in a digit


def emit_sort(k: KernelFunction, sort: Sort) -> Launch:
    ((target, source, _),), (*rows, size) = sort.stores, sort.shape
    dtype = DType.i64 if source.dtype.itemsize == 8 else DType.i32
    length, keys = k.size(size), k.allocate(dtype, 2 * round_up(size, k.target.lanes(dtype)))
    for row in k.items(rows):
        for position in k.loop(0, length):
            key = _key(k.address(source, [*row, position]).load(), dtype)
            (keys + position).store(~key if sort.descending else key)
        order, short = k.address(target, row), k.test(length, "sle", _SHORT)
        if not at_most(_SHORT + 1, size):
            with k.when(short):
                _by_rank(k, keys, length, order)
        if not at_most(size, _SHORT):
            with k.when(~short):
                _by_digits(k, keys, length, order, k.allocate(DType.i64, size))
    return k.finish(product(rows), 8 * hint(size) * dtype.itemsize)


def _key(x: Reg, dtype: DType) -> Reg:
    """A signed integer that is ordered as `x` is. The two zeros are equal, and so are all NaNs, which come last."""
    if x.dtype.kind != "f":
        return emit_cast(x, dtype)
    bits, highest = x.convert("bitcast", dtype), dtype.limits[1]
    return where(isnan(x), highest, where(bits < 0, -(bits & highest), bits))


def _by_rank(k: KernelFunction, keys: Pointer, length: Index, order: Pointer) -> None:
    """A key goes after as many as are smaller, or are equal and stand before it."""
    dtype, lanes = keys.dtype, k.target.lanes(keys.dtype)
    found = k.allocate(dtype, lanes)
    for first in k.loop(0, length, lanes):
        own, ranks = (keys + first).load(lanes), [k.literal(0, dtype).widen(lanes)]
        for other in k.loop(0, length, 1, ranks):
            key, before = (keys + other).load(), emit_cast(k.scalar(other - first), dtype) < k.ramp(lanes, dtype)
            ranks[0] += emit_cast((key < own) | (eq(key, own) & before), dtype)
        found.store(ranks[0])
        for lane in k.loop(0, k.min(length - first, lanes)):
            (order + emit_cast((found + lane).load(), DType.i64).index).store(k.scalar(first + lane))


def _by_digits(k: KernelFunction, keys: Pointer, length: Index, order: Pointer, spare: Pointer) -> None:
    """A radix sort, from the lowest digit. Keys go to and fro between the halves of `keys`, and positions between
    `order` and `spare`; the passes are even in number. Keys count from the least, so a narrow range takes few."""
    dtype, starts = keys.dtype, k.allocate(DType.i64, 1 << _BITS)

    def distribute(shift: Index, old: tuple[Pointer, Pointer], new: tuple[Pointer, Pointer]) -> None:
        def take_place(key: Reg) -> Index:
            digit = _from_bit(key, shift) & (1 << _BITS) - 1
            counter = starts + emit_cast(digit, DType.i64).index
            counter.store((place := counter.load()) + 1)
            return place.index

        for digit in k.loop(0, 1 << _BITS):
            (starts + digit).store(k.scalar(0))
        for position in k.loop(0, length):
            take_place((old[0] + position).load())
        total = [k.scalar(0)]
        for digit in k.loop(0, 1 << _BITS, 1, total):
            count = (starts + digit).load()
            (starts + digit).store(total[0])
            total[0] += count
        for position in k.loop(0, length):
            place = take_place(key := (old[0] + position).load())
            (new[0] + place).store(key)
            (new[1] + place).store((old[1] + position).load())

    bounds = [keys.load()] * 2
    for position in k.loop(1, length, 1, bounds):
        key = (keys + position).load()
        bounds[:] = minimum(bounds[0], key), maximum(bounds[1], key)
    least, greatest = bounds
    for position in k.loop(0, length):
        (keys + position).store((keys + position).load() - least)
        (order + position).store(k.scalar(position))
    sides = (keys, order), (keys + length, spare)
    for shift in k.loop(0, 8 * dtype.itemsize, 2 * _BITS):
        with k.when(ne(_from_bit(greatest - least, shift), 0)):
            distribute(shift, *sides)
            distribute(shift + _BITS, *sides[::-1])


def _from_bit(key: Reg, shift: Index) -> Reg:
    """`key`, taken as unsigned, without its lowest `shift` bits."""
    return key.derive(f"lshr {key}, {emit_cast(key.k.scalar(shift), key.dtype).text}")
