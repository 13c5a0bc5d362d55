"""The kernel of `fft`: rows are loaded into a workspace, transformed there, and stored."""

from collections.abc import Callable, Iterator

from drypoint.codegen.fourier.butterflies import Complex
from drypoint.codegen.fourier.passes import run_passes
from drypoint.codegen.fourier.workspace import Table, open_workspace, provided
from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.llvm.builder import Index
from drypoint.codegen.llvm.shuffles import join_parts, transpose
from drypoint.ir.kernels import Expr, Fourier, map_leaves
from drypoint.ir.plan import Launch
from drypoint.ir.sizes import ceil_div, hint, product


def emit_fourier(k: KernelFunction, kernel: Fourier) -> Launch:
    rows = _Rows(k, kernel)
    items = (*kernel.rows[:-1], ceil_div(kernel.rows[-1], rows.space.lanes)) if kernel.across else kernel.rows
    run = {"from_real": rows.from_real, "to_real": rows.to_real}.get(kernel.transform.kind, rows.between_complex)
    for place in k.items(items):
        rows.place = place
        run()
    length = hint(kernel.transform.padded)
    return k.finish(product(items), length * length.bit_length() * rows.space.rows / rows.space.lanes)


def _every_second(expr: Expr, first: int) -> Expr:
    def move(leaf: Expr) -> Expr:
        *outer, step = leaf.strides
        return leaf._replace(strides=(*outer, 2 * step), offset=leaf.offset + first * step)

    return map_leaves(expr, move)


