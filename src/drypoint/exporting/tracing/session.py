"""One export: the paths that it records, and the program that they add up to."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from drypoint._errors import CaptureError, Category
from drypoint.capture.branches.joiner import Joiner
from drypoint.capture.loops.lessons import obstacles
from drypoint.capture.recording import Refused, attempt
from drypoint.capture.symbolic import periods
from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.origins import Traces, origin_of
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.tracing.explorer import (
    Answers,
    Branching,
    Crowded,
    DeadEnd,
    Explorer,
    Joins,
    PathEnd,
    PathGraph,
    Restart,
)
from drypoint.exporting.tracing.memory import Memory
from drypoint.exporting.tracing.policy import PathPolicy
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.tracing.state_names import StateSlot
from drypoint.exporting.transform.interface import assemble
from drypoint.host import opaque
from drypoint.ir import sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.edit import needed_for
from drypoint.ir.graph import Graph, Input, Output, Value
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


class Session(Export):
    """Records the paths of an export, and joins them. `memory` has what the code keeps from call to call."""

    policy_class = PathPolicy

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, kept: Iterable[str]
    ) -> None:
        super().__init__(function, args, kwargs, dynamic_shapes, kept)
        self.memory = Memory(self)
        self._sizes: dict[str, sizes.Size] = {}  # what each declared symbol has become
        self._joins = Joins.NONE
        self._untried = Joins.NONE if self.preserved else Joins.ALL  # a `cond` would hide their calls
        self._restrictions: Any = None  # of the sizes, as they were when the memory found its phases

    def record(self, plan: Answers) -> tuple[list[Branching], PathEnd]:
        restrictions = self.findings.knowledge.definitions.copy(), self.findings.lessons, len(self.findings.assumed)
        if restrictions != self._restrictions:
            self._restrictions = restrictions
            self.memory.forget_phases()
        policy = self.policy_class(self, self.memory, plan)
        tracer = TorchTracer(Graph(self.name), policy)
        tracer.joiner = Joiner(tracer, Joins.ON_VALUES in self._joins, self._joins_on_sizes) if self._joins else None
        try:
            outcome = attempt(tracer, policy.record)
            if policy.symbols.meets_remainder and Joins.ON_REMAINDERS in self._untried:
                raise Crowded(Joins.ON_REMAINDERS)
            if policy.restarting or (isinstance(outcome, Refused) and self.memory.learns_from_failure(policy.path)):
                raise Restart
            if isinstance(outcome, Refused) and self._blames_loop(tracer, policy, outcome):
                self.findings.lessons += 1
                raise Restart
            if isinstance(outcome, Refused) and tracer.joiner and not outcome.error:
                if tracer.joiner.learn_from(outcome.refusal.cause):
                    raise Restart
            self._sizes = policy.symbols.declared
            if isinstance(outcome, Refused):
                error = policy.error_for(outcome)
                return policy.forks.taken, DeadEnd(error, eager=error is outcome.error)
            return policy.forks.taken, outcome
        finally:
            tracer.close()

    def _joins_on_sizes(self, condition: Condition) -> bool:
        is_periodic = periods.answer_at_round_sizes(condition) is not None
        return (Joins.ON_REMAINDERS if is_periodic else Joins.ON_THRESHOLDS) in self._joins

    @staticmethod
    def _blames_loop(tracer: TorchTracer, policy: PathPolicy, refused: Refused) -> bool:
        """Whether to try again with a loop unrolled. On one side of a fork, an error may well be eager's own."""
        if refused.error and not (tracer.loops.open and policy.symbols.faithful):
            return False
        return tracer.loops.learn_from(refused.refusal)

    def blame_loops(self, error: CaptureError) -> None:
        """Add to an error why loops were unrolled, which may be what has led to it."""
        category, problem, *rest = error.args
        found = obstacles(self.findings.knowledge).items()
        causes = [
            f"The loop at {place} is unrolled because of {cause}." for place, cause in found if cause not in problem
        ]
        error.args = (category, "\n  ".join([problem, *causes]), *rest)

    def program(self) -> ExportedProgram:
        """Branches are joined as they are recorded once their paths look to be many, or a loop seems to need that."""
        declared, fallbacks = copy.deepcopy(self.findings), list[Joins]()
        while True:
            try:
                return self._program()
            except Crowded as crowded:
                fallbacks.append(self._joins)
                self._joins |= crowded.args[0]
            except Exception as error:
                category = error.args[0] if isinstance(error, CaptureError) else None
                if category == Category.DATA_DEPENDENT and Joins.ON_VALUES in self._untried:
                    self._joins |= Joins.ON_VALUES
                elif fallbacks and category in (None, Category.RESTRICTED_DIM):  # a joined size is less well known
                    self._joins, self._untried = fallbacks.pop(), Joins.NONE
                else:
                    raise
            self._untried = self._untried & ~self._joins
            self.findings, self._restrictions = copy.deepcopy(declared), None

    def _program(self) -> ExportedProgram:
        recording = Explorer(self.findings, self.record, self._untried).run()
        if tied := self.findings.tied(self._sizes):
            self.findings = tied
            recording = Explorer(tied, self.record, self._untried).run()
        self.findings.verify(self._sizes)
        graph = Graph(self.name, nodes=recording.nodes)
        graph.outputs = [Output(recording.results[at]) for at, arg in enumerate(recording.leaves) if arg.in_graph]
        entries, needed = self._state(graph, recording)
        if slots := self.memory.buffers.forgotten_among(needed):
            self.memory.make_exact(slots)
            return self._program()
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
        left_out = {
            origin_of(entry.real): entry.names[0]
            for entry, spec in specs.items()
            if spec not in kept and entry.port and isinstance(entry.real, torch.Tensor)
            if recording.results.get(entry.port.value, entry.port.value) is not entry.port.value
        }
        accesses, modules = self.memory.accesses, [*map(weakref.ref, self.catalogue.modules.values())]
        has_phases = self.memory.buffers.has_phase_among(needed)
        program.traces = Traces(accesses.assigned, accesses.read, left_out, has_phases, modules)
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
            raise CaptureError(error.category, f"{error} among the state", hint="make it a dense tensor.") from None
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
