"""Close a recording: choose the graph's outputs, and write the function that finishes a call from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from drypoint._errors import Category
from drypoint.capture.autograd import subclasses
from drypoint.capture.autograd.results import BackwardPlan, Differentiator
from drypoint.capture.sharing import Changed, Sharing
from drypoint.capture.stand_ins import source_of
from drypoint.capture.tensors import size_one_views
from drypoint.capture.tensors.inputs import Input, InputTensor
from drypoint.capture.tensors.memory import Storage, TracedTensor, View, is_generator_state, is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals, opaque
from drypoint.host.internals import TensorBase
from drypoint.host.tensors import apart, overlaps
from drypoint.ir import edit
from drypoint.ir import strides as layout
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Output, Value, scalar
from drypoint.ir.sizes import Shape, Size, product
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.replay import Replay
from drypoint.pytrace.sources import Guard, Source, items


class Bound(NamedTuple):
    """What a graph is run on. A recording has the sources of these, and its guards give their values for a call."""

    addresses: Sequence[Any]  # of the graph's inputs
    owners: Sequence[Any]  # the objects that own that memory
    symbol_values: Sequence[Any]

    @classmethod
    def of(cls, values: Sequence[Any]) -> Bound:
        """The part of what the guards gave that the graph needs."""
        return cls._make(values[: len(cls._fields)])


@dataclass
class Recording:
    """A graph, with the guards that say which calls it serves.

    `finish(values, outputs)` replays the effects and gives the result, where `values` is what `wanted` gave.
    The outputs at `other_mode` are made with inference mode switched. `sharing` is for a call that changes something.
    """

    graph: Graph
    guards: list[Guard]
    bound: Bound
    for_finish: Sequence[Source]  # the objects from outside that `finish` needs
    symbols: tuple[str, ...]
    finish: Callable[..., Any]
    other_mode: frozenset[int]
    sharing: Sharing | None
    differentiable: BackwardPlan | None
    device: torch.device | None = None  # the accelerator, if it uses one
    weights: dict[int, Any] = field(default_factory=dict)  # the frozen inputs by position, until they are quantised
    layers: Sequence[Any] = ()  # what became of each use of those

    @property
    def wanted(self) -> Source:
        """The tuple that the guards give for a call that passes them: the parts of `bound`, and then `for_finish`."""
        return items([*map(items, self.bound), *self.for_finish])


def _view(base: torch.Tensor, shape: Any, strides: Any, shift: int, history: str, dtype: torch.dtype) -> torch.Tensor:
    """If just one of `base` and `dtype` is complex, the view is given in floats, with an axis for the pairs."""
    with torch.set_grad_enabled(history == "tracked"):
        base = base.detach() if history == "detached" else base
        base = base if dtype.is_complex or not base.is_complex() else torch.view_as_real(base)
        view = base.as_strided(shape, strides, base.storage_offset() + shift)
        return view if view.is_complex() or not dtype.is_complex else torch.view_as_complex(view)


def _overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.enable_grad():
        target.copy_(source)


class Finisher:
    def __init__(self, tracer: TorchTracer, inference: bool) -> None:
        self.t, self.graph, self.inference = tracer, tracer.graph, inference
        handle = functools.partial(self.output, strides=())
        special = functools.partial(
            source_of, objects=tracer.operators.made, tensor=self._tensor, number=self._number, handle=handle
        )
        self.replay = Replay(tracer, [], special, first=len(Bound._fields))
        self.sources: dict[int, Source] = {}  # for the tensors that the call lets out
        self._split: dict[int, tuple[TracedTensor, ...]] = {}
        self._own_leaves: list[TracedTensor] = []
        self._numbers: dict[Any, Source] = {}
        self.output_numbers: dict[Value, int] = {}
        self.views: dict[Value, Value] = {}  # outputs that are views, by the contents of their memory
        self._other_mode: set[int] = set()
        self.tracked: list[tuple[TracedTensor, Source]] = []  # outputs with a gradient history
        self.lets_out: Callable[[Any], bool]  # whether an object that the call has made outlives it
        self.first: list[Source] = []  # what is done before the effects

    def finish(self, result: Any, freeze: bool) -> Recording:
        t = self.t
        for real in t.gradients.values():
            t.effect(setattr, real, "grad", t.part(real, "grad"))
        twins = list(t.inputs.twins.values())
        copies = {twin: twin.tensor.clone() for twin in twins if self._gained_history(twin)}
        written = {
            port.storage for port in t.inputs.ports.values() if port.storage and port.storage.value is not port.value
        }
        t.really(t.inputs.separate, written)
        self._declare_mutations(written - {twin.storage for twin in copies}, twins)
        differentiator = Differentiator(self)
        tensors = self._let_out([result, *copies.values(), differentiator.outliving()])
        if t.joiner:
            t.joiner.aliases.note_leaving(tensors)
        for storage, group in _by_storage(tensors).items():
            self._place(storage, group)
        if self._own_leaves and self.tracked:
            raise Unsupported(
                "letting out a tensor subclass that the call has made a leaf, beside a gradient history,",
                Category.TENSOR_SUBCLASS,
            )
        differentiable = differentiator.run(tensors, twins, written)
        for twin, copy in copies.items():
            self.first.append(Source("{0}({1}, {2})", _overwrite, self.replay.build(twin.real), self.sources[id(copy)]))
        # A view is made once its base has its history, and before an effect can give that base other memory.
        for source in (*self.first, *self.sources.values()):
            self.replay.script.name(source)
        changed = Changed(t, self.replay)
        finish = self.replay.compile(result)
        symbols, bound = self._close_graph(written, freeze)
        t.guard_identities()
        ports = [port for port in t.inputs.ports.values() if port.storage in written]
        addresses = [self.replay.want(port.address) for port in ports if not is_generator_state(port.value)]
        sharing = changed.sharing(bound.addresses, addresses)
        other_mode = frozenset(self._other_mode)
        return Recording(
            self.graph, t.guards, bound, self.replay.wanted, symbols, finish, other_mode, sharing, differentiable
        )

    # Inputs

    def _gained_history(self, twin: InputTensor) -> bool:
        """Whether it was changed in place, in a way that autograd has to know of."""
        if twin.tensor.grad_fn is None or twin.tensor.grad_fn is twin.history:
            return False
        if twin.storage.outside is not twin.real or twin.tensor.state.storage is not twin.storage:
            raise Unsupported("giving a gradient history to an input that overlaps another", Category.AUTOGRAD)
        self.t.ask(twin.real, "is_leaf")
        internals.set_grad_enabled(True)
        return True

    def _declare_mutations(self, storages: set[Storage], twins: Sequence[InputTensor]) -> None:
        t = self.t
        for port in t.inputs.ports.values():
            if port.storage in storages:
                assert port.storage
                if not port.storage.base.dense:
                    t.guard(
                        "not {1}({0}.shape, {0}.stride())", port.holder, overlaps, label="{0} does not overlap itself"
                    )
                self.graph.mutations[port.value] = port.storage.value
        changed = []
        for twin in twins:
            is_bumped = internals.version(twin.tensor) != twin.version
            # A write may reach no element. Those to a wrapper subclass are counted where they are recorded.
            is_written = twin.storage in storages or (is_bumped and not (twin.storage.epoch or is_wrapper(twin.tensor)))
            if is_written and not t.query(TensorBase.is_inference, twin.real):
                changed += [twin.real] * is_bumped
            if twin.tensor.is_leaf and twin.tensor.requires_grad != twin.real.requires_grad:
                real = self.replay.build(twin.real)
                self.first.append(Source("{0}.requires_grad_({1})", real, twin.tensor.requires_grad))
        if changed:  # or a backward pass that saved one would silently use the new values
            self.first.append(Source("{0}({1})", internals.bump_versions, self.replay.build(tuple(changed))))

    def _close_graph(self, written: set[Storage], freeze: bool) -> tuple[tuple[str, ...], Bound]:
        """Prune the graph and guard its inputs. Gives the names of its symbols, and what it is run on."""
        t, graph = self.t, edit.prune(self.graph)
        edit.use_only_if_needed(graph)
        ports = [t.inputs.ports[port.value] for port in graph.inputs]
        for number, port in enumerate(ports):
            if port.storage and 0 not in port.value.shape:
                t.guard("{0}", port.address, label="{0} is there")
            if freeze and port.storage not in written and self._freeze(port):
                graph.inputs[number] = graph.inputs[number]._replace(frozen=True)
        if written:
            ports_read = [port for port in t.inputs.ports.values() if port.storage]
            spans = [
                layout.span(*port.storage.base[1:3]) * port.value.dtype.itemsize for port in ports_read if port.storage
            ]
            numbers = frozenset(number for number, port in enumerate(ports_read) if port.storage in written)
            addresses, label = items([port.address for port in ports_read]), "inputs that are changed overlap no others"
            t.guard("{1}({0}, {2}, {3})", addresses, apart, t.symbols.expressions(tuple(spans)), numbers, label=label)
        early = [symbol for symbol in edit.used_symbols(graph) if symbol.name not in t.symbols.late]
        graph.symbols = sorted(early, key=repr)
        names = tuple(symbol.name for symbol in graph.symbols)
        return names, Bound(
            [p.address for p in ports], [p.holder for p in ports], [t.symbols.sources[n] for n in names]
        )

    def _freeze(self, port: Input) -> bool:
        real = port.real
        if not self.t.inputs.is_weight(port.value):
            return False
        # The storage is kept, so that no other tensor can come to have this address.
        version = internals.version if real.is_inference() else internals.counted_version
        state = (port.address, real.data_ptr(), port.holder, version, version(real), real.untyped_storage())
        self.t.guard("{0} == {1} and {3}({2}) == {4}", *state, label="{2} is unchanged")
        return True

    # Outputs

    def _let_out(self, result: Any) -> list[TracedTensor]:
        """The tensors made in the call that outlive it."""
        found: list[TracedTensor] = []

        def skip(_: Any) -> Source:
            return Source("None")

        def note(tensor: TracedTensor) -> Source:
            found.extend(self._carriers(tensor) if is_wrapper(tensor) else [tensor])
            survey.build((vars(tensor), self._grad_of(tensor)))
            return Source("None")

        special = functools.partial(source_of, objects=self.t.operators.made, tensor=note, number=skip, handle=skip)
        survey = Replay(self.t, [], special)
        survey.visit(result)
        self.lets_out = survey.has_built
        return found

    def _carriers(self, wrapper: TracedTensor) -> tuple[TracedTensor, ...]:
        """The plain tensors that have its gradient history."""
        if wrapper.is_leaf and wrapper.requires_grad:
            self._own_leaves.append(wrapper)
        elif wrapper.grad_fn is not None:
            self._split[id(wrapper)] = subclasses.split(self.t, wrapper)
        return self._split.get(id(wrapper), ())

    def _grad_of(self, tensor: TracedTensor) -> Any:
        return self.t.released(tensor.grad) if tensor.is_leaf or tensor.retains_grad else None

    def output(self, value: Value, strides: Shape | None, inference: bool | None = None) -> Source:
        """`strides` of None leave the layout to the kernels."""
        number = len(self.graph.outputs)
        self.output_numbers.setdefault(value, number)
        self.graph.outputs.append(Output(value, strides, strides is None))
        if value.dtype is DType.obj:
            self.first.append(Source("{0}(outputs[{1}])", opaque.holding, number))
        if inference not in (None, self.inference):
            self._other_mode.add(number)
        return Source("outputs[{0}]", number)

    def size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            late = self.t.symbols.is_late(size)
            self._numbers[size] = (
                self._item(scalar(size, DType.i64)) if late else self.replay.want(self.t.symbols.expression(size))
            )
        return self._numbers[size]

    def _item(self, value: Value) -> Source:
        return Source("{0}.item()", self.output(value, ()))

    def _place(self, storage: Storage, tensors: list[TracedTensor]) -> None:
        """Tensors get eager's strides, and share memory as they do there."""
        tracked = [x for x in tensors if x.grad_fn is not None]
        if storage.outside is None and len(tensors) == 1 and not tensors[0].state.view.overlaps_itself:
            self.sources[id(tensors[0])] = self._dressed(tensors[0], self._base(storage, tensors[0]))
            return
        roots = {id(root): root for root in map(internals.base_of, tracked)}
        if len(roots) > 1 or (storage.rerouted and any(x is not internals.base_of(x) for x in tracked)):
            raise Unsupported("letting out tensors that share memory but not their gradient history", Category.AUTOGRAD)
        root = next(iter(roots.values()), None)
        if storage.outside is not None:
            if root is not None and root.state.outside is None:
                raise Unsupported(
                    "letting out a view of an input with a gradient history of its own", Category.AUTOGRAD
                )
            real = storage.outside if root is None else root.state.outside
            base, seen = self.replay.build(real), self.t.inputs.twins[id(real)].view
        else:
            whole = [x for x in tensors if _covers(x.state.view, storage.base)]
            whole.sort(key=lambda x: (x.requires_grad, internals.is_view(x)))
            root = root if root is not None else whole[0] if whole and not whole[0].requires_grad else None
            if root is not None and not _covers(root.state.view, storage.base):
                raise Unsupported("letting out views of a part of a tensor", Category.ALIASING)
            seen = storage.base if root is None else root.state.view
            base = (
                self.output(storage.value, seen.strides, storage.inference)
                if root is None
                else self._base(storage, root)
            )
        for x in tensors:
            self.sources[id(x)] = self._dressed(x, base if x is root else self._view(x, base, seen))

    def _base(self, storage: Storage, tensor: TracedTensor) -> Source:
        source = self.output(tensor.state.read(), tensor.state.view.strides, storage.inference)
        if (value := self.graph.outputs[-1].value) is not storage.value:
            self.views[storage.value] = value
        if tensor.grad_fn is not None:
            self.tracked.append((tensor, source))
        return source

    def _view(self, tensor: TracedTensor, base: Source, of: View) -> Source:
        seen = tensor.state.view
        if seen.dtype is not of.dtype:
            seen, of = (x.as_pairs() if x.dtype.is_complex else x for x in (seen, of))
        shape, strides = (items([*map(self.size, part)]) for part in (seen.shape, seen.strides))
        history = "tracked" if tensor.grad_fn else "untracked" if internals.is_view(tensor) else "detached"
        if history == "untracked" and not internals.base_of(tensor).requires_grad:
            history = "untracked" if internals.base_of(tensor).state.outside is not None else "detached"
        shift = self.size(seen.offset - of.offset)
        return Source("{0}({1}, {2}, {3}, {4}, {5}, {6})", _view, base, shape, strides, shift, history, tensor.dtype)

    @staticmethod
    def _dressed(tensor: TracedTensor, source: Source) -> Source:
        """With its class, and what else autograd knows of it."""
        if tensor.state.cls is not torch.Tensor:
            return Source("{0}({1}, {2}, {3})", internals.make_subclass, tensor.state.cls, source, tensor.requires_grad)
        if tensor.retains_grad:
            return Source("{0}.retain_grad() or {0}", source)
        own = tensor.is_leaf and tensor.requires_grad and not internals.is_view(tensor)
        return Source("{0}.requires_grad_()", source) if own else source

    def _tensor(self, tensor: TracedTensor) -> Source:
        replay = self.replay
        if is_wrapper(tensor):
            source = self.t.subclasses.rebuilding(tensor, replay, self.size)
            if carriers := [self.sources[id(x)] for x in self._split.get(id(tensor), ())]:
                replay.do("{0}({1}, *{2})", subclasses.join, source, items(carriers))
        else:
            replay.fill_attributes(tensor, source := replay.note(tensor, self.sources[id(tensor)]))
        if (grad := self._grad_of(tensor)) is not None:
            replay.do("{0}.grad = {1}", source, replay.build(grad))
        return source

    def _number(self, number: Any) -> Any:
        if (source := self.t.numbers.source(number)) is not None:
            return self.replay.want(source)
        return self._item(number.node.value) if number.node.value else self.size(self.t.numbers.size(number.node))


def _covers(seen: View, base: View) -> bool:
    filled = product(seen.shape) * seen.dtype.itemsize == product(base.shape) * base.dtype.itemsize
    return seen == base or (seen.dense and base.dense and seen.offset == 0 and filled)


def _by_storage(tensors: Sequence[TracedTensor]) -> dict[Storage, list[TracedTensor]]:
    groups: dict[Storage, list[TracedTensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.state.storage, []).append(tensor)
    size_one_views.note_let_out(list(groups))
    for storage in groups:
        storage.require_current()
    if causes := [storage.stays_inside for storage in groups if storage.stays_inside]:
        raise Unsupported(causes[0], Category.SHARED_STATE)
    origins = [storage.copy_of for storage in groups if storage.copy_of]
    if len(set(origins)) < len(origins) or any(storage in groups or storage.outside is not None for storage in origins):
        raise Unsupported(
            "letting out a view that has another dtype or a lazy sign, or a loop's result that shares memory,",
            Category.ALIASING,
        )
    return groups
