"""Rebuild a program's hierarchy of modules. Each preserved one runs its own stretch of the graph."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from drypoint._errors import InputError
from drypoint.execution.runner import Runner
from drypoint.exporting.module import AsText, Holder, adopt, fetch, usable_state
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.transform.boundaries import edge
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.generators import borrowed_random_state, random_state, set_random_state
from drypoint.ir import sizes
from drypoint.ir.calls import bind_shape
from drypoint.ir.edit import bound_symbols, captured, close, copied, every_node, used_symbols
from drypoint.ir.graph import Graph, Input, IRError, Node, Output, Value
from drypoint.ir.input_checks import InputChecker, leaves_of_call, same_constant
from drypoint.ir.signature import (
    Argument,
    CallSpec,
    ConstantArgument,
    GraphSignature,
    InputKind,
    InputSpec,
    Interface,
    ModuleCallSignature,
    OutputKind,
    OutputSpec,
    SymIntArgument,
)

Sizes = dict[str, int]
# The call that an unflattened module is making of its child, and the sizes so far.
_calling: contextvars.ContextVar[tuple[_Call, Sizes] | None] = contextvars.ContextVar("calling", default=None)


def unflatten(program: ExportedProgram) -> nn.Module:
    """A module with the original's hierarchy. A preserved submodule can be called alone, or be replaced."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"drypoint.unflatten takes an ExportedProgram, not a {type(program).__name__}")
    root = Unflattened()
    for entry in program.module_call_graph[1:]:
        root._child(entry.fqn.partition("@")[0].split("."))
    for spec in program.state_specs:
        root._place(spec, program.state(spec))
    for call in _Calls(program.graph, program.interface).calls:
        module = root._child(call.path)
        vars(module).setdefault("_calls", []).append(call)
    for path, module in root.named_modules():
        vars(module).update(_root=(root,), _path=path)
    return root


class Unflattened(Holder):
    _root: tuple[nn.Module]
    _path: str

    def _new_child(self) -> Holder:
        return Unflattened()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        calls: list[_Call] = vars(self).get("_calls", [])
        if not calls:
            raise RuntimeError(_not_preserved(self._path, "called alone"))
        if (current := _calling.get()) and current[0] in calls:
            return current[0].continued(self._root[0], args, kwargs, current[1])
        errors = []
        for call in calls:
            try:
                values, found = call.checker.check(args, kwargs, adopt)
            except InputError as error:
                errors.append(error)
            else:
                return call.run(self._root[0], values, found)
        raise errors[0]

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get("_modules", {}).get(name)
        if isinstance(old, Unflattened) and old is not value and "_calls" not in vars(old):
            raise RuntimeError(_not_preserved(old._path, "replaced"))
        super().__setattr__(name, value)

    def __setitem__(self, key: int | str, module: nn.Module) -> None:
        setattr(self, [*self._modules][key] if isinstance(key, int) and key < 0 else str(key), module)


def _not_preserved(path: str, use: str) -> str:
    return f"{path} cannot be {use}: name it in preserve_module_call_signature, for an export that calls it"


@dataclass(eq=False)
class _Stretch:
    """Nodes that run as one native call. It is cut out of the graph when the values that others need are known."""

    nodes: list[Node] = field(default_factory=list)
    random: tuple[Value, Value] | None = None  # if it draws: the generator's state before it, and after

    def cut(self, name: str, needed: set[Value]) -> None:
        self.gives = [value for node in self.nodes for value in node.outputs if value in needed]
        graph = copied(Graph(name, nodes=self.nodes, outputs=[*map(Output, self.gives)]), Graph)
        self.takes = captured(graph)
        close(graph, self.takes)
        inside = {*bound_symbols(every_node(graph))} - {*sizes.symbols(tuple(value.shape for value in self.takes))}
        graph.symbols = sorted(used_symbols(graph) - inside, key=repr)
        self.runner = Runner(graph)

    def run(self, known: dict[Value, Any], found: Sizes) -> None:
        """Add what it gives to `known`."""
        if self.random is None:
            self._run(known, found)
            return
        before, after = self.random
        with borrowed_random_state() as state:
            known[before] = state.clone()
            self._run(known, found)
            state.copy_(known[after])

    def _run(self, known: dict[Value, Any], found: Sizes) -> None:
        known.update(zip(self.gives, self.runner([known[value] for value in self.takes], found)))


