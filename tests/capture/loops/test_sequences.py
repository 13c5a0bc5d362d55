"""Ranges and lists whose lengths follow a size leave that size free."""

import pytest
import torch
import torch.nn.functional as F

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports, count, rows
from tests.helpers import assert_native, assert_same


def one_chunk(x):
    return torch.stack([x[at : at + len(x)] * 2 for at in range(0, len(x), len(x))])


def last_rows(x):
    return sum(x[at] for at in range(len(x) - 3, len(x)))


def pooled_positions(x):
    positions, found = list(range(len(x))), []
    for level in (1, 2):
        positions = [1 - 2**level] + positions[1:-1][::2]
        found += [torch.arange(positions[0], positions[-1] + 1), x[: len(positions)] + 1]
    return found


def listed_positions(x):
    positions = tuple(range(len(x) - 1, 0, -2))
    return x[torch.tensor(positions, device=x.device)], sum([x[at] for at in positions[1:]])


def listed_rows(x):
    parts = list(x.sin())
    return torch.cat(parts), parts[-1] + len(parts)


def comprehension_of_two_loops(x):
    rows_first = [row * scale for row in x for scale in (1, 2, 3) if scale != 2]
    rows_last = [row + shift for shift in (1, 2) for row in x]
    return torch.stack(rows_first), torch.stack(rows_last)


@pytest.mark.parametrize(
    "program", [one_chunk, last_rows, pooled_positions, listed_positions, listed_rows, comprehension_of_two_loops]
)
def test_one_recording_and_one_export_serve_all_lengths(program):
    fast, cases = drypoint.compile(program, fullgraph=True), rows(12, 17, 20, 31, 9, 14)
    for (x,) in cases:
        assert_same(fast(x), program(x))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2, str(drypoint.explain(fast))
    assert_exports(program, *cases, dynamic_shapes=({0: Dim("n", min=8)},))


@pytest.mark.parametrize("key", [slice(2, None), slice(-3, None), slice(None, -4, 3), slice(5, 2), slice(1, 7, 2)])
def test_slices_of_a_listed_range_at_short_lengths(key):
    def program(x):
        part = [-5, -6] + list(range(3, 2 * len(x), 2)) + [len(x)]
        part = part[key]
        try:
            return x * len(part) + part[1] * 100 + part[-1] * 1000
        except IndexError:
            return x - len(part)

    fast = drypoint.compile(program, dynamic=True)
    for (x,) in rows(9, 9, 10, 1, 1, 2, 2, 4, 4):
        assert_same(fast(x), program(x))
    assert_native(fast)


def shuffled(x):
    order = list(range(len(x)))
    order[0], order[-1] = order[-1], order[0]
    return x[order], order


def test_another_use_of_the_list_fixes_the_length():
    fast = drypoint.compile(shuffled, fullgraph=True)
    for (x,) in rows(4, 5, 5, 6, 6):
        assert_same(fast(x), shuffled(x))
    assert_native(fast)
    with pytest.raises(drypoint.ConstraintError, match="restricts n"):
        drypoint.export(shuffled, rows(4)[0], dynamic_shapes=({0: Dim("n")},))


def uneven_chunks(x):
    spans = [(start, min(len(x), start + 8)) for start in range(0, len(x), 8)]
    return torch.cat([x[start:end].softmax(0) for start, end in spans])


def test_an_unrolled_loop_fixes_only_the_number_of_its_turns():
    fast = drypoint.compile(uneven_chunks, fullgraph=True, dynamic=True)
    for (x,) in rows(10, 11, 16, 9, 20, 17, 24):
        assert_same(fast(x), uneven_chunks(x))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 2
    assert_exports(uneven_chunks, *rows(10, 1, 8, 9, 16, 17, 24), dynamic_shapes=({0: Dim("n", max=24)},))


def pasted(patches, boxes):
    images = []
    for patch, box in zip(patches, boxes):
        size = max(int(box[1] - box[0]), 1)
        resized, image = F.interpolate(patch[None, None], size, mode="linear")[0, 0], torch.zeros(10)
        start, end = max(box[0], 0), min(box[1], 10)
        image[start:end] = resized[start - box[0] : end - box[0]]
        images.append(image)
    return torch.stack(images)


def copied_between_bounds(patches, boxes):
    total = torch.zeros(4)
    for patch, box in zip(patches, boxes):
        total = total + patch[box[0] : box[1]].sum()
        total[box[0] :] = patch[box[0] :]
        total[: box[1]] = patch[box[2] : box[2] + 1] * 2
    return total


def clipped_numbers_of_either_class(patches, boxes):
    rows = []
    for patch, box in zip(patches, boxes):
        start, end = max(box[0], 0), min(3, box[1])
        rows.append(patch * isinstance(start, int) + patch * (end / 3))
    return torch.stack(rows)


def test_clipping_a_slices_bounds_makes_no_branch():
    program = drypoint.export(
        pasted, (torch.randn(2, 4), torch.tensor([[1, 3], [-2, 4]])), dynamic_shapes=({0: (n := Dim("n"))}, {0: n})
    )
    assert (count(program, "while_loop"), count(program, "cond")) == (1, 0)


@pytest.mark.parametrize("program", [pasted, copied_between_bounds, clipped_numbers_of_either_class])
def test_a_loop_slices_and_resizes_by_the_integers_in_a_tensor(program):
    boxes = torch.tensor([[1, 3, 0], [-2, 4, 1], [-6, 2, 2], [3, 14, 0], [2, 2, 1], [-1, 12, -2]])
    cases = [(torch.randn(n, 4), boxes[-n:]) for n in (5, 6, 1, 3)]
    assert_exports(program, *cases, dynamic_shapes=({0: (n := Dim("n"))}, {0: n}))
    fast = drypoint.compile(program, fullgraph=True, dynamic=True)
    for case in cases:
        assert_same(fast(*case), program(*case))
    assert_native(fast)
    assert drypoint.explain(fast).compiled_calls == len(cases) - 1, str(drypoint.explain(fast))
