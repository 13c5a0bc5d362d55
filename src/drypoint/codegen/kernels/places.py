"""The positions at which a mask holds. It is read as words of bits, so the time goes mostly with the hits."""

from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.kernels.loops import collapsed
from drypoint.codegen.llvm.builder import Index, Reg
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Places
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import eq
from drypoint.ir.sizes import hint, product
from drypoint.ir.strides import dense

_WORD = 64  # bits


def emit_places(k: KernelFunction, places: Places) -> Launch:
    (store,), (shape,) = collapsed(places.stores, places.shape)
    if not shape:
        store, shape = places.stores[0], (1,)
    length, size, result = k.size(shape[-1]), k.size(places.size), k.address(store.target, [])
    found = [k.scalar(0)]

    def note_hits(first: Index, word: Reg) -> None:
        carried = [found[0], word]
        with k.repeat(carried) as leave:
            count, rest = carried
            leave(eq(rest, 0))
            leave(count >= k.scalar(size))
            lowest = Reg(k, k.call("i64", "llvm.cttz.i64", rest, "i1 true"), DType.i64)
            (result + count.index).store(lowest + k.scalar(first))
            carried[:] = count + 1, rest & (rest - 1)
        found[0] = carried[0]

    whole = length // _WORD * _WORD
    for row in k.nest(shape[:-1], found):
        start = k.offset(row, dense(shape))
        for first in k.loop(0, whole, _WORD, found):
            bits = Point(k, [*row, first], None, len(row), _WORD).value(store.value).widen(_WORD)
            note_hits(start + first, bits.derive(f"bitcast {bits} to i64", DType.i64, 1))
        for position in k.loop(whole, length, 1, found):
            note_hits(start + position, emit_cast(Point(k, [*row, position]).value(store.value), DType.i64))
    for slot in k.loop(found[0].index, size):
        (result + slot).store(k.scalar(-1))
    return k.finish(1, hint(product(shape)))
