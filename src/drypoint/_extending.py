"""What users extend a graph with: operators, and marks on their own functions."""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import torch

from drypoint.capture.custom import marks
from drypoint.host import internals, opaque


def custom_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str] = (),
    device_types: str | Iterable[str] | None = None,
) -> Any:
    """Make a function an operator, whose body a graph calls without looking into it. Usually a decorator.

    It is `torch.library.custom_op`, and gives the same object, with `register_fake` and `register_autograd`. Besides
    what that takes, parameters may be annotated with opaque types, and results with opaque reference types.

    Args:
        name: As in `"mylib::scale"`. The operator is then `torch.ops.mylib.scale` too.
        fn: The body, with an annotation for each parameter and for its result.
        mutates_args: The names of the tensors that the body changes. Reference objects need not be named.
        device_types: Those that the body is for. By default, all.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name):
        raise ValueError(f"the name of an operator is like 'mylib::scale', not {name!r}")
    if fn is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args, device_types=device_types)
    schema, mutated = _schema(fn, mutates_args)
    devices: Any = device_types
    definition = torch.library.custom_op(name, fn, mutates_args=mutated, device_types=devices, schema=schema)
    internals.call_body_directly(definition, fn)
    return definition


def _without_objects(annotation: Any) -> Any:
    """With `int` for each opaque type, so that torch can read it."""
    if isinstance(annotation, type) and opaque.kind_of(annotation):
        return int
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if (plain := tuple(map(_without_objects, parts))) == parts:
        return annotation
    return typing.Union[plain] if origin in (types.UnionType, typing.Union) else origin[plain]  # noqa: UP007


def _schema(body: Callable[..., Any], mutates_args: str | Iterable[str]) -> tuple[str, list[str]]:
    """And the names of the tensors that the body changes."""
    try:
        signature = inspect.signature(body, eval_str=True)
    except NameError as error:
        raise ValueError(f"an annotation of {body.__name__} cannot be found among its globals: {error}") from None
    parameters = [x.replace(annotation=_without_objects(x.annotation)) for x in signature.parameters.values()]
    objects = [x.name for x in parameters if x.annotation != signature.parameters[x.name].annotation]
    returned = signature.return_annotation

    def prototype() -> None: ...

    vars(prototype)["__signature__"] = inspect.Signature(parameters, return_annotation=_without_objects(returned))
    tensors = mutates_args if isinstance(mutates_args, str) else [x for x in mutates_args if x not in objects]
    given, _, gives = torch.library.infer_schema(prototype, mutates_args=tensors).rpartition(" -> ")
    any_object = internals.allow_in_schemas("drypoint.Object")
    for each in objects:
        given = re.sub(rf"SymInt(?=[\[\]?]* {each}\b)", any_object, given)
    results = typing.get_args(returned) if typing.get_origin(returned) is tuple else (returned,)
    made = iter([result is not int for result in results if _without_objects(result) is int])
    gives = re.sub(r"SymInt(?!\[)", lambda found: any_object if next(made) else found[0], gives)
    return f"{given} -> {gives}", re.findall(r"!\)[\[\]?]* (\w+)", given)


def allow_in_graph(fn: Any) -> Any:
    """Keep each call of `fn` as one node of an exported graph, until `run_decompositions` inlines it. Gives `fn`.

    It is also your promise that the Python in `fn` depends on its arguments alone and changes nothing. Where that
    cannot be recorded, it runs only while the call is recorded, and its operators are kept.

    Args:
        fn: A function, an autograd Function, a tensor subclass or its constructor; or a list of those.
    """
    if isinstance(fn, list | tuple):
        return [allow_in_graph(each) for each in fn]
    marked = fn.__func__ if isinstance(fn, staticmethod) else fn
    marked = marks.applied_class(marked) or marked
    is_class = isinstance(marked, type) and issubclass(marked, torch.autograd.Function | torch.Tensor)
    if not (is_class or inspect.isfunction(marked)):
        shown = f"the class {fn.__name__}" if isinstance(fn, type) else f"a {type(fn).__name__}"
        takes = "a Python function, an autograd Function, or a tensor subclass or its constructor"
        raise TypeError(f"drypoint.allow_in_graph takes {takes}, not {shown}")
    setattr(marked, marks.ALLOWED, True)
    return fn


def mark_strict(region: Any) -> Any:
    """Under `compile` and `export`, make it an error if a module class's `forward`, or a function, is not one graph.

    The region must be recorded whole, change none of Python's objects, print nothing, and use no tensor that is neither
    among its arguments nor its module's own. Gives the class, or a function to use in the place of `region`.
    """
    if isinstance(region, type) and issubclass(region, torch.nn.Module):
        region.forward = marks.strictly(region.forward)
        return region
    if not (inspect.isfunction(region) or inspect.ismethod(region)):
        shown = f"the class {region.__name__}" if isinstance(region, type) else f"a {type(region).__name__}"
        raise TypeError(f"drypoint.mark_strict takes a subclass of torch.nn.Module or a function, not {shown}")
    return marks.strictly(region)
