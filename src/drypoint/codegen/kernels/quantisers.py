"""Turn rows of floats into the formats of `ir.integers`, and back.

A kernel evaluates a row into scratch space, so whatever makes the row is fused. Functions that all kernels share do the
rest. They add floats in a fixed number of lanes, which LLVM splits, so every CPU gives the same integers.
"""

import math

from drypoint.codegen.kernels.costs import overlapped
from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.shuffles import fold
from drypoint.ir import integers
from drypoint.ir.dtypes import DType
from drypoint.ir.integers import BLOCK, GROUP, LEAST_STEP, NIBBLE_GROUP, NORM, SHRINK, SIGNS, WEIGHT
from drypoint.ir.kernels import Recode, leaves
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import absolute, fma, maximum, sqrt, where
from drypoint.ir.sizes import hint, product, round_up

_LANES = 16
_ROUNDER = 1.5 * 2**23  # adding it rounds a small float, and leaves the integer in the low bits
_ROTATED = SHRINK * SHRINK // BLOCK  # what the rotation of both operands divides their product by


def _function(module: Module, name: str, result: str = "void") -> tuple[Function, Pointer, Pointer, Int, Int, Reg]:
    """Each shared function takes floats, words, how many floats, the distance between words, and the size of a step."""
    k = Function(module, name, "ptr %floats, ptr %words, i64 %count, i64 %stride, float %step", f"internal {result}")
    floats, words = Pointer(k, "%floats", DType.f32), Pointer(k, "%words", DType.i32)
    return k, floats, words, Int(k, "%count"), Int(k, "%stride"), Reg(k, "%step", DType.f32)


def _butterflies(x: Reg) -> Reg:
    """A block times the Hadamard matrix."""
    for distance in (1 << level for level in range(int(math.log2(BLOCK)))):
        signs = x.k.vector([-1 if lane & distance else 1 for lane in range(BLOCK)], DType.f32)
        x = fma(x, signs, x.shuffle(x, [lane ^ distance for lane in range(BLOCK)]))
    return x


