"""The tracer for programs that use torch: how tensors are guarded, and rules for torch's C callables.

An operator needs no rule of its own, because the recorder sees what it dispatches. Rules are for what it does not see.
"""

import os
from typing import Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.memory import Cell, Memory, Unsupported, window
from drypoint.capture.python import builtin_rules, container_rules, kinds, protocols
from drypoint.capture.python.sources import Source
from drypoint.capture.python.tracer import FAMILIES, PURE_CODE, Rule, Tracer, rule
from drypoint.capture.recorder import Recorder
from drypoint.capture.torch_calls import tensors_in
from drypoint.capture.torch_internals import TensorBase
from drypoint.ir.graph import Graph

# Attributes that follow from what is guarded of the inputs, or that dispatch a view.
_METADATA = frozenset(
    """shape dtype device layout ndim nbytes itemsize requires_grad is_cpu is_cuda is_xpu is_mps is_xla is_mtia is_ipu
    is_maia is_meta is_vulkan is_sparse is_sparse_csr is_mkldnn is_quantized is_nested T H mT mH real imag""".split()
)
# Callables that reach a tensor's memory, its identity or autograd without dispatching an operator.
_UNSEEN = frozenset(
    """numpy data_ptr const_data_ptr untyped_storage apply_ map_ map2_ set_ set_data as_subclass is_set_to is_pinned
    requires_grad_ retain_grad detach_ from_numpy frombuffer from_file _from_blob _make_subclass _make_wrapper_subclass
    _dtensor__new__ _fix_weakref _view_func _view_func_unsafe _rev_view_func_unsafe _use_count _is_view""".split()
)
# Callables that read, without dispatching, the tensors that they find in lists.
_READ_LISTS = frozenset("tensor as_tensor asarray new new_tensor __new__ __getitem__ __setitem__".split())
# Callables that read their integer tensors without dispatching.
_READ_INTEGERS = frozenset(
    "tensor_split _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu ctc_loss".split()
)
_ABSOLUTE = frozenset("storage_offset as_strided as_strided_ as_strided_copy as_strided_scatter".split())


