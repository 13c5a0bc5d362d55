"""What a model tells of its inputs and outputs."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from drypoint.ir.graph import Graph, TensorType
from drypoint.ir.signature import Argument, ConstantArgument, CustomObjArgument, Interface, SymIntArgument
from drypoint.ir.trees import Tree


class Port(NamedTuple):
    """One input or output of a model.

    Attributes:
        name: An input's path in the arguments, or an output's key or field.
        dtype: A tensor's, such as "float32"; else "int" for a size, "constant" or "object".
        shape: A tensor's sizes. One that varies is text, such as "batch" or "2 * seq".
        value: What a constant is, the size that an int gives, or the class of an object.
        mutated: Whether a call changes this input in place.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...] = ()
    value: Any = None
    mutated: bool = False


def output_names(structure: Tree) -> list[str]:
    """`output`; `output_0`, `output_1`, ... for a tuple; the keys or fields for a dict or an object."""
    names: dict[str, None] = {}
    for path in structure.paths(""):
        name = re.sub(r"\W+", "_", path).strip("_")
        name = f"output_{name}".rstrip("_") if not name[:1].isalpha() else name
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def input_ports(graph: Graph, interface: Interface) -> tuple[Port, ...]:
    """One for each leaf of the arguments."""
    types = {port.value.name: port.value.type for port in graph.inputs}
    changed = {value.name for value in graph.mutations}
    paths = [path for name, tree in interface.arguments.items() for path in tree.paths(name)]
    return tuple(
        _port(path, spec.arg, types.get(spec.arg.name))._replace(mutated=spec.arg.name in changed)
        for path, spec in zip(paths, interface.user_inputs)
    )


def output_ports(types: Iterable[TensorType], interface: Interface) -> tuple[Port, ...]:
    """One for each leaf of the result. `types` are those of the graph's outputs."""
    rest = iter(types)
    return tuple(
        _port(name, spec.arg, next(rest) if spec.arg.in_graph else None)
        for name, spec in zip(output_names(interface.call_spec.out_spec), interface.user_outputs)
    )


def _port(name: str, arg: Argument, type: TensorType | None) -> Port:
    if isinstance(arg, ConstantArgument):
        return Port(name, "constant", value=arg.value)
    if isinstance(arg, SymIntArgument):
        return Port(name, "int", value=str(arg.size))
    if isinstance(arg, CustomObjArgument) or type is None:
        return Port(name, "object", value=getattr(arg, "class_fqn", None))
    return Port(name, type.dtype.long_name, tuple(size if isinstance(size, int) else str(size) for size in type.shape))
