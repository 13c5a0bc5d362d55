"""Write LLVM text: functions, loops, index arithmetic, and registers that are scalars or vectors.

No IR pass runs afterwards, so what is written here is what the instruction selector sees.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from drypoint.ir import sizes
from drypoint.ir.dtypes import DType, Number
from drypoint.ir.graph import Op, Operand
from drypoint.ir.kernels import Target
from drypoint.ir.pointwise import floor_divide, remainder
from drypoint.ir.sizes import Size, Symbol

_LINE = 64  # bytes
_PART_LINES, _MOST_PARTS = 2000, 16
CLOSE_STEP = 4  # elements at most so far apart are moved as whole vectors, and shuffled
_ELEMENTS = {DType.bool: "i1", DType.f32: "float", DType.f64: "double"}


def type_of(dtype: DType, width: int = 1) -> str:
    element = _ELEMENTS.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if width == 1 else f"<{width} x {element}>"


def suffix_of(dtype: DType, width: int) -> str:
    """The type's name in the name of an intrinsic."""
    element = dtype.name if dtype.kind == "f" else type_of(dtype)
    return element if width == 1 else f"v{width}{element}"


class Int:
    """A 64-bit integer known at run time. It mixes with Python ints; `//` and `%` take no negative operand."""

    def __init__(self, k: Function, text: str) -> None:
        self.k, self.text = k, text

    def __str__(self) -> str:
        return self.text

    def _op(self, instruction: str, other: Index) -> Int:
        return Int(self.k, self.k.emit(f"{instruction} i64 {self}, {other}"))

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else self._op("add nsw", other)

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else self._op("mul nsw", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else self._op("sub nsw", other)

    def __rsub__(self, other: int) -> Index:
        return Int(self.k, self.k.emit(f"sub nsw i64 {other}, {self}"))

    def __floordiv__(self, other: Index) -> Index:
        return self if other == 1 else self._op("udiv", other)

    def __rfloordiv__(self, other: int) -> Index:
        return Int(self.k, str(other)) // self

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else self._op("urem", other)

    def __rmod__(self, other: int) -> Index:
        return Int(self.k, str(other)) % self


Index = int | Int


class Reg(Operand):
    """`width` lanes of `dtype`. A scalar is broadcast when it meets a vector."""

    __slots__ = ("dtype", "k", "text", "width")

    def __init__(self, k: Function, text: str, dtype: DType, width: int = 1) -> None:
        self.k, self.text, self.dtype, self.width = k, text, dtype, width

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.width)

    @property
    def is_constant(self) -> bool:
        return not self.text.startswith("%")

    @property
    def index(self) -> Int:
        """An i64 scalar, as an index."""
        return Int(self.k, self.text)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def apply(self, op: Op, operands: Sequence[Reg]) -> Reg:
        return self.k.module.pointwise(op, operands)

    def literal(self, number: Number) -> Reg:
        return self.k.literal(number, self.dtype)

    def derive(self, instruction: str, dtype: DType | None = None, width: int | None = None) -> Reg:
        return Reg(self.k, self.k.emit(instruction), dtype or self.dtype, width or self.width)

    def widen(self, width: int) -> Reg:
        if self.width == width:
            return self
        if self.is_constant:
            return Reg(self.k, f"splat ({self})", self.dtype, width)
        first = self.derive(f"insertelement {type_of(self.dtype, width)} poison, {self}, i32 0", width=width)
        return first.shuffle(first, [0] * width)

    def shuffle(self, other: Reg, lanes: Sequence[int]) -> Reg:
        if len(lanes) == 1:
            return self.derive(f"extractelement {self}, i32 {lanes[0]}", width=1)
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.derive(f"shufflevector {self}, {other}, <{len(lanes)} x i32> <{mask}>", width=len(lanes))

    def split(self, count: int) -> list[Reg]:
        """Its lanes, in so many equal vectors."""
        width = self.width // count
        return [self.shuffle(self, range(first, first + width)) for first in range(0, self.width, width)]

    def reinterpret(self, dtype: DType) -> Reg:
        """The same bits, in as many lanes of `dtype` as they fill."""
        width = self.width * self.dtype.itemsize // dtype.itemsize
        return self.derive(f"bitcast {self} to {type_of(dtype, width)}", dtype, width)

    def pinned(self) -> Reg:
        """The same vector, computed by this point. LLVM would reorder a tile's integer sums, and spill them."""
        if self.width * self.dtype.itemsize > 32 and "avx512f" not in self.k.target.features:
            return self
        return self.derive(f'call {self.type} asm sideeffect "", "=v,0"({self}) nounwind')

    def any(self) -> Reg:
        """Whether any lane of this mask is on."""
        return Reg(self.k, self.k.call("i1", f"llvm.vector.reduce.or.v{self.width}i1", self), DType.bool)

    def shifted(self, instruction: str, count: int) -> Reg:
        return self.derive(f"{instruction} {self}, {self.literal(count).widen(self.width).text}")

    def convert(self, instruction: str, dtype: DType) -> Reg:
        return self.derive(f"{instruction} {self} to {type_of(dtype, self.width)}", dtype)


