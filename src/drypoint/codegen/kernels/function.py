"""What every kernel shares: its signature, its arguments, and the evaluation of expressions at a point."""

from collections.abc import Iterator, Sequence

from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg, from_lanes
from drypoint.codegen.llvm.halves import pair
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.codegen.llvm.shuffles import join_parts
from drypoint.ir import sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS
from drypoint.ir.kernels import NO_GUARD, NO_SHIFT, Expr, Store, leaves
from drypoint.ir.plan import ALIGNMENT, Launch
from drypoint.ir.sizes import Size

_TASK_CYCLES = 4000  # less work than this is not worth handing to another thread
_ADDRESSING = frozenset("load index literal add mul minimum maximum".split())


class KernelFunction(Function):
    """`void (frame, arguments, scratch, begin, end)`, which does the items from `begin` up to `end`."""

    def __init__(self, module: Module, name: str, kernel: tuple[object, ...]) -> None:
        super().__init__(module, name, "ptr %frame, ptr %arguments, ptr %scratch, i64 %begin, i64 %end")
        frame, words = Pointer(self, "%frame", DType.i64), Pointer(self, "%arguments", DType.i64)
        self.begin, self.end = Int(self, "%begin"), Int(self, "%end")
        self.scratch_bytes: Size = 0
        self.memory: list[Pointer] = []
        for number in range(len({x.buffer for x in leaves(kernel) if x.buffer and x.buffer.role == "memory"})):
            base = (frame + (words + 2 * number).load_index()).load_pointer(DType.u8)
            self.memory.append(base + (words + (2 * number + 1)).load_index())
        for number, symbol in enumerate(dict.fromkeys(sizes.symbols(kernel)), len(self.memory)):
            self.symbols[symbol] = (words + (2 * number + 1)).load_index()

    def base(self, leaf: Expr) -> Pointer:
        local = leaf.buffer.role == "local"
        return Pointer(self, "%scratch", leaf.dtype) if local else self.memory[leaf.buffer.number].to(leaf.dtype)

    def address(self, leaf: Expr, point: Sequence[Index]) -> Pointer:
        return self.base(leaf) + self.offset(point, leaf.strides) + self.size(leaf.offset)

    def allocate(self, dtype: DType, size: Size) -> Pointer:
        """Scratch space of this thread's."""
        start = Pointer(self, "%scratch", DType.u8) + self.size(self.scratch_bytes)
        self.scratch_bytes = self.scratch_bytes + sizes.round_up(size * dtype.itemsize, ALIGNMENT)
        return start.to(dtype)

    def items(self, shape: Sequence[Size]) -> Iterator[list[Index]]:
        """A loop over this task's points of `shape`."""
        for item in self.loop(0, 1) if sizes.product(shape) == 1 else self.loop(self.begin, self.end):
            yield self.coordinates(item, shape)

    def finish(self, items: Size, cycles: float) -> Launch:
        """`cycles` is a rough cost of one item."""
        self.do("ret void")
        grain = max(1, round(_TASK_CYCLES / max(cycles, 1)))
        return Launch(items, grain, self.scratch_bytes, tuple(self.symbols))


