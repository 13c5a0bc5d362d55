"""One export: what its paths share, and the program that they add up to."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from drypoint._errors import CaptureError, Category
from drypoint.capture.recording import Refused, attempt
from drypoint.capture.tensors.memory import GENERATOR_STATE
from drypoint.exporting.dims import Dim, read_dynamic_shapes
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.sizes.findings import Findings
from drypoint.exporting.tracing.arguments import ExampleArguments
from drypoint.exporting.tracing.explorer import Answers, Branching, Explorer, PathEnd, PathGraph, Restart
from drypoint.exporting.tracing.memory import Memory
from drypoint.exporting.tracing.path_symbols import PathSymbols
from drypoint.exporting.tracing.state_names import OBJECT, Catalogue, StateSlot
from drypoint.exporting.tracing.tracer import ExportTracer
from drypoint.exporting.transform.interface import assemble
from drypoint.host import opaque
from drypoint.host.dtypes import FROM_TORCH
from drypoint.ir import sizes
from drypoint.ir.edit import needed_for
from drypoint.ir.graph import Graph, Input, Output, TensorType, Value
from drypoint.ir.printer import Names
from drypoint.ir.signature import (
    Argument,
    CallSpec,
    ConstantArgument,
    Constraint,
    CustomObjArgument,
    GeneratorArgument,
    GraphSignature,
    InputKind,
    InputSpec,
    Interface,
    ModuleCallEntry,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from drypoint.pytrace.refusals import Unsupported


class Export:
    """`given` are the leaves of the arguments as the code gets them, and `shapes` their declared sizes.

    `tensors` has the position of each tensor among them, by its id. `memory` has what is kept from call to call.
    """

    tracer_class = ExportTracer

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, kept: Iterable[str]
    ) -> None:
        self.function, self.example = function, (tuple(args), dict(kwargs))
        is_module = isinstance(function, torch.nn.Module)
        self.label = "self" if is_module else getattr(function, "__name__", "function")
        self.name = Names().give(None, "forward" if is_module else self.label)
        self.arguments = arguments = ExampleArguments(function, args, kwargs)
        self.findings, names = Findings(), Names()
        declared = read_dynamic_shapes(dynamic_shapes, arguments.by_name, arguments.groups, arguments.leaves)
        self.findings.reserved = {each.root.__name__ for axes in declared for each in axes if isinstance(each, Dim)}
        self.shapes = [self._declare(*each) for each in zip(declared, arguments.leaves, arguments.paths)]
        self.given = [_own(leaf) for leaf in arguments.leaves]
        self.tensors = {id(leaf): at for at, leaf in enumerate(self.given) if isinstance(leaf, torch.Tensor)}
        self.input_names = [names.give(at, path) for at, path in enumerate(arguments.paths)]
        self.generator = Value(GENERATOR_STATE.type, None, names.give(None, "rng_state"))
        self.catalogue = Catalogue(function, names)
        self.preserved = {id(self._submodule(path)): path for path in kept}
        self.device: torch.device | None = None
        self.autograd = self.trains = False
        self.memory = Memory(self.catalogue)
        self.warnings: dict[str, None] = {}
        self._ports: dict[tuple[int, TensorType], Value] = {}
        self._sizes: dict[str, sizes.Size] = {}  # what each declared symbol has become
        self._restrictions: Any = None  # of the sizes, as they were when the memory found its phases

    def _declare(self, axes: list[Any], leaf: Any, path: str) -> sizes.Shape:
        if type(leaf) is int:
            return (self.findings.declare(axes[0], leaf, path),)
        return tuple(self.findings.declare(each, leaf.shape[at], f"{path}.shape[{at}]") for at, each in enumerate(axes))

    def _submodule(self, path: str) -> torch.nn.Module:
        if not path or path not in self.catalogue.modules:
            some = ", ".join([name for name in self.catalogue.modules if name][:12]) or "none"
            raise ValueError(f"preserve_module_call_signature: there is no submodule {path!r}; there are {some}")
        return self.catalogue.modules[path]

    def port(self, real: torch.Tensor, label: object, symbols: PathSymbols) -> Value:
        if (at := self.tensors.get(id(real))) is None:
            return self.catalogue.port(self.catalogue.entry(real, label)).value
        return self._user_port(at, tuple(map(symbols.general, self.shapes[at])))

    def object_port(self, reference: Any, label: str) -> Value:
        at = next((at for at, leaf in enumerate(self.given) if leaf is reference), None)
        if at is None:
            return self.catalogue.port(self.catalogue.entry(reference, label)).value
        return self._object_input(at)

    def _object_input(self, at: int) -> Value:
        return self._ports.setdefault((at, OBJECT), Value(OBJECT, None, self.input_names[at]))

    def _user_port(self, at: int, shape: sizes.Shape) -> Value:
        if self.given[at].dtype not in FROM_TORCH:
            raise Unsupported(f"a tensor of {self.given[at].dtype}")
        type = TensorType(FROM_TORCH[self.given[at].dtype], shape)
        return self._ports.setdefault((at, type), Value(type, None, self.input_names[at]))

    def record(self, plan: Answers) -> tuple[list[Branching], PathEnd]:
        restrictions = self.findings.knowledge.definitions.copy(), self.findings.lessons, len(self.findings.assumed)
        if restrictions != self._restrictions:
            self._restrictions = restrictions
            self.memory.forget_phases()
        tracer = self.tracer_class(self, plan)
        try:
            outcome = attempt(tracer, tracer.record)
            if tracer.restarting or (isinstance(outcome, Refused) and self.memory.learns_from_failure(tracer)):
                raise Restart
            self._sizes = tracer.symbols.declared
            return tracer.forks, tracer.failure(outcome) if isinstance(outcome, Refused) else outcome
        finally:
            tracer.close()

    def program(self) -> ExportedProgram:
        recording = Explorer(self.findings, self.record).run()
        if tied := self.findings.tied(self._sizes):
            self.findings = tied
            recording = Explorer(tied, self.record).run()
        self.findings.verify(self._sizes)
        graph = Graph(self.name, nodes=recording.nodes)
        graph.outputs = [Output(recording.results[at]) for at, arg in enumerate(recording.leaves) if arg.in_graph]
        entries, needed = self._state(graph, recording)
        if slots := self.memory.buffers.forgotten_among(needed):
            self.memory.make_exact(slots)
            return self.program()
        self.memory.buffers.require_apart(needed)
        specs = {entry: entry.spec(entry.port.value in graph.mutations) for entry in entries if entry.port}
        if self.trains:  # the program takes their gradients itself
            specs = {entry: dataclasses.replace(spec, requires_grad=False) for entry, spec in specs.items()}
        graph.inputs = [Input(self.generator), *(entry.port for entry in entries if entry.port)]
        inputs = [InputSpec(InputKind.TOKEN, GeneratorArgument(self.generator.name)), *specs.values()]
        inputs += [InputSpec(InputKind.USER_INPUT, self._argument(at, graph)) for at in range(len(self.given))]
        shapes = {*sizes.symbols(tuple(port.value.shape for port in graph.inputs))}
        graph.symbols = [s for s in dict.fromkeys(sizes.symbols(tuple(self._sizes.values()))) if s not in shapes]
        program = ExportedProgram(graph, assemble(graph, self._interface(recording), inputs), {}, {}, self.example)
        kept = set(program.state_specs)
        for entry, spec in specs.items():
            if spec in kept:
                program.adopt(spec, entry.real)
        program.copy_changing_state()
        return program

    def _state(self, graph: Graph, recording: PathGraph) -> tuple[list[StateSlot], set[Value]]:
        """Give the graph its mutations. State that no module lists, and that no result depends on, is left out.

        Gives the entries of the state, and the values that the graph needs.
        """
        entries = [entry for entry in self.catalogue.entries.values() if entry.listed or entry.port]
        try:
            optional = {self.catalogue.port(entry).value for entry in entries if not entry.listed}
            for entry in entries:
                self.catalogue.port(entry)
        except Unsupported as error:
            raise CaptureError(
                Category.UNSUPPORTED, f"{error} among the state", hint="make it a dense tensor."
            ) from None
        written: dict[Any, Value] = {k: v for k, v in recording.results.items() if type(k) is Value and k is not v}
        while True:
            graph.mutations = {port: value for port, value in written.items() if port not in optional}
            live = needed_for(graph.nodes, graph.results(), lambda node: node.ordered)
            needed = {*graph.results(), *graph.mutations, *(value for node in live for value in node.inputs)}
            read = optional & needed
            optional -= read
            if read.isdisjoint(written):
                return entries, needed

    def _argument(self, at: int, graph: Graph) -> Argument:
        shape = tuple(sizes.substitute(size, lambda symbol: self._sizes[symbol.name]) for size in self.shapes[at])
        if isinstance(self.given[at], torch.Tensor):
            graph.inputs.append(Input(self._user_port(at, shape)))
            return TensorArgument(self.input_names[at])
        if opaque.is_opaque_reference_type(cls := type(self.given[at])):
            graph.inputs.append(Input(self._object_input(at)))
            return CustomObjArgument(self.input_names[at], opaque.get_opaque_type_name(cls))
        if any(sizes.symbols(shape)):
            return SymIntArgument(self.input_names[at], shape[0])
        return ConstantArgument(self.input_names[at], self.given[at])

    def _interface(self, recording: PathGraph) -> Interface:
        signature = GraphSignature([], [OutputSpec(OutputKind.USER_OUTPUT, arg) for arg in recording.leaves])
        constraints = tuple(
            Constraint(condition.gap, condition.relation, str(reason.place or ""))
            for condition, reason in self.findings.constraints.items()
        )
        calls = []
        for path in filter(None, self.catalogue.modules):
            calls.append(ModuleCallEntry(path, recording.modules.get(path)))
            while (fqn := f"{path}@{int(calls[-1].fqn.removeprefix(path).lstrip('@') or 0) + 1}") in recording.modules:
                calls.append(ModuleCallEntry(fqn, recording.modules[fqn]))
        call_spec = CallSpec(self.arguments.tree, recording.structure)
        return Interface(signature, call_spec, self.arguments.positional, constraints, calls)


def _own(leaf: Any) -> Any:
    """A tensor of its own for each argument, so that one that is given twice, or is state too, is a separate input."""
    if not isinstance(leaf, enum.Enum) and (kind := opaque.kind_of(type(leaf))):
        return opaque.stand_in(leaf) if kind == opaque.REFERENCE else copy.deepcopy(leaf)
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, torch.Tensor) else leaf
