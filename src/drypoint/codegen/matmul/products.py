"""The table of products: for each kind of operand, the instructions that multiply it and add it to a sum.

A lane is 32 bits, and holds as many neighbours along the depth as fit. A CPU takes the first row of the table whose
feature it has. The last row for each kind needs none, and all give the same bits.
"""

from collections.abc import Callable
from typing import NamedTuple

from drypoint.codegen.llvm.builder import Reg, type_of
from drypoint.ir.dtypes import DType
from drypoint.ir.integers import WEIGHT
from drypoint.ir.kernels import PAIR, Target
from drypoint.ir.pointwise import fma

_AVX2_BYTES = 32
_WORDS, _BYTES = ("pmadd.wd", "pmaddw.d"), ("pmadd.ub.sw", "pmaddubs.w")


class Product(NamedTuple):
    """One way to multiply. `add` takes the broadcast operand and the vector of `steps` steps of depth, then the sum.

    It takes bytes of weights as unsigned, or else as less by `offset`.
    """

    feature: str
    add: Callable[..., Reg]
    steps: int = 1
    offset: int = 0


def _intrinsic(name: str, result: DType, *operands: Reg | str) -> Reg:
    like = next(x for x in operands if isinstance(x, Reg))
    width = like.width * like.dtype.itemsize // result.itemsize
    return Reg(like.k, like.k.call(type_of(result, width), f"llvm.{name}", *operands), result, width)


def _bits(x: Reg) -> int:
    return 8 * x.width * x.dtype.itemsize


def _bfloat_instruction(x: Reg, y: Reg, total: Reg) -> Reg:
    halves = f"<{2 * x.width} x bfloat>"
    operands = [f"{halves} {x.k.emit(f'bitcast {pair} to {halves}')}" for pair in (x, y)]
    return _intrinsic(f"x86.avx512bf16.dpbf16ps.{_bits(x)}", DType.f32, total, *operands)


def _bfloat_plain(x: Reg, y: Reg, total: Reg) -> Reg:
    x, y = x.reinterpret(DType.i32), y.reinterpret(DType.i32)
    for a, b in ((x.shifted("shl", 16), y.shifted("shl", 16)), (x & -0x10000, y & -0x10000)):
        total = fma(a.reinterpret(DType.f32), b.reinterpret(DType.f32), total)
    return total


def _vpdpwssd(x: Reg, y: Reg, total: Reg) -> Reg:
    halves = (x.reinterpret(DType.i16), y.reinterpret(DType.i16))
    return _intrinsic(f"x86.avx512.vpdpwssd.{_bits(x)}", DType.i32, total, *halves).pinned()


def _vpdpbusd(x: Reg, y: Reg, total: Reg) -> Reg:
    unsigned, signed = y.reinterpret(DType.u8), x.reinterpret(DType.i8)
    return _intrinsic(f"x86.avx512.vpdpbusd.{_bits(x)}", DType.i32, total, unsigned, signed).pinned()


def _sdot(x: Reg, y: Reg, total: Reg) -> Reg:
    signed = (x.reinterpret(DType.i8), y.reinterpret(DType.i8) - WEIGHT)
    return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", DType.i32, total, *signed)


def _x86(names: tuple[str, str], result: DType, x: Reg, y: Reg) -> Reg:
    """An instruction, by its names in AVX2 and AVX-512. With only the first, a wide vector goes in two halves."""
    narrow, wide = names
    if _bits(x) == 8 * _AVX2_BYTES:
        return _intrinsic(f"x86.avx2.{narrow}", result, x, y)
    if "avx512bw" in x.k.target.features:
        return _intrinsic(f"x86.avx512.{wide}.512", result, x, y)
    low, high = (_x86(names, result, *halves) for halves in zip(x.split(2), y.split(2)))
    return low.shuffle(high, range(2 * low.width))


def _vpmaddwd(x: Reg, y: Reg, total: Reg) -> Reg:
    return (total + _x86(_WORDS, DType.i32, x.reinterpret(DType.i16), y.reinterpret(DType.i16))).pinned()


def _vpmaddubsw(x: Reg, y: Reg, next_x: Reg, next_y: Reg, total: Reg) -> Reg:
    """Two steps are added in 16 bits, for which `ir.integers` leaves room."""
    steps = ((x, y), (next_x, next_y))
    first, second = (_x86(_BYTES, DType.i16, b.reinterpret(DType.u8), a.reinterpret(DType.i8)) for a, b in steps)
    both = first + second
    return (total + _x86(_WORDS, DType.i32, both, both.literal(1).widen(both.width))).pinned()


def _plain(broadcast: DType, vector: DType) -> Callable[[Reg, Reg, Reg], Reg]:
    def step(x: Reg, y: Reg, total: Reg) -> Reg:
        a, b = (
            operand.reinterpret(dtype).convert("sext" if dtype.kind == "i" else "zext", DType.i32)
            for operand, dtype in ((x, broadcast), (y, vector))
        )
        products = a * b
        while products.width > total.width:
            even, odd = (products.shuffle(products, range(first, products.width, 2)) for first in range(2))
            products = even + odd
        return total + products

    return step


_PRODUCTS: dict[DType, list[Product]] = {
    DType.f32: [Product("", fma)],
    DType.f64: [Product("", fma)],
    PAIR: [Product("avx512bf16", _bfloat_instruction), Product("", _bfloat_plain)],
    DType.i16: [
        Product("avx512vnni", _vpdpwssd),
        Product("avxvnni", _vpdpwssd),
        Product("avx2", _vpmaddwd),
        Product("", _plain(DType.i16, DType.i16)),
    ],
    DType.i8: [
        Product("avx512vnni", _vpdpbusd),
        Product("avxvnni", _vpdpbusd),
        Product("avx2", _vpmaddubsw, steps=2),
        Product("dotprod", _sdot, offset=WEIGHT),
        Product("", _plain(DType.i8, DType.u8)),
    ],
}


def product_of(dtype: DType, target: Target) -> Product:
    """The best way that `target` has to multiply elements of `dtype`."""
    usable = (row for row in _PRODUCTS[dtype] if row.feature in ("", *target.features))
    return next(row for row in usable if row.feature != "avx2" or target.vector_bytes >= _AVX2_BYTES)


def multiply_add(x: Reg, y: Reg, total: Reg) -> Reg:
    """`total + x * y`, for floats and for pairs of them."""
    return product_of(x.dtype, x.k.target).add(x, y, total)
