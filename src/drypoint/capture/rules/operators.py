"""Rules for torch's C callables.

An operator needs no rule of its own, because the recorder sees what it dispatches. Rules are for what it does not see.
"""

import functools
import math
import operator
import os
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.autograd.rnn import recurrent_layers
from drypoint.capture.loops import slices
from drypoint.capture.loops.clipped import in_slice
from drypoint.capture.rules import custom_operators, packed_weights
from drypoint.capture.rules.symbolic_shapes import STAND_INS
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors import size_one_views, switches
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.host.nested import flatten, mapped, tensors_in
from drypoint.lowering.composites import require
from drypoint.lowering.registry import declare, support
from drypoint.lowering.rnn import CELLS
from drypoint.pytrace import kinds, protocols
from drypoint.pytrace.rules import builtins, containers
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.tracer import DISABLING, FAMILIES, NAMED, PURE_CODE, Rule, rule

_PACKING = frozenset(["_pack_padded_sequence", "_pad_packed_sequence"])
# For a class of arrays, the rule that makes a tensor of one.
ARRAY_MAKERS: dict[type, Rule] = {}
_LISTED = 1024  # elements up to which `tolist` gives run-time numbers


def operator_rule(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _named_operator(t, getattr(function, "__name__", ""), function, args, kwargs)


def _named_operator(t: TorchTracer, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and type(args[0]) is TracedTensor and name.endswith("_") and not name.endswith("__"):
        t.unwatched(size_one_views.note_identity_asked, args[0].state.storage)  # it may change only the shape
    known = support(name)
    reads_lists = known.reads_lists or isinstance(function, type)
    if reads_lists or name == "from_numpy":
        for data in (*args, *kwargs.values()):
            if type(data) in ARRAY_MAKERS:
                return ARRAY_MAKERS[type(data)](t, function, data, args, kwargs)
    if known.whole:  # its C++ may choose other operators before any is dispatched
        t.unwatched(switches.consult, t, t.settings, name)
        function = functools.partial(_whole, function)
    if known.refused:
        t.refuse(f"Tensor.{name}", known.refused)
    elif name.startswith(("_foreach_", "_fused_")) and known.composite:  # their C++ takes only plain numbers
        if (result := t.operate(known.composite, *args, **kwargs)) is not NotImplemented:
            if not name.startswith("_foreach_") or type(function) is not type(torch.add):
                return result
            return args[0] if result is None else tuple(result)  # as torch's Python bindings give them
    elif known.above_autograd:
        function = functools.partial(known.above_autograd, t, name, function)
    elif reads_lists:
        function = functools.partial(_from_lists, t, function)
    return t.open_strides.operate(name, function, *args, **kwargs)


def _is_tracked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([*args, *kwargs.values()]))


def _whole(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_tracked(args, kwargs) or torch.is_autocast_enabled("cpu") or internals.are_transforms_active():
        return function(*args, **kwargs)
    with internals.below_autograd():
        return function(*args, **kwargs)


def _with_levels_checked(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A quantile does not check its levels while a dispatch mode is on."""
    if isinstance(q := args[1] if args[1:] else kwargs.get("q"), torch.Tensor):
        require(((q >= 0) & (q <= 1)).all(), "a quantile is not between 0 and 1")
    return function(*args, **kwargs)


def _without_gradients(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For stand-ins, torch differentiates this operator by another formula, whose result has other strides."""
    if not t.exports and _is_tracked(args, kwargs):
        t.refuse(f"the gradient of {name}")
    return function(*args, **kwargs)


def _for_any_sizes(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = flatten([*args, *kwargs.values()])
    symbolic = any(node_of(size) for x in operands for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    if symbolic and "out" not in kwargs and not torch.is_autocast_enabled("cpu"):
        if (result := STAND_INS[name](*args, **kwargs)) is not NotImplemented:
            return result
    return function(*args, **kwargs)


def _on_sequences(t: TorchTracer, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch's own C++ reads the lengths of packed sequences without dispatching, so it must not get them."""
    t.require_no_transform("a recurrent layer")
    ours = support(name).composite if name in _PACKING else functools.partial(recurrent_layers, t, name)
    if ours and not kwargs and (result := ours(*args)) is not NotImplemented:
        return result
    if name in _PACKING or not all(x.is_floating_point() for x in tensors_in([*args, *kwargs.values()])):
        t.refuse("this use of a packed sequence")
    return function(*args, **kwargs)


def _is_recorded(value: Any) -> bool:
    return type(internals.untransformed(value)) is TracedTensor or node_of(value) is not None


def _placeholder(part: Any) -> Any:
    if type(part) is TracedTensor:
        return torch.zeros([int(size) for size in part.shape], dtype=part.dtype)
    return part if (node := node_of(part)) is None else node.kind(0)


def _from_lists(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A tensor of the values in nested lists. The real function, given placeholders, tells its dtype and shape."""
    given = [kwargs.get("data"), *args]
    data = next((x for x in given if isinstance(x, list | tuple) and type(x) is not torch.Size), None)
    if data is None and getattr(function, "__name__", "") in ("tensor", "as_tensor", "asarray", "new_tensor"):
        data = next((x for x in given if node_of(x) or type(x) is torch.Size), None)
    if data is None or not any(map(_is_recorded, flatten(data))):
        result = function(*args, **kwargs)
        if type(result) is TracedTensor and type(internals.base_of(result)) is not TracedTensor:
            return result.detach().requires_grad_(result.requires_grad)
        return result

    t.require_no_transform("making a tensor from a list of tensors or of run-time numbers")

    def blank(x: Any) -> Any:
        return mapped(_placeholder, x) if x is data else torch.zeros(0, dtype=x.dtype) if type(x) is TracedTensor else x

    like = t.really(lambda: function(*map(blank, args), **{name: blank(x) for name, x in kwargs.items()}))
    parts = [
        x.detach().reshape(()).to(like.dtype) if type(x) is TracedTensor else torch.full((), x, dtype=like.dtype)
        for x in flatten(data)
    ]
    return torch.stack(parts).view(like.shape).detach().requires_grad_(like.requires_grad)


def _with_integers(t: TorchTracer, name: str, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`tensor_split` reads its vector of integers without dispatching."""

    def known(x: Any) -> Any:
        if type(x) is not TracedTensor or x.is_floating_point() or x.dim() > 1:
            return x
        return t.really(TensorBase.tolist, t.policy.fix_value(x.state.read()))

    return function(first, *map(known, args), **{key: known(value) for key, value in kwargs.items()})


def _from_the_start(t: TorchTracer, name: str, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An offset of a twin counts from the tensor's first element, not from the start of its storage."""
    explicit = name == "storage_offset" or "storage_offset" in kwargs or len(args) > 2 + ("scatter" in name)
    outside = x.state.storage.outside
    start = t.query(TensorBase.storage_offset, outside) if outside is not None and explicit else 0
    if start and name != "storage_offset":
        t.refuse(f"{name} with an offset, on a view from outside the call,", Category.ALIASING)
    return function(x, *args, **kwargs) + start if start else function(x, *args, **kwargs)


declare(" ".join(STAND_INS), above_autograd=_for_any_sizes)
declare(" ".join([*_PACKING, *CELLS]), above_autograd=_on_sequences)
declare("tensor_split", above_autograd=_with_integers)
declare("quantile nanquantile", above_autograd=_with_levels_checked)
declare("ormqr", above_autograd=_without_gradients)
declare("storage_offset as_strided as_strided_ as_strided_copy as_strided_scatter", above_autograd=_from_the_start)
declare("tensor as_tensor asarray new new_tensor __new__", reads_lists=True)
declare("numpy from_numpy", refused=Category.NUMPY)
declare("data_ptr const_data_ptr untyped_storage apply_ map_ map2_ set_ set_data", refused=Category.RAW_MEMORY)
declare("as_subclass _make_wrapper_subclass", refused=Category.TENSOR_SUBCLASS)
declare("_view_func _view_func_unsafe _rev_view_func_unsafe _is_view", refused=Category.ALIASING)
declare("is_set_to is_pinned is_conj is_neg _is_zerotensor _use_count _fix_weakref", refused=Category.UNSUPPORTED)
declare("frombuffer from_file _from_blob _dtensor__new__", refused=Category.UNSUPPORTED)


@rule(TensorBase.__getitem__, TensorBase.__setitem__)
def _subscript(t: TorchTracer, function: Any, x: Any, index: Any, *value: Any) -> Any:
    """torch would ask for the value of an integer tensor, and read the items of a list, without dispatching."""

    def one(part: Any) -> Any:
        if type(part) is slice:
            return slice(*map(one, (part.start, part.stop, part.step)))
        if type(part) is TracedTensor and part.dim() == 0 and part.dtype in (torch.int64, torch.int32):
            return t.number_in(part)
        if isinstance(part, list | tuple) and any(map(_is_recorded, flatten(part))):
            return _from_lists(t, torch.tensor, part)
        return part

    def run(x: Any, index: Any, *value: Any) -> Any:
        if type(index) is list and any(isinstance(part, TracedTensor | list | tuple | slice | None) for part in index):
            index = tuple(index) if len(index) < 32 else index  # as torch takes it
        numbers = [torch.full((), number, dtype=x.dtype) if node_of(number) else number for number in value]
        parts = [one(part) for part in (index if isinstance(index, tuple) else [index])]
        if any(type(part) is torch.SymInt or slices.has_computed_bound(t, part) for part in parts):
            x, index = _selected(t, x, parts)
            if not (index or numbers):
                return x
        else:
            index = tuple(parts) if isinstance(index, tuple) else parts[0]
        return function(x, index, *[slices.fitted(t, source, x, index) for source in numbers])

    def from_array(part: Any) -> Any:  # so that its contents may change from call to call
        listed = type(part) in ARRAY_MAKERS and id(part) in t.known and t.field(part, "ndim")
        return t.call(torch.from_numpy, part) if listed and t.field(part, "dtype") == "int64" else part

    parts = [in_slice(from_array(part)) for part in (index if type(index) is tuple else [index])]
    index = tuple(parts) if type(index) is tuple else parts[0]
    return t.open_strides.operate(function.__name__, run, x, index, *value)


def _selected(t: TorchTracer, x: TracedTensor, parts: list[Any]) -> tuple[Any, tuple[Any, ...]]:
    """`x` at those indices that are run-time integers or slices between such, and the other indices."""

    def axes(part: Any) -> int:
        if isinstance(part, list | tuple):
            part = torch.tensor(part)
        if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
            return part.dim()
        return int(not (part is None or part is ... or type(part) is bool))

    axis, spare, rest = 0, x.dim() - sum(map(axes, parts)), []
    for part in parts:
        if type(part) is torch.SymInt:
            if t.turn and part.node.size is None and part.node.value and axis < x.dim():
                part = t.numbers.of_size(t.turn.index(part.node.value, x.state.view.shape[axis]))
            x = x.select(axis, part)  # type: ignore[assignment]
        elif slices.has_computed_bound(t, part) and axis < x.dim():
            x = slices.sliced(t, x, axis, part)
            axis += 1
            rest.append(slice(None))
        else:
            axis += spare if part is ... else axes(part)
            rest.append(part)
    return x, tuple(rest)


@rule(TensorBase.__bool__, TensorBase.is_nonzero, torch.is_nonzero)
def _truth(t: TorchTracer, _: Any, x: Any) -> bool:
    return t.operate(lambda x: t.number_in(x if x.dtype is torch.bool else x != 0), x)


rule(TensorBase.item)(lambda t, _, x: t.operate(t.number_in, x))
rule(TensorBase.__float__)(lambda t, _, x: t.call(float, t.operate(t.number_in, x)))
rule(TensorBase.__int__)(lambda t, _, x: t.call(int, t.operate(t.number_in, x)))


@rule(TensorBase.__index__)
def _index(t: TorchTracer, _: Any, x: Any) -> Any:
    if t.class_of(number := t.operate(t.number_in, x)) is float:
        raise TypeError("only an integer tensor can be an index")
    return t.call(int, number)


@rule(TensorBase.tolist)
def _to_list(t: TorchTracer, function: Any, x: Any) -> Any:
    def listed(x: Any) -> Any:
        value = x.state.read()
        if math.prod(map(int, x.shape)) > _LISTED or x.dtype is torch.bool or t.evaluator.is_constant(value):
            return t.really(function, t.policy.fix_value(value))
        return [listed(row) for row in x.unbind()] if x.dim() else t.number_in(x)

    return t.operate(lambda x: listed(x.detach()), x)


@rule(TensorBase.is_inference, torch.is_inference)
def _is_inference(t: TorchTracer, _: Any, x: Any) -> bool:
    storage = t.lifted(x).state.storage
    return storage.inference if storage.outside is None else t.query(TensorBase.is_inference, storage.outside)


@rule(internals.make_subclass)
def _make_subclass(t: TorchTracer, _: Any, cls: type, data: Any, require_grad: bool = False) -> Any:
    if cls is not torch.nn.Parameter and cls is not torch.Tensor:
        t.refuse(f"making a {cls.__name__}")
    made = t.operate(lambda data: data.data.requires_grad_(require_grad), data)
    made.state.cls = cls
    return made


@rule(internals.OpOverload.__call__, internals.OpOverloadPacket.__call__)
def _registered_operator(t: TorchTracer, _: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    namespace, name, *_ = t.unwatched(str, op).split(".")
    if (namespace, name) == ("quantized", "linear_dynamic") and len(args) > 1:
        if (result := packed_weights.linear_dynamic(t, *args, **kwargs)) is not MISSING:
            return result
    if namespace != "aten":
        t.require_no_transform("a custom operator")
        return custom_operators.call_operator(t, op, args, kwargs)
    return _named_operator(t, name, op, args, kwargs)


@rule(internals.call_module)
def _call_module(t: TorchTracer, function: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return t.call_module(module, t.twin(function), args, kwargs)


@rule(torch.nn.Module.__getattr__)
def _registered(t: TorchTracer, function: Any, module: Any, name: str) -> Any:
    """A short cut for the most frequent call of all."""
    names = t.namespace(module)
    for registry in internals.REGISTRIES:
        if type(table := t.item(names, registry)) is not dict:
            break
        if (found := t.item(table, name)) is not MISSING:
            return found
    return t.twin(function)(module, name)


@rule(internals.check)
def _check(t: TorchTracer, _: Any, condition: Any, message: Any = None) -> None:
    if not t.truth(condition):
        t.policy.failed(RuntimeError("a condition given to torch._check is false"), [])


@rule(torch.Size.numel)
def _elements(t: TorchTracer, _: Any, shape: Any) -> Any:
    return t.call(math.prod, shape)


_OPERATORS = {
    id(getattr(space, name)) for space in internals.OPERATOR_NAMESPACES for name in dir(space) if name[:2] != "__"
}


def _harmless(t: TorchTracer, function: Any, /, *args: Any) -> Any:
    return t.really(function, *args)


def _torch_callable(function: Any) -> Rule | None:
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if id(function) in _OPERATORS or owner is TensorBase or type(function) is type(torch.FloatTensor):
        return operator_rule
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if (module == "torch" or module.startswith("torch._C")) and name.startswith(internals.QUERY_PREFIXES):
        return builtins.asks
    return None


def _unwrapped(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return t.call(t.get_attribute(function, "__wrapped__"), *args, **kwargs)


def _disabled(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first `torch.compile` disables parts of torch's optimizers, with a reason that holds only for Dynamo."""
    if t.get_attribute(function, internals.DISABLED_BECAUSE) and function.__module__.startswith("torch.optim."):
        return _unwrapped(t, function, *args, **kwargs)
    t.refuse_disabled(function)


def _masked(t: TorchTracer, function: Any, op: Any, x: Any, mask: Any, /, *args: Any) -> Any:
    """torch's function defines a class at each call, which cannot be recorded. Plain tensors make no use of it."""
    if t.class_of(x) not in t.plain_tensors or (mask is not None and t.class_of(mask) not in t.plain_tensors):
        return t.twin(function)(op, x, mask, *args)
    if mask is None:
        return x
    expanded, neutral = (t.item(t.scope(function.__globals__), step) for step in internals.MASKING_STEPS)
    name = t.get_attribute(op, "__name__")
    return t.call(torch.where, t.call(expanded, x, mask=mask), x, t.call(neutral, name, x, *args))


@rule(torch.cuda.device_count)
def _gpu_count(t: TorchTracer, function: Any) -> int:
    """It asks the driver through ctypes, which is too slow for a guard. Only this variable changes the answer."""
    t.pin(os.getenv)
    t.call(os.getenv, "CUDA_VISIBLE_DEVICES")
    return t.really(function)


def _tensor_type_check(t: TorchTracer, function: Any, cls: Any, value: Any) -> bool:
    return issubclass(type(value), TensorBase) and t.operate(functools.partial(function, cls), value)


FAMILIES.append(_torch_callable)
DISABLING.add(internals.DISABLED)
NAMED.update(dict.fromkeys(internals.ANNOTATIONS, lambda t, _, owner, *args, **kwargs: None))
NAMED[internals.HIDDEN_FROM_DYNAMO] = _unwrapped
NAMED[internals.DISABLING_WRAPPER] = _disabled
NAMED[internals.MASKING] = _masked
PURE_CODE.add(id(torch.Tensor.__hash__.__code__))
kinds.SCALARS.update((torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo))
kinds.PINNED.update((internals.OpOverload, internals.OpOverloadPacket))
protocols.TRANSPARENT.update((TensorBase, torch.Generator))
containers.declare_tuple(torch.Size)
rule(*internals.HARMLESS)(_harmless)
rule(type(torch.FloatTensor).__instancecheck__)(_tensor_type_check)
rule(torch.Tensor, internals.group_tensors, internals.infer_size)(operator_rule)
rule(torch.sym_int)(lambda t, _, x: t.call(int, x))
rule(torch.sym_float)(lambda t, _, x: t.call(float, x))
rule(torch.sym_max, torch.sym_min)(lambda t, function, *pair: t.call(max if function is torch.sym_max else min, *pair))
rule(torch.sym_not)(lambda t, _, x: t.call(operator.not_, x))
