"""`ExportedProgram`: a graph, the meaning of its inputs and outputs, and the tensors that it owns."""

from __future__ import annotations

import copy
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from drypoint._errors import VerificationError
from drypoint.capture.symbolic.search import asserted_ranges
from drypoint.execution.runner import Runner
from drypoint.exporting.module import AsText, GraphModule, ProgramModule, check_state
from drypoint.exporting.origins import Traces, copy_of
from drypoint.exporting.summary import Summary, summarise
from drypoint.exporting.transform.decompositions import decompose
from drypoint.exporting.transform.editing import EditableGraph
from drypoint.exporting.transform.interface import assemble
from drypoint.ir import sizes
from drypoint.ir.edit import bound_symbols, copied, every_node, given_symbols
from drypoint.ir.graph import Graph, IRError, Value, require
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.printer import print_graph
from drypoint.ir.signature import CallSpec, GraphSignature, InputKind, InputSpec, Interface, ModuleCallEntry
from drypoint.ir.verifier import verify

_BROKEN = (IRError, AttributeError, TypeError, LookupError, ValueError)  # a pass may leave anything in a graph
_STATE = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.CUSTOM_OBJ)


class ValueRange(NamedTuple):
    lower: int | float
    upper: int | float

    def __repr__(self) -> str:
        return f"[{self.lower}, {self.upper}]"


class Verifier:
    """Checks that a program's graph keeps the rules of the IR, and that its signature and state fit the graph."""

    def __init__(self, dialect: str = "ATEN") -> None:
        self.dialect = dialect

    def __call__(self) -> Verifier:
        return self  # in torch, `program.verifier` is a class: `program.verifier().check(program)`

    def check(self, program: ExportedProgram) -> None:
        try:
            verify(program.graph)
            program.interface.verify(program.graph)
            InputChecker(program.graph, program.interface)
            for spec, port in zip(program.graph_signature.ports, program.graph.inputs):
                if spec.kind in _STATE:
                    require(spec.target in program.home(spec), f"the program lacks its {spec.target}")
                    check_state(spec, port.value.type, program.state(spec))
        except _BROKEN as error:
            raise VerificationError(str(error)) from None


