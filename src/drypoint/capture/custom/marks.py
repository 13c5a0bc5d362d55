"""Calls that users have marked: those that stay one node of an exported graph, and those that must record whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.pytrace.hooks import Abandoned
from drypoint.pytrace.tracer import rule

ALLOWED = "_drypoint_allowed"  # the attribute of a function or a class that is allowed in the graph
_CONSTRUCTORS = ("__new__", "__init__")


# allow_in_graph


def applied_class(callee: Any) -> Any:
    """The autograd Function whose `apply` it is, or None."""
    if type(callee) not in (MethodType, BuiltinFunctionType) or not issubclass(type(cls := callee.__self__), type):
        return None
    return cls if issubclass(cls, torch.autograd.Function) and getattr(callee, "__name__", "") == "apply" else None


def allowed_name(callee: Any, by_torch: Any) -> str:
    """The name of the node for a call of `callee`, if it is to have one. `by_torch` has the ids that torch allows."""
    if cls := applied_class(callee):
        marked = [callee := cls]
    elif type(callee) is FunctionType and callee.__name__ not in _CONSTRUCTORS:
        marked = [callee]
    elif issubclass(type(callee), type) and issubclass(callee, torch.Tensor):
        marked = [callee, *(found for name in _CONSTRUCTORS if type(found := getattr(callee, name)) is FunctionType)]
    else:
        return ""
    return callee.__name__ if any(ALLOWED in vars(each) or id(each) in by_torch for each in marked) else ""


def call_allowed(t: TensorTracer, function: Any, recorded: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its Python is recorded like any other. Where that cannot be, it is taken on trust, and only its operators are."""
    note = ("on trust", id(getattr(function, "__code__", None)))
    if note in t.notes:
        outer, t.on_trust = t.on_trust, True
        try:
            return t.operate(function, *args, **kwargs)
        finally:
            t.on_trust = outer
    try:
        return recorded(*args, **kwargs)
    except Abandoned:
        if type(function) is FunctionType and is_final(t):
            t.refusal = None
            t.policy.start_again_knowing(note)
        raise


def is_final(t: TensorTracer) -> bool:
    """Whether the refusal is about the code: it asks for no other attempt, and eager does not raise there."""
    return t.refusal is not None and t.error is None and t.interruption is None and not t.policy.has_learned()


# mark_strict


def strictly(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def strict(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return strict


STRICT = strictly(len).__code__
rule(strictly)(lambda t, _, function: t.really(strictly, function))
