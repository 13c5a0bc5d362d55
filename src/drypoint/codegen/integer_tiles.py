"""The register tile of integer products. `ir.integers` has the formats of its operands."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from drypoint.codegen.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.kernel import KernelFunction
from drypoint.codegen.pack import Axes
from drypoint.codegen.products import product_of
from drypoint.ir import integers
from drypoint.ir.dtypes import DType
from drypoint.ir.integers import PANEL, WEIGHT
from drypoint.ir.kernels import Tiling
from drypoint.ir.pointwise import fma
from drypoint.ir.sizes import Size, hint

_TURN = 8  # words of a row in one turn of the innermost loop
_BLOCK_WORDS, _PACKED_WORDS = integers.weight_words(8, integers.BLOCK), integers.weight_words(4, integers.BLOCK)
_SHARE = 4  # a tall tile prefetches one line for every so many that it reads


class Rows(NamedTuple):
    """A task's `size` rows of activations, of `total`. Row `i` begins at `base + offset(i)`."""

    base: Pointer
    offset: Callable[[Index], Index]
    size: Index
    total: Size
    runs: Axes


class Columns(NamedTuple):
    """A task's `size` columns of weights, of `total`. Each has `words` words."""

    base: Pointer
    size: Index
    total: int
    words: int


class _Arguments(NamedTuple):
    """What a tile's function is given. `ahead` is the memory to prefetch, of which each turn takes `pace` words."""

    a: Pointer
    rows: Pointer
    runs: Pointer
    b: Pointer
    c: Pointer
    ahead: Pointer
    first_row: Index
    last_row: Index
    run_count: Index
    run_words: Index
    panel_step: Index
    c_step: Index
    pace: Index


_POINTERS = {"a": DType.i32, "rows": DType.i64, "runs": DType.i64, "b": DType.i32, "c": DType.f32, "ahead": DType.i32}


def _expanded(block: Pointer, lanes: int) -> Iterator[tuple[Reg, Reg]]:
    """The bytes of a block of 4-bit weights, two steps of depth at a time."""
    header = block.load(lanes)
    for group in range(2):
        step, base = (header.shifted("lshr", 16 * group + 8 * byte) & 0xFF for byte in range(2))
        steps, bases = (step | step.shifted("shl", 16)).reinterpret(DType.i16), base | base.shifted("shl", 8)
        bases = (bases | bases.shifted("shl", 16)).reinterpret(DType.i16)
        for word in range(4):
            nibbles = (block + (1 + 4 * group + word) * PANEL).load(lanes).reinterpret(DType.i16)
            low, high = ((x & 0x0F0F) * steps + bases for x in (nibbles, nibbles.shifted("lshr", 4)))
            yield low.reinterpret(DType.i32), high.reinterpret(DType.i32)


def _expand(module: Module, name: str) -> None:
    """Turn `count` blocks of a panel of 4-bit weights into bytes."""
    k = Function(module, name, "ptr %source, ptr %target, i64 %count", "internal void")
    lanes = k.target.lanes(DType.i32)
    for block in k.loop(0, Int(k, "%count"), entered=True):
        source = Pointer(k, "%source", DType.i32) + block * (_PACKED_WORDS * PANEL)
        target = Pointer(k, "%target", DType.i32) + block * (_BLOCK_WORDS * PANEL)
        for lane in range(0, PANEL, lanes):
            for number, weights in enumerate(x for pair in _expanded(source + lane, lanes) for x in pair):
                (target + (number * PANEL + lane)).store(weights)
    k.do("ret void")


