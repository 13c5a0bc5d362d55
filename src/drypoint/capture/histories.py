"""Work out the gradient history of the results that a call lets out."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from drypoint.capture import torch_internals
from drypoint.capture.autograd_rules import leaves_under
from drypoint.capture.gradients import Backward, Stage, record_backward, take_in_views
from drypoint.capture.inputs import Twin
from drypoint.capture.python.sources import Source, items
from drypoint.capture.tensors import Cell, Recorded, Unsupported
from drypoint.ir import edit, sizes
from drypoint.ir.graph import Graph, Value
from drypoint.ir.sizes import Shape

if TYPE_CHECKING:
    from drypoint.capture.finisher import Finisher

# What autograd says of a history that cannot be followed. Eager would say so only when a gradient is asked for.
_LATER_ERRORS = ("a second time", "modified by an inplace operation", "is not implemented", "no autograd formula")


@dataclass
class Differentiable:
    """What it takes to give a call's results their gradient history.

    `link(self, tensors, sizes)` does so. `tensors` are the leaves, then the results, then one for each of `values`.
    """

    backward: Backward
    stages: list[Stage]
    leaves: list[Value]
    results: list[Value]
    values: list[Value]
    strides: dict[Value, Shape | int | None]  # of `values`; an int is the number of an output of the forward graph
    inexact: str  # why differentiating the forward graph would not give eager's second derivatives
    link: Any = None


def _link(differentiable: Differentiable, tensors: tuple[Any, ...], names: tuple[str, ...], values: Any) -> None:
    differentiable.link(differentiable, tensors, dict(zip(names, values)))


class Differentiator:
    def __init__(self, finisher: Finisher) -> None:
        self.finisher, self.t, self.tracked = finisher, finisher.t, finisher.tracked
        self._error = ""  # of the latest backward pass to fail

    def run(self, tensors: list[Recorded], twins: list[Twin], written: set[Cell]) -> Differentiable | None:
        t = self.t
        sources = {id(twin.leaf): functools.partial(self.finisher.replay.build, twin.real) for twin in twins}
        sources |= {id(x): functools.partial(self.finisher.sources.get, id(x)) for x in tensors}
        backward, leaves = None, list[Recorded]()
        while self.tracked and backward is None:
            results = [x for x, _ in self.tracked]
            leaves = [*{id(x): x for x in leaves_under(results) if id(x) in sources and x.requires_grad}.values()]
            backward = self._try_backward(results, leaves) or self._drop_spent()
        if backward is None:
            return None
        values = [x.held.read() for x, _ in self.tracked]
        take_in_views(backward, t.graph, values)
        stages = backward.stages()
        needed = edit.needed_for(t.graph.nodes, values, lambda node: False)
        inputs = [value for node in needed for value in node.inputs if value.node is None]
        kept = list(dict.fromkeys([*(value for stage in stages for value in stage.saved), *inputs]))
        starts = [x.held.cell.value if x.held.outside is not None else x.held.read() for x in leaves]
        strides: dict[Value, Shape | int | None] = {}
        moved = written | {twin.cell for twin in twins if twin.tensor.held.cell is not twin.cell}
        if any(x.held.cell in moved or x.held.cell.epoch for x in leaves):
            t.differs_from_autograd = "a tensor that needs a gradient is changed in place"
        operands = [sources[id(x)]() for x in leaves] + [source for _, source in self.tracked]
        for value in kept:
            port = t.inputs.ports.get(value)
            if port and port.cell and port.cell not in moved:
                strides[value] = port.cell.base.strides
                operands.append(self.finisher.replay.build(port.real))
            else:
                operands.append(
                    Source("outputs[{0}]", self.finisher.output_numbers[value])
                    if value in self.finisher.output_numbers
                    else self.finisher.output(value, None)
                )
                strides[value] = self.finisher.output_numbers[value]
        result = Differentiable(backward, stages, starts, values, kept, strides, t.differs_from_autograd)
        used = edit.used_symbols(Graph("", nodes=[*backward.nodes, *needed])) | {
            *sizes.symbols(tuple(x.shape for x in values + kept))
        }
        used |= {*sizes.symbols((*backward.strides.values(), *(x for x in strides.values() if type(x) is tuple)))}
        symbols = sorted((symbol for symbol in used if symbol.name not in backward.own_symbols), key=repr)
        numbers = items([self.finisher.size(sizes.of(symbol)) for symbol in symbols])
        names = tuple(symbol.name for symbol in symbols)
        self.finisher.first.append(Source("{0}({1}, {2}, {3}, {4})", _link, result, items(operands), names, numbers))
        return result

    def _try_backward(self, results: list[Recorded], leaves: list[Recorded]) -> Backward | None:
        try:
            return record_backward(self.t, results, leaves)
        except RuntimeError as error:
            if not any(text in str(error) for text in _LATER_ERRORS):
                self.t.symbols.fix_all(tuple(edit.used_symbols(self.t.graph)))
                raise Unsupported(f"a backward pass that raises ({error})") from None
            self._error = str(error)
            return None

    def _drop_spent(self) -> None:
        """Results whose history cannot be followed get one that raises as eager's would."""
        spent = 0
        for x, source in list(self.tracked):
            leaves = [*{id(leaf): leaf for leaf in leaves_under([x]) if leaf.requires_grad}.values()]
            if len(self.tracked) + spent == 1 or self._try_backward([x], leaves) is None:
                self.tracked = [pair for pair in self.tracked if pair[0] is not x]
                operands = (torch_internals.failing_backward, self._error, *source.operands)
                self.finisher.first.append(Source("outputs.__setitem__({2}, {0}(outputs[{2}], {1}))", *operands))
                spent += 1
        if not spent:
            raise Unsupported(f"a backward pass that raises ({self._error})")
