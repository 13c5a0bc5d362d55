"""The part of the tracer that records operators on tensors, and that its own parts call back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.sizes_in_tensors import size_in
from drypoint.capture.symbolic.symbols import TurnQuestions
from drypoint.capture.tensors import operator_warnings, switches
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.dispatch import Recorder
from drypoint.capture.tensors.evaluator import Evaluator
from drypoint.capture.tensors.memory import Storage, TracedTensor, View, is_wrapper
from drypoint.capture.tensors.open_strides import OpenStrides
from drypoint.capture.tensors.policy import Policy
from drypoint.capture.tensors.probes import Probe
from drypoint.capture.tensors.seen_sizes import SeenSizes
from drypoint.capture.tensors.tape import Tape
from drypoint.host import internals, opaque
from drypoint.host.batches import changed_inside
from drypoint.host.internals import TensorBase
from drypoint.host.nested import flatten
from drypoint.ir.graph import Graph, IRError, Location, Value, building, cursor
from drypoint.ir.sizes import Size, Sym
from drypoint.lowering import assumptions
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported, category_of
from drypoint.pytrace.sources import MISSING, Source
from drypoint.pytrace.state import user_frame
from drypoint.pytrace.tracer import Tracer

# What torch's argument parser would call on an object that it is given.
_CONVERSIONS = ("__index__", "__int__", "__float__", "__complex__", "__getitem__", "__array__", "__torch_function__")
_TRANSFORMED = "this use of a tensor inside a torch.func transform"


class Wrappers(Protocol):
    """What records the tensor subclasses that wrap other tensors."""

    in_use: bool

    def lift(self, real: Any, source: Source) -> tuple[Storage, View]: ...

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class CustomOperators(Protocol):
    """What records the operators that are not torch's own."""

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def operand(self, call: OperatorCall, value: Any) -> Any: ...

    def drawing(self) -> None: ...

    def catch_up(self, value: Value) -> None: ...


class LoopTurn(TurnQuestions, Protocol):
    """The turn of a loop that is being recorded. `Turn` has the details."""

    def alias(self, tensor: TracedTensor) -> TracedTensor: ...

    def original(self, tensor: TracedTensor) -> TracedTensor: ...

    def has_made(self, tensor: Any) -> bool: ...

    def first_item(self, items: list[Any], index: Size) -> Any: ...

    def index(self, number: Value, size: Size) -> Size: ...


