"""Tensors that are not in memory yet, and the program that puts them there.

A rearrangement of a lazy tensor rearranges each of its loads, so views and pointwise ops cost nothing until some
kernel needs the result. That kernel's needs then choose the layout.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.graph import Location
from drypoint.ir.kernels import (
    Buffer,
    Expr,
    Loop,
    Store,
    Target,
    Task,
    leaves,
    load,
    map_leaves,
    permuted,
    restride,
    written,
)
from drypoint.ir.plan import Check
from drypoint.ir.sizes import Shape, Size, hint

_SHORT_ROW, _SHORT_AXIS = 32, 4


class Lazy(NamedTuple):
    """`expr` at each point of `shape`. `terms` counts its operations, as a tree."""

    shape: Shape
    expr: Expr
    terms: int = 0

    @property
    def constant(self) -> bool:
        return all(leaf.buffer is None or leaf.buffer.constant for leaf in leaves(self.expr)) and self.static

    @property
    def static(self) -> bool:
        return not any(sizes.symbols((self.shape, *((leaf.strides, leaf.offset) for leaf in leaves(self.expr)))))

    @property
    def repeats_constant(self) -> bool:
        """Whether it is constant, but for the sizes of axes that it does not vary along."""
        return Lazy(tuple(size for axis, size in enumerate(self.shape) if self.expr.varies(axis)), self.expr).constant

    @property
    def free(self) -> bool:
        """Whether computing it again costs no more than loading it."""
        return not self.narrowest().expr.args

    def narrowest(self) -> Lazy:
        """The floats that it was widened from, by any number of casts."""
        if self.expr.op == "cast" and (self.expr.args[0].dtype, self.expr.dtype) == (DType.f32, DType.f64):
            return Lazy(self.shape, self.expr.args[0], self.terms - 1).unwidened()
        return self.unwidened()

    def unwidened(self) -> Lazy:
        """The half floats that it was cast from, if it was."""
        cast = self.expr.op == "cast" and self.expr.args[0].dtype in HALVES
        return Lazy(self.shape, self.expr.args[0], self.terms - 1) if cast else self

    def view(self, shape: Shape, strides: Callable[[Shape], Shape], start: Sequence[Size] = ()) -> Lazy:
        """The tensor of `shape` that begins at the point `start`, each load's strides changed by `strides`."""

        def move(leaf: Expr) -> Expr:
            steps = tuple([0 if size == 1 else step for size, step in zip(shape, strides(leaf.strides))])
            return Expr(*leaf[:4], steps, leaf.offset + layout.dot(start, leaf.strides) if start else leaf.offset)

        return Lazy(shape, map_leaves(self.expr, move), self.terms)

    def permute(self, axes: Sequence[int]) -> Lazy:
        return self.view(layout.pick(self.shape, axes), lambda strides: layout.pick(strides, axes))

    def expand(self, shape: Shape) -> Lazy:
        lead = (0,) * (len(shape) - len(self.shape))
        return self if shape == self.shape else self.view(shape, lambda strides: lead + strides)

    def windows(self, size: Shape, stride: Shape, dilation: Shape) -> Lazy:
        split = len(self.shape) - len(size)
        positions = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(self.shape[split:], size, stride, dilation)]
        return self.view(
            (*self.shape[:split], *positions, *size),
            lambda old: (*old[:split], *(step * by for step, by in zip(old[split:] * 2, stride + dilation))),
        )

    def order(self, groups: Sequence[Sequence[int]] = ()) -> tuple[int, ...]:
        """The axes, outermost first, as its largest load lays them out. The axes of each of `groups` stay together."""

        def weight(leaf: Expr) -> tuple[int, bool]:
            """Among equals, a layout that some kernel chose counts for more than the default one."""
            steps = [(hint(size), abs(hint(step))) for size, step in zip(self.shape, leaf.strides) if step != 0]
            return math.prod(size for size, _ in steps), any(a[1] < b[1] for a, b in itertools.pairwise(steps))

        groups = list(groups or ([axis] for axis in range(len(self.shape))))
        if loads := {leaf.strides: leaf for leaf in leaves(self.expr) if leaf.op == "load"}:
            main = max(loads.values(), key=weight) if len(loads) > 1 else next(iter(loads.values()))
            strides = main.strides
            varying = [[axis for axis in group if strides[axis] != 0] for group in groups]
            # A group goes where its nearest axis does. Short axes beside a long one (a pixel shuffle) have no say.
            long = [[axis for axis in some if hint(self.shape[axis]) > _SHORT_AXIS] or some for some in varying]
            least = tuple(min(layout.pick(strides, some), key=lambda n: abs(hint(n)), default=0) for some in long)
            moving = [number for number in layout.memory_order(least) if least[number] != 0]
            for position, group in zip(sorted(moving), [groups[number] for number in moving]):
                groups[position] = group
            if main.args and moving and least[moving[-1]] == 1:  # indexed axes go outside a contiguous one
                groups.append(groups.pop(max(moving)))
        return tuple(axis for group in groups for axis in group)


def _merged_axes(shape: Shape, new: Shape) -> list[list[int]]:
    """The axes of `shape`, in the runs that a reshape to `new` joins."""
    cuts = set(itertools.accumulate(new, operator.mul))
    groups: list[list[int]] = [[]]
    for axis, before in enumerate(itertools.accumulate(shape, operator.mul)):
        groups[-1].append(axis)
        if before in cuts:
            groups.append([])
    return groups


