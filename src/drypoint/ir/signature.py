"""What the inputs and outputs of an exported graph mean, under the names that torch.export gives them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from drypoint.ir.graph import Graph, require
from drypoint.ir.sizes import Size
from drypoint.ir.trees import Tree


class _Kind(Enum):
    def __eq__(self, other: object) -> bool:
        """Equal to torch's member of the same name too, so that code written for torch.export keeps working."""
        return isinstance(other, Enum) and (type(other).__name__, other.name) == (type(self).__name__, self.name)

    __hash__ = Enum.__hash__


class InputKind(_Kind):
    USER_INPUT = auto()
    PARAMETER = auto()
    BUFFER = auto()
    CONSTANT_TENSOR = auto()
    CUSTOM_OBJ = auto()
    TOKEN = auto()


class OutputKind(_Kind):
    USER_OUTPUT = auto()
    BUFFER_MUTATION = auto()
    PARAMETER_MUTATION = auto()
    USER_INPUT_MUTATION = auto()
    TOKEN = auto()


@dataclass(frozen=True)
class Argument:
    """One with `in_graph` stands for an input, an output or a mutation of the graph."""

    name: str
    in_graph: ClassVar[bool] = True


class TensorArgument(Argument):
    pass


class ScalarArgument(Argument):
    """A Python bool, int or float, which the graph holds as a tensor without axes."""


class GeneratorArgument(Argument):
    """The state of the random number generator. Its kind is `TOKEN`: whoever runs the graph supplies it."""


class TokenArgument(Argument):
    """Says that the graph has effects outside itself. They happen in the order of its nodes."""

    in_graph = False


@dataclass(frozen=True)
class CustomObjArgument(Argument):
    class_fqn: str


@dataclass(frozen=True)
class SymIntArgument(Argument):
    """A Python int among the inputs, which gives a value to a symbol."""

    size: Size
    in_graph = False


@dataclass(frozen=True)
class ConstantArgument(Argument):
    value: Any
    in_graph = False


class Foreign(NamedTuple):
    """A constant that is no Python literal, as a file holds it: the name of its class, and its text."""

    type: str
    text: str


@dataclass(frozen=True)
class InputSpec:
    """`target` is the name of the state. `aliases` are the other names of a tied tensor."""

    kind: InputKind
    arg: Argument
    target: str | None = None
    persistent: bool | None = None
    aliases: tuple[str, ...] = ()
    requires_grad: bool = False


@dataclass(frozen=True)
class OutputSpec:
    """`target` is what a mutation overwrites: the name of the state, or of the user's input."""

    kind: OutputKind
    arg: Argument
    target: str | None = None


def _inputs_to(kind: InputKind) -> Any:
    return property(lambda self: {spec.arg.name: spec.target for spec in self.input_specs if spec.kind is kind})


def _targets(kind: InputKind) -> Any:
    return property(lambda self: tuple(spec.target for spec in self.input_specs if spec.kind is kind))


def _to_mutate(kind: OutputKind) -> Any:
    return property(lambda self: {spec.arg.name: spec.target for spec in self.output_specs if spec.kind is kind})


def _listed(side: str, kind: _Kind) -> Any:
    def shown(arg: Argument) -> Any:
        return arg.value if isinstance(arg, ConstantArgument) else arg.name

    return property(lambda self: tuple(shown(spec.arg) for spec in getattr(self, side) if spec.kind is kind))


@dataclass
class GraphSignature:
    """Tokens come first, and the user's inputs and outputs last.

    The input specs that are `in_graph` are the graph's inputs, in order. The output specs that are, are its mutations
    and then its outputs.
    """

    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]

    parameters = _targets(InputKind.PARAMETER)
    buffers = _targets(InputKind.BUFFER)
    lifted_tensor_constants = _targets(InputKind.CONSTANT_TENSOR)
    lifted_custom_objs = _targets(InputKind.CUSTOM_OBJ)
    inputs_to_parameters = _inputs_to(InputKind.PARAMETER)
    inputs_to_buffers = _inputs_to(InputKind.BUFFER)
    inputs_to_lifted_tensor_constants = _inputs_to(InputKind.CONSTANT_TENSOR)
    inputs_to_lifted_custom_objs = _inputs_to(InputKind.CUSTOM_OBJ)
    buffers_to_mutate = _to_mutate(OutputKind.BUFFER_MUTATION)
    parameters_to_mutate = _to_mutate(OutputKind.PARAMETER_MUTATION)
    user_inputs_to_mutate = _to_mutate(OutputKind.USER_INPUT_MUTATION)
    user_inputs = _listed("input_specs", InputKind.USER_INPUT)
    user_outputs = _listed("output_specs", OutputKind.USER_OUTPUT)
    input_tokens = _listed("input_specs", InputKind.TOKEN)
    output_tokens = _listed("output_specs", OutputKind.TOKEN)

    @property
    def non_persistent_buffers(self) -> tuple[str | None, ...]:
        return tuple(spec.target for spec in self.input_specs if spec.kind is InputKind.BUFFER and not spec.persistent)

    @property
    def ports(self) -> list[InputSpec]:
        """The spec of each input of the graph."""
        return [spec for spec in self.input_specs if spec.arg.in_graph]

    def __str__(self) -> str:
        def line(spec: InputSpec | OutputSpec) -> str:
            target = f" target={spec.target!r}" * (spec.target is not None)
            value = f" = {spec.arg.value!r}" if isinstance(spec.arg, ConstantArgument) else ""
            note = " persistent=False" * (getattr(spec, "persistent", None) is False)
            return f"  {spec.arg.name or '_'}: {spec.kind.name}{target}{note}{value}"

        return "\n".join(["inputs", *map(line, self.input_specs), "outputs", *map(line, self.output_specs)])