@dataclass(eq=False)
class _Call:
    """One call of the root, or of a preserved module.

    `loads` are the values that it reads from the modules' state: at its start (under None), and after each call inside.
    `before` is what its caller writes to the state first, and `stores` what it writes itself at its end.
    """

    fqn: str
    interface: Interface
    inputs: Sequence[Value]
    passed: Sequence[Value] = ()
    results: Sequence[Value] = ()
    received: Sequence[Value] = ()
    steps: list[_Stretch | _Call] = field(default_factory=list)
    loads: dict[_Call | None, dict[Value, InputSpec]] = field(default_factory=dict)
    before: dict[InputSpec, Value] = field(default_factory=dict)
    stores: dict[InputSpec, Value] = field(default_factory=dict)
    overwritten: dict[Value, Value] = field(default_factory=dict)  # among the user's inputs
    changing: frozenset[InputSpec] = frozenset()
    among: _Calls | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls.named, (self.among, self.fqn)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @functools.cached_property
    def path(self) -> list[str]:
        return self.fqn.partition("@")[0].split(".") if self.fqn else []

    @functools.cached_property
    def checker(self) -> InputChecker:
        stretches = [step.runner.graph for call in self.within() for step in call.steps if isinstance(step, _Stretch)]
        bound = {symbol for graph in stretches for symbol in bound_symbols(every_node(graph))}
        symbols = [symbol for graph in stretches for symbol in graph.symbols if symbol not in bound]
        try:
            return InputChecker(Graph(self.fqn, [*map(Input, self.inputs)], symbols=symbols), self.interface)
        except IRError as error:
            raise RuntimeError(f"{self.fqn} cannot be called alone, because {error}") from None

    def within(self) -> list[_Call]:
        return [self, *(call for step in self.steps if isinstance(step, _Call) for call in step.within())]

    def continued(self, root: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], found: Sizes) -> Any:
        leaves = leaves_of_call(self.interface.arguments, self.interface.positional, args, kwargs)
        arguments = [spec.arg for spec in self.interface.user_inputs]
        return self.run(root, _checked(f"an argument of {self.fqn}", leaves, arguments, self.inputs, found), found)

    def run(self, root: nn.Module, values: Sequence[Any], found: Sizes) -> Any:
        known = dict(zip(self.inputs, values))
        self._load(root, None, known)
        for step in self.steps:
            if isinstance(step, _Stretch):
                step.run(known, found)
            else:
                self._store(root, step.before, known)
                known.update(zip(step.received, step.make(root, [known[value] for value in step.passed], found)))
                self._load(root, step, known)
        results = [known[value].clone() if value in self.overwritten else known[value] for value in self.results]
        self._store(root, self.stores, known)
        for target, value in [(known[target], known[value].clone()) for target, value in self.overwritten.items()]:
            target.copy_(value)
        return self.interface.result(results)

    def make(self, root: nn.Module, values: Sequence[Any], found: Sizes) -> list[Any]:
        """Call whatever module is at the path today."""
        rest, (in_spec, out_spec) = iter(values), self.interface.call_spec

        def leaf(arg: Argument) -> Any:
            if isinstance(arg, SymIntArgument):
                return sizes.value_at(arg.size, found)
            return arg.value if isinstance(arg, ConstantArgument) else next(rest)

        args, kwargs = in_spec.unflatten([leaf(spec.arg) for spec in self.interface.user_inputs])
        token, leaves = _calling.set((self, found)), list[Any]()
        try:
            out_spec.match(
                root.get_submodule(".".join(self.path))(*args, **kwargs), f"the result of {self.fqn}", leaves
            )
        finally:
            _calling.reset(token)
        arguments = [spec.arg for spec in self.interface.user_outputs]
        return _checked(f"a result of {self.fqn}", leaves, arguments, self.received, found)

    def _find(self, root: nn.Module, spec: InputSpec) -> Any:
        if spec.target is None:
            return random_state()
        names = [name.split(".") for name in (spec.target, *spec.aliases)]
        own = [name for name in names if not any(name[: len(c.path)] == c.path for c in self.within()[1:])]
        return fetch(root, max(own or names, key=lambda name: name[: len(self.path)] == self.path))

    def _load(self, root: nn.Module, after: _Call | None, known: dict[Value, Any]) -> None:
        for value, spec in self.loads.get(after, {}).items():
            state = usable_state(spec, value.type, self._find(root, spec))
            known[value] = state.clone() if spec in self.changing else state

    def _store(self, root: nn.Module, stores: Mapping[InputSpec, Value], known: dict[Value, Any]) -> None:
        for spec, value in stores.items():
            if spec.target is None:
                set_random_state(known[value])
            else:
                self._find(root, spec).detach().copy_(known[value].detach())


class _Calls:
    """All the calls of one program. They are pickled as its graph, and cut out of that again."""

    def __init__(self, graph: Graph, interface: Interface) -> None:
        self.graph, self.interface, self.calls = graph, interface, _cut(graph, interface)
        for call in self.calls:
            call.among = self

    def named(self, fqn: str) -> _Call:
        return next(call for call in self.calls if call.fqn == fqn)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, (AsText(self.graph), self.interface)


def _checked(what: str, leaves: Sequence[Any], args: Sequence[Argument], values: Sequence[Value], found: Sizes) -> list:
    """The leaves that stand for `values`. A symbol that has no value yet takes it from them."""
    for leaf, arg in zip(leaves, args):
        if isinstance(arg, ConstantArgument) and not same_constant(arg.value, leaf):
            raise InputError(f"{what}: expected {arg.value!r}, which was fixed at export, but got {leaf!r}")
    tensors = [leaf for leaf, arg in zip(leaves, args) if arg.in_graph]
    for tensor, value in zip(tensors, values):
        if value.dtype not in TO_TORCH:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{what}: expected a tensor {value.type}, but got a {type(tensor).__name__}")
        shape = bind_shape(value.shape, tensor.shape, found)
        if (tensor.dtype, tensor.shape) != (TO_TORCH[value.dtype], shape):
            wanted = f"{TO_TORCH[value.dtype]} of shape {list(shape)}"
            raise InputError(f"{what}: expected {wanted}, but got {tensor.dtype} of shape {list(tensor.shape)}")
    return tensors


