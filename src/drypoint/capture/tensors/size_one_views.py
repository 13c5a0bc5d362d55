"""Where a size is 1, `reshape` and `contiguous` may give a view in eager, though for other sizes they copy.

A recording at symbolic sizes takes the copy. It asks whether a size is 1 only once that would show: in what a write
reaches, in the strides of a reshaped result, or in what a result shares memory with. The same goes for a copy that is
in doubt for other reasons, such as that of a crop which may cut off nothing, or of a slice with a step.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from drypoint._errors import Category
from drypoint.capture.tensors.memory import Storage, TensorState, View
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.sizes import Shape, Size
from drypoint.lowering.assumptions import current, is_at_most, is_equal
from drypoint.pytrace.refusals import Unsupported


class _Copies(threading.local):
    are_unseen = False


_copies = _Copies()


@dataclass(eq=False)
class _Doubt:
    """In eager, `copy` may be `source` itself. Calling this settles the question."""

    source: Storage
    copy: Storage | None  # None if it is not known which tensors may be
    settle: Callable[[], None]
    shows_in_strides: bool = False  # whether letting out `copy` alone would show it

    def __call__(self) -> None:
        self.settle()


@contextlib.contextmanager
def unseen_copies() -> Iterator[None]:
    """Around an operator whose copies do not reach the program."""
    before, _copies.are_unseen = _copies.are_unseen, True
    try:
        yield
    finally:
        _copies.are_unseen = before


def note_doubt(source: TensorState, copy: TensorState, settle: Callable[[], None]) -> None:
    """Have `settle` called before it could show whether `copy` is one."""
    for storage in (source.storage, copy.storage):
        storage.before_write.append(_Doubt(source.storage, copy.storage, settle))


def note_doubtful(storage: Storage, settle: Callable[[], None]) -> None:
    """Have `settle` called before a write to `storage`, or a question about the identity of a view of it."""
    storage.before_write.append(_Doubt(storage, None, settle))


def _doubts_of(storage: Storage) -> Iterator[_Doubt]:
    """Those that `storage` is a copy, that its source is one, and so on."""
    for doubt in storage.before_write:
        if isinstance(doubt, _Doubt) and doubt.copy is storage:
            yield doubt
            yield from _doubts_of(doubt.source)


def note_identity_asked(storage: Storage) -> None:
    for doubt in storage.before_write:
        if isinstance(doubt, _Doubt):
            doubt.settle()


def note_copy(source: TensorState, copy: TensorState) -> None:
    if not _copies.are_unseen and not layout.same(source.view.shape, source.view.strides, copy.view.strides):
        if doubtful := [size for size in copy.view.shape if type(size) is sizes.Sym]:
            copy.storage.cloned_from = source.storage, source.view
            for storage in (source.storage, copy.storage):
                storage.before_write += [functools.partial(_settle, size) for size in doubtful]


def note_reshape(copy: Storage, shape: Shape, leave_open: Callable[[Storage], bool]) -> None:
    """`leave_open` is offered a copy whose strides depend on a number of chunks, and says whether it takes it."""
    if copy.cloned_from is None:
        return
    source, seen = copy.cloned_from
    only_merges = _ends(shape) <= _ends(seen.shape)
    turning = [*_ones_that_turn(seen, shape)]
    has_chunks = any(atom.name == "//" for ones in turning for size in ones for atom in sizes.functions(size))
    is_open = has_chunks and leave_open(copy)
    if not is_open and _may_keep_order(seen, shape):
        _require_copy(seen, shape)
    elif is_open or not (seen.dense and only_merges):  # else only a size of 1 could make it a view
        doubt = _Doubt(source, copy, functools.partial(_require_copy, seen, shape), shows_in_strides=True)
        for storage in (source, copy):
            storage.before_write.append(doubt)
    for ones in () if is_open else turning:
        if is_at_most(sum(ones), len(ones)):
            for size in ones:
                _settle(size)


def _ones_that_turn(seen: View, shape: Shape) -> Iterator[tuple[Size, ...]]:
    """The sets of sizes which, if they are all 1, make the reshape a view that is not row-major."""
    doubtful = [*{size: None for size in seen.shape if sizes.linear(size) and not sizes.at_most(2, size)}]
    for count in range(1, len(doubtful) + 1):
        for ones in itertools.combinations(doubtful, count):
            old, new = (_with_ones(item, ones) for item in (seen.shape, shape))
            steps = layout.reshape(old, _with_ones(seen.strides, ones), new) if min(old + new) > 0 else None
            if steps and not layout.same(new, steps, layout.dense(new)):
                yield ones


def note_let_out(storages: list[Storage]) -> None:
    reached = set(storages)
    for storage in storages:
        for doubt in _doubts_of(storage):
            source = doubt.source
            is_shared = source.outside is not None or source.cloned_from or source.copy_of or source in reached
            if is_shared or doubt.shows_in_strides:
                doubt.settle()
            reached.add(source)
        if storage.cloned_from and (storage.cloned_from[0].outside is not None or storage.cloned_from[0] in storages):
            for size in storage.cloned_from[1].shape:
                _settle(size)


def _settle(size: Size) -> None:
    if is_at_most(size, 1) and is_equal(size, 1):
        current.oracle.solve_narrowly(size)


def _ends(shape: Shape) -> set[Size]:
    """How many elements lie inside each axis."""
    return {sizes.product(shape[axis:]) for axis in range(len(shape) + 1)}


def _may_keep_order(seen: View, shape: Shape) -> bool:
    """Whether at some sizes a reshape may be a view that is not row-major, as later results would show."""
    axes = [axis for axis, size in enumerate(seen.shape) if size != 1]
    steps = {axis: sizes.typical(seen.strides[axis]) for axis in axes}
    turned = [outer for outer, inner in itertools.pairwise(axes) if steps[outer] < steps[inner]]
    if not turned or sum(size != 1 for size in shape) < 2:
        return False
    ends = _ends(shape)
    if ends <= _ends(seen.shape) and not all(sizes.product(seen.shape[axis + 1 :]) in ends for axis in turned):
        return False  # but for the sizes that `_ones_that_turn` finds
    gaps = (_sizes_behind_gap(seen, outer, inner, ends) for outer, inner in itertools.pairwise(axes))
    if (needed := min((found for found in gaps if found is not None), key=len, default=None)) is None:
        return True
    cases = ([_without(part, size) for part in (seen.shape, seen.strides, shape)] for size in needed)
    return any(_may_keep_order(seen._replace(shape=old, strides=strides), new) for old, strides, new in cases)


def _sizes_behind_gap(seen: View, outer: int, inner: int, ends: set[Size]) -> set[Size] | None:
    """Sizes such that, unless one is 1, no view that has these `ends` can span two axes. None if none are found."""
    varying: list[Size] = [size for size in seen.shape if not isinstance(size, int)]
    needed = {*varying} & {seen.shape[outer], seen.shape[inner]}
    unequal = [(sizes.product(seen.shape[outer + 1 :]), end) for end in ends]
    for a, b in (*unequal, (seen.strides[outer], seen.shape[inner] * seen.strides[inner])):
        if not (sizes.typical(a) and sizes.typical(b)) or not (ratio := sizes.divide(a, b) or sizes.divide(b, a)):
            return None
        if math.gcd(*([ratio] if isinstance(ratio, int) else [scale for _, scale in ratio.terms])) == 1:
            if not (factors := [size for size in varying if sizes.divide(ratio, size)]):
                return None
            needed.add(min(factors, key=lambda size: size not in needed))
    return needed


def _without(shape: Shape, factor: Size) -> Shape:
    """Sizes or strides as they are where `factor` is 1."""
    once = tuple(sizes.divide(size, factor) or size for size in shape)
    return shape if once == shape else _without(once, factor)


def _require_copy(seen: View, shape: Shape) -> None:
    """Eager copies if an axis neither follows on from the next, nor ends where one of `shape` does. Guard that.

    Sizes may make them all fit, as a step that divides the size does in `x[:, ::2].flatten()`. One axis is
    enough. The outermost is tried first, since other code is likely to ask whether the batch is 1 anyway.
    """
    ends = sorted(_ends(shape), key=repr)
    for axis, (size, step) in enumerate(zip(seen.shape, seen.strides)):
        inside = sizes.product(seen.shape[axis + 1 :])
        later = (other for other in range(axis + 1, len(seen.shape)) if not is_equal(seen.shape[other], 1))
        if inside in ends or is_equal(size, 1):
            continue
        if (after := next(later, None)) is None or is_equal(step, seen.shape[after] * seen.strides[after]):
            continue
        if not any(is_equal(inside, end) for end in ends):
            return
    raise Unsupported("a reshaped tensor that is a view at only some sizes", Category.ALIASING)


def _with_ones(shape: Shape, ones: tuple[Size, ...]) -> tuple[int, ...]:
    """Typical values, but for the sizes in `ones`."""
    lines = [line for size in ones if (line := sizes.linear(size))]
    values = {atom: (1 - shift) // scale for atom, scale, shift in lines}

    def value(item: Size) -> int:
        if isinstance(item, int):
            return item
        factors = ((scale, *(values.get(x, sizes.typical(sizes.of(x))) for x in atoms)) for atoms, scale in item.terms)
        return sum(sizes.hint(sizes.product(term)) for term in factors)

    return tuple(map(value, shape))
