"""Copy the operand that supplies a tile's vectors into panels: `[depth][lane]`, contiguous."""

from collections.abc import Sequence
from typing import NamedTuple

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Function, Index, Pointer, Reg
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.llvm.shuffles import transpose
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Pack
from drypoint.ir.plan import Launch
from drypoint.ir.sizes import Shape, Size, at_most, ceil_div, hint, product

_CHUNK = 512  # of depth, in one item of a `Pack`
_AHEAD = 8  # steps of depth; their rows are too short and far apart for the CPU's own prefetcher


class Axes(NamedTuple):
    """Several axes, walked as one in row-major order."""

    shape: Shape
    strides: Shape

    @property
    def size(self) -> Size:
        return product(self.shape)

    def collapsed(self) -> "Axes":
        shape = layout.collapse(self.shape, self.strides) or (1,)
        return Axes(shape, layout.reshape(self.shape, self.strides, shape) or (0,))

    def offset(self, k: Function, flat: Index) -> Index:
        shape, strides = self.collapsed()
        return k.offset(k.coordinates(flat, shape), strides)


def pack_block(
    source: Pointer,
    lanes: Axes,
    first: Index,
    count: Index,
    depth: Axes,
    start: Index,
    stop: Index,
    target: Pointer,
    panel_step: Index,
) -> None:
    """Pack `count` lanes from `first`, at depths `start` to `stop`; `target` is where depth 0 of the first panel goes.

    Unless the range is the whole depth, the depth is one axis. Lanes past the end get some finite copy, or zero.
    """
    k, dtype = source.k, source.dtype
    vector, width = k.target.lanes(dtype), k.target.panel(dtype)

    def place(lane: Index) -> Pointer:
        return target + (lane // width * panel_step + lane % width)

    def lane_offsets(lane: Index) -> list[Index]:
        last, ragged = k.size(lanes.size) - 1, lanes.size % vector != 0
        return [lanes.offset(k, k.min(first + lane + i, last) if ragged else first + lane + i) for i in range(vector)]

    if lanes.collapsed().strides == (1,):
        for d in k.loop(start, stop):
            row = source + (depth.offset(k, d) + first)
            (source + (depth.offset(k, d + _AHEAD) + first)).prefetch(count, 1)
            for lane, mask in k.vectors(0, count, vector, lanes.size):
                (place(lane) + d * width).store(load_wide(row + lane, vector, mask))
        return
    # Walk the depth in the source's order, so that runs of it can be loaded as vectors and transposed.
    order = layout.memory_order(depth.strides)
    walk = Axes(layout.pick(depth.shape, order), layout.pick(depth.strides, order))
    destination = Axes(walk.shape, layout.pick(layout.dense(depth.shape), order))
    (*outer, run), steps = walk.collapsed()
    for lane in k.loop(0, count, vector):
        offsets, panel = lane_offsets(lane), place(lane)
        for point in k.nest(outer):
            base = source + k.offset(point, steps)
            done = k.offset(point, layout.dense((*outer, run)))
            begin, end = (0, k.size(run)) if outer else (start, stop)
            whole = begin
            if steps[-1] == 1 and not at_most(run, vector - 1):
                whole, rows = end // vector * vector, [base + offset for offset in offsets]
                for d in k.loop(begin, whole, vector):
                    for i, column in enumerate(transpose([load_wide(row + d, vector) for row in rows])):
                        (panel + destination.offset(k, done + d + i) * width).store(column)
                if run % vector == 0:
                    continue
            spread = _vector_of(k, offsets)
            for d in k.loop(whole, end):
                column = load_wide(base + d * k.size(steps[-1]), vector, offsets=spread)
                (panel + destination.offset(k, done + d) * width).store(column)


def pack_strips(
    source: Pointer, rows: Pointer, count: Index, depth: Axes, start: Index, size: Index, target: Pointer, step: int
) -> None:
    """Copy `size` of the depth from `start`, as `[strip][depth][row in the strip]` with the strips `step` apart.

    `rows` is a table of `count` offsets. Those of one strip are consecutive.
    """
    k, height = source.k, source.k.target.rows
    for d in k.loop(0, size):
        line, place = source + depth.offset(k, start + d), target + d * height
        (source + (depth.offset(k, start + d + _AHEAD) + rows.load_index())).prefetch(count + 15, 1)  # it is unaligned
        for strip in k.loop(0, count // height):
            (place + strip * step).store((line + (rows + strip * height).load_index()).load(height))
        for row in k.loop(count // height * height, count):
            (place + (count // height * step + row % height)).store((line + (rows + row).load_index()).load())


def _vector_of(k: Function, items: Sequence[Index]) -> Reg:
    result = Reg(k, "poison", DType.i64, len(items))
    for lane, item in enumerate(items):
        result = result.derive(f"insertelement {result}, i64 {item}, i32 {lane}")
    return result


def emit_pack(k: KernelFunction, pack: Pack) -> Launch:
    ((target, source, _),) = pack.stores
    split = len(pack.batch) + len(pack.lanes)
    lanes, depth = Axes(pack.lanes, source.strides[len(pack.batch) : split]), Axes(pack.depth, source.strides[split:])
    width, total = k.target.panel(source.dtype), k.size(depth.size)
    cut = len(depth.collapsed().shape) == 1 and not at_most(depth.size, _CHUNK)
    items = (*pack.batch, ceil_div(lanes.size, width), ceil_div(depth.size, _CHUNK) if cut else 1)
    for *batch, panel, chunk in k.items(items):
        first = panel * width
        count = width if lanes.size % width == 0 else k.min(k.size(lanes.size) - first, width)
        bounds = (chunk * _CHUNK, k.min(chunk * _CHUNK + _CHUNK, total)) if cut else (0, total)
        place = k.address(target, batch) + first * total
        pack_block(k.address(source, batch), lanes, first, count, depth, *bounds, place, 0)
    return k.finish(product(items), width * (_CHUNK if cut else hint(depth.size)) / 4)
