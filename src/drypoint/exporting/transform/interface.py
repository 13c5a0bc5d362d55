"""Tidy a program's graph, and bring its interface up to date with it."""

import dataclasses
from collections.abc import Iterator, Sequence

from drypoint.exporting.transform.boundaries import edge
from drypoint.ir import control
from drypoint.ir import signature as described
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import blocks, every_node, host_calls, passed, prune, used_values
from drypoint.ir.graph import Graph, Node, Value, require
from drypoint.ir.printer import Names, short_name
from drypoint.ir.signature import InputKind, InputSpec, Interface, OutputKind, OutputSpec

_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
    InputKind.TOKEN: OutputKind.TOKEN,
}
_ORDER = (InputKind.TOKEN, *(kind for kind in InputKind if kind not in (InputKind.TOKEN, InputKind.USER_INPUT)))


def drop_unused(graph: Graph) -> None:
    """Prune a graph with its branches and loops. Bound sizes and the edges of modules stay, for its interface."""
    for node in prune(graph, lambda node: node.op is control.bind or edge(node) is not None).nodes:
        for block in blocks(node):
            drop_unused(block)


def name_values(graph: Graph, taken: Sequence[str] = ()) -> None:
    """Give each value a name of its own. The inputs of a branch or a loop are named after their operands."""
    names = Names()
    for name in taken:
        names.give(name, name)
    for port in graph.inputs:
        port.value.name = names.give(port.value, port.value.name)
    for node in graph.nodes:
        for value in node.outputs:
            value.name = names.give(value, value.name or short_name(node))
        for block in blocks(node):
            for port, operand in zip(block.inputs, passed(node)):
                port.value.name = operand.name
            name_values(block)


def _has_effect(node: Node) -> bool:
    call = Call.stored(node.attrs)
    writes = not call.is_aten and call.arguments.written
    return bool(writes or not node.outputs or any(value.dtype is DType.obj for value in node.inputs))


def assemble(graph: Graph, interface: Interface, inputs: Sequence[InputSpec]) -> Interface:
    """`inputs` has a spec for each input of `graph`, by name, and for each of the user's. `graph` is changed in place.

    Of the old `interface`'s signature, only the user's outputs are read.
    """
    drop_unused(graph)
    ports = {port.value.name: port for port in graph.inputs}
    require(len(ports) == len(graph.inputs), "two inputs have one name")
    if strangers := ports.keys() - {spec.arg.name for spec in inputs}:
        require(False, f"nothing gives a value to the new input {min(strangers)!r}")
    used = used_values(graph)

    def stays(spec: InputSpec) -> bool:
        port = ports.get(spec.arg.name)
        return bool(port and (port.value in used or spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)))

    specs = [spec for kind in _ORDER for spec in inputs if spec.kind is kind and stays(spec)]
    specs += [spec for spec in inputs if spec.kind is InputKind.USER_INPUT]
    for spec in specs:
        require(not spec.arg.in_graph or spec.arg.name in ports, f"the user's input {spec.arg.name} is gone")
    graph.inputs = [ports[spec.arg.name] for spec in specs if spec.arg.in_graph]
    tokens = [described.TokenArgument(_unused("token", specs))] * any(map(_has_effect, host_calls(graph)))
    name_values(graph, [arg.name for arg in (*tokens, *(spec.arg for spec in specs)) if not arg.in_graph])

    spec_of = {ports[spec.arg.name].value: spec for spec in specs if spec.arg.in_graph}
    require(graph.mutations.keys() <= spec_of.keys(), "something that is no input is mutated")
    graph.mutations = {value: graph.mutations[value] for value in spec_of if value in graph.mutations}
    outputs = [OutputSpec(OutputKind.TOKEN, token) for token in tokens]
    for target, value in graph.mutations.items():
        spec = spec_of[target]
        require(spec.kind in _MUTATIONS, f"the constant {spec.target} is mutated")
        arg = (described.GeneratorArgument if spec.kind is InputKind.TOKEN else described.TensorArgument)(value.name)
        name = spec.arg.name if spec.kind is InputKind.USER_INPUT else spec.target
        outputs.append(OutputSpec(_MUTATIONS[spec.kind], arg, name))
    returned = _named([spec.arg for spec in interface.user_outputs], [port.value for port in graph.outputs], "outputs")
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, arg) for arg in returned]
    signature = described.GraphSignature([*(InputSpec(InputKind.TOKEN, token) for token in tokens), *specs], outputs)
    result = dataclasses.replace(interface, signature=signature)
    result.module_calls = list(_module_calls(graph, result))
    return result


def _unused(name: str, specs: Sequence[InputSpec]) -> str:
    return _unused(name + "0", specs) if any(spec.arg.name == name for spec in specs) else name


def _named(arguments: Sequence[described.Argument], values: Sequence[Value], what: str) -> list[described.Argument]:
    expected, rest = sum(arg.in_graph for arg in arguments), iter(values)
    require(expected == len(values), f"there are {len(values)} {what} in place of {expected}")
    return [dataclasses.replace(arg, name=next(rest).name) if arg.in_graph else arg for arg in arguments]


def _module_calls(graph: Graph, interface: Interface) -> Iterator[described.ModuleCallEntry]:
    crossing: dict[tuple[str, bool], Sequence[Value]] = {}
    for node in every_node(graph):
        if found := edge(node):
            crossing.setdefault((found.fqn, found.entering), node.outputs[: found.passed])
    inputs, outputs = ([spec.arg for spec in specs] for specs in (interface.user_inputs, interface.user_outputs))
    yield described.ModuleCallEntry(
        "", described.ModuleCallSignature(inputs, outputs, *interface.call_spec, [*interface.positional])
    )
    for entry in interface.module_calls:
        if entry.fqn and (call := entry.signature):
            require({(entry.fqn, True), (entry.fqn, False)} <= crossing.keys(), f"an edge of {entry.fqn} is gone")
            inputs = _named(call.inputs, crossing[entry.fqn, True], f"inputs of {entry.fqn}")
            outputs = _named(call.outputs, crossing[entry.fqn, False], f"outputs of {entry.fqn}")
            yield described.ModuleCallEntry(entry.fqn, dataclasses.replace(call, inputs=inputs, outputs=outputs))
        elif entry.fqn:
            yield entry
