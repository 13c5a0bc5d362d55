"""Rules for `torch.func`. Its transforms run on the twins, and the recorder sees the plain operators under them.

The transformed function is recorded as usual, but holds torch's wrappers around traced tensors. `jacrev`, `jacfwd`
and `hessian` are Python on top of the four transforms here.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture import inference
from drypoint.capture.loops.rolling import GRAD_BY_AUTOGRAD
from drypoint.capture.tensors import operator_warnings
from drypoint.capture.tensors.memory import is_wrapper
from drypoint.capture.tensors.tape import leaves_under
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.pytrace import kinds
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.tracer import rule

_NEEDS_HISTORY = "the results of `torch.func.grad` need a gradient history of their own"  # a note


def _is_branch(kind: type) -> bool:
    """Whether torch takes such an object apart, and calls none of the program's code to do it."""
    if issubclass(kind, tuple) and (hasattr(kind, "_fields") or kind.__module__ == torch.return_types.__name__):
        return True
    return kind in (tuple, list, dict, collections.OrderedDict)


def _for_torch(t: TorchTracer, value: Any) -> Any:
    """A tree that torch's own Python may take apart unwatched. Its leaves stay as they are, but for tensors."""
    kind = type(value)
    if issubclass(kind, TensorBase):
        if is_wrapper(tensor := t.lifted(value)) or t.class_of(value) not in (torch.Tensor, torch.nn.Parameter):
            t.refuse("a tensor subclass in a torch.func transform", Category.TENSOR_SUBCLASS)
        return tensor
    if _is_branch(kind):
        return t.mapped(value, functools.partial(_for_torch, t))
    if kind not in kinds.SCALARS and kind not in kinds.UNKNOWNS and asks(t, internals.is_pytree_node, kind):
        t.refuse(f"passing a {kind.__name__} through a torch.func transform")
    return value


def _for_program(t: TorchTracer, value: Any) -> Any:
    """A tree that torch has built, with the real tensors in the place of their twins."""
    if _is_branch(type(value)):
        return t.mapped(value, functools.partial(_for_program, t))
    return t.released(value) if issubclass(type(value), TensorBase) else value


def _transform(t: TorchTracer, transform: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record `transform(function, *args, **kwargs)`."""

    def recorded(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _for_program(t, (args, kwargs))
        return _for_torch(t, t.watched(lambda: t.callee(function)(*args, **kwargs)))

    t.final_checks[_transform] = functools.partial(_skip_passing_wrappers, t)
    return record_in_torch(t, functools.partial(transform, recorded), args, kwargs)


def record_in_torch(t: TorchTracer, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Record the operators of `function`, whose own Python is not watched."""

    def run() -> Any:
        given, named = _for_torch(t, (args, kwargs))
        return _for_program(t, function(*given, **named))

    return t.operate(run)


def _skip_passing_wrappers(t: TorchTracer) -> None:
    """`functional_call` puts a transform's tensors in a module for a while. A replay stores what came last instead."""
    latest: dict[tuple[Any, int, str], Any] = {}
    for at, effect in reversed([*enumerate(t.effects)]):
        if effect.function in (dict.__setitem__, object.__setattr__) and type(effect.args[1]) is str:
            owner, name, value = effect.args
            last = latest.setdefault((effect.function, id(owner), name), effect)
            if internals.is_transformed(value):
                t.effects[at] = last


def _load(t: TorchTracer, prepare: Callable[[], Any]) -> None:
    """Have torch import what a transform needs. Its operators and warnings are no part of the call."""
    t.really(operator_warnings.listen, t, prepare)


def _before_derivative(t: TorchTracer) -> None:
    if t.inference or inference.mode.active:
        t.refuse("a derivative by torch.func in inference mode, or with precision=,", Category.MODE)


@rule(internals.vmap)
def _vmap(t: TorchTracer, vmap: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    in_dims, out_dims, randomness, chunk_size = t.inspected(args[:4])
    if randomness == "same" and chunk_size is not None:  # torch rewinds the real generator for each chunk
        t.refuse("vmap in chunks with the same random numbers", Category.RANDOM)
    _load(t, internals.prepare_vmap)

    def with_keywords(*batched: Any) -> Any:  # vmap hands them on untouched
        return t.callee(function)(*batched, **kwargs)

    return _transform(t, vmap, with_keywords, (in_dims, out_dims, randomness, chunk_size, *args[4:]), {})


@rule(internals.grad_and_value)
def _grad(t: TorchTracer, grad: Any, function: Any, argnums: Any, has_aux: Any, args: Any, kwargs: Any) -> Any:
    _before_derivative(t)
    _load(t, internals.prepare_reverse_mode)
    if GRAD_BY_AUTOGRAD in t.notes and _NEEDS_HISTORY not in t.notes and not internals.are_transforms_active():
        grad = functools.partial(_grad_by_autograd, t)
    t.loops.may_replace_grad = not (t.exports and t.differentiable)  # else the program may be differentiated
    return _transform(t, grad, function, (*t.inspected((argnums, has_aux)), args, kwargs), {})


def _grad_by_autograd(t: TorchTracer, function: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    """What `grad_and_value` gives outside any other transform, if its results need no gradient history."""
    places = [at % len(args) for at in (argnums if type(argnums) is tuple else [argnums])]
    given, structure = internals.tree_flatten(tuple([args[at] for at in places]))
    leaves = [x.detach().requires_grad_() for x in given]
    chosen = dict(zip(places, internals.tree_unflatten(leaves, structure)))
    with torch.enable_grad():
        result = function(*[chosen.get(at, x) for at, x in enumerate(args)], **kwargs)
    parts, form = internals.tree_flatten(result)
    tracked = [x for x in parts if isinstance(x, torch.Tensor) and x.requires_grad]
    own = {*map(id, (*leaves, *t.loops.anchors))}
    outer = [*given, *(x for x in leaves_under(tracked) if id(x) not in own)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in outer):
        t.policy.start_again_knowing(_NEEDS_HISTORY)
    value = result[0] if has_aux else result
    found = torch.autograd.grad(value, leaves, allow_unused=True) if value.requires_grad else [None] * len(leaves)
    grads = internals.tree_unflatten(
        [torch.zeros_like(x) if y is None else y for x, y in zip(leaves, found)], structure
    )
    detached = [x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in parts]
    return grads if type(argnums) is tuple else grads[0], internals.tree_unflatten(detached, form)


@rule(internals.jvp)
def _jvp(t: TorchTracer, jvp: Any, function: Any, primals: Any, tangents: Any, **options: Any) -> Any:
    _before_derivative(t)
    _load(t, internals.prepare_forward_mode)
    return _transform(t, jvp, function, (primals, tangents), t.inspected(options))


@rule(internals.vjp)
def _vjp(t: TorchTracer, vjp: Any, function: Any, *primals: Any, **options: Any) -> Any:
    _before_derivative(t)
    _load(t, internals.prepare_reverse_mode)
    t.loops.may_replace_grad = False
    results, pull_back, *aux = _transform(t, vjp, function, primals, t.inspected(options))
    return results, _recorded_pull_back(weakref.ref(t), pull_back), *aux


def _recorded_pull_back(tracer: Callable[[], Any], pull_back: Callable[..., Any]) -> Callable[..., Any]:
    """A weak reference cannot be made again, so a call that lets the function out is refused."""

    def vjp_function(*args: Any, **kwargs: Any) -> Any:
        _before_derivative(tracer())
        return record_in_torch(tracer(), pull_back, args, kwargs)

    return vjp_function


rule(internals.are_transforms_active)(lambda t, query: query() or t.policy.is_under_transforms)
