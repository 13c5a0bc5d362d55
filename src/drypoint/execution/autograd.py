"""Give a compiled call's results a gradient history whose backward pass is native code too."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.gradients import Stage
from drypoint.capture.histories import Differentiable
from drypoint.capture.interpreter import ancestors, run_graph, run_nodes
from drypoint.execution.native import Failure, Native
from drypoint.ir import edit
from drypoint.ir.graph import Value

_Tensors = Sequence[Any]
_EXCLUDE = "Exclude the call from compilation with drypoint.disable."


class Link:
    """The backward pass of one recording. Its code is generated for each set of results that gets gradients."""

    def __init__(self, recorded: Differentiable, forward: Native) -> None:
        self.forward = forward
        self.parts: dict[tuple[int, ...], tuple[Native, list[int], list[Value]]] = {}
        self._places = {value: at for at, value in enumerate(recorded.values, len(recorded.leaves + recorded.results))}
        self._inner = recorded.backward.inner_results() if recorded.backward.joined else []

    def __call__(self, recorded: Differentiable, tensors: _Tensors, sizes: dict[str, int]) -> None:
        first = len(recorded.leaves)
        with torch.enable_grad():
            for stage in recorded.stages:
                edges = [tensors[edge if edge >= 0 else first + ~edge] for edge in stage.edges]
                anchor = () if edges else (torch.empty(0, requires_grad=True),)
                CompiledFunction.apply(_Pass(self, recorded, stage, tensors, edges, sizes), *edges, *anchor)

    def part(self, recorded: Differentiable, results: tuple[int, ...]) -> tuple[Native, list[int], list[Value]]:
        if results not in self.parts:
            graph, edges = recorded.backward.part(results)
            saved, first = edit.captured(graph), len(graph.inputs)
            edit.close(graph, saved)
            assert self.forward.executable
            for at, value in enumerate(saved, first):
                strides = recorded.strides[value]
                strides = self.forward.executable.plan.outputs[strides][1] if isinstance(strides, int) else strides
                graph.inputs[at] = graph.inputs[at]._replace(strides=strides)
            used = edit.used_symbols(graph)
            graph.symbols = sorted((s for s in used if s.name not in recorded.backward.own_symbols), key=repr)
            self.parts[results] = Native(graph, self.forward.target), edges, saved
        return self.parts[results]


class _Pass:
    """One autograd node's share of one call."""

    def __init__(
        self, link: Link, recorded: Differentiable, stage: Stage, tensors: _Tensors, edges: _Tensors, sizes: Any
    ) -> None:
        self.link, self.recorded, self.stage, self.sizes, self.tensors = link, recorded, stage, sizes, tensors
        inputs = {value: tensors[at] for value, at in link._places.items() if value.node is None}
        starts = [recorded.leaves[edge] if edge >= 0 else recorded.results[~edge] for edge in stage.edges]
        # For second derivatives. Eager saves only some of these, so a change to one is no error until then.
        self.given: Any = [
            (value, x, torch_internals.version(x)) for value, x in (*inputs.items(), *zip(starts, edges))
        ]
        self.inner = [weakref.ref(tensors[len(recorded.leaves) + number]) for number in link._inner]

    def enter(self) -> tuple[_Tensors, tuple[Any, ...]]:
        """What to save, and the results. It lets go of both, for autograd alone must decide how long they live."""
        tensors, first = self.tensors, len(self.recorded.leaves)
        self.tensors = ()
        saved = [tensors[self.link._places[value]] for value in self.stage.saved]
        return saved, tuple([tensors[first + number] for number in self.stage.results])

    def backward(self, saved: _Tensors, tangents: _Tensors) -> list[Any]:
        if any(x is not None and torch_internals.has_hooks(x) for x in (ref() for ref in self.inner)):
            problem = "a result of a compiled call has a hook or retains its gradient, and other results depend on it"
            raise RuntimeError(f"{problem}. {_EXCLUDE}")
        present = {number: x for number, x in zip(self.stage.results, tangents) if x is not None}
        if not present:
            return [None] * len(self.stage.edges)
        if torch.is_grad_enabled():
            return self._differentiably(present)
        native, edges, needed = self.link.part(self.recorded, tuple(present))
        known = dict(zip(self.stage.saved, saved))
        inputs = [*present.values(), *(known[value] for value in needed)]
        if not torch_internals.keeps_graph():
            self.given = None
        plain = not torch_internals.modes()[-1] and all(
            type(x) is torch.Tensor and x.layout is torch.strided for x in present.values()
        )
        try:
            grads = native.run_on(inputs, dict(self.sizes)) if plain else None
        except Failure:
            grads = None
        found = dict(zip(edges, run_graph(native.graph, inputs, dict(self.sizes)) if grads is None else grads))
        return [found.get(edge) for edge in self.stage.edges]

    def _differentiably(self, present: dict[int, Any]) -> list[Any]:
        """With `create_graph`, the forward graph runs again on torch's kernels, for autograd to differentiate."""
        if self.recorded.inexact:
            raise RuntimeError(f"a compiled call has no second derivatives if {self.recorded.inexact}. {_EXCLUDE}")
        if self.given is None or any(torch_internals.version(x) != version for _, x, version in self.given):
            raise RuntimeError(
                f"a tensor that a compiled call read has been modified by an inplace operation. {_EXCLUDE}"
            )
        count = len(self.given) - len(self.stage.edges)
        values = {value: x.detach() for value, x, _ in self.given[:count]}
        aliases = [x.view_as(x) for _, x, _ in self.given[count:]]  # so that no gradient goes on beyond an edge
        values.update(zip([value for value, _, _ in self.given[count:]], aliases))
        wanted = [self.recorded.results[number] for number in present]
        run_nodes(ancestors(wanted, values), values, dict(self.sizes), set(wanted))
        pairs = [(values[value], x) for value, x in zip(wanted, present.values()) if values[value].requires_grad]
        if not (pairs and aliases):
            return [None] * len(aliases)
        outputs, tangents = zip(*pairs)
        return [*torch.autograd.grad(outputs, aliases, tangents, create_graph=True, allow_unused=True)]


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: _Pass, *edges: torch.Tensor) -> Any:
        saved, results = share.enter()
        ctx.share = share
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        return None, *(ctx.share.backward(ctx.saved_tensors, tangents) or [None])
