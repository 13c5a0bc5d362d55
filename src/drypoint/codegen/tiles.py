"""The register tile at the heart of matmul, convolution and attention, and the transposition of blocks."""

from collections.abc import Callable, Sequence

from drypoint.codegen.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.ir.dtypes import DType
from drypoint.ir.plan import ALIGNMENT
from drypoint.ir.pointwise import fma
from drypoint.ir.sizes import Size, hint

_UNROLL = 8


def _tile(module: Module, name: str, dtype: DType, rows: int, vectors: int, unit: bool) -> None:
    """`c (+)= a @ b` for `rows` rows of `a`, each at its own address, and `panels` packed panels of `b`.

    Only the first `vectors` vectors of a panel are used. Meanwhile each row is prefetched `ahead` elements on, as is
    every `_UNROLL`th row of `coming`, which is the next `b` or what that will be packed from.
    """
    names = ("step", "panel_step", "c_step", "depth", "panels", "ahead", "coming_step", "coming_panel_step")
    parameters = [
        *(f"ptr %a{row}" for row in range(rows)),
        "ptr %b",
        "ptr %c",
        "ptr %coming",
        *(f"i64 %{n}" for n in names),
    ]
    k = Function(module, name, ", ".join([*parameters, "i1 %accumulate"]), "internal void")
    a, b, c = [Pointer(k, f"%a{row}", dtype) for row in range(rows)], Pointer(k, "%b", dtype), Pointer(k, "%c", dtype)
    step, panel_step, c_step, depth, panels, ahead, coming_step, coming_panel_step = (Int(k, f"%{n}") for n in names)
    lanes, width = k.target.lanes(dtype), k.target.panel(dtype)

    def multiply(index: Index) -> None:
        columns = [(panel + (index * width + v * lanes)).load(lanes) for v in range(vectors)]
        along = index if unit else index * step
        for row in range(rows):
            x = (a[row] + along).load().widen(lanes)
            for v in range(vectors):
                sums[row * vectors + v] = fma(x, columns[v], sums[row * vectors + v])

    unroll = _UNROLL if unit else _UNROLL // 4
    unrolled = depth // unroll * unroll
    for number in k.loop(0, panels):
        panel, coming = b + number * panel_step, Pointer(k, "%coming", dtype) + number * coming_panel_step
        # Half of the rows with each panel: pointers to all of them would not fit in registers.
        odd = k.test(number % 2, "ne", 0)
        halves = zip(a[: (rows + 1) // 2], a[::-1])
        fetched = [Pointer(k, k.emit(f"select {odd}, {low}, {high}"), dtype) + ahead for low, high in halves]
        sums = [k.literal(0, dtype).widen(lanes)] * (rows * vectors)
        for index in k.loop(0, unrolled, unroll, sums):
            for u in range(unroll):
                multiply(index + u)
            for row in fetched if unit else ():
                (row + index).prefetch()
            for line in range(0, width, ALIGNMENT // dtype.itemsize):
                (coming + index * coming_step + line).prefetch()
        for index in k.loop(unrolled, depth, 1, sums):
            multiply(index)
        places = [c + (number * width + c_step * row) + v * lanes for row in range(rows) for v in range(vectors)]
        with k.when(Reg(k, "%accumulate", DType.bool), sums):
            sums[:] = [total + place.load(lanes) for total, place in zip(sums, places)]
        for total, place in zip(sums, places):
            place.store(total)
    k.do("ret void")


def multiply_block(
    k: Function,
    row: Callable[[Index], Pointer],
    rows: tuple[Index, Size],
    step: Size,
    b: Pointer,
    panel_step: Index,
    columns: tuple[Index, Size],
    c: Pointer,
    c_step: int,
    depth: Index,
    accumulate: Reg,
    ahead: Callable[[Index], Index] = lambda first: 0,
    coming: tuple[Pointer, Index, Index] | None = None,
) -> None:
    """`c (+)= a @ b`, where row `i` of `a` begins at `row(i)` and its elements are `step` apart.

    `rows` and `columns` are each (this block's count, the count of all blocks together); every block but the last
    is whole tiles. `c` has room for whole tiles. `ahead(i)` is the distance from the tile at row `i` to the next.
    `coming` is where the next `b` lies now: its start, and the distances between its rows and between its panels.
    """
    dtype, height = b.dtype, k.target.rows
    lanes, width = k.target.lanes(dtype), k.target.panel(dtype)

    def strip(first: Index, count: int, clamp: bool) -> None:
        a = [row(k.min(first + i, rows[0] - 1) if clamp else first + i) for i in range(count)]

        def call(vectors: int, start: Index, panels: Index) -> None:
            name = k.module.helper(_tile, dtype, count, vectors, step == 1)
            place = c + (first * c_step + start * width)
            later, *steps = coming or (b, 0, 0)
            later = later + (first // height % _UNROLL * steps[0] + start * steps[1])
            settings = (k.size(step), panel_step, c_step, depth, panels, ahead(first), *steps, accumulate)
            k.call("void", name, *a, b + start * panel_step, place, later, *settings)

        spare = -(-(hint(columns[1]) % width) // lanes) % k.target.vectors if isinstance(columns[1], int) else 0
        whole = columns[0] // width if spare else (columns[0] + (width - 1)) // width
        if not spare or hint(columns[1]) > width:
            call(k.target.vectors, 0, whole)
        if spare:
            call(spare, whole, k.min(columns[0] - whole * width, 1))

    if not isinstance(rows[1], int):  # the last tile repeats the last row
        for first in k.loop(0, rows[0], height):
            strip(first, height, True)
        return
    rest = rows[1] % height
    whole = rows[0] // height * height if rest else rows[0]
    for first in k.loop(0, whole if rows[1] >= height else 0, height):
        strip(first, height, False)
    for _ in k.loop(0, k.min(rows[0] - whole, 1) if rest else 0):
        strip(whole, rest, False)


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


def sum_each(vectors: Sequence[Reg]) -> Reg:
    """The vector whose lane `i` is the sum of `vectors[i]`."""
    block = 1
    while len(vectors) > 1:
        pairs = [_exchange(a, b, block) for a, b in zip(vectors[::2], vectors[1::2])]
        vectors, block = [low + high for low, high in pairs], 2 * block
    return vectors[0]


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
