"""Rules for autograd. torch's own engine runs on the twins, and the recorder sees the operators that it dispatches."""

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.autograd import accumulators, callbacks
from drypoint.capture.inference import refuse_backward
from drypoint.capture.tensors.inputs import InputTensor
from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.capture.tensors.tape import Hook, edge_of, leaves_under
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.host.nested import tensors_in
from drypoint.ir import control, edit
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node, Output, add_node, cursor, scalar
from drypoint.pytrace.hooks import Abandoned
from drypoint.pytrace.kinds import is_unchanged
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.state import Read
from drypoint.pytrace.tracer import rule


def _reached(t: TorchTracer, roots: Any) -> list[InputTensor]:
    """The tensors from outside at which this backward pass ends."""
    reals = {id(leaf.state.outside) for leaf in leaves_under(tensors_in(roots))}
    twins = [twin for key, twin in t.inputs.twins.items() if key in reals]
    for twin in twins:
        t.compare(twin.real)
        t.really(t.field, twin.real, "is_leaf")
        accumulators.guard_gradient_dtype(t, twin.real)
        if twin.history and asks(t, internals.has_hooks, twin.real):
            raise Unsupported(
                "a backward pass to a tensor that got a history and a hook before the call", Category.HOOK
            )
    return twins


def _limit(twins: list[InputTensor], wanted: Any) -> list[InputTensor]:
    """Those that are `wanted`. No gradient can be followed beyond a tensor from outside."""
    chosen = twins if wanted is None else [twin for twin in twins if any(twin.tensor is x for x in wanted)]
    outside = [x for x in wanted or () if x.state.outside is not None]
    for twin in twins:
        if twin.history and (wanted is None or any(x is not twin.tensor for x in outside)):
            raise Unsupported("a backward pass into a gradient history that began before the call", Category.AUTOGRAD)
    return chosen


def call_back(t: TorchTracer, function: Any, *args: Any) -> Any:
    """From inside an operator, record a function of the program's."""
    t.tape.callbacks += 1
    return t.lifted(t.watched(t.call, function, *t.released(args)))


def _hooks_of(tensor: torch.Tensor, kind: str) -> tuple[Any, ...]:
    return tuple(getattr(tensor, kind).values())


@contextlib.contextmanager
def _hooked(t: TorchTracer, twins: list[InputTensor]) -> Iterator[None]:
    """Inside, the twins of leaves have the hooks that those have."""
    kinds = {
        internals.HOOKS: torch.Tensor.register_hook,
        internals.LATE_HOOKS: torch.Tensor.register_post_accumulate_grad_hook,
    }
    with contextlib.ExitStack() as handles:
        for twin, kind in itertools.product(twins, kinds):
            if not twin.history and t.really(t.field, twin.real, kind) is not None:
                for hook in asks(t, _hooks_of, twin.real, kind):
                    handles.enter_context(kinds[kind](twin.tensor, functools.partial(call_back, t, hook)))
        yield


@contextlib.contextmanager
def _accumulating(t: TorchTracer, twins: list[InputTensor]) -> Iterator[None]:
    """Inside, the twins hold the gradients of the tensors from outside."""
    if any(twin.history for twin in twins):
        raise Unsupported("a gradient for a tensor whose history began before the call", Category.AUTOGRAD)
    accumulators.require_no_hooks(t, [twin.real for twin in twins])
    for twin in twins:
        twin.tensor.grad = t.lifted(t.really(t.slot, twin.real, TensorBase.grad, "grad"))
        t.tape.accumulating.add(id(twin.real))
    yield
    for twin in twins:
        if (grad := t.released(twin.tensor.grad)) is not t.part(twin.real, "grad"):
            t.set_part(twin.real, "grad", grad)
            t.gradients[id(twin.real)] = twin.real
        twin.tensor.grad = None
        t.tape.accumulating.remove(id(twin.real))


