"""Every private name of torch's that Drypoint uses."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import operator
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

from drypoint.system import windows

_C: Any = torch._C
_ops: Any = torch._ops
_library: Any = torch._library

TensorBase, OpOverload, OpOverloadPacket = _C.TensorBase, _ops.OpOverload, _ops.OpOverloadPacket
OPERATOR_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = functools.partial(_C._pop_torch_dispatch_stack, None)
below_autograd = _C._AutoDispatchBelowAutograd
BELOW_AUTOGRAD_GUARDS = (below_autograd, _C._AutoDispatchBelowADInplaceOrView)
InferenceMode = _C._InferenceMode
set_grad_enabled = _C._set_grad_enabled
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
group_tensors = _C._group_tensors_by_device_and_dtype
_apply = vars(torch.autograd.Function)["apply"]
apply_function = getattr(_apply, "__func__", _apply)  # in C from torch 2.14 on
infer_size = _C._infer_size
make_subclass = torch.Tensor._make_subclass
check = torch._check
shape_as_tensor, encoder_layer = torch._shape_as_tensor, torch._transformer_encoder_layer_fwd
nested_from_mask, is_left_aligned = torch._nested_tensor_from_mask, torch._nested_tensor_from_mask_left_aligned
call_module = torch.nn.Module._wrapped_call_impl
ASSERT = torch.ops.aten._assert_async.msg
bump_versions = _C._increment_version
counted_version = operator.attrgetter("_version")  # an inference tensor has none
profiler_enabled = _C._autograd._profiler_enabled

_ATTENTIONS = ("cudnn", "flash", "mem_efficient", "math", "overrideable")
_CUDNN_FLAGS = ("enabled", "benchmark", "deterministic", "allow_tf32", "depthwise_kernel")

HAS_OVERRIDE = (_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic)
# C callables whose answer follows from their arguments and from `modes()`, or that change nothing lasting.
HARMLESS = (
    *(*HAS_OVERRIDE, _C._log_api_usage_once),
    *(_C._is_torch_function_mode_enabled, _C._get_tracing_state, _C._is_tracing, _C._len_torch_dispatch_stack),
    *(_C._functorch.is_batchedtensor, _C._is_any_autocast_enabled),
)
# The getters and setters of what `cudnn.flags`, `mkldnn.flags` and `sdpa_kernel` change.
BACKEND_SETTINGS = [
    (getattr(_C, getter), getattr(_C, setter))
    for getter, setter in (
        ("_get_fp32_precision_getter", "_set_fp32_precision_setter"),
        *((f"_get_{name}", f"_set_{name}") for name in ("mkldnn_enabled", "mkldnn_deterministic", "onednn_allow_tf32")),
        *((f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTIONS),
        *((f"_get_cudnn_{name}", f"_set_cudnn_{name}") for name in _CUDNN_FLAGS),
    )
    if hasattr(_C, getter) and hasattr(_C, setter)
]
SDPBackend = _C._SDPBackend
ATTENTION_SWITCHES = [getattr(_C, f"_get_{name}_sdp_enabled") for name in _ATTENTIONS]
uses_mkldnn = _C._get_mkldnn_enabled
always_warns = _C._get_warnAlways
is_deterministic = _C._get_deterministic_algorithms
only_warns_of_nondeterminism = _C._get_deterministic_algorithms_warn_only
fills_new_memory = _C._get_deterministic_fill_uninitialized_memory
# Python of torch's that only steers its own compiler or profiler, by module and name.
ANNOTATIONS = (
    ("torch.autograd.profiler", "record_function.__enter__"),
    ("torch.autograd.profiler", "record_function.__exit__"),
    ("torch._dynamo.decorators", "mark_static_address"),
    ("torch._dynamo.decorators", "DynamoConfigPatchProxy.__enter__"),
    ("torch._dynamo.decorators", "DynamoConfigPatchProxy.__exit__"),
    ("torch._dynamo.mutation_guard", "GenerationTracker.tag"),
)
# What every function of `torch.masked` starts with, and the functions of its module that do the work.
MASKING, MASKING_STEPS = ("torch.masked._ops", "_combine_input_and_mask"), ("_input_mask", "_reduction_identity")
HIDDEN_FROM_DYNAMO = ("torch._compile", "_disable_dynamo.<locals>.inner")
DISABLING_WRAPPER = ("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn")
DISABLED_BECAUSE = "_torchdynamo_disable_msg"  # an attribute of that wrapper
CALL_OF_GRAPH_MODULE = ("torch.fx.graph_module", "_WrappedCall.__call__")
HIGHER_ORDER = {  # the Python that calls each operator which takes a subgraph
    "set_grad_enabled": ("torch._higher_order_ops.wrap", "WrapWithSetGradEnabled.__call__"),
    "autocast": ("torch._higher_order_ops.wrap", "WrapWithAutocast.__call__"),
    "cond": ("torch._higher_order_ops.cond", "CondOp.__call__"),
    "scan": ("torch._higher_order_ops.scan", "scan"),
    "while_loop": ("torch._higher_order_ops.while_loop", "WhileLoopOp.__call__"),
}
REGISTRIES = ("_parameters", "_buffers", "_modules")  # where a module looks for an attribute, in order
DISABLED = "_torchdynamo_disable"  # the attribute that `torch.compiler.disable` gives a function
CALL_WRAPPERS = ("torch.nn.modules.module", "torch.utils._contextlib", "torch.amp.autocast_mode")
QUERY_PREFIXES = ("_get_", "_is_", "_has_", "is_", "get_", "_cuda_is", "_cuda_getDeviceCount", "_accelerator_getAcc")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch wraps the handler, and imports Dynamo to do it


class Modes(NamedTuple):
    """The settings of a thread that decide what a tensor op does."""

    grad: bool
    inference: bool
    default_dtype: torch.dtype
    autocast: torch.dtype | None
    intercepted: bool
    hooked: bool  # whether saved-tensor hooks are set, as a checkpoint sets them
    keeps_subnormals: bool  # constants that were worked out under `set_flush_denormal` hold only there


_SUBNORMAL = struct.unpack("d", struct.pack("q", 1))[0]  # it is false where subnormal numbers are flushed


def modes() -> Modes:
    return Modes(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        is_intercepted(),
        bool(saving_hooks()),
        bool(_SUBNORMAL),
    )


def is_intercepted() -> bool:
    """Whether a mode, a tracer or a transform must see each op of this thread."""
    return _is_watched() or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def only_transforms_intercept() -> bool:
    """Whether nothing must see each op of this thread but, perhaps, the transforms of `torch.func`."""
    return not _is_watched() and (forward_ad._current_level < 0 or _transforms.JVP_NESTING > 0)


def _is_watched() -> bool:
    return bool(
        _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or torch.is_anomaly_enabled()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # the user's own CUDA graph
    )


def wants_plain_numbers(error: Exception) -> bool:
    """Whether an operator raised `error` because it takes no symbolic sizes. torch has no class for that."""
    return any(word in str(error) for word in ("symbolic", "SymInt", "SymFloat", "SymBool", "SymNode"))


def mode_queries() -> list[tuple[Any, ...]]:
    """C functions with their arguments. While each gives the very object that it gives now, `modes()` is as now.

    Saved-tensor hooks are left out. So is a CUDA capture, since it does not see what is done on the CPU.
    """
    return [
        *((query,) for query in (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)),
        (torch.is_autocast_enabled, "cpu") if is_any_autocast_on() else (is_any_autocast_on,),  # which is quicker
        *[(torch.get_autocast_dtype, "cpu")] * torch.is_autocast_enabled("cpu"),
        *((query,) for query in (_C._len_torch_function_stack, _C._len_torch_dispatch_stack, _C._is_tracing)),
        (_C._are_functorch_transforms_active,),
        (torch.is_anomaly_enabled,),
        (operator.truth, _SUBNORMAL),
        (vars(forward_ad).get, "_current_level"),
    ]


def without_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _C._len_torch_dispatch_stack():
        return function(*args, **kwargs)
    mode = pop_mode()
    try:
        return function(*args, **kwargs)
    finally:
        push_mode(mode)


@contextlib.contextmanager
def without_default_device() -> Iterator[None]:
    """Undo `with torch.device(...)` for a while."""
    modes = []
    while (count := _C._len_torch_function_stack()) and hasattr(_C._get_function_stack_at(count - 1), "device"):
        modes.append(_C._pop_torch_function_stack())
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


is_any_autocast_on = _C._is_any_autocast_enabled


def without_autocast() -> Any:
    return _C._DisableAutocast()


def outside_inference_mode() -> Any:
    """It also turns gradients on."""
    return _C._InferenceMode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def plainly(function: Callable[..., Any], *args: Any) -> Any:
    with torch.no_grad(), without_autocast():
        return function(*args)


def make_wrapper(cls: type, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor with no memory."""
    tensor = make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device, storage_size=0)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    with _C._DisableTorchDispatch():
        TensorBase.data.__set__(tensor, other)


