"""A typed view of `call` nodes. Their attributes are plain tuples, which is how they are printed and stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drypoint.ir import sizes
from drypoint.ir.arguments import Arguments
from drypoint.ir.graph import OPS, Graph, Node, TensorType, Value, add_node
from drypoint.ir.sizes import Shape
from drypoint.ir.strides import dense


class Call(NamedTuple):
    """The attributes of a `call` node, which `ir.control.call` explains."""

    target: str
    arguments: Arguments
    strides: tuple[Shape, ...]
    results: tuple[TensorType, ...]
    body: Graph | None = None
    no_grad: bool = False
    outputs: tuple[int | None, ...] | None = None

    @staticmethod
    def of(node: Node) -> Call | None:
        """The view of `node`, or None if it is another op."""
        return Call.stored(node.attrs) if node.op.name == "call" else None

    @staticmethod
    def stored(attrs: Mapping[str, Any]) -> Call:
        """The view of the attributes of a node, or of a host step in a plan."""
        return Call(**{**attrs, "arguments": Arguments(*attrs["arguments"])})

    def attrs(self) -> dict[str, Any]:
        """The attributes as a node stores them: plain tuples, and nothing for a default."""
        attrs = self._asdict() | {"arguments": tuple(self.arguments)}
        return {name: attr for name, attr in attrs.items() if attr is not None and attr is not False}

    @property
    def is_aten(self) -> bool:
        return self.target.startswith("aten.")

    @property
    def is_custom(self) -> bool:
        """Whether the host runs it, and it is none of torch's own operators."""
        return self.body is None and not self.is_aten


def add_call(
    target: str,
    arguments: Arguments,
    operands: Sequence[Value],
    results: Sequence[TensorType],
    body: Graph | None = None,
) -> Node:
    """Add a call whose operands and results are all row-major."""
    strides = tuple(dense(tensor.shape) for tensor in (*(value.type for value in operands), *results))
    return add_node(OPS["call"], operands, Call(target, arguments, strides, tuple(results), body).attrs())


def bind_shape(declared: Shape, found: Sequence[int], values: dict[str, int]) -> Shape:
    """The shape that a result must have, to compare with the one `found`.

    A size that is a symbol with no value yet gets it from `found`, if that is in its range, and is added to `values`.
    """
    for size, length in zip(declared, found):
        for symbol in sizes.symbols(size):
            if symbol.name not in values and sizes.of(symbol) == size:
                if symbol.low <= length and (symbol.high is None or length <= symbol.high):
                    values[symbol.name] = length
    return tuple(
        sizes.value_at(size, values) if all(symbol.name in values for symbol in sizes.symbols(size)) else size
        for size in declared
    )
