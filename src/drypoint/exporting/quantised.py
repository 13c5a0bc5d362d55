"""Give an exported program integer precision: it then holds the quantised weights in place of the float ones."""

import dataclasses
import itertools
import re
from typing import Any

from drypoint.execution.precision import Precision, Quantiser
from drypoint.exporting.origins import note_derived
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.transform.interface import assemble
from drypoint.ir.graph import Graph
from drypoint.ir.signature import InputKind, InputSpec, TensorArgument

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER)


def quantised(program: ExportedProgram, precision: Precision, model: Any) -> ExportedProgram:
    ports = program.graph_signature.ports
    graph: Graph = program.graph
    fixed = (
        at for at, spec in enumerate(ports) if spec.kind in _WEIGHTS and graph.inputs[at].value not in graph.mutations
    )
    weights = {at: program.state(ports[at]) for at in fixed}
    if (elsewhere := next((at for at, tensor in weights.items() if not tensor.is_cpu), None)) is not None:
        raise ValueError(
            f"precision needs weights on the CPU, and {ports[elsewhere].target} is on {weights[elsewhere].device}"
        )
    result, tensors = Quantiser(precision, model)(graph, weights)
    graph, state = result.graph, {spec: program.state(spec) for spec in program.state_specs}
    used = {*graph.results(), *(value for node in graph.nodes for value in node.inputs)}
    for at in result.positions:
        if graph.inputs[at].value not in used:
            del state[ports[at]]
    taken = {*program.state_dict, *program.constants, *(port.value.name for port in graph.inputs)}
    for prepared, tensor in zip(result.prepared, tensors):
        note_derived(tensor, prepared.key)
        target, prepared.input.name = (
            _unused(prepared.name, taken),
            _unused("b_" + re.sub(r"\W", "_", prepared.name, flags=re.ASCII), taken),
        )
        state[InputSpec(InputKind.BUFFER, TensorArgument(prepared.input.name), target, persistent=True)] = tensor
    state = {dataclasses.replace(spec, requires_grad=False): value for spec, value in state.items()}
    specs = [*state, *(spec for spec in program.graph_signature.input_specs if spec not in program.state_specs)]
    names = {spec.arg.name for spec in specs}
    graph.inputs = [port._replace(frozen=False) for port in graph.inputs if port.value.name in names]
    new = ExportedProgram(graph, assemble(graph, program.interface, specs), {}, {}, program.example_inputs)
    new.traces = program.traces
    for spec in new.state_specs:
        new.adopt(spec, state[spec])
    return new


def _unused(name: str, taken: set[str]) -> str:
    """`name`, numbered if need be. It is then taken."""
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    taken.add(found := next(candidate for candidate in candidates if candidate not in taken))
    return found
