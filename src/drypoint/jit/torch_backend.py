"""The entry point through which `torch.compile(backend="drypoint")` hands over each graph that Dynamo captures."""

from collections.abc import Callable
from typing import Any

import torch

from drypoint.jit import api


def compile_graph(module: Any, example_inputs: object, **settings: Any) -> Callable[..., Any]:
    """`module` is a `torch.fx.GraphModule`, and `settings` are the `mode` and `options` of `torch.compile`."""
    _read_sizes_from_tensors(module.graph)
    module.recompile()
    str(module)  # or it would write its Python in its first call, which cannot be recorded
    return api.compile(module.forward, **settings)


def _read_sizes_from_tensors(graph: Any) -> None:
    """Dynamo passes each size that varies as an int too, and a recording would not know that the two are equal."""
    inputs = {node: node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")}
    axes = {
        str(size): (node, axis)
        for node, value in inputs.items()
        if isinstance(value, torch.Tensor) and not value.is_nested
        for axis, size in enumerate(value.shape)
    }
    for node, value in inputs.items():
        if isinstance(value, torch.SymInt) and node.users and str(value) in axes:
            with graph.inserting_after([*inputs][-1]):
                node.replace_all_uses_with(graph.call_method("size", axes[str(value)]))
