"""Turn each operator that a call dispatches into a node of the graph. No operator computes anything.

Calls of one operator with the same layouts and arguments share a recipe, so each further layer of a model is cheap.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from drypoint._errors import Category
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.symbols import EqualHere, is_intricate
from drypoint.capture.tensors import number_limits, operator_warnings, probes, size_one_views, switches, tangents
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.memory import Storage, TensorState, TracedTensor, View, view_of
from drypoint.capture.tensors.recipes import NumberNeeded, Recipe, attributes
from drypoint.host import internals
from drypoint.host.nested import flatten, mapped
from drypoint.host.schemas import study
from drypoint.ir import control, edit, ops, sizes
from drypoint.ir import strides as layout
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import COMPUTED
from drypoint.ir.graph import Graph, Output, Value, add_node, cursor
from drypoint.ir.rewrite import retyped
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import assume_at_most, fixed, is_at_most, is_equal
from drypoint.lowering.registry import declare, support
from drypoint.pytrace.refusals import Unsupported

if TYPE_CHECKING:
    from drypoint.capture.tensors.tracer import TensorTracer

aten = torch.ops.aten
_FOLDED = 1 << 22  # bytes
_OPERATOR_COST = 120  # in calls of hooks, which take about as long


class Recorder(internals.DispatchMode):
    """Nodes go to the graph that is being built."""

    def __init__(self, tracer: TensorTracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.dispatched = 0
        self.reads_before = 0  # how many parts of objects from outside the call had read by its latest operator
        self.intercept: Callable[[Any, Any, dict[str, Any]], Any] | None = None  # is asked first about each operator
        self.recipes: dict[Any, Recipe] = {}
        self.zeros = tangents.Zeros(self.dispatch)
        self.storages_made = 0
        self._written: list[Storage] = []
        # While a branch is recorded: the storages from around it that it writes to, with their graphs and old values.
        self.borrowed: dict[Storage, tuple[Graph, Value]] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.dispatched, self.reads_before = self.dispatched + 1, len(self.tracer.found)
        self.tracer.spend(_OPERATOR_COST)
        return self.tracer.unwatched(self.dispatch, op, args, kwargs or {})

    def wrap(self, state: TensorState) -> TracedTensor:
        of_size, seen = self.tracer.numbers.of_size, state.view
        shape, strides = [*map(of_size, seen.shape)], [*map(of_size, seen.strides)]
        tensor = internals.make_wrapper(TracedTensor, shape, strides, of_size(seen.offset), seen.dtype, seen.device)
        tensor.state = state
        return tensor

    def storage(self, seen: View, value: Value) -> Storage:
        self.storages_made += 1
        storage = Storage(seen, value, cursor.graph, self.storages_made, inference=self.tracer.inference)
        self.tracer.evaluator.storages.append(weakref.ref(storage))
        self.tracer.symbols.shaping.update(symbol.name for symbol in sizes.symbols(seen.shape))
        return storage

    def tensor(self, value: Value, seen: View | None = None) -> TracedTensor:
        """A new tensor that holds `value`. It is row-major unless `seen` says otherwise."""
        seen = seen or View.of(value.type)
        return self.wrap(TensorState(self.storage(seen, value), seen))

    def constant(self, real: torch.Tensor) -> TracedTensor:
        """A tensor that the call made from Python's values."""
        seen = view_of(real)
        self.tracer.require_device(seen.device)
        if not real.is_cpu and seen.device == self.tracer.device:
            on_host = self.constant(self.tracer.really(real.cpu))
            return self.dispatch(aten._to_copy.default, (on_host,), {"device": seen.device})
        return self.tensor(self.tracer.really(literal, real), probes.like(seen, seen.shape))

    def become(self, tensor: TracedTensor, other: TracedTensor) -> TracedTensor:
        """Make `tensor` a view of what `other` is a view of."""
        if self.tracer.joiner:
            self.tracer.joiner.aliases.note_identity(tensor)
        internals.set_data(tensor, other)
        new = other.state
        tensor.state = TensorState(new.storage, new.view, new.value, new.epoch, tensor.state.outside, tensor.state.cls)
        return tensor

    def write(self, tensor: TracedTensor, value: Value) -> None:
        storage = tensor.state.storage
        if self.borrowed is not None and storage.graph is not cursor.graph:
            if storage.before_write and self.tracer.symbols.supposed:  # they would be settled for this side alone
                raise Unsupported("a change in place of a tensor that may or may not be a copy")
            self.borrowed[storage], storage.graph = (storage.graph, storage.value), cursor.graph
        tensor.state.write(value)
        self._written.append(storage)
        if storage.tracked and not (tensor.requires_grad and torch.is_grad_enabled()):
            self.tracer.differs_from_autograd = "a tensor with a gradient history is changed behind autograd's back"

    def overwrite(self, storage: Storage, value: Value) -> None:
        self.write(self.wrap(TensorState(storage, storage.base)), value)

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.intercept and (result := self.intercept(op, args, kwargs)) is not NotImplemented:
            return result
        subclasses = self.tracer.subclasses
        if subclasses.in_use and (result := subclasses.dispatch(op, args, kwargs)) is not NotImplemented:
            return result
        if self.zeros.in_use(op) and (result := self.zeros.dispatch(op, args, kwargs)) is not NotImplemented:
            return result
        if op.namespace != "aten":
            return self.tracer.operators.record(op, args, kwargs)
        facts = study(op)
        known = support(facts.own_name)
        if known.without_node:
            return known.without_node(self, *args, **kwargs)
        if facts.reshapes:
            return self._reshape_in_place(op, args, kwargs)
        if known.composite and (result := self.listen(known.composite, args, kwargs)) is not NotImplemented:
            return result
        call = OperatorCall(self.tracer, op, args, kwargs)
        if op is aten.nonzero.default and self.tracer.evaluator.is_constant(mask := call.values[0]):
            if (places := self.tracer.really(torch.nonzero, self.tracer.policy.evaluate(mask))).nbytes <= _FOLDED:
                return self.constant(places)  # so that what a constant mask selects has a fixed size
        self.tracer.tape.note(call.operands)
        if call.written:
            call.require_no_overlap()
        number_limits.require_in_range(call)
        modes = self.tracer.hides_gradients(), switches.consult(self.tracer, self.tracer.settings, facts.name)
        key = (op, repr(call.arguments), *call.views, modes)
        if (recipe := self.recipes.get(key)) is None:
            late, kernel = len(self.tracer.symbols.late), internals.composite_kernel(op)
            effects = len(self.tracer.effects)
            try:
                if not kernel or (support(facts.name).whole and support(facts.name).lowering):
                    recipe = self._new_recipe(call, key, host=not kernel)
            except NumberNeeded:
                return self.dispatch(op, *_changed(self._known_number, args, kwargs))
            except EqualHere as found:
                rewritten = functools.partial(self._rewritten, call, *found.args)
                return self.dispatch(op, *_changed(rewritten, args, kwargs))
            if recipe is None:
                assert kernel
                recipe, result = self._compose(call, kernel)
                if recipe is None:
                    return result
            if (late, effects) == (len(self.tracer.symbols.late), len(self.tracer.effects)) and not facts.reads_data:
                self.recipes[key] = recipe
        result = self.emit(call, recipe)
        if (number := switches.filler(facts.name, result)) is not None:
            self.dispatch(aten.fill_.Scalar, (result, number), {})
        return result

    def lowered(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record an operator that is not torch's own by its lowering. It is `NotImplemented` if none takes the call."""
        if support(study(op).name).lowering is None:
            return NotImplemented
        call = OperatorCall(self.tracer, op, args, kwargs)
        key = (op, repr(call.arguments), *call.views, self.tracer.hides_gradients())
        try:
            recipe = self._new_recipe(call, key, host=False)
        except NumberNeeded:
            return self.lowered(op, *_changed(self._known_number, args, kwargs))
        except EqualHere as found:
            return self.lowered(op, *_changed(functools.partial(self._rewritten, call, *found.args), args, kwargs))
        if recipe is None:
            return NotImplemented
        self.tracer.tape.note(call.operands)
        return self.emit(call, recipe)

    def _new_recipe(self, call: OperatorCall, key: Any, host: bool) -> Recipe | None:
        """What its probe warns of becomes an effect, unless the operator is left to torch and so warns at each run."""
        recipe, heard = operator_warnings.listen(self.tracer, self.tracer.policy.recipe, call, key, host)
        if recipe and (recipe.attrs is None or "body" in recipe.attrs):
            operator_warnings.separate_sizes_that_warn(call)
            operator_warnings.repeat(self.tracer, heard)
        return recipe

    def _rewritten(self, call: OperatorCall, old: sizes.Size, new: sizes.Size, item: Any) -> Any:
        """An operand that is only read, with a size written in another way."""
        if not isinstance(item, torch.Tensor) or any(item is tensor for tensor in call.written):
            return item
        state = (item if type(item) is TracedTensor else self.tracer.stray(item)).state
        seen = state.view._replace(shape=tuple(new if size == old else size for size in state.view.shape))
        return self.wrap(TensorState(state.storage, seen, retyped(state.read(), seen.shape), state.storage.epoch))

    def _known_number(self, item: Any) -> Any:
        if (node := node_of(item)) is None:
            return item
        numbers = self.tracer.numbers
        return numbers.of_size(numbers.size(node)) if node.kind is int else numbers.fixed(item)

    def listen(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """From inside `dispatch`, record what `function` dispatches."""
        internals.push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            internals.pop_mode()

    def _compose(self, call: OperatorCall, kernel: Callable[..., Any]) -> tuple[Recipe | None, Any]:
        """Record the parts of an operator. If all they do is make new tensors, they become the body of one node."""
        nodes, symbols = cursor.graph.nodes, self.tracer.symbols
        mark, storages, writes, late = len(nodes), self.storages_made, len(self._written), len(symbols.late)
        result, heard = operator_warnings.listen(self.tracer, self.listen, kernel, call.args, call.kwargs)
        operator_warnings.repeat(self.tracer, heard)
        form, tensors = probes.formed(result, [])
        states = [x.state for x in tensors if type(x) is TracedTensor]
        if not (
            len(symbols.late) == late
            and len({x.storage for x in states}) == len(tensors) > 0
            and all(part is None or isinstance(part, torch.Tensor) for part in flatten(result))
            and all(x.storage.serial > storages and x.view.dense and x.view.offset == 0 for x in states)
            and all(storage.serial > storages for storage in self._written[writes:])
            and len(set(call.values)) == len(call.values)
            and not any(node.op is control.check and not node.attrs["error"] for node in nodes[mark:])
        ):
            return None, result
        body = Graph(call.study.name.strip("_"), outputs=[Output(x.read()) for x in states])
        body.nodes = nodes[mark:]
        if not set(edit.captured(body)) <= set(call.values):
            return None, result
        del nodes[mark:]
        views = [x.view for x in states]
        edit.prune(edit.close(body, call.values))
        return Recipe(attributes(call, views, body, "", False), form, views), None

    def emit(self, call: OperatorCall, recipe: Recipe) -> Any:
        """Add the node for a call, and give what the operator gives."""
        if recipe.attrs is None:
            return self._views(call, recipe, [None] * len(recipe.views))
        seeded = Call.stored(recipe.attrs).arguments.seeded
        state = [self.tracer.inputs.generator(call.generator)] if seeded else []
        values = add_node(control.call, [*call.values, *(x.state.read() for x in state)], recipe.attrs).outputs
        if recipe.is_view:
            return self._views(call, recipe, values)
        tensors = []
        for tensor, seen, value in zip(call.written, recipe.views, values):
            if seen.shape == tensor.state.view.shape:
                self.write(tensor, value)
            else:
                self.become(self._own(tensor, call.op), self.tensor(value, seen))
            tensors.append(tensor)
        for tensor in state:
            self.write(tensor, values[-1])
        tensors += [self._result(call, value, seen) for value, seen in [*zip(values, recipe.views)][len(tensors) :]]
        if call.study.is_view and not internals.composite_kernel(call.op):  # else it has made a copy
            _share(call.operands[0].state.storage, tensors, f"changing a tensor that shares memory through {call.op}")
        elif call.op is aten.clone.default and type(call.operands[0]) is TracedTensor:
            size_one_views.note_copy(call.operands[0].state, tensors[0].state)
        return probes.filled(recipe.form, tensors)

    def _result(self, call: OperatorCall, value: Value, seen: View) -> TracedTensor:
        """A new tensor. A size that the operator has made intricate gets a symbol, unless a backward may need it."""
        if any(map(is_intricate, seen.shape)) and cursor.graph is self.tracer.graph and seen.dense:
            if not any(getattr(x, "requires_grad", False) for x in call.operands):
                given = {size for operand in call.views for size in operand.shape}
                shape = tuple(size if size in given else self.tracer.symbols.abbreviated(size) for size in seen.shape)
                value, seen = retyped(value, shape), probes.like(seen, shape)
        return self.tensor(value, seen)

    def _views(self, call: OperatorCall, recipe: Recipe, values: Any) -> Any:
        base = call.operands[0]
        base = (base if type(base) is TracedTensor else self.tracer.stray(base)).state
        if call.op is aten._unsafe_view.default and not self.tracer.exports:  # an exported program holds for size 1
            size_one_views.note_reshape(base.storage, recipe.views[0].shape, self.tracer.open_strides.leave_open)
        start = _start_in(base.view, recipe.views[0].dtype) if recipe.views else 0
        views = [
            self.wrap(TensorState(base.storage, seen._replace(offset=start + seen.offset), value, base.storage.epoch))
            for seen, value in zip(recipe.views, values)
        ]
        return probes.filled(recipe.form, views)

    @staticmethod
    def _own(tensor: TracedTensor, op: Any) -> TracedTensor:
        if tensor.state.outside is not None:
            raise Unsupported(f"{op} changing the shape of a tensor from outside the call", Category.RESIZE)
        return tensor

    def _reshape_in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> TracedTensor:
        name, tensor = study(op).name, self._own(args[0], op)
        if name in ("resize", "resize_as"):
            shape = args[1] if name == "resize" else args[1].shape
            if 0 in tensor.state.storage.base.shape and tensor.state.storage.outside is None:
                return self.become(tensor, self.dispatch(aten.new_empty.default, (tensor, shape), {}))
            if not kwargs and self.listen(
                lambda: tensor.is_contiguous() and tensor.numel() == sizes.product(shape), (), {}
            ):
                return self.become(tensor, self.dispatch(aten.view.default, (tensor, shape), {}))
        elif name != "set" and (view := internals.sibling(op, name)):
            return self.become(tensor, self.dispatch(view, args, kwargs))
        raise Unsupported(str(op), Category.RAW_MEMORY if name == "set" else Category.RESIZE)


def _start_in(seen: View, dtype: torch.dtype) -> Size:
    """The offset of `seen` in elements of `dtype`, which may be complex where it is real, or the reverse."""
    if dtype is seen.dtype:
        return seen.offset
    if seen.dtype.is_complex:
        return seen.as_pairs().offset
    if not is_equal(seen.offset % 2, 0):
        raise Unsupported("viewing floats as complex numbers from an odd position", Category.ALIASING)
    return seen.as_complex().offset


def _changed(change: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    args, named = mapped(change, (args, [*kwargs.values()]))
    return args, dict(zip(kwargs, named))


def _share(storage: Storage, copies: list[TracedTensor], cause: str) -> None:
    """`copies` are views in eager, with another dtype or a lazy sign. That is all one until either side changes.

    They may not be written to, nor read once the memory that they share has changed.
    """

    def refuse() -> None:
        raise Unsupported(cause, Category.ALIASING)

    origin = storage.copy_of or storage
    for copy in (tensor.state.storage for tensor in copies):
        for source in {storage, origin}:
            source.before_write.append(functools.partial(setattr, copy, "outdated", cause))
        copy.before_write.append(refuse)
        copy.copy_of = origin


def literal(real: torch.Tensor) -> Value:
    dtype, shape = view_of(real).type
    if real.numel() == 1 and dtype in COMPUTED:
        return ops.full(value=real.item(), shape=shape, dtype=dtype)
    real = real.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return ops.constant(data=ctypes.string_at(real.data_ptr(), real.nbytes), shape=shape, dtype=dtype)


def _as_strided(
    recorder: Recorder, x: TracedTensor, size: Any, stride: Any, storage_offset: Any = None
) -> TracedTensor:
    state, as_size = x.state, recorder.tracer.numbers.as_size
    offset = state.view.offset if storage_offset is None else as_size(storage_offset)
    seen = state.view._replace(shape=tuple(map(as_size, size)), strides=tuple(map(as_size, stride)), offset=offset)
    for amount in (*seen.shape, *seen.strides, offset):
        assume_at_most(0, amount)
    if 0 not in seen.shape:
        base = state.storage.base
        reach = (offset + layout.span(seen.shape, seen.strides)) * seen.dtype.itemsize
        room = layout.span(base.shape, base.strides) * base.dtype.itemsize
        if not is_at_most(reach, room):
            raise Unsupported("a view that reaches outside its tensor", Category.ALIASING)
    return recorder.wrap(TensorState(state.storage, seen))


def _is_same_size(recorder: Recorder, a: TracedTensor, b: TracedTensor) -> bool:
    one, two = a.state.view.shape, b.state.view.shape
    return len(one) == len(two) and all(map(is_equal, one, two))


def _lift(recorder: Recorder, x: torch.Tensor) -> TracedTensor:
    return (
        recorder.wrap(TensorState(x.state.storage, x.state.view)) if type(x) is TracedTensor else recorder.constant(x)
    )


declare("_local_scalar_dense", without_node=lambda recorder, x: recorder.tracer.number_in(x))
declare("as_strided", without_node=_as_strided)
declare("is_same_size", without_node=_is_same_size)
declare("lift_fresh", without_node=_lift)
declare("_has_compatible_shallow_copy_type", without_node=lambda recorder, a, b: True)
declare("size", without_node=lambda recorder, x: tuple(map(fixed, x.state.view.shape)))  # C++ wants plain numbers
declare("_has_same_storage_numel", without_node=lambda recorder, tangent, x: tangents.has_same_room(tangent, x))
declare("_new_zeros_with_same_feature_meta", without_node=tangents.laid_out_like)
