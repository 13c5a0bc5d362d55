"""The inputs of a recording's graph: tensors from outside the call, Python's floats, and generators' states.

The program keeps hold of the real tensors. An operator is given their twins, each made and guarded at its first use.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.memory import Storage, TensorState, TracedTensor, View, view_of
from drypoint.host import internals
from drypoint.host.tensors import extent_of, generator_state, set_generator_state
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import TensorType, Value, building
from drypoint.ir.sizes import Shape, Size
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source

if TYPE_CHECKING:
    from drypoint.capture.tensors.tracer import TensorTracer


@dataclass(eq=False)
class Input:
    """`holder` is the source of what owns the memory at `address`: a tensor, or a boxed float."""

    value: Value
    real: Any
    holder: Source
    address: Source
    storage: Storage | None = None


@dataclass(eq=False)
class InputTensor:
    """`leaf` is where autograd stops: `tensor` itself, or what stands for the history of a tensor that has one."""

    real: torch.Tensor
    source: Source
    tensor: TracedTensor
    leaf: TracedTensor
    storage: Storage
    view: View
    history: Any
    version: int


_INDICES = (torch.int64, torch.int32, torch.bool)


class _History(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: TracedTensor, made: list[TracedTensor]) -> TracedTensor:
        return made[0]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad, None


def give_history(tensor: TracedTensor, leaf: TracedTensor) -> TracedTensor:
    """`tensor`, whose gradient goes to `leaf`."""
    with torch.enable_grad():
        return _History.apply(leaf, [tensor])


class Inputs:
    follows_gradients = True

    def __init__(self, tracer: TensorTracer) -> None:
        self.tracer = tracer
        self.ports: dict[Value, Input] = {}
        self.twins: dict[int, InputTensor] = {}
        self.buffers: set[int] = set()
        self.generators: dict[int, torch.Generator] = {}  # the dispatcher wraps each in a new Python object
        self.saved_states: dict[Value, Value] = {}  # of generators, by the bytes that the program was given
        self._own_states: dict[int, tuple[torch.Generator, TracedTensor]] = {}
        self._spans: dict[int, InputTensor] = {}
        self._states: dict[int, torch.Tensor] = {}

    def add_float(self, number: float, source: Source) -> Value:
        box = Source("{1}({0})", source, ctypes.c_double, label="{0}")
        value = self.tracer.graph.add_input(f"number{len(self.ports)}", TensorType(DType.f64, ()))
        self.ports[value] = Input(value, number, box, Source("{1}({0})", box, ctypes.addressof))
        return value

    def add_object(self, handle: torch.Tensor, holder: Source, name: str) -> Value:
        """`holder` gives a handle on the object at each call."""
        value = self.tracer.graph.add_input(name, TensorType(DType.obj, ()))
        self.ports[value] = Input(value, handle, holder, Source("{0}.data_ptr()", holder))
        return value

    def given(self, value: Value) -> torch.Tensor:
        """What an input holds in this call."""
        if value not in self.ports:
            raise Unsupported("using in Python a value that is known only in a branch, a loop or a backward pass")
        real = self.ports[value].real
        return torch.tensor(real, dtype=torch.float64) if isinstance(real, float) else real.detach()

    def is_weight(self, value: Value) -> bool:
        """Whether it is an input of a fixed size that holds a parameter or a buffer, and so can be frozen."""
        if value not in self.ports or any(sizes.symbols(value.shape)):
            return False
        real = self.ports[value].real
        return isinstance(real, torch.nn.Parameter) or id(real) in self.buffers

    def generator(self, generator: torch.Generator | None) -> TracedTensor:
        """A copy of its state is an input, which the graph changes and an effect puts back."""
        tracer = self.tracer
        generator = self.generators[internals.identity(generator)] if generator else torch.default_generator
        if generator is torch.default_generator:
            if tracer.tape.random_state is not None:
                return tracer.tape.random_state
            tracer.pin(generator)
            tracer.operators.drawing()
        if generator.device.type != "cpu":
            raise Unsupported(f"drawing from a generator on {generator.device.type}", Category.RANDOM)
        if id(generator) not in tracer.known:
            if id(generator) not in self._own_states:
                start = tracer.recorder.constant(tracer.really(generator_state, generator))
                self._own_states[id(generator)] = generator, start
            return self._own_states[id(generator)][1]
        if id(generator) not in self._states:
            self._states[id(generator)] = state = tracer.really(generator_state, generator)
            tracer.register(state, Source("{1}({0})", tracer.known[id(generator)], generator_state, label="rng_state"))
            tracer.compare(generator)
            tracer.effect(set_generator_state, generator, state)
            self._add_twin(state, self._storage(state, view_of(state), "rng_state"), view_of(state))
        return self.twin(self._states[id(generator)])

    def twin(self, real: torch.Tensor) -> TracedTensor:
        if id(real) not in self.twins:
            self.tracer.really(self.lift, real)
        return self.twins[id(real)].tensor

    def lift(self, real: torch.Tensor) -> None:
        tracer, cls = self.tracer, type(real)
        if (source := tracer.known.get(id(real))) is None:
            raise Unsupported("a tensor from a place that cannot be guarded")
        if torch.nn.parameter.is_lazy(real):
            raise Unsupported("a lazy module's uninitialised parameter", Category.LAZY_MODULE)
        plain = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if cls is not torch.Tensor and not (plain and cls.__torch_function__ is internals.NO_TORCH_FUNCTION):
            self._add_twin(real, *tracer.subclasses.lift(real, source))
            return
        self.guard_kind(real, source)
        tracer.guard("{0}.requires_grad is {1}", source, real.requires_grad)
        if id(real) in tracer.symbols.knowledge.shared:
            self._lift_shared(real, source)
        else:
            seen = self.layout(real, source)._replace(device=tracer.shown_device(real.device))
            self._add_twin(real, self._storage(real, seen, source), seen)

    def guard_kind(self, real: torch.Tensor, source: Source) -> None:
        tracer = self.tracer
        tracer.guard("{0}.is_cpu is {1}", source, real.is_cpu)
        tracer.require_device(real.device)
        if not real.is_cpu:
            tracer.guard("{0}.device == {1}", source, real.device)
        if internals.static_mark(real) == "guarded":
            tracer.guard("{0}.data_ptr() == {1}", source, real.data_ptr(), label="{0} is at its static address")
        tracer.guard("{0}.dtype is {1}", source, real.dtype)
        if real.layout is not torch.strided or real.is_nested or real.is_conj() or real.is_neg():
            kind = (real.layout, real.is_nested, real.is_conj(), real.is_neg())
            tracer.guard("({0}.layout, {0}.is_nested, {0}.is_conj(), {0}.is_neg()) == {1}", source, kind)
            raise Unsupported("a sparse, nested or lazily conjugated tensor", Category.LAYOUT)
        tracer.guard("not ({0}.is_neg() or {0}.is_conj())" if real.is_complex() else "not {0}.is_neg()", source)

    def _storage(self, real: torch.Tensor, seen: View, name: str | Source) -> Storage:
        tracer = self.tracer
        source, value = tracer.known[id(real)], tracer.graph.add_input(str(name), seen.type, seen.strides)
        with building(tracer.graph):
            storage = tracer.recorder.storage(seen, value)
        storage.outside, storage.serial, storage.inference = real, 0, real.is_inference()
        self.ports[value] = Input(value, real, source, Source("{0}.data_ptr()", source, label="{0}'s memory"), storage)
        return storage

    def _add_twin(self, real: torch.Tensor, storage: Storage, seen: View) -> InputTensor:
        tracer = self.tracer
        leaf = tensor = tracer.recorder.wrap(TensorState(storage, seen, outside=real, cls=type(real)))
        if real.requires_grad and self.follows_gradients:
            leaf.requires_grad_()
            if real.is_leaf and real.grad_dtype is not real.dtype:  # a backward pass that gets here guards it
                leaf.grad_dtype = real.grad_dtype
            if not real.is_leaf:
                tensor = give_history(tracer.recorder.wrap(TensorState(storage, seen, outside=real)), leaf)
        twin = InputTensor(
            real, tracer.known[id(real)], tensor, leaf, storage, seen, tensor.grad_fn, internals.version(tensor)
        )
        self.twins[id(real)] = twin
        return twin

    def _lift_shared(self, real: torch.Tensor, source: Source) -> None:
        """Tensors that overlap, one of which is changed, are views on one input that spans them all."""
        tracer, seen = self.tracer, view_of(real)
        group, offset, length = tracer.symbols.knowledge.shared[id(real)]
        tracer.guard("{0}.shape == {1}", source, seen.shape)
        tracer.guard("{0}.stride() == {1}", source, seen.strides)
        if group not in self._spans:
            whole = _span(real, offset, length)
            tracer.register(whole, Source("{1}({0}, {2}, {3})", source, _span, offset, length, label="{0}'s memory"))
            self._spans[group] = self._add_twin(whole, self._storage(whole, view_of(whole), "shared"), view_of(whole))
        span = self._spans[group]
        test, label = "{0}.data_ptr() - {1}.data_ptr() == {2}", "{0} lies {2} bytes into {1}"
        tracer.guard(test, source, span.source, offset * real.element_size(), label=label)
        self._add_twin(real, span.storage, seen._replace(offset=offset))
        tracer.differs_from_autograd = "inputs overlap"

    def size(self, real: torch.Tensor, source: Source, axis: int) -> Size:
        """Sizes that have changed alike share a symbol."""
        tracer, value = self.tracer, real.shape[axis]
        key = (source.key, real.dim(), axis)
        changed = tracer.history.changed(key, value) or tracer.history.inherits(key, value)
        if changed:
            tracer.history.outgrow(key)
        elif real.dtype in _INDICES and id(real) not in self.buffers:
            changed = tracer.history.presumes(value)
        marked = internals.marked_dynamic(real, axis)
        at_once = tracer.dynamic and id(real) not in self.buffers
        if marked is False or not (marked or (tracer.dynamic is not False and (changed or at_once))):
            return value
        if not value or tracer.symbols.knowledge.static or (isinstance(real, torch.nn.Parameter) and not marked):
            return value
        is_apart = tracer.history.has_differed(key[:2], real.shape, axis) or value == 1
        name = tracer.symbols.name((value, tracer.history.first(key), axis if is_apart else 0))
        return tracer.symbols.early(name, value, Source("{0}.shape[{1}]", source, axis), 1)

    def layout(self, real: torch.Tensor, source: Source) -> View:
        """The view that the recording is to hold for, guarded."""
        tracer, seen = self.tracer, view_of(real)
        if (
            tracer.dynamic
            or tracer.history.expects_tokens
            or tracer.history.first((source.key, "rank"))
            or internals.has_marks(real)
        ):
            tracer.guard("{0}.dim() == {1}", source, real.dim())
        tracer.history.changed((source.key, "rank"), True)
        shape = tuple([self.size(real, source, axis) for axis in range(real.dim())])
        tracer.guard("{0}.shape == {1}", source, tracer.symbols.expressions(shape))
        moved = [
            tracer.history.changed((source.key, real.dim(), ~axis), step) for axis, step in enumerate(seen.strides)
        ]
        if shape == seen.shape and (not any(moved) or tracer.dynamic is False or tracer.symbols.knowledge.static):
            tracer.guard("{0}.stride() == {1}", source, seen.strides)
            return seen
        if real.is_contiguous():
            tracer.guard("{0}.is_contiguous()", source)
            return seen._replace(shape=shape, strides=layout.dense(shape))
        strides = self._strides(seen, shape, source, moved)
        test, label = "{2}({0}.shape, {0}.stride(), {1})", "{0}.stride() == {1}"
        tracer.guard(test, source, tracer.symbols.expressions(strides), layout.same, label=label)
        return seen._replace(shape=shape, strides=strides)

    def _strides(self, seen: View, shape: Shape, source: Source, moved: list[bool]) -> Shape:
        symbols, strides = self.tracer.symbols, list(seen.strides)
        extent: Size = 1
        for axis in sorted(range(len(shape)), key=lambda axis: (seen.strides[axis], seen.shape[axis] != 1, -axis)):
            step = sizes.hint(seen.strides[axis])
            if step == symbols.value(extent) or seen.shape[axis] == 1:
                strides[axis] = extent
            elif step and (moved[axis] or not isinstance(extent * shape[axis], int)):
                name = symbols.name((source.key, "stride", axis))
                strides[axis] = symbols.early(name, step, Source("{0}.stride({1})", source, axis), 1)
            extent = strides[axis] * shape[axis] if step else extent
        return tuple(strides)

    def separate(self, written: set[Storage]) -> None:
        """Start again if an input that is changed overlaps another."""
        ports = [port for port in self.ports.values() if port.storage and port.real.numel()]
        groups: list[list[Input]] = []
        end = 0
        for port in sorted(ports, key=lambda port: port.real.data_ptr()):
            if port.real.data_ptr() >= end:
                groups.append([])
            groups[-1].append(port)
            end = max(end, port.real.data_ptr() + extent_of(port.real))
        shared = self.tracer.symbols.knowledge.shared
        groups = [group for group in groups if group[1:] and any(port.storage in written for port in group)]
        for group in groups:
            reals = [port.real for port in group]
            if len({(x.dtype, x.untyped_storage().data_ptr()) for x in reals}) > 1 or id(reals[0]) in shared:
                raise Unsupported(
                    "changing an input that shares memory with one of another dtype or storage", Category.ALIASING
                )
            start, size = reals[0].data_ptr(), reals[0].element_size()
            length = (max(x.data_ptr() + extent_of(x) for x in reals) - start) // size
            shared.update({id(x): (start, (x.data_ptr() - start) // size, length) for x in reals})
        if groups:
            self.tracer.symbols.restart()

    def release(self) -> None:
        """Recorded tensors may linger until the collector runs, and must not keep the user's alive."""
        for twin in self.twins.values():
            twin.storage.outside = twin.tensor.state.outside = twin.leaf.state.outside = None
        vars(self).clear()


def _span(tensor: torch.Tensor, offset: int, length: int) -> torch.Tensor:
    return tensor.detach().as_strided((length,), (1,), tensor.storage_offset() - offset)