def from_lanes(scalars: Sequence[Reg]) -> Reg:
    """A vector that is filled lane by lane. With loads, that is faster than the gather instruction of most CPUs."""
    result = Reg(scalars[0].k, "poison", scalars[0].dtype, len(scalars))
    for lane, scalar in enumerate(scalars):
        result = result.derive(f"insertelement {result}, {scalar}, i32 {lane}")
    return result


class _FirstLanes(Reg):
    """A mask whose first `count` lanes are on."""

    count: int


class Pointer:
    """The address of an element of `dtype`. Adding an index moves by that many elements."""

    def __init__(self, k: Function, text: str, dtype: DType) -> None:
        self.k, self.text, self.dtype = k, text, dtype
        self.stored = DType.u8 if dtype is DType.bool else dtype

    def __str__(self) -> str:
        return f"ptr {self.text}"

    def __add__(self, index: Index) -> Pointer:
        if index == 0:
            return self
        return Pointer(self.k, self.k.emit(f"getelementptr {type_of(self.stored)}, {self}, i64 {index}"), self.dtype)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.text, dtype)

    def _lanes(self, width: int, offsets: Reg | None) -> tuple[str, str]:
        """The typed address of an access, and its part of an intrinsic's name."""
        align = f"align {self.stored.real.itemsize}"
        if offsets is None:
            return f"ptr {align} {self.text}", f"{suffix_of(self.stored, width)}.p0"
        each = self.k.emit(f"getelementptr {type_of(self.stored)}, {self}, {offsets}")
        return f"<{width} x ptr> {align} {each}", f"{suffix_of(self.stored, width)}.v{width}p0"

    def load(self, width: int = 1, mask: Reg | None = None, offsets: Reg | None = None) -> Reg:
        """Consecutive elements, or those at `offsets`. Lanes that are off in `mask` read nothing and give zero."""
        type = type_of(self.stored, width)
        if mask is None and offsets is None:
            text = self.k.emit(f"load {type}, {self}, align {self.stored.real.itemsize}")
        else:
            address, suffix = self._lanes(width, offsets)
            name = f"llvm.masked.{'load' if offsets is None else 'gather'}.{suffix}"
            on = mask or self.k.literal(True, DType.bool).widen(width)
            text = self.k.call(type, name, address, on, f"{type} zeroinitializer")
        value = Reg(self.k, text, self.stored, width)
        return value.derive(f"icmp ne {value}, zeroinitializer", DType.bool) if self.dtype is DType.bool else value

    def load_spaced(self, width: int, step: Index) -> Reg:
        """Elements `step` apart. Nothing before the first or after the last is read."""
        if step == -1:
            backwards = (self + (1 - width)).load(width)
            return backwards.shuffle(backwards, range(width - 1, -1, -1))
        if isinstance(step, int) and 1 < step <= CLOSE_STEP and width % 2 == 0:
            half = step * width // 2
            front, back = self.load(half), (self + (half - step + 1)).load(half)
            return front.shuffle(back, [*range(0, half, step), *range(half + step - 1, 2 * half, step)])
        return from_lanes([(self + step * lane).load() for lane in range(width)])

    def store_interleaved(self, vectors: Sequence[Reg]) -> None:
        """The first lane of each vector, then the second of each, and so on."""
        width, count = vectors[0].width, len(vectors)
        while len(vectors) > 2:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [a.shuffle(b, range(2 * a.width)) for a, b in pairs]
        lanes = [number * width + lane for lane in range(width) for number in range(count)]
        self.store(vectors[0].shuffle(vectors[1], lanes))

    def store_spaced(self, value: Reg, step: Index) -> None:
        for lane in range(value.width):
            (self + step * lane).store(value.shuffle(value, [lane]))

    def store(self, value: Reg, mask: Reg | None = None, offsets: Reg | None = None) -> None:
        value = value.convert("zext", DType.u8) if self.dtype is DType.bool else value
        # Masked stores are slow before AVX-512. With it, LLVM turns a truncation and a masked store of one known lane
        # into a store of the wide element, which overruns the tensor.
        if isinstance(mask, _FirstLanes) and offsets is None and (self.k.target.vector_bytes < 64 or mask.count == 1):
            value, mask = value.shuffle(value, range(mask.count)), None
        if mask is None and offsets is None:
            self.k.do(f"store {value}, {self}, align {self.stored.real.itemsize}")
        else:
            address, suffix = self._lanes(value.width, offsets)
            on = mask or self.k.literal(True, DType.bool).widen(value.width)
            self.k.call("void", f"llvm.masked.{'store' if offsets is None else 'scatter'}.{suffix}", value, address, on)

    def load_index(self) -> Int:
        return Int(self.k, self.load().text)

    def load_pointer(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.k.emit(f"load ptr, {self}"), dtype)

    def prefetch(self, count: Index = 1, level: int = 2, to_write: bool = False) -> None:
        """Start to bring `count` elements to that level of cache. Any address is safe.

        Lines that are fetched `to_write` are also taken from other cores' caches, so that the store need not wait.
        """
        for index in self.k.loop(0, count, _LINE // self.dtype.itemsize):
            self.k.call("void", "llvm.prefetch.p0", self + index, f"i32 {to_write:d}", f"i32 {4 - level}", "i32 1")


class Function:
    """One function's text, written from top to bottom."""

    def __init__(self, module: Module, name: str, parameters: str, result: str = "void") -> None:
        self.module, self.target = module, module.target
        self.lines = [f"define {result} @{name}({parameters}) #0 {{", "entry:"]
        self.block, self.loops = "entry", 0
        self.symbols: dict[Symbol, Int] = {}
        module.functions.append(self)

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, name: str, *arguments: Any) -> str:
        """Call a function of this module, one in `module.declarations`, or an intrinsic (LLVM declares those)."""
        typed = [f"i64 {x}" if isinstance(x, int | Int) else str(x) for x in arguments]
        instruction = f"call {result} @{name}({', '.join(typed)})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.emit(instruction)

    def literal(self, number: Number, dtype: DType) -> Reg:
        number = dtype.convert(number)
        text = f"0x{struct.pack('>d', number).hex()}" if dtype.kind == "f" else str(int(number))
        return Reg(self, text, dtype)

    def scalar(self, index: Index) -> Reg:
        return Reg(self, str(index), DType.i64)

    def ramp(self, width: int, dtype: DType = DType.i64) -> Reg:
        return self.vector(range(width), dtype)

    def vector(self, numbers: Sequence[Number], dtype: DType) -> Reg:
        lanes = ", ".join(str(self.literal(number, dtype)) for number in numbers)
        return Reg(self, f"<{lanes}>", dtype, len(numbers))

    def first_lanes(self, count: Index, width: int) -> Reg:
        if isinstance(count, int):
            lanes = ", ".join(f"i1 {int(lane < count)}" for lane in range(width))
            mask = _FirstLanes(self, f"<{lanes}>", DType.bool, width)
            mask.count = min(count, width)
            return mask
        on = self.opaque(self.min(count, width))  # so that no mask but a `_FirstLanes` is ever a constant to LLVM
        return self.ramp(width, DType.i32) < self.scalar(on).convert("trunc", DType.i32)

    def min(self, a: Index, b: Index) -> Index:
        known = isinstance(a, int) and isinstance(b, int)
        return min(a, b) if known else Int(self, self.call("i64", "llvm.smin.i64", a, b))  # type: ignore[type-var]

    def max(self, a: Index, b: Index) -> Index:
        known = isinstance(a, int) and isinstance(b, int)
        return max(a, b) if known else Int(self, self.call("i64", "llvm.smax.i64", a, b))  # type: ignore[type-var]

    def test(self, a: Index, relation: str, b: Index) -> Reg:
        return Reg(self, self.emit(f"icmp {relation} i64 {a}, {b}"), DType.bool)

    def choose(self, condition: Reg, a: Index, b: Index) -> Int:
        return Int(self, self.emit(f"select {condition}, i64 {a}, i64 {b}"))

    def opaque(self, index: Index) -> Int:
        """The same number, of which LLVM knows nothing."""
        return Int(self, self.emit(f'call i64 asm "", "=r,0"(i64 {index}) nounwind memory(none)'))

    def size(self, size: Size) -> Index:
        def signed(op: Op) -> Callable[[Index, Index], Index]:
            return lambda a, b: Int(self, op(self.scalar(a), self.scalar(b)).text)

        functions = {"//": signed(floor_divide), "%": signed(remainder), "min": self.min, "max": self.max}
        return size if isinstance(size, int) else sizes.evaluate(size, self.symbols.__getitem__, functions)

    def coordinates(self, flat: Index, shape: Sequence[Size]) -> list[Index]:
        """The point that is number `flat` in row-major order."""
        point: list[Index] = []
        for size in map(self.size, reversed(shape[1:])):
            point.insert(0, flat % size)
            flat = flat // size
        return [flat, *point] if shape else []

    def offset(self, point: Sequence[Index], strides: Sequence[Size]) -> Index:
        total: Index = 0
        for index, stride in zip(point, strides):
            total = total + index * self.size(stride)
        return total

    def _start(self, label: str) -> None:
        self.do(f"{label}:")
        self.block = label

    def _phis(self, values: list[Reg], *edges: tuple[Sequence[Reg], str]) -> None:
        for i, value in enumerate(values):
            values[i] = value.derive(f"phi {value.type} " + ", ".join(f"[{e[i].text}, %{b}]" for e, b in edges))

    @contextmanager
    def when(self, condition: Reg, carried: list[Reg] | None = None) -> Iterator[None]:
        """Run the body if `condition`. Registers that the body replaces in `carried` stay replaced after it."""
        label, before, carried = f"if{len(self.lines)}", self.block, [] if carried is None else carried
        initial = list(carried)
        self.do(f"br {condition}, label %{label}, label %{label}.end")
        self._start(label)
        yield
        last = self.block
        self.do(f"br label %{label}.end")
        self._start(f"{label}.end")
        self._phis(carried, (initial, before), (list(carried), last))

    @contextmanager
    def repeat(self, carried: list[Reg] | None = None) -> Iterator[Callable[[Reg], None]]:
        """Run the body again and again. It gets a function that leaves the loop if its condition holds.

        Registers that the body replaces in `carried` pass to the next turn. After the loop, they are the last turn's.
        """
        label, before, carried = f"repeat{len(self.lines)}", self.block, [] if carried is None else carried

        def leave(condition: Reg) -> None:
            rest = f"stay{len(self.lines)}"
            self.do(f"br {condition}, label %{label}.end, label %{rest}")
            self._start(rest)

        self.do(f"br label %{label}")
        self._start(label)
        first, initial = len(self.lines), list(carried)
        carried[:] = current = [value.derive("") for value in initial]
        yield leave
        self._close_phis(first, initial, before, carried)
        self.do(f"br label %{label}")
        self._start(f"{label}.end")
        carried[:] = current

    def _close_phis(self, first: int, initial: Sequence[Reg], before: str, following: Sequence[Reg]) -> None:
        for line, (old, new) in enumerate(zip(initial, following), first):
            self.lines[line] += f"phi {old.type} [{old.text}, %{before}], [{new.text}, %{self.block}]"

    def loop(
        self, start: Index, stop: Index, step: Index = 1, carried: list[Reg] | None = None, entered: bool = False
    ) -> Iterator[Index]:
        """Use as `for i in k.loop(...)`: the body is written once, or not at all if it cannot run.

        Registers that the body replaces in `carried` pass to the next turn, and out of the loop. A loop that is
        known to be `entered` needs no test before it.
        """
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            if stop > start:
                yield from (start,) if stop <= start + step else self._repeat(start, stop, step, carried or [])
        elif entered:
            yield from self._repeat(start, stop, step, carried or [])
        else:
            with self.when(self.test(start, "slt", stop), carried):
                yield from self._repeat(start, stop, step, carried or [])

    def _repeat(self, start: Index, stop: Index, step: Index, carried: list[Reg]) -> Iterator[Index]:
        label, before, initial = f"loop{len(self.lines)}", self.block, [self.scalar(start), *carried]
        self.do(f"br label %{label}")
        self._start(label)
        first = len(self.lines)
        counter, *carried[:] = (value.derive("") for value in initial)
        index, line, self.loops = self.opaque(counter.index), len(self.lines) - 1, (loops := self.loops + 1)
        yield index
        if self.loops == loops:  # only an innermost loop is worth LLVM's search for the best way to step its addresses
            self.lines[line] = f"{index} = bitcast {counter} to i64"
        following = index + step
        self._close_phis(first, initial, before, [self.scalar(following), *carried])
        self.do(f"br {self.test(following, 'slt', stop)}, label %{label}, label %{label}.end")
        self._start(f"{label}.end")

    def nest(
        self, shape: Sequence[Size], carried: list[Reg] | None = None, part: tuple[Index, Index] | None = None
    ) -> Iterator[list[Index]]:
        """A loop over each axis of `shape`, or only over a `part` of the first."""
        if not shape:
            yield []
            return
        for index in self.loop(*(part or (0, self.size(shape[0]))), 1, carried):
            for rest in self.nest(shape[1:], carried):
                yield [index, *rest]

    def vectors(
        self, start: Index, stop: Index, width: int, total: Size, carried: list[Reg] | None = None
    ) -> Iterator[tuple[Index, Reg | None]]:
        """Whole vectors with no mask, then the rest with one. `start` is a multiple of `width`, as is `stop` unless
        it is `total`."""
        rest = total % width
        whole = stop if rest == 0 else stop // width * width
        if not sizes.at_most(total, width - 1):
            for index in self.loop(start, whole, width, carried):
                yield index, None
        if isinstance(stop, int):
            if stop % width:
                yield whole, self.first_lanes(stop % width, width)
        elif rest != 0:
            with self.when(self.test(whole, "slt", stop), carried):
                yield whole, self.first_lanes(rest if isinstance(rest, int) else stop - whole, width)


