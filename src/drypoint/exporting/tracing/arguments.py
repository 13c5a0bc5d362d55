"""The arguments of the call to export: their names, their structure and their leaves."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from drypoint._errors import InputError
from drypoint.capture.tensors import subclasses
from drypoint.host import opaque
from drypoint.ir import trees
from drypoint.pytrace import kinds


def signature_of(function: Any) -> inspect.Signature:
    if isinstance(function, torch.nn.Module):  # one without a `forward` has a `__call__` of its own
        lacking = getattr(function.forward, "__func__", None) is torch.nn.Module.forward
        function = function.__call__ if lacking else function.forward
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def is_leaf(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return bool(subclasses.lacking(type(part)))
    return callable(part) or bool(opaque.kind_of(type(part)))


class ExampleArguments:
    """`positional` names those that can be given by position. `groups` is as `read_dynamic_shapes` takes it."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        signature = signature_of(function)
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"the example does not fit the parameters {signature}: {error}") from None
        self.groups: dict[str, Any] = {}
        positional: list[str] = []
        in_order = True
        for name, parameter in signature.parameters.items():
            if name not in bound:
                in_order = False
            elif parameter.kind is parameter.VAR_KEYWORD:
                self.groups[name] = list(bound[name])
            elif parameter.kind is parameter.VAR_POSITIONAL:
                stem = name + "_" * any(other.startswith(f"{name}_") for other in (*bound, *kwargs))
                self.groups[name] = tuple(f"{stem}_{number}" for number in range(len(bound[name])))
                positional += self.groups[name]
            else:
                self.groups[name] = name
                positional += [name] * (in_order and parameter.kind is not parameter.KEYWORD_ONLY)
        self.positional = tuple(positional)
        self.leaves, self.tree = trees.flatten((tuple(args), dict(kwargs)), is_leaf)
        given, named = self.tree.children
        self.by_name = dict(zip((*positional[: len(args)], *kwargs), given.children + named.children))
        self.paths = [path for name, tree in self.by_name.items() for path in tree.paths(name)]

    def changed(self, arguments: Sequence[Any], leaves: Sequence[Any], returned: Collection[int]) -> Iterator[str]:
        """The paths at which `arguments`, which were made of `leaves`, have changed since.

        An object whose id is in `returned` may change, and a dict may lose entries.
        """
        old = dict(zip(self.paths, leaves))

        def visit(tree: trees.Tree, now: Any, path: str) -> Iterator[str]:
            if tree.kind == "leaf":
                if now is not old[path] and not (kinds.is_constant(old[path]) and kinds.same(now, old[path])):
                    yield path
            elif type(now) is dict and now.keys() < {*tree.keys} and id(now) not in returned:
                for child, key, step in zip(tree.children, tree.keys, tree.steps):
                    yield from visit(child, now[key], path + step) if key in now else ()
            elif id(now) not in returned and not tree.is_wrapper:
                try:
                    parts = tree.parts(now, path)
                except InputError:
                    yield path
                    return
                for child, part, step in zip(tree.children, parts, tree.steps):
                    yield from visit(child, part, path + step)

        for (name, tree), argument in zip(self.by_name.items(), arguments):
            yield from visit(tree, argument, name)