def sibling(op: Any, name: str) -> Any:
    """The same overload of the operator `name`, or None."""
    packet = getattr(torch.ops.aten, name, None)
    return getattr(packet, op._overloadname, None) or getattr(packet, "int", None)


def has_marks(tensor: torch.Tensor) -> bool:
    return any(name.startswith("_dynamo_") for name in vars(tensor))


def marked_dynamic(tensor: torch.Tensor, axis: int) -> bool | None:
    """What torch's `mark_dynamic`, `maybe_mark_dynamic` or `mark_static` has said of an axis."""
    marks = vars(tensor)
    if axis in marks.get("_dynamo_static_indices", ()):
        return False
    return any(axis in marks.get(f"_dynamo_{kind}_indices", ()) for kind in ("dynamic", "weak_dynamic")) or None


def run_backward(outputs: Any, tangents: Any, inputs: Any) -> tuple[Any, ...]:
    """As `autograd.grad`, keeping the graph, and without the checks that import SymPy."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(tuple(outputs), tuple(tangents), True, False, tuple(inputs), True, False)


def with_history(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A copy that prints with `name` as its `grad_fn`."""
    function: Any = type(name, (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
    function._backward_cls.__name__ = name
    with torch.enable_grad():
        return function.apply(tensor.detach().requires_grad_())


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad)


def base_of(tensor: Any) -> Any:
    """The tensor that autograd takes it to be a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_own_context(function: Any) -> bool:
    """Whether an autograd Function's `forward` takes no `ctx`."""
    return torch.autograd.function._is_setup_context_defined(function.setup_context)


def version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def versions(tensors: Any) -> list[int]:
    try:
        return [*map(counted_version, tensors)]
    except RuntimeError:
        return [*map(version, tensors)]


def bare_apply(function: Any) -> Any:
    """The `apply` of an autograd Function, without the Python that serves function transforms."""
    return super(torch.autograd.Function, function).apply


identity = operator.attrgetter("_cdata")  # the address of the C++ object behind a generator or a tensor


def set_version(tensor: torch.Tensor, number: int) -> None:
    if version(tensor) != number:
        _C._autograd._unsafe_set_version_counter((tensor,), (number,))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def operator_names() -> list[str]:
    """Those of all registered overloads, such as `aten::add.Tensor`."""
    return _C._dispatch_get_all_op_names()


def schema(op: Any) -> Any:
    return op._schema


def bound_in_cpp(op: Any) -> Callable[..., Any]:
    """What a call of one of torch's own operators comes down to, with no Python in between."""
    return op._op


def has_autocast_kernel(op: Any) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), _C.DispatchKey.AutocastCPU)


