"""Wrapper tensor subclasses: tensors with no memory, whose class turns each operator into operators on inner tensors.

In a recording such a tensor is a `TracedTensor` on an `WrapperStorage`, with the attributes that its class gave it. Its
`__torch_dispatch__` and `__torch_function__` are recorded like the rest of the program, so the graph has only the
operators on the inner tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType, MethodWrapperType
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.memory import TensorState, TracedTensor, View, WrapperStorage, is_wrapper
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.host.nested import flatten, tensors_in
from drypoint.host.schemas import changed_arguments, study
from drypoint.ir.trees import Unwrapped
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.replay import Replay
from drypoint.pytrace.sources import MISSING, Source, items

_PROTOCOL = ("__torch_dispatch__", "__tensor_flatten__", "__tensor_unflatten__")


def lacking(cls: type) -> list[str]:
    """What keeps a tensor subclass from being a wrapper that can be recorded."""
    return [name for name in _PROTOCOL if getattr(cls, name, None) == getattr(torch.Tensor, name, None)]


def _require_protocol(cls: type) -> None:
    if missing := lacking(cls):
        raise Unsupported(
            f"the tensor subclass {cls.__name__}, which lacks {' and '.join(missing)},", Category.TENSOR_SUBCLASS
        )


class _Bare(torch.Tensor):
    """Only sizes and strides."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{op} on a tensor with no contents")


class _Spy(_Bare):
    """Given to a function, it tells what a subclass would be told."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Heard(function, args, kwargs)


class _Heard(BaseException):
    pass


def _bare(real: torch.Tensor) -> torch.Tensor:
    """What guards look at, so that they do not go through the class's `__torch_function__`."""
    with internals.without_function_overrides():
        made = internals.make_wrapper(_Bare, real.shape, real.stride(), 0, real.dtype, real.device)
        return made.requires_grad_(real.requires_grad)


def _made(cls: type, shape: Any, strides: Any, offset: int, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return internals.make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, requires_grad=requires_grad)