class CallSpec(NamedTuple):
    """`in_spec` is the structure of `(args, kwargs)`."""

    in_spec: Tree
    out_spec: Tree


@dataclass
class ModuleCallSignature:
    inputs: list[Argument]
    outputs: list[Argument]
    in_spec: Tree
    out_spec: Tree
    forward_arg_names: list[str]


@dataclass
class ModuleCallEntry:
    """The second call of the module `a.b` is `a.b@1`. Only the root and preserved modules have a signature."""

    fqn: str
    signature: ModuleCallSignature | None = None


class Constraint(NamedTuple):
    """The inputs' sizes must make `size` stand in `relation` (==, != or >=) to 0, because of the code at `place`."""

    size: Size
    relation: str
    place: str = ""

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"


@dataclass
class Interface:
    """All that a program is, besides its graph and its tensors. `positional` names the arguments, by position."""

    signature: GraphSignature
    call_spec: CallSpec
    positional: tuple[str, ...]
    constraints: tuple[Constraint, ...] = ()
    module_calls: list[ModuleCallEntry] = field(default_factory=list)
    dialect: str = "ATEN"

    @property
    def user_inputs(self) -> list[InputSpec]:
        return [spec for spec in self.signature.input_specs if spec.kind is InputKind.USER_INPUT]

    @property
    def user_outputs(self) -> list[OutputSpec]:
        return [spec for spec in self.signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]

    @property
    def arguments(self) -> dict[str, Tree]:
        """The structure of each argument, by name, in the order of the user's inputs."""
        args, kwargs = self.call_spec.in_spec.children
        return dict(zip((*self.positional[: len(args.children)], *kwargs.keys), args.children + kwargs.children))

    def result(self, outputs: list[Any], classes: bool = True) -> Any:
        """What the call returns, given the graph's outputs. `classes` is as for `Tree.unflatten`."""
        rest = iter(outputs)

        def leaf(arg: Argument) -> Any:
            if isinstance(arg, ConstantArgument):
                return arg.value
            return next(rest).item() if isinstance(arg, ScalarArgument) else next(rest)

        return self.call_spec.out_spec.unflatten([leaf(spec.arg) for spec in self.user_outputs], classes)

    def verify(self, graph: Graph) -> None:
        """Raise `IRError` unless this describes `graph`."""
        signature, (in_spec, out_spec) = self.signature, self.call_spec
        kinds = [tree.kind for tree in in_spec.children]
        require(in_spec.kind == "tuple" and kinds == ["tuple", "dict"], "the inputs are not arguments and keywords")
        require(len(self.arguments) == sum(len(tree.children) for tree in in_spec.children), "arguments lack names")
        require(in_spec.num_leaves == len(self.user_inputs), "the inputs do not fit their structure")
        require(out_spec.num_leaves == len(self.user_outputs), "the outputs do not fit their structure")
        names = [port.value.name for port in graph.inputs]
        require([spec.arg.name for spec in signature.ports] == names, "the signature lists other inputs than the graph")
        require(len(set(names)) == len(names), "two inputs have one name")
        state = [spec for spec in signature.input_specs if spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN)]
        targets = [name for spec in state for name in (spec.target, *spec.aliases)]
        require(all(targets) and len(set(targets)) == len(targets), "the state does not have distinct names")
        require(all(spec.arg.in_graph for spec in state), "some state is not an input of the graph")
        given = [spec for spec in signature.output_specs if spec.arg.in_graph]
        returned = [spec for spec in self.user_outputs if spec.arg.in_graph]
        require(len(returned) == len(graph.outputs), "the signature lists other outputs than the graph")
        require(len(given) - len(returned) == len(graph.mutations), "the signature lists other mutations")
        require(
            all(spec.arg.in_graph or isinstance(spec.arg, ConstantArgument) for spec in self.user_outputs), "bad output"
        )
        for spec, port in zip(returned, graph.outputs):
            require(not isinstance(spec.arg, ScalarArgument) or port.value.shape == (), "a number has axes")