class ExportedProgram:
    """A recorded call that needs none of the original code. `module()` runs it.

    `state_dict` holds the parameters and the persistent buffers. `constants` holds the other buffers, the constant
    tensors and the custom objects.
    """

    __module__ = "drypoint"

    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        state_dict: dict[str, torch.Tensor],
        constants: dict[str, Any],
        example_inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None,
    ) -> None:
        self.graph = EditableGraph(**{field.name: getattr(graph, field.name) for field in dataclasses.fields(Graph)})
        self.interface, self.state_dict, self.constants = interface, state_dict, constants
        self.example_inputs = example_inputs
        self.traces = Traces()  # for `save`, to check programs that share a model

    @property
    def graph_signature(self) -> GraphSignature:
        return self.interface.signature

    @property
    def call_spec(self) -> CallSpec:
        return self.interface.call_spec

    @property
    def module_call_graph(self) -> list[ModuleCallEntry]:
        return self.interface.module_calls

    @property
    def dialect(self) -> str:
        """`ATEN` as exported, and `CORE` once every operator that can be is decomposed."""
        return self.interface.dialect

    @property
    def verifier(self) -> Verifier:
        return Verifier(self.dialect)

    @property
    def tensor_constants(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.constants.items() if isinstance(value, torch.Tensor)}

    @property
    def range_constraints(self) -> dict[str, ValueRange]:
        """By their text: the sizes of the inputs that vary, and the symbols for sizes that depend on data."""
        symbols = [*given_symbols(self.graph), *bound_symbols(every_node(self.graph))]
        found = [*map(sizes.of, symbols), *(size for port in self.graph.inputs for size in port.value.shape)]
        ranges = asserted_ranges(self.graph)
        return {repr(size): ValueRange(*sizes.bounds(size, ranges)) for size in found if isinstance(size, sizes.Sym)}

    @functools.cached_property
    def graph_module(self) -> GraphModule:
        """Takes one argument for each input spec, and gives one result for each output spec. It changes no input."""
        return GraphModule(self.graph, self.interface)

    @functools.cached_property
    def runner(self) -> Runner:
        return Runner(self.graph)

    def home(self, spec: InputSpec) -> dict[Any, Any]:
        return self.state_dict if spec.kind is InputKind.PARAMETER or spec.persistent else self.constants

    def state(self, spec: InputSpec) -> Any:
        return self.home(spec)[spec.target]

    @property
    def state_specs(self) -> list[InputSpec]:
        return [spec for spec in self.graph_signature.input_specs if spec.kind in _STATE]

    def _named(self, kind: InputKind) -> Iterator[tuple[str, Any]]:
        return ((spec.target or "", self.state(spec)) for spec in self.state_specs if spec.kind is kind)

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return self._named(InputKind.PARAMETER)

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return (tensor for _, tensor in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._named(InputKind.BUFFER)

    def buffers(self) -> Iterator[torch.Tensor]:
        return (tensor for _, tensor in self.named_buffers())

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], strict: bool = True, assign: bool = True) -> None:
        """Take these tensors in place of the program's own, for the modules made from now on.

        They may include non-persistent buffers and constants. With `strict`, an unknown key is an error, and so is a
        missing one. Without `assign`, the program takes copies.
        """
        types = {port.value.name: port.value.type for port in self.graph.inputs}
        names = {spec: (spec.target or "", *spec.aliases) for spec in self.state_specs}
        given = {spec: next((state_dict[n] for n in each if n in state_dict), None) for spec, each in names.items()}
        missing = [spec.target for spec, t in given.items() if t is None and self.home(spec) is self.state_dict]
        unknown = sorted(state_dict.keys() - {name for each in names.values() for name in each})
        if strict and (missing or unknown):
            raise RuntimeError(f"the state dict does not fit the program: missing {missing}, unexpected {unknown}")
        loaded = {spec: tensor for spec, tensor in given.items() if tensor is not None}
        for spec, tensor in loaded.items():
            check_state(spec, types[spec.arg.name], tensor)
        for spec, tensor in loaded.items():
            self._own(spec, tensor.detach() if assign else tensor.detach().clone())

    def _own(self, spec: InputSpec, tensor: torch.Tensor) -> None:
        if spec.kind is InputKind.PARAMETER:
            tensor = torch.nn.Parameter(tensor, spec.requires_grad)
        self.home(spec).update(dict.fromkeys((spec.target, *spec.aliases), tensor))

    def adopt(self, spec: InputSpec, value: Any) -> None:
        """Share a tensor or an object of the model's."""
        if spec.kind is InputKind.PARAMETER and value.requires_grad != spec.requires_grad:
            self._own(spec, value.detach())
        else:
            self.home(spec).update(dict.fromkeys((spec.target, *spec.aliases), value))

    def copy_changing_state(self) -> None:
        """Stop sharing with the model, or with another program, the state that a call overwrites."""
        for spec, port in zip(self.graph_signature.ports, self.graph.inputs):
            if spec.kind in _STATE and port.value in self.graph.mutations:
                self._own(spec, copy_of(self.state(spec)))

    def inputs_read(self) -> set[Value]:
        """The inputs of the graph that a call reads or overwrites."""
        graph = self.graph
        used = {*graph.results(), *graph.mutations, *(value for node in graph.nodes for value in node.inputs)}
        return used & {port.value for port in graph.inputs}

    def module(self) -> torch.nn.Module:
        """A module that is called as the original was, and runs native code. It shares the program's state."""
        return ProgramModule(
            self.graph, self.interface, {spec: self.state(spec) for spec in self.state_specs}, self.runner
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("an ExportedProgram is not called itself: use program.module()(*args, **kwargs)")

    def validate(self) -> None:
        """Raise `VerificationError` if the graph, the signature and the state do not make a sound program."""
        self.verifier.check(self)

    def run_decompositions(self, table: Mapping[Any, Callable[..., Any]] | None = None) -> ExportedProgram:
        """A program with each operator in `table` decomposed. The default is `default_decompositions()`."""
        if not isinstance(table, Mapping | None):
            raise TypeError(f"the table must map operators to functions, and is a {type(table).__name__}")
        program = self._after(functools.partial(decompose, table=table), "run_decompositions")
        program.interface.dialect = "CORE" if table is None else self.dialect
        return program

    def transform(self, *passes: Callable[[EditableGraph], Graph | None]) -> ExportedProgram:
        """The program after each pass in turn. A pass edits the copy of the graph that it gets, or returns a graph."""
        program = self
        for each in passes or (lambda graph: graph,):
            if not callable(each):
                raise TypeError(f"a pass is a function of a graph, not a {type(each).__name__}")
            named = getattr(each, "func", each)
            program = program._after(each, f"the pass {getattr(named, '__name__', type(named).__name__)}")
        return program

    def _after(self, change: Callable[[EditableGraph], Graph | None], name: str) -> ExportedProgram:
        graph = copied(self.graph, EditableGraph)
        graph.taken = {*self.state_dict, *self.constants}
        try:
            result = change(graph)
        except IRError as error:
            raise VerificationError(f"{name} broke the graph: {error}") from error
        except Exception as error:
            error.add_note(f"raised in {name}")
            raise
        try:
            result = graph if result is None else result
            require(isinstance(result, Graph), f"it returned a {type(result).__name__}, not a graph")
            verify(result)
            result = result if result is graph else copied(result, Graph)
            interface = assemble(result, self.interface, [*self.graph_signature.input_specs, *graph.lifted])
            program = ExportedProgram(result, interface, {}, {}, self.example_inputs)
            program.traces = self.traces
            for spec in program.state_specs:
                program.adopt(spec, graph.lifted[spec] if spec in graph.lifted else self.state(spec))
            program.validate()
        except (*_BROKEN, VerificationError) as error:
            raise VerificationError(f"{name} broke the graph: {error}") from None
        program.copy_changing_state()
        return program

    def to_fx(self) -> Any:
        """A `torch.fx.GraphModule` that is called as the original was, and runs on torch's kernels."""
        from drypoint.exporting.interop import to_fx

        return to_fx(self.graph, self.interface, {spec: self.state(spec) for spec in self.state_specs})

    def summary(self) -> Summary:
        """Shapes, parameters, FLOPs and activation memory by module, at the sizes of the example."""
        return summarise(self.graph, self.interface)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.interface, self.state_dict, self.constants, self.example_inputs
        return ExportedProgram, (AsText(self.graph), *parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> ExportedProgram:
        parts = copy.deepcopy((self.state_dict, self.constants, self.example_inputs), memo)
        return ExportedProgram(copied(self.graph, Graph), copy.copy(self.interface), *parts)

    def __str__(self) -> str:
        ranges = [f"{name} in {limits}" for name, limits in self.range_constraints.items()]
        ranges += [f"{rule}  # {rule.place}" for rule in self.interface.constraints]
        sections = [print_graph(self.graph, brief=True), f"Graph signature:\n{self.graph_signature}"]
        sections.append("\n  ".join(["Range constraints:", *(ranges or ["none"])]))
        return "ExportedProgram:\n" + textwrap.indent("\n\n".join(sections), "  ")

    def __repr__(self) -> str:
        return f"<ExportedProgram {self.graph.name}: {len(self.graph.nodes)} nodes>"
