"""The operators with which torch's forward mode makes and lays out its tangents."""

from collections.abc import Callable
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.memory import Storage, TracedTensor
from drypoint.host import internals
from drypoint.ir import strides as layout
from drypoint.ir.sizes import Size, product
from drypoint.lowering.assumptions import is_equal
from drypoint.pytrace.refusals import Unsupported

aten = torch.ops.aten
_PRODUCTS = (aten.mul.Tensor, aten.dot.default, aten.vdot.default, aten.linalg_cross.default)


class Zeros:
    """The tensors that torch knows to be zero. Their product with anything is zero, even with an infinity."""

    def __init__(self, record: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self._record = record
        self._storages: set[Storage] = set()

    def in_use(self, op: Any) -> bool:
        return op is internals.ZEROS or bool(self._storages)

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that gives such a tensor, or NotImplemented."""
        if op is internals.ZEROS:
            result = self._record(aten.zeros.default, args, kwargs)
        elif self._gives_zero(op, args):
            storages, self._storages = self._storages, set()
            try:
                result = self._record(aten.zeros_like.default, (self._record(op, args, kwargs),), {})
            finally:
                self._storages = storages
        else:
            return NotImplemented
        self._storages.add(result.state.storage)
        return result

    def _gives_zero(self, op: Any, args: Any) -> bool:
        if op in _PRODUCTS:
            return any(map(self._is_zero, args))
        if op in (aten.add.Tensor, aten.sub.Tensor):
            return all(map(self._is_zero, args))
        return op is aten.div.Tensor and self._is_zero(args[0])

    def _is_zero(self, x: Any) -> bool:
        return type(x) is TracedTensor and x.state.storage in self._storages and not x.state.storage.epoch


def _room(tensor: TracedTensor) -> Size:
    base = tensor.state.storage.base
    return 0 if 0 in base.shape else layout.span(base.shape, base.strides)


def has_same_room(tangent: TracedTensor, primal: TracedTensor) -> bool:
    """Whether their storages are equally long. If they are not, torch works on a copy of the tangent."""

    def refuse() -> None:
        raise Unsupported("changing a tangent from outside the call", Category.ALIASING)

    if tangent.state.storage.outside is not None:  # no guard covers the length of its real storage
        tangent.state.storage.before_write.append(refuse)
    return is_equal(_room(tangent), _room(primal))


def laid_out_like(recorder: Any, tangent: TracedTensor, primal: TracedTensor, self_num_batch_dims: int = 0) -> Any:
    """Zeros that lie in their storage as `primal` does in its own, once for each of the tangent's batch."""
    batch, seen, room = tangent.state.view.shape[:self_num_batch_dims], primal.state.view, _room(primal)
    of_size = recorder.tracer.numbers.of_size
    zeros = recorder.dispatch(aten.new_zeros.default, (primal, [of_size(product(batch) * room)]), {})
    shape, strides = (*batch, *seen.shape), (*(step * room for step in layout.dense(batch)), *seen.strides)
    place = [*map(of_size, shape)], [*map(of_size, strides)], of_size(seen.offset)
    return recorder.dispatch(aten.as_strided.default, (zeros, *place), {})
