"""Complex numbers in registers, and Fourier transforms of a few of them as straight code."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from drypoint.codegen.llvm.builder import Reg
from drypoint.ir.pointwise import fma


@dataclass(frozen=True)
class Complex:
    real: Reg
    imaginary: Reg

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        real = fma(self.real, other.real, -(self.imaginary * other.imaginary))
        return Complex(real, fma(self.real, other.imaginary, self.imaginary * other.real))

    def scaled(self, factor: float | Reg) -> Complex:
        return Complex(self.real * factor, self.imaginary * factor)

    def plus(self, other: Complex, factor: float) -> Complex:
        """`self + other * factor`."""
        return Complex(fma(other.real, factor, self.real), fma(other.imaginary, factor, self.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    def swapped(self) -> Complex:
        """With its parts exchanged. Doing that before and after a forward transform makes it the inverse one."""
        return Complex(self.imaginary, self.real)

    def turned(self) -> Complex:
        """`self * -i`."""
        return Complex(self.imaginary, -self.real)


def butterfly(points: Sequence[Complex]) -> list[Complex]:
    """The forward transform of `points`, which are a power of two or odd in number."""
    count = len(points)
    if count % 2:
        return _odd_butterfly(points)
    even, odd = butterfly(points[::2]), butterfly(points[1::2])
    for place, x in enumerate(odd[1:], 1):
        root = cmath.exp(-2j * math.pi * place / count)
        odd[place] = x.turned() if 4 * place == count else x * Complex(*map(x.real.literal, (root.real, root.imag)))
    return [a + b for a, b in zip(even, odd)] + [a - b for a, b in zip(even, odd)]


def _odd_butterfly(points: Sequence[Complex]) -> list[Complex]:
    """Opposite points share their cosines and sines, and so do opposite results."""
    count, first = len(points), points[0]
    places = range(1, count // 2 + 1)
    sums, differences = [points[at] + points[-at] for at in places], [points[at] - points[-at] for at in places]
    results = [functools.reduce(Complex.__add__, sums, first)] * count
    for term in places:
        angles = [2 * math.pi * (term * at % count) / count for at in places]
        even, odd = first, differences[0].scaled(math.sin(angles[0]))
        for x, angle in zip(sums, angles):
            even = even.plus(x, math.cos(angle))
        for x, angle in zip(differences[1:], angles[1:]):
            odd = odd.plus(x, math.sin(angle))
        results[term], results[-term] = even + odd.turned(), even - odd.turned()
    return results
