"""Record one call: its graph, the guards under which it applies, and how to finish it from the graph's outputs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from drypoint.capture import torch_internals
from drypoint.capture.memory import Cell, Unsupported, Window, window
from drypoint.capture.python.hooks import PLAIN, active
from drypoint.capture.python.replay import CannotRebuild, Replay
from drypoint.capture.python.sources import Guard, Source, items
from drypoint.capture.python.tracer import Refusal
from drypoint.capture.torch_rules import TorchTracer
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph, IRError, Output, building
from drypoint.ir.sizes import hint, product

__all__ = ["Recording", "Refusal", "Refused", "is_recording", "record"]


@dataclass
class Recording:
    """`wanted` gives a tuple: first the tuple of the addresses of the graph's inputs, then what `finish` needs.

    `finish(that tuple, outputs)` replays the effects and gives the result. `outputs` are allocated by `allocate()`.
    """

    graph: Graph
    guards: list[Guard]
    wanted: Source
    allocate: Callable[[], list[torch.Tensor]]
    finish: Callable[[tuple[Any, ...], list[torch.Tensor]], Any]


@dataclass
class Refused:
    """A call that passes `guards` is likely to be refused again."""

    refusal: Refusal
    guards: list[Guard]


def is_recording() -> bool:
    return active.hooks is not PLAIN


def record(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, freeze: bool
) -> tuple[Any, Recording | Refused]:
    """Make the call, exactly as eager would. Give its result, and the recording."""
    graph, modes = Graph(name), torch_internals.modes()
    tracer = TorchTracer(graph)
    try:
        with building(graph):
            torch_internals.push_mode(tracer.recorder)
            try:
                result = tracer.run(function, args, kwargs, "self" if isinstance(function, torch.nn.Module) else name)
            finally:
                torch_internals.pop_mode()
            if torch_internals.modes() != modes or any(tracer.pending.values()):
                tracer.refuse("leaving a mode of torch's, or a context variable, changed")
            try:
                if not tracer.refusal:
                    return result, _Finisher(tracer).finish(result, freeze)
            except (Unsupported, CannotRebuild, IRError) as error:
                tracer.refuse(str(error))
        assert tracer.refusal
        return result, Refused(tracer.refusal, tracer.guards[: tracer.refusal.guards])
    finally:
        tracer.close()


def apart(addresses: Sequence[int], extents: Sequence[int], written: frozenset[int]) -> bool:
    """Whether no input that is written shares memory with another input."""
    end = written_end = 0
    for start, extent, number in sorted(zip(addresses, extents, itertools.count())):
        if extent and start < (end if number in written else written_end):
            return False
        end = max(end, start + extent)
        written_end = max(written_end, start + extent) if number in written else written_end
    return True


def _view(base: torch.Tensor, seen: Window, shift: int, detach: bool) -> torch.Tensor:
    return (base.detach() if detach else base).as_strided(seen.shape, seen.strides, base.storage_offset() + shift)


class _Finisher:
    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer, self.graph = tracer, tracer.graph
        self.bases: dict[Cell, tuple[Source, Window]] = {}
        self.allocations: list[tuple[Window, bool]] = []

    def finish(self, result: Any, freeze: bool) -> Recording:
        tracer, graph = self.tracer, self.graph
        addresses = [Source("{0}.data_ptr()", source, label="the memory of {0}") for _, source, _ in tracer.inputs]
        tensors: list[Any] = [cell.outside for cell, _, _ in tracer.inputs]
        changed = []
        for number, ((cell, source, version), tensor) in enumerate(zip(tracer.inputs, tensors)):
            port = graph.inputs[number]
            if tensor.numel():
                tracer.guard("{0}", addresses[number], label="{0} is there")
            if cell.value is not port.value:
                graph.mutations[port.value] = cell.value
                tracer.fix_on_input(tensor, "is_inference")
                changed += [tensor] * (torch_internals.version(tensor) != version)
            elif freeze and (isinstance(tensor, torch.nn.Parameter) or id(tensor) in tracer.buffers):
                graph.inputs[number] = port._replace(frozen=True)
                # The storage is kept, so that no other tensor can come to have this address.
                unchanged = (addresses[number], tensor.data_ptr(), source, torch_internals.version, version)
                tracer.guard(
                    "{0} == {1} and {3}({2}) == {4}", *unchanged, tensor.untyped_storage(), label="{2} is unchanged"
                )
        if graph.mutations:
            written = frozenset(number for number, port in enumerate(graph.inputs) if port.value in graph.mutations)
            extents = [hint(layout.span(t.shape, t.stride())) * t.element_size() for t in tensors]
            separate = apart([tensor.data_ptr() for tensor in tensors], extents, written)
            label = f"inputs that are changed in place are {'' if separate else 'not '}apart from the others"
            tracer.guard("{1}({0}, {2}, {3}) is {4}", items(addresses), apart, extents, written, separate, label=label)
            if not separate:
                raise Unsupported("changing an input in place that shares memory with another")
        if changed:  # or a backward pass that saved one would silently use the new values
            tracer.effects.insert(0, (torch_internals.bump_versions, (changed,), {}))
        tracer.guard_identities()
        wanted = [items(addresses)]
        finish = Replay(tracer, wanted, self.tensor).compile(result)
        return Recording(graph, tracer.guards, items(wanted), _allocator(self.allocations), finish)

    def tensor(self, replay: Replay, tensor: Any) -> Source | None:
        """How to rebuild a tensor made in the call: with eager's strides, and a view of what it was a view of."""
        if not isinstance(tensor, torch.Tensor):
            return None
        cell, seen = self.tracer.memory.cell(tensor), window(tensor)
        if type(tensor) is not torch.Tensor or seen.dtype is not cell.base.dtype or tensor.grad_fn is not None:
            raise Unsupported("letting out a tensor subclass, or a view with another dtype,")
        if cell.outside is not None:
            detach = not torch_internals.is_view(tensor) or tensor.requires_grad != cell.outside.requires_grad
            return Source(
                "{0}({1}, {2}, {3}, {4})",
                _view,
                replay.build(cell.outside),
                seen,
                seen.offset - cell.base.offset,
                detach,
            )
        if cell not in self.bases:
            whole = product(seen.shape) == product(cell.base.shape) and seen.offset == cell.base.offset
            whole = whole and all(layout.is_dense(w.shape, w.strides) for w in (seen, cell.base))
            base = seen if whole else cell.base
            self.bases[cell] = (Source("outputs[{0}]", len(self.allocations)), base)
            self.allocations.append((base, tensor.is_inference()))
            self.graph.outputs.append(Output(self.tracer.memory.read(tensor) if whole else cell.value, base.strides))
            if base == seen:
                return self.bases[cell][0]
        source, base = self.bases[cell]
        return Source("{0}({1}, {2}, {3}, False)", _view, source, seen, seen.offset - base.offset)


def _allocator(allocations: Sequence[tuple[Window, bool]]) -> Callable[[], list[torch.Tensor]]:
    def other_mode(*args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.inference_mode(not torch.is_inference_mode_enabled()):
            return torch.empty_strided(*args, **kwargs)

    current = torch.is_inference_mode_enabled()
    recipes: list[Any] = [
        (torch.empty_strided if inference == current else other_mode, w.shape, w.strides, w.dtype)
        for w, inference in allocations
    ]
    return lambda: [empty(shape, strides, dtype=dtype) for empty, shape, strides, dtype in recipes]
