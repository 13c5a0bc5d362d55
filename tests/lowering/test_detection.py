"""The operators of detectors. Without torchvision, plain loops are registered under the names of its operators."""

import importlib.util
import itertools
import math

import pytest
import torch
from torch.nn import functional

import drypoint
from drypoint import Dim, runtime
from tests.exporting.support import assert_exports
from tests.helpers import assert_compiles, assert_native, assert_same


def plain_nms(boxes, scores, limit):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])
        shared = sides.relu().prod(1)
        if not ((shared / (areas[kept] + areas[i] - shared)).double() > limit).any():
            kept.append(i)
    return torch.tensor(kept, dtype=torch.int64)


def bin_weights(start, end, scale, bins, samples, aligned, size):
    """What each bin along one axis takes from each pixel."""
    start, end = (x * scale - 0.5 * aligned for x in (start, end))
    length = (end - start if aligned else max(end - start, 1)) / bins
    samples, weights = samples if samples > 0 else math.ceil(length), torch.zeros(bins, size)
    for number, sample in itertools.product(range(bins), range(samples)):
        if -1 <= (point := start + (number + (sample + 0.5) / samples) * length) <= size:
            weights[number] += (1 - (torch.arange(size) - min(max(point, 0), size - 1)).abs()).relu() / samples
    return weights


def regions_of(rows, shape, scale, height, width, *options):
    for image, left, top, right, bottom in rows.tolist():
        down = bin_weights(top, bottom, scale, height, *options, shape[2])
        yield int(image), down, bin_weights(left, right, scale, width, *options, shape[3])


def plain_roi_align(x, rows, scale, height, width, *options):
    result = x.new_zeros(len(rows), x.shape[1], height, width)
    for number, (image, down, across) in enumerate(regions_of(rows, x.shape, scale, height, width, *options)):
        result[number] = down @ x[image] @ across.T
    return result


def plain_roi_align_backward(grad, rows, scale, height, width, *rest):
    result = grad.new_zeros(rest[:4])
    for number, (image, down, across) in enumerate(regions_of(rows, rest[:4], scale, height, width, *rest[4:])):
        result[image] += down.T @ grad[number] @ across
    return result


def plain_batched_nms():
    """A function with the module and the name under which torchvision has it."""

    def function(boxes, scores, categories, limit):
        groups = [(categories == category).nonzero()[:, 0] for category in categories.unique()]
        kept = [group[plain_nms(boxes[group], scores[group], limit)] for group in groups]
        kept = torch.cat([torch.zeros(0, dtype=torch.int64), *kept]).sort().values
        return kept[scores[kept].argsort(descending=True, stable=True)]

    names = {"__name__": "torchvision.ops.boxes", "torch": torch, "plain_nms": plain_nms}
    return type(function)(function.__code__.replace(co_qualname="_batched_nms_vanilla"), names)


@pytest.fixture(scope="module")
def vision():
    if importlib.util.find_spec("torchvision"):
        importlib.import_module("torchvision")
        yield torch.ops.torchvision
        return
    library = torch.library.Library("torchvision", "FRAGMENT")
    pooling, options = "Tensor x, Tensor rois, float scale, SymInt h, SymInt w", "int samples, bool aligned"
    for name, parameters, kernel in (
        ("nms", "Tensor dets, Tensor scores, float iou_threshold", plain_nms),
        ("roi_align", f"{pooling}, {options}", plain_roi_align),
        (
            "_roi_align_backward",
            f"{pooling}, SymInt n, SymInt c, SymInt y, SymInt z, {options}",
            plain_roi_align_backward,
        ),
    ):
        library.define(f"{name}({parameters}) -> Tensor")
        library.impl(name, kernel, "CPU")
    yield torch.ops.torchvision
    library._destroy()


def detections(count):
    """On a grid, so that scores tie and overlaps meet the limit exactly."""
    corner = torch.randint(-4, 12, (count, 2)).float()
    return torch.cat([corner, corner + torch.randint(9, (count, 2))], 1), torch.randint(20, (count,)) / 20