def is_dispatched(op: Any) -> bool:
    """Whether torch's dispatcher knows `op`. Some operators belong to TorchScript alone."""
    return _C._dispatch_has_kernel(op.name())


def scripted_operator(node: Any) -> Any:
    """The operator that a node of a TorchScript graph calls, or None."""
    if node.schema() == "(no schema)":
        return None
    space, _, name = node.kind().partition("::")
    return getattr(getattr(getattr(torch.ops, space), name), _C.parse_schema(node.schema()).overload_name or "default")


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


OWN_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in OWN_HOOKS)
MODULE_GLOBALS = vars(torch.nn.modules.module)
# With these attributes, and no hooks, a call of a module is one of its `forward`, unless torch was patched earlier on.
MODULE_CALLING = {"_call_impl": torch.nn.Module._call_impl, "_compiled_call_impl": None}
CALLS_AS_USUAL = all(
    getattr(f, "__globals__", None) is MODULE_GLOBALS for f in (call_module, torch.nn.Module._call_impl)
)


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """Its own parameters and buffers, and the names of the buffers that are not persistent."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def overload_of(definition: Any) -> Any:
    """The operator that `torch.library.custom_op` has defined."""
    return definition._opoverload


def has_shape_rule(op: Any) -> bool:
    """Whether an operator can run on the meta device."""
    if definition := _library.custom_ops.OPDEFS.get(op._name):
        return definition._abstract_fn is not None or not op._schema.returns
    return _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "Meta")


def module_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__").get("_buffers", {})


@functools.cache
def openmp_parallel() -> int:
    """The address of `GOMP_parallel` in the OpenMP library that torch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(_C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


# C++ functions, by the names that the linker knows: `THPVariable_Wrap` and `TensorImpl::requires_grad`.
if sys.platform == "win32":
    WRAP_SYMBOL = "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z"
    REQUIRES_GRAD_SYMBOL = "?requires_grad@TensorImpl@c10@@QEBA_NXZ"
else:
    WRAP_SYMBOL = "_Z16THPVariable_WrapRKN2at10TensorBaseE"
    REQUIRES_GRAD_SYMBOL = "_ZNK3c1010TensorImpl13requires_gradEv"


def native_libraries() -> list[ctypes.CDLL]:
    """Those in which to look for torch's functions, the one with its C interface first. On Linux, one finds all."""
    if sys.platform == "win32":
        return windows.loaded("torch_cpu.dll", "torch_python.dll", "c10.dll")
    return [ctypes.CDLL(_C.__file__)]


def dispatch_keys(tensor: torch.Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


def tensor_offsets() -> tuple[int, int, list[int]]:
    """Where a tensor keeps its C++ object, where that keeps its dispatch keys, and the keys of ordinary CPU tensors.

    The places are found by looking, and it is a `LookupError` if they are not.
    """

    def place(addresses: list[int], values: list[int], size: int) -> int:
        for offset in range(0, size, 8):
            if [ctypes.c_uint64.from_address(address + offset).value for address in addresses] == values:
                return offset
        raise LookupError("this version of torch lays a tensor out in another way")

    samples = []
    for inference, device in ((False, "cpu"), (True, "cpu"), (False, "meta")):
        with torch.inference_mode(inference):
            samples.append(torch.empty(1, device=device))
    objects, keys = [tensor._cdata for tensor in samples], [*map(dispatch_keys, samples)]
    largest = 26 * 8  # that torch lets the C++ object be
    return place([*map(id, samples)], objects, TensorBase.__basicsize__), place(objects, keys, largest), keys[:2]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """No mode of the user's sees the ops in this block."""
    with _C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


# Custom operators and opaque types

CustomOpDef = _library.custom_ops.CustomOpDef
OVERLOAD, FAKE, FORMULA = "_opoverload", "_abstract_fn", ("_backward_fn", "_setup_context_fn")  # its attributes
PYTHON_KERNELS: set[str] = torch.library._impls  # those registered from Python, each as "aten/add.Tensor/CPU"
dispatch_table = _C._dispatch_dump  # a text that lists the kernels of the operator with this name


def definition_of(op: Any) -> Any:
    """What `torch.library.custom_op` made for `op`, or None."""
    return _library.custom_ops.OPDEFS.get(op.name())


def bodies_of(definition: Any) -> list[Any]:
    """The functions that compute an operator made with `torch.library.custom_op`, in whatever wraps them."""
    return [definition._init_fn, *definition._backend_fns.values()]


def _registered_from_python(op: Any, key: str) -> bool:
    keys = (key, "") if key == "CompositeImplicitAutograd" else (key,)
    return any(f"{op.name().replace('::', '/')}/{each}" in PYTHON_KERNELS for each in keys)


def overloads_of(op: Any) -> list[Any]:
    """Those of a packet, or the overload itself."""
    return [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]


def python_backend(op: Any) -> Callable[..., Any] | None:
    """A C function that enters the operator's kernel for the CPU, if `Library.impl` has given it one."""
    for key in ("CPU", "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"):
        if _registered_from_python(op, key):
            return functools.partial(op._op_dk, getattr(_C.DispatchKey, key))
    return None


def python_entry(op: Any) -> Callable[..., Any] | None:
    """The C function that calls an operator or a packet, if `Library.impl` gave it a composite or autograd kernel."""
    for each in filter(lambda x: definition_of(x) is None, overloads_of(op)):
        composite = _registered_from_python(each, "CompositeImplicitAutograd") and composite_kernel(each)
        if composite or _registered_from_python(each, "Autograd") or _registered_from_python(each, "AutogradCPU"):
            return op._op
    return None


def serves_dispatcher(module: str) -> bool:
    """Whether the dispatcher calls into this module of torch's for its own needs, and not because a kernel is there."""
    has_kernels = module.startswith((_library.autograd.__name__, "torch._compile", "torch._dynamo", "torch._refs"))
    return module == "torch" or (module.startswith(("torch._", _python_dispatch.__name__)) and not has_kernels)


def registered_formula(kernel: Any) -> Any:
    """If `torch.library.register_autograd` has made `kernel`, an object with the attributes in `FORMULA`. Else None."""
    if kernel.__module__ != _library.autograd.__name__:
        return None
    held = inspect.getclosurevars(kernel).nonlocals
    inner = held["Generated"].backward if "Generated" in held else held.get("orig_backward")
    return held.get("info") or (inner and registered_formula(inner))


def only_overload(op: Any) -> Any:
    """None for a packet with several."""
    if isinstance(op, OpOverload):
        return op
    return getattr(op, names[0]) if len(names := op.overloads()) == 1 else None


def with_defaults(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """All the positional arguments, and all that can only be named."""
    rest = [each for each in op._schema.arguments[len(args) :] if not each.kwarg_only]
    given = (*args, *(kwargs.get(each.name, each.default_value) for each in rest))
    return _library.utils.fill_defaults(op._schema, given, kwargs)


def fake_kernel(op: Any) -> Callable[..., Any] | None:
    found = _library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    definition = definition_of(op)
    is_missing = definition and not definition._abstract_fn and not _library.utils.can_generate_trivial_fake_impl(op)
    return None if found is None or is_missing else found.func


def has_meta_kernel(op: Any) -> bool:
    return definition_of(op) is None and _C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")


def fake_context(context: Any) -> Any:
    """Inside, `torch.library.get_ctx()` gives `context`."""
    return _library.fake_impl.set_ctx_getter(lambda: context)


@functools.cache
def allow_in_schemas(name: str) -> str:
    """Make `name` a word for any Python object in an operator's schema."""
    _C._register_opaque_type(name)
    return name


def call_body_directly(definition: Any, body: Callable[..., Any]) -> None:
    """torch would wrap it in a function that imports Dynamo, to hide it from that."""
    if None in definition._backend_fns:
        definition._backend_fns[None] = body


def opaque_types() -> Any:
    return _library.opaque_object._OPAQUE_TYPES


def opaque_kind(cls: type) -> str:
    kind = found.opaque_typ if (found := opaque_types().get(cls)) else ""
    return {"symbolic": "reference", "constant": "value"}.get(kind, kind)  # their names from torch 2.14 on


tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def is_pytree_node(cls: type) -> bool:
    return cls in _pytree.SUPPORTED_NODES


OPERATOR_OWNERS = frozenset((_ops._Ops, _ops._OpNamespace, OpOverloadPacket))  # each makes attributes at first use


# Autograd's hooks, and checkpoints

HOOKS, LATE_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"  # a tensor's attributes: None, or a dict
has_storage = _C._has_storage
# The latest pair of `saved_tensors_hooks`, or None.
saving_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)


@contextlib.contextmanager
def without_saving_hooks() -> Iterator[None]:
    pairs = []
    while pair := saving_hooks():
        pairs.append(pair)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(pairs):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


holders = TensorBase._use_count  # of a tensor's C++ object: its Python object, its views, and autograd's nodes


def node_hooks(leaf: torch.Tensor) -> list[Any]:
    """The two dicts of the hooks that Python puts on the node which accumulates the gradient of `leaf`."""
    with outside_inference_mode(), without_function_overrides():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return [after.hooks_dict_ref(), before.hooks_dict_ref()]


def checkpoint_settings() -> tuple[Any, Any]:
    """What `set_checkpoint_early_stop` and `set_checkpoint_debug_enabled` have said, or None."""
    return torch.utils.checkpoint._enable_checkpoint_early_stop, torch.utils.checkpoint._checkpoint_debug_enabled


def is_chosen(node: Any) -> bool:
    """Whether the backward pass under way is for chosen inputs only, and `node` leads to one of them."""
    if torch.autograd._is_checkpoint_valid():
        return False
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # it is the accumulator of a leaf that `autograd.grad` was asked for
        return True


def ends_recomputation(error: Exception) -> bool:
    """Whether it is how a checkpoint stops running its function again, once it has all that it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def allowed_in_graph() -> Any:
    """The ids of what `torch.compiler.allow_in_graph` has been given."""
    rules = sys.modules.get("torch._dynamo.trace_rules")
    return getattr(getattr(rules, "_allowed_callable_ids", None), "function_ids", None) or ()


# Function transforms

_transforms: Any = importlib.import_module("torch._functorch.eager_transforms")
_vmap: Any = importlib.import_module("torch._functorch.vmap")
vmap, grad_and_value = _vmap.vmap_impl, _transforms.grad_and_value_impl
vjp, jvp = _transforms._vjp_with_argnums, _transforms._jvp_with_argnums
are_transforms_active = _C._are_functorch_transforms_active
ZEROS = torch.ops.aten._efficientzerotensor.default  # what forward mode takes for a tangent that is absent

# What each transform imports at its first use.
prepare_vmap = _vmap.lazy_load_decompositions
prepare_reverse_mode = functools.partial(importlib.import_module, "torch._dynamo")


def prepare_forward_mode() -> None:
    with forward_ad.dual_level() if forward_ad._current_level < 0 else contextlib.nullcontext():
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


def is_transformed(value: Any) -> bool:
    """Whether it is the wrapper that a transform of `torch.func` has put around a tensor."""
    return type(value) is torch.Tensor and _C._functorch.is_functorch_wrapped_tensor(value)


def untransformed(value: Any) -> Any:
    """The tensor inside all such wrappers. Anything else is given back."""
    while is_transformed(value):
        value = _C._functorch.get_unwrapped(value)
    return value


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether one of its wrappers is that of `vmap`."""
    if not is_transformed(tensor):
        return False
    return _C._functorch.is_batchedtensor(tensor) or is_batched(_C._functorch.get_unwrapped(tensor))


def without_transforms(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _C._functorch.peek_interpreter_stack() is None:
        return function(*args, **kwargs)
    layer = _C._functorch.pop_dynamic_layer_stack()
    try:
        return without_transforms(function, *args, **kwargs)
    finally:
        _C._functorch.push_dynamic_layer_stack(layer)


# One transform at a time. Its wrappers have its level, which entering it gives. None stands for an absent tensor.

entering_vmap, entering_grad = _vmap.vmap_increment_nesting, _transforms.grad_increment_nesting
level_of = _C._functorch.maybe_get_level
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction  # it belongs to the innermost transform alone
single_level_functions = importlib.import_module("torch._functorch.utils").enable_single_level_autograd_function
_layers: Any = importlib.import_module("torch._functorch.pyfunctorch")


transforms_set_aside = _layers.temporarily_clear_interpreter_stack  # it gives what the next one takes
transforms_put_back = _layers.temporarily_restore_interpreter_stack


def active_transforms() -> list[str]:
    """Their kinds, such as "Vmap" and "Grad", from the outermost on."""
    return [layer.key().name for layer in _C._functorch.get_interpreter_stack() or ()]


def innermost_transform() -> Any:
    """An object with its `key()` and `level()`, and a context `lower()` that sets it aside. None if there is none."""
    layer = _C._functorch.peek_interpreter_stack()
    return layer and _layers.coerce_cinterpreter(layer)


@contextlib.contextmanager
def entering_jvp() -> Iterator[int]:
    duals = forward_ad.dual_level() if forward_ad._current_level < 0 else contextlib.nullcontext()
    with _transforms.jvp_increment_nesting() as level, forward_ad._set_fwd_grad_enabled(True), duals:
        yield level


def alive(tensor: torch.Tensor) -> torch.Tensor:
    """Without the outer wrappers whose transforms have ended."""
    while (inner := _C._functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def with_batch(tensor: Any, axis: int | None, level: int) -> Any:
    return tensor if axis is None else _C._functorch._add_batch_dim(tensor, axis, level)


def without_batches(tensors: Sequence[Any], level: int) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
    """The tensors inside those of a `vmap`, and the axis of its batch in each, or None."""
    pairs = [(None, None) if x is None else _C._functorch._unwrap_batched(x, level) for x in tensors]
    return tuple([x for x, _ in pairs]), tuple([axis for _, axis in pairs])


def with_gradient(tensor: Any, level: int, needs_gradient: bool) -> Any:
    """In a wrapper of a `grad` transform."""
    wrapper = None if tensor is None else _C._functorch._wrap_for_grad(tensor, level)
    return _transforms._create_differentiable(wrapper) if needs_gradient else wrapper


def with_tangent(tensor: Any, tangent: Any, level: int) -> Any:
    """In a wrapper of a `jvp` transform."""
    wrapper = with_gradient(tensor, level, False)
    return wrapper if tangent is None else forward_ad.make_dual(wrapper, with_gradient(tangent, level, False))


def unwrapped_at(tensors: Sequence[Any], level: int) -> tuple[Any, ...]:
    """The tensors inside those of a `grad` or a `jvp` transform."""
    return tuple([None if x is None else _C._functorch._unwrap_for_grad(x, level) for x in tensors])


# Tensor subclasses

int_mm = torch._int_mm
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
return_and_correct_aliasing = _python_dispatch.return_and_correct_aliasing
without_function_overrides = _C.DisableTorchFunctionSubclass
OVERRIDES_OFF = (_C.DisableTorchFunctionSubclass, _C.DisableTorchFunction)


def returns_alias(op: Any) -> bool:
    return any(result.alias_info for result in op._schema.returns)


ITEM = torch.ops.aten._local_scalar_dense.default
# Static addresses, and collectives

STATIC_MARK = "_dynamo_static_input_type"  # the attribute that `mark_static_address` sets: "guarded" or "unguarded"


def static_mark(tensor: torch.Tensor) -> str | None:
    return vars(tensor).get(STATIC_MARK)


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def finished_work(result: Any) -> Any:
    """What a collective operator gives beside its tensors, once it is over."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()
