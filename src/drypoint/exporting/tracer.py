"""Record one path of an exported call."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from drypoint.capture import opaque, torch_internals
from drypoint.capture.calls import Call
from drypoint.capture.control_flow import taken_apart
from drypoint.capture.inputs import Input, Inputs, apart, extent_of
from drypoint.capture.interpreter import ancestors
from drypoint.capture.numbers import Deferred, node_of
from drypoint.capture.python import kinds
from drypoint.capture.python.sources import MISSING, Source
from drypoint.capture.recipes import Recipe
from drypoint.capture.tensors import Cell, Recorded, Unsupported, Window, window_of
from drypoint.capture.torch_internals import TensorBase
from drypoint.exporting import allowed, changes, modules
from drypoint.exporting.changes import Change
from drypoint.exporting.dataless import DatalessTracer
from drypoint.exporting.graphs import Meanings
from drypoint.exporting.paths import MAX_FORKS, Fork, Plan, Recording
from drypoint.exporting.sizing import PathSymbols
from drypoint.ir import control, edit
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node, Value, building, cursor, scalar
from drypoint.ir.signature import Argument, ConstantArgument, CustomObjArgument, ScalarArgument, TensorArgument

if TYPE_CHECKING:
    from drypoint.exporting.session import Export

_BACKWARD = {id(torch.autograd.backward), id(torch.autograd.grad)}
_HISTORY = _BACKWARD | {
    id(function)
    for function in (
        torch_internals.apply_function,
        torch.Tensor.register_hook,
        TensorBase.retain_grad,
    )
}
_REMEMBERED = 4096
_recipes: dict[Hashable, Recipe] = {}


class _Inputs(Inputs):
    """Every path uses the same value for an input."""

    tracer: ExportTracer

    def layout(self, real: torch.Tensor, source: Source) -> Window:
        seen, tracer = window_of(real), self.tracer
        if id(real) not in tracer.export.tensors:
            return seen if seen.dense else seen._replace(strides=layout.dense(seen.shape))
        declared = tracer.export.shapes[tracer.export.tensors[id(real)]]
        shape = tuple(tracer.symbols.special(tracer.symbols.general(size)) for size in declared)
        order = layout.memory_order(seen.strides) if seen.dense and not real.is_contiguous() else None
        return seen._replace(shape=shape, strides=layout.dense(shape, order))

    def add_object(self, handle: torch.Tensor, holder: Source, name: str) -> Value:
        return self.tracer.export.object_port(self.tracer.really(opaque.content, handle), name)

    def _cell(self, real: torch.Tensor, seen: Window, name: str | Source) -> Cell:
        tracer, source = self.tracer, self.tracer.known[id(real)]
        port = tracer.export.generator if real is self._states.get(id(torch.default_generator)) else None
        if port is None and any(real is state for state in self._states.values()):
            raise Unsupported("drawing from a generator other than torch's default one")
        port = port or tracer.export.port(real, name, tracer.symbols)
        with building(tracer.graph):
            cell = tracer.recorder.cell(seen, edit.retyped(port, seen.shape))
        cell.outside, cell.serial = real, 0
        self.ports[port] = Input(cell.value, real, source, source, cell)
        return cell


class ExportTracer(DatalessTracer):
    symbols: PathSymbols

    def __init__(self, export: Export, plan: Plan) -> None:
        super().__init__(Graph(export.name), export.findings.knowledge)
        self.export, self.plan, self.blank_device = export, plan, export.device
        self.symbols, self.inputs = PathSymbols(self, export.findings, plan), _Inputs(self)
        self.numbers.symbols = self.symbols
        self.evaluator.symbols, self.evaluator.given = self.symbols.values, self.inputs.given
        self.inputs.follows_gradients = export.autograd
        self.forks: list[Fork] = []
        self.markers: list[Node] = []
        self.module_calls: dict[str, Any] = {}
        self.call_counts: collections.Counter[str] = collections.Counter()
        self.restarting = self.in_allowed_call = False
        self.allowed_calls: list[allowed.AllowedCall] = []
        self._answers: dict[int, bool] = {}
        self._numbers: dict[Any, int] = {}  # equal for values that are computed alike
        self._meaning = Meanings()
        self._blind: set[Hashable] = set()  # places that were written before they were read
        self._parts_set: dict[Hashable, tuple[Any, Any, Any]] = {}  # the owner, the key and the old value
        self._presets: dict[Hashable, Any] = {}

    def start_again(self) -> NoReturn:
        self.restarting = self.refusal is None
        self.refuse("what has been found out")

    def start_again_knowing(self, note: Hashable) -> NoReturn:
        self.notes.add(note)
        self.start_again()

    def has_learned(self) -> bool:
        return self.restarting

    def as_one_node(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(allowed.record_call, self, name, run)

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
        return functools.partial(self._with_autograd, function, found) if id(function) in _HISTORY else found

    def _with_autograd(self, function: Any, found: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._needs_autograd(id(function) in _BACKWARD)
        self.export.trains |= function is torch.autograd.backward
        return found(*args, **kwargs)

    def read_slot(self, instance: Any, descriptor: Any, name: str) -> Any:
        if name in ("requires_grad", "grad_fn", "is_leaf") and issubclass(type(instance), TensorBase):
            if type(instance) is Recorded or name != "requires_grad":
                self._needs_autograd()
            elif not self.export.autograd:
                return self.really(descriptor.__get__, instance)
        return super().read_slot(instance, descriptor, name)

    # Forks

    def fork(self, predicate: Value, fork: Fork) -> bool:
        if cursor.graph is not self.graph:
            hint = "write it with drypoint.cond, or move it out of there."
            self.stop("nested-branch", "this depends on a tensor's value, inside a cond, a loop or a leaf", hint)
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
        if self.export.started is not None and type(tensor) is Recorded and tensor.held.cell.epoch:
            self.evaluator.take_as_varying(tensor.held.read())
        return super().number_in(tensor)

    def decide(self, condition: Value) -> bool:
        return self.unwatched(self._decide, condition)

    def _decide(self, condition: Value) -> bool:
        if self.evaluator.is_constant(condition):
            return super().decide(condition)
        numbers = self._numbers
        for node in ancestors([condition], numbers):
            operands = [numbers.setdefault(value, len(numbers)) for value in node.inputs]
            key = node if node.ordered and "body" not in node.attrs else (self._meaning(node), *operands)
            for position, value in enumerate(node.outputs):
                numbers[value] = numbers.setdefault((key, position), len(numbers))
        if (number := numbers.setdefault(condition, len(numbers))) not in self._answers:
            self._answers[number] = self.fork(condition, Fork(True, self.place(), values=dict(self.symbols.values)))
        return self._answers[number]

    # Modules

    def meet(self, value: Any, source: Source) -> None:
        if issubclass(type(value), torch.nn.Module) and id(value) not in self.export.catalogue.paths:
            self.really(lambda: self.export.catalogue.add_module(value, str(source)))
        super().meet(value, source)

    def path_of(self, module: torch.nn.Module) -> str:
        return self.export.catalogue.paths.get(id(module), self.module_path)

    def call_module(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if id(module) in self.export.preserved:
            return self.unwatched(modules.preserved_call, self, module, self._caller(module, run), args, kwargs)
        return super().call_module(module, run, args, kwargs)

    def _caller(self, module: torch.nn.Module, run: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        return lambda args, kwargs: DatalessTracer.call_module(self, module, run, args, kwargs)

    # Python's objects

    def overwrite(self, mapping: dict[Any, Any], key: Any) -> None:
        if kinds.is_constant(key) and not self.has_read(mapping, key):
            self._blind.add((id(mapping), key))
        super().overwrite(mapping, key)

    def set_part(self, owner: Any, key: Any, value: Any) -> None:
        where = Change(owner, key, True, None, None, False).where
        if where not in self._parts_set:
            self._parts_set[where] = owner, key, self.part(owner, key)
            self._blind.update([] if self.first(owner, key) is False else [where])
        super().set_part(owner, key, value)

    def preset(self, change: Change, value: Any, source: Source) -> None:
        """Let a place hold `value` from the start."""
        self.register(change.owner, source)
        self._presets[change.where] = value
        if change.part:
            super().set_part(change.owner, change.key, value)
        elif change.key is None and isinstance(change.owner, list | collections.deque):
            self.open(change.owner).clear()
            self.changing(change.owner).extend(self.open(value))
        else:
            self.first(change.owner, (change.key,))
            self.changing(change.owner)[change.key] = value
            if value is MISSING:
                del self.changing(change.owner)[change.key]

    def _changes(self) -> list[Change]:
        found = [
            Change(owner, key, True, old, self.part(owner, key), True) for owner, key, old in self._parts_set.values()
        ]
        for owner in self.changed_containers():
            now = self.now(owner)
            if isinstance(owner, dict):
                for key in dict.fromkeys([*now, *dict.keys(owner)]):
                    old, new = (dict.get(each, key, MISSING) for each in (owner, now))
                    found.append(Change(owner, key, False, old, new, self.has_read(owner, key)))
            elif isinstance(owner, list | collections.deque):
                found.append(Change(owner, None, False, list(owner), list(now), self.has_read(owner, None)))
        found = [each._replace(old=self._presets.get(each.where, each.old)) for each in found]
        return [
            each._replace(read=each.read and each.where not in self._blind)
            for each in found
            if each.new is not each.old
        ]

    # The call

    def record(self) -> Recording:
        export = self.export
        self.symbols.start()
        leaves = [self._given(number) for number in range(len(export.given))]
        args, kwargs = export.arguments.tree.unflatten(leaves, wrap=self.subclasses.wrapped)
        started = export.started is not None and self._is_started()
        unknown = changes.transplant(self, export.later) if started else []
        self.learn(export.function, Source("function", export.label, label="{0!s}"))
        result = self.watched(lambda: self.callee(export.function)(*args, **kwargs))
        for later in unknown:
            if not later.change.part and self.has_read(*later.change[:2]) and later.change.where not in self._blind:
                self.stop(
                    "changing-state", f"{later.label} is kept from call to call, in a varying size", changes.STEADY
                )
        recording = self._outputs(result)
        self._note_changed_arguments((args, kwargs), leaves, result)
        self._mutations(recording.results, started)
        if self.allowed_calls:
            allowed.fold(self.graph, self.allowed_calls, self.markers, recording.results.values())
        return recording

    def _is_started(self) -> bool:
        flag = self.export.started
        self.register(flag, Source("started"))
        return self.fork(self.value(flag), Fork(True, None, values=dict(self.symbols.values)))

    def _given(self, number: int) -> Any:
        export, leaf = self.export, self.export.given[number]
        if type(leaf) is int:
            return self.numbers.of_size(self.symbols.special(self.symbols.general(export.shapes[number][0])))
        leaf = self.learn(leaf, Source("{0!s}", export.arguments.paths[number]))
        if isinstance(leaf, torch.Tensor):
            self.inputs.twin(leaf)
        return leaf

    def _outputs(self, result: Any) -> Recording:
        leaves, tree = taken_apart(self, result, unwrap=True)
        arguments: list[Argument] = []
        values: dict[Hashable, Value] = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                value = self.value(leaf)
                values[position] = edit.retyped(value, tuple(map(self.symbols.generalised, value.shape)))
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
        return Recording(self.graph.nodes, self.markers, tree, arguments, values, self.module_calls)

    def _note_changed_arguments(self, given: tuple[Any, Any], leaves: list[Any], result: Any) -> None:
        returned = set(map(id, taken_apart(self, result, unwrap=True)[0]))
        old = iter(leaves)
        for (name, tree), argument in zip(self.export.arguments.by_name.items(), (*given[0], *given[1].values())):
            before, (after, now) = [next(old) for _ in range(tree.num_leaves)], taken_apart(self, argument, unwrap=True)
            new = {id(leaf) for leaf in after if type(leaf) is Recorded} - returned
            if new or (len(after) < len(before) and now != tree):
                self.export.warnings.setdefault(
                    f"the code changes what the argument {name} holds; the program will not"
                )

    def _mutations(self, results: dict[Hashable, Value], started: bool) -> None:
        export, found = self.export, self._changes()
        review = changes.review(self, found)
        for name in review.counters:
            export.warnings[f"the code changes {name}, but the program keeps the value that it has now"] = None
        if review.grown and started:
            self.stop("changing-state", next(iter(review.grown.values())), changes.STEADY)
        if review.grown.keys() - export.grown.keys():
            if export.grown.keys() - review.grown.keys():
                self.stop("changing-state", "the first call creates other state on each path", changes.STEADY)
            export.set_first_call(review.grown, changes.for_later_calls(self, found))
            self.start_again()
        news = {id(old): (old, new) for old, new, _ in review.rebound}
        for old, _, place in review.rebound:
            self.register(old, Source("{0!s}", place))
            self.inputs.twin(old)
        for port, known in list(self.inputs.ports.items()):
            final = self.value(news[id(known.real)][1] if id(known.real) in news else known.real)
            if final is not known.value:
                shape = tuple(map(self.symbols.special, port.shape))
                if (final.dtype, final.shape) != (port.dtype, shape):
                    self.stop("changing-state", f"{known.holder} goes from {port.type} to {final.type}", changes.STEADY)
                results[port] = edit.retyped(final, port.shape)
        self._require_apart(results)
        if export.started is not None and not started:
            self._end_first_call(results, found, review)

    def _end_first_call(self, results: dict[Hashable, Value], found: list[Change], review: changes.Review) -> None:
        """State that starts as a constant is given that content, so that the first call may be like the others."""
        export, starts = self.export, {}
        if review.grown.keys() != export.grown.keys():
            export.unsettled.update(review.grown)
            return
        results[export.port(export.started, "", self.symbols)] = scalar(True, DType.bool)
        for state, tensor in changes.created(self, found, export.later):
            port = export.port(state, "", self.symbols)
            results[port] = self.value(tensor)
            origin = self.really(changes.constant_origin, results[port])
            if origin and not state.is_meta and self.really(export.start_as, state, origin[1]):
                starts[origin[0]] = port
        edit.replace_uses(self.graph, starts)
        results.update({key: starts.get(value, value) for key, value in results.items()})

    def _require_apart(self, results: dict[Hashable, Value]) -> None:
        ports = {
            port: known.real
            for port, known in self.inputs.ports.items()
            if id(known.real) not in self.export.tensors and not self.ask(known.real, "is_meta")
        }
        if written := frozenset(number for number, port in enumerate(ports) if port in results):
            spans = [*map(extent_of, ports.values())]
            if not apart([x.data_ptr() for x in ports.values()], spans, written):
                raise Unsupported("changing state that shares memory with other state")