class TensorTracer(Tracer):
    """A recording of tensors, sizes and numbers. `TorchTracer` supplies its `subclasses` and `operators`."""

    library = os.path.dirname(torch.__file__) + os.sep
    faults = (Unsupported, IRError)
    accelerators: frozenset[str] = frozenset()  # the types of device, beside the CPU, that a tensor may be on
    device: torch.device | None = None  # the one accelerator that the call uses
    blank_device: torch.device | None = None  # where probes run, if not on their operands' device
    plain_tensors = (torch.Tensor, torch.nn.Parameter)
    long_loop: float = 64  # turns, from which on a loop of fixed length is rolled
    turn: LoopTurn | None = None
    subclasses: Wrappers
    operators: CustomOperators

    def __init__(self, graph: Graph, policy: Policy, history: SeenSizes, dynamic: bool | None) -> None:
        super().__init__(policy.exports)
        self.graph = self.scope_graph = graph
        self.history, self.dynamic = history, dynamic
        self.policy, policy.tracer = policy, self
        self.trusted += policy.files
        policy.make_parts()
        self.symbols, self.inputs, self.numbers = policy.symbols, policy.inputs, policy.numbers
        self.recorder = Recorder(self)
        self.notes = policy.knowledge.notes
        self.on_trust = False  # whether a function of the program's is running unwatched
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
        self.older_reads: dict[int, int] = {}  # by the id of an effect: how many of `found` an operator parts from it
        self.open_strides = OpenStrides(self)
        self._has_operated = False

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
        self.require_no_transform("a branch or a loop of the graph")
        outer, self.scope_graph = self.scope_graph, graph
        try:
            with building(graph):
                yield graph
        finally:
            self.scope_graph = outer

    @contextlib.contextmanager
    def knowing_apart(self) -> Iterator[None]:
        """Around one side of a branch: what it finds out about sizes that depend on data holds only there."""
        recipes, sized = dict(self.recorder.recipes), len(self.numbers.sized)
        with self.symbols.apart():
            yield
        for node in self.numbers.sized[sized:]:
            node.size = None
        del self.numbers.sized[sized:]
        self.recorder.recipes = recipes

    def close(self) -> None:
        self.policy.close()
        self.inputs.release()
        self.evaluator.values.clear()
        super().close()

    def really(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.unwatched(internals.without_transforms, internals.without_mode, function, *args, **kwargs)

    def effect(self, function: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> None:
        super().effect(function, owner, *args, **kwargs)
        self.older_reads[id(self.effects[-1])] = self.recorder.reads_before

    def writes_outside(self) -> int:
        return sum(port.storage.epoch for port in self.inputs.ports.values() if port.storage)

    def require_no_transform(self, what: str) -> None:
        """Refuse `what`, whose rule works only on plain traced tensors, inside a transform of `torch.func`."""
        if internals.are_transforms_active() or self.policy.is_under_transforms:
            self.refuse(f"{what} inside a torch.func transform")

    def require_single_pass(self, what: str) -> None:
        if self.turn or self.is_in_side:
            self.refuse(what)

    @property
    def is_in_side(self) -> bool:
        """Whether one of the sides of a Python `if` is being recorded, of which only one will run."""
        return bool(self.joiner and self.joiner.depth)

    def require_made_in_turn(self, tensor: Any, what: str) -> None:
        """Refuse `what` in a rolled loop, where a tensor from before the turn has another gradient history."""
        if self.turn and not self.turn.has_made(tensor):
            self.refuse(f"{what} a tensor from before the turn")

    def shown_device(self, device: torch.device) -> torch.device:
        return torch.device("cpu") if device == self.blank_device else device

    def hides_gradients(self) -> bool:
        """Whether the program has turned gradients off. An exported one may be differentiated in any case."""
        in_region = self.exports and any(self.tape.regions[-1:])
        return (self.differentiable or in_region) and not torch.is_grad_enabled()

    def number_in(self, tensor: torch.Tensor) -> Any:
        """The Python number in a tensor of one element, or a stand-in for it."""
        if internals.is_batched(tensor):
            raise RuntimeError("vmap cannot turn a batched tensor into a Python number, or branch on one")
        self.policy.note_number_read(tensor := internals.untransformed(tensor))
        if is_wrapper(tensor):
            return internals.without_mode(self.recorder.dispatch, internals.ITEM, (tensor,), {})
        state = (tensor if type(tensor) is TracedTensor else self.stray(tensor)).state
        if not all(assumptions.is_equal(size, 1) for size in state.view.shape):
            raise RuntimeError("a tensor with several elements is not a number")
        if state.view.type.dtype.kind == "x":
            raise Unsupported(f"a Python number from a tensor of {state.view.dtype}")
        self.speculated = True
        if self.symbols.knowledge.static:
            return self.really(TensorBase.item, self.policy.fix_value(state.read()))
        if isinstance(size := size_in(state.read()), Sym):
            return self.numbers.of_size(size)
        return self.numbers.of_value(state.read())

    def probe_again(self, call: OperatorCall, on_blanks: Callable[..., Probe]) -> Probe:
        """Probe at this call's own sizes."""
        try:
            return on_blanks(call, self.symbols.value, 0)
        except Exception:
            return self.policy.probe_on_data(call)

    def lifted(self, value: Any) -> Any:
        """An argument as an operator gets it: with twins for tensors from outside, and nothing that calls Python."""
        kind = type(value)
        if self.turn and self.is_transformed(value):
            return self.unwatched(changed_inside, value, self.turn.alias)
        if self.turn and issubclass(kind, TensorBase):
            return self.unwatched(self.turn.alias, value if kind is TracedTensor else self.inputs.twin(value))
        if kind is TracedTensor or kind in kinds.SCALARS or kind is torch.SymInt or kind is torch.SymFloat:
            return value
        if issubclass(kind, TensorBase):
            return value if self.is_transformed(value) else self.inputs.twin(value)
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

    def is_transformed(self, value: Any) -> bool:
        """Whether it is a wrapper that a transform in this call has put around a traced tensor."""
        return internals.is_transformed(value) and id(value) not in self.known

    def released(self, value: Any) -> Any:
        """An operator's result as the program gets it: a twin is the real tensor again."""
        kind = type(value)
        if kind is TracedTensor:
            value = self.turn.original(value) if self.turn else value
            return value if value.state.outside is None else value.state.outside
        if self.turn and self.is_transformed(value):
            return self.unwatched(changed_inside, value, self.turn.original)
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
        if internals.is_transformed(real):
            raise Unsupported(_TRANSFORMED)
        if self.on_trust:
            raise Unsupported(
                "a tensor that is no argument of a function which is allowed in the graph, but unrecordable,"
            )
        return self.recorder.constant(real)

    def locate(self) -> None:
        if frame := user_frame(self.library):
            cursor.location = Location(frame.f_code.co_filename, frame.f_lineno, self.module_path)

    def place(self) -> Location | None:
        """The line that the program is at."""
        self.locate()
        return cursor.location

    def operate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record code that computes with tensors, and that calls none of the program's."""
        return self.unwatched(self.policy.operate, function, args, kwargs)

    def record_operators(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatched = self.recorder.dispatched
        if not self._has_operated:
            self._has_operated = True
            switches.require_torchs_kernels(self)
        try:
            self.locate()
            args, kwargs = tuple(map(self.lifted, args)), {name: self.lifted(x) for name, x in kwargs.items()}
            if self.open_strides.in_use:
                self.open_strides.require_none([*args, *kwargs.values()])
            if self.inference and torch.is_grad_enabled():
                function = torch.no_grad()(function)
            result, heard = operator_warnings.listen(self, function, *args, **kwargs)
            operator_warnings.repeat(self, heard)
            self.tape.note(map(internals.untransformed, args[:1]))
            self.tape.note(map(internals.untransformed, flatten(result)), fresh=True)
            return self.released(result)
        except self.faults as fault:
            self.refuse(str(fault), category_of(fault))
        except Exception as error:
            if error is self.certain or internals.ends_recomputation(error):
                raise
            if type(error) is AttributeError and internals.is_transformed(error.obj):  # a rule wanted its `state`
                self.refuse(_TRANSFORMED)
            operands = [*map(internals.untransformed, flatten([*args, *kwargs.values()]))]
            if type(error) is TypeError and dispatched == self.recorder.dispatched and not any(map(node_of, operands)):
                raise  # torch has rejected the arguments by their types
            self.policy.failed(error, operands)

    def proxy(self, value: Value) -> TracedTensor:
        """A row-major tensor that holds a value of the graph."""
        return self.recorder.tensor(value)

    def value(self, tensor: torch.Tensor) -> Value:
        """What a tensor holds now."""
        return self.lifted(tensor).state.read()

    def foreign_operand(self, call: OperatorCall, value: Any) -> Any:
        """How a `call` node describes an argument that is neither a tensor nor a plain value, or None."""
        return self.operators.operand(call, value)

    def require_device(self, device: torch.device) -> None:
        self.policy.require_device(device)
