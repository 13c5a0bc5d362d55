"""The positions at which a mask holds. It is read as words of bits, so the time goes mostly with the hits."""

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Index, Reg
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Places
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import eq
from drypoint.ir.sizes import hint

_WORD = 64  # bits


def emit_places(k: KernelFunction, places: Places) -> Launch:
    (store,), length, size = places.stores, k.size(places.length), k.size(places.size)
    mask, result = k.address(store.value, []), k.address(store.target, [])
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
    for first in k.loop(0, whole, _WORD, found):
        bits = (mask + first).load(_WORD)
        note_hits(first, bits.derive(f"bitcast {bits} to i64", DType.i64, 1))
    for position in k.loop(whole, length, 1, found):
        note_hits(position, emit_cast((mask + position).load(), DType.i64))
    for slot in k.loop(found[0].index, size):
        (result + slot).store(k.scalar(-1))
    return k.finish(1, hint(places.length))
