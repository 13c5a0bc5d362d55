"""A rule for `batched_nms` on many boxes, where it loops in Python over as many categories as the data has."""

from typing import Any

import torch

from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.ir import ops
from drypoint.lowering.detection import survivors
from drypoint.pytrace.tracer import NAMED


def _suppress_by_category(t: TorchTracer, function: Any, boxes: Any, scores: Any, categories: Any, limit: Any) -> Any:
    def is_plain(boxes: Any, scores: Any, categories: Any) -> bool:
        tensors = (boxes, scores, categories)
        return (
            all(type(x) is TracedTensor and x.__class__ is TracedTensor for x in tensors)
            and [x.dim() for x in tensors] == [2, 1, 1]
            and boxes.dtype is scores.dtype in (torch.float32, torch.float64)
            and categories.dtype in (torch.int64, torch.int32, boxes.dtype)
        )

    def run(boxes: Any, scores: Any, categories: Any, limit: float) -> Any:
        values = [t.value(x) for x in (boxes, scores, categories)]
        order, alive = survivors(values[0], values[1], limit, values[2])
        mask = ops.scatter(alive, alive, order, combine=None)
        # The recorder would take long over that loop on torch's kernels, so the function itself gives the mask.
        t.evaluator.values[mask] = t.really(_real_mask, function, *map(t.policy.evaluate, values), limit)
        t.evaluator.pinned.add(mask)
        kept = t.proxy(mask).nonzero()[:, 0]
        return kept[scores.detach()[kept].sort(descending=True).indices]

    if not t.operate(is_plain, boxes, scores, categories):
        return t.twin(function)(boxes, scores, categories, limit)
    return t.operate(run, boxes, scores, categories, t.fixed(limit))


def _real_mask(function: Any, boxes: Any, scores: Any, categories: Any, limit: float) -> torch.Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, function(boxes, scores, categories, limit), True)


NAMED["torchvision.ops.boxes", "_batched_nms_vanilla"] = _suppress_by_category
