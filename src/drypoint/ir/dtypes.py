"""Element types."""

from __future__ import annotations

import math
import struct
from enum import Enum

Number = bool | int | float


class DType(Enum):
    """`kind` is b(ool), i(nt), u(nsigned) or f(loat) for a type that is computed with.

    A h(alf) float is moved, and cast to and from f32. An x is only moved, or, if it is complex, taken apart.
    `obj` is a Python object, for the host's use.
    """

    bool = ("b", 1, "bool")
    u8 = ("u", 1, "uint8")
    i8 = ("i", 1, "int8")
    i16 = ("i", 2, "int16")
    i32 = ("i", 4, "int32")
    i64 = ("i", 8, "int64")
    f32 = ("f", 4, "float32")
    f64 = ("f", 8, "float64")
    f16 = ("h", 2, "float16")
    bf16 = ("h", 2, "bfloat16")
    u16 = ("x", 2, "uint16")
    u32 = ("x", 4, "uint32")
    u64 = ("x", 8, "uint64")
    c64 = ("x", 8, "complex64")
    c128 = ("x", 16, "complex128")
    obj = ("x", 8, "object")

    def __init__(self, kind: str, itemsize: int, long_name: str) -> None:
        self.kind, self.itemsize, self.long_name = kind, itemsize, long_name

    __hash__ = object.__hash__  # Enum's own runs in Python

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @property
    def real(self) -> DType:
        """The type of each part of a complex type. Any other type is its own."""
        return {DType.c64: DType.f32, DType.c128: DType.f64}.get(self, self)

    @property
    def limits(self) -> tuple[Number, Number]:
        if self.kind == "f":
            return -math.inf, math.inf
        if self.kind == "b":
            return False, True
        half = 1 << (8 * self.itemsize - 1)
        return (0, 2 * half - 1) if self.kind == "u" else (-half, half - 1)

    def convert(self, number: Number) -> Number:
        """`number` as this type holds it: floats round, integers wrap."""
        if self.kind == "b":
            return number != 0
        if self is DType.f32:
            try:
                return struct.unpack("=f", struct.pack("=f", number))[0]
            except OverflowError:
                return math.copysign(math.inf, number)
        if self is DType.f64:
            return float(number)
        low, high = self.limits
        return (int(number) - low) % (high - low + 1) + low


BOOLS = frozenset({DType.bool})
FLOATS = frozenset({DType.f32, DType.f64})
HALVES = frozenset({DType.f16, DType.bf16})
COMPLEX_OF = {DType.f32: DType.c64, DType.f64: DType.c128}
COMPLEXES = frozenset(COMPLEX_OF.values())
INTEGERS = frozenset(dtype for dtype in DType if dtype.kind in "iu")
NUMBERS = FLOATS | INTEGERS
BITS = BOOLS | INTEGERS
COMPUTED = NUMBERS | BOOLS
