"""The rule for a call of a custom operator: what torch's dispatcher would not let the recording see."""

import contextlib
import functools
import itertools
import math
import types
from typing import Any

import torch

from drypoint.capture.autograd.functions import apply_function
from drypoint.capture.custom.python_kernels import KernelCall, stopped_at_kernel
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals, overrides
from drypoint.host.nested import flatten, shaped, tensors_in
from drypoint.host.schemas import study
from drypoint.lowering.registry import support
from drypoint.pytrace import kinds
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.tracer import PURE_CODE, rule

PURE_CODE.update(
    id(getattr(cls, name).__code__)
    for cls in (internals.OpOverload, internals.OpOverloadPacket)
    for name in ("__hash__", "__str__", "__repr__")
)


@rule(internals.CustomOpDef.__call__)
def _call_definition(t: TorchTracer, _: Any, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
    return t.call(t.get_attribute(definition, internals.OVERLOAD), *args, **kwargs)


def _open_to_kernels(op: Any) -> list[str]:
    """The names of the overloads that get their kernels from `Library.impl`."""
    overloads = internals.overloads_of(op)
    return [x.name() for x in overloads if x.namespace != "aten" and internals.definition_of(x) is None]


def _goes_to_lowering(t: TorchTracer, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the operator has a lowering, and its kernels for autograd and autocast have nothing to do first."""
    if t.unwatched(lambda: support(study(op).name).lowering) is None or torch.is_autocast_enabled("cpu"):
        return False
    return not (torch.is_grad_enabled() and t.operate(_any_tracked, args, kwargs))


def call_operator(t: TorchTracer, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for name in t.unwatched(_open_to_kernels, op):
        asks(t, overrides.recorded_kernels, name)
    overload = t.unwatched(internals.only_overload, op)
    if overload is not None and _goes_to_lowering(t, overload, args, kwargs):
        return _through_dispatcher(t, overload, args, kwargs, True)
    if entry := t.unwatched(internals.python_entry, op):
        return _through_python_kernel(t, entry, overload, args, kwargs)
    if overload is None:
        return t.operate(op, *args, **kwargs)
    definition = t.unwatched(internals.definition_of, overload)
    if definition is None:
        return _through_dispatcher(t, overload, args, kwargs, False)
    t.pin(definition, str(overload))
    t.get_attribute(definition, internals.FAKE)  # so that a new one is noticed
    return _with_formula(t, overload, definition, args, kwargs)


def _with_formula(t: TorchTracer, op: Any, formula: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    backward, setup = (t.get_attribute(formula, name) for name in internals.FORMULA)
    if backward is not None and torch.is_grad_enabled() and t.operate(_any_tracked, args, kwargs):
        return _Formula(t, op, backward, setup).apply(args, kwargs)
    return _through_dispatcher(t, op, args, kwargs, True)


def _through_python_kernel(t: TorchTracer, entry: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A composite kernel, or one for autograd, is recorded like any other Python. `op` is None if it is not known."""
    skips_autograd = t.operators.below_autograd or t.inference

    def run(*args: Any, **kwargs: Any) -> Any:
        with internals.below_autograd() if skips_autograd else contextlib.nullcontext():
            if op is not None and (composite := internals.composite_kernel(op)):
                return stopped_at_kernel(composite, *args, **kwargs)
            return stopped_at_kernel(entry, *args, **kwargs)

    if type(kernel := _through_dispatcher(t, run, args, kwargs, False)) is not KernelCall:
        return kernel
    if formula := op and t.unwatched(internals.registered_formula, kernel.function):
        t.pin(formula, t.unwatched(str, op))
        return _with_formula(t, op, formula, args, kwargs)
    if any(issubclass(type(part), torch.autograd.function.FunctionCtx) for part in kernel.parts):
        t.refuse("an operator whose kernel is a method written in C")
    # The dispatcher makes its lists anew. What it gives twice is bound to the kernel, or is one of its defaults.
    for value, again in zip(kernel.parts, _through_dispatcher(t, run, args, kwargs, False).parts):
        if value is again and not (kinds.is_constant(value) or type(value) is TracedTensor or node_of(value)):
            t.pin(value)

    def given(value: Any) -> Any:
        return value if id(value) in t.known else t.released(value)

    return t.call(kernel.function, *map(given, kernel.args), **{name: given(x) for name, x in kernel.kwargs.items()})


class _BelowAutograd:
    """Stands for the guard under which a kernel for autograd calls its operator again. Nothing gets a history there."""

    def __init__(self, t: TorchTracer) -> None:
        def swap(below: bool, grad: bool) -> tuple[bool, bool]:
            before, t.operators.below_autograd = (t.operators.below_autograd, torch.is_grad_enabled()), below
            internals.set_grad_enabled(grad)
            return before

        self.swap, self.state = swap, (True, False)

    def __enter__(self) -> None:
        self.state = self.swap(*self.state)

    def __exit__(self, *exception: Any) -> None:
        self.__enter__()


rule(*internals.BELOW_AUTOGRAD_GUARDS)(lambda t, _: _BelowAutograd(t))


def _any_tracked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(x.requires_grad for x in tensors_in([*args, *kwargs.values()]))


def _through_dispatcher(t: TorchTracer, op: Any, args: Any, kwargs: dict[str, Any], direct: bool) -> Any:
    """It takes and gives only plain floats. If no other code lies `direct`ly on the way, stand-ins go round it."""
    operators, direct = t.operators, direct and not t.subclasses.in_use

    def placeholder(value: Any) -> Any:
        if not direct or type(value) is not torch.SymFloat:
            return value
        number = math.pi * 1e300 * (1 + len(operators.floats))
        operators.floats[number] = value
        return number

    args, kwargs = [*map(placeholder, args)], {name: placeholder(value) for name, value in kwargs.items()}
    operators.asked, operators.numbers = op if direct else None, []
    operators.autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    try:
        result = t.operate(op, *args, **kwargs)
    finally:
        operators.asked, operators.autocast, operators.floats = None, None, {}
    if not (direct and operators.numbers):
        return result
    numbers = iter(operators.numbers)
    return shaped(result, (next(numbers) if type(x) in (int, float) or node_of(x) else x for x in flatten(result)))


class _Formula:
    """An operator with its registered backward, as the autograd Function whose arguments and results are flat."""

    setup_context = staticmethod(torch.autograd.Function.setup_context)

    def __init__(self, t: TorchTracer, op: Any, backward: Any, setup: Any) -> None:
        self._t, self._op, self._backward, self._setup = t, op, backward, setup
        self.__name__ = t.unwatched(str, op)
        self._inputs: tuple[Any, ...] = ()
        self._named: dict[str, Any] = {}
        self._result: Any = None

    def apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        t = self._t
        inputs, self._named = t.unwatched(internals.with_defaults, self._op, args, kwargs)
        self._inputs = tuple(list(t.iterable(x)) if isinstance(x, list | tuple) else x for x in inputs)
        results = apply_function(t, None, self, *flatten(self._inputs))
        return shaped(self._result, iter(results))

    def forward(self, context: Any, *_: Any) -> tuple[Any, ...]:
        t = self._t
        self._result = _through_dispatcher(t, self._op, self._inputs, self._named, True)
        context.needs_input_grad = shaped(self._inputs, iter(context.needs_input_grad))
        if self._setup is not None:
            named = {"keyword_only_inputs": self._named} if self._named else {}
            t.call(self._setup, ctx=context, inputs=self._inputs, output=self._result, **named)
        return tuple(flatten(self._result))

    def backward(self, context: Any, *tangents: Any) -> tuple[Any, ...]:
        return _apply_formula(
            functools.partial(self._t.call, self._backward), self._inputs, self._result, context, *tangents
        )

    def without_recording(self) -> Any:
        """An object with the same `backward`, for real tensors."""
        forms = shaped((self._inputs, self._result), itertools.repeat(None))
        return types.SimpleNamespace(backward=functools.partial(_apply_formula, self._backward, *forms))


def _apply_formula(
    backward: Any, inputs: tuple[Any, ...], result: Any, context: Any, *tangents: Any
) -> tuple[Any, ...]:
    """The flat gradients of an operator's `inputs`. Of those and of its `result`, only the nesting matters."""
    given = shaped(result, iter(tangents))
    found = backward(context, *(given if type(given) is tuple else (given,)))
    found = found if isinstance(found, tuple) else (found,)
    spread = [[None] * len(x) if type(x) is list and grad is None else grad for x, grad in zip(inputs, found)]
    gradients = list(flatten(spread))
    if len(found) < len(inputs):  # inputs that the formula left out get no gradient
        gradients += [None for _ in flatten(inputs)]
    return tuple(gradients)
