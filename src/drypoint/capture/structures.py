"""Take apart the nested values that a recorded program holds."""

from __future__ import annotations

from typing import Any

from drypoint.capture.control_functions import is_operand
from drypoint.capture.tensors.memory import is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.host import opaque
from drypoint.ir import trees
from drypoint.ir.trees import Tree
from drypoint.pytrace import kinds


def taken_apart(t: TorchTracer, value: Any, unwrap: bool = False) -> tuple[list[Any], Tree]:
    """The leaves of a value of the program's, as it is by now. An object from outside is a leaf, unless a container.

    With `unwrap`, a wrapper tensor subclass is taken apart too.
    """

    def is_wrapped(part: Any) -> bool:
        return unwrap and (is_wrapper(part) or trees.is_wrapper(part))

    def is_leaf(part: Any) -> bool:
        if is_wrapped(part) or opaque.kind_of(type(part)):
            return not is_wrapped(part)
        return is_operand(part) or (id(part) in t.known and not kinds.container_base(part))

    def now(part: Any) -> Any:
        if is_wrapped(part):
            return t.watched(t.subclasses.unwrapped, part)
        if id(part) in t.partial:
            t.partial[id(part)].opened()
        if id(part) not in t.known or not kinds.container_base(part):
            return part
        opened = t.open(part)
        return opened if id(part) in t.dirty else part

    return t.unwatched(trees.flatten, value, is_leaf, now)
