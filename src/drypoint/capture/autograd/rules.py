"""Rules for autograd. torch's own engine runs on the twins, and the recorder sees the operators that it dispatches."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.autograd import accumulators
from drypoint.capture.inference import refuse_backward
from drypoint.capture.tensors.inputs import InputTensor
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.tape import Hook, edge_of, leaves_under
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.host.nested import tensors_in
from drypoint.ir.graph import Node, cursor
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.rules.builtins import asks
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
    t.require_single_pass("a call of `backward` in each turn")
    t.operate(run, *args, **_with_inputs_listed(t, kwargs))


@rule(torch.autograd.grad)
def _grad(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def run(outputs: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        if options.get("is_grads_batched") or rest[5:]:
            raise Unsupported("batched gradients", Category.AUTOGRAD)
        for tensor in _listed(inputs):
            t.require_made_in_turn(tensor, "taking the gradient of")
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