class _Rows:
    """The row at `place`, or the vector of rows there if the kernel goes across them."""

    place: list[Index]

    def __init__(self, k: KernelFunction, kernel: Fourier) -> None:
        self.k, self.kernel, self.size = k, kernel, k.size(kernel.transform.size)
        self.space, self.points = open_workspace(k, kernel.transform, kernel.tables, kernel.across)
        ((self.target, self.source, _),) = kernel.stores

    def between_complex(self) -> None:
        inverse = self.kernel.transform.kind == "inverse"
        self._load(0, self.size, *self.source.args[:: -1 if inverse else 1])
        self._store(self._transform(), self.size, self._write_complex)

    def from_real(self) -> None:
        """Of an even size, the even and the odd points are transformed together, and then told apart by symmetry."""
        k, space, half = self.k, self.space, self.size // 2
        for _ in provided(k, self.size % 2, "eq", 0):
            self._load(0, half, _every_second(self.source, 0), _every_second(self.source, 1))
        for _ in provided(k, self.size % 2, "ne", 0):
            self._load(0, self.size, self.source, Expr("literal", self.source.dtype, text="0"))
        side = [k.scalar(self._transform())]
        for _ in provided(k, self.size % 2, "eq", 0, side):
            given, made = side[0].index, 1 - side[0].index
            space.write(given, half, space.read(given, 0, space.rows))
            for position in space.positions(0, half + 1):
                space.write(made, position, self._mixed(given, position, conjugate=False).scaled(0.5))
            self._make_real(made, half)
            side[0] = k.scalar(made)
        self._make_real(side[0].index, 0)
        self._store(side[0].index, half + 1, self._write_complex)

    def to_real(self) -> None:
        """The reverse of `from_real`. The parts stay swapped until they are written."""
        k, space, half = self.k, self.space, self.size // 2
        self._load(1, half + 1, *self.source.args)
        self._make_real(1, 0)
        for _ in provided(k, self.size % 2, "eq", 0):
            self._make_real(1, half)
            for position in space.positions(0, half):
                space.write(0, position, self._mixed(1, position, conjugate=True).swapped())
        for _ in provided(k, self.size % 2, "ne", 0):
            for position in space.positions(0, half + 1):
                space.write(0, position, space.read(1, position).swapped())
            for position in space.positions(half + 1, self.size):
                space.write(0, position, space.read_backwards(1, self.size - position).conjugate().swapped())
        side = self._transform()
        for _ in provided(k, self.size % 2, "eq", 0):
            self._store(side, half, self._write_two_reals)
        for _ in provided(k, self.size % 2, "ne", 0):
            self._store(side, self.size, lambda at, z: at.write(self.target, z.imaginary))

    def _mixed(self, side: Index, position: Index, conjugate: bool) -> Complex:
        """The step between a real transform and the complex one of half its size, in either direction."""
        space = self.space
        own, opposite = space.read(side, position), space.read_backwards(side, self.points - position).conjugate()
        root = space.look_up(Table.HALVES, position)
        return own + opposite + (own - opposite) * (root.conjugate() if conjugate else root)

    def _make_real(self, side: Index, position: Index) -> None:
        (self.space.array(side) + position * self.space.rows).imaginary.store(self.space.zero(self.space.rows))

    def _transform(self) -> Index:
        """From side 0 to the side that it gives. Padded points go by Bluestein's convolution with a chirp."""
        k, space = self.k, self.space
        for _ in provided(k, self.points, "ne", space.padded):
            for position in space.positions(0, self.points):
                space.write(0, position, space.read(0, position) * space.look_up(Table.CHIRP, position))
            for position in space.positions(self.points, space.padded):
                space.write(0, position, Complex(space.zero(space.lanes), space.zero(space.lanes)))
        result = [k.scalar(side := run_passes(space, 0))]
        for _ in provided(k, self.points, "ne", space.padded, result):
            for position in space.positions(0, space.padded):
                filtered = space.read(side, position) * space.look_up(Table.SPECTRUM, position)
                space.write(side, position, filtered.swapped())
            result[0] = k.scalar(side := run_passes(space, side))
            for position in space.positions(0, self.points):
                space.write(side, position, space.read(side, position).swapped() * space.look_up(Table.CHIRP, position))
        return result[0].index

    def _points(self, start: Index, stop: Index) -> Iterator[tuple[Index, Point]]:
        """A loop over those positions of the source or the target."""
        k, lanes = self.k, self.space.lanes
        if not self.space.across:
            whole = stop // lanes * lanes
            for first, last, width in ((start, whole, lanes), (whole, stop, 1)):
                for position in k.loop(first, last, width):
                    yield position, Point(k, [*self.place, position], None, -1, width)
        elif not (isinstance(stop, int) and start == stop):
            (*outer, number), total = self.place, self.kernel.rows[-1]
            end = number * lanes + lanes if total % lanes == 0 else k.min(number * lanes + lanes, k.size(total))
            for row, mask in k.vectors(number * lanes, end, lanes, total):
                for position in k.loop(start, stop):
                    yield position, Point(k, [*outer, row, position], None, -2, lanes, mask)

    def _in_squares(self, count: Index) -> Index:
        """How many of the first positions are transposed, since the rows are contiguous but lie in the lanes."""
        lanes = self.space.lanes
        return count // lanes * lanes if self.space.across and self.target.strides[-1] == 1 else 0

    def _square(self, position: Index) -> list[Point]:
        """A vector from `position` in each of the rows. Where those run out, the last is repeated."""
        k, lanes, (*outer, number) = self.k, self.space.lanes, self.place
        last = k.size(self.kernel.rows[-1]) - 1
        rows = [k.min(number * lanes + lane, last) for lane in range(lanes)]
        return [Point(k, [*outer, row, position], None, -1, lanes) for row in rows]

    def _load(self, side: Index, count: Index, *parts: Expr) -> None:
        space, turned = self.space, self._in_squares(count)
        for position in self.k.loop(0, turned, space.lanes):
            square = self._square(position)
            planes = space.array(side) + position * space.lanes
            for part, plane in zip(parts, (planes.real, planes.imaginary)):
                for lane, vector in enumerate(transpose([at.value(part).widen(at.width) for at in square])):
                    (plane + lane * space.lanes).store(vector)
        for position, at in self._points(turned, count):
            space.write(side, position, Complex(*(at.value(part).widen(at.width) for part in parts)))

    def _store(self, side: Index, count: Index, write: Callable[[Point, Complex], None]) -> None:
        space, turned = self.space, self._in_squares(count)
        for position in self.k.loop(0, turned, space.lanes):
            block = [space.read(side, position + lane) for lane in range(space.lanes)]
            reals, imaginaries = transpose([z.real for z in block]), transpose([z.imaginary for z in block])
            # Backwards, so that the last row's own lane overwrites the spare ones.
            for at, real, imaginary in reversed([*zip(self._square(position), reals, imaginaries)]):
                write(at, Complex(real, imaginary))
        for position, at in self._points(turned, count):
            write(at, space.read(side, position, at.width))

    def _write_complex(self, at: Point, z: Complex) -> None:
        z = z.swapped() if self.kernel.transform.kind == "inverse" else z
        at.write(self.target, join_parts(z.real, z.imaginary))

    def _write_two_reals(self, at: Point, z: Complex) -> None:
        even, odd = (_every_second(self.target, first) for first in range(2))
        if at.width > 1 and at.axis == -1:
            self.k.address(even, at.point).store_interleaved([z.imaginary, z.real])
        else:
            at.write(even, z.imaginary)
            at.write(odd, z.real)
