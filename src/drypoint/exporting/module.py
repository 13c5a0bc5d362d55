"""Modules that run a program: with the original calling convention, and on flat, lifted inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn

from drypoint._errors import InputError
from drypoint.execution.runner import Runner
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.generators import borrowed_random_state
from drypoint.host.tensors import apart, extent_of
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Output, TensorType
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.parser import parse_graph
from drypoint.ir.printer import print_graph
from drypoint.ir.signature import (
    ConstantArgument,
    GeneratorArgument,
    InputKind,
    InputSpec,
    Interface,
    ScalarArgument,
    TokenArgument,
)
from drypoint.ir.trees import is_wrapper

_LONG_NAMES = {theirs: ours.long_name for ours, theirs in TO_TORCH.items()}


class AsText:
    """A wrapper that is pickled as the text of a graph, which takes no recursion, and comes back as the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __reduce__(self) -> tuple[Callable[[str], Graph], tuple[str]]:
        return parse_graph, (print_graph(self.graph),)


def adopt(leaf: Any, dtype: DType) -> tuple[Any, str, Sequence[int]] | None:
    if not isinstance(leaf, torch.Tensor) or is_wrapper(leaf):
        return None
    name = _LONG_NAMES.get(leaf.dtype) or str(leaf.dtype)
    usable = leaf.is_cpu and leaf.layout is torch.strided
    return leaf, name if usable else f"{name} in a {leaf.layout} tensor on {leaf.device}", leaf.shape


def check_state(spec: InputSpec, expected: TensorType, tensor: Any) -> None:
    if expected.dtype is DType.obj:
        return
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{spec.target}: expected a tensor {expected}, but got a {type(tensor).__name__}")
    if tensor.dtype is not TO_TORCH[expected.dtype] or tensor.shape != expected.shape:
        wanted = f"{TO_TORCH[expected.dtype]} of shape {list(expected.shape)}"
        raise InputError(f"{spec.target}: expected {wanted}, but got {tensor.dtype} of shape {list(tensor.shape)}")


class Holder(nn.Module):
    """Holds state under the names that it had in the original."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def _place(self, spec: InputSpec, value: Any) -> None:
        for name in (spec.target or "", *spec.aliases):
            *path, last = name.split(".")
            owner = self._child(path)
            if spec.kind is InputKind.PARAMETER:
                owner._parameters[last] = (
                    value if isinstance(value, nn.Parameter) else nn.Parameter(value, spec.requires_grad)
                )
            elif spec.kind is InputKind.BUFFER:
                owner._buffers[last] = value
                owner._non_persistent_buffers_set.update([] if spec.persistent else [last])
            else:
                owner._held_constants()[last] = value

    def _child(self, path: Sequence[str]) -> "Holder":
        owner: Any = self
        for name in path:
            if name not in owner._modules:
                owner._modules[name] = self._new_child()
            owner = owner._modules[name]
        return owner

    def _new_child(self) -> "Holder":
        return Holder()

    def _held_constants(self) -> dict[str, Any]:
        return vars(self).setdefault("_constants", {})

    def __getattr__(self, name: str) -> Any:
        held = vars(self).get("_constants", ())
        return held[name] if name in held else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_constants", ()):
            self._held_constants()[name] = value
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: int | str) -> Any:
        """As for the `Sequential`, `ModuleList` or `ModuleDict` that it may stand for."""
        return [*self._modules.values()][key] if isinstance(key, int) and key < 0 else self._modules[str(key)]

    def __iter__(self) -> Any:
        return iter(self._modules.values())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        """A copy into a tensor on the meta device would be lost, so there the loaded tensor takes its place."""
        if any(t is not None and t.is_meta for t in (*self._parameters.values(), *self._buffers.values())):
            local_metadata = {**local_metadata, "assign_to_params_buffers": True}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


def fetch(root: nn.Module, path: Sequence[str]) -> Any:
    """The state at `path` today. Its names may be those of a module's own attributes, so its tables are read."""
    owner: Any = root
    for name in path[:-1]:
        owner = owner._modules[name]
    found = owner._parameters.get(path[-1])
    if found is None and (found := owner._buffers.get(path[-1])) is None:
        return vars(owner).get("_constants", {})[path[-1]]
    return found


def usable_state(spec: InputSpec, expected: TensorType, value: Any) -> Any:
    check_state(spec, expected, value)
    if expected.dtype is not DType.obj and not value.is_cpu:
        cure = "load it with program.load_state_dict(...)" if value.is_meta else "move it to the CPU"
        raise RuntimeError(f"{spec.target} is on the {value.device} device: {cure} before running the program")
    return value


class FixedMode(nn.Module):
    def train(self, mode: bool = True) -> NoReturn:
        raise NotImplementedError("the mode was fixed at export: call train() on the model, and export it again")

    def eval(self) -> NoReturn:
        raise NotImplementedError("the mode was fixed at export: call eval() on the model, and export it again")


