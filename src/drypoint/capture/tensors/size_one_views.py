"""Where a size is 1, `reshape` and `contiguous` may give a view in eager, though for other sizes they copy.

A recording at symbolic sizes takes the copy. It asks whether a size is 1 only once that would show: in what a write
reaches, in the strides of a reshaped result, or in what a result shares memory with.
"""

import functools
import itertools

from drypoint.capture.tensors.memory import Storage, TensorState
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.sizes import Shape, Size
from drypoint.lowering.assumptions import is_at_most, is_equal


def note_copy(source: TensorState, copy: TensorState) -> None:
    if not layout.same(source.view.shape, source.view.strides, copy.view.strides):
        if doubtful := [size for size in copy.view.shape if type(size) is sizes.Sym]:
            copy.storage.cloned_from = source.storage, source.view
            for storage in (source.storage, copy.storage):
                storage.before_write += [functools.partial(_settle, size) for size in doubtful]


def note_reshape(copy: Storage, shape: Shape) -> None:
    if copy.cloned_from is None:
        return
    seen = copy.cloned_from[1]
    doubtful = [*{size: None for size in seen.shape if sizes.linear(size) and not sizes.at_most(2, size)}]
    for count in range(1, len(doubtful) + 1):
        for ones in itertools.combinations(doubtful, count):
            old, new = (_with_ones(item, ones) for item in (seen.shape, shape))
            steps = layout.reshape(old, _with_ones(seen.strides, ones), new) if min(old + new) > 0 else None
            if steps and not layout.same(new, steps, layout.dense(new)) and is_at_most(sum(ones), len(ones)):
                for size in ones:
                    _settle(size)


def note_let_out(storages: list[Storage]) -> None:
    for storage in storages:
        if storage.cloned_from and (storage.cloned_from[0].outside is not None or storage.cloned_from[0] in storages):
            for size in storage.cloned_from[1].shape:
                _settle(size)


def _settle(size: Size) -> None:
    if is_at_most(size, 1):
        is_equal(size, 1)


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
