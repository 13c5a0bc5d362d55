"""The tensors in which a program keeps the state that the code keeps in Python's objects."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.memory import Storage, View, view_of
from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.tracing.explorer import error_at
from drypoint.exporting.tracing.run_time import Forgotten
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.tracing.snapshots import NUMBERS, Held, Slot, Snapshot
from drypoint.host import internals
from drypoint.host.interpreter import run_graph
from drypoint.host.tensors import apart, extent_of
from drypoint.ir import edit, sizes
from drypoint.ir.calls import Call
from drypoint.ir.graph import Graph, Node, Output, Value
from drypoint.pytrace.sources import Source

_SMALL = 1 << 16  # elements up to which a buffer has memory, though the model is on the meta device


class BufferType(NamedTuple):
    """What two values have in common if one buffer can stand for either. A `trained` one gets gradients."""

    cls: type
    dtype: torch.dtype
    shape: tuple[Any, ...] = ()
    trained: bool = False


class Buffers:
    """Those of one export. Each stands for what a slot holds, and is the same in every recording."""

    def __init__(self, export: Export) -> None:
        self.export, self.catalogue = export, export.catalogue
        self.routes: dict[int, list[Source]] = {}  # the ways in which the code has reached each tensor
        self.table_sources: dict[int, Slot] = {}  # the ids of tensors from which a kept table is worked out again
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._originals: dict[Hashable, torch.Tensor] = {}  # the model's tensors that serve as the buffers of slots
        self._buffer_ids: set[int] = set()
        self._arbitrary: dict[Slot, torch.Tensor] = {}
        self._starts: dict[int, torch.Tensor] = {}
        self._changed_in_place: set[int] = set()
        self._sharing: dict[int, Slot] = {}  # tensors that share memory in eager, but not in the program

    def start_anew(self) -> None:
        """Forget what holds only for the phases that were known."""
        self._originals, self._sharing = {}, {}

    def _buffer(self, t: TorchTracer, slot: Slot | None, kind: BufferType) -> torch.Tensor:
        if (slot, kind) not in self._buffers:
            device = t.blank_device if t.blank_device and math.prod(kind.shape) > _SMALL else "cpu"
            buffer = t.really(torch.zeros, kind.shape, dtype=kind.dtype, device=device, requires_grad=kind.trained)
            if kind.cls is torch.nn.Parameter:
                buffer = t.really(torch.nn.Parameter, buffer, kind.trained)
            module = self.catalogue.owners.get(id(slot.place.owner), "") if slot else ""
            self.catalogue.entry(buffer, str(slot or "phase").removeprefix(f"{module}."), module)
            self._buffers[slot, kind] = buffer
            self._buffer_ids.add(id(buffer))
        return self._buffers[slot, kind]

    def for_phase(self, t: TorchTracer) -> torch.Tensor:
        t.register(buffer := self._buffer(t, None, BufferType(int, torch.int64)), Source("phase"))
        return buffer

    def for_number(self, t: TorchTracer, slot: Slot, cls: type) -> torch.Tensor:
        return self._buffer(t, slot, BufferType(int if cls is int else float, NUMBERS[cls]))

    def for_forgotten(self, t: TorchTracer, slot: Slot) -> torch.Tensor:
        return self._arbitrary.setdefault(slot, self._buffer(t, slot, BufferType(Forgotten, torch.float64)))

    def for_tensor(self, t: TorchTracer, slot: Slot, tensor: torch.Tensor, seen: View) -> torch.Tensor:
        kind = self._type_of(t, tensor, seen)
        return self._originals[slot, kind] if (slot, kind) in self._originals else self._buffer(t, slot, kind)

    def _type_of(self, t: TorchTracer, tensor: torch.Tensor, seen: View) -> BufferType:
        cls, trained = t.class_of(tensor), internals.without_mode(lambda: tensor.requires_grad and tensor.is_leaf)
        trained = trained and (self.export.autograd or cls is torch.nn.Parameter)
        return BufferType(cls, seen.dtype, tuple(seen.shape), trained)

    def take_over(self, t: TorchTracer, slot: Slot, tensor: torch.Tensor) -> bool:
        """Make the tensor that the first call finds in `slot` its buffer, if the code knows it by no other name."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or self._has_other_names(tensor):
            return False
        self._originals[slot, self._type_of(t, tensor, view_of(tensor))] = tensor
        t.register(tensor, Source("{0!s}", str(slot)))
        return True

    def _has_other_names(self, tensor: torch.Tensor) -> bool:
        entry, modules = self.catalogue.entries.get(id(tensor)), self.catalogue.modules
        names = [name.rpartition(".") for name in entry.names] if entry else []
        holders = {(id(modules.get(path)), last) for path, _, last in names}
        return len(holders) > 1 or len({*map(str, self.routes.get(id(tensor), ()))}) > 1

    def is_buffer(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._buffer_ids or any(tensor is original for original in self._originals.values())

    def source_of(self, key: Any, slot: Slot) -> Source:
        """How the code reaches a key of the dict at `slot`."""
        return next(iter(self.routes.get(id(key), ())), None) or Source("{0!s}", f"a key of {slot}")

    def has_taken_over_too_much(self) -> bool:
        """Whether the code has since reached one of the model's tensors by another name."""
        return any(map(self._has_other_names, self._originals.values()))

    def note_sharing(self, t: TorchTracer, stores: list[tuple[torch.Tensor, Slot, Any]]) -> None:
        """Each buffer is memory of its own, though the tensors that they stand for may be views of one another."""
        self._changed_in_place.update(
            id(port.real) for port in t.inputs.ports.values() if port.storage and port.storage.epoch
        )
        staying = {id(buffer) for buffer, _, new in stores if new is buffer}
        holders: dict[Storage, list[int]] = {}
        for buffer, slot, new in stores:
            if isinstance(new, torch.Tensor) and new is not buffer:
                if (storage := t.lifted(new).state.storage) not in holders:
                    base = storage.outside
                    passing = base is None or id(base) in self.export.tensors or self.is_buffer(base)
                    holders[storage] = [id(base)] if id(base) in staying or not passing else []
                holders[storage].append(id(buffer))
                self._sharing |= dict.fromkeys(holders[storage] if holders[storage][1:] else (), slot)

    def start_as_constants(
        self, t: TorchTracer, phases: list[Snapshot], stored: dict[Any, Value], results: dict[Hashable, Value]
    ) -> None:
        """A new tensor that starts as a constant is in its buffer already, so the first call may be like the others."""
        first, *later = [{x.identity for x in phase.values() if x.kind is Held.TENSOR} for phase in phases]
        new, starts = set[Any]().union(*later) - first, {}
        for buffer, value in stored.items():
            if id(buffer) in new and not buffer.is_meta and (origin := t.really(_constant_origin, value)):
                if id(buffer) not in self._starts:  # the first path to ask decides
                    self._starts[id(buffer)] = t.really(torch.Tensor.copy_, t.really(buffer.detach), origin[1])
                if t.really(torch.equal, buffer, origin[1]):
                    starts[origin[0]] = self.export.state_port(buffer)
        edit.replace_uses(t.graph, starts)
        results.update({key: starts.get(value, value) for key, value in results.items()})

    def has_phase_among(self, needed: Collection[Value]) -> bool:
        buffer = self._buffers.get((None, BufferType(int, torch.int64)))
        port = buffer is not None and self.catalogue.entries[id(buffer)].port
        return bool(port and port.value in needed)

    def forgotten_among(self, needed: Collection[Value]) -> list[Slot]:
        """The forgotten sequences that a result depends on, if it needs those inputs."""
        ports = {slot: self.catalogue.entries[id(buffer)].port for slot, buffer in self._arbitrary.items()}
        return [slot for slot, port in ports.items() if port and port.value in needed]

    def require_apart(self, needed: Collection[Value]) -> None:
        """State that is changed in place may share memory with no other state that the program needs."""
        problem = "shares memory with another tensor, and one of them is changed in place"
        hint = "keep a clone() of it, or take the view anew in each call."
        for changed in self._changed_in_place & self._sharing.keys():
            slot = self._sharing[changed]
            raise error_at(Category.CHANGING_STATE, f"{slot} {problem}", slot.place.line, hint)
        for changed in self._changed_in_place & self.table_sources.keys():
            slot = self.table_sources[changed]
            stale = f"{slot} has a size that varies, and is computed from a tensor that is changed in place"
            raise error_at(Category.CHANGING_STATE, stale, slot.place.line, "compute it anew in each call.")
        entries = [
            entry
            for entry in self.catalogue.entries.values()
            if entry.port and entry.port.value in needed and isinstance(entry.real, torch.Tensor)
            if not entry.real.is_meta
        ]
        addresses, spans = [entry.real.data_ptr() for entry in entries], [extent_of(entry.real) for entry in entries]
        written = [at for at, entry in enumerate(entries) if id(entry.real) in self._changed_in_place]
        if not apart(addresses, spans, frozenset(written)):
            name = next(entries[at].names[0] for at in written if not apart(addresses, spans, frozenset([at])))
            raise error_at(Category.CHANGING_STATE, f"{name} {problem}", None, hint)


def _constant_origin(value: Value) -> tuple[Value, torch.Tensor] | None:
    """What a tensor held before it was changed in place, and its contents then, if those are always the same."""
    while (node := value.node) and (call := Call.of(node)):
        written, number = call.arguments.written, node.outputs.index(value)
        if number >= len(written):
            break
        value = node.inputs[written[number]]
    if node is None or node.ordered or len(node.outputs) != 1:
        return None
    graph = node.attrs.get("body") or Graph("", nodes=[node], outputs=[Output(value)])
    if any(map(_varies, graph.nodes)) or any(result.node is None for result in graph.results()):
        return None
    return value, run_graph(graph, [], {})[0]


def _varies(node: Node) -> bool:
    own = all(value.node is not None and not value.node.inputs for value in node.inputs)
    return not own or any(sizes.symbols(tuple(node.attrs.values())))