class Point:
    """Evaluates expressions for `width` consecutive points along `axis`, those that are on in `mask`.

    What does not vary along the axis stays scalar. `known` holds what is computed already, or was just stored.
    """

    def __init__(
        self,
        k: KernelFunction,
        point: Sequence[Index],
        known: dict[Expr, Reg] | None = None,
        axis: int = -1,
        width: int = 1,
        mask: Reg | None = None,
    ) -> None:
        self.k, self.point, self.known = k, point, dict(known or {})
        self.axis, self.width, self.mask = axis, width, mask

    def value(self, expr: Expr) -> Reg:
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def _step(self, leaf: Expr) -> Size:
        return leaf.strides[self.axis] if self.width > 1 else 0

    def _spread(self, step: Size) -> Reg:
        return self.k.ramp(self.width) * self.k.scalar(self.k.size(step))

    def _compute(self, expr: Expr) -> Reg:
        k = self.k
        if expr.op == "literal":
            return k.literal(expr.number, expr.dtype)
        if expr.op == "number":
            return k.scalar(k.size(expr.offset)).convert("bitcast", expr.dtype)
        if expr.op == "index":
            first = k.scalar(k.offset(self.point, expr.strides) + k.size(expr.offset))
            return first if self._step(expr) == 0 else first + self._spread(self._step(expr))
        if expr.op == "load":
            return self._load(expr)
        operands = [self.value(arg) for arg in expr.args]
        if expr.op == "pair":
            return pair(*operands)
        if expr.op == "complex":
            return join_parts(*operands)
        return emit_cast(operands[0], expr.dtype) if expr.op == "cast" else OPS[expr.op](*operands)

    def locate(self, leaf: Expr) -> tuple[Pointer, Reg | None]:
        """The first lane's address, and each lane's offset from it unless they are consecutive or all the same."""
        address, step = self.k.address(leaf, self.point), self._step(leaf)
        if leaf.args and leaf.args[0] != NO_SHIFT:
            shift = self.value(leaf.args[0])
            if shift.width > 1:
                return address, shift if step == 0 else shift + self._spread(step)
            address = address + Int(self.k, shift.text)
        return address, None if step in (0, 1) else self._spread(step)

    def _load(self, leaf: Expr) -> Reg:
        step = self._step(leaf)
        if not leaf.args and self.mask is None and step not in (0, 1):
            return self.k.address(leaf, self.point).load_spaced(self.width, self.k.size(step))
        if self._is_gathered_by_lanes(leaf):
            return from_lanes([self._lane(lane).value(leaf) for lane in range(self.width)])
        address, offsets = self.locate(leaf)
        guard = self.value(leaf.args[1]) if leaf.args and leaf.args[1] != NO_GUARD else None
        uniform = offsets is None and self._step(leaf) == 0
        if guard is not None and guard.width > 1:
            offsets = self._spread(0) if uniform else offsets
            return address.load(self.width, guard if self.mask is None else guard & self.mask, offsets)
        width, mask = (1, None) if uniform else (self.width, self.mask)
        if guard is None:
            return address.load(width, mask, offsets)
        value = [Reg(self.k, "zeroinitializer", leaf.dtype, width)]
        with self.k.when(guard, value):
            value[0] = address.load(width, mask, offsets)
        return value[0]

    def _is_gathered_by_lanes(self, leaf: Expr) -> bool:
        """Whether each lane had better work out its own address. Addresses are slow to take out of a vector."""

        def is_simple(expr: Expr) -> bool:
            if expr in self.known:
                return self.known[expr].width == 1
            return expr.op in _ADDRESSING and all(map(is_simple, expr.args))

        if not leaf.args or self.width == 1 or self.mask is not None:
            return False
        shift, guard = leaf.args
        return guard == NO_GUARD and shift.varies(self.axis) and is_simple(shift)

    def _lane(self, lane: int) -> "Point":
        point = list(self.point)
        point[self.axis] += lane
        return Point(self.k, point, {expr: reg for expr, reg in self.known.items() if reg.width == 1})

    def remember(self, target: Expr, value: Reg) -> None:
        """Make later loads of `target` give `value`."""
        if target in self.known:  # what was worked out from the old contents no longer holds
            self.known = {expr: reg for expr, reg in self.known.items() if target not in leaves(expr)}
        self.known[target] = value

    def write(self, target: Expr, value: Reg) -> None:
        self.remember(target, value)
        if target.buffer.role == "register":
            return
        if not target.args and self.mask is None and (step := self._step(target)) not in (0, 1):
            self.k.address(target, self.point).store_spaced(value.widen(self.width), self.k.size(step))
        else:
            address, offsets = self.locate(target)
            address.store(value.widen(self.width), self.mask, offsets)

    def run(self, stores: Sequence[Store]) -> None:
        for target, expr, combine in stores:
            value = self.value(expr)
            self.write(target, OPS[combine](self.value(target), value) if combine else value)

    def hoist(self, stores: Sequence[Store], *axes: int) -> dict[Expr, Reg]:
        """Compute, ahead of loops along `axes`, whatever stays the same in them."""

        def visit(expr: Expr) -> bool:
            steady = [visit(arg) for arg in expr.args]
            if (
                all(steady)
                and expr.op != "result"
                and not (expr.strides and any(expr.strides[axis] != 0 for axis in axes))
            ):
                if expr.buffer not in stored:
                    self.value(expr)
                    return True
            return False

        stored = {store.target.buffer for store in stores}
        for store in stores:
            visit(store.value)
        return self.known
