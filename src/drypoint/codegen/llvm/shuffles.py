"""Moves between lanes: transposes, and sums across a vector."""

from collections.abc import Callable, Sequence

from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg, from_lanes
from drypoint.ir.dtypes import COMPLEX_OF, DType


def _exchange(a: Reg, b: Reg, block: int) -> tuple[Reg, Reg]:
    """Swap the odd blocks of `a` with the even blocks of `b`."""
    n = a.width
    low = [lane if lane // block % 2 == 0 else n + lane - block for lane in range(n)]
    return a.shuffle(b, low), a.shuffle(b, [lane + block for lane in low])


def _stages(rows: list[Reg], first: int) -> list[Reg]:
    block = first
    while block < len(rows):
        for i in range(len(rows)):
            if i // block % 2 == 0:
                rows[i], rows[i + block] = _exchange(rows[i], rows[i + block], block)
        block *= 2
    return rows


def transpose(rows: Sequence[Reg]) -> list[Reg]:
    """A square block of vectors, transposed."""
    n, rows = len(rows), list(rows)
    if rows[0].dtype.itemsize == 8:
        return _stages(rows, 1)
    # Interleaving within 128 bits is one instruction where `_exchange` of single lanes is two.
    low = [lane // 4 * 4 + lane % 4 // 2 + n * (lane % 2) for lane in range(n)]
    for i in range(0, n, 4):
        (p, q), (r, s) = (
            (a.shuffle(b, low), a.shuffle(b, [lane + 2 for lane in low]))
            for a, b in (rows[i : i + 2], rows[i + 2 : i + 4])
        )
        rows[i : i + 4] = *_exchange(p, r, 2), *_exchange(q, s, 2)
    return _stages(rows, 4)


def join_parts(real: Reg, imaginary: Reg) -> Reg:
    """The complex numbers that have these parts."""
    width, dtype = max(real.width, imaginary.width), COMPLEX_OF[real.dtype]
    if width == 1:
        return from_lanes([real, imaginary]).reinterpret(dtype)
    lanes = [part * width + lane for lane in range(width) for part in range(2)]
    return real.widen(width).shuffle(imaginary.widen(width), lanes).reinterpret(dtype)


def sum_each(vectors: Sequence[Reg]) -> Reg:
    """The vector whose lane `i` is the sum of `vectors[i]`. They are a power of two, and no more than their lanes."""
    block = 1
    while len(vectors) > 1:
        pairs = [_exchange(a, b, block) for a, b in zip(vectors[::2], vectors[1::2])]
        vectors, block = [low + high for low, high in pairs], 2 * block
    return fold(vectors[0], Reg.__add__, block)


def fold(vector: Reg, combine: Callable[[Reg, Reg], Reg], width: int = 1) -> Reg:
    """Combine its halves until `width` lanes are left."""
    while (half := vector.width // 2) >= width:
        vector = combine(vector.shuffle(vector, range(half)), vector.shuffle(vector, range(half, 2 * half)))
    return vector


def _transpose_block(module: Module, name: str, dtype: DType) -> None:
    names = ("source_step", "target_step", "rows", "columns")
    k = Function(module, name, ", ".join(["ptr %source, ptr %target", *(f"i64 %{n}" for n in names)]), "internal void")
    source_step, target_step, rows, columns = (Int(k, f"%{n}") for n in names)
    lanes = k.target.lanes(dtype)
    for i in k.loop(0, rows, lanes):
        for j in k.loop(0, columns, lanes):
            source = Pointer(k, "%source", dtype) + (i * source_step + j)
            target = Pointer(k, "%target", dtype) + (j * target_step + i)
            for n, vector in enumerate(transpose([(source + source_step * n).load(lanes) for n in range(lanes)])):
                (target + target_step * n).store(vector)
    k.do("ret void")


def transpose_block(
    source: Pointer, source_step: int, target: Pointer, target_step: int, rows: Index, columns: Index
) -> None:
    """Both blocks have room for their sizes rounded up to whole vectors."""
    name = source.k.module.helper(_transpose_block, source.dtype)
    source.k.call("void", name, source, target, source_step, target_step, rows, columns)
