"""Take out of a `cond` the results that its arms only pad or crop at their ends.

`if n % 8: x = pad(x)` then costs what the padding alone does, and can be fused with its neighbours. Where the branch is
not taken, the result's size says that nothing is to be added.
"""

import dataclasses
from typing import NamedTuple

from drypoint.ir import control, ops
from drypoint.ir.edit import drop_unused_operands, prune
from drypoint.ir.graph import Graph, Node, Value, add_node
from drypoint.ir.rewrite import retyped, source
from drypoint.ir.sizes import Shape, maximum


class _Resized(NamedTuple):
    """The operand of an arm at that `position`, padded by `pads` and then cropped."""

    position: int
    pads: list[Node]


def optional_padding(cond: Node) -> list[Value] | None:
    """The results of `cond`, some of them worked out without it. None if none can be."""
    if "binds" in cond.attrs:
        return None
    arms, found = {name: cond.attrs[name] for name in ("then", "otherwise")}, {}
    for number, result in enumerate(cond.outputs):
        yes, no = (_resized(arm, arm.outputs[number].value) for arm in arms.values())
        if yes and no and yes.position == no.position:
            if len({repr(pad.attrs["value"]) for pad in yes.pads + no.pads}) <= 1:
                found[number] = _fitted(cond.inputs[1 + yes.position], result.shape, yes.pads + no.pads)
    if not found:
        return None
    others = [number for number in range(len(cond.outputs)) if number not in found]
    for name, arm in arms.items():
        arms[name] = prune(dataclasses.replace(arm, outputs=[arm.outputs[number] for number in others]))
    drop_unused_operands(rest := add_node(control.cond, cond.inputs, arms))
    found |= dict(zip(others, rest.outputs))
    return [found[number] for number in range(len(cond.outputs))]


def _resized(arm: Graph, value: Value) -> _Resized | None:
    while (crop := source(value, ops.slice_)) and (crop.attrs["start"], crop.attrs["step"]) == (0, 1):
        value = crop.inputs[0]
    pads = []
    while (pad := source(value, ops.pad)) and not any(pad.attrs["low"]):
        pads.append(pad)
        value = pad.inputs[0]
    operands = [port.value for port in arm.inputs]
    return next((_Resized(at, pads) for at, operand in enumerate(operands) if operand is value), None)


def _fitted(x: Value, shape: Shape, pads: list[Node]) -> Value:
    if pads:
        grows = [any(pad.attrs["high"][axis] != 0 for pad in pads) for axis in range(x.rank)]
        high = tuple(maximum(new - old, 0) if may else 0 for old, new, may in zip(x.shape, shape, grows))
        x = ops.pad(x, low=(0,) * x.rank, high=high, value=pads[0].attrs["value"])
    return retyped(x, shape)
