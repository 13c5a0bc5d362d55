"""Copy the operand that supplies a tile's vectors into panels: `[depth][lane]`, contiguous."""

from typing import NamedTuple

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer
from drypoint.codegen.llvm.halves import load_wide
from drypoint.codegen.llvm.shuffles import transpose
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Pack, widened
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
    k: KernelFunction,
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
    dtype = source.dtype
    vector, width = k.target.lanes(dtype), k.target.panel(dtype)

    def place(lane: Index) -> Pointer:
        return target + (lane // width * panel_step + lane % width)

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
    first_of_run = next(axis for axis in range(len(order) + 1) if product(walk.shape[axis:]) == run)
    (_, *inner), places = Axes(destination.shape[first_of_run:], destination.strides[first_of_run:]).collapsed()
    known = tuple(size if isinstance(size, int) else None for size in inner)
    by_vectors = steps[-1] == 1 and not at_most(run, vector - 1)
    pack_run = k.module.helper(_pack_run, dtype, known, by_vectors, not by_vectors or run % vector != 0)
    offsets = k.allocate(DType.i64, vector)
    for lane in k.loop(0, count, vector):
        for i in k.loop(0, vector):
            number = first + lane + i if lanes.size % vector == 0 else k.min(first + lane + i, k.size(lanes.size) - 1)
            (offsets + i).store(k.scalar(lanes.offset(k, number)))
        for point in k.nest(outer):
            target_of_run = place(lane) + destination.offset(k, k.offset(point, layout.dense((*outer, run)))) * width
            bounds = (0, k.size(run)) if outer else (start, stop)
            sizes = map(k.size, (steps[-1], *inner, *(width * step for step in places)))
            k.call("void", pack_run, source + k.offset(point, steps), offsets, target_of_run, *bounds, *sizes)


def _pack_run(
    module: Module, name: str, dtype: DType, inner: tuple[int | None, ...], by_vectors: bool, singly: bool
) -> None:
    """Transpose one vector's rows, which begin at `offsets`, from `begin` to `end` along them.

    A row's elements are `step` apart. They make up some axes, each with a stride in the target. `inner` has the size of
    each axis but the first, where that is known. They go `by_vectors`, and what is left `singly`.
    """
    sizes, strides = [f"size{i}" for i in range(len(inner))], [f"stride{i}" for i in range(1 + len(inner))]
    numbers = (f"i64 %{n}" for n in ("begin", "end", "step", *sizes, *strides))
    k = Function(module, name, ", ".join(["ptr %source, ptr %offsets, ptr %target", *numbers]), "internal void")
    source, offsets = Pointer(k, "%source", dtype), Pointer(k, "%offsets", DType.i64)
    begin, end, vector = Int(k, "%begin"), Int(k, "%end"), k.target.lanes(dtype)

    def place(d: Index) -> Pointer:
        target = Pointer(k, "%target", widened(dtype))
        for size, unknown, stride in reversed([*zip(inner, sizes, strides[1:])]):
            target += d % (size or Int(k, f"%{unknown}")) * Int(k, f"%{stride}")
            d //= size or Int(k, f"%{unknown}")
        return target + d * Int(k, f"%{strides[0]}")

    if by_vectors:
        whole, rows = end // vector * vector, [source + (offsets + i).load_index() for i in range(vector)]
        for d in k.loop(begin, whole, vector):
            for i, column in enumerate(transpose([load_wide(row + d, vector) for row in rows])):
                place(d + i).store(column)
    if singly:
        spread = offsets.load(vector)
        for d in k.loop(whole if by_vectors else begin, end):
            place(d).store(load_wide(source + d * Int(k, "%step"), vector, offsets=spread))
    k.do("ret void")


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
        pack_block(k, k.address(source, batch), lanes, first, count, depth, *bounds, place, 0)
    return k.finish(product(items), width * (_CHUNK if cut else hint(depth.size)) / 4)