def regions(count, images=2):
    corner = torch.rand(count, 2) * 40 - 8
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + torch.rand(count, 2) * 30], 1)


def shipped(program, folder):
    drypoint.save(program, folder / "program.dry", targets=[])
    model = runtime.load(folder / "program.dry")
    return lambda *args: torch.from_numpy(model(*(x.numpy() for x in args)))


@pytest.mark.parametrize("limit", [0.5, 0.2])
@torch.no_grad()
def test_nms_keeps_eagers_boxes(vision, limit, tmp_path):
    def best(boxes, scores):
        return vision.nms(boxes, scores, limit)

    fast, cases = assert_compiles(best, *detections(40)), [detections(count) for count in (30, 0, 1, 200)]
    assert_same(fast(*(case := detections(40))), best(*case))
    assert drypoint.explain(fast).recordings == 1
    program = assert_exports(best, *cases, dynamic_shapes=({0: Dim("n", min=0)},) * 2)
    assert_same(shipped(program, tmp_path)(*cases[-1]), best(*cases[-1]))


@torch.no_grad()
def test_nms_within_any_number_of_categories():
    by_category = plain_batched_nms()

    def best(boxes, scores, categories):
        return by_category(boxes, scores, categories, 0.3)

    cases = [
        (*detections(count), torch.randint(kinds, (count,))) for count, kinds in ((60, 3), (60, 9), (7, 1), (0, 1))
    ]
    fast = assert_compiles(best, *cases[0])
    assert_same(fast(*cases[1]), best(*cases[1]))
    assert drypoint.explain(fast).recordings == 1
    assert_exports(best, *cases, dynamic_shapes=({0: Dim("n", min=0)},) * 3)


@pytest.mark.parametrize(("samples", "aligned"), [(2, False), (-1, True)])
def test_roi_align_and_its_gradient(vision, samples, aligned):
    def pool(x, rows):
        pooled = vision.roi_align(x, rows, 0.5, 3, 2, samples, aligned)
        return pooled, vision._roi_align_backward(pooled, rows, 0.5, 3, 2, *x.shape, samples, aligned)

    cases = [(torch.randn(2, 11, *size), regions(count)) for *size, count in ((12, 16, 6), (9, 1, 20), (5, 7, 0))]
    assert_compiles(pool, *cases[0])
    assert_exports(pool, *cases, dynamic_shapes=({2: Dim("h"), 3: Dim("w")}, {0: Dim("n", min=0)}))


def test_unsorted_top_k_keeps_eagers_order_until_it_is_exported():
    def best(x):
        return tuple(x.topk(6, sorted=False))

    x = torch.randn(3, 40)
    assert_compiles(best, x, native=False)
    assert_compiles(lambda x: tuple(x.topk(2, sorted=False)), x)
    assert_same(drypoint.export(best, (x,)).module()(x), tuple(x.topk(6)))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_exactly(mode, antialias):
    def resize(x):
        return functional.interpolate(x, (16, 21), mode=mode, antialias=antialias)

    fast = drypoint.compile(resize, dynamic=True)
    for size in ((40, 33), (7, 50), (16, 5), (61, 21), (2, 3)):
        x = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
        assert_same(fast(x), resize(x))
    assert_native(fast)


def test_no_box_is_left_to_index():
    def best(scores):
        kept = scores[:0]
        chosen = torch.where(kept > 0)[0]
        return kept.index_put((chosen,), kept[chosen] * 2), kept.index_select(0, chosen)

    assert_exports(best, (torch.randn(5),))


@torch.no_grad()
def test_roi_align_at_a_scale_that_the_sizes_decide(vision):
    def pool(x, rows):
        return vision.roi_align(x, rows, x.shape[3] / 40, 2, 2, 2, False)

    cases = [(torch.randn(2, 3, 9, width), regions(4)) for width in (10, 17)]
    assert_exports(pool, *cases, dynamic_shapes=({3: Dim("w")}, None))