def in_memory(buffer: Buffer, shape: Shape, strides: Shape) -> Lazy:
    return Lazy(shape, load(buffer, tuple([0 if size == 1 else step for size, step in zip(shape, strides)])))


def index(shape: Shape, axis: int) -> Expr:
    return Expr("index", DType.i64, strides=layout.replaced((0,) * len(shape), axis, int(shape[axis] != 1)))


def size_of(shape: Shape, size: Size) -> Expr:
    return Expr("index", DType.i64, strides=(0,) * len(shape), offset=size)


@dataclass
class Program:
    """Kernels in the order they run. Those that fill constant buffers are in `setup`: that is constant folding."""

    target: Target
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[tuple[Buffer, Shape, Shape]] = field(default_factory=list)
    setup: list[Any] = field(default_factory=list)
    steps: list[Task] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    made: dict[object, Lazy] = field(default_factory=dict)  # copies and packings, so that none is made twice
    folded: dict[object, Lazy] = field(default_factory=dict)  # those that are constant, and so serve every branch
    fences: int = 0  # that have been passed
    locations: tuple[Location, ...] = ()  # of the nodes that the next step computes

    def emit(self, step: Task) -> None:
        for store in getattr(step, "stores", ()):
            store.target.buffer.locations = self.locations
        (self.setup if any(buffer.constant for buffer in written(step)) else self.steps).append(step)

    def allocate(self, dtype: DType, shape: Shape, strides: Shape, sources: Sequence[Lazy]) -> Lazy:
        """New memory, for a result computed from `sources`. With none, it is filled at each call."""
        size = layout.span(shape, strides)
        constant = isinstance(size, int) and bool(sources) and all(source.constant for source in sources)
        return in_memory(Buffer("temp", dtype, size, constant, fences=self.fences), shape, strides)

    def assign(self, target: Lazy, value: Lazy) -> None:
        """Write `value` to `target`, in the order of the target's memory."""
        strides = target.expr.strides
        axes = [axis for axis in layout.memory_order(strides) if strides[axis] != 0]
        if 0 not in target.shape:
            value = self.lengthen_rows(value, axes)
            self.emit(Loop(layout.pick(target.shape, axes), permuted((Store(target.expr, value.expr),), axes)))

    def lengthen_rows(self, x: Lazy, axes: Sequence[int]) -> Lazy:
        """If the last of `axes` is short, repeat small operands along it, so that it joins the axis before it.

        A group norm with channels last needs this for its statistics.
        """
        if len(axes) < 3 or not isinstance(length := x.shape[axes[-1]], int) or length >= _SHORT_ROW:
            return x
        outer, inner = axes[-2:]
        blocking = [leaf for leaf in leaves(x.expr) if leaf.strides[outer] != leaf.strides[inner] * length]

        def is_small(leaf: Expr) -> bool:
            repeats = sizes.product(x.shape[axis] for axis in axes[:-1] if leaf.strides[axis] == 0)
            return leaf.plain and leaf.strides[inner] == 0 and hint(repeats) >= _SHORT_ROW

        if not blocking or not all(map(is_small, blocking)):
            return x
        new = {}
        for leaf in blocking:
            kept = [axis for axis in axes if axis == inner or leaf.strides[axis] != 0]
            shape = tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape))
            new[leaf] = self.place(Lazy(shape, leaf), layout.dense(shape, kept)).expr
        return x._replace(expr=map_leaves(x.expr, lambda leaf: new.get(leaf, leaf)))

    def place(self, x: Lazy, strides: Shape) -> Lazy:
        """`x` in memory with these strides."""
        if x.expr.plain and layout.same(x.shape, x.expr.strides, strides):
            return x
        made = self.folded if x.constant and not any(sizes.symbols(strides)) else self.made
        if (x, strides) not in made:
            made[x, strides] = self.allocate(x.expr.dtype, x.shape, strides, [x])
            self.assign(made[x, strides], x)
        return made[x, strides]

    def realise(self, x: Lazy, order: Sequence[int] | None = None) -> Lazy:
        """`x` in memory: anywhere if it is there already, else (or given an `order`) dense along what varies."""
        if x.expr.plain and order is None:
            return x
        axes = [axis for axis in (x.order() if order is None else order) if x.expr.varies(axis)]
        return self.place(x, layout.dense(x.shape, axes))

    def unit_stride(self, x: Lazy, axis: int) -> Lazy:
        """`x` in memory, with `axis` contiguous unless it does not vary."""
        if x.expr.plain and x.expr.strides[axis] in (0, 1):
            return x
        return self.realise(x, [*(other for other in x.order() if other != axis), axis])

    def reshape(self, x: Lazy, shape: Shape) -> Lazy:
        found = {leaf.strides: layout.reshape(x.shape, leaf.strides, shape) for leaf in leaves(x.expr)}
        if None in found.values():
            return self.reshape(self.place(x, layout.dense(x.shape, x.order(_merged_axes(x.shape, shape)))), shape)
        return Lazy(shape, restride(x.expr, lambda strides: found[strides] or ()), x.terms)