class ProgramModule(FixedMode, Holder):
    def __init__(self, graph: Graph, interface: Interface, state: Mapping[InputSpec, Any], runner: Runner) -> None:
        super().__init__()
        self._program = _Call(graph, interface, runner)
        for spec, value in state.items():
            self._place(spec, value)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._program(self, args, kwargs)


class _Call:
    """What the copies of a `ProgramModule` share."""

    def __init__(self, graph: Graph, interface: Interface, runner: Runner | None = None) -> None:
        self.interface, self.runner, self.checker = interface, runner or Runner(graph), InputChecker(graph, interface)
        lifted = [(s, p) for s, p in zip(interface.signature.ports, graph.inputs) if s.kind is not InputKind.USER_INPUT]
        given = [port.value for port in graph.inputs[len(lifted) :]]
        self.names = [value.name for value in given]
        self.written = frozenset(at for at, value in enumerate(given) if value in graph.mutations)
        self.random = any(isinstance(spec.arg, GeneratorArgument) for spec, _ in lifted)
        used = {value for node in graph.nodes for value in node.inputs} | {*graph.results(), *graph.mutations}
        self.state = [
            (spec, spec.target.split("."), port.value.type, TO_TORCH.get(port.value.dtype), port.value in used)
            for spec, port in lifted
            if spec.target
        ]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, (AsText(self.runner.graph), self.interface)

    def __call__(self, root: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        values, sizes = self.checker.check(args, kwargs, adopt)
        inputs = []
        for spec, path, expected, dtype, used in self.state:
            value = fetch(root, path)
            if dtype is not None and not (value.dtype is dtype and value.shape == expected.shape and value.is_cpu):
                value = usable_state(spec, expected, value) if used else torch.empty(value.shape, dtype=dtype)
            inputs.append(value)
        if self.written and len(values) > 1:
            _require_apart(values, self.written, self.names)
        if self.random:
            with borrowed_random_state() as state:
                outputs = self.runner([state, *inputs, *values], sizes)
        else:
            outputs = self.runner(inputs + values, sizes)
        return self.interface.result(outputs)


class GraphModule(FixedMode):
    def __init__(self, graph: Graph, interface: Interface) -> None:
        super().__init__()
        self.graph, self._interface, self._checker = graph, interface, InputChecker(graph, interface)
        outputs = [*map(Output, graph.mutations.values()), *graph.outputs]
        self._runner = Runner(Graph(graph.name, graph.inputs, graph.nodes, outputs, {}, graph.symbols))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        """A token may be anything. Random numbers come from torch's generator."""
        if not any(isinstance(spec.arg, GeneratorArgument) for spec in self._interface.signature.input_specs):
            return self._run(inputs, None)
        with borrowed_random_state() as state:
            return self._run(inputs, state)

    def _run(self, inputs: Sequence[Any], random_state: Any) -> tuple[Any, ...]:
        signature = self._interface.signature
        if len(inputs) != len(signature.input_specs):
            names = ", ".join(spec.arg.name for spec in signature.input_specs)
            raise InputError(f"expected {len(signature.input_specs)} flat inputs ({names}), but got {len(inputs)}")
        split = len(inputs) - len(self._interface.user_inputs)
        values, sizes = self._checker.check_leaves(inputs[split:], adopt)
        lifted = [(spec, value) for spec, value in zip(signature.input_specs, inputs[:split]) if spec.arg.in_graph]
        state = [
            usable_state(spec, port.value.type, value) if spec.target else random_state.clone()
            for (spec, value), port in zip(lifted, self.graph.inputs)
        ]
        outputs, results = iter(self._runner(state + values, sizes)), []
        for spec in signature.output_specs:
            if isinstance(spec.arg, ConstantArgument | TokenArgument):
                results.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else torch.empty(0))
            else:
                results.append(next(outputs).item() if isinstance(spec.arg, ScalarArgument) else next(outputs))
            if isinstance(spec.arg, GeneratorArgument):
                random_state.copy_(results[-1])
        return tuple(results)

    def print_readable(self, print_output: bool = True) -> str:
        text = print_graph(self.graph, brief=True)
        if print_output:
            print(text)
        return text


def _require_apart(tensors: Sequence[Any], written: frozenset[int], names: Sequence[str]) -> None:
    """The graph takes its inputs to be distinct."""
    spans = [extent_of(x) if torch.is_tensor(x) else 0 for x in tensors]
    if not apart([x.data_ptr() if size else 0 for x, size in zip(tensors, spans)], spans, written):
        changed = " and ".join(names[at] for at in sorted(written))
        raise InputError(f"{changed}: the program changes it in place, so it may not share memory with another input")
