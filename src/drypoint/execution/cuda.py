"""Run a graph on an accelerator: on torch's kernels, and as a CUDA graph if the user has asked for that."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from drypoint.capture.tensors import devices
from drypoint.execution.cuda_replay import Addresses, NotReplayable, Split, split
from drypoint.execution.native import Native, RunFailed
from drypoint.host import internals
from drypoint.host.calls import laid_out
from drypoint.host.interpreter import CheckFailed, run_node, run_nodes
from drypoint.ir import control, ops, sizes
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph, Node, Value
from drypoint.ir.kernels import Target
from drypoint.ir.plan import Check
from drypoint.ir.sizes import Shape

_MAX_REPLAYS = 8  # one for each set of sizes
_COPIED = "keep it in one tensor that you fill in place, and pass that to drypoint.mark_static_address."
_capturing = threading.Lock()  # torch allows one capture at a time in a process


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream that captures run on. Left to itself, torch takes one for all devices, on the first that it meets."""
    return torch.cuda.Stream(device)


class Cuda:
    """All that is asked of the device itself."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the launches of `work`, which are not made now."""
        graph = torch.cuda.CUDAGraph()
        with (
            _capturing,
            torch.cuda.device(self.device),
            torch.cuda.stream(torch.cuda.current_stream(self.device)),  # a capture that fails does not put it back
            torch.cuda.graph(graph, stream=_side_stream(self.device), capture_error_mode="thread_local"),
        ):
            work()
        return graph.replay


class OnDevice(Native):
    """No code is generated. As in native code, no input changes until the last check has passed."""

    def __init__(self, graph: Graph, target: Target, other_mode: Collection[int], device: torch.device) -> None:
        super().__init__(graph, target, other_mode)
        self.torch_nodes = [node for node in graph.nodes if node.op is control.call]
        self.cuda, self.addresses = Cuda(device), Addresses()
        self._replaying = os.environ.get("DRYPOINT_CUDA_GRAPHS", "0") not in ("", "0")
        self._split: Split | None = None
        self._replays: dict[tuple[int, ...], _Launch | None] = {}  # by sizes: None once it has run with them
        self._lock = threading.Lock()

    @property
    def is_built(self) -> bool:
        return True

    def like(self, graph: Graph) -> Native:
        return OnDevice(graph, self.target, (), self.cuda.device)

    def output_strides(self, number: int) -> Shape:
        value, strides, _ = self.graph.outputs[number]
        return layout.dense(value.shape) if strides is None else strides

    @staticmethod
    def can_read(tensor: torch.Tensor) -> bool:
        return type(tensor) in (torch.Tensor, torch.nn.Parameter) and internals.has_storage(tensor)

    def run_on(self, tensors: Sequence[torch.Tensor], values: dict[str, int]) -> list[Any]:
        return self.run((), values, tensors)

    def run(self, addresses: Sequence[int], values: dict[str, int], owners: Sequence[Any] = ()) -> list[Any]:
        tensors = [torch.tensor(x.value, dtype=torch.float64) if type(x) is ctypes.c_double else x for x in owners]
        inputs = {port.value: x.data for port, x in zip(self.graph.inputs, tensors, strict=True)}
        with self._lock, torch.no_grad(), internals.without_autocast():
            try:
                with devices.undoing_draws(always=False):
                    replay = self._replay_for(tensors, inputs, values) if self._replaying else None
                    results = replay.run(inputs, values) if replay else self._interpret(inputs, values)
            except CheckFailed as failed:
                attrs = failed.node.attrs
                raise RunFailed(Check(attrs["error"], attrs["message"], failed.node.location), None) from None
            except Exception as error:
                raise RunFailed(None, error) from None
            count = len(self.graph.outputs)
            taken = {_memory(x) for x in (*inputs.values(), *(results if replay else ()))}
            outputs = [self._output(number, x, values, taken) for number, x in enumerate(results[:count])]
            _write([inputs[target] for target in self.graph.mutations], results[count:])
            return outputs

    def _output(self, number: int, result: torch.Tensor, values: dict[str, int], taken: set[int]) -> torch.Tensor:
        """In memory of its own, which is none of that `taken`."""
        strides = [sizes.value_at(step, values) for step in self.output_strides(number)]
        shared = _memory(result) in taken or internals.is_view(result) or number in self.other_mode
        with torch.inference_mode(torch.is_inference_mode_enabled() != (number in self.other_mode)):
            output = laid_out(result, strides, copy=shared)
        taken.add(_memory(output))
        return output

    def _interpret(self, inputs: dict[Value, Any], symbols: dict[str, int]) -> list[Any]:
        values, results = dict(inputs), self.graph.results()
        run_nodes(self.graph.nodes, values, symbols, set(results), self._run_node)
        return [values[value] for value in results]

    def _run_node(self, node: Node, operands: list[Any], symbols: dict[str, int]) -> Sequence[Any]:
        """The graph's own constants are made on the host, and follow the operands that they meet."""
        device = self.cuda.device
        if any(x.device == device for x in operands):
            operands = [x.to(device) if _is_constant(value) else x for value, x in zip(node.inputs, operands)]
        return run_node(node, operands, symbols)

    def _replay_for(self, tensors: list[Any], inputs: dict[Value, Any], symbols: dict[str, int]) -> "_Launch | None":
        """None until the addresses have settled, and the kernels have run once at these sizes."""
        there = {number: x for number, x in enumerate(tensors) if self.cuda.holds(x)}
        static = {n for n, x in there.items() if isinstance(x, torch.nn.Parameter) or internals.static_mark(x)}
        binding = self.addresses.bind({number: x.data_ptr() for number, x in there.items()}, static)
        key = (*symbols.values(), *(step for x in there.values() for step in x.stride()))
        if key not in self._replays or binding is None:
            if len(self._replays) < _MAX_REPLAYS:
                self._replays.setdefault(key)
            return None
        if (replay := self._replays[key]) and replay.binding == binding:
            return replay
        self._replays[key], ports = None, [port.value for port in self.graph.inputs]
        try:
            self._split = self._split or split(self.graph, [ports[number] for number in there], self.cuda.device.type)
            copied = [ports[number] for number in sorted(self.addresses.copied)]
            self._replays[key] = _Launch(self, self._split, binding, copied, inputs, symbols)
            self.notes = {f"copies {value.name} at each call, because it keeps moving": _COPIED for value in copied}
        except (NotReplayable, RuntimeError) as error:
            self._replaying, self.notes = False, {f"runs without a CUDA graph, because {error}": ""}
        return self._replays[key]


