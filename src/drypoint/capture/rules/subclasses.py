"""What the functions do with which a wrapper tensor subclass is written."""

from __future__ import annotations

from types import GetSetDescriptorType
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.memory import View
from drypoint.capture.tensors.subclasses import Subclasses
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.schemas import changed_arguments, study
from drypoint.ir import strides as layout
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.tracer import rule


class _OverridesOff:
    def __init__(self, subclasses: Subclasses) -> None:
        def swap(off: bool) -> bool:
            before, subclasses.overrides_are_off = subclasses.overrides_are_off, off
            return before

        self.swap, self.off = swap, True

    def __enter__(self) -> None:
        self.off = self.swap(self.off)

    def __exit__(self, *exception: Any) -> None:
        self.__enter__()


rule(*internals.OVERRIDES_OFF)(lambda t, _: _OverridesOff(t.subclasses))


@rule(GetSetDescriptorType.__get__)
def _get(t: TorchTracer, _: Any, descriptor: Any, owner: Any, cls: Any = None) -> Any:
    return descriptor if owner is None else t.read_slot(owner, descriptor, descriptor.__name__)


@rule(internals.make_wrapper_subclass)
def _make_wrapper(t: TorchTracer, _: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    def make(
        size: Any,
        strides: Any = None,
        storage_offset: Any = None,
        memory_format: Any = None,
        dtype: torch.dtype | None = None,
        layout_: Any = torch.strided,
        device: Any = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
        **more: Any,
    ) -> torch.Tensor:
        unusual = more.pop("layout", layout_) not in (None, torch.strided) or any(more.values())
        if unusual or memory_format not in (None, torch.contiguous_format):
            raise Unsupported(
                f"the tensor subclass {cls.__name__}, which has a layout or sizes of its own,", Category.TENSOR_SUBCLASS
            )
        t.require_device(place := torch.device(device or "cpu"))
        shape = tuple(map(t.numbers.as_size, size))
        steps = layout.dense(shape) if strides is None else tuple(map(t.numbers.as_size, strides))
        offset = t.numbers.as_size(storage_offset if storage_offset is not None else 0)
        seen = View(dtype or torch.get_default_dtype(), shape, steps, offset, t.shown_device(place))
        return t.subclasses.make(cls, seen).requires_grad_(requires_grad)

    return t.operate(make, *args, **kwargs)


@rule(internals.return_and_correct_aliasing)
def _with_aliasing(t: TorchTracer, _: Any, func: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """The wrappers' own storages hold nothing, so all that matters is that an operator gives back what it changed."""
    facts = t.unwatched(study, func)
    if facts.reshapes:
        t.refuse(f"{func} on a tensor subclass", Category.TENSOR_SUBCLASS)
    written = t.unwatched(changed_arguments, func, t.iterable(args), t.mapping(kwargs or {}))
    if out is None or not written or not t.unwatched(internals.returns_alias, func):
        return out
    return written[0] if len(written) == 1 else type(out)(written)
