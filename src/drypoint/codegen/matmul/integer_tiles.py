"""The register tile of integer products. `ir.integers` has the formats of its operands."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.kernels.pack import Axes
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.shuffles import fold
from drypoint.codegen.matmul.products import product_of
from drypoint.ir import integers
from drypoint.ir.dtypes import DType
from drypoint.ir.integers import NIBBLE_GROUP, PANEL
from drypoint.ir.kernels import Tiling
from drypoint.ir.pointwise import fma
from drypoint.ir.sizes import Size, hint

_TURN = 8  # words of a row in one turn of the innermost loop
_BLOCK_WORDS, _PACKED_WORDS = integers.weight_words(8, integers.BLOCK), integers.weight_words(4, integers.BLOCK)
_TOGETHER = 4  # vectors of 4-bit weights whose sums are in registers at once
_SHARE = 4  # a tall tile prefetches one line for every so many that it reads
_STREAMS, _NEAR = 4, 128  # a single row reads so many panels side by side, and prefetches so many words ahead in each


class Activations(NamedTuple):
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


class Destination(NamedTuple):
    """Memory that a task's results will meet, from the first one's place. Tiles prefetch it while they multiply."""

    base: Pointer
    row_step: Index
    is_written: bool


class _TileCall(NamedTuple):
    """What a tile's function is given. A tall tile prefetches from `ahead`, by `pace` words in each turn.

    After these come the base and the row step of each `Destination`.
    """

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
    pace: Index


_POINTERS = {"a": DType.i32, "rows": DType.i64, "runs": DType.i64, "b": DType.i32, "c": DType.f32, "ahead": DType.i32}


def _steps(start: Pointer, lanes: int) -> Iterator[Reg]:
    return ((start + step * PANEL).load(lanes) for step in range(_TURN))


def _step_and_base(block: Pointer, group: int, lanes: int) -> list[Reg]:
    """Those of one of the two groups in a block of 4-bit weights."""
    header = block.load(lanes)
    return [header.shifted("lshr", 16 * group + 8 * byte) & 0xFF for byte in range(2)]


def _nibbles(block: Pointer, group: int, lanes: int) -> Iterator[Reg]:
    """A group's nibbles as bytes, a step of depth at a time."""
    for word in range(_TURN // 2):
        packed = (block + (1 + _TURN // 2 * group + word) * PANEL).load(lanes)
        yield packed & 0x0F0F0F0F
        yield packed.shifted("lshr", 4) & 0x0F0F0F0F


def _expanded(block: Pointer, lanes: int) -> Iterator[Reg]:
    """The bytes that a block of 4-bit weights stands for."""
    for group in range(2):
        step, base = _step_and_base(block, group, lanes)
        base |= base.shifted("shl", 8)
        steps, bases = ((x | x.shifted("shl", 16)).reinterpret(DType.i16) for x in (step, base))
        for nibbles in _nibbles(block, group, lanes):
            yield (nibbles.reinterpret(DType.i16) * steps + bases).reinterpret(DType.i32)


def _expand(module: Module, name: str) -> None:
    """Turn `count` blocks of a panel of 4-bit weights into bytes."""
    k = Function(module, name, "ptr %source, ptr %target, i64 %count", "internal void")
    lanes = k.target.lanes(DType.i32)
    for block in k.loop(0, Int(k, "%count"), entered=True):
        source = Pointer(k, "%source", DType.i32) + block * (_PACKED_WORDS * PANEL)
        target = Pointer(k, "%target", DType.i32) + block * (_BLOCK_WORDS * PANEL)
        for lane in range(0, PANEL, lanes):
            for number, weights in enumerate(_expanded(source + lane, lanes)):
                (target + (number * PANEL + lane)).store(weights)
    k.do("ret void")


def _tile(module: Module, name: str, bits: int, height: int, panels: int, c_step: int, *written: bool) -> None:
    """`c = a @ b` for the strips of `height` rows in the given range, and for `panels` panels."""
    parameters = [f"{'ptr' if field in _POINTERS else 'i64'} %{field}" for field in _TileCall._fields]
    parameters += [f"ptr %base{number}, i64 %step{number}" for number in range(len(written))]
    k = Function(module, name, ", ".join(parameters), "internal void")
    values: Any = (Pointer(k, f"%{n}", _POINTERS[n]) if n in _POINTERS else Int(k, f"%{n}") for n in _TileCall._fields)
    given = _TileCall(*values)
    lanes, product = k.target.lanes(DType.i32), product_of(DType.i16 if bits == 16 else DType.i8, k.target)
    places = [(panel, lane) for panel in range(panels) for lane in range(0, PANEL, lanes)]
    turn, lines = (_BLOCK_WORDS, _PACKED_WORDS) if bits == 4 else (_TURN, _TURN)

    def add_turn(starts: list[Pointer], columns: list[Iterator[Reg]], sums: list[Reg]) -> list[Reg]:
        for step in range(0, _TURN, product.steps):
            weights = [[*itertools.islice(column, product.steps)] for column in columns]
            old, sums = iter(sums), []
            for start in starts:
                broadcasts = [(start + (step + i)).load().widen(lanes) for i in range(product.steps)]
                sums += [product.add(*itertools.chain(*zip(broadcasts, vectors)), next(old)) for vectors in weights]
        return sums

    def add_block(start: Pointer, columns: list[Pointer], sums: list[Reg]) -> list[Reg]:
        """One row times 4-bit weights. It is the group's sum that takes the step and the base, not each nibble."""
        for group in range(2):
            row = start + group * _TURN
            total = row.to(DType.i8).load(NIBBLE_GROUP).convert("sext", DType.i16)
            total = fold(total, Reg.__add__).convert("sext", DType.i32).widen(lanes)
            for first in range(0, len(columns), _TOGETHER):
                some = columns[first : first + _TOGETHER]
                nibbles = [_nibbles(column, group, lanes) for column in some]
                partial = add_turn([row], nibbles, [total * product.offset] * len(some))
                for number, (column, of_nibbles) in enumerate(zip(some, partial), first):
                    step, base = _step_and_base(column, group, lanes)
                    sums[number] += of_nibbles * step + total * base
        return sums

    def multiply(starts: list[Pointer], columns: list[Pointer], sums: list[Reg]) -> list[Reg]:
        if bits == 4:
            return add_block(starts[0], columns, sums)
        return add_turn(starts, [_steps(column, lanes) for column in columns], sums)

    def prefetch(tops: list[Pointer], fetched: Index) -> None:
        streams = [top + _NEAR for top in tops] if height == 1 else [given.ahead + fetched]
        for stream, line in itertools.product(streams, range(lines if height == 1 else lines * panels // _SHARE)):
            (stream + line * PANEL).prefetch(level=1 if height == 1 else 2)

    def prefetch_results(row: Index) -> None:
        for number, panel in itertools.product(range(len(written)), range(panels)):
            start = Pointer(k, f"%base{number}", DType.f32) + row * Int(k, f"%step{number}")
            (start + panel * PANEL).prefetch(to_write=written[number])

    def first_sum(start: Pointer) -> Reg:
        """Bytes of weights are stored with `WEIGHT` added, which the run's trailer takes out again."""
        if bits == 16 or (bits == 8 and product.offset):
            return k.literal(0, DType.i32).widen(lanes)
        return (start + given.run_words + 1).load().widen(lanes)

    def finish_run(starts: list[Pointer], c: Pointer, sums: list[Reg], adds: bool) -> None:
        totals = iter(sums)
        for row, start in enumerate(starts):
            scale = (start + given.run_words).to(DType.f32).load().widen(lanes)
            for target in (c + (row * c_step + panel * PANEL + lane) for panel, lane in places):
                total = next(totals).convert("sitofp", DType.f32)
                target.store(fma(total, scale, target.load(lanes)) if adds else total * scale)

    fetched = [k.scalar(0)]
    for row in k.loop(given.first_row, given.last_row, height, fetched):
        rows = [given.a + (given.rows + row + i).load_index() for i in range(height)]
        c = given.c + row * c_step
        position = [*fetched, k.scalar(0)]
        for run in k.loop(0, given.run_count, 1, position, entered=True):
            offset = (given.runs + run).load_index()
            starts = [start + offset for start in rows]
            state = [*position, *(total for start in starts for total in [first_sum(start)] * len(places))]
            for along in k.loop(0, given.run_words, turn, state, entered=True):
                ahead, down, along = state[0].index, state[1].index, k.opaque(along)
                prefetch(tops := [given.b + given.panel_step * panel + down for panel in range(panels)], ahead)
                prefetch_results(row + k.min((run * given.run_words + along) // _TURN, height - 1))
                columns = [tops[panel] + lane for panel, lane in places]
                sums = multiply([start + along for start in starts], columns, state[2:])
                state[:] = k.scalar(ahead + given.pace), k.scalar(down + lines * PANEL), *sums
            position[:] = state[:2]
            with k.when(is_first := k.test(run, "eq", 0)):
                finish_run(starts, c, state[2:], False)
            with k.when(~is_first):
                finish_run(starts, c, state[2:], True)
        fetched[0] = position[0]
    k.do("ret void")


def multiply_integers(
    k: KernelFunction,
    a: Activations,
    b: Columns,
    tiling: Tiling,
    c: Pointer,
    c_step: int,
    destinations: Sequence[Destination],
) -> None:
    """`c = a @ b`, one tile's width of columns at a time. Meanwhile the next ones come from memory."""
    bits, run = tiling.bits, tiling.depth
    (height, width), run_count = k.target.integer_tile(bits), hint(a.runs.size)
    run_words = integers.row_words(bits, run) - integers.TRAILER
    # One row that is left over goes singly. More take a whole tile, in which the last is repeated.
    tall = (a.size + (height - 2)) // height * height
    rows, runs = k.allocate(DType.i64, tiling.rows), k.allocate(DType.i64, run_count)
    for row in k.loop(0, k.max(tall, a.size)):
        (rows + row).store(k.scalar(a.offset(k.min(row, a.size - 1))))
    for number in k.loop(0, run_count):
        (runs + number).store(k.scalar(a.runs.offset(k, number)))
    words = run_count * run_words
    expanded = k.allocate(DType.i32, width * words) if bits == 4 and tall != 0 else None

    def tile(bits: int, height: int, first: Index, panels: int, weights: Pointer, panel_step: int) -> None:
        size, turns = panels * PANEL * b.words, words // _TURN
        span, pace = ((tall, a.size), 0) if height == 1 else ((0, tall), (size // turns * height + tall - 1) // tall)
        pointers = (a.base, rows, runs, weights, c + first, b.base + (first * b.words + size))
        arguments = _TileCall(*pointers, span[0], span[1], run_count, run_words, panel_step, pace)
        fetched = destinations if height > 1 else ()
        name = k.module.helper(_tile, bits, height, panels, c_step, *(x.is_written for x in fetched))
        k.call("void", name, *arguments, *(part for x in fetched for part in (x.base + first, x.row_step)))

    def groups(width: int) -> Iterator[tuple[Index, int]]:
        """The first column and the number of panels, of each group of `width` columns and of the rest."""
        whole = (b.size + (PANEL - 1)) // width * width
        for first in k.loop(0, whole, width) if b.total + PANEL > width else ():
            yield first, width // PANEL
        if spare := -(-b.total // PANEL) % (width // PANEL):
            for _ in k.loop(0, k.min(b.size - whole, 1)):
                yield whole, spare

    for _ in k.loop(0, k.min(tall, 1)):
        for first, panels in groups(width):
            if expanded:
                k.call(
                    "void", k.module.helper(_expand), b.base + first * b.words, expanded, panels * words // _BLOCK_WORDS
                )
            tile(max(bits, 8), height, first, panels, expanded or b.base + first * b.words, PANEL * words)
    if not isinstance(a.total, int) or a.total % height == 1:
        for _ in k.loop(0, k.min(a.size - tall, 1)):
            for first, panels in groups(math.gcd(tiling.columns, _STREAMS * PANEL)):
                tile(bits, 1, first, panels, b.base + first * b.words, PANEL * b.words)
