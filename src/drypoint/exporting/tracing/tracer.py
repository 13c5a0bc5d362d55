"""Record one path of an exported call."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.rules.control_flow import taken_apart
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.tensors.call import Call
from drypoint.capture.tensors.inputs import Input, Inputs
from drypoint.capture.tensors.memory import Storage, TracedTensor, View, view_of
from drypoint.capture.tensors.recipes import Recipe
from drypoint.exporting.tracing import allow_in_graph, preserved, run_time
from drypoint.exporting.tracing.dataless import DatalessTracer
from drypoint.exporting.tracing.explorer import MAX_FORKS, Answers, Branching, PathGraph
from drypoint.exporting.tracing.memory import STEADY
from drypoint.exporting.tracing.path_symbols import PathSymbols
from drypoint.host import internals, opaque
from drypoint.host.internals import TensorBase
from drypoint.host.interpreter import ancestors
from drypoint.ir import control, sizes, trees
from drypoint.ir import pointwise as pw
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph, Location, Node, Value, building, cursor
from drypoint.ir.numbering import Meanings
from drypoint.ir.rewrite import retyped
from drypoint.ir.signature import Argument, ConstantArgument, CustomObjArgument, ScalarArgument, TensorArgument
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source

if TYPE_CHECKING:
    from drypoint.exporting.tracing.session import Export
    from drypoint.exporting.tracing.snapshots import Slot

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

    tracer: ExportTracer

    def lift(self, real: torch.Tensor) -> None:
        if slot := self.tracer.unknown_tensors.get(id(real)):
            self.tracer.export.memory.need(self.tracer, [slot])
        super().lift(real)

    def layout(self, real: torch.Tensor, source: Source) -> View:
        seen, tracer = view_of(real), self.tracer
        if id(real) not in tracer.export.tensors:
            return seen if seen.dense else seen._replace(strides=layout.dense(seen.shape))
        declared = tracer.export.shapes[tracer.export.tensors[id(real)]]
        shape = tuple(tracer.symbols.special(tracer.symbols.general(size)) for size in declared)
        order = layout.memory_order(seen.strides) if seen.dense and not real.is_contiguous() else None
        return seen._replace(shape=shape, strides=layout.dense(shape, order))

    def add_object(self, handle: torch.Tensor, holder: Source, name: str) -> Value:
        return self.tracer.export.object_port(self.tracer.really(opaque.content, handle), name)

    def _storage(self, real: torch.Tensor, seen: View, name: str | Source) -> Storage:
        tracer, source = self.tracer, self.tracer.known[id(real)]
        port = tracer.export.generator if real is self._states.get(id(torch.default_generator)) else None
        if port is None and any(real is state for state in self._states.values()):
            raise Unsupported("drawing from a generator other than torch's default one", Category.RANDOM)
        port = port or tracer.export.port(real, name, tracer.symbols)
        with building(tracer.graph):
            storage = tracer.recorder.storage(seen, retyped(port, seen.shape))
        storage.outside, storage.serial = real, 0
        self.ports[port] = Input(storage.value, real, source, source, storage)
        return storage


class ExportTracer(DatalessTracer):
    symbols: PathSymbols
    numbers: run_time.StateNumbers

    def __init__(self, export: Export, plan: Answers) -> None:
        super().__init__(Graph(export.name), export.findings.knowledge)
        self.export, self.plan, self.blank_device = export, plan, export.device
        self.symbols, self.inputs = PathSymbols(self, export.findings, plan), _Inputs(self)
        self.numbers = run_time.StateNumbers(self)
        self.evaluator.symbols, self.evaluator.given = self.symbols.values, self.inputs.given
        self.inputs.follows_gradients = export.autograd
        self.forks: list[Branching] = []
        self.markers: list[Node] = []
        self.module_calls: dict[str, Any] = {}
        self.call_counts: collections.Counter[str] = collections.Counter()
        self.restarting = self.in_allowed_call = False
        self.allowed_calls: list[allow_in_graph.AllowedCall] = []
        self._answers: dict[int, bool] = {}
        self._numbers: dict[Any, int] = {}  # equal for values that are computed alike
        self._meaning = Meanings()
        # What the call does to Python's objects.
        self.parts_set: dict[Hashable, tuple[Any, Any]] = {}  # the owner and the key of each field that was written
        self.logs: dict[int, tuple[Any, tuple[Slot, ...]]] = {}  # dicts that got a key computed from those slots
        self.lines: dict[Hashable, Location | None] = {}  # where each place, and each container, was last written
        # What stands in for the state that earlier calls have left.
        self.restored = False
        self.replaced: dict[int, run_time.Forgotten] = {}
        self.unknown_tensors: dict[int, Slot] = {}
        self.rebuilt_arrays: set[int] = set()
        self._in_sizes: list[Slot] = []  # carried numbers that have become sizes

    def start_again(self) -> NoReturn:
        self.restarting = self.refusal is None
        self.refuse("what has been found out")

    def start_again_knowing(self, note: Hashable) -> NoReturn:
        self.notes.add(note)
        self.start_again()

    def has_learned(self) -> bool:
        return self.restarting

    def as_one_node(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(allow_in_graph.record_call, self, name, run)

    def require_device(self, device: torch.device) -> None:
        if device.type == "meta" and self.blank_device is None:
            self.export.device = device
            self.start_again()
        super().require_device(device)

    def has_data(self) -> bool:
        return self.blank_device is None and self.symbols.faithful

    def recipe(self, call: Call, key: Hashable, host: bool) -> Recipe | None:
        """One that was made without a question about sizes serves other paths and other exports as well."""
        key = key, self.blank_device, torch.get_default_dtype(), *call.symbols
        if (recipe := _recipes.get(key)) is None:
            asked = self.symbols.asked
            recipe = super().recipe(call, key, host)
            if recipe and "body" in (recipe.attrs or ()) and asked == self.symbols.asked and not call.study.reads_data:
                if len(_recipes) >= _REMEMBERED:
                    _recipes.clear()
                _recipes[key] = recipe
        return recipe

    def is_visible(self, effect: Callable[..., Any]) -> bool:
        return effect is not print and super().is_visible(effect)

    # Autograd watches only if the code turns out to ask it something. Without it, more operators stay whole.

    def _needs_autograd(self, surely: bool = False) -> None:
        if not self.export.autograd and (surely or torch.is_grad_enabled()):
            self.export.autograd = True
            self.start_again()

    def resolve(self, function: Any) -> Any:
        found = super().resolve(function)
        if self.export.memory.forgotten and id(function) in run_time.GATHERING:
            return functools.partial(run_time.GATHERING[id(function)], self, found)
        return functools.partial(self._with_autograd, function, found) if id(function) in _HISTORY else found

    def _with_autograd(self, function: Any, found: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._needs_autograd(id(function) in _BACKWARD)
        self.export.trains |= function is torch.autograd.backward
        return found(*args, **kwargs)

    def read_slot(self, instance: Any, descriptor: Any, name: str) -> Any:
        if name in ("requires_grad", "grad_fn", "is_leaf") and issubclass(type(instance), TensorBase):
            if type(instance) is TracedTensor or name != "requires_grad":
                self._needs_autograd()
            elif not self.export.autograd:
                return self.really(descriptor.__get__, instance)
        return super().read_slot(instance, descriptor, name)

    # Forks

    def fork(self, predicate: Value, fork: Branching) -> bool:
        if cursor.graph is not self.graph:
            hint = "write it with drypoint.cond, or move it out of there."
            self.stop(Category.NESTED_BRANCH, "this depends on a tensor's value, inside a cond, a loop or a leaf", hint)
        if len(self.forks) < len(self.plan.answers):
            fork = fork._replace(answer=self.plan.answers[len(self.forks)])
        control.check(predicate, error=False, message=control.STEERED)
        self.forks.append(fork)
        self.markers.append(self.graph.nodes[-1])
        if len(self.forks) > MAX_FORKS:
            self.refuse("so many branches")
        return fork.answer

    def number_in(self, tensor: torch.Tensor) -> Any:
        """A counter that a first call has just made is not folded, so that later calls can share its nodes."""
        if self.export.memory.phases[1:] and type(tensor) is TracedTensor and tensor.state.storage.epoch:
            self.evaluator.take_as_varying(tensor.state.read())
        return super().number_in(tensor)

    def decide(self, condition: Value) -> bool:
        return self.unwatched(self._decide, condition)

    def _decide(self, condition: Value) -> bool:
        if self.evaluator.is_constant(condition):
            return super().decide(condition)
        if (number := self.number_of(condition)) not in self._answers:
            self._answers[number] = self.fork(
                condition, Branching(True, self.place(), values=dict(self.symbols.values))
            )
        return self._answers[number]

    def number_of(self, wanted: Value) -> int:
        """A number that is equal for values that are computed alike."""
        numbers = self._numbers
        for node in ancestors([wanted], numbers):
            operands = [numbers.setdefault(value, len(numbers)) for value in node.inputs]
            key = node if node.ordered and "body" not in node.attrs else (self._meaning(node), *operands)
            for position, value in enumerate(node.outputs):
                numbers[value] = numbers.setdefault((key, position), len(numbers))
        return numbers.setdefault(wanted, len(numbers))

    # Modules

    def meet(self, value: Any, source: Source) -> None:
        if issubclass(type(value), torch.nn.Module) and id(value) not in self.export.catalogue.paths:
            self.really(lambda: self.export.catalogue.add_module(value, str(source)))
        super().meet(value, source)

    def path_of(self, module: torch.nn.Module) -> str:
        return self.export.catalogue.paths.get(id(module), self.module_path)

    def call_module(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if id(module) in self.export.preserved:
            return self.unwatched(preserved.preserved_call, self, module, self._caller(module, run), args, kwargs)
        return super().call_module(module, run, args, kwargs)

    def _caller(self, module: torch.nn.Module, run: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        return lambda args, kwargs: DatalessTracer.call_module(self, module, run, args, kwargs)

    # Python's objects

    def learn(self, value: Any, source: Source, vary: bool = False) -> Any:
        if issubclass(type(value), TensorBase):
            self.export.memory.buffers.routes.setdefault(id(value), []).append(source)
        return self.replaced.get(id(found := super().learn(value, source, vary)), found)

    def overwrite(self, mapping: dict[Any, Any], key: Any) -> None:
        if id(mapping) in self.known and kinds.is_constant(key):
            self.lines[id(mapping), (key,)] = self.place()
        super().overwrite(mapping, key)

    def changing(self, container: Any, scramble: bool = False) -> Any:
        self.lines[id(container)] = self.place()
        return super().changing(container, scramble)

    def set_part(self, owner: Any, key: Any, value: Any) -> None:
        if id(owner) in self.known:
            self.parts_set[id(owner), key], self.lines[id(owner), (key,)] = (owner, key), self.place()
        super().set_part(owner, key, value)

    def set_item(self, value: Any, owner: Any, key: Any) -> Any:
        """A log whose keys are a carried counter is left as it is, for as long as nothing reads it."""
        slots = self.unwatched(self.numbers.slots_in, key) if type(key) in kinds.UNKNOWNS else []
        if slots and type(owner) is dict and id(owner) in self.known and self.export.memory.exact.isdisjoint(slots):
            self.logs[id(owner)] = owner, tuple(slots)
            return None
        return super().set_item(value, owner, key)

    def iterator(self, iterator: Any) -> Any:
        if id(iterator) in self.known and not self.overrides(iterator, "__next__"):
            problem = f"{self.known[id(iterator)]} is a {type(iterator).__name__} that moves on from call to call"
            self.stop(Category.CHANGING_STATE, problem, "count with an int, or pass its next item in as an argument.")
        return super().iterator(iterator)

    def name_of_item(self, mapping: dict[Any, Any], key: Any) -> str:
        """What the user would call an entry of a known dict."""
        return str(Source(self._namespaces.get(id(mapping), "{0}[{1}]"), self.known[id(mapping)], key))

    # State that only stand-ins show

    def unknown(self, slot: Slot, cls: type) -> Any:
        """A tensor, a text or a number that the code may hand on, but not look at."""
        if cls is not torch.Tensor:
            return Deferred(cls, functools.partial(self.export.memory.need, self, [slot]), ())
        self.register(tensor := self.really(torch.empty, 0), Source("{0!s}", str(slot)))
        self.unknown_tensors[id(tensor)] = slot
        return tensor

    def size_of(self, value: Value, low: int = -LIMIT) -> sizes.Size:
        self._in_sizes += self.numbers.slots_behind(value)
        return super().size_of(value, low)

    def fix_value(self, value: Value) -> torch.Tensor:
        if (period := self.numbers.periods.get(value)) and cursor.graph is self.graph:  # a path for each value
            taken = next((each for each in range(1, period) if self.decide(pw.eq(value, each))), 0)
            return self.really(torch.tensor, taken)
        if slots := self.numbers.slots_behind(value):
            self.export.memory.need(self, slots)
        return super().fix_value(value)

    def needs_data(self, problem: str) -> NoReturn:
        if self._in_sizes:
            self.export.memory.need_in_sizes(self, self._in_sizes)
        super().needs_data(problem)

    # The call

    def record(self) -> PathGraph:
        export = self.export
        self.symbols.start()
        phase, self.restored = export.memory.begin(self), bool(export.memory.kept)
        leaves = [self._given(number) for number in range(len(export.given))]
        args, kwargs = export.arguments.tree.unflatten(leaves, wrap=self.subclasses.wrapped)
        self.learn(export.function, Source("function", export.label, label="{0!s}"))
        result = self.watched(lambda: self.callee(export.function)(*args, **kwargs))
        self.make_final_checks()
        if changed := [variable.name for variable, tokens in self.pending.items() if tokens]:
            self.stop(
                Category.CHANGING_STATE, f"the context variable {changed[0]} stays changed", "reset it in the call."
            )
        recording = self._outputs(result)
        self._require_same_arguments([*args, *kwargs.values()], leaves, result)
        self._changes_in_place(recording.results)
        export.memory.end(self, phase, recording.results)
        if self.allowed_calls:
            allow_in_graph.fold(self.graph, self.allowed_calls, self.markers, recording.results.values())
        return recording

    def _given(self, number: int) -> Any:
        export, leaf = self.export, self.export.given[number]
        if type(leaf) is int:
            return self.numbers.of_size(self.symbols.special(self.symbols.general(export.shapes[number][0])))
        leaf = self.learn(leaf, Source("{0!s}", export.arguments.paths[number]))
        if isinstance(leaf, torch.Tensor):
            self.inputs.twin(leaf)
        return leaf

    def _outputs(self, result: Any) -> PathGraph:
        leaves, tree = taken_apart(self, result, unwrap=True)
        arguments: list[Argument] = []
        values: dict[Hashable, Value] = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                value = self.value(leaf)
                values[position] = retyped(value, tuple(map(self.symbols.generalised, value.shape)))
                arguments.append(TensorArgument(""))
            elif id(leaf) in self.operators.references:
                values[position] = self.operators.reference(leaf)
                arguments.append(CustomObjArgument("", opaque.get_opaque_type_name(type(leaf))))
            elif opaque.is_opaque_value_type(type(leaf)):
                arguments.append(ConstantArgument("", self.operators.settled(leaf)))
            elif node_of(leaf):
                values[position] = self.numbers.value(leaf)
                arguments.append(ScalarArgument(""))
            elif type(leaf) is Deferred or kinds.is_constant(leaf) or kinds.is_pinned(leaf):
                arguments.append(ConstantArgument("", self.fixed(leaf) if type(leaf) is Deferred else leaf))
            elif id(leaf) in self.known and id(getattr(leaf, "__dict__", None)) not in self.dirty:
                arguments.append(ConstantArgument("", leaf))
            else:
                raise Unsupported(f"returning a {type(leaf).__name__} that the call has made or changed")
        return PathGraph(self.graph.nodes, self.markers, tree, arguments, values, self.module_calls)

    def _require_same_arguments(self, given: list[Any], leaves: list[Any], result: Any) -> None:
        """A program cannot change its caller's lists, dicts and objects. It can return changed copies of them."""
        returned: set[int] = set()

        def is_leaf(part: Any) -> bool:
            returned.add(id(part))
            return isinstance(part, torch.Tensor) or type(part) in kinds.UNKNOWNS or id(part) in self.known

        trees.flatten(result, is_leaf)
        for path in self.export.arguments.changed(given, leaves, returned):
            problem = f"the code changes {path}, and a program cannot change an object of its caller's"
            self.stop(Category.CHANGING_STATE, problem, "return that object, or change its tensors in place.")

    def _changes_in_place(self, results: dict[Hashable, Value]) -> None:
        for port, known in list(self.inputs.ports.items()):
            if (final := self.value(known.real)) is not known.value:
                if (final.dtype, final.shape) != (port.dtype, tuple(map(self.symbols.special, port.shape))):
                    self.stop(Category.CHANGING_STATE, f"{known.holder} goes from {port.type} to {final.type}", STEADY)
                results[port] = retyped(final, port.shape)
