"""The tracer for programs that use torch: it joins Python's recording to that of tensors, sizes and numbers."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.autograd.tape import Tape
from drypoint.capture.custom import marks
from drypoint.capture.custom.operators import Operators
from drypoint.capture.symbolic.numbers import Deferred, Numbers, node_of
from drypoint.capture.symbolic.symbols import LIMIT, Knowledge, Symbols
from drypoint.capture.tensors import operator_warnings, probes
from drypoint.capture.tensors.call import Call
from drypoint.capture.tensors.dispatch import Recorder, literal
from drypoint.capture.tensors.evaluator import Evaluator
from drypoint.capture.tensors.inputs import Inputs
from drypoint.capture.tensors.memory import TracedTensor, is_wrapper
from drypoint.capture.tensors.probes import Probe
from drypoint.capture.tensors.recipes import Recipe, recipe_for
from drypoint.capture.tensors.seen_sizes import SeenSizes
from drypoint.capture.tensors.subclasses import Subclasses
from drypoint.capture.tensors.texts import Frozen
from drypoint.host import internals, opaque
from drypoint.host.calls import laid_out
from drypoint.host.internals import TensorBase
from drypoint.host.nested import flatten
from drypoint.host.tensors import set_generator_state
from drypoint.ir import control
from drypoint.ir import pointwise as pw
from drypoint.ir.graph import Graph, IRError, Location, Value, building, cursor, scalar
from drypoint.ir.sizes import Size
from drypoint.lowering import assumptions
from drypoint.lowering.helpers import everywhere, widened
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported, category_of
from drypoint.pytrace.sources import MISSING, Source
from drypoint.pytrace.state import user_frame
from drypoint.pytrace.tracer import Tracer

# What torch's argument parser would call on an object that it is given.
_CONVERSIONS = ("__index__", "__int__", "__float__", "__complex__", "__getitem__", "__array__", "__torch_function__")
_ALL_FRAMES = "modules are called step by step"


class TorchTracer(Tracer):
    """Subclasses change how questions about sizes and values are answered, and what becomes an input."""

    library = os.path.dirname(torch.__file__) + os.sep
    faults = (Unsupported, IRError)
    exports = False  # whether the graph will stand alone, with none of the program's Python to fall back on
    accelerators: frozenset[str] = frozenset()  # the types of device, beside the CPU, that a tensor may be on
    device: torch.device | None = None  # the one accelerator that the call uses
    blank_device: torch.device | None = None  # where probes run, if not on their operands' device

    def __init__(self, graph: Graph, knowledge: Knowledge, history: SeenSizes, dynamic: bool | None = None) -> None:
        super().__init__()
        self.graph = self.scope_graph = graph
        self.history, self.dynamic = history, dynamic
        self.symbols = Symbols(self, knowledge)
        self.numbers = Numbers(self)
        self.inputs = Inputs(self)
        self.recorder = Recorder(self)
        self.operators, self.subclasses = Operators(self), Subclasses(self)
        self.notes = knowledge.notes
        self.on_trust = False  # whether a function of the program's is running unwatched
        self._torch_allows = internals.allowed_in_graph()
        self.tape = Tape()
        self.evaluator = Evaluator(self.symbols.values, self.inputs.given)
        self.differentiable = torch.is_grad_enabled()  # whether the graph itself may come to be differentiated
        self.differs_from_autograd = ""  # why that would not give eager's gradients
        self.inference = torch.is_inference_mode_enabled()  # as the program sees it: twins are never in that mode
        self.checked = False  # whether a tensor's value has steered Python
        self.speculated = False  # whether a Python number has been replaced by a stand-in
        self.error: Exception | None = None  # what an operator raised, as it may in eager
        self.certain: Exception | None = None  # one that eager is sure to raise too, so the program may handle it
        self.settings: dict[tuple[Any, ...], tuple[Any, Any]] = {}  # by getter and key: the setter, the old value
        self.gradients: dict[int, torch.Tensor] = {}  # tensors from outside whose `.grad` has been set
        self.module_path = ""
        self._skipping = False  # whether a module that is running was entered without torch's own frames
        self._paths: dict[int, str] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, operators are recorded. Afterwards torch's settings are as they were."""
        grad, oracle = torch.is_grad_enabled(), vars(assumptions.current).get("oracle")
        with (
            building(self.graph),
            internals.outside_inference_mode(),
            internals.without_saving_hooks(),
            torch.set_grad_enabled(grad),
            torch.autograd.set_multithreading_enabled(False),  # or a device's backward pass has a thread of its own
        ):
            assumptions.current.oracle, cursor.location = self.symbols, None
            internals.push_mode(self.recorder)
            try:
                yield
            finally:
                internals.pop_mode()
                assumptions.current.oracle = oracle  # type: ignore[assignment]
                for (_, *key), (setter, old) in self.settings.items():
                    setter(*key, old)
                torch.clear_autocast_cache()  # it may hold twins

    @contextlib.contextmanager
    def inside(self, graph: Graph) -> Iterator[Graph]:
        """Record into a subgraph, which may read the tensors around it but not change them."""
        outer, self.scope_graph = self.scope_graph, graph
        try:
            with building(graph):
                yield graph
        finally:
            self.scope_graph = outer

    def close(self) -> None:
        self.inputs.release()
        self.evaluator.values.clear()
        super().close()

    def really(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.unwatched(internals.without_mode, function, *args, **kwargs)

    def start_again_knowing(self, note: Hashable) -> NoReturn:
        self.notes.add(note)
        self.symbols.restart()

    def has_learned(self) -> bool:
        """Whether the refusal only asks for another attempt."""
        return self.symbols.learned

    # Devices, and operators that are not torch's own

    def require_device(self, device: torch.device) -> None:
        if device.type in self.accelerators and self.device in (None, device):
            self.device = device
        elif device.type != "cpu" and device != self.blank_device:
            raise Unsupported(f"a tensor on {device.type}", Category.DEVICE)

    def shown_device(self, device: torch.device) -> torch.device:
        return torch.device("cpu") if device == self.blank_device else device

    def foreign_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.operators.record(op, args, kwargs)

    def foreign_operand(self, call: Call, value: Any) -> Any:
        """How a `call` node describes an argument that is neither a tensor nor a plain value, or None."""
        return self.operators.operand(call, value)

    def is_visible(self, effect: Callable[..., Any]) -> bool:
        """Whether it matters that a replay has this effect only where eager has."""
        return effect is not set_generator_state

    def hides_gradients(self) -> bool:
        """Whether the program has turned gradients off. An exported one may be differentiated in any case."""
        in_region = self.exports and any(self.tape.regions[-1:])
        return (self.differentiable or in_region) and not torch.is_grad_enabled()

    # Values that Python looks at

    def evaluate(self, value: Value) -> torch.Tensor:
        """What it is in this call."""
        self.operators.catch_up(value)
        # The operators' warnings were noted when they were recorded.
        values, _ = self.really(operator_warnings.listen, self, internals.plainly, self.evaluator.evaluate, [value])
        return values[0]

    def decide(self, condition: Value) -> bool:
        answer = self.really(bool, self.evaluate(condition))
        if not self.evaluator.is_constant(condition):
            self._check(condition if answer else ~condition)
        return answer

    def _check(self, condition: Value) -> None:
        control.check(condition, error=False, message=control.STEERED)
        self.checked = True

    def fix_value(self, value: Value) -> torch.Tensor:
        """What it is in this call. The recording then holds for those contents only."""
        real = self.evaluate(value)
        if not self.evaluator.is_constant(value):
            found, known = widened(value), widened(self.really(literal, real))
            same = pw.eq(found, known)
            if found.dtype.kind == "f":
                same = (same & pw.eq(pw.signbit(found), pw.signbit(known))) | (pw.isnan(found) & pw.isnan(known))
            self._check(everywhere(same))
        return real

    def size_of(self, value: Value, low: int = -LIMIT) -> Size:
        """An integer of the graph, as a size."""
        number = self.really(int, self.evaluate(value))
        if abs(number) >= LIMIT or self.symbols.knowledge.static:
            return self.really(int, self.fix_value(value))
        symbol, size = self.symbols.bound_later(number, 0 if number >= 0 else low, LIMIT)
        if size == symbol:
            control.bind(value, size=symbol)
        else:
            self._check(pw.eq(value, scalar(size, value.dtype)))
        return size

    def number_in(self, tensor: torch.Tensor) -> Any:
        if is_wrapper(tensor):
            return internals.without_mode(self.recorder.dispatch, internals.ITEM, (tensor,), {})
        state = (tensor if type(tensor) is TracedTensor else self.stray(tensor)).state
        if not all(assumptions.is_equal(size, 1) for size in state.view.shape):
            raise RuntimeError("a tensor with several elements is not a number")
        if state.view.type.dtype.kind == "x":
            raise Unsupported(f"a Python number from a tensor of {state.view.dtype}")
        self.speculated = True
        if self.symbols.knowledge.static:
            return self.really(TensorBase.item, self.fix_value(state.read()))
        return self.numbers.of_value(state.read())

    def recipe(self, call: Call, key: Hashable, host: bool) -> Recipe | None:
        """`key` is equal for calls of one operator with the same layouts and arguments."""
        return recipe_for(call, host)

    def probe_on_data(self, call: Call) -> Probe:
        size, numbers = self.symbols.value, set(call.arguments.tagged("number"))
        operands: list[Any] = []
        for number, (value, seen) in enumerate(zip(call.values, call.views)):
            real = laid_out(self.evaluate(value), [*map(size, seen.strides)], number in call.arguments.written)
            operands.append(real.item() if number in numbers else real)
        return probes.probe(call.op, call.arguments, operands, size, None)

    def probe_again(self, call: Call, on_blanks: Callable[..., Probe]) -> Probe:
        """At this call's own sizes."""
        try:
            return on_blanks(call, self.symbols.value, 0)
        except Exception:
            return self.probe_on_data(call)

    # Operators

    def lifted(self, value: Any) -> Any:
        """An argument as an operator gets it: with twins for tensors from outside, and nothing that calls Python."""
        kind = type(value)
        if kind is TracedTensor or kind in kinds.SCALARS or kind is torch.SymInt or kind is torch.SymFloat:
            return value
        if issubclass(kind, TensorBase):
            return self.inputs.twin(value)
        if kind is torch.Generator:
            self.inputs.generators[internals.identity(value)] = value
        if kind is slice or issubclass(kind, list | tuple | dict):
            return self.mapped(value, self.lifted)
        if not kinds.is_pinned(value) and self.unwatched(opaque.kind_of, kind):
            return value
        if kind not in kinds.UNKNOWNS and not kinds.is_pinned(value) and kinds.native_base(kind) is object:
            if any(self.lookup(kind, name) is not MISSING for name in _CONVERSIONS):
                self.refuse(f"passing a {kind.__name__} to an operator", category_of(kind))
        return self.inspected(value, identity=False)

    def released(self, value: Any) -> Any:
        """An operator's result as the program gets it: a twin is the real tensor again."""
        kind = type(value)
        if kind is TracedTensor:
            return value if value.state.outside is None else value.state.outside
        if kind is torch.SymBool:
            return bool(value)
        if kind is dict:
            return {key: self.released(part) for key, part in value.items()}
        if issubclass(kind, list | tuple) and kind is not torch.Size:
            parts = [self.released(part) for part in value]
            return value if all(a is b for a, b in zip(parts, value)) else kind(parts)
        return value

    def stray(self, real: torch.Tensor) -> TracedTensor:
        """A real tensor that reaches an operator: torch's C++ has made it from a number."""
        if id(real) in self.known:
            return self.inputs.twin(real)
        if self.on_trust:
            raise Unsupported(
                "a tensor that is no argument of a function which is allowed in the graph, but unrecordable,"
            )
        return self.recorder.constant(real)

    def locate(self) -> None:
        if frame := user_frame(self.library):
            cursor.location = Location(frame.f_code.co_filename, frame.f_lineno, self.module_path)

    def operate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record code that computes with tensors, and that calls none of the program's."""
        return self.unwatched(self._operate, function, args, kwargs)

    def _operate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatched = self.recorder.dispatched
        try:
            self.locate()
            args, kwargs = tuple(map(self.lifted, args)), {name: self.lifted(x) for name, x in kwargs.items()}
            if self.inference and torch.is_grad_enabled():
                function = torch.no_grad()(function)
            result, heard = operator_warnings.listen(self, function, *args, **kwargs)
            operator_warnings.repeat(self, heard)
            self.tape.note(args[:1])
            self.tape.note(flatten(result), fresh=True)
            return self.released(result)
        except self.faults as fault:
            self.refuse(str(fault), category_of(fault))
        except Exception as error:
            if error is self.certain or internals.ends_recomputation(error):
                raise
            operands = [*flatten([*args, *kwargs.values()])]
            if type(error) is TypeError and dispatched == self.recorder.dispatched and not any(map(node_of, operands)):
                raise  # torch has rejected the arguments by their types
            self.failed(error, operands)

    def failed(self, error: Exception, operands: list[Any]) -> NoReturn:
        """An operator raised. It may be that its C++ takes no symbolic sizes, so those go first."""
        if self.refusal is None:
            shapes = [
                x.state.view[1:4] if type(x) is TracedTensor else (node := node_of(x)) and node.size for x in operands
            ]
            self.symbols.fix_all(tuple(shapes))
            self.error = error
        self.refuse(
            f"an operator that raises {type(error).__name__} ({str(error).partition(chr(10))[0]})", Category.RAISES
        )

    def proxy(self, value: Value) -> TracedTensor:
        """A row-major tensor that holds a value of the graph."""
        return self.recorder.tensor(value)

    def value(self, tensor: torch.Tensor) -> Value:
        """What a tensor holds now."""
        return self.lifted(tensor).state.read()

    def call_module(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self.module_path = (self.module_path, self._skipping), self.path_of(module)
        try:
            if _ALL_FRAMES not in self.notes and self.unwatched(only_forwards, self, module):
                self._skipping = True
                return self.callee(self.get_attribute(module, "forward"))(*args, **kwargs)
            return run(module, *args, **kwargs)
        finally:
            self.module_path, self._skipping = outer

    def require_all_frames(self) -> None:
        if self._skipping:
            self.start_again_knowing(_ALL_FRAMES)

    def path_of(self, module: torch.nn.Module) -> str:
        if id(module) not in self.known:
            return self.module_path
        if id(module) not in self._paths:
            self._paths[id(module)] = self.unwatched(str, self.known[id(module)]).removeprefix("self").lstrip(".")
        return self._paths[id(module)]

    # Python's side

    def meet(self, value: Any, source: Source) -> None:
        if issubclass(type(value), torch.nn.Module):
            self.inputs.buffers.update(map(id, internals.module_buffers(value).values()))
        elif issubclass(type(value), TensorBase) and type(value) not in (torch.Tensor, torch.nn.Parameter):
            self.subclasses.meet(type(value))
        self.operators.meet(value, source)
        super().meet(value, source)

    def resolve(self, function: Any) -> Any:
        found = super().resolve(function)
        if name := marks.allowed_name(function, self._torch_allows):
            return self.as_one_node(name, functools.partial(marks.call_allowed, self, function, found))
        if self.subclasses.overriding and self.subclasses.may_be_overridden(function):
            return functools.partial(self.subclasses.through_overrides, function, found)
        return found

    def as_one_node(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for a function that is allowed in the graph. Only a graph that users see needs the node."""
        return run

    def find(self, getter: Any, owner: Any, name: str) -> Any:
        if id(owner) in self.operators.references:
            self.operators.refuse_access(owner, "reading", name)
        elif type(owner) in internals.OPERATOR_OWNERS:
            self.really(hasattr, owner, name)
        return super().find(getter, owner, name)

    def change(self, setter: Any, owner: Any, name: str, *value: Any) -> None:
        self.operators.refuse_access(owner, "setting", name)
        super().change(setter, owner, name, *value)

    def varies(self, number: int | float, source: Source) -> bool:
        if self.operators.is_part_of_value(source):
            return False
        changed = self.history.changed(source.key, number)
        return (
            changed and not self.symbols.knowledge.static and (isinstance(number, float) or self.dynamic is not False)
        )

    def variable(self, number: int | float, source: Source) -> Any:
        self.speculated = True
        return self.unwatched(self.numbers.of_source, number, source)

    def is_early(self, value: Any) -> bool:
        return self.numbers.early and bool(node_of(value)) and self.unwatched(self.numbers.source, value) is not None

    def early_operand(self, value: Any) -> tuple[Any, Any]:
        return self.unwatched(self.numbers.number, value), self.unwatched(self.numbers.source, value)

    def derived(self, function: Any, *args: Any) -> Any:
        return self.note_read(self.unwatched(self._located, self.numbers.derived, function, args), function, *args)

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer = super().query(function, *args, **kwargs)
        if self.reads is not None:
            self.note_read(answer, _answer, function, tuple(kwargs.items()), *args)
        return answer

    def class_of(self, value: Any) -> type:
        kind = type(value)
        if kind is TracedTensor:
            return value.state.cls
        if kind is torch.SymFloat and value.node.number is not None:
            return type(value.node.number)
        if kind in kinds.UNKNOWNS:
            return value.kind if kind is Deferred else int if kind is torch.SymInt else float
        return kind

    def handles(self, owner: Any, name: str) -> bool:
        if issubclass(type(owner), TensorBase):
            found = self.lookup(self.class_of(owner), name)
            return found is not MISSING and found is not vars(object).get(name)
        return super().handles(owner, name)

    def compute(self, function: Any, *args: Any) -> Any:
        return self.unwatched(self._located, self.numbers.compute, function, *args)

    def fixed(self, unknown: Any) -> Any:
        return self.unwatched(self._located, self.numbers.fixed, unknown)

    def _located(self, function: Callable[..., Any], *args: Any) -> Any:
        self.locate()
        return function(*args)

    def as_number(self, value: Any) -> Any:
        return self.operate(self.number_in, value) if issubclass(type(value), TensorBase) else value

    def is_late(self, value: Any) -> bool:
        if issubclass(type(value), TensorBase):
            return self.class_of(value) in (torch.Tensor, torch.nn.Parameter)
        if type(value) in kinds.CONTAINERS or type(value) in kinds.TUPLES:
            now = self.open(value)
            return any(
                part is not value and self.is_late(part) for part in (now.values() if isinstance(now, dict) else now)
            )
        return super().is_late(value)

    def snapshot(self, value: Any) -> Any:
        if not issubclass(type(value), TensorBase):
            return super().snapshot(value)
        if type(value) is not TracedTensor and not self.ask(value, "is_leaf"):
            self.refuse("showing a tensor whose gradient history began before the call", Category.AUTOGRAD)
        return self.operate(Frozen, value)

    def text(self, function: Any, *args: Any) -> Any:
        if not self.is_late(args):
            return super().text(function, *args)
        self.speculated = True
        return Deferred(str, function, self.snapshot(args))

    def fixed_snapshot(self, value: Any) -> Any:
        """A snapshot with real tensors and numbers in it. The recording then holds for those only."""
        if type(value) is Frozen:
            return self.really(value.shown, self.fix_value(value.tensor.state.read()))
        if type(value) in kinds.UNKNOWNS:
            return self.fixed(value)
        return self.mapped(value, self.fixed_snapshot) if kinds.container_base(value) else value

    def read_slot(self, instance: Any, descriptor: Any, name: str) -> Any:
        if self.subclasses.in_use and (found := self.subclasses.read(instance, descriptor, name)) is not MISSING:
            return found
        if getattr(descriptor, "__objclass__", None) is TensorBase and name != "__dict__":
            return TENSOR_SLOTS["read"](self, instance, descriptor, name)
        return super().read_slot(instance, descriptor, name)

    def write_slot(self, setter: Any, owner: Any, name: str, *value: Any) -> None:
        if is_wrapper(owner) and value and kinds.is_declared_slot(self.lookup(owner.state.cls, name)):
            return vars(owner).update({name: value[0]})
        if issubclass(type(owner), TensorBase):
            return TENSOR_SLOTS["write"](self, owner, name, *value)
        return super().write_slot(setter, owner, name, *value)

    def ask(self, real: torch.Tensor, name: str) -> Any:
        """An attribute of a tensor from outside, guarded."""
        found = self.really(getattr, real, name)
        if self.first(real, name):
            self.guard("getattr({0}, {1}) == {2}", self.known[id(real)], name, found, label="{0}.{1!s} == {2}")
        return found


def _answer(function: Any, named: tuple[tuple[str, Any], ...], *args: Any) -> Any:
    return function(*args, **dict(named))


TENSOR_SLOTS: dict[str, Callable[..., Any]] = {}  # filled by the rules for tensors


# A short cut past the questions that torch asks at each call of a module, with the same guards.


_DICTS = {dict, collections.OrderedDict}
_USUAL = {
    "__getattribute__": vars(object)["__getattribute__"],
    **dict.fromkeys(internals.OWN_HOOKS, MISSING),
    **internals.MODULE_CALLING,
}


def only_forwards(t: Tracer, module: torch.nn.Module) -> bool:
    """Whether a call of the module is one of its `forward`, and nothing else."""
    own, shared = t.namespace(module), t.scope(internals.MODULE_GLOBALS)
    if not (internals.CALLS_AS_USUAL and _is_usual(t, type(module))):
        return False
    plain = not t.guarding and t.dirty.isdisjoint((id(own), id(shared)))
    item = dict.get if plain else lambda names, name, _: t.item(names, name)
    if any(item(own, name, MISSING) is not MISSING for name in internals.MODULE_CALLING):
        return False
    tables = [item(own, name, MISSING) for name in internals.OWN_HOOKS]
    tables += [item(shared, name, MISSING) for name in internals.GLOBAL_HOOKS]
    if plain and t.dirty.isdisjoint(map(id, tables)):
        return not any(tables)
    return {*map(type, tables)} <= _DICTS and all(map(t.is_empty, tables))


def _is_usual(t: Tracer, cls: type) -> bool:
    if (usual := t.lookups.get(key := (id(cls), id(_USUAL)))) is None:
        usual = t.lookups[key] = all(t.lookup(cls, name) is value for name, value in _USUAL.items())
        for function in filter(callable, internals.MODULE_CALLING.values()) if usual else ():
            t.guard_same(function)
    return usual