class Module:
    """Functions for one target. `pointwise` gives the code for a pointwise op on registers."""

    def __init__(self, target: Target, pointwise: Callable[[Any, Sequence[Reg]], Reg]) -> None:
        self.target, self.pointwise = target, pointwise
        self.functions: list[Function] = []
        self.declarations: dict[str, None] = {}
        self._helpers: dict[Hashable, str] = {}

    def helper(self, write: Callable[..., None], *settings: Hashable) -> str:
        """The name of the function that `write(module, name, *settings)` defines. Kernels share it."""
        if (write, settings) not in self._helpers:
            self._helpers[write, settings] = name = f"{write.__name__.strip('_')}{len(self._helpers)}"
            write(self, name, *settings)
        return self._helpers[write, settings]

    def text(self) -> str:
        return self._text(["\n".join([*k.lines, "}"]) for k in self.functions])

    def parts(self) -> list[str]:
        """The functions in several texts, to be compiled apart and linked. The cuts depend on nothing but the code."""
        lines = sum(len(k.lines) for k in self.functions)
        groups: list[list[Function]] = [[] for _ in range(min(lines // _PART_LINES, _MOST_PARTS, len(self.functions)))]
        if len(groups) < 2:
            return [self.text()]
        for k in sorted(self.functions, key=lambda k: -len(k.lines)):
            min(groups, key=lambda group: sum(len(member.lines) for member in group)).append(k)
        heads = {k: k.lines[0].replace("define internal", "define hidden") for k in self.functions}
        # Only helpers are called, so only they are declared in the other parts.
        declared = {
            k: head.replace("define", "declare", 1).removesuffix(" {")
            for k, head in heads.items()
            if head != k.lines[0]
        }
        return [
            self._text(
                [line for k, line in declared.items() if k not in group]
                + ["\n".join([heads[k], *k.lines[1:], "}"]) for k in group]
            )
            for group in groups
        ]

    def _text(self, functions: list[str]) -> str:
        # The widths stop LLVM from splitting 512-bit vectors.
        bits = 8 * self.target.vector_bytes
        attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}'
        return "\n".join([*self.declarations, *functions, attributes])