@contextlib.contextmanager
def _reconnected(t: TorchTracer) -> Iterator[None]:
    """Autograd detaches each result that it saves, and gives it its history back unseen. The graph must have it too."""
    nodes, start, callbacks = cursor.graph.nodes, len(cursor.graph.nodes), t.tape.callbacks
    yield
    if t.tape.callbacks > callbacks:  # the program may have detached tensors as well
        t.differs_from_autograd = "it takes gradients itself, through a hook, a checkpoint or a custom Function"
        return
    for node in filter(_detaches, nodes[start:]):
        value = node.inputs[0]
        while value.node and _detaches(value.node):
            value = value.node.inputs[0]
        node.inputs, node.attrs = (value,), {**node.attrs, "target": "aten.alias.default"}
        node.attrs.pop("no_grad", None)


def _detaches(node: Node) -> bool:
    return node.attrs.get("target") == "aten.detach.default"


def _pass_scope(t: TorchTracer, create_graph: Any) -> Any:
    return _reconnected(t) if create_graph else contextlib.nullcontext()


@rule(torch.autograd.backward)
def _backward(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> None:
    def run(
        tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, **more: Any
    ) -> None:
        wanted = None if more.get("inputs") is None else _listed(more["inputs"])
        twins = [twin for twin in _limit(_reached(t, tensors), wanted) if id(twin.real) not in t.tape.accumulating]
        with _hooked(t, twins), _accumulating(t, twins), _pass_scope(t, create_graph):
            function(tensors, grad_tensors, retain_graph, create_graph, **more)

    refuse_backward()
    t.require_no_transform("a backward pass")
    t.operate(run, *args, **_with_inputs_listed(t, kwargs))


@rule(torch.autograd.grad)
def _grad(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def run(outputs: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        if options.get("is_grads_batched") or rest[5:]:
            raise Unsupported("batched gradients", Category.AUTOGRAD)
        twins = [x for x in _limit(_reached(t, outputs), _listed(inputs)) if id(x.real) not in t.tape.accumulating]
        with _hooked(t, twins), _pass_scope(t, options.get("create_graph") or any(rest[2:3])):
            return function(outputs, inputs, *rest, **options)

    refuse_backward()
    t.require_no_transform("torch.autograd.grad")
    if len(args) > 1:
        args = (args[0], _with_inputs_listed(t, {"inputs": args[1]})["inputs"], *args[2:])
    return t.operate(run, *args, **_with_inputs_listed(t, kwargs))


def _with_inputs_listed(t: TorchTracer, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`inputs` may be an iterator, whose code has to be recorded."""
    if kwargs.get("inputs") is None or issubclass(type(kwargs["inputs"]), TensorBase | dict):
        return kwargs
    return kwargs | {"inputs": list(t.iterable(kwargs["inputs"]))}


def _listed(inputs: Any) -> list[Any]:
    return tensors_in(list(inputs.values()) if isinstance(inputs, dict) else inputs)


_GRAD_MODES = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode)


@rule(torch.set_grad_enabled.__init__)
def _switch_gradients(t: TorchTracer, initialise: Any, manager: Any, mode: Any) -> None:
    """It holds from here on, unless it turns out to open a `with` block or to decorate a function."""
    t.twin(initialise)(manager, mode)
    t.tape.switches[manager] = t.tape.regions
    t.tape.regions = [*t.tape.regions[:-1], not torch.is_grad_enabled()]
    if t.exports and not t.differentiable:
        t.final_checks[_switch_gradients] = functools.partial(_require_plain_switches, t)


def _require_plain_switches(t: TorchTracer) -> None:
    """Under `no_grad`, putting back the mode that the code has asked for looks just like turning gradients off."""
    _, *later = [*t.tape.switches] or [None]
    if t.tape.asked_grad_mode and not all(manager.mode for manager in later):
        t.refuse("putting the grad mode back without a `with` block, in an export under no_grad,", Category.MODE)


@rule(torch.set_grad_enabled.__call__)
def _decorate(t: TorchTracer, decorate: Any, manager: Any, function: Any) -> Any:
    t.tape.regions = t.tape.switches.pop(manager, t.tape.regions)
    return t.twin(decorate)(manager, function)


@rule(*(manager.__enter__ for manager in _GRAD_MODES))
def _enter_region(t: TorchTracer, enter: Any, manager: Any) -> None:
    outer = t.tape.switches.pop(manager, t.tape.regions)
    _without_switches(t, enter, manager)
    t.tape.regions = [*outer, not torch.is_grad_enabled()]


@rule(*(manager.__exit__ for manager in _GRAD_MODES))
def _leave_region(t: TorchTracer, leave: Any, manager: Any, *exception: Any) -> None:
    outer = t.tape.regions[:-1]
    _without_switches(t, leave, manager, *exception)
    t.tape.regions = outer


def _without_switches(t: TorchTracer, method: Any, *args: Any) -> None:
    """Record a method of a context manager. Its own calls of `set_grad_enabled` are not the program's."""
    switches = t.tape.switches.copy()
    t.twin(method)(*args)
    t.tape.switches = switches


@rule(torch.Tensor.register_hook)
def _register_hook(t: TorchTracer, register: Any, x: Any, function: Any) -> Any:
    t.require_no_transform("adding a hook")
    if type(x) is not TracedTensor:
        t.refuse("adding a hook to a tensor from outside the call", Category.HOOK)

    def fire(hook: Hook, grad: Any) -> Any:
        hook.spent = hook.spent or not internals.keeps_graph()
        return call_back(t, function, grad)

    def run(x: TracedTensor) -> _Handle:
        hook = Hook(x, edge_of(x), function)
        hook.handle, x.state.storage.rerouted = register(x, functools.partial(fire, hook)), True
        t.tape.hooks.append(hook)
        return _Handle(t, hook)

    return t.operate(run, x)


class _Handle:
    """It cannot be made again, so a call that lets one out is refused."""

    def __init__(self, t: TorchTracer, hook: Hook) -> None:
        self._tracer, self._hook = weakref.ref(t), hook

    def remove(self) -> None:
        if (t := self._tracer()) and self._hook in t.tape.hooks:
            t.tape.hooks.remove(self._hook)
            t.unwatched(self._hook.handle.remove)


class _Context:
    """The `ctx` that a custom Function is given."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._marks: dict[str, tuple[Any, ...]] = {}

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self._marks["save_for_backward"] = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self._marks["mark_dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._marks["mark_non_differentiable"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._marks["set_materialize_grads"] = (value,)

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward-mode gradients are never recorded."""

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors


def _is_own_container(t: TorchTracer, value: Any) -> bool:
    return type(value) in (list, dict, set) and id(value) not in t.known


def _detached(t: TorchTracer, context: _Context) -> _Context:
    """A copy, with copies of the containers that the call has put in it."""
    result = copy.copy(context)
    vars(result).update({name: value.copy() for name, value in vars(context).items() if _is_own_container(t, value)})
    return result


def _contents(t: TorchTracer, context: _Context) -> tuple[Any, ...]:
    """All that it and those containers hold, as nested tuples."""

    def listed(value: Any) -> Any:
        return tuple(value.items() if type(value) is dict else value) if _is_own_container(t, value) else value

    return tuple((name, listed(value)) for name, value in vars(context).items())


class _Application:
    """One call of a custom Function. Arguments that are not tensors go round autograd, untouched."""

    def __init__(self, t: TorchTracer, cls: Any, args: tuple[Any, ...]) -> None:
        self.t, self.cls, self.args = t, cls, args
        self.places = [at for at, x in enumerate(args) if issubclass(type(x), TensorBase)]
        self.context = _Context(())
        self.needed: set[int] = set()  # the places of those that need a gradient
        self.for_all = False  # whether every float is taken to need a gradient
        self.result: Any = None
        self.saved: tuple[Any, ...] = ()
        self.attached_reads: list[Read] = []  # what the backward that the graph carries has read

    def needs_gradient(self, tensor: TracedTensor) -> bool:
        return tensor.requires_grad or (self.for_all and tensor.is_floating_point() and not is_wrapper(tensor))

    def forward(self, tensors: Sequence[TracedTensor]) -> tuple[Any, ...]:
        t, context = self.t, self.context
        self.needed = {at for at, x in zip(self.places, tensors) if self.needs_gradient(x)}
        context.needs_input_grad = tuple(at in self.needed for at in range(len(self.args)))
        self.result = t.watched(self._forward)
        self.saved = t.lifted(context.saved_tensors)
        return t.lifted(tuple(x for x in self.parts() if issubclass(type(x), TensorBase)))

    def parts(self) -> tuple[Any, ...]:
        return self.result if type(self.result) is tuple else (self.result,)

    def _forward(self) -> Any:
        t, forward = self.t, self.t.get_attribute(self.cls, "forward")
        setup = t.get_attribute(self.cls, "setup_context")
        if not t.really(internals.has_own_context, self.cls):
            return t.call(forward, self.context, *self.args)
        result = t.call(forward, *self.args)
        t.call(setup, self.context, self.args, result)
        return result

    def _arguments(self, context: _Context, saved: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        context.saved_tensors, found = self.t.released(tuple(saved)), iter(tangents)
        return context, *[next(found) if issubclass(type(x), TensorBase) else None for x in self.parts()]

    def _record_backward(self, arguments: tuple[Any, ...]) -> list[Any]:
        t = self.t
        t.tape.callbacks += 1
        result = t.watched(t.call, t.watched(t.get_attribute, self.cls, "backward"), *arguments)
        result = result if isinstance(result, tuple) else (result,)
        if len(result) < len(self.args):
            raise RuntimeError(f"{self.cls.__name__}.backward gave too few gradients")
        return [t.lifted(result[at]) for at in self.places]

    def backward_to_attach(self, tangents: Sequence[Any]) -> list[Any]:
        """Eager makes no such call, so what it does to its `ctx` must not last."""
        t, context = self.t, _detached(self.t, self.context)
        with t.noting_reads(None if t.exports else self.attached_reads):
            return self._record_backward(self._arguments(context, self.saved, tangents))

    def backward(self, saved: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        t, arguments = self.t, self._arguments(self.context, saved, tangents)
        wanted = tuple(at if at in self.needed else None for at in self.places)
        name = f"{self.cls.__name__}.backward"
        real = self.cls if isinstance(self.cls, type) else self.cls.without_recording()
        before = _detached(t, self.context)
        with callbacks.noting(t, name, _call_backward, (arguments[0], real, wanted, *arguments[1:]), saved) as noted:
            found = self._record_backward(arguments)
            if noted is None:
                return found
            found = [noted.callback.mark(None if at is None else grad) for at, grad in zip(wanted, found)]
        t.tape.private += noted.made
        noted.callback.takes_none = not self.context._marks.get("set_materialize_grads", (True,))[0]
        noted.callback.changes_context = not is_unchanged(_contents(t, self.context), _contents(t, before))
        if callbacks.disagree(self.attached_reads, noted.reads):
            t.differs_from_autograd = f"{name} reads something that the call goes on to change"
        return found


def _call_backward(context: _Context, cls: Any, wanted: tuple[int | None, ...], *tangents: Any) -> list[Any]:
    """The real gradients of the Function's arguments at the places that are `wanted`."""
    result = cls.backward(context, *tangents)
    result = result if isinstance(result, tuple) else (result,)
    return [None if at is None else result[at] for at in wanted]


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, application: _Application, *tensors: TracedTensor) -> Any:
        results, ctx.application = application.forward(tensors), application
        for method, args in application.context._marks.items():
            getattr(ctx, method)(*application.t.lifted(args))
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        return None, *ctx.application.backward(ctx.saved_tensors, tangents)


@rule(internals.apply_function)
def apply_function(t: TorchTracer, _: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        t.refuse(f"keyword arguments to {cls.__name__}.apply")
    t.require_no_transform("a custom Function")
    application = _Application(t, cls, args)

    def run(*tensors: TracedTensor) -> tuple[TracedTensor, ...]:
        before = [None if is_wrapper(x) else x.state.read() for x in tensors]
        # Whoever calls an exported program may want gradients that the example did not.
        application.for_all = t.exports and not t.tape.attaching and not t.hides_gradients()
        results = _Custom.apply(application, *tensors)
        if application.for_all or (t.differentiable and torch.is_grad_enabled()):
            _attach_backward(t, application, tensors, before, results)
        return results

    results = iter(t.operate(run, *[args[at] for at in application.places]))
    parts = tuple(next(results) if issubclass(type(x), TensorBase) else x for x in application.parts())
    return parts if type(application.result) is tuple else parts[0]


def _gradients(t: TorchTracer, application: _Application, tangents: list[Any]) -> list[Any]:
    """A backward that cannot be exported becomes an error, for when a gradient is asked of the program."""
    name, effects, outer = application.cls.__name__, len(t.effects), t.tape.attaching
    if (note := ("no backward", name)) in t.notes:
        control.check(scalar(False, DType.bool), error=True, message=f"{name}.backward could not be exported")
        return [None] * len(application.places)
    t.tape.attaching = True
    try:
        found = application.backward_to_attach(tangents)
        if len(t.effects) > effects:
            raise Unsupported(f"{name}.backward, which changes Python objects,")
        return found
    except (Abandoned, Exception):
        if not t.exports or t.policy.has_learned() or t.interruption:
            raise
        t.refusal = None
        t.policy.start_again_knowing(note)
    finally:
        t.tape.attaching = outer


def _attach_backward(t: TorchTracer, application: _Application, tensors: Any, before: Any, results: Any) -> None:
    """Put the Function's own backward in the graph, for whoever differentiates that."""
    constant = t.lifted(application.context._marks.get("mark_non_differentiable", ()))
    tracked = [x for x in results if application.needs_gradient(x) and not any(x is other for other in constant)]
    wanted = [at for at, x in enumerate(tensors) if application.needs_gradient(x)]
    if not (tracked and wanted):
        return
    if any(map(is_wrapper, [*tracked, *(tensors[at] for at in wanted)])):
        if t.exports:
            raise Unsupported(
                f"{application.cls.__name__}.backward, which has gradients of a tensor subclass,",
                Category.TENSOR_SUBCLASS,
            )
        t.differs_from_autograd = "a custom backward has gradients of a tensor subclass"
        return
    values = [x.state.read() for x in tracked]
    with t.inside(Graph("backward")) as backward:
        tangents = {id(x): t.proxy(backward.add_input("gradient", x.state.view.type)) for x in tracked}
        given = [tangents[id(x)] if id(x) in tangents else torch.zeros_like(x) for x in results]
        found = _gradients(t, application, given)
        for at in wanted:
            like = View.of(before[at].type)
            shape = [*map(t.numbers.of_size, like.shape)]
            grad: Any = torch.zeros(shape) if found[at] is None else found[at].sum_to_size(shape)
            backward.outputs.append(Output(grad.to(like.dtype).state.read()))
    operands = [*values, *(before[at] for at in wanted)]
    operands += [value for value in edit.captured(backward) if value not in operands]
    seeds, backward.inputs = backward.inputs, []
    edit.close(backward, operands).inputs += seeds
    node = add_node(control.custom_backward, operands, {"count": len(values), "backward": edit.prune(backward)})
    for x, value in zip(tracked, node.outputs):
        state = x.state
        state.value, state.epoch, state.storage.rerouted = value, state.storage.epoch, True
        if state.view == state.storage.base and not any(state.storage is y.state.storage for y in tensors):
            state.storage.value = value