def _interface(call: ModuleCallSignature) -> Interface:
    inputs = [InputSpec(InputKind.USER_INPUT, arg) for arg in call.inputs]
    signature = GraphSignature(inputs, [OutputSpec(OutputKind.USER_OUTPUT, arg) for arg in call.outputs])
    return Interface(signature, CallSpec(call.in_spec, call.out_spec), tuple(call.forward_arg_names))


def _cut(graph: Graph, interface: Interface) -> list[_Call]:
    specs = {spec.arg.name: spec for spec in interface.signature.ports}
    signatures = {entry.fqn: entry.signature for entry in interface.module_calls if entry.signature}
    state = {p.value: specs[p.value.name] for p in graph.inputs if specs[p.value.name].kind is not InputKind.USER_INPUT}
    root = _Call("", interface, [port.value for port in graph.inputs if port.value not in state])
    root.results = [port.value for port in graph.outputs]
    root.stores = {state[target]: value for target, value in graph.mutations.items() if target in state}
    root.overwritten = {target: value for target, value in graph.mutations.items() if target not in state}
    stack = [root]
    for node in graph.nodes:
        call = stack[-1]
        if not (found := edge(node)):
            if not call.steps or not isinstance(call.steps[-1], _Stretch):
                call.steps.append(_Stretch())
            call.steps[-1].nodes.append(node)  # type: ignore[union-attr]
            continue
        changed, count = [specs[name] for name in found.state], found.passed
        stored, loaded = dict(zip(changed, node.inputs[count:])), dict(zip(node.outputs[count:], changed))
        if found.entering:
            inner = _Call(found.fqn, _interface(signatures[found.fqn]), node.outputs[:count], node.inputs[:count])
            inner.before, inner.loads[None] = stored, loaded
            call.steps.append(inner)
            stack.append(inner)
        elif found.fqn == call.fqn:
            call.results, call.received, call.stores = node.inputs[:count], node.outputs[:count], stored
            stack.pop()
            stack[-1].loads[call] = loaded
    calls = root.within()
    if stranded := [call.fqn for call in stack[1:]] or sorted(signatures.keys() - {call.fqn for call in calls}):
        raise RuntimeError(f"cannot unflatten: {stranded[0]} is called inside a branch or a loop of the graph")
    changing = frozenset(spec for call in calls for spec in (*call.stores, *call.before))
    for call in calls:
        call.changing = changing
        _connect(call, state)
    return calls


def _note_draws(call: _Call, random_states: set[Value]) -> None:
    """Tell each stretch that draws where its states of the generator are. `random_states` are those that are loaded."""
    for step, following in zip(call.steps, [*call.steps[1:], None]):
        stores = following.before if isinstance(following, _Call) else call.stores
        if isinstance(step, _Stretch):
            drawn = [spec for spec, value in stores.items() if spec.target is None and value in step.gives]
            for start, spec in zip(random_states.intersection(step.takes), drawn):
                step.random = start, stores.pop(spec)  # the stretch stores it itself


def _connect(call: _Call, state: Mapping[Value, InputSpec]) -> None:
    """Cut out its stretches, and load only the state that they use."""
    inner = [step for step in call.steps if isinstance(step, _Call)]
    stretches = [step for step in call.steps if isinstance(step, _Stretch)]
    loadable = {value: spec for loads in call.loads.values() for value, spec in loads.items()}
    for stores in (call.stores, *(step.before for step in inner)):
        for spec in [spec for spec, value in stores.items() if loadable.get(value) == spec]:
            del stores[spec]  # it is there already
    stored = [*call.stores.values(), *(value for step in inner for value in step.before.values())]
    needed = {*call.results, *call.overwritten.values(), *(value for step in inner for value in step.passed)}
    needed.update(stored)
    needed.update(value for step in stretches for value in captured(Graph("", nodes=step.nodes)))
    for step in stretches:
        step.cut(call.fqn or "forward", needed)
    call.loads = {after: {v: s for v, s in loads.items() if v in needed} for after, loads in call.loads.items()}
    call.loads.setdefault(None, {}).update({value: spec for value, spec in state.items() if value in needed})
    random_states = {value for value, spec in (*loadable.items(), *state.items()) if spec.target is None}
    _note_draws(call, random_states)
    own = {*call.inputs, *(v for step in stretches for v in step.gives), *(v for step in inner for v in step.received)}
    if strays := needed - own - loadable.keys() - state.keys():
        name = min(value.name for value in strays)
        problem = f"{call.fqn or 'the root'} uses {name}, which reaches it neither as an argument nor as a result"
        raise RuntimeError(f"cannot unflatten: {problem}")
