"""Read a file that `torch.export.save` has written, for `drypoint export`."""

import inspect
import warnings
from typing import Any, NamedTuple

import torch

from drypoint.cli.terminal import CommandError
from drypoint.exporting.dims import Dim


class SavedProgram(NamedTuple):
    """A program of torch's. Its `cases` are inputs by name: its own example, and then that one at other sizes."""

    module: torch.nn.Module
    cases: list[dict[str, Any]]
    dynamic_shapes: dict[str, Any]
    open_shapes: dict[str, Any]  # the same, but `export` may narrow each range


def read_pt2(path: str) -> SavedProgram:
    with open(path, "rb") as file:
        warnings.warn(f"torch's loader can unpickle, and so run code from {path}", stacklevel=1)
        program = torch.export.load(file)
    if program.example_inputs is None:
        raise CommandError(f"{path} has no example inputs; save it again with them")
    module: Any = program.module()
    structure = program.call_spec.in_spec
    module.validate_inputs = False  # or it would insist on the example's choice between position and keyword

    def by_name(leaves: list[Any]) -> dict[str, Any]:
        args, kwargs = structure.unflatten(leaves)
        return inspect.signature(module.forward).bind(*args, **kwargs).arguments

    examples = structure.flatten_up_to(program.example_inputs)
    traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    declared = [_declared(value, program.range_constraints) for value in traced]
    cases = [examples]
    if any(declared):
        cases += [[_resized(*pair, larger) for pair in zip(examples, declared)] for larger in (False, True)]
    return SavedProgram(module, [by_name(case) for case in cases], by_name(declared), by_name([*map(_open, declared)]))


def _declared(traced: Any, ranges: Any) -> Any:
    """The entry of `dynamic_shapes` for a tensor or a number of torch's graph."""
    if isinstance(traced, torch.Tensor):
        return {axis: dim for axis, size in enumerate(traced.shape) if (dim := _declared(size, ranges))}
    if not isinstance(traced, torch.SymInt) or not (size := traced.node.expr).free_symbols:
        return None
    symbol, *others = size.free_symbols
    if others or not (scale := size.coeff(symbol)).is_Integer or scale < 1:
        return Dim.AUTO
    low, high = ranges[symbol].lower, ranges[symbol].upper
    root = Dim(str(symbol), min=int(low) or 1, max=int(high) if high.is_Integer else None)  # torch's 0 is "not given"
    return root if size == symbol else root * int(scale) + int(size.subs(symbol, 0))


def _open(declared: Any) -> Any:
    if isinstance(declared, dict):
        return {axis: _open(dim) for axis, dim in declared.items()}
    return Dim.AUTO(declared.min, declared.max) if isinstance(declared, Dim) else declared


def _resized(example: Any, declared: Any, larger: bool) -> Any:
    """`example` at the smallest sizes, or at some that are a little `larger`. Its rows are cut off or repeated."""
    if isinstance(declared, Dim):
        least = max(declared.root.min, 2)  # torch has reasoned as if no size were below 2
        root = (example - declared.shift) // declared.scale + 3 if larger else least
        return min(root, declared.root.max or root) * declared.scale + declared.shift
    for axis, dim in declared.items() if isinstance(declared, dict) else ():
        rows = torch.arange(_resized(example.shape[axis], dim, larger)) % example.shape[axis]
        example = example.detach().index_select(axis, rows)
    return example
