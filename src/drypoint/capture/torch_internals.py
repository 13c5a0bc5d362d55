"""Every private name of torch's that Drypoint uses."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import _library
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_C: Any = torch._C
_ops: Any = torch._ops

TensorBase, OpOverload, OpOverloadPacket = _C.TensorBase, _ops.OpOverload, _ops.OpOverloadPacket
OPERATOR_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)
REGISTRY_FOLDER = os.path.dirname(_library.__file__)  # the dispatcher consults this Python before it calls a mode
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
push_mode, pop_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode
bump_versions = _C._increment_version
profiler_enabled = _C._autograd._profiler_enabled
free_storage_key = torch.UntypedStorage._free_weak_ref

# C callables whose answer follows from their arguments and from `modes()`, or that change nothing lasting.
HARMLESS = (
    *(_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic, _C._log_api_usage_once),
    *(_C._set_grad_enabled, _C._InferenceMode, _C._nn._parse_to, _C._is_torch_function_mode_enabled, _C._infer_size),
    *(_C._get_tracing_state, _C._is_tracing, _C._len_torch_dispatch_stack, _C._is_any_autocast_enabled),
    *(_C._are_functorch_transforms_active, _C._functorch.is_batchedtensor),
    *(getattr(_C._InferenceMode, name) for name in ("__enter__", "__exit__")),
)
QUERY_PREFIXES = ("_get_", "_is_", "_has_", "is_", "get_", "_cuda_is", "_cuda_getDeviceCount")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch wraps the handler, and imports Dynamo to do it


def modes() -> tuple[Any, ...]:
    """The settings of this thread that decide what a tensor op does. The last: whether something intercepts ops."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        bool(
            _C._len_torch_function_stack()
            or _C._len_torch_dispatch_stack()
            or _C._is_tracing()
            or _C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        ),
    )


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def hold_storage_key(tensor: torch.Tensor) -> Any:
    """Keep `storage_key(tensor)` from being reused, without keeping the data. Give the result to `free_storage_key`."""
    return tensor.untyped_storage()._weak_ref()


def version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def operator_names() -> list[str]:
    """Those of all registered overloads, such as `aten::add.Tensor`."""
    return _C._dispatch_get_all_op_names()


def schema(op: Any) -> Any:
    return op._schema


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The kernel that runs `op` by calling other operators, if that is how eager runs it on the CPU."""
    keys, has = _C.DispatchKey, _C._dispatch_has_kernel_for_dispatch_key
    if op.namespace == "prims":
        return functools.partial(op._op_dk, keys.CompositeExplicitAutograd)
    own = (keys.CPU, keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional)
    if has(op.name(), keys.CompositeImplicitAutograd) and not any(has(op.name(), key) for key in own):
        return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return None


def decomposition(op: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def module_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module).get("_buffers", {})


@functools.cache
def openmp_parallel() -> int:
    """The address of `GOMP_parallel` in the OpenMP library that torch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(_C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0
