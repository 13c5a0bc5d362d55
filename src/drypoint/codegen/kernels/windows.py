"""Depthwise convolutions and their weights' gradients: sums over neighbouring windows, which share their loads."""

import itertools
from collections.abc import Iterator, Sequence

from drypoint.codegen.kernels.function import KernelFunction, Point
from drypoint.codegen.kernels.sums import accumulate, accumulator, sums_and_rest, vector_width
from drypoint.codegen.llvm.builder import Index
from drypoint.codegen.llvm.pointwise import emit_cast
from drypoint.ir import strides as layout
from drypoint.ir.kernels import Expr, Loop, Store, leaves, map_leaves
from drypoint.ir.plan import Launch
from drypoint.ir.sizes import Shape, Size, at_most, ceil_div, hint, product

_SHORT_WINDOW, _LONG_WINDOW = 11, 1024
_PATCH_SUMS = 9  # of windows side by side, in registers
_DISTANT = 1 << 20  # bytes of an operand that is no longer in a core's cache


def _is_short(size: Size) -> bool:
    return isinstance(size, int) and size <= _SHORT_WINDOW


def window_patch(stores: Sequence[Store], kept: Shape, reduced: Shape) -> tuple[int, ...]:
    """How many neighbouring windows to reduce together, along the one or two axes before the channels.

    That is for a product of two loads over channels, where the windows are short or share a factor.
    """
    terms = [leaf for store in stores if store.combine for leaf in leaves(store.value)]
    if len(kept) < 2 or not reduced or len(terms) != 2 or len(sums_and_rest(stores)[0]) > 1:
        return ()
    if not all(leaf.plain and leaf.strides[len(kept) - 1] == 1 for leaf in terms):
        return ()
    for patch in (kept[-3:-1], kept[-2:-1]):
        shares = any(set(leaf.strides[len(kept) - 1 - len(patch) : len(kept) - 1]) == {0} for leaf in terms)
        if shares and all(map(_is_short, patch)) and hint(product(patch)) <= _PATCH_SUMS:
            return tuple(map(hint, patch))
    is_filter = at_most(product(reduced), _LONG_WINDOW) and any(leaf.strides[len(kept) - 2] == 0 for leaf in terms)
    if not (_is_short(reduced[-1]) or is_filter):
        return ()
    if not isinstance(breadth := kept[-2], int):
        return (7,)
    return (
        min((n for n in (7, 8, 6, 5, 4, 3, 2, 1) if n <= max(breadth, 1)), key=lambda n: -(-breadth // n) * (n + 2)),
    )


def _streams(loop: Loop, span: int) -> Iterator[tuple[Expr, Size, int]]:
    """What to prefetch while `span` windows are reduced. Their vectors lie too far apart for the CPU's own prefetcher.

    For each row of a large operand that earlier rows of windows have not met: the operand, the distance from these
    windows to the next but one, and how many elements of those to fetch for each channel.
    """
    axis = len(loop.shape) - loop.reduced - 1
    for leaf in dict.fromkeys(leaves(loop.stores)):
        if not (leaf.plain and leaf.buffer.role == "memory" and leaf.strides[axis] == 1):
            continue
        share = span * hint(leaf.strides[axis - 1]) // max(hint(loop.shape[axis]), 1)
        if 0 < share <= 4 * span and hint(layout.span(loop.shape, leaf.strides)) * leaf.dtype.itemsize > _DISTANT:
            down = leaf.strides[axis + 1] if loop.reduced > 1 and axis > 1 else 0
            last = layout.dot([size - 1 for size in loop.shape[axis + 1 :]], leaf.strides[axis + 1 :])
            for row in range(min(max(hint(leaf.strides[axis - 2]) // hint(down), 1), 4) if hint(down) > 0 else 1):
                yield leaf, last - row * down + 2 * span * leaf.strides[axis - 1], share


def emit_windows(k: KernelFunction, loop: Loop, patch: tuple[int, ...]) -> Launch:
    """An item is one `patch` of windows. The last one of a row moves back to fit, and stores only what is new."""
    (*outer, channels), window = loop.shape[: -loop.reduced], loop.shape[-loop.reduced :]
    spans, breadth = (*[1] * (len(outer) - len(patch)), *patch), k.size(outer[-1])
    items = tuple(ceil_div(size, span) for size, span in zip(outer, spans))
    for item in k.items(items):
        *above, left = corner = [number * span for number, span in zip(item, spans)]
        if outer[-1] % patch[-1] == 0:
            _reduce_patch(k, loop, corner, patch, 0)
            continue
        with k.when(fits := k.test(breadth, "sge", patch[-1])):
            moved = k.min(left, breadth - patch[-1])
            _reduce_patch(k, loop, [*above, moved], patch, left - moved)
        if not at_most(patch[-1], outer[-1]):
            with k.when(~fits):
                for column in k.loop(0, breadth):
                    _reduce_patch(k, loop, [*above, column], (1,), 0)
    return k.finish(product(items), hint(channels * product((*window, *patch))) / vector_width(k, loop.stores))


def _reduce_patch(k: KernelFunction, loop: Loop, corner: list[Index], patch: tuple[int, ...], skipped: Index) -> None:
    """The windows from `corner`, for all channels. The results of the first `skipped` are dropped."""
    axis, window = len(corner), loop.shape[-loop.reduced :]
    ((store,), after), width, channels = sums_and_rest(loop.stores), vector_width(k, loop.stores), loop.shape[axis]
    identity, single = accumulator(k, store, product(window), width), [0] * (axis - len(patch))
    offsets = [(*single, *within) for within in itertools.product(*map(range, patch))]
    looped, taps = (window[:-1], hint(window[-1])) if _is_short(window[-1]) else (window, 1)
    results = k.allocate(identity.dtype, len(offsets) * width)

    def shifted(offset: tuple[int, ...], tap: int) -> Sequence[Store]:
        def move(leaf: Expr) -> Expr:
            return leaf._replace(offset=leaf.offset + layout.dot(offset, leaf.strides) + tap * leaf.strides[-1])

        return map_leaves((store,), move)

    for index, mask in k.vectors(0, k.size(channels), width, channels):
        for leaf, ahead, share in _streams(loop, patch[0]) if len(patch) == 1 else ():
            (k.address(leaf, corner) + (k.size(ahead) + index * share)).prefetch(share * width)
        totals = [identity] * len(offsets)
        for place in k.nest(looped, totals):
            at = Point(k, [*corner, index, *place], None, axis, width, mask)
            for tap, (slot, offset) in itertools.product(range(taps), enumerate(offsets)):
                accumulate(shifted(offset, tap), at, totals, slot)
        for slot, total in enumerate(totals):
            (results + slot * width).store(total)
        for way in k.loop(skipped, len(offsets), entered=True):
            within = [*single, *k.coordinates(way, patch)]
            result = Point(k, [*(a + b for a, b in zip(corner, within)), index], None, axis, width, mask)
            result.write(store.target, emit_cast((results + way * width).load(width), store.target.dtype))
            result.run(after)
