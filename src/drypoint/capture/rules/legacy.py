"""Rules for older and rarer ways of using torch: `Variable`, copies and nested batches."""

from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.pytrace import kinds
from drypoint.pytrace.rules.builtins import reads
from drypoint.pytrace.tracer import rule


@rule(torch.autograd.Variable)
def _variable(t: TorchTracer, _: Any, data: Any = None, requires_grad: Any = False, volatile: Any = False) -> Any:
    if not issubclass(type(data), torch.Tensor) or volatile is not False or type(requires_grad) is not bool:
        t.refuse("this use of Variable")
    return t.operate(lambda data: data.detach().requires_grad_(requires_grad), data)


kinds.PINNED.add(internals.SDPBackend)
rule(*(vars(internals.SDPBackend)[f"__{name}__"].__func__ for name in ("eq", "ne", "hash", "int")))(reads)
rule(internals.shape_as_tensor)(lambda t, _, x: t.call(torch.tensor, t.get_attribute(x, "shape"), dtype=torch.int64))


@rule(torch.Tensor.__deepcopy__)
def _deep_copy(t: TorchTracer, _: Any, x: Any, memo: dict[Any, Any]) -> Any:
    """Tensors that are copied together go on sharing memory, so one that may share it with another is refused."""
    state = t.lifted(x).state
    memory, copied = state.storage if state.storage.outside is None else None, memo.setdefault("drypoint", [])
    plain = t.class_of(x) is torch.Tensor and state.view.dense and not t.truth(t.namespace(x))
    if not plain or memory in copied or not t.get_attribute(x, "is_leaf") or t.get_attribute(x, "grad") is not None:
        t.refuse("a deep copy of a tensor with a gradient, attributes, gaps or shared memory")
    copied.append(memory)
    return t.operate(lambda x: x.detach().clone().requires_grad_(x.requires_grad), x)


class _Ragged(bytearray):
    """A nested tensor that was made from a padded batch, for the few things that `nn.TransformerEncoder` does with it.

    Its base class is one that can be neither read from C nor let out of the call, so any other use is refused.
    """

    is_nested, requires_grad, device = True, False, torch.device("cpu")

    def __init__(self, t: TorchTracer, padded: TracedTensor, padding: TracedTensor) -> None:
        self.t, self.padded, self.padding = t, padded, padding

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.padded.dtype

    def dim(self) -> int:
        return 3

    def to_padded_tensor(self, fill: float, size: Any = None) -> Any:
        if size is None or not self.t.truth(self.t.operate(lambda x: x.shape == size, self.padded)):
            self.t.refuse("padding a nested tensor to other sizes", Category.LAYOUT)
        return self.t.operate(
            lambda x, padding: x.masked_fill(padding[..., None], fill).contiguous(), self.padded, self.padding
        )

    def __getattr__(self, name: str) -> Any:
        if name == "__torch_function__":
            raise AttributeError(name)
        self.t.refuse(f"the {name} of a nested tensor", Category.LAYOUT)


def _padding(t: TorchTracer, x: Any, present: Any) -> Any:
    if x.dim() != 3 or present.dtype is not torch.bool or present.shape != x.shape[:2] or x.requires_grad:
        t.refuse("this nested tensor", Category.LAYOUT)
    return torch.arange(x.shape[1]) >= present.sum(1, keepdim=True)


@rule(internals.is_left_aligned)
def _is_left_aligned(t: TorchTracer, _: Any, x: Any, present: Any) -> bool:
    return t.truth(t.operate(lambda x, present: (_padding(t, x.detach(), present) != present).all(), x, present))


@rule(internals.nested_from_mask)
def _nest(t: TorchTracer, _: Any, x: Any, present: Any, mask_check: bool = True) -> Any:
    padding = t.operate(lambda x, present: _padding(t, x, present), x, present)
    if mask_check or t.truth(t.operate(torch.all, padding)):
        t.refuse("this nested tensor", Category.LAYOUT)
    return _Ragged(t, t.operate(lambda x, padding: x.masked_fill(padding[..., None], 0), x, padding), padding)


@rule(internals.encoder_layer)
def _encoder_layer(t: TorchTracer, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not _Ragged:
        return t.operate(function, x, *args, **kwargs)
    if args[-2:] != (None, None):
        t.refuse("a mask for a nested tensor", Category.LAYOUT)
    return _Ragged(t, t.operate(function, x.padded, *args[:-2], x.padding, 1), x.padding)
