"""The policy under which one path of an exported call is recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.rules.numpy import is_numpy_draw
from drypoint.capture.structures import taken_apart
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.inputs import Input, Inputs
from drypoint.capture.tensors.memory import Storage, TracedTensor, View, view_of
from drypoint.capture.tensors.policy import ModuleCall
from drypoint.capture.tensors.recipes import Recipe
from drypoint.exporting.dataless import DatalessPolicy
from drypoint.exporting.tracing import allow_in_graph, preserved, run_time
from drypoint.exporting.tracing.explorer import Answers, PathGraph
from drypoint.exporting.tracing.forks import Forks
from drypoint.exporting.tracing.memory import STEADY, Memory
from drypoint.exporting.tracing.path_symbols import PathSymbols
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.tracing.snapshots import Slot
from drypoint.host import internals, opaque
from drypoint.host.internals import TensorBase
from drypoint.ir import pointwise as pw
from drypoint.ir import sizes, trees
from drypoint.ir import strides as layout
from drypoint.ir.graph import Value, building, cursor
from drypoint.ir.rewrite import retyped
from drypoint.ir.signature import Argument, ConstantArgument, CustomObjArgument, ScalarArgument, TensorArgument
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import MISSING, Source

_BACKWARD = {id(torch.autograd.backward), id(torch.autograd.grad)}
_HISTORY = _BACKWARD | {
    id(function)
    for function in (
        internals.apply_function,
        torch.Tensor.register_hook,
        TensorBase.retain_grad,
    )
}
_REMEMBERED = 4096
_recipes: dict[Hashable, Recipe] = {}


class _Inputs(Inputs):
    """Every path uses the same value for an input."""

    def __init__(self, policy: PathPolicy) -> None:
        super().__init__(policy.tracer)
        self.policy, self.export, self.symbols = policy, policy.export, policy.symbols

    def lift(self, real: torch.Tensor) -> None:
        if slot := self.policy.path.unknown_tensors.get(id(real)):
            self.policy.memory.need(self.policy.path, [slot])
        super().lift(real)

    def layout(self, real: torch.Tensor, source: Source) -> View:
        seen = view_of(real)
        if id(real) not in self.export.tensors:
            return seen if seen.dense else seen._replace(strides=layout.dense(seen.shape))
        declared = self.export.shapes[self.export.tensors[id(real)]]
        shape = tuple(self.symbols.special(self.symbols.general(size)) for size in declared)
        order = layout.memory_order(seen.strides) if seen.dense and not real.is_contiguous() else None
        return seen._replace(shape=shape, strides=layout.dense(shape, order))

    def add_object(self, handle: torch.Tensor, holder: Source, name: str) -> Value:
        return self.export.object_port(self.tracer.really(opaque.content, handle), name)

    def _storage(self, real: torch.Tensor, seen: View, name: str | Source) -> Storage:
        tracer, source = self.tracer, self.tracer.known[id(real)]
        port = self.export.generator if real is self._states.get(id(torch.default_generator)) else None
        if port is None and any(real is state for state in self._states.values()):
            raise Unsupported("drawing from a generator other than torch's default one", Category.RANDOM)
        port = port or self.export.port(real, name, self.symbols)
        with building(tracer.graph):
            storage = tracer.recorder.storage(seen, retyped(port, seen.shape))
        storage.outside, storage.serial = real, 0
        self.ports[port] = Input(storage.value, real, source, source, storage)
        return storage


class PathPolicy(DatalessPolicy):
    """The answers of `export`: a question that the inputs decide is a fork, and this path takes the side in `plan`."""

    symbols: PathSymbols
    numbers: run_time.StateNumbers

    def __init__(self, export: Export, memory: Memory, plan: Answers) -> None:
        super().__init__(export.findings.knowledge)
        self.export, self.memory, self.plan = export, memory, plan
        self.module_calls = preserved.ModuleCalls(self, export)
        self._in_sizes: list[Slot] = []  # carried numbers that have become sizes

    def make_parts(self) -> None:
        self.forks, self.allowed_calls = Forks(self, self.plan), allow_in_graph.AllowedCalls(self.tracer)
        self.symbols = PathSymbols(self.forks, self.export.findings)
        self.inputs = _Inputs(self)
        self.inputs.follows_gradients = self.export.autograd
        self.path = run_time.PathState(self.export, self.memory, self.symbols)
        self.numbers = self.path.numbers
        self.tracer.observer, self.tracer.blank_device = self.path, self.export.device

    def close(self) -> None:
        vars(self.path).clear()
        super().close()

    def start_again_knowing(self, note: Hashable) -> NoReturn:
        self.tracer.notes.add(note)
        self.start_again()

    def start_again_despite_refusal(self) -> NoReturn:
        self.tracer.refusal = self.tracer.error = self.problem = None
        self.start_again()

    def forget_late_symbols(self) -> None:
        self.export.findings.late.clear()

    def restored_objects(self) -> list[Any]:
        return self.path.objects

    def has_learned(self) -> bool:
        return self.restarting

    def as_one_node(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.allowed_calls.record, name, run)

    def require_device(self, device: torch.device) -> None:
        if device.type == "meta" and self.tracer.blank_device is None:
            self.export.device = device
            self.start_again()
        super().require_device(device)

    def has_data(self) -> bool:
        return self.tracer.blank_device is None and self.symbols.faithful and not self.is_blind

    def recipe(self, call: OperatorCall, key: Hashable, host: bool) -> Recipe | None:
        """One that was made without a question about sizes serves other paths and other exports as well."""
        key = key, self.tracer.blank_device, torch.get_default_dtype(), *call.symbols
        if (recipe := _recipes.get(key)) is None:
            asked = self.symbols.asked
            read = (seen for at, seen in enumerate(call.views) if at not in call.arguments.written)
            with self.symbols.rewriting({size for seen in read for size in seen.shape}):
                recipe = super().recipe(call, key, host)
            if recipe and "body" in (recipe.attrs or ()) and asked == self.symbols.asked and not call.study.reads_data:
                if len(_recipes) >= _REMEMBERED:
                    _recipes.clear()
                _recipes[key] = recipe
        return recipe

    def is_visible(self, effect: Callable[..., Any]) -> bool:
        return effect is not print and super().is_visible(effect)

    # A program has no random generator but torch's. Code may draw from another, as long as nothing needs the result.

    def check_native(self, function: Any) -> None:
        if not is_numpy_draw(function):
            super().check_native(function)

    def variable(self, number: int | float, source: Any) -> Any:
        return Deferred(type(number), functools.partial(self._refuse_noise, "Python's"), ())

    def drawn_by_numpy(self, found: Any, source: Source) -> Any:
        return Deferred(type(found), functools.partial(self._refuse_noise, "NumPy's"), ())

    # Autograd watches only if the code turns out to ask it something. Without it, more operators stay whole.

    def _needs_autograd(self, surely: bool = False) -> None:
        if not self.export.autograd and (surely or torch.is_grad_enabled()):
            self.export.autograd = True
            self.start_again()

    def resolve(self, function: Any, usual: Callable[[Any], Any]) -> Any:
        found = super().resolve(function, usual)
        if self.memory.forgotten and id(function) in run_time.GATHERING:
            return functools.partial(run_time.GATHERING[id(function)], self.path, found)
        return functools.partial(self._with_autograd, function, found) if id(function) in _HISTORY else found

    def _with_autograd(self, function: Any, found: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._needs_autograd(id(function) in _BACKWARD)
        self.export.trains |= function is torch.autograd.backward
        return found(*args, **kwargs)

    def read_autograd_slot(self, tensor: torch.Tensor, descriptor: Any, name: str) -> Any:
        if type(tensor) is TracedTensor or name != "requires_grad":
            self._needs_autograd()
        elif not self.export.autograd:
            return self.tracer.really(descriptor.__get__, tensor)
        return MISSING

    # Values that Python looks at

    def note_number_read(self, tensor: torch.Tensor) -> None:
        """A counter that a first call has just made is not folded, so that later calls can share its nodes."""
        if self.memory.phases[1:] and type(tensor) is TracedTensor and tensor.state.storage.epoch:
            self.tracer.evaluator.take_as_varying(tensor.state.read())

    def decide(self, condition: Value) -> bool:
        return self.tracer.unwatched(self._decide, condition)

    def _decide(self, condition: Value) -> bool:
        return super().decide(condition) if self.is_constant(condition) else self.forks.decide(condition)

    def size_of(self, value: Value, low: int = -LIMIT) -> sizes.Size:
        self._in_sizes += self.numbers.slots_behind(value)
        return super().size_of(value, low)

    def fix_value(self, value: Value) -> torch.Tensor:
        if (period := self.numbers.periods.get(value)) and cursor.graph is self.tracer.graph:  # a path for each value
            taken = next((each for each in range(1, period) if self.decide(pw.eq(value, each))), 0)
            return self.tracer.really(torch.tensor, taken)
        if slots := self.numbers.slots_behind(value):
            self.memory.need(self.path, slots)
        return super().fix_value(value)

    def needs_data(self, problem: str) -> NoReturn:
        if self._in_sizes:
            self.memory.need_in_sizes(self.path, self._in_sizes)
        super().needs_data(problem)

    # Modules

    def meet(self, value: Any, source: Source) -> None:
        if issubclass(type(value), torch.nn.Module) and id(value) not in self.export.catalogue.paths:
            self.tracer.really(lambda: self.export.catalogue.add_module(value, str(source)))
        super().meet(value, source)

    def path_of(self, module: torch.nn.Module) -> str:
        return self.export.catalogue.paths.get(id(module), self.tracer.module_path)

    def call_module(self, module: torch.nn.Module, usual: ModuleCall, args: Any, kwargs: Any) -> Any:
        if id(module) in self.export.preserved:
            return self.tracer.unwatched(preserved.preserved_call, self.module_calls, module, usual, args, kwargs)
        return usual(args, kwargs)

    # The call

    def record(self) -> PathGraph:
        export = self.export
        self.symbols.start()
        phase, self.path.restored = self.memory.begin(self.path), bool(self.memory.kept)
        leaves = [self._given(number) for number in range(len(export.given))]
        args, kwargs = export.arguments.tree.unflatten(leaves, wrap=self.tracer.subclasses.wrapped)
        self.tracer.learn(export.function, Source("function", export.label, label="{0!s}"))
        result = self.tracer.watched(lambda: self.tracer.callee(export.function)(*args, **kwargs))
        self.tracer.make_final_checks()
        if changed := [variable.name for variable, tokens in self.tracer.pending.items() if tokens]:
            self.stop(
                Category.CHANGING_STATE, f"the context variable {changed[0]} stays changed", "reset it in the call."
            )
        recording = self._outputs(result)
        self._require_same_arguments([*args, *kwargs.values()], leaves, result)
        self._changes_in_place(recording.results)
        self.memory.end(self.path, phase, recording.results)
        if self.allowed_calls.made:
            allow_in_graph.fold(
                self.tracer.graph, self.allowed_calls.made, self.forks.markers, recording.results.values()
            )
        return recording

    def _given(self, number: int) -> Any:
        export, leaf = self.export, self.export.given[number]
        if type(leaf) is int:
            return self.numbers.of_size(self.symbols.special(self.symbols.general(export.shapes[number][0])))
        leaf = self.tracer.learn(leaf, Source("{0!s}", export.arguments.paths[number]))
        if isinstance(leaf, torch.Tensor):
            self.inputs.twin(leaf)
        return leaf

    def _outputs(self, result: Any) -> PathGraph:
        leaves, tree = taken_apart(self.tracer, result, unwrap=True)
        arguments: list[Argument] = []
        values: dict[Hashable, Value] = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                value = self.tracer.value(leaf)
                values[position] = retyped(value, tuple(map(self.symbols.generalised, value.shape)))
                arguments.append(TensorArgument(""))
            elif id(leaf) in self.tracer.operators.references:
                values[position] = self.tracer.operators.reference(leaf)
                arguments.append(CustomObjArgument("", opaque.get_opaque_type_name(type(leaf))))
            elif opaque.is_opaque_value_type(type(leaf)):
                arguments.append(ConstantArgument("", self.tracer.operators.settled(leaf)))
            elif node_of(leaf):
                values[position] = self.numbers.value(leaf)
                arguments.append(ScalarArgument(""))
            elif type(leaf) is Deferred or kinds.is_constant(leaf) or kinds.is_pinned(leaf):
                arguments.append(ConstantArgument("", self.tracer.fixed(leaf) if type(leaf) is Deferred else leaf))
            elif id(leaf) in self.tracer.known and id(getattr(leaf, "__dict__", None)) not in self.tracer.dirty:
                arguments.append(ConstantArgument("", leaf))
            else:
                raise Unsupported(f"returning a {type(leaf).__name__} that the call has made or changed")
        return PathGraph(
            self.tracer.graph.nodes, self.forks.markers, tree, arguments, values, self.module_calls.signatures
        )

    def _require_same_arguments(self, given: list[Any], leaves: list[Any], result: Any) -> None:
        """A program cannot change its caller's lists, dicts and objects. It can return changed copies of them."""
        returned: set[int] = set()

        def is_leaf(part: Any) -> bool:
            returned.add(id(part))
            return isinstance(part, torch.Tensor) or type(part) in kinds.UNKNOWNS or id(part) in self.tracer.known

        trees.flatten(result, is_leaf)
        for path in self.export.arguments.changed(given, leaves, returned):
            problem = f"the code changes {path}, and a program cannot change an object of its caller's"
            self.stop(Category.CHANGING_STATE, problem, "return that object, or change its tensors in place.")

    def _changes_in_place(self, results: dict[Hashable, Value]) -> None:
        for port, known in list(self.inputs.ports.items()):
            if (final := self.tracer.value(known.real)) is not known.value:
                if (final.dtype, final.shape) != (port.dtype, tuple(map(self.symbols.special, port.shape))):
                    self.stop(Category.CHANGING_STATE, f"{known.holder} goes from {port.type} to {final.type}", STEADY)
                results[port] = retyped(final, port.shape)
