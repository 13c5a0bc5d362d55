"""Rules for reading and setting the attributes of tensors, and for the methods that change them."""

from typing import Any

from drypoint._errors import Category
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TENSOR_SLOTS, TorchTracer
from drypoint.host.internals import TensorBase
from drypoint.pytrace.tracer import rule

# Attributes that follow from what is guarded of the inputs, or that dispatch a view.
_METADATA = frozenset(
    """shape dtype device layout ndim nbytes itemsize requires_grad is_cpu is_cuda is_xpu is_mps is_xla is_mtia is_ipu
    is_maia is_meta is_vulkan is_sparse is_sparse_csr is_mkldnn is_quantized is_nested T H mT mH real imag
    data""".split()
)


@rule(TensorBase.requires_grad_)
def _set_requires_grad(t: TorchTracer, function: Any, x: Any, requires_grad: bool = True) -> Any:
    t.note_identity(x)
    if type(x) is not TracedTensor:
        t.ask(x, "is_leaf")
    return t.operate(function, x, requires_grad)


@rule(TensorBase.detach_, TensorBase.retain_grad)
def _change_history(t: TorchTracer, function: Any, x: Any) -> Any:
    if type(x) is not TracedTensor and not t.ask(x, "is_leaf"):
        t.refuse(f"{function.__name__} on a tensor whose gradient history began before the call", Category.AUTOGRAD)
    return t.operate(function, x)


def _category(attribute: str) -> Category:
    return Category.HOOK if attribute.endswith("_hooks") else Category.UNSUPPORTED


def _read_attribute(t: TorchTracer, x: Any, descriptor: Any, name: str) -> Any:
    if name in ("grad", "grad_dtype") and t.is_transformed(x):
        t.refuse(f"Tensor.{name} inside a torch.func transform")
    if name not in _METADATA:
        t.require_made_in_turn(x, f"reading {name} of")
    if name == "grad" and id(x) in t.tape.accumulating:
        x = t.lifted(x)
    if name == "grad" and type(x) is not TracedTensor:
        return t.really(t.slot, x, descriptor, name)
    if name == "grad_dtype" and type(x) is not TracedTensor and t.ask(x, "is_leaf"):
        return t.ask(x, name)
    if name in ("is_leaf", "grad_fn") and type(x) is not TracedTensor:
        t.ask(x, "is_leaf")
    elif name not in _METADATA and (
        type(x) is not TracedTensor or name not in ("grad", "grad_fn", "is_leaf", "retains_grad")
    ):
        t.refuse(f"Tensor.{name}", _category(name))
    return t.open_strides.operate(name, descriptor.__get__, x)


def _write_attribute(t: TorchTracer, x: Any, name: str, value: Any = None) -> None:
    t.require_no_transform(f"setting Tensor.{name}")
    t.require_made_in_turn(x, f"setting {name} of")
    if name == "requires_grad":
        _set_requires_grad(t, TensorBase.requires_grad_, x, value)
    elif name == "grad" and type(x) is not TracedTensor and id(x) not in t.tape.accumulating:
        if value is not None:  # so that the guards cover what torch checks
            t.lifted((x, value))
            if t.ask(x, "is_leaf"):
                t.ask(x, "grad_dtype")
        t.set_part(x, "grad", value)
        t.gradients[id(x)] = x
    elif name in ("grad", "real", "imag"):
        t.operate(setattr, x, name, value)
    elif name == "data":
        t.operate(t.recorder.become, x, value)
        if type(x) is not TracedTensor:
            t.effect(setattr, x, name, t.operate(TensorBase.detach, value))
    else:
        t.refuse(f"setting Tensor.{name}", _category(name))


TENSOR_SLOTS.update(read=_read_attribute, write=_write_attribute)
