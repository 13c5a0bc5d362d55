"""How a replay gets the real object for each kind of stand-in that a recorded program can hold."""

from collections.abc import Callable, Mapping
from typing import Any

from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.texts import Frozen
from drypoint.host import opaque
from drypoint.ir.graph import Value
from drypoint.pytrace.replay import Replay
from drypoint.pytrace.sources import Source

Objects = Mapping[int, tuple[Any, Value]]  # by id: the opaque objects that operators gave, and their values


def source_of(
    replay: Replay,
    value: Any,
    *,
    objects: Objects,
    tensor: Callable[[TracedTensor], Source],
    number: Callable[[Any], Any],
    handle: Callable[[Value], Source],
) -> Source | None:
    """The source of what `value` stands for, or None if it is no stand-in.

    The three functions give the sources of a tensor, of a number, and of the handle on one of the `objects`.
    """
    if type(value) is TracedTensor:
        return tensor(value)
    if type(value) is Deferred:
        return Source("{0}(*{1})", value.function, replay.build(value.args))
    if type(value) is Frozen:
        return Source("{0}({1})", value.shown, replay.build(value.tensor))
    if id(value) in objects:
        _, held = objects[id(value)]
        return Source("{0}({1})", opaque.content, handle(held))
    return number(value) if node_of(value) else None