class _Launch:
    """One captured launch. It knows the bound inputs by their addresses alone, so it keeps none of them alive."""

    def __init__(
        self,
        native: OnDevice,
        parts: Split,
        binding: Any,
        copied: list[Value],
        inputs: dict[Value, Any],
        symbols: dict[str, int],
    ) -> None:
        self.parts, self.binding, device = parts, binding, native.cuda.device
        values = self._on_host(inputs, symbols)
        self.buffers = {value: _buffer(values[value], device) for value in (*copied, *parts.sent)}
        values |= self.buffers
        results, targets = dict[Value, Any](), native.graph.mutations
        news = zip(targets, parts.results[len(parts.results) - len(targets) :])
        self.written = {target: new for target, new in news if target in parts.resident and target not in copied}

        def work() -> None:
            with device:
                run_nodes(parts.device, values, dict(symbols), set(parts.results))
            changed = {_memory(inputs[target]) for target in self.written}
            for value in parts.resident.intersection(parts.results):
                given = value.node is None or _memory(values[value]) in changed
                results[value] = values[value].clone() if given else values[value]
            for target, new in self.written.items():
                inputs[target].copy_(results[new])

        self.launch, self.results = native.cuda.capture(work), results
        self._targets = [None] * (len(parts.results) - len(targets)) + [*targets]

    def _on_host(self, inputs: dict[Value, Any], symbols: dict[str, int]) -> dict[Value, Any]:
        values = dict(inputs)
        run_nodes(self.parts.host, values, symbols, {*self.parts.sent, *self.parts.results})
        return values

    def run(self, inputs: dict[Value, Any], symbols: dict[str, int]) -> list[Any]:
        """As `run_graph`, but with None for the new contents of the inputs that the launch has changed itself."""
        values = self._on_host(inputs, symbols)
        for value, buffer in self.buffers.items():
            buffer.copy_(values[value])
        self.launch()
        values |= self.results
        return [None if target in self.written else values[x] for x, target in zip(self.parts.results, self._targets)]


def _buffer(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return like.to(device, copy=True)


def _is_constant(value: Value) -> bool:
    return value.rank > 0 and value.node is not None and value.node.op in (ops.full, ops.constant)


def _memory(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.untyped_storage().data_ptr()


def _write(targets: list[torch.Tensor], contents: Iterable[Any]) -> None:
    """What one is given may be what another holds now."""
    changed = {*map(_memory, targets)}
    pairs = [
        (x, new.clone() if _memory(new) in changed else new) for x, new in zip(targets, contents) if new is not None
    ]
    for target, new in pairs:
        target.copy_(new)
