"""Casts between float32 and the 16-bit floats, which registers hold as integers. They round to nearest even."""

from drypoint.codegen.llvm.builder import Pointer, Reg
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.kernels import PAIR
from drypoint.ir.pointwise import absolute, isnan, where


def _as_half(x: Reg) -> str:
    return "half" if x.width == 1 else f"<{x.width} x half>"


def widen(x: Reg) -> Reg:
    if x.dtype is DType.f16 and "f16c" in x.k.target.features:
        half = x.k.emit(f"bitcast {x} to {_as_half(x)}")
        return x.derive(f"fpext {_as_half(x)} {half} to {Reg(x.k, '', DType.f32, x.width).type}", DType.f32)
    bits = x.convert("zext", DType.i32)
    if x.dtype is DType.bf16:
        return bits.shifted("shl", 16).convert("bitcast", DType.f32)
    # LLVM would call a helper that the C library lacks. The product moves the exponent, and normalises a subnormal.
    size = (bits & 0x7FFF).shifted("shl", 13)
    scaled = (size.convert("bitcast", DType.f32) * 2.0**112).convert("bitcast", DType.i32)
    size = where(size >= 0x7C00 << 13, size | 0x7F800000, scaled)
    return (size | (bits & 0x8000).shifted("shl", 16)).convert("bitcast", DType.f32)


def load_wide(address: Pointer, width: int = 1, mask: Reg | None = None, offsets: Reg | None = None) -> Reg:
    """As `Pointer.load`, with half floats and int8 widened to float32."""
    x = address.load(width, mask, offsets)
    if x.dtype is DType.i8:
        return x.convert("sitofp", DType.f32)
    return widen(x) if x.dtype in HALVES else x


def pair(low: Reg, high: Reg) -> Reg:
    width = max(low.width, high.width)
    low, high = (x.widen(width).convert("zext", DType.i32) for x in (low, high))
    return Reg(low.k, (low | high.shifted("shl", 16)).text, PAIR, width)


def narrow(x: Reg, dtype: DType) -> Reg:
    if dtype is DType.f16 and "f16c" in x.k.target.features:
        half = x.k.emit(f"fptrunc {x} to {_as_half(x)}")
        return x.derive(f"bitcast {_as_half(x)} {half} to {Reg(x.k, '', dtype, x.width).type}", dtype)
    bits = x.convert("bitcast", DType.i32)
    if dtype is DType.bf16:
        return where(isnan(x), 0x7FC0, _rounded(bits, 16)).convert("trunc", dtype)
    size = absolute(x)
    subnormal = (size + 0.5).convert("bitcast", DType.i32) - 0x3F000000  # in that sum, a unit is the least half
    normal = _rounded((bits & 0x7FFFFFFF) - (112 << 23), 13)
    result = where(
        size < 2.0**-14, subnormal, where(size < 65520, normal, where(isnan(x), 0x7E00, bits.literal(0x7C00)))
    )
    return (result | (bits.shifted("lshr", 16) & 0x8000)).convert("trunc", dtype)


def _rounded(bits: Reg, dropped: int) -> Reg:
    return (bits + ((1 << dropped - 1) - 1) + (bits.shifted("lshr", dropped) & 1)).shifted("lshr", dropped)
