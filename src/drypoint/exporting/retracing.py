"""Record a function, written in PyTorch, on the operands of a node."""

from collections.abc import Callable
from typing import Any

from drypoint.ir.graph import Node, Value


def retrace(function: Callable[..., Any], node: Node, lift: Callable[[Any], Value]) -> list[Value] | None:
    raise NotImplementedError("functions cannot be recorded on a graph's values yet")