def _register(k: Function) -> int:
    """The lanes of a running maximum or of a sum of integers, whose order does not matter."""
    return max(k.target.lanes(DType.f32), _LANES // 2)


def _signs(k: Function) -> Reg:
    return k.vector([sign / SHRINK for sign in SIGNS], DType.f32)


def _larger(a: Reg, b: Reg) -> Reg:
    """Of sizes, compared as integers, which is quick and lets NaN win."""
    a, b = a.reinterpret(DType.i32), b.reinterpret(DType.i32)
    return maximum(a, b).reinterpret(DType.f32)


def _rounded(x: Reg) -> Reg:
    return x + _ROUNDER - _ROUNDER


def _low_bits(x: Reg, dtype: DType) -> Reg:
    """The nearest integers, as words."""
    return (x + _ROUNDER).reinterpret(DType.i32).convert("trunc", dtype).reinterpret(DType.i32)


def _step_for_norm(k: Function, floats: Pointer, count: Int) -> Reg:
    """The least step at which a run keeps within 16 bits and within `NORM`."""
    top = [k.literal(LEAST_STEP, DType.f32).widen(_LANES)]
    for index in k.loop(0, count, _LANES, top, entered=True):
        top[0] = _larger(top[0], absolute((floats + index).load(_LANES)))
    largest, squares = fold(top[0], _larger), [k.literal(0, DType.f32).widen(_LANES)]
    unit = 1 / largest  # so that the squares neither overflow nor vanish
    for index in k.loop(0, count, _LANES, squares, entered=True):
        x = (floats + index).load(_LANES) * unit
        squares[0] = squares[0] + x * x
    return largest * maximum(sqrt(fold(squares[0], Reg.__add__)) * (1 / NORM), 1 / 32_766)


def _rotate(k: Function, floats: Pointer, count: Int, groups: bool) -> list[Reg]:
    """Rotate in place. Gives the largest size and, with `groups`, twice the largest sum of one sign in any group."""
    tops = [k.literal(0, DType.f32).widen(_register(k))] * (2 if groups else 1)
    for index in k.loop(0, count, BLOCK, tops, entered=True):
        (floats + index).store(x := _butterflies((floats + index).load(BLOCK) * _signs(k)))
        sizes = absolute(x)
        tops[0] = _larger(tops[0], fold(sizes, _larger, tops[0].width))
        if groups:
            tops[1] = _larger(tops[1], fold(absolute(_group_sums(x)) + _group_sums(sizes), _larger, tops[1].width))
    return [fold(top, _larger) for top in tops]


def _group_sums(x: Reg) -> Reg:
    """The sum of places 0, 1, 4 and 5 of every 8, and that of the others, in an order that is cheap on every CPU."""
    lanes = [first + lane for first in range(0, BLOCK, 16) for lane in (0, 2, 8, 10, 4, 6, 12, 14)]
    pairs = x.shuffle(x, lanes) + x.shuffle(x, [lane + 1 for lane in lanes])
    lanes = [first + lane for first in range(0, BLOCK // 2, 8) for lane in range(4)]
    return pairs.shuffle(pairs, lanes) + pairs.shuffle(pairs, [lane + 4 for lane in lanes])


def _usable(step: Reg) -> Reg:
    """The step, but never too small to divide by, and NaN in place of an infinity."""
    return maximum(step, LEAST_STEP) + (step - step)


def _quantise_run(module: Module, name: str, bits: int) -> None:
    """One run of activations, with its trailer."""
    k, floats, words, count, _, _ = _function(module, name)
    if bits == 16:
        step, dtype, width = _usable(_step_for_norm(k, floats, count)), DType.i16, _LANES
    else:
        largest, group = _rotate(k, floats, count, groups=True)
        # Rounding may add a half to each of a group's four.
        step, dtype, width = (
            _usable(maximum(largest * (1 / 127), group * (0.5 / (GROUP - 2)))),
            DType.i8,
            4 * _register(k),
        )
    inverse, each, sums = 1 / step, 4 // dtype.itemsize, [k.literal(0, DType.i32).widen(_register(k))]
    for index in k.loop(0, count, width, sums, entered=True):
        rounded = ((floats + index).load(width) * inverse + _ROUNDER).reinterpret(DType.i32)
        (words.to(dtype) + index).store(rounded.convert("trunc", dtype))
        sums[0] = sums[0] + fold(rounded, Reg.__add__, sums[0].width)
    rounders = k.scalar(count).convert("trunc", DType.i32) * step.literal(_ROUNDER).reinterpret(DType.i32)
    trailer = words + count // each
    trailer.to(DType.f32).store(step)
    (trailer + 1).store((rounders - fold(sums[0], Reg.__add__)) * WEIGHT if bits == 8 else rounders.literal(0))
    k.do("ret void")


def _measure_weights(module: Module, name: str, bits: int) -> None:
    """The larger of the given step and the one that a run of weights needs. It is rotated, unless it has 16 bits."""
    k, floats, _, count, _, step = _function(module, name, "float")
    own = _step_for_norm(k, floats, count) if bits == 16 else _rotate(k, floats, count, groups=False)[0] * (1 / WEIGHT)
    k.do(f"ret {maximum(step, _usable(own))}")


def _round_weights(module: Module, name: str, bits: int) -> None:
    """A whole column of weights."""
    k, floats, words, count, stride, step = _function(module, name)
    inverse, width = 1 / step, _LANES if bits == 16 else NIBBLE_GROUP
    for index in k.loop(0, count, width, entered=True):
        x = (floats + index).load(width) * inverse
        if bits == 16:
            (words + index // 2 * stride).store_spaced(_low_bits(x, DType.i16), stride)
        elif bits == 8:
            (words + index // 4 * stride).store_spaced(_low_bits(x + WEIGHT, DType.u8), stride)
        else:
            block, group = words + index // BLOCK * integers.weight_words(4, BLOCK) * stride, index // width % 2
            size, base = _fit_nibbles(k, x := x + WEIGHT)
            nibbles = _low_bits(_nibbles(x, size, base), DType.u8)
            low, high = (nibbles.shuffle(nibbles, range(first, nibbles.width, 2)) for first in range(2))
            (block + (1 + 4 * group) * stride).store_spaced(low | high.shifted("shl", 4), stride)
            (block.to(DType.i16) + group).store(
                (size + base * 256 + _ROUNDER).reinterpret(DType.i32).convert("trunc", DType.i16)
            )
    k.do("ret void")


def _clamped(x: Reg, low: Reg | float, high: Reg | float) -> Reg:
    return where((x := where(x > low, x, low)) < high, x, high)


def _nibbles(x: Reg, step: Reg, base: Reg) -> Reg:
    return _rounded(_clamped((x - base) * (1 / step), 0, 15))


def _fit_nibbles(k: Function, x: Reg) -> list[Reg]:
    """The step and the base, of six that are tried, that leave the least error in a group."""
    low, high = fold(x, lambda a, b: where(a < b, a, b)), fold(x, lambda a, b: where(a > b, a, b))
    best = [low.literal(math.inf), low.literal(1), low.literal(0)]
    for number in k.loop(0, 3, 1, best):
        shift = k.scalar(number - 1).convert("sitofp", DType.f32) * (1 / 3)
        for larger in range(2):
            step = _clamped(_rounded((high - low) * (1 / 15.5) - 0.5) + larger, 1, 2 * WEIGHT // 15)
            base = (low + high) * 0.5 + step * (shift - 7.5)
            left = x - base - _nibbles(x, step, base) * step
            total, squares = fold(left, Reg.__add__), fold(left * left, Reg.__add__)
            moved = _clamped(_rounded(base + total * (1 / NIBBLE_GROUP)), 0, 2 * WEIGHT - step * 15) - base
            error = squares + moved * (moved * NIBBLE_GROUP - total * 2)
            best[:] = [
                where(error < best[0], new, old) for new, old in zip((error, step, _rounded(base + moved)), best)
            ]
    return best[1:]


def _restore_weights(module: Module, name: str, bits: int) -> None:
    k, floats, words, count, _, _ = _function(module, name)
    for index in k.loop(0, count, integers.grain(bits), entered=True):
        if bits == 16:
            x = (words.to(DType.i16) + index).load(_LANES).convert("sitofp", DType.f32)
        else:
            x = _butterflies((words.to(DType.u8) + index).load(BLOCK).convert("uitofp", DType.f32) - WEIGHT) * _signs(k)
        (floats + index).store(x)
    k.do("ret void")


def _evaluate(k: KernelFunction, kernel: Recode, point: list[Index], row: Pointer, padded: int) -> None:
    """The source's elements at `point`, then zeros up to `padded`."""
    store, length, lanes = kernel.stores[0], hint(kernel.shape[-1]), k.target.lanes(DType.f32)
    for index in k.loop(length // lanes * lanes, padded, lanes) if padded > length else ():
        (row + index).store(k.literal(0, row.dtype).widen(lanes))
    known, lanes = Point(k, point).hoist([store], -1), overlapped([store], lanes, length)
    for index, mask in k.vectors(0, length, lanes, length):
        (row + index).store(Point(k, [*point, index], known, -1, lanes, mask).value(store.value).widen(lanes), mask)


def quantise_row(k: KernelFunction, kernel: Recode, point: list[Index]) -> None:
    padded, words = hint(round_up(kernel.shape[-1], kernel.run)), k.address(kernel.stores[0].target, point)
    _evaluate(k, kernel, point, row := k.allocate(DType.f32, padded), padded)
    source = dict.fromkeys(leaves(kernel.stores[0].value))
    large = [
        x
        for x in source
        if x.op == "load" and x.buffer.role == "memory" and x.strides[-1] == 1 and point and x.strides[-2] != 0
    ]
    for run in k.loop(0, padded // kernel.run):
        for leaf in large:  # the next row comes while this one is worked on
            (k.address(leaf, [*point, run * kernel.run]) + k.size(leaf.strides[-2])).prefetch(kernel.run)
        places = (row + run * kernel.run, words + run * integers.row_words(kernel.bits, kernel.run))
        k.call("void", k.module.helper(_quantise_run, kernel.bits), *places, kernel.run, 1, "float 0.0")


def _quantise_column(k: KernelFunction, kernel: Recode, point: list[Index]) -> None:
    """Columns past the last, in its panel, repeat it."""
    (words, scales), (columns, taps, depth) = (store.target for store in kernel.stores), map(hint, kernel.shape[-3:])
    *batch, column = point
    padded, real = hint(round_up(depth, kernel.run)), [*batch, k.min(column, columns - 1)]
    row, step = k.allocate(DType.f32, taps * padded), [k.literal(0, DType.f32)]
    for tap in k.loop(0, taps):
        _evaluate(k, kernel, [*real, tap], row + tap * padded, padded)
    for start in k.loop(0, taps * padded, kernel.run, step):
        arguments = (row + start, row, kernel.run, 1, step[0])
        step[0] = Reg(k, k.call("float", k.module.helper(_measure_weights, kernel.bits), *arguments), DType.f32)
    target = k.address(words, [*batch, column // kernel.panel]) + column % kernel.panel
    k.call("void", k.module.helper(_round_weights, kernel.bits), row, target, taps * padded, kernel.panel, step[0])
    k.address(scales, real).store(step[0] * (1 if kernel.bits == 16 else _ROTATED))


def _dequantise_column(k: KernelFunction, kernel: Recode, point: list[Index]) -> None:
    count, lanes = hint(round_up(kernel.depth, integers.grain(kernel.bits))), k.target.lanes(DType.f32)
    words, floats = k.allocate(DType.i32, kernel.shape[-1]), k.allocate(DType.f32, count)
    _evaluate(k, kernel, point, words, 0)
    k.call("void", k.module.helper(_restore_weights, kernel.bits), floats, words, count, 1, "float 0.0")
    target = k.address(kernel.stores[0].target, point)
    for index, mask in k.vectors(0, kernel.depth, lanes, kernel.depth):
        (target + index).store((floats + index).load(lanes), mask)


def emit_recode(k: KernelFunction, kernel: Recode) -> Launch:
    if kernel.op == "quantise_weights":
        *batch, columns, taps, depth = kernel.shape
        for *point, panel in k.items(items := (*batch, -(-hint(columns) // kernel.panel))):
            for column in k.loop(panel * kernel.panel, (panel + 1) * kernel.panel, entered=True):
                _quantise_column(k, kernel, [*point, column])
        return k.finish(product(items), hint(2 * kernel.panel * taps * depth))
    for point in k.items(kernel.shape[:-1]):
        (quantise_row if kernel.op == "quantise_rows" else _dequantise_column)(k, kernel, point)
    return k.finish(product(kernel.shape[:-1]), hint(kernel.shape[-1]) + 50)