def _fill(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if type(slot := getattr(type(tensor), name, None)) is MemberDescriptorType:
            slot.__set__(tensor, value)
        else:
            vars(tensor)[name] = value


class Subclasses:
    def __init__(self, tracer: TensorTracer) -> None:
        self.tracer = tracer
        self.in_use = False
        self.overriding: set[type] = set()  # the wrapper classes met so far that have a `__torch_function__`
        self.overrides_are_off = False

    def meet(self, cls: type) -> None:
        t = self.tracer
        if t.lookup(cls, "__torch_dispatch__") is t.lookup(torch.Tensor, "__torch_dispatch__"):
            return
        if not t.unwatched(lacking, cls):
            self.in_use = True
            if t.lookup(cls, "__torch_function__") is not internals.NO_TORCH_FUNCTION:
                self.overriding.add(cls)
                t.callees.clear()

    def lift(self, real: Any, source: Source) -> tuple[WrapperStorage, View]:
        """Guard the sizes of a wrapper from outside. Its inner tensors become inputs when its class reads them."""
        t, cls = self.tracer, type(real)
        _require_protocol(cls)
        self.meet(cls)
        if isinstance(real, torch.nn.Parameter) or id(real) in t.inputs.buffers:
            t.inputs.buffers.update(id(getattr(real, name)) for name in real.__tensor_flatten__()[0])
        shown = real
        if cls in self.overriding:
            shown, source = _bare(real), Source("{1}({0})", source, _bare, label="{0}")
        t.inputs.guard_kind(shown, source)
        t.guard("{0}.requires_grad is {1}", source, shown.requires_grad)
        seen = t.inputs.layout(shown, source)._replace(device=t.shown_device(shown.device))
        return WrapperStorage(seen, cls, real), seen

    def make(self, cls: type, seen: View) -> TracedTensor:
        _require_protocol(cls)
        self.meet(cls)
        return self.tracer.recorder.wrap(TensorState(WrapperStorage(seen, cls), seen, cls=cls))

    def unwrapped(self, tensor: Any) -> Unwrapped:
        t = self.tracer
        shape = t.operate(lambda twin: tuple(twin.shape), tensor)
        names, context = t.iterable(t.call(t.get_attribute(tensor, "__tensor_flatten__")))
        inner = {name: t.get_attribute(tensor, name) for name in t.iterable(names)}
        return Unwrapped(t.class_of(tensor), inner, context, shape)

    def wrapped(self, parts: Unwrapped) -> Any:
        """Call it unwatched."""
        t = self.tracer
        made = parts._replace(inner={name: t.lifted(x) for name, x in parts.inner.items()})
        return made.wrapped(lambda make, inner, *rest: t.watched(t.call, make, t.released(inner), *rest))

    def rebuilding(self, tensor: TracedTensor, replay: Replay, size: Callable[[Any], Any]) -> Source:
        """The source of a wrapper that the call has made. No code of its class runs."""
        seen, own = tensor.state.view, tensor.is_leaf and tensor.requires_grad
        shape, strides = (items([*map(size, part)]) for part in (seen.shape, seen.strides))
        operands = (tensor.state.cls, shape, strides, size(seen.offset), seen.dtype, own)
        source = replay.note(tensor, Source("{0}({1}, {2}, {3}, {4}, {5}, {6})", _made, *operands))
        replay.do("{0}({1}, {2})", _fill, source, replay.build(vars(tensor)))
        return source

    # __torch_dispatch__

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NotImplemented if no operand is a wrapper."""
        t = self.tracer
        wrappers = [x for x in tensors_in([*args, *kwargs.values()]) if is_wrapper(x)]
        if not wrappers:
            return NotImplemented
        # Eager takes these apart on their way through autograd, which the recorder may have gone round.
        if not t.inference and (kernel := internals.composite_kernel(op)):
            return t.recorder.listen(kernel, args, kwargs)
        for written in tensors_in(changed_arguments(op, args, kwargs)):
            self._note_change(op, written, [*args, *kwargs.values()])
        classes = _in_order([x.state.storage.cls for x in wrappers])
        t.pin(op)
        call = (op, tuple(classes), *t.released((tuple(args), kwargs)))
        for cls in classes:
            owner = t.released(next(x for x in wrappers if x.state.storage.cls is cls))
            result = t.recorder.listen(t.watched, (self._ask, owner, "__torch_dispatch__", *call), {})
            if result is not NotImplemented:
                return t.lifted(result)
        raise TypeError(f"no __torch_dispatch__ of {', '.join(cls.__name__ for cls in classes)} takes {op}")

    def _ask(self, owner: Any, hook: str, *args: Any) -> Any:
        return self.tracer.call(self.tracer.get_attribute(owner, hook), *args)

    def _note_change(self, op: Any, written: Any, operands: list[Any]) -> None:
        if not is_wrapper(written) or (real := written.state.storage.outside) is None:
            return
        if study(op).reshapes or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(operands))):
            raise Unsupported(
                f"{op} changing the shape or the gradient history of a tensor subclass from outside",
                Category.TENSOR_SUBCLASS,
            )
        self.tracer.effect(_count_change, real)

    # __torch_function__

    def is_overriding(self, value: Any) -> bool:
        return not self.overrides_are_off and self.tracer.class_of(value) in self.overriding

    @staticmethod
    def may_be_overridden(function: Any) -> bool:
        kind = type(function)
        if kind is BuiltinFunctionType:
            named = (getattr(space, function.__name__, None) for space in internals.OPERATOR_NAMESPACES)
            return any(function is known for known in (*named, *internals.HAS_OVERRIDE))
        if kind in kinds.C_CALLABLES:
            return getattr(function, "__objclass__", None) is TensorBase and kind is not MethodWrapperType
        return kind is internals.OpOverload or kind is internals.OpOverloadPacket

    def through_overrides(self, function: Any, plainly: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a C function of torch's, unless the class of an argument takes the call."""
        t = self.tracer
        opened = [t.open(x) if type(x) in (list, tuple) else x for x in (*args, *kwargs.values())]
        owners = [x for x in flatten(opened) if self.is_overriding(x)]
        if any(function is query for query in internals.HAS_OVERRIDE):
            return bool(owners) or (not self.overrides_are_off and plainly(*args))
        if not owners or (heard := t.really(_as_heard, function, opened[: len(args)], kwargs)) is None:
            return plainly(*args, **kwargs)
        return self._override(owners, *heard)

    def _override(self, owners: list[Any], function: Any, args: Any, kwargs: Any) -> Any:
        t = self.tracer
        classes = _in_order([t.class_of(x) for x in owners])
        t.pin(function)
        for cls in classes:
            owner = next(x for x in owners if t.class_of(x) is cls)
            result = self._ask(owner, "__torch_function__", function, tuple(classes), args, *[kwargs] * bool(kwargs))
            if result is not NotImplemented:
                return result
        raise Unsupported(
            f"a function that no __torch_function__ of the subclass {classes[0].__name__} takes",
            Category.TENSOR_SUBCLASS,
        )

    def read(self, tensor: Any, descriptor: Any, name: str) -> Any:
        """An attribute that a C descriptor would give for a real tensor. MISSING leaves it to the usual rule."""
        if type(descriptor) is MemberDescriptorType and is_wrapper(tensor):
            if name not in vars(tensor):
                raise AttributeError(f"{tensor.state.cls.__name__!r} object has no attribute {name!r}")
            return vars(tensor)[name]
        if (
            getattr(descriptor, "__objclass__", None) is TensorBase
            and name != "__dict__"
            and self.is_overriding(tensor)
        ):
            return self._override([tensor], descriptor.__get__, (tensor,), None)
        return MISSING


def _count_change(real: torch.Tensor) -> None:
    with internals.without_function_overrides():
        if not real.is_inference():
            internals.bump_versions([real])


def _in_order(classes: list[type]) -> list[type]:
    """Each once, from left to right, but a class before its bases."""
    ordered: list[type] = []
    for cls in dict.fromkeys(classes):
        ordered.insert(next((at for at, base in enumerate(ordered) if issubclass(cls, base)), len(ordered)), cls)
    return ordered


def _as_heard(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The function and the arguments that `__torch_function__` gets for this call, or None if it is not asked."""
    originals: dict[int, Any] = {}

    def changed(item: Any, change: Callable[[Any], Any]) -> Any:
        if type(item) is dict:
            return {name: changed(part, change) for name, part in item.items()}
        return type(item)([changed(part, change) for part in item]) if type(item) in (list, tuple) else change(item)

    def spy(item: Any) -> Any:
        if not issubclass(type(item), TensorBase):
            return item
        made = internals.make_wrapper_subclass(_Spy, (1,))
        originals[id(made)] = item, made
        return made

    try:
        with contextlib.suppress(Exception):
            function(*changed(args, spy), **changed(kwargs, spy))
    except _Heard as heard:
        return heard.args[0], *changed(heard.args[1:], lambda item: originals.get(id(item), (item,))[0])
    return None
