"""`export`, `trace` and `register_meta`."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from drypoint._errors import CaptureError
from drypoint.capture.inference import for_inference
from drypoint.execution.precision import parse_precision
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.quantised import quantised
from drypoint.exporting.tracing import shapes_only
from drypoint.exporting.tracing.arguments import signature_of
from drypoint.exporting.tracing.session import Session
from drypoint.host import internals


def export(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | Mapping[str, str | None] | None = None,
    preserve_module_call_signature: Iterable[str] = (),
    strict: bool = False,
) -> ExportedProgram:
    """Record a call as a self-contained program. The model, the inputs and the random state stay as they are.

    Args:
        model: A module, a method or a function.
        args: The positional arguments of an example call.
        kwargs: Its keyword arguments.
        dynamic_shapes: The sizes that may vary, as `Dim`s: a dict by argument name, or a tuple, that mirrors the
            arguments and has a dict by axis, or a list, for each tensor.
        precision: As for `compile`. The program then holds quantised weights, and gives no gradients.
        preserve_module_call_signature: Paths of submodules whose inputs and outputs stay marked in the graph.
        strict: Accepted for code that was written for torch.export. It has no effect.

    Raises:
        CaptureError: The code does something that a program cannot hold.
        ConstraintError: The code does not allow the declared sizes.
    """
    if not callable(model):
        raise TypeError(f"drypoint.export takes a module or a function, not a {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the example's arguments, such as (x,), not a {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of the example's keyword arguments, not a {type(kwargs).__name__}")
    kept = preserve_module_call_signature
    chosen = parse_precision(precision, model)
    session = Session(model, args, kwargs or {}, dynamic_shapes, [kept] if isinstance(kept, str) else kept)
    return quantised(for_inference(_finish, session), chosen, model) if chosen else _finish(session)


def trace(
    root: Callable[..., Any],
    meta_args: Mapping[str, Any],
    concrete_args: Mapping[str, Any] | None = None,
    leaves: Iterable[type] = (),
) -> ExportedProgram:
    """The program of a call, from the shapes and dtypes of its tensors alone.

    Args:
        root: A module or a function. Its weights may be on the meta device.
        meta_args: The tensor arguments by name, usually on the meta device.
        concrete_args: Other arguments by name. The rest keep their defaults.
        leaves: Classes of modules that stay single nodes.
    """
    classes = (leaves,) if isinstance(leaves, type) else tuple(leaves)
    if not callable(root) or not isinstance(meta_args, Mapping) or not all(isinstance(cls, type) for cls in classes):
        raise TypeError("drypoint.trace takes a module or a function, a dict of tensors by name, and classes as leaves")
    if twice := meta_args.keys() & (concrete_args or {}).keys():
        raise TypeError(f"{min(twice)} is in both meta_args and concrete_args")
    given = {**meta_args, **(concrete_args or {})}
    parameters = signature_of(root).parameters
    args = [given.pop(name) for name, each in parameters.items() if each.kind is each.POSITIONAL_ONLY and name in given]
    return _finish(shapes_only.Trace(root, args, given, classes))


def _finish(session: Session) -> ExportedProgram:
    try:
        with internals.without_default_device():
            return session.program()
    except CaptureError as error:
        session.blame_loops(error)
        raise
    finally:
        for message in session.warnings:
            warnings.warn(f"drypoint: {message}", stacklevel=3)


def register_meta(target: Any, rule: Callable[..., Any] | None = None) -> Any:
    """Give `trace` the shape rule of an operator, a function or a module class, in place of any that it has.

    `rule` gets the arguments of a call, after the module itself for a module, and returns empty tensors that are like
    its results. Without `rule`, this is a decorator.
    """
    if isinstance(target, torch.library.CustomOpDef):
        target = internals.overload_of(target)
    if not callable(target) or not (rule is None or callable(rule)):
        raise TypeError(
            f"register_meta takes an operator, a function or a module class, and a function; not {target!r}"
        )
    if rule is None:
        return lambda rule: register_meta(target, rule)
    shapes_only.RULES[id(target)] = target, rule
    return rule