class TorchTracer(Tracer):
    trusted = (*Tracer.trusted, torch_internals.REGISTRY_FOLDER)
    library = os.path.dirname(torch.__file__) + os.sep

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.memory = graph, Memory()
        self.recorder = Recorder(self, self.memory)
        self.inputs: list[tuple[Cell, Source, int]] = []  # in the graph's order, each with its version on entry
        self.buffers: set[int] = set()

    def close(self) -> None:
        self.memory.release()
        super().close()

    def unwatched(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__self__", None) is self.recorder:
            return super().unwatched(function, *args, **kwargs)
        listening, self.recorder.listening = self.recorder.listening, False
        try:
            return super().unwatched(function, *args, **kwargs)
        finally:
            self.recorder.listening = listening

    def carefully(self, step: Any, *args: Any) -> Any:
        """Run a step of the recorder's that may find the call unsupported."""
        return self.unwatched(lambda: self.recorder.attempt(step, *args))

    def meet(self, value: Any, source: Source) -> None:
        if issubclass(type(value), TensorBase):
            self.carefully(self._add_input, value, source)
        elif issubclass(type(value), torch.nn.Module):
            self.buffers.update(map(id, torch_internals.module_buffers(value).values()))
        super().meet(value, source)

    def _add_input(self, tensor: torch.Tensor, source: Source) -> None:
        cls = type(tensor)
        plain = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if cls is not torch.Tensor and not (plain and cls.__torch_function__ is torch_internals.NO_TORCH_FUNCTION):
            raise Unsupported(f"the tensor subclass {cls.__name__}")
        if torch.nn.parameter.is_lazy(tensor):
            raise Unsupported("a lazy module's uninitialised parameter")
        self.guard("{0}.is_cpu is {1}", source, tensor.is_cpu)
        self.guard("{0}.dtype is {1}", source, tensor.dtype)
        try:
            seen = window(tensor)
        except Unsupported:
            self.guard(
                "({0}.layout, {0}.is_conj(), {0}.is_neg()) == {1}",
                source,
                (tensor.layout, tensor.is_conj(), tensor.is_neg()),
            )
            raise
        self.guard("{0}.shape == {1}", source, seen.shape)
        self.guard("{0}.stride() == {1}", source, seen.strides)
        self.guard("{0}.requires_grad is {1}", source, tensor.requires_grad)
        self.guard("not ({0}.is_neg() or {0}.is_conj())" if tensor.is_complex() else "not {0}.is_neg()", source)
        value = self.graph.add_input(str(source), seen.type, seen.strides)
        self.inputs.append((self.memory.add(tensor, value, outside=True), source, torch_internals.version(tensor)))

    def read_slot(self, instance: Any, descriptor: Any, name: str) -> Any:
        if getattr(descriptor, "__objclass__", None) is not TensorBase:
            return super().read_slot(instance, descriptor, name)
        if name == "data":
            data = self.unwatched(descriptor.__get__, instance)
            self.carefully(lambda: self.memory.alias(data, self.memory.cell(instance), None))
            return data
        if name in ("grad", "is_leaf", "grad_fn") and id(instance) in self.known:
            return self.unwatched(self.slot, instance, descriptor, name)
        if name not in _METADATA:
            self.refuse(f"Tensor.{name}")
        return descriptor.__get__(instance)

    def write_slot(self, owner: Any, name: str) -> None:
        if issubclass(type(owner), TensorBase):
            self.refuse(f"setting Tensor.{name}")
        super().write_slot(owner, name)

    def formatted(self, value: Any) -> Any:
        if issubclass(type(value), TensorBase):
            self.refuse("formatting a tensor")
        return super().formatted(value)

    def fix_contents(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self.carefully(lambda tensor=tensor: self.recorder.expect(tensor, self.memory.read(tensor), None))

    def fix_on_input(self, tensor: torch.Tensor, method: str) -> None:
        """Guard what `method` gives for the input, if any, that `tensor` is a view of."""
        cell = self.carefully(self.memory.cell, tensor)
        if cell and cell.outside is not None and self.first(cell.outside, method):
            self.guard(f"{{0}}.{method}() == {{1}}", self.known[id(cell.outside)], getattr(cell.outside, method)())


def _operator(t: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, arguments = getattr(function, "__name__", ""), (*args, *kwargs.values())
    t.inspected(arguments, identity=False)
    if name in _UNSEEN or kwargs.get("requires_grad"):
        t.refuse(f"Tensor.{name}" if name in _UNSEEN else "making a tensor that requires gradients")
    elif name == "tolist":
        t.fix_contents([args[0]])
        return t.unwatched(function, *args, **kwargs)
    elif name in _READ_LISTS or isinstance(function, type):
        indexing = name in ("__getitem__", "__setitem__") and type(args[1]) is tuple
        parts = (*args[1], *args[2:]) if indexing else arguments
        t.fix_contents(tensors_in([part for part in parts if isinstance(part, list | tuple)]))
    elif name in _READ_INTEGERS:
        t.fix_contents([x for x in tensors_in(arguments[1:]) if not x.is_floating_point() and x.dim() == 1])
    elif name in _ABSOLUTE or name == "is_inference":
        t.fix_on_input(tensors_in(arguments)[0], "storage_offset" if name in _ABSOLUTE else name)
    return function(*args, **kwargs)


@rule(torch_internals.OpOverload.__call__, torch_internals.OpOverloadPacket.__call__)
def _registered_operator(t: Any, call: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    namespace, name, *_ = t.unwatched(str, op).split(".")
    if namespace not in ("aten", "profiler"):
        t.refuse(f"the custom operator {namespace}.{name}")

    def run(*args: Any, **kwargs: Any) -> Any:
        return Tracer.unwatched(t, op, *args, **kwargs)

    run.__name__ = name
    return _operator(t, run, *args, **kwargs)


_OPERATORS = {
    id(getattr(space, name)) for space in torch_internals.OPERATOR_NAMESPACES for name in dir(space) if name[:2] != "__"
}


def _torch_callable(function: Any) -> Rule | None:
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if id(function) in _OPERATORS or owner is TensorBase or type(function) is type(torch.FloatTensor):
        return _operator
    if any(function == harmless for harmless in torch_internals.HARMLESS):
        return builtin_rules.stores
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if (module == "torch" or module.startswith("torch._C")) and name.startswith(torch_internals.QUERY_PREFIXES):
        return builtin_rules.asks
    return None


FAMILIES.append(_torch_callable)
PURE_CODE.add(id(torch.Tensor.__hash__.__code__))
kinds.SCALARS.update((torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo))
kinds.PINNED.update((torch_internals.OpOverload, torch_internals.OpOverloadPacket))
protocols.TRANSPARENT.add(TensorBase)
container_rules.declare_tuple(torch.Size)
rule(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)(builtin_rules.stores)
rule(torch.is_autocast_enabled, type(torch.FloatTensor).__instancecheck__)(builtin_rules.stores)
rule(torch.Tensor)(_operator)