def _tile(module: Module, name: str, bits: int, height: int, panels: int) -> None:
    """`c = a @ b` for the strips of `height` rows in the given range, and for `panels` panels."""
    parameters = ", ".join(f"{'ptr' if field in _POINTERS else 'i64'} %{field}" for field in _Arguments._fields)
    k = Function(module, name, parameters, "internal void")
    values: Any = (Pointer(k, f"%{n}", _POINTERS[n]) if n in _POINTERS else Int(k, f"%{n}") for n in _Arguments._fields)
    given = _Arguments(*values)
    lanes, product = k.target.lanes(DType.i32), product_of(DType.i16 if bits == 16 else DType.i8, k.target)
    places = [(panel, lane) for panel in range(panels) for lane in range(0, PANEL, lanes)]
    turn, lines = (_BLOCK_WORDS, _PACKED_WORDS) if bits == 4 else (_TURN, _TURN)

    def pairs_of_steps(start: Pointer) -> Iterator[tuple[Reg, Reg]]:
        if bits == 4:
            return _expanded(start, lanes)
        return (((start + i * PANEL).load(lanes), (start + (i + 1) * PANEL).load(lanes)) for i in range(0, turn, 2))

    def multiply(starts: list[Pointer], down: Index, sums: list[Reg]) -> list[Reg]:
        columns = [pairs_of_steps(given.b + (given.panel_step * panel + down) + lane) for panel, lane in places]
        for number, weights in enumerate(zip(*columns)):
            old, sums = iter(sums), []
            for start in starts:
                broadcasts = [(start + (2 * number + i)).load().widen(lanes) for i in range(2)]
                sums += [product.add(next(old), [*zip(broadcasts, pair)]) for pair in weights]
        return sums

    def first_sum(start: Pointer) -> Reg:
        """Weights are stored with `WEIGHT` added, which the sum of the run's activations takes out again."""
        if bits == 16:
            return k.literal(0, DType.i32).widen(lanes)
        return ((start + given.run_words + 1).load() * (product.offset - WEIGHT)).widen(lanes)

    fetched = [k.scalar(0)]
    for row in k.loop(given.first_row, given.last_row, height, fetched):
        rows = [given.a + (given.rows + row + i).load_index() for i in range(height)]
        c = [given.c + (row + i) * given.c_step for i in range(height)]
        position = [*fetched, k.scalar(0)]
        for run in k.loop(0, given.run_count, 1, position, entered=True):
            offset = (given.runs + run).load_index()
            starts = [start + offset for start in rows]
            state = [*position, *(total for start in starts for total in [first_sum(start)] * len(places))]
            for along in k.loop(0, given.run_words, turn, state, entered=True):
                ahead, down, along = state[0].index, state[1].index, k.opaque(along)
                for line in range(lines * panels // (_SHARE if height > 1 else 1)):
                    (given.ahead + ahead + line * PANEL).prefetch()
                sums = multiply([start + along for start in starts], down, state[2:])
                state[:] = k.scalar(ahead + given.pace), k.scalar(down + lines * PANEL), *sums
            position[:] = state[:2]
            targets = [start + (panel * PANEL + lane) for start in c for panel, lane in places]
            earlier = [k.literal(0, DType.f32).widen(lanes)] * len(targets)
            with k.when(k.test(run, "ne", 0), earlier):
                earlier[:] = [target.load(lanes) for target in targets]
            scales = [x for start in starts for x in [(start + given.run_words).to(DType.f32).load()] * len(places)]
            for target, total, scale, before in zip(targets, state[2:], scales, earlier):
                target.store(fma(total.convert("sitofp", DType.f32), scale, before))
        fetched[0] = position[0]
    k.do("ret void")


def multiply_integers(k: KernelFunction, a: Rows, b: Columns, tiling: Tiling, c: Pointer, c_step: int) -> None:
    """`c = a @ b`, one tile's width of columns at a time. Meanwhile the next ones come from memory."""
    bits, run = tiling.bits, tiling.depth
    (height, width), run_count = k.target.integer_tile(bits), hint(a.runs.size)
    run_words, whole_bits = integers.row_words(bits, run) - integers.TRAILER, max(bits, 8)
    # Up to half a tile's rows go singly. More take a whole tile, in which the last is repeated.
    tall = (a.size + (height - 1 - height // 2)) // height * height
    rows, runs = k.allocate(DType.i64, tiling.rows), k.allocate(DType.i64, run_count)
    for row in k.loop(0, k.max(tall, a.size)):
        (rows + row).store(k.scalar(a.offset(k.min(row, a.size - 1))))
    for number in k.loop(0, run_count):
        (runs + number).store(k.scalar(a.runs.offset(k, number)))
    words = run_count * run_words
    expanded = k.allocate(DType.i32, width * words) if bits == 4 and tall != 0 else None

    def columns(first: Index, panels: int) -> None:
        weights, size = b.base + first * b.words, panels * PANEL * b.words

        def strips(bits: int, height: int, source: Pointer, first_row: Index, last_row: Index, share: Index) -> None:
            """Each strip prefetches one of `share` parts of the next weights."""
            turns = words // (_BLOCK_WORDS if bits == 4 else _TURN)
            ranges = (first_row, last_row, run_count, run_words, PANEL * (b.words if source is weights else words))
            pointers = (a.base, rows, runs, source, c + first, weights + size)
            arguments = _Arguments(*pointers, *ranges, c_step, (size // turns + share - 1) // share)
            k.call("void", k.module.helper(_tile, bits, height, panels), *arguments)

        for _ in k.loop(0, k.min(tall, 1)):
            if expanded:
                k.call("void", k.module.helper(_expand), weights, expanded, panels * words // _BLOCK_WORDS)
            strips(whole_bits, height, expanded or weights, 0, tall, tall // height)
        if not isinstance(a.total, int) or 0 < a.total % height <= height // 2:
            for _ in k.loop(0, k.min(a.size - tall, 1)):
                strips(bits, 1, weights, tall, a.size, a.size - tall)

    spare = -(-b.total // PANEL) % (width // PANEL)
    whole = (b.size + (PANEL - 1)) // width * width
    for first in k.loop(0, whole, width) if b.total + PANEL > width else ():
        columns(first, width // PANEL)
    for _ in k.loop(0, k.min(b.size - whole, 1)) if spare else ():
        columns(whole, spare)
