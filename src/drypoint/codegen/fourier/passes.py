"""The passes of a forward transform whose length has only small factors, in Stockham's order.

A pass of radix r cuts each transform into r shorter ones, and interleaves those with the others. So the `stride`, which
is the number of transforms that lie side by side, grows to the whole length, and the results end up in order.
"""

from drypoint.codegen.fourier.butterflies import Complex, butterfly
from drypoint.codegen.fourier.workspace import Table, Workspace
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.shuffles import transpose
from drypoint.ir.dtypes import DType
from drypoint.ir.pointwise import eq

_VARYING_RADICES = (8, 4, 7, 5, 3, 2)  # for a length that is known only at run time
_WIDEST_FIRST = 8  # the largest radix for which `_first_pass` is worth its shuffles


def _radices(length: int) -> list[int]:
    """Large ones come first, so that the stride soon fills a vector."""
    found = []
    for radix in (8, 4, *range(3, length + 1, 2), 2):
        while length % radix == 0:
            found.append(radix)
            length //= radix
        if length == 1:
            break
    return sorted(found, key=lambda radix: (radix not in (4, 8), -radix))


def first_radix(k: Function, length: Index) -> Index:
    """The radix that `Table.FIRST` is laid out for."""
    return [*_radices(length), 1][0] if isinstance(length, int) else k.choose(k.test(length % 8, "eq", 0), 8, 4)


def run_passes(space: Workspace, side: Index) -> Index:
    """Transform the padded points on `side`. Gives the side that has the results."""
    k, fixed = space.k, space.padded if isinstance(space.padded, int) else None
    name = k.module.helper(_fourier_passes, space.arrays.dtype, fixed, space.across)
    return Int(k, k.call("i64", name, space.arrays, space.tables, space.padded, side))


def _fourier_passes(module: Module, name: str, dtype: DType, length: int | None, across: bool) -> None:
    k = Function(module, name, "ptr %arrays, ptr %tables, i64 %length, i64 %side", "internal i64")
    space = Workspace(Pointer(k, "%arrays", dtype), Pointer(k, "%tables", dtype), length or Int(k, "%length"), across)
    side = Int(k, "%side")
    k.do(f"ret i64 {_fixed_passes(space, length, side) if length else _varying_passes(space, side)}")


def _fixed_passes(space: Workspace, length: int, side: Index) -> Index:
    stride = 1
    for radix in _radices(length):
        if stride == space.rows == 1 and radix <= _WIDEST_FIRST and length // radix >= space.lanes:
            _first_pass(space, side, radix)
        else:
            _pass(space, side, radix, stride)
        side, stride = 1 - side, stride * radix
    return side


def _varying_passes(space: Workspace, side: Index) -> Index:
    k, state = space.k, [space.k.scalar(side), space.k.scalar(1)]

    def advance(radix: int) -> list[Reg]:
        return [1 - state[0], state[1] * radix]

    if not space.across:
        first, long = first_radix(k, space.padded), k.test(space.padded, "sge", _WIDEST_FIRST * space.lanes)
        for radix in (8, 4):
            with k.when(eq(k.scalar(first), radix) & k.test(space.padded % radix, "eq", 0) & long, state):
                _first_pass(space, state[0].index, radix)
                state[:] = advance(radix)
    for radix in _VARYING_RADICES:
        with k.repeat(state) as leave:
            leave(k.test(space.padded // state[1].index % radix, "ne", 0))
            _pass(space, state[0].index, radix, state[1].index)
            state[:] = advance(radix)
    return state[0].index


def _pass(space: Workspace, side: Index, radix: int, stride: Index) -> None:
    """Vectors run along the stride. Where that is too short for one, later stores overwrite the spare lanes."""
    k, lanes, run = space.k, space.lanes, stride * space.rows
    source, target, roots = space.array(side), space.array(1 - side), space.table(Table.ROOTS)
    step, last = space.padded // radix * space.rows, k.max(run - lanes, 0)
    for place in k.loop(0, space.padded // radix // stride, entered=True):
        factors = [] if place == 0 else [(roots + place * stride * term).load(1) for term in range(1, radix)]
        for start in k.loop(0, run, lanes, entered=True):
            at = start if isinstance(run, int) and run % lanes == 0 else k.min(start, last)
            given, made = source + (place * run + at), target + (place * run * radix + at)
            for term, x in enumerate(butterfly([(given + step * term).load(lanes) for term in range(radix)])):
                (made + run * term).store(x * factors[term - 1] if term and factors else x)


def _first_pass(space: Workspace, side: Index, radix: int) -> None:
    """A single transform has a stride of 1. Vectors run along its points, and are interleaved as they are stored."""
    k, lanes, count = space.k, space.lanes, space.padded // radix
    source, target, roots = space.array(side), space.array(1 - side), space.table(Table.FIRST)
    for start in k.loop(0, count, lanes, entered=True):
        at = k.min(start, count - lanes)
        first, *rest = butterfly([(source + at + count * term).load(lanes) for term in range(radix)])
        results: list[Complex] = [first, *(x * (roots + at + count * n).load(lanes) for n, x in enumerate(rest, 1))]
        made = target + at * radix
        _interleave(made.real, [x.real for x in results])
        _interleave(made.imaginary, [x.imaginary for x in results])


def _interleave(target: Pointer, vectors: list[Reg]) -> None:
    count, lanes = len(vectors), vectors[0].width
    if count % lanes:
        target.store_interleaved(vectors)
        return
    for first in range(0, count, lanes):
        for lane, vector in enumerate(transpose(vectors[first : first + lanes])):
            (target + (lane * count + first)).store(vector)
